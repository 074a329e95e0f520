"""Expanding a Harbor task's references to the variables of the host."""

import os
from collections.abc import Iterable, Mapping

from evalfleet.errors import HarnessError
from evalfleet.llm.providers import PROVIDERS
from evalfleet.records.harbor import Template


def expand_variables(templates: Mapping[str, Template], granted: Mapping[str, str]) -> dict[str, str]:
    try:
        return {name: template.expand(granted) for name, template in templates.items()}
    except KeyError as error:
        raise HarnessError(f"the task needs ${error.args[0]}; set it on this machine, then resume the run") from None


def read_granted_variables(names: Iterable[str]) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def is_provider_key(name: str) -> bool:
    """Return whether a sandbox may hold only a gateway's placeholder for the variable `name`."""
    return any(name in provider.key_names for provider in PROVIDERS.values())


def expand_keyless_variables(templates: Mapping[str, Template], granted_names: Iterable[str]) -> dict[str, str]:
    """Expand the `templates` that need no gateway, and omit those that refer to a provider's granted key."""
    keys = set(filter(is_provider_key, granted_names := list(granted_names)))
    keyless = {name: item for name, item in templates.items() if keys.isdisjoint(dict(item.references))}
    return expand_variables(keyless, read_granted_variables(granted_names))
