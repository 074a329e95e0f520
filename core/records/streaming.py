"""Incremental JSON parsing and serialization, for collections that are too large to hold as Python objects."""

import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import batched, chain
from typing import Any

from pydantic import ValidationError
lazy import ijson

type Events = Iterator[tuple[str, Any]]
type Collectors = Mapping[str, Callable[[Iterator[Any]], object]]


class StreamedArray(list[Any]):
    """An array that `encode_document` reads from an iterable. A placeholder item makes it non-empty."""

    def __init__(self, items: Iterable[Any]) -> None:
        super().__init__([None])
        self._items = items

    def __iter__(self) -> Iterator[Any]:
        return iter(self._items)


class StreamedObject(dict[str, Any]):
    """An object that `encode_document` reads from an iterable of key-value pairs."""

    def __init__(self, pairs: Iterable[tuple[str, Any]]) -> None:
        super().__init__(placeholder=None)
        self._pairs = pairs

    def items(self) -> Any:
        return iter(self._pairs)


def encode_document(document: Any) -> bytes:
    """Return `document` as one line of JSON. pydantic's serializer would first collect the pairs of an object."""
    encoder, output = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":")), io.BytesIO()
    for tokens in batched(chain(encoder.iterencode(document), "\n"), 4096, strict=False):
        output.write("".join(tokens).encode())
    return output.getvalue()


@contextmanager
def _open_events(data: bytes) -> Iterator[Events]:
    """Report a syntax error as pydantic's own parser does."""
    try:
        yield ijson.basic_parse(io.BytesIO(data), use_float=True)
    except (ijson.JSONError, UnicodeDecodeError, RecursionError) as error:
        context = {"error": str(error).partition("\n")[0]}
        raise ValidationError.from_exception_data(
            "JSON", [{"type": "json_invalid", "input": "", "ctx": context}]
        ) from None


def parse_document(data: bytes, collectors: Collectors) -> Any:
    """Parse `data`. The array or object at a path in `collectors`, such as `/arms/*/cases`, is never built.

    Its collector must exhaust an iterator of its items or key-value pairs, and returns the value to use instead.
    """
    with _open_events(data) as events:
        (document,) = _iter_items(events, "", collectors)
        return document


def parse_keys(data: bytes, keys: set[str]) -> dict[str, Any]:
    """Return the top-level `keys` of `data`, parsing no further than the last of them."""
    found = {}
    with _open_events(data) as events:
        for key, value in _iter_pairs(events, "", {}) if next(events)[0] == "start_map" else ():
            found[key] = value
            if keys <= found.keys():
                break
    return found


def _parse_container(event: str, events: Events, path: str, collectors: Collectors) -> Any:
    if event == "start_map":
        return collectors.get(path, dict)(_iter_pairs(events, path, collectors))
    return collectors.get(path, list)(_iter_items(events, f"{path}/*", collectors))


def _iter_items(events: Events, path: str, collectors: Collectors) -> Iterator[Any]:
    for event, value in events:
        if event == "end_array":
            return
        yield _parse_container(event, events, path, collectors) if event in ("start_map", "start_array") else value


def _iter_pairs(events: Events, path: str, collectors: Collectors) -> Iterator[tuple[str, Any]]:
    for event, key in events:
        if event == "end_map":
            return
        event, value = next(events)
        if event in ("start_map", "start_array"):
            value = _parse_container(event, events, f"{path}/{key}", collectors)
        yield key, value
