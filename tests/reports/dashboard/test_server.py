import http.client
import socket
from urllib.parse import urlsplit

import psutil
import pytest

from evalfleet.store import open_store
from tests.support.browser import start_dashboard
from tests.support.sample_store import store_scripted_run
from tests.support.servers import wait_until


def http_get(url, path, host=None):
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=120)
    connection.request("GET", path, headers={} if host is None else {"Host": host})
    response = connection.getresponse()
    return response.status, response.headers, response.read()


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:9000", 200),
        ("[::1]:80", 200),
        ("evil.test", 403),
        ("localhost.evil.test", 403),
        ("evil.test@localhost", 403),
        ("[", 403),
        ("", 403),
    ],
)
def test_only_loopback_host_headers_are_accepted(sample_runs, host, status):
    assert [http_get(sample_runs.urls["server"], path, host)[0] for path in ("/", "/data/runs")] == [status] * 2


def test_server_listens_on_loopback_and_accepts_an_allowed_host(cli):
    url = start_dashboard(cli, "--allow-host", "Evals.Test:443")
    assert [http_get(url, "/", host)[0] for host in ("evals.test", "other.test")] == [200, 403]
    port = urlsplit(url).port

    def get_listening_addresses():  # The kernel's socket table can skip or repeat entries while it changes.
        return {c.laddr.ip for c in psutil.net_connections("tcp") if c.status == "LISTEN" and c.laddr.port == port}

    assert wait_until(get_listening_addresses) == {"127.0.0.1"}
    assert not (cli.directory / "store").exists()


def test_download_is_a_sandboxed_attachment(sample_runs):
    status, headers, body = http_get(
        sample_runs.urls["server"], f"/files/{sample_runs.regressed}/hostile.command.1/transcript.jsonl"
    )
    assert status == 200 and b"<script>" in body
    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["Content-Disposition"] == "attachment; filename*=UTF-8''hostile.command.1.transcript.jsonl"
    assert headers["X-Content-Type-Options"] == "nosniff"
    assert "sandbox" in headers["Content-Security-Policy"]


@pytest.mark.parametrize(
    "path",
    [
        "/../evalfleet-store.json",
        "/data/run/../card",
        "/data/run/%2e%2e%2fblobs/card",
        "/data/run/a%00b/card",
        "/files/{run}/hostile.command.1/..%2fgrade.json",
        "/files/{run}/hostile.command.1/page.html",
        "/files/{run}/../run.json",
        "/runs/{run}/report.html",
        "/data/run/{run}/cases/7",
    ],
)
def test_path_outside_the_documents_and_downloads_returns_404(sample_runs, path):
    assert http_get(sample_runs.urls["server"], path.format(run=sample_runs.regressed))[0] == 404


def test_port_in_use_is_a_usage_error(cli):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "already in use" in cli("view", "--port", listener.getsockname()[1], code=2).err


def test_export_replaces_only_a_previous_export(cli):
    store_scripted_run(open_store(cli.env["EVALFLEET_STORE"]), "suite", {"a": "p"})
    site = cli.suite({"notes.txt": "mine"}, name="again")
    for _ in range(2):
        assert cli("view", "--export", site, "--json").json["runs"] == 1
    assert len(list(site.iterdir())) == 3 and (site / "notes.txt").read_text() == "mine"
    other = cli.suite({"index.html": "my home page"}, name="other")
    assert "is no export" in cli("view", "--export", other, code=2).err
    assert (other / "index.html").read_text() == "my home page"
