"""Case-by-case comparison of two runs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from evalfleet.compressed_sequence import SequentialLookup
from evalfleet.records.decisions import Confirmation, ObservedChanges, Suspect
from evalfleet.records.results import ArmResult, CaseResult, Results
from evalfleet.records.task import FULL
from evalfleet.reports.analysis.confirmation import MAX_PROBES, Assessment
from evalfleet.reports.analysis.effects import get_score_totals
from evalfleet.reports.analysis.sequential import WORSE_SHARE
from evalfleet.reports.analysis.statistics import ALPHA, RateDifference, ScoreTotals, compute_paired_difference
from evalfleet.reports.formats.document import format_names

ArmPair = tuple[int, int]
"""The index of an arm in the base run and of an arm in the new run."""
SettingChanges = dict[str, tuple[str | None, str | None]]
"""The base value and the new value of each changed setting."""

VERDICTS_KIND = "verdicts"
"""The `kind` of results read from a verdicts.jsonl, which does not record the tested configuration."""

CASE_LISTS = ("regressions", "new_passes", "unconfirmed", "cleared", "flappy", "added", "removed", "errored", "not_run")

# Subjects that repeat their result, and those that cannot be rerun: given outputs, and a handwritten file's.
_UNTESTED_AGENTS = ("noop", "reference", "solution", "outputs", "")
# A score has collapsed if it fell by at least this much, and to at most half.
_MIN_SCORE_DROP = 0.25


@dataclass
class Comparison:
    """The differences between two arms. Rates and verdicts exclude errors, so `errored` may overlap other lists."""

    base_arm: ArmResult
    new_arm: ArmResult
    regressions: list[str] = field(default_factory=list)
    """Suspects that chance cannot explain. A suspect passed every base trial and no new one, or its score collapsed."""
    unconfirmed: list[str] = field(default_factory=list)
    """Suspects that chance could explain."""
    cleared: list[str] = field(default_factory=list)
    """Suspects that their reruns showed to be noisy."""
    new_passes: list[str] = field(default_factory=list)
    """Cases in which no base trial passed and every new trial did."""
    flappy: list[str] = field(default_factory=list)
    """Cases with both passes and failures in either run."""
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    errored: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)
    """Cases that both runs planned and one did not reach."""
    undecided: list[str] = field(default_factory=list)
    """Cases that fail in the new run and were not graded in the base: possible regressions."""
    changed_inputs: list[str] = field(default_factory=list)
    changed_graders: list[str] = field(default_factory=list)
    unverified_count: int = 0
    """The number of shared cases for which either run lacks an input or grader digest."""
    differences: SettingChanges = field(default_factory=dict)
    """Configuration changes, such as the agent, its version, the model and the prompt."""
    shared_count: int = 0
    base_rate: float | None = None
    new_rate: float | None = None
    change: RateDifference = field(init=False)
    """Computed, like `base_rate` and `new_rate`, over the cases that both runs graded."""
    base_score: float | None = None
    new_score: float | None = None
    score_change: RateDifference | None = None
    """Set, like `base_score` and `new_score`, if either arm has partial credit."""
    is_sequential: bool = False
    """Whether `change` is the result of the new run's --early-stop."""
    observed: ObservedChanges = field(default_factory=lambda: ObservedChanges(alpha=ALPHA / 2))
    confirmation: Confirmation | None = None
    """The stored reruns of the suspects."""

    @property
    def is_drop(self) -> bool:
        return self.change.is_drop or (self.score_change is not None and self.score_change.is_drop)


