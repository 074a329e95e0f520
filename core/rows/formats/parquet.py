"""Parquet, through pyarrow, a few rows at a time."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from math import isfinite
from typing import IO, Any

from evalfleet.errors import UsageError
from evalfleet.rows.formats.base import Source, SourceFloat, SourceRecord, create_record
from evalfleet.rows.formats.streams import open_random_access

_BATCH_ROWS, _BUFFER_BYTES = 256, 1 << 20


def read_parquet(source: Source, stream: IO[bytes]) -> Iterator[SourceRecord]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise source.create_extra_error("parquet") from None
    with open_random_access(source, stream) as file:
        try:
            # Without `buffer_size`, a whole row group is read at once.
            reader = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            names = [name for name in reader.schema_arrow.names if not name.startswith("__index_level_")]
            number = 0
            for batch in reader.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                for values in zip(*map(_convert_column, batch.columns), strict=True):
                    number += 1
                    yield create_record(source, f"row {number}", dict(zip(batch.schema.names, values, strict=True)))
        except (pyarrow.ArrowException, ValueError) as error:
            raise UsageError(f"{source.path} is not a readable Parquet file: {error}") from None


def _convert_column(column: Any) -> list[Any]:
    if column.type == "float32":  # widened directly, 0.1 would become 0.10000000149
        column = column.cast("string").cast("float64")
    values: list[Any] = column.to_pylist()
    return values if column.type in ("string", "large_string", "int64") else list(map(_convert_value, values))


def _convert_value(value: Any) -> Any:
    """Return `value` as JSON data. NaN and binary data give None."""
    match value:
        case None | str() | int():
            return value
        case float():
            return value if isfinite(value) else None
        case Decimal():
            return SourceFloat(str(value))
        case dict():
            return {key: _convert_value(item) for key, item in value.items()}
        case list() | tuple():
            return list(map(_convert_value, value))
        case bytes():
            with suppress(UnicodeDecodeError):
                return value.decode()
            return None
    return value.isoformat() if isinstance(value, date | time) else str(value)
