"""Detection of launches of a built binary, as opposed to a script or system tool."""

import posixpath
import re

from wcmatch import glob

from evalfleet.filesystem.trees import Entry
from evalfleet.graders.base import GradingContext
from evalfleet.graders.dev_loop.matching import PresetMatcher
from evalfleet.graders.shell import UNKNOWN, SimpleCommand
from evalfleet.graders.shell.commands import resolve_path, split_options

# ELF, then Mach-O: 32-bit, 64-bit and universal, in both byte orders.
_MAGIC_NUMBERS = set(map(bytes.fromhex, "7f454c46 feedface cefaedfe feedfacf cffaedfe cafebabe bebafeca".split()))
_SYSTEM_DIRECTORIES = ("/usr/", "/bin/", "/sbin/")
_COPY_PROGRAMS = ("cp", "mv", "ln", "install")
_MAJOR_VERSION = re.compile(r"/v\d+$")
_WILDCARD = re.compile(r"[*?[]")
_MAX_SYMLINK_DEPTH = 8


class BinaryTracker:
    """Tracks build outputs, because a binary may be outside the workspace or deleted before grading."""

    def __init__(self, matcher: PresetMatcher, context: GradingContext) -> None:
        self._matcher, self._preset, self._trees = matcher, matcher.preset, (context.after, context.before)
        self._paths: set[str] = set()
        self._names: set[str] = set()

    def record_command(self, command: SimpleCommand) -> None:
        if command.program in _COPY_PROGRAMS:
            match split_options(command.words[1:], ("-m",), permute=True)[1]:
                case [source, target] if self._is_binary(command.resolve_path(source)):
                    self._add_binary(command.cwd, target, posixpath.basename(source))
        elif build := self._matcher.find_match(command, self._preset.build):
            name = self._get_default_name(build.cwd, (build.operands or ["."])[0])
            if name is not None:
                self._add_binary(build.cwd, build.output or ".", name)

    def _get_default_name(self, cwd: str, source: str) -> str | None:
        """Return the default name of the binary built from `source`, or None if `source` is outside the workspace."""
        app = (self._matcher.app_names or [self._matcher.workspace])[0]
        source = source.removesuffix("...").rstrip("/") or "."
        if f"{source}/".startswith(f"{app}/"):
            source = f"{self._matcher.workspace}{source.removeprefix(app)}"
        elif re.match(r"[\w-]+\.[\w.-]+/", source):  # starts with a hostname, so it is a remote module
            return None
        relative_path = self._matcher.get_relative_path(resolve_path(cwd, source))
        if relative_path == ".":
            return posixpath.basename(_MAJOR_VERSION.sub("", app))
        return relative_path and posixpath.splitext(posixpath.basename(relative_path))[0]

    def _add_binary(self, cwd: str, target: str, default_name: str) -> None:
        path = resolve_path(cwd, target)
        entry = self.find_entry(path)
        if target.endswith(("/", ".")) or (entry and entry.kind == "directory") or re.search("/(bin|tmp)$", path):
            path = f"{path}/{default_name}"
        if (name := posixpath.basename(path)) != UNKNOWN and path != "/dev/null":
            self._paths |= {path, f"{path}/{default_name}"}  # `path` may be a deleted or external directory
            self._names.add(name)

    def is_launch(self, command: SimpleCommand) -> bool:
        program = command.words[0]
        if command.program in self._preset.programs:
            return False
        if "/" in program:
            return self._is_binary(self._resolve_glob(command.resolve_path(program)))
        # The `test` builtin takes precedence over PATH.
        on_path = program in self._names or any(self._is_binary(f"{cwd}/{program}") for cwd in command.path)
        return on_path and program != "test"

    def _resolve_glob(self, path: str) -> str:
        """Return the file that a shell would execute if `path` is a glob, else `path`."""
        if not _WILDCARD.search(path):
            return path
        files = (name for tree in self._trees for name in tree if tree[name].kind != "directory")
        known = [*self._paths, *(f"{self._matcher.workspace}/{name}" for name in files)]
        return min(glob.globfilter(known, path, flags=glob.GLOBSTAR | glob.CASE), default=path)

    def _is_binary(self, path: str) -> bool:
        if path in self._paths or self._matcher.is_path_match(path, self._preset.binaries):
            return True
        entry = self.find_entry(path)
        if entry is None or entry.kind != "file":
            return posixpath.basename(path) in self._names and not path.startswith(_SYSTEM_DIRECTORIES)
        with entry.open() as file:
            return file.read(4) in _MAGIC_NUMBERS and self._matcher.is_path_match(path, self._preset.native_binaries)

    def find_entry(self, path: str) -> Entry | None:
        """Return the final or base entry at `path`, following symlinks inside the workspace."""
        for _ in range(_MAX_SYMLINK_DEPTH):
            relative_path = self._matcher.get_relative_path(path)
            entry = next((tree[relative_path] for tree in self._trees if relative_path and relative_path in tree), None)
            if entry is None or entry.kind != "link":
                return entry
            path = resolve_path(posixpath.dirname(path), entry.target)
        return None
