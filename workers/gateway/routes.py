"""Which hosts the gateway serves, where their requests go, and which key each placeholder stands for."""

import os
import re
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlsplit

from evalfleet.errors import HarnessError
from evalfleet.llm.providers import BASE_URL_VARIABLE, PROVIDERS, Provider
from evalfleet.network.hosts import Host, extract_hosts, parse_host

PLACEHOLDER = re.compile(r"[\w-]*placeholder-[0-9a-f]{32}")
# Some clients choose a header, or reject a key, by its prefix.
_KEY_PREFIX = re.compile(r"sk-(ant-[a-z]{3,5}\d\d-|proj-|or-v1-)?|AIza|gh[opsu]_|github_pat_|")
_VERSION_SUFFIX = re.compile(r"/v\d\w*$")
_INFERENCE_PATH = re.compile(
    r"(/(v\d\w*|beta|openai|anthropic)){0,2}/(messages(/count_tokens)?|(chat/)?completions"
    r"|responses(/compact|/input_tokens)?|embeddings|moderations|images/(generations|edits)"
    r"|audio/(speech|transcriptions|translations)"
    r"|models/\w[\w.-]*:(generateContent|streamGenerateContent|countTokens|embedContent|batchEmbedContents))",
    re.ASCII,
)
# The variables of a provider that is not in PROVIDERS, such as JUDGE_API_KEY with JUDGE_BASE_URL.
_CUSTOM_PREFIX = re.compile(r"\w*(JUDGE|LLM)[A-Z0-9]*(?=_)")


@dataclass
class Route:
    """The requests that a sandbox sends to `url` go to `upstream_url`, which is the same but for an alias."""

    url: str
    upstream_url: str
    keys: dict[str, str] = field(default_factory=dict)
    """The name of each placeholder's variable."""
    account_paths: str = ""
    is_granted: bool = True
    """If False, the gateway only records that a request was made."""

    @cached_property
    def host(self) -> Host:
        return parse_host(self.url)

    @property
    def uses_tls(self) -> bool:
        return self.url.startswith("https")

    @cached_property
    def _prefix(self) -> str:
        return _VERSION_SUFFIX.sub("", urlsplit(self.url).path.rstrip("/"))

    def is_inference(self, method: str, path: str) -> bool:
        is_inside = method == "POST" and path.startswith(self._prefix)
        return is_inside and bool(_INFERENCE_PATH.fullmatch(path, len(self._prefix)))

    def accepts_key(self, method: str, path: str) -> bool:
        return self.is_inference(method, path) or (method == "GET" and path in self.account_paths.split())

    def build_upstream_url(self, host: Host, path: str) -> str:
        if self.url == self.upstream_url:
            return f"{urlsplit(self.url).scheme}://{host if self.host.name[0] == '*' else self.host}{path}"
        base_path, base_url = urlsplit(self.url).path.rstrip("/"), self.upstream_url.rstrip("/")
        return base_url + (path.removeprefix(base_path) if path.startswith(f"{base_path}/") else path)


@dataclass
class Routing:
    routes: list[Route] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    """The sandbox's variables, with a placeholder for each key that the gateway holds."""
    keys: dict[str, str] = field(default_factory=dict)
    """By placeholder."""

    def list_routes(self, host: Host) -> list[Route]:
        return [route for route in self.routes if route.host.matches(host)]

    def add_key(self, name: str, key: str, routes: Iterable[Route]) -> None:
        prefix = _KEY_PREFIX.match(key)
        placeholder = f"{prefix[0] if prefix else ''}placeholder-{secrets.token_hex(16)}"
        self.variables[name], self.keys[placeholder] = placeholder, key
        for route in routes:
            route.keys[placeholder] = name


def build_routing(
    variables: Mapping[str, str], provider: Provider | None = None, other_urls: Iterable[str] = ()
) -> Routing:
    """Route `provider` and each provider whose key or base URL is among `variables`.

    `other_urls` also accept the key of a provider that has no base URL, for a script that hard-codes its server.
    """
    routing = Routing(variables=dict(variables))
    routed_names: set[str] = set()
    for candidate in [*filter(None, [provider]), *PROVIDERS.values(), *_list_custom_providers(variables)]:
        names = [name for name in candidate.key_names if variables.get(name, "").strip() and name not in routed_names]
        url_name = _find_url_variable(candidate, variables, has_key=bool(names))
        if not names and candidate is not provider and url_name in (None, *routed_names):
            continue
        if url_name:
            routing.variables[url_name] = variables.get(url_name) or os.environ[url_name]
        url = routing.variables[url_name].strip() if url_name else candidate.default_url
        if not url.startswith(("http://", "https://")) or not extract_hosts([url]):
            raise HarnessError(f"{url_name} must start with http:// or https://", model_api=True)
        urls = [url] if url_name else [url, *(f"https://{host}" for host in candidate.other_hosts), *other_urls]
        routes = [Route(own_url, own_url, account_paths=candidate.account_paths) for own_url in urls]
        if names and candidate.default_url and parse_host(candidate.default_url) != routes[0].host:
            routes.append(Route(candidate.default_url, url))
        routing.routes += routes
        routed_names.update(names, filter(None, [url_name]))
        for name in names:
            routing.add_key(name, variables[name].strip(), routes)
    return routing


def _find_url_variable(provider: Provider, variables: Mapping[str, str], *, has_key: bool) -> str | None:
    """A key brings the worker's base URL with it, since it is valid for that server and must reach no other."""
    prefix = provider.keys[0].partition("_")[0] + "_" if provider in PROVIDERS.values() else None
    synonyms = [name for name in variables if prefix and name.startswith(prefix) and BASE_URL_VARIABLE.fullmatch(name)]
    if passed := [name for name in (provider.url_variable, *synonyms) if variables.get(name, "").strip()]:
        return passed[0]
    return provider.url_variable if has_key and os.environ.get(provider.url_variable, "").strip() else None


def _list_custom_providers(variables: Mapping[str, str]) -> Iterable[Provider]:
    for name, value in variables.items():
        if BASE_URL_VARIABLE.fullmatch(name) and (prefix := _CUSTOM_PREFIX.match(name)) and extract_hosts([value]):
            yield Provider((f"{prefix[0]}_API_KEY", f"{prefix[0]}_KEY"), name, "")
