"""Outage checks, from outside the sandbox, for the hosts that a failed command used."""

import http.client
import urllib.error
import urllib.request

from evalfleet.errors import HarnessError
from evalfleet.network.access import INTERCEPTED, NetworkAccess
from evalfleet.network.hosts import Host
from evalfleet.network.traffic import UNAVAILABLE_STATUSES

_PROBE_TIMEOUT_SECONDS = 10


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:
        """A redirect could lead to a host that the policy does not allow."""


def check_hosts_available(network: NetworkAccess, output: str, only: list[Host] | None = None) -> None:
    """Raise a temporary `HarnessError` if a tunnelled host (among `only`) was unreachable or reported an outage."""
    for key, decision in network.latest_decisions.items():
        host, traffic = Host(*key), network.traffic.get(key)
        is_selected = only is None or any(selected.matches(host) for selected in only)
        if not decision.allowed or decision.reason == INTERCEPTED or not is_selected:
            continue
        status = traffic and (traffic.unavailable_status or (_probe_status(host) if traffic.uses_tls else None))
        if decision.error or status in UNAVAILABLE_STATUSES:
            cause = decision.error or f"HTTP {status}"
            raise HarnessError(
                f"{host} is unavailable ({cause}); resume the run once it is up\n{output}", temporary=True
            )


def _probe_status(host: Host) -> int | None:
    """The proxy cannot read a status inside TLS, so the worker sends a request of its own."""
    try:
        with urllib.request.build_opener(_NoRedirects).open(f"https://{host}/", timeout=_PROBE_TIMEOUT_SECONDS):
            return None
    except urllib.error.HTTPError as error:
        with error:
            return error.code
    except OSError, http.client.HTTPException:
        return None
