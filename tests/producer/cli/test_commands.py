import pytest
import typer

from evalfleet.producer.cli.main import build_app
from tests.support.cli import SMOKE
from tests.support.servers import reserve_port


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--agent", "referense"], "did you mean 'reference'"),
        (["--agent", "solution:none"], "no solutions/none.sh"),
        (["--agent", "command"], "needs --agent-cmd"),
        (["--agent", "command", "--agent-cmd", "my-agent x"], "JSON list of strings"),
        (["--agent", "noop", "--task", "fix-slg"], "did you mean 'fix-slug'"),
        (["--agent", "noop", "--task", "fix-slug", "--tag", "shell"], "no task matches"),
        (["--agent", "noop", "--ablation", "ful"], "did you mean 'full'"),
        (["--agent", "noop", "--timeout", "20"], "--timeout: '20' is not a duration"),
        (["--agent", "noop", "--trials", "2", "--k", "3"], "raise --trials"),
        (["--agent", "noop", "--trials", "999999999"], "EVALFLEET_MAX_TRIALS"),
        (["--agent", "noop", "--store", ""], "names nothing"),
        (["--agent", "noop", "--ablation", ""], "names nothing"),
        (["--agent", "noop", "--detach"], "--detach needs --broker"),
        (["--agent", "noop", "--fail-under", "nan"], "--fail-under"),
        (["--agent", "noop", "--pass-env", "AWS_SECRET_ACCESS_KEY"], "never enter a sandbox"),
    ],
)
def test_bad_usage_exits_2_and_stores_no_run(cli, arguments, message):
    refusal = cli("run", SMOKE, "--json", *arguments, code=2)
    assert message in refusal.err
    assert refusal.out == ""
    assert not list(cli.directory.glob("store/runs/*"))


def test_a_suite_past_its_limit_is_refused_before_it_is_read(cli):
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "true"})
    with (suite / "huge").open("w") as file:
        file.truncate(3 << 30)
    assert "EVALFLEET_MAX_BUNDLE" in cli("run", suite, "--agent", "noop", code=2).err


def test_an_unreachable_broker_is_refused_without_its_password(cli):
    refusal = cli("run", SMOKE, "--agent", "noop", "--broker", f"redis://:hunter22@127.0.0.1:{reserve_port()}", code=2)
    assert "cannot use the broker redis://:***@127.0.0.1" in refusal.err
    assert "hunter22" not in refusal.err


@pytest.mark.parametrize("fault", ["bucket", "secret", "endpoint"])
def test_an_unusable_bucket_is_refused(cli, minio, fault):
    env = minio.env | {"EVALFLEET_STORE": minio.create_store_url()}
    env |= {
        "bucket": {"EVALFLEET_STORE": "s3://no-such-bucket/x"},
        "secret": {"AWS_SECRET_ACCESS_KEY": "wrong"},
        "endpoint": {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{reserve_port()}"},
    }[fault]
    assert "cannot use s3://" in cli("run", SMOKE, "--agent", "noop", code=2, env=env).err


def test_init_writes_a_suite_and_overwrites_nothing(cli):
    assert "suite.yaml" in cli("init", "new", "--json").json["files"]
    assert [task["name"] for task in cli("list", "new", "--json").json["tasks"]] == ["fix-median"]
    assert "already holds files" in cli("init", "new", code=2).err
    assert "cannot create" in cli("init", "new/suite.yaml/inner", code=2).err


def test_pull_refuses_a_folder_that_holds_something_else(cli):
    cli("run", SMOKE, "--agent", "reference", "--task", "tidy-*")
    cli("pull", "latest", "out")
    cli("pull", "latest", "out")
    assert "already holds other files" in cli("pull", "latest", ".", code=2).err


def test_doctor_tries_the_sandbox_the_store_and_the_broker(fleet):
    checks = {check["check"]: check for check in fleet("doctor", "--json").json["checks"]}
    assert "bubblewrap" in checks["sandbox"]["detail"]
    assert (checks["store"]["status"], checks["broker"]["status"]) == ("ok", "note")
    assert "broken" in fleet("doctor", "--store", "s3://no-such-bucket", code=3).out


def test_a_store_that_cannot_be_written_is_bad_input(cli):
    (cli.directory / "file").touch()
    assert "check --store" in cli("run", SMOKE, "--agent", "noop", "--store", "file/store", code=2).err


def test_every_command_has_an_example_in_its_help():
    commands = typer.main.get_command(build_app()).commands
    assert [name for name, command in commands.items() if f"  evalfleet {name}" not in command.help] == []


def test_a_bad_setting_is_refused_by_name(cli):
    refusal = cli("run", SMOKE, "--agent", "noop", env={"EVALFLEET_MAX_LOG": "lots"}, code=2)
    assert "EVALFLEET_MAX_LOG=lots: " in refusal.err
