"""The public Python API. `evalfleet` exports its names."""

DEFAULT_STORE = "evalfleet-results"
