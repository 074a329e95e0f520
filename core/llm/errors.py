"""Classification of model API errors, and the policy for each kind. Tasks and rows share both."""

import re
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Literal

from evalfleet.records.evidence import TerminationReason

type CallErrorKind = Literal["temporary", "throttled", "row", "run"]


class CallError(Exception):
    """A failed call for a row: `temporary` and `throttled` are retried, `row` is its error, `run` stops the run."""

    def __init__(self, kind: CallErrorKind, message: str, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.kind, self.retry_after = kind, retry_after


class ApiErrorKind(StrEnum):
    UNAVAILABLE = auto()
    RATE_LIMITED = auto()
    AUTHENTICATION = auto()
    QUOTA_EXHAUSTED = auto()
    MODEL_NOT_FOUND = auto()
    MAX_TOKENS_TOO_LARGE = auto()
    BAD_REQUEST = auto()
    CONTEXT_OVERFLOW = auto()
    OUTPUT_TRUNCATED = auto()
    REFUSAL = auto()
    INVALID_INPUT = auto()


@dataclass(frozen=True, kw_only=True)
class ErrorPolicy:
    ending: TerminationReason | None = None
    """The subject caused the error, and is graded with this ending. If None, the result is an error."""
    retry: bool = False
    stop_arm: bool = False
    """Every other call with this key and model would fail too."""


ERROR_POLICIES = {
    ApiErrorKind.UNAVAILABLE: ErrorPolicy(retry=True),
    ApiErrorKind.RATE_LIMITED: ErrorPolicy(retry=True),
    ApiErrorKind.AUTHENTICATION: ErrorPolicy(stop_arm=True),
    ApiErrorKind.QUOTA_EXHAUSTED: ErrorPolicy(stop_arm=True),
    ApiErrorKind.MODEL_NOT_FOUND: ErrorPolicy(stop_arm=True),
    ApiErrorKind.MAX_TOKENS_TOO_LARGE: ErrorPolicy(),
    ApiErrorKind.BAD_REQUEST: ErrorPolicy(),
    ApiErrorKind.CONTEXT_OVERFLOW: ErrorPolicy(ending="context_overflow"),
    ApiErrorKind.OUTPUT_TRUNCATED: ErrorPolicy(ending="max_tokens"),
    ApiErrorKind.REFUSAL: ErrorPolicy(ending="refusal"),
    ApiErrorKind.INVALID_INPUT: ErrorPolicy(ending="exit_code"),
}

_DESCRIPTIONS = {
    ApiErrorKind.UNAVAILABLE: "is unavailable",
    ApiErrorKind.RATE_LIMITED: "is rate limited; set --rpm or wait, then resume the run",
    ApiErrorKind.AUTHENTICATION: "refused the key; check {keys}, then resume the run",
    ApiErrorKind.QUOTA_EXHAUSTED: "reports an exhausted quota; add credit or raise the limit, then resume the run",
    ApiErrorKind.MAX_TOKENS_TOO_LARGE: "cannot fit the output limit in the context window; lower --max-tokens",
}

_STATUS = re.compile(r"(?<![\w.:/,-])[45]\d\d(?![\w/-]|[.,]\d|ms| tokens)")
# Providers send these as 400 or 429. Gemini's daily quota differs from its rate limits only in `quotaId`.
_QUOTA = re.compile(
    r"(?i)insufficient_quota|credit[ _]balance( is too low|_exhausted)|billing_(error|hard_limit|not_active)"
    r"|spend_limit_(reached|exceeded)|organization_usage_limit|reached your [\w ]*API usage limits"
    r"|Quota exceeded\. Check|quotaId\W+\w*(PerDay|Daily)|exhausted your daily quota"
)
_RATE_LIMIT = re.compile(r"(?i)rate[ _-]?limit|tokens per min|too many requests|hit your (\w+ )?limit|RESOURCE_EXHAUST")
# In order of precedence. Some servers send 400 for an invalid key or an unknown model.
_MESSAGE_PATTERNS = {
    ApiErrorKind.CONTEXT_OVERFLOW: r"(prompt|input) is too long|context[ _](window|length|limit|size)|ContextOverflow"
    r"|(input|prompt) token count.*exceeds|request[ _]too[ _]large|'input\[\S+ string too long",
    ApiErrorKind.OUTPUT_TRUNCATED: r"output token maximum|reason: max_output_tokens|MessageOutputLength",
    ApiErrorKind.REFUSAL: r"usage polic|content[ _]?(management )?(filter|policy)|flagged|PROHIBITED_CONTENT"
    r"|invalid_prompt|cyber_policy",
    ApiErrorKind.INVALID_INPUT: r"invalid image|not represent a valid image|could not process image",
    ApiErrorKind.AUTHENTICATION: r"authenticat|unauthorized|api[ _-]?key|/login",
    ApiErrorKind.MODEL_NOT_FOUND: r"(invalid|unknown|not a valid)[ _]model|model[ _](does )?not[ _](found|exist)",
}
_BAD_REQUEST = re.compile(r"(?i)invalid_request|not[ _]?found|does not exist|not supported")
_OUTPUT_LIMIT = re.compile(r"max_(completion_|new_)?tokens|\b[1-9]\d* (in the (completion|output)|output tokens)")


def classify_api_error(status: int | None, message: str) -> ApiErrorKind:
    """Classify an HTTP `status` and its response body, `message`.

    Pass None as `status` for an error event within a stream, or for a CLI's text, which may quote the status.
    """
    code = status or _parse_status(message)
    if status == 402 or _QUOTA.search(message):
        return ApiErrorKind.QUOTA_EXHAUSTED
    # Before the context patterns, since a limit on tokens per minute also reads "request too large".
    if code == 429 or (status in (None, 413) and _RATE_LIMIT.search(message)):
        return ApiErrorKind.RATE_LIMITED
    if code in (401, 402, 403, 407):
        return ApiErrorKind.QUOTA_EXHAUSTED if code == 402 else ApiErrorKind.AUTHENTICATION
    # A number in a CLI's text may be no status, so it overrides only the patterns that give an error.
    is_transient = code is not None and (code < 300 or code in (408, 409) or code >= 499)
    kind = next((kind for kind, pattern in _MESSAGE_PATTERNS.items() if re.search(pattern, message, re.I)), None)
    if is_transient and (status or not kind or not ERROR_POLICIES[kind].ending):
        return ApiErrorKind.UNAVAILABLE
    if kind is ApiErrorKind.CONTEXT_OVERFLOW and _OUTPUT_LIMIT.search(message) and not _is_prompt_too_long(message):
        return ApiErrorKind.MAX_TOKENS_TOO_LARGE
    if kind or code == 413:
        return kind or ApiErrorKind.CONTEXT_OVERFLOW
    if code is None:
        return ApiErrorKind.BAD_REQUEST if _BAD_REQUEST.search(message) else ApiErrorKind.UNAVAILABLE
    return ApiErrorKind.MODEL_NOT_FOUND if code < 400 or code in (404, 405) else ApiErrorKind.BAD_REQUEST


def _parse_status(message: str) -> int | None:
    return int(match[0]) if (match := _STATUS.search(message)) else None


def _is_prompt_too_long(message: str) -> bool:
    """Return whether the token counts in `message` show that the prompt alone fills the context window."""
    window = re.search(r"context length is (\d{1,12})", message)
    parts = set(re.findall(r"\b(\d{1,12}) (in the messages|of \w+ input|input tokens)", message))
    return window is not None and sum(int(count) for count, _ in parts) >= int(window[1])


@dataclass
class ApiError:
    """An API error that an agent's CLI reported or that the gateway observed."""

    message: str
    status: int | None = None
    is_final: bool = True
    """False while the CLI is still retrying."""
    attempt_count: int = 1
    follows_reply: bool = False

    @property
    def has_status(self) -> bool:
        return bool(self.status or _parse_status(self.message))

    @property
    def kind(self) -> ApiErrorKind:
        kind = classify_api_error(self.status, self.message)
        # The output limit fitted in an earlier request, so it is the agent's context that has grown.
        is_overflow = kind is ApiErrorKind.MAX_TOKENS_TOO_LARGE and self.follows_reply
        return ApiErrorKind.CONTEXT_OVERFLOW if is_overflow else kind

    @property
    def policy(self) -> ErrorPolicy:
        return ERROR_POLICIES[self.kind]

    def describe(self, key_names: str) -> str:
        """Complete the sentence "The API ...". `key_names` names the key's variables."""
        detail = " ".join(self.message.split())
        status = f" (HTTP {self.status})" if self.status and str(self.status) not in detail else ""
        return f"{_DESCRIPTIONS.get(self.kind, 'rejected a request').format(keys=key_names)}: {detail}{status}"
