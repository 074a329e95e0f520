"""Distinguishing an unreachable judge model (an error) from a script that failed the agent's work (a fail)."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from evalfleet.errors import HarnessError
from evalfleet.graders.base import GradingContext, JudgeAccess
from evalfleet.llm.providers import BASE_URL_VARIABLE, PROVIDERS, UNGRANTED_URL
from evalfleet.network.access import NetworkAccess
from evalfleet.network.hosts import Host, extract_hosts, parse_host
from evalfleet.sandbox.base import Sandbox

_VARIABLE_READ = r"""(?:\$\{?|environ(?:\.get)?[\[(]["']|[gG]etenv\(["']|process\.env\.|ENV\[["'])([A-Z][A-Z0-9_]+)"""
_KEY_NAME = "|".join([*(provider.keys[0] for provider in PROVIDERS.values()), r"\w*(JUDGE|LLM)\w*_KEY"])
_MODEL_API = r"(?im)^.*(?:chat/completions|/v1/(?:messages|responses)|judge|OPENAI_BASE_URL).*"
_BASE_URL = r"https?://[\w.:-]+(?:/[\w./-]*?)??(?=/chat/completions|/v\d|/?[^\w./:-]|$)"
_NO_VERDICT = (
    r"(?im)^\S*judge\S*:? (is |was )?"
    r"(API call failed|unexpected response|no JSON verdict|could not (parse|be reached)|unreachable|unavailable).*"
)
_CALL_FAILED = (
    r"(?im)^.*(HTTP Error [45]\d\d|curl: \(\d+\)|Error code: [45]\d\d|[45]\d\d (Client|Server) Error|urlopen error"
    r"|invalid_api_key|rate_limit_e|insufficient_quota).*"
)


@lru_cache(maxsize=256)
def find_judge_variables(text: str, task_variables: tuple[str, ...]) -> list[str]:
    """Return the API key, base URL and model variables that `text` reads. A key that the suite sets is a mock's."""
    if "_KEY" not in text:
        return []
    names = list(dict.fromkeys(re.findall(_VARIABLE_READ, text)))
    names = [name for name in names if not re.search(rf"""\b{name}=["']?\w""", text)]
    if not any(_is_key(name) and name not in task_variables for name in names):
        return []
    return [name for name in names if _is_key(name) or BASE_URL_VARIABLE.fullmatch(name) or name.endswith("_MODEL")]


def _is_key(name: str) -> bool:
    return bool(re.fullmatch(_KEY_NAME, name))


@dataclass
class JudgeMonitor:
    network: NetworkAccess | None
    gateway: JudgeAccess | None = None
    passed: tuple[str, ...] = ()
    keys: tuple[str, ...] = ()
    """The keys that the script reads."""
    unset: tuple[str, ...] = ()
    """The variables of its judge that the script reads and was not given."""
    literal_hosts: tuple[Host, ...] = ()

    def should_stop(self) -> bool:
        return bool(self.gateway and self.gateway.should_stop)

    def raise_if_failed(self, code: int | None, output: str) -> None:
        """Raise `HarnessError` if the judge gave no verdict, even if the script passed regardless."""
        if self.gateway and (error := self._find_error(self.gateway, code, "\n".join(output.splitlines()[-5:]))):
            raise HarnessError(f"{error}\n{output}".strip(), temporary=error.temporary, model_api=error.model_api)

    def _find_error(self, gateway: JudgeAccess, code: int | None, output_tail: str) -> HarnessError | None:
        error = gateway.find_error(has_succeeded=code == 0)
        if gateway.missing_keys:
            return self._build_grant_error(gateway.missing_keys)
        if error or code == 0:
            return error
        decisions = self.network.latest_decisions if self.network else {}
        for host in (Host(*key) for key, decision in decisions.items() if not decision.allowed):
            if any(literal.matches(host) for literal in self.literal_hosts):
                return self._build_grant_error([key for key in self.keys if key in self.unset], host)
        if not decisions and (named := [name for name in self.unset if name in output_tail and name not in self.keys]):
            return self._build_grant_error(named)
        # The gateway cannot tell a reply that the script could not parse, nor see the calls with an unknown key.
        match = re.search(_NO_VERDICT, output_tail) if self.keys else None
        is_unobserved = bool(decisions) or any(host.is_loopback for host in self.literal_hosts)
        if not match and self.keys and is_unobserved and not gateway.has_reply:
            match = re.search(_CALL_FAILED, output_tail)
        message = f"its judge gave no verdict; check it and {' or '.join(self.keys)}, then resume the run"
        return HarnessError(f"{message}: {match[0][:200]}", model_api=True) if match else None

    def _build_grant_error(self, missing: list[str], host: Host | None = None) -> HarnessError:
        exported = [name for name in self.unset if os.environ.get(name)]
        names = dict.fromkeys([*self.passed, *([name for name in missing if name in exported] or missing), *exported])
        flags = [
            *([f"--grader-env {','.join(names)}"] if missing else []),
            *([f"--grader-host {host}"] if host else []),
        ]
        problem = f"its judge lacks {' or '.join(missing)}" if missing else f"it may not reach {host}"
        return HarnessError(
            f"{problem}; regrade with {' '.join(flags)}, or use the grader's `pass_env` and `allow_hosts`"
        )


@contextmanager
def open_judge_monitor(
    context: GradingContext, sandbox: Sandbox, passed: dict[str, str], hosts: list[str], source: str = ""
) -> Iterator[JudgeMonitor]:
    """Give `sandbox` the `passed` variables and access to `hosts`, for a script whose text is `source`."""
    variables = find_judge_variables(source, tuple(context.task.env))
    if not passed and not variables:
        yield JudgeMonitor(NetworkAccess(hosts) if hosts else None)
        return
    keys, unset = list(filter(_is_key, variables)), [name for name in variables if not passed.get(name)]
    missing_keys = keys if set(keys) <= set(unset) else []
    if missing_keys:  # so that the script gets as far as its call, if the work passes the checks before it
        sandbox.env |= {name: UNGRANTED_URL if BASE_URL_VARIABLE.fullmatch(name) else "unset" for name in unset}
    lines = " ".join(re.findall(_MODEL_API, source)) if variables else ""
    literal_urls = [url for url in re.findall(_BASE_URL, lines) if extract_hosts([url])]
    granted_urls = [url for url in literal_urls if any(parse_host(host).matches(parse_host(url)) for host in hosts)]
    network = NetworkAccess(list(hosts))
    with context.open_gateway(passed, sandbox, network, missing_keys=missing_keys, other_urls=granted_urls) as gateway:
        literal_hosts = tuple(map(parse_host, literal_urls))
        yield JudgeMonitor(
            network if network.hosts else None, gateway, tuple(passed), tuple(keys), tuple(unset), literal_hosts
        )
