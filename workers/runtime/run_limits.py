"""The limits that all slots of a run share: --max-cost, --rpm, and the arms that have been stopped."""

import fcntl
import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Protocol

from evalfleet.errors import StoppedError
from evalfleet.records.plan import Plan

# When an arm's first trials all fail at the API, the rest would too.
_MAX_INITIAL_ERRORS = 3


class BudgetSpentError(StoppedError):
    """The run has spent its --max-cost, so no agent may start."""


class SharedState(Protocol):
    """Named values that last until the run is resumed. Each operation is atomic."""

    def get_values(self) -> dict[str, str]: ...

    def set_default(self, name: str, value: str) -> None: ...

    def increment(self, name: str, amount: float) -> float: ...

    def try_increment(self, name: str, amount: float) -> bool:
        """Return False at once if the state is unavailable. The other operations wait for it."""

    def reserve_interval(self, name: str, seconds: float) -> float:
        """Reserve the next free interval of the schedule `name`, and return the seconds until it starts."""


class FileState:
    """The state of a local run, whose slots are processes of one machine."""

    def __init__(self, path: Path) -> None:
        self._path = path

    @contextmanager
    def _edit_values(self) -> Iterator[dict[str, str]]:
        with self._path.open("a+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.seek(0)
            original = json.loads(file.read() or "{}")
            yield (values := dict(original))
            if values != original:
                file.truncate(0)
                file.write(json.dumps(values))

    def get_values(self) -> dict[str, str]:
        with self._edit_values() as values:
            return values

    def set_default(self, name: str, value: str) -> None:
        with self._edit_values() as values:
            values.setdefault(name, value)

    def increment(self, name: str, amount: float) -> float:
        with self._edit_values() as values:
            values[name] = str(float(values.get(name, 0)) + amount)
            return float(values[name])

    def try_increment(self, name: str, amount: float) -> bool:
        self.increment(name, amount)
        return True

    def reserve_interval(self, name: str, seconds: float) -> float:
        with self._edit_values() as values:
            now = time.monotonic()
            start = max(now, float(values.get(name, 0)))
            values[name] = str(start + seconds)
            return start - now


class RunLimits:
    def __init__(self, plan: Plan, state: SharedState, load_stored_cost: Callable[[], float]) -> None:
        self._plan, self._state, self._load_stored_cost = plan, state, load_stored_cost
        self._values: dict[str, str] = {}
        self._unshared_cost, self._is_cost_loaded = 0.0, False

    @property
    def limits_calls(self) -> bool:
        return self._plan.max_cost is not None or bool(self._plan.rpm)

    def is_budget_spent(self) -> bool:
        if self._plan.max_cost is None:
            return False
        if "cost" not in (values := self._state.get_values()):
            # No call is admitted before this, so the store's total includes none that `add_cost` counts.
            self._state.set_default("cost", str(self._load_stored_cost()))
            values = self._state.get_values()
        self._is_cost_loaded = True
        return float(values["cost"]) + self._unshared_cost >= self._plan.max_cost

    def add_cost(self, cost: float) -> None:
        """It never waits for an outage to end, which would delay the commit of paid work."""
        if self._plan.max_cost is not None and (self._is_cost_loaded or not self.is_budget_spent()):
            self._unshared_cost += cost
            if self._state.try_increment("cost", self._unshared_cost):
                self._unshared_cost = 0

    def reserve_request(self) -> float:
        """Return the seconds that a request must wait to comply with --rpm."""
        return self._state.reserve_interval("request", 60 / self._plan.rpm) if self._plan.rpm else 0

    def get_stop_reason(self, arm: int) -> str | None:
        self._values = self._state.get_values()
        return self._values.get(f"stopped:{arm}")

    def record_grade(self, arm: int) -> None:
        if f"graded:{arm}" not in self._values:
            self._state.try_increment(f"graded:{arm}", 1)

    def record_api_error(self, arm: int, message: str, *, stop_arm: bool) -> str | None:
        """Stop `arm` if its other trials would fail too. Return a reason to halt the run if every arm is stopped."""
        is_repeated = self._state.increment(f"errors:{arm}", 1) >= _MAX_INITIAL_ERRORS
        if stop_arm or (is_repeated and f"graded:{arm}" not in self._state.get_values()):
            self._state.set_default(f"stopped:{arm}", message)
        values = self._state.get_values()
        is_every_arm_stopped = all(f"stopped:{index}" in values for index in range(len(self._plan.arms)))
        return f"Stopped early: {message}" if is_every_arm_stopped else None
