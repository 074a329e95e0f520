import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.durations import format_duration, parse_duration
from evalfleet.errors import UsageError
from evalfleet.graders.registry import check_grader
from evalfleet.records.task import Task
from evalfleet.suites import formats, loader
from tests.support.cli import write_files

TASK = {"t/task.yaml": "prompt: p", "t/verify.sh": "true"}


def read_suite(directory):
    return loader.load_suite(directory, check_grader)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"t/task.yaml": "prompt: p\ntags: [a\nname: x"}, "t/task.yaml:3: broken YAML"),
        ({"t/task.yaml": "prompt: p\ntimout: 5m"}, "task.yaml:2: timout: unknown key 'timout'; did you mean 'timeout'"),
        ({"t/task.yaml": "Prompt: p"}, "did you mean 'prompt'"),
        ({"t/task.yaml": "prompt: p\ninclude:\n  - form: x"}, ":3: include[0].form: unknown key 'form'; did you"),
        ({"t/task.yaml": "prompt: p\n\ntimeout: 5"}, "task.yaml:3: timeout: '5' is not a duration"),
        ({"t/task.yaml": "prompt: p\ntimeout: 0s"}, "above zero"),
        ({"t/task.yaml": "prompt: p\nprompt: q"}, "task.yaml:2: 'prompt' is given twice"),
        (
            {"t/task.yaml": "\ufeffname: é\r\nprompt: Fix bug #12 in a.py".encode()},
            "task.yaml:2: YAML treats the text from #",
        ),
        ({"t/task.yaml": "prompt: Fix #12 in a.py"}, "task.yaml:1: YAML treats the text from #"),
        ({"t/task.yaml": 'prompt: "a\\0"'}, "NUL character"),
        ({"t/task.yaml": "prompt_file: p", "t/p": "text".encode("utf-16-le")}, "NUL character"),
        ({"t/task.yaml": "prompt: !!int x"}, "a YAML tag; quote it"),
        ({"t/task.yaml": "prompt: p\ntags: a, b"}, "'a, b' is not one tag; write several as [a, b]"),
        ({"t/task.yaml": "prompt: p\nrequires: node npm"}, "is not one program's name"),
        ({"t/task.yaml": "prompt: p\nenv: {A=b: c}"}, ":2: env.A=b: 'A=b' is not a variable's name"),
        ({"t/task.yaml": "prompt: p\nsetup: [a, b]"}, "setup: expected a string"),
        ({"t/task.yaml": "prompt: p\ngraders: {type: verify}"}, "graders: expected a list"),
        ({"t/task.yaml": "- prompt"}, "key: value"),
        ({"t/task.yaml": ""}, "has no prompt"),
        ({"t/task.yaml": b"prompt: caf\xe9\n"}, "save it as UTF-8"),
        ({"t/task.yaml": "prompt_file: gone.md"}, "prompt_file: cannot be read"),
        ({"t/task.yaml": "prompt: p\nrepo: ../.."}, "not a directory in the suite"),
        ({"t/task.yaml": "prompt: p\nrepo: ."}, "the agent would see its graders"),
        ({"t/task.yaml": "prompt: p\ngraders: [{type: comand}]"}, "did you mean 'command'"),
        ({"t/task.yaml": "prompt: p\ngraders: [{type: verify}, {type: verify}]"}, "two graders have the id"),
        ({"t/task.yaml": "prompt: p\ngraders: [{type: verify, gating: false}]"}, "every trial would pass"),
        ({"t/task.yaml": "prompt: p\nexpect_fail: {x: [verify]}"}, "unknown solution 'x'"),
        ({"t/task.yaml": "prompt: p\nexpect_fail: {x: [verfy]}", "t/solutions/x.sh": ""}, "did you mean 'verify'"),
        ({"t/task.yaml": "prompt: p\nexpect_fail: {x: []}", "t/solutions/x.sh": ""}, "name the graders"),
        ({"u/task.yaml": "name: t\nprompt: p", "u/verify.sh": ""}, "u/task.yaml:1: name: 't' is also the name of"),
        ({"u/task.yaml": "prompt: p"}, "has no grader"),
        ({"t/repo": "../template"}, "t/repo must be a directory"),
        ({"u/Task.yml": "prompt: p"}, "rename it to task.yaml"),
        ({"t/verify.sh": b"true\r\n"}, "Windows line endings"),
        ({"suite.yaml": "defaults:\n  repo: gone"}, "suite.yaml:2: defaults.repo: gone is not a directory"),
        ({"suite.yaml": "default: {}"}, "did you mean 'defaults'"),
        ({"suite.yaml": "ablations:\n  a: {remove: ../x}"}, "suite.yaml:2: ablations.a.remove[0]"),
        ({"suite.yaml": "a: &a [*a]"}, "once its aliases are expanded"),
    ],
)
def test_invalid_suite_raises_with_file_line_and_key(tmp_path, files, message):
    with pytest.raises(UsageError) as raised:
        read_suite(write_files(tmp_path, TASK | files))
    assert message in str(raised.value)


