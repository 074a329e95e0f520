"""Classification of an agent's termination as a graded ending or an error."""

from dataclasses import dataclass

from evalfleet.llm.errors import ApiError
from evalfleet.records.evidence import AgentReport, TerminationReason
from evalfleet.transcripts.events import TranscriptSummary
from evalfleet.workers.gateway.outcome import Observation


@dataclass(frozen=True)
class Termination:
    ending: TerminationReason
    detail: str | None = None
    """None keeps the process's own detail."""


def classify_termination(
    process: AgentReport, summary: TranscriptSummary, observation: Observation, *, is_retry_aborted: bool = False
) -> Termination | ApiError:
    """Return the ending to grade, or the API error that makes the attempt an error.

    If the gateway saw calls, `observation` decides whether the API failed. If it saw none, `summary` does.
    """
    ending, reported = process.ending, summary.api_error
    if ending == "limit":
        return Termination(ending)
    if observation.refusal == "max_trial_cost":
        return Termination("max_cost", "it spent its --max-trial-cost")
    if observation.call_count:
        has_succeeded = ending == "finished" or (summary.is_done and not reported)
        error = observation.find_api_error(has_succeeded=has_succeeded, seconds=process.seconds)
    else:
        error = reported if reported and _is_decisive(reported, process, summary, is_retry_aborted) else None
    if error and not error.policy.ending:
        return error
    if (error := error or reported) and error.policy.ending:
        return Termination(error.policy.ending, error.message)
    if summary.ending:
        return Termination(summary.ending, summary.detail)
    if observation.is_last_reply_refusal:
        return Termination("refusal")
    if reported and reported.is_final and ending == "finished":  # it was stopped after its result
        return Termination("exit_code", reported.message)
    return Termination("finished", "") if summary.is_done and ending == "timeout" else Termination(ending)


def _is_decisive(error: ApiError, process: AgentReport, summary: TranscriptSummary, is_retry_aborted: bool) -> bool:
    has_given_up = error.is_final or is_retry_aborted or (error.has_status and process.ending == "exit_code")
    # One retried error just before a timeout must not give a slow agent another attempt.
    return has_given_up or error.attempt_count > 1 or not summary.has_replied
