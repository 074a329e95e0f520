"""model_calls.jsonl: the gateway's record of an attempt's requests to a model."""

from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from pydantic import Field

from evalfleet.base_models import Model
from evalfleet.records.base import Record, get_utc_now
from evalfleet.records.evidence import Usage


class ModelCall(Model):
    """One request. The gateway's own retries of it are in the same line."""

    started: datetime = Field(default_factory=get_utc_now)
    host: str
    path: str
    status: int | None = None
    """The HTTP status that the caller received, or null if it received no response."""
    requested_model: str | None = None
    model: str | None = None
    """The model that the response names, or else the requested one."""
    usage: Usage | None = None
    cost: float | None = None
    """In US dollars; null when unknown."""
    seconds: float = 0
    wait_seconds: float = 0
    """The part of `seconds` that went to retries and to --rpm."""
    retried_statuses: list[int] = Field(default_factory=list)
    """The status of each response that the gateway retried. A failed connection is 502."""
    error: str | None = None
    cancelled: bool = False
    """True if the caller or the attempt ended before the response did. `usage` may then be incomplete."""


class AttemptCost(Record):
    """cost.json: what an attempt had spent, in case it is cancelled or killed before it stores any other record."""

    cost: float


def read_model_calls(path: Path) -> Iterator[ModelCall]:
    with path.open("rb") as file:
        yield from map(ModelCall.model_validate_json, file)
