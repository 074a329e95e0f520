"""The outputs.jsonl and verdicts.jsonl of a rows run, in input order."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path

from evalfleet.records.base import FORMAT
from evalfleet.records.plan import Plan, Subject
from evalfleet.rows.details import StoredRowTrial

OUTPUTS, VERDICTS = "outputs.jsonl", "verdicts.jsonl"
_PASS_VALUES = {"pass": True, "fail": False, "error": None}
_encode = json.JSONEncoder(ensure_ascii=False).encode


def _encode_line(fields: dict[str, object]) -> bytes:
    # Some readers treat these three characters as line terminators.
    text = _encode(fields).replace("\u2028", "\\u2028").replace("\u2029", "\\u2029").replace("\x85", "\\u0085")
    return f"{text}\n".encode()


def write_rows_files(plan: Plan, trials: Iterable[StoredRowTrial], directory: Path) -> list[Path]:
    """Write both files to `directory`. verdicts.jsonl omits times, costs and the run id, to keep its diffs minimal."""
    grader_digest, rejected_settings = plan.rows_plan.verifier.digest, [set[str]() for _ in plan.arms]
    with (directory / "body").open("w+b") as body, (directory / VERDICTS).open("wb") as verdicts:
        for trial in trials:
            arm = {"arm": plan.arms[trial.arm].label} if trial.slug else {}
            identity = {"format": FORMAT, "id": trial.row.id, **arm, "repeat": trial.repeat}
            if output := trial.output:
                rejected_settings[trial.arm].update(output.refused_settings)
                execution = {"ending": output.ending, "detail": output.detail, "seconds": output.seconds}
                spend = output.spend
                usage = {"input_tokens": spend.input_tokens, "output_tokens": spend.output_tokens, "cost": spend.cost}
                fields = {**identity, "output": output.text, **execution, **(usage if spend.input_tokens else {})}
                body.write(_encode_line(fields | {"reasoning": output.reasoning} if output.reasoning else fields))
            # A trial that did not run is an error, so that a comparison cannot treat the run as complete.
            status, reason = (trial.grade.status, trial.grade.why) if trial.grade else ("error", "not run")
            verdict: dict[str, object] = {
                "status": status,
                "pass": _PASS_VALUES[status],
                "why": reason,
                "input_digest": trial.row.digest,
            }
            optional = {"score": trial.grade.score, "criteria": trial.grade.criteria} if trial.grade else {}
            verdict |= {key: value for key, value in (optional | {"label": trial.label}).items() if value is not None}
            verdicts.write(_encode_line({**identity, **verdict, "grader_digest": grader_digest}))
        body.seek(0)
        with (directory / OUTPUTS).open("wb") as outputs:
            outputs.write(_encode_line(_build_header(plan, rejected_settings)))
            shutil.copyfileobj(body, outputs)
    return [directory / OUTPUTS, directory / VERDICTS]


def _build_header(plan: Plan, rejected_settings: list[set[str]]) -> dict[str, object]:
    subjects = [_describe_subject(plan, *pair) for pair in zip(plan.subjects, rejected_settings, strict=True)]
    arms = {arm.label: subject for arm, subject in zip(plan.arms, subjects, strict=True)}
    description = subjects[0] if len(subjects) == 1 else {"arms": arms}
    return {"format": FORMAT, "run": plan.run, **description, "inputs_digest": plan.source.digest}


def _describe_subject(plan: Plan, subject: Subject, rejected_settings: set[str]) -> dict[str, object]:
    prompt = subject.prompt
    return {
        "subject": subject.kind,
        "model": subject.model,
        "settings": subject.get_accepted_settings(rejected_settings),
        "prompt_digest": (prompt and prompt.digest) or None,
        "git_sha": (prompt or plan.source).git_sha,
        "git_dirty": (prompt or plan.source).git_dirty,
    }
