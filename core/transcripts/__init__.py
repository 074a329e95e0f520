"""Parsing of any agent's transcript into common events and a summary."""

import importlib
import pkgutil
from collections.abc import Iterator
from pathlib import Path

from evalfleet.transcripts import formats
from evalfleet.transcripts.events import TranscriptEvent
from evalfleet.transcripts.reader import TranscriptReader

TEXT, GATEWAY = "text", "gateway"


def list_formats() -> list[str]:
    return [TEXT, *(module.name for module in pkgutil.iter_modules(formats.__path__))]


def create_reader(transcript_format: str) -> TranscriptReader:
    if transcript_format == TEXT or transcript_format not in list_formats():
        return TranscriptReader()
    reader: TranscriptReader = importlib.import_module(f"{formats.__name__}.{transcript_format}").READER()
    return reader


def read_events(path: Path, transcript_format: str) -> Iterator[TranscriptEvent]:
    for index, event in enumerate(_parse_file(path, create_reader(transcript_format)), 1):
        event.index = index
        yield event


def _parse_file(path: Path, reader: TranscriptReader) -> Iterator[TranscriptEvent]:
    with path.open("rb") as file:
        while chunk := file.read(1 << 16):
            yield from reader.feed(chunk)
    yield from reader.close()
