"""What a fleet costs its producer and its Redis: python -m bench.fleet [--quick]"""

import signal
import sys
import time

import psutil

from bench.measure import measure_evalfleet, open_fleet_cli
from bench.trials import measure_run, write_suite
from evalfleet.workers.fleet.registry import JobRegistry
from tests.support.cli import Cli, build_shell_agent_flags
from tests.support.gates import Gate, signal_worker

SLOTS = 8


def read_redis_counters(registry: JobRegistry) -> tuple[int, float]:
    """Commands, those inside scripts included, and CPU seconds."""
    info = registry.redis.info()
    return info["total_commands_processed"], info["used_cpu_sys"] + info["used_cpu_user"]


def measure_enqueueing(cli: Cli, registry: JobRegistry) -> None:
    suite = write_suite(cli.directory / "suite")
    for trials in (10_000, 100_000):
        before = registry.redis.info()["used_memory"]
        print(
            measure_evalfleet(cli, "run", suite, "--agent", "noop", "--trials", trials, "--detach").format_line(
                f"enqueue {trials:,}"
            )
        )
        print(f"  Redis memory: {(registry.redis.info()['used_memory'] - before) / trials:.0f} bytes a queued trial")
        cli("cancel", "latest")


def measure_redis_load(cli: Cli, registry: JobRegistry, trials: int) -> None:
    alone = read_redis_counters(registry)[1]
    time.sleep(5)
    own_upkeep = read_redis_counters(registry)[1] - alone
    worker = cli.worker("--slots", SLOTS)
    time.sleep(2)
    start = read_redis_counters(registry)
    time.sleep(5)
    idle = read_redis_counters(registry)
    measure_run(cli, cli.directory / "suite", trials)
    done = read_redis_counters(registry)
    per_slot, per_trial = (idle[1] - start[1] - own_upkeep) / 5 / SLOTS, (done[1] - idle[1]) / trials
    print(f"a trial: {(done[0] - idle[0]) / trials:.0f} Redis commands, {per_trial * 1000:.2f} ms of Redis's CPU")
    print(f"an idle slot: {(idle[0] - start[0]) / 5 / SLOTS:.1f} commands and {per_slot * 1000:.2f} ms a second")
    print(f"half of one Redis core serves {0.5 / (per_slot + per_trial / 60):,.0f} slots of one-minute trials")
    print(f"connections: {(registry.redis.info()['connected_clients'] - 1) / SLOTS:.1f} a slot")
    worker.terminate()
    worker.wait()


def measure_recovery(cli: Cli) -> None:
    gate = Gate(cli)
    doomed = cli.worker()
    cli("run", cli.directory / "suite", *build_shell_agent_flags(gate.name), "--detach")
    first = gate.wait_for_blocked()
    cli.worker()
    killed = time.monotonic()
    signal_worker(doomed, signal.SIGKILL)
    psutil.wait_procs(first)
    gate.wait_for_blocked()
    print(f"a killed worker's trial restarts in {time.monotonic() - killed:.1f} s")
    print(measure_evalfleet(cli, "cancel", "latest").format_line("cancel, with a trial running"))
    assert not gate.list_blocked()


def main() -> None:
    with open_fleet_cli() as cli:
        registry = JobRegistry(cli.env["EVALFLEET_BROKER"])
        measure_enqueueing(cli, registry)
        measure_redis_load(cli, registry, 100 if "--quick" in sys.argv else 1000)
        measure_recovery(cli)


if __name__ == "__main__":
    main()
