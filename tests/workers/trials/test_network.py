"""Network access of sandboxed commands. Every address here is a server that the test started."""

import json

import pytest

from tests.support.cli import build_shell_agent_flags, write_files
from tests.support.web import RecordingServer

# get.py URL [--proxy] prints the page or the failure. --proxy sends even a loopback address to the proxy.
GET_SCRIPT = """
    import os, sys, urllib.request
    if sys.argv[2:]:
        del os.environ["NO_PROXY"], os.environ["no_proxy"]
    try:
        print(urllib.request.urlopen(sys.argv[1], timeout=30).read().decode())
    except OSError as error:
        print(getattr(error, "code", "unreachable"))
"""


def create_suite(cli, keys="", verify="true"):
    return cli.suite({"t/task.yaml": f"prompt: p\n{keys}", "t/repo/get.py": GET_SCRIPT, "t/verify.sh": verify})


def read_transcript(cli):
    (trial,) = cli.pull().values()
    return (trial / "transcript.jsonl").read_text().split(), trial


def test_an_agent_reaches_allowed_hosts_and_no_other_service_of_the_worker(anywhere):
    with RecordingServer("allowed") as allowed, RecordingServer("other") as other:
        script = f"python3 get.py {allowed.url}; python3 get.py {other.url}; python3 get.py {other.url} --proxy"
        anywhere(
            "run",
            create_suite(anywhere, f"allow_hosts: {allowed.host}"),
            *build_shell_agent_flags(script),
            "--allow-net",
        )
    output, trial = read_transcript(anywhere)
    assert (output, other.requests) == (["allowed", "unreachable", "403"], [])
    log = [json.loads(line) for line in (trial / "network.jsonl").read_text().splitlines()]
    assert [(line["port"], line["allowed"]) for line in log] == [
        (allowed.server_port, True),
        (other.server_port, False),
    ]


@pytest.mark.parametrize("sandbox", ["bubblewrap", "process"])
def test_a_passed_base_url_is_the_agents_model_host(cli, sandbox):
    with RecordingServer("model") as model:
        env = {"OPENAI_BASE_URL": f"http://localhost:{model.server_port}/v1", "EVALFLEET_SANDBOX": sandbox}
        agent = build_shell_agent_flags("python3 get.py $OPENAI_BASE_URL; python3 get.py $OPENAI_BASE_URL --proxy")
        cli("run", create_suite(cli), *agent, "--pass-env", "OPENAI_BASE_URL", "--sandbox-ack", env=env)
    assert read_transcript(cli)[0] == ["model", "model"]


def test_a_network_changes_nothing_else_about_a_command(cli):
    script = """
        python3 -m http.server 8080 --bind 127.0.0.1 >/dev/null 2>&1 &
        until python3 get.py http://localhost:8080/get.py | grep -q urllib; do sleep 0.1; done
        grep SigIgn /proc/self/status; ls /proc/self/fd | wc -l; grep network/ /proc/self/mountinfo | wc -l
    """
    cli("run", create_suite(cli), *build_shell_agent_flags(script))
    expected = read_transcript(cli)[0]
    run = cli("run", create_suite(cli), *build_shell_agent_flags(script), "--allow-net", "--json").json["run"]
    (trial,) = cli.pull(run).values()
    assert (trial / "transcript.jsonl").read_text().split() == expected


def test_setup_reaches_the_workers_mirror_but_no_other_service_and_its_password_is_not_stored(cli):
    password = "mirror-password-0123456789"
    with RecordingServer("mirror") as mirror, RecordingServer("service") as service:
        write_files(cli.directory / "home", {".npmrc": f"registry=http://me:{password}@{mirror.host}/"})
        setup = f"(echo $npm_config_registry; python3 get.py {mirror.url}; python3 get.py {service.url} --proxy) > got"
        cli(
            "run",
            create_suite(cli, f"setup: {setup}"),
            *build_shell_agent_flags(f"cat got; python3 get.py {mirror.url}"),
        )
    assert read_transcript(cli)[0] == [
        f"http://me:{'*' * len(password)}@{mirror.host}/",
        "mirror",
        "403",
        "unreachable",
    ]


def test_a_grader_has_no_network_unless_it_is_granted(cli):
    with RecordingServer("up") as web:
        suite = create_suite(cli, verify=f"python3 get.py {web.url} | grep up")
        cli("run", suite, "--agent", "noop", code=1)
        cli("run", suite, "--agent", "noop", "--grader-host", web.host)


def test_an_invalid_host_is_a_usage_error(cli):
    assert "is not a host" in cli("run", create_suite(cli, "allow_hosts: a.com b.com"), "--agent", "noop", code=2).err
    assert "--grader-host" in cli("run", create_suite(cli), "--agent", "noop", "--grader-host", "*", code=2).err


def test_a_loopback_port_that_cannot_be_forwarded_is_not_the_agents_failure(cli):
    result = cli(
        "run", create_suite(cli, "allow_hosts: localhost:81", verify="false"), *build_shell_agent_flags("true"), code=3
    )
    assert "above 1023" in " ".join(result.text.split())