def compare_arms(base: Results, new: Results, pair: ArmPair) -> Comparison:
    comparison = Comparison(base.arms[pair[0]], new.arms[pair[1]])
    inputs = SequentialLookup(base.input_digests), SequentialLookup(new.input_digests)
    graded: Counter[tuple[ScoreTotals, ScoreTotals]] = Counter()
    scored: Counter[tuple[ScoreTotals, ScoreTotals]] = Counter()
    has_partial_credit = comparison.base_arm.has_partial_credit or comparison.new_arm.has_partial_credit
    # A verdicts file has no scores, so its passes would be compared with the other run's partial credit.
    has_partial_credit &= VERDICTS_KIND not in (base.kind, new.kind)
    for case, base_case, new_case in join_cases(comparison.base_arm, comparison.new_arm):
        for kind in classify_change(base_case, new_case):
            if kind != "regressions":  # `_assess_suspects` lists those
                getattr(comparison, kind).append(case)
        if base_case and new_case:
            comparison.shared_count += 1
            graders = [run.grader_digests.get(case) or run.grader_digests.get("*") for run in (base, new)]
            _check_digests(comparison, case, [side.pop(case) for side in inputs], graders)
            if base_case.graded and new_case.graded:
                graded[(base_case.graded, base_case.passed), (new_case.graded, new_case.passed)] += 1
                _observe_case(comparison.observed, base_case, new_case, has_partial_credit)
            if has_partial_credit and base_case.mean_score is not None and new_case.mean_score is not None:
                scored[get_score_totals(base_case), get_score_totals(new_case)] += 1
    if VERDICTS_KIND not in (base.kind, new.kind):
        settings = _get_configuration(base, comparison.base_arm), _get_configuration(new, comparison.new_arm)
        comparison.differences = _diff_settings(*settings) | _diff_task_settings(base, new)
    sequential = next(
        (test for test in new.sequential_tests if (test.baseline, test.against, test.arm) == (base.run, *pair)), None
    )
    # `alpha` is divided between the suspects and the tests of a drop, which use one side of an interval.
    alpha = ALPHA / _count_gated_pairs(base, new, pair)
    drop_alpha = alpha * WORSE_SHARE if sequential else alpha / 2
    comparison.observed.alpha = alpha - drop_alpha
    fixed_alpha = round(drop_alpha - 1 / sequential.worse_threshold, 9) if sequential else drop_alpha
    interval_alpha = 2 * (fixed_alpha or comparison.observed.alpha) / (1 + has_partial_credit)
    comparison.base_rate, comparison.new_rate, comparison.change = _compare_means(graded, interval_alpha)
    if scored:
        comparison.base_score, comparison.new_score, comparison.score_change = _compare_means(scored, interval_alpha)
    if sequential and (sequential.decision != "undecided" or new.stopped_early or not fixed_alpha):
        comparison.change = RateDifference(
            sequential.cases, sequential.difference, sequential.interval, sequential.reading
        )
        comparison.is_sequential = True
    _assess_suspects(comparison, base, new, pair)
    return comparison


def get_gated_indices(arms: Sequence[ArmResult]) -> list[int]:
    """Return the indices of the unablated arms, or of all arms if every arm is ablated."""
    return [index for index, arm in enumerate(arms) if arm.ablation == FULL] or list(range(len(arms)))


def _count_gated_pairs(base: Results, new: Results, pair: ArmPair) -> int:
    pairs = pair_arms(base, new)
    return len(get_gated_indices([new.arms[index] for _, index in pairs])) if pair in pairs else 1


def _compare_means(
    totals: Counter[tuple[ScoreTotals, ScoreTotals]], alpha: float
) -> tuple[float | None, float | None, RateDifference]:
    """Return the base mean, the new mean and their difference."""
    base, new = ([pair[side] for pair in totals.elements()] for side in (0, 1))
    base_mean, new_mean = (fmean(total / count for count, total in side) if side else None for side in (base, new))
    return base_mean, new_mean, compute_paired_difference(base, new, alpha)


def _observe_case(observed: ObservedChanges, base: CaseResult, new: CaseResult, has_partial_credit: bool) -> None:
    observed.case_count += 1
    is_candidate = base.passed + new.passed == base.graded
    if not (base.failed or new.passed):
        observed.suspects[new.id] = Suspect(base.graded, new.graded)
    elif has_partial_credit and (min_score := _find_score_collapse(base, new)) is not None:
        observed.suspects[new.id], is_candidate = Suspect(base.graded, new.graded, min_score), True
    observed.candidate_count += is_candidate


def _find_score_collapse(base: CaseResult, new: CaseResult) -> float | None:
    """Return the midpoint of the two mean scores if the score collapsed, and the case is not flappy."""
    before, after = base.mean_score, new.mean_score
    if before is None or after is None or after > min(before / 2, before - _MIN_SCORE_DROP):
        return None
    return None if (base.passed and base.failed) or (new.passed and new.failed) else (before + after) / 2


def _assess_suspects(comparison: Comparison, base: Results, new: Results, pair: ArmPair) -> None:
    observed = comparison.observed
    observed.probes, observed.has_flappy_case = comparison.new_passes[:MAX_PROBES], bool(comparison.flappy)
    observed.probes = [case for case in observed.probes if case not in observed.suspects]
    key = base.run, *pair
    stored = next((item for item in new.confirmations if (item.base, item.base_arm, item.new_arm) == key), None)
    if stored:
        comparison.confirmation = stored.model_copy(update={"changes": observed})
        assessment = Assessment.from_confirmation(comparison.confirmation)
    elif _is_free_of_noise(comparison, base, new, pair):
        comparison.regressions = list(observed.suspects)
        return
    else:
        assessment = Assessment(observed)
    for case in observed.suspects:
        getattr(comparison, assessment.get_verdict(case)).append(case)


