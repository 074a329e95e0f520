"""Resolving references and downloading layers, with every digest verified."""

import hashlib
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from pydantic import NonNegativeInt, ValidationError

from evalfleet.base_models import Model
from evalfleet.durations import format_duration
from evalfleet.images.records import ConfigDocument, Digest, Layer, ResolvedImage, compute_digest, get_host_platform
from evalfleet.images.reference import Reference, apply_mirror
from evalfleet.images.transport import MAX_DOCUMENT_BYTES, RegistryError, RegistrySession
from evalfleet.retry import RetryPolicy, call_with_retry

_ACCEPTED_TYPES = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)
_MAX_INDEX_DEPTH = 4
_CHUNK_BYTES = 1 << 18
# A longer Retry-After means that a quota is exhausted, which waiting in a trial's slot does not fix.
_MAX_RETRY_AFTER_SECONDS = 300
_RETRY_POLICY = RetryPolicy(
    max_attempts=6,
    initial_delay=0.5,
    max_delay=8,
    jitter=True,
    get_delay=lambda error: error.retry_after if isinstance(error, RegistryError) else None,
)


class _Platform(Model):
    os: str
    architecture: str
    variant: str = ""

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"


class _Descriptor(Model):
    digest: Digest
    size: NonNegativeInt
    platform: _Platform | None = None


class Manifest(Model):
    """An image manifest or an index, in OCI's format or Docker's second."""

    manifests: list[_Descriptor] | None = None
    config: _Descriptor | None = None
    layers: list[_Descriptor] | None = None


class RegistryClient:
    """Reads the repository of `reference`, from its mirror if it has one. Failures are `RegistryError`."""

    def __init__(
        self,
        reference: Reference,
        mirrors: dict[str, str],
        check_stop: Callable[[], None] = lambda: None,
        on_retry: Callable[[str], None] = lambda message: None,
    ) -> None:
        self._reference, self._check_stop, self._on_retry = reference, check_stop, on_retry
        location = apply_mirror(reference, mirrors)
        self._session = RegistrySession(location.registry, location.repository)

    def resolve_image(self) -> ResolvedImage:
        """Return the image for this machine's platform. Its digest is that of the index, if there is one."""
        data = self._fetch_document("manifests", self._reference.version)
        digest, manifest = compute_digest(data), self._parse_document(Manifest, data)
        for _ in range(_MAX_INDEX_DEPTH):
            if manifest.manifests is not None:
                selected = self._select_platform(manifest.manifests)
                manifest = self._parse_document(Manifest, self._fetch_document("manifests", selected.digest))
        if manifest.config is None:
            raise self._create_error("its manifest is not an OCI or Docker schema 2 image manifest")
        config_data = self._fetch_document("blobs", manifest.config.digest)
        config = self._parse_document(ConfigDocument, config_data)
        if config.platform != get_host_platform():
            raise self._create_error(f"it is for {config.platform}, and this machine is {get_host_platform()}")
        descriptors, diff_ids = manifest.layers or [], config.rootfs.diff_ids or []
        if len(descriptors) != len(diff_ids):
            raise self._create_error(f"its manifest has {len(descriptors)} layers, and its config {len(diff_ids)}")
        layers = [
            Layer(digest=descriptor.digest, size=descriptor.size, diff_id=diff_id)
            for descriptor, diff_id in zip(descriptors, diff_ids, strict=True)
        ]
        return ResolvedImage(
            digest=digest, reference=str(self._reference), config_json=config_data.decode(), layers=layers
        )

    def download_layer(self, layer: Layer, target: Path, on_bytes: Callable[[int], None]) -> None:
        """Write `layer` to `target`, resuming after a failure. `on_bytes` receives the number written so far."""
        digest = hashlib.sha256()

        def download_remainder() -> None:
            nonlocal digest
            headers = {"Range": f"bytes={file.tell()}-"} if 0 < file.tell() < layer.size else {}
            with self._session.open_response(f"blobs/{layer.digest}", headers) as response:
                if response.status != 206:
                    digest = hashlib.sha256()
                    file.truncate(file.seek(0))
                while file.tell() <= layer.size and (chunk := response.read1(_CHUNK_BYTES, decode_content=False)):
                    self._check_stop()
                    digest.update(chunk)
                    file.write(chunk)
                    on_bytes(file.tell())
            if file.tell() < layer.size:
                raise RegistryError(f"{layer.digest} ended at {file.tell():,} of {layer.size:,} bytes", temporary=True)

        with target.open("wb") as file:
            self._call_with_retry(download_remainder)
        if f"sha256:{digest.hexdigest()}" != layer.digest:
            raise self._create_error(f"the content of layer {layer.digest} does not match its digest")

    def _select_platform(self, descriptors: list[_Descriptor]) -> _Descriptor:
        matches = [item for item in descriptors if item.platform is None or str(item.platform) == get_host_platform()]
        if not matches:
            platforms = ", ".join(sorted({str(item.platform) for item in descriptors} - {"unknown/unknown"}))
            raise self._create_error(
                f"it is for {platforms or 'no platform'}, and this machine is {get_host_platform()}"
            )
        # The lowest variant, such as amd64 before amd64/v3, runs on every machine of a fleet.
        return min(matches, key=lambda item: (item.platform is None, item.platform.variant if item.platform else ""))

    def _fetch_document(self, kind: str, version: str) -> bytes:
        data = self._call_with_retry(partial(self._read_document, f"{kind}/{version}"))
        if len(data) > MAX_DOCUMENT_BYTES:
            raise self._create_error(f"{kind}/{version} is larger than {MAX_DOCUMENT_BYTES:,} bytes")
        if ":" in version and compute_digest(data) != version:
            raise self._create_error(f"the content of {kind}/{version} does not match its digest")
        return data

    def _read_document(self, path: str) -> bytes:
        with self._session.open_response(path, {"Accept": ", ".join(_ACCEPTED_TYPES)}) as response:
            data = b""
            while len(data) <= MAX_DOCUMENT_BYTES and (chunk := response.read(_CHUNK_BYTES)):
                data += chunk
            return data

    def _parse_document[Document: Model](self, model: type[Document], data: bytes) -> Document:
        try:
            return model.model_validate(json.loads(data.decode()))
        except ValidationError as error:
            problem = error.errors()[0]
            location = ".".join(map(str, problem["loc"]))
            raise self._create_error(f"it is not a valid container image ({location}: {problem['msg']})") from None
        except ValueError, RecursionError:
            raise self._create_error("the registry's response is not JSON") from None

    def _call_with_retry[Result](self, call: Callable[[], Result]) -> Result:
        try:
            return call_with_retry(
                call,
                _RETRY_POLICY,
                retry_on=_is_retryable,
                on_retry=lambda error, _: self._on_retry(f"retrying, because {error}"),
                check_stop=self._check_stop,
            )
        except RegistryError as error:
            delay = f" (it asks to wait {format_duration(round(error.retry_after))})" if error.retry_after else ""
            raise self._create_error(f"{error}{delay}", temporary=_is_retryable(error)) from None

    def _create_error(self, reason: str, *, temporary: bool = False) -> RegistryError:
        return RegistryError(f"cannot pull {self._reference}: {reason}", temporary=temporary)


def _is_retryable(error: Exception) -> bool:
    return isinstance(error, RegistryError) and error.temporary and (error.retry_after or 0) <= _MAX_RETRY_AFTER_SECONDS
