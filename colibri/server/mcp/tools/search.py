"""Tools for full-text search and thought trees."""

import time
from typing import Annotated, Any

from colibri.api.results import DEFAULT_HIT_COUNT, SearchHit, ThoughtTree
from colibri.api.serving import read_thought_tree
from colibri.core.findings import Progress
from colibri.core.limits import MAX_PAGE_SIZE
from colibri.server.mcp.arguments import (
    Cursor,
    Kind,
    Limit,
    RecordType,
    Status,
    Timestamp,
    describe_argument,
)
from colibri.server.mcp.registry import Call, tool
from colibri.server.mcp.truncation import MAX_DATA_BYTES, make_page, truncate_fields

_PROGRESS_INTERVAL_SECONDS = 0.25


@tool(core=True, long_running=True)
async def thought_search(
    call: Call,
    *,
    query: Annotated[
        str, describe_argument('A few whole words, all of which must occur; "quote" a phrase.')
    ],
    task_id: str | None = None,
    agent_id: str | None = None,
    session_id: str | None = None,
    type: RecordType | None = None,
    kind: Kind = None,
    status: Status | None = None,
    source: str | None = None,
    model: str | None = None,
    since: Timestamp = None,
    until: Timestamp = None,
    limit: Limit = DEFAULT_HIT_COUNT,
    cursor: Cursor = None,
) -> dict[str, Any]:
    """Find records by their words, best first. Call it before deciding something that may have
    been decided before. Matching is literal but for case and accents: no operators, no synonyms.
    thought_get has a hit's whole content."""
    started, last_tick = time.monotonic(), 0

    async def report_progress(update: Progress) -> None:
        # MCP progress must increase across the stages of a search, so send a tick count.
        nonlocal last_tick
        ticks = int((time.monotonic() - started) / _PROGRESS_INTERVAL_SECONDS)
        if call.send_progress and ticks > last_tick:
            last_tick = ticks
            message = f"Read {update.done:,} of {update.total:,} events."
            await call.send_progress(ticks, None, message)

    page = await call.log.search(
        query,
        task_id=task_id,
        agent_id=agent_id,
        session_id=session_id,
        type=type,
        kind=kind,
        status=status,
        source=source,
        model=model,
        since=since,
        until=until,
        limit=limit,
        cursor=cursor,
        progress=report_progress,
    )
    cursors = {hit.seq: hit.cursor for hit in page.records}
    hits = [_summarize_hit(hit) for hit in page.records]
    data = make_page("records", hits, page.next_cursor, lambda hit: cursors[hit["seq"]])
    return data | ({"unchecked_count": page.unchecked_count} if page.unchecked_count else {})


def _summarize_hit(hit: SearchHit) -> dict[str, Any]:
    fields = truncate_fields(hit)
    return {name: fields[name] for name in fields if name not in ("highlights", "cursor")}


@tool()
async def thought_tree(
    call: Call,
    *,
    task_id: str,
    id: Annotated[
        str | None, describe_argument("Only this thought's ancestors and descendants.")
    ] = None,
    limit: Limit = MAX_PAGE_SIZE,
    cursor: Cursor = None,
) -> ThoughtTree:
    """Show how a task's thoughts branch. Each node follows its parent_id, or else the thought
    before it. The first page has the forks and tips, or the thoughts nearest to id."""
    return await read_thought_tree(call.log, task_id, id, limit, cursor, MAX_DATA_BYTES)
