"""Compressed in-memory sequences of up to millions of items, with sorting and lookup in bounded memory."""

import heapq
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache
from itertools import batched, islice
from typing import Any

from pydantic import TypeAdapter

_CHUNK_SIZE = 1024
# A merge holds one decompressed chunk of each sorted run.
_SORT_RUN_SIZE, _MERGE_CHUNK_SIZE = 8192, 128


@cache
def get_type_adapter(item_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(item_type)


def iter_chunks[Item](items: Iterable[Item]) -> Iterator[list[Item]]:
    return map(list, batched(items, _CHUNK_SIZE, strict=False))


class CompressedSequence[Item](Collection[Item]):
    """An append-only sequence of `item_type`, held as chunks of compressed JSON."""

    def __init__(self, item_type: Any, items: Iterable[Item] = (), chunk_size: int = _CHUNK_SIZE) -> None:
        self._list_type, self._chunk_size = list[item_type], chunk_size
        self._chunks: list[bytes] = []
        self._tail: list[Item] = []
        self.extend(items)

    def append(self, item: Item) -> None:
        self._tail.append(item)
        if len(self._tail) == self._chunk_size:
            self._chunks.append(zlib.compress(get_type_adapter(self._list_type).dump_json(self._tail), 1))
            self._tail = []

    def extend(self, items: Iterable[Item]) -> None:
        for item in items:
            self.append(item)

    def __iter__(self) -> Iterator[Item]:
        for chunk in self._chunks:
            yield from get_type_adapter(self._list_type).validate_json(zlib.decompress(chunk))
        yield from self._tail

    def __len__(self) -> int:
        return len(self._chunks) * self._chunk_size + len(self._tail)

    def __contains__(self, item: object) -> bool:
        return any(item == candidate for candidate in self)

    def __eq__(self, next_key: object) -> bool:
        return isinstance(next_key, CompressedSequence) and (self._chunks, self._tail) == (
            next_key._chunks,
            next_key._tail,
        )


def iter_sorted[Item](item_type: Any, items: Iterable[Item], key: Callable[[Item], Any]) -> Iterator[Item]:
    """Yield `items` sorted by `key`, using a merge sort over compressed runs."""
    remaining = iter(items)
    sorted_runs = []
    while len(run := sorted(islice(remaining, _SORT_RUN_SIZE), key=key)) == _SORT_RUN_SIZE:
        sorted_runs.append(CompressedSequence[Item](item_type, run, _MERGE_CHUNK_SIZE))
        run.clear()
    return heapq.merge(*sorted_runs, run, key=key)


class SequentialLookup[Item]:
    """Looks up unique keys in an iterator of pairs. Only skipped pairs are buffered."""

    def __init__(self, pairs: Iterable[tuple[str, Item]]) -> None:
        self._unread = iter(pairs)
        self._skipped: dict[str, Item] = {}

    def pop(self, key: str) -> Item | None:
        if key in self._skipped:
            return self._skipped.pop(key)
        for next_key, value in self._unread:
            if next_key == key:
                return value
            self._skipped[next_key] = value
        return None

    def iter_remaining(self) -> Iterator[tuple[str, Item]]:
        """Yield the pairs that were not popped, in order."""
        yield from self._skipped.items()
        yield from self._unread
