"""The threads and tasks of an open log: the writer, the reader pool, jobs and maintenance.

A job is a generator that yields progress updates and then its report.
"""

import asyncio
import logging
import os
import time
from collections.abc import AsyncGenerator, Callable, Generator, Iterator
from contextlib import aclosing
from functools import cache, partial
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from colibri.access.principals import Principal
from colibri.append.appender import Appender
from colibri.append.maintenance import Maintenance
from colibri.append.opening import open_appender
from colibri.append.writer import LOCK_POLL_SECONDS, LoopOwner, Writer
from colibri.checkpoints.trust import Trust
from colibri.core.errors import Busy, ColibriError, LogClosed, NotFound
from colibri.projections.reader import LogReader, open_reader
from colibri.query.monitor import IntegrityMonitor
from colibri.store.backends import start_listener
from colibri.store.connection import Commits, Timeouts
from colibri.store.connection_thread import ConnectionThread, await_shielded
from colibri.store.location import Store

if TYPE_CHECKING:
    from colibri.store.postgres.listener import Listener

logger = logging.getLogger("colibri.api")

T = TypeVar("T")
P = ParamSpec("P")

_MAINTENANCE_DELAY_SECONDS = 0.25
_POLL_SECONDS = 0.05
"""The interval at which a follower checks for other processes' commits."""
_LISTENER_POLL_SECONDS = 1.0
"""The polling interval that replaces `_POLL_SECONDS` if the database notifies of commits."""
_MAX_READERS = 4


