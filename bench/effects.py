"""How often a run of equal arms has an effect that is decided. Usage: python -m bench.effects [SIMULATIONS]"""

import random
import sys
from collections.abc import Callable

from evalfleet.records.plan import Arm, Plan, Source
from evalfleet.records.results import Outcome
from evalfleet.records.task import Task
from evalfleet.reports.analysis.summary import summarize_outcomes
from evalfleet.reports.views.conclusions import build_conclusions

# The number of cases, of trials of each, and of arms.
SIZES = [(3, 10, 2), (5, 3, 2), (10, 3, 2), (10, 3, 4), (50, 1, 2), (50, 1, 4)]
SUITES: dict[str, Callable[[random.Random], float]] = {
    "coin flips": lambda rng: 0.5,
    "mostly always or never": lambda rng: rng.betavariate(0.4, 0.4),
}


def has_false_claim(plan: Plan, rates: dict[str, float], rng: random.Random, *, has_scores: bool) -> bool:
    outcomes = []
    for trial in map(plan.get_trial, range(plan.trial_count)):
        rate = rates[trial.task.name]
        outcome = Outcome(trial.id, trial.task.name, trial.arm, trial.repeat, "pass" if rng.random() < rate else "fail")
        if has_scores:
            outcome.score = 0.8 * rate + rng.uniform(0, 0.2)
        outcomes.append(outcome)
    results = summarize_outcomes(plan, rates, outcomes, "incomplete")
    return any(conclusion.decision != "undecided" for conclusion in build_conclusions(results))


def main() -> None:
    simulation_count, rng = int(sys.argv[1]) if len(sys.argv) > 1 else 400, random.Random(1)
    digests = dict.fromkeys(("input", "graders", "instructions"), "")
    for case_count, repeats, arm_count in SIZES:
        tasks = [Task(name=str(index), directory=str(index), digests=digests) for index in range(case_count)]
        arms = [Arm(agent="claude", name=str(index)) for index in range(arm_count)]
        plan = Plan(name="", source=Source(path="", digest=""), arms=arms, tasks=tasks, repeats=repeats)
        for name, sample_rate in SUITES.items():
            for has_scores in (False, True):
                count = sum(
                    has_false_claim(plan, {task.name: sample_rate(rng) for task in tasks}, rng, has_scores=has_scores)
                    for _ in range(simulation_count)
                )
                size = f"{case_count} cases, {repeats} trials, {arm_count} arms"
                print(f"{size}, {name}{', scores' * has_scores}: {count / simulation_count:.1%}")


if __name__ == "__main__":
    main()
