"""Record spooled events before an operation whose result must include them."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing
from typing import TypeVar

from colibri.api.runtime import Runtime
from colibri.core.errors import Busy
from colibri.ingest.recorder import LocalSink, Recorder
from colibri.store import spool
from colibri.store.connection import Commits
from colibri.store.location import Store

T = TypeVar("T")

_DRAIN_TIMEOUT_SECONDS = 3.0
"""The write lock timeout, after which evidence is produced without the spooled events."""

logger = logging.getLogger("colibri.api")


async def record_backlog(runtime: Runtime, lock_timeout: float = 0.0) -> None:
    """Record the spooled events, unless the log is read-only or stays locked for `lock_timeout`."""
    runtime.check_usable()
    if not runtime.store.read_only:
        commits = await asyncio.to_thread(_deliver_backlog, runtime.store, lock_timeout)
        await runtime.track_commits(commits)


async def prepare_evidence(runtime: Runtime) -> None:
    """Record the spooled events, and log a warning if any remain."""
    runtime.check_usable()
    if await asyncio.to_thread(spool.list_files, runtime.store, spool.LOCAL):
        await record_backlog(runtime, min(runtime.lock_timeout, _DRAIN_TIMEOUT_SECONDS))
        if backlog := await asyncio.to_thread(spool.describe_backlog, runtime.store):
            logger.warning("%s", backlog)


async def run_evidence_job(
    runtime: Runtime, updates: AsyncGenerator[T, None]
) -> AsyncGenerator[T, None]:
    """Yield the `updates` of a job that has not started, after `prepare_evidence`."""
    async with aclosing(updates):
        await prepare_evidence(runtime)
        async for update in updates:
            yield update


def _deliver_backlog(store: Store, lock_timeout: float) -> Commits:
    deadline = time.monotonic() + lock_timeout
    with closing(Recorder(store, sink := LocalSink(store))) as recorder:
        while files := recorder.list_backlog():
            recorder.drain_spool(files)
            if not isinstance(recorder.last_error, Busy) or time.monotonic() >= deadline:
                break
    return sink.commits
