"""The same search as an MCP server: over stdio, or with a port as its argument, over HTTP on loopback."""

import sys

from mcp.server import MCPServer
from search import search

server = MCPServer("docs", log_level="INFO" if sys.argv[1:] else "WARNING")


@server.tool()
def search_docs(query: str) -> list[str]:
    """The paths of the pages that best answer a question, the best first."""
    return search(query)


if sys.argv[1:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
else:
    server.run()
