"""The EVALFLEET_* environment variables, their defaults and the reasons for them."""

import os
from pathlib import Path
from typing import Literal

from pydantic import ByteSize, PositiveInt, ValidationError

from evalfleet.base_models import Model
from evalfleet.durations import Duration
from evalfleet.errors import UsageError

MIB = 1 << 20
GIB = 1 << 30


class Limits(Model):
    """Read by the producer and stored in the plan, so that all workers enforce the same limits."""

    max_bundle: ByteSize = ByteSize(2 * GIB)
    max_change: ByteSize = ByteSize(GIB)
    max_log: ByteSize = ByteSize(256 * MIB)
    max_row: ByteSize = ByteSize(4 * MIB)
    max_trials: PositiveInt = 1_000_000
    # Enough for a parallel Rust, Go or webpack build.
    max_memory: ByteSize = ByteSize(8 * GIB)
    max_disk: ByteSize = ByteSize(8 * GIB)
    # Unpacked. Benchmark images with CUDA or a full toolchain reach 20 GiB.
    max_image: ByteSize = ByteSize(64 * GIB)
    max_processes: PositiveInt = 1024


class Settings(Limits):
    """The settings of one machine."""

    sandbox: Literal["auto", "bubblewrap", "process"] = "auto"
    scratch: Path | None = None
    # A few bases with their dependencies installed.
    max_cache: ByteSize = ByteSize(10 * GIB)
    # `[REGISTRY=]HOST[/PREFIX]`, separated by commas. REGISTRY defaults to docker.io.
    registry_mirror: str = ""
    # Long, because a worker that gives up on the store may lose results that cost money.
    store_retry_timeout: Duration = 900.0
    # How long the gateway retries a model's API. Long, because a new attempt would pay for the same work again.
    model_retry_timeout: Duration = 300.0
    # How long a job's lease lasts without renewal before another worker may take it over.
    lease: Duration = 10.0

    @property
    def limits(self) -> Limits:
        return Limits(**{name: getattr(self, name) for name in Limits.model_fields})


def load_settings(model: type[Settings]) -> Settings:
    """Read `model` from the environment. Importing pydantic-settings would add a tenth to a short command."""
    values = {name: value for name in model.model_fields if (value := os.environ.get(_get_variable_name(name)))}
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        name, message = str(problem["loc"][0]), problem["msg"].removeprefix("Value error, ")
        raise UsageError(f"{_get_variable_name(name)}={values[name]}: {message}") from None


def _get_variable_name(name: str) -> str:
    return f"EVALFLEET_{name.upper()}"


def format_limit_error(subject: str, limits: Limits, name: str) -> str:
    """Return the error message for `subject` exceeding the limit `name`, with the variable that raises it."""
    limit = getattr(limits, name)
    formatted = limit.human_readable() if isinstance(limit, ByteSize) else f"{limit:,}"
    return f"{subject} passed the limit of {formatted} ({_get_variable_name(name)})"
