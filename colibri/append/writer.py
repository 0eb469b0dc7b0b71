"""The single writer task of a process: a bounded queue that is committed in batches."""

import asyncio
import os
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, TypeVar

from colibri.append.appender import Appender
from colibri.append.batch import Request
from colibri.append.maintenance import try_save_projections
from colibri.core.errors import Busy, LogClosed, WrongContext
from colibri.store.connection_thread import ConnectionThread

T = TypeVar("T")
_QueueItem = tuple[Request[Any], asyncio.Future[Any]]

QUEUE_SIZE = 1024
MAX_PROJECTION_LAG = 16_384
"""The number of events past the projections' cursor at which the writer pauses to save them."""
LOCK_POLL_SECONDS = 0.25
"""The lock timeout of one commit attempt. Cancellations and deadlines are checked in between."""
_MAX_BATCH_BYTES = 16 << 20
_MIN_SPLIT_BYTES = 128 << 10
"""For a smaller batch, a second commit costs more than the overlap of the two commits saves."""
_MAX_FAST_PATH_BYTES = 16 << 10
_MAX_FAST_PATH_SECONDS = 0.0005


class LoopOwner:
    """The process and event loop that created this object."""

    def __init__(self) -> None:
        self._pid, self._loop = os.getpid(), asyncio.get_running_loop()

    @property
    def is_forked(self) -> bool:
        return os.getpid() != self._pid

    def check_caller(self) -> None:
        """Raise WrongContext in another process or loop.

        Forwarding a call would deadlock when the owning loop is blocked waiting for the caller.
        """
        if self.is_forked or asyncio.get_running_loop() is not self._loop:
            raise WrongContext


class Writer:
    def __init__(self, thread: ConnectionThread[Appender], lock_timeout: float) -> None:
        """A request fails with Busy once the store has been locked for `lock_timeout` seconds."""
        self.observers: list[Callable[[int, float], None]] = []
        """Called after each commit with its event count and its duration in seconds."""
        self._thread, self._owner = thread, LoopOwner()
        self._lock_timeout = lock_timeout
        self._queue: asyncio.Queue[_QueueItem] = asyncio.Queue(QUEUE_SIZE)
        self._blocked_count = 0
        """The number of callers that are waiting for a free slot in the queue."""
        self._closing = False
        self._expects_fast_commit = False
        """True if the last commit was a single, small and fast request."""
        self._task = asyncio.create_task(self._process_queue(), name="colibri writer")

    @property
    def queue_depth(self) -> int:
        return self._queue.qsize() + self._blocked_count

    async def submit_request(self, request: Request[T]) -> T:
        """Enqueue `request`, waiting if the queue is full, and return its result once durable.

        If the caller is cancelled, the request is either dropped or committed in full.
        """
        if self._closing:
            raise LogClosed
        self._owner.check_caller()
        future: asyncio.Future[T] = self._task.get_loop().create_future()
        try:
            self._queue.put_nowait((request, future))
        except asyncio.QueueFull:
            self._blocked_count += 1
            try:
                await self._queue.put((request, future))
            finally:
                self._blocked_count -= 1
        return await future

    def stop_retrying(self) -> None:
        """Fail requests with Busy at the next lock poll instead of after `lock_timeout`."""
        self._lock_timeout = 0

    async def save_projections(self) -> None:
        await self._thread.run(try_save_projections)

    async def close(self) -> None:
        """Reject new requests, and complete the queued ones."""
        self._closing = True
        while not self._task.done():
            drained = asyncio.ensure_future(self._queue.join())
            await asyncio.wait([drained, self._task], return_when=asyncio.FIRST_COMPLETED)
            drained.cancel()
            if not self.queue_depth:
                self._task.cancel()
            await asyncio.sleep(0)

    async def _process_queue(self) -> None:
        queue = self._queue
        items: list[_QueueItem] = []
        blocked_since: dict[asyncio.Future[Any], float] = {}
        completed_count = 0
        while True:
            if not items:
                completed_count = 0 if queue.empty() else completed_count
                items.append(await queue.get())
            size_bytes = sum(request.size_bytes for request, _ in items)
            # The callers of one half build their next requests while the other half is committed.
            half_count = (len(items) + queue.qsize() + completed_count + 1) // 2
            while size_bytes < _MAX_BATCH_BYTES and len(items) < QUEUE_SIZE and not queue.empty():
                if len(items) >= half_count and size_bytes >= _MIN_SPLIT_BYTES:
                    break
                items.append(queue.get_nowait())
                size_bytes += items[-1][0].size_bytes
            dequeued_count, started_at = len(items), time.monotonic()
            items = [item for item in items if not item[1].done()]
            try:
                if items:
                    await self._commit_items(items, started_at)
                items, blocked_since = [], {}
            except Busy as error:
                blocked_since = {f: blocked_since.get(f, started_at) for _, f in items}
                cutoff = time.monotonic() - self._lock_timeout
                _set_results([(f, error) for f, since in blocked_since.items() if since <= cutoff])
                items = [item for item in items if not item[1].done()]
            except Exception as error:
                _set_results([(future, error) for _, future in items])
                items, blocked_since = [], {}
            for _ in range(completed_count := dequeued_count - len(items)):
                queue.task_done()

    async def _commit_items(self, items: list[_QueueItem], started_at: float) -> None:
        is_small = len(items) == 1 and items[0][0].size_bytes < _MAX_FAST_PATH_BYTES
        use_fast_path = is_small and self._expects_fast_commit
        run = self._thread.run_fast_path if use_fast_path else self._thread.run
        requests = [request for request, _ in items]
        results, event_count, projection_lag = await run(partial(_commit_requests, requests))
        seconds = time.monotonic() - started_at
        self._expects_fast_commit = is_small and seconds < _MAX_FAST_PATH_SECONDS
        _set_results(zip((future for _, future in items), results, strict=True))
        for observer in self.observers:
            observer(event_count, seconds)
        if projection_lag >= MAX_PROJECTION_LAG:
            await self.save_projections()


def _commit_requests(
    requests: list[Request[Any]], appender: Appender
) -> tuple[list[Any], int, int]:
    """Commit `requests`; return their results, the event count and the projection lag."""
    results, reader = appender.commit(requests), appender.reader
    projection_lag = 0 if reader.projections_invalid else reader.size - reader.cursor
    return results, appender.appended_count, projection_lag


def _set_results(results: Iterable[tuple[asyncio.Future[Any], Any]]) -> None:
    for future, result in results:
        if future.done():
            continue
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)
