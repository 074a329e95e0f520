"""Go-style durations: 90s, 1h30m, 1.5h."""

import re
from typing import Annotated

from pydantic import BeforeValidator, WithJsonSchema

_SECONDS_PER_UNIT = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_COMPONENT = rf"(\d+(?:\.\d*)?|\.\d+)({'|'.join(_SECONDS_PER_UNIT)})"


def parse_duration(text: str) -> float:
    compact = text.replace(" ", "").lower().removeprefix("+")
    if not re.fullmatch(f"(?:{_COMPONENT})+", compact):
        raise ValueError(f"'{text}' is not a duration; write a number and a unit, such as 90s, 5m or 1h30m")
    seconds = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(_COMPONENT, compact))
    if seconds <= 0:
        raise ValueError(f"'{text}' is zero; give a duration above zero, such as 90s")
    return seconds


def format_duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.3g}s"
    minutes, remainder = divmod(round(seconds), 60)
    parts = zip((*divmod(minutes, 60), remainder), "hms", strict=True)
    return "".join(f"{count}{unit}" for count, unit in parts if count)


Duration = Annotated[
    float,
    BeforeValidator(lambda value: parse_duration(value) if isinstance(value, str) else value),
    WithJsonSchema({"type": "string", "examples": ["90s", "5m", "1h30m"]}),
]
"""Parsed from a duration string, and stored as seconds."""
