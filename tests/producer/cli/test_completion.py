import shlex
import subprocess

import pytest

from tests.support.cli import SMOKE


def offered(cli, line):
    """What bash offers at the end of a line, with the script that --install-completion leaves."""
    words = shlex.split(line) + [""] * line.endswith(" ")
    script = """
        evalfleet --install-completion > /dev/null
        . ~/.bashrc
        COMP_WORDS=("$@") COMP_CWORD=$(($# - 1))
        $(complete -p evalfleet | sed 's/.*-F \\([^ ]*\\).*/\\1/') evalfleet
        echo "${COMPREPLY[@]}"
    """
    shell = subprocess.run(
        ["bash", "-ec", script, "bash", *words], cwd=cli.directory, env=cli.env, capture_output=True, text=True
    )
    assert (shell.returncode, shell.stderr) == (0, "")
    return shell.stdout.split()


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("evalfleet re", "regrade report resume"),
        ("evalfleet run x --sa", "--sandbox-ack"),
        ("evalfleet run x --agent claude,cod", "claude,codex"),
        (f"evalfleet run {SMOKE} --agent noop --task fi", "fix-slug"),
        (f"evalfleet run {SMOKE} --ablation no-", "no-agents-md no-skill"),
        ("evalfleet run no-such-suite --tag ", ""),
    ],
)
@pytest.mark.long
def test_bash_completes_commands_flags_and_their_values(cli, line, expected):
    assert offered(cli, line) == expected.split()


def test_bash_completes_runs_and_offers_no_name_that_it_would_run_as_code(cli):
    for run in ("20270102-131045-ab12", "$(date)"):
        (cli.directory / "store/runs" / run).mkdir(parents=True)
    assert offered(cli, "evalfleet resume ") == ["latest", "20270102-131045-ab12"]
