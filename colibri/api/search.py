"""Log methods for full-text search and thought trees."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Unpack

from colibri.api.derived import run_optional_job, update_usage_attestation
from colibri.api.runtime import FacadeBase
from colibri.core.errors import ColibriError
from colibri.core.findings import Progress
from colibri.projections.reader import LogReader
from colibri.projections.search_index import read_indexed_size, update_index
from colibri.query.branches import DEFAULT_NODE_COUNT, ThoughtTree, build_thought_tree
from colibri.query.filters import Filters, RecordSelection
from colibri.query.search import DEFAULT_HIT_COUNT, Search, SearchPage

_MIN_INDEX_LAG = 256
"""Scanning fewer unindexed events than this is faster than indexing them."""
_IDLE_SECONDS = 2.0

logger = logging.getLogger("colibri.api")


class SearchMethods(FacadeBase):
    async def search(
        self,
        query: str,
        *,
        limit: int = DEFAULT_HIT_COUNT,
        cursor: str | None = None,
        progress: Callable[[Progress], Awaitable[object]] | None = None,
        **filters: Unpack[Filters],
    ) -> SearchPage:
        """Return a page of records that contain every term, best first; by default, thoughts.

        Every acknowledged write is searched. The index is updated first if the store is writable;
        otherwise unindexed events are scanned. `progress` is awaited with each progress update.
        """
        updates = self.search_stream(query, limit=limit, cursor=cursor, **filters)
        async with aclosing(updates):
            while isinstance(update := await anext(updates), Progress):
                if progress:
                    await progress(update)
        return update

    async def search_stream(
        self,
        query: str,
        *,
        limit: int = DEFAULT_HIT_COUNT,
        cursor: str | None = None,
        **filters: Unpack[Filters],
    ) -> AsyncGenerator[Progress | SearchPage, None]:
        """Yield every page of `search`, with progress updates during a slow page."""
        search = Search(query, filters, limit, cursor)
        if await self._should_update_index():
            await self.runtime.run_in_snapshot(
                RecordSelection, filters
            )  # validate filters before indexing
            async with aclosing(self._update_index()) as updates:
                async for progress in updates:
                    yield progress
        while True:
            update = await self.runtime.run_in_snapshot(search.run_step)
            yield update
            if isinstance(update, SearchPage) and not update.next_cursor:
                return

    async def keep_indexed(self) -> None:
        """Update the index whenever the log has been nearly idle for two seconds, until it closes.

        Run this as a task in a long-lived process, so that searches do not wait for indexing.
        """
        runtime, size = self.runtime, None
        while not runtime.store.read_only:
            try:
                previous_size = size
                size, lag = await runtime.run_in_snapshot(
                    lambda reader: (reader.size, _read_index_lag(reader))
                )
                if previous_size is not None and size - previous_size < _MIN_INDEX_LAG <= lag:
                    async with aclosing(self._update_index()) as updates:
                        async for _ in updates:
                            new_size = await runtime.run_in_snapshot(lambda reader: reader.size)
                            if new_size - size > _MIN_INDEX_LAG:
                                break
                        else:
                            await update_usage_attestation(runtime)
            except ColibriError as error:
                logger.debug("Background indexing was interrupted: %s", error)
                if runtime.closed:
                    return
            await asyncio.sleep(_IDLE_SECONDS)

    async def _should_update_index(self) -> bool:
        return (
            not self.runtime.store.read_only
            and await self.runtime.run_in_snapshot(_read_index_lag) >= _MIN_INDEX_LAG
        )

    def _update_index(self) -> AsyncGenerator[Progress, None]:
        """Update the index if the store is writable now. Search is correct without it."""
        return run_optional_job(self.runtime, update_index)

    async def thought_tree(
        self,
        task_id: str,
        id: str | None = None,
        *,
        limit: int = DEFAULT_NODE_COUNT,
        cursor: str | None = None,
    ) -> ThoughtTree:
        """Return a task's branches or, with `id`, that thought's ancestors and descendants.

        The first page has the forks and tips, or the thoughts nearest to `id`.
        """
        return await self.runtime.run_in_snapshot(build_thought_tree, task_id, id, limit, cursor)


def _read_index_lag(reader: LogReader) -> int:
    return reader.size - read_indexed_size(reader)
