"""Seeded simulations of --baseline and --early-stop, through the functions that a real run uses.

./dev python -m bench.decisions [--runs 1000] [TABLE ...]
"""

import argparse
import heapq
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from random import Random
from statistics import fmean

from evalfleet.compressed_sequence import CompressedSequence
from evalfleet.records.decisions import BaseSource, Confirmation, Rerun
from evalfleet.records.plan import Arm, EarlyStop, Plan, Source
from evalfleet.records.results import CaseResult, Outcome, Results
from evalfleet.records.task import Task
from evalfleet.reports.analysis.confirmation import Assessment, compute_default_budget
from evalfleet.reports.analysis.diff import compare_arms
from evalfleet.reports.analysis.early_stopping import EarlyStopMonitor, iter_trial_order
from evalfleet.reports.analysis.gate import EXIT_FAILED, EXIT_INCOMPLETE, GateResult, evaluate_comparisons
from evalfleet.reports.analysis.summary import summarize_outcomes

type Rates = list[float]
"""The pass probability of each case."""

SUITES: dict[str, Callable[[Random], float]] = {
    "stable": lambda random: random.choices([1, 0, 0.5], [70, 20, 10])[0],
    "rare passes": lambda random: random.choices([1, 0, 0.1], [70, 20, 10])[0],
    "bimodal": lambda random: random.betavariate(0.5, 0.35),
    "uniform": lambda random: random.random(),
    "coin": lambda random: 0.5,
}
# A pass takes ten times as long as a fail, so with several slots the fails of later cases arrive first.
_DURATIONS, _SLOT_COUNT = {"fail": 1, "pass": 10}, 4


def draw_rates(suite: str, case_count: int, random: Random) -> Rates:
    return [SUITES[suite](random) for _ in range(case_count)]


def scale_rates(rates: Rates, drop: float, random: Random) -> Rates:
    """Lower the mean by `drop`, by the same factor in every case."""
    factor = 1 - drop / fmean(rates)
    return [rate * factor for rate in rates]


def break_cases(rates: Rates, drop: float, random: Random) -> Rates:
    """Lower the mean by `drop`, by making random cases always fail."""
    lowered, remaining = list(rates), drop * len(rates)
    for index in random.sample(range(len(rates)), len(rates)):
        lowered[index] -= (loss := min(remaining, rates[index]))
        remaining -= loss
    return lowered


@cache
def _create_plan(case_count: int, repeats: int, arm_count: int) -> Plan:
    digests = dict.fromkeys(("input", "graders", "instructions"), "-")
    tasks = [Task.model_validate({"name": str(case), "folder": "-", "digests": digests}) for case in range(case_count)]
    arms = [Arm(agent="command", name=f"arm{index}") for index in range(arm_count)]
    return Plan(name="simulation", source=Source(path="", digest=""), tasks=tasks, arms=arms, repeats=repeats)


def _draw_outcome(plan: Plan, index: int, arms: Sequence[Rates], random: Random) -> Outcome:
    trial = plan.get_trial(index)
    passed = random.random() < arms[trial.arm][int(trial.task.name)]
    return Outcome(trial.id, trial.task.name, trial.arm, trial.repeat, "pass" if passed else "fail")


def _summarize(plan: Plan, outcomes: list[Outcome], run: str) -> Results:
    """Return results with only the counts that a comparison reads: their intervals would dominate the time."""
    cases = {task.name: CaseResult(task.name) for task in plan.tasks}
    for outcome in outcomes:
        cases[outcome.case].add_status(outcome.status)
    empty, passed = _summarize_nothing(len(cases), plan.repeats), sum(case.passed for case in cases.values())
    arm = empty.arms[0].model_copy(update={"cases": CompressedSequence(CaseResult, cases.values()), "bounds": {}})
    return empty.model_copy(update={"run": run, "arms": [arm], "passed": passed, "failed": len(outcomes) - passed})


@cache
def _summarize_nothing(case_count: int, repeats: int) -> Results:
    return summarize_outcomes(_create_plan(case_count, repeats, 1), map(str, range(case_count)), [], "incomplete")


def simulate_run(rates: Rates, repeats: int, random: Random, run: str) -> Results:
    plan = _create_plan(len(rates), repeats, 1)
    return _summarize(plan, [_draw_outcome(plan, index, [rates], random) for index in range(plan.trial_count)], run)


