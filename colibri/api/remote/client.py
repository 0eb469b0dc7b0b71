"""The HTTP client of a remote log: requests, retries and the resumption of streams."""

import asyncio
import logging
import random
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

import httpx2
import msgspec

from colibri.api.remote.protocol import HEARTBEAT_SECONDS, Arguments, Frame, RemoteMethod
from colibri.append.writer import LoopOwner
from colibri.core.errors import Busy, Forbidden, InvalidParams, LogClosed, StorageError
from colibri.core.limits import MAX_REQUEST_BYTES
from colibri.ingest.remote_sink import make_request_headers, parse_server_url

_CALL_TIMEOUT = httpx2.Timeout(120, connect=10)
_STREAM_TIMEOUT = httpx2.Timeout(6 * HEARTBEAT_SECONDS, connect=10)
_FIRST_RETRY_DELAY_SECONDS = 0.05
_MAX_RETRY_DELAY_SECONDS = 1.0
_MAX_CONCURRENT_CALLS = 16
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)

logger = logging.getLogger("colibri.api")

_decode_frame = msgspec.json.Decoder(Frame).decode


class _TransientError(Exception):
    """An attempt failed, and a later one may succeed."""

    def __init__(self, reason: str, *, may_have_run: bool = True) -> None:
        super().__init__(reason)
        self.may_have_run = may_have_run


class _Backoff:
    """The delays between attempts, for up to `timeout` seconds after the first failure."""

    def __init__(self, url: str, method: RemoteMethod, timeout: float) -> None:
        self._url, self._method, self._timeout = url, method, timeout
        self._may_have_run = False
        self.reset()

    def reset(self) -> None:
        self._deadline: float | None = None
        self._delay = _FIRST_RETRY_DELAY_SECONDS

    def check_outcome_known(self, cause: str) -> None:
        """Raise StorageError if an attempt without a response may have written."""
        if self._method.writes and self._may_have_run:
            raise StorageError(
                f"{cause}, so the outcome of {self._method.name} is unknown. A retry is safe if "
                "this call had an idempotency_key."
            )

    async def wait_or_raise(self, error: _TransientError) -> None:
        self._may_have_run |= error.may_have_run
        self._deadline = self._deadline or time.monotonic() + self._timeout
        if (remaining_seconds := self._deadline - time.monotonic()) <= 0:
            message = f"No response from {self._url} for {self._timeout:g} s ({error})"
            self.check_outcome_known(message)
            raise Busy(f"{message}; nothing was written. Check the URL and the server.")
        logger.debug("Retrying %s on %s: %s", self._method.name, self._url, error)
        await asyncio.sleep(min(remaining_seconds, self._delay * random.uniform(0.5, 1)))
        self._delay = min(2 * self._delay, _MAX_RETRY_DELAY_SECONDS)


def create_http_client(url: str, token: str) -> httpx2.AsyncClient:
    """Return a client that, like a hook, uses no proxy and follows no redirect. It reads files."""
    address = parse_server_url(url)
    is_https = address.scheme == "https"
    return httpx2.AsyncClient(
        base_url=address.geturl(),
        headers=make_request_headers(token),
        verify=ssl.create_default_context()
        if is_https
        else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        trust_env=False,
        follow_redirects=False,
        limits=httpx2.Limits(max_connections=None),
    )


