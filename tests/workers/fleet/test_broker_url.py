"""Passwords and TLS, from the URL to a real Redis."""

import re
from urllib.parse import quote

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st
from kombu.utils.url import parse_url

from evalfleet.errors import UsageError, mask_passwords
from evalfleet.workers.fleet.broker import normalize_broker_url
from evalfleet.workers.fleet.registry import JobRegistry
from tests.support.certificates import create_certificates
from tests.support.gates import TASK
from tests.support.servers import Redis, wait_until

SPECIAL_PASSWORD = "zq1/zq2#zq3?zq4@zq5:zq6;zq7 zq8%&'\"[é]zq9"


@given(st.text(st.characters(codec="utf-8"), min_size=1), st.sampled_from(["", "worker"]), st.booleans())
def test_any_password_is_parsed_by_both_clients_and_fully_masked(password, user, encoded):
    password_text = quote(password, safe="") if encoded else password.replace("%", "%25")
    url = normalize_broker_url(f"redis://{user}:{password_text}@db.example:7000/2")
    assert redis.connection.parse_url(url)["password"] == parse_url(url)["password"] == password
    assert mask_passwords(f"cannot use {url}: no") == f"cannot use redis://{user}:***@db.example:7000/2: no"


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("redis://host", "redis://host"),
        (" REDIS://[::1]:7000/\n", "redis://[::1]:7000/"),
        ("redis://secret@host", "redis://:secret@host"),
        ("redis://host:1/0?password=a@b", "redis://:a%40b@host:1/0"),
        ("rediss://host?ssl_ca_certs=/a@b/ca", "rediss://host?ssl_ca_certs=/a%40b/ca&ssl_cert_reqs=required"),
    ],
)
def test_alternative_url_forms_are_normalized(url, expected):
    assert normalize_broker_url(url) == expected


class TlsRedis(Redis):
    """Accepts only TLS, with a certificate for 127.0.0.1 from a private authority."""

    def __init__(self, directory):
        super().__init__(directory)
        self.password, self.authority = SPECIAL_PASSWORD, create_certificates(directory)

    @property
    def url(self):
        return f"rediss://:{quote(self.password, safe='')}@{self.host}:{self.port}/0?ssl_ca_certs={self.authority}"

    def build_command(self):
        argv, env = super().build_command()
        tls = f"--port 0 --tls-port {self.port} --tls-cert-file public.crt --tls-key-file private.key"
        return [*argv, *tls.split(), "--tls-auth-clients", "no"], env


@pytest.fixture(scope="module")
def tls_broker(tmp_path_factory):
    with TlsRedis(tmp_path_factory.mktemp("redis")) as server:
        yield server


def test_a_tls_run_leaks_no_password_to_output_or_records(cli, tls_broker):
    literal_url = (
        f"rediss://:{SPECIAL_PASSWORD}@{tls_broker.host}:{tls_broker.port}/0?ssl_ca_certs={tls_broker.authority}"
    )
    worker = cli.worker(env={"EVALFLEET_BROKER": literal_url})
    tls_broker.kill()
    wait_until(lambda: "onnection" in worker.log_path.read_text())  # logged by Celery
    tls_broker.start()
    result = cli("run", cli.suite(TASK), "--agent", "noop", "--json", "--broker", tls_broker.url)
    assert (result.json["state"], result.json["passed"]) == ("finished", 1)
    outputs = [
        result.text,
        *(cli(*command.split(), "--broker", literal_url).text for command in ("doctor", "fleet --json")),
    ]
    outputs.append(worker.log_path.read_text())
    stored = [path.read_bytes() for path in (cli.directory / "store").rglob("*") if path.is_file()]
    stored += [key.encode() + (tls_broker.client.dump(key) or b"") for key in tls_broker.client.scan_iter()]
    assert [text for text in outputs if re.search("zq1[/%]|]zq9|%5Dzq9", text)] == []
    assert [data for data in stored if b"zq1/" in data or b"zq1%" in data] == []


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("rediss://:{password}@127.0.0.1:{port}", "certificate verify failed"),
        ("rediss://:{password}@localhost:{port}?ssl_ca_certs={ca}", "mismatch"),
        ("rediss://:{password}x@127.0.0.1:{port}?ssl_ca_certs={ca}", "invalid username-password"),
        ("rediss://zq1@127.0.0.1:{port}?ssl_ca_certs={ca}", "invalid username-password"),
        ("rediss://:{password}@127.0.0.1:{port}?ssl_ca_cert={ca}", "ssl_ca_cert"),
        ("redis://:{password}@127.0.0.1:{port}?ssl_ca_certs={ca}", "need rediss://"),
        (":{password}@127.0.0.1:{port}", "give redis://"),
    ],
)
def test_a_connection_error_names_its_cause_and_not_the_password(tls_broker, url, cause):
    with pytest.raises(UsageError, match=cause) as raised:
        JobRegistry(url.format(password=SPECIAL_PASSWORD, port=tls_broker.port, ca=tls_broker.authority))
    assert "zq" not in mask_passwords(str(raised.value)).replace(str(tls_broker.authority), "")


def test_the_cli_masks_a_rejected_password(cli, tls_broker):
    result = cli("fleet", "--broker", f"rediss://:{SPECIAL_PASSWORD}x@127.0.0.1:{tls_broker.port}", code=2)
    assert ":***@" in result.err
    assert "zq" not in result.text
