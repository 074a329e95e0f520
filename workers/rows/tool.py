"""--mcp: a tool of an MCP server, over stdio or streamable HTTP."""

import asyncio
import json
import os
import time
from contextlib import suppress
from functools import partial
from typing import Any

from mcp import Client, StdioServerParameters
from mcp.client.oauth import BearerAuth
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types import CallToolResult, ContentBlock, EmbeddedResource, ResourceLink, TextContent, Tool

from evalfleet.errors import format_unknown_name_error, mask_passwords
from evalfleet.llm.errors import CallError
from evalfleet.records.plan import Subject
from evalfleet.rows.batch import Row
from evalfleet.rows.journal import Output
from evalfleet.workers.rows.calls import CallExecutor

_TOKEN_VARIABLE = "MCP_BEARER_TOKEN"


class _Connection:
    """Owns a client in a dedicated task, since the SDK requires the task that opened a client to close it."""

    def __init__(self, subject: Subject) -> None:
        self.ready: asyncio.Future[tuple[Client, list[Tool]]] = asyncio.get_running_loop().create_future()
        self.task = asyncio.create_task(self._keep_open(subject))

    async def _keep_open(self, subject: Subject) -> None:
        try:
            async with _create_client(subject) as client:
                page = await client.list_tools()
                tools = list(page.tools)
                while page.next_cursor:
                    page = await client.list_tools(cursor=page.next_cursor)
                    tools += page.tools
                self.ready.set_result((client, tools))
                await asyncio.Event().wait()
        except Exception as error:
            if not self.ready.done():
                self.ready.set_exception(error)


def _create_client(subject: Subject) -> Client:
    if subject.url:
        token = os.environ.get(_TOKEN_VARIABLE, "").strip()
        auth = BearerAuth(token) if token else None
        return Client(subject.url, cache=None, auth=auth, keep_open_on_network_error=True)
    command, *arguments = subject.argv or []
    server = StdioServerParameters(command=command, args=arguments, env=dict(os.environ), cwd=subject.cwd)
    return Client(server, cache=None)


class McpTool:
    def __init__(self, executor: CallExecutor, subject: Subject) -> None:
        self._executor, self._subject = executor, subject
        self._connections: list[_Connection] = []
        self._shared_connection: _Connection | None = None
        self._has_connected = False
        self._retry_lock = asyncio.Lock()

    async def close(self) -> None:
        for connection in self._connections:
            if not connection.task.cancelling():
                connection.task.cancel()
        await asyncio.gather(*(connection.task for connection in self._connections), return_exceptions=True)

    async def produce_output(self, row: Row) -> Output:
        with suppress(ConnectionError):
            return await self._executor.execute("the MCP server", partial(self._call_tool, row, is_shared=True))
        # One row can crash the server for all in flight, so each retries serially on a dedicated connection.
        async with self._retry_lock:
            return await self._executor.execute("the MCP server", partial(self._call_tool, row, is_shared=False))

    async def _call_tool(self, row: Row, *, is_shared: bool) -> Output:
        connection = self._shared_connection if is_shared else None
        if connection is None or connection.task.done():
            self._connections.append(connection := _Connection(self._subject))
            self._shared_connection = connection if is_shared else self._shared_connection
        try:
            client, tool = await self._find_tool(connection)
            start_time = time.monotonic()
            result = await client.call_tool(tool.name, self._build_arguments(tool, row.input))
        except (ConnectionClosedError, SessionNotFoundError) as error:
            if not is_shared:
                raise CallError("temporary", f"the MCP server disconnected: {_format_error(error)}") from None
            if self._shared_connection is connection:
                self._shared_connection = None
                connection.task.cancel()
            raise ConnectionError from None
        except (MCPError, RuntimeError) as error:
            raise CallError("row", f"the MCP server returned an error: {_format_error(error)}") from None
        finally:
            if not is_shared:
                connection.task.cancel()
        if result.is_error:
            raise CallError("row", f"the tool {tool.name} returned an error: {_format_error(_extract_text(result))}")
        return Output(_extract_text(result), seconds=round(time.monotonic() - start_time, 3))

    async def _find_tool(self, connection: _Connection) -> tuple[Client, Tool]:
        try:
            client, tools = await asyncio.shield(connection.ready)
        except Exception as error:
            message = f"cannot connect to the MCP server: {_format_error(error)}."
            raise CallError("temporary" if self._has_connected else "run", message) from None
        self._has_connected = True
        for tool in tools:
            if tool.name == self._subject.tool:
                return client, tool
        message = format_unknown_name_error("tool", self._subject.tool or "", [tool.name for tool in tools])
        raise CallError("run", f"MCP server: {message} (see --mcp-tool).")

    def _build_arguments(self, tool: Tool, text: str) -> dict[str, Any]:
        """Map `text` to one argument, unless it is a JSON object of the tool's arguments."""
        if self._subject.argument:
            return {self._subject.argument: text}
        properties, required = tool.input_schema.get("properties") or {}, tool.input_schema.get("required") or []
        with suppress(ValueError):
            if isinstance(parsed := json.loads(text), dict) and parsed and parsed.keys() <= properties.keys():
                return parsed
        names = required or list(properties) or ["query"]
        if "query" in names:
            return {"query": text}
        string_names = [name for name in names if '"string"' in json.dumps(properties.get(name))] or names
        # Guessing wrong would send an empty query, and every row would be graded as a miss.
        if len(string_names) > 1:
            raise CallError("run", f"the tool {tool.name} takes {', '.join(string_names)}; choose one with --mcp-arg.")
        return {string_names[0]: text}


def _extract_text(result: CallToolResult) -> str:
    parts = [part for part in map(_convert_block, result.content) if part is not None]
    structured = None if result.is_error else result.structured_content
    # Servers built on the SDK wrap a result that is not an object.
    if isinstance(structured, dict) and structured.keys() == {"result"}:
        structured = structured["result"]
    value = structured if structured is not None else parts if len(parts) > 1 else parts[0] if parts else ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _convert_block(block: ContentBlock) -> str | dict[str, object] | None:
    if isinstance(block, ResourceLink | EmbeddedResource):
        resource = block.resource if isinstance(block, EmbeddedResource) else block
        return resource.model_dump(mode="json", include={"uri", "name", "title", "text"}, exclude_none=True)
    return block.text if isinstance(block, TextContent) else None


def _format_error(error: object) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    text, token = str(error) or type(error).__name__, os.environ.get(_TOKEN_VARIABLE, "").strip()
    return mask_passwords(text.replace(token, "***") if token else text)[:300].rstrip(".")
