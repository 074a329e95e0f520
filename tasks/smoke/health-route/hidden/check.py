import threading
from http.client import HTTPConnection
from http.server import HTTPServer

from server import Handler

server = HTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()


def get(path):
    connection = HTTPConnection(*server.server_address)
    connection.request("GET", path)
    reply = connection.getresponse()
    return reply.status, reply.read()


assert get("/health") == (200, b"ok")
assert get("/") == (200, b"welcome")
assert get("/other")[0] == 404
print("3 checks passed")
