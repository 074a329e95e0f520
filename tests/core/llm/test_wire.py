"""The wire formats, checked against the official SDKs' requests and types."""

import asyncio
import time
from email.utils import formatdate

import anthropic
import openai
import openai.types.responses
import pytest
from pydantic import ConfigDict, TypeAdapter

from evalfleet.llm.client import ModelClient, parse_retry_after
from evalfleet.llm.wire import DISCARDED, ModelRequest, Sampling, get_wire_format
from evalfleet.records.evidence import Usage
from evalfleet.records.plan import Verifier
from evalfleet.rows.batch import Row
from evalfleet.rows.verifier import build_verifier_request
from tests.support.rows_model import API_KEY, build_completion

SDKS = {
    "openai": (
        lambda env: openai.OpenAI(api_key=API_KEY, base_url=env["OPENAI_BASE_URL"]).chat.completions.create,
        openai.types.chat.completion_create_params.CompletionCreateParamsNonStreaming,
        openai.types.chat.ChatCompletion,
    ),
    "openai-responses": (
        lambda env: openai.OpenAI(api_key=API_KEY, base_url=env["OPENAI_BASE_URL"]).responses.create,
        openai.types.responses.response_create_params.ResponseCreateParamsNonStreaming,
        openai.types.responses.Response,
    ),
    "anthropic": (
        lambda env: anthropic.Anthropic(api_key=API_KEY, base_url=env["ANTHROPIC_BASE_URL"]).messages.create,
        anthropic.types.message_create_params.MessageCreateParamsNonStreaming,
        anthropic.types.Message,
    ),
}


@pytest.mark.parametrize("provider", SDKS)
def test_request_and_reply_match_the_official_sdk(model, monkeypatch, provider):
    create, request_type, reply_type = SDKS[provider]
    for name, value in model.env.items():
        monkeypatch.setenv(name, value)
    model.script = lambda call: "héllo"

    async def send_request():
        client = ModelClient(
            f"{provider}/m",
            get_wire_format(f"{provider}/m").build_settings(Sampling(max_tokens=100, reasoning_effort="low")),
            1000,
        )
        reply = await client.send_request(
            build_verifier_request(Verifier(), "system", Row("1", "in", "out", ""), "out", is_retry=False)
        )
        await client.close()
        return reply

    reply = asyncio.run(send_request())
    assert (reply.text, reply.usage) == ("héllo", Usage(input=60, cache_read=40, output=10))
    client_call = model.calls[0]
    assert reply_type.model_validate(build_completion(client_call, "héllo"), strict=True).model == reply.model

    # Anthropic's SDK uses a later version of the API, which has dropped `temperature`.
    body = {key: value for key, value in client_call.body.items() if (provider, key) != ("anthropic", "temperature")}
    adapter = TypeAdapter(list[request_type], config=ConfigDict(arbitrary_types_allowed=True))
    [validated] = adapter.validate_python([body])
    key = "input" if "input" in body else "messages"
    assert validated | {key: list(validated[key])} == body  # an unknown key, at any depth, is dropped

    create(model.env)(**body)
    sdk_call = model.calls[1]
    assert (client_call.path, body) == (sdk_call.path, sdk_call.body)
    for header in ("authorization", "content-type"):
        assert client_call.headers.get(header) == sdk_call.headers.get(header)
    assert ("anthropic-version" in client_call.headers) == ("anthropic-version" in sdk_call.headers)


def test_retry_after_is_seconds_or_a_date():
    assert [parse_retry_after({"Retry-After": value}) for value in ("2", "-1", "soon", "")] == [2, 0, None, None]
    assert 60 < parse_retry_after({"Retry-After": formatdate(time.time() + 120, usegmt=True)}) <= 120


def parse_chat_reply(finish_reason="stop", **usage):
    choice = {"finish_reason": finish_reason, "message": {"content": "Half of an ans"}}
    return get_wire_format("openai/m").parse_reply({"choices": [choice], "usage": usage})


@pytest.mark.parametrize("finish_reason", ["error", "abort", "insufficient_system_resource"])
def test_reply_aborted_by_the_server_is_rejected(finish_reason):
    with pytest.raises(ValueError, match=finish_reason):
        parse_chat_reply(finish_reason)


@pytest.mark.parametrize(("finish_reason", "ending"), [("content_filter", "refusal"), ("length", "max_tokens")])
def test_filtered_or_truncated_reply_needs_no_message(finish_reason, ending):
    reply = get_wire_format("openai/m").parse_reply({"choices": [{"finish_reason": finish_reason}]})
    assert (reply.text, reply.ending) == ("", ending)


def test_reasoning_tokens_count_as_output_and_zero_usage_is_unknown():
    assert parse_chat_reply(prompt_tokens=100, completion_tokens=10, total_tokens=610).usage == Usage(
        input=100, output=510
    )
    assert parse_chat_reply(prompt_tokens=0, completion_tokens=0, total_tokens=0).usage is None


def test_each_format_separates_its_reasoning_fields():
    message = {"content": "a", "reasoning_content": "r"}
    commentary = {"type": "message", "phase": "commentary", "content": [{"type": "output_text", "text": "r"}]}
    bodies = {
        "openai/m": {"choices": [{"message": message}]},
        "anthropic/m": {"content": [{"type": "thinking", "thinking": "r"}, {"type": "text", "text": "a"}]},
        "openai-responses/m": {
            "output": [commentary, {"type": "message", "content": [{"type": "output_text", "text": "a"}]}]
        },
    }
    for model, body in bodies.items():
        reply = get_wire_format(model).parse_reply(body)
        assert (reply.text, reply.reasoning) == ("a", "r")


@pytest.mark.parametrize(
    ("reason", "ending"),
    [("max_output_tokens", "max_tokens"), ("content_filter", "refusal"), ("reasoning_deadline_exceeded", DISCARDED)],
)
def test_an_incomplete_response_ends_by_its_reason(reason, ending):
    body = {"status": "incomplete", "incomplete_details": {"reason": reason}, "output": []}
    assert get_wire_format("openai-responses/m").parse_reply(body).ending == ending


def test_messages_takes_system_messages_apart_and_always_has_a_user_message():
    wire, system = get_wire_format("anthropic/m"), [{"role": "system", "content": text} for text in "ab"]
    user = {"role": "user", "content": "b"}
    assert wire.build_body(ModelRequest([*system, user | {"name": "x"}])) == {"system": "a\n\nb", "messages": [user]}
    assert wire.build_body(ModelRequest(system)) == {"system": "a", "messages": [user]}
