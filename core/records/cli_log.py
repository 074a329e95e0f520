"""cli.log: one JSON line for each call to a shimmed program, in call order."""

import json
import posixpath
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from evalfleet.records.base import FORMAT

AGENT_CALLER = "agent"
SHIM_LIST = "shims.txt"
"""The evidence file that lists the programs that were shimmed, so that "never called" differs from "not logged"."""


@dataclass(slots=True)
class ShimCall:
    number: int
    """Starts at 1."""
    time: str
    """ISO 8601, in UTC."""
    tool: str
    args: list[str]
    cwd: str
    caller: str = AGENT_CALLER
    """`agent`, or the tool and first argument of the shimmed call that this one is nested in, such as `make test`."""
    under: int | None = None
    """The number of that call."""
    parent: str = ""
    """The process that made the call, as `PID NAME`, with the pid that the worker sees."""

    def encode(self) -> bytes:
        fields = {name: getattr(self, name) for name in self.__slots__}
        return json.dumps({"format": FORMAT, **fields}, ensure_ascii=False).encode() + b"\n"


def read_calls(path: Path) -> Iterator[ShimCall]:
    with path.open(encoding="utf-8", errors="replace", newline="\n") as lines:
        for fields in map(json.loads, lines):
            yield ShimCall(**{name: fields[name] for name in ShimCall.__slots__})


def get_shim_directory(workspace_path: str) -> str:
    """Return the path of the shims inside the sandbox, for either backend."""
    return posixpath.join(posixpath.dirname(workspace_path), "run/bin")
