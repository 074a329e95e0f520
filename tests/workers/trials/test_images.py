"""Tasks that have an image, from task.yaml to their grades."""

import json
import os
import secrets
import signal
import subprocess
from contextlib import nullcontext, suppress
from pathlib import Path

import psutil
import pytest

import evalfleet
from evalfleet.errors import HarnessError
from evalfleet.filesystem.archive import read_archive
from evalfleet.records.cli_log import read_calls
from evalfleet.records.evidence import Grade, GraderResult
from evalfleet.workers.trials.images import check_restored_grades
from scripts.tools import TOOLS
from tests.support.agent_clis import PINNED_PACKAGES, configure_agent
from tests.support.cli import ROOT, build_shell_agent_flags, find_processes
from tests.support.model_server import ModelServer, ShellStep, TextStep
from tests.support.non_root import build_non_root_prefix
from tests.support.servers import wait_until
from tests.support.subordinate_user import build_subordinate_user_prefix

SERVER = (
    "perl -MIO::Socket -e '$s = IO::Socket::INET->new(LocalPort => $ENV{PORT}, Listen => 5); while ($c = $s->accept) "
    '{ while (<$c>) { last if /^\\r$/ } print $c "HTTP/1.0 200 OK\\r\\n\\r\\n", `cat page`; close $c }\''
)


def create_suite(cli, image, **keys):
    graders = [
        {"type": "verify"},
        {"type": "pattern", "files": "page", "regex": "new"},
        {"type": "http", "start": SERVER, "pages": [{"path": "/", "contains": "new"}]},
        {"type": "python", "file": "check.py"},
        {"type": "command", "run": "sh hidden.sh", "hidden": True},
    ]
    task = {"prompt": "p", "image": image, "workdir": "/srv/app", "shims": ["useradd"], "graders": graders}
    return cli.suite(
        {
            "t/task.yaml": json.dumps(task | {"setup": "echo built >/opt/setup; rm /etc/issue", **keys}),
            "t/repo/page": "old",
            "t/hidden/hidden.sh": "grep -q new page",
            "t/check.py": "def grade(trial):\n    return open('/opt/setup').read() == 'built\\n'",
            "t/verify.sh": "installed && test $(stat -c %U:%a /usr/bin/installed) = ann:4755 -a ! -e /etc/issue",
            "t/solutions/reference.sh": """
                useradd ann; echo new >page; echo 'echo ran' >/usr/bin/installed
                chown ann /usr/bin/installed; chmod 4755 /usr/bin/installed""",
        }
    )


def find_file(cli, trial, name):
    (path,) = cli.directory.glob(f"store/runs/*/trials/{trial}/*/{name}")
    return path


def test_every_grader_type_sees_the_stored_change_and_a_regrade_agrees(api_environment, base_image):
    cli = api_environment
    run = evalfleet.run_suite(create_suite(cli, base_image), agent=["reference", "noop"])
    grades = {trial: [result["status"] for result in grade["grades"]] for trial, grade in cli.grades().items()}
    assert grades == {"t.reference.1": ["pass"] * 5, "t.noop.1": ["fail", "fail", "fail", "pass", "fail"]}, cli.grades()
    assert [entry.path for entry in read_archive(find_file(cli, "t.reference.1", "workspace.tar.zst"))] == ["page"]
    root_change = {entry.path for entry in read_archive(find_file(cli, "t.reference.1", "root.tar.zst"))}
    assert {"etc/passwd", "usr/bin/installed"} <= root_change and not {"opt/setup", "suite", "run/bin"} & root_change
    assert [call.args for call in read_calls(find_file(cli, "t.reference.1", "cli.log"))] == [["ann"]]
    regrade = evalfleet.regrade_run(run.id)
    assert (regrade.results.passed, regrade.results.failed) == (1, 1)


