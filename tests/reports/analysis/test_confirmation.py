from statistics import fmean

import pytest

from bench import decisions
from evalfleet.records.decisions import ObservedChanges, Rerun, Suspect
from evalfleet.reports.analysis.confirmation import Assessment


def rerun_until_done(suspect, base, new, *, base_source="stored", is_noisy=True):
    """`base` and `new` are the statuses of the reruns; the last repeats. Return the verdict and the rerun count."""
    changes = ObservedChanges(
        suspects={"a": suspect}, case_count=50, candidate_count=1, has_flappy_case=is_noisy, alpha=0.025
    )
    reruns = []
    while pending := (assessment := Assessment(changes, base_source, reruns)).list_next_reruns():
        ((case, side, number),) = pending
        statuses = (base if side == "base" else new).split()
        reruns.append(Rerun(case, side, number, statuses[min(number, len(statuses)) - 1]))
    return assessment.get_verdict("a"), len(reruns)


@pytest.mark.parametrize(
    ("trial_count", "base", "new", "options", "expected"),
    [
        (1, "pass", "fail", {}, ("regressions", 6)),
        (3, "pass", "fail", {}, ("regressions", 2)),
        (4, "pass", "fail", {}, ("regressions", 0)),
        (1, "pass", "fail pass", {}, ("cleared", 3)),
        (1, "fail", "fail", {}, ("cleared", 2)),
        (1, "pass", "error", {}, ("unconfirmed", 1)),
        # The base's failure may come from a change outside its plan, so only the new side can clear the case.
        (1, "fail", "fail", {"is_noisy": False}, ("regressions", 25)),
        (1, "fail", "fail", {"base_source": "live"}, ("unconfirmed", 25)),
        (3, "fail", "fail", {}, ("regressions", 21)),
        (1, "error", "fail", {}, ("unconfirmed", 25)),
        (1, "", "fail", {"base_source": "unavailable", "is_noisy": False}, ("regressions", 24)),
    ],
)
def test_the_reruns_of_a_suspect_end_in_a_verdict(trial_count, base, new, options, expected):
    assert rerun_until_done(Suspect(trial_count, trial_count), base, new, **options) == expected


def test_a_rerun_of_a_collapsed_score_is_judged_by_its_score():
    changes = ObservedChanges(suspects={"a": Suspect(1, 1, 0.5)}, case_count=1, candidate_count=1, alpha=0.025)
    verdicts = [
        Assessment(changes, reruns=[Rerun("a", "new", 1, "pass", score)]).get_verdict("a") for score in (0.1, 0.8)
    ]
    assert verdicts == ["unconfirmed", "cleared"]


@pytest.mark.parametrize("trial_count", [1, 3, 10])
def test_an_unchanged_noisy_agent_rarely_fails_its_baseline(trial_count):
    runs = decisions.simulate_unchanged_baseline("bimodal", trial_count, 60)
    assert fmean(run.exit_code != 0 for run in runs) <= 0.05


def test_one_broken_case_of_fifty_is_found_with_few_reruns():
    runs = decisions.simulate_broken_case("bimodal", 1, 60)
    assert fmean("0" in run.regressions for run in runs) >= 0.95
    assert fmean(run.rerun_count for run in runs) <= 0.3 * 100
