"""Other shapes of work, and how each command grows with ten times the input: python -m bench.scale [--quick]"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager

from bench.measure import Measurement, measure_evalfleet, open_fleet_cli, open_local_cli
from bench.trials import AGENT, CONCURRENCY, measure_passing_run, measure_run, write_suite
from tests.support.cli import Cli


def measure_commands(cli: Cli, trials: int, watch: tuple[int, ...]) -> dict[str, Measurement]:
    """Two trials of each of many tasks."""
    suite = write_suite(cli.directory / f"many-{trials}", files=2, tasks=trials // 2)
    return {
        "run": measure_run(cli, suite, 2, watch=watch),
        "status": measure_evalfleet(cli, "status", "latest"),
        "report": measure_evalfleet(cli, "report", "latest"),
        "resume, which only aggregates": measure_passing_run(cli, "resume", "latest", watch=watch),
        "diff": measure_evalfleet(cli, "diff", "latest", "latest"),
        "pull": measure_evalfleet(cli, "pull", "latest", f"pulled-{trials}"),
    }


def measure_shapes(cli: Cli, trials: int, watch: tuple[int, ...]) -> None:
    per_trial = {}
    for files in (50, 10_000):
        suite = write_suite(cli.directory / f"files-{files}", files)
        first, many = measure_run(cli, suite, 1, watch=watch), measure_run(cli, suite, trials + 1, watch=watch)
        per_trial[files] = (many.wall - first.wall) / trials
        print(first.format_line(f"  first trial, {files:,} files"))
    print(f"  each later trial with 10,000 files costs {per_trial[10_000] / per_trial[50]:.2f}x that with 50")
    suite = write_suite(cli.directory / "one-each", tasks=trials)
    print(measure_run(cli, suite, 1, watch=watch).format_line(f"  {trials:,} tasks of 50 files, one trial each"))
    suite = cli.directory / "files-50"
    for name, script in {
        "a 200 MB change": "head -c 200000000 /dev/urandom > big",
        "a change of 10,000 files": "mkdir n && cd n && seq 10000 | split -l 1 -a 4",
        "200 MB of output": "yes 'a line of output' | head -c 200000000",
    }.items():
        print(measure_run(cli, suite, 1, f"{AGENT}; {script}", watch).format_line(f"  one trial, {name}"))


def main() -> None:
    small = 100 if "--quick" in sys.argv else 1000
    places: dict[str, Callable[[], AbstractContextManager[Cli]]] = {"local": open_local_cli, "fleet": open_fleet_cli}
    for place in [name for name in places if name in sys.argv] or places:
        with places[place]() as cli:
            watch = (cli.worker("--slots", CONCURRENCY).pid,) if place == "fleet" else ()
            print(f"{place}: {10 * small:,} trials, as a multiple of the time for {small:,}")
            few, many = measure_commands(cli, small, watch), measure_commands(cli, 10 * small, watch)
            for name, cost in many.items():
                print(cost.format_line(f"  {name}", few[name].wall))
            measure_shapes(cli, small, watch)


if __name__ == "__main__":
    main()
