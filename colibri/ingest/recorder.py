"""Deliver captured events to a sink without an event loop, and spool them during an outage."""

import math
import os
import time
from typing import Protocol

import msgspec

from colibri.append.appender import Appender
from colibri.append.batch import hash_idempotency_key
from colibri.append.captured import (
    CapturedEvent,
    CaptureResult,
    RecordEvents,
    deliver_spooled_events,
)
from colibri.append.maintenance import Maintenance
from colibri.append.opening import open_appender
from colibri.core.errors import ColibriError, StorageError
from colibri.core.logs import get_logger
from colibri.store import spool
from colibri.store.connection import Commits, Timeouts
from colibri.store.location import Store

_LOCK_TIMEOUT_SECONDS = 0.25
_MAX_PROJECTION_LAG = 32
"""Below this lag in events, a reader's replay costs less than the writer's saving projections."""
_MAX_DRAIN_SECONDS = 0.5
"""Time limit for draining the spool during one delivery. The next delivery resumes."""

logger = get_logger("ingest")


class Sink(Protocol):
    @property
    def name(self) -> str:
        """The destination suffix of this sink's spool files."""

    @property
    def is_signing_stopped(self) -> bool:
        """Whether, in the last observed state, signing the log required operator intervention."""

    def send_events(self, events: list[CapturedEvent]) -> list[CaptureResult]:
        """Record `events` durably. Resending the same events after an error is safe."""

    def run_maintenance(self) -> bool:
        """Run the work deferred by earlier writes, and return whether any remains."""

    def close(self) -> None: ...


class LocalSink:
    """A sink that appends directly to `store`."""

    name = spool.LOCAL

    def __init__(self, store: Store) -> None:
        self.commits: Commits = {}
        """Unsigned commits, kept across reconnections for rollback detection."""
        self._store = store
        self._appender: Appender | None = None
        self._maintenance = Maintenance(min_projection_lag=_MAX_PROJECTION_LAG)

    def send_events(self, events: list[CapturedEvent]) -> list[CaptureResult]:
        try:
            appender = self._appender = self._appender or open_appender(
                self._store, timeouts=Timeouts(_LOCK_TIMEOUT_SECONDS, _LOCK_TIMEOUT_SECONDS)
            )
            appender.conn.unsigned_commits = self.commits
            results = appender.commit_request(RecordEvents(events))
        except ColibriError:
            self.close()  # reconnect next time, because the database file may be replaced
            raise
        self._maintenance.on_append()
        for event, result in zip(events, results, strict=True):
            if event.include_context and result.session_id:
                from colibri.query.projects import build_session_context

                with appender.reader.snapshot():
                    result.session_context = build_session_context(
                        appender.reader, result.session_id, event.project
                    )
        return results

    @property
    def is_signing_stopped(self) -> bool:
        return self._maintenance.is_signing_stopped

    def run_maintenance(self) -> bool:
        return self._appender is not None and self._maintenance.run(self._appender)

    def close(self) -> None:
        self.run_maintenance()
        if self._appender:
            self._appender.close()
        self._appender = None


def open_sink(store: Store, url: str | None = None) -> Sink:
    """Return a sink for the server at `url` or COLIBRI_URL if either is set, else for `store`."""
    if url := url or os.environ.get("COLIBRI_URL"):
        from colibri.ingest.remote_sink import RemoteSink

        return RemoteSink(url, os.environ.get("COLIBRI_TOKEN", ""))

    return LocalSink(store)


class Recorder:
    """Send events to `sink`, falling back to the spool of `store`. Not thread-safe."""

    def __init__(self, store: Store, sink: Sink) -> None:
        self.store, self.sink = store, sink
        self.last_error: Exception | None = None
        """The error of the last delivery, or None if it succeeded."""
        self.has_backlog = False
        """Whether this recorder has left events in the spool."""
        self._retry_at = 0.0

    def close(self) -> None:
        self.sink.close()

    def record_events(self, events: list[CapturedEvent]) -> dict[str, CaptureResult]:
        """Return the result of each delivered event, by key, and spool the other events.

        Raise StorageError only if both the sink and the spool fail.
        """
        has_seal = any(event.seals for event in events)
        is_due = has_seal or time.monotonic() >= self._retry_at
        # Hosts apply a short timeout at session end, so a sealing event is spooled first.
        is_direct = is_due and not has_seal and not self.list_backlog()
        if is_direct and (results := self._try_send(events)):
            return self._spool_rejected_events(events, results)
        self.has_backlog = True
        try:
            for event in events:
                self._spool_event(event, self.sink.name)
        except StorageError as error:
            if not is_direct and (results := self._try_send(events)):
                return self._spool_rejected_events(events, results)
            raise StorageError(f"An event was not recorded. {self.last_error} {error}") from error
        new_keys = frozenset(event.key for event in events)
        return (
            self.drain_spool(self.list_backlog(), _MAX_DRAIN_SECONDS, new_keys)
            if is_due and not is_direct
            else {}
        )

    def list_backlog(self) -> list[spool.SpoolFile]:
        return spool.list_files(self.store, self.sink.name)

    def drain_spool(
        self,
        files: list[spool.SpoolFile],
        max_seconds: float = math.inf,
        new_keys: frozenset[str] = frozenset(),
    ) -> dict[str, CaptureResult]:
        return deliver_spooled_events(files, self._try_send, max_seconds, new_keys)

    def run_maintenance(self) -> bool:
        """Retry the spool and run the sink's maintenance. Return whether work remains."""
        if self.has_backlog and time.monotonic() >= self._retry_at:
            if files := self.list_backlog():
                self.drain_spool(files, _MAX_DRAIN_SECONDS)
            elif self.last_error:  # another process drained the spool; reconnect the sink
                self._try_send([])
            self.has_backlog = bool(self.last_error or self.list_backlog())
        return self.sink.run_maintenance() or self.has_backlog

    def _try_send(self, events: list[CapturedEvent]) -> list[CaptureResult] | None:
        started_at = time.monotonic()
        try:
            self.last_error = None
            return self.sink.send_events(events)
        except Exception as error:  # the spool can keep the events after any error
            logger.debug("Cannot deliver %d events: %s", len(events), error)
            # Back off, so that slow failures take at most a fifth of the caller's time.
            self.last_error, now = error, time.monotonic()
            self._retry_at = now + 4 * (now - started_at)
            return None

    def _spool_rejected_events(
        self, events: list[CapturedEvent], results: list[CaptureResult]
    ) -> dict[str, CaptureResult]:
        for event, result in zip(events, results, strict=True):
            if result.rejection_reason:
                self._spool_event(event, spool.REJECTED)
        return {event.key: result for event, result in zip(events, results, strict=True)}

    def _spool_event(self, event: CapturedEvent, destination: str) -> None:
        key = hash_idempotency_key(event.agent_id or "", event.key)
        spool.write_event(self.store, key, destination, msgspec.json.encode(event))
