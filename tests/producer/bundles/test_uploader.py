"""What ships from the producer's machine, and what is refused."""

import json
import shutil

import pytest

from evalfleet.filesystem.archive import read_archive
from tests.support.cli import build_shell_agent_flags, write_files
from tests.support.repositories import COUNT_LEAKS, CREATE_REPOSITORY, create_task, run_in_trials, run_shell

SECRET = "sk-test-9fK2mQ7xLp4Zr8Vw1Yb6Nc3D"
CHECKOUTS = {
    "worktree": "git -C up worktree add -q -b topic ../suite/worktree/repo work",
    "bare-worktree": "git clone -q --bare up b; git -C b worktree add -q -b side ../suite/bare-worktree/repo work",
    "shared": "git clone -q --shared up mid; git clone -q --shared mid suite/shared/repo",
    "separate": "git clone -q --separate-git-dir separate.git up suite/separate/repo",
    "submodule": 'cd suite; git init -q; git -c protocol.file.allow=always submodule -q add "$PWD/../up" $name/repo',
}


def read_tree(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file() and path.name != "reference.sh"}


def read_stored_contents(cli):
    entries = (entry for blob in cli.directory.glob("store/blobs/*") for entry in read_archive(blob))
    return {entry.read().decode(errors="replace") for entry in entries if entry.kind == "file"}


@pytest.mark.long
def test_a_checkout_that_depends_on_another_directory_ships_self_contained(cli):
    source = cli.directory / "source"
    suite = write_files(
        source / "suite", {path: text for name in CHECKOUTS for path, text in create_task(name).items()}
    )
    run_shell(cli, source / "up", CREATE_REPOSITORY)
    state = "git status -s; git branch --show-current; git rev-parse HEAD; git show :staged; git describe; git fsck"
    expected = {}
    for name, script in CHECKOUTS.items():
        run_shell(cli, source, f"name={name}; {script}")
        edit = f"echo {name} > staged; git add staged; echo edited > calc"
        expected[name] = "0\n" + run_shell(cli, suite / name / "repo", f"{edit}; {state} --no-dangling")
    before = read_tree(source)
    assert run_in_trials(cli, suite, f"{COUNT_LEAKS}; {state}") == expected
    assert read_tree(source) == before
    cli("run", suite, "--agent", "noop")
    first, second = (json.loads(path.read_text()) for path in cli.directory.glob("store/runs/*/run.json"))
    assert first["tasks"] == second["tasks"]


def test_submodules_of_a_repo_work_and_setup_may_check_out_any_commit(cli):
    suite = cli.suite(create_task(setup="git -C lib checkout -q v2"))
    run_shell(cli, cli.directory / "up", CREATE_REPOSITORY)
    add_submodule = f"git -c protocol.file.allow=always submodule -q add {cli.directory}/up lib"
    run_shell(cli, suite / "t/repo", f"git init -q; {add_submodule}; git commit -qm Start")
    script = "git status -s; git submodule -q update; git status -s; cat lib/calc"
    assert run_in_trials(cli, suite, script) == {"t": " M lib\nbroken\n"}


@pytest.mark.parametrize("name", ["worktree", "shared"])
def test_a_checkout_whose_objects_are_gone_is_refused(cli, name):
    suite = cli.suite(create_task(name) | create_task("other"))
    run_shell(cli, cli.directory / "up", CREATE_REPOSITORY)
    run_shell(cli, cli.directory, CHECKOUTS[name])
    shutil.rmtree(cli.directory / "up")
    assert f"{name}/repo/.git" in cli("run", suite, "--agent", "noop", code=2).err
    cli("run", suite, "--agent", "noop", "--task", "other")


@pytest.mark.parametrize("in_repository", [True, False])
def test_ignored_dotenv_files_do_not_ship(cli, in_repository):
    ignored = [".env", "t/PROD.ENV", "t/repo/.env.local", "t/repo/sub/.env", "t/.envrc", "dist/.env"]
    shipped = [".env.example", "t/repo/.env", "t/test.env", "t/build.log", "lib/.env/pyvenv.cfg"]
    rules = {".gitignore": ".env\n*.ENV\n*.log\n", "t/repo/.gitignore": ".env.local\n"}
    task = create_task(include=[{"from": "../dist", "as": "built"}, {"from": "../.env", "as": "config"}])
    suite = cli.suite({name: name for name in ignored + shipped} | rules | task)
    write_files(cli.directory / "home", {".config/git/ignore": ".envrc\n"})
    run_shell(cli, suite / "t/repo", "git init -q; git add -f .env")
    if in_repository:
        (suite / ".gitignore").rename(cli.directory / ".gitignore")
        run_shell(cli, cli.directory, "git init -q")
    for command in (("run", suite, "--agent", "noop"), ("regrade", "latest"), ("calibrate", suite)):
        messages = cli(*command, code=int(command[0] == "calibrate")).err
        assert [name for name in ignored if str(suite / name) not in messages] == []
    assert read_stored_contents(cli) & {*ignored, *shipped} == set(shipped)


@pytest.mark.parametrize(
    ("path", "flags", "keys"),
    [
        ("suite/t/repo/settings.py", ["--pass-env", "API_KEY"], {}),
        ("suite/t/repo/.git/config", ["--pass-env", "API_KEY"], {}),
        ("dist/bundle.js", ["--grader-env", "API_KEY"], {}),
        ("agent.sh", [], {"graders": [{"type": "command", "run": "true", "pass_env": "API_KEY"}]}),
    ],
)
def test_a_file_that_holds_a_passed_secret_is_refused_before_anything_is_stored(cli, path, flags, keys):
    suite = cli.suite(create_task(include=[{"from": "../../dist"}], **keys))
    # The value spans a boundary between reads of any power-of-two size up to 1 MiB.
    write_files(cli.directory, {"agent.sh": "true", "dist/a": ""} | {path: "#" * ((1 << 20) - 9) + SECRET})
    agent = "--agent", "command", "--agent-cmd", '["sh", "agent.sh"]'
    result = cli("run", suite, *agent, *flags, env={"API_KEY": SECRET}, code=2)
    assert str(cli.directory / path) in result.err
    assert "API_KEY" in result.err
    assert SECRET not in result.text
    assert list(cli.directory.glob("store/*/*")) == []


def test_only_a_credential_that_would_ship_is_refused(cli):
    env = {"S3_BUCKET": "orders-integration-test", "API_KEY": SECRET}
    suite = cli.suite(create_task() | {"t/repo/bucket": env["S3_BUCKET"], ".gitignore": ".env", ".env": SECRET})
    cli("run", suite, *build_shell_agent_flags("true"), "--pass-env", "S3_BUCKET,API_KEY", env=env)
    write_files(suite, {"t/notes": SECRET})
    for command in (("regrade", "latest"), ("calibrate", suite)):
        assert "t/notes" in cli(*command, "--grader-env", "API_KEY", env=env, code=2).err
