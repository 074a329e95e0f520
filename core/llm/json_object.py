"""Lenient JSON access: a value that is missing or has the wrong type reads as empty."""

import json
from typing import Any

_MAX_NUMBER = 1 << 48


class JsonObject:
    def __init__(self, value: Any) -> None:
        self.raw: dict[str, Any] = value if isinstance(value, dict) else {}

    def __bool__(self) -> bool:
        return bool(self.raw)

    def __getitem__(self, key: str) -> JsonObject:
        return JsonObject(self.raw.get(key))

    def __str__(self) -> str:
        return _sanitize(json.dumps(self.raw, ensure_ascii=False))

    def get_str(self, *keys: str) -> str:
        """Return the first non-empty string among the values of `keys`."""
        return next((_sanitize(value) for key in keys if isinstance(value := self.raw.get(key), str) and value), "")

    def get_strs(self, *keys: str) -> list[str]:
        """Return all non-empty strings among the values of `keys`, flattening lists."""
        lists = (value if isinstance(value := self.raw.get(key), list) else [value] for key in keys)
        return [_sanitize(item) for items in lists for item in items if isinstance(item, str) and item]

    def get_bool(self, key: str) -> bool:
        return self.raw.get(key) is True

    def get_number(self, key: str) -> float:
        value = self.raw.get(key)
        is_valid = isinstance(value, int | float) and 0 < value < _MAX_NUMBER
        return self.raw[key] if is_valid else 0

    def get_int(self, key: str) -> int:
        return int(self.get_number(key))

    def get_list(self, key: str) -> list[JsonObject]:
        items = self.raw.get(key)
        return [JsonObject(item) for item in items] if isinstance(items, list) else []

    def get_dict(self, key: str) -> dict[str, JsonObject]:
        return {_sanitize(name): JsonObject(value) for name, value in self[key].raw.items()}


def parse_object(line: bytes) -> JsonObject:
    try:
        return JsonObject(json.loads(line.decode("utf-8-sig", errors="replace")))
    except ValueError, RecursionError:
        return JsonObject(None)


def _sanitize(text: str) -> str:
    # JSON can encode a lone surrogate, as when a CLI truncates text inside an emoji.
    return text if text.isascii() else text.encode(errors="replace").decode()
