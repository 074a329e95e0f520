"""The JSON documents that the dashboard renders, addressed by name.

runs  runs/<first run>                       a page of run cards, and the first run of the next page
id/<name>                                    the id of the run that `latest` or a prefix names, or null
run/<run>/card  run/<run>                    a run's card; its conclusion and statistics
run/<run>/running                            the ids of its running trials
run/<run>/groups  .../<index>                the fields that group its cases; the rates by one of them
run/<run>/<list>/<page>                      its `cases`, its `rows` or `signals`, and its `ablations`
trial/<run>/<trial>  .../<part>/<page>       a trial's details; its transcript, changes and logs
compare/<base>/<new>/<arms>  .../<page>      a comparison; its changed cases
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from functools import lru_cache, partial
from itertools import chain
from operator import call
from typing import Any

from evalfleet.compressed_sequence import CompressedSequence
from evalfleet.errors import StoreError, UsageError
from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome, Results, RunState
from evalfleet.reports.dashboard.ablations import iter_ablated_files
from evalfleet.reports.dashboard.comparison import build_comparison_summary, list_changed_cases
from evalfleet.reports.dashboard.pagination import (
    READ_ERRORS,
    PageSpool,
    build_error_document,
    encode_document,
    paginate,
)
from evalfleet.reports.dashboard.run_documents import (
    build_groups_document,
    build_run_document,
    build_run_lists,
    is_run_stored,
    list_group_fields,
)
from evalfleet.reports.dashboard.trial_documents import build_trial_document, iter_trial_part
from evalfleet.reports.views.run_list import (
    Overview,
    RunCard,
    build_card,
    build_overview,
    load_final_overview,
    read_card,
    read_newest_cards,
)
from evalfleet.reports.views.trial_view import TRIAL_PARTS, TrialView, get_trial_by_id
from evalfleet.runs.live import list_running_trials
from evalfleet.runs.lookup import (
    find_run,
    iter_aggregated_outcomes,
    list_run_ids,
    load_plan,
    load_progress,
    load_results,
)
from evalfleet.runs.progress import get_run_state
from evalfleet.store import Store, layout

Summarizer = Callable[[Store, Plan, Iterable[Outcome], RunState], tuple[Results, Collection[Outcome]]]
"""Computes the results of an unfinished run from its grades, reusing the given outcomes."""

# The first page is short because it blocks the first paint.
_FIRST_PAGE_RUNS, _LATER_PAGE_RUNS = 20, 100


class DocumentSource:
    def __init__(self, store: Store, summarize: Summarizer, cached_run_count: int = 0) -> None:
        """Cache the results of `cached_run_count` runs. Use 0 if later changes to the store must be visible."""
        self.store, self._summarize = store, summarize
        self._get_results = lru_cache(cached_run_count)(self._read_results)
        self._get_outcomes = lru_cache(cached_run_count)(self._read_outcomes)
        self.get_plan = lru_cache(maxsize=8)(self._load_plan)
        self._get_group_fields = lru_cache(maxsize=8)(lambda run: list_group_fields(store, self.get_plan(run)))
        self._get_recounted_card = lru_cache(maxsize=64)(self._recount_card)
        # LRU caches of one-element lists, each holding the latest value for its key.
        self._get_list_slot: Callable[[tuple[str, ...]], list[PageSpool]] = lru_cache(maxsize=16)(lambda name: [])
        self._get_outcome_slot: Callable[[str], list[Collection[Outcome]]] = lru_cache(maxsize=2)(lambda run: [])

    def get(self, name: Sequence[str]) -> str | None:
        """Return the encoded document, or None if `name` is invalid. A read error gives an error document."""
        try:
            if name and name[-1].isdecimal() and len(name[-1]) < 9 and self._get_list_loader(name[:-1]):
                return self._get_page(tuple(name[:-1]), int(name[-1]))
            document = self._build_document(name)
        except READ_ERRORS as error:
            return encode_document(build_error_document(error))
        return None if document is None else encode_document(document)

    def _build_document(self, name: Sequence[str]) -> object:
        match name:
            case ["runs"]:
                return self._list_runs(None, _FIRST_PAGE_RUNS)
            case ["runs", first]:
                return self._list_runs(first, _LATER_PAGE_RUNS)
            case ["id", run]:
                return self._resolve_run(run)
            case ["run", run, "card"]:
                return self._load_card(run)
            case ["run", run, "running"]:
                return {"trials": [running.trial for running in list_running_trials(self.store, run)]}
            case ["run", run, "groups"]:
                return {"fields": self._get_group_fields(run)}
            case ["run", run, "groups", index]:
                by = {str(number): field for number, field in enumerate(self._get_group_fields(run))}.get(index)
                plan = self.get_plan(run)
                return None if by is None else build_groups_document(self.store, plan, self._get_results(run), by)
            case ["run", run]:
                return build_run_document(self.store, self.get_plan(run), self._load_overview(run))
            case ["trial", run, trial]:
                return build_trial_document(self.get_plan(run), self.load_trial(run, trial))
            case ["compare", base, new, arms]:
                return build_comparison_summary(self._get_results(base), self._get_results(new), arms)
        return None

    def _get_list_loader(self, name: Sequence[str]) -> Callable[[], Iterable[object]] | None:
        match name:
            case ["run", run, "cases" | "rows" | "signals" as part]:
                return lambda: build_run_lists(self.store, self.get_plan(run), partial(self._get_outcomes, run)).get(
                    part, ()
                )
            case ["run", run, "ablations"]:
                return lambda: iter_ablated_files(self.store, self.get_plan(run))
            case ["trial", run, trial, part] if part in TRIAL_PARTS:
                return lambda: iter_trial_part(self.store, run, self.load_trial(run, trial), part)
            case ["compare", base, new, arms]:
                return partial(self._list_changed_cases, base, new, arms)
        return None

    def iter_pages(self, name: Sequence[str]) -> Iterator[dict[str, Any]]:
        load_items = self._get_list_loader(name)
        assert load_items, name
        # `map` defers the call, so that `paginate` handles its errors.
        return paginate(chain.from_iterable(map(call, [load_items])))

    def _get_page(self, name: tuple[str, ...], number: int) -> str | None:
        """Return a page. Page 0 reloads the list, and later pages continue that snapshot for consistency."""
        slot = self._get_list_slot(name)
        if number == 0 or not slot:
            slot[:] = [PageSpool(self.iter_pages(name))]
        return slot[0].get_page(number)

    def clear_run_cache(self) -> None:
        self._get_results.cache_clear()
        self._get_outcomes.cache_clear()

    def _load_plan(self, run: str) -> Plan:
        # The directory name is the run id, even if the directory was copied from another run.
        return load_plan(self.store, run).model_copy(update={"run": run})

    def load_trial(self, run: str, trial: str) -> TrialView:
        return TrialView(self.store, self.get_plan(run), get_trial_by_id(self.get_plan(run), trial))

    def _resolve_run(self, name: str) -> dict[str, str | None]:
        # A damaged run has no plan, but it is listed.
        if is_run_stored(self.store, name) or name in list_run_ids(self.store):
            return {"run": name}
        try:
            return {"run": find_run(self.store, name).run}
        except UsageError as error:
            return {"run": None, "reason": str(error)}

    def _load_card(self, run: str) -> RunCard:
        if not (card := read_card(self.store, run)).is_stale:
            return card
        progress = load_progress(self.store, run)
        recounted = self._get_recounted_card(run, progress.updated) if progress else self._recount_card(run, None)
        return recounted.model_copy(update={"reason": card.reason if recounted.state != "finished" else ""})

    def _recount_card(self, run: str, last_progress_time: datetime | None) -> RunCard:
        """Build a killed run's card from its grades. `last_progress_time` is the cache key, which a resume changes."""
        return build_card(self._load_overview(run))

    def _list_runs(self, first: str | None, count: int) -> dict[str, object]:
        all_ids = list_run_ids(self.store)
        ids = all_ids[all_ids.index(first) :] if first in all_ids else all_ids
        cards = read_newest_cards(self.store, ids, count)
        return {"total": len(all_ids), "cards": cards, "next": next(iter(ids[len(cards) :]), None)}

    def _has_ended(self, run: str) -> bool:
        progress = load_progress(self.store, run)
        return not (progress and progress.state == "running") and self.store.exists(
            layout.get_run_key(run, layout.RESULTS)
        )

    def _compute_partial_results(self, run: str) -> tuple[Results, Collection[Outcome]]:
        known, state = self._get_outcome_slot(run), get_run_state(load_progress(self.store, run))
        results, outcomes = self._summarize(self.store, self.get_plan(run), chain(*known), state)
        known[:] = [outcomes]
        return results, outcomes

    def _load_overview(self, run: str) -> Overview:
        plan = self.get_plan(run)
        with suppress(StoreError):
            if stored := load_final_overview(self.store, run, load_progress(self.store, run), lambda: plan):
                if stored.tallies and stored.case_set:
                    return stored
                return build_overview(self.store, plan, self._get_results(run), self._get_outcomes(run))
        # The card or the grid reports the corruption; the grades may still be intact.
        return build_overview(self.store, plan, *self._compute_partial_results(run))

    def _read_results(self, run: str) -> Results:
        results = (self._has_ended(run) and load_results(self.store, run)) or self._compute_partial_results(run)[0]
        return results.model_copy(update={"run": run})

    def _read_outcomes(self, run: str) -> Collection[Outcome]:
        if self._has_ended(run) and (
            outcomes := CompressedSequence(Outcome, iter_aggregated_outcomes(self.store, run))
        ):
            return outcomes
        return self._compute_partial_results(run)[1]

    def _list_changed_cases(self, base: str, new: str, arms: str) -> Iterable[object]:
        before, after = ((self._get_results(run), self._get_outcomes(run)) for run in (base, new))
        return list_changed_cases(before, after, arms)
