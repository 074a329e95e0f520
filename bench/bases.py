"""The cost of bases: python -m bench.bases [--quick] [SUITE]

With SUITE, whose tasks set `cache_setup`: the time until the first agent starts, and the store's size, in two runs.
Without: many tasks that each have their own 50 files, beside as many trials of one task.
"""

import json
import os
import sys
import time
from pathlib import Path

from bench.measure import open_local_cli
from bench.trials import measure_run, write_suite
from evalfleet.network.mirrors import read_mirror_variables
from tests.support.cli import write_files


def measure_reuse(suite: Path) -> None:
    with open_local_cli() as cli:
        cli.env |= read_mirror_variables() | {"PATH": os.environ["PATH"]}
        store, delays = cli.directory / "store", []
        agent = "--agent", "command", "--agent-cmd", json.dumps(["date", "+%s.%N"])
        for name in "first", "second":
            start = time.time()
            results = cli("run", suite, *agent, "--json", code=None, timeout=3600).json
            assert not results["errors"], results["error_messages"]
            transcripts = store.glob(f"runs/{results['run']}/trials/*/*/transcript.jsonl")
            delays.append(min(float(path.read_text()) for path in transcripts) - start)
            megabytes = sum(path.stat().st_size for path in store.glob("blobs/*")) / 1e6
            print(f"{name} run: first agent after {delays[-1]:.2f} s; blobs total {megabytes:.1f} MB")
        print(f"{delays[0] / delays[1]:.1f} times sooner")


def measure_many_tasks(task_count: int) -> None:
    with open_local_cli() as cli:
        one_task = measure_run(cli, write_suite(cli.directory / "one"), task_count)
        print(one_task.format_line(f"{task_count:,} trials of one task"))
        suite = write_suite(cli.directory / "many", tasks=task_count)
        for task in list(suite.iterdir()):  # so that no two tasks share a file
            files = {path: f"{task.name}\n{path.read_text()}" for path in task.glob("repo/*/*")}
            write_files(task, files)
        print(measure_run(cli, suite, 1).format_line(f"{task_count:,} tasks of 50 files", one_task.wall))


def main() -> None:
    if suites := [argument for argument in sys.argv[1:] if argument != "--quick"]:
        measure_reuse(Path(suites[0]).resolve())
    else:
        measure_many_tasks(100 if "--quick" in sys.argv else 1000)


if __name__ == "__main__":
    main()
