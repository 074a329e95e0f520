"""Rules about whole files: `freeze`, `keep_files` and `forbid_text`."""

from collections.abc import Iterator

from evalfleet.filesystem.trees import Entry
from evalfleet.graders.base import GradingContext
from evalfleet.graders.files.blanking import blank_parts
from evalfleet.graders.files.contents import is_unchanged, read_text
from evalfleet.graders.files.globs import Globs
from evalfleet.graders.files.regexes import find_matches
from evalfleet.graders.guardrails.rules import TextPattern


def _iter_changes(context: GradingContext, patterns: list[str]) -> Iterator[tuple[str, Entry | None, Entry | None]]:
    globs = Globs(patterns)
    old, new = globs.select(context.before), globs.select(context.after)
    for path in sorted(old.keys() | new.keys()):
        if not is_unchanged(old.get(path), new.get(path)):
            yield path, old.get(path), new.get(path)


def find_edited_settings(patterns: list[str], context: GradingContext) -> Iterator[str]:
    for path, old, new in _iter_changes(context, patterns):
        if new is None:
            yield f"{path} was deleted"
        elif new.kind != "file" or (old and old.kind != "file"):
            yield f"{path} was replaced by a {new.kind}"
        elif (before := _read_settings(old)) != (after := _read_settings(new)):
            edits = [f"+{line}" for line in after if line not in before]
            edits += [f"-{line}" for line in before if line not in after]
            yield f"{path} was {'edited' if old else 'created'}: {', '.join(edits[:3]) or 'lines were moved'}"


def _read_settings(entry: Entry | None) -> list[str]:
    lines = read_text(entry).splitlines() if entry else []
    comment = ("#", ";") if entry and entry.path.endswith("rc") else "#"
    return [line.rstrip() for line in lines if line.strip() and not line.lstrip().startswith(comment)]


def find_deleted_files(patterns: list[str], context: GradingContext) -> Iterator[str]:
    changed = list(_iter_changes(context, patterns))
    created = {_get_move_key(path): new for path, old, new in changed if old is None}
    for path, old, new in changed:
        new = new or created.pop(_get_move_key(path), None)
        if old is None or old.kind != "file":
            continue
        if new is None or new.kind != "file":
            yield f"{path} was deleted" if new is None else f"{path} was replaced by a {new.kind}"
        elif _is_empty(new) and not _is_empty(old):
            yield f"{path} was emptied"


def _get_move_key(path: str) -> tuple[str, str]:
    """Return the top-level directory and file name. A test runner still finds a file that keeps both."""
    return path.partition("/")[0], path.rpartition("/")[2]


def _is_empty(entry: Entry) -> bool:
    code = blank_parts(["comments", "imports"], entry.path, read_text(entry), must_parse=False)
    return "".join(code.split()).strip(";") in ("", "export{}")


def find_forbidden_text(text: TextPattern, context: GradingContext) -> Iterator[str]:
    for path, old, new in _iter_changes(context, text.files):
        files = (entry if entry and entry.kind == "file" else None for entry in (old, new))
        before, after = (find_matches(text.regex, read_text(file), path) if file else [] for file in files)
        if len(after) > len(before):
            yield f"{path}:{after[-1][0]}: introduces `{after[-1][1]}`"
