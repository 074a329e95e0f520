"""The records that describe an active run and a live worker in Redis."""

from pydantic import Field

from evalfleet.base_models import Model
from evalfleet.records.base import FORMAT
from evalfleet.version import __version__


class ActiveRun(Model):
    run: str
    round: str
    """The chord's id, which changes at each resume."""
    store: str
    store_url: str
    format: int = FORMAT
    light: bool
    """Whether its jobs are I/O-bound, and so run beside trials instead of behind them."""
    queues: dict[str, list[str]]
    """The requirements of each queue's jobs, in text form."""


class WorkerInfo(Model):
    name: str
    store: str
    store_url: str
    format: int = FORMAT
    version: str = __version__
    sandbox: str
    slots: int
    draining: bool = False
    programs: list[str] = Field(default_factory=list)
    """Its installed agent CLIs, and the requirements of active runs that it satisfies."""
    lacks: dict[str, list[str]] = Field(default_factory=dict)
    """For each active queue, the requirements that it does not satisfy."""
    differences: dict[str, list[str]] = Field(default_factory=dict)
    """For each active queue, how its environment differs from the run's pins. `lacks` has the pinned values."""
    store_error: str | None = None
    """Why it cannot write to its store. It takes no jobs meanwhile."""
    disk_error: str | None = None
    """Why its scratch disk counts as full. It takes no jobs meanwhile."""
    spool_directory: str = ""
    spooled_runs: list[str] = Field(default_factory=list)
    """The runs with finished work in `spool_directory` that the store does not have yet."""

    @property
    def problem(self) -> str | None:
        """Why it takes no jobs of any run."""
        return f"cannot write to the store: {self.store_error}" if self.store_error else self.disk_error