def test_an_ablation_and_a_user_apply_and_secrets_are_masked_outside_the_workdir(
    api_environment, image_registry, monkeypatch
):
    cli, secret = api_environment, secrets.token_hex(16)
    monkeypatch.setenv("MY_TOKEN", secret)
    image = image_registry.push_debian_image("ablation:1", {"app": {"type": b"5", "mode": 0o777}, "app/AGENTS.md": "x"})
    task = {"prompt": "p", "image": image, "workdir": "/app", "user": 1234}
    verify = f'test "$(cat /tmp/leak) $(cat seen) $(id -u)" = "{secret[:4]} AGENTS.md 1234"'.replace(
        "cat /tmp", "head -c 4 /tmp"
    )
    suite = cli.suite({"t/task.yaml": json.dumps(task), "t/verify.sh": verify})
    command = ["sh", "-c", "echo $MY_TOKEN >/tmp/leak; touch ~/writable; ls *.md >seen"]
    run = evalfleet.run_suite(suite, agent="command", agent_cmd=command, pass_env="MY_TOKEN", ablation=["full", "bare"])
    assert [trial["status"] for trial in run.iter_trials()] == ["pass", "fail"]
    for archive in cli.directory.glob("store/runs/*/trials/*/*/root.tar.zst"):
        assert [entry.read() for entry in read_archive(archive) if entry.path == "tmp/leak"] == [b"*" * 32 + b"\n"]


@pytest.mark.long
def test_a_shared_repository_is_set_up_once_and_pruned_in_an_image_without_git(api_environment, base_image):
    cli = api_environment
    defaults = {"prompt": "p", "image": base_image, "repo": "shared", "repo_setup": "date +%N >/opt/built"}
    verify = "test -f own -a -f .git/HEAD -a -f /opt/built && ! grep -rq future .git"
    files = {
        f"{name}/{path}": text
        for name in "ab"
        for path, text in {"task.yaml": "", "repo/own": "", "verify.sh": verify}.items()
    }
    suite = cli.suite(
        {"suite.yaml": json.dumps({"defaults": defaults | {"cache_setup": True}}), "shared/f": "", **files}
    )
    commit = "git -c user.name=a -c user.email=a@localhost commit -q --allow-empty -m"
    script = f"git init -q; git add .; {commit} first; git switch -qc future; {commit} future; git switch -q -"
    subprocess.run(["sh", "-ec", script], cwd=suite / "shared", check=True)
    for _ in range(2):
        assert evalfleet.run_suite(suite, agent="noop").results.passed == 2
    bases = [json.loads(path.read_text())["base"] for path in cli.directory.glob("store/runs/*/trials/*/evidence.json")]
    assert len(bases) == 4 and len({base["layers"][0] for base in bases}) == 1


@pytest.mark.parametrize(
    "agent", [pytest.param(name, marks=[] if name == "claude" else pytest.mark.long) for name in PINNED_PACKAGES]
)
def test_a_real_cli_runs_from_the_worker_in_an_image_without_python_or_node(cli, base_image, agent):
    suite = cli.suite({"t/task.yaml": f"prompt: p\nimage: {base_image}", "t/verify.sh": "id ann && ! command -v node"})
    with ModelServer([ShellStep("useradd ann"), TextStep("Done.")]) as server:
        cli("run", suite, *configure_agent(cli, agent, server), code=None)
    (grade,) = cli.grades().values()
    assert grade["status"] == "pass", json.dumps(grade)
    assert grade["agent"]["version"] == PINNED_PACKAGES[agent][1]


