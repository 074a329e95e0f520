"""The certificate authority with which the gateway answers for https hosts. Its key never leaves this process."""

import os
import ssl
from functools import cache, lru_cache
from pathlib import Path

lazy import trustme

from evalfleet.sandbox.base import Sandbox

_NODE_VARIABLE = "NODE_EXTRA_CA_CERTS"
# Unlike Node's variable, each of these replaces the system's authorities.
_BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
_SYSTEM_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/cert.pem")


@cache
def _get_authority() -> trustme.CA:
    return trustme.CA(organization_name="model gateway", organization_unit_name="worker")


@lru_cache(maxsize=64)
def get_server_context(host_name: str) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    _get_authority().issue_cert(*{host_name, "localhost", "127.0.0.1", "::1"}).configure_cert(context)
    return context


@cache
def get_client_context() -> ssl.SSLContext:
    """Trust whatever an agent's own client would have trusted, given the worker's variables."""
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # Node and curl accept private authorities that this rejects
    for path in _list_configured_files(_NODE_VARIABLE, *_BUNDLE_VARIABLES):
        context.load_verify_locations(path)
    return context


def install_authority(sandbox: Sandbox, directory: Path) -> None:
    """Make programs in `sandbox` trust the gateway. `directory` lasts as long as this process."""
    mount_point = sandbox.mount_path(_write_bundles(directory), "/run/gateway")
    sandbox.env |= dict.fromkeys(_BUNDLE_VARIABLES, f"{mount_point}/bundle.pem")
    sandbox.env[_NODE_VARIABLE] = f"{mount_point}/extra.pem"


@lru_cache(maxsize=4)
def _write_bundles(parent: Path) -> Path:
    (directory := parent / f"trust-{os.getpid()}").mkdir(exist_ok=True)
    directory.chmod(0o755)
    system = [path for path in _SYSTEM_BUNDLES if os.path.isfile(path)][:1]
    bundles = {"bundle.pem": {*system, *_list_configured_files(*_BUNDLE_VARIABLES)}}
    for name, paths in (bundles | {"extra.pem": _list_configured_files(_NODE_VARIABLE)}).items():
        certificates = [_get_authority().cert_pem.bytes(), *(Path(path).read_bytes() for path in paths)]
        (directory / name).write_bytes(b"\n".join(certificates))
        (directory / name).chmod(0o644)
    return directory


def _list_configured_files(*names: str) -> set[str]:
    return {os.path.realpath(os.environ[name]) for name in names if os.path.isfile(os.environ.get(name, ""))}
