"""Rewriting of a repository's history as if it had always been ablated.

Git executes a repository's config and hooks, so it runs in a sandbox. The worker only filters its export.
"""

import codecs
import os
from pathlib import Path
from typing import IO

from evalfleet.errors import HarnessError
from evalfleet.records.task import Task
from evalfleet.sandbox.base import Command, TruncatingBuffer
from evalfleet.workers.ablation.selection import AblationRules
from evalfleet.workers.runtime.context import JobContext

_GIT_TIMEOUT_SECONDS = 1800
_NEUTRAL_MESSAGE = b"Update\n"
# The index, the stashes and a detached HEAD are exported as refs, which preserves uncommitted work.
_EXPORT_SCRIPT = """
index=$(git write-tree)
git update-ref refs/carried/index "$(git -c user.name=x -c user.email=x commit-tree --no-gpg-sign -m x "$index")"
git symbolic-ref -q HEAD >/dev/null || git update-ref refs/carried/head HEAD
n=1000000
for stash in $(git stash list --format=%H); do git update-ref "refs/carried/stash/$((n += 1))" "$stash"; done
git log --all --no-show-signature --topo-order -M --diff-filter=R --name-status -z --format= >"$streams/renames"
cat "$(git rev-parse --git-path info/exclude)" >"$streams/exclude" 2>/dev/null || true
git fast-export --signed-tags=strip --reencode=yes --glob='refs/*' >"$streams/old"
"""
_IMPORT_SCRIPT = """
if [ -e "$streams/new" ]; then
    git fast-import --force --quiet <"$streams/new"
    git read-tree refs/carried/index
    git update-index -q --refresh >/dev/null || true
    git symbolic-ref -q HEAD >/dev/null || git update-ref --no-deref HEAD refs/carried/head
    git stash clear
    (cd "$(git rev-parse --git-dir)" && rm -rf logs ./*_HEAD COMMIT_EDITMSG)
    git for-each-ref --sort=-refname --format='%(objectname) %(subject)' refs/carried/stash |
        while read -r stash subject; do git -c user.name=x -c user.email=x stash store -m "$subject" "$stash"; done
fi
git for-each-ref --format='delete %(refname)' refs/carried | git update-ref --stdin
[ ! -s "$streams/exclude" ] || cat "$streams/new-exclude" >"$(git rev-parse --git-path info/exclude)"
rm -f "$(git rev-parse --git-path objects)"/pack/*.keep
git gc --quiet --prune=now
"""


def rewrite_history(context: JobContext, root: Path, prefix: str, rules: AblationRules) -> None:
    """`prefix` is the repository's path relative to `root`: "" or a path that ends in a slash."""
    with context.cache.open_temporary_directory() as streams, context.open_sandbox(Task(directory=""), None) as sandbox:
        sandbox.env["streams"] = sandbox.mount_path(streams, "/run/streams", writable=True)
        sandbox.env["repository"] = f"{sandbox.mount_path(root, '/run/base', writable=True)}/{prefix}"

        def run_git(script: str) -> None:
            output = TruncatingBuffer()
            result = sandbox.run(Command(["sh", "-ec", f'cd "$repository"\n{script}'], _GIT_TIMEOUT_SECONDS, output))
            if result.code != 0:
                raise HarnessError(f"git could not ablate the history in {prefix}.git: {result.reason or output}")

        run_git(_EXPORT_SCRIPT)
        renames = (streams / "renames").read_bytes().decode(errors="surrogateescape").split("\0")
        for old_path, new_path in zip(renames[1::3], renames[2::3], strict=True):  # the newest first
            if rules.is_removed(prefix + new_path) and not os.path.lexists(root / prefix / old_path):
                rules.former_paths.add(prefix + old_path)
        with (streams / "old").open("rb") as old, (streams / "new").open("xb") as new:
            changed = _ExportFilter(old, new, prefix, rules).copy_stream()
        with (streams / "new-exclude").open("xb") as exclude:
            exclude.write(rules.eraser.erase_from_file(f"{prefix}.gitignore", (streams / "exclude").read_bytes()))
        if not changed:
            (streams / "new").unlink()
        run_git(_IMPORT_SCRIPT)


