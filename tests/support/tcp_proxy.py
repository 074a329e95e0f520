"""A loopback proxy that makes a real server behave like a faulty one."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


@contextmanager
def run_proxy(server, rewrite):
    """Yield the proxy's port. `rewrite(chunk)` gives the bytes to send to `server`, or None to drop the connection."""

    def forward_bytes(source, target, transform):
        with suppress(OSError):
            while (chunk := source.recv(1 << 20)) and (chunk := transform(chunk)):
                target.sendall(chunk)
        for connection in source, target:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection((server.host, server.port)) as upstream:
                threading.Thread(target=forward_bytes, args=(upstream, self.request, bytes), daemon=True).start()
                forward_bytes(self.request, upstream, rewrite)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy.server_address[1]
        finally:
            proxy.shutdown()
