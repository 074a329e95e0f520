import pytest

from evalfleet.records.plan import Arm, Plan, Source
from evalfleet.records.results import Outcome
from evalfleet.reports.analysis.summary import summarize_outcomes

STATUS = {"p": "pass", "f": "fail", "e": "error"}


def make_summary(arms, k=1):
    """`arms` maps "agent ablation" to space-separated cases, with one status letter per trial."""
    plan_arms = [Arm(agent=agent, ablation=ablation) for agent, ablation in map(str.split, arms)]
    plan = Plan(name="suite", source=Source(path="", digest=""), arms=plan_arms, k=k)
    outcomes = [
        Outcome("", str(case), arm, repeat, STATUS[letter])
        for arm, cases in enumerate(arms.values())
        for case, statuses in enumerate(cases.split())
        for repeat, letter in enumerate(statuses)
    ]
    return summarize_outcomes(plan, sorted({outcome.case for outcome in outcomes}), outcomes, "incomplete")


def test_many_repeats_of_two_tasks_do_not_narrow_the_interval():
    (arm,) = make_summary({"a full": f"{'p' * 100} {'f' * 100}"}).arms
    assert arm.pass_at_1 == 0.5
    assert arm.intervals["pass_at_1"] == pytest.approx((0.013, 0.987), abs=0.002)


def test_an_unknown_rate_has_bounds_and_no_interval():
    (arm,) = make_summary({"a full": "pp pe"}, k=2).arms
    assert list(arm.intervals) == ["pass_at_1", "mean_score"]
    assert arm.bounds == {"pass_at_k": (0.5, 1), "pass_all_k": (0.5, 1)}


def test_ablation_is_paired_with_its_own_agent_and_errors_are_excluded():
    arms = {"a bare": "ff pf ee", "a full": "pp pp pp", "b full": "ff ff ff", "b bare": "pp ff fe", "c bare": "p p p"}
    first, full, second, without_full = make_summary(arms).effects
    assert [(effect.arm, effect.against) for effect in (full, without_full)] == [(2, 1), (4, 1)]
    assert (first.arm, first.against, first.cases, first.difference) == (0, 1, 2, -0.75)
    assert (second.arm, second.against, second.cases, second.difference) == (3, 2, 3, pytest.approx(1 / 3))
    assert second.reading.startswith("Too few")
