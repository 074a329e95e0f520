"""The four model APIs: how a reply is assembled from its events, and where a request holds tool results."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from evalfleet.llm.json_object import JsonObject
from evalfleet.llm.usage import parse_chat_usage, parse_gemini_usage, parse_messages_usage, parse_responses_usage
from evalfleet.records.evidence import Usage

# Together these bound the memory for a stream of any length.
_MAX_CONTENT_LENGTH, _MAX_BLOCKS = 1 << 21, 1000
_GEMINI_REFUSALS = ("SAFETY", "PROHIBITED_CONTENT", "BLOCKLIST", "SPII", "RECITATION")

type BlockKind = Literal["message", "thinking", "tool_call"]


@dataclass
class Block:
    kind: BlockKind
    parts: list[str] = field(default_factory=list)
    """The text, or a tool call's arguments as JSON."""
    tool: str = ""
    call_id: str = ""


class ToolResult(NamedTuple):
    call_id: str
    """The tool's name, in an API whose calls need no id."""
    output: str
    failed: bool = False


class Reply:
    """The reply of an endpoint that generates no message, such as embeddings, and the base class of the others."""

    is_generation = False

    def __init__(self) -> None:
        self.model, self.error = "", ""
        self.usage: Usage | None = None
        self.long_cache_writes = 0
        """The part of `usage.cache_write` that is cached for an hour, at a higher price."""
        self.cost: float | None = None
        """As billed, if the server reports it, as OpenRouter does."""
        self.has_stopped = self.is_refusal = self.is_complete = False
        """The model has stopped generating; it refused; no further event will follow."""
        self.blocks: dict[object, Block] = {}
        self._content_length = 0

    def read_event(self, event: JsonObject) -> None:
        """Read an event of a stream, or a whole response."""
        if event.raw.get("error") or event.get_str("type") == "error":
            self.error = str(event)
        self._read_content(event)

    def _read_content(self, event: JsonObject) -> None:
        self._read_metadata(event.get_str("model"), parse_chat_usage(event["usage"]), event["usage"])

    @staticmethod
    def iter_tool_results(request: JsonObject) -> Iterator[ToolResult]:
        return iter(())

    def _read_metadata(self, model: str, usage: Usage | None, raw_usage: JsonObject) -> None:
        self.model, self.usage = model or self.model, usage or self.usage
        self.cost = raw_usage.get_number("cost") or self.cost

    def _append(self, key: object, kind: BlockKind, text: str, tool: str = "", call_id: str = "") -> None:
        if (text or tool) and self._content_length < _MAX_CONTENT_LENGTH and len(self.blocks) < _MAX_BLOCKS:
            self._content_length += len(text) + 1
            self.blocks.setdefault(key, Block(kind, tool=tool, call_id=call_id)).parts.append(text)


def _extract_text(item: JsonObject, key: str) -> str:
    return item.get_str(key) or "\n".join(part.get_str("text") for part in item.get_list(key))


class MessagesReply(Reply):
    is_generation = True

    def __init__(self) -> None:
        super().__init__()
        self._counts: dict[str, float] = {}

    def _read_content(self, event: JsonObject) -> None:
        message, delta, index = event["message"] or event, event["delta"], event.get_int("index")
        if usage := message["usage"]:  # each count is cumulative, and a later event may omit it
            self._counts |= {name: count for name in usage.raw if (count := usage.get_number(name))}
            self.long_cache_writes = (
                usage["cache_creation"].get_int("ephemeral_1h_input_tokens") or self.long_cache_writes
            )
        counts = JsonObject(self._counts)
        self._read_metadata(message.get_str("model"), parse_messages_usage(counts) if usage else None, counts)
        for block_index, block in [*enumerate(message.get_list("content")), (index, event["content_block"] or delta)]:
            self._append(block_index, "message", block.get_str("text"))
            self._append(block_index, "thinking", block.get_str("thinking"))
            arguments = str(block["input"]) if block["input"] else block.get_str("partial_json")
            self._append(block_index, "tool_call", arguments, block.get_str("name"), block.get_str("id"))
        if reason := message.get_str("stop_reason") or delta.get_str("stop_reason"):
            self.has_stopped, self.is_refusal = True, reason == "refusal"
        self.is_complete = event.get_str("type") == "message_stop"
        self.has_stopped |= self.is_complete

    @staticmethod
    def iter_tool_results(request: JsonObject) -> Iterator[ToolResult]:
        for message in request.get_list("messages"):
            for block in message.get_list("content"):
                if call_id := block.get_str("tool_use_id"):
                    yield ToolResult(call_id, _extract_text(block, "content"), block.get_bool("is_error"))


