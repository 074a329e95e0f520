"""Finding which of a run's bases came from the setup cache."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from evalfleet.errors import CorruptDataError
from evalfleet.records.base import load_record
from evalfleet.records.evidence import BaseSnapshot
from evalfleet.records.plan import Plan, create_unique_slugs
from evalfleet.records.results import Results
from evalfleet.reports.formats.document import format_names
from evalfleet.store import Store, layout
from evalfleet.text import pluralize


def find_reused_bases(store: Store, plan: Plan) -> dict[str, str]:
    """Return the run that built each reused base, by task name."""

    def find_builder(case: str) -> str | None:
        with suppress(CorruptDataError):  # the task's trials report it
            base = load_record(store, layout.get_run_key(plan.run, f"bases/{case}.json"), BaseSnapshot)
            return base.built_by if base and base.built_by != plan.run else None
        return None

    if not any(task.cache_setup for task in plan.tasks):
        return {}
    slugs = create_unique_slugs([task.name for task in plan.tasks])
    cases = {task.name: case for task, case in zip(plan.tasks, slugs, strict=True) if task.cache_setup}
    with ThreadPoolExecutor(store.parallelism) as pool:
        return {name: run for name, run in zip(cases, pool.map(find_builder, cases.values()), strict=True) if run}


def describe_reused_bases(results: Results) -> list[str]:
    """Return the report's paragraph about reused bases, if the run has any."""
    if not results.reused_bases:
        return []
    tasks, runs = pluralize(len(results.reused_bases), "task"), sorted(set(results.reused_bases.values()))
    return [f"Setup was cached: {tasks} reused a base from run {format_names(runs, 3)}. --rebuild runs setup again."]
