"""Building git repositories whose later history holds a task's answer."""

import json
import subprocess

from tests.support.cli import write_files

GIT_IDENTITY = "export GIT_AUTHOR_NAME=t GIT_COMMITTER_NAME=t EMAIL=t@example.org\n"
# `main` holds the fix, and `work` is checked out one commit before it.
CREATE_REPOSITORY = f"""{GIT_IDENTITY}
git init -q -b main; echo first > calc; git add calc; git commit -qm First; git tag -am Release v1; git branch old
echo broken > calc; git commit -qam Second
echo ANSWER > calc; git commit -qam 'Fix with ANSWER'; git tag -am ANSWER v2
git checkout -qb work HEAD~1
"""
DUMP_OBJECTS = "git cat-file --batch-all-objects --batch"
# Prints the number of lines that hold the answer, in any object or any file of the git directory.
COUNT_LEAKS = f'({DUMP_OBJECTS} 2>&1; grep -ra . "$(git rev-parse --git-common-dir)") | grep -ac ANSWER'


def run_shell(cli, directory, script):
    directory.mkdir(parents=True, exist_ok=True)
    command = ["sh", "-ec", GIT_IDENTITY + script]
    return subprocess.run(command, cwd=directory, env=cli.env, check=True, stdout=subprocess.PIPE, text=True).stdout


def create_task(name="t", verify="true", **keys):
    return {f"{name}/task.yaml": json.dumps({"prompt": "go", **keys}), f"{name}/verify.sh": verify}


def run_in_trials(cli, suite, script):
    """Run `script` as the agent, and return its output by task name."""
    for task in suite.glob("*/task.yaml"):
        write_files(task.parent, {"solutions/reference.sh": f"({script}) 2>&1; true"})
    cli("run", suite, "--agent", "reference")
    return {trial.partition(".")[0]: (path / "transcript.jsonl").read_text() for trial, path in cli.pull().items()}