class RemoteClient:
    def __init__(self, http: httpx2.AsyncClient, *, read_only: bool, retry_timeout: float) -> None:
        self.url, self.retry_timeout = str(http.base_url).rstrip("/"), retry_timeout
        self.integrity_failed = False
        """Whether a response has reported a failed integrity check."""
        self._http, self._read_only, self._owner = http, read_only, LoopOwner()
        self._call_slots = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self._pending_writes: set[asyncio.Future[None]] = set()
        self._is_closing = self._is_closed = False

    async def close(self) -> None:
        """Complete the writes in progress, then end every other call."""
        if self._owner.is_forked:  # the connections belong to the parent
            return
        self._is_closing = True
        if self._pending_writes:
            await asyncio.wait(self._pending_writes)
        self._is_closed = True
        await self._http.aclose()

    async def call_method(self, method: RemoteMethod, arguments: Arguments) -> Any:
        self._check_usable(method)
        completion = asyncio.get_running_loop().create_future()
        if method.writes:
            self._pending_writes.add(completion)
        try:
            if method.writes:  # masking a large value would block the event loop
                body = await asyncio.to_thread(_prepare_body, method, arguments)
            else:
                body = _prepare_body(method, arguments)
            backoff = _Backoff(self.url, method, self.retry_timeout)
            while True:
                try:
                    async with self._call_slots:
                        frames = [frame async for frame in self._send_request(method, body)]
                    if frames and frames[0]:
                        return method.decode_result(frames[0])
                    raise _TransientError("the response was truncated")
                except _TransientError as error:
                    await backoff.wait_or_raise(error)
                except Busy:  # it means that this attempt wrote nothing
                    backoff.check_outcome_known("A response was lost and the store is now busy")
                    raise
        finally:
            completion.set_result(None)
            self._pending_writes.discard(completion)

    async def stream_method(
        self, method: RemoteMethod, arguments: Arguments
    ) -> AsyncGenerator[Any, None]:
        self._check_usable(method)
        arguments = _prepare_arguments(method, arguments)
        backoff = _Backoff(self.url, method, self.retry_timeout)
        while True:
            item = None
            try:
                body = method.encode_arguments(arguments)
                async with aclosing(self._send_request(method, body)) as frames:
                    async for frame in frames:
                        if method.resume:  # a stream that restarts makes no lasting progress
                            backoff.reset()
                        if frame is None:
                            continue
                        if frame.is_last:
                            return
                        item = method.decode_result(frame)
                        changes = method.resume(arguments, item) if method.resume else {}
                        yield item
                        if changes is None:
                            return
                        arguments |= changes
                if type(item) is not method.page_type:
                    raise _TransientError("the response was truncated")
            except _TransientError as error:
                await backoff.wait_or_raise(error)

    def _check_usable(self, method: RemoteMethod) -> None:
        if self._is_closing:
            raise LogClosed
        self._owner.check_caller()
        if method.writes and self._read_only:
            raise Forbidden(f"{self.url} is open read-only; this operation requires write access.")

    async def _send_request(
        self, method: RemoteMethod, body: bytes
    ) -> AsyncGenerator[Frame | None, None]:
        """Make one attempt. Yield its frames, and None for a heartbeat. Raise a frame's error."""
        if self._is_closed:
            raise LogClosed
        timeout = _STREAM_TIMEOUT if method.is_stream else _CALL_TIMEOUT
        path = f"/api/{method.name}"
        try:
            async with self._http.stream("POST", path, content=body, timeout=timeout) as response:
                if response.status_code != 200:
                    raise self._make_status_error(response.status_code, await response.aread())
                async with aclosing(_split_lines(response.aiter_bytes())) as lines:
                    async for line in lines:
                        yield self._parse_frame(line) if line else None
        except (httpx2.RequestError, ssl.SSLError) as error:
            if cause := _find_certificate_error(error):
                raise StorageError(
                    f"The certificate of {self.url} is not trusted ({cause.verify_message}); "
                    "SSL_CERT_FILE names a private authority."
                ) from None
            is_unsent = isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout)
            reason = str(error).rstrip(".") or type(error).__name__
            raise _TransientError(reason, may_have_run=not is_unsent) from error

    def _parse_frame(self, line: bytes) -> Frame:
        try:
            frame = _decode_frame(line)
        except (msgspec.DecodeError, UnicodeError):
            raise StorageError(f"{self.url} is not a Colibri server; check the URL.") from None
        self.integrity_failed |= frame.integrity_failed
        if frame.error:
            raise frame.error.make_exception()
        return frame

    def _make_status_error(self, status: int, body: bytes) -> Exception:
        try:
            frame = _decode_frame(body)
        except (msgspec.DecodeError, UnicodeError):  # a proxy or another server responded
            frame = Frame()
        self.integrity_failed |= frame.integrity_failed
        error = frame.error
        if status in _RETRYABLE_STATUSES and not (error and error.type):
            reason = f"HTTP {status}: {error.message.rstrip('.')}" if error else f"HTTP {status}"
            return _TransientError(reason, may_have_run=error is None)
        if error and status != 404:
            return error.make_exception()
        if 300 <= status < 400:
            return StorageError(
                f"{self.url} redirects (HTTP {status}), and a token never follows a redirect; use "
                "the final URL."
            )
        return StorageError(
            f"{self.url} responded with HTTP {status}; check the URL, the server's log, and that "
            "it runs this version of Colibri."
        )


def _prepare_arguments(method: RemoteMethod, arguments: Arguments) -> Arguments:
    return arguments | (method.prepare(arguments) if method.prepare else {})


def _prepare_body(method: RemoteMethod, arguments: Arguments) -> bytes:
    body = method.encode_arguments(_prepare_arguments(method, arguments))
    if len(body) > MAX_REQUEST_BYTES:
        raise InvalidParams(
            f"The arguments of {method.name} are {len(body):,} bytes, over a server's limit of "
            f"{MAX_REQUEST_BYTES >> 20} MiB; split them."
        )
    return body


async def _split_lines(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    """Yield complete lines only. `aiter_lines` would also split at U+2028 inside a string."""
    parts: list[bytes] = []
    async for chunk in chunks:
        *line_ends, rest = chunk.split(b"\n")
        for line_end in line_ends:
            yield b"".join([*parts, line_end])
            parts.clear()
        parts.append(rest)


def _find_certificate_error(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error
