"""Upgrades in node_modules, in the layouts of npm, pnpm and Yarn."""

import posixpath
import re
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from evalfleet.filesystem.trees import Entry, list_ancestors
from evalfleet.graders.base import GradingContext
from evalfleet.graders.dependencies import releases
from evalfleet.graders.files.contents import is_unchanged, read_json_object, resolve_link_target

_PACKAGE = re.compile(rf"(?:.*/)?node_modules/({releases.NAME_PATTERN})")
_RENAMED_ON_INSTALL = (".gitignore", ".npmignore")
_INSTALL_SCRIPT = re.compile(rb'"(pre|post)?install" *:')
_UNPUBLISHED = r"\b(ETARGET|E404|ENOTCACHED)\b"


@dataclass
class NodePackage:
    name: str
    version: str
    path: str
    directory: str
    """The location of its files, which differs from `path` if that is a symlink."""

    def find_release_paths(self, context: GradingContext) -> set[str]:
        release, installed = self._read_release(context), _list_descendants(self.directory, context.after)
        if not release:
            return set()
        files = {name: entry for name, entry in installed.items() if entry.kind != "directory"}
        mismatches = (
            name not in files or files[name].kind != "file" or not _is_same_content(files[name].read(), content)
            for name, content in release.items()
            if not name.endswith(_RENAMED_ON_INSTALL)
        )
        own_paths = {name for name in installed if name.partition("/")[0] != "node_modules"}
        added = [name for name in own_paths & (files.keys() - release.keys()) if not name.endswith(_RENAMED_ON_INSTALL)]
        has_install_script = "binding.gyp" in release or _INSTALL_SCRIPT.search(release.get("package.json", b""))
        if any(mismatches) or (added and not has_install_script):
            if has_install_script:
                raise releases.UnverifiableReleaseError(
                    "it differs from its release, which its install script may explain"
                )
            return set()
        removed = _list_descendants(self.path, context.before).keys() - installed.keys()
        written = own_paths.union(release, *map(list_ancestors, release))
        return {
            *list_ancestors(self.path),
            self.path,
            *(f"{self.directory}/{name}" for name in written),
            *(f"{self.path}/{name}" for name in removed),
            *self._list_bin_links(context),
        }

    def _list_bin_links(self, context: GradingContext) -> Iterator[str]:
        for path, entry in context.after.items():
            if entry.kind == "link" and "/.bin/" in path and resolve_link_target(entry).startswith(f"{self.path}/"):
                yield path

    def _read_release(self, context: GradingContext) -> dict[str, bytes]:
        """Return the release's files, from a copy in the base or else from the registry."""
        archive = f"{self.name.removeprefix('@').replace('/', '-')}-{self.version}.tgz"
        for path, entry in context.before.items():
            directory, name = posixpath.split(path)
            if name == archive and entry.kind == "file":
                with entry.open() as file:
                    return _read_tarball(file)
            if name == "package.json" and "node_modules" not in directory:
                manifest = read_json_object(entry)
                if (manifest.get("name"), manifest.get("version")) == (self.name, self.version):
                    entries = _list_descendants(directory, context.before).items()
                    return {name: entry.read() for name, entry in entries if entry.kind == "file"}
        spec, network = f"{self.name}@{self.version}", releases.build_agent_network(context)
        pack = f'npm pack --ignore-scripts --pack-destination "$out" {spec}'
        script = pack if network else f"! command -v npm || {pack} --offline"
        with releases.fetch_release(context, script, _UNPUBLISHED) as output_directory:
            for tarball in output_directory.glob("*.tgz"):
                with tarball.open("rb") as file:
                    return _read_tarball(file)
        return {}


def find_node_upgrades(context: GradingContext) -> Iterator[NodePackage]:
    """Yield the packages that replace another version in the base, or were installed inside a package of the base."""
    for path, entry in context.after.items():
        if not (match := _PACKAGE.fullmatch(path)) or entry is context.before.get(path):
            continue
        old, directory = context.before.get(path), _resolve_directory(entry)
        old_manifest = read_json_object(context.before.get(f"{_resolve_directory(old)}/package.json")) if old else {}
        name = old_manifest.get("name", match[1])
        version = read_json_object(context.after.get(f"{directory}/package.json")).get("version")
        is_nested = any(parent in context.before and _PACKAGE.fullmatch(parent) for parent in list_ancestors(path))
        is_same_link = entry.kind == "link" and is_unchanged(old, entry)
        is_upgraded = (old or is_nested) and not is_same_link and version != old_manifest.get("version")
        if is_upgraded and re.fullmatch(f"{releases.NAME_PATTERN} {releases.VERSION_PATTERN}", f"{name} {version}"):
            yield NodePackage(str(name), str(version), path, directory)


def _resolve_directory(package: Entry) -> str:
    return resolve_link_target(package) if package.kind == "link" else package.path


def _list_descendants(directory: str, listing: dict[str, Entry]) -> dict[str, Entry]:
    prefix = f"{directory}/"
    return {path.removeprefix(prefix): entry for path, entry in listing.items() if path.startswith(prefix)}


def _is_same_content(installed: bytes, released: bytes) -> bool:
    """npm strips the carriage return from a program's `#!` line."""
    return installed in (released, released.replace(b"\r\n", b"\n", 1))


def _read_tarball(archive: IO[bytes]) -> dict[str, bytes]:
    """Return the files of `archive`, without the top-level directory."""
    try:
        with tarfile.open(fileobj=archive) as tar:
            files = ((member.name, tar.extractfile(member)) for member in tar if member.isfile())
            return {posixpath.normpath(name).partition("/")[2]: file.read() for name, file in files if file}
    except (tarfile.TarError, EOFError) as error:
        raise releases.UnverifiableReleaseError(f"its release could not be read: {error}") from None
