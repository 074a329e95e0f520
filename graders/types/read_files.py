"""`read-files`: files that the agent must have read."""

from collections.abc import Iterator
from contextlib import suppress

from pydantic import Field
from wcmatch import glob

from evalfleet.errors import HarnessError
from evalfleet.graders.answers import get_final_answer, has_tool_calls, read_transcript
from evalfleet.graders.base import GradingContext
from evalfleet.graders.dev_loop.analyzer import iter_tool_calls
from evalfleet.graders.execution.static import ContextSnapshot, StaticGrader
from evalfleet.graders.files.contents import UnreadableError, read_text
from evalfleet.graders.files.globs import GlobList, Globs
from evalfleet.graders.shell import SimpleCommand, get_files_read
from evalfleet.records import cli_log
from evalfleet.records.verdict import Verdict
from evalfleet.store import layout


class ReadFilesGrader(StaticGrader):
    paths: GlobList = Field(min_length=1)
    """For each glob, at least one matching file must have been read."""
    any: bool = False
    """One of `paths` is enough."""

    def fetch(self, context: GradingContext) -> ContextSnapshot:
        return ContextSnapshot(
            context, after=False, files=[layout.TRANSCRIPT, layout.CONVERSATION, layout.CLI_LOG, cli_log.SHIM_LIST]
        )

    def check(self, context: GradingContext) -> Verdict:
        files_by_glob = {path: list(Globs([path]).select(context.before)) for path in self.paths}
        candidates = sorted({file for files in files_by_glob.values() for file in files})
        is_plain_text = not has_tool_calls(context)
        reads: dict[str, str] = {}
        for read_path, location in [*_list_tool_reads(context), *_list_shim_reads(context)]:
            for file in _expand_path(read_path.removeprefix(f"{context.evidence.workspace_path}/"), candidates):
                reads.setdefault(file, location)
        printed = get_final_answer(context).text if is_plain_text else ""
        reads = dict.fromkeys(_list_printed_files(printed, candidates, context), "printed in full") | reads
        unread = [path for path, files in files_by_glob.items() if reads.keys().isdisjoint(files)]
        if not unread or (self.any and reads):
            return Verdict(True, "\n".join(f"read {file} ({location})" for file, location in list(reads.items())[:20]))
        if printed and context.arm.agent == "command" and not context.get_file(cli_log.SHIM_LIST):
            raise HarnessError(
                "a plain-text transcript does not show what the agent read; give --transcript-format, "
                "or list the programs that it reads with under `shims`"
            )
        notes = {path: "" if files_by_glob[path] else " (the workspace has no such file)" for path in unread}
        if self.any:
            return Verdict(False, f"read none of {', '.join(path + note for path, note in notes.items())}")
        return Verdict.from_failures([f"never read {path}{note}" for path, note in notes.items()], "")


def _list_tool_reads(context: GradingContext) -> Iterator[tuple[str, str]]:
    failed_ids = {event.call_id for event in read_transcript(context) if event.kind == "tool_result" and event.failed}
    call_events = (event for event in read_transcript(context) if event.kind == "tool_call")
    calls = iter_tool_calls(
        read_transcript(context), context.evidence.agent.transcript_format, context.evidence.workspace_path
    )
    for event, call in zip(call_events, calls, strict=True):
        # A failed call read nothing, unless it ran several commands, of which only one may have failed.
        if not (event.call_id and event.call_id in failed_ids) or len(call.commands) > 1:
            paths = [*call.files_read, *(path for command in call.commands for path in get_files_read(command))]
            yield from ((path, f"transcript line {call.line}") for path in paths)


def _list_shim_reads(context: GradingContext) -> Iterator[tuple[str, str]]:
    log = context.get_file(layout.CLI_LOG)
    for call in cli_log.read_calls(log) if log else ():
        command = SimpleCommand([call.tool, *call.args], call.cwd)
        yield from ((path, f"cli.log call {call.number}") for path in get_files_read(command))


def _expand_path(read_path: str, candidates: list[str]) -> list[str]:
    if read_path in candidates:
        return [read_path]
    return glob.globfilter(candidates, read_path, flags=glob.GLOBSTAR) if glob.is_magic(read_path) else []


def _list_printed_files(printed: str, candidates: list[str], context: GradingContext) -> Iterator[str]:
    """Yield the files whose full content is in `printed`. A solution script has no tool calls to show its reads."""
    for file in candidates if printed else ():
        with suppress(UnreadableError):
            if (content := read_text(context.before[file]).strip()) and content in printed:
                yield file
