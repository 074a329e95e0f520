"""Where an image comes from, and what a sandbox needs to run on it."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class RegistrySource:
    reference: str

    def __str__(self) -> str:
        return self.reference


@dataclass(frozen=True)
class DockerfileSource:
    dockerfile: Path
    context: Path
    timeout: float = 600
    """The limit on the build in seconds, excluding the pull of its base images."""
    allow_hosts: tuple[str, ...] = ()
    """Hosts that RUN steps may reach besides public addresses and package mirrors, as for `setup`."""
    label: str = field(default="", compare=False)
    """Names it in messages, such as its path in the suite."""

    def __str__(self) -> str:
        return self.label or "/".join(self.dockerfile.parts[-3:])


type ImageSource = RegistrySource | DockerfileSource


@dataclass(frozen=True)
class ImageConfig:
    env: dict[str, str] = field(default_factory=dict)
    user: str = ""
    """`NAME`, `UID`, `NAME:GROUP` or `UID:GID`, to resolve against the image's /etc. Empty means root."""
    workdir: str = ""
    """Empty if the image sets none."""
    entrypoint: tuple[str, ...] = ()


@dataclass(frozen=True)
class LocalImage:
    """An unpacked image. Its directories are shared and must not be modified."""

    digest: str
    """`sha256:HEX`: the digest of a pulled image's manifest, or of a built image's configuration."""
    config: ImageConfig
    layer_directories: tuple[Path, ...]
    """The distinct lower directories of an overlay mounted with `userxattr`, lowest first.

    Their owners are in the range of `user_namespace.get_id_map`.
    """
