"""Tools that record and read thoughts."""

from operator import attrgetter
from typing import Annotated, Any

import msgspec

from colibri.api.results import DEFAULT_PAGE_SIZE, NewThought
from colibri.core.chain import ThoughtRecord
from colibri.core.errors import InvalidParams
from colibri.core.limits import MAX_BATCH_SIZE
from colibri.server.mcp.arguments import (
    Cursor,
    IdempotencyKey,
    Kind,
    Limit,
    Project,
    RecordType,
    Status,
    ThoughtType,
    Timestamp,
    describe_argument,
)
from colibri.server.mcp.registry import Call, tool
from colibri.server.mcp.truncation import (
    MAX_DATA_BYTES,
    get_json_size,
    make_page,
    make_record_page,
    truncate_fields,
    truncate_items,
    truncate_text,
)


class Thought(NewThought, frozen=True):
    type: ThoughtType


@tool(writes=True, core=True)
async def thought_record(
    call: Call,
    *,
    type: ThoughtType,
    task_id: Annotated[
        str, describe_argument("A stable name for the piece of work, such as fix-login.")
    ],
    agent_id: Annotated[str, describe_argument("Your name.")],
    content: str,
    session_id: Annotated[str | None, describe_argument("An open audit session to join.")] = None,
    parent_id: Annotated[
        str | None, describe_argument("An earlier thought that this branches from.")
    ] = None,
    idempotency_key: IdempotencyKey = None,
    expected_prev_hash: Annotated[
        str | None, describe_argument("Record only if this is still the task's last hash.")
    ] = None,
) -> ThoughtRecord | dict[str, Any]:
    """Append a thought to a task's tamper-evident chain: a plan before work, an analysis of what
    you found, a decision with its reason, a reflection after. Ids and names are permanent:
    put no personal data in them."""
    record = await call.log.record_thought(
        type=type,
        task_id=task_id,
        agent_id=agent_id,
        content=content,
        session_id=session_id,
        parent_id=parent_id,
        idempotency_key=idempotency_key,
        expected_prev_hash=expected_prev_hash,
    )
    return (
        record
        if len(content) < MAX_DATA_BYTES and get_json_size(record) <= MAX_DATA_BYTES
        else truncate_fields(record)
    )


@tool(writes=True, core=True)
async def thought_record_batch(
    call: Call,
    *,
    thoughts: Annotated[
        list[Thought], describe_argument("As for thought_record.", max_length=MAX_BATCH_SIZE)
    ],
) -> dict[str, Any]:
    """Append several thoughts in order, all or none."""
    records = await call.log.record_thoughts(
        NewThought(**msgspec.structs.asdict(thought)) for thought in thoughts
    )
    summaries = truncate_items(
        {name: value for name, value in msgspec.to_builtins(record).items() if name != "content"}
        for record in records
    )
    data = {"records": summaries, "recorded_count": len(records)}
    if len(summaries) < len(records):
        data["omitted_count"] = len(records) - len(summaries)
        data["message"] = "All were recorded. Use thought_record_list for those omitted here."
    return data


@tool(core=True)
async def thought_record_list(
    call: Call,
    *,
    task_id: str | None = None,
    agent_id: str | None = None,
    session_id: str | None = None,
    type: RecordType | None = None,
    kind: Kind = None,
    status: Status | None = None,
    source: str | None = None,
    model: str | None = None,
    flagged: Annotated[bool, describe_argument("Only dangerous calls.")] = False,
    since: Timestamp = None,
    until: Timestamp = None,
    newest_first: bool = False,
    limit: Limit = DEFAULT_PAGE_SIZE,
    cursor: Cursor = None,
) -> dict[str, Any]:
    """List records in order, oldest first. To resume a task, give its task_id and newest_first.
    Long content is truncated (content_truncated); thought_get returns all of it."""
    page = await call.log.list_records(
        task_id=task_id,
        agent_id=agent_id,
        session_id=session_id,
        type=type,
        kind=kind,
        status=status,
        source=source,
        model=model,
        flagged=flagged,
        since=since,
        until=until,
        newest_first=newest_first,
        limit=limit,
        cursor=cursor,
    )
    return make_record_page(page)


@tool(core=True)
async def task_list(
    call: Call, *, project: Project = None, limit: Limit = DEFAULT_PAGE_SIZE, cursor: Cursor = None
) -> dict[str, Any]:
    """List tasks, the most recently written first, with their heads and lengths. Call it to find
    earlier work."""
    page = await call.log.list_tasks(project=project, limit=limit, cursor=cursor)
    return make_page("tasks", page.tasks, page.next_cursor, attrgetter("last_seq"))


@tool(core=True)
async def thought_get(
    call: Call,
    *,
    id: Annotated[str, describe_argument("A thought's or an action's id.")],
    offset: Annotated[int, describe_argument("next_offset of the previous page.", ge=0)] = 0,
) -> dict[str, Any]:
    """Read one record with its content, checked against the log (verified). Long content comes in
    pages."""
    record = await call.log.get_record(id)
    content = record.content or ""
    if offset > len(content) and record.content_available:
        raise InvalidParams(f"offset {offset:,} exceeds the content length, {len(content):,}.")
    data: dict[str, Any] = msgspec.to_builtins(record)
    if content:
        chunk = truncate_text(
            content[offset : offset + MAX_DATA_BYTES],
            MAX_DATA_BYTES - get_json_size(data | {"content": ""}),
        )
        data |= {"content": chunk, "content_length": len(content)}
        if offset + len(chunk) < len(content):
            data["next_offset"] = offset + len(chunk)
    return data
