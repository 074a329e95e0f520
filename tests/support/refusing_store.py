"""A proxy for a MinIO server that can answer 403 to every write, as S3 does after a change of policy."""

import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_DENIED = b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>"


class _Handler(BaseHTTPRequestHandler):
    protocol_version, wbufsize = "HTTP/1.1", -1

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.server.refuses_writes and self.command not in ("GET", "HEAD"):
            status, headers, data = 403, {}, _DENIED
        else:
            upstream = http.client.HTTPConnection(*self.server.upstream_address)
            upstream.request(self.command, self.path, body, dict(self.headers))
            response = upstream.getresponse()
            status, data = response.status, response.read()
            headers = {name: value for name in ("ETag", "Content-Type") if (value := response.getheader(name))}
            upstream.close()
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request

    def log_message(self, *args):
        pass


class RefusingStore(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, minio):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_address, self.refuses_writes = (minio.host, minio.port), False
        url = f"http://127.0.0.1:{self.server_port}"
        self.env = minio.env | {"AWS_ENDPOINT_URL": url, "EVALFLEET_STORE": minio.create_store_url()}
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def __exit__(self, *args):
        self.shutdown()
        self.server_close()

    def handle_error(self, *args):
        """Tests kill clients that hold a connection."""
