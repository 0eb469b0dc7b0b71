"""The stdio transport: message dispatch."""

import asyncio
from codecs import BOM_UTF8

import anyio
import msgspec
from anyio.streams.memory import MemoryObjectReceiveStream
from mcp.shared.message import SessionMessage
from mcp_types import JSONRPCError, JSONRPCNotification, JSONRPCResponse, jsonrpc_message_adapter
from pydantic import ValidationError

from colibri.api.results import Principal
from colibri.core.limits import MAX_REQUEST_BYTES
from colibri.server.mcp.app import build_server
from colibri.server.mcp.handshake import InitializeRequest
from colibri.server.mcp.messages import (
    BATCH_REVISION,
    FastPathCall,
    InvalidMessage,
    Message,
    RequestId,
    get_request_id,
    make_protocol_error,
    parse_fast_path_call,
    parse_message,
    split_batch,
)
from colibri.server.mcp.pipes import StdioPipes
from colibri.server.mcp.registry import ToolRegistry
from colibri.server.mcp.subscriptions import Subscriptions

_STREAM_CLOSE_TIMEOUT_SECONDS = 0.3
_MAX_PENDING_BYTES = 4 * MAX_REQUEST_BYTES
_MAX_PENDING_REQUESTS = 1024
_LOCAL_PRINCIPAL = Principal()


class _BatchResponse:
    """Collect the responses to one batch, and write them as an array when none is pending."""

    def __init__(self, pipes: StdioPipes) -> None:
        self._pipes = pipes
        self.responses: list[bytes] = []
        self.pending_count = 1
        """The number of pending requests, plus one until the whole batch is dispatched."""

    def complete_request(self, response: bytes | None) -> None:
        self.responses += [response] if response else []
        self.pending_count -= 1
        if not self.pending_count and self.responses:
            self._pipes.write_line(b"[%s]" % b",".join(self.responses))


