"""The untruncated terminal report of one trial or row."""

import shlex
from collections.abc import Callable, Iterator
from itertools import batched

from evalfleet.durations import format_duration
from evalfleet.errors import StoreError
from evalfleet.records.evidence import AgentReport, TrialError
from evalfleet.reports.formats.document import Banner, Block, Heading, Table, Verbatim
from evalfleet.reports.formats.numbers import format_dollars
from evalfleet.reports.views.groups import format_field_value
from evalfleet.reports.views.trial_view import TrialView
from evalfleet.rows.details import RowDetail
from evalfleet.store import layout
lazy from evalfleet.transcripts.events import TranscriptEvent

_STATUS_DESCRIPTIONS = {
    "pass": "passed",
    "fail": "failed",
    "error": "is an error, and is left out of every rate",
    "running": "is running; `evalfleet logs --follow` follows it",
}
_LINES_PER_BLOCK = 1000
_EVENT_LABELS = {"message": "agent", "tool_result": "result"}


def _indent_text(text: str) -> Verbatim:
    """Indent `text`, so that agent output cannot be mistaken for part of the report."""
    return Verbatim("\n".join(f"    {line}" for line in text.rstrip().splitlines() or ["(empty)"]))


def _build_banner(trial: str, status: str | None, suffix: str = "") -> Banner:
    return Banner(
        f"{trial} {_STATUS_DESCRIPTIONS.get(status or '', 'is not done')}{suffix}.", is_success=status == "pass"
    )


def build_row_report(run: str, row: RowDetail) -> Iterator[Block]:
    yield Heading(f"Row {row.id}, trial {row.repeat}, of run {run}", 1)
    sections = {"Arm": row.arm, "Input": row.input, "Expected": row.expected, "Reasoning": row.reasoning}
    fields = "\n".join(f"{name}: {format_field_value(value)}" for name, value in (row.fields or {}).items())
    for title, text in ({"Fields": fields} | sections | {"Output": row.output, "Reason": row.why}).items():
        if text or (text is not None and title == "Output"):
            yield from (Heading(title), _indent_text(text))
    yield _build_banner(row.trial, row.status)


def build_trial_report(view: TrialView) -> Iterator[Block]:
    details, record = view.to_document(), view.record
    yield Heading(f"Trial {details['trial']} of run {details['run']}: {details['status']}", 1)
    tags = f" Tags: {', '.join(details['tags'])}." if details["tags"] else ""
    yield f"Task {details['task']}, arm {details['arm']}.{tags}"
    if view.agent:
        yield from _report_agent(view.agent)
    if isinstance(record, TrialError):
        yield from (Heading(f"Error in the {record.step} step"), _indent_text(record.message))
    yield from (Heading("Prompt"), _indent_text(details["prompt"]))
    for part in view.parts:
        title, build_section = _SECTIONS[part]
        yield Heading(title)
        try:
            yield from build_section(view)
        except (StoreError, ValueError) as error:
            yield f"This cannot be shown: {error}"
    # Verdicts are printed last, so that they remain on screen.
    grades = record.grades if record else []
    for grade in sorted(grades, key=lambda grade: grade.status != "pass"):
        yield Heading(f"Grader {grade.id}: {grade.status}{'' if grade.gating else ' (not gating)'}")
        if grade.detail.strip():
            yield _indent_text(grade.detail)
        if grade.signals:
            yield _indent_text("\n".join(f"{name} = {value}" for name, value in grade.signals.items()))
    failing = ", ".join(grade.id for grade in grades if grade.gating and grade.status == "fail")
    yield _build_banner(view.trial.id, details["status"], f": {failing}" if details["status"] == "fail" else "")


def _report_agent(agent: AgentReport) -> Iterator[Block]:
    ending = f"exit code {agent.exit_code}" if agent.ending == "exit_code" else agent.ending.replace("_", " ")
    fields = [
        f"version {agent.version}" if agent.version else "",
        f"{agent.usage.total:,} tokens" if agent.usage else "",
        "" if agent.cost is None else format_dollars(agent.cost),
        f"{format_dollars(agent.cost_of_retries)} on earlier attempts" if agent.cost_of_retries else "",
    ]
    yield ", ".join([f"Agent: {ending} after {format_duration(agent.seconds)}", *filter(None, fields)]) + "."
    if agent.ending != "finished" and agent.detail:
        yield _indent_text(agent.detail)


def _batch_lines(lines: Iterator[str]) -> Iterator[Block]:
    return (Verbatim("\n".join(batch)) for batch in batched(lines, _LINES_PER_BLOCK, strict=False))


def format_event(event: TranscriptEvent) -> str:
    source = event.tool if event.kind == "tool_call" else _EVENT_LABELS.get(event.kind, event.kind)
    source = f"subagent {source}".removesuffix(" agent") if event.parent_call_id else source
    label = "" if event.kind == "text" else f"[{' '.join(source.split())}{', failed' if event.failed else ''}] "
    return f"{event.line:>6}  {label}" + f"\n{' ' * 10}".join(event.text.rstrip().splitlines())


def _report_changes(view: TrialView) -> Iterator[Block]:
    file = None
    for file in view.iter_changes():
        yield f"{file.change} {file.path}" + (f" ({file.note})" if file.note else "")
        if file.patch:
            yield _indent_text(file.patch)
    if layout.ROOT in view.files:
        yield f"Changes outside the workdir are not shown. They are in {layout.ROOT}, which `evalfleet pull` writes."
    if file is None:
        yield "No file in the workdir changed." if layout.ROOT in view.files else "No file changed."


def _report_calls(view: TrialView) -> Iterator[Block]:
    calls = [[call.time[11:19], call.caller, shlex.join([call.tool, *call.args])] for call in view.iter_calls()]
    yield Table(["Time (UTC)", "Called by", "Command"], calls)


def _report_model_calls(view: TrialView) -> Iterator[Block]:
    rows = [
        [
            call["started"][11:19],
            call["model"] or "",
            ", ".join(map(str, [*call["retried_statuses"], call["status"] or "none"])),
            "" if call["tokens"] is None else f"{call['tokens']:,}",
            "" if call["cost"] is None else format_dollars(call["cost"]),
            format_duration(call["seconds"]),
            call["error"] or "cancelled" * call["cancelled"],
        ]
        for call in view.iter_model_calls()
    ]
    yield Table(["Time (UTC)", "Model", "Status", "Tokens", "Cost", "Duration", "Error"], rows)


def _report_hosts(view: TrialView) -> Iterator[Block]:
    rows = []
    for host in view.iter_hosts():
        decision = "allowed" if host["allowed"] else "blocked"
        rows.append([f"{host['host']}:{host['port']}", decision, str(host["times"]), host["reason"]])
    yield Table(["Host", "Outcome", "Times", "Why"], rows)


_SECTIONS: dict[str, tuple[str, Callable[[TrialView], Iterator[Block]]]] = {
    "transcript": ("Transcript", lambda view: _batch_lines(map(format_event, view.iter_transcript()))),
    "changes": ("Changes", _report_changes),
    "calls": ("cli.log", _report_calls),
    "model_calls": ("Model calls", _report_model_calls),
    "hosts": ("Network", _report_hosts),
    "stderr": ("stderr", lambda view: _batch_lines(f"    {line}" for line in view.iter_stderr())),
}
