"""Tests of compose.yaml: its resolved configuration, and its commands run without containers."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from scripts.tools import ensure_conda_bin
from tests.support.cli import PROGRAM, ROOT, SMOKE
from tests.support.network import VirtualNetwork
from tests.support.servers import wait_until

PASSWORDS = {"REDIS_PASSWORD": 'r3dis/#?@: \\"$HOME`id`', "MINIO_PASSWORD": "m1nio+/=secret"}


def resolve_config(directory, passwords):
    """Resolve a copy of compose.yaml, so that a developer's own .env is not read."""
    shutil.copy(ROOT / "deploy/compose.yaml", directory)
    (directory / ".env").write_text("".join(f"{name}='{value}'\n" for name, value in passwords.items()))
    argv = [ensure_conda_bin("docker-compose") / "docker-compose", "config", "--format", "json"]
    return subprocess.run(argv, cwd=directory, env={"HOME": str(directory)}, capture_output=True, text=True)


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    result = resolve_config(tmp_path_factory.mktemp("compose"), PASSWORDS)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout.replace("$$", "$"))["services"]


@pytest.mark.parametrize("name", PASSWORDS)
def test_no_password_has_a_default(tmp_path, name):
    result = resolve_config(tmp_path, PASSWORDS | {name: ""})
    assert result.returncode and name in result.stderr and "openssl rand" in result.stderr


def test_only_loopback_is_published_and_no_service_has_a_capability(services):
    assert set(services) == {"redis", "minio", "worker", "dashboard"}
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    for service in services.values():
        assert service["cap_drop"] == ["ALL"] and not {"cap_add", "privileged", "network_mode"} & set(service)
        assert not any(password in " ".join(service["command"]) for password in PASSWORDS.values())


def test_the_images_override_allows_only_what_newuidmap_needs(tmp_path):
    shutil.copy(ROOT / "deploy/compose.images.yaml", tmp_path / "compose.override.yaml")
    worker = json.loads(resolve_config(tmp_path, PASSWORDS).stdout)["services"]["worker"]
    assert worker["cap_drop"] == ["ALL"] and set(worker["cap_add"]) == {"SETUID", "SETGID", "DAC_OVERRIDE", "SYS_ADMIN"}
    assert "no-new-privileges:true" not in worker["security_opt"]


@pytest.mark.long
def test_the_service_commands_form_a_fleet_that_survives_a_redis_restart(services, cli):
    """Runs in a network namespace, where the fixed ports are free and every service is at 127.0.0.1."""
    search_path = ":".join([str(ensure_conda_bin("redis")), str(ensure_conda_bin("minio")), cli.env["PATH"]])

    def build_environment(name):
        settings = services[name]["environment"].items()
        local = {key: re.sub(r"(//|@)(minio|redis):", r"\g<1>127.0.0.1:", value) for key, value in settings}
        return cli.env | local | {"PATH": search_path}

    def start_process(name, *argv):
        (cli.directory / name).mkdir(exist_ok=True)
        with (cli.directory / f"{name}.log").open("a") as log:
            argv = [*network.hub.prefix, "env", "-C", cli.directory / name, *argv]
            processes.append(subprocess.Popen(argv, env=build_environment(name), stdout=log, stderr=log))
        return processes[-1]

    def start_server(name):
        server = start_process(name, *services[name]["command"])
        check_type, *check = services[name]["healthcheck"]["test"]
        shell = ["sh", "-c"] if check_type == "CMD-SHELL" else []
        wait_until(lambda: start_process(name, *shell, *check).wait() == 0)
        return server

    processes = []
    with VirtualNetwork() as network:
        try:
            redis, _ = start_server("redis"), start_server("minio")
            cli.prefix, cli.env = network.hub.prefix, build_environment("worker")
            wait_until(lambda: cli("doctor", code=None).exit_code == 0)
            assert "uthentic" in cli("fleet", "--broker", "redis://127.0.0.1", code=2).err
            run = cli("run", SMOKE, "--agent", "reference", "--task", "count-errors", "--detach").out.strip()
            redis.kill()
            redis.wait()
            start_server("redis")
            for name in ("worker", "dashboard"):
                start_process(name, PROGRAM, *services[name]["command"])
            assert cli("status", run, "--wait", "--json").json["passed"] == 1
            script = "import http.client as h; c = h.HTTPConnection('127.0.0.1:7878'); c.request('GET', '/')"
            argv = [sys.executable, "-c", f"{script}; exit(c.getresponse().status)"]
            wait_until(lambda: start_process("dashboard", *argv).wait() == 200)
        finally:
            for process in processes:
                process.kill()
                process.wait()
