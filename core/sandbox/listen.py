"""listen.py CHANNEL ADDRESS:PORT,... COMMAND...: starts a command with a network where only bwrap may use namespaces.

It listens on the sandbox's loopback, sends the sockets to the worker over the descriptor CHANNEL and execs COMMAND,
so the proxy has no process that an agent could kill. It runs without site-packages.
"""

import errno
import os
import signal
import socket
import sys


def main(channel: str, addresses: str, *command: str) -> None:
    listeners = []
    for address in addresses.split(","):
        host, _, port = address.rpartition(":")
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listeners.append(socket.create_server((host, int(port)), family=family, backlog=1024))
        except OSError as error:
            sys.exit(f"cannot forward {address} to the worker's loopback: {error}")
    with socket.socket(fileno=int(channel)) as worker:
        # The worker reads one byte with the descriptors. The second stays unread, as the readiness flag.
        socket.send_fds(worker, [b".."], [listener.fileno() for listener in listeners])
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvp(command[0], command)
    except OSError as error:
        if error.errno == errno.ENOEXEC:  # a script with no #! line, which only a shell can run
            os.execv("/bin/sh", ["sh", "-c", 'exec "$@"', "sandbox", *command])
        print(f"sandbox: {command[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(127)


if __name__ == "__main__":
    main(*sys.argv[1:])
