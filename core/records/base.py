"""The base class of stored records, and reading and committing them."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Literal

from pydantic import ValidationError, field_validator

from evalfleet.base_models import Model
from evalfleet.errors import CorruptDataError, StoreError
from evalfleet.store import Store

FORMAT = 1
Status = Literal["pass", "fail", "error"]
Signals = dict[str, bool | int | float | str | None]


class Record(Model):
    """A JSON document in the store."""

    format: int = FORMAT

    @field_validator("format")
    @classmethod
    def _check_format(cls, number: int) -> int:
        if number != FORMAT:
            raise ValueError(f"this evalfleet reads format {FORMAT}, not {number}; upgrade it")
        return number

    def encode(self) -> bytes:
        return self.model_dump_json().encode() + b"\n"


def get_utc_now() -> datetime:
    return datetime.now(UTC)


@contextmanager
def translate_validation_error(name: str) -> Iterator[None]:
    """Raise `CorruptDataError` for a `ValidationError` in the stored object `name`."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        location = "".join(f"{part}: " for part in problem["loc"])
        raise CorruptDataError(f"{name} cannot be read: {location}{problem['msg']}") from None


def decode_record[AnyRecord: Record](record_type: type[AnyRecord], data: bytes, name: str) -> AnyRecord:
    with translate_validation_error(name):
        return record_type.model_validate_json(data)


def load_record[AnyRecord: Record](store: Store, key: str, record_type: type[AnyRecord]) -> AnyRecord | None:
    data = store.get(key)
    return None if data is None else decode_record(record_type, data, key)


def commit_record[AnyRecord: Record](store: Store, key: str, record: AnyRecord) -> AnyRecord:
    """Store `record` unless `key` exists. Return the record that is stored under `key`."""
    if store.create(key, record.encode()):
        return record
    stored = load_record(store, key, type(record))
    if stored is None:
        raise StoreError(f"{key} was deleted immediately after it was committed")
    return stored