def _run_until_decided(
    plan: Plan, arms: Sequence[Rates], random: Random, base: Results | None
) -> tuple[EarlyStopMonitor, list[Outcome]]:
    """Run `plan` on a pool of slots. Trials that are running at the decision finish, and count."""
    options = EarlyStop(seed=random.getrandbits(32), baseline_pairs=[(0, 0)] if base else [])
    monitor, outcomes = EarlyStopMonitor(plan, options, base), []
    running: list[tuple[float, int, Outcome]] = []
    now = 0.0
    for index in iter_trial_order(plan, options):
        if len(running) == _SLOT_COUNT:
            now, _, finished = heapq.heappop(running)
            monitor.add_outcome(finished)
        if monitor.is_decided:
            break
        outcomes.append(outcome := _draw_outcome(plan, index, arms, random))
        heapq.heappush(running, (now + _DURATIONS[outcome.status], index, outcome))
    for _, _, outcome in sorted(running):
        monitor.add_outcome(outcome)
    return monitor, outcomes


@dataclass
class EarlyStopRun:
    decisions: list[str]
    trial_fraction: float
    interval: tuple[float, float]


def simulate_early_stop(arms: Sequence[Rates], repeats: int, random: Random) -> EarlyStopRun:
    plan = _create_plan(len(arms[0]), repeats, len(arms))
    monitor, outcomes = _run_until_decided(plan, arms, random, None)
    tests = monitor.list_tests()
    assert tests[0].interval
    return EarlyStopRun([test.decision for test in tests], len(outcomes) / plan.trial_count, tests[0].interval)


@dataclass
class GatedRun:
    plain_exit_code: int
    exit_code: int
    regressions: list[str]
    rerun_count: int


def simulate_baseline(
    base_rates: Rates,
    new_rates: Rates,
    repeats: int,
    random: Random,
    *,
    base_source: BaseSource = "stored",
    early_stop: bool = False,
) -> GatedRun:
    base = simulate_run(base_rates, repeats, random, "base")
    if early_stop:
        plan = _create_plan(len(new_rates), repeats, 1)
        monitor, outcomes = _run_until_decided(plan, [new_rates], random, base)
        monitor.update_results(new := _summarize(plan, outcomes, "new"))
    else:
        new = simulate_run(new_rates, repeats, random, "new")
    comparison = compare_arms(base, new, (0, 0))
    plain_exit_code, reruns = evaluate_comparisons([comparison], GateResult()).exit_code, list[Rerun]()
    if comparison.unconfirmed and not comparison.is_drop:
        budget = compute_default_budget(len(new_rates) * repeats)
        while len(reruns) < budget and (
            pending := Assessment(comparison.observed, base_source, reruns).list_next_reruns()
        ):
            case, side, number = pending[0]
            passed = random.random() < (base_rates if side == "base" else new_rates)[int(case)]
            reruns.append(Rerun(case, side, number, "pass" if passed else "fail"))
        fields = {"base_source": base_source, "changes": comparison.observed, "budget": budget, "reruns": reruns}
        new.confirmations = [Confirmation.model_validate({"base": "base", "base_arm": 0, "new_arm": 0} | fields)]
        comparison = compare_arms(base, new, (0, 0))
    exit_code = evaluate_comparisons([comparison], GateResult()).exit_code
    return GatedRun(plain_exit_code, exit_code, comparison.regressions, len(reruns))


def simulate_unchanged_baseline(
    suite: str, repeats: int, run_count: int, *, base_source: BaseSource = "stored", early_stop: bool = False
) -> list[GatedRun]:
    random = Random(f"unchanged {suite} {repeats}")
    suites = (draw_rates(suite, 50, random) for _ in range(run_count))
    return [
        simulate_baseline(rates, rates, repeats, random, base_source=base_source, early_stop=early_stop)
        for rates in suites
    ]


def simulate_broken_case(
    suite: str, repeats: int, run_count: int, base_source: BaseSource = "stored"
) -> list[GatedRun]:
    """Case "0" of 50 always passed, and now never does."""
    random = Random(f"broken {suite} {repeats}")
    suites = (draw_rates(suite, 49, random) for _ in range(run_count))
    return [simulate_baseline([1, *rates], [0, *rates], repeats, random, base_source=base_source) for rates in suites]


def simulate_equal_arms(
    suite: str, repeats: int, run_count: int, arm_count: int = 2, *, is_permuted: bool = False
) -> list[EarlyStopRun]:
    """With `is_permuted`, the arms have the same mean but differ in most cases."""
    random, runs = Random(f"equal {suite} {repeats}"), []
    for _ in range(run_count):
        rates = draw_rates(suite, 100, random)
        arms = [random.sample(rates, len(rates)) if is_permuted else rates for _ in range(arm_count)]
        runs.append(simulate_early_stop(arms, repeats, random))
    return runs


