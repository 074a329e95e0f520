"""An HTTP proxy and TCP forwarders to the worker's loopback, served by a thread of the worker."""

import asyncio
import base64
import re
import socket
import threading
from asyncio import StreamReader, StreamWriter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

from evalfleet.network.access import INTERCEPTED, ConnectionDecision, Interceptor
from evalfleet.network.hosts import Host, parse_host
from evalfleet.network.policy import NetworkPolicy
from evalfleet.network.traffic import Traffic

type Streams = tuple[StreamReader, StreamWriter]
type Listeners = list[tuple[socket.socket, Host | None]]
"""Each socket with the host that it forwards to, or with None for the HTTP proxy."""

# Each uses two of the worker's descriptors. Further clients wait in the listen backlog.
_MAX_CONNECTIONS = 256
_CONNECT_TIMEOUT_SECONDS = 20
_LINGER_SECONDS = 30
_END_OF_HEAD = b"\r\n\r\n"
_REQUEST_LINE = re.compile(rb"(?:CONNECT (\S+)|(\w+) (http://[^\s/?]+)(\S*)) HTTP/1\.[01]")
_HOP_HEADERS = (b"proxy-", b"connection:", b"keep-alive:", b"host:")


class _RequestDeniedError(Exception):
    def __init__(self, status: str, message: str) -> None:
        body = f"{message}\n".encode()
        self.response = f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n".encode() + body


class Proxy:
    def __init__(
        self,
        policy: NetworkPolicy,
        record_decision: Callable[[ConnectionDecision], None],
        get_traffic: Callable[[Host], Traffic],
        interceptor: Interceptor | None = None,
    ) -> None:
        self._interceptor = interceptor
        self._policy, self._record_decision, self._get_traffic = policy, record_decision, get_traffic

    @contextmanager
    def serve(self, get_listeners: Callable[[], Awaitable[Listeners]]) -> Iterator[None]:
        loop = asyncio.new_event_loop()
        task = loop.create_task(self._serve_listeners(get_listeners))
        thread = threading.Thread(target=loop.run_until_complete, args=[asyncio.wait([task])], daemon=True)
        thread.start()
        try:
            yield
        finally:
            loop.call_soon_threadsafe(task.cancel)
            thread.join()
            loop.close()
        if not task.cancelled():
            task.result()

    async def _serve_listeners(self, get_listeners: Callable[[], Awaitable[Listeners]]) -> None:
        async def accept_clients(listener: socket.socket, target: Host | None) -> None:
            semaphore = asyncio.Semaphore(_MAX_CONNECTIONS)
            while await semaphore.acquire():
                client = await _accept_client(listener)
                tasks.create_task(self._handle_client(client, target)).add_done_callback(lambda _: semaphore.release())

        with ExitStack() as stack:
            async with asyncio.TaskGroup() as tasks:
                for listener, target in await get_listeners():
                    stack.enter_context(listener).setblocking(False)
                    tasks.create_task(accept_clients(listener, target))

    async def _handle_client(self, connection: socket.socket, target: Host | None) -> None:
        with ExitStack() as stack, suppress(OSError, EOFError, asyncio.LimitOverrunError):
            # asyncio sets this only if the socket's `proto` is explicit. Without it, a response waits 40 ms for an ACK.
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            client = await asyncio.open_connection(sock=connection)
            stack.callback(client[1].transport.abort)
            try:
                if target:
                    host, server = target, await self._intercept(target) or await self._connect(target)
                else:
                    host, server = await self._serve_request(client)
            except _RequestDeniedError as error:
                client[1].write(b"" if target else error.response)
                client[1].write_eof()
                # Closing with a request body unread would reset the connection and lose the response.
                await asyncio.wait_for(_discard_input(client[0]), _LINGER_SECONDS)
                return
            stack.callback(server[1].transport.abort)
            await asyncio.gather(
                _relay_stream(client[0], server[1], lambda chunk: None),
                _relay_stream(server[0], client[1], self._get_traffic(host).record_received),
            )

    async def _serve_request(self, client: Streams) -> tuple[Host, Streams]:
        """Connect to the host that a request names. The rest of the connection is relayed to that host."""
        request_line, *headers = (await client[0].readuntil(_END_OF_HEAD)).removesuffix(_END_OF_HEAD).split(b"\r\n")
        try:
            request = _REQUEST_LINE.fullmatch(request_line)
            host = parse_host((request[1] or request[3]).decode() if request else "")
        except ValueError:
            raise _RequestDeniedError("400 Bad Request", "Expected a CONNECT or http:// request.") from None
        assert request
        host, tunnel = Host(host.name, host.port or 443), bool(request[1])
        intercepted = await self._intercept(host)
        upstream = None if intercepted else get_upstream_proxy(host, "https" if tunnel else "http")
        server = intercepted or await self._connect(host, upstream, tunnel)
        if tunnel:
            client[1].write(b"HTTP/1.1 200 Connection established" + _END_OF_HEAD)
            return host, server
        authority = str(host).removesuffix(":80").encode()
        path = (b"http://" + authority if upstream else b"") + b"/" + request[4].removeprefix(b"/")
        forwarded_headers = [header for header in headers if not header.lower().startswith(_HOP_HEADERS)]
        lines = [b"%s %s HTTP/1.1" % (request[2], path), b"Host: " + authority, b"Connection: close"]
        head = b"\r\n".join([*lines, *_build_auth_headers(upstream), *forwarded_headers]) + _END_OF_HEAD
        server[1].write(head)
        return host, server

    async def _intercept(self, host: Host) -> Streams | None:
        if self._interceptor is None or (connection := self._interceptor.connect(host)) is None:
            return None
        self._record_decision(ConnectionDecision(host.name, host.port or 0, True, INTERCEPTED))
        return await asyncio.open_connection(sock=connection)

    async def _connect(self, host: Host, upstream: str | None = None, tunnel: bool = False) -> Streams:
        result = await asyncio.to_thread(self._policy.check_host, host)
        decision = ConnectionDecision(host.name, host.port or 0, result.allowed, result.reason)
        if not result.allowed:
            self._record_decision(decision)
            raise _RequestDeniedError("403 Forbidden", f"The network policy refuses {host}: {result.reason}.")
        try:
            if upstream:
                return await _connect_via_upstream(upstream, host, tunnel)
            return await _connect_directly(result.addresses, host)
        except (OSError, EOFError, ValueError) as error:
            decision.error = str(error) or "no response"
            raise _RequestDeniedError("502 Bad Gateway", f"Cannot reach {host}: {decision.error}.") from None
        finally:
            self._record_decision(decision)


