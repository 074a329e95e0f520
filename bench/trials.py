"""The trial workload beside a bare shell loop: python -m bench.trials [--quick]

A trial copies a 50-file fixture, runs a one-line agent, adds a hidden file and runs verify.sh. The agent is passed a
model key, so it gets what a live agent does: a network, the gateway and stored evidence.
"""

import json
import sys
from pathlib import Path

from bench.measure import Measurement, measure_command, measure_evalfleet, open_fleet_cli, open_local_cli
from tests.support.cli import Cli, write_files

CONCURRENCY = 8
AGENT = "echo fixed > answer.txt"


def write_suite(directory: Path, files: int = 50, tasks: int = 1) -> Path:
    for number in range(tasks):
        fixture = {f"repo/pkg{n % max(5, files // 100)}/f{n}.txt": f"line of file {n}\n" * 60 for n in range(files)}
        own = {"task.yaml": "prompt: fix it", "hidden/expected.txt": "fixed\n", "repo/id": str(number)}
        write_files(directory / f"t{number}", fixture | own | {"verify.sh": "cmp -s answer.txt expected.txt\n"})
    return directory


def write_trial_script(cli: Cli, suite: Path) -> Path:
    """One trial with no harness: no isolation, and nothing stored."""
    task = suite / "t0"
    script = (
        f"d=$(mktemp -d); cd $d; cp -r {task}/repo/. .; sh {cli.directory}/agent.sh; cp {task}/hidden/expected.txt .\n"
        f"sh {task}/verify.sh && echo PASS; cd /; rm -rf $d\n"
    )
    return write_files(cli.directory, {"agent.sh": AGENT, "trial.sh": script}) / "trial.sh"


def measure_shell_loop(cli: Cli, suite: Path, trials: int) -> Measurement:
    write_files(cli.directory, {"ids": "\n".join(map(str, range(trials)))})
    argv = ["xargs", "-a", "ids", "-P", str(CONCURRENCY), "-n", "1", "sh", str(write_trial_script(cli, suite))]
    # In the locale that every harness runs in, which each of its programs loads.
    cost = measure_command(argv, cli.directory, {"PATH": "/usr/bin:/bin", "LANG": cli.env["LANG"]})
    assert cost.output.count("PASS") == trials
    return cost


def measure_passing_run(cli: Cli, *arguments: object, watch: tuple[int, ...] = ()) -> Measurement:
    cost = measure_evalfleet(cli, *arguments, "--json", watch=watch)
    results = json.loads(cost.output)
    assert results["passed"] == results["trials"]
    return cost


def measure_run(cli: Cli, suite: Path, trials: int, agent: str = AGENT, watch: tuple[int, ...] = ()) -> Measurement:
    command = "--agent", "command", "--agent-cmd", json.dumps(["sh", "-c", agent]), "--pass-env", "OPENAI_API_KEY"
    return measure_passing_run(cli, "run", suite, *command, "--trials", trials, "-j", CONCURRENCY, watch=watch)


def main() -> None:
    trials = 200 if "--quick" in sys.argv else 1000
    with open_local_cli() as cli:
        suite = write_suite(cli.directory / "suite")
        loop = measure_shell_loop(cli, suite, trials)
        print(loop.format_line(f"shell loop, {trials} trials", loop.wall))
        print(measure_run(cli, suite, trials).format_line("run, local", loop.wall))
        print(measure_passing_run(cli, "regrade", "latest", "-j", CONCURRENCY).format_line("regrade, local", loop.wall))
    with open_fleet_cli() as cli:
        suite, worker = write_suite(cli.directory / "suite"), (cli.worker("--slots", CONCURRENCY).pid,)
        print(measure_run(cli, suite, trials, watch=worker).format_line("run, Celery and MinIO", loop.wall))
        print(
            measure_passing_run(cli, "regrade", "latest", watch=worker).format_line(
                "regrade, Celery and MinIO", loop.wall
            )
        )


if __name__ == "__main__":
    main()
