"""A scripted model server on loopback that implements each wire format and records its requests."""

import json
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

API_KEY = "sk-dummy-0123456789"


@dataclass
class ModelRequest:
    path: str
    headers: dict
    body: dict
    time: float = field(default_factory=time.monotonic)

    @property
    def messages(self):
        return self.body.get("messages") or self.body["input"]

    @property
    def user_message(self):
        return self.messages[-1]["content"]

    @property
    def verifier_data(self):
        """The input, expected and output of a verifier request, or None for a subject request."""
        return json.loads(self.user_message.split("\n\n")[1]) if self.user_message.startswith("Judge") else None


@dataclass
class HttpResponse:
    status: int
    body: dict | str = ""
    headers: dict = field(default_factory=dict)


def respond_correctly(call):
    """As the subject, upper-case the input. As the verifier, compare the output with the expected value."""
    if data := call.verifier_data:
        return json.dumps({"pass": data["output"] == data["expected"], "why": f"the output is {data['output']}"})
    return call.user_message.upper()


def build_completion(call, text):
    """Return a response body that reports 100 input tokens, 40 of them cached, and 10 output tokens."""
    if call.path.endswith("/messages"):
        return {
            **{"id": "msg_1", "type": "message", "role": "assistant", "model": "scripted", "stop_reason": "end_turn"},
            "content": [{"type": "thinking", "thinking": "hm", "signature": "s"}, {"type": "text", "text": text}],
            "usage": {"input_tokens": 60, "cache_read_input_tokens": 40, "output_tokens": 10},
        }
    if call.path.endswith("/responses"):
        content = [{"type": "output_text", "text": text, "annotations": []}]
        return {
            **{"id": "resp_1", "object": "response", "created_at": 1.0, "model": "scripted", "status": "completed"},
            **{"parallel_tool_calls": False, "tool_choice": "auto", "tools": []},
            "output": [
                {"type": "reasoning", "id": "rs_1", "summary": [{"type": "summary_text", "text": "hm"}]},
                {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content},
            ],
            "usage": {
                **{"input_tokens": 100, "output_tokens": 10, "total_tokens": 110},
                "input_tokens_details": {"cached_tokens": 40, "cache_write_tokens": 0},
                "output_tokens_details": {"reasoning_tokens": 5},
            },
        }
    usage = {"prompt_tokens": 100, "completion_tokens": 10, "total_tokens": 110}
    return {
        **{"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "scripted"},
        "choices": [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": text}}],
        "usage": usage | {"prompt_tokens_details": {"cached_tokens": 40}},
    }


class _Handler(BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def do_POST(self):
        model = self.server
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        call = ModelRequest(self.path, {name.lower(): value for name, value in self.headers.items()}, body)
        with model.lock:
            model.calls.append(call)
            model.in_flight += 1
            model.max_in_flight = max(model.max_in_flight, model.in_flight)
        time.sleep(model.delay)
        reply = model.script(call)
        reply = reply if isinstance(reply, HttpResponse) else HttpResponse(200, build_completion(call, reply))
        data = (reply.body if isinstance(reply.body, str) else json.dumps(reply.body)).encode()
        with model.lock:
            model.in_flight -= 1
        self.send_response(reply.status)
        for name, value in (reply.headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    def log_message(self, *args):
        pass


class RowsModel(ThreadingHTTPServer):
    """`script` maps a ModelRequest to reply text or an HttpResponse. It may block on `released`."""

    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.delay, self.calls, self.in_flight, self.max_in_flight = respond_correctly, 0, [], 0, 0
        self.lock, self.released = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *args):
        self.released.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *args):
        """Ignore disconnections, since tests kill clients during calls."""

    @property
    def env(self):
        url = f"http://127.0.0.1:{self.server_port}"
        return {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_KEY": API_KEY,
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": API_KEY,
        }

    @property
    def subject_inputs(self):
        return [call.user_message for call in self.calls if not call.verifier_data]

    @property
    def verifier_inputs(self):
        return [call.verifier_data["input"] for call in self.calls if call.verifier_data]