class Runtime:
    principal = Principal()
    """The caller whose role applies. `api.access.bind_log` returns a log with another principal."""

    def __init__(self, store: Store, lock_timeout: float, *, mask_thoughts: bool = True) -> None:
        self.store = store
        self.mask_thoughts = mask_thoughts
        self.lock_timeout = lock_timeout
        self.closed = False
        self._closing = False
        self._owner = LoopOwner()
        self._appender: ConnectionThread[Appender] | None = None
        self._writer: Writer | None = None
        self._idle_readers: list[ConnectionThread[LogReader]] = []
        self._reader_slots = asyncio.Semaphore(_MAX_READERS)
        self._job_finalizers: set[Callable[[], asyncio.Future[None]]] = set()
        self._maintenance = Maintenance()
        self._maintenance_task: asyncio.Task[None] | None = None
        self._listener: Listener | None = None
        self._followers: set[asyncio.Future[None]] = set()
        self._woken_at = 0.0
        self._file_ids: WeakKeyDictionary[LogReader, object] = WeakKeyDictionary()
        self.monitor = IntegrityMonitor()
        self._shared: dict[type, object] = {IntegrityMonitor: self.monitor}

    @property
    def unrestricted(self) -> "Runtime":
        """The runtime to which no role applies, for work that returns no data to the caller."""
        return self

    @property
    def writer(self) -> Writer:
        if self._writer is None:
            raise self.store.make_read_only_error()
        return self._writer

    async def open(self, create: bool) -> None:
        if not self.store.read_only:
            appender = ConnectionThread(partial(self._open_appender, create))
            await appender.start_thread()
            self._appender, self._writer = appender, Writer(appender, self.lock_timeout)
            self._writer.observers.append(lambda event_count, seconds: self._on_append())
            await self.try_sign_log()  # a killed writer may have left events unsigned
        await self.run_on_reader(lambda reader: None)
        if self.store.postgres:
            notify = partial(asyncio.get_running_loop().call_soon_threadsafe, self._on_notification)
            self._listener = await await_shielded(
                asyncio.to_thread(start_listener, self.store, notify)
            )

    def _open_appender(self, create: bool) -> Appender:
        """Open the writer's connection, retrying on Busy until `lock_timeout` elapses."""
        deadline = time.monotonic() + self.lock_timeout
        timeouts = Timeouts(lock=LOCK_POLL_SECONDS, outage=self.lock_timeout)
        while True:
            try:
                return open_appender(self.store, create=create, timeouts=timeouts)
            except NotFound:
                self._check_database_present()
                raise
            except Busy:
                if time.monotonic() >= deadline:
                    raise

    def set_trust(self, trust: Trust) -> None:
        """Use `trust.checkpoint` instead of a missing anchor in this log's verified reads."""
        self._shared[Trust] = trust

    def _open_reader(self, write: bool, timeouts: Timeouts) -> LogReader:
        file_id = self._read_file_id()
        try:
            reader = open_reader(self.store, write=write, timeouts=timeouts)
        except NotFound:
            self._check_database_present()
            raise
        reader.shared, self._file_ids[reader] = self._shared, file_id
        return reader

    def _check_database_present(self) -> None:
        """Raise NotFound with the finding if the anchor covers events but there is no database."""
        from colibri.verify.verifier import check_missing_database

        if finding := check_missing_database(self.store):
            raise NotFound(finding.message)

    def _read_file_id(self) -> tuple[int, int] | None:
        """Return the identity of a read-only log's file. A writer rejects a replaced file."""
        if self.store.postgres or not self.store.read_only:
            return None
        try:
            status = os.stat(self.store.address)
        except OSError as error:  # opening the file reports it
            logger.debug("Cannot stat %s: %s", self.store, error)
            return None
        return status.st_dev, status.st_ino

    def _call_on_current_file(self, reader: LogReader, function: Callable[[LogReader], T]) -> T:
        """Call `function`, after reconnecting `reader` if the file was removed or replaced."""
        if self._file_ids[reader] != self._read_file_id():
            current = self._open_reader(False, reader.conn.timeouts)
            reader.close()
            reader.conn, self._file_ids[reader] = current.conn, self._file_ids[current]
            reader.reset()
        return function(reader)

    async def close(self) -> None:
        """Stop the jobs, drain the write queue, run a last maintenance and close all threads."""
        if self._owner.is_forked:  # the threads exist only in the parent
            return
        self._closing = True
        finalizers = [finalize() for finalize in self._job_finalizers]
        await asyncio.gather(*finalizers, return_exceptions=True)  # each job's consumer raises them
        if self._listener:
            await asyncio.to_thread(self._listener.close)
        if self._writer:
            await self._writer.close()
            if self._maintenance_task:
                self._maintenance_task.cancel()
                await asyncio.wait([self._maintenance_task])
                self._maintenance.needs_signing = True  # the cancelled task may still be signing
                await self._run_maintenance()
        self.closed = True
        self.wake_followers()
        for _ in range(_MAX_READERS):
            await self._reader_slots.acquire()
        for thread in self._idle_readers:
            await thread.stop_thread()
        for _ in range(_MAX_READERS):
            self._reader_slots.release()
        if self._appender:
            await self._appender.stop_thread()

    def check_usable(self) -> None:
        if self.closed:
            raise LogClosed
        self._owner.check_caller()

    async def run_on_reader(
        self, function: Callable[Concatenate[LogReader, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a short `function` on a reader thread, outside any snapshot."""
        self.check_usable()
        async with self._reader_slots:
            self.check_usable()
            if self._idle_readers:
                thread = self._idle_readers.pop()
            else:
                thread = ConnectionThread(
                    partial(self._open_reader, False, Timeouts(self.lock_timeout))
                )
                await thread.start_thread()
            try:
                return await thread.run(
                    self._call_on_current_file, lambda reader: function(reader, *args, **kwargs)
                )
            finally:
                self._idle_readers.append(thread)

    async def run_in_snapshot(
        self, function: Callable[Concatenate[LogReader, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run a short `function` on a reader thread, inside one snapshot."""

        def call_in_snapshot(reader: LogReader) -> T:
            with reader.snapshot():
                return function(reader, *args, **kwargs)

        return await self.run_on_reader(call_in_snapshot)

    async def run_job(
        self,
        job: Callable[[LogReader], Iterator[T]],
        *,
        write: bool = False,
        lock_timeout: float | None = None,
    ) -> AsyncGenerator[T, None]:
        """Run `job` on a dedicated thread and connection, and yield its updates.

        Closing this generator, or cancelling its consumer, stops `job` at its next `yield`.
        With `write`, `job` may open transactions, and maintenance is scheduled after it.
        """
        self.check_usable()
        if write and self._writer is None:
            raise self.store.make_read_only_error()
        timeouts = Timeouts(self.lock_timeout if lock_timeout is None else lock_timeout)
        thread = ConnectionThread(partial(self._open_reader, write, timeouts))
        await thread.start_thread()
        updates: Iterator[T] | None = None

        def read_next_update(reader: LogReader) -> list[T]:
            nonlocal updates
            if updates is None:
                updates = job(reader)
            return _advance_job(updates)

        def stop_job(reader: LogReader) -> Commits:
            getattr(updates, "close", lambda: None)()
            return reader.conn.unsigned_commits

        async def finalize_job() -> None:
            try:
                await self.track_commits(await thread.run(stop_job))
            finally:
                await thread.stop_thread()
                self._job_finalizers.discard(finalize_once)
                if write and not self.closed:
                    self._on_append()

        finalize_once = cache(lambda: asyncio.ensure_future(finalize_job()))
        self._job_finalizers.add(finalize_once)
        try:
            while not self._closing:
                if not (update := await thread.run(read_next_update)):
                    return
                if write:  # a job that appends many events saves the projections itself
                    self._on_append(save_projections=False)
                yield update[0]
            raise LogClosed
        finally:
            await await_shielded(finalize_once())

    @property
    def is_signing_stopped(self) -> bool:
        return self._maintenance.is_signing_stopped

    async def try_sign_log(self) -> None:
        """Save a checkpoint if possible. A failure is logged, and recording continues."""
        try:
            await self.run_on_reader(self._maintenance.sign_events)
        except ColibriError as error:  # no reader connection could be opened
            self._maintenance.on_signing_error(error)

    async def track_commits(self, commits: Commits) -> None:
        """Include `commits`, made by another connection of this process, in rollback detection."""
        if commits and self._appender and not self.closed:
            await self._appender.run(
                lambda appender: appender.conn.unsigned_commits.update(commits)
            )
            self._on_append(save_projections=False)

    async def wait_for_events(self) -> None:
        """Return soon after a commit by any process. Spurious wakeups are possible."""
        wakeup = asyncio.get_running_loop().create_future()
        self._followers.add(wakeup)
        # A recent notification may have arrived after the caller's last read.
        is_idle = self._listener and time.monotonic() - self._woken_at > _LISTENER_POLL_SECONDS
        try:
            await asyncio.wait(
                [wakeup], timeout=_LISTENER_POLL_SECONDS if is_idle else _POLL_SECONDS
            )
        finally:
            self._followers.discard(wakeup)

    def wake_followers(self) -> None:
        self._woken_at = time.monotonic()
        for wakeup in self._followers:
            if not wakeup.done():
                wakeup.set_result(None)

    def _on_notification(self) -> None:
        """Handle a commit by any machine, whose events this one may have to sign."""
        if self._writer and not self._closing:
            self._on_append(save_projections=False)
        else:
            self.wake_followers()

    def _on_append(self, save_projections: bool = True) -> None:
        self._maintenance.on_append(save_projections)
        self.wake_followers()
        if self._maintenance_task is None or self._maintenance_task.done():
            self._maintenance_task = asyncio.create_task(
                self._run_maintenance_loop(), name="colibri maintenance"
            )

    async def _run_maintenance_loop(self) -> None:
        while self._maintenance.is_pending:
            await asyncio.sleep(_MAINTENANCE_DELAY_SECONDS)
            await self._run_maintenance()

    async def _run_maintenance(self) -> None:
        """Run the steps of `Maintenance.run`, signing on a reader thread to not block writes."""
        assert self._appender
        await self._appender.run(self._maintenance.check_commits)
        if self._maintenance.needs_saving:  # first, or the signer's reader would load the tail
            await self._appender.run(self._maintenance.save_projections)
        if self._maintenance.needs_signing:
            await self.try_sign_log()


class FacadeBase:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        """For Colibri's own interfaces; not part of the public API."""


async def run_job_in_thread(job: Generator[T, None, None]) -> AsyncGenerator[T, None]:
    """Run a `job` that needs no open log on a dedicated thread, as `Runtime.run_job` does."""
    thread = ConnectionThread(lambda: job)
    await thread.start_thread()
    try:
        while update := await thread.run(_advance_job):
            yield update[0]
    finally:
        await thread.stop_thread()


async def run_to_completion(
    updates: AsyncGenerator[object, None],
    report_type: type[T],
    on_update: Callable[[object], None] = lambda update: None,
) -> T:
    """Pass each of a job's `updates` to `on_update`, and return the last one, its report."""
    update = None
    async with aclosing(updates):
        async for update in updates:
            on_update(update)
    assert isinstance(update, report_type)
    return update


def _advance_job(job: Iterator[T]) -> list[T]:
    """Return `[next(job)]`, or `[]` at the end, as StopIteration cannot cross an `await`."""
    return next(([update] for update in job), [])
