import base64
import gzip
import json
import os
import time
from compression import zstd
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, urlsplit

import pytest
import urllib3
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, utils

from evalfleet.images import registry
from evalfleet.images.base import ImageConfig
from evalfleet.images.reference import parse_mirrors, parse_reference
from evalfleet.images.registry import RegistryClient
from evalfleet.images.transport import RegistryError
from tests.support.certificates import create_certificates
from tests.support.cli import write_files
from tests.support.images import IMAGE_PATH, ImageRegistry, create_layer
from tests.support.web import LoopbackServer, reserve_closed_port

LAYERS = [create_layer({"a": {"data": bytes(range(256)) * 40}}, bytes), create_layer({"b": "2"}, zstd.compress)]
BASIC_AUTH = base64.b64encode(b"user:pass:word").decode()
HTPASSWD = "user:$2y$04$abcdefghijklmnopqrstuu7govE5p0NSk1WUEk5C2Qm3hpPC6VJ66"  # bcrypt of pass:word


@pytest.fixture(autouse=True)
def short_retries(monkeypatch):
    monkeypatch.setattr(registry, "_RETRY_POLICY", replace(registry._RETRY_POLICY, initial_delay=0.001))


@pytest.fixture(scope="module")
def reference(image_registry):
    return image_registry.push_image("team/app:1", LAYERS, User="app", WorkingDir="/app", Entrypoint=["/init"])


@pytest.fixture
def pull(tmp_path, reference):
    def pull_layers(address, name="team/app:1", mirror=""):
        client = RegistryClient(parse_reference(f"{address}/{name}"), parse_mirrors(mirror))
        layers = []
        for layer in client.resolve_image().layers:
            client.download_layer(layer, tmp_path / "layer", lambda byte_count: None)
            layers.append((tmp_path / "layer").read_bytes())
        return layers

    return pull_layers


