"""The stored records of images.

runs/RUN/environment/image+NAME.json   `ImagePin`: the image that a run uses for a reference or a build context
images/KEY.json                        `BuiltImage`: a cache of builds, which keeps no blob alive
images/KEY.lease                       `BuildLease`
"""

import hashlib
import json
import platform
from typing import Annotated

from pydantic import Field, NonNegativeInt

from evalfleet.base_models import Model
from evalfleet.images.base import ImageConfig
from evalfleet.images.reference import DIGEST_PATTERN
from evalfleet.records.base import Record
from evalfleet.store import layout

BUILDS_PREFIX = "images/"
Digest = Annotated[str, Field(pattern=f"^{DIGEST_PATTERN}$")]

_PIN_PREFIX = "image "
_MAX_PIN_NAME_LENGTH = 64
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


def compute_digest(data: bytes) -> str:
    return f"sha256:{hashlib.sha256(data).hexdigest()}"


def get_host_platform() -> str:
    return f"linux/{_ARCHITECTURES.get(platform.machine(), platform.machine())}"


class Layer(Model):
    digest: Digest
    size: NonNegativeInt
    diff_id: Digest
    """The digest of the decompressed archive."""


class _RuntimeDefaults(Model):
    env: list[str] | None = Field(None, alias="Env")
    user: str | None = Field(None, alias="User")
    workdir: str | None = Field(None, alias="WorkingDir")
    entrypoint: list[str] | None = Field(None, alias="Entrypoint")


class _RootFileSystem(Model):
    diff_ids: list[Digest] | None = None


class ConfigDocument(Model):
    """The fields of an OCI image configuration that evalfleet reads."""

    os: str
    architecture: str
    config: _RuntimeDefaults | None = None
    rootfs: _RootFileSystem

    @property
    def platform(self) -> str:
        return f"{self.os}/{self.architecture}"

    def get_image_config(self) -> ImageConfig:
        defaults = self.config or _RuntimeDefaults.model_construct()
        env = {name: value for name, _, value in (entry.partition("=") for entry in defaults.env or ()) if name}
        return ImageConfig(env, defaults.user or "", defaults.workdir or "", tuple(defaults.entrypoint or ()))


class ResolvedImage(Model):
    """All that a worker needs to fetch an image, so that only one of a fleet requests its manifest."""

    digest: Digest
    reference: str | None = None
    """Names the repository that holds the layers. None if they are blobs in the store."""
    config_json: str
    layers: list[Layer]

    def parse_config(self) -> ConfigDocument:
        return ConfigDocument.model_validate(json.loads(self.config_json))

    @property
    def blob_digests(self) -> list[str]:
        """The blobs of the store that this image needs."""
        return [] if self.reference else [layer.digest.removeprefix("sha256:") for layer in self.layers]


class BuiltImage(Record):
    image: ResolvedImage


class BuildLease(Record):
    holder: str | None = None
    renewal_count: int = 0


class BuildFailure(Model):
    message: str
    count: int
    round: str
    """Identifies the start or resume of the run, since a resume tries again."""


class ImagePin(Record):
    """Without `image`, it is not pinned yet, or a resume has released it."""

    image: ResolvedImage | None = None
    failure: BuildFailure | None = None


def get_image_pin_key(run: str, name: str) -> str:
    if len(name) > _MAX_PIN_NAME_LENGTH:  # its quoted form must fit in a file name
        name = hashlib.sha256(name.encode()).hexdigest()
    return layout.get_pin_key(run, _PIN_PREFIX + name)


def get_build_key(build_digest: str) -> str:
    return f"{BUILDS_PREFIX}{build_digest}.json"


def get_lease_key(build_digest: str) -> str:
    return f"{BUILDS_PREFIX}{build_digest}.lease"
