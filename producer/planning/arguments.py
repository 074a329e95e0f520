"""Parsing and checking parameters that several operations share."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import Field
from pathlib import Path
from typing import Any

from evalfleet.errors import UsageError
lazy from evalfleet.durations import parse_duration
lazy from evalfleet.settings import Limits, format_limit_error


class ArmError(UsageError):
    """The item of `arms` at `index` is invalid."""

    def __init__(self, index: int, problem: str) -> None:
        super().__init__(f"arms[{index}]: {problem}")
        self.index, self.problem = index, problem


@contextmanager
def attribute_errors_to_arm(index: int) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise ArmError(index, str(error)) from None


class RelativeArgv(list[str]):
    """A command from a --config file, whose paths are relative to `directory`."""

    def __init__(self, words: Iterable[str], directory: Path = Path()) -> None:  # pydantic copies with one argument
        super().__init__(words)
        self.directory = directory


def get_argv_directory(argv: object) -> Path:
    return argv.directory if isinstance(argv, RelativeArgv) else Path.cwd()


def list_keywords(field: Field[Any]) -> list[str]:
    """Return the name of a request's `field`, then the other spellings of its flag, with underscores."""
    flags = [name for flag in getattr(field.type, "__metadata__", ()) for name in flag.names if name.startswith("--")]
    return list(dict.fromkeys([field.name, *(flag.removeprefix("--").replace("-", "_") for flag in flags)]))


def split_names(values: str | Sequence[str] | None) -> list[str]:
    """Return the distinct items of a parameter that may be repeated or comma-separated."""
    items = (
        item.strip() for value in ([values] if isinstance(values, str) else values or ()) for item in value.split(",")
    )
    return list(dict.fromkeys(filter(None, items)))


def parse_names(flag: str, values: str | Sequence[str] | None, validate: Callable[[str], str]) -> list[str]:
    try:
        return [validate(name) for name in split_names(values)]
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def parse_timeout(flag: str, value: str | float | None, default: float) -> float:
    try:
        seconds = default if value is None else parse_duration(value) if isinstance(value, str) else value
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None
    if not 0 < seconds < math.inf:
        raise UsageError(f"{flag}: give a positive number of seconds, not {seconds}")
    return seconds


def parse_argv(flag: str, value: str | Sequence[str]) -> list[str]:
    try:
        argv = json.loads(value) if isinstance(value, str) else list(value)
    except json.JSONDecodeError:
        argv = None
    if not argv or not isinstance(argv, list) or not all(isinstance(word, str) for word in argv) or not argv[0]:
        raise UsageError(f"""{flag} must be a JSON list of strings, such as '["python3", "agent.py"]'""")
    return argv


def require_exactly_one(values_by_flag: Mapping[str, object]) -> None:
    given = [flag for flag, value in values_by_flag.items() if value is not None]
    if len(given) != 1:
        raise UsageError(f"give one of {', '.join(values_by_flag)}" + (f"; not {' and '.join(given)}" if given else ""))


def require_prerequisite(prerequisite: str, is_met: object, values_by_flag: Mapping[str, object]) -> None:
    for flag, value in values_by_flag.items():
        if value and not is_met:
            raise UsageError(f"{flag} goes only with {prerequisite}")


def check_run_size(trial_count: int, repeats: int, k: int, limits: Limits) -> None:
    if trial_count > limits.max_trials:
        raise UsageError(format_limit_error(f"a run of {trial_count:,} trials", limits, "max_trials"))
    if k > repeats:
        raise UsageError(f"--k {k} needs at least {k} trials of each case; raise --trials or lower --k")
