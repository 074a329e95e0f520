"""Completion of an `AgentReport` from the gateway's record and the transcript: usage, cost and ending."""

from evalfleet.llm.errors import ApiError
from evalfleet.llm.prices import compute_cost
from evalfleet.masking import Masker
from evalfleet.records.evidence import AgentReport, Usage
from evalfleet.transcripts import GATEWAY
from evalfleet.transcripts.events import TranscriptSummary
from evalfleet.workers.agents.monitor import AgentError, TranscriptMonitor
from evalfleet.workers.agents.termination import classify_termination
from evalfleet.workers.gateway.outcome import Observation


def complete_report(report: AgentReport, monitor: TranscriptMonitor, model: str | None, masker: Masker) -> None:
    """Update `report` once the gateway is closed. Raise `AgentError` if the API or an MCP server failed."""
    gateway, summary = monitor.gateway, monitor.summary
    observation = gateway.observation if gateway else Observation()
    has_conversation = gateway and gateway.conversation and not gateway.conversation.is_empty
    report.transcript_format = GATEWAY if has_conversation else monitor.format
    report.version = summary.version and masker.mask_text(summary.version)[:100]
    if gateway and (observation.call_count or gateway.meter.totals.usage):
        totals = gateway.meter.totals
        report.usage, report.cost, report.models = totals.usage, totals.cost, totals.models
    else:
        _record_reported_usage(report, summary, model)
    if failures := monitor.find_mcp_failures():
        raise AgentError(f"an MCP server of the task did not start: {', '.join(failures)}", report)
    if observation.refusal == "max_cost":
        raise AgentError("the run reached its --max-cost during this trial", report)
    if gateway and observation.refusal == "unpriced":
        message = f"the cost of a call to `{gateway.meter.totals.unpriced_model}` is unknown"
        raise AgentError(f"{message}, so --max-trial-cost cannot be enforced", report, model_api=True, stop_arm=True)
    if observation.misuse and not observation.call_count:
        raise AgentError(f"the agent could not call its model: {observation.misuse}", report, model_api=True)
    result = classify_termination(report, summary, observation, is_retry_aborted=monitor.is_retry_aborted)
    if isinstance(result, ApiError):
        message = f"the model's API {result.describe((gateway and gateway.key_names) or 'its key')}"
        # Only the gateway's own observation stops an arm at once, since the agent can write to its transcript.
        stop_arm = result.policy.stop_arm and result is not summary.api_error and result.status != 403
        raise AgentError(
            masker.mask_text(message), report, temporary=result.policy.retry, model_api=True, stop_arm=stop_arm
        )
    report.ending = result.ending
    report.detail = report.detail if result.detail is None else masker.mask_text(result.detail)[:500]


def _record_reported_usage(report: AgentReport, summary: TranscriptSummary, default_model: str | None) -> None:
    usage_by_model = {name or default_model or "": usage for name, usage in summary.usage.items() if usage.total}
    report.usage = sum(usage_by_model.values(), Usage()) if usage_by_model else None
    report.cost = summary.cost or compute_cost(usage_by_model)
