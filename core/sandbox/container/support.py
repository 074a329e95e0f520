"""Checking whether a machine can run image sandboxes."""

import tempfile
from contextlib import closing
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from evalfleet.errors import HarnessError
from evalfleet.filesystem.trees import remove_path
from evalfleet.processes import run_probe
from evalfleet.sandbox import linux
from evalfleet.sandbox.container.container import Container
from evalfleet.sandbox.container.filesystem import ImageFileSystem
from evalfleet.sandbox.container.layers import write_system_layer
from evalfleet.sandbox.slot_namespace import enter_slot_namespace


def probe_container(scratch: Path) -> str | None:
    """Start an empty container from this slot process. Return why that failed, or None."""
    directory = Path(tempfile.mkdtemp(dir=scratch))
    try:
        write_system_layer({}, directory)
        (directory / "upper").mkdir()
        files = ImageFileSystem([directory / "layer"], directory / "upper")
        with closing(files), closing(Container()) as container:
            container.call("set_root", files.root_fd)
    except (HarnessError, OSError) as error:
        return str(error)
    finally:
        remove_path(directory)
    return None


def probe_container_in_child(scratch: Path) -> str | None:
    """`probe_container` for a process that is not a slot, and must keep its namespaces and its single thread."""
    killed_message = "the process that checks for image support was killed"
    return run_probe(partial(_send_probe_result, scratch), killed_message=killed_message)


def _send_probe_result(scratch: Path, parent: Connection) -> None:
    linux.adopt_orphans()
    parent.send(enter_slot_namespace().image_error or probe_container(scratch))
