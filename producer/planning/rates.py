"""Looking up the token prices of a rows run's models, which its plan records."""

import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
lazy from multiprocessing.connection import Connection

lazy from evalfleet.llm.prices import compute_cost
lazy from evalfleet.processes import can_fork, start_process
lazy from evalfleet.records.evidence import Usage

type Rates = dict[str, dict[str, float]]
_SAMPLE_TOKENS = 1000


def get_rates(models: Iterable[str | None]) -> Rates:
    rates = {}
    for model in filter(None, models):
        prices = {kind: compute_cost({model: Usage(**{kind: _SAMPLE_TOKENS})}) for kind in Usage.model_fields}
        if prices["input"] and prices["output"]:
            rates[model] = {kind: (price or 0) / _SAMPLE_TOKENS for kind, price in prices.items()}
    return rates


@contextmanager
def prefetch_rates(models: list[str | None]) -> Iterator[Callable[[], Rates]]:
    """Yield a function that returns the rates. Loading the price table is slow, so a child does it if it can fork."""
    if not any(models) or not can_fork():
        yield partial(get_rates, models)
        return
    child = start_process(partial(_send_rates, models))
    try:
        yield child.connection.recv
    finally:
        child.kill()


def _send_rates(models: list[str | None], parent: Connection) -> None:
    gc.disable()  # the table is many small objects, and this process exits once it is read
    parent.send(get_rates(models))
