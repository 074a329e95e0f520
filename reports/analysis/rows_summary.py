"""The results.json of a rows run: the common summary plus its metrics, configuration and red flags."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from pathlib import Path

from evalfleet.compressed_sequence import CompressedSequence
from evalfleet.records.plan import Plan, Subject
from evalfleet.records.results import CaseDigest, Outcome, Results, RunState
from evalfleet.reports.analysis.rows_metrics import MetricAccumulator
from evalfleet.reports.analysis.summary import summarize_outcomes
from evalfleet.rows.details import StoredRowTrial
from evalfleet.rows.journal import CRITERION_PREFIX
from evalfleet.text import pluralize


def summarize_rows(
    plan: Plan, trials: Iterable[StoredRowTrial], incomplete_state: RunState, reason: str
) -> tuple[Results, CompressedSequence[Outcome]]:
    verifier = plan.rows_plan.verifier
    outcomes: CompressedSequence[Outcome] = CompressedSequence(Outcome)
    digests: CompressedSequence[CaseDigest] = CompressedSequence(CaseDigest)
    endings: Counter[str | None] = Counter()
    metrics = [MetricAccumulator(plan) for _ in plan.arms]
    rejected_settings, timeout_count = [set[str]() for _ in plan.arms], 0
    for digest, group in groupby(trials, lambda trial: (trial.row.id, trial.row.digest)):
        digests.append(digest)
        for trial in group:
            rejected_settings[trial.arm].update(trial.output.refused_settings if trial.output else ())
            if trial.grade and (outcome := trial.to_outcome(verifier.name)):
                outcomes.append(outcome)
                endings[outcome.ending] += 1
                timeout_count += trial.grade.spend.timeouts
                metrics[trial.arm].add_trial(trial, trial.grade)
        for accumulator in metrics:
            accumulator.finish_case()
    results = summarize_outcomes(plan, (case for case, _ in digests), outcomes, incomplete_state, reason)
    results.input_digests, results.grader_digests = digests, {"*": verifier.digest}
    for arm, subject, rejected, accumulator in zip(
        results.arms, plan.subjects, rejected_settings, metrics, strict=True
    ):
        arm.metrics = accumulator.build_metrics()
        # Criteria are reported as means. With `rank`, only misses have a signal, so its median would be biased.
        arm.signals = {
            name: value
            for name, value in arm.signals.items()
            if verifier.match != "rank" and not name.startswith(CRITERION_PREFIX)
        }
        described = arm if len(plan.arms) > 1 else results
        described.tested.pop("agent cmd", None)
        described.tested = describe_subject(subject, rejected) | described.tested
        if "temperature" in rejected and subject.settings.get("temperature"):
            results.red_flags.append(f"{subject.model} rejected --temperature, so it ran at its own default.")
    results.tested["verifier"] = f"{verifier.model} {verifier.prompt.digest[:12]}" if verifier.prompt else verifier.name
    if timeout_count:
        results.red_flags.append(
            f"{pluralize(timeout_count, 'call')} timed out and may be billed. "
            "The cost assumes that each reply reached the token limit; see --timeout."
        )
    results.red_flags += _iter_red_flags(plan, results, endings)
    return results, outcomes


def describe_subject(subject: Subject, rejected_settings: set[str]) -> dict[str, str]:
    tested = {
        name.replace("_", " "): value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for name, value in subject.get_accepted_settings(rejected_settings).items()
    }
    if (prompt := subject.prompt) and prompt.digest:
        tested["prompt"] = f"{Path(prompt.path or '').name} {prompt.digest[:12]}".strip()
    if subject.argv:
        tested["command"] = json.dumps(subject.argv, ensure_ascii=False)
    if subject.tool:
        tested["MCP tool"] = f"{subject.tool} at {subject.url}" if subject.url else subject.tool
    return tested


def _iter_red_flags(plan: Plan, results: Results, endings: Counter[str | None]) -> Iterator[str]:
    rows, judge = plan.rows_plan, plan.rows_plan.verifier.model
    subject_names = {subject.model.rpartition("/")[2].lower() for subject in plan.subjects if subject.model}
    if judge and judge.rpartition("/")[2].lower() in subject_names:
        yield f"The verifier is the same model as the subject ({judge}), and self-grading is lenient."
    if results.passed == results.trials:
        yield "Every case passes: the cases may be too easy, or the verifier too lenient, to show a change."
    if rows.edited_since:
        yield (
            f"The inputs in {Path(plan.source.path).name} were edited under the same name since run "
            f"{rows.edited_since}, so its figures are not comparable. Give each version of the inputs a new name."
        )
    if any(arm.metrics.get("mrr") == 0 for arm in results.arms):
        yield "No expected item is in any list: check that `expected` names items as the lists in outputs.jsonl do."
    if endings["max_tokens"]:
        yield f"The model's token limit cut short {pluralize(endings['max_tokens'], 'output')}; see --max-tokens."
    is_all_errors = results.errors == results.trials and all(subject.kind == "cmd" for subject in plan.subjects)
    if endings["exit_code"] == results.trials or (is_all_errors and not any(endings)):
        hint = " On a fleet, the files that it reads need --include." if plan.options.agent_cmd else ""
        yield f"The command exited with an error on every row, so this may measure a broken command.{hint}"
