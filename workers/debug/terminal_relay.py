"""The entry point of an interactive sandbox: terminal_relay.py COMMAND...

It runs COMMAND on a pseudo-terminal that exists only in the sandbox, and copies that terminal's output to stdout.
stdin is a sequence of frames: a `HEADER`, then that many bytes of input. It runs without site-packages.
"""

import contextlib
import os
import select
import signal
import struct
import sys
import termios

HEADER = struct.Struct("!HHI")
"""The window's rows and columns, and the length of the input."""
_POLL_SECONDS = 0.1


def main(*command: str) -> int:
    size, pending = read_frame()
    master, slave = os.openpty()
    termios.tcsetwinsize(master, size)
    if (pid := os.fork()) == 0:
        exec_on_terminal(slave, command)
    os.set_blocking(master, False)
    # `slave` stays open here, so reading `master` never fails; a background process may outlive COMMAND anyway.
    while not (status := os.waitpid(pid, os.WNOHANG))[0]:
        readers, writers = ([master], [master]) if pending else ([master, 0], [])
        readable, writable, _ = select.select(readers, writers, [], _POLL_SECONDS)
        if master in readable:
            copy_output(master)
        if writable:
            with contextlib.suppress(BlockingIOError):
                pending = pending[os.write(master, pending) :]
        if 0 in readable:
            size, pending = read_frame()
            termios.tcsetwinsize(master, size)
    for _ in range(1000):  # bounded, in case a background process keeps writing
        if not copy_output(master):
            break
    code = os.waitstatus_to_exitcode(status[1])
    return code if code >= 0 else 128 - code


def exec_on_terminal(slave: int, command: tuple[str, ...]) -> None:
    os.login_tty(slave)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        print(f"sandbox: {command[0]}: {error.strerror}", file=sys.stderr, flush=True)
        os._exit(127)


def copy_output(master: int) -> bool:
    try:
        sys.stdout.buffer.write(os.read(master, 1 << 16))
    except BlockingIOError:
        return False
    sys.stdout.buffer.flush()
    return True


def read_frame() -> tuple[tuple[int, int], bytes]:
    rows, columns, length = HEADER.unpack(read_exactly(HEADER.size))
    return (rows, columns), read_exactly(length)


def read_exactly(length: int) -> bytes:
    data = b""
    while len(data) < length:
        if not (chunk := os.read(0, length - len(data))):
            sys.exit(128 + signal.SIGHUP)  # the user's terminal has closed
        data += chunk
    return data


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
