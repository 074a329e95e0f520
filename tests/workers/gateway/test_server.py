"""The gateway in this process, between an HTTP client and a scripted server."""

import http.client
import itertools
import json
import threading
import time
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest
from hypothesis import given
from hypothesis import strategies as st

from evalfleet.llm.errors import ApiErrorKind
from evalfleet.records.evidence import Usage
from evalfleet.records.model_calls import read_model_calls
from evalfleet.transcripts import read_events
from evalfleet.workers.gateway.apis import create_reply
from evalfleet.workers.gateway.meter import MeterOptions
from evalfleet.workers.gateway.routes import build_routing
from evalfleet.workers.gateway.session import Gateway
from evalfleet.workers.gateway.streams import EventReader, KeyFilter
from evalfleet.workers.runtime.run_limits import FileState, RunLimits
from tests.support import model_wire
from tests.support.model_server import KEY, ErrorStep, ModelServer, ShellStep, TextStep
from tests.support.web import LoopbackServer, RecordingServer

USAGE = Usage(input=model_wire.UNCACHED, output=model_wire.OUTPUT, cache_read=model_wire.CACHED)
CHAT, GEMINI = "/v1/chat/completions", "/v1beta/models/gemini-2.5-pro:streamGenerateContent?alt=sse"
EMPTY_BODY = {"model": "gpt-4.1", "messages": [], "input": [], "contents": []}


class Client:
    def __init__(self, gateway, directory):
        self.gateway, self.directory, variables = gateway, directory, gateway.open_local_urls()
        self.host, self.placeholder = urlsplit(variables["OPENAI_BASE_URL"]).netloc, variables["OPENAI_API_KEY"]

    def send(self, path=CHAT, body=EMPTY_BODY, headers=None, method="POST"):
        connection = http.client.HTTPConnection(self.host, timeout=30)
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        connection.request(method, path, data, headers or {"Authorization": f"Bearer {self.placeholder}"})
        return connection.getresponse()

    def list_calls(self):
        self.gateway.close()
        return list(read_model_calls(self.directory / "calls"))


