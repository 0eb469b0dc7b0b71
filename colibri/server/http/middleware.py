"""Request validation for every route: Host and Origin, the bearer token, and body limits."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable, Mapping

import anyio
import msgspec
from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from colibri.api.results import Principal
from colibri.api.tokens import Authenticator
from colibri.core.errors import ColibriError, Forbidden, InvalidParams, StorageError
from colibri.core.limits import MAX_REQUEST_BYTES
from colibri.server.mcp.context import PRINCIPAL_KEY
from colibri.server.mcp.messages import TOO_LARGE_MESSAGE
from colibri.server.mcp.registry import make_envelope

JSON_MEDIA_TYPE = "application/json"

_MIN_BODY_BYTES_PER_SECOND = 1024
_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")
_HEADERS_KEY = "colibri.headers"
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([a-z0-9._-]+))(?::([0-9]{1,5}))?")
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")

logger = logging.getLogger("colibri.server")


class HttpError(Exception):
    """End a request with `status`, and with `error` in the tools' result envelope."""

    def __init__(
        self, status: int, error: ColibriError, headers: Mapping[str, str] | None = None
    ) -> None:
        self.error, self.headers = error, headers
        self.response = make_json_response(make_envelope(error), status, headers)


class InvalidToken(HttpError):
    def __init__(self) -> None:
        error = Forbidden("The token is unknown, expired or revoked; request a new token.")
        super().__init__(401, error, {"www-authenticate": 'Bearer error="invalid_token"'})


class HostOriginMiddleware:
    """Reject cross-origin browser requests (403) and DNS rebinding (421)."""

    def __init__(self, app: ASGIApp, hosts: Iterable[str], origins: Iterable[str]) -> None:
        self._app = app
        self._hosts = {*_LOOPBACK_HOSTS, *hosts}
        self._origins = {origin.lower().rstrip("/") for origin in origins}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, app = get_headers(scope), self._app
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        name, _ = split_authority(host) or ("", None)
        if name not in self._hosts and name != scope["server"][0]:
            error = Forbidden(f"Host {host!r:.80} is not allowed; see --allow-host.")
            app = HttpError(421, error).response
        elif origin is not None and not self._is_allowed_origin(origin.lower(), host):
            error = Forbidden(f"Origin {origin!r:.80} is not allowed; see --allow-origin.")
            app = HttpError(403, error).response
        await app(scope, receive, send)

    def _is_allowed_origin(self, origin: str, host: str) -> bool:
        return origin in self._origins or origin in (f"http://{host}", f"https://{host}")


def get_bearer_token(scope: Scope) -> str:
    scheme, _, secret = get_headers(scope).get("authorization", "").partition(" ")
    if scheme.lower() != "bearer":
        error = Forbidden("Send `Authorization: Bearer TOKEN`; see `colibri token create`.")
        raise HttpError(401, error, {"www-authenticate": "Bearer"})
    return secret.strip()


class AuthMiddleware:
    """Require an active token, and store its Principal in `scope[PRINCIPAL_KEY]`.

    The token is checked before the body is read, when the body is complete, and before each part
    of a streamed response. The request is cancelled if the token expires, or is revoked or changed.
    """

    def __init__(
        self,
        app: ASGIApp,
        authenticator: Authenticator,
        get_secret: Callable[[Scope], str] = get_bearer_token,
    ) -> None:
        self._app, self._authenticator, self._get_secret = app, authenticator, get_secret

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        authenticator, secret = self._authenticator, self._get_secret(scope)
        if not (principal := await authenticate_secret(authenticator, secret)):
            raise InvalidToken
        scope[PRINCIPAL_KEY] = principal
        response_start: Message | None = None
        is_complete = False

        async def is_unchanged() -> bool:
            return await authenticate_secret(authenticator, secret, is_recheck=True) == principal

        async def receive_authenticated_message() -> Message:
            message = await receive()
            is_last = message["type"] == "http.request" and not message.get("more_body")
            if is_last and not await is_unchanged():
                raise InvalidToken
            return message

        async def send_authenticated_message(message: Message) -> None:
            nonlocal response_start, is_complete
            if message.get("more_body") and not await is_unchanged():
                return cancel_scope.cancel()
            if not cancel_scope.cancel_called:
                await send(message)
                if message["type"] == "http.response.start":
                    response_start = message
                else:
                    is_complete = not message.get("more_body")
            return None

        has_body = scope["method"] not in ("GET", "HEAD", "DELETE")
        with (
            anyio.CancelScope() as cancel_scope,
            authenticator.watch_token(secret, principal, cancel_scope.cancel),
        ):
            receive_message = receive_authenticated_message if has_body else receive
            await self._app(scope, receive_message, send_authenticated_message)
        if cancel_scope.cancel_called and not is_complete:
            logger.debug("Cancelled a request of token %s.", principal.token_id)
            if response_start is None:
                raise InvalidToken
            # Any other response stays incomplete, so that the client cannot mistake it for whole.
            if Headers(scope=response_start).get("content-type", "").startswith(_STREAM_TYPES):
                await send({"type": "http.response.body"})


