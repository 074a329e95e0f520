"""Registry credentials from Docker's config file and credential helpers."""

import base64
import json
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from pydantic import Field, ValidationError

from evalfleet.base_models import Model
from evalfleet.errors import HarnessError
from evalfleet.images.reference import DOCKER_HUB, normalize_registry

_HUB_SERVER = "https://index.docker.io/v1/"
_HELPER_TIMEOUT_SECONDS = 60
# Docker's convention: this user name marks the secret as an OAuth refresh token.
_TOKEN_USERNAME = "<token>"


@dataclass(frozen=True)
class Credentials:
    username: str
    secret: str = field(repr=False)

    @property
    def is_refresh_token(self) -> bool:
        return self.username == _TOKEN_USERNAME

    def format_basic_header(self) -> str:
        return "Basic " + base64.b64encode(f"{self.username}:{self.secret}".encode()).decode()


class _AuthEntry(Model):
    auth: str = ""
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _DockerConfig(Model):
    auths: dict[str, _AuthEntry] | None = None
    default_helper: str | None = Field(None, alias="credsStore")
    helpers: dict[str, str] | None = Field(None, alias="credHelpers")


def get_config_path() -> Path:
    return Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")


def find_credentials(registry: str) -> Credentials | None:
    """Raise `HarnessError` if the config file or a helper is unusable. No message contains a secret."""
    path = get_config_path()
    try:
        data = path.read_bytes()
        config = _DockerConfig.model_validate(json.loads(data) if data.strip() else {})
    except FileNotFoundError:
        return None
    except ValidationError as error:
        problem = error.errors()[0]
        raise HarnessError(f"{path}: {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
    except (OSError, ValueError) as error:
        raise HarnessError(f"{path} cannot be read: {error}") from None
    helper = _find_entry(config.helpers, registry) or config.default_helper
    if helper and (credentials := _query_helper(helper, _HUB_SERVER if registry == DOCKER_HUB else registry)):
        return credentials
    entry = _find_entry(config.auths, registry) or _AuthEntry()
    if entry.identitytoken:
        return Credentials(_TOKEN_USERNAME, entry.identitytoken)
    if not entry.auth:
        return Credentials(entry.username, entry.password) if entry.username else None
    try:
        username, password = base64.b64decode(entry.auth).decode().split(":", 1)
    except ValueError:
        raise HarnessError(f"{path}: the `auth` of {registry} is not USER:PASSWORD in base64") from None
    return Credentials(username, password)


def _find_entry[Entry](entries: dict[str, Entry] | None, registry: str) -> Entry | None:
    """A key of `entries` is a host or a URL."""
    hosts = {
        normalize_registry(key.rpartition("://")[2].partition("/")[0]): entry for key, entry in (entries or {}).items()
    }
    return (entries or {}).get(registry) or hosts.get(registry)


def _query_helper(helper: str, server: str) -> Credentials | None:
    program = f"docker-credential-{helper}"
    try:
        result = subprocess.run(
            [program, "get"], input=server.encode(), capture_output=True, timeout=_HELPER_TIMEOUT_SECONDS
        )
    except FileNotFoundError:
        raise HarnessError(f"{program}, which {get_config_path()} names, is not on PATH") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise HarnessError(f"{program} failed: {error}") from None
    if result.returncode != 0:
        if b"credentials not found" in result.stdout:
            return None
        raise HarnessError(f"{program} exited with {result.returncode}; run `echo {server} | {program} get` to see why")
    try:
        document = json.loads(result.stdout)
        return Credentials(document["Username"], document["Secret"]) if document["Secret"] else None
    except ValueError, LookupError, TypeError:
        raise HarnessError(f"{program} did not print a JSON object with Username and Secret") from None
