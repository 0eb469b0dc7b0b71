"""Tools for verification, checkpoints, proofs and health."""

from typing import Annotated, Any

from colibri.api.health import Health
from colibri.api.results import Checkpoint, Proof
from colibri.core.findings import Report
from colibri.server.mcp.arguments import describe_argument
from colibri.server.mcp.registry import Call, tool
from colibri.server.mcp.truncation import (
    MAX_DATA_BYTES,
    get_json_size,
    truncate_fields,
    truncate_findings,
    truncate_items,
)


@tool(core=True, long_running=True)
async def audit_verify_chain(
    call: Call,
    *,
    task_id: Annotated[str | None, describe_argument("Omit to verify the whole store.")] = None,
) -> dict[str, Any]:
    """Check that nothing was changed, removed or reordered, in one task or the whole store. Call
    it before you rely on a trail. If valid is false, show the user the findings."""
    report: Report = await call.run_with_progress(call.log.verify_stream(task_id))
    newest = truncate_items(
        (truncate_fields(notice, "reason") for notice in reversed(report.notices)),
        MAX_DATA_BYTES // 3,
    )
    data = truncate_findings(
        report, MAX_DATA_BYTES - get_json_size([newest, report.task_id, report.message])
    )
    return data | {"notices": newest[::-1], "notice_count": len(report.notices)}


@tool()
async def log_checkpoint(
    call: Call,
    *,
    since_size: Annotated[
        int | None,
        describe_argument("An earlier checkpoint's size: adds a proof that the log only grew."),
    ] = None,
) -> Checkpoint:
    """Get the log's signed head. Kept elsewhere, it later shows any rewrite or rollback."""
    return await call.log.checkpoint(since_size)


@tool()
async def log_proof(call: Call, *, id: str) -> Proof:
    """Get a proof, verifiable by third parties, that a record is in the log."""
    return await call.log.prove(id)


@tool()
async def server_health(call: Call) -> Health:
    """Get the store's status, counts and last checkpoint. It does not verify records."""
    return await call.log.health()
