import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.compressed_sequence import CompressedSequence
from evalfleet.errors import UsageError
from evalfleet.records.plan import Arm, Gate
from evalfleet.records.results import CaseDigest
from evalfleet.reports.analysis.diff import CASE_LISTS, compare_arms, pair_arms
from evalfleet.reports.analysis.gate import GateResult, check_comparable, evaluate_comparisons, evaluate_gate, find_gaps
from tests.support.results import make_results


def evaluate_runs(base, new):
    comparisons = [compare_arms(base, new, pair) for pair in pair_arms(base, new)]
    return comparisons[0], evaluate_comparisons(comparisons, GateResult(gaps=find_gaps(new, new.arms)))


@pytest.mark.parametrize(
    ("base_statuses", "new_statuses", "expected_lists", "code"),
    [
        ("pp", "pp", "", 0),
        ("ff", "ff", "", 0),
        ("pp", "ff", "unconfirmed", 3),
        ("ff", "pp", "new_passes", 0),
        ("pp", "pf", "flappy", 0),
        ("pf", "ff", "flappy", 0),
        ("pp", "ee", "errored", 3),
        ("pp", "pe", "errored", 3),
        ("pp", "fe", "unconfirmed errored", 3),
        ("pe", "ff", "unconfirmed errored", 3),
        ("ee", "pp", "errored", 0),
        ("ee", "ff", "errored", 3),
        ("pp", "--", "not_run", 3),
        ("pp", "p-", "", 3),
        ("--", "pp", "not_run", 0),
        ("--", "ff", "not_run", 3),
    ],
)
def test_case_transition_determines_its_lists_and_exit_code(base_statuses, new_statuses, expected_lists, code):
    comparison, gate_result = evaluate_runs(
        make_results({"steady": "pp", "x": base_statuses}), make_results({"steady": "pp", "x": new_statuses})
    )
    assert {name: getattr(comparison, name) for name in CASE_LISTS if getattr(comparison, name)} == {
        name: ["x"] for name in expected_lists.split()
    }
    assert gate_result.exit_code == code


def test_one_regression_fails_even_when_the_mean_rose():
    comparison, gate_result = evaluate_runs(
        make_results({"a": "p" * 5} | dict.fromkeys("bcd", "f" * 5)),
        make_results({"a": "f" * 5} | dict.fromkeys("bcd", "p" * 5)),
    )
    assert (comparison.base_rate, comparison.new_rate, comparison.change.difference) == (0.25, 0.75, 0.5)
    assert (gate_result.exit_code, gate_result.failures) == (1, ["1 regression (a)"])


@pytest.mark.parametrize(("base_agent", "new_agent"), [("reference", "claude"), ("claude", "noop"), ("outputs",) * 2])
def test_a_subject_that_is_deterministic_or_cannot_be_rerun_needs_no_confirmation(base_agent, new_agent):
    base, new = make_results((Arm(agent=base_agent), {"a": "p"})), make_results((Arm(agent=new_agent), {"a": "f"}))
    assert evaluate_runs(base, new)[1].failures == ["1 regression (a)"]


def test_a_regrade_of_the_same_evidence_needs_no_confirmation():
    base, new = make_results({"a": "p"}), make_results({"a": "f"})
    new.regrade_of = base.run
    assert evaluate_runs(base, new)[1].failures == ["1 regression (a)"]


@pytest.mark.parametrize(("new_pass_count", "list_name"), [(0, "regressions"), (3, "unconfirmed")])
def test_a_significant_drop_confirms_its_cases_only_if_few_changed_the_other_way(new_pass_count, list_name):
    broken, fixed = [f"b{n}" for n in range(30)], [f"f{n}" for n in range(new_pass_count)]
    base = make_results(dict.fromkeys(broken, "p") | dict.fromkeys(fixed, "f"))
    comparison, gate_result = evaluate_runs(base, make_results(dict.fromkeys(broken, "f") | dict.fromkeys(fixed, "p")))
    assert (getattr(comparison, list_name), gate_result.exit_code) == (broken, 1)


@pytest.mark.parametrize(
    ("agent", "case_count", "new_score", "code", "suspects"),
    [
        ("claude", 30, 0.9, 0, []),
        ("claude", 30, 0.7, 1, []),
        ("claude", 1, 0.7, 0, []),
        ("claude", 1, 0, 3, ["c0"]),
        ("reference", 1, 0, 1, ["c0"]),
    ],
)
def test_a_lower_score_fails_though_every_trial_passes(agent, case_count, new_score, code, suspects):
    arm = Arm(agent=agent), {f"c{n}": "p" for n in range(case_count)}
    comparison, gate_result = evaluate_runs(make_results(arm, score=0.9), make_results(arm, score=new_score))
    assert (gate_result.exit_code, comparison.regressions + comparison.unconfirmed) == (code, suspects)
    assert comparison.score_change.difference == pytest.approx(new_score - 0.9)


