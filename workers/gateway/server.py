"""The gateway's HTTP server, on a thread of its own. It decides which requests receive a key."""

import asyncio
import socket
import ssl
import threading
import time
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from evalfleet.network.hosts import Host
from evalfleet.workers.gateway.exchange import (
    HOP_HEADERS,
    UPSTREAM_ERRORS,
    Exchange,
    UpstreamRequest,
    build_error_response,
    copy_response_headers,
)
from evalfleet.workers.gateway.routes import PLACEHOLDER, Routing
from evalfleet.workers.gateway.services import Services
from evalfleet.workers.gateway.streams import KeyFilter
from evalfleet.workers.gateway.tls import get_client_context, get_server_context

_KEY_HEADERS = ("authorization", "x-api-key", "x-goog-api-key", "api-key")
_OMITTED_HEADERS = HOP_HEADERS | {"host", "content-length", "expect", "accept-encoding"}
# The providers' own limits are lower.
_MAX_REQUEST_BYTES = 128 << 20
_CONNECT_TIMEOUT_SECONDS = 20
# How long to read a response after its caller has left, and after the attempt has ended, to get its usage.
_ABANDONED_DRAIN_SECONDS, _FINAL_DRAIN_SECONDS = 10, 2


class GatewayServer:
    def __init__(self, routing: Routing, services: Services) -> None:
        self._routing, self._services = routing, services
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._sessions: dict[str, aiohttp.ClientSession] = {}
        self._exchanges: dict[asyncio.Task[web.StreamResponse], Exchange] = {}
        self._transports: list[asyncio.BaseTransport] = []
        self._thread.start()

    def _submit(self, coroutine: Coroutine[Any, Any, None]) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def serve_connection(self, connection: socket.socket, host: Host) -> None:
        self._submit(self._serve_connection(connection, host, self._routing.list_routes(host)[0].uses_tls))

    def serve_listener(self, listener: socket.socket, host: Host) -> None:
        """Answer plain HTTP on `listener` as if it were addressed to `host`."""

        async def accept_connections() -> None:
            with listener:
                listener.setblocking(False)
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
                while True:
                    await self._serve_connection((await self._loop.sock_accept(listener))[0], host, False)

        self._submit(accept_connections())

    async def _serve_connection(self, connection: socket.socket, host: Host, uses_tls: bool) -> None:
        handler = partial(self._handle_request, host)
        server = web.Server(handler, access_log=None, auto_decompress=False, handler_cancellation=True)
        context = get_server_context(host.name) if uses_tls else None
        try:
            transport, _ = await self._loop.connect_accepted_socket(server, connection, ssl=context)
        except ssl.SSLError as error:
            message = f"it rejected the gateway's certificate for {host} ({error.reason}); make it trust $SSL_CERT_FILE"
            self._services.observation.misuse = message
        except OSError:
            self._services.observation.misuse = f"it closed the TLS handshake with {host}; make it trust $SSL_CERT_FILE"
        else:
            self._transports = [*(other for other in self._transports if not other.is_closing()), transport]

    async def _handle_request(self, host: Host, request: web.BaseRequest) -> web.StreamResponse:
        if "Upgrade" in request.headers and request.headers["Upgrade"].lower() == "websocket":
            return build_error_response(426, "The gateway meters HTTP requests only; use POST.")
        observation, routes, path = (
            self._services.observation,
            self._routing.list_routes(host),
            request.rel_url.raw_path,
        )
        credentials = [value for name in _KEY_HEADERS for value in request.headers.getall(name, [])]
        placeholders = PLACEHOLDER.findall(" ".join([*credentials, *request.query.getall("key", [])]))
        owners = [route for route in routes if route.keys.keys() & placeholders]
        route = max(owners or routes, key=lambda route: route.is_inference(request.method, path))
        if not route.is_granted:
            observation.missing_keys = list(route.keys.values())
            return build_error_response(401, "The grader has not been granted this key.")
        if placeholders and not owners:
            if names := [name for name, value in self._routing.variables.items() if value in placeholders]:
                observation.misuse = f"it sent {names[0]} to {host}; set that provider's base URL to this server"
            return build_error_response(401, f"This placeholder is not valid for {host}, or its attempt has ended.")
        if (body := await _read_body(request)) is None:
            return build_error_response(413, "request_too_large")
        accepts_key = route.accepts_key(request.method, path)
        keys = {name: self._routing.keys[name] for name in route.keys} if accepts_key else {}
        url, headers = (
            URL(route.build_upstream_url(host, request.rel_url.raw_path_qs), encoded=True),
            _copy_headers(request),
        )
        if placeholders:
            url = _substitute_keys(url, headers, keys)
        if url.user and "Authorization" in headers:
            url = url.with_user(None)
        upstream = UpstreamRequest(self._get_session(url.scheme), request.method, url, headers, body)
        if route.is_inference(request.method, path):
            is_own = bool(route.keys) and not placeholders
            return await self._run_exchange(Exchange(self._services, request, upstream, is_own))
        return await self._forward_request(request, upstream, is_key_withheld=bool(placeholders) and not accepts_key)

    async def _run_exchange(self, exchange: Exchange) -> web.StreamResponse:
        task = asyncio.create_task(exchange.run())
        self._exchanges[task] = exchange
        task.add_done_callback(self._exchanges.pop)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            exchange.abandon_time = min(exchange.abandon_time, time.monotonic())
            self._loop.call_later(_ABANDONED_DRAIN_SECONDS if exchange.is_sent else 0, task.cancel)
            raise

    async def _forward_request(
        self, request: web.BaseRequest, upstream: UpstreamRequest, *, is_key_withheld: bool
    ) -> web.StreamResponse:
        key_filter, response = KeyFilter(self._services.keys), None
        try:
            async with await upstream.send() as source:
                if is_key_withheld and source.status in (401, 403):  # a client would conclude that its key is invalid
                    return build_error_response(404, "The gateway adds the key only to inference requests.")
                response = web.StreamResponse(status=source.status, headers=copy_response_headers(source, key_filter))
                await response.prepare(request)
                async for chunk in source.content.iter_any():
                    await response.write(key_filter.feed(chunk, is_last=False))
                await response.write(key_filter.feed(b"", is_last=True))
                return response
        except UPSTREAM_ERRORS:
            if response and request.transport:
                request.transport.abort()
            return response or build_error_response(502, f"Cannot reach {upstream.url.host}.")

    def _get_session(self, scheme: str) -> aiohttp.ClientSession:
        if scheme not in self._sessions:
            self._sessions[scheme] = aiohttp.ClientSession(
                connector=aiohttp.TCPConnector(limit=0, ssl=get_client_context() if scheme == "https" else True),
                cookie_jar=aiohttp.DummyCookieJar(),
                skip_auto_headers=("Accept", "Content-Type", "User-Agent"),
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS),
                max_field_size=1 << 16,
            )
        return self._sessions[scheme]

    def close(self) -> None:
        self._submit(self._shut_down()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _shut_down(self) -> None:
        for exchange in self._exchanges.values():
            exchange.abandon_time = min(exchange.abandon_time, time.monotonic())
        if draining := [task for task, exchange in self._exchanges.items() if exchange.is_sent]:
            await asyncio.wait(draining, timeout=_FINAL_DRAIN_SECONDS)
        for transport in self._transports:
            with suppress(AttributeError):  # a TLS transport that has lost its connection
                transport.abort()  # type: ignore[attr-defined]
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for session in self._sessions.values():
            await session.close()


async def _read_body(request: web.BaseRequest) -> bytes | None:
    """Return None if the body is too large. It is buffered, since a retry sends it again."""
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    body = bytearray()
    async for chunk in request.content.iter_any():
        body += chunk
        if len(body) > _MAX_REQUEST_BYTES:
            return None
    return bytes(body)


def _copy_headers(request: web.BaseRequest) -> CIMultiDict[str]:
    headers = CIMultiDict(
        (name, value) for name, value in request.headers.items() if name.lower() not in _OMITTED_HEADERS
    )
    headers["Accept-Encoding"] = "identity"  # a compressor would buffer the stream
    return headers


def _substitute_keys(url: URL, headers: CIMultiDict[str], keys: dict[str, str]) -> URL:
    """Replace each placeholder of `keys`, and remove every other credential, which could override the key."""

    def substitute(value: str) -> str | None:
        scheme, _, placeholder = value.strip().rpartition(" ")
        is_valid = placeholder in keys and scheme.lower() in ("", "bearer", "token")
        return f"{scheme} {keys[placeholder]}".strip() if is_valid else None

    for name in _KEY_HEADERS:
        for value in filter(None, map(substitute, headers.popall(name, []))):
            headers[name.title() if name == "authorization" else name] = value
    if "key" in url.query:
        key = substitute(url.query["key"])
        return url.update_query(key=key) if key else url.without_query_params("key")
    return url
