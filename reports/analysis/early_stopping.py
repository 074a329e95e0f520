"""--early-stop: the order of a run's trials, and the sequential tests over the completed prefix of that order.

A trial counts only once every earlier one has finished, so the time that a trial takes cannot bias a test.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from statistics import fmean
from typing import Literal

from evalfleet.records.decisions import SequentialResult
from evalfleet.records.plan import EarlyStop, Plan
from evalfleet.records.results import ArmResult, Difference, Outcome, Results
from evalfleet.records.task import FULL
from evalfleet.reports.analysis.sequential import NEGLIGIBLE_DIFFERENCE, SequentialTest
from evalfleet.reports.analysis.statistics import ALPHA, compute_rate_interval
from evalfleet.runs.arms import list_control_indices
from evalfleet.text import pluralize

DECIDED_REASON = "Stopped early: every comparison is decided."
_DIFFERENCE_DIGITS = 4  # bounds the size of a test's histogram


def shuffle_indices(count: int, seed: str) -> list[int]:
    """Return a permutation that, unlike that of `random.shuffle`, is the same in every version of Python."""
    return sorted(range(count), key=lambda index: hashlib.sha256(f"{seed}:{index}".encode()).digest())


def iter_trial_order(plan: Plan, options: EarlyStop) -> Iterator[int]:
    """Yield the index of each trial: in rounds of every case, shuffled, with the arms of a case adjacent."""
    arm_count = len(plan.arms)
    for repeat, case in _iter_steps(plan, options):
        start = (repeat * len(plan.tasks) + case) * arm_count
        yield from range(start, start + arm_count)


def _iter_steps(plan: Plan, options: EarlyStop) -> Iterator[tuple[int, int]]:
    """Yield the index of a repeat and of a case."""
    case_count = len(plan.tasks)
    for repeat in range(plan.repeats):
        order = shuffle_indices(case_count, f"{options.seed}:{repeat}")
        limit = case_count if options.max_steps is None else max(0, options.max_steps - repeat * case_count)
        yield from ((repeat, case) for case in order[:limit])


class _LatchedTest:
    """A test that ignores every observation after it has ended."""

    def __init__(self, max_count: int, alpha: float) -> None:
        self.test, self.cases = SequentialTest(max_count, alpha), set[str]()
        self.has_ended = False

    def add_mean(self, case: str, differences: Sequence[float]) -> None:
        if differences and not self.has_ended:
            self.cases.add(case)
            self.test.add_difference(round(sum(differences) / len(differences), _DIFFERENCE_DIGITS))
            self.has_ended = self.test.decision != "undecided" or self.test.is_negligible


class _Comparison:
    def __init__(self, arm: int, against: int, max_count: int, alpha: float) -> None:
        self.arm, self.against = arm, against
        self.rate = self.score = _LatchedTest(max_count, alpha)
        self.is_alpha_split = False

    def split_alpha(self) -> None:
        """Until a trial has partial credit, the two tests are the same test, and so share one error rate."""
        if not self.is_alpha_split:
            self.is_alpha_split = True
            self.rate.test.alpha /= 1 if self.rate.has_ended else 2
            self.score = deepcopy(self.rate)

    def build_result(self, measure: Literal["pass_rate", "score"], baseline: str | None = None) -> SequentialResult:
        latched = self.rate if measure == "pass_rate" else self.score
        test = latched.test
        return SequentialResult(
            arm=self.arm,
            against=self.against,
            baseline=baseline,
            measure=measure,
            cases=len(latched.cases),
            pairs=test.count,
            difference=test.mean,
            interval=test.compute_interval(),
            decision=test.decision,
            reading=_describe_test(test),
            better_threshold=test.better_threshold,
            worse_threshold=test.worse_threshold,
            trajectory=test.list_trajectory(),
        )


def _describe_test(test: SequentialTest) -> str:
    pairs = pluralize(test.count, "paired observation")
    if test.decision != "undecided":
        return f"{test.decision.capitalize()} on this suite's cases, by more than chance explains, after {pairs}."
    if test.is_negligible:
        return (
            f"Any difference on this suite's cases is within {NEGLIGIBLE_DIFFERENCE * 100:.0f} points, after {pairs}."
        )
    return f"Undecided after {pairs}."


class _ArmComparison(_Comparison):
    def add_pairs(self, case: str, pairs: Iterable[tuple[Outcome, Outcome]]) -> None:
        """Add one observation: the mean difference of those `pairs`, of control and treatment, that have no error."""
        graded = [pair for pair in pairs if "error" not in (pair[0].status, pair[1].status)]
        if any(_has_partial_credit(outcome) for pair in graded for outcome in pair):
            self.split_alpha()
        self.rate.add_mean(case, [(new.status == "pass") - (old.status == "pass") for old, new in graded])
        if self.is_alpha_split:
            scores = [(old.score, new.score) for old, new in graded]
            self.score.add_mean(case, [new - old for old, new in scores if old is not None and new is not None])

    @property
    def is_decided(self) -> bool:
        tests = self.rate, self.score
        return any(item.test.decision != "undecided" for item in tests) or all(item.has_ended for item in tests)


class _BaselineComparison(_Comparison):
    """Each base trial is used once: reusing it would count its noise as independent evidence."""

    def __init__(self, arm: int, against: int, base: ArmResult, plan: Plan, alpha: float, seed: int) -> None:
        super().__init__(arm, against, _count_steps(plan), alpha)
        self._cases, self._seed = {case.id: case for case in base.cases}, seed
        # Scores, and trials beyond those of the base, are left to a fixed-sample test at the end.
        if base.has_partial_credit or plan.repeats > max(case.graded + case.errors for case in base.cases):
            self.split_alpha()

    def add_outcomes(self, case: str, outcomes: Iterable[Outcome]) -> None:
        if (base := self._cases.get(case)) is None:
            return
        graded = [outcome for outcome in outcomes if outcome.status != "error" and outcome.repeat <= base.graded]
        if any(map(_has_partial_credit, graded)):
            self.split_alpha()
        # The base stores only counts, so its trials are drawn in a random order.
        order = shuffle_indices(base.graded, f"{self._seed}:{case}")
        self.rate.add_mean(case, [(new.status == "pass") - (order[new.repeat - 1] < base.passed) for new in graded])


def _has_partial_credit(outcome: Outcome) -> bool:
    return outcome.score not in (None, outcome.status == "pass")


def _count_steps(plan: Plan) -> int:
    return plan.rows.cases if plan.rows else len(plan.tasks) * plan.repeats


class EarlyStopMonitor:
    """Receives a run's outcomes in any order. Its state depends only on which outcomes it has."""

    def __init__(self, plan: Plan, options: EarlyStop, baseline: Results | None, row_ids: Iterable[str] = ()) -> None:
        """`row_ids` are those of a rows run in the order of its batches, which are already shuffled."""
        self._plan, self._options, self._baseline = plan, options, baseline
        max_count = _count_steps(plan)
        controls = [
            (arm, control) for arm, control in enumerate(list_control_indices(plan.arms)) if control is not None
        ]
        self._arm_comparisons = [_ArmComparison(*pair, max_count, ALPHA / len(controls)) for pair in controls]
        self._baseline_comparisons = [
            _BaselineComparison(
                arm, against, baseline.arms[against], plan, ALPHA / len(options.baseline_pairs), options.seed
            )
            for against, arm in options.baseline_pairs
            if baseline
        ]
        self._steps: Iterator[tuple[str, Sequence[int]]] = (
            ((row, range(1, plan.repeats + 1)) for row in row_ids)
            if plan.rows
            else ((plan.tasks[case].name, [repeat + 1]) for repeat, case in _iter_steps(plan, options))
        )
        self._next_step: tuple[str, Sequence[int]] | None = next(self._steps, None)
        self._pending: dict[tuple[str, int], dict[int, Outcome]] = defaultdict(dict)
        self._graded_counts: Counter[str] = Counter()
        self._uncovered_count = plan.rows.cases if plan.rows else len(plan.tasks)
        self.step_count = 0
        """The length of the completed prefix. A step is one repeat of a task, or every repeat of a row, by each arm."""
        self.is_decided = False

    def add_outcome(self, outcome: Outcome) -> None:
        self._pending[outcome.case, outcome.repeat][outcome.arm] = outcome
        while self._next_step:
            case, repeats = self._next_step
            if any(len(self._pending[case, repeat]) < len(self._plan.arms) for repeat in repeats):
                return
            self._add_step(case, [self._pending.pop((case, repeat)) for repeat in repeats])
            self._next_step = next(self._steps, None)

    def _add_step(self, case: str, repeats: Sequence[Mapping[int, Outcome]]) -> None:
        self.step_count += 1
        for comparison in self._arm_comparisons:
            pairs = ((outcomes[comparison.against], outcomes[comparison.arm]) for outcomes in repeats)
            comparison.add_pairs(case, (pair for pair in pairs if not self._is_ablation_void(*pair)))
        for baseline_comparison in self._baseline_comparisons:
            baseline_comparison.add_outcomes(case, (outcomes[baseline_comparison.arm] for outcomes in repeats))
        for outcomes in repeats:
            if all(outcome.status != "error" for outcome in outcomes.values()):
                self._graded_counts[case] += 1
                self._uncovered_count -= self._graded_counts[case] == max(1, self._options.min_rounds)
        limit = self._options.max_steps  # a regrade grades all of the prefix that its source ran
        self.is_decided = self._are_tests_decided() if limit is None else self.step_count >= limit

    def _are_tests_decided(self) -> bool:
        # A floor needs every case. So does passing against a baseline, since one case can fail that gate.
        is_covered = not self._uncovered_count
        return (
            (is_covered or not self._options.min_rounds)
            and all(comparison.is_decided for comparison in self._arm_comparisons)
            and all(
                comparison.rate.test.decision == "worse" or (comparison.rate.has_ended and is_covered)
                for comparison in self._baseline_comparisons
            )
        )

    def _is_ablation_void(self, *outcomes: Outcome) -> bool:
        """Return whether two arms differ only by ablations that matched no file in this case."""
        if not any(outcome.not_ablated for outcome in outcomes):
            return False
        arms = [self._plan.arms[outcome.arm] for outcome in outcomes]
        first, second = (arm.replace(ablation=FULL, name=None, slug=None, control=None) for arm in arms)
        return (
            first == second
            and arms[0].ablation != arms[1].ablation
            and all(outcome.not_ablated or arm.ablation == FULL for outcome, arm in zip(outcomes, arms, strict=True))
        )

    def list_tests(self) -> list[SequentialResult]:
        base = self._baseline.run if self._baseline else None
        return [
            *(comparison.build_result("pass_rate") for comparison in self._arm_comparisons),
            *(comparison.build_result("score") for comparison in self._arm_comparisons if comparison.is_alpha_split),
            *(comparison.build_result("pass_rate", base) for comparison in self._baseline_comparisons),
        ]

    def update_results(self, results: Results) -> None:
        """Replace the fixed-sample conclusions of `results`, which stopping on the data invalidates."""
        results.sequential_tests = self.list_tests()
        tests = {(test.arm, test.against, test.measure): test for test in results.sequential_tests if not test.baseline}
        for effect in results.effects:
            rate = tests[effect.arm, effect.against, "pass_rate"]
            for name in ("cases", "difference", "interval", "decision", "reading"):
                setattr(effect, name, getattr(rate, name))
            if effect.score:
                score = tests.get((effect.arm, effect.against, "score"), rate)
                fields = score.model_dump(include={"cases", "difference", "interval", "decision"})
                effect.score = Difference(control_mean=effect.score.control_mean, **fields) if score.pairs else None
        finished_count = results.passed + results.failed + results.errors
        if self.is_decided and finished_count < results.trials:
            results.state, results.stopped_early = "finished", True
            results.reason = (
                f"Stopped early, after {finished_count:,} of {results.trials:,} planned trials. "
                "The decisions cover this suite's cases, not others like them."
            )
            results.trials = finished_count
            for arm in results.arms:
                _estimate_from_sample(arm)


def _estimate_from_sample(arm: ArmResult) -> None:
    """The cases that ran are a random sample of the suite, so the others need not make a mean unknown."""
    for name, values in (
        ("pass_at_1", [case.passed / case.graded for case in arm.cases if case.graded]),
        ("mean_score", [case.mean_score for case in arm.cases if case.mean_score is not None]),
    ):
        if values and name in arm.bounds:
            del arm.bounds[name]
            setattr(arm, name, fmean(values))
            arm.intervals[name] = compute_rate_interval(values)
    if arm.k == 1 and arm.pass_at_1 is not None:
        for name in ("pass_at_k", "pass_all_k"):
            setattr(arm, name, arm.pass_at_1)
            arm.bounds.pop(name, None)
            arm.intervals[name] = arm.intervals["pass_at_1"]
