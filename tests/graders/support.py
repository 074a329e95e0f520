"""Grading without an agent: a context built from two directories, and runs of scripted solutions."""

import json
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

from evalfleet.filesystem.trees import Entry, walk_tree
from evalfleet.graders.registry import build_grader
from evalfleet.records.evidence import AgentReport
from evalfleet.records.plan import Arm
from evalfleet.records.task import GraderSpec
from tests.support.cli import write_files


def build_context(directory, before, change, files=None, transcript_format="text"):
    """`change` maps a path to its new text, to None to delete it, or to a Path to make it a symlink."""
    root = Path(tempfile.mkdtemp(dir=directory))
    for side in ("before", "after"):
        (root / side).mkdir()
        write_files(root / side, before)
    for name, content in change.items():
        path = root / "after" / name
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        if isinstance(content, Path):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.symlink_to(content)
        elif content is not None:
            write_files(root / "after", {name: content})
    write_files(root, files or {})
    old, new = ({entry.path: entry for entry in walk_tree(root / side)} for side in ("before", "after"))
    agent = AgentReport(transcript_format=transcript_format)
    return SimpleNamespace(
        plan=SimpleNamespace(options=SimpleNamespace(verify_timeout=60), arms=[Arm(agent="noop")]),
        arm=Arm(agent="command"),
        evidence=SimpleNamespace(workspace_path="/workspace", agent=agent),
        before=old,
        after=new,
        base_directory=root / "before",
        change=(root / "after", [*new.values(), *(Entry(path, "deleted") for path in old.keys() - new.keys())]),
        get_file=lambda name: root / name if name in (files or {}) else None,
        check_stop=lambda: None,
    )


def grade_change(directory, grader, before, change, **options):
    """Return the verdict of the static `grader` on `change`. `options` are passed to `build_context`."""
    context = build_context(directory, before, change, **options)
    return build_grader(GraderSpec(**grader), directory, directory).grade(context)


def run_solutions(cli, task, files, solutions, env=None):
    """Run each shell script as a solution of one task. Return {solution: {grader ID: result}}."""
    suite = {f"t/{name}": content for name, content in files.items()}
    suite["t/task.yaml"] = json.dumps({"prompt": "p", **task})
    suite |= {f"t/solutions/{name}.sh": f"set -e\n{script}\n".encode() for name, script in solutions.items()}
    agents = ",".join(f"solution:{name}" for name in solutions)
    run = cli("run", cli.suite(suite), "--agent", agents, "--json", code=None, env=env, timeout=280)
    assert run.exit_code != 2, run.text
    directory = Path(cli.env["EVALFLEET_STORE"], "runs", run.json["run"])
    outcomes = map(json.loads, (directory / "trials.jsonl").read_text().splitlines())
    grades_by_solution = {}
    for outcome in outcomes:
        trial = directory / "trials" / outcome["trial"]
        record = json.loads(next(trial.glob("**/error.json"), trial / "grade.json").read_text())
        assert record["agent"]["exit_code"] == 0, record
        grades_by_solution[list(solutions)[outcome["arm"]]] = {
            grade["id"]: SimpleNamespace(**grade) for grade in record["grades"]
        }
    return {solution: grades_by_solution[solution] for solution in solutions}


def get_statuses(grades_by_solution, grader):
    return {solution: grades[grader].status for solution, grades in grades_by_solution.items()}