class StdioConnection:
    """Dispatch each message to the fast path or the SDK, limiting the pending requests."""

    def __init__(
        self, pipes: StdioPipes, registry: ToolRegistry, handshake: InitializeRequest | None
    ) -> None:
        """`handshake` is a request whose response was already sent. The SDK's is dropped."""
        self._pipes, self._registry, self._handshake = pipes, registry, handshake
        self._sdk_sender, self._sdk_receiver = anyio.create_memory_object_stream[
            SessionMessage | Exception
        ]()
        self._stateless: bool | None = None
        """Whether the protocol version has no handshake; None until the SDK has negotiated it."""
        self._fast_path_calls: dict[asyncio.Task[None], FastPathCall] = {}
        self._sdk_request_sizes: dict[RequestId | None, int] = {}
        self._accepts_batches = False
        self._batches: dict[RequestId | None, _BatchResponse] = {}
        self._subscriptions = Subscriptions(registry.log)
        self._stream_ids: set[RequestId | None] = set()
        self._pending_bytes = 0
        self._request_completed = asyncio.Event()

    async def run(self) -> None:
        """Serve until input ends and every request has a response, or the host disconnects."""
        server = build_server(self._registry, self._subscriptions)
        options = server.create_initialization_options()
        output_sender, output_receiver = anyio.create_memory_object_stream[SessionMessage]()
        try:
            async with anyio.create_task_group() as task_group:
                task_group.start_soon(server.run, self._sdk_receiver, output_sender, options)
                task_group.start_soon(self._forward_sdk_output, output_receiver)
                task_group.start_soon(self._read_messages, task_group.cancel_scope)
                await self._pipes.disconnected.wait()
                await self._close_streams()
                task_group.cancel_scope.cancel()
        finally:
            for stream in (self._sdk_sender, self._sdk_receiver, output_sender, output_receiver):
                stream.close()
            for task in self._fast_path_calls:
                task.cancel()

    async def _read_messages(self, scope: anyio.CancelScope) -> None:
        if self._handshake:
            await self._dispatch_message(msgspec.to_builtins(self._handshake), 0)
            while self._handshake:
                await self._wait_for_completion()
        while (line := await self._pipes.read_line()) is not None:
            try:
                line = line.removeprefix(BOM_UTF8).strip()
                if self._accepts_batches and (elements := split_batch(line)):
                    await self._dispatch_batch(elements)
                elif line:
                    await self._dispatch_message(parse_message(line), len(line))
            except InvalidMessage as error:
                self._pipes.write_line(msgspec.json.encode(error.response))
            while (
                len(self._fast_path_calls) + len(self._sdk_request_sizes) >= _MAX_PENDING_REQUESTS
                or self._pending_bytes > _MAX_PENDING_BYTES
            ):
                await self._wait_for_completion()
        while self._fast_path_calls or self._sdk_request_sizes:
            await self._wait_for_completion()
        await self._close_streams()
        scope.cancel()

    async def _close_streams(self) -> None:
        """End each `subscriptions/listen` request with its result, including any still starting."""
        with anyio.move_on_after(_STREAM_CLOSE_TIMEOUT_SECONDS):
            while self._stream_ids:
                self._subscriptions.close_streams()
                await asyncio.sleep(0.005)

    async def _dispatch_batch(self, elements: list[bytes]) -> None:
        batch = _BatchResponse(self._pipes)
        for element in elements:
            try:
                await self._dispatch_message(parse_message(element), len(element), batch)
            except InvalidMessage as error:
                batch.responses.append(msgspec.json.encode(error.response))
        batch.complete_request(None)

    def _add_to_batch(self, id: RequestId | None, batch: _BatchResponse | None) -> None:
        if id in self._batches:
            raise make_protocol_error(id, f"id {id!r:.80} is in use by a pending request.")
        if batch:
            self._batches[id] = batch
            batch.pending_count += 1

    def _send_response(self, id: RequestId | None, response: bytes | None) -> None:
        """Write `response`, or add it to its batch. It is None if the request was cancelled."""
        self._stream_ids.discard(id)
        if batch := self._batches.pop(id, None):
            batch.complete_request(response)
        elif response:
            self._pipes.write_line(response)

    async def _wait_for_completion(self) -> None:
        self._request_completed.clear()
        await self._request_completed.wait()

    async def _dispatch_message(
        self, message: Message, size_bytes: int, batch: _BatchResponse | None = None
    ) -> None:
        if self._stateless is not None and (
            call := parse_fast_path_call(self._registry, message, self._stateless)
        ):
            self._add_to_batch(call.id, batch)
            self._pending_bytes += size_bytes
            task = asyncio.create_task(self._execute_call(call))
            self._fast_path_calls[task] = call
            task.add_done_callback(lambda task: self._complete_call(task, size_bytes))
            return
        id = get_request_id(message)
        try:
            validated = jsonrpc_message_adapter.validate_python(message, by_name=False)
        except ValidationError:
            raise make_protocol_error(id, "The object is not a JSON-RPC message.") from None
        match message:
            case {"method": "notifications/cancelled", "params": {"requestId": int(id) | str(id)}}:
                self._cancel_request(id)
            case {"method": str(method), "id": _} if not method.startswith("notifications/"):
                if isinstance(validated, JSONRPCNotification):
                    raise make_protocol_error(None, "id must be a string or an integer.")
                self._add_to_batch(id, batch)
                self._complete_sdk_request(id)
                if method == "subscriptions/listen":  # it stays open until shutdown
                    self._stream_ids.add(id)
                else:
                    self._sdk_request_sizes[id] = size_bytes
                    self._pending_bytes += size_bytes
        await self._sdk_sender.send(SessionMessage(validated))

    async def _execute_call(self, call: FastPathCall) -> None:
        response = await call.execute_call(self._registry, _LOCAL_PRINCIPAL)
        self._send_response(call.id, msgspec.json.encode(response))

    def _complete_call(self, task: asyncio.Task[None], size_bytes: int) -> None:
        del self._fast_path_calls[task]
        self._pending_bytes -= size_bytes
        self._request_completed.set()

    def _complete_sdk_request(self, id: RequestId | None) -> None:
        self._pending_bytes -= self._sdk_request_sizes.pop(id, 0)
        self._request_completed.set()

    def _cancel_request(self, id: RequestId) -> None:
        self._complete_sdk_request(id)
        self._send_response(id, None)
        for task, call in self._fast_path_calls.items():
            if call.id == id:
                task.cancel()

    async def _forward_sdk_output(self, output: MemoryObjectReceiveStream[SessionMessage]) -> None:
        async for session_message in output:
            message = session_message.message
            line = message.model_dump_json(by_alias=True, exclude_unset=True).encode()
            if isinstance(message, JSONRPCResponse | JSONRPCError):
                self._send_response(message.id, None if self._handshake else line)
                self._handshake = None
                self._complete_sdk_request(message.id)
            else:
                self._pipes.write_line(line)
            # Before a handshake only `ping` succeeds, and its result is empty.
            if isinstance(message, JSONRPCResponse) and self._stateless is None and message.result:
                self._stateless = "resultType" in message.result
                self._accepts_batches = message.result.get("protocolVersion") == BATCH_REVISION
