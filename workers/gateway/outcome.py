"""What the gateway observed of an attempt's calls, and whether that makes the attempt an error."""

import time
from dataclasses import dataclass, field

from evalfleet.llm.errors import ApiError, ApiErrorKind
from evalfleet.workers.gateway.meter import Refusal

# A CLI retries a rejected request for minutes, and some probe with a request that may fail.
_MAX_INITIAL_REJECTIONS = 4
# A shorter silence may be the model's reasoning. A stream has pings or summaries in between.
_MIN_SILENCE_SECONDS, _MIN_STREAM_SILENCE_SECONDS = 600, 120


@dataclass
class Silence:
    """A call that ended, by its caller's choice or with the attempt, while the server was sending nothing."""

    host: str
    seconds: float
    is_streaming: bool


@dataclass
class Observation:
    call_count: int = 0
    """Calls with the worker's key, or to a server that needs none. The agent's own credentials prove nothing."""
    has_reply: bool = False
    is_last_reply_refusal: bool = False
    last_error: ApiError | None = None
    """The latest error that a caller received, unless a reply has followed it."""
    fatal_error: ApiError | None = None
    """An error that no later call of this attempt can overcome."""
    silence: Silence | None = None
    refusal: Refusal | None = None
    refusal_time: float = 0
    misuse: str | None = None
    """Why a request could not be forwarded."""
    missing_keys: list[str] = field(default_factory=list)
    """The variables of a route that was called although it is not granted."""
    outage_start: float | None = None
    _rejection_count: int = 0

    def record_reply(self, *, is_refusal: bool) -> None:
        self.has_reply, self.is_last_reply_refusal = True, is_refusal
        self.last_error = self.silence = self.outage_start = None

    def record_error(self, error: ApiError, *, is_exhausted: bool = False) -> None:
        """`is_exhausted` means that the gateway has retried the call for as long as it may."""
        self.last_error, self.silence = error, None
        self._rejection_count += 1
        is_key_unusable = error.status == 401 or error.kind is ApiErrorKind.QUOTA_EXHAUSTED
        is_hopeless = not self.has_reply and self._rejection_count >= _MAX_INITIAL_REJECTIONS and error.policy.stop_arm
        if is_exhausted or is_key_unusable or is_hopeless:
            self.fatal_error = self.fatal_error or error

    def record_silence(self, silence: Silence) -> None:
        silence.seconds += self.silence.seconds if self.silence else 0  # a client may time out and retry
        self.silence = silence

    def record_refusal(self, refusal: Refusal) -> None:
        if self.refusal is None:
            self.refusal_time, self.refusal = time.monotonic(), refusal

    def find_api_error(self, *, has_succeeded: bool, seconds: float) -> ApiError | None:
        """Return the error that ended a program that ran for `seconds`. Its policy says whether it is graded."""
        if self.fatal_error:
            return self.fatal_error
        # Once the key and the model have worked, a rejection is due to what the program sent.
        if (error := self.last_error) and (error.policy.retry or error.policy.ending or not self.has_reply):
            return error
        if (silence := self.silence) and not (has_succeeded and self.has_reply):
            limit = _MIN_STREAM_SILENCE_SECONDS if silence.is_streaming else _MIN_SILENCE_SECONDS
            if silence.seconds >= min(limit, seconds / 2) or not (self.has_reply or silence.is_streaming):
                return ApiError(f"{silence.host} accepted a request, then sent nothing for {silence.seconds:.1f}s", 504)
        return None