def simulate_drop(
    suite: str, drop: float, lower: Callable[[Rates, float, Random], Rates], run_count: int
) -> list[EarlyStopRun]:
    random = Random(f"drop {suite} {drop}")
    suites = (draw_rates(suite, 100, random) for _ in range(run_count))
    return [simulate_early_stop([rates, lower(rates, drop, random)], 5, random) for rates in suites]


def compute_alarm_rate(runs: Sequence[EarlyStopRun]) -> float:
    return fmean(set(run.decisions) != {"undecided"} for run in runs)


def _format_exit_codes(runs: Sequence[GatedRun]) -> str:
    counts = Counter(run.exit_code for run in runs)
    return f"{counts[EXIT_FAILED] / len(runs):.1%} / {counts[EXIT_INCOMPLETE] / len(runs):.1%}"


def _iter_baseline_rows(run_count: int) -> Iterator[list[str]]:
    yield ["Suite", "Trials", "Plain `diff`", "`--baseline`", "Reruns", "With `--early-stop`", "Base not rerun"]
    for suite in SUITES:
        for repeats in (1, 3, 10):
            runs = simulate_unchanged_baseline(suite, repeats, run_count)
            plain = [GatedRun(0, run.plain_exit_code, [], 0) for run in runs]
            yield [
                suite,
                str(repeats),
                *map(_format_exit_codes, (plain, runs)),
                f"{fmean(run.rerun_count for run in runs):.1f}",
                _format_exit_codes(simulate_unchanged_baseline(suite, repeats, run_count, early_stop=True)),
                _format_exit_codes(simulate_unchanged_baseline(suite, repeats, run_count, base_source="unavailable")),
            ]


def _iter_broken_rows(run_count: int) -> Iterator[list[str]]:
    yield ["Suite", "1 trial", "3 trials", "10 trials", "1 trial, base not rerun", "3 trials, base not rerun"]
    settings: list[tuple[int, BaseSource]] = [
        (1, "stored"),
        (3, "stored"),
        (10, "stored"),
        (1, "unavailable"),
        (3, "unavailable"),
    ]
    for suite in SUITES:
        cells = []
        for repeats, source in settings:
            runs = simulate_broken_case(suite, repeats, run_count, source)
            found = fmean(run.exit_code == EXIT_FAILED for run in runs)
            cells.append(f"{found:.0%}, {fmean(run.rerun_count for run in runs):.1f}")
        yield [suite, *cells]


def _iter_equal_rows(run_count: int) -> Iterator[list[str]]:
    yield ["Suite", "1 trial", "3 trials", "10 trials", "4 arms, 3 trials", "Permuted, 10 trials"]
    for suite in SUITES:
        results = [simulate_equal_arms(suite, repeats, run_count) for repeats in (1, 3, 10)]
        results += (
            simulate_equal_arms(suite, 3, run_count, 4),
            simulate_equal_arms(suite, 10, run_count, is_permuted=True),
        )
        yield [
            suite,
            *(f"{compute_alarm_rate(runs):.1%} ({fmean(run.trial_fraction for run in runs):.0%})" for runs in results),
        ]


def _iter_drop_rows(run_count: int) -> Iterator[list[str]]:
    yield [
        "Suite",
        "20 points, spread",
        "20 points, broken cases",
        "10 points, spread",
        "10 points, broken cases",
        "Lowest coverage",
    ]
    for suite in SUITES:
        cells, coverages = [], []
        for drop in (0.2, 0.1):
            for lower in (scale_rates, break_cases):
                runs = simulate_drop(suite, drop, lower, run_count)
                found = fmean(run.decisions == ["worse"] for run in runs)
                cells.append(f"{fmean(run.trial_fraction for run in runs):.1%} ({found:.0%})")
                coverages.append(fmean(run.interval[0] <= -drop <= run.interval[1] for run in runs))
        yield [suite, *cells, f"{min(coverages):.1%}"]


_TABLES = {
    "baseline": _iter_baseline_rows,
    "broken": _iter_broken_rows,
    "equal": _iter_equal_rows,
    "drop": _iter_drop_rows,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000, help="simulated runs for each figure")
    parser.add_argument("tables", nargs="*", choices=_TABLES)
    arguments = parser.parse_args()
    for name in arguments.tables or _TABLES:
        for index, row in enumerate(_TABLES[name](arguments.runs)):
            print(f"| {' | '.join(row)} |" + ("" if index else f"\n{'|---' * len(row)}|"), flush=True)
        print()


if __name__ == "__main__":
    main()
