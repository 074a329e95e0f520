"""Batches of rows and their trials, stored as content-addressed blobs."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from evalfleet.errors import StoreError
from evalfleet.records.base import Record, decode_record
from evalfleet.store import Store, layout
from evalfleet.store.blobs import claim_blobs


@dataclass(slots=True)
class Assertion:
    """A check from a promptfoo test file."""

    type: str
    """Such as `icontains` or `not-equals`. Empty for a plain value, to which --match applies."""
    values: list[str]

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.type, ", ".join(self.values))))


@dataclass(slots=True)
class Row:
    id: str
    input: str
    expected: str
    digest: str
    """The digest of `input` and `expected`."""
    fields: dict[str, Any] = field(default_factory=dict)
    is_chat: bool = False
    """Whether `input` is the JSON of a list of chat messages."""
    is_list: bool | None = None
    """Whether `expected` is the JSON of a list. None if the source has no types, as in a table."""
    assertions: list[Assertion] | None = None
    """If set, all must hold, and `expected` describes them."""


@dataclass(slots=True)
class RowTrial:
    row: int
    """An index into `Batch.rows`."""
    repeat: int
    given: str | None = None
    """The trial's output, if --outputs supplied it."""
    arm: int = 0
    label: bool | None = None
    """The reference verdict on `given`, from --label-field."""


class Batch(Record):
    rows: list[Row]
    trials: list[RowTrial]

    def encode(self) -> bytes:
        return b'{"format":%d,%s\n' % (self.format, self.model_dump_json(exclude_defaults=True).encode()[1:])


def put_batch(store: Store, batch: Batch, *, run: str | None = None) -> str:
    """Pass `run` unless a start lock is held."""
    data = batch.encode()
    digest = hashlib.sha256(data).hexdigest()
    if not (claim_blobs(store, run, [digest]) if run else store.exists(layout.get_blob_key(digest))):
        store.put(layout.get_blob_key(digest), data)
    return digest


def load_batch(store: Store, digest: str) -> Batch:
    key = layout.get_blob_key(digest)
    data = store.get(key)
    if data is None or hashlib.sha256(data).hexdigest() != digest:
        raise StoreError(f"{key} in {store.url}, a batch of this run's rows, is missing or corrupt")
    return decode_record(Batch, data, key)
