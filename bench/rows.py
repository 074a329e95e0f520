"""Time `evalfleet rows` against a stub model: one call and one verifier call a row."""

import argparse
import json
import subprocess
import sys
import urllib.request
from collections.abc import Sequence
from pathlib import Path

from bench.measure import Measurement, measure_evalfleet, open_fleet_cli, open_local_cli
from tests.support.cli import Cli
from tests.support.servers import Server

STUB = Path(__file__).with_name("stub_model.py")
IN_FLIGHT = 64
# Run in a child, so that the table does not add to the memory of the process that starts evalfleet.
_WRITE_PARQUET = """
import sys, pyarrow, pyarrow.parquet
answers = [str(n) for n in range(int(sys.argv[1]))]
questions = [f"Question {answer}? " * 20 for answer in answers]
table = pyarrow.table({"question": questions, "answer": answers, "reply": answers})
pyarrow.parquet.write_table(table, "rows.parquet", row_group_size=len(answers))
"""


class StubModel(Server):
    """Any script that takes PORT and LATENCY_MS, and counts answers, verdicts and peak_in_flight at /stats."""

    def __init__(self, directory: Path, latency_ms: int, script: Path = STUB) -> None:
        super().__init__(directory)
        self.latency_ms, self.script = latency_ms, script.resolve()

    @property
    def env(self) -> dict[str, str]:
        return {"OPENAI_BASE_URL": f"http://{self.host}:{self.port}/v1", "OPENAI_API_KEY": "dummy"}

    def build_command(self) -> tuple[list[object], dict[str, str]]:
        return [sys.executable, self.script, str(self.port), str(self.latency_ms)], {}

    def stats(self) -> dict[str, int]:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{self.host}:{self.port}/stats") as reply:
            return dict(json.load(reply))

    def is_ready(self) -> bool:
        try:
            self.stats()
        except OSError:
            return False
        return True


def measure_verified_rows(cli: Cli, model: StubModel, count: int, watch: Sequence[int] = ()) -> Measurement:
    """The workload. It fails unless every row passed by exactly two calls, and -j held."""
    with (cli.directory / "inputs.jsonl").open("w") as file:
        for n in range(count):
            print(json.dumps({"id": f"row-{n}", "input": f"Question {n}?", "expected": "says 42"}), file=file)
    cli.env |= model.env
    before = model.stats()
    flags = ("--model", "openai/m", "--verifier-model", "openai/judge", "-j", IN_FLIGHT, "--json")
    cost = measure_evalfleet(cli, "rows", "inputs.jsonl", *flags, watch=watch)
    stats = model.stats()
    done = [json.loads(cost.output)["passed"], *(stats[kind] - before.get(kind, 0) for kind in ("answers", "verdicts"))]
    if done != [count] * 3 or stats["peak_in_flight"] > IN_FLIGHT:
        raise SystemExit(f"of {count} rows, {done[0]} passed; the model saw {stats}")
    return cost


def measure_locally(count: int, latency_ms: int, script: Path = STUB) -> Measurement:
    with open_local_cli() as cli, StubModel(cli.directory / "model", latency_ms, script) as model:
        return measure_verified_rows(cli, model, count)


def measure_on_fleet(count: int, latency_ms: int, script: Path = STUB) -> Measurement:
    with open_fleet_cli() as cli, StubModel(cli.directory / "model", latency_ms, script) as model:
        cli.env |= model.env
        return measure_verified_rows(cli, model, count, watch=[cli.worker().pid])


def measure_parquet(count: int) -> Measurement:
    """Grade `count` rows of one row group, which has no id column and supplies its own outputs."""
    with open_local_cli() as cli:
        subprocess.run([sys.executable, "-c", _WRITE_PARQUET, str(count)], cwd=cli.directory, check=True)
        cost = measure_evalfleet(cli, "rows", "rows.parquet", "--output-field", "reply", "--match", "exact", "--json")
        if (passed := json.loads(cost.output)["passed"]) != count:
            raise SystemExit(f"of {count} rows, {passed} passed")
        return cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of the rows")
    parser.add_argument("--stub", type=Path, default=STUB, help="another stub model's script")
    parser.add_argument("--parquet", type=int, metavar="ROWS", help="measure a Parquet file of this many rows instead")
    options = parser.parse_args()
    if options.parquet:
        tenth = measure_parquet(options.parquet // 10)
        print(tenth.format_line(f"{options.parquet // 10:,} Parquet rows"), flush=True)
        print(
            measure_parquet(options.parquet).format_line(
                f"{options.parquet:,} Parquet rows: against a tenth", tenth.wall
            )
        )
        return
    count = 100 if options.quick else 1000
    ideal = 2 * count * 0.2 / IN_FLIGHT
    for name, run in (("local", measure_locally), ("fleet", measure_on_fleet)):
        print(run(count, 200, options.stub).format_line(f"{count:,} rows, 200 ms, {name}: against the ideal", ideal))
        print(run(count, 0, options.stub).format_line(f"{count:,} rows, instant, {name}"))
        tenth = run(10 * count, 0, options.stub)
        print(tenth.format_line(f"{10 * count:,} rows, instant, {name}"))
        whole = run(100 * count, 0, options.stub)
        print(whole.format_line(f"{100 * count:,} rows, instant, {name}: against a tenth", tenth.wall), flush=True)


if __name__ == "__main__":
    main()
