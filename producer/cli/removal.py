"""Showing what `delete` or `gc` would remove, and asking for confirmation."""

import sys
from dataclasses import asdict
from typing import Annotated

import typer
lazy from pydantic import ByteSize

from evalfleet.errors import UsageError
from evalfleet.producer.cli.output import print_json, print_status
from evalfleet.text import pluralize, sanitize_text
lazy from evalfleet.producer.api.cleanup import Removal

Yes = Annotated[bool, typer.Option("-y", "--yes", help="Do not ask for confirmation.")]
_MAX_LISTED_BLOBS = 10


def confirm_removal(removal: Removal, *, yes: bool, as_json: bool) -> bool:
    text = "\n".join([f"To remove from {removal.store}:", *(f"  {line}" for line in _describe_items(removal))])
    print_status(text) if as_json else print(sanitize_text(text), flush=True)
    if yes:
        return True
    if not sys.stdin.isatty():
        raise UsageError("nothing was removed, since there is no terminal to confirm on; pass --yes")
    print("Remove this? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def report_removal(removal: Removal, summary: str, *, as_json: bool) -> None:
    """Print `summary`, unless `removal` was declined."""
    if as_json:
        print_json(asdict(removal) | {"size": removal.size})
    else:
        print(summary if removal.is_applied or removal.is_empty else "Nothing was removed.")


def format_size(size: int) -> str:
    return ByteSize(size).human_readable(separator=" ")


def _describe_items(removal: Removal) -> list[str]:
    lines = []
    for run in removal.runs:
        retention = f"; its files stay until nothing needs them, as {', '.join(run.needed_by)} does" * bool(
            run.needed_by
        )
        lines.append(f"run {run.run} ({format_size(run.size)}){retention}")
    largest = sorted(removal.blobs, key=removal.blobs.__getitem__, reverse=True)
    lines += (f"blob {digest} ({format_size(removal.blobs[digest])})" for digest in largest[:_MAX_LISTED_BLOBS])
    if smaller := [removal.blobs[digest] for digest in largest[_MAX_LISTED_BLOBS:]]:
        lines.append(f"{pluralize(len(smaller), 'smaller blob')} ({format_size(sum(smaller))})")
    if sizes := removal.other_objects.values():
        lines.append(f"{pluralize(len(sizes), 'stale cache record or temporary object')} ({format_size(sum(sizes))})")
    return lines
