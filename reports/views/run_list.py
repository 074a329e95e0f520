"""Run overviews and cards (one-line summaries), for `evalfleet runs` and the dashboard."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from functools import cache, partial
from itertools import chain
from typing import Literal

from pydantic import Field

from evalfleet.base_models import Model
from evalfleet.errors import CorruptDataError, StoreError, mask_passwords
from evalfleet.records.base import Record, load_record
from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome, Progress, Range, Results, RunState
from evalfleet.reports.formats.document import Block, Table, format_names, truncate_text
from evalfleet.reports.formats.numbers import format_percent, format_range, format_total_cost
from evalfleet.reports.views.evaluation import GateView, build_run_gate
from evalfleet.reports.views.run_report import ArmCounts
from evalfleet.runs.lookup import get_run_timestamp, load_progress
from evalfleet.runs.progress import get_run_state
from evalfleet.store import Store, layout

OVERVIEW_FILE = "overview.json"  # Stored only for a large run.
_MAX_SMALL_RUN_TRIALS = 200
_MAX_RUNS_PER_SECOND = 20
_SCORE_BINS = 10


class CaseSet(Model):
    """Digests that tell whether two runs are comparable, without reading their cases."""

    count: int
    ids: str
    contents: str
    """The digest of the cases' inputs and graders."""


class Overview(Results):
    """results.json without its cases."""

    tallies: list[ArmCounts] = Field(default_factory=list)
    """One entry per arm. Empty if the overview was derived from results.json."""
    score_counts: list[list[int]] = Field(default_factory=list)
    """For each arm, the number of trials with a score in each tenth from 0, and then with a score of 1."""
    gate: GateView | None = None
    """None for a calibration."""
    case_set: CaseSet | None = None
    """None in an overview that was stored without `gate` and `score_counts`."""


class ArmCard(Model):
    label: str
    model: str | None = None
    pass_at_1: float | None = None
    bounds: Range | None = None


class RunCard(Model):
    run: str
    state: RunState | Literal["damaged"]
    reason: str = ""
    """Why the run stopped early, or which record is corrupt."""
    name: str = ""
    kind: str = ""
    created: datetime | None = None
    regrade_of: str | None = None
    trials: int = 0
    passed: int = 0
    failed: int = 0
    errors: int = 0
    cost: float | None = None
    known_cost: float = 0
    """The sum over the trials that have a cost. `cost` is None unless all of them do."""
    seconds_left: float | None = None
    arms: list[ArmCard] = Field(default_factory=list)
    gate_exit_code: int | None = None
    """Set for a finished run that is not a calibration."""
    stopped_early: bool = False
    case_set: CaseSet | None = None
    is_stale: bool = False
    """True if the run was killed, so that the counts, which are from its last progress, may omit some grades."""


def is_large_run(trials: int) -> bool:
    return trials > _MAX_SMALL_RUN_TRIALS


def build_overview(store: Store, plan: Plan, results: Results, outcomes: Iterable[Outcome] | None = None) -> Overview:
    tallies = [] if outcomes is None else [ArmCounts() for _ in results.arms]
    score_counts = [[0] * (_SCORE_BINS + 1) for _ in tallies]
    for outcome in outcomes or ():
        tallies[outcome.arm].add(outcome)
        if outcome.score is not None:
            score_counts[outcome.arm][int(round(outcome.score * _SCORE_BINS, 9))] += 1
    return Overview.model_validate(
        dict(
            results.copy_without_cases(),
            grader_digests={},
            task_settings={},
            confirmations=[],
            tallies=tallies,
            score_counts=score_counts,
            gate=None if plan.kind == "calibration" else build_run_gate(store, plan, results),
            case_set=_build_case_set(results),
        )
    )


def _build_case_set(results: Results) -> CaseSet:
    cases = results.input_digests
    ids, contents = (
        _hash_unordered(case for case, _ in cases),
        _hash_unordered(chain(cases, results.grader_digests.items())),
    )
    return CaseSet(count=len(cases), ids=ids, contents=contents)


def _hash_unordered(items: Iterable[object]) -> str:
    total = sum(int.from_bytes(hashlib.blake2b(ascii(item).encode(), digest_size=8).digest()) for item in items)
    return f"{total % (1 << 64):016x}"


def load_final_overview(
    store: Store, run: str, progress: Progress | None, get_plan: Callable[[], Plan]
) -> Overview | None:
    """Return the stored overview, or None if the run is running (a resumed run's is stale) or has no results."""
    if progress is None:
        results = load_record(store, layout.get_run_key(run, layout.RESULTS), Results)
        return build_overview(store, get_plan(), results) if results else None
    if progress.state == "running":
        return None
    try:
        if is_large_run(progress.trials) and (
            overview := load_record(store, layout.get_run_key(run, OVERVIEW_FILE), Overview)
        ):
            return overview
        results = _load_required(store, run, layout.RESULTS, Results)
    except CorruptDataError as error:
        raise CorruptDataError(f"{error}; `evalfleet resume` rebuilds it from the grades") from None
    return build_overview(store, get_plan(), results)


