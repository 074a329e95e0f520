"""Transcripts in the agent CLIs' formats, reduced to the keys that are parsed. All record the same session."""

import json

COMMAND = """grep -c "it's" notes.txt"""


def to_jsonl(events):
    return "".join(f"{json.dumps(event)}\n" for event in events)


def build_claude_message(message_id, *blocks, **fields):
    usage = {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 1}
    message = {"id": f"m{message_id}", "model": "claude-sonnet-4-5", "usage": usage}
    return [{"type": "assistant", "message": message | {"content": [block]}, **fields} for block in blocks]


def build_claude_result(cost=0.25, **fields):
    usage = {"claude-sonnet-4-5": {"inputTokens": 120, "cacheReadInputTokens": 80, "outputTokens": 40}}
    totals = {"total_cost_usd": cost, "modelUsage": usage}
    return {"type": "result", "subtype": "success", "is_error": False, "result": "Done.", **totals, **fields}


def build_claude_error(status, message, cost=0.25):
    return build_claude_result(
        cost, is_error=True, terminal_reason="api_error", api_error_status=status, result=message
    )


def _build_opencode_tool(name, arguments, output, code):
    state = {"status": "completed", "input": arguments, "output": output, "metadata": {"exit": code}}
    return {"type": "tool_use", "part": {"tool": name, "callID": name, "state": state}}


_STEP = {"tokens": {"input": 60, "output": 15, "reasoning": 5, "cache": {"read": 40, "write": 0}}, "cost": 0.125}
_CODEX_CALL = {"id": "c", "type": "command_execution", "command": """/bin/bash -lc 'grep -c "it'"'s\\" notes.txt\""""}
TRANSCRIPTS = {
    "claude": [
        {"type": "system", "subtype": "init", "model": "claude-sonnet-4-5", "claude_code_version": "2.1.0"},
        *build_claude_message(
            1,
            {"type": "tool_use", "id": "r", "name": "Read", "input": {"file_path": "notes.txt"}},
            {"type": "tool_use", "id": "c", "name": "Bash", "input": {"command": COMMAND}},
        ),
        {
            "type": "user",
            "message": {"content": [{"type": "tool_result", "tool_use_id": "c", "content": "0", "is_error": True}]},
        },
        *build_claude_message(2, {"type": "text", "text": "Done."}),
        build_claude_result(),
    ],
    "codex": [
        {"type": "item.completed", "item": {"id": "w", "type": "error", "message": "no metadata for this model"}},
        {"type": "error", "message": "Reconnecting... 1/5"},
        {"type": "item.started", "item": _CODEX_CALL},
        {"type": "item.completed", "item": _CODEX_CALL | {"aggregated_output": "0", "status": "failed"}},
        {"type": "item.completed", "item": {"id": "m", "type": "agent_message", "text": "Done."}},
        {"type": "turn.completed", "usage": {"input_tokens": 200, "cached_input_tokens": 80, "output_tokens": 40}},
    ],
    "copilot": [
        {
            "type": "tool.execution_start",
            "data": {"toolCallId": "r", "toolName": "view", "arguments": {"path": "notes.txt"}},
        },
        {
            "type": "tool.execution_start",
            "data": {"toolCallId": "c", "toolName": "bash", "arguments": {"command": COMMAND}},
        },
        {
            "type": "tool.execution_complete",
            "data": {"toolCallId": "c", "success": True, "shellExecution": {"exitCode": 1}, "result": {"content": "0"}},
        },
        {"type": "assistant.message", "data": {"content": "Done."}},
        {"type": "assistant.message", "data": {"content": "A subagent's final message."}, "agentId": "a"},
        {"type": "result", "exitCode": 0},
    ],
    "gemini": [
        {"type": "tool_use", "tool_name": "read_file", "tool_id": "r", "parameters": {"file_path": "notes.txt"}},
        {"type": "tool_use", "tool_name": "run_shell_command", "tool_id": "c", "parameters": {"command": COMMAND}},
        {"type": "tool_result", "tool_id": "c", "status": "error", "output": "0"},
        {"type": "message", "role": "assistant", "content": "Do", "delta": True},
        {"type": "message", "role": "assistant", "content": "ne.", "delta": True},
        {
            "type": "result",
            "status": "success",
            "stats": {"input_tokens": 200, "cached": 80, "output_tokens": 30, "total_tokens": 240},
        },
    ],
    "opencode": [
        _build_opencode_tool("read", {"filePath": "notes.txt"}, "", 0),
        _build_opencode_tool("bash", {"command": COMMAND}, "0", 1),
        {"type": "step_finish", "part": _STEP | {"reason": "tool-calls"}},
        {"type": "text", "part": {"text": "Done."}},
        {"type": "step_finish", "part": _STEP | {"reason": "stop"}},
    ],
}
