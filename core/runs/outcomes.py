"""Deriving a run's outcomes from its trials' grade and error records."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from operator import attrgetter

from evalfleet.compressed_sequence import CompressedSequence, iter_chunks, iter_sorted
from evalfleet.errors import CorruptDataError
from evalfleet.records.base import load_record
from evalfleet.records.evidence import Grade, TrialError
from evalfleet.records.plan import Plan, Trial
from evalfleet.records.results import Outcome
from evalfleet.runs.lookup import iter_aggregated_outcomes
from evalfleet.store import Store, layout

# Up to this many trials, a listing per trial is faster than one listing of the whole run.
_MAX_PER_TRIAL_LISTINGS = 32


def create_outcome(trial: Trial, record: Grade | TrialError) -> Outcome:
    outcome = Outcome(trial.id, trial.task.name, trial.arm, trial.repeat, record.status)
    failing = [grade for grade in record.grades if grade.gating and grade.status == "fail"]
    if isinstance(record, TrialError):
        outcome.detail = _get_first_line(record.message)
    elif failing:
        outcome.failing = [grade.id for grade in failing]
        outcome.detail = _get_first_line(failing[0].detail)
    if isinstance(record, Grade):
        outcome.not_ablated, outcome.score = record.not_ablated or None, record.score
        outcome.unscored = outcome.score is None or None
    for grade in record.grades:
        for name, value in grade.signals.items():
            outcome.signals[f"{grade.id}.{name}" if name in outcome.signals else name] = value
        if not grade.gating:  # It does not affect the status, so reports would not otherwise show it.
            outcome.signals[grade.id] = None if grade.status == "error" else grade.status == "pass"
            if grade.status == "error":
                outcome.grader_errors = (outcome.grader_errors or {}) | {grade.id: _get_first_line(grade.detail)}
    outcome.judge_cost = sum(grade.cost or 0 for grade in record.grades) or None
    if agent := record.agent:
        outcome.ending, outcome.version = agent.ending, agent.version
        outcome.seconds, outcome.models = agent.seconds, agent.models or None
        if agent.cost is not None or (agent.cost_of_retries and record.status == "error"):
            outcome.cost = (agent.cost or 0) + agent.cost_of_retries
        outcome.tokens = agent.usage.total if agent.usage else None
    return outcome


def _get_first_line(text: str) -> str:
    return text.strip().partition("\n")[0][:300]


def load_trial_record(store: Store, run: str, trial: str, keys: list[str] | None = None) -> Grade | TrialError | None:
    """Return the trial's grade, or else its latest error. Passing its `keys` saves a listing."""
    grade = layout.get_trial_key(run, trial, layout.GRADE)
    if keys is None:
        keys = list(store.keys(layout.get_trial_key(run, trial, "")))
    try:
        if grade in keys:
            return load_record(store, grade, Grade)
        errors = [load_record(store, key, TrialError) for key in keys if key.endswith(f"/{layout.ERROR}")]
    except CorruptDataError as error:  # only this trial becomes an error
        return TrialError(task="", trial=trial, step="worker", message=f"{error}; delete it, then resume the run")
    return max(filter(None, errors), key=lambda error: error.created, default=None)


def delete_stale_summary(store: Store, run: str) -> None:
    """Delete results.json and trials.jsonl if the latter is corrupt or counts a grade that was deleted."""
    with suppress(CorruptDataError):
        counted = {outcome.trial for outcome in iter_aggregated_outcomes(store, run) if outcome.status != "error"}
        keys = store.keys(layout.get_run_key(run, "trials/")) if counted else ()
        counted.difference_update(key.split("/")[3] for key in keys if key.endswith(layout.GRADE))
        if not counted:
            return
    for name in (layout.RESULTS, layout.TRIALS):
        store.delete(layout.get_run_key(run, name))


def read_outcomes(store: Store, plan: Plan, known: Iterable[Outcome] = ()) -> CompressedSequence[Outcome]:
    """Return all outcomes so far, in plan order. Grades are immutable, so those in `known` are not read again."""
    outcomes: CompressedSequence[Outcome] = CompressedSequence(Outcome)
    get_index, graded = _create_index_lookup(plan), bytearray(plan.trial_count)
    for outcome in known:
        if outcome.status != "error" and (index := get_index(outcome.trial)) is not None and not graded[index]:
            graded[index] = True
            outcomes.append(outcome)

    def read_outcome(candidate: tuple[int, list[str] | None]) -> Outcome | None:
        trial = plan.get_trial(candidate[0])
        record = load_trial_record(store, plan.run, trial.id, candidate[1])
        return create_outcome(trial, record) if record else None

    with ThreadPoolExecutor(store.parallelism) as pool:
        for chunk in iter_chunks(_iter_unread_trials(store, plan, graded, get_index)):
            outcomes.extend(filter(None, pool.map(read_outcome, chunk)))
    return CompressedSequence(Outcome, iter_sorted(Outcome, outcomes, lambda outcome: get_index(outcome.trial)))


def _create_index_lookup(plan: Plan) -> Callable[[str], int | None]:
    """Return a function that maps a trial id to its index in `plan`."""
    per_repeat = plan.trial_count // plan.repeats
    first_indices = {plan.get_trial(index).id.removesuffix(".1"): index for index in range(per_repeat)}

    def get_index(trial: str) -> int | None:
        name, _, repeat = trial.rpartition(".")
        is_planned = name in first_indices and repeat.isdecimal() and 0 < int(repeat) <= plan.repeats
        return first_indices[name] + (int(repeat) - 1) * per_repeat if is_planned else None

    return get_index


def _iter_unread_trials(
    store: Store, plan: Plan, graded: bytearray, get_index: Callable[[str], int | None]
) -> Iterator[tuple[int, list[str] | None]]:
    """Yield the index of each ungraded trial that may have a record, with its keys if they were listed."""
    if graded.count(False) <= _MAX_PER_TRIAL_LISTINGS:
        yield from ((index, None) for index, done in enumerate(graded) if not done)
        return
    errors = defaultdict(list)
    for key in store.keys(layout.get_run_key(plan.run, "trials/")):
        if (index := get_index(key.split("/")[3])) is None or graded[index]:
            continue
        if key == layout.get_trial_key(plan.run, plan.get_trial(index).id, layout.GRADE):
            graded[index] = True
            yield index, [key]
        elif key.endswith(layout.ERROR):
            errors[index].append(key)
    yield from ((index, keys) for index, keys in errors.items() if not graded[index])


def group_by_case(
    kind: str, cases: Iterable[str], outcomes: Iterable[Outcome]
) -> Iterator[tuple[str, Iterable[Outcome]]]:
    """Yield each case with its outcomes, which are valid until the next case is yielded."""
    if kind != "rows":  # outcomes of rows are already in case order
        cases = case_indices = {case: index for index, case in enumerate(cases)}
        outcomes = iter_sorted(Outcome, outcomes, lambda outcome: case_indices[outcome.case])
    groups = groupby(outcomes, attrgetter("case"))
    group = next(groups, None)
    for case in cases:
        if group and group[0] == case:
            yield group
            group = next(groups, None)
        else:
            yield case, ()
