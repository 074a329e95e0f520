"""Pinning a run to one sandbox type, and to one version of each program that its machines supply."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from evalfleet.errors import HarnessError
from evalfleet.records.base import Record, decode_record, load_record
from evalfleet.sandbox.base import Command, SandboxBackend, SandboxSpec, TruncatingBuffer
from evalfleet.store import Store, layout
from evalfleet.store.blobs import hash_file
from evalfleet.workers.runtime.cache import open_subdirectory

SANDBOX_TYPE = "sandbox type"
"""An item of the environment. Every other item is the name of a program."""
VERSION_ARGUMENTS = ("--version", "version", "-version")
_QUERY_TIMEOUT_SECONDS = 5
_MAX_CACHED_RUNS = 256


class Pin(Record):
    """The value that one item has throughout a run."""

    version: str | None = None
    version_argument: str | None = None
    """The argument that made the program print `version`."""
    sha256: str | None = None
    """The executable's digest, which is compared when either side has no version."""

    @property
    def value(self) -> str:
        """Empty for a pin that was released."""
        return self.version or (f"sha256:{self.sha256[:16]}" if self.sha256 else "")


@dataclass(frozen=True)
class Difference:
    item: str
    actual: str
    expected: str

    def __str__(self) -> str:
        return f"has {self.item} {self.actual}, and the run uses {self.expected}"


class EnvironmentMismatchError(HarnessError):
    def __init__(self, differences: list[Difference]) -> None:
        super().__init__(
            f"this machine {'; it '.join(map(str, differences))}. Match that and resume, or start a new run"
        )


@dataclass
class _Executable:
    """The observed versions and digest of one revision of a file."""

    path: str
    revision: tuple[int, ...]
    versions: dict[str, str | None] = field(default_factory=dict)
    """By version argument."""
    timed_out: bool = False

    @cached_property
    def sha256(self) -> str:
        return hash_file(Path(self.path))


class Environment:
    """One process's view of its machine's items and of each run's pins. Both are cached."""

    def __init__(self, store: Store, backend: SandboxBackend) -> None:
        self._store, self._backend = store, backend
        self._executables: dict[str, _Executable] = {}
        self._pins: dict[str, dict[str, Pin]] = {}
        self._rounds: dict[str, str] = {}

    def set_round(self, run: str, round: str) -> None:
        """Drop the cached pins of `run` if it has been resumed, since a resume may release them."""
        if self._rounds.get(run) != round:
            if len(self._rounds) >= _MAX_CACHED_RUNS:
                self._rounds, self._pins = {}, {}
            self._rounds[run], self._pins[run] = round, {}

    def load_pins(self, run: str, items: Iterable[str]) -> None:
        pins = self._pins.setdefault(run, {})
        for item in items:
            if item not in pins and (pin := load_record(self._store, layout.get_pin_key(run, item), Pin)) and pin.value:
                pins[item] = pin

    def find_differences(
        self, run: str, items: Iterable[str], check_stop: Callable[[], None] = lambda: None
    ) -> list[Difference]:
        """Compare this machine with the pins that are already loaded. Makes no store call."""
        pins = self._pins.get(run, {})
        differences = (self._compare_item(item, pins[item], check_stop) for item in items if item in pins)
        return [difference for difference in differences if difference]

    def pin_items(
        self, run: str, items: Mapping[str, tuple[str, ...]], check_stop: Callable[[], None]
    ) -> dict[str, str]:
        """Pin each of `items` that has no pin, and return all their values. Raise EnvironmentMismatchError.

        `items` maps each item to the version arguments that are safe to give it.
        """
        self.load_pins(run, items)
        pins = self._pins[run]
        # Compared again after each new pin: a machine that has lost one race must pin nothing more.
        while not (differences := self.find_differences(run, items, check_stop)):
            item = next((item for item in items if item not in pins), None)
            if item is None:
                return {item: pins[item].value for item in items}
            pins[item] = self._commit_pin(
                layout.get_pin_key(run, item), self._observe_item(item, items[item], check_stop)
            )
        raise EnvironmentMismatchError(differences)

    def _commit_pin(self, key: str, pin: Pin) -> Pin:
        """Return the committed pin, which is another process's if that one committed first."""
        winner = pin

        def choose_pin(stored: bytes | None) -> bytes | None:
            nonlocal winner
            winner = earlier if stored and (earlier := decode_record(Pin, stored, key)).value else pin
            return pin.encode() if winner is pin else None

        self._store.update(key, choose_pin)
        return winner

    def _observe_item(self, item: str, arguments: tuple[str, ...], check_stop: Callable[[], None]) -> Pin:
        if item == SANDBOX_TYPE:
            return Pin(version=self._backend.name)
        executable = self._find_executable(item)
        if executable is None:
            raise HarnessError(f"`{item}` is no longer on PATH", temporary=True)
        for argument in arguments:
            if version := self._get_version(executable, argument, check_stop):
                return Pin(version=version, version_argument=argument, sha256=executable.sha256)
        return Pin(sha256=executable.sha256)

    def _compare_item(self, item: str, pin: Pin, check_stop: Callable[[], None]) -> Difference | None:
        if item == SANDBOX_TYPE:
            actual = self._backend.name
        elif (executable := self._find_executable(item)) is None:
            return None  # reported as a missing requirement
        elif pin.version_argument and (version := self._get_version(executable, pin.version_argument, check_stop)):
            actual = version
        elif executable.sha256 == pin.sha256:
            return None
        else:
            actual = Pin(sha256=executable.sha256).value
        return None if actual == pin.value else Difference(item, actual, pin.value)

    def _find_executable(self, program: str) -> _Executable | None:
        if (path := shutil.which(program)) is None:
            return None
        status = os.stat(path)
        revision = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
        executable = self._executables.get(path)
        if executable is None or executable.revision != revision:
            executable = self._executables[path] = _Executable(path, revision)
        return executable

    def _get_version(self, executable: _Executable, argument: str, check_stop: Callable[[], None]) -> str | None:
        if argument not in executable.versions and not executable.timed_out:
            stdout, stderr = TruncatingBuffer(), TruncatingBuffer()
            with open_subdirectory(self._backend.scratch) as scratch, self._backend.acquire_trial_lock(check_stop):
                sandbox = self._backend.create_sandbox(
                    SandboxSpec(scratch, hidden_paths=(self._store.url,), check_stop=check_stop)
                )
                result = sandbox.run(Command([executable.path, argument], _QUERY_TIMEOUT_SECONDS, stdout, stderr))
            name = os.path.basename(executable.path)
            executable.timed_out = result.termination == "timeout"
            executable.versions[argument] = parse_version(name, f"{stdout}\n{stderr}") if result.code == 0 else None
        return executable.versions.get(argument)


def parse_version(program: str, output: str) -> str | None:
    """Return the first version number in `output`, without the platform and build details around it."""
    dotted = r"\d+(?:\.\d+)+(?:[\w.+-]*\w)?"
    labelled = rf"(?:\bv|\bversion:? |{re.escape(program)} )(\d[\w+-]*)"
    if match := re.search(dotted, output):
        return match[0]
    return match[1] if (match := re.search(labelled, output, re.IGNORECASE)) else None


def release_unused_pins(store: Store, run: str) -> None:
    """Release the pins of a run that has no evidence, so that a broken tool can be replaced before a resume."""
    if not any(key.endswith(f"/{layout.EVIDENCE}") for key in store.keys(layout.get_run_key(run, "trials/"))):
        for key in list(store.keys(layout.get_run_key(run, layout.ENVIRONMENT))):
            store.put(key, Pin().encode())  # a fleet's credentials need not allow a delete
