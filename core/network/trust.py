"""The worker's certificate authorities, as variables for a sandbox that has a network."""

import os
from collections.abc import Mapping
from pathlib import Path

_VARIABLES = (
    "SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE PIP_CERT GIT_SSL_CAINFO "
    "CARGO_HTTP_CAINFO"
).split()
_DEFAULTED_VARIABLES = "SSL_CERT_FILE", "NODE_EXTRA_CA_CERTS", "REQUESTS_CA_BUNDLE", "GIT_SSL_CAINFO"
_SYSTEM_STORES = {
    "/usr/local/share/ca-certificates": "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/ca-trust/source/anchors": "/etc/pki/tls/certs/ca-bundle.crt",
}
"""Each directory to which an administrator adds authorities, with the bundle that then includes them."""


def find_trust_paths(system_stores: Mapping[str, str] = _SYSTEM_STORES) -> dict[str, Path]:
    """Return the path for each variable.

    An image lacks the authorities that were added to the worker's system, such as that of a proxy that inspects TLS.
    Its tests would then fail to install their packages, so the system's bundle is the default if there are any.
    """
    paths = {name: Path(os.environ[name]) for name in _VARIABLES if os.path.exists(os.environ.get(name, ""))}
    for directory, bundle in () if "SSL_CERT_FILE" in paths else system_stores.items():
        if os.access(directory, os.R_OK) and os.listdir(directory) and os.path.isfile(bundle):
            return dict.fromkeys(_DEFAULTED_VARIABLES, Path(bundle)) | paths
    return paths
