"""A job's access to its machine and run: scratch space, unpacked blobs and sandboxes."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from evalfleet.errors import HarnessError
from evalfleet.filesystem.archive import read_archive
from evalfleet.filesystem.trees import ROOT_MODE, extract_entries, walk_tree
from evalfleet.images.base import DockerfileSource, ImageSource, RegistrySource
from evalfleet.network.access import NetworkAccess
from evalfleet.records.evidence import BaseSnapshot
from evalfleet.records.plan import Plan
from evalfleet.records.task import Task, UploadedInclude, get_program_directory
from evalfleet.runs.costs import load_run_cost
from evalfleet.sandbox.base import ImageSandbox, Sandbox, SandboxSpec
from evalfleet.store import Store, layout
from evalfleet.store.blobs import download_verified
from evalfleet.store.deltas import download_archive
from evalfleet.suites.loader import list_task_directories
from evalfleet.workers.runtime.cache import Cache, open_subdirectory
from evalfleet.workers.runtime.machine import Machine
from evalfleet.workers.runtime.run_limits import FileState, RunLimits, SharedState
lazy from evalfleet.sandbox.container.layers import list_layer_directories, unpack_layer
lazy from evalfleet.sandbox.container.sandbox import ContainerSandbox, ImageSpec

_EXPANDABLE_VARIABLE = re.compile(r"\$(PATH|HOME|INCLUDE)\b|\$\{(PATH|HOME|INCLUDE)\}")


@dataclass
class LiveSandbox:
    """The sandbox in which an image task's agent ran."""

    sandbox: ImageSandbox
    is_verified: bool = False
    """Whether a verifier has run in it, and may have changed it."""


