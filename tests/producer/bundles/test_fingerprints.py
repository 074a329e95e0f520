import pytest

from evalfleet.filesystem.trees import walk_tree
from evalfleet.producer.bundles.fingerprints import fingerprint_tasks
from evalfleet.producer.planning.suite_plan import read_suite
from tests.support.cli import write_files

TASK = "prompt_file: prompt.txt\nrepo: ../template\ninclude: [{from: ../dist}]\n"
SUITE = {
    "t/task.yaml": TASK,
    "t/prompt.txt": "do it",
    "t/verify.sh": 'sh "$TASK/../lib/a.sh" "$TASK/rubric.md" "$INCLUDE/dist" "$TASK/../sibling/verify.sh"',
    "t/rubric.md": "",
    "t/repo/a.txt": "",
    "template/AGENTS.md": "",
    "lib/a.sh": "python3 -m root_helper",
    "root_helper.py": "",
    "dist/v": "",
    "sibling/task.yaml": "prompt: p",
    "sibling/verify.sh": "",
    "other/task.yaml": "prompt: p",
    "other/verify.sh": "",
}


def digests(directory):
    suite = read_suite(directory)
    return fingerprint_tasks(suite, suite.tasks, list(walk_tree(suite.root)))[-1].digests


@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        ({"t/prompt.txt": "do that"}, "input"),
        ({"t/repo/a.txt": "x"}, "input"),
        ({"template/new.txt": ""}, "input"),
        ({"t/task.yaml": TASK + "setup: make"}, "input"),
        ({"t/task.yaml": TASK + "repo_setup: make"}, "input"),
        ({"t/task.yaml": TASK + "keep_git_history: true"}, "input"),
        ({"t/task.yaml": TASK + "keep_git_history: false"}, ""),
        ({"t/task.yaml": TASK + "env: {A: b}"}, "input graders"),
        ({"template/AGENTS.md": "x"}, "instructions"),
        ({"t/verify.sh": "true"}, "graders"),
        ({"t/hidden/notes.md": "x"}, "graders"),
        ({"t/rubric.md": "x"}, "graders"),
        ({"lib/b.sh": "x"}, "graders"),
        ({"root_helper.py": "x"}, "graders"),
        ({"sibling/verify.sh": "x"}, "graders"),
        ({"t/task.yaml": TASK + "graders: [{type: command, run: x}]"}, "graders"),
        ({"t/prompt.txt": "do it\n", "t/task.yaml": TASK + "tags: x  # a comment"}, ""),
        ({"t/solutions/reference.sh": "x", "t/README.md": "x", "README.md": "x"}, ""),
        ({"dist/v": "2", "variants/terse.txt": "x", "agent.py": "x"}, ""),
        ({"other/verify.sh": "x", "added/task.yaml": "prompt: p", "added/verify.sh": ""}, ""),
        ({"t/hidden/__pycache__/a.pyc": "x", "t/repo/.DS_Store": "x", "t/repo/.git/index": "x"}, ""),
    ],
)
def test_an_edit_changes_just_the_digests_that_it_bears_on(tmp_path, edit, changed):
    before, after = digests(write_files(tmp_path / "a", SUITE)), digests(write_files(tmp_path / "b", SUITE | edit))
    assert {name for name in before if before[name] != after[name]} == set(changed.split())
