"""JSON encoding of documents, and pagination of long lists."""

import json
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import BaseModel

from evalfleet.errors import StoreError, UsageError, mask_passwords
from evalfleet.filesystem.scratch import get_scratch_root

_MAX_PAGE_ITEMS = 1000
_MAX_PAGE_BYTES = 256 << 10
# The exceptions that the store and the parsers raise for missing or corrupt data.
READ_ERRORS = (UsageError, StoreError, OSError, ValueError, KeyError)


def _to_serializable(value: object) -> object:
    if isinstance(value, BaseModel):
        return json.loads(value.model_dump_json())
    return {name: getattr(value, name) for name in value.__dataclass_fields__}  # type: ignore[attr-defined]


_ENCODER = json.JSONEncoder(default=_to_serializable, separators=(",", ":"), allow_nan=False)


def encode_document(document: object) -> str:
    """Encode `document` as ASCII JSON with `<` escaped, so that it is safe inside a script element."""
    try:
        text = _ENCODER.encode(document)
    except ValueError:
        # A signal may be NaN or infinite, which JSON cannot represent. Replace it with null.
        lenient = json.dumps(document, default=_to_serializable)
        text = _ENCODER.encode(json.loads(lenient, parse_constant=lambda _: None))
    return text.replace("<", "\\u003c")


def build_error_document(error: Exception) -> dict[str, str]:
    return {"problem": mask_passwords(str(error))}


def paginate(items: Iterable[object], max_bytes: int | None = None) -> Iterator[dict[str, Any]]:
    """Yield at least one page. The last has `cut` if `items` exceed `max_bytes`, or `damage` if reading them failed."""
    page_items: list[object] = []
    page_bytes = total_bytes = 0
    trailer: dict[str, object] = {}
    try:
        for item in items:
            total_bytes += (item_bytes := len(encode_document(item)))
            if max_bytes is not None and total_bytes > max_bytes:
                trailer["cut"] = True
                break
            if page_items and (len(page_items) == _MAX_PAGE_ITEMS or page_bytes + item_bytes > _MAX_PAGE_BYTES):
                yield {"items": page_items, "more": True}
                page_items, page_bytes = [], 0
            page_items.append(item)
            page_bytes += item_bytes
    except READ_ERRORS as error:
        trailer["damage"] = mask_passwords(str(error))
    yield {"items": page_items, "more": False, **trailer}


class PageSpool:
    """Random access to `pages`, which are generated on demand and spooled to a temporary file."""

    def __init__(self, pages: Iterator[object]) -> None:
        self._pages, self._lock, self._offsets = pages, threading.Lock(), [0]
        self._spool = tempfile.TemporaryFile(dir=get_scratch_root(None), buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._spool.close)

    def get_page(self, number: int) -> str | None:
        with self._lock:
            while len(self._offsets) <= number + 1:
                if (page := next(self._pages, None)) is None:
                    return None
                self._offsets.append(self._offsets[-1] + self._spool.write(encode_document(page).encode()))
            start, end = self._offsets[number : number + 2]
            return os.pread(self._spool.fileno(), end - start, start).decode()
