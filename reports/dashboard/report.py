"""report.html: the dashboard with the documents of one run embedded. It is rebuilt at every aggregation."""

from collections.abc import Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import islice

from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome, Results
from evalfleet.reports.dashboard.page import render_page
from evalfleet.reports.dashboard.pagination import READ_ERRORS, build_error_document, encode_document, paginate
from evalfleet.reports.dashboard.run_documents import (
    build_groups_document,
    build_run_document,
    build_run_lists,
    iter_row_lines,
    list_group_fields,
)
from evalfleet.reports.dashboard.trial_documents import build_trial_document, iter_trial_part
from evalfleet.reports.views.run_list import OVERVIEW_FILE, build_card, build_overview, is_large_run
from evalfleet.reports.views.trial_view import TrialView, get_trial_by_id
from evalfleet.store import Store

# These limits keep the page under about 11 MB and its build time bounded for any run size.
_MAX_TRIALS = 20
_MAX_SEARCHED_ROWS = 20_000
_MAX_LIST_BYTES = 512 << 10
_MAX_PART_BYTES = 96 << 10
_MAX_FILE_BYTES = 4 << 20


def render_dashboard_files(
    store: Store, plan: Plan, results: Results, outcomes: Collection[Outcome]
) -> Iterator[tuple[str, bytes]]:
    overview, run = build_overview(store, plan, results, outcomes), plan.run
    if is_large_run(results.trials):
        yield OVERVIEW_FILE, overview.encode()
    documents: dict[str, object] = {
        f"run/{run}/card": build_card(overview),
        f"run/{run}": build_run_document(store, plan, overview),
    }
    lists = build_run_lists(store, plan, lambda: outcomes)
    if plan.rows and is_large_run(results.trials):
        lists["rows"] = _iter_rows_failures_first(store, plan, results)
    for name, items in lists.items():
        documents |= _name_pages(f"run/{run}/{name}", paginate(items, _MAX_LIST_BYTES))
    if plan.tasks or results.trials <= _MAX_SEARCHED_ROWS:
        documents |= _build_group_documents(store, plan, results)
    if plan.tasks:
        with ThreadPoolExecutor(store.parallelism) as pool:
            trial_ids = [outcome.trial for outcome in _select_embedded(outcomes)]
            for trial_documents in pool.map(partial(_build_trial_documents, store, plan), trial_ids):
                documents |= trial_documents
    yield "report.html", render_page("report", store, documents, run=run, runs=[run])


def _build_group_documents(store: Store, plan: Plan, results: Results) -> dict[str, object]:
    name, fields, total_bytes = f"run/{plan.run}/groups", list_group_fields(store, plan), 0
    documents: dict[str, object] = {name: {"fields": fields}}
    for index, field in enumerate(fields):
        total_bytes += len(encode_document(document := build_groups_document(store, plan, results, field)))
        if total_bytes > _MAX_LIST_BYTES:
            break
        documents[f"{name}/{index}"] = document
    return documents


def _name_pages(name: str, pages: Iterator[object]) -> dict[str, object]:
    return {f"{name}/{number}": document for number, document in enumerate(pages)}


def _iter_rows_failures_first(store: Store, plan: Plan, results: Results) -> Iterator[dict[str, object]]:
    """Yield failed and errored rows first, because the page may be truncated."""
    searched = islice(iter_row_lines(store, plan), _MAX_SEARCHED_ROWS)
    unsuccessful = (row for row in searched if row["status"] in ("fail", "error"))
    yielded = set()
    for row in islice(unsuccessful, results.failed + results.errors):
        yielded.add(row["trial"])
        yield row
    yield from (row for row in iter_row_lines(store, plan) if row["trial"] not in yielded)


def _select_embedded(outcomes: Collection[Outcome]) -> Iterable[Outcome]:
    """Return all outcomes of a small run; otherwise those that did not pass, preferring distinct cases and arms."""
    if len(outcomes) <= _MAX_TRIALS:
        return outcomes
    distinct: dict[tuple[str, int], Outcome] = {}
    duplicates: list[Outcome] = []
    for outcome in outcomes:
        if outcome.status == "pass" or len(distinct) == _MAX_TRIALS:
            continue
        if distinct.setdefault((outcome.case, outcome.arm), outcome) is not outcome and len(duplicates) < _MAX_TRIALS:
            duplicates.append(outcome)
    return [*distinct.values(), *duplicates][:_MAX_TRIALS]


def _build_trial_documents(store: Store, plan: Plan, trial: str) -> dict[str, object]:
    name = f"trial/{plan.run}/{trial}"
    try:
        view = TrialView(store, plan, get_trial_by_id(plan, trial))
    except READ_ERRORS as error:
        return {name: build_error_document(error)}
    documents: dict[str, object] = {name: build_trial_document(plan, view)}
    if len(encode_document(documents[name])) > _MAX_PART_BYTES:
        return {}
    for part in view.parts:
        # A diff requires the base snapshot, which may be gigabytes.
        if part != "changes" and (view.files[view.get_part_file(part)] or 0) <= _MAX_FILE_BYTES:
            documents |= _name_pages(
                f"{name}/{part}", paginate(iter_trial_part(store, plan.run, view, part), _MAX_PART_BYTES)
            )
    return documents
