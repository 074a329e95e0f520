"""Parsing of a live transcript, and the decision to stop the agent."""

import time
from collections import deque

from evalfleet.errors import HarnessError
from evalfleet.llm.errors import ApiError, ApiErrorKind
from evalfleet.records.evidence import AgentReport
from evalfleet.transcripts import create_reader
from evalfleet.workers.agents.mcp import McpServers
from evalfleet.workers.gateway.session import Gateway

# How long a CLI may retry an API that it does not reach through the gateway: before the first reply, and after it.
INITIAL_RETRY_TIMEOUT_SECONDS, ACTIVE_RETRY_TIMEOUT_SECONDS = 20.0, 300.0


class AgentError(HarnessError):
    """An error after the agent started. `report` holds what it spent."""

    def __init__(self, message: str, report: AgentReport, **flags: bool) -> None:
        super().__init__(message, **flags)
        self.report = report


class TranscriptMonitor:
    def __init__(self, transcript_format: str, gateway: Gateway | None, mcp: McpServers | None = None) -> None:
        self.format, self._reader = transcript_format, create_reader(transcript_format)
        self.summary, self.gateway, self._mcp = self._reader.summary, gateway, mcp or McpServers()
        self._done_since: float | None = None
        self._error_since: float | None = None
        self._last_error: ApiError | None = None
        self.is_retry_aborted = False

    def feed_stdout(self, chunk: bytes) -> bytes:
        """Parse `chunk`, and return what it adds to the transcript."""
        return self._feed(self._reader.transcribe_stdout(chunk))

    def feed_stderr(self, chunk: bytes) -> bytes:
        return self._feed(self._reader.transcribe_stderr(chunk))

    def _feed(self, chunk: bytes) -> bytes:
        for event in self._reader.feed(chunk):
            if event.kind != "error":
                self._done_since = self._error_since = None
        return chunk

    def find_mcp_failures(self) -> list[str]:
        return [] if self.summary.mcp_statuses is None else self._mcp.find_failures(self.summary.mcp_statuses)

    def should_stop(self) -> bool:
        if self.find_mcp_failures() or (self.gateway and self.gateway.should_stop):
            return True
        is_observed = self.gateway and self.gateway.observation.call_count
        now, error = time.monotonic(), None if is_observed else self.summary.api_error
        self._done_since = (self._done_since or now) if self.summary.is_done else None
        self._error_since = (self._error_since or now) if error else None
        if self._done_since:
            return now - self._done_since > self._reader.grace_seconds
        # Only a new error stops the agent: silence may be a successful retry whose model is still reasoning.
        if error and error != self._last_error and self._error_since and not error.policy.ending:
            timeout = ACTIVE_RETRY_TIMEOUT_SECONDS if self.summary.has_replied else INITIAL_RETRY_TIMEOUT_SECONDS
            is_key_unusable = error.kind in (ApiErrorKind.AUTHENTICATION, ApiErrorKind.QUOTA_EXHAUSTED)
            is_permanent = is_key_unusable and not error.is_final and error.attempt_count > 1
            self._last_error, self.is_retry_aborted = error, is_permanent or now - self._error_since > timeout
        return self.is_retry_aborted

    def close(self, exit_code: int | None, stderr: str) -> None:
        deque(self._reader.close(), maxlen=0)
        if exit_code is not None:
            self._reader.read_exit(exit_code, stderr)
