"""`/mcp`: the fast path for tool calls, and the SDK's Streamable HTTP transport for the rest."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import anyio
import msgspec
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from colibri.core.limits import MAX_REQUEST_BYTES
from colibri.server.http.middleware import (
    JSON_MEDIA_TYPE,
    get_headers,
    make_json_response,
    read_json_body,
)
from colibri.server.mcp.app import build_server
from colibri.server.mcp.context import PRINCIPAL_KEY
from colibri.server.mcp.messages import (
    BATCH_REVISION,
    FastPathCall,
    InvalidMessage,
    parse_fast_path_call,
    parse_message,
    split_batch,
)
from colibri.server.mcp.registry import ToolRegistry
from colibri.server.mcp.subscriptions import Subscriptions

_DISCONNECT_WATCH_DELAY_SECONDS = 0.02
"""A call that finishes within this delay avoids the cost of a task that monitors its connection."""
_SESSION_CACHE_SECONDS = 60.0
"""How long a session may use the fast path before the SDK, which expires it, validates it again."""


class McpEndpoint:
    """An ASGI application that runs behind HostOriginMiddleware and AuthMiddleware."""

    def __init__(self, registry: ToolRegistry, client_timeout: float) -> None:
        self._registry, self._client_timeout = registry, client_timeout
        self._subscriptions, self._streams_closed = Subscriptions(registry.log), False
        self.session_manager = StreamableHTTPSessionManager(
            build_server(registry, self._subscriptions), max_request_body_size=MAX_REQUEST_BYTES
        )
        self._sdk_requests: set[anyio.CancelScope] = set()
        """The requests that the SDK is serving. Some are streams that only cancellation ends."""
        self._valid_sessions: set[tuple[str, str]] = set()
        self._cache_reset_at = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            return await self._forward_to_sdk(scope, b"", receive, send)
        body = await read_json_body(scope, receive, self._client_timeout)
        headers = get_headers(scope)
        # Clients of that revision send no version header, and `initialize` is never batched.
        revision = headers.get("mcp-protocol-version", BATCH_REVISION)
        accepts_batches = revision == BATCH_REVISION and "mcp-session-id" in headers
        try:
            elements = split_batch(body) if accepts_batches else None
        except InvalidMessage as error:
            return await make_json_response(error.response, 400)(scope, receive, send)
        if elements:
            return await (await self._handle_batch(scope, elements, receive))(scope, receive, send)
        return await self._handle_message(scope, body, receive, send)

    async def _handle_message(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        try:
            call = self._parse_call(scope, body)
        except InvalidMessage as error:
            status = 400 if "error" in error.response else 200
            return await make_json_response(error.response, status)(scope, receive, send)
        if not call:
            return await self._forward_to_sdk(scope, body, receive, send)
        # A disconnection is a cancellation only in the revisions without a handshake.
        with _cancel_on_disconnect(receive) if call.stateless else nullcontext():
            response = await call.execute_call(self._registry, scope[PRINCIPAL_KEY])
            await make_json_response(response)(scope, receive, send)
        return None

    async def _handle_batch(
        self, scope: Scope, elements: list[bytes], receive: Receive
    ) -> Response:
        """Handle each of `elements` in order, as if it were a request of its own."""
        responses: list[dict[str, object]] = []
        for element in elements:
            buffered = _BufferedResponse()
            await self._handle_message(scope, element, receive, buffered.send_message)
            if buffered.status > 400 and not responses:  # such as an expired session
                return Response(buffered.body, buffered.status, media_type=JSON_MEDIA_TYPE)
            responses += buffered.list_responses()
        return make_json_response(responses) if responses else Response(status_code=202)

    def cancel_requests(self) -> None:
        """Cancel the open requests. The first call only lets subscriptions send their result."""
        if self._streams_closed:
            for cancel_scope in self._sdk_requests:
                cancel_scope.cancel()
        else:
            self._subscriptions.close_streams()
            self._streams_closed = True

    def _parse_call(self, scope: Scope, body: bytes) -> FastPathCall | None:
        message, headers = parse_message(body), get_headers(scope)
        if time.monotonic() - self._cache_reset_at > _SESSION_CACHE_SECONDS:
            self._valid_sessions, self._cache_reset_at = set(), time.monotonic()
        version = headers.get("mcp-protocol-version")
        stateless = version is not None and version not in HANDSHAKE_PROTOCOL_VERSIONS
        if JSON_MEDIA_TYPE in headers.get("accept", "") and (
            stateless or _get_session_key(scope) in self._valid_sessions
        ):
            return parse_fast_path_call(self._registry, message, stateless, headers)
        return None

    async def _forward_to_sdk(
        self, scope: Scope, body: bytes, receive: Receive, send: Send
    ) -> None:
        client_id, session_id = session_key = _get_session_key(scope)
        # The SDK restricts a session to the `user` that opened it.
        scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=client_id, scopes=[]))
        buffered = [{"type": "http.request", "body": body}]
        response_started = response_complete = False

        async def receive_buffered() -> Message:
            return buffered.pop() if buffered else await receive()

        async def send_and_track_session(message: Message) -> None:
            nonlocal response_started, response_complete
            await send(message)
            if message["type"] == "http.response.body":
                response_complete = not message.get("more_body")
                return
            response_started = True
            if scope["method"] == "DELETE" or message["status"] == 404:
                self._valid_sessions.discard(session_key)
            elif message["status"] < 300 and session_id:
                self._valid_sessions.add(session_key)

        with anyio.CancelScope() as cancel_scope:
            self._sdk_requests.add(cancel_scope)
            try:
                await self.session_manager.handle_request(
                    scope, receive_buffered, send_and_track_session
                )
            finally:
                self._sdk_requests.remove(cancel_scope)
        if not response_started:
            await Response(status_code=503)(scope, receive, send)
        elif not response_complete:
            await send({"type": "http.response.body"})


class _BufferedResponse:
    """The response to one element of a batch."""

    def __init__(self) -> None:
        self.status, self.body = 0, b""

    async def send_message(self, message: Message) -> None:
        self.status = message.get("status", self.status)
        self.body += message.get("body", b"")

    def list_responses(self) -> list[dict[str, object]]:
        """Return the JSON-RPC responses in the body, which is JSON or an event stream."""
        lines = (line.removeprefix(b"data:").strip() for line in self.body.splitlines())
        messages = [msgspec.json.decode(line) for line in lines if line.startswith(b"{")]
        return [message for message in messages if "method" not in message]


@contextmanager
def _cancel_on_disconnect(receive: Receive) -> Iterator[None]:
    """Cancel the block if the client disconnects. The request body must have been read."""
    watchers: list[asyncio.Task[None]] = []

    async def watch_connection() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        cancel_scope.cancel()

    timer = asyncio.get_running_loop().call_later(
        _DISCONNECT_WATCH_DELAY_SECONDS,
        lambda: watchers.append(asyncio.create_task(watch_connection())),
    )
    try:
        with anyio.CancelScope() as cancel_scope:
            yield
    finally:
        timer.cancel()
        for watcher in watchers:
            watcher.cancel()


def _get_session_key(scope: Scope) -> tuple[str, str]:
    """A session's subscriptions are bound to a role, so a new role requires a new session."""
    principal = scope[PRINCIPAL_KEY]
    return f"{principal.token_id} {principal.role}", get_headers(scope).get("mcp-session-id", "")
