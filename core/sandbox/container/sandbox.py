"""The sandbox of a task that has an image."""

import copy
import hashlib
import os
import posixpath
import shutil
import socket
import stat
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import psutil

from evalfleet.environments.base import DEFAULT_WORKDIR, User
from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import ROOT, Entry
from evalfleet.images.base import LocalImage
from evalfleet.network.access import NetworkAccess
from evalfleet.network.hosts import Host
from evalfleet.sandbox import linux
from evalfleet.sandbox.base import Command, CommandResult, ImageSandbox, SandboxSpec, TruncatingBuffer
from evalfleet.sandbox.container import permissions
from evalfleet.sandbox.container.container import Container, ContainerProcess
from evalfleet.sandbox.container.filesystem import ImageFileSystem, ImageTree
from evalfleet.sandbox.container.layers import list_layer_directories
from evalfleet.sandbox.container.overlay import clone_host_path
from evalfleet.sandbox.container.ownership import get_host_owner
from evalfleet.sandbox.container.programs import HOST_ROOT, CachedDirectoryGetter, ProgramMounter, read_interpreter
from evalfleet.sandbox.container.runtime.init import AGENT_VIEW, HOSTNAME
from evalfleet.sandbox.container.users import ImageUser, resolve_user
from evalfleet.sandbox.listeners import PROXY_ADDRESS, create_listener
from evalfleet.sandbox.supervisor import ProcessControl, supervise_process
lazy from evalfleet.sandbox.proxy_bridge import open_bridge

_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_KEEPALIVE_ARGV = ["sleep", "infinity"]
_STARTED_MARKER = "entrypoint-started"
# An ENTRYPOINT that never runs its arguments, such as a process manager, is given this long to start its services.
_ENTRYPOINT_WAIT_SECONDS = 5
_LOADER_TIMEOUT_SECONDS = 30
_loader_results: dict[tuple[object, ...], bool] = {}


@dataclass
class ImageSpec:
    image: LocalImage
    get_cached_directory: CachedDirectoryGetter
    layers: tuple[Path, ...] = ()
    """Further lower directories, above the image's."""
    workdir: str | None = None
    user: str | None = None


@dataclass
class _Mount:
    source: Path
    is_writable: bool
    is_attached: bool = False