class _ExportFilter:
    """Copies a fast-export stream. Each blob is deferred until a commit gives its path."""

    def __init__(self, source: IO[bytes], target: IO[bytes], prefix: str, rules: AblationRules) -> None:
        self._source, self._target, self._prefix, self._rules = source, target, prefix, rules
        self._blobs: dict[bytes, tuple[int, int]] = {}
        self._changed = False

    def copy_stream(self) -> bool:
        """Return whether the history changed."""
        while line := self._source.readline():
            if line == b"blob\n":
                mark, size = self._source.readline().split()[1], int(self._source.readline().split()[1])
                self._blobs[mark] = self._source.tell(), size
                self._source.seek(size + 1, 1)
            elif line.startswith(b"commit "):
                self._copy_commit(line)
            elif line.startswith(b"data "):
                self._write_data(self._read_message(line))
                self._source.readline()
            else:
                self._target.write(line)
        return self._changed

    def _copy_commit(self, line: bytes) -> None:
        while not line.startswith(b"data "):
            self._target.write(line)
            line = self._source.readline()
        message = self._read_message(line)
        lines = list(iter(lambda: self._source.readline().rstrip(b"\n"), b""))
        ancestry = [line for line in lines if line.startswith((b"from ", b"merge "))]
        changes = lines[len(ancestry) :]
        kept = [change for change in changes if not self._rules.is_removed(self._parse_path(change))]
        self._changed |= kept != changes
        # The commit stays, so that HEAD~2 means the same in every arm, but its message would reveal the removal.
        self._write_data(_NEUTRAL_MESSAGE if changes and not kept else message)
        self._target.writelines(line + b"\n" for line in ancestry)
        for change in kept:
            self._copy_file_change(change)
        for path in sorted(self._rules.added_paths) if not ancestry else ():
            if path.startswith(self._prefix):
                self._write_replacement(path)
        self._target.write(b"\n")

    def _copy_file_change(self, change: bytes) -> None:
        path = self._parse_path(change)
        if change.startswith(b"M 160000 ") or (change.startswith(b"D ") and path not in self._rules.added_paths):
            self._target.write(change + b"\n")
        elif path in self._rules.replacements:
            self._write_replacement(path)
        else:
            _, mode, mark, name = change.split(b" ", 3)
            (start, size), position = self._blobs[mark], self._source.tell()
            self._source.seek(start)
            data = self._source.read(size)
            self._source.seek(position)
            editable = mode != b"120000" and self._rules.is_editable(path, size)
            erased = self._rules.eraser.erase_from_file(path, data) if editable else data
            self._changed |= erased != data
            self._target.write(b"M %s inline %s\n" % (mode, name))
            self._write_data(erased)

    def _write_replacement(self, path: str) -> None:
        entry = self._rules.replacements[path]
        name = b"".join(b"\\%03o" % byte for byte in path.removeprefix(self._prefix).encode())
        self._target.write(b'M %s inline "%s"\n' % (b"755" if entry.mode & 0o100 else b"644", name))
        self._write_data(entry.read())
        self._changed = True

    def _parse_path(self, change: bytes) -> str:
        name = change.split(b" ", 3 if change.startswith(b"M ") else 1)[-1]
        if name.startswith(b'"'):
            name = codecs.decode(name[1:-1], "unicode_escape").encode("latin-1")
        return self._prefix + name.decode(errors="surrogateescape")

    def _read_message(self, header: bytes) -> bytes:
        old = self._source.read(int(header.split()[1]))
        text = self._rules.eraser.erase_from_prose(old.decode(errors="surrogateescape"))
        new = text.encode(errors="surrogateescape")
        self._changed |= new != old
        return new if new.strip() or new == old else _NEUTRAL_MESSAGE

    def _write_data(self, data: bytes) -> None:
        self._target.writelines((b"data %d\n" % len(data), data, b"\n"))
