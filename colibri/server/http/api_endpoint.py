"""`POST /api/NAME`, which runs one of REMOTE_METHODS on the log bound to the request's token."""

import asyncio
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import anyio
import msgspec
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from colibri.api.access import bind_log
from colibri.api.log import Log
from colibri.api.remote.methods import REMOTE_METHODS
from colibri.api.remote.protocol import (
    HEARTBEAT_SECONDS,
    Frame,
    RemoteMethod,
    make_error_frame,
    make_result_frame,
)
from colibri.api.serving import get_integrity_monitor
from colibri.core.errors import ColibriError, Forbidden, NotFound
from colibri.server.http.middleware import read_json_body
from colibri.server.mcp.context import PRINCIPAL_KEY

_MEDIA_TYPE = "application/x-ndjson"
_STREAM_HEADERS = [(b"content-type", _MEDIA_TYPE.encode()), (b"x-accel-buffering", b"no")]
_POLL_INTERVAL_SECONDS = 0.25
_MAX_BUFFER_BYTES = 64 << 10


class ApiEndpoint:
    def __init__(self, log: Log, is_stopping: Callable[[], bool], client_timeout: float) -> None:
        self._log, self._is_stopping, self._client_timeout = log, is_stopping, client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        name, principal = scope["path_params"]["name"], scope[PRINCIPAL_KEY]
        if (method := REMOTE_METHODS.get(name)) is None:
            raise NotFound(f"This server has no method {name!r:.80}.")
        principal.check_permission("write" if method.writes else "read")
        body = await read_json_body(scope, receive, self._client_timeout)
        call = _Call(self._log, self._is_stopping)
        try:
            result = method.call_locally(
                bind_log(self._log, principal), method.decode_arguments(body)
            )
            if method.is_stream:
                await call.send_stream(method, result, receive, send)
                return
            status, frame = 200, make_result_frame(await result)
        except ColibriError as error:
            status, frame = 403 if isinstance(error, Forbidden) else 422, make_error_frame(error)
        response = Response(call.encode_frame(frame), status, media_type=_MEDIA_TYPE)
        await response(scope, receive, send)


class _Call:
    def __init__(self, log: Log, is_stopping: Callable[[], bool]) -> None:
        self._monitor, self._is_stopping = get_integrity_monitor(log), is_stopping
        self._initial_failure_count = self._monitor.failure_count

    def encode_frame(self, frame: Frame) -> bytes:
        frame.integrity_failed = self._monitor.failure_count > self._initial_failure_count
        return msgspec.json.encode(frame) + b"\n"

    async def send_stream(
        self, method: RemoteMethod, items: AsyncGenerator[Any, None], receive: Receive, send: Send
    ) -> None:
        """Send `items` until they end, the client disconnects or the server stops."""
        body = _BufferedBody(send)

        async def write_frames() -> None:
            try:
                async with aclosing(items):
                    async for item in items:
                        await body.write(self.encode_frame(make_result_frame(item)))
                        if type(item) is method.page_type:
                            break
                    else:
                        await body.write(self.encode_frame(Frame(is_last=True)))
            except ColibriError as error:
                await body.write(self.encode_frame(make_error_frame(error)))
            await body.flush()

        async def write_heartbeats() -> None:
            written_at = time.monotonic()
            while not self._is_stopping():
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
                if time.monotonic() - written_at >= HEARTBEAT_SECONDS:
                    await body.write(b"\n")
                    written_at = time.monotonic()

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        # The request has been read, so `receive` returns only when the client disconnects.
        jobs = (write_frames(), write_heartbeats(), body.flush_buffer_when_idle(), receive())
        tasks = [asyncio.ensure_future(job) for job in jobs]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
            with anyio.CancelScope(shield=True):
                await asyncio.wait(tasks)
        for task in done:
            task.result()
        await send({"type": "http.response.body"})


class _BufferedBody:
    """Coalesces consecutively written frames, since a send costs more than a frame."""

    def __init__(self, send: Send) -> None:
        self._send, self._buffer = send, bytearray()
        self._has_data, self._send_lock = asyncio.Event(), asyncio.Lock()

    async def write(self, data: bytes) -> None:
        self._buffer += data
        self._has_data.set()
        if len(self._buffer) >= _MAX_BUFFER_BYTES:
            await self.flush()

    async def flush(self) -> None:
        async with self._send_lock:
            self._has_data.clear()
            if data := bytes(self._buffer):
                self._buffer.clear()
                await self._send({"type": "http.response.body", "body": data, "more_body": True})

    async def flush_buffer_when_idle(self) -> None:
        while await self._has_data.wait():
            await self.flush()
