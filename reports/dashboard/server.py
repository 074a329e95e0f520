"""The read-only HTTP server for the dashboard's page, documents and downloads."""

import os
import shutil
import socket
from collections.abc import Iterable
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from socketserver import TCPServer
from urllib.parse import quote, unquote, urlsplit

from evalfleet.errors import mask_passwords
from evalfleet.reports.dashboard.documents import DocumentSource
from evalfleet.reports.dashboard.page import build_content_policy, render_page
from evalfleet.reports.dashboard.pagination import READ_ERRORS

_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_SANDBOX_CSP = "default-src 'none'; sandbox"
_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


def parse_hostname(authority: str) -> str | None:
    """Return the hostname in the Host header value `authority`, or None if it is invalid."""
    try:
        return urlsplit(f"//{authority}").hostname if "@" not in authority else None
    except ValueError:
        return None


class DashboardServer(ThreadingHTTPServer):
    """Listens once constructed. `serve_forever()` blocks until another thread calls `shutdown()`."""

    request_queue_size = 64

    def __init__(self, documents: DocumentSource, host: str, port: int, extra_hosts: Iterable[str]) -> None:
        self.documents = documents
        self.url_host = _LOOPBACK_BY_WILDCARD.get(host, host)
        self.allowed_hosts = {*_LOOPBACK_HOSTS, self.url_host.lower(), *extra_hosts}
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _RequestHandler)

    def server_bind(self) -> None:
        # HTTPServer.server_bind also does a reverse DNS lookup, which can take many seconds.
        TCPServer.server_bind(self)

    @property
    def is_loopback(self) -> bool:
        return ip_address(str(self.server_address[0])).is_loopback

    @property
    def url(self) -> str:
        host = f"[{self.url_host}]" if ":" in self.url_host else self.url_host
        return f"http://{host}:{self.server_address[1]}/"


class _RequestHandler(BaseHTTPRequestHandler):
    server: DashboardServer
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    timeout = 60

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_GET(self) -> None:
        # Prevents DNS rebinding, which would let any website read the transcripts.
        if parse_hostname(self.headers.get("Host", "")) not in self.server.allowed_hosts:
            self._reject(HTTPStatus.FORBIDDEN, "This Host is not allowed; `evalfleet view --allow-host` adds one.")
            return
        match [unquote(part) for part in self.path.partition("?")[0].split("/")[1:]]:
            case [""] | ["index.html"]:
                self._send_body(
                    render_page("server", self.server.documents.store),
                    "text/html; charset=utf-8",
                    policy=build_content_policy("server"),
                )
            case ["data", *name] if _is_safe_path(name) and (document := self.server.documents.get(name)):
                self._send_body(document.encode(), "application/json")
            case ["files", run, trial, name] if _is_safe_path([run, trial, name]):
                self._send_download(run, trial, name)
            case _:
                self._reject(HTTPStatus.NOT_FOUND, "There is no such page.")

    do_HEAD = do_GET

    def _send_download(self, run: str, trial: str, name: str) -> None:
        try:
            with self.server.documents.load_trial(run, trial).download_temporarily(name) as path:
                file = path.open("rb")
        except READ_ERRORS as error:
            self._reject(HTTPStatus.NOT_FOUND, mask_passwords(str(error)))
            return
        with file:
            self._send_headers(HTTPStatus.OK, "application/octet-stream", os.fstat(file.fileno()).st_size, _SANDBOX_CSP)
            self.send_header("Content-Disposition", f"attachment; filename*=UTF-8''{quote(f'{trial}.{name}', safe='')}")
            self.end_headers()
            if self.command == "GET":
                shutil.copyfileobj(file, self.wfile)

    def _reject(self, status: HTTPStatus, message: str) -> None:
        self._send_body(f"{message}\n".encode(errors="replace"), "text/plain; charset=utf-8", status)

    def _send_body(
        self, body: bytes, content_type: str, status: int = HTTPStatus.OK, policy: str = _SANDBOX_CSP
    ) -> None:
        self._send_headers(status, content_type, len(body), policy)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def _send_headers(self, status: int, content_type: str, size: int, policy: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(size))
        self.send_header("Content-Security-Policy", f"{policy}; frame-ancestors 'none'")
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Cross-Origin-Resource-Policy", "same-origin")
        self.send_header("Referrer-Policy", "no-referrer")
        self.send_header("Cache-Control", "no-store")

    def log_message(self, format: str, *args: object) -> None:
        pass


def _is_safe_path(parts: list[str]) -> bool:
    return all(part not in ("", ".", "..") and "/" not in part and "\0" not in part for part in parts)