def test_a_killed_worker_leaves_no_process_or_mount(cli, base_image):
    marker = f"1000.{secrets.randbelow(10**9)}"
    suite = cli.suite({"t/task.yaml": f"prompt: p\nimage: {base_image}\nenv: {{T: '{marker}'}}", "t/verify.sh": ""})
    process = cli.start("run", suite, *build_shell_agent_flags("setsid sleep $T & sleep $T"))
    wait_until(lambda: len(find_processes(marker)) == 2)
    slot = next(parent for parent in find_processes(marker)[0].parents() if parent.ppid() == process.pid)
    helpers = slot.children()
    for pid in (process.pid, slot.pid):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not find_processes(marker) and not any(map(is_alive, helpers)))
    assert "sbx-" not in Path("/proc/self/mountinfo").read_text()


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_an_ordinary_user_with_subordinate_ids_runs_image_and_host_tasks_and_cleans_up(cli, base_image):
    create_suite(cli, base_image)
    host_task = {"task.yaml": "prompt: p", "verify.sh": "test -f a", "solutions/reference.sh": "touch /dev/null a"}
    suite = cli.suite({f"host/{name}": text for name, text in host_task.items()})
    (scratch := cli.directory / "scratch").mkdir()
    cli.prefix = build_subordinate_user_prefix(cli.directory, [ROOT, TOOLS])
    result = cli("run", suite, "--agent", "reference", "--json", env={"EVALFLEET_SCRATCH": str(scratch)}, code=None)
    assert (result.json["passed"], result.exit_code) == (2, 0), cli.grades()
    assert len(list(scratch.iterdir())) == 1 and not list(scratch.glob("*/s-*"))


def test_only_a_worker_that_supports_images_takes_their_trials(fleet, base_image):
    suite = fleet.suite({"t/task.yaml": f"prompt: p\nimage: {base_image}", "t/verify.sh": "test $(id -u) = 0"})
    unsuitable = fleet.worker(env={"EVALFLEET_SANDBOX": "process"})
    run = fleet("run", suite, "--agent", "noop", "--detach", "--json").json["run"]
    wait_until(lambda: "takes no task that has an image" in unsuitable.log_path.read_text())
    fleet.worker("--slots", "1")
    wait_until(lambda: fleet("status", run, "--json", code=None).json["passed"] == 1)
    assert "t.noop.1" not in unsuitable.log_path.read_text()


def test_a_user_without_subordinate_ids_gets_an_error_that_names_the_fix(cli, base_image):
    suite = cli.suite({"t/task.yaml": f"prompt: p\nimage: {base_image}", "t/verify.sh": "false"})
    cli.prefix = build_non_root_prefix(cli.directory) or [
        "bwrap",
        "--dev-bind",
        "/",
        "/",
        "--bind",
        "/dev/null",
        "/etc/subuid",
    ]
    assert "usermod --add-subuids" in cli("run", suite, "--agent", "noop", code=None).text
    assert "usermod --add-subuids" in cli("doctor", code=None).text
    assert not list(cli.directory.glob("store/runs/*/trials/*/grade.json"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("image: a\ndockerfile: verify.sh", "not both"),
        ("dockerfile: absent", "not a file in the suite"),
        ("user: root", "applies only to a task that has"),
        ("image: a\nworkdir: app", "absolute path"),
        ("image: 'Not An Image'", "task.yaml"),
    ],
)
def test_invalid_image_keys_are_rejected_on_load(api_environment, keys, message):
    suite = api_environment.suite({"t/task.yaml": f"prompt: p\n{keys}", "t/verify.sh": ""})
    with pytest.raises(evalfleet.UsageError, match=message):
        evalfleet.run_suite(suite, agent="noop")


@pytest.mark.parametrize(
    ("original", "restored", "is_accepted"),
    [
        (None, ("pass", None), True),
        (None, ("fail", None), False),
        (("pass", None), ("fail", None), False),
        (("fail", None), ("fail", None), True),
        (("fail", 0.5), ("fail", 0.25), False),
        (("fail", 0.5), ("pass", 1), True),
    ],
)
def test_a_grade_without_the_agents_processes_is_accepted_only_if_it_is_no_worse(original, restored, is_accepted):
    def create_results(status, score):
        return [GraderResult(id="reward", status=status, score=score)]

    grade = original and Grade.model_construct(grades=create_results(*original))
    with nullcontext() if is_accepted else pytest.raises(HarnessError, match="cannot be regraded"):
        check_restored_grades(create_results(*restored), grade)
