import os
import re
import secrets
import sys

import psutil
import pytest

from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import Entry
from evalfleet.network.access import NetworkAccess
from evalfleet.sandbox.base import Command, TruncatingBuffer
from evalfleet.sandbox.container.users import resolve_user
from tests.support.cli import find_processes
from tests.support.containers import run_script
from tests.support.images import create_layer

LISTEN_ON_80 = """perl -MIO::Socket -e '$s = IO::Socket::INET->new(LocalPort => 80, Listen => 5) or die;
    exit if fork; while ($c = $s->accept) { print $c "served\\n"; print "log\\n"; STDOUT->flush; close $c }'"""
CONNECT_TO_80 = "bash -c 'cat </dev/tcp/localhost/80'"


def test_root_administers_the_image_and_an_ordinary_user_can_sudo(run_in_slot):
    @run_in_slot
    def check(slot):
        with slot.open_sandbox() as sandbox:
            assert run_script(sandbox, "id -u; pwd; echo $HOME; hostname; cat /proc/1/comm").split() == [
                *("0", "/workspace", "/root", "sandbox", "init")
            ]
            run_script(sandbox, "useradd -m -G sudo ann; echo '%sudo ALL=NOPASSWD: ALL' >/etc/sudoers.d/all")
            script = "id -un; echo $HOME; sudo -n id -u; sudo -n chown ann /srv; stat -c %U /srv >/dev/stdout"
            assert run_script(sandbox, script, user="ann", workdir="/tmp").split() == ["ann", "/home/ann", "0", "ann"]
            run_script(sandbox, "! touch /etc/x; exec 3<>/dev/ptmx", user="ann")
            with pytest.raises(HarnessError, match="no user 'bob'"):
                run_script(sandbox, "true", user="bob")
            assert sandbox.run(Command(["absent"], 30, TruncatingBuffer())).code == 127
            with pytest.raises(HarnessError, match="too long"):
                sandbox.run(Command(["true", "x" * 200_000], 30, TruncatingBuffer()))


def test_root_has_limited_capabilities_a_filter_and_none_of_the_workers_state(run_in_slot):
    @run_in_slot
    def check(slot):
        with slot.open_sandbox() as sandbox:
            status = dict(line.split(":\t") for line in run_script(sandbox, "grep '\t' /proc/self/status").splitlines())
            assert (status["CapEff"], status["Seccomp"], status["NoNewPrivs"]) == ("00000000a00405fb", "2", "0")
            assert (int(status["SigIgn"], 16), run_script(sandbox, "ls /proc/self/fd").split()) == (0, list("0123"))
            for script in ("unshare --user true", "hostname other", "mknod /tmp/x c 1 3", "cat /proc/1/environ"):
                assert re.search("not permitted|denied|must be root", run_script(sandbox, script, code=1))
            assert run_script(sandbox, "ls /sys/class/net; tr -d '\\0' </proc/1/cmdline").split() == ["lo", "init"]
            run_script(sandbox, "sleep 100 &")
            (process,) = [child for child in psutil.Process().children(recursive=True) if child.name() == "sleep"]
            assert process.uids().real != os.getuid()


def test_daemons_survive_commands_and_timeouts_until_the_sandbox_is_released(run_in_slot):
    marker = f"1000.{secrets.randbelow(10**9)}"

    @run_in_slot
    def check(slot):
        with slot.open_sandbox() as sandbox:
            assert not sandbox.has_processes()
            run_script(sandbox, f"{LISTEN_ON_80}; setsid sleep {marker} & yes &")
            assert sandbox.run(Command(["sh", "-c", "pkill yes; sleep 77"], 0.2, len)).termination == "timeout"
            assert list(sandbox.workspace.iter_changes()) == []  # pauses the processes
            assert run_script(sandbox, f"{CONNECT_TO_80}; {CONNECT_TO_80}; ! pgrep -xf 'sleep 77'") == "served\nserved"
            assert sandbox.has_processes() and find_processes(marker)
        assert not find_processes(marker)


@pytest.mark.parametrize(
    ("limit", "value", "script"),
    [
        ("max_processes", 20, "for i in $(seq 30); do setsid sleep 60 & done"),
        ("max_disk", 1 << 20, "head -c 3M /dev/zero >/usr/lib/large"),
        ("max_memory", 20 << 20, "head -c 30M /dev/zero >/dev/shm/large"),
    ],
)
@pytest.mark.long
def test_a_limit_covers_the_whole_sandbox_and_ends_its_processes(run_in_slot, limit, value, script):
    @run_in_slot
    def check(slot):
        with slot.open_sandbox() as sandbox:
            sandbox.spec.limits = sandbox.spec.limits.model_copy(
                update={limit: type(sandbox.spec.limits.max_log)(value)}
            )
            result = sandbox.run(Command(["sh", "-c", f"setsid sleep 60 & {script}; sleep 60"], 60, len))
            assert limit.upper() in result.reason
            assert not sandbox.has_processes()