@pytest.mark.parametrize(("floors", "code"), [({"score": 0.6}, 0), ({"score": 0.7}, 1), ({"mean_score": 0.7}, 1)])
def test_a_floor_gates_the_mean_score(floors, code):
    assert evaluate_gate(Gate(floors=floors), make_results({"a": "f"}, score=0.6)).exit_code == code


def test_a_significant_drop_fails_with_no_regression():
    cases = [f"c{n}" for n in range(40)]
    comparison, gate_result = evaluate_runs(
        make_results(dict.fromkeys(cases, "pppp")), make_results(dict.fromkeys(cases, "ppff"))
    )
    assert (comparison.regressions, gate_result.exit_code) == ([], 1)
    assert "dropped significantly" in gate_result.failures[0]


def test_added_removed_and_errored_cases_move_neither_rate():
    comparison, gate_result = evaluate_runs(
        make_results({"a": "p", "gone": "f", "b": "e"}), make_results({"a": "p", "new": "f", "b": "p"})
    )
    assert (comparison.added, comparison.removed, comparison.base_rate, comparison.new_rate) == (
        ["new"],
        ["gone"],
        1,
        1,
    )
    assert (comparison.change.cases, gate_result.exit_code) == (1, 0)


def test_comparison_without_shared_cases_is_incomplete():
    comparison, gate_result = evaluate_runs(make_results({"a": "p"}), make_results({"b": "p"}))
    assert gate_result.exit_code == 3
    with pytest.raises(UsageError, match="no case in common"):
        check_comparable("base", [comparison])


run_statuses = st.dictionaries(st.sampled_from("abcdef"), st.text("pfe-", min_size=2, max_size=2), min_size=1)


@given(run_statuses, run_statuses)
def test_swapping_the_runs_mirrors_the_comparison(one, other):
    forward = compare_arms(make_results(one), make_results(other), (0, 0))
    reverse = compare_arms(make_results(other), make_results(one), (0, 0))
    assert ({*forward.regressions, *forward.unconfirmed}, set(forward.added)) == (
        set(reverse.new_passes),
        set(reverse.removed),
    )
    assert set(forward.flappy) == set(reverse.flappy)
    assert (forward.change.difference or 0) == pytest.approx(-(reverse.change.difference or 0))


def test_only_a_shared_case_can_be_a_mismatch_and_a_run_wide_grader_digest_counts():
    base, new = make_results({"a": "p", "b": "p", "gone": "p"}), make_results({"a": "p", "b": "p"})
    base.input_digests = CompressedSequence(CaseDigest, {"gone": "other", "b": "other", "a": "i"}.items())
    new.grader_digests = {"*": "g"}
    comparison = compare_arms(base, new, (0, 0))
    assert (comparison.changed_inputs, comparison.changed_graders, comparison.unverified_count) == (["b"], [], 0)
    new.grader_digests = {"*": "other"}
    assert compare_arms(base, new, (0, 0)).changed_graders == ["a", "b"]


def test_configuration_differences_are_listed():
    base = make_results((Arm(agent="claude", model="m1"), {"a": "p"}), version="1.0")
    new = make_results((Arm(agent="claude", model="m2"), {"a": "p"}), version="2.0")
    new.tested["prompt"] = "abc"
    differences = compare_arms(base, new, (0, 0)).differences
    assert differences == {"version": ("1.0", "2.0"), "model": ("m1", "m2"), "prompt": (None, "abc")}


def make_results_with_arms(names):
    arms = [dict(zip(("agent", "model", "ablation"), name.split("/"), strict=False)) for name in names.split()]
    return make_results(*((Arm(**arm), {"a": "p"}) for arm in arms))


@pytest.mark.parametrize(
    ("base", "new", "pairs"),
    [
        ("claude/m", "codex/n/bare", [(0, 0)]),
        ("claude codex", "codex claude", [(1, 0), (0, 1)]),
        ("claude/m codex/m", "claude/n codex/n", [(0, 0), (1, 1)]),
        ("claude/m/full claude/m/bare", "codex/n/bare codex/n/full", [(1, 0), (0, 1)]),
        ("claude/m/full claude/m/bare", "claude/m/full claude/m/no-skill", [(0, 0)]),
        ("claude codex", "codex", [(1, 0)]),
        ("claude codex", "gemini", []),
        ("claude codex", "claude gemini", []),
        ("claude/m claude/n", "claude/o", []),
    ],
)
def test_arms_are_paired_only_if_the_pairing_is_unambiguous(base, new, pairs):
    assert pair_arms(make_results_with_arms(base), make_results_with_arms(new)) == pairs


def test_an_ablated_arm_is_gated_only_when_all_are():
    full, bare = Arm(agent="claude"), Arm(agent="claude", ablation="bare")
    base, new = (make_results((full, {"a": "p"}), (bare, {"a": status})) for status in "pf")
    assert evaluate_runs(base, new)[1].exit_code == 0
    assert evaluate_runs(make_results((bare, {"a": "pppp"})), make_results((bare, {"a": "ffff"})))[1].exit_code == 1
