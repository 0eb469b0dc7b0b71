"""The synchronous API: a proxy that runs the log's methods through an anyio portal."""

import inspect
import logging
import os
import threading
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, AbstractContextManager, contextmanager
from functools import partial, wraps
from typing import Any, Generic, Self, TypeVar

import anyio
from anyio.from_thread import BlockingPortal

from colibri.api.log import open_log
from colibri.core.errors import LogClosed, WrongContext
from colibri.core.zones import ZoneBounds
from colibri.store.connection import LOCK_TIMEOUT_SECONDS
from colibri.store.files import FilePath

T = TypeVar("T")

_EXHAUSTED = object()

logger = logging.getLogger("colibri.api")


class _LoopThread:
    """An event loop on a dedicated thread. A forked child can neither call nor stop it."""

    def __enter__(self) -> Self:
        started: Future[BlockingPortal] = Future()

        async def serve_portal() -> None:
            async with BlockingPortal() as portal:
                started.set_result(portal)
                await portal.sleep_until_stopped()

        def run_loop() -> None:
            try:
                anyio.run(serve_portal)
            except Exception as error:
                if started.done():
                    raise
                started.set_exception(error)

        self._pid, self._closed = os.getpid(), False
        self._thread = threading.Thread(target=run_loop, name="colibri loop", daemon=True)
        self._thread.start()
        self._portal = started.result()
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._closed = True
        if not self.is_forked():
            self._portal.call(self._portal.stop, error is not None)
            self._thread.join()

    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def call_function(self, function: Callable[[], Any]) -> Any:
        if self.is_forked():
            raise WrongContext
        try:
            return self._portal.call(function)
        except RuntimeError:
            if self._closed:  # it is set before the portal stops
                raise LogClosed from None
            raise

    def wrap_context(self, manager: AbstractAsyncContextManager[T]) -> AbstractContextManager[T]:
        return _ParentContext(self, self._portal.wrap_async_context_manager(manager))


class _ParentContext(Generic[T]):
    """Enter and exit `manager`, except that a forked child leaves the exit to its parent."""

    def __init__(self, loop: _LoopThread, manager: AbstractContextManager[T]) -> None:
        self._loop, self._manager = loop, manager

    def __enter__(self) -> T:
        return self._manager.__enter__()

    def __exit__(self, *error_info: Any) -> bool | None:
        return None if self._loop.is_forked() else self._manager.__exit__(*error_info)


class SyncProxy:
    """Expose the methods of `target` without `await`, `async for` or `async with`. Thread-safe."""

    def __init__(self, loop: _LoopThread, target: object) -> None:
        self._loop, self._target = loop, target

    def __dir__(self) -> list[str]:
        return dir(self._target)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self._target, name)
        if not inspect.ismethod(member):
            return member

        @wraps(member)
        def call_method(*args: Any, **kwargs: Any) -> Any:
            result = self._loop.call_function(partial(member, *args, **kwargs))
            if isinstance(result, AsyncGenerator):
                return self._iterate_generator(result)
            if isinstance(result, AbstractAsyncContextManager):
                return self._enter_context(result)
            return result

        return call_method

    def _iterate_generator(self, generator: AsyncGenerator[Any, None]) -> Iterator[Any]:
        async def get_next_item() -> Any:
            return await anext(generator, _EXHAUSTED)

        async def close_generator() -> None:
            await generator.aclose()

        try:
            while (item := self._loop.call_function(get_next_item)) is not _EXHAUSTED:
                yield item
        finally:
            try:
                self._loop.call_function(close_generator)
            except (RuntimeError, LogClosed, WrongContext) as error:  # or it is still running
                logger.debug("Cannot close %r: %s", generator, error)

    @contextmanager
    def _enter_context(self, manager: AbstractAsyncContextManager[Any]) -> Iterator["SyncProxy"]:
        with self._loop.wrap_context(manager) as target:
            yield SyncProxy(self._loop, target)


@contextmanager
def open_log_sync(
    db: FilePath | None = None,
    *,
    read_only: bool = False,
    create: bool = True,
    anchor_dir: FilePath | None = None,
    bounds: ZoneBounds | None = None,
    busy_timeout: float = LOCK_TIMEOUT_SECONDS,
    mask_thoughts: bool = True,
    token: str | None = None,
) -> Iterator[SyncProxy]:
    """Run `open_log` with its event loop on a dedicated thread."""
    manager = open_log(
        db,
        read_only=read_only,
        create=create,
        anchor_dir=anchor_dir,
        bounds=bounds,
        busy_timeout=busy_timeout,
        mask_thoughts=mask_thoughts,
        token=token,
    )
    with _LoopThread() as loop, loop.wrap_context(manager) as log:
        yield SyncProxy(loop, log)
