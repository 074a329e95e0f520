import os
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import Annotated

from typer import Option

from evalfleet.producer.cli import flags
from evalfleet.producer.cli.commands.show import TrialName
from evalfleet.producer.cli.output import print_status
from evalfleet.store import layout
lazy from evalfleet.producer.api.debugging import find_task_trial, iter_logs
lazy from evalfleet.producer.api.run import load_run
lazy from evalfleet.producer.cli.terminal import print_blocks
lazy from evalfleet.records.evidence import TrialError
lazy from evalfleet.reports.formats.document import Verbatim
lazy from evalfleet.reports.views.trial_report import format_event
lazy from evalfleet.reports.views.trial_view import TrialView, describe_tool_calls
lazy from evalfleet.runs.live import get_transcript_format
lazy from evalfleet.transcripts import GATEWAY, create_reader
lazy from evalfleet.transcripts.events import TranscriptEvent


def main(
    run: flags.RunName,
    trial: TrialName,
    follow: Annotated[bool, Option("-f", "--follow", help="Keep printing until the agent has ended.")] = False,
    raw: Annotated[
        bool | None,
        Option("--raw/--parsed", help="The agent's own lines, or its events. [default: --parsed on a terminal]"),
    ] = None,
    file: Annotated[str, Option(metavar="NAME", help="The log to print, such as stderr.log.")] = layout.TRANSCRIPT,
    store: flags.StoreUrl = flags.DEFAULT_STORE,
    broker: flags.UnusedBroker = None,
) -> None:
    """Print a trial's transcript, even while it is running. Secrets are masked.

    \b
    Examples:
      evalfleet logs latest fix-parser --follow
      evalfleet logs latest fix-parser.claude.2 | jq .type
    """
    loaded = load_run(run, store=store, broker="")
    plan, selected = find_task_trial(loaded, trial)
    formats = {layout.TRANSCRIPT: get_transcript_format(plan, selected), layout.CONVERSATION: GATEWAY}
    is_parsed = file in formats and (sys.stdout.isatty() if raw is None else not raw)
    attempts = groupby(iter_logs(loaded, selected.id, follow=follow, file=file), attrgetter("attempt"))
    attempt_count = 0
    for attempt_count, (_, chunks) in enumerate(attempts, 1):
        if attempt_count > 1:
            print_status(f"note: {selected.id} was retried; the next attempt follows.")
        contents = (chunk.data for chunk in chunks)
        if is_parsed:
            for event in describe_tool_calls(_parse_events(contents, formats[file])):
                print_blocks([Verbatim(format_event(event))])
        else:
            _print_raw(contents)
    view = TrialView(loaded.store, plan, selected)
    if isinstance(view.record, TrialError):
        print_status(f"note: {selected.id} ended in an error: {view.record.message.partition(chr(10))[0]}")
    elif not attempt_count:
        state = "has no" if view.evidence else "has not yet written to its" if view.marker else "has not started a"
        print_status(f"note: {selected.id} {state} {file}.")
    if file == layout.TRANSCRIPT and layout.CONVERSATION in view.files:
        print_status(f"note: --file {layout.CONVERSATION} has the agent's messages and tool calls.")


def _parse_events(contents: Iterable[bytes], transcript_format: str) -> Iterator[TranscriptEvent]:
    reader = create_reader(transcript_format)
    for data in contents:
        yield from reader.feed(data)
    yield from reader.close()


def _print_raw(contents: Iterable[bytes]) -> None:
    """Copy the bytes to a pipe or a file. A terminal or a CI runner, which could execute them, gets sanitized text."""
    for data in contents:
        if sys.stdout.isatty() or "GITHUB_ACTIONS" in os.environ:
            print_blocks([Verbatim(data.decode(errors="replace").removesuffix("\n"))])
        else:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
