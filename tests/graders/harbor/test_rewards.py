import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.graders.harbor.containers import select_limits
from evalfleet.graders.harbor.rewards import average_rewards, compute_score, read_rewards
from evalfleet.records.harbor import Container
from evalfleet.settings import GIB, Limits
from tests.support.cli import write_files


@pytest.mark.parametrize(
    ("files", "score"),
    [
        ({"reward.txt": "1\n"}, 1),
        ({"reward.txt": "\ufeff 0.25\r\n"}, 0.25),
        ({"reward.txt": "7"}, 1),
        ({"reward.txt": "-1"}, 0),
        ({"reward.txt": "1", "reward.json": '{"reward": 0.5, "seconds": 30}'}, 0.5),
        ({"reward.json": '{"accuracy": 1}'}, 1),
        ({"reward.json": '{"a": 3, "b": 0}'}, 0.5),
    ],
)
def test_a_reward_file_gives_the_score(tmp_path, files, score):
    assert compute_score(read_rewards(write_files(tmp_path, files))) == score


@pytest.mark.parametrize(
    "files",
    [
        {},
        *({"reward.txt": text} for text in ("", "pass", "nan", "inf", "1\n1\n", "0" * 70_000 + "1")),
        *(
            {"reward.json": text, "reward.txt": "1"}
            for text in ("", "1", "{}", '{"reward": "1"}', '{"a": NaN}', f'{{"a": {10**400}}}', "[" * 60_000)
        ),
    ],
    ids=lambda files: str(files)[:40],
)
def test_a_missing_or_malformed_reward_is_refused(tmp_path, files):
    with pytest.raises(ValueError, match="reward"):
        read_rewards(write_files(tmp_path, files))


@pytest.mark.parametrize("create_file", [os.mkfifo, lambda path: path.symlink_to("one")])
def test_only_a_regular_file_is_read(tmp_path, create_file):
    create_file(write_files(tmp_path, {"one": "1"}) / "reward.txt")
    with pytest.raises(ValueError, match="not a regular file"):
        read_rewards(tmp_path)


@given(st.lists(st.floats(allow_nan=False, allow_infinity=False), min_size=1))
def test_a_mean_of_steps_is_between_their_extremes(values):
    assert min(values) <= average_rewards([{"reward": value} for value in values])["reward"] <= max(values)


def test_a_step_that_lacks_a_reward_counts_as_zero():
    assert average_rewards([{"a": 1, "b": 1}, {"a": 0.5}]) == {"a": 0.75, "b": 0.5}


def test_declared_resources_replace_default_limits_but_do_not_raise_set_ones():
    container = Container(memory_mb=16 * 1024, storage_mb=10 * 1024)
    limits = select_limits(Limits(max_memory=GIB), container)
    assert (limits.max_memory, limits.max_disk) == (GIB, 10 * GIB)
