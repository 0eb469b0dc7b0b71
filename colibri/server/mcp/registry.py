"""Tool definition, discovery and dispatch, shared by every transport.

To add a tool, write one function decorated with `@tool` in a module of `colibri.server.mcp.tools`.
"""

import inspect
import logging
import pkgutil
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from importlib import import_module
from typing import Any, TypeVar

import msgspec

from colibri.api.access import bind_log
from colibri.api.log import Log
from colibri.api.results import Principal
from colibri.api.serving import find_current_project, is_read_only
from colibri.core.errors import ColibriError, StorageError
from colibri.core.findings import Progress
from colibri.server.mcp.arguments import ArgumentParser
from colibri.server.mcp.truncation import MAX_FINDINGS, truncate_text

T = TypeVar("T")
Envelope = dict[str, Any]
Handler = Callable[..., Awaitable[object]]
ProgressCallback = Callable[[float, float | None, str | None], Awaitable[None]]
Observer = Callable[[str, Envelope, float], None]
"""Called with a tool's name, its result envelope and its duration in seconds."""

ENVELOPE_SCHEMA = {
    "type": "object",
    "properties": {
        "ok": {"type": "boolean"},
        "data": {"type": "object"},
        "error": {
            "type": "object",
            "properties": {"code": {"type": "string"}, "message": {"type": "string"}},
        },
    },
    "required": ["ok"],
}
_MAX_MESSAGE_BYTES = 4000

logger = logging.getLogger("colibri.server")


class Call(msgspec.Struct, frozen=True):
    """The context that a tool receives in addition to its arguments."""

    log: Log
    send_progress: ProgressCallback | None = None
    project: str | None = None
    """The client's project directory, if the client started this server."""

    async def run_with_progress(self, updates: AsyncGenerator[Progress | T, None]) -> T:
        """Return the report of a long job, sending its progress and findings to the client."""
        findings: list[str] = []
        last_done = -1
        async with aclosing(updates):
            async for update in updates:
                if not isinstance(update, Progress):
                    report = update
                    continue
                findings += [f.message for f in update.findings[: MAX_FINDINGS - len(findings)]]
                if self.send_progress and update.done > last_done:  # MCP progress must increase
                    last_done = update.done
                    message = " ".join([f"Findings so far: {update.finding_count:,}.", *findings])
                    message = truncate_text(message, _MAX_MESSAGE_BYTES)
                    await self.send_progress(update.done, update.total, message)
        return report


class Tool(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    description: str
    parser: ArgumentParser
    handler: Handler
    writes: bool
    idempotent: bool
    core: bool
    long_running: bool


def tool(
    *,
    writes: bool = False,
    idempotent: bool = False,
    core: bool = False,
    long_running: bool = False,
) -> Callable[[Handler], Tool]:
    """Define a tool from `async def name(call: Call, *, argument: type = default, ...)`.

    The docstring is the tool's description, and `Annotated[type, describe_argument("...")]`
    describes an argument. The function returns the result's `data` (a Struct or dict) or raises
    ColibriError.

    `call.log` is bound to the caller's role. If a tool `writes`, `agent_id` has a default.
    `core` tools are enabled by `--tools core`. Only `long_running` tools can send progress.
    """

    def define_tool(handler: Handler) -> Tool:
        return Tool(
            name=handler.__name__,
            description=" ".join((inspect.getdoc(handler) or "").split()),
            parser=ArgumentParser(handler),
            handler=handler,
            writes=writes,
            idempotent=idempotent or not writes,
            core=core,
            long_running=long_running,
        )

    return define_tool


def discover_tools() -> list[Tool]:
    """Return every tool in the `tools` package: core tools first, and writers before readers."""
    package = import_module("colibri.server.mcp.tools")
    tools = {
        value.name: value
        for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        for value in vars(import_module(module.name)).values()
        if isinstance(value, Tool)
    }
    return sorted(tools.values(), key=lambda tool: (not tool.core, not tool.writes))


class ToolRegistry:
    def __init__(self, log: Log, *, core_only: bool = False) -> None:
        self.log = log
        self.tools = {tool.name: tool for tool in discover_tools() if tool.core or not core_only}
        self.observers: list[Observer] = []
        self._project = find_current_project()

    def list_tools(self, principal: Principal) -> list[Tool]:
        """Return the tools that `principal` may call."""
        can_write = principal.has_permission("write") and not is_read_only(self.log)
        can_read = principal.has_permission("read")
        return [tool for tool in self.tools.values() if (can_write if tool.writes else can_read)]

    async def call_tool(
        self,
        tool: Tool,
        arguments: object,
        principal: Principal,
        send_progress: ProgressCallback | None = None,
    ) -> Envelope:
        """Call `tool` and return its result envelope. An exception becomes an error envelope."""
        started = time.perf_counter()
        try:
            principal.check_permission("write" if tool.writes else "read")
            keywords = tool.parser.parse(arguments, principal.agent_id if tool.writes else None)
            project = None if principal.role else self._project
            call = Call(bind_log(self.log, principal), send_progress, project)
            result = await tool.handler(call, **keywords)
        except ColibriError as error:
            result = error
        except Exception as error:
            logger.exception("Tool %s failed.", tool.name)
            result = StorageError(
                f"{tool.name} failed unexpectedly ({type(error).__name__}); see the server's log."
            )
        envelope = make_envelope(result)
        for observer in self.observers:
            observer(tool.name, envelope, time.perf_counter() - started)
        return envelope


def make_envelope(result: object) -> Envelope:
    """Return `{ok, error}` if `result` is a ColibriError, and `{ok, data}` otherwise."""
    if isinstance(result, ColibriError):
        message = str(result).encode(errors="backslashreplace").decode()
        message = truncate_text(message, _MAX_MESSAGE_BYTES)
        return {"ok": False, "error": {"code": result.code, "message": message}}
    return {"ok": True, "data": msgspec.to_builtins(result)}


def make_tool_result(envelope: Envelope) -> dict[str, Any]:
    """Wrap `envelope` as the result of `tools/call`."""
    return {
        "content": [{"type": "text", "text": msgspec.json.encode(envelope).decode()}],
        "structuredContent": envelope,
        "isError": not envelope["ok"],
    }
