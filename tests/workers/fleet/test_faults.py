"""Seeded fault injection into a detached run on real Redis and MinIO."""

import random
import secrets
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.cli import build_shell_agent_flags, find_processes
from tests.support.gates import Gate, signal_worker
from tests.support.servers import Minio, Redis, wait_until


class FaultInjector:
    """Trials block at a gate and are released a few at a time, so the run outlasts every fault."""

    def __init__(self, cli, redis, minio, seed, outage_seconds):
        self.cli, self.redis, self.minio, self.outage_seconds, self.gate = cli, redis, minio, outage_seconds, Gate(cli)
        self.random = random.Random(seed)
        self.workers = [cli.worker("--slots", "2") for _ in range(2)]

    def release_trials(self, count):
        """Release `count` trials. The last are still being stored and graded when the next fault is injected."""
        released = set()
        while len(released) < count:
            for process in wait_until(lambda: set(self.gate.list_blocked()) - released):
                released.add(process)
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        time.sleep(self.random.uniform(0, 0.1))

    def kill_worker(self):
        signal_worker(self.workers.pop(self.random.randrange(len(self.workers))), signal.SIGKILL)
        self.workers.append(self.cli.worker("--slots", "2"))

    def pause_worker(self):
        worker = self.random.choice(self.workers)
        signal_worker(worker, signal.SIGSTOP)
        time.sleep(self.outage_seconds)
        signal_worker(worker, signal.SIGCONT)

    def restart_redis(self):
        self.redis.kill()
        time.sleep(self.random.uniform(0, self.outage_seconds))
        self.redis.start()

    def restart_minio(self):
        self.minio.kill()
        time.sleep(self.outage_seconds)
        self.minio.start()

    def delete_messages(self):
        client = self.redis.client
        assert sum(len(client.lpop(queue, 5) or []) for queue in client.keys("ef:q:*#1")) > 0


@pytest.mark.parametrize(
    ("trials", "rounds", "outage_seconds", "seed"),
    [(30, 1, 2, 1), *(pytest.param(100, 2, 10, seed, marks=pytest.mark.long) for seed in (2, 3))],
)
@pytest.mark.timeout(900)
def test_every_trial_is_graded_once_under_injected_faults(cli, trials, rounds, outage_seconds, seed):
    redis, minio = Redis(cli.directory / "redis"), Minio(cli.directory / "minio")
    redis.persistent = True
    marker = f"marker-{secrets.token_hex(6)}"
    files = {f"{name}/task.yaml": "prompt: p" for name in ("good", "bad")}
    files |= {"good/verify.sh": "test -f a", "bad/verify.sh": "test -f b"}
    with redis, minio:
        cli.env |= minio.env | {"EVALFLEET_BROKER": redis.url, "EVALFLEET_STORE": minio.create_store_url()}
        injector = FaultInjector(cli, redis, minio, seed, outage_seconds)
        agent = build_shell_agent_flags(f"setsid sh -c 'sleep 999; :' {marker} & {injector.gate.name}; touch a")
        run = cli("run", cli.suite(files), *agent, "--trials", trials, "--detach", "--json").json["run"]
        faults = [injector.kill_worker, injector.pause_worker, injector.restart_redis, injector.restart_minio] * rounds
        for fault in [injector.delete_messages, *injector.random.sample(faults, len(faults))]:
            injector.release_trials(trials // 8)
            fault()
        injector.gate.open()
        results = cli("status", run, "--wait", "--json", code=1, timeout=600).json
        assert [results[key] for key in ("state", "passed", "failed", "errors")] == ["finished", trials, trials, 0]
        grades = cli.grades()
        assert len(grades) == 2 * trials
        assert all((grade["status"] == "pass") == (grade["task"] == "good") for grade in grades.values())
        wait_until(lambda: not find_processes(marker))
