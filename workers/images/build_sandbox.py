"""The sandbox around buildah, whose chroot isolation does not confine a RUN step by itself.

buildah runs as the image's root, and sees only the host's system programs and these directories:

/input    read-only
/build    its working files
/output   regular files, which belong to the worker afterwards
"""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import psutil

from evalfleet.environments.base import is_under
from evalfleet.errors import HarnessError
from evalfleet.images.user_namespace import get_namespace_descriptor
from evalfleet.network.access import NetworkAccess
from evalfleet.sandbox.base import Command, CommandResult, SandboxSpec
from evalfleet.sandbox.proxy_bridge import HOST_PYTHON, ProxyBridge, open_isolated_bridge
from evalfleet.sandbox.supervisor import LaunchSpec, supervise_command
from evalfleet.workers.images.build_launcher import SETUP_FAILED

_HOST_PATHS = "/usr /bin /sbin /lib /lib64 /nix/store /etc/ld.so.cache /etc/ssl/certs /etc/pki/tls/certs".split()
_DIRECTORIES = "build dev etc input output proc run sys tmp var var/tmp".split()
_ETC_FILES = {
    "passwd": "root:x:0:0::/build:/bin/sh\n",
    "group": "root:x:0:\n",
    "hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
    "resolv.conf": "nameserver 127.0.0.1\n",  # nothing listens there: only the proxy resolves names
}
_BOOTSTRAP = (
    "import json, sys; sys.path[:], config = json.load(open(sys.argv[1])); "
    "from evalfleet.workers.images.build_launcher import main; main(**config)"
)


class BuildSandbox:
    def __init__(self, spec: SandboxSpec) -> None:
        self.spec, self._root = spec, spec.scratch / "root"
        self.env: dict[str, str] = {}
        self.build_directory, self.input_directory, self.output_directory = (
            self._root / name for name in ("build", "input", "output")
        )
        self.mounts: dict[str, Path] = {}
        """The files that the variables of `open_network` name, by their path in the sandbox."""
        for name in _DIRECTORIES:
            (self._root / name).mkdir(parents=True)
        for name, text in _ETC_FILES.items():
            (self._root / "etc" / name).write_text(text)

    def mount_path(self, path: Path, target: str) -> str:
        if path.is_relative_to(self.spec.scratch):  # the bridge's script, which runs before the root changes
            return str(path)
        self.mounts[target] = path
        return target

    def open_network(self, network: NetworkAccess) -> AbstractContextManager[ProxyBridge]:
        return open_isolated_bridge(self, network, HOST_PYTHON)

    def run_command(self, command: Command, env: dict[str, str], bridge: ProxyBridge) -> CommandResult:
        """`command.argv[0]` is a program on the worker's PATH."""
        program = Path(shutil.which(command.argv[0]) or command.argv[0]).resolve()
        # A conda package links to the libraries beside it by their absolute path.
        installation = [
            str(path) for path in (program, program.parent.with_name("lib")) if not is_under(path, _HOST_PATHS)
        ]
        mounts = {path: Path(path) for path in (*_HOST_PATHS, *installation) if os.path.exists(path)} | self.mounts
        config = {
            "root": str(self._root),
            "mounts": {target: os.path.realpath(source) for target, source in mounts.items()},
            "namespace_fd": get_namespace_descriptor(),
            "listen_argv": bridge.argv_prefix,
            "channel_fd": bridge.channel_fd,
            "parent_pid": os.getpid(),
            "argv": [str(program), *command.argv[1:]],
            "env": bridge.env | {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/build"} | env,
        }
        (config_path := self.spec.scratch / "config.json").write_text(json.dumps([sys.path, config]))
        launch = LaunchSpec(
            [sys.executable, "-I", "-c", _BOOTSTRAP, str(config_path)],
            {},
            kill_processes=_kill_processes,
            resolve_exit_code=_resolve_exit_code,
            pass_fds=(get_namespace_descriptor(), bridge.channel_fd),
        )
        return supervise_command(launch, command, self.spec)


def _kill_processes(launcher: subprocess.Popen[bytes]) -> None:
    """The sandbox's PID 1 is in the launcher's process group, and exits only after all of its descendants."""
    if launcher.poll() is None:
        children = psutil.Process(launcher.pid).children()
        os.killpg(launcher.pid, signal.SIGKILL)
        launcher.wait()
        for child in children:
            with suppress(psutil.Error):
                child.wait(30)


def _resolve_exit_code(code: int, output: str) -> int:
    if code < 0:
        raise HarnessError(f"the build was killed from outside, by signal {-code}", temporary=True)
    if code == SETUP_FAILED:
        raise HarnessError(f"the build's sandbox failed: {output}", temporary=True)
    return code
