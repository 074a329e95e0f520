"""Builders of run results from status letters."""

import json

from evalfleet.records.plan import Arm, Gate, Plan, Source
from evalfleet.records.results import Outcome
from evalfleet.reports.analysis.summary import summarize_outcomes

_DIGESTS = {"input": "i", "graders": "g", "instructions": "n"}
_STATUS = {"p": "pass", "f": "fail", "e": "error"}


def make_run(*arms, gate=None, state="incomplete", **fields):
    """Return a plan, its results and its outcomes. `fields` are set on every outcome.

    Each arm is `{case: statuses}` or `(Arm, {case: statuses})`, with one letter per trial: p, f, e, or - for not run.
    """
    arms = [arm if isinstance(arm, tuple) else (Arm(agent="claude"), arm) for arm in arms]
    cases = arms[0][1]
    repeats = max(len(statuses) for statuses in cases.values())
    plan = Plan(
        name="suite",
        source=Source(path="suite", digest=""),
        arms=[arm for arm, _ in arms],
        tasks=[{"name": case, "folder": case, "digests": _DIGESTS} for case in cases],
        repeats=repeats,
        k=repeats,
        gate=gate or Gate(),
    )
    outcomes = []
    for trial in map(plan.get_trial, range(plan.trial_count)):
        if status := _STATUS.get(arms[trial.arm][1][trial.task.name][trial.repeat - 1]):
            defaults = {"fail": {"failing": ["hidden"], "detail": "2 tests failed"}, "error": {"detail": "API down"}}
            outcome_fields = defaults.get(status, {}) | fields
            outcomes.append(Outcome(trial.id, trial.task.name, trial.arm, trial.repeat, status, **outcome_fields))
    return plan, summarize_outcomes(plan, list(cases), outcomes, state), outcomes


def make_results(*arms, **options):
    return make_run(*arms, **options)[1]


def write_verdicts(path, cases):
    """Write a verdicts.jsonl with only the keys `id` and `pass`."""
    value = {"p": True, "f": False, "e": None}
    lines = [json.dumps({"id": case, "pass": value[status]}) for case, statuses in cases.items() for status in statuses]
    path.write_text("\n".join(lines) + "\n")
    return path
