"""The policy that authorizes a sandbox's connections."""

import socket
from collections.abc import Callable
from dataclasses import dataclass, field

import psutil

from evalfleet.network.hosts import AddressZone, Host, classify_address

_WEB_PORTS = (80, 443)
# Some networks point these names at a cache of their own.
_REGISTRIES = frozenset(
    "registry.npmjs.org registry.yarnpkg.com repo.yarnpkg.com pypi.org files.pythonhosted.org proxy.golang.org "
    "sum.golang.org crates.io index.crates.io static.crates.io repo.maven.apache.org repo1.maven.org "
    "plugins.gradle.org rubygems.org index.rubygems.org api.nuget.org conda.anaconda.org deb.debian.org "
    "repo.packagist.org huggingface.co".split()
)


def _resolve_name(name: str) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]


def _list_local_addresses() -> set[str]:
    return {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}


@dataclass
class PolicyDecision:
    allowed: bool
    reason: str
    addresses: list[str] = field(default_factory=list)
    """The addresses that were checked. Connecting to these instead of the name prevents DNS rebinding."""


@dataclass
class NetworkPolicy:
    allowed_hosts: list[Host]
    allow_public: bool = False
    allow_private_registries: bool = False
    resolver: Callable[[str], list[str]] = _resolve_name
    local_addresses: set[str] = field(default_factory=_list_local_addresses)

    def check_host(self, host: Host) -> PolicyDecision:
        zones, reason = self._get_allowed_zones(host)
        if not zones:  # no DNS query, since a name can exfiltrate data
            return PolicyDecision(False, "not among the allowed hosts")
        try:
            address_zones = {address: self._classify_address(address) for address in self.resolver(host.name)}
        except OSError, UnicodeError:
            return PolicyDecision(True, reason)
        if usable := [address for address, zone in address_zones.items() if zone in zones]:
            return PolicyDecision(True, reason, usable)
        first_zone = next(iter(address_zones.values()))
        return PolicyDecision(False, f"a {first_zone} address, which must be allowed by name and port")

    def _classify_address(self, address: str) -> AddressZone:
        zone = classify_address(address)
        return "private" if zone == "public" and address.removeprefix("::ffff:") in self.local_addresses else zone

    def _get_allowed_zones(self, host: Host) -> tuple[set[AddressZone], str]:
        """Return the zones that `host` may resolve to, and the reason to log."""
        grants = [grant for grant in self.allowed_hosts if grant.matches(host)]
        if exact_grants := [grant for grant in grants if grant.name[0] != "*"]:
            # The worker's broker and store may be on its loopback, so a name alone opens no port there.
            has_port = any(grant.port for grant in exact_grants)
            return {"public", "reserved", "private", *(("loopback", "link-local") if has_port else ())}, "allowed host"
        if not grants and not self.allow_public:
            return set(), ""
        if host.name in _REGISTRIES and host.port in _WEB_PORTS:
            return {"public", "reserved", *(("private",) if self.allow_private_registries else ())}, "package registry"
        return {"public"}, "allowed host" if grants else "public address"