def test_symlink_out_of_hidden_is_rejected(tmp_path):
    write_files(tmp_path, TASK | {"lib/checks.py": "", "t/hidden/own.py": ""})
    (tmp_path / "t/hidden/alias.py").symlink_to("own.py")
    read_suite(tmp_path)
    (tmp_path / "t/hidden/checks.py").symlink_to("../../lib/checks.py")
    with pytest.raises(UsageError, match=r"checks\.py: this symlink points outside hidden/"):
        read_suite(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_crlf_and_byte_order_marks_do_not_change_parsed_values(tmp_path, encoding):
    text = "---\r\nname: 1.10\r\nprompt: |\r\n  café\r\n  two\r\n\r\ntimeout: ''\r\ntags: no\r\n"
    (task,) = read_suite(write_files(tmp_path, TASK | {"t/task.yaml": text.encode(encoding)})).tasks
    assert (task.name, task.prompt, task.timeout, task.tags) == ("1.10", "café\ntwo\n", None, ["no"])


@pytest.mark.parametrize("path", ["template", "../template"])
def test_defaults_apply_only_to_omitted_keys(tmp_path, path):
    files = {"suite.yaml": f"defaults: {{timeout: 1m, tags: [a], repo: {path}, prompt: shared}}", "template/x": ""}
    files |= {"t/task.yaml": "tags: []\nprompt_file: p.md", "t/p.md": "own"}
    (task,) = read_suite(write_files(tmp_path, TASK | files)).tasks
    assert (task.timeout, task.tags, task.repo, task.prompt) == (60, [], "template", "own")


def test_symlink_out_of_the_suite_is_rejected(tmp_path):
    suite = write_files(tmp_path / "suite", TASK)
    (suite / "t/repo").symlink_to(tmp_path)
    with pytest.raises(UsageError, match="copy it in"):
        read_suite(suite)


@pytest.mark.parametrize(
    "call", ['sh "$(dirname "$0")/../../lib/check.sh"', 'here=${0%/*}\n. "$here"/../../lib/check.sh']
)
def test_script_that_calls_a_script_outside_the_suite_is_rejected(tmp_path, call):
    files = {"lib/check.sh": "", "tasks/t/task.yaml": "prompt: p", "tasks/t/verify.sh": call}
    read_suite(write_files(tmp_path, files))
    with pytest.raises(UsageError, match=r"calls .*/lib/check\.sh, which is outside the suite"):
        read_suite(tmp_path / "tasks")
    read_suite(write_files(tmp_path, {"tasks/t/verify.sh": "# was: sh $here/../../lib/check.sh"}) / "tasks")


@pytest.mark.parametrize(
    ("directories", "names"),
    [(["a", "tasks/b"], ["a", "b"]), (["tasks", "tasks/repo"], ["tasks"])],
    ids=["both", "fixture"],
)
def test_tasks_are_found_in_the_root_and_in_the_tasks_directory(tmp_path, directories, names):
    for directory in directories:
        write_files(tmp_path / directory, {"task.yaml": "prompt: p", "verify.sh": "true"})
    assert [task.name for task in read_suite(tmp_path).tasks] == names


def test_keys_of_suite_yaml_may_be_left_empty(tmp_path):
    files = {"suite.yaml": "name:\ndefaults:\n  # timeout: 1m\nablations:\n"}
    assert read_suite(write_files(tmp_path / "demo", TASK | files)).name == "demo"


@pytest.mark.parametrize("target", ["gone", "hidden"])
def test_broken_hidden_symlink_is_rejected(tmp_path, target):
    (write_files(tmp_path, TASK) / "t/hidden").symlink_to(target)
    with pytest.raises(UsageError, match="broken symlink"):
        read_suite(tmp_path)


@pytest.mark.parametrize("scalar", ["'Fix bug #12'", "|-\n  Fix bug #12", "'Fix bug #12' #1 of 2"])
def test_a_number_sign_in_quoted_text_is_kept(tmp_path, scalar):
    (task,) = read_suite(write_files(tmp_path, TASK | {"t/task.yaml": f"prompt: {scalar}".encode()})).tasks
    assert task.prompt == "Fix bug #12"


def test_a_new_format_module_is_discovered_and_its_layout_survives_storage(tmp_path, monkeypatch):
    module = """
        from evalfleet.records.task import Task, TaskLayout
        from evalfleet.suites.base import LoadedTask

        class Loader:
            layout = TaskLayout("task.ini", "start", "tests", "answers")
            allows_single_task = False

            def is_task(self, directory):
                return (directory / "task.ini").exists()

            def load_task(self, directory, context):
                return LoadedTask(Task.model_validate({"name": "u", "folder": directory.name}), [], None)

        LOADER = Loader()
    """
    monkeypatch.setattr(
        formats, "__path__", [*formats.__path__, str(write_files(tmp_path / "formats", {"ini.py": module}))]
    )
    monkeypatch.setattr(loader, "_list_loaders", loader._list_loaders.__wrapped__)
    documents = [task.model_dump_json() for task in read_suite(write_files(tmp_path, TASK | {"u/task.ini": ""})).tasks]
    tasks = map(Task.model_validate_json, documents)
    assert [(task.starting_files_path, task.hidden_files_path, task.solutions_path) for task in tasks] == [
        ("t/repo", "t/hidden", "t/solutions"),
        ("u/start", "u/tests", "u/answers"),
    ]
    assert [{"folder", "layout"} & json.loads(document).keys() for document in documents] == [
        {"folder"},
        {"folder", "layout"},
    ]


@given(st.integers(0, 99), st.integers(0, 999), st.integers(1, 999), st.integers(0, 999))
def test_a_duration_is_the_sum_of_its_parts(hours, minutes, seconds, millis):
    total_seconds = hours * 3600 + minutes * 60 + seconds
    assert parse_duration(f"{hours}h{minutes}m{seconds}s{millis}ms") == pytest.approx(total_seconds + millis / 1000)
    assert parse_duration(format_duration(total_seconds)) == total_seconds