class ChatReply(Reply):
    is_generation = True

    def _read_content(self, event: JsonObject) -> None:
        super()._read_content(event)
        for choice in (choice for choice in event.get_list("choices") if not choice.get_int("index")):
            message = choice["delta"] or choice["message"] or choice
            self._append("thinking", "thinking", message.get_str("reasoning_content", "reasoning"))
            self._append("message", "message", message.get_str("content", "refusal", "text"))
            for position, call in enumerate(message.get_list("tool_calls")):
                function, index = call["function"], call.get_int("index") if "index" in call.raw else position
                self._append(
                    index, "tool_call", function.get_str("arguments"), function.get_str("name"), call.get_str("id")
                )
            reason = choice.get_str("finish_reason")
            self.has_stopped |= bool(reason)
            self.is_refusal |= reason == "content_filter" or bool(message.get_str("refusal"))
            if reason == "error":
                self.error = self.error or str(choice)

    @staticmethod
    def iter_tool_results(request: JsonObject) -> Iterator[ToolResult]:
        for message in request.get_list("messages"):
            if message.get_str("role") == "tool":
                yield ToolResult(message.get_str("tool_call_id"), _extract_text(message, "content"))


class ResponsesReply(Reply):
    is_generation = True

    def _read_content(self, event: JsonObject) -> None:
        response, kind = event["response"] or event, event.get_str("type")
        self._read_metadata(response.get_str("model"), parse_responses_usage(response["usage"]), response["usage"])
        if response["error"]:
            self.error = str(response["error"])
        if kind == "response.output_item.done":
            self._read_item(event["item"])
        for item in () if self.blocks else response.get_list("output"):
            self._read_item(item)
        self.is_complete = kind in ("response.completed", "response.incomplete", "response.failed")
        self.has_stopped |= self.is_complete
        self.is_refusal |= response["incomplete_details"].get_str("reason") == "content_filter"

    def _read_item(self, item: JsonObject) -> None:
        key, kind = len(self.blocks), item.get_str("type")
        if call_id := item.get_str("call_id"):
            arguments = item.get_str("arguments") or str(item["action"] or JsonObject({"input": item.get_str("input")}))
            self._append(key, "tool_call", arguments, item.get_str("name") or kind, call_id)
        elif kind == "reasoning":
            self._append(key, "thinking", _extract_text(item, "summary") or _extract_text(item, "content"))
        else:
            self._append(key, "message", _extract_text(item, "content"))

    @staticmethod
    def iter_tool_results(request: JsonObject) -> Iterator[ToolResult]:
        for item in request.get_list("input"):
            if item.get_str("type").endswith("_output"):
                yield ToolResult(item.get_str("call_id"), _extract_text(item, "output"))


class GeminiReply(Reply):
    is_generation = True

    def _read_content(self, event: JsonObject) -> None:
        self._read_metadata(event.get_str("modelVersion"), parse_gemini_usage(event["usageMetadata"]), JsonObject(None))
        reason = event["promptFeedback"].get_str("blockReason") and "SAFETY"
        for candidate in event.get_list("candidates")[:1]:
            reason = candidate.get_str("finishReason")
            for part in candidate["content"].get_list("parts"):
                kind: BlockKind = "thinking" if part.get_bool("thought") else "message"
                self._append(kind, kind, part.get_str("text"))
                if call := part["functionCall"]:
                    self._append(len(self.blocks), "tool_call", str(call["args"]), *[call.get_str("name")] * 2)
        self.has_stopped |= bool(reason)
        self.is_refusal |= reason in _GEMINI_REFUSALS

    @staticmethod
    def iter_tool_results(request: JsonObject) -> Iterator[ToolResult]:
        for content in request.get_list("contents")[-1:]:  # earlier results would match the same names
            for result in filter(None, (part["functionResponse"] for part in content.get_list("parts"))):
                response = result["response"]
                output = response.get_str("output", "error") or str(response)
                yield ToolResult(result.get_str("name"), output, "error" in response.raw)


def create_reply(path: str) -> Reply:
    """Return an empty reply for the inference endpoint at `path`."""
    suffixes: dict[str, type[Reply]] = {
        "/messages": MessagesReply,
        "/completions": ChatReply,
        "/responses": ResponsesReply,
    }
    suffixes |= {"/responses/compact": ResponsesReply, "enerateContent": GeminiReply}
    return next((reply_type for suffix, reply_type in suffixes.items() if path.endswith(suffix)), Reply)()


def request_stream_usage(request: JsonObject, reply: Reply) -> bytes | None:
    """Return a body that asks for usage if `request` is a Chat Completions stream that would have none."""
    options = request["stream_options"]
    if not isinstance(reply, ChatReply) or not request.get_bool("stream") or options.get_bool("include_usage"):
        return None
    return json.dumps(request.raw | {"stream_options": options.raw | {"include_usage": True}}).encode()