class ContainerSandbox(ImageSandbox):
    workspace: ImageTree

    def __init__(self, spec: SandboxSpec, image_spec: ImageSpec) -> None:
        self.spec, self.image_spec, config = spec, image_spec, image_spec.image.config
        self._view, self._mounts, self._launch_argv = AGENT_VIEW, dict[str, _Mount](), dict[str, list[str]]()
        self.image_digest, self.image_user = image_spec.image.digest, config.user or "0"
        (upper := spec.scratch / "upper").mkdir()
        with ExitStack() as stack:
            layers = list_layer_directories(image_spec.image, image_spec.layers, image_spec.get_cached_directory)
            self._files = ImageFileSystem(layers, upper)
            stack.callback(self._files.close)
            self._container = Container()
            stack.callback(self._container.close)
            self._container.call("set_root", self._files.root_fd)
            # Held for the sandbox's lifetime, so that no process can take the port between two commands.
            self._proxy_listener = stack.enter_context(create_listener(PROXY_ADDRESS, self._container.create_socket))
            self._user = self._resolve_user(image_spec.user or config.user)
            self.workspace_path = posixpath.join("/", image_spec.workdir or config.workdir or DEFAULT_WORKDIR)
            self.workspace = self._create_tree(self.workspace_path)
            self._cleanup = stack.pop_all()
        self.home_path = config.env.get("HOME") or self._user.home or User().home
        self.env = {"PATH": _DEFAULT_PATH, "HOSTNAME": HOSTNAME, **config.env, "HOME": self.home_path}
        self._task_env = self.env

    @cached_property
    def home(self) -> ImageTree:
        return self._create_tree(self.home_path)

    def _create_tree(self, path: str) -> ImageTree:
        return ImageTree(self._files, path, (self._user.uid, self._user.gid), self._container)

    def _resolve_user(self, specification: str) -> ImageUser:
        return resolve_user(specification, self._files.read_text("/etc/passwd"), self._files.read_text("/etc/group"))

    def release(self) -> None:
        self._cleanup.close()

    def start(self, network: NetworkAccess | None) -> None:
        """Record `env` as the task's, which verifiers start from, and start the image's ENTRYPOINT."""
        self._task_env, config = dict(self.env), self.image_spec.image.config
        if not config.entrypoint:
            return
        argv = [*config.entrypoint, "sh", "-c", f"echo {_STARTED_MARKER}; exec {' '.join(_KEEPALIVE_ARGV)}"]
        output = TruncatingBuffer()
        command = Command(argv, _ENTRYPOINT_WAIT_SECONDS, output, network=network, user=self.image_user)
        command.is_finished = lambda: _STARTED_MARKER in str(output)
        result = self._run_command(command, is_background=True)
        if result.code or result.termination == "limit":
            reason = result.reason or f"exited with {result.code}"
            raise HarnessError(f"the image's ENTRYPOINT {reason}\n{output}".strip())

    @contextmanager
    def open_verifier(self) -> Iterator[ContainerSandbox]:
        self._attach_mounts()
        verifier = copy.copy(self)
        verifier.env, verifier._cleanup = dict(self._task_env), ExitStack()
        verifier._mounts, verifier._launch_argv = copy.deepcopy(self._mounts), dict(self._launch_argv)
        verifier._view = self._container.call("create_view")[0]["view"]
        yield verifier

    def set_user(self, user: str) -> None:
        self._user, previous_home = self._resolve_user(user), self.home_path
        self.home_path = self.image_spec.image.config.env.get("HOME") or self._user.home or User().home
        if self.home_path != previous_home:
            self.env["HOME"] = self._task_env["HOME"] = self.home_path
            self.__dict__.pop("home", None)

    def has_processes(self) -> bool:
        for process in self._container.list_processes():
            with suppress(psutil.Error):
                if process.status() != psutil.STATUS_ZOMBIE and process.cmdline() != _KEEPALIVE_ARGV:
                    return True
        return False

    def stat_path(self, path: str) -> os.stat_result | None:
        return self._files.stat_path(path)

    def read_entries(self, path: str) -> Iterator[Entry]:
        self._container.pause_processes()
        name = posixpath.basename(posixpath.normpath(path))
        directory, resolved_name = posixpath.split(self._files.resolve_path(path))
        for entry in self._files.read_entries(directory, [resolved_name] if resolved_name else None):
            if resolved_name:
                entry.path = name + entry.path.removeprefix(resolved_name)
                entry.hard_link = entry.hard_link and name + entry.hard_link.removeprefix(resolved_name)
            yield entry

    def write_entries(self, directory: str, entries: Iterable[Entry]) -> None:
        self._files.write_entries(directory, entries, (self._user.uid, self._user.gid))

    def iter_root_changes(self, *, include_workspace: bool = False) -> Iterator[Entry]:
        self._container.pause_processes()
        if include_workspace:
            yield from self._files.iter_changes("/")
        elif self.workspace.path != "/":
            yield from self._files.iter_changes("/", self.workspace.path)

    def iter_workspace_entries(self) -> Iterator[Entry]:
        self._container.pause_processes()
        yield Entry(ROOT, "directory", stat.S_IMODE(self.workspace.root.stat().st_mode))
        yield from self._files.read_entries(self.workspace.path)

    def mount_path(self, path: Path, target: str, *, writable: bool = False) -> str:
        if (mount := self._mounts.get(target)) is None or (mount.source, mount.is_writable) != (path, writable):
            self._mounts[target] = _Mount(path, writable)
            for other_target, other in self._mounts.items():
                other.is_attached &= not other_target.startswith(f"{target}/")  # the new mount covers it
        return target

    def _attach_mounts(self) -> None:
        for target, mount in sorted(self._mounts.items()):
            if not mount.is_attached:
                attributes = linux.MOUNT_ATTR_NOSUID | linux.MOUNT_ATTR_NODEV
                attributes |= 0 if mount.is_writable else linux.MOUNT_ATTR_RDONLY
                mount_fd = clone_host_path(self._get_accessible_source(mount, target), attributes)
                try:
                    path = self._files.resolve_mount_point(target)
                    arguments = {"view": self._view, "target": path, "is_directory": mount.source.is_dir()}
                    self._files.mount_points.update(
                        self._container.call("attach_mount", mount_fd, **arguments)[0]["created"]
                    )
                finally:
                    os.close(mount_fd)
                mount.is_attached = True

    def _get_accessible_source(self, mount: _Mount, target: str) -> Path:
        """Make the source of `mount` accessible to the image's users, or return an accessible copy of a shared one."""
        source = mount.source.resolve()
        if mount.is_writable:
            permissions.transfer_ownership(source, get_host_owner(self._user.uid, self._user.gid))
        elif source.is_relative_to(self.spec.scratch):
            permissions.share_permissions(source)
        else:
            status = source.stat()
            # An installation can be as large as /usr, and its files are as readable as its root.
            if not (
                permissions.is_root_readable(source)
                if target.startswith(HOST_ROOT)
                else permissions.is_tree_readable(source, status.st_ctime_ns)
            ):
                key = hashlib.sha256(os.fsencode(f"{source}:{status.st_ino}:{status.st_ctime_ns}")).hexdigest()[:32]
                populate = partial(permissions.create_readable_copy, source)
                return self.image_spec.get_cached_directory(f"readable-{key}", populate) / source.name
        return source

    def _find_mounted_source(self, path: str) -> Path | None:
        targets = [target for target in self._mounts if Path(path).is_relative_to(target)]
        return self._mounts[max(targets)].source / Path(path).relative_to(max(targets)) if targets else None

    def _find_program(self, program: str) -> str | None:
        for directory in [self.workspace_path] if "/" in program else self.env["PATH"].split(":"):
            path = posixpath.join(self.workspace_path, directory, program)
            if source := self._find_mounted_source(path):
                if shutil.which(source):
                    return path
            elif (status := self._files.stat_path(path)) and stat.S_ISREG(status.st_mode) and status.st_mode & 0o111:
                return path
        return None

    def has_program(self, program: str) -> bool:
        return self._find_program(program) is not None

    def mount_program(self, program: str, *, prefer_image: bool = False) -> str:
        self._create_tree(self.home_path)  # an agent needs a HOME, which a system user may lack
        hidden_paths = (self.spec.scratch.parent.parent, *map(Path, self.spec.hidden_paths))
        mounter = ProgramMounter(self.mount_path, self.image_spec.get_cached_directory, self._can_load, hidden_paths)
        if (path := self._find_program(program)) and (source := self._find_mounted_source(path)):  # an include
            if (interpreter := read_interpreter(source)) and not self.has_program(interpreter[0]):
                self._launch_argv[program] = [*mounter.mount_interpreter(interpreter), path]
            return program
        if (prefer_image and path) or not (host_path := shutil.which(program)) or not os.path.isabs(host_path):
            return program
        argv = mounter.mount_program(Path(host_path))
        self._launch_argv[argv[-1]] = argv
        return argv[-1]

    def _can_load(self, loader: str, executable: str) -> bool:
        if (key := (self.image_digest, self.image_spec.layers, executable)) not in _loader_results:
            output = TruncatingBuffer()
            result = self.run(Command([loader, "--list", executable], _LOADER_TIMEOUT_SECONDS, output))
            _loader_results[key] = result.code == 0 and "not found" not in str(output)
        return _loader_results[key]

    def run(self, command: Command) -> CommandResult:
        return self._run_command(command, is_background=False)

    def _run_command(self, command: Command, *, is_background: bool) -> CommandResult:
        user = self._resolve_user(command.user) if command.user else self._user
        if not self._user.home:
            self._create_tree(self.home_path)
        workdir = command.workdir or self.workspace_path
        if not self._find_mounted_source(workdir):
            self._files.ensure_directory(workdir, (user.uid, user.gid))
        bridge = (
            open_bridge(self, command.network, self._create_listeners) if command.network else nullcontext(self.env)
        )
        with bridge as env:
            self._attach_mounts()
            if user.uid != self._user.uid and env["HOME"] == self._user.home:
                env = env | {"HOME": user.home or "/"}
            argv = [*self._launch_argv.get(command.argv[0], command.argv[:1]), *command.argv[1:]]
            process = {"argv": argv, "env": env, "workdir": workdir, **user._asdict()}
            control = ProcessControl[ContainerProcess](
                kill_processes=(lambda _: None) if is_background else ContainerProcess.kill_group,
                measure_tmpfs_bytes=lambda _: self._container.measure_tmpfs_bytes(),
            )
            start = partial(self._container.start_command, self._view, process, command)
            result = supervise_process(start, control, command, self.spec)
        if result.termination == "limit":
            self._container.kill_processes()
        return result

    def _create_listeners(self, addresses: list[Host]) -> list[socket.socket]:
        return [
            self._proxy_listener.dup()
            if address == PROXY_ADDRESS
            else create_listener(address, self._container.create_socket)
            for address in addresses
        ]
