"""Accounting for calls: their cost, their log, the budgets, and the time that they waited."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from evalfleet.llm.prices import compute_call_cost
from evalfleet.records.evidence import Usage
from evalfleet.records.model_calls import ModelCall
from evalfleet.workers.gateway.apis import Reply
from evalfleet.workers.runtime.run_limits import RunLimits

type Refusal = Literal["max_trial_cost", "max_cost", "unpriced"]
_MAX_MODELS = 20


@dataclass(kw_only=True)
class MeterOptions:
    limits: RunLimits
    has_budget: bool = False
    """Whether --max-cost refuses calls. A judge's calls only count towards it, since paid work must be graded."""
    max_trial_cost: float | None = None
    log_path: Path | None = None
    max_log_bytes: int = 0
    on_cost: Callable[[float], object] = lambda total: None


@dataclass
class Totals:
    usage: Usage | None = None
    known_cost: float = 0
    unpriced_model: str | None = None
    """A model whose price, or whose usage in some reply, is unknown."""
    models: dict[str, list[str]] = field(default_factory=dict)

    @property
    def cost(self) -> float | None:
        return self.known_cost if self.usage and self.unpriced_model is None else None


class Meter:
    """One thread prices and logs the calls in order, so that an admission sees the cost of every finished call."""

    def __init__(self, options: MeterOptions) -> None:
        self._options, self._executor, self.totals = options, ThreadPoolExecutor(1), Totals()
        self._failure: BaseException | None = None
        self._log_bytes = self._waiting_count = 0
        self._waits: tuple[float, float | None] = 0, None  # one value, since another thread reads it

    @property
    def wait_seconds(self) -> float:
        """The time during which at least one call was waiting."""
        total, since = self._waits
        return total + (time.monotonic() - since if since else 0)

    @contextmanager
    def measure_wait(self, call: ModelCall) -> Iterator[None]:
        start_time, self._waiting_count = time.monotonic(), self._waiting_count + 1
        self._waits = self.wait_seconds, start_time
        try:
            yield
        finally:
            call.wait_seconds += time.monotonic() - start_time
            self._waiting_count -= 1
            self._waits = self.wait_seconds, time.monotonic() if self._waiting_count else None

    def add_wait(self, call: ModelCall, seconds: float) -> None:
        """Count time that proved to be a wait only afterwards: a request that had to be retried."""
        call.wait_seconds += seconds
        if not self._waiting_count:
            self._waits = self.wait_seconds + seconds, None

    @property
    def needs_admission(self) -> bool:
        return self._options.limits.limits_calls or self._options.max_trial_cost is not None

    def admit_request(self) -> Future[Refusal | float]:
        """Return the reason to refuse a request, or else the seconds that it must wait."""
        future = self._executor.submit(self._admit_request)
        future.add_done_callback(self._keep_failure)
        return future

    def _admit_request(self) -> Refusal | float:
        options = self._options
        if options.max_trial_cost is not None:
            if self.totals.known_cost >= options.max_trial_cost:
                return "max_trial_cost"
            if self.totals.unpriced_model is not None:
                return "unpriced"
        if options.has_budget and options.limits.is_budget_spent():
            return "max_cost"
        return options.limits.reserve_request()

    def record_call(self, call: ModelCall, reply: Reply) -> None:
        self._executor.submit(self._record_call, call, reply).add_done_callback(self._keep_failure)

    def _keep_failure(self, future: Future[Any]) -> None:
        self._failure = self._failure or (None if future.cancelled() else future.exception())

    def _record_call(self, call: ModelCall, reply: Reply) -> None:
        totals, options, model, requested = self.totals, self._options, call.model or "", call.requested_model or ""
        if call.usage:
            # The price table may not yet list the dated name that an alias resolves to.
            names = [model, *([requested] if requested and model.startswith(requested) else [])]
            prices = (compute_call_cost(name, call.usage, reply.long_cache_writes) for name in names)
            call.cost = reply.cost or next(filter(None, prices), None)
            totals.usage = (totals.usage or Usage()) + call.usage
        if call.cost is None and (call.usage or (reply.is_generation and reply.has_stopped)):
            totals.unpriced_model = model
        if reply.model and sum(map(len, totals.models.values())) < _MAX_MODELS:
            totals.models[requested] = sorted({*totals.models.get(requested, []), model})
        totals.known_cost += call.cost or 0
        if options.log_path and self._log_bytes < options.max_log_bytes:
            with options.log_path.open("ab") as file:
                self._log_bytes += file.write(call.model_dump_json().encode() + b"\n")
        if call.cost:
            options.on_cost(totals.known_cost)
            options.limits.add_cost(call.cost)

    def close(self) -> None:
        """Wait until every call is recorded, and raise the first error in doing so."""
        self._executor.shutdown()
        if self._failure:
            raise self._failure
