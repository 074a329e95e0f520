"""How long the dashboard takes to show something useful, in Chromium, from MinIO or a directory.

Each figure is a cold one: a new server and a new browser tab, from asking for the URL until the named
element has been painted. The 1,000 runs and the 10,000 trials are copies of a real run's records.
"""

import argparse
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

from playwright.sync_api import Browser

from bench.measure import open_fleet_cli
from evalfleet.records.plan import Plan
from evalfleet.records.results import Outcome
from evalfleet.reports.dashboard.report import render_dashboard_files
from evalfleet.runs.lookup import load_plan, load_progress, load_results
from evalfleet.store import Store, layout, open_store
from evalfleet.workers.aggregate import aggregate_run
from tests.support.browser import launch_chromium, open_checked_page, start_dashboard
from tests.support.cli import SMOKE, Cli, build_shell_agent_flags
from tests.support.transcripts import build_claude_message

_TARGET_SECONDS = 1.0
_REPEATS = 5
_CALL = build_claude_message(0, {"type": "tool_use", "id": "&", "name": "Bash", "input": {"command": "make step-&"}})[0]
_RESULT = {
    "type": "user",
    "message": {"content": [{"type": "tool_result", "tool_use_id": "&", "content": "Work. " * 30}]},
}


def copy_runs(store: Store, plan: Plan, count: int) -> None:
    results, progress = load_results(store, plan.run), load_progress(store, plan.run)
    assert results and progress

    def copy(age: int) -> None:
        created = plan.created - timedelta(hours=age)
        changes = {"run": f"{created:%Y%m%d-%H%M%S}-0000", "created": created, "name": f"suite-{age % 4}"}
        records = {layout.PLAN: plan.model_copy(update=changes), layout.RESULTS: results.model_copy(update=changes)}
        for name, record in (records | {layout.PROGRESS: progress}).items():
            store.put(layout.get_run_key(str(changes["run"]), name), record.encode())

    with ThreadPoolExecutor(store.parallelism) as pool:
        list(pool.map(copy, range(1, count + 1)))


def create_wide_run(store: Store, like: Plan, trials: int) -> tuple[str, float, int]:
    """Returns its id, and the CPU seconds and bytes of its report.html."""
    tasks = [like.tasks[0].model_copy(update={"name": f"task-{at}"}) for at in range(trials // _REPEATS)]
    plan = Plan(name="wide", source=like.source, arms=like.arms, tasks=tasks, repeats=_REPEATS, k=_REPEATS)
    outcomes = [
        Outcome(trial.id, trial.task.name, trial.arm, trial.repeat, "pass" if at % 7 else "fail", seconds=60)
        for at, trial in enumerate(map(plan.get_trial, range(plan.trial_count)))
    ]
    store.put(layout.get_run_key(plan.run, layout.PLAN), plan.encode())
    results = aggregate_run(store, plan, outcomes)
    started = time.process_time()
    size = len(dict(render_dashboard_files(store, plan, results, outcomes))["report.html"])
    return plan.run, time.process_time() - started, size


def create_rows_run(cli: Cli, rows: int) -> str:
    with (cli.directory / "in.jsonl").open("w") as inputs, (cli.directory / "out.jsonl").open("w") as outputs:
        for at in range(rows):
            print(json.dumps({"id": f"r{at}", "input": f"What is {at} doubled?", "expected": str(2 * at)}), file=inputs)
            print(json.dumps({"id": f"r{at}", "output": str(2 * at + (at % 9 == 0))}), file=outputs)
    return str(
        cli("rows", "in.jsonl", "--outputs", "out.jsonl", "--match", "exact", "--json", code=1, timeout=1800).json[
            "run"
        ]
    )


def create_long_transcript(cli: Cli, events: int) -> str:
    agent = build_shell_agent_flags(f"seq {events // 2} | sed 's|.*|{json.dumps(_CALL)}\\n{json.dumps(_RESULT)}|'")
    options = "--task", "tidy-scripts", "--transcript-format", "claude", "--sandbox-ack", "--json"
    return str(cli("run", SMOKE, *agent, *options, code=1).json["run"])


def measure_first_paint(browser: Browser, cli: Cli, name: str, view: str, selector: str) -> None:
    url = start_dashboard(cli)
    with open_checked_page(browser) as page:
        page.goto(f"{url}#/{view}", wait_until="commit")
        page.wait_for_function("selector => document.querySelector(selector)", arg=selector, timeout=120_000)
        seconds = page.evaluate("new Promise(done => requestAnimationFrame(() => done(performance.now())))") / 1000
    cli.close()
    print(f"{name:<52}{seconds / _TARGET_SECONDS:7.2f}x the 1 s target{seconds:8.2f} s", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a tenth of each size")
    parser.add_argument("--directory", action="store_true", help="use a directory store")
    arguments = parser.parse_args()
    runs, trials, rows, events = (size // (10 if arguments.quick else 1) for size in (1000, 10_000, 100_000, 20_000))
    with open_fleet_cli() as cli:
        del cli.env["EVALFLEET_BROKER"]
        if arguments.directory:
            cli.env["EVALFLEET_STORE"] = str(cli.directory / "store")
        os.environ |= {name: value for name, value in cli.env.items() if name.startswith("AWS_")}
        store = open_store(cli.env["EVALFLEET_STORE"])
        small = load_plan(store, cli("run", SMOKE, "--agent", "reference", "--json").json["run"])
        copy_runs(store, small, runs)
        wide, cpu, size = create_wide_run(store, small, trials)
        long, many = create_long_transcript(cli, events), create_rows_run(cli, rows)
        transcript = f"run/{long}/trial/{load_plan(store, long).get_trial(0).id}"
        with launch_chromium() as browser:
            measure_first_paint(browser, cli, f"{runs:,} runs: the newest", "", "table.runs")
            measure_first_paint(browser, cli, f"{trials:,} trials: rates and grid", f"run/{wide}", "table.grid")
            measure_first_paint(browser, cli, f"{rows:,} rows: rates and first rows", f"run/{many}", "table.rows")
            measure_first_paint(browser, cli, f"{events:,} events: verdict and timeline", transcript, ".timeline")
        print(f"report.html for {trials:,} trials: {cpu:.3f} cpu-s, {size / 1e3:,.0f} kB")


if __name__ == "__main__":
    main()
