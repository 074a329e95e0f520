"""Reusing bases between runs, for tasks with `cache_setup`.

The record `bases/KEY.json` names a base's blobs. KEY digests what building it can read, except the network and the
clock. Those two are why reuse is never the default.
"""

import hashlib
import json
import os
import platform
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from evalfleet.errors import CorruptDataError, mask_passwords
from evalfleet.filesystem.trees import walk_tree
from evalfleet.network.mirrors import read_mirror_variables
from evalfleet.records.base import load_record
from evalfleet.records.evidence import BaseSnapshot
from evalfleet.records.task import Task
from evalfleet.sandbox.base import ImageSandbox
from evalfleet.store import layout
from evalfleet.store.blobs import claim_blobs, hash_stream
from evalfleet.workers.runtime.context import JobContext
from evalfleet.workers.runtime.versions import Pin

_BASE_FORMAT = 1
"""Increment it whenever the same inputs would give another base, as after a change to pruning or to an ablation."""


def reuse_or_build_base(
    context: JobContext, task: Task, list_inputs: Callable[[], object], build: Callable[[JobContext], BaseSnapshot]
) -> BaseSnapshot:
    """Return the cached base for `list_inputs()`, a JSON value, in this environment. On a miss, call `build`."""
    if not task.cache_setup:
        return build(context)
    plan, store = context.plan, context.store
    # The agent's own files change from run to run, so setup must not see them.
    context = replace(context, plan=plan.replace(options=plan.options.replace(shipped=[])))
    key = f"bases/{_hash_json([_BASE_FORMAT, _describe_environment(context, task), list_inputs()])}.json"
    with suppress(CorruptDataError):
        cached = load_record(store, key, BaseSnapshot)
        if (
            cached
            and (cached.built_by == plan.run or not plan.rebuild)
            and claim_blobs(store, plan.run, cached.list_blobs())
        ):
            return cached
    base = build(context)
    # This replaces a record that is corrupt, has lost a blob, or is being rebuilt. Every writer's base is valid.
    store.put(key, base.model_copy(update={"built_by": plan.run}).encode())
    return base


def hash_directory(directory: Path) -> str:
    """Digest all that copying `directory` into a workspace preserves."""
    return _hash_json(
        [
            [entry.path, entry.kind, entry.mode, hash_stream(entry.open()) if entry.kind == "file" else entry.target]
            for entry in walk_tree(directory)
        ]
    )


def _describe_environment(context: JobContext, task: Task) -> dict[str, object]:
    pins = (load_record(context.store, layout.get_pin_key(context.plan.run, name), Pin) for name in task.requires)
    with context.open_setup_sandbox(task, None) as sandbox:
        description: dict[str, object] = {
            "platform": [platform.system(), platform.machine(), context.machine.backend.name],
            "workspace": sandbox.workspace_path,
            "variables": sandbox.env,
            "includes": [[item.digest, item.history_digest] for item in task.shipped],
            "network": [task.allow_hosts, {name: mask_passwords(url) for name, url in read_mirror_variables().items()}],
        }
        if isinstance(sandbox, ImageSandbox):
            return description | {"image": sandbox.image_digest, "user": task.user}
        return description | {
            "home_files": {path: data.hex() for path, data in context.machine.backend.environment.home_files.items()},
            "programs": _list_programs(os.get_exec_path()),
            # A version manager's shim stays the same file when the version that it selects changes.
            "versions": [pin and pin.value for pin in pins],
        }


def _list_programs(directories: Iterable[str]) -> list[tuple[str, int, int]]:
    """Return the path, size and mtime of each program, which change when it is upgraded."""
    programs = []
    for directory in {os.path.realpath(directory) for directory in directories if directory.startswith("/")}:
        with suppress(OSError):
            for entry in os.scandir(directory):
                with suppress(OSError):  # a broken symlink
                    programs.append((entry.path, entry.stat().st_size, entry.stat().st_mtime_ns))
    return sorted(programs)


def _hash_json(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