def build_card(results: Results) -> RunCard:
    card = RunCard(**results.model_dump(include=RunCard.model_fields.keys() - {"arms"}))
    for arm in results.arms:
        bounds = arm.bounds.get("pass_at_1")
        card.arms.append(ArmCard(label=arm.label, model=arm.model, pass_at_1=arm.pass_at_1, bounds=bounds))
    if isinstance(results, Overview):
        card.known_cost = sum(tally.known_cost for tally in results.tallies)
        card.gate_exit_code = results.gate.exit_code if results.gate and results.state == "finished" else None
    return card


def read_card(store: Store, run: str) -> RunCard:
    """Return the card of `run`. A read error sets its state to "damaged" and is not raised."""
    card = RunCard(run=run, state="incomplete")
    get_plan = cache(lambda: _load_required(store, run, layout.PLAN, Plan))
    try:
        progress = load_progress(store, run)
        if not (progress and progress.state != "running" and is_large_run(progress.trials)):
            card = _build_progress_card(get_plan(), progress)
        if overview := load_final_overview(store, run, progress, get_plan):
            card = build_card(overview)
        card.known_cost = progress.tally.cost if progress else 0
    except (StoreError, OSError) as error:
        card.state, card.reason, card.is_stale = "damaged", mask_passwords(str(error)), False
    card.run = run
    return card


def _build_progress_card(plan: Plan, progress: Progress | None) -> RunCard:
    card = RunCard(
        **plan.model_dump(include={"run", "name", "kind", "created", "regrade_of"}),
        state=get_run_state(progress),
        trials=plan.trial_count,
        arms=[ArmCard(label=arm.label, model=arm.model) for arm in plan.arms],
    )
    if progress:
        counts = progress.tally
        card.passed, card.failed, card.errors = counts.passed, counts.failed, counts.errors
        card.cost = None if counts.unpriced or not counts.done else counts.cost
        card.seconds_left = progress.remaining_seconds if card.state == "running" else None
    if card.state == "incomplete":
        card.reason, card.is_stale = "Nothing is working on it; `evalfleet resume` continues it.", True
    return card


def _load_required[RecordT: Record](store: Store, run: str, name: str, record_type: type[RecordT]) -> RecordT:
    key = layout.get_run_key(run, name)
    if (record := load_record(store, key, record_type)) is None:
        raise CorruptDataError(f"{key} is missing")
    return record


def read_newest_cards(store: Store, ids: Sequence[str], count: int) -> list[RunCard]:
    """Return the first `count` cards, plus any created in the same second as the last, which `ids` cannot order."""
    last_second = get_run_timestamp(ids[count - 1]) if 0 < count < len(ids) else None
    ties = (run for run in ids[count : count + _MAX_RUNS_PER_SECOND] if get_run_timestamp(run) == last_second)
    with ThreadPoolExecutor(store.parallelism) as pool:
        cards = list(pool.map(partial(read_card, store), [*ids[:count], *ties]))
    cards.sort(
        key=lambda card: (get_run_timestamp(card.run), card.created.timestamp() if card.created else 0), reverse=True
    )
    return cards


def build_run_list(cards: Sequence[RunCard]) -> Iterator[Block]:
    yield Table(["Run", "Suite", "State", "Passed", "Errors", "Cost", "pass@1"], [_build_row(card) for card in cards])
    yield from (f"Run {card.run} is damaged: {card.reason}" for card in cards if card.state == "damaged")


def _build_row(card: RunCard) -> list[str]:
    done = card.passed + card.failed + card.errors
    state = card.state if card.state in ("finished", "damaged") else f"{card.state} {done:,}/{card.trials:,}"
    kind = "calibration" if card.kind == "calibration" else "regrade" if card.regrade_of else ""
    return [
        card.run,
        truncate_text(card.name, 60) + (f" ({kind})" if kind else ""),
        state,
        f"{card.passed:,}/{card.passed + card.failed:,}" if done else "",
        f"{card.errors:,}" if done else "",
        format_total_cost(card.cost, card.known_cost) if card.cost is not None or card.known_cost else "",
        format_names([_format_arm_rate(arm) for arm in card.arms], 3),
    ]


def _format_arm_rate(arm: ArmCard) -> str:
    if arm.pass_at_1 is not None:
        return f"{arm.label} {format_percent(arm.pass_at_1)}"
    return f"{arm.label} {format_range(arm.bounds)}" if arm.bounds else arm.label