async def _accept_client(listener: socket.socket) -> socket.socket:
    while True:
        try:
            return (await asyncio.get_running_loop().sock_accept(listener))[0]
        except OSError:  # the client disconnected, or the worker is temporarily out of descriptors
            await asyncio.sleep(0.1)


async def _relay_stream(source: StreamReader, target: StreamWriter, on_chunk: Callable[[bytes], None]) -> None:
    # With no write buffer, `drain` returns only when all is sent, so aborting afterwards loses nothing.
    target.transport.set_write_buffer_limits(0)
    try:
        while chunk := await source.read(1 << 18):
            on_chunk(chunk)
            target.write(chunk)
            await target.drain()
        target.write_eof()
    except OSError, RuntimeError:  # a TLS connection cannot be half closed
        target.transport.abort()


async def _discard_input(source: StreamReader) -> None:
    while await source.read(1 << 16):
        pass


def get_upstream_proxy(host: Host, scheme: str) -> str | None:
    """Return the URL of the proxy that the worker's variables select for `host`, if any."""
    proxies = getproxies_environment()
    if host.is_loopback or proxy_bypass_environment(str(host), proxies):
        return None
    url = proxies.get(scheme)
    return url if not url or "://" in url else f"http://{url}"


async def _connect_directly(addresses: list[str], host: Host) -> Streams:
    last_error = OSError("its name cannot be resolved")
    for address in addresses:
        try:
            return await asyncio.wait_for(asyncio.open_connection(address, host.port), _CONNECT_TIMEOUT_SECONDS)
        except OSError as error:
            last_error = error
    raise last_error


async def _connect_via_upstream(upstream: str, host: Host, tunnel: bool) -> Streams:
    async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
        reader, writer = await asyncio.open_connection(*parse_host(upstream), ssl=upstream.startswith("https") or None)
        if tunnel:
            lines = [f"CONNECT {host} HTTP/1.1".encode(), f"Host: {host}".encode(), *_build_auth_headers(upstream)]
            writer.write(b"\r\n".join(lines) + _END_OF_HEAD)
            status = (await reader.readuntil(_END_OF_HEAD)).partition(b"\r\n")[0].decode(errors="replace")
            if not re.match(r"\S+ 2", status):
                writer.close()
                raise OSError(f"the worker's upstream proxy returned {status}")
    return reader, writer


def _build_auth_headers(upstream: str | None) -> list[bytes]:
    user, separator, _ = urlsplit(upstream or "").netloc.rpartition("@")
    return [b"Proxy-Authorization: Basic " + base64.b64encode(unquote(user).encode())] if separator else []
