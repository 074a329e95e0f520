"""The parts of a trial that are particular to an image: its base layers, its restoration, and lost processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from evalfleet.errors import HarnessError, LimitError
from evalfleet.filesystem.archive import enforce_size_limit, write_archive
from evalfleet.filesystem.trees import Entry, extract_entries
from evalfleet.filesystem.workspace import Workspace
from evalfleet.masking import Masker
from evalfleet.records.evidence import BaseSnapshot, Grade, GraderResult
from evalfleet.records.task import Ablation, Task
from evalfleet.sandbox.base import ImageSandbox, Sandbox
from evalfleet.settings import format_limit_error
from evalfleet.store.blobs import put_blob
from evalfleet.workers.runtime.context import JobContext
lazy from evalfleet.workers.ablation.apply import apply_ablation, find_ablated_home_paths


def store_layers(
    context: JobContext, sandbox: ImageSandbox, parent: BaseSnapshot | None, masker: Masker | None = None
) -> list[str]:
    """Store the change that `sandbox` has made to `parent`. Return the digests of all layers above the image."""
    layers, scratch = parent.layers if parent else [], context.create_scratch_directory()
    entries = list(sandbox.iter_root_changes(include_workspace=True))
    if masker:
        entries = [entry for entry, _ in masker.mask_entries(entries, context.create_scratch_directory())]
    if not entries:
        return layers
    write_archive(entries, scratch / "layer")
    return [*layers, put_blob(context.store, scratch / "layer", run=context.plan.run)]


def copy_workdir(context: JobContext, task: Task, sandbox: ImageSandbox, target: Path) -> Path:
    """Copy the workdir to the new directory `target`, as the state that diffs and file graders start from."""
    limits = context.plan.limits
    try:
        if sandbox.workspace_path == "/":
            raise LimitError("its workdir is /")
        message = format_limit_error(f"its workdir {sandbox.workspace_path}", limits, "max_bundle")
        entries = enforce_size_limit(sandbox.iter_workspace_entries(), limits.max_bundle, message)
    except LimitError as error:
        if any(grader.type != "reward" for grader in task.graders):  # the only type that reads no base
            raise HarnessError(f"{error}; set the task's `workdir` to a smaller directory") from None
        entries = []
    target.mkdir()
    extract_entries(entries, target)
    return target


@contextmanager
def open_git_sandbox(context: JobContext, task: Task, sandbox: Sandbox) -> Iterator[Sandbox]:
    """Yield `sandbox`, or for an image without git, a host sandbox whose change is then applied to its workdir."""
    if not isinstance(sandbox, ImageSandbox) or sandbox.has_program("git"):
        yield sandbox
        return
    base = copy_workdir(context, task, sandbox, context.create_scratch_directory() / "base")
    spec = replace(sandbox.spec, scratch=context.create_scratch_directory(), base=base, home=None)
    yield (host_sandbox := context.machine.backend.create_sandbox(spec))
    sandbox.workspace.apply_entries(host_sandbox.workspace.iter_changes())


def ablate_sandbox(context: JobContext, sandbox: ImageSandbox, ablation: Ablation) -> Path:
    """Apply `ablation` to the workdir and HOME of `sandbox`. Return an ablated copy of the workdir."""
    copy = Workspace(sandbox.spec.base, sandbox.spec.scratch / "w")
    apply_ablation(context, copy.root, ablation)
    sandbox.workspace.apply_entries(copy.iter_changes())
    for path in find_ablated_home_paths(sandbox.home.root, ablation):
        parent, _, name = f"{sandbox.home_path}/{path}".rpartition("/")
        if (sandbox.home.root / path).parent.is_dir():
            sandbox.write_entries(parent, [Entry(name, "deleted")])
    return copy.root


def check_restored_grades(grades: list[GraderResult], original: Grade | None) -> None:
    """Raise `HarnessError` if one of `grades`, reached without the agent's processes, may be worse for that reason."""
    original_grades = {result.id: result for result in original.grades} if original else {}
    for result in grades:
        earlier = original_grades.get(result.id)
        if earlier is None or earlier.status == "error":
            is_reliable = result.status == "pass"
        else:
            is_reliable = (result.status == "pass" or earlier.status == "fail") and _get_score(result) >= _get_score(
                earlier
            )
        if not is_reliable:
            raise HarnessError(
                "this trial cannot be regraded: the agent left processes running, which are not stored, and the "
                f"grader {result.id} may need them\n{result.detail}".strip()
            )


def _get_score(result: GraderResult) -> float:
    return float(result.status == "pass") if result.score is None else result.score
