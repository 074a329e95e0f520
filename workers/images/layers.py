"""Fetching an image's layers into the machine's cache, from a registry or from the store."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from pydantic import ByteSize

from evalfleet.durations import format_duration
from evalfleet.errors import HarnessError, LimitError, StoppedError
from evalfleet.images.cache import ImageCache
from evalfleet.images.records import Layer, ResolvedImage
from evalfleet.images.reference import parse_reference
from evalfleet.runs.activity import ActivityWriter
from evalfleet.settings import Limits, format_limit_error
from evalfleet.store import Store, layout
from evalfleet.store.blobs import download_verified
lazy from evalfleet.images.registry import RegistryClient
lazy from evalfleet.images.unpack import unpack_layer

_CONCURRENT_LAYERS = 3
# 128 bits of a digest. Short, because a mount's options, which list every layer, must fit in a page.
_NAME_LENGTH = 32


def get_layer_name(layer: Layer) -> str:
    """Name it by content, so that images share it whatever their compression."""
    return layer.diff_id.removeprefix("sha256:")[:_NAME_LENGTH]


def get_archive_name(layer: Layer) -> str:
    return layer.digest.replace(":", "-")


class LayerFetcher:
    """Acquires the layers of one image. `label` names it in messages."""

    def __init__(
        self,
        image: ResolvedImage,
        label: str,
        *,
        store: Store,
        cache: ImageCache,
        mirrors: dict[str, str],
        limits: Limits,
        activity: ActivityWriter,
        check_stop: Callable[[], None],
    ) -> None:
        self._image, self._label, self._store, self._cache, self._mirrors = image, label, store, cache, mirrors
        self._limits, self._activity, self._check_job_stop = limits, activity, check_stop
        self._downloaded_bytes: dict[str, int] = {}
        self._missing_bytes = self._unpacked_bytes = 0
        self._has_failed = threading.Event()

    def acquire_directories(self, stack: ExitStack) -> tuple[Path, ...]:
        """Return the unpacked layers, lowest first, protected from eviction until `stack` closes."""
        # An overlay rejects a repeated directory, and a layer's last occurrence overrides its earlier ones.
        distinct = {layer.diff_id: layer for layer in reversed(self._image.layers)}
        return self._acquire_entries([*reversed(distinct.values())], get_layer_name, self._unpack_layer, stack)

    def acquire_archives(self, stack: ExitStack) -> tuple[Path, ...]:
        """Return the archive of each layer, protected from eviction until `stack` closes."""
        return self._acquire_entries(self._image.layers, get_archive_name, self._download_archive, stack)

    def _acquire_entries(
        self,
        layers: list[Layer],
        get_name: Callable[[Layer], str],
        create: Callable[[Layer, Path], int],
        stack: ExitStack,
    ) -> tuple[Path, ...]:
        def acquire_missing(layer: Layer, layer_stack: ExitStack) -> Path:
            try:
                self._check_stop()
                return self._cache.acquire_entry(get_name(layer), layer_stack, partial(create, layer), self._check_stop)
            except BaseException:
                self._has_failed.set()
                raise

        paths = [self._cache.acquire_existing(get_name(layer), stack) for layer in layers]
        if missing := {index: layers[index] for index, path in enumerate(paths) if path is None}:
            start_time, self._missing_bytes = time.monotonic(), sum(layer.size for layer in missing.values())
            if self._missing_bytes > self._limits.max_image:
                raise self._create_limit_error()
            with ThreadPoolExecutor(_CONCURRENT_LAYERS) as executor:
                futures = {
                    index: executor.submit(acquire_missing, layer, stack.enter_context(ExitStack()))
                    for index, layer in missing.items()
                }
            # The first failure stops the other layers, so theirs is not the cause.
            for index in sorted(futures, key=lambda index: isinstance(futures[index].exception(), StoppedError)):
                paths[index] = futures[index].result()
            if self._downloaded_bytes:
                seconds = format_duration(max(round(time.monotonic() - start_time), 1))
                self._activity.write_line(f"Pulled {self._label} in {seconds}.")
        return tuple(filter(None, paths))

    def _check_stop(self) -> None:
        self._check_job_stop()
        if self._has_failed.is_set():
            raise StoppedError

    def _download_archive(self, layer: Layer, target: Path) -> int:
        self._report_download(layer, 0)
        if self._image.reference:
            client = RegistryClient(
                parse_reference(self._image.reference),
                self._mirrors,
                self._check_stop,
                lambda message: self._activity.report_progress(f"Pulling {self._label}: {message}"),
            )
            client.download_layer(layer, target, partial(self._report_download, layer))
        else:
            digest = layer.digest.removeprefix("sha256:")
            download_verified(self._store, layout.get_blob_key(digest), digest, target)
            self._report_download(layer, layer.size)
        return layer.size

    def _report_download(self, layer: Layer, byte_count: int) -> None:
        self._downloaded_bytes[layer.digest] = byte_count
        done, total = ByteSize(sum(list(self._downloaded_bytes.values()))), ByteSize(self._missing_bytes)
        self._activity.report_progress(f"Pulling {self._label}: {done.human_readable()} of {total.human_readable()}")

    def _unpack_layer(self, layer: Layer, target: Path) -> int:
        with ExitStack() as stack:
            if not (archive := self._cache.acquire_existing(get_archive_name(layer), stack)):
                self._download_archive(layer, archive := target.with_name("archive"))
                stack.callback(archive.unlink)
            self._activity.report_progress(f"Unpacking {self._label}")
            try:
                max_bytes = self._limits.max_image - self._unpacked_bytes
                size = unpack_layer(archive, target, layer.diff_id, max_bytes, self._check_stop)
            except LimitError:
                raise self._create_limit_error() from None
            except HarnessError as error:
                message = f"cannot unpack layer {layer.digest} of {self._label}: {error}"
                raise HarnessError(message, temporary=error.temporary) from None
        self._unpacked_bytes += size
        return size

    def _create_limit_error(self) -> HarnessError:
        return HarnessError(format_limit_error(f"the size of {self._label}", self._limits, "max_image"))
