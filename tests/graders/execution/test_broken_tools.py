"""A tool that cannot start on this machine is an error; one that the agent broke is a failure."""

import pytest

from tests.support.cli import build_shell_agent_flags, write_files

TOOLS = {
    "orphan": "#!/no/such/python\n",
    "wrapped": "#!/usr/bin/env nosuchnode\n",
    "retry": '#!/bin/sh\n"$@" || "$@"',
    "asdf-shim": "#!/bin/sh\necho 'No version is set for command asdf-shim' >&2; exit 126",
    "pyenv-shim": """#!/bin/sh\n[ -e .broken ] || exit 3\necho "pyenv: version '9' is not installed" >&2; exit 1""",
}
# The agent's script, the grader's script, the expected status, and a substring of the error.
CASES = {
    "no interpreter": (":", "orphan check", "error", "#!/no/such/python"),
    "under bash": (":", "bash -c 'orphan check'", "error", "`orphan` cannot start"),
    "through env": (":", "wrapped", "error", "nosuchnode"),
    "a shim": (":", "asdf-shim | grep ok", "error", "No version is set"),
    "a version that the task asks for": (":", "pyenv-shim", "error", "version '9' is not installed"),
    "silenced": (":", "orphan >/dev/null 2>&1", "error", "`orphan` cannot start"),
    "negated": (":", "! orphan TODO", "error", "`orphan` cannot start"),
    "installed by setup": (":", "node_modules/.bin/tool", "error", "nosuchnode"),
    "a program of the suite": (":", '"$SUITE/lib/program"', "error", "`/no/such/ruby` cannot start"),
    "a version that the agent asked for": ("touch .broken", "pyenv-shim", "fail", ""),
    "a script that the agent should repair": (":", "./own.sh", "fail", ""),
    "a forged message": (":", "echo 'No version is set'; pyenv-shim", "fail", ""),
    "a tool that runs another": (":", "retry false 2>/dev/null", "fail", ""),
    "with a fallback": (":", "orphan || grep x missing", "fail", ""),
}


@pytest.mark.long
def test_a_broken_tool_is_attributed_to_the_worker_or_the_agent(cli):
    cli.add_to_path(write_files(cli.directory / "tools", TOOLS))
    files = {
        "lib/program": "#!/no/such/ruby\n",
        "start/own.sh": TOOLS["orphan"],
        "start/node_modules/.bin/tool": TOOLS["wrapped"],
    }
    for index, (name, (agent_script, script, _, _)) in enumerate(CASES.items()):
        files[f"t{index}/task.yaml"] = f"{{name: {name}, prompt: '{agent_script}', repo: ../start}}"
        files[f"t{index}/verify.sh"] = script
        if "the task asks" in name:
            files[f"t{index}/repo/.broken"] = ""
    cli("run", cli.suite(files), *build_shell_agent_flags("{prompt}"), code=3)
    grades = {grade["task"]: grade for grade in cli.grades().values()}
    for name, (_, _, status, cause) in CASES.items():
        assert grades[name]["status"] == status and cause in grades[name].get("message", ""), grades[name]
