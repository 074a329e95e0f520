"""Reading the agent's transcript and final answer."""

from collections.abc import Iterator

from evalfleet.graders.base import GradingContext
from evalfleet.graders.files.contents import MAX_TEXT_BYTES
from evalfleet.store import layout
from evalfleet.transcripts import GATEWAY, TEXT, read_events
from evalfleet.transcripts.events import TranscriptEvent


def read_transcript(context: GradingContext) -> Iterator[TranscriptEvent]:
    if transcript := context.get_file(context.evidence.agent.transcript_file):
        yield from read_events(transcript, context.evidence.agent.transcript_format)


def has_tool_calls(context: GradingContext) -> bool:
    """Return False if the agent may have acted in ways that its transcript cannot show."""
    if (transcript_format := context.evidence.agent.transcript_format) == GATEWAY:
        return any(event.kind == "tool_call" for event in read_transcript(context))
    return transcript_format != TEXT


def get_final_answer(context: GradingContext) -> TranscriptEvent:
    """Return the answer or the last message, followed by the last `MAX_TEXT_BYTES` of any plain-text output."""
    transcript_format, answer = context.evidence.agent.transcript_format, TranscriptEvent("answer", 1)
    for event in () if transcript_format == TEXT else read_transcript(context):
        answer = event if event.kind in ("message", "answer") else answer
    if transcript_format in (TEXT, GATEWAY) and (transcript := context.get_file(layout.TRANSCRIPT)):
        with transcript.open("rb") as file:
            file.seek(max(0, transcript.stat().st_size - MAX_TEXT_BYTES))
            printed = file.read().decode(errors="replace").replace("\r\n", "\n")
        answer.text = printed if answer.text in printed else f"{answer.text}\n{printed}".removesuffix("\n")
    return answer
