"""The methods of a log on a server, which take precedence over those of Log."""

import asyncio
import inspect
import os
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import wraps
from typing import TYPE_CHECKING, Any

from colibri.api.forwarding import make_store_required_error
from colibri.api.remote.methods import REMOTE_METHODS
from colibri.api.runtime import FacadeBase, Runtime
from colibri.core.errors import LogClosed
from colibri.store.connection_thread import await_shielded

if TYPE_CHECKING:
    from colibri.api.remote.client import RemoteClient

_OPEN_TIMEOUT_SECONDS = 3.0


class RemoteMethods(FacadeBase):
    """Forward REMOTE_METHODS. Any other method is composed of those, or fails on `runtime`."""

    def __init__(self, client: "RemoteClient") -> None:
        self._client = client

    @property
    def runtime(self) -> Runtime:  # type: ignore[override]
        raise make_store_required_error("This operation")

    async def keep_indexed(self) -> None:
        """Return immediately: the server updates its own index."""

    def _call_remote(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        method = REMOTE_METHODS[name]
        arguments = method.bind_arguments(args, kwargs)
        if not method.is_stream:
            return self._client.call_method(method, arguments)
        items = self._client.stream_method(method, arguments)
        return _end_on_close(items) if name == "follow" and kwargs.get("live", True) else items


async def _end_on_close(items: AsyncGenerator[Any, None]) -> AsyncGenerator[Any, None]:
    async with aclosing(items):
        try:
            async for item in items:
                yield item
        except LogClosed:
            return


def _make_forwarder(function: Callable[..., Any]) -> Callable[..., Any]:
    def open_stream(log: RemoteMethods, *args: Any, **kwargs: Any) -> Any:
        return log._call_remote(function.__name__, args, kwargs)

    async def await_call(log: RemoteMethods, *args: Any, **kwargs: Any) -> Any:
        return await log._call_remote(function.__name__, args, kwargs)

    return wraps(function)(await_call if inspect.iscoroutinefunction(function) else open_stream)


for _method in REMOTE_METHODS.values():
    if _method.is_log_method:
        setattr(RemoteMethods, _method.name, _make_forwarder(_method.function))


def has_integrity_failure(log: FacadeBase) -> bool:
    """Return whether a read of this open log has failed an integrity check."""
    if isinstance(log, RemoteMethods):
        return log._client.integrity_failed
    return log.runtime.monitor.first_finding is not None


@asynccontextmanager
async def open_client(
    url: str, token: str | None, *, read_only: bool, retry_timeout: float
) -> AsyncIterator["RemoteClient"]:
    """Connect to the server at `url`, and raise promptly if it or the token is unusable."""
    from colibri.api.remote.client import RemoteClient, create_http_client

    token = os.environ.get("COLIBRI_TOKEN", "") if token is None else token
    http = await asyncio.to_thread(create_http_client, url, token)
    open_timeout = min(retry_timeout, _OPEN_TIMEOUT_SECONDS)
    client = RemoteClient(http, read_only=read_only, retry_timeout=open_timeout)
    try:
        await client.call_method(REMOTE_METHODS["size"], {})
        client.retry_timeout = retry_timeout
        yield client
    finally:
        await await_shielded(client.close())
