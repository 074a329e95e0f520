"""Building a Dockerfile with buildah, and storing the layers as blobs."""

import hashlib
import json
import os
import re
import resource
import secrets
import shutil
import subprocess
import time
from collections.abc import Callable, Iterable
from compression import zstd
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from evalfleet.durations import format_duration
from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import walk_tree
from evalfleet.images.base import DockerfileSource
from evalfleet.images.cache import ImageCache
from evalfleet.images.dockerfile import Dockerfile
from evalfleet.images.records import ConfigDocument, Layer, ResolvedImage, compute_digest
from evalfleet.masking import Masker
from evalfleet.network.access import NetworkAccess
from evalfleet.network.mirrors import read_mirror_variables
from evalfleet.records.plan import Plan
from evalfleet.runs.activity import ActivityWriter
from evalfleet.sandbox.base import Command, SandboxSpec
from evalfleet.store import Store
from evalfleet.store.blobs import hash_stream, put_blob
from evalfleet.workers.images.build_sandbox import BuildSandbox
from evalfleet.workers.images.layers import get_archive_name

# Earlier versions reject heredocs.
MIN_BUILDAH_VERSION = 1, 33
BUILDAH_INSTALL_HINT = "Install buildah 1.33 or later: from Debian 13, Ubuntu 24.04 or conda-forge."

_DOCKER_TYPE = "application/vnd.docker"
_LOG_TAIL_BYTES = 6000
_CHUNK_BYTES = 1 << 20
_STEP_LINE = re.compile(rb"(?m)^(?:\[\d+/\d+\] )?STEP \d+/\d+: (?!ARG |FROM )(.{0,100})")
_POLICY = {"default": [{"type": "insecureAcceptAnything"}]}  # the client has verified every digest
# buildah looks for netavark at start-up, although a build with chroot isolation never calls it.
_CONTAINERS_CONF = '[engine]\nhelper_binaries_dir = ["/build/helpers"]\n[network]\nnetwork_backend = "netavark"\n'
_BUILDAH_VARIABLES = {"CONTAINERS_CONF": "/build/containers.conf", "_CONTAINERS_USERNS_CONFIGURED": "done"}


class BuildError(HarnessError):
    """The Dockerfile's own instructions failed."""


class BaseImage(NamedTuple):
    name: str
    """As the Dockerfile spells it."""
    image: ResolvedImage
    archives: tuple[Path, ...]


