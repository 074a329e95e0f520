"""evalfleet's own memory and CPU for slots whose agents wait for a model: `./dev python -m bench.waiting [SLOTS]`."""

import sys
import threading
import time
from pathlib import Path

import psutil

from bench.measure import open_fleet_cli, open_local_cli
from bench.trials import write_suite
from tests.support.cli import Cli, build_shell_agent_flags
from tests.support.model_server import ModelServer, TextStep
from tests.support.servers import wait_until

_CALL = """curl -sf -H "Authorization: $OPENAI_API_KEY" -d '{"model": "%s", "messages": []}' \
https://api.openai.com/v1/chat/completions"""
_AGENT = f"{_CALL % 'gpt-4.1'}; {_CALL % 'slow'}; echo fixed > answer.txt"
_SETTLE_SECONDS, _MEASURE_SECONDS = 5, 15


def read_cpu_seconds(processes: list[psutil.Process]) -> float:
    paths = (path for process in processes for path in Path(f"/proc/{process.pid}/task").glob("*/schedstat"))
    return sum(int(path.read_text().split()[0]) for path in paths) / 1e9


def measure_slots(cli: Cli, name: str, slot_count: int) -> None:
    release, waiting = threading.Event(), []

    def get_step(body: dict[str, object], index: int) -> TextStep:
        if body["model"] == "slow":
            waiting.append(index)
            release.wait()
        return TextStep("Done.")

    with ModelServer(get_step) as server:
        server.socket.listen(1024)
        cli.env |= server.build_env("command")
        worker = cli.worker("--slots", slot_count) if "EVALFLEET_BROKER" in cli.env else None
        agent = *build_shell_agent_flags(_AGENT), "--pass-env", "OPENAI_API_KEY"
        run = cli.start("run", write_suite(cli.directory / "suite"), *agent, "--trials", slot_count, "-j", slot_count)
        wait_until(lambda: len(waiting) == slot_count)
        time.sleep(_SETTLE_SECONDS)
        root = psutil.Process((worker or run).pid)
        own = [process for process in [root, *root.children(recursive=True)] if process.name() not in ("sh", "curl")]
        cpu_seconds = read_cpu_seconds(own)
        time.sleep(_MEASURE_SECONDS)
        core_count = (read_cpu_seconds(own) - cpu_seconds) / _MEASURE_SECONDS
        megabytes = sum(process.memory_full_info().pss for process in own) / 1e6 / slot_count
        release.set()
        if run.wait():
            raise SystemExit(run.communicate())
    print(f"{name}, {slot_count} waiting slots: {megabytes:.1f} MB a slot, {core_count:.2f} cores in all")


def main() -> None:
    slot_count = int(sys.argv[1]) if len(sys.argv) > 1 else 100
    for name, open_cli in ("local", open_local_cli), ("Celery and MinIO", open_fleet_cli):
        with open_cli() as cli:
            measure_slots(cli, name, slot_count)


if __name__ == "__main__":
    main()
