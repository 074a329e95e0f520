"""The proxy on real sockets. A stub resolver maps every name to the test's own loopback server."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection

import psutil
import pytest

from evalfleet.network.hosts import parse_host
from evalfleet.network.policy import NetworkPolicy
from evalfleet.network.proxy import Proxy
from evalfleet.network.traffic import Traffic
from tests.support.web import RecordingServer, reserve_closed_port


@pytest.fixture(autouse=True)
def clear_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@contextmanager
def run_proxy(*hosts, traffic=None):
    """Yield the proxy's port and the list of its decisions."""
    listener, decisions = socket.create_server(("127.0.0.1", 0), backlog=512), []

    async def get_listeners():
        return [(listener, None)]

    policy = NetworkPolicy([parse_host(host) for host in hosts], resolver=lambda name: ["127.0.0.1"])
    with Proxy(policy, decisions.append, lambda host: traffic or Traffic()).serve(get_listeners):
        yield listener.getsockname()[1], decisions


def send_post(port, target, body=b"", tunnel=None, headers=None):
    connection = HTTPConnection("127.0.0.1", port, timeout=60)
    if tunnel:
        connection.set_tunnel(tunnel)
    connection.request("POST", target, body, headers or {})
    with connection.getresponse() as response:
        return response.status, response.read()


def test_large_bodies_are_relayed_intact_by_tunnel_and_plain_request():
    body = os.urandom(8 << 20)
    with RecordingServer() as web, run_proxy(host := f"site.test:{web.server_port}") as (port, decisions):
        assert send_post(port, "/a", body, tunnel=host) == (200, body)
        assert send_post(port, f"http://{host}?q=1", body, headers={"Host": "elsewhere.test"}) == (200, body)
    assert [(line, headers["Host"]) for line, headers in web.requests][1] == ("POST /?q=1 HTTP/1.1", host)
    assert [(decision.host, decision.allowed) for decision in decisions] == [("site.test", True)] * 2


def test_a_denied_request_gets_403_with_the_reason_and_is_not_forwarded():
    with RecordingServer() as web, run_proxy("site.test") as (port, decisions):
        status, text = send_post(port, f"http://other.test:{web.server_port}/", b"x" * 100_000)
        with pytest.raises(OSError, match="403"):
            send_post(port, "/", tunnel=f"site.test:{web.server_port}")
    assert (status, web.requests) == (403, [])
    assert [decision.allowed for decision in decisions] == [False, False]
    assert decisions[0].reason.encode() in text
    assert "loopback" in decisions[1].reason


def test_an_unreachable_allowed_host_gets_502_and_records_the_error():
    with reserve_closed_port() as closed_port, run_proxy(host := f"site.test:{closed_port}") as (port, decisions):
        assert send_post(port, f"http://{host}/")[0] == 502
    assert decisions[0].allowed and decisions[0].error


@pytest.mark.parametrize("tunnel", [True, False])
@pytest.mark.parametrize(("status", "expected"), [(503, 503), (500, None)])
def test_an_outage_status_over_plain_http_is_recorded(tunnel, status, expected):
    traffic = Traffic()
    with RecordingServer("down", status) as web, run_proxy(web.host, traffic=traffic) as (port, _):
        assert send_post(port, "/" if tunnel else f"{web.url}/", tunnel=tunnel and web.host)[0] == status
    assert traffic.unavailable_status == expected


@pytest.mark.parametrize(
    "request_", [b"\x16\x03\x01\r\n\r\n", b"GET / HTTP/1.1\r\n\r\n", b"CONNECT \xff:1 HTTP/1.1\r\n\r\n"]
)
def test_a_malformed_request_gets_400_and_later_requests_succeed(request_):
    with (
        RecordingServer("up") as web,
        run_proxy(web.host) as (port, _),
        socket.create_connection(("127.0.0.1", port)) as client,
    ):
        client.sendall(request_)
        assert client.recv(100).startswith(b"HTTP/1.1 400")
        assert send_post(port, web.url) == (200, b"up")


def test_many_connections_leave_no_socket_open():
    with RecordingServer("up") as web:
        web.socket.listen(512)
        with run_proxy(web.host) as (port, _), ThreadPoolExecutor(20) as pool:
            assert set(pool.map(lambda _: send_post(port, web.url), range(300))) == {(200, b"up")}
            idle = socket.create_connection(("127.0.0.1", port))
            assert send_post(port, web.url) == (200, b"up")  # so the idle one has been accepted
        with idle:
            assert idle.recv(1) == b""
        assert web.server_address not in [connection.raddr for connection in psutil.Process().net_connections("tcp")]


def test_the_upstream_proxy_is_used_with_its_credentials(monkeypatch):
    with RecordingServer("upstream", status=407) as upstream:
        monkeypatch.setenv("HTTP_PROXY", f"http://me:p%40ss@{upstream.host}")
        monkeypatch.setenv("HTTPS_PROXY", upstream.host)
        with run_proxy(host := f"site.test:{upstream.server_port}") as (port, decisions):
            assert send_post(port, f"http://{host}/a") == (407, b"upstream")
            with pytest.raises(OSError, match="502"):
                send_post(port, "/", tunnel=host)
    (plain, headers), (tunnel, _) = upstream.requests
    assert (plain, tunnel) == (f"POST http://{host}/a HTTP/1.1", f"CONNECT {host} HTTP/1.1")
    assert headers["Proxy-Authorization"] == "Basic bWU6cEBzcw=="
    assert "407" in decisions[1].error