def test_a_verifier_reaches_services_while_its_mounts_and_variables_are_private(run_in_slot):
    watcher = """
        while [ ! -e /tmp/started ]; do sleep 0.02; done
        { cat /tests/secret /proc/*/root/tests/secret /proc/*/environ
          for directory in /logs/verifier /proc/*/root/logs/verifier; do echo 1 >$directory/reward; done
          for path in /tests /logs/verifier /logs; do mv $path $path.moved && echo moved; done
        } >/tmp/seen 2>/dev/null
        touch /tmp/done"""

    @run_in_slot
    def check(slot):
        with slot.open_sandbox() as sandbox:
            tests, logs = sandbox.spec.scratch / "tests", sandbox.spec.scratch / "logs"
            tests.mkdir(0o700), logs.mkdir(), (tests / "secret").write_text("hidden-text")
            sandbox.env["AGENT_KEY"] = "key"
            run_script(sandbox, f"{LISTEN_ON_80}; ln -s /tmp /tests; (set +e; {watcher}) &")
            with sandbox.open_verifier() as verifier:
                verifier.env["TOKEN"] = "hidden-text"
                verifier.mount_path(tests, "/tests")
                verifier.mount_path(logs, "/logs/verifier", writable=True)
                script = f"""echo 0 >/logs/verifier/reward; touch /tmp/started
                    while [ ! -e /tmp/done ]; do sleep 0.02; done
                    {CONNECT_TO_80}; cat /tests/secret; echo " $AGENT_KEY"; pgrep -c perl"""
                assert run_script(verifier, script).split() == ["served", "hidden-text", "1"]
            seen = run_script(sandbox, "tr '\\0' ' ' </tmp/seen")
            assert "AGENT_KEY=key" in seen and "hidden-text" not in seen and "moved" not in seen
            assert (logs / "reward").read_text() == "0\n"


def test_the_worker_resolves_symlinks_inside_the_image(run_in_slot, tmp_path):
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/host-file").touch()

    @run_in_slot
    def check(slot):
        with slot.open_sandbox(user="nobody") as sandbox:
            run_script(sandbox, f"ln -s {tmp_path}/outside /link; ln -s ../../../etc /tmp/up", user="0")
            assert list(sandbox.read_entries("/link")) == []
            sandbox.write_entries("/link", [Entry("new", "directory", 0o755)])
            assert run_script(sandbox, "stat -c %U /link/new") == "nobody"
            assert [(e.path, e.read()) for e in sandbox.read_entries("/tmp/up/hostname")] == [
                ("hostname", b"sandbox\n")
            ]
            with pytest.raises(OSError, match="symbolic links"):
                os.listdir(sandbox.workspace.root.parent / "link")

    assert os.listdir(tmp_path / "outside") == ["host-file"]


def test_the_proxy_forwards_allowed_ports_from_the_worker_and_refuses_the_rest(run_in_slot, image_registry):
    request = "bash -c 'exec 3<>/dev/tcp/127.0.0.1/{}; printf \"GET {} HTTP/1.0\\r\\n\\r\\n\" >&3; head -n 1 <&3'"

    @run_in_slot
    def check(slot):
        with slot.open_sandbox() as sandbox:
            direct = request.format(image_registry.port, "/v2/")
            proxied = request.format("'${http_proxy##*:}'", f"http://{image_registry.address}/v2/")
            for script in (direct, proxied):
                assert "200" in run_script(sandbox, script, network=NetworkAccess([image_registry.address]))
            assert "403" in run_script(sandbox, proxied, network=NetworkAccess([]))
            assert "refused" in run_script(sandbox, direct, code=1)


def test_the_entrypoint_starts_first_and_its_failure_is_an_error(run_in_slot, image_registry):
    files = {"start": f'#!/bin/sh\ntest -z "$FAIL" || exit 3\n{LISTEN_ON_80}\nexec "$@"\n'}
    image = image_registry.push_debian_image("entrypoint:1", files, Entrypoint=["/start"], WorkingDir="/srv/app")

    @run_in_slot
    def check(slot):
        with slot.open_sandbox(image=image) as sandbox:
            assert run_script(sandbox, f"pwd; {CONNECT_TO_80}; pkill perl").split() == ["/srv/app", "served"]
            run_script(sandbox, "while pgrep perl; do sleep 0.01; done")
            assert not sandbox.has_processes()
        with pytest.raises(HarnessError, match="ENTRYPOINT exited with 3"):
            slot.open_sandbox(image=image, env={"FAIL": "1"}).__enter__()


def test_the_workers_python_runs_in_an_image_that_has_no_c_library(run_in_slot, image_registry, tmp_path):
    image = image_registry.push_image("empty:1", [create_layer({"readme": "text"})])
    (script := tmp_path / "agent").write_text(f"#!{sys.executable}\nimport ssl, yaml; print(open('/readme').read())")
    script.chmod(0o700)

    @run_in_slot
    def check(slot):
        with slot.open_sandbox(image=image, user="1234") as sandbox:
            output = TruncatingBuffer()
            result = sandbox.run(
                Command([sandbox.mount_program(str(script))], 60, output, stderr := TruncatingBuffer())
            )
            assert (result.code, str(output)) == (0, "text"), str(stderr)
            assert not any(entry.path.startswith("run") for entry in sandbox.iter_root_changes())
            for name in ("python3", "wrapper"):
                (tmp_path / name).write_text(f'#!/bin/sh\nexec {sys.executable} "$@"')
                (tmp_path / name).chmod(0o755)
            assert sandbox.run(Command([sandbox.mount_program(f"{tmp_path}/python3"), "-c", ""], 60, len)).code == 0
            with pytest.raises(HarnessError, match="cannot run in an image"):
                sandbox.mount_program(f"{tmp_path}/wrapper")


@pytest.mark.parametrize(
    ("specification", "expected"),
    [
        ("", (0, 0, [0], "/root")),
        ("ann", (1000, 100, [27, 100], "/home/ann")),
        ("1000", (1000, 100, [27, 100], "/home/ann")),
        ("ann:sudo", (1000, 27, [27], "/home/ann")),
        ("5:6", (5, 6, [6], None)),
    ],
)
def test_a_user_is_resolved_as_docker_does(specification, expected):
    passwd = "broken\nann:x:1000:100::/home/ann:/bin/sh\n"
    assert resolve_user(specification, passwd, "sudo:x:27:bob,ann\nusers:x:100:\n") == expected