async def authenticate_secret(
    authenticator: Authenticator, secret: str, *, is_recheck: bool = False
) -> Principal | None:
    """Call `Authenticator.authenticate_secret`, but raise HttpError (503) for a storage error."""
    try:
        return await authenticator.authenticate_secret(secret, is_recheck=is_recheck)
    except StorageError as error:
        raise HttpError(503, error) from None


async def read_json_body(scope: Scope, receive: Receive, idle_timeout: float) -> bytes:
    """Return the body. Raise HttpError if it is not JSON, is too large, or is too slow."""
    headers = get_headers(scope)
    if not headers.get("content-type", "").lower().startswith(JSON_MEDIA_TYPE):
        raise HttpError(415, InvalidParams(f"Content-Type must be {JSON_MEDIA_TYPE}."))
    return await read_body(scope, receive, idle_timeout, MAX_REQUEST_BYTES, TOO_LARGE_MESSAGE)


async def read_body(
    scope: Scope, receive: Receive, idle_timeout: float, max_bytes: int, too_large_message: str
) -> bytes:
    """Return the body. Raise HttpError if it exceeds `max_bytes` or stalls."""
    content_length = get_headers(scope).get("content-length", "")
    declared_bytes = int(content_length) if content_length.isdecimal() else 0
    chunks: list[bytes] = []
    received_bytes, more_body = 0, True
    get_time = asyncio.get_running_loop().time
    deadline = get_time() + idle_timeout
    while max(received_bytes, declared_bytes) <= max_bytes:
        if not more_body:
            return b"".join(chunks)
        try:
            async with asyncio.timeout_at(deadline):
                message = await receive()
        except TimeoutError:
            error = InvalidParams(
                f"The request body stalled for {idle_timeout} s, or arrived at less than "
                f"{_MIN_BODY_BYTES_PER_SECOND} bytes per second."
            )
            raise HttpError(408, error, {"connection": "close"}) from None
        if message["type"] != "http.request":
            raise ClientDisconnect
        chunks.append(message.get("body", b""))
        received_bytes += len(chunks[-1])
        deadline += len(chunks[-1]) / _MIN_BODY_BYTES_PER_SECOND
        deadline = min(deadline, get_time() + idle_timeout)
        more_body = message.get("more_body", False)
    raise HttpError(413, InvalidParams(too_large_message))


def get_headers(scope: Scope) -> dict[str, str]:
    """Return the request headers. Join repeated values, so that no check passes on only one."""
    headers: dict[str, str] | None = scope.get(_HEADERS_KEY)
    if headers is None:
        headers = scope[_HEADERS_KEY] = {}
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
            headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def split_authority(text: str) -> tuple[str, int | None] | None:
    """Parse `name`, `name:port` or `[address]:port` into a host and port; None if malformed."""
    match = _AUTHORITY.fullmatch(text.lower())
    return (match[1] or match[2], int(match[3]) if match[3] else None) if match else None


def make_json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, JSON_MEDIA_TYPE)
