"""evalfleet beside the bare loop, promptfoo, Inspect and Harbor, in one run: python -m bench.peers [--quick]

The peers are installed on first use. Everything is then timed in a network namespace that has only loopback,
each peer with its logging and caching turned down, no isolation and no stored workspace.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from bench import rows, trials
from bench.measure import Measurement, measure_command, measure_evalfleet, open_fleet_cli, open_local_cli
from bench.peer_tools import NO_TELEMETRY_VARIABLES, install_promptfoo, install_python_peer
from scripts.tools import ensure_conda_bin
from tests.support.cli import Cli, write_files

OFFLINE = "--offline"
ROUNDS = 5


def measure_peer(cli: Cli, *argv: object) -> Measurement:
    env = (
        cli.env
        | NO_TELEMETRY_VARIABLES
        | {"PATH": f"{ensure_conda_bin('node')}:/usr/bin:/bin", "STUB_API_KEY": "dummy"}
    )
    env["STUB_BASE_URL"] = env.get("OPENAI_BASE_URL", "")
    return measure_command(list(map(str, argv)), cli.directory, env)


def measure_promptfoo(cli: Cli, provider: str, check: dict[str, object], count: int, concurrency: int) -> Measurement:
    cases = [{"vars": {"q": f"Question {n}?"}} for n in range(count)]
    config = {"prompts": ["{{q}}"], "providers": [provider], "defaultTest": {"assert": [check]}, "tests": cases}
    write_files(cli.directory, {"promptfooconfig.json": json.dumps(config), "out.jsonl": ""})
    lean = "--no-cache --no-table --no-progress-bar --no-share -o out.jsonl".split()
    cost = measure_peer(cli, install_promptfoo(), "eval", "-j", concurrency, *lean)
    assert sum(json.loads(line)["success"] for line in (cli.directory / "out.jsonl").read_text().splitlines()) == count
    return cost


def measure_inspect(cli: Cli, name: str, model: str, count: int, concurrency: int) -> Measurement:
    shutil.copy(Path(__file__).with_name("inspect_tasks.py"), cli.directory)
    program = install_python_peer("inspect-ai", "inspect", "openai")
    lean = "--display none --no-log-realtime --log-buffer 1000 --ctl-server false --log-dir logs".split()
    limits = [f"--max-{what}={concurrency}" for what in ("samples", "subprocesses", "sandboxes", "connections")]
    cost = measure_peer(
        cli, program, "eval", f"inspect_tasks.py@{name}", f"-Tcount={count}", "--model", model, *lean, *limits
    )
    (log,) = (cli.directory / "logs").iterdir()
    results = json.loads(measure_peer(cli, program, "log", "dump", "--header-only", log).output)["results"]
    assert (results["completed_samples"], results["scores"][0]["metrics"]["mean"]["value"]) == (count, 1)
    return cost


def compute_median(costs: list[Measurement]) -> Measurement:
    return sorted(costs, key=lambda cost: cost.wall)[len(costs) // 2]


def print_table(title: str, costs: dict[str, Measurement], against: float) -> None:
    print(title)
    for name, cost in costs.items():
        print(cost.format_line(f"  {name}", against), flush=True)


def compare_trials(count: int) -> None:
    with open_local_cli() as cli:
        suite = trials.write_suite(cli.directory / "suite")
        # Both depend on how many files the disk has just deleted, so they take turns.
        rounds = [
            {
                "shell loop": trials.measure_shell_loop(cli, suite, count),
                "evalfleet": trials.measure_run(cli, suite, count),
                "evalfleet regrade": trials.measure_passing_run(cli, "regrade", "latest", "-j", trials.CONCURRENCY),
            }
            for _ in range(ROUNDS)
        ]
        costs = {name: compute_median([each[name] for each in rounds]) for name in rounds[0]}
        with open_fleet_cli() as remote:
            worker = (remote.worker("--slots", trials.CONCURRENCY).pid,)
            costs["evalfleet, Celery and MinIO"] = trials.measure_run(remote, suite, count, watch=worker)
        script, check = f"exec: sh {trials.write_trial_script(cli, suite)}", {"type": "contains", "value": "PASS"}
        costs["promptfoo"] = measure_promptfoo(cli, script, check, count, trials.CONCURRENCY)
        costs["Inspect"] = measure_inspect(cli, "trials", "none", count, trials.CONCURRENCY)
    print_table(f"{count:,} trials, against the loop; the first three are medians", costs, costs["shell loop"].wall)
    ratios = (f"{each['evalfleet'].wall / each['shell loop'].wall:.2f}x" for each in rounds)
    print(f"  evalfleet against the loop in each round: {', '.join(ratios)}")


def compare_rows(count: int, latency_ms: int) -> None:
    with open_local_cli() as cli, rows.StubModel(cli.directory / "model", latency_ms) as model:
        rows.measure_verified_rows(
            cli, model, 10
        )  # a fresh install compiles on first use, as the peers did in the trials
        costs = {"evalfleet": rows.measure_verified_rows(cli, model, count)}
        rubric = {"type": "llm-rubric", "value": "says 42", "provider": "openai:chat:judge"}
        costs["promptfoo"] = measure_promptfoo(cli, "openai:chat:m", rubric, count, rows.IN_FLIGHT)
        costs["Inspect"] = measure_inspect(cli, "rows", "openai-api/stub/m", count, rows.IN_FLIGHT)
    if ideal := 2 * count * latency_ms / 1000 / rows.IN_FLIGHT:
        print_table(f"{count:,} rows, {latency_ms} ms model, against the ideal {ideal:.2f} s", costs, ideal)
    else:
        print_table(f"{count:,} rows, instant model, against evalfleet", costs, costs["evalfleet"].wall)


def compare_help() -> None:
    programs = {"promptfoo": install_promptfoo(), "Inspect": install_python_peer("inspect-ai", "inspect", "openai")}
    programs["Harbor"] = install_python_peer("harbor", "harbor")
    with open_local_cli() as cli:
        costs = {"evalfleet": compute_median([measure_evalfleet(cli, "--help") for _ in range(ROUNDS)])}
        for name, program in programs.items():
            costs[name] = compute_median([measure_peer(cli, program, "--help") for _ in range(ROUNDS)])
    print_table("--help, medians, against evalfleet", costs, costs["evalfleet"].wall)


def main() -> None:
    if OFFLINE not in sys.argv:
        (
            install_promptfoo(),
            install_python_peer("inspect-ai", "inspect", "openai"),
            install_python_peer("harbor", "harbor"),
        )
        ensure_conda_bin("redis"), ensure_conda_bin("minio")
        isolated = [
            ensure_conda_bin("bubblewrap") / "bwrap",
            "--dev-bind",
            "/",
            "/",
            "--unshare-net",
            "--die-with-parent",
        ]
        privileges = ["--cap-add", "ALL"] if os.geteuid() == 0 else []
        sys.exit(subprocess.call([*isolated, *privileges, sys.executable, "-m", "bench.peers", OFFLINE, *sys.argv[1:]]))
    count = 50 if "--quick" in sys.argv else 1000
    compare_trials(count)
    compare_rows(count, 0)
    compare_rows(count, 200)
    compare_help()


if __name__ == "__main__":
    main()
