"""A scripted model on loopback, which implements Messages, Responses, Chat Completions and Gemini.

    with ModelServer([Shell("go run ."), Shell("serve", background=True), Say("Done.")]) as server:
        cli("run", suite, *use_agent(cli, "claude", server))

A request's step index is the number of tool results in it, so trials can share a server.
"""

import json
import ssl
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler

from tests.support import model_wire
from tests.support.certificates import create_certificates
from tests.support.web import LoopbackServer

KEY = "sk-dummy-0123456789-ABCDEFGHIJ"


@dataclass
class TextStep:
    text: str


@dataclass
class ShellStep:
    command: str
    background: bool = False


@dataclass
class ToolStep:
    """A call to any other tool, with the name and arguments of a specific CLI."""

    name: str
    arguments: dict = field(default_factory=dict)
    namespace: str | None = None


@dataclass
class ErrorStep:
    status: int
    message: str = "scripted failure"
    headers: dict = field(default_factory=dict)


@dataclass
class NoResponseStep:
    """No response. The connection stays open until the client disconnects if `is_held`, and otherwise closes."""

    is_held: bool = True


class ModelServer(LoopbackServer):
    """`script` is a list of steps, or a function from a request's body and its step index to a step."""

    def __init__(self, script: list | Callable, tls_directory=None):
        """With `tls_directory`, it serves https, and `build_env` names its certificate authority."""
        super().__init__(_Handler)
        self.trust_env = {}
        if tls_directory:
            self.trust_env = {"SSL_CERT_FILE": str(create_certificates(tls_directory))}
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(tls_directory / "public.crt", tls_directory / "private.key")
            self.socket, self.url = context.wrap_socket(self.socket, server_side=True), f"https://{self.host}"
        self.script, self.requests, self.keys, self.reply_count = script, [], set(), 0

    def build_env(self, agent):
        openai = {"OPENAI_BASE_URL": f"{self.url}/v1", "OPENAI_API_KEY": KEY}
        return {
            "claude": {"ANTHROPIC_BASE_URL": self.url, "ANTHROPIC_API_KEY": KEY},
            "copilot": {"COPILOT_PROVIDER_BASE_URL": f"{self.url}/v1", "COPILOT_PROVIDER_API_KEY": KEY},
            "gemini": {"GOOGLE_GEMINI_BASE_URL": self.url, "GEMINI_API_KEY": KEY},
        }.get(agent, openai) | self.trust_env

    def get_step(self, body, index):
        if callable(self.script):
            return self.script(body, index)
        return self.script[index] if index < len(self.script) else TextStep("Done.")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        wire = model_wire.get_wire_format(self.path)
        if wire is None:
            return self._send(404, "application/json", "{}")
        self.server.requests.append(body)
        credentials = (self.headers.get(name, "") for name in ("Authorization", "x-api-key", "x-goog-api-key"))
        self.server.keys.update(key.removeprefix("Bearer ") for key in credentials if key)
        step = self.server.get_step(body, wire.count_tool_results(body))
        if isinstance(step, NoResponseStep):
            return step.is_held and self.rfile.read()
        if isinstance(step, ErrorStep):
            error = {"type": "api_error", "code": step.status, "message": step.message}
            return self._send(
                step.status, "application/json", json.dumps({"type": "error", "error": error}), step.headers
            )
        self.server.reply_count += 1
        if isinstance(step, ShellStep):
            step = ToolStep(*wire.build_shell_call(step.command, step.background))
        text, call = (step.text, None) if isinstance(step, TextStep) else ("Working.", step)
        events = wire.build_events(f"r{len(self.server.requests)}", body.get("model"), text, call)
        prefixes = (f"event: {event['type']}\n" if "type" in event else "" for event in events)
        stream = "".join(f"{name}data: {json.dumps(event)}\n\n" for name, event in zip(prefixes, events, strict=True))
        return self._send(200, "text/event-stream", stream + wire.terminator)

    def _send(self, status, content_type, text, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())
