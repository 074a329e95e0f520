"""Distinguishing an upgraded package from a modified one.

The agent can write any version number, so an upgrade counts only if its files match the release.
"""

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

from evalfleet.graders.base import GradingContext
from evalfleet.graders.dependencies.node import NodePackage, find_node_upgrades
from evalfleet.graders.dependencies.python import PythonPackage, find_python_upgrades
from evalfleet.graders.dependencies.releases import UnverifiableReleaseError


@dataclass
class Upgrades:
    paths: set[str] = field(default_factory=set)
    """The paths that verified upgrades wrote or deleted."""
    errors: list[str] = field(default_factory=list)
    """The reason for each upgrade that could not be verified."""


_CACHE: WeakKeyDictionary[GradingContext, Upgrades] = WeakKeyDictionary()


def verify_upgrades(context: GradingContext) -> Upgrades:
    """Return the trial's upgrades, computed once for all of its graders."""
    if context not in _CACHE:
        upgrades = Upgrades()
        packages: list[NodePackage | PythonPackage] = [*find_node_upgrades(context), *find_python_upgrades(context)]
        for package in packages:
            try:
                upgrades.paths |= package.find_release_paths(context)
            except UnverifiableReleaseError as error:
                upgrades.errors.append(f"{package.name} {package.version}: {error}")
        _CACHE[context] = upgrades
    return _CACHE[context]
