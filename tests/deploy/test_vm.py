"""install.sh and the units, run under real systemd in a new Debian root. Requires root and debootstrap."""

import json
import re
import shlex
import subprocess
import tomllib

import pytest
from packaging.utils import canonicalize_name

from scripts.fresh_debian import build_root_command, create_root
from tests.support.cli import ROOT, build_shell_agent_flags, write_files
from tests.support.gates import TASK, Gate
from tests.support.servers import wait_until
from tests.support.vm import boot_vm

pytestmark = [pytest.mark.long, pytest.mark.timeout(1800)]
UNITS = "etc/systemd/system"
LOG_SETTINGS = "[Service]\nStandardOutput=truncate:/run/%N.log\n"  # there is no journal
FILES = {
    "etc/evalfleet/settings.env": "EVALFLEET_STORE=/var/lib/evalfleet/store\nSLOTS=2\n",
    "etc/evalfleet/secrets.env": "EVALFLEET_BROKER=redis://:hunter2@127.0.0.1\n",
    f"{UNITS}/redis.service": "[Service]\nExecStart=redis-server --requirepass hunter2 --save ''\n",
    f"{UNITS}/service.d/log.conf": LOG_SETTINGS,
    f"{UNITS}/evalfleet-autoscale.service.d/no-aws.conf": "[Service]\nExecStart=\n"
    "ExecStart=/opt/evalfleet/bin/evalfleet autoscale --driver none --metrics-port 9464\n",
    f"{UNITS}/metadata.service": "[Service]\nExecStart=python3 /srv/metadata.py\n",
    f"{UNITS}/evalfleet-spot.service.d/mock.conf": "[Service]\n"
    "Environment=AWS_EC2_METADATA_SERVICE_ENDPOINT=http://127.0.0.1:8000\n",
    "srv/metadata.py": """
        from wsgiref.simple_server import make_server
        make_server("127.0.0.1", 8000, lambda _, start: start("200 OK", []) and [b"notice"]).serve_forever()
    """,
    "srv/images/t/task.yaml": "prompt: p\ndockerfile: image/Dockerfile",
    "srv/images/t/image/Dockerfile": "FROM scratch\nCOPY sh /bin/\n",
    "srv/images/t/verify.sh": "chown 1000 . && grep -q 'NoNewPrivs:.0' /proc/self/status",
    **{f"srv/suite/{name}": text for name, text in TASK.items()},
}


@pytest.fixture(scope="module")
def vm():
    with create_root("systemd", "redis-server", "apparmor", "needrestart", "busybox-static") as root:
        subprocess.run(build_root_command(root, "env", "IMAGES=yes", "/src/deploy/install.sh"), check=True)
        with boot_vm(write_files(root, FILES)) as vm:
            vm("systemctl start redis")
            yield vm


def run_evalfleet(vm, *arguments):
    command = shlex.join(["runuser", "-u", "evalfleet", "--", "/opt/evalfleet/bin/evalfleet", *arguments, "--json"])
    return json.loads(vm(f"set -a; . /etc/evalfleet/settings.env; . /etc/evalfleet/secrets.env; {command}"))


def start_worker(vm, extra=""):
    """Restart the worker with the unit settings in `extra`, and return its first log output."""
    write_files(vm.root, {f"{UNITS}/evalfleet-worker.service.d/zz-extra.conf": f"[Service]\n{extra}\n"})
    vm("systemctl daemon-reload; systemctl stop evalfleet-worker; systemctl start evalfleet-worker")
    return wait_until(lambda: vm("cat /run/evalfleet-worker.log"))


def test_installed_dependencies_match_the_lock_file(vm):
    locked = tomllib.loads((ROOT / "uv.lock").read_text())["package"]
    installed = json.loads(vm("/opt/evalfleet/bin/pip list --format json --disable-pip-version-check"))
    versions = {(canonicalize_name(package["name"]), package["version"]) for package in installed}
    unlocked = versions - {(package["name"], package.get("version")) for package in locked}
    assert {name for name, _ in unlocked} <= {"evalfleet", "pip", "setuptools", "uv"}
    assert "celery" in dict(versions)


def test_the_hardened_worker_runs_trials_in_bubblewrap(vm):
    assert "2 slot(s), bubblewrap sandbox" in start_worker(vm)
    assert run_evalfleet(vm, "run", "/src/tasks/smoke", "--agent", "reference")["passed"] == 5


def test_the_worker_builds_and_runs_an_image_only_with_its_drop_in(vm):
    vm("cp /usr/bin/busybox /srv/images/t/image/sh")
    start_worker(vm, "NoNewPrivileges=yes")
    run = run_evalfleet(vm, "run", "/srv/images", "--agent", "noop", "--detach")["run"]
    wait_until(lambda: "no_new_privs" in vm("cat /run/evalfleet-worker.log"))
    start_worker(vm)
    wait_until(lambda: re.search(r"t\.noop\.1|takes no task", vm("cat /run/evalfleet-worker.log")))
    assert run_evalfleet(vm, "status", run)["passed"] == 1, vm(
        f"cat /run/evalfleet-worker.log /var/lib/evalfleet/store/runs/{run}/trials/*/*/error.json", check=False
    )


def test_a_spot_notice_drains_the_worker_then_requeues_its_trials(vm, cli):
    start_worker(vm)
    gate = Gate(cli, vm.root / "usr/local/bin")
    run = run_evalfleet(vm, "run", "/srv/suite", *build_shell_agent_flags(gate.name), "--trials", "2", "--detach")[
        "run"
    ]
    gate.wait_for_blocked(2)
    vm("systemctl start metadata evalfleet-spot")
    wait_until(lambda: run_evalfleet(vm, "fleet")["workers"][0]["draining"])
    gate.list_blocked()[0].kill()
    wait_until(lambda: run_evalfleet(vm, "status", run)["passed"] == 1)
    wait_until(lambda: vm("systemctl is-active evalfleet-worker", check=False) == "inactive", timeout=150)
    assert (gate.list_blocked(), run_evalfleet(vm, "fleet")["queues"][0]["waiting"]) == ([], 1)
    run_evalfleet(vm, "cancel", run)


@pytest.mark.parametrize("setting", ["ProtectKernelTunables=yes", "ProtectKernelLogs=yes", "ProtectHostname=yes"])
def test_a_setting_that_breaks_bubblewrap_stops_the_worker_with_the_reason(vm, setting):
    assert re.search("error: .*bubblewrap", start_worker(vm, setting))


def test_the_autoscaler_serves_metrics_under_its_units_restrictions(vm):
    vm("systemctl start evalfleet-autoscale")
    wait_until(lambda: "evalfleet_up 1" in vm("curl --silent 127.0.0.1:9464/metrics", check=False))


def test_needrestart_leaves_evalfleet_services_running(vm):
    script = """
        our (%nrconf, $LOGPREF);
        do "/etc/needrestart/needrestart.conf";
        for my $unit (qw(evalfleet-worker.service evalfleet-spot.service cron.service)) {
            my @exempt = grep { $unit =~ $_ && !$nrconf{override_rc}{$_} } keys %{$nrconf{override_rc}};
            print @exempt ? "skip " : "restart";
        }
    """
    assert vm(shlex.join(["perl", "-e", script])) == "skip skip restart"


def test_apparmor_compiles_the_profiles(vm):
    assert vm("apparmor_parser --skip-kernel-load --skip-cache /src/deploy/apparmor/* && echo ok") == "ok"