@dataclass
class JobContext:
    machine: Machine
    plan: Plan
    check_stop: Callable[[], None]
    """Raises `StoppedError` when the job must stop."""
    cleanup: ExitStack = field(default_factory=ExitStack)
    """Closed when the job ends."""
    shared_state: SharedState | None = None
    """Default: a file that this machine's slots share."""
    live_sandboxes: dict[str, LiveSandbox] = field(default_factory=dict)
    """By attempt id."""
    base: BaseSnapshot | None = None
    """Set for a rerun, which starts from the base of the trial that it repeats, perhaps another run's."""
    _open_directories: dict[str, Path] = field(default_factory=dict)

    @property
    def store(self) -> Store:
        return self.machine.store

    @cached_property
    def run_limits(self) -> RunLimits:
        state = self.shared_state or FileState(self.machine.backend.scratch / f"limits-{self.plan.run}.json")
        return RunLimits(self.plan, state, partial(load_run_cost, self.store, self.plan))

    @property
    def cache(self) -> Cache:
        return self.machine.cache

    def create_scratch_directory(self) -> Path:
        """Create an empty directory that is removed when the job ends."""
        return self.cleanup.enter_context(open_subdirectory(self.machine.backend.scratch))

    def get_cached_directory(self, name: str, populate: Callable[[Path], object]) -> Path:
        if name not in self._open_directories:
            directory = self.cache.open_directory(name, populate, self.check_stop)
            self._open_directories[name] = self.cleanup.enter_context(directory)
        return self._open_directories[name]

    def unpack_blob(self, digest: str) -> Path:
        """Return the cached directory that holds the blob `digest`. Callers must not modify it."""

        def populate(directory: Path) -> None:
            directory.chmod(ROOT_MODE)  # regardless of the umask
            extract_entries(read_archive(download_archive(self.store, digest, directory.parent / "blob")), directory)

        return self.get_cached_directory(digest, populate)

    @property
    def suite(self) -> Path:
        return self.unpack_blob(self.plan.source.digest)

    @property
    def public_suite(self) -> Path:
        """The suite without its solutions/ and hidden/ directories, except tasks that have those names."""
        name = f"{self.plan.source.digest}-p"
        return self.get_cached_directory(
            name, lambda directory: _link_public_files(self.suite, directory, list_task_directories(self.suite))
        )

    @contextmanager
    def open_sandbox(self, task: Task, base: BaseSnapshot | None) -> Iterator[Sandbox]:
        """Yield a sandbox that starts from `base` and has the variables and includes of `task`."""
        with open_subdirectory(self.machine.backend.scratch) as scratch, ExitStack() as stack:
            sandbox = self._create_sandbox(scratch, task, base, stack)
            if task.has_image:
                assert isinstance(sandbox, ContainerSandbox)
                network = NetworkAccess(task.allow_hosts, self.plan.options.allow_net)
                if task.harbor:
                    network.hosts = [*network.hosts, *task.harbor.container.network.hosts]
                    network.allow_public |= task.harbor.container.network.mode == "public"
                sandbox.start(network)
            yield sandbox
            sandbox.release()

    @contextmanager
    def open_image_sandbox(self, task: Task) -> Iterator[ImageSandbox]:
        """`open_sandbox` on the bare image of `task`."""
        with self.open_sandbox(task, None) as sandbox:
            assert isinstance(sandbox, ImageSandbox)
            yield sandbox

    @contextmanager
    def open_agent_sandbox(self, task: Task, base: BaseSnapshot, attempt_id: str) -> Iterator[Sandbox]:
        """`open_sandbox`, but an image sandbox stays open in `live_sandboxes` until the job ends."""
        with ExitStack() as stack:
            sandbox = stack.enter_context(self.open_sandbox(task, base))
            yield sandbox
            if isinstance(sandbox, ImageSandbox):
                self.live_sandboxes[attempt_id] = LiveSandbox(sandbox)
                self.cleanup.enter_context(stack.pop_all())

    @contextmanager
    def open_setup_sandbox(self, task: Task, parent: BaseSnapshot | None) -> Iterator[Sandbox]:
        """Yield a sandbox that builds a base on `parent`. Its scratch directory is on the cache's disk."""
        with self.cache.open_temporary_directory() as scratch, ExitStack() as stack:
            # A pooled workspace could not be moved into the cache afterwards.
            sandbox = self._create_sandbox(scratch, task, parent if task.has_image else None, stack)
            if parent and not task.has_image:
                sandbox.workspace.apply_entries(walk_tree(self.unpack_blob(parent.workspace)))
            yield sandbox

    def _create_sandbox(self, scratch: Path, task: Task, base: BaseSnapshot | None, stack: ExitStack) -> Sandbox:
        """Closing `stack` ends the processes of an image sandbox."""
        spec = SandboxSpec(
            scratch,
            base=self.unpack_blob(base.workspace) if base else None,
            home=self.unpack_blob(base.home) if base and base.home else None,
            limits=self.plan.limits,
            hidden_paths=(self.plan.source.path, self.store.url, str(self.machine.cache.root)),
            check_stop=self.check_stop,
        )
        if base and bool(base.image) != task.has_image:
            raise HarnessError(
                f"this trial cannot be regraded: its task {'had an' if base.image else 'had no'} image then"
            )
        if task.has_image:
            sandbox: Sandbox = ContainerSandbox(spec, self._open_image(task, base, stack))
            stack.callback(sandbox.release)
        else:
            sandbox = self.machine.backend.create_sandbox(spec)
        includes = [*task.shipped, *self.plan.options.shipped]
        programs = self._mount_includes(sandbox, includes) if includes else ()
        sandbox.env |= {name: _expand_variables(value, sandbox) for name, value in task.env.items()}
        for directory in programs:
            sandbox.prepend_path(directory)
        return sandbox

    def _open_image(self, task: Task, base: BaseSnapshot | None, stack: ExitStack) -> ImageSpec:
        source: ImageSource = RegistrySource(task.image or "")
        if task.dockerfile and not task.image:
            path = Path(os.path.normpath(f"{task.directory}/{task.dockerfile}"))
            # `COPY . .` must not give the agent the solutions and hidden files of a task in the build context.
            dockerfile = (self.public_suite if Path(task.directory).is_relative_to(path.parent) else self.suite) / path
            source = DockerfileSource(
                dockerfile, dockerfile.parent, task.setup_timeout, tuple(task.allow_hosts), label=str(path)
            )
        digest = base.image if base else None
        image = stack.enter_context(self.machine.images.open_image(source, self.plan, self.check_stop, digest=digest))
        spec = ImageSpec(image, self.get_cached_directory, workdir=task.workdir, user=task.user)
        for layer_digest in base.layers if base else ():
            key = hashlib.sha256(f"{image.digest} {spec.layers} {layer_digest}".encode()).hexdigest()
            spec.layers += (self.get_cached_directory(key, partial(self._unpack_layer, spec, layer_digest)) / "layer",)
        return spec

    def _unpack_layer(self, spec: ImageSpec, digest: str, directory: Path) -> None:
        archive = download_verified(self.store, layout.get_blob_key(digest), digest, directory.parent / "blob")
        lower_directories = list_layer_directories(spec.image, spec.layers, self.get_cached_directory)
        unpack_layer(read_archive(archive), lower_directories, directory / "layer")

    def _mount_includes(self, sandbox: Sandbox, includes: list[UploadedInclude]) -> list[str]:
        """Mount `includes`, and return their directories for PATH in reverse order."""

        def populate(directory: Path) -> None:
            for include in includes:
                blob = download_verified(
                    self.store, layout.get_blob_key(include.digest), include.digest, directory.parent / "blob"
                )
                extract_entries(read_archive(blob), directory)

        digest = hashlib.sha256("".join(include.digest for include in includes).encode()).hexdigest()
        directory = self.get_cached_directory(digest, populate)
        mount_point = sandbox.env["INCLUDE"] = sandbox.mount_path(directory, "/run/include")
        on_path = (get_program_directory(directory / include.name) for include in reversed(includes) if include.on_path)
        return [str(mount_point / programs.relative_to(directory)) for programs in on_path]


def _expand_variables(value: str, sandbox: Sandbox) -> str:
    return _EXPANDABLE_VARIABLE.sub(lambda match: sandbox.env.get(match[1] or match[2], match[0]), value)


def _link_public_files(source: Path, target: Path, task_directories: list[Path]) -> None:
    for entry in os.scandir(source):
        if entry.name in ("solutions", "hidden") and entry.is_dir() and Path(entry.path) not in task_directories:
            continue
        if entry.is_dir(follow_symlinks=False):
            (target / entry.name).mkdir()
            _link_public_files(Path(entry.path), target / entry.name, task_directories)
            (target / entry.name).chmod(entry.stat().st_mode)  # not the umask's, which would change a build's digest
        else:
            os.link(entry.path, target / entry.name, follow_symlinks=False)
