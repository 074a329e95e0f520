import json

import pytest

from evalfleet.llm.errors import ERROR_POLICIES, ApiErrorKind, classify_api_error


def build_body(message, **fields):
    return json.dumps({"error": {"message": message, **fields}})


def build_gemini_quota_body(quota_id):
    message = "You exceeded your current quota, please check your plan and billing details."
    return build_body(message, status="RESOURCE_EXHAUSTED", details=[{"violations": [{"quotaId": quota_id}]}])


WINDOW = "This model's maximum context length is 32768 tokens. However, you requested"
CASES = {
    ApiErrorKind.UNAVAILABLE: [
        (529, "Overloaded"),
        (200, "<html>"),
        (500, "Context size has been exceeded."),
        (None, "stream disconnected, url: https://example.com:443/v1"),
        (None, "status 503: the authentication service is down"),
    ],
    ApiErrorKind.RATE_LIMITED: [
        (None, "exceeded retry limit, last status: 429 Too Many Requests"),
        (429, "too many tokens a minute; reduce the context length"),
        (413, "Request too large for model on tokens per minute (TPM)"),
        (429, build_gemini_quota_body("GenerateRequestsPerMinutePerProjectPerModel")),
        (None, build_body("Resource has been exhausted (e.g. check quota).", status="RESOURCE_EXHAUSTED")),
    ],
    ApiErrorKind.AUTHENTICATION: [
        (None, "unexpected status 401 Unauthorized, url: http://127.0.0.1:500/v1"),
        (None, "Not logged in · Please run /login"),
        (400, build_body("API key not valid.", status="INVALID_ARGUMENT", details=[{"reason": "API_KEY_INVALID"}])),
        (403, "This account violates the usage policy"),
    ],
    ApiErrorKind.QUOTA_EXHAUSTED: [
        (402, ""),
        (400, "Your credit balance is too low"),
        (400, build_body("You have reached your specified API usage limits.", type="invalid_request_error")),
        (400, build_body("You have reached your specified workspace API usage limits.")),
        (429, build_body("", type="rate_limit_error", details={"error_code": "enforced_spend_limit_reached"})),
        (429, build_body("", type="insufficient_quota")),
        (429, build_body("", code="project_spend_limit_exceeded")),
        (429, build_gemini_quota_body("GenerateRequestsPerDayPerProjectPerModel-FreeTier")),
    ],
    ApiErrorKind.MODEL_NOT_FOUND: [(404, "The model `gpt-9` does not exist"), (400, "Model Not Exist"), (307, "")],
    ApiErrorKind.MAX_TOKENS_TOO_LARGE: [
        (400, build_body(f"{WINDOW} about 65544 tokens (8 of text input, 65536 in the output).")),
        (400, build_body(f"{WINDOW} 32700 output tokens and your prompt contains at least 69 input tokens")),
        (400, build_body(f"{WINDOW} 40008 tokens (8 in the messages, 40000 in the completion).")),
    ],
    ApiErrorKind.BAD_REQUEST: [
        (400, build_body("unknown parameter")),
        (None, "invalid_request_error"),
        (400, "invalid schema for billing_address and credit balance"),
    ],
    ApiErrorKind.CONTEXT_OVERFLOW: [
        (413, ""),
        (400, "prompt is too long: 213,401 tokens > 200000 maximum"),
        (None, "Your input exceeds the context window of this model"),
        (400, build_body(f"{WINDOW} 0 output tokens and your prompt contains at least 32769 input tokens")),
        (400, build_body(f"{WINDOW} about 35100 tokens (30000 of text input, 5000 of tool input, 100 in the output)")),
    ],
    ApiErrorKind.OUTPUT_TRUNCATED: [(None, "Claude's response exceeded the 500 output token maximum")],
    ApiErrorKind.REFUSAL: [
        (400, build_body("Output blocked by content filtering policy", type="invalid_request_error")),
        (400, build_body("Invalid request.", type="invalid_request_error", code="invalid_prompt")),
        (400, build_body("", code="cyber_policy")),
        (None, build_body("", code="cyber_policy")),
    ],
    ApiErrorKind.INVALID_INPUT: [(400, "Could not process image")],
}


@pytest.mark.parametrize(("expected", "status", "body"), [(kind, *case) for kind in CASES for case in CASES[kind]])
def test_error_is_classified_by_status_and_body(expected, status, body):
    assert classify_api_error(status, body) is expected


def test_every_kind_has_a_policy_with_at_most_one_decision():
    assert ERROR_POLICIES.keys() == CASES.keys() == set(ApiErrorKind)
    assert all(bool(policy.ending) + policy.retry + policy.stop_arm <= 1 for policy in ERROR_POLICIES.values())
