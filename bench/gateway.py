"""What the gateway adds to a call, inside a real trial: `./dev python -m bench.gateway [--quick]`."""

import json
import statistics
import sys
from http.server import BaseHTTPRequestHandler

from bench.measure import Measurement, measure_command, measure_evalfleet, open_local_cli
from tests.support.cli import Cli, write_files
from tests.support.model_server import KEY
from tests.support.web import LoopbackServer

_AGENT = """
    import http.client, json, os, sys, time
    from urllib.parse import urlsplit

    def time_call(connection, body):
        start_time = time.perf_counter()
        connection.request("POST", "/v1/chat/completions", body, {"Authorization": os.environ["OPENAI_API_KEY"]})
        response = connection.getresponse()
        response.read(1)
        seconds = time.perf_counter() - start_time
        while response.read(1 << 16):
            pass
        return seconds

    call_count, request_bytes, response_bytes = map(int, sys.argv[1:])
    request = {"model": "gpt-4.1", "size": response_bytes, "messages": [{"content": "x" * request_bytes}]}
    connection = http.client.HTTPConnection(urlsplit(os.environ["OPENAI_BASE_URL"]).netloc)
    print(json.dumps([time_call(connection, json.dumps(request).encode()) for _ in range(call_count)]))
"""
_EVENT = b'data: {"choices": [{"delta": {"content": "%s"}}]}\n\n' % (b"x" * 950)
_LAST_EVENTS = b'data: {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 9}}\n\ndata: [DONE]\n\n'


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_: object) -> None:
        pass

    def do_POST(self) -> None:
        event_count = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["size"] // len(_EVENT)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(event_count * len(_EVENT) + len(_LAST_EVENTS)))
        self.end_headers()
        for _ in range(event_count):
            self.wfile.write(_EVENT)
        self.wfile.write(_LAST_EVENTS)


def measure_trial(cli: Cli, *arguments: int) -> tuple[Measurement, float]:
    """Return the run's measurement, and the median seconds to a response's first byte."""
    files = {"t/task.yaml": "prompt: p", "t/verify.sh": "", "t/repo/agent.py": _AGENT}
    command = json.dumps(["sh", "-c", f"{sys.executable} agent.py {' '.join(map(str, arguments))}"])
    agent = "--agent", "command", "--agent-cmd", command, "--pass-env", "OPENAI_API_KEY"
    measurement = measure_evalfleet(cli, "run", write_files(cli.directory / "suite", files), *agent)
    (trial,) = cli.pull().values()
    return measurement, statistics.median(json.loads((trial / "transcript.jsonl").read_text()))


def main() -> None:
    call_count = 50 if "--quick" in sys.argv else 500
    with LoopbackServer(_Handler) as server, open_local_cli() as cli:
        cli.env |= {"OPENAI_API_KEY": KEY, "OPENAI_BASE_URL": f"{server.url}/v1"}
        for request_bytes in 1000, 400_000:
            seconds = measure_trial(cli, call_count, request_bytes, 2000)[1]
            argv = [sys.executable, "suite/t/repo/agent.py", str(call_count), str(request_bytes), "2000"]
            direct = statistics.median(json.loads(measure_command(argv, cli.directory, cli.env).output))
            print(f"first byte, {request_bytes:,}-byte request: {(seconds - direct) * 1000:+.2f} ms (median)")
        for megabytes in 10, 100:
            print(measure_trial(cli, 1, 1000, megabytes * 10**6)[0].format_line(f"a {megabytes} MB stream"))


if __name__ == "__main__":
    main()
