"""Host parsing and matching, and IP address classification."""

import ipaddress
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

type AddressZone = Literal["public", "reserved", "private", "loopback", "link-local"]

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST_NAME = re.compile(r"(\*\.)?[\w-]+(\.[\w-]+)*|[0-9a-f:.]+", re.ASCII)
_PRIVATE_NETWORKS = list(map(ipaddress.ip_network, ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10"]))
_NAT64 = ipaddress.ip_network("64:ff9b::/96")


class Host(NamedTuple):
    name: str
    port: int | None = None

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        return f"{name}:{self.port}" if self.port else name

    @property
    def is_loopback(self) -> bool:
        try:
            return classify_address(self.name) == "loopback"
        except ValueError:
            return self.name == "localhost"

    def matches(self, other: Host) -> bool:
        name_matches = other.name.endswith(self.name[1:]) if self.name[0] == "*" else other.name == self.name
        return (name_matches or (self.is_loopback and other.is_loopback)) and self.port in (None, other.port)


def parse_host(text: str) -> Host:
    """Parse `name`, `name:port`, `*.name` or a URL. Raise `ValueError` for any other `text`."""
    with suppress(ValueError):
        parts = urlsplit(text.strip() if "://" in text else f"//{text.strip()}")
        name = (parts.hostname or "").rstrip(".").encode("idna").decode()
        if _HOST_NAME.fullmatch(name):
            return Host(name, parts.port or _DEFAULT_PORTS.get(parts.scheme))
    raise ValueError(f"'{text}' is not a host; write it as example.com, *.example.com or localhost:8080")


def normalize_host(text: str) -> str:
    return str(parse_host(text))


def extract_hosts(values: Iterable[str]) -> list[Host]:
    """Return the hosts of all HTTP URLs in `values`."""
    hosts = []
    for url in re.findall(r"https?://[^\s,|]+", " ".join(values)):
        with suppress(ValueError):
            hosts.append(parse_host(url))
    return hosts


def classify_address(text: str) -> AddressZone:
    address = ipaddress.ip_address(text)
    if isinstance(address, ipaddress.IPv6Address):
        translated = ipaddress.IPv4Address(address.packed[-4:]) if address in _NAT64 else None
        address = address.ipv4_mapped or address.sixtofour or translated or address
    if address.is_loopback or address.is_unspecified:
        return "loopback"
    if address.is_link_local:
        return "link-local"
    if isinstance(address, ipaddress.IPv6Address) and (
        not address.is_global or address.is_site_local or address.is_reserved
    ):
        return "private"
    if any(address in network for network in _PRIVATE_NETWORKS):
        return "private"
    return "public" if address.is_global and not address.is_multicast else "reserved"
