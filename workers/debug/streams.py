"""The user's side of a session: copying input to a pipe, and writing output."""

import os
import select
import termios
import threading
import tty
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from evalfleet.workers.debug import terminal_relay

_POLL_SECONDS = 0.1


class Streams(NamedTuple):
    """File descriptors."""

    stdin: int = 0
    stdout: int = 1
    stderr: int = 2

    @property
    def is_terminal(self) -> bool:
        return os.isatty(self.stdin) and os.isatty(self.stdout)


def write_all(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])
        with suppress(BlockingIOError):
            data = data[os.write(descriptor, data) :]


@contextmanager
def enter_raw_mode(terminal: int) -> Iterator[None]:
    original = tty.setraw(terminal, termios.TCSADRAIN)
    try:
        yield
    finally:
        # Flushing discards replies to any escape sequence of the sandbox, which the user's own shell would read.
        with suppress(termios.error):
            termios.tcsetattr(terminal, termios.TCSAFLUSH, original)


@contextmanager
def open_input_pipe(streams: Streams) -> Iterator[int]:
    """Yield the read end of a pipe, to which a thread copies the user's input."""
    (read_end, write_end), has_ended = os.pipe(), threading.Event()
    os.set_blocking(write_end, False)
    with suppress(OSError):  # so that any user of an image can open /dev/stdin
        os.fchmod(read_end, 0o644)

    def copy_input() -> None:
        with suppress(OSError, termios.error):  # a closed stdin is an empty one
            for data in _iter_input(streams, has_ended):
                while data and not has_ended.is_set():
                    if select.select([], [write_end], [], _POLL_SECONDS)[1]:
                        data = data[os.write(write_end, data) :]
        os.close(write_end)

    (thread := threading.Thread(target=copy_input, daemon=True)).start()
    try:
        yield read_end
    finally:
        has_ended.set()
        thread.join()
        os.close(read_end)


def _iter_input(streams: Streams, has_ended: threading.Event) -> Iterator[bytes]:
    """Yield the input until its end. For a terminal, yield frames, and an empty one when its size changes."""
    is_terminal, sent_size = streams.is_terminal, None
    while not has_ended.is_set():
        data = b""
        if select.select([streams.stdin], [], [], _POLL_SECONDS)[0] and not (data := os.read(streams.stdin, 1 << 16)):
            return
        if not is_terminal:
            yield data
        elif (size := termios.tcgetwinsize(streams.stdout)) != sent_size or data:
            sent_size = size
            yield terminal_relay.HEADER.pack(*size, len(data)) + data
