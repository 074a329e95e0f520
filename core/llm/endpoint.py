"""A model's URL and API key, read from this process's environment or given by the gateway."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from evalfleet.errors import UsageError
from evalfleet.llm.wire import WireFormat, get_wire_format


@dataclass
class Endpoint:
    url: str
    key: str = field(repr=False)


def get_endpoint_requirement(model: str) -> str:
    """Return the worker requirement for `model`. A self-hosted server may need no key."""
    prefix = get_wire_format(model).prefix
    return f"${prefix}_API_KEY or ${prefix}_BASE_URL"


def resolve_endpoint(
    model: str, wire: WireFormat | None = None, variables: Mapping[str, str] | None = None
) -> Endpoint:
    wire, env = wire or get_wire_format(model), variables or os.environ
    base, key = (env.get(f"{wire.prefix}_{name}", "").strip() for name in ("BASE_URL", "API_KEY"))
    if not base and not key:
        raise UsageError(f"{model} needs {wire.prefix}_API_KEY, or {wire.prefix}_BASE_URL for a server with no key")
    if not (key.isascii() and key.isprintable()):
        raise UsageError(f"{wire.prefix}_API_KEY contains a non-ASCII or control character; copy the key again")
    try:
        parts = urlsplit(base or wire.default_url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise UsageError(f"{wire.prefix}_BASE_URL must be a URL such as {wire.default_url}")
    return Endpoint(parts._replace(path=wire.build_path(parts.path.rstrip("/"))).geturl(), key)
