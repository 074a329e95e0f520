"""The wire formats: OpenAI's Chat Completions and Responses, and Anthropic's Messages."""

from dataclasses import dataclass
from typing import Any

from evalfleet.errors import UsageError
from evalfleet.llm.json_object import JsonObject
from evalfleet.llm.usage import parse_chat_usage, parse_messages_usage, parse_responses_usage
from evalfleet.records.evidence import Usage

Json = dict[str, Any]
DEFAULT_MAX_TOKENS = 8192
DISCARDED = "discarded"
"""The ending of a reply that is billed, but that the API says is not an answer."""
TOKEN_LIMIT_FIELDS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
# The finish reasons with which gateways, vLLM and DeepSeek report a server-side abort.
_ABORT_REASONS = ("error", "abort", "insufficient_system_resource")
_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Request parameters, independent of the wire format."""

    temperature: float = 0
    max_tokens: int | None = None
    reasoning_effort: str | None = None


@dataclass
class ModelRequest:
    messages: list[Json]
    """In the form of Chat Completions."""
    schema: Json | None = None
    """The JSON schema of the reply, for servers with structured output."""
    seed_offset: int = 0


@dataclass
class ModelReply:
    text: str
    ending: str = "finished"
    detail: str = ""
    usage: Usage | None = None
    model: str | None = None
    reasoning: str = ""


class ChatCompletions:
    # `prefix` is that of the variables PREFIX_BASE_URL and PREFIX_API_KEY.
    prefix, default_url, schema_key = "OPENAI", "https://api.openai.com/v1", "response_format"

    def build_settings(self, sampling: Sampling) -> Json:
        # Ollama ignores `max_completion_tokens`. A server that needs it rejects `max_tokens`, and the client switches.
        optional = {"max_tokens": sampling.max_tokens, "reasoning_effort": sampling.reasoning_effort}
        return {"temperature": sampling.temperature, "seed": 1} | {
            key: value for key, value in optional.items() if value
        }

    def build_path(self, base: str) -> str:
        return f"{base}/chat/completions"

    def build_headers(self, key: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {key}"} if key else {}

    def build_body(self, request: ModelRequest) -> Json:
        body: Json = {"messages": request.messages}
        if request.schema:
            json_schema = {"name": "reply", "strict": True, "schema": request.schema}
            body[self.schema_key] = {"type": "json_schema", "json_schema": json_schema}
        return body

    def parse_reply(self, body: Json) -> ModelReply:
        choice = body["choices"][0]
        finish_reason = choice.get("finish_reason")
        if finish_reason in _ABORT_REASONS:
            raise ValueError(finish_reason)
        message = choice.get("message") or {} if finish_reason in ("content_filter", "length") else choice["message"]
        content = message.get("content") or message.get("refusal") or ""
        reply = ModelReply(
            _extract_text(content), model=body.get("model"), usage=parse_chat_usage(JsonObject(body)["usage"])
        )
        reasoning = message.get("reasoning_content") or message.get("reasoning")
        reply.reasoning = reasoning if isinstance(reasoning, str) else _extract_thinking(content)
        if message.get("refusal") or finish_reason == "content_filter":
            reply.ending = "refusal"
        elif finish_reason == "length":
            reply.ending = "max_tokens"
        return reply


class Responses(ChatCompletions):
    schema_key = "text"

    def build_settings(self, sampling: Sampling) -> Json:
        return self.convert_settings(super().build_settings(sampling))

    def convert_settings(self, settings: Json) -> Json:
        """Return the equivalent of the Chat Completions `settings`. This API has no seed."""
        converted = {
            "max_output_tokens" if name in TOKEN_LIMIT_FIELDS else name: value
            for name, value in settings.items()
            if name not in ("seed", "reasoning_effort")
        }
        return converted | ({"reasoning": {"effort": effort}} if (effort := settings.get("reasoning_effort")) else {})

    def build_path(self, base: str) -> str:
        return f"{base}/responses"

    def build_body(self, request: ModelRequest) -> Json:
        # Unlike Chat Completions, this API retains responses by default.
        body: Json = {"input": list(map(_convert_to_response_input, request.messages)), "store": False}
        if request.schema:
            text_format = {"type": "json_schema", "name": "reply", "strict": True, "schema": request.schema}
            body[self.schema_key] = {"format": text_format}
        return body

    def parse_reply(self, body: Json) -> ModelReply:
        if (status := body.get("status") or "completed") not in ("completed", "incomplete"):
            raise ValueError(status)
        answer, reasoning = list[Json](), list[Json]()
        for item in body["output"]:
            if item["type"] == "reasoning" or item.get("phase") == "commentary":
                reasoning += item.get("content") or item.get("summary") or []
            elif item["type"] == "message":
                answer += item["content"]
        reply = ModelReply("".join(part.get("text") or part.get("refusal") or "" for part in answer))
        reply.reasoning = "\n\n".join(part.get("text") or "" for part in reasoning)
        reply.model, reply.usage = body.get("model"), parse_responses_usage(JsonObject(body)["usage"])
        reason = (body.get("incomplete_details") or {}).get("reason")
        if reason == "content_filter" or any(part["type"] == "refusal" for part in answer):
            reply.ending = "refusal"
        elif reason == "max_output_tokens":
            reply.ending = "max_tokens"
        elif status == "incomplete":
            reply.text, reply.ending, reply.detail = "", DISCARDED, f"the response is incomplete: {reason}"
        return reply


class Messages:
    prefix, default_url, schema_key = "ANTHROPIC", "https://api.anthropic.com", "output_config"

    def build_settings(self, sampling: Sampling) -> Json:
        # The API requires a limit. Older models take a temperature, and newer ones reject it by name.
        settings = {"temperature": sampling.temperature, "max_tokens": sampling.max_tokens or DEFAULT_MAX_TOKENS}
        return settings | ({"output_config": {"effort": effort}} if (effort := sampling.reasoning_effort) else {})

    def build_path(self, base: str) -> str:
        return f"{base.removesuffix('/v1')}/v1/messages"

    def build_headers(self, key: str) -> dict[str, str]:
        # The SDK now sends a bearer token; compatible servers may accept only the older header.
        credentials = {"Authorization": f"Bearer {key}", "x-api-key": key} if key else {}
        # The next version, 2026-10-21, takes no temperature for any model.
        return {"anthropic-version": "2023-06-01", **credentials}

    def build_body(self, request: ModelRequest) -> Json:
        system = [_extract_text(item["content"] or "") for item in request.messages if item["role"] in _SYSTEM_ROLES]
        turns = [item for item in request.messages if item["role"] not in _SYSTEM_ROLES]
        # The API requires a user message, and some data sets put the question in a system message.
        turns = turns or [{"role": "user", "content": system.pop()}]
        body: Json = {"messages": [{"role": item["role"], "content": item["content"]} for item in turns]}
        if system:
            body["system"] = "\n\n".join(system)
        if request.schema:
            body[self.schema_key] = {"format": {"type": "json_schema", "schema": request.schema}}
        return body

    def parse_reply(self, body: Json) -> ModelReply:
        endings = {"refusal": "refusal", "max_tokens": "max_tokens", "model_context_window_exceeded": "max_tokens"}
        stop_reason = body.get("stop_reason", "")
        reply = ModelReply(_extract_text(body["content"]), endings.get(stop_reason, "finished"))
        reply.model, reply.reasoning = body.get("model"), _extract_thinking(body["content"])
        if stop_reason in ("schema_enforcement_failed", "pause_turn"):
            reply.text, reply.ending, reply.detail = "", DISCARDED, f"the reply ended in {stop_reason}"
        reply.usage = parse_messages_usage(JsonObject(body)["usage"])
        return reply


def _extract_text(content: str | list[Json]) -> str:
    return content if isinstance(content, str) else "".join(part["text"] for part in content if part["type"] == "text")


def _extract_thinking(content: str | list[Json]) -> str:
    blocks = [] if isinstance(content, str) else [part for part in content if part["type"] == "thinking"]
    return "\n\n".join(_extract_text(block.get("thinking") or "") for block in blocks)


def _convert_to_response_input(message: Json) -> Json:
    content = message["content"] or ""
    if isinstance(content, list) and all(isinstance(part, dict) and part.get("type") == "text" for part in content):
        content = _extract_text(content)
    return {"role": message["role"], "content": content}


type WireFormat = ChatCompletions | Messages
CHAT_COMPLETIONS, RESPONSES = ChatCompletions(), Responses()
_WIRE_FORMATS: dict[str, WireFormat] = {
    "openai": CHAT_COMPLETIONS,
    "openai-responses": RESPONSES,
    "anthropic": Messages(),
}


def get_wire_format(model: str) -> WireFormat:
    provider, _, name = model.partition("/")
    if provider not in _WIRE_FORMATS or not name:
        raise UsageError(
            f"'{model}' is not a valid model name; use openai/NAME, openai-responses/NAME or anthropic/NAME. "
            "With OPENAI_BASE_URL, openai/NAME reaches any compatible server."
        )
    return _WIRE_FORMATS[provider]
