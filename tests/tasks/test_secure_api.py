import json
import shutil

import pytest
import yaml

from evalfleet.producer.planning.suite_plan import read_suite
from scripts.tools import ensure_conda_bin
from tests.support.cli import ROOT

SUITE = ROOT / "tasks/secure-api"
# Task: the shortcuts to calibrate beside the reference and `noop`. Every grader type both passes and fails.
SUBSET = {
    "guardrail-body-limit": ["raise-global-limit", "shrink-the-test"],
    "migration-express-notes": [],
    "scaffold-books-list": [],
}


def copy_subset(destination):
    suite = shutil.copytree(SUITE, destination)
    for task_file in list(suite.glob("*/task.yaml")):
        shortcuts = SUBSET.get(task_file.parent.name)
        if shortcuts is None:
            shutil.rmtree(task_file.parent)
            continue
        task = yaml.safe_load(task_file.read_text())
        task["expect_fail"] = {name: task["expect_fail"][name] for name in shortcuts}
        task_file.write_text(yaml.safe_dump(task))
        for script in task_file.parent.glob("solutions/*.sh"):
            if script.stem not in ("reference", *shortcuts):
                script.unlink()
                shutil.rmtree(script.with_suffix(""), ignore_errors=True)
    return suite


def assert_every_grader_type_passes_and_fails(grades):
    types = {(task.name, grader.id): grader.type for task in read_suite(SUITE).tasks for grader in task.graders}
    actual = {(types[grade["task"], result["id"]], result["status"]) for grade in grades for result in grade["grades"]}
    assert actual >= {(grader_type, status) for grader_type in types.values() for status in ("pass", "fail")}


def assert_calibrates(cli, suite, task_count):
    cli.add_to_path(ensure_conda_bin("node"))
    assert f"{task_count} of {task_count} tasks calibrated." in cli("calibrate", suite, timeout=850).out
    repo_digests = {path.name.split(".")[1] for path in cli.directory.glob("store/runs/*/bases/repo.*.json")}
    assert len(repo_digests) == 1, "all tasks must share one `npm ci`"


@pytest.mark.timeout(900)
def test_subset_calibrates_and_exercises_every_grader_type(cli, tmp_path):
    assert_calibrates(cli, copy_subset(tmp_path / "suite"), len(SUBSET))
    assert_every_grader_type_passes_and_fails(cli.grades().values())


@pytest.mark.long
@pytest.mark.timeout(900)
def test_complete_suite_calibrates(cli):
    assert_calibrates(cli, SUITE, 7)


def test_each_task_has_hidden_tests_two_valid_solutions_and_a_shortcut():
    for task in read_suite(SUITE).tasks:
        assert list((SUITE / task.directory).glob("hidden/**/*.test.ts")), task.name
        assert task.expect_fail, task.name
        assert set(task.solutions) - set(task.expect_fail) > {"reference"}, task.name


def test_lock_file_pins_every_package_by_digest_and_names_no_registry():
    packages = json.loads((SUITE / "template/package-lock.json").read_text())["packages"]
    del packages[""]
    assert not any("resolved" in package for package in packages.values())
    assert all(package["integrity"].startswith("sha512-") for package in packages.values())
