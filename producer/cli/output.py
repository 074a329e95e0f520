"""Printing. Results go to stdout; progress and log messages go to stderr."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from evalfleet.errors import mask_passwords
from evalfleet.text import sanitize_text


@contextmanager
def suppress_broken_pipe(stream: TextIO) -> Iterator[None]:
    """A reader that has exited, such as `head`, must affect neither the run nor its exit code."""
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        with open(os.devnull, "wb") as null_device:
            os.dup2(null_device.fileno(), stream.fileno())


def print_status(message: str) -> None:
    with suppress_broken_pipe(sys.stderr):
        print(sanitize_text(mask_passwords(message)), file=sys.stderr, flush=True)


def print_warning(message: str) -> None:
    print_status(f"warning: {message.removesuffix('.')}.")


def print_json(document: object) -> None:
    print(json.dumps(document, indent=2, default=str))


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        has_prefix = self.formatter is None and record.levelno >= logging.WARNING
        print_status(f"{record.levelname.lower()}: " * has_prefix + self.format(record))


_handler = _StderrHandler()


def configure_logging() -> None:
    logging.basicConfig(handlers=[_handler], level=logging.WARNING)
    _handler.setFormatter(None)
    logging.getLogger("evalfleet.producer").setLevel(logging.INFO)


def configure_service_logging() -> None:
    """Add timestamps, and the workers' own messages, for a long-running command."""
    _handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logging.getLogger("evalfleet").setLevel(logging.INFO)
