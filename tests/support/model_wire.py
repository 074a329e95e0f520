"""The streamed replies of four model APIs. Every reply has the same usage, in each API's own fields."""

import json

UNCACHED, CACHED, OUTPUT, THINKING = 60, 40, 20, 5
"""THINKING is part of OUTPUT."""


class Messages:
    terminator = ""

    def count_tool_results(self, body):
        blocks = (block for message in body["messages"] for block in message["content"])
        return sum(isinstance(block, dict) and block["type"] == "tool_result" for block in blocks)

    def build_shell_call(self, command, background):
        return "Bash", {"command": command, "run_in_background": background}

    def build_events(self, reply_id, model, text, call):
        usage = {"input_tokens": UNCACHED, "cache_read_input_tokens": CACHED, "output_tokens": 1}
        message = {"id": f"msg_{reply_id}", "type": "message", "role": "assistant", "model": model, "content": []}
        blocks = [({"type": "text", "text": ""}, {"type": "text_delta", "text": text})]
        if call:
            start = {"type": "tool_use", "id": f"toolu_{reply_id}", "name": call.name, "input": {}}
            blocks.append((start, {"type": "input_json_delta", "partial_json": json.dumps(call.arguments)}))
        events = [{"type": "message_start", "message": message | {"usage": usage}}]
        for index, (start, delta) in enumerate(blocks):
            events.append({"type": "content_block_start", "index": index, "content_block": start})
            events.append({"type": "content_block_delta", "index": index, "delta": delta})
            events.append({"type": "content_block_stop", "index": index})
        stop = {"stop_reason": "tool_use" if call else "end_turn"}
        events.append({"type": "message_delta", "delta": stop, "usage": {"output_tokens": OUTPUT}})
        return [*events, {"type": "message_stop"}]


class Responses:
    terminator = ""

    def count_tool_results(self, body):
        return sum(item.get("type") == "function_call_output" for item in body["input"])

    def build_shell_call(self, command, background):
        return "exec_command", {"cmd": command, "yield_time_ms": 250 if background else 30_000}

    def build_events(self, reply_id, model, text, call):
        content = [{"type": "output_text", "text": text}]
        items = [{"type": "message", "id": f"msg_{reply_id}", "role": "assistant", "content": content}]
        if call:
            arguments = json.dumps(call.arguments)
            item = {"type": "function_call", "call_id": reply_id, "name": call.name, "arguments": arguments}
            items.append(item | {"namespace": call.namespace})
        usage = {"input_tokens": UNCACHED + CACHED, "output_tokens": OUTPUT, "total_tokens": UNCACHED + CACHED + OUTPUT}
        usage["input_tokens_details"] = {"cached_tokens": CACHED}
        usage["output_tokens_details"] = {"reasoning_tokens": THINKING}
        return [
            {"type": "response.created", "response": {"id": reply_id}},
            *({"type": "response.output_item.done", "item": item} for item in items),
            {"type": "response.completed", "response": {"id": reply_id, "usage": usage}},
        ]


class ChatCompletions:
    terminator = "data: [DONE]\n\n"

    def count_tool_results(self, body):
        return sum(message["role"] == "tool" for message in body["messages"])

    def build_shell_call(self, command, background):
        return "bash", {"command": command, "description": "run", **({"mode": "async"} if background else {})}

    def build_events(self, reply_id, model, text, call):
        delta = {"role": "assistant", "content": text}
        if call:
            function = {"name": call.name, "arguments": json.dumps(call.arguments)}
            delta["tool_calls"] = [{"index": 0, "id": reply_id, "type": "function", "function": function}]
        usage = {
            "prompt_tokens": UNCACHED + CACHED,
            "completion_tokens": OUTPUT,
            "total_tokens": UNCACHED + CACHED + OUTPUT,
        }
        usage["prompt_tokens_details"] = {"cached_tokens": CACHED}
        usage["completion_tokens_details"] = {"reasoning_tokens": THINKING}
        chunk = {"id": reply_id, "object": "chat.completion.chunk", "created": 1, "model": model}
        stop = {"index": 0, "delta": {}, "finish_reason": "tool_calls" if call else "stop"}
        return [chunk | {"choices": [{"index": 0, "delta": delta}]}, chunk | {"choices": [stop], "usage": usage}]


class GenerateContent:
    terminator = ""

    def count_tool_results(self, body):
        return sum("functionResponse" in part for content in body["contents"] for part in content["parts"])

    def build_shell_call(self, command, background):
        return "run_shell_command", {"command": command, "is_background": background}

    def build_events(self, reply_id, model, text, call):
        parts = [{"text": text}, *([{"functionCall": {"name": call.name, "args": call.arguments}}] if call else [])]
        usage = {"promptTokenCount": UNCACHED + CACHED, "cachedContentTokenCount": CACHED}
        usage |= {"candidatesTokenCount": OUTPUT - THINKING, "thoughtsTokenCount": THINKING}
        usage["totalTokenCount"] = UNCACHED + CACHED + OUTPUT
        candidate = {"content": {"role": "model", "parts": parts}, "finishReason": "STOP"}
        return [{"candidates": [candidate], "usageMetadata": usage}]


def get_wire_format(path):
    formats = {"/messages": Messages, "/responses": Responses, "/chat/completions": ChatCompletions}
    formats[":streamGenerateContent"] = GenerateContent
    return next((wire() for suffix, wire in formats.items() if path.partition("?")[0].endswith(suffix)), None)
