"""Helpers that write the inputs of a rows run and read its result files."""

import json
import tempfile
from pathlib import Path

MODEL_FLAGS = ("--model", "openai/subject", "--verifier-model", "openai/judge")


def write_lines(cli, lines, name="inputs.jsonl"):
    (cli.directory / name).write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    return name


def write_rows(cli, count, failing=()):
    """Write rows whose `expected` is the upper-cased input, except at the indices in `failing`."""
    rows = [{"id": f"r{i}", "input": f"q{i}", "expected": "other" if i in failing else f"Q{i}"} for i in range(count)]
    return write_lines(cli, rows)


def read_run_file(cli, name, run="latest"):
    store = cli.directory / "store"
    if cli.env["EVALFLEET_STORE"] == str(store):
        plans = [json.loads(path.read_text()) for path in store.glob("runs/*/run.json")]
        directory = store / "runs" / (max(plans, key=lambda plan: plan["created"])["run"] if run == "latest" else run)
    else:
        cli("pull", run, directory := Path(tempfile.mkdtemp(dir=cli.directory)))
    return [json.loads(line) for line in (directory / name).read_text().splitlines()]


def read_statuses(cli, run="latest"):
    return [verdict["status"] for verdict in read_run_file(cli, "verdicts.jsonl", run)]
