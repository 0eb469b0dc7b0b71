"""Tools for sessions, actions and their Merkle trees."""

from operator import itemgetter
from typing import Annotated, Any, Literal

from colibri.api.results import (
    DEFAULT_PAGE_SIZE,
    AttestedSeal,
    Diagnostics,
    Finalized,
    MemberProof,
    RecordedAction,
    SessionRoot,
    StartedSession,
)
from colibri.core.entries import ACTION_TYPES
from colibri.server.mcp.arguments import Cursor, IdempotencyKey, Limit, Project, describe_argument
from colibri.server.mcp.registry import Call, tool
from colibri.server.mcp.truncation import (
    MAX_DATA_BYTES,
    make_page,
    truncate_fields,
    truncate_findings,
    truncate_items,
)

MemberId = Annotated[str, describe_argument("The id of an action or a thought in the session.")]


@tool(writes=True)
async def audit_session_start(
    call: Call,
    *,
    intent: Annotated[str, describe_argument("What the session is for.")],
    session_id: Annotated[str | None, describe_argument("Generated if omitted.")] = None,
    task_id: Annotated[
        str | None, describe_argument("The task that its actions belong to.")
    ] = None,
    continues: Annotated[
        str | None, describe_argument("An earlier session that this one follows.")
    ] = None,
) -> StartedSession:
    """Start a session: a group of actions and thoughts that merkle_finalize later seals under one
    root. Ids are permanent: put no personal data in them."""
    return await call.log.start_session(
        intent, session_id=session_id, task_id=task_id, continues=continues, project=call.project
    )


@tool(writes=True)
async def action_record(
    call: Call,
    *,
    session_id: str,
    agent_id: Annotated[str, describe_argument("Your name.")],
    tool: Annotated[str, describe_argument("The tool's name.")],
    status: Literal["started", "ok", "error", "denied", "interrupted"] = "ok",
    input: Any = None,
    output: Any = None,
    call_id: Annotated[str | None, describe_argument("Pairs a start with its end.")] = None,
    idempotency_key: IdempotencyKey = None,
    context: dict[str, Any] | None = None,
    action_type: Annotated[str | None, describe_argument(", ".join(ACTION_TYPES))] = None,
    source: str | None = None,
    occurred_at: Annotated[str | None, describe_argument("ISO 8601.")] = None,
    duration_ms: int | None = None,
    parent_call_id: str | None = None,
    model: str | None = None,
    input_tokens: Annotated[int | None, describe_argument("Excluding cached tokens.")] = None,
    output_tokens: int | None = None,
    cache_read_tokens: int | None = None,
    cache_write_tokens: int | None = None,
    cache_write_1h_tokens: int | None = None,
) -> RecordedAction:
    """Append something that you did to an open session. Secrets in input and output are masked.
    Ids and names are permanent: put no personal data in them."""
    return await call.log.record_action(
        session_id=session_id,
        agent_id=agent_id,
        tool=tool,
        status=status,
        input=input,
        output=output,
        call_id=call_id,
        idempotency_key=idempotency_key,
        context=context,
        action_type=action_type,
        source=source,
        occurred_at=occurred_at,
        duration_ms=duration_ms,
        parent_call_id=parent_call_id,
        model=model,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        cache_read_tokens=cache_read_tokens,
        cache_write_tokens=cache_write_tokens,
        cache_write_1h_tokens=cache_write_1h_tokens,
    )


@tool()
async def session_list(
    call: Call, *, project: Project = None, limit: Limit = DEFAULT_PAGE_SIZE, cursor: Cursor = None
) -> dict[str, Any]:
    """List sessions, the most recently written first, with their titles, seals and successors."""
    page = await call.log.list_sessions(project=project, limit=limit, cursor=cursor)
    sessions = [truncate_fields(session, "intent", "project") for session in page.sessions]
    return make_page("sessions", sessions, page.next_cursor, itemgetter("last_seq"))


@tool()
async def session_summary(call: Call, *, session_id: str) -> dict[str, Any]:
    """Recall what a session and its continuations did: the first prompt, changed files, commits,
    failures, denials, dangerous calls, tokens and cost. session_list gives the ids."""
    summaries = (await call.log.summary(session_id=session_id)).sessions
    data = truncate_fields(summaries[0], "project")
    for name in ("files", "commits", "flags", "session_ids"):
        if len(items := truncate_items(data[name], MAX_DATA_BYTES // 6)) < len(data[name]):
            data |= {name: items, f"{name}_omitted_count": len(data[name]) - len(items)}
    return data


@tool(writes=True, idempotent=True)
async def merkle_finalize(call: Call, *, session_id: str) -> Finalized:
    """Seal a session when its work is done, after your last reflection. It then rejects new
    records. The other merkle tools need a sealed session."""
    return await call.log.merkle_finalize(session_id)


@tool()
async def merkle_root(call: Call, *, session_id: str) -> SessionRoot:
    """Get a sealed session's root and counts. It verifies nothing."""
    return await call.log.merkle_root(session_id)


@tool()
async def merkle_proof(call: Call, *, session_id: str, action_id: MemberId) -> MemberProof:
    """Get the path of hashes from one member to its sealed session's root."""
    return await call.log.merkle_proof(session_id, action_id)


@tool()
async def merkle_verify(call: Call, *, session_id: str, action_id: MemberId) -> dict[str, Any]:
    """Check that one member of a sealed session is unchanged, from its stored content."""
    return truncate_findings(await call.log.merkle_verify(session_id, action_id))


@tool()
async def merkle_attest(call: Call, *, session_id: str) -> AttestedSeal:
    """Get a session's seal under a signed checkpoint. Third parties can verify the result."""
    return await call.log.merkle_attest(session_id)


@tool(long_running=True)
async def merkle_audit(call: Call, *, session_id: str) -> dict[str, Any]:
    """Check every member of a sealed session, from its stored content. If integrity is
    COMPROMISED, show the user the findings."""
    return truncate_findings(await call.run_with_progress(call.log.merkle_audit_stream(session_id)))


@tool()
async def merkle_diagnostics(call: Call, *, session_id: str) -> Diagnostics:
    """Get the size and depth of a sealed session's tree."""
    return await call.log.merkle_diagnostics(session_id)
