"""Server startup and shutdown, and the entry point of the stdio server."""

import asyncio
import gc
import signal
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import msgspec

from colibri.api.log import open_log
from colibri.api.monitoring import PeriodicVerification
from colibri.api.serving import listen_for_hooks, run_background_jobs
from colibri.server.mcp.handshake import parse_initialize_request
from colibri.server.mcp.pipes import StdioPipes, schedule_callback
from colibri.server.mcp.registry import ToolRegistry


class ServerSettings(msgspec.Struct, frozen=True, kw_only=True):
    db: str | None = None
    read_only: bool = False
    core_only: bool = False
    mask_thoughts: bool = True
    retain_every: float | None = None
    """The interval between runs of `retain`, in seconds."""
    verification: PeriodicVerification | None = None
    otlp_idle_seconds: float | None = None


@asynccontextmanager
async def open_registry(settings: ServerSettings) -> AsyncIterator[ToolRegistry]:
    """Open the log, start its background jobs, and yield its tools."""
    async with (
        open_log(
            settings.db, read_only=settings.read_only, mask_thoughts=settings.mask_thoughts
        ) as log,
        run_background_jobs(
            log, settings.retain_every, settings.verification, settings.otlp_idle_seconds
        ),
    ):
        registry = ToolRegistry(log, core_only=settings.core_only)
        gc.freeze()  # otherwise every full collection, and the exit, traverses the SDK's models
        yield registry


def install_signal_handlers(on_shutdown: Callable[[], None]) -> None:
    """Treat SIGINT and SIGTERM as a normal shutdown: run `on_shutdown` on the event loop."""
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        install_signal_handler(signal_number, on_shutdown)


def install_signal_handler(signal_number: int, on_signal: Callable[[], None]) -> None:
    loop = asyncio.get_running_loop()
    signal.signal(signal_number, lambda *_: schedule_callback(loop, on_signal))


async def serve_stdio(settings: ServerSettings) -> None:
    pipes = StdioPipes()
    install_signal_handlers(pipes.disconnect)
    async with open_registry(settings) as registry:
        if handshake := parse_initialize_request(pipes.peek_line()):
            await pipes.read_line()
            pipes.write_line(msgspec.json.encode(handshake.make_response()))
            await asyncio.sleep(0)  # flushes the response
        gc.disable()  # the import creates many objects and no garbage
        with pipes.suspend_timeouts():
            from colibri.server.mcp.stdio import StdioConnection
        gc.freeze()
        gc.enable()
        with listen_for_hooks(registry.log, settings.db):
            await StdioConnection(pipes, registry, handshake).run()
    await pipes.close()