def _is_free_of_noise(comparison: Comparison, base: Results, new: Results, pair: ArmPair) -> bool:
    """Return whether every suspect is a regression without a test of its own."""
    if any(arm.agent.partition(":")[0] in _UNTESTED_AGENTS for arm in (comparison.base_arm, comparison.new_arm)):
        return True
    if pair[0] == pair[1] and {base.run, base.regrade_of or base.run} & {new.run, new.regrade_of}:  # the same evidence
        return True
    # Chance moves about as many cases in each direction, so the other direction estimates its share of the suspects.
    suspect_count = len(comparison.observed.suspects)
    return comparison.is_drop and len(comparison.new_passes) + len(comparison.flappy) <= ALPHA * suspect_count


def join_cases(base: ArmResult, new: ArmResult) -> Iterator[tuple[str, CaseResult | None, CaseResult | None]]:
    """Yield the id of every case in either arm, with its base result and its new result."""
    base_cases = SequentialLookup((case.id, case) for case in base.cases)
    yield from ((case.id, base_cases.pop(case.id), case) for case in new.cases)
    yield from ((case, base_case, None) for case, base_case in base_cases.iter_remaining())


def classify_change(base: CaseResult | None, new: CaseResult | None) -> Iterator[str]:
    """Yield the names of the `Comparison` lists that the case belongs to."""
    if new and (new.errors or (base and base.errors)):
        yield "errored"
    if base is None or new is None:
        yield "added" if new else "removed"
        return
    if (base.passed and base.failed) or (new.passed and new.failed):
        yield "flappy"
    elif base.passed and new.failed:
        yield "regressions"
    elif base.failed and new.passed:
        yield "new_passes"
    if not (base.graded or base.errors) or not (new.graded or new.errors):
        yield "not_run"
    if new.failed and not base.graded:
        yield "undecided"


def _check_digests(comparison: Comparison, case: str, inputs: list[str | None], graders: list[str | None]) -> None:
    comparison.unverified_count += not (all(inputs) and all(graders))
    if all(inputs) and inputs[0] != inputs[1]:
        comparison.changed_inputs.append(case)
    if all(graders) and graders[0] != graders[1]:
        comparison.changed_graders.append(case)


def _get_configuration(results: Results, arm: ArmResult) -> dict[str, str | None]:
    version = ", ".join(arm.versions) or None
    other_ablations = {f"ablation {other.ablation}" for other in results.arms if other.ablation != arm.ablation}
    tested = {name: value for name, value in (results.tested | arm.tested).items() if name not in other_ablations}
    return {"agent": arm.agent, "version": version, "model": arm.model, "ablation": arm.ablation, **tested}


def _diff_settings(base: Mapping[str, str | None], new: Mapping[str, str | None]) -> SettingChanges:
    return {key: (base.get(key), new.get(key)) for key in {**base, **new} if base.get(key) != new.get(key)}


def _diff_task_settings(base: Results, new: Results) -> SettingChanges:
    """Return the changed settings of shared tasks, with one entry for tasks that have the same change."""
    shared, tasks_by_change = [task for task in new.task_settings if task in base.task_settings], defaultdict(list)
    for task in shared:
        for name, change in _diff_settings(base.task_settings[task], new.task_settings[task]).items():
            tasks_by_change[name, change].append(task)
    return {
        f"{name} of {'every task' if 1 < len(tasks) == len(shared) else format_names(tasks)}": change
        for (name, change), tasks in tasks_by_change.items()
    }


def pair_arms(base: Results, new: Results) -> list[ArmPair]:
    """Return the pairs of corresponding arms, or an empty list if the pairing is ambiguous."""
    if len(base.arms) == len(new.arms) == 1:
        return [(0, 0)]
    key_functions: list[Callable[[ArmResult], Hashable]] = [
        lambda arm: arm.name or id(arm),
        lambda arm: (arm.agent, arm.model, arm.ablation),
        lambda arm: (arm.agent, arm.ablation),
        lambda arm: arm.ablation,
    ]
    base_indices: dict[int, int] = {}
    for get_key in key_functions:
        base_keys, new_keys = [get_key(arm) for arm in base.arms], [get_key(arm) for arm in new.arms]
        for index, key in enumerate(new_keys):
            is_unique = base_keys.count(key) == new_keys.count(key) == 1
            if is_unique and index not in base_indices and base_keys.index(key) not in base_indices.values():
                base_indices[index] = base_keys.index(key)
    unpaired_ablations = {arm.ablation for index, arm in enumerate(base.arms) if index not in base_indices.values()}
    if any(arm.ablation in unpaired_ablations for index, arm in enumerate(new.arms) if index not in base_indices):
        return []
    return [(base_indices[index], index) for index in sorted(base_indices)]