@contextmanager
def serve(respond):
    """Yield the address of a server. `respond(request)` returns the status, headers and body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = respond(self)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_POST = do_GET

        def log_message(self, *arguments):
            pass

    with LoopbackServer(Handler) as server:
        yield server.host


def forward(request, server):
    headers = {name: request.headers[name] for name in ("Accept", "Range") if name in request.headers}
    response = urllib3.request("GET", f"http://{server.address}{request.path}", headers=headers)
    return response.status, {}, response.data


def test_a_tag_resolves_to_its_config_and_layers(image_registry, reference, pull):
    image = RegistryClient(parse_reference(reference), {}).resolve_image()
    assert image.parse_config().get_image_config() == ImageConfig({"PATH": IMAGE_PATH}, "app", "/app", ("/init",))
    assert pull(image_registry.address, f"team/app@{image.digest}") == LAYERS


def test_a_mirror_stands_for_its_registry(image_registry, pull):
    with reserve_closed_port() as port:
        address = f"127.0.0.1:{port}"
        assert pull(address, "app:1", mirror=f"{address}={image_registry.address}/team") == LAYERS


def test_an_index_gives_this_platform(image_registry, pull):
    foreign = image_registry.push_manifest("multi:s390x", LAYERS[:1], architecture="s390x")
    native = image_registry.push_manifest("multi:native", LAYERS[1:])
    image_registry.push_index("multi:all", [foreign, native])
    image_registry.push_index("multi:foreign", [foreign])
    assert pull(image_registry.address, "multi:all") == LAYERS[1:]
    for tag in ("foreign", "s390x"):
        with pytest.raises(RegistryError, match="it is for linux/s390x"):
            pull(image_registry.address, f"multi:{tag}")


def test_a_missing_tag_is_permanent_and_an_outage_is_temporary(image_registry, pull):
    with pytest.raises(RegistryError, match=r"team/app:2: .*HTTP 404") as missing:
        pull(image_registry.address, "team/app:2")
    with reserve_closed_port() as port, pytest.raises(RegistryError, match="refused") as outage:
        pull(f"127.0.0.1:{port}")
    assert (missing.value.temporary, outage.value.temporary) == (False, True)


def test_basic_authentication_over_tls(image_registry, pull, tmp_path, docker_config, monkeypatch):
    write_files(tmp_path, {"htpasswd": HTPASSWD})
    authority = create_certificates(tmp_path)
    http = {"tls": {"certificate": f"{tmp_path}/public.crt", "key": f"{tmp_path}/private.key"}}
    auth = {"htpasswd": {"realm": "tests", "path": f"{tmp_path}/htpasswd"}}
    with ImageRegistry(tmp_path / "server", image_registry.storage, auth=auth, http=http) as server:
        with pytest.raises(RegistryError, match="set SSL_CERT_FILE"):
            pull(server.address)
        monkeypatch.setenv("SSL_CERT_FILE", str(authority))
        with pytest.raises(RegistryError, match=r"HTTP 401.*docker login"):
            pull(server.address)

        config = {"auths": {f"https://{server.address}/v1/": {"auth": BASIC_AUTH}}}
        docker_config.write_text(json.dumps(config), encoding="utf-8-sig")
        assert pull(server.address) == LAYERS

        docker_config.write_text(json.dumps({"credsStore": "absent", "credHelpers": {server.address: "tests"}}))
        with pytest.raises(RegistryError, match=r"docker-credential-tests, which .* is not on PATH"):
            pull(server.address)
        reply = """echo '{"Username": "user", "Secret": "pass:word"}'"""
        script = f'#!/bin/sh\n[ "$1 $(cat)" = "get {server.address}" ] && {reply}'
        monkeypatch.setenv("PATH", str(write_files(tmp_path / "bin", {"docker-credential-tests": script})), os.pathsep)
        assert pull(server.address) == LAYERS


def sign_token(directory, service, scope):
    def encode(data):
        return base64.urlsafe_b64encode(data if isinstance(data, bytes) else json.dumps(data).encode()).rstrip(b"=")

    certificate = x509.load_pem_x509_certificate((directory / "ca.pem").read_bytes())
    chain = [base64.b64encode(certificate.public_bytes(serialization.Encoding.DER)).decode()]
    kind, name, actions = scope.split(":")
    claims = {"iss": "tests", "aud": service, "exp": int(time.time()) + 600}
    claims["access"] = [{"type": kind, "name": name, "actions": actions.split(",")}]
    payload = encode({"typ": "JWT", "alg": "ES256", "x5c": chain}) + b"." + encode(claims)
    key = serialization.load_pem_private_key((directory / "ca.key").read_bytes(), None)
    numbers = utils.decode_dss_signature(key.sign(payload, ec.ECDSA(hashes.SHA256())))
    return (payload + b"." + encode(b"".join(number.to_bytes(32) for number in numbers))).decode()


def test_token_authentication(image_registry, pull, tmp_path, docker_config):
    authority, allows_anonymous = create_certificates(tmp_path), True

    def issue_token(request):
        form = request.rfile.read(int(request.headers.get("Content-Length", 0))).decode()
        query = {name: value for name, (value,) in parse_qs(form or urlsplit(request.path).query).items()}
        has_login = request.headers["Authorization"] == f"Basic {BASIC_AUTH}" or query.get("refresh_token") == "refresh"
        if not (allows_anonymous or has_login):
            return 401, {}, b""
        token = sign_token(tmp_path, query["service"], query["scope"])
        return 200, {}, json.dumps({"access_token" if form else "token": token}).encode()

    with serve(issue_token) as issuer:
        token = {"realm": f"http://{issuer}/", "service": "a, b", "issuer": "tests", "rootcertbundle": str(authority)}
        with ImageRegistry(tmp_path / "server", image_registry.storage, auth={"token": token}) as server:
            docker_config.write_text('{"credsStore": "absent"}')
            assert pull(server.address) == LAYERS
            allows_anonymous = False
            for entry in ({"auth": BASIC_AUTH}, {"identitytoken": "refresh"}):
                docker_config.write_text(json.dumps({"auths": {server.address: entry}}))
                assert pull(server.address) == LAYERS
            docker_config.write_text(json.dumps({"auths": {server.address: {"username": "u", "password": "wrong"}}}))
            with pytest.raises(RegistryError, match="HTTP 401; check its name, and the credentials"):
                pull(server.address)


def test_a_redirect_to_another_origin_carries_no_credentials(image_registry, pull, docker_config):
    received = []

    def serve_content(request):
        received.append(request.headers["Authorization"])
        return forward(request, image_registry)

    def redirect(request):
        if request.headers["Authorization"] != f"Basic {BASIC_AUTH}":
            return 401, {"WWW-Authenticate": 'Basic realm="tests"'}, b""
        return 307, {"Location": f"http://{content_address}{request.path}"}, b""

    with serve(serve_content) as content_address, serve(redirect) as address:
        docker_config.write_text(json.dumps({"auths": {address: {"auth": BASIC_AUTH}}}))
        assert pull(address) == LAYERS
    assert received == [None] * 4


def test_plain_http_is_refused_off_loopback(pull, monkeypatch):
    sent_urls, send = [], urllib3.PoolManager.request

    def send_to_server(manager, method, url, **options):
        sent_urls.append(url)
        assert url.startswith(f"http://{address}/")
        return send(manager, method, url, **options)

    monkeypatch.setattr(urllib3.PoolManager, "request", send_to_server)
    for status, headers in (
        (307, {"Location": "http://storage.invalid/"}),
        (401, {"WWW-Authenticate": 'Bearer realm="http://login.invalid/"'}),
    ):
        response = status, headers, b""
        with (
            serve(lambda _, response=response: response) as address,
            pytest.raises(RegistryError, match="without HTTPS"),
        ):
            pull(address)
    assert len(sent_urls) == 4


def test_rate_limits_and_interrupted_downloads_are_retried(image_registry, pull, monkeypatch):
    faults, ranges, delays = {"limit", "interruption"}, [], []

    def respond(request):
        status, _, body = forward(request, image_registry)
        ranges.extend(request.headers.get_all("Range", []))
        if "manifests" in request.path and "limit" in faults:
            faults.remove("limit")
            return 429, {"Retry-After": "7"}, b""
        if body == LAYERS[0] and "interruption" in faults:
            faults.remove("interruption")
            return status, {"Content-Length": len(body)}, body[:1000]
        return status, {}, body

    monkeypatch.setattr("evalfleet.retry._split_delay", lambda seconds, _: delays.append(seconds) or [])
    with serve(respond) as address:
        assert pull(address) == LAYERS
    assert (delays[0], ranges) == (7, ["bytes=1000-"])


def test_an_exhausted_quota_is_reported_without_waiting(pull):
    with (
        serve(lambda _: (429, {"Retry-After": "21600"}, b"")) as address,
        pytest.raises(RegistryError, match="wait 6h"),
    ):
        pull(address)


@pytest.mark.parametrize(
    "original", [b"schemaVersion", b"WorkingDir", LAYERS[1][-8:]], ids=["manifest", "config", "layer"]
)
def test_altered_content_is_rejected(image_registry, reference, pull, original):
    digest = RegistryClient(parse_reference(reference), {}).resolve_image().digest

    def alter(request):
        status, headers, body = forward(request, image_registry)
        return status, headers, body.replace(original, b"x" * len(original))

    with serve(alter) as address, pytest.raises(RegistryError, match="does not match its digest"):
        pull(address, f"team/app@{digest}")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"<html>", "not JSON"),
        (b'{"schemaVersion": 1, "fsLayers": []}', "schema 2"),
        (b'{"config": {"digest": "sha256:../../x", "size": 1}}', "config.digest"),
        (gzip.compress(bytes(50 << 20), 1), "larger than"),
    ],
    ids=["html", "schema 1", "path in digest", "bomb"],
)
def test_invalid_manifests_are_rejected(pull, body, message):
    headers = {"Content-Encoding": "gzip"} if body.startswith(b"\x1f") else {}
    with serve(lambda _: (200, headers, body)) as address, pytest.raises(RegistryError, match=message):
        pull(address)
