"""The bubblewrap backend: each command has its own user, PID, mount and network namespaces."""

import json
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import cached_property, partial
from pathlib import Path

from evalfleet.environments.base import Environment, Mount
from evalfleet.environments.host import HostEnvironment
from evalfleet.errors import HarnessError, MachineError
from evalfleet.filesystem.trees import remove_path
from evalfleet.sandbox import linux
from evalfleet.sandbox.base import (
    Command,
    CommandResult,
    HostSandbox,
    Sandbox,
    SandboxBackend,
    SandboxSpec,
    TruncatingBuffer,
)
from evalfleet.sandbox.bubblewrap.mounts import MountTable, RootFileSystem
from evalfleet.sandbox.bubblewrap.namespace_pool import NamespacePool, PrivateNetwork
from evalfleet.sandbox.slot_namespace import SlotPrivileges, enter_slot_namespace
from evalfleet.sandbox.supervisor import LaunchSpec, supervise_command
lazy from evalfleet.sandbox.container.support import probe_container, probe_container_in_child
lazy from evalfleet.sandbox.proxy_bridge import HOST_PYTHON, open_bridge, open_isolated_bridge

_ISOLATION_OPTIONS = (
    "--unshare-user --unshare-pid --unshare-ipc --unshare-uts --hostname sandbox --cap-drop ALL "
    "--die-with-parent --new-session"
).split()
# PID 1 keeps its command line, which `pgrep -f python` must not match.
_PYTHON_ALIAS = "/run/init"


class _StatusPipe:
    """bwrap's --json-status-fd. It reports the sandbox's PID 1, and an exit code only if the command started."""

    def __init__(self) -> None:
        self._read_fd, self.write_fd = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        self._status = b""
        self.is_ready: Callable[[], bool] = lambda: True

    def close(self) -> None:
        os.close(self._read_fd)
        os.close(self.write_fd)

    def kill_sandbox(self, bwrap: subprocess.Popen[bytes]) -> None:
        """Kill and reap PID 1, which the kernel allows only after every other process in the sandbox has exited."""
        bwrap.kill()
        bwrap.wait()
        with suppress(BlockingIOError):
            self._status = os.read(self._read_fd, 4096)
        # If bwrap died before reporting PID 1, that process is still in bwrap's process group.
        pid = json.loads(self._status.partition(b"\n")[0])["child-pid"] if b"\n" in self._status else -bwrap.pid
        with suppress(ChildProcessError, ProcessLookupError):
            if os.waitpid(pid, os.WNOHANG)[0] == 0:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)

    def resolve_exit_code(self, code: int, stderr: str) -> int:
        """Return the command's exit code. Raise `HarnessError` if `code` is a failure of the sandbox itself."""
        if code < 0:
            raise HarnessError(f"the sandbox was killed from outside, by signal {-code}", temporary=True)
        if b'"exit-code"' in self._status and self.is_ready():
            return code
        if stderr.startswith("bwrap: execvp ") and self.is_ready():
            return 127
        raise HarnessError(f"the sandbox did not start: {stderr}", temporary=True)


class BubblewrapBackend(SandboxBackend):
    name = "bubblewrap"

    def __init__(self, program: str, scratch: Path) -> None:
        super().__init__(scratch, HostEnvironment(scratch / "etc"))
        self.program = program
        self.namespace_pool: NamespacePool | None = None
        self._privileges: SlotPrivileges | None = None
        self._roots: dict[object, RootFileSystem] = {}

    def initialize_process(self) -> None:
        linux.adopt_orphans()  # each sandbox's PID 1 outlives its bwrap
        self._privileges = enter_slot_namespace()
        self.namespace_pool = NamespacePool(self.program) if self._privileges.can_create_namespaces else None
        if self.namespace_pool and self.probe_error():
            self.namespace_pool = None

    @cached_property
    def image_error(self) -> str | None:
        if self._privileges is None:
            return probe_container_in_child(self.scratch)
        return self._privileges.image_error or probe_container(self.scratch)

    def get_root(self, environment: Environment, hidden_paths: tuple[str, ...], programs: list[str]) -> RootFileSystem:
        if (key := (environment, hidden_paths, *programs)) not in self._roots:
            mounts = environment.build_root(self.scratch, [self.scratch.parent, *map(Path, hidden_paths)], programs)
            self._roots[key] = RootFileSystem(mounts, environment.user.home, self.scratch.parent)
        return self._roots[key]

    def create_sandbox(self, spec: SandboxSpec) -> Sandbox:
        return _BubblewrapSandbox(self, spec)

    def probe_error(self) -> str | None:
        """Run a test command, and return why it failed or None."""
        directory, output = Path(tempfile.mkdtemp(dir=self.scratch)), TruncatingBuffer()
        try:
            self.create_sandbox(SandboxSpec(directory)).run(Command(["/bin/sh", "-c", ": >probe"], 30, output))
            return None if (directory / "w/probe").exists() else f"a test command could not write a file: {output}"
        except MachineError:  # the backend works; jobs check for a full disk themselves
            return None
        except (HarnessError, OSError) as error:
            return str(error)
        finally:
            remove_path(directory)


