"""Operations on a log that servers use and that are not in the documented API.

These are background jobs, change detection, inputs for metrics, and size-limited reads.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial

import msgspec

from colibri.api.log import Log
from colibri.api.monitoring import PeriodicVerification
from colibri.api.spool import record_backlog
from colibri.api.witnessing import sync_due_cosigners
from colibri.checkpoints.signer import read_latest_checkpoint
from colibri.core.entries import Action, Loss, Seal, SessionStart, Span, Thought
from colibri.core.errors import ColibriError
from colibri.core.sanitize import escape_surrogates
from colibri.ingest.hook_listener import HookListener
from colibri.projections.definitions import TASKS, decode_rows
from colibri.projections.reader import LogReader
from colibri.query.branches import ThoughtTree, build_thought_tree
from colibri.query.monitor import IntegrityMonitor
from colibri.store import events
from colibri.store.files import find_project_root

_SPOOL_INTERVAL_SECONDS = 5.0
_WITNESS_POLL_SECONDS = 1.0
_SCAN_BATCH_SIZE = 4096

logger = logging.getLogger("colibri.api")


class LogPosition(msgspec.Struct, frozen=True):
    size: int
    checkpoint: str | None


class LogChanges(msgspec.Struct):
    """The changes between an earlier position and `position`."""

    position: LogPosition
    task_ids: set[str] = set()
    session_ids: set[str] = set()
    listing_changed: bool = False
    """A task or a session was created."""
    all_changed: bool = False
    """Retention, a recorded loss or a rollback may have affected any task or session."""


def is_read_only(log: Log) -> bool:
    return log.runtime.store.read_only


def find_current_project() -> str | None:
    """Return the project root of the working directory, or None if that directory was deleted."""
    try:
        return escape_surrogates(find_project_root(os.curdir))
    except OSError as error:
        logger.debug("Cannot resolve the working directory: %s", error)
        return None


async def read_thought_tree(
    log: Log, task_id: str, id: str | None, limit: int, cursor: str | None, max_bytes: int
) -> ThoughtTree:
    """Return `Log.thought_tree`, with the page limited to about `max_bytes` of JSON."""
    return await log.runtime.run_in_snapshot(
        build_thought_tree, task_id, id, limit, cursor, max_bytes
    )


def observe_commits(log: Log, on_commit: Callable[[int, float], None]) -> None:
    """Call `on_commit(event_count, seconds)` after each commit of this log's writer."""
    if not is_read_only(log):
        log.runtime.writer.observers.append(on_commit)


def get_store_name(log: Log) -> str:
    return str(log.runtime.store)


def get_integrity_monitor(log: Log) -> IntegrityMonitor:
    return log.runtime.monitor


def get_queue_depth(log: Log) -> int:
    """Return the number of requests that are waiting for the writer."""
    return 0 if is_read_only(log) else log.runtime.writer.queue_depth


async def read_projection_lag(log: Log) -> int:
    """Return the number of events past the cursor of the saved projections."""
    return await log.runtime.run_in_snapshot(lambda reader: reader.size - reader.cursor)


async def read_position(log: Log) -> LogPosition:
    return await log.runtime.run_in_snapshot(_get_position)


async def read_changes(log: Log, since: LogPosition) -> LogChanges:
    """Return the changes by any process after the position `since`."""
    return await log.runtime.run_in_snapshot(_scan_changes, since)


def _get_position(reader: LogReader) -> LogPosition:
    return LogPosition(reader.size, read_latest_checkpoint(reader))


def _scan_changes(reader: LogReader, since: LogPosition) -> LogChanges:
    changes = LogChanges(_get_position(reader))
    changes.all_changed = changes.listing_changed = reader.size < since.size
    for start in range(since.size, reader.size, _SCAN_BATCH_SIZE):
        rows = events.read_range(reader.conn, start, start + _SCAN_BATCH_SIZE, _SCAN_BATCH_SIZE)
        for entry in decode_rows(rows):
            changes.all_changed |= isinstance(entry, Span | Loss)
            if not reader.is_visible(entry):
                continue
            if isinstance(entry, Thought):
                changes.task_ids.add(entry.task_id)
                changes.listing_changed |= _is_first_visible_thought(reader, entry)
            if isinstance(entry, Thought | Action | SessionStart | Seal) and entry.session_id:
                changes.session_ids.add(entry.session_id)
            if isinstance(entry, SessionStart):
                changes.listing_changed = True
                if entry.continues:
                    changes.session_ids.add(entry.continues)
    return changes


def _is_first_visible_thought(reader: LogReader, thought: Thought) -> bool:
    if reader.owner is None:
        return thought.chain_index == 0
    heads = reader.read_heads(TASKS, [thought.task_id]).values()
    return any(head.first_seq == thought.seq for head in heads)


@asynccontextmanager
async def run_background_jobs(
    log: Log,
    retain_interval: float | None,
    verification: PeriodicVerification | None,
    otlp_idle_seconds: float | None = None,
) -> AsyncIterator[None]:
    """Update the search index, drain the spool, and run `retain` every `retain_interval` seconds.

    Seal the sessions of traces that are idle for `otlp_idle_seconds`.
    For a read-only log, run only `verification`.
    """
    jobs = [log.keep_indexed()]
    if verification:
        verify_log = partial(verification.verify_log, log)
        jobs.append(_run_periodically("verify", verify_log, verification.interval_seconds))
    if not is_read_only(log):
        drain_spool = partial(record_backlog, log.runtime)
        jobs.append(_run_periodically("drain_spool", drain_spool, _SPOOL_INTERVAL_SECONDS))
        if otlp_idle_seconds:
            from colibri.api.otlp import TraceSealer

            sealer = TraceSealer(log, otlp_idle_seconds)
            jobs.append(_run_periodically("seal", sealer.seal_idle_traces, otlp_idle_seconds / 4))
        sync_cosigners = partial(sync_due_cosigners, log.runtime)
        jobs.append(_run_periodically("witness sync", sync_cosigners, _WITNESS_POLL_SECONDS))
        if retain_interval:
            jobs.append(_run_periodically("retain", partial(_run_retention, log), retain_interval))
    tasks = [asyncio.create_task(job, name="colibri background job") for job in jobs]
    try:
        yield
    finally:
        if not is_read_only(log):
            log.runtime.writer.stop_retrying()  # no client remains to wait for a locked store
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


@contextmanager
def listen_for_hooks(log: Log, db: str | None) -> Iterator[None]:
    """Record the payloads of this user's hooks for `log`, which was opened as `db`."""
    with closing(HookListener(db)) as listener:
        if not is_read_only(log):
            listener.start_listening()
        yield


async def _run_retention(log: Log) -> None:
    for warning in (await log.retain()).warnings:
        logger.warning("retain: %s", warning)


async def _run_periodically(
    name: str, job: Callable[[], Awaitable[object]], interval: float
) -> None:
    """Run `job` now and then every `interval` seconds; a stdio server may exit within one."""
    last_error = ""
    while True:
        try:
            await job()
            last_error = ""
        except Exception as error:
            level = logging.DEBUG if repr(error) == last_error else logging.WARNING
            last_error, is_unexpected = repr(error), not isinstance(error, ColibriError)
            logger.log(
                level, "%s failed and will be retried. %s", name, error, exc_info=is_unexpected
            )
        await asyncio.sleep(interval)
