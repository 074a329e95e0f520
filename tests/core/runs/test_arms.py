import pytest

from evalfleet.errors import UsageError
from evalfleet.records.plan import Arm, RunOptions, list_arm_slugs
from evalfleet.reports.analysis.diff import compare_arms, pair_arms
from evalfleet.runs.arms import assign_slugs, find_arm_indices, list_control_indices
from tests.support.results import make_results

GRID = [Arm(agent="claude", model=model, ablation=name) for model in ("a/x", "b") for name in ("bare", "full")]


def test_slugs_name_the_model_only_where_it_tells_arms_apart():
    assert list_arm_slugs(assign_slugs(GRID)) == ["claude-a-x-bare", "claude-a-x", "claude-b-bare", "claude-b"]
    assert list_arm_slugs(assign_slugs(GRID[:2])) == ["claude-bare", "claude"]


def test_arms_without_stored_slugs_keep_their_trial_ids():
    assert list_arm_slugs(GRID) == ["claude-bare--1", "claude--2", "claude-bare--3", "claude--4"]
    assert find_arm_indices(GRID, "claude--4", "--arm") == [3]


def test_an_ablated_arm_is_compared_with_its_full_arm_unless_it_sets_a_control():
    assert list_control_indices(GRID) == [1, None, 3, 1]
    assert list_control_indices([arm.replace(control=0) for arm in GRID]) == [None, 0, 0, 0]


@pytest.mark.parametrize(
    ("name", "expected"),
    [("claude b bare", [2]), ("claude-b-bare", [2]), ("2", [1]), (2, [1]), ("bare", [0, 2]), ("1", [4]), (1, [0])],
)
def test_an_arm_is_found_by_any_of_its_names(name, expected):
    assert find_arm_indices(assign_slugs([*GRID, Arm(agent="codex", name="1")]), name, "--arm") == expected


def test_named_arms_of_two_runs_are_paired_by_name():
    def create_results(*names):
        arms = [Arm(agent="claude", name=name, options=RunOptions(agent_args=[name])) for name in names]
        return make_results(*((arm, {"a": "p"}) for arm in arms))

    base, new = create_results("x", "y"), create_results("y", "x")
    assert pair_arms(base, new) == [(1, 0), (0, 1)]
    assert compare_arms(base, new, (0, 0)).differences == {"agent args": ("['x']", "['y']")}


def test_an_unknown_name_is_an_error():
    with pytest.raises(UsageError, match="--arm: unknown arm"):
        find_arm_indices(GRID, "gemini", "--arm")