class _BubblewrapSandbox(HostSandbox):
    def __init__(self, backend: BubblewrapBackend, spec: SandboxSpec) -> None:
        super().__init__(backend, spec)
        self._backend = backend
        self._mounts: dict[str, Mount] = {}

    def mount_path(self, path: Path, target: str, *, writable: bool = False) -> str:
        self._mounts[target] = Mount("bind" if writable else "ro-bind", str(path), target)
        return target

    def has_program(self, program: str) -> bool:
        mounted_directories = [
            mount.source + directory.removeprefix(mount.target)
            for directory in self.env["PATH"].split(":")
            for mount in self._mounts.values()
            if Path(directory).is_relative_to(mount.target)
        ]
        return self.environment.has_program(program) or bool(shutil.which(program, path=":".join(mounted_directories)))

    def _run_command(self, command: Command) -> CommandResult:
        user, pool = self.environment.user, self._backend.namespace_pool
        host_programs = list(filter(self.environment.is_host_program, command.argv[:1]))
        with closing(_StatusPipe()) as status, ExitStack() as stack:
            launch = LaunchSpec(
                command.argv, self.env, kill_processes=status.kill_sandbox, resolve_exit_code=status.resolve_exit_code
            )
            launch.pass_fds, launch.is_wrapper = (status.write_fd,), True
            network = None
            if command.network and pool:
                network = stack.enter_context(closing(PrivateNetwork()))
                create_listeners = partial(pool.create_listeners, network)
                launch.env = stack.enter_context(open_bridge(self, command.network, create_listeners))
            elif command.network:
                host_programs.append(HOST_PYTHON)
                python = self.environment.map_host_path(HOST_PYTHON)
                self._mounts[_PYTHON_ALIAS] = Mount("symlink", python, _PYTHON_ALIAS)
                bridge = stack.enter_context(open_isolated_bridge(self, command.network, _PYTHON_ALIAS))
                launch.argv, launch.env = [*bridge.argv_prefix, *launch.argv], bridge.env
                status.is_ready = bridge.is_ready
                launch.pass_fds += (bridge.channel_fd,)
            root = self._backend.get_root(self.environment, self.spec.hidden_paths, host_programs)
            table = MountTable(root, self._create_mounts(stack))
            launch.measure_tmpfs_bytes = table.measure_tmpfs_bytes
            options = [*_ISOLATION_OPTIONS, "--uid", str(user.uid), "--gid", str(user.gid)]
            options += ["--chdir", command.workdir or self.workspace_path, "--json-status-fd", str(status.write_fd)]
            options += table.build_pooled_arguments() if pool else table.build_standalone_arguments()
            if pool:
                launch.start = partial(pool.start_process, table.build_template(), network)
            if not pool or command.network or not stack.enter_context(pool.borrow_network()):
                # bwrap stays as PID 1, where `ps` would show host paths. The fastest path names almost none.
                file = stack.enter_context(tempfile.TemporaryFile(dir=self.spec.scratch))
                file.write(os.fsencode("\0".join([*options, *([] if network else ["--unshare-net"]), ""])))
                file.seek(0)
                launch.pass_fds += (file.fileno(),)
                options = ["--args", str(file.fileno())]
            launch.executable, launch.argv = self._backend.program, ["bwrap", *options, "--", *launch.argv]
            return supervise_command(launch, command, self.spec)

    def _create_mounts(self, stack: ExitStack) -> list[Mount]:
        sources = {self.workspace_path: self.workspace.root, self.home_path: self.home.root}
        sources["/tmp"] = Path(tempfile.mkdtemp(dir=self.spec.scratch))
        stack.callback(remove_path, sources["/tmp"])
        return [*(Mount("bind", str(source), target) for target, source in sources.items()), *self._mounts.values()]
