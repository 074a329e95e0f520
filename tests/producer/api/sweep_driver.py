"""sweep_driver.py SEED ROUNDS: start, resume, regrade and delete runs, with `gc --min-age 0` between store requests.

It is a separate process so that it has one thread, and its slots are forks that inherit the interleaving.
"""

import json
import os
import random
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import evalfleet
from evalfleet.runs.lookup import list_run_ids
from evalfleet.store import layout, locks
from evalfleet.store.directory import DirectoryStore
from tests.support.cli import write_files

STORE = DirectoryStore(Path(os.environ["EVALFLEET_STORE"]))
SWEEP_PROBABILITY = 0.03
DELETE_PROBABILITIES = {"regrade": 0.7, "interrupted regrade": 0.7, "resume": 0.2}
"""That the target of an action is deleted by its first sweep that may, or else after it."""
# Each action applies to the latest run. A start after `delete all` finds its blobs stored, and unreferenced.
SEQUENCES = [
    ["start", "delete all", "start", "regrade"],
    ["rows", "delete all", "rows", "interrupted regrade", "resume"],
    ["interrupted start", "resume", "interrupted regrade", "resume"],
]


class InterruptionError(Exception):
    pass


class Interleaver:
    """Sweeps at random requests, and always just after a blob is found or stored, when no record names it yet."""

    def __init__(self):
        self.random, self.is_enabled, self.victim = random.Random(), False, None
        for name in ("get", "exists", "put", "create", "download"):
            setattr(DirectoryStore, name, self.wrap_request(getattr(DirectoryStore, name)))

    def wrap_request(self, request):
        def run_request(store, key, *arguments):
            result = request(store, key, *arguments)
            has_blob = key.startswith(layout.BLOBS) and result is not False
            if self.is_enabled and (has_blob or self.random.random() < SWEEP_PROBABILITY):
                self.sweep()
            return result

        return run_request

    def delete_victim(self):
        with suppress(evalfleet.UsageError):  # it is running, or already deleted
            if self.victim:
                evalfleet.delete_runs(self.victim)

    def sweep(self):
        self.is_enabled = False
        try:
            self.delete_victim()
            outcome = "removed" if evalfleet.collect_garbage(min_age=0).blobs else "kept"
        except evalfleet.StoreError as error:
            assert "a run is starting" in str(error), error
            outcome = "blocked"
        with open("sweeps", "a") as log:
            print(outcome, file=log)
        self.is_enabled = True


def interrupt_run(status):
    raise InterruptionError


def write_inputs(variant):
    task = {"prompt": "p", "setup": "true" if variant else "", "cache_setup": True}
    suite = {"t/task.yaml": json.dumps(task), "t/verify.sh": "test -e seed -a -e done", "t/repo/seed": str(variant)}
    rows = {"in.jsonl": {"input": str(variant), "expected": "x"}, "out.jsonl": {"output": "x"}}
    files = {f"suite/{name}": text for name, text in (suite | {"t/solutions/reference.sh": ": >done"}).items()}
    return write_files(Path(str(variant)), files | {name: json.dumps({"id": "a"} | row) for name, row in rows.items()})


def run_step(action, inputs, target):
    """Return the run that `action` completed, if any."""
    match action:
        case "start" | "interrupted start":
            on_progress = None if action == "start" else interrupt_run
            return evalfleet.run_suite(inputs / "suite", agent="reference", on_progress=on_progress)
        case "rows":
            return evalfleet.run_rows(inputs / "in.jsonl", outputs=inputs / "out.jsonl", match="exact")
        case "resume":
            return evalfleet.resume_run(target)
        case "regrade" | "interrupted regrade":
            return evalfleet.regrade_run(target, on_progress=None if action == "regrade" else interrupt_run)
    evalfleet.delete_runs(list_run_ids(STORE))
    return None


def check_run(run):
    assert (run.results.passed, run.exit_code) == (1, 0), (run, list(run.iter_trials()))


def iter_steps(choices, round_count):
    """Yield each action with its inputs. A round is every sequence once, in a random order."""
    for _ in range(round_count):
        for sequence in choices.sample(SEQUENCES, len(SEQUENCES)):
            inputs = write_inputs(choices.randrange(2))
            yield from ((action, inputs) for action in sequence)


def main(seed, round_count):
    locks.START_WAIT_SECONDS = 0  # a sweep runs inside the start that it would wait for
    interleaver, choices, completed = Interleaver(), random.Random(seed), Counter()
    for action, inputs in iter_steps(choices, round_count):
        target = evalfleet.load_run().id if list_run_ids(STORE) else None
        if target is None and "start" not in action and action != "rows":
            continue
        interleaver.random.seed(choices.random())
        interleaver.victim = target if choices.random() < DELETE_PROBABILITIES.get(action, 0) else None
        interleaver.is_enabled, run = "delete" not in action, None  # so that the next start finds old blobs
        try:
            run = run_step(action, inputs, target)
        except InterruptionError:
            pass
        except evalfleet.UsageError:
            assert interleaver.victim and target not in list_run_ids(STORE)
        interleaver.is_enabled = False
        if run and run.id in list_run_ids(STORE):
            check_run(run)
            completed[action] += 1
        interleaver.delete_victim()
    evalfleet.collect_garbage(min_age=0)
    for run in list_run_ids(STORE):
        check_run(evalfleet.resume_run(run))
        check_run(evalfleet.regrade_run(run, stored=True))
    print(json.dumps({"completed": completed, "sweeps": Counter(Path("sweeps").read_text().split())}))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
