from tests.support.containers import run_in_slot  # noqa: F401
