"""A `command` agent that cannot start is an error; one that starts and fails is graded."""

import json

import pytest

from scripts.tools import ensure_conda_bin
from tests.support.cli import write_files

PROGRAMS = {
    "agent.py": "import absent",
    "shebang": "#!/usr/bin/env python3\nimport sys\nsys.excepthook = lambda *_: None\nfrom os import absent",
    "no-interpreter": "#!/usr/bin/env absent",
    "agent.cjs": "require('./absent.js')",
    "agent.mjs": "import 'absent'",
}
WORKSPACE = {
    "broken.py": "import absent",
    "calc.py": "",
    "broken.cjs": "require('absent')",
    "broken.mjs": "import 'absent'",
    "broken.sh": "absent",
}
# Each task's prompt is a shell command, so that one run covers them all.
SHELL_AGENT = ["sh", "-c", "{prompt}"]
NOT_STARTED = [
    "absent --yes",
    "exec ./bin/absent",
    "env absent",
    "python3 -m absent argument",
    "env A=1 python3 -u absent.py",
    "PYTHONPATH=. python3 -c 'import absent' 2>/dev/null",
    "node absent.js",
    "node -e 'require(`absent`)'",
    "node --input-type=module -e 'import \"absent\"'",
]
GRADED = [
    "exit 127",
    "cat absent",
    "sh broken.sh",
    "echo \"ModuleNotFoundError: No module named 'absent'\" >&2; exit 1",
    "touch work; python3 -c 'import absent'",
    "python3 TASK_NAME.py",  # a file in this task's base alone
    "python3 -m broken",
    "python3 -m json.tool absent",
    "python3 -c 'import broken'",
    "python3 -c 'from calc import add'",
    "python3 -c 'import os; os.system(\"python3 -m absent\"); exit(1)'",
    "node broken.mjs",
    "node -e 'require(`./broken.cjs`)'",
]


def build_task(name, prompt):
    files = {f"{name}/repo/{path}": text for path, text in WORKSPACE.items()}
    files[f"{name}/repo/{name}.py"] = "import absent"
    prompt = prompt.replace("TASK_NAME", name)
    return files | {f"{name}/task.yaml": json.dumps({"prompt": prompt}), f"{name}/verify.sh": "false"}


def run_agent(cli, argv, files):
    cli.add_to_path(ensure_conda_bin("node"))
    cli("run", cli.suite(files), "--agent", "command", "--agent-cmd", json.dumps(argv), "--sandbox-ack", code=None)
    return list(cli.grades().values())


def test_only_a_launch_failure_in_agent_code_is_an_error(cli):
    expected = dict.fromkeys(NOT_STARTED, "error") | dict.fromkeys(GRADED, "fail")
    files = {**build_task(f"t{index:02}", command) for index, command in enumerate(expected)}
    records = run_agent(cli, SHELL_AGENT, files)
    assert {command: record["status"] for command, record in zip(expected, records, strict=True)} == expected
    assert all("absent" in record["message"] for record in records if record["status"] == "error")


@pytest.mark.parametrize(
    "argv",
    [
        ["python3", "agent.py", "{prompt_file}"],
        ["./shebang"],
        ["./no-interpreter"],
        ["node", "agent.cjs"],
        ["node", "agent.mjs"],
        ["sh", "absent.sh"],
    ],
    ids=" ".join,
)
def test_a_program_that_lacks_a_dependency_is_an_error_that_names_it(cli, argv):
    write_files(cli.directory, PROGRAMS)
    (record,) = run_agent(cli, argv, build_task("t", "p"))
    assert record["status"] == "error" and "absent" in record["message"]


def test_the_probe_works_without_bubblewrap(cli):
    cli.env["EVALFLEET_SANDBOX"] = "process"
    files = build_task("a", "python3 -c 'import absent'") | build_task("b", "python3 broken.py")
    assert [record["status"] for record in run_agent(cli, SHELL_AGENT, files)] == ["error", "fail"]
