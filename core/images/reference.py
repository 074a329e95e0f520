"""Image references, normalized as Docker does."""

import re
from typing import NamedTuple

DOCKER_HUB = "docker.io"
DIGEST_PATTERN = r"sha256:[0-9a-f]{64}"

_HUB_ALIASES = ("index.docker.io", "registry-1.docker.io")
_REGISTRY = re.compile(r"(?:[a-z0-9]+(?:[.-]+[a-z0-9]+)*|\[[0-9a-f:]+\])(?::[0-9]{1,5})?")
_COMPONENT = re.compile(r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*")
_TAG = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_MAX_NAME_LENGTH = 255


class Reference(NamedTuple):
    registry: str
    repository: str
    version: str
    """A tag or a digest."""

    @property
    def has_digest(self) -> bool:
        return ":" in self.version

    def __str__(self) -> str:
        return f"{self.registry}/{self.repository}{'@' if self.has_digest else ':'}{self.version}"


def normalize_registry(host: str) -> str:
    return DOCKER_HUB if host.lower() in _HUB_ALIASES else host.lower()


def parse_reference(text: str) -> Reference:
    """Parse `[REGISTRY/]NAME[:TAG][@DIGEST]`, or raise `ValueError`. A digest overrides the tag."""
    name, has_digest, digest = text.partition("@")
    tag = "latest"
    if ":" in name.rpartition("/")[2]:
        name, _, tag = name.rpartition(":")
    registry, *components = name.split("/")
    if not components or not (re.search("[.:A-Z]", registry) or registry == "localhost"):
        registry, components = DOCKER_HUB, [registry, *components]
    registry = normalize_registry(registry)
    if registry == DOCKER_HUB and len(components) == 1:
        components.insert(0, "library")
    if "://" in text:
        problem = "leave out the URL scheme"
    elif len(name) > _MAX_NAME_LENGTH:
        problem = f"the name is longer than {_MAX_NAME_LENGTH} characters"
    elif not _REGISTRY.fullmatch(registry) or not all(map(_COMPONENT.fullmatch, components)):
        problem = "write [REGISTRY/]NAME[:TAG], with NAME in lower case, such as python:3.15-slim"
    elif not _TAG.fullmatch(tag):
        problem = "a tag has 1 to 128 letters, digits, dots, dashes and underscores"
    elif has_digest and not re.fullmatch(DIGEST_PATTERN, digest):
        problem = "a digest is sha256: and 64 hexadecimal digits"
    else:
        return Reference(registry, "/".join(components), digest or tag)
    raise ValueError(f"{text!r} is not an image reference: {problem}")


def parse_mirrors(setting: str) -> dict[str, str]:
    """Parse `[REGISTRY=]HOST[/PREFIX],...` into each registry's mirror, or raise `ValueError`."""
    mirrors = {}
    for item in setting.replace(",", " ").split():
        registry, _, url = item.rpartition("=")
        host, *prefix = url.removeprefix("https://").removeprefix("http://").rstrip("/").split("/")
        registry = normalize_registry(registry or DOCKER_HUB)
        if not all(map(_REGISTRY.fullmatch, (registry, host.lower()))) or not all(map(_COMPONENT.fullmatch, prefix)):
            raise ValueError("expected [REGISTRY=]HOST[/PREFIX], such as ghcr.io=mirror.example.com/ghcr")
        mirrors[registry] = "/".join([host.lower(), *prefix])
    return mirrors


def apply_mirror(reference: Reference, mirrors: dict[str, str]) -> Reference:
    if reference.registry not in mirrors:
        return reference
    host, *prefix = mirrors[reference.registry].split("/")
    return Reference(host, "/".join([*prefix, reference.repository]), reference.version)
