"""Log methods that read records, tasks, sessions and events."""

from collections.abc import AsyncGenerator
from datetime import datetime
from typing import Unpack, cast

from colibri.api.derived import update_usage_attestation
from colibri.api.health import Health, read_health
from colibri.api.runtime import FacadeBase
from colibri.core.errors import InvalidParams, LogClosed
from colibri.core.limits import check_count
from colibri.core.times import resolve_period
from colibri.projections.lookup import resolve_id
from colibri.projections.reader import MAX_SEQ
from colibri.query import listing, records
from colibri.query.filters import Filters
from colibri.query.follow import Event, read_visible_events
from colibri.query.listing import DEFAULT_PAGE_SIZE
from colibri.query.summary import ActivitySummary, summarize_activity
from colibri.query.usage import UsageReport, compute_usage


class ReadingMethods(FacadeBase):
    async def chain_head(self, task_id: str) -> listing.ChainHead:
        """Return a task's last hash and length, or the zero hash and 0 if it has no thought."""
        return await self.runtime.run_in_snapshot(listing.get_chain_head, task_id)

    async def get_record(self, id: str, *, include_altered: bool = False) -> records.StoredRecord:
        """Return a thought or action with its full content.

        The content of an altered record is withheld, unless `include_altered`.
        """
        return await self.runtime.run_in_snapshot(records.get_record, id, include_altered)

    async def resolve_id(self, text: str) -> str:
        """Return the record id for `text`, which is an id, an id prefix or a `seq`."""
        return await self.runtime.run_in_snapshot(resolve_id, text)

    async def list_records(
        self,
        *,
        newest_first: bool = False,
        limit: int = DEFAULT_PAGE_SIZE,
        cursor: str | None = None,
        **filters: Unpack[Filters],
    ) -> listing.RecordPage:
        """Return a page of records with their full content. `kind` defaults to thoughts."""
        return await self.runtime.run_in_snapshot(
            listing.list_records, filters, newest_first, limit, cursor
        )

    async def list_tasks(
        self,
        *,
        project: str | None = None,
        limit: int = DEFAULT_PAGE_SIZE,
        cursor: str | None = None,
    ) -> listing.TaskPage:
        """Return a page of tasks, most recently written first."""
        return await self.runtime.run_in_snapshot(listing.list_tasks, project, limit, cursor)

    async def list_sessions(
        self,
        *,
        project: str | None = None,
        limit: int = DEFAULT_PAGE_SIZE,
        cursor: str | None = None,
    ) -> listing.SessionPage:
        """Return a page of sessions, most recently written first."""
        return await self.runtime.run_in_snapshot(listing.list_sessions, project, limit, cursor)

    async def get_session(self, session_id: str) -> listing.SessionSummary:
        return await self.runtime.run_in_snapshot(listing.get_session, session_id)

    async def summary(
        self,
        *,
        session_id: str | None = None,
        project: str | None = None,
        since: str | datetime | None = None,
        until: str | datetime | None = None,
        agent_id: str | None = None,
        source: str | None = None,
        limit: int | None = None,
    ) -> ActivitySummary:
        """Summarize each conversation, most recent first. Times without an offset are local.

        `limit` defaults to 20 conversations, or to all of them with `since`.
        """
        filters = Filters(session_id=session_id, project=project, agent_id=agent_id, source=source)
        return await self.runtime.run_in_snapshot(
            summarize_activity, filters | _parse_local_period(since, until), limit
        )

    async def usage(
        self,
        *,
        by: str = "day",
        session_id: str | None = None,
        project: str | None = None,
        since: str | datetime | None = None,
        until: str | datetime | None = None,
        agent_id: str | None = None,
        source: str | None = None,
        model: str | None = None,
    ) -> UsageReport:
        """Return tokens and cost by `day`, `model`, `project`, `session` or `agent`.

        Days, and times without an offset, are local.
        """
        filters = Filters(
            session_id=session_id, project=project, agent_id=agent_id, source=source, model=model
        )
        report = await self.runtime.run_in_snapshot(
            compute_usage, filters | _parse_local_period(since, until), by
        )
        await update_usage_attestation(self.runtime)
        return report

    async def health(self) -> Health:
        """Return counts, zones, the last checkpoint and problems detectable without a scan."""
        return await self.runtime.run_on_reader(read_health)

    async def size(self) -> int:
        """Return the number of events in the log."""
        return await self.runtime.run_in_snapshot(lambda reader: reader.size)

    async def follow(
        self, after: int = -1, *, live: bool = True, after_hash: str | None = None
    ) -> AsyncGenerator[Event, None]:
        """Yield every event with `seq > after`, in order, from any process, until the log closes.

        With `live=False`, stop at the current head. `after_hash` is the expected `leaf_hash` of
        event `after`. Raise Conflict if it differs, or if the log is rolled back later.
        """
        check_count("after", after, -1)
        if after_hash is not None and not (isinstance(after_hash, str) and after >= 0):
            raise InvalidParams(
                "after_hash must be a leaf_hash string, and requires after >= 0; "
                f"got after_hash={after_hash!r:.80} and after={after}."
            )
        runtime, end = self.runtime, MAX_SEQ if live else await self.size()
        while True:
            try:
                events, last = await runtime.run_in_snapshot(
                    read_visible_events, after, after_hash, end
                )
            except LogClosed:
                if live:
                    return
                raise
            for event in events:
                yield event
            if last:
                after, after_hash = last.seq, last.leaf_hash
            elif live:
                await runtime.wait_for_events()
            else:
                return


def _parse_local_period(since: str | datetime | None, until: str | datetime | None) -> Filters:
    return cast(Filters, resolve_period(since, until, is_local=True))
