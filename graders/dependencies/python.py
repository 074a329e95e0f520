"""Upgrades in a Python environment, where each package has a NAME-VERSION.dist-info directory."""

import csv
import os
import posixpath
import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass

from evalfleet.filesystem.trees import list_ancestors, walk_tree
from evalfleet.graders.base import GradingContext
from evalfleet.graders.dependencies.releases import VERSION_PATTERN, build_agent_network, fetch_release
from evalfleet.graders.files.contents import is_unchanged, read_text_or_empty

_DIST_INFO = re.compile(rf"(?P<name>\w[\w.]*)-(?P<version>{VERSION_PATTERN})\.dist-info")
_INSTALLER_FILES = re.compile(
    r".*\.dist-info/(RECORD|INSTALLER|REQUESTED|direct_url\.json|uv_\w+\.json)|.*__pycache__.*"
)
# The messages of pip and uv. pip also prints "from versions: none" when the index is unreachable.
_UNPUBLISHED = r"from versions: \d|no version of"
_INSTALL_SCRIPT = """
if {python} -I -m pip --version; then exec {python} -I -m pip install --ignore-installed --no-compile {options}; fi
exec uv pip install --python {python} {options}
"""


@dataclass
class PythonPackage:
    name: str
    version: str
    site: str
    record: str
    """The path of the old version's RECORD file."""

    def find_release_paths(self, context: GradingContext) -> set[str]:
        """Console scripts depend on the installer, so the agent's are kept only if they are identical."""
        written: set[str] = set()
        if not (script := self._build_install_script(context)):
            return written
        with fetch_release(context, script, _UNPUBLISHED) as prefix:
            for site in (dist_info.parent for dist_info in prefix.glob("**/*-packages/*.dist-info")):
                for entry in (entry for entry in walk_tree(prefix) if entry.kind == "file"):
                    name = os.path.relpath(prefix / entry.path, site)
                    path = posixpath.normpath(f"{self.site}/{name}")
                    if _INSTALLER_FILES.fullmatch(name) or is_unchanged(entry, context.after.get(path)):
                        written.add(path)
                    elif not name.startswith("../"):
                        return set()
        if not written:
            return written
        listed = (row[0] for row in csv.reader(read_text_or_empty(context.before.get(self.record)).splitlines()) if row)
        old = {posixpath.normpath(f"{self.site}/{name}") for name in listed}
        return written.union(*map(list_ancestors, written), old.union(*map(list_ancestors, old)) - context.after.keys())

    def _build_install_script(self, context: GradingContext) -> str | None:
        """Return None if the agent had no source for this release."""
        file_name = re.compile(
            rf"(?i){re.sub(r'[._]', '[._-]', self.name)}-{re.escape(self.version)}(-.*whl|\.tar\.gz)"
        )
        local_archive = next((path for path in context.before if file_name.fullmatch(posixpath.basename(path))), None)
        if not local_archive and not build_agent_network(context):
            return None
        venv = next((parent for parent in list_ancestors(self.site) if f"{parent}/pyvenv.cfg" in context.before), None)
        python = shlex.quote(f"./{venv}/bin/python") if venv else "python3"
        requirement = shlex.quote(f"./{local_archive}" if local_archive else f"{self.name}=={self.version}")
        return _INSTALL_SCRIPT.format(python=python, options=f'--no-deps --prefix "$out" {requirement}')


def find_python_upgrades(context: GradingContext) -> Iterator[PythonPackage]:
    """Yield the packages that replace another version in the base."""
    removed = (path for path in context.before if path.endswith(".dist-info") and path not in context.after)
    replaced = {_get_package_key(path): path for path in removed}
    for path in (path for path in context.after if path.endswith(".dist-info")):
        site, name = posixpath.split(path)
        match, old = _DIST_INFO.fullmatch(name), replaced.get(_get_package_key(path))
        # A package installed from a directory is the project itself; an unrelated release may share its name.
        if match and old and "dir_info" not in read_text_or_empty(context.before.get(f"{old}/direct_url.json")):
            yield PythonPackage(match["name"], match["version"], site, f"{old}/RECORD")


def _get_package_key(dist_info: str) -> tuple[str, str]:
    site, name = posixpath.split(dist_info)
    return site, name.partition("-")[0].lower().replace(".", "_")
