from collections import Counter
from itertools import product
from math import exp, prod
from random import Random
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import decisions
from evalfleet.records.plan import Arm, EarlyStop
from evalfleet.reports.analysis.early_stopping import EarlyStopMonitor, iter_trial_order
from evalfleet.reports.analysis.sequential import SequentialTest, compute_log_evidence, list_bets
from tests.support.results import make_run

OPTIONS = EarlyStop(seed=1)


def create_monitor(plan, outcomes, options=OPTIONS, baseline=None):
    """Give the monitor `outcomes` in the planned order, until it is decided."""
    monitor, by_id = EarlyStopMonitor(plan, options, baseline), {outcome.trial: outcome for outcome in outcomes}
    for index in iter_trial_order(plan, options):
        if not monitor.is_decided:
            monitor.add_outcome(by_id[plan.get_trial(index).id])
    return monitor


def make_arms(*statuses, case_count=20):
    arms = [Arm(agent="command", name=f"arm{index}") for index in range(len(statuses))]
    return make_run(
        *((arm, dict.fromkeys(map(str, range(case_count)), text)) for arm, text in zip(arms, statuses, strict=True))
    )


def test_the_expected_evidence_against_the_true_mean_is_one():
    probabilities = {-1: 0.1, 0: 0.6, 1: 0.3}
    expectation = sum(
        prod(map(probabilities.get, path)) * exp(compute_log_evidence(Counter(path), 0.2, list_bets(500)))
        for path in product(probabilities, repeat=5)
    )
    assert expectation == pytest.approx(1)


def test_the_exact_false_alarm_rate_of_a_fair_coin_is_under_five_percent():
    test, bets = SequentialTest(100, 0.05), list_bets(100)
    undecided = {0: 1.0}  # the probability of each number of wins
    for count in range(1, 101):
        undecided = {
            wins: (undecided.get(wins, 0) + undecided.get(wins - 1, 0)) / 2
            for wins in range(count + 1)
            if exp(compute_log_evidence({1: wins, -1: count - wins}, 0, bets)) < test.better_threshold
            and exp(compute_log_evidence({-1: wins, 1: count - wins}, 0, bets)) < test.worse_threshold
        }
    assert 0.02 < 1 - sum(undecided.values()) < 0.05


@settings(max_examples=30)
@given(st.lists(st.sampled_from([-1, -1, -1, -0.5, 0, 1]), min_size=1, max_size=150), st.sampled_from([1, -1]))
def test_the_interval_excludes_zero_exactly_when_the_test_is_decided(differences, sign):
    test = SequentialTest(500, 0.05)
    for difference in differences:
        test.add_difference(sign * difference)
    low, high = test.compute_interval()
    assert test.decision == ("worse" if high < 0 else "better" if low > 0 else "undecided")
    assert low <= test.mean <= high
    assert (test.list_trajectory()[-1].pairs, len(test.list_trajectory()) <= 100) == (len(differences), True)


def test_each_round_has_every_case_once_with_its_arms_adjacent():
    plan = make_arms("ppp", "ppp")[0]
    trials = [plan.get_trial(index) for index in iter_trial_order(plan, OPTIONS)]
    assert [(trial.repeat, trial.arm) for trial in trials] == [
        (repeat, arm) for repeat in (1, 2, 3) for arm in (0, 1) * 20
    ]
    rounds = {tuple(trial.task.name for trial in trials if trial.repeat == repeat) for repeat in (1, 2, 3)}
    assert [(len(set(names)), names[::2] == names[1::2]) for names in rounds] == [(20, True)] * 3


def test_the_order_in_which_trials_finish_changes_nothing():
    random = Random(0)
    arms = [
        (Arm(agent=agent), {str(case): "".join(random.choices("pfe", weights, k=3)) for case in range(40)})
        for agent, weights in (("claude", (8, 2, 1)), ("codex", (3, 7, 1)))
    ]
    plan, _, outcomes = make_run(*arms)
    monitor = EarlyStopMonitor(plan, OPTIONS, None)
    for outcome in sorted(outcomes, key=lambda outcome: outcome.status):
        monitor.add_outcome(outcome)
    assert monitor.list_tests() == create_monitor(plan, outcomes).list_tests()
    assert monitor.list_tests()[0].decision == "worse"


def test_identical_arms_stop_once_no_difference_that_matters_is_left():
    plan, _, outcomes = make_arms("p" * 10, "p" * 10)
    monitor = create_monitor(plan, outcomes)
    (test,) = monitor.list_tests()
    assert (monitor.is_decided, monitor.step_count < 200, test.decision) == (True, True, "undecided")
    assert -0.05 <= test.interval[0] < 0 < test.interval[1] <= 0.05


def test_a_run_continues_until_its_last_comparison_is_decided():
    plan, _, outcomes = make_arms("p" * 15, "f" * 15, "p" * 15)
    monitor = create_monitor(plan, outcomes)
    worse, equal = monitor.list_tests()
    assert (worse.decision, worse.worse_threshold) == ("worse", pytest.approx(50))
    assert worse.pairs < equal.pairs == monitor.step_count


def test_a_lower_score_decides_a_comparison_of_equal_pass_rates():
    plan, _, outcomes = make_arms("ppp", "ppp")
    for outcome in outcomes:
        outcome.score = 0.4 if outcome.arm else 0.9
    monitor = create_monitor(plan, outcomes)
    assert [(test.measure, test.decision) for test in monitor.list_tests()] == [
        ("pass_rate", "undecided"),
        ("score", "worse"),
    ]
    assert monitor.step_count < 20


@pytest.mark.parametrize(("first_case", "step_counts"), [("ppp", [40]), ("epp", range(41, 81))])
def test_a_run_that_beats_its_baseline_stops_only_after_every_case_has_a_grade(first_case, step_counts):
    cases = list(map(str, range(40)))
    plan, _, outcomes = make_run(dict.fromkeys(cases, "ppp") | {"0": first_case})
    base = make_run(dict.fromkeys(cases, "fff"))[1]
    monitor = create_monitor(plan, outcomes, EarlyStop(seed=1, baseline_pairs=[(0, 0)]), base)
    assert (monitor.list_tests()[0].decision, monitor.step_count in step_counts) == ("better", True)


def test_equal_arms_are_rarely_told_apart_though_failures_finish_sooner():
    assert decisions.compute_alarm_rate(decisions.simulate_equal_arms("bimodal", 1, 100)) <= 0.05


@pytest.mark.parametrize(("drop", "max_fraction"), [(0.2, 0.15), (0.1, 0.5)])
def test_a_drop_is_decided_with_a_fraction_of_the_trials(drop, max_fraction):
    runs = decisions.simulate_drop("bimodal", drop, decisions.scale_rates, 40)
    assert fmean(run.trial_fraction for run in runs) <= max_fraction
    assert fmean(run.decisions == ["worse"] for run in runs) >= 0.85
