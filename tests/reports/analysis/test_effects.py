import random
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.records.plan import Arm, Plan, RunOptions, Source
from evalfleet.records.results import Outcome, Results
from evalfleet.reports.analysis.statistics import compute_difference_interval
from evalfleet.reports.analysis.summary import summarize_outcomes
from evalfleet.reports.views.conclusions import build_conclusions

DIGESTS = {"input": "i", "graders": "g", "instructions": "n"}


def summarize_trials(get_fields, case_count, repeats=1, arms=2):
    """`get_fields(arm, case)` returns the fields of one trial's outcome."""
    if isinstance(arms, int):
        arms = [Arm(agent="claude", name=f"arm{index}", control=0) for index in range(arms)]
    names = [str(index) for index in range(case_count)]
    tasks = [{"name": name, "folder": name, "digests": DIGESTS} for name in names]
    plan = Plan(name="suite", source=Source(path="", digest=""), arms=arms, tasks=tasks, repeats=repeats)
    outcomes = [
        Outcome(trial.id, trial.task.name, trial.arm, trial.repeat, **get_fields(trial.arm, int(trial.task.name)))
        for trial in map(plan.get_trial, range(plan.trial_count))
    ]
    return summarize_outcomes(plan, names, outcomes, "incomplete")


def format_status(has_passed):
    return "pass" if has_passed else "fail"


def test_each_arm_is_decided_against_the_control_with_its_cost_and_time():
    def get_fields(arm, case):
        return {"status": format_status(case < (20, 0, 40, 20)[arm]), "cost": 0.5 + arm, "seconds": 8.0 - arm}

    results = summarize_trials(get_fields, 40, arms=4)
    assert [(effect.arm, effect.against, effect.difference, effect.decision) for effect in results.effects] == [
        (1, 0, -0.5, "worse"),
        (2, 0, 0.5, "better"),
        (3, 0, 0, "undecided"),
    ]
    cost, seconds = results.effects[1].cost, results.effects[1].seconds
    assert (cost.control_mean, cost.difference, cost.decision) == (0.5, 2, "worse")
    assert (seconds.control_mean, seconds.difference, seconds.decision) == (8, -2, "better")
    conclusion = build_conclusions(results)[1]
    assert (conclusion.headline, conclusion.cost) == ("arm2 is better than arm0.", "$2.00 more (+400%)")


def test_more_comparisons_widen_each_interval():
    def get_fields(arm, case):
        return {"status": format_status(arm == 0 or case >= 7)}

    one, several = (summarize_trials(get_fields, 30, arms=count).effects[0] for count in (2, 9))
    assert several.interval[0] < one.interval[0] < one.interval[1] < 0 < several.interval[1]
    assert (one.decision, several.decision) == ("worse", "undecided")


def test_cost_is_compared_only_in_cases_where_both_arms_have_it():
    def get_fields(arm, case):
        return {"status": "pass", "cost": None if (arm, case) == (1, 0) else 100.0 if case == 0 else 1.0 + arm}

    (effect,) = summarize_trials(get_fields, 3).effects
    assert (effect.cost.cases, effect.cost.difference, effect.seconds) == (2, 1, None)


def test_a_small_consistent_drop_in_score_is_decided_though_every_trial_passes():
    results = summarize_trials(lambda arm, case: {"status": "pass", "score": 0.9 - arm / 10 - case / 100}, 12)
    (effect,) = results.effects
    assert (effect.decision, effect.score.decision) == ("undecided", "worse")
    assert effect.score.difference == pytest.approx(-0.1)
    assert build_conclusions(results)[0].decision == "worse"
    assert Results.model_validate_json(results.encode()) == results


@pytest.mark.parametrize(("options", "expected_cases"), [(None, 2), (RunOptions(max_turns=3), 5)])
def test_unablated_cases_are_left_out_only_if_nothing_else_differs(options, expected_cases):
    arms = [Arm(agent="claude"), Arm(agent="claude", ablation="bare", options=options)]
    results = summarize_trials(lambda arm, case: {"status": "pass", "not_ablated": arm == 1 and case < 3}, 5, arms=arms)
    assert results.effects[0].cases == expected_cases


@pytest.mark.parametrize(("case_count", "repeats", "arm_count"), [(3, 10, 2), (8, 3, 3), (40, 1, 4)])
def test_equal_arms_are_rarely_decided(case_count, repeats, arm_count):
    rng = random.Random(1)

    def has_false_claim():
        means = [rng.uniform(0.2, 0.8) for _ in range(case_count)]

        def get_fields(arm, case):
            score = means[case] + rng.uniform(-0.2, 0.2)
            return {"status": format_status(rng.random() < means[case]), "score": score}

        conclusions = build_conclusions(summarize_trials(get_fields, case_count, repeats, arm_count))
        return any(conclusion.decision != "undecided" for conclusion in conclusions)

    assert fmean(has_false_claim() for _ in range(100)) <= 0.05


@given(st.lists(st.floats(-1e4, 1e4), min_size=1), st.floats(0.001, 0.05))
def test_difference_interval_contains_the_mean_and_is_symmetric(differences, alpha):
    low, high = compute_difference_interval(differences, alpha)
    assert low - 1e-6 <= fmean(differences) <= high + 1e-6
    mirrored = compute_difference_interval([-difference for difference in differences], alpha)
    assert mirrored == pytest.approx((-high, -low), abs=1e-6)
