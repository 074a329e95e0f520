"""Authenticated GET requests to one repository of a registry."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from functools import cache, cached_property
from urllib.parse import unquote, urlencode, urljoin
from urllib.request import (  # type: ignore[attr-defined]
    getproxies_environment,
    parse_http_list,
    parse_keqv_list,
    proxy_bypass_environment,
)

import urllib3
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError, ProtocolError, SSLError
from urllib3.util import parse_url

from evalfleet.errors import HarnessError
from evalfleet.images.credentials import Credentials, find_credentials, get_config_path
from evalfleet.images.reference import DOCKER_HUB
from evalfleet.network.hosts import Host
from evalfleet.version import __version__

MAX_DOCUMENT_BYTES = 4 << 20
"""The size that the distribution specification requires registries and clients to accept for a manifest."""

_HUB_HOST = "registry-1.docker.io"
_TIMEOUT = urllib3.Timeout(connect=20, read=60)
_MAX_REDIRECTS = 10
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)


class RegistryError(HarnessError):
    def __init__(self, message: str, *, temporary: bool = False, retry_after: float | None = None) -> None:
        super().__init__(message, temporary=temporary)
        self.retry_after = retry_after


class RegistrySession:
    """Makes one attempt at each request. Credentials go only to the registry and to the token server that it names."""

    def __init__(self, registry: str, repository: str) -> None:
        self._registry, self._repository = registry, repository
        self._authorization: dict[str, str] = {}
        self._login_hint = ""

    @contextmanager
    def open_response(self, path: str, headers: dict[str, str]) -> Iterator[BaseHTTPResponse]:
        """Yield the successful response for `path` under the repository. Raise `RegistryError`, also while reading."""
        try:
            url = f"{self._origin}/v2/{self._repository}/{path}"
            response, is_redirected = self._follow_redirects(url, headers, self._authorization)
            if response.status == 401 and not is_redirected:  # also when a token has expired
                response.close()
                self._authorization = self._answer_challenge(response.headers.getlist("WWW-Authenticate"))
                response, _ = self._follow_redirects(url, headers, self._authorization)
            with response:
                self._check_status(response)
                yield response
        except HTTPError as error:
            is_untrusted = isinstance(error, SSLError) and "CERTIFICATE_VERIFY_FAILED" in str(error)
            hint = "; set SSL_CERT_FILE to a bundle with its certificate authority" if is_untrusted else ""
            raise RegistryError(
                f"the connection to {self._registry} failed: {error.__cause__ or error}{hint}",
                temporary=not is_untrusted,
            ) from None

    @cached_property
    def _origin(self) -> str:
        host = _HUB_HOST if self._registry == DOCKER_HUB else self._registry
        if _is_loopback(f"http://{host}"):
            # A TLS server answers plain HTTP with 400, or disconnects.
            with suppress(ProtocolError), _send_request("GET", f"http://{host}/v2/", {}) as response:
                if response.status != 400:
                    return f"http://{host}"
        return f"https://{host}"

    def _check_url(self, url: str) -> None:
        is_local = _is_loopback(url)
        if is_local and not _is_loopback(self._origin):
            raise RegistryError(f"{self._registry} refers to {parse_url(url).netloc}, on this machine's loopback")
        if not url.startswith("https://") and not (is_local and url.startswith("http://")):
            raise RegistryError(f"{self._registry} refers to {parse_url(url).netloc} without HTTPS")

    def _follow_redirects(
        self, url: str, headers: dict[str, str], authorization: dict[str, str]
    ) -> tuple[BaseHTTPResponse, bool]:
        """Return the final response, and whether another origin sent it."""
        origin = _get_origin(url)
        for _ in range(_MAX_REDIRECTS):
            self._check_url(url)
            is_redirected = _get_origin(url) != origin
            response = _send_request("GET", url, headers if is_redirected else headers | authorization)
            if not (location := response.get_redirect_location()):
                return response, is_redirected
            response.close()
            url = urljoin(url, location)
        raise RegistryError(f"{self._registry} redirected a request more than {_MAX_REDIRECTS} times")

    def _answer_challenge(self, challenges: list[str]) -> dict[str, str]:
        """Return the Authorization header for the WWW-Authenticate headers `challenges`."""
        credentials = self._find_credentials()
        basic = {"Authorization": credentials.format_basic_header()} if credentials else {}
        bearer = next((text[len("bearer ") :] for text in challenges if text.lower().startswith("bearer ")), None)
        if bearer is None:
            return basic
        try:
            parameters = {name.lower(): value for name, value in parse_keqv_list(parse_http_list(bearer)).items()}
            realm = parameters["realm"]
        except ValueError, LookupError:
            raise RegistryError(f"{self._registry} sent a bearer challenge with no valid realm") from None
        query = {"scope": f"repository:{self._repository}:pull"}
        query |= {"service": parameters["service"]} if "service" in parameters else {}
        if credentials and credentials.is_refresh_token:
            self._check_url(realm)
            query |= {"grant_type": "refresh_token", "refresh_token": credentials.secret, "client_id": "evalfleet"}
            form_type = {"Content-Type": "application/x-www-form-urlencoded"}
            response = _send_request("POST", realm, form_type, urlencode(query))
        else:
            response, _ = self._follow_redirects(f"{realm}{'&' if '?' in realm else '?'}{urlencode(query)}", {}, basic)
        with response:
            self._check_status(response)
            with suppress(ValueError, LookupError, AttributeError):
                document = json.loads(response.read(MAX_DOCUMENT_BYTES))
                if (token := document.get("token") or document["access_token"]).isprintable() and token.isascii():
                    return {"Authorization": f"Bearer {token}"}
        raise RegistryError(f"the token server of {self._registry} returned no token")

    def _find_credentials(self) -> Credentials | None:
        try:
            credentials = find_credentials(self._registry)
        except HarnessError as error:  # a public image needs none
            self._login_hint = str(error)
            return None
        self._login_hint = (
            f"check its name, and the credentials for {self._registry} in {get_config_path()}"
            if credentials
            else f"check its name, or add credentials for {self._registry} to {get_config_path()} (`docker login`)"
        )
        return credentials

    def _check_status(self, response: BaseHTTPResponse) -> None:
        if response.status in (200, 206):
            return
        message = f"{self._registry} returned HTTP {response.status}"
        with suppress(ValueError, LookupError, TypeError):
            message += f" ({json.loads(response.read(1 << 16))['errors'][0]['message'][:200]!r})"
        if response.status in (401, 403) and self._login_hint:
            message += f"; {self._login_hint}"
        elif response.status == 429:
            message += "; log in to raise its rate limit, or set EVALFLEET_REGISTRY_MIRROR"
        raise RegistryError(
            message,
            temporary=response.status in _RETRYABLE_STATUSES,
            retry_after=_parse_retry_after(response.headers.get("Retry-After", "")),
        )


def _parse_retry_after(text: str) -> float | None:
    with suppress(ValueError):
        return max(0, int(text) if text.isdecimal() else parsedate_to_datetime(text).timestamp() - time.time())
    return None


def _get_origin(url: str) -> tuple[str | None, str | None]:
    parts = parse_url(url)
    return parts.scheme, parts.netloc


def _is_loopback(url: str) -> bool:
    return Host((parse_url(url).host or "").strip("[]")).is_loopback


def _send_request(method: str, url: str, headers: dict[str, str], body: str | None = None) -> BaseHTTPResponse:
    proxies = getproxies_environment()
    is_direct = _is_loopback(url) or proxy_bypass_environment(parse_url(url).netloc, proxies)
    return _get_pool_manager(None if is_direct else proxies.get("https")).request(
        method,
        url,
        body=body,
        headers={"User-Agent": f"evalfleet/{__version__}", "Connection": "close", **headers},
        timeout=_TIMEOUT,
        retries=False,
        redirect=False,
        preload_content=False,
    )


@cache
def _get_pool_manager(proxy_url: str | None) -> urllib3.PoolManager:
    if not proxy_url:
        return urllib3.PoolManager(maxsize=8)
    proxy = parse_url(proxy_url if "://" in proxy_url else f"http://{proxy_url}")
    proxy_headers = urllib3.make_headers(proxy_basic_auth=unquote(proxy.auth)) if proxy.auth else {}
    return urllib3.ProxyManager(proxy._replace(auth=None).url, proxy_headers=proxy_headers, maxsize=8)