class ImageBuild:
    def __init__(
        self,
        source: DockerfileSource,
        plan: Plan,
        store: Store,
        cache: ImageCache,
        activity: ActivityWriter,
        check_stop: Callable[[], None],
    ) -> None:
        self.source, self._plan, self._store, self._cache = source, plan, store, cache
        self._activity, self._check_stop = activity, check_stop
        self._masker = Masker(read_mirror_variables())  # a mirror's address may hold a password
        self._ignore_file = source.dockerfile.with_name(f"{source.dockerfile.name}.dockerignore")
        try:
            self._data = source.dockerfile.read_bytes()
            self._dockerfile = Dockerfile(self._data)
        except (OSError, ValueError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise HarnessError(f"cannot build {source}: {reason}") from None
        self.image_names = self._dockerfile.image_names

    @cached_property
    def context_digest(self) -> str:
        """A digest of the Dockerfile and its context, without times and owners."""
        digest = hashlib.sha256(compute_digest(self._data).encode())
        digest.update(self._ignore_file.name.encode() if self._ignore_file.is_file() else b"")
        for entry in walk_tree(self.source.context):
            content = hash_stream(entry.open()) if entry.kind == "file" else entry.target
            digest.update(json.dumps([entry.path, entry.kind, entry.mode, content]).encode())
        return digest.hexdigest()

    def check_builder(self) -> None:
        if not (program := shutil.which("buildah")):
            raise HarnessError(f"cannot build {self.source}: buildah is not on PATH. {BUILDAH_INSTALL_HINT}")
        output = subprocess.run([program, "--version"], capture_output=True, text=True, env={}).stdout
        if (version := re.search(r"(\d+)\.(\d+)", output)) and tuple(map(int, version.groups())) < MIN_BUILDAH_VERSION:
            raise HarnessError(f"cannot build {self.source} with buildah {version[0]}. {BUILDAH_INSTALL_HINT}")

    def build_image(self, bases: list[BaseImage]) -> ResolvedImage:
        """Build the image, and store all of its layers, so that no other worker needs a registry for it."""
        start_time = time.monotonic()
        self._activity.write_line(f"Building {self.source}")
        with self._cache.open_staging_directory(f"build-{self.context_digest[:16]}", self._check_stop) as scratch:
            limits = self._plan.limits.model_copy(update={"max_disk": self._plan.limits.max_image})
            sandbox = BuildSandbox(SandboxSpec(scratch, limits=limits, check_stop=self._check_stop))
            self._write_inputs(sandbox, bases)
            self._run_buildah(sandbox, bases)
            image = self._store_output(sandbox.output_directory, bases)
        seconds = format_duration(max(round(time.monotonic() - start_time), 1))
        self._activity.write_line(f"Built {self.source} in {seconds}.")
        return image

    def _write_inputs(self, sandbox: BuildSandbox, bases: list[BaseImage]) -> None:
        directory = sandbox.build_directory
        # A copy, because the image's root must own it to read it.
        shutil.copytree(self.source.context, directory / "context", symlinks=True)
        if self._ignore_file.is_file():
            shutil.copyfile(self._ignore_file, directory / "Dockerfile.dockerignore")
        (directory / "policy.json").write_text(json.dumps(_POLICY))
        (directory / "containers.conf").write_text(_CONTAINERS_CONF)
        (directory / "helpers").mkdir()
        (directory / "helpers/netavark").touch(0o755)
        for index, base in enumerate(bases):
            _write_image_directory(base, sandbox.input_directory / str(index))

    def _run_buildah(self, sandbox: BuildSandbox, bases: list[BaseImage]) -> None:
        log_tail = bytearray()

        def record_output(chunk: bytes) -> None:
            start = log_tail.rfind(b"\n") + 1
            log_tail.extend(chunk)
            if steps := _STEP_LINE.findall(log_tail, start, log_tail.rfind(b"\n") + 1):
                self._activity.write_line(f"Building {self.source}: {steps[-1].decode(errors='replace')}")
            del log_tail[:-_LOG_TAIL_BYTES]

        locations = {base.name: f"dir:/input/{index}" for index, base in enumerate(bases)}
        contexts = [f"{name}=container-image://{locations[name]}" for name in self._dockerfile.copied_names]
        network = NetworkAccess(list(self.source.allow_hosts), allow_public=True, allow_mirrors=True)
        with sandbox.open_network(network) as bridge, self._masker.mask_stream(record_output) as sink:
            (sandbox.build_directory / "Dockerfile").write_bytes(self._dockerfile.rewrite_stages(locations, bridge.env))
            command = Command(_build_argv(contexts, bridge.env, sandbox.mounts), self.source.timeout, sink)
            result = sandbox.run_command(command, _BUILDAH_VARIABLES, bridge)
        if result.code != 0:
            log = log_tail.decode(errors="replace").strip()
            summary = result.reason or f"failed: {log.rpartition(chr(10))[2][:300]}"
            summary = f"was stopped: {summary}" if result.termination == "limit" else summary
            raise BuildError(f"the build of {self.source} {summary}\n{log}", temporary=result.termination == "exited")

    def _store_output(self, directory: Path, bases: list[BaseImage]) -> ResolvedImage:
        manifest = json.loads((directory / "manifest.json").read_bytes())
        config = json.loads(
            self._masker.mask_bytes(_get_blob_path(directory, manifest["config"]["digest"]).read_bytes())
        )
        base_layers = {
            layer.diff_id: (layer, archive)
            for base in bases
            for layer, archive in zip(base.image.layers, base.archives, strict=True)
        }
        layers = []
        for diff_id in ConfigDocument.model_validate(config).rootfs.diff_ids or ():
            self._check_stop()
            if diff_id in base_layers:
                layer, archive = base_layers[diff_id]
                put_blob(self._store, archive, run=self._plan.run)
            else:
                layer = self._store_layer(_get_blob_path(directory, diff_id))
            layers.append(layer)
        # The rest, such as the history, records this worker's proxy and mirrors.
        config = {name: config.get(name) for name in ("os", "architecture", "config")}
        config_json = json.dumps(config | {"rootfs": {"type": "layers", "diff_ids": [item.diff_id for item in layers]}})
        return ResolvedImage(digest=compute_digest(config_json.encode()), config_json=config_json, layers=layers)

    def _store_layer(self, path: Path) -> Layer:
        archive, content_digest = path.parent.with_name(secrets.token_hex(6)), hashlib.sha256()

        def write_chunk(chunk: bytes) -> None:
            self._check_stop()
            content_digest.update(chunk)
            compressed.write(chunk)

        with (
            path.open("rb") as file,
            zstd.open(archive, "wb") as compressed,
            self._masker.mask_stream(write_chunk) as sink,
        ):
            for chunk in iter(partial(file.read, _CHUNK_BYTES), b""):
                sink(chunk)
        digest = put_blob(self._store, archive, run=self._plan.run)
        layer = Layer(
            digest=f"sha256:{digest}", size=archive.stat().st_size, diff_id=f"sha256:{content_digest.hexdigest()}"
        )

        def move_archive(target: Path) -> int:
            archive.rename(target)
            return layer.size

        with ExitStack() as stack:  # so that this machine need not download it
            self._cache.acquire_entry(get_archive_name(layer), stack, move_archive, self._check_stop)
        return layer


def _get_blob_path(directory: Path, digest: str) -> Path:
    return directory / os.path.basename(digest.removeprefix("sha256:"))


def _write_image_directory(base: BaseImage, directory: Path) -> None:
    """Write `base` for buildah's `dir:` transport, in Docker's format, which keeps SHELL and ONBUILD."""
    directory.mkdir()
    config = base.image.config_json.encode()
    _get_blob_path(directory, compute_digest(config)).write_bytes(config)
    for layer, archive in zip(base.image.layers, base.archives, strict=True):
        if not (path := _get_blob_path(directory, layer.digest)).exists():
            path.hardlink_to(archive)
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_DOCKER_TYPE}.distribution.manifest.v2+json",
        "config": {
            "mediaType": f"{_DOCKER_TYPE}.container.image.v1+json",
            "digest": compute_digest(config),
            "size": len(config),
        },
        "layers": [
            {"mediaType": f"{_DOCKER_TYPE}.image.rootfs.diff.tar.gzip", "digest": layer.digest, "size": layer.size}
            for layer in base.image.layers
        ],
    }
    (directory / "manifest.json").write_text(json.dumps(manifest))


def _build_argv(contexts: Iterable[str], variables: Iterable[str], mounts: Iterable[str]) -> list[str]:
    argv = ["buildah", "--root=/build/storage", "--runroot=/build/run", "--storage-driver=overlay"]
    argv += ["--storage-opt=overlay.mountopt=volatile", "build"]  # or each unmount would sync the whole disk
    argv += ["--isolation=chroot", "--network=host", "--format=docker", "--pull=missing", "--retry=0"]
    argv += ["--signature-policy=/build/policy.json", "--identity-label=false", "--disable-compression"]
    # Its defaults can exceed the hard limits, which a user namespace cannot raise.
    for name, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
        limit = min(resource.getrlimit(kind)[1] % (1 << 64), 1 << 20)
        argv.append(f"--ulimit={name}={limit}:{limit}")
    argv += [f"--build-context={context}" for context in contexts]
    argv += [f"--build-arg={name}" for name in variables]
    argv += [f"--volume={path}:{path}:ro" for path in mounts]
    return [*argv, "--file=/build/Dockerfile", "--tag=dir:/output", "/build/context"]
