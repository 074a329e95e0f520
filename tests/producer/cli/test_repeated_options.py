"""A repeated option either adds values or is refused."""

import pytest

TASK = {"t/task.yaml": "prompt: p", "t/verify.sh": "true", "t/solutions/reference.sh": "true"}


@pytest.mark.parametrize(
    ("arguments", "option"),
    [
        ("run suite --agent claude --agent-bin a --agent-bin=b", "--agent-bin"),
        ("run suite --agent command --agent-cmd a --agent-cmd b", "--agent-cmd"),
        ("run suite --agent noop -j 1 --jobs 2", "--jobs"),
        ("rows inputs.jsonl --verifier a --verifier b", "--verifier"),
        ("runs --store a --store b", "--store"),
    ],
)
def test_a_repeated_single_valued_option_is_refused(cli, arguments, option):
    assert f"{option} takes one value" in cli(*arguments.split(), code=2).err


def test_a_repeated_list_option_adds_arms(cli):
    arguments = "--agent command --agent noop --model a --model b --json --json".split()
    results = cli("run", cli.suite(TASK), *arguments, "--agent-cmd", '["true"]').json
    arms = {(arm["agent"], arm["model"]) for arm in results["arms"]}
    assert {("command", "a"), ("command", "b")} <= arms and "noop" in dict(arms)
