"""Queries on an open Log that the CLI needs and that are not part of the documented API."""

from typing import Unpack

from colibri.api.forwarding import forward_if_remote
from colibri.api.runtime import FacadeBase
from colibri.core.errors import InvalidParams
from colibri.core.limits import check_count
from colibri.projections.lookup import match_session_ids
from colibri.query.calls import UNRESOLVED
from colibri.query.filters import Filters
from colibri.query.listing import count_unflaggable_calls
from colibri.query.records import StoredRecord
from colibri.query.rows import PageCalls, Row, RowBuilder, read_page_calls
from colibri.retention.holds import HoldEvent, format_scope

_MAX_PAGE_ACTIONS = 4096


@forward_if_remote
async def resolve_session_id(log: FacadeBase, prefix: str) -> str:
    """Expand `prefix` to the session UUID that it starts; otherwise return it unchanged."""
    matches = await log.runtime.run_in_snapshot(match_session_ids, prefix)
    if len(matches) > 1:
        raise InvalidParams(f"Several sessions start with {prefix!r}; use a longer prefix.")
    return matches[0] if matches else prefix


@forward_if_remote
async def load_page_calls(log: FacadeBase, action_seqs: list[int]) -> PageCalls:
    check_count("The length of action_seqs", len(action_seqs), 0, _MAX_PAGE_ACTIONS)
    for seq in action_seqs:
        check_count("seq", seq, 0)
    return await log.runtime.run_in_snapshot(read_page_calls, action_seqs)


@forward_if_remote
async def count_unread_calls(log: FacadeBase, **filters: Unpack[Filters]) -> int:
    """Return how many calls a listing with the filter `flagged` could not check."""
    return await log.runtime.run_in_snapshot(count_unflaggable_calls, filters)


async def mark_if_unresolved(log: FacadeBase, record: StoredRecord) -> None:
    """Set the `status` of `record` to "unresolved" if it starts a call that has no result."""
    if record.status == "started":
        call = (await load_page_calls(log, [record.seq])).calls.get(record.seq)
        if call is None or call.result_seq is None:
            record.status = UNRESOLVED


async def build_rows(
    log: FacadeBase, builder: RowBuilder, records: list[StoredRecord]
) -> list[Row]:
    page_calls = await load_page_calls(log, [record.seq for record in records if record.tool])
    return builder.build_rows(records, page_calls)


def format_hold_scope(event: HoldEvent) -> str:
    return format_scope((event.task_id, event.session_id))
