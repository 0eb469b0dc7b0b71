"""Run a connection on a dedicated aiosqlite thread, with one thread switch per unit of work.

aiosqlite has no public API to submit a callable or to make its thread a daemon. This module alone
uses its private `_tx` and `_thread` for that; tests/store/test_connection_thread.py guards both.
"""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

import aiosqlite
import anyio


class _Closable(Protocol):
    def close(self) -> None: ...


S = TypeVar("S", bound=_Closable)
T = TypeVar("T")
P = ParamSpec("P")

_TIME_SLICE_SECONDS = 0.001
_MAX_CHECK_INTERVAL_SECONDS = 0.016
_FAST_PATH_TIMEOUT_SECONDS = 0.0005


class ConnectionThread(Generic[S]):
    """Own the state that `opener` creates on the thread, and run jobs there in FIFO order."""

    def __init__(self, opener: Callable[[], S]) -> None:
        self._opener = opener
        self._state: S | None = None
        # aiosqlite does not wait for its thread if the connector raises, so it gets a connector
        # that cannot fail, and `opener` runs as the first job.
        self._resources: Any = ExitStack()
        self._worker = aiosqlite.Connection(lambda: self._resources, iter_chunk_size=1)
        self._worker._thread.daemon = True  # an unclosed log must not block process exit

    async def start_thread(self) -> None:
        """Start the thread and call `opener`. If this raises, no resource needs to be closed."""
        try:
            await await_shielded(self._start_worker())
        except BaseException:
            await self.stop_thread()
            raise

    async def _start_worker(self) -> None:
        await self._worker
        await self._submit_job(self._open_state).get_result()

    def _open_state(self) -> None:
        self._state = self._opener()
        self._resources.callback(self._close_state)

    def _close_state(self) -> None:
        state, self._state = self._get_state(), None
        state.close()

    def _get_state(self) -> S:
        if self._state is None:
            raise ValueError("The connection thread is not running.")
        return self._state

    async def stop_thread(self) -> None:
        """Wait for the submitted jobs, close the state and stop the thread."""
        await await_shielded(self._worker.close())

    async def run(
        self, function: Callable[Concatenate[S, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Return `function(state, *args, **kwargs)`, called on the thread.

        Cancellation ends the wait but not the job, so no transaction is left incomplete.
        """
        job = self._submit_job(partial(function, self._get_state(), *args, **kwargs))
        return await job.get_result()

    async def run_fast_path(self, function: Callable[[S], T]) -> T:
        """Like `run`, but block the event loop for up to 0.5 ms before suspending.

        Use it for a short job on an idle loop, where a wakeup would take as long as the job.
        """
        job = self._submit_job(partial(function, self._get_state()))
        job.wait(_FAST_PATH_TIMEOUT_SECONDS)
        return await job.get_result()

    def _submit_job(self, function: Callable[[], T]) -> "_Job[T]":
        job = _Job(function)
        self._worker._tx.put_nowait((None, job))
        return job


class _Job(Generic[T]):
    """A queued call. It keeps its arguments and result out of aiosqlite's debug log."""

    __slots__ = ("_done", "_error", "_function", "_pending", "_result", "_timer", "_waiter")

    def __init__(self, function: Callable[[], T]) -> None:
        self._function = function
        self._done = False
        self._error: BaseException | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._pending = threading.Lock()
        self._pending.acquire(blocking=False)

    def __call__(self) -> None:
        try:
            self._result = self._function()
        except BaseException as error:
            self._error = error
        self._done = True
        if waiter := self._waiter:
            waiter.get_loop().call_soon_threadsafe(_wake_waiter, waiter)
        self._pending.release()

    def wait(self, timeout: float) -> bool:
        """Block for up to `timeout` seconds. Return whether the job has finished."""
        return self._pending.acquire(timeout=timeout)

    async def get_result(self) -> T:
        if not self._done:
            loop = asyncio.get_running_loop()
            self._waiter = loop.create_future()
            self._schedule_gil_yield(loop, _TIME_SLICE_SECONDS)
            try:
                if not self._done:  # the job may have finished before `_waiter` was set
                    await self._waiter
            finally:
                self._timer.cancel()
        if self._error:
            raise self._error
        return self._result

    def _schedule_gil_yield(self, loop: asyncio.AbstractEventLoop, delay: float) -> None:
        start_times = time.monotonic(), time.thread_time()
        self._timer = loop.call_later(delay, self._yield_gil, loop, delay, *start_times)

    def _yield_gil(
        self, loop: asyncio.AbstractEventLoop, delay: float, wall_start: float, cpu_start: float
    ) -> None:
        """Block a CPU-bound event loop for one time slice, so that it cannot starve the job.

        The driver releases the GIL at every row and statement, and a loop that is never idle
        reacquires it immediately. If the loop is mostly idle, back off instead.
        """
        if time.thread_time() - cpu_start < (time.monotonic() - wall_start) / 2:
            self._schedule_gil_yield(loop, min(2 * delay, _MAX_CHECK_INTERVAL_SECONDS))
        elif not self.wait(_TIME_SLICE_SECONDS):
            self._schedule_gil_yield(loop, _TIME_SLICE_SECONDS)


def _wake_waiter(waiter: asyncio.Future[None]) -> None:
    if not waiter.done():
        waiter.set_result(None)


async def await_shielded(awaitable: Awaitable[T]) -> T:
    """Await `awaitable` to completion, then raise any cancellation received meanwhile."""
    task = asyncio.ensure_future(awaitable)
    cancellation = None
    with anyio.CancelScope(shield=True):
        while not task.done():
            try:
                await asyncio.wait([task])
            except asyncio.CancelledError as error:
                cancellation = error
    result = task.result()
    if cancellation:
        raise cancellation
    return result