@pytest.fixture
def connect(tmp_path):
    def create_client(server, retry_timeout=300, rpm=None, **options):
        stack.enter_context(server)
        limits = RunLimits(SimpleNamespace(max_cost=None, rpm=rpm), FileState(tmp_path / "state"), float)
        context = SimpleNamespace(machine=SimpleNamespace(settings=SimpleNamespace(model_retry_timeout=retry_timeout)))
        routing = build_routing({"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"{server.url}/v1"})
        meter = MeterOptions(limits=limits, log_path=tmp_path / "calls", max_log_bytes=1 << 20, **options)
        return Client(stack.enter_context(Gateway(context, routing, meter, tmp_path / "conversation")), tmp_path)

    with ExitStack() as stack:
        yield create_client


def create_server(respond):
    """`respond` takes the handler and the request's body."""

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_POST(self):
            respond(self, self.rfile.read(int(self.headers["Content-Length"])))

    return LoopbackServer(Handler)


def start_stream(handler):
    handler.send_response(200)
    handler.send_header("Content-Type", "text/event-stream")
    handler.end_headers()


def encode_event(**event):
    return f"data: {json.dumps(event)}\n\n".encode()


RESULT_REQUESTS = {
    "/v1/messages": {"messages": [{"content": [{"type": "tool_result", "tool_use_id": "toolu_r1", "content": "ok"}]}]},
    CHAT: {"messages": [{"role": "tool", "tool_call_id": "r1", "content": "ok"}]},
    "/v1/responses": {"input": [{"type": "function_call_output", "call_id": "r1", "output": "ok"}]},
    GEMINI: {
        "contents": [{"parts": [{"functionResponse": {"name": "run_shell_command", "response": {"output": "ok"}}}]}]
    },
}


@pytest.mark.parametrize("path", RESULT_REQUESTS)
def test_a_stream_is_metered_and_its_conversation_is_recorded(connect, path):
    client = connect(server := ModelServer([ShellStep("ls"), TextStep("Done.")]))
    for body in EMPTY_BODY, EMPTY_BODY | RESULT_REQUESTS[path]:
        assert b"data: " in client.send(path, body).read()
    assert [(call.status, call.model, call.usage) for call in client.list_calls()] == [(200, "gpt-4.1", USAGE)] * 2
    assert client.gateway.meter.totals.cost == pytest.approx(2 * (60 * 2 + 40 * 0.5 + 20 * 8) / 1e6)
    events = list(read_events(client.directory / "conversation", "gateway"))
    assert [event.command or event.text for event in events] == ["Working.", "ls", "ok", "Done."]
    assert (events[1].call_id, server.keys) == (events[2].call_id, {KEY})


DOCUMENTS = {
    "/v1/messages": {
        "content": [{"type": "text", "text": "Hi."}],
        "usage": {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 20},
    },
    CHAT: {
        "choices": [{"message": {"content": "Hi."}}],
        "usage": {"prompt_tokens": 100, "completion_tokens": 20, "prompt_tokens_details": {"cached_tokens": 40}},
    },
    "/v1/responses": {
        "error": None,
        "output": [{"type": "message", "content": [{"text": "Hi."}]}],
        "usage": {"input_tokens": 100, "output_tokens": 20, "input_tokens_details": {"cached_tokens": 40}},
    },
    "/v1beta/models/m:generateContent": {
        "candidates": [{"content": {"parts": [{"text": "Hi."}]}}],
        "usageMetadata": {"promptTokenCount": 100, "cachedContentTokenCount": 40, "candidatesTokenCount": 20},
    },
}


@pytest.mark.parametrize("path", DOCUMENTS)
def test_a_whole_response_is_metered_and_unchanged(connect, path):
    document = json.dumps(DOCUMENTS[path] | {"model": "other", "modelVersion": "other"}, indent=3).encode()
    client = connect(RecordingServer())  # it echoes the body
    assert client.send(path, document).read() == document
    assert [(call.model, call.usage, call.cost) for call in client.list_calls()] == [("other", USAGE, None)]
    assert [event.text for event in read_events(client.directory / "conversation", "gateway")] == ["Hi."]


def test_a_stream_is_unbuffered_and_usage_that_the_client_did_not_request_is_hidden(connect):
    received, bodies = threading.Event(), []
    first, last = encode_event(choices=[{"delta": {"content": "a"}}]), encode_event(choices=[{"finish_reason": "stop"}])

    def respond(handler, body):
        bodies.append(json.loads(body))
        start_stream(handler)
        handler.wfile.write(first)
        assert received.wait(30)
        handler.wfile.write(last + encode_event(choices=[], usage={"prompt_tokens": 7}) + b"data: [DONE]\n\n")

    client = connect(create_server(respond))
    response = client.send(body={"stream": True})
    assert response.read(len(first)) == first
    received.set()
    assert response.read() == last + b"data: [DONE]\n\n"
    assert bodies == [{"stream": True, "stream_options": {"include_usage": True}}]
    assert client.list_calls()[0].usage == Usage(input=7)


def test_a_stream_that_its_client_abandons_is_still_metered(connect):
    abandoned = threading.Event()

    def respond(handler, body):
        start_stream(handler)
        assert abandoned.wait(30)
        handler.wfile.write(encode_event(choices=[{"finish_reason": "stop"}], usage={"prompt_tokens": 7}))

    client = connect(create_server(respond))
    client.send().close()
    abandoned.set()
    assert client.list_calls()[0].usage == Usage(input=7)


@pytest.mark.parametrize("content", [b"", encode_event(type="error", error={"type": "overloaded_error"})])
def test_a_stream_that_fails_midway_is_an_outage(connect, content):
    client = connect(create_server(lambda handler, body: (start_stream(handler), handler.wfile.write(content))))
    assert client.send("/v1/messages").read() == content
    client.gateway.close()
    assert client.gateway.observation.find_api_error(has_succeeded=True, seconds=1).kind is ApiErrorKind.UNAVAILABLE


@pytest.mark.parametrize(
    ("method", "path"),
    [
        ("GET", "/v1/models"),
        ("POST", "/v1/files"),
        ("POST", "/v1/organization/admin_api_keys"),
        ("GET", CHAT),
        ("POST", f"{CHAT}/../../files"),
        ("POST", "/v1/files?/v1/messages"),
        ("POST", "/other/v1/messages"),
    ],
)
def test_only_an_inference_endpoint_gets_the_key(connect, method, path):
    client = connect(server := RecordingServer("no", 401))
    assert client.send(path, method=method).status == 404
    assert KEY not in str([(line, headers.items()) for line, headers in server.requests])
    assert len(server.requests) == 1 and not client.gateway.should_stop


def test_the_key_replaces_a_placeholder_only_where_it_authenticates(connect):
    client = connect(server := RecordingServer())
    headers = {"x-goog-api-key": client.placeholder, "X-Echo": client.placeholder, "Authorization": "Bearer other"}
    echo = client.send(f"{GEMINI}&key={client.placeholder}", client.placeholder.encode(), headers).read()
    ((line, received),) = server.requests
    assert f"key={KEY}" in line and echo.decode() == client.placeholder
    assert [received[name] for name in headers] == [KEY, client.placeholder, None]


@pytest.mark.parametrize("status", [200, 400])
def test_a_key_that_the_server_echoes_is_masked(connect, status):
    client = connect(RecordingServer(f"your key is {KEY}", status))
    assert client.send().read() == b"your key is " + b"*" * len(KEY)
    assert KEY not in str(client.list_calls())


def test_a_redirect_is_not_followed(connect):
    with RecordingServer() as target:
        client = connect(ModelServer([ErrorStep(307, headers={"Location": target.url + CHAT})]))
        assert (client.send().status, target.requests) == (307, [])


def test_a_placeholder_of_another_attempt_is_refused(connect):
    earlier, client = connect(ModelServer([])), connect(server := ModelServer([]))
    assert client.send(headers={"x-api-key": earlier.placeholder}).status == 401
    assert server.requests == []


def test_a_rejection_of_the_agents_own_key_proves_nothing(connect):
    client = connect(ModelServer([ErrorStep(401)]))
    assert client.send(headers={"x-api-key": "invented"}).status == 401
    assert (client.gateway.observation.call_count, client.gateway.should_stop) == (0, False)
    assert (client.send().status, client.gateway.should_stop) == (401, True)


def test_an_outage_is_retried_after_the_delay_that_the_server_asks_for(connect):
    steps, times = iter([ErrorStep(429, headers={"Retry-After": "0.4"}), ErrorStep(529), TextStep("Hi.")]), []
    client = connect(ModelServer(lambda body, index: times.append(time.monotonic()) or next(steps)), retry_timeout=100)
    assert b"Hi." in client.send().read()
    (call,) = client.list_calls()
    assert (call.status, call.retried_statuses) == (200, [429, 529])
    assert min(times[1] - times[0], call.wait_seconds, client.gateway.wait_seconds) >= 0.4


def test_an_outage_that_outlasts_the_retry_timeout_stops_the_agent(connect):
    client = connect(ModelServer([ErrorStep(503)]), retry_timeout=1)
    assert (client.send().status, client.gateway.should_stop) == (503, True)


def test_max_trial_cost_refuses_the_call_after_the_one_that_reaches_it(connect):
    client = connect(server := ModelServer([]), max_trial_cost=0.0005)
    statuses = [(response := client.send()).read() and response.status for _ in range(3)]
    assert (statuses, server.reply_count) == ([200, 200, 402], 2)


def test_rpm_spaces_the_requests(connect):
    client, start_time = connect(ModelServer([]), rpm=600), time.monotonic()
    for _ in range(4):
        client.send().read()
    assert time.monotonic() - start_time >= 0.3


def split_at(data, offsets):
    bounds = [0, *sorted(offset % (len(data) + 1) for offset in offsets), len(data)]
    return [data[start:end] for start, end in itertools.pairwise(bounds)]


@given(st.sampled_from(list(RESULT_REQUESTS)), st.lists(st.integers(0), max_size=20), st.sampled_from(["\n", "\r\n"]))
def test_usage_does_not_depend_on_how_a_stream_is_split(path, offsets, newline):
    events = model_wire.get_wire_format(path).build_events("r", "m", "é" * 9, None)
    stream = "".join(f"data: {json.dumps(event, ensure_ascii=False)}{newline * 2}" for event in events).encode()
    reader = EventReader(reply := create_reply(path.partition("?")[0]), hide_usage=path == CHAT)
    assert b"".join(map(reader.feed, split_at(stream, offsets))) + reader.close() == stream
    assert (reply.usage, reply.has_stopped) == (USAGE, True)
    assert ["".join(block.parts) for block in reply.blocks.values()] == ["é" * 9]


@given(st.lists(st.sampled_from([KEY, KEY[:9], "s", "\n"]), max_size=6), st.lists(st.integers(0), max_size=9))
def test_a_key_is_masked_however_it_is_split(parts, offsets):
    data, key_filter = "".join(parts).encode(), KeyFilter([KEY])
    output = [key_filter.feed(chunk, is_last=False) for chunk in split_at(data, offsets)]
    assert b"".join(output) + key_filter.feed(b"", is_last=True) == data.replace(KEY.encode(), b"*" * len(KEY))
