"""MCP resources: a task's thoughts, a session's timeline and the latest checkpoint."""

from urllib.parse import quote, unquote

import mcp_types as types
import msgspec
from mcp.shared.exceptions import MCPError
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

from colibri.api.log import Log
from colibri.core.errors import ColibriError, InvalidParams, NotFound
from colibri.server.mcp.truncation import (
    MAX_DATA_BYTES,
    get_json_size,
    make_record_page,
    truncate_fields,
    truncate_items,
)

CHECKPOINT_URI = "colibri://checkpoint"
TASK_PREFIX = "colibri://tasks/"
SESSION_PREFIX = "colibri://sessions/"

_RESOURCE_NOT_FOUND = -32002
"""The error code before revision 2026-07-28, which replaces it with INVALID_PARAMS."""
_MIME_TYPE = "application/json"
_MAX_RECORDS = 100
_MAX_LISTED_RESOURCES = 50
_PAGING_HINT = "newest first; thought_record_list with newest_first continues from next_cursor."

TEMPLATES = [
    types.ResourceTemplate(
        name="task",
        uri_template=TASK_PREFIX + "{task_id}",
        description=f"A task's head and its thoughts, {_PAGING_HINT}",
        mime_type=_MIME_TYPE,
    ),
    types.ResourceTemplate(
        name="session",
        uri_template=SESSION_PREFIX + "{session_id}",
        description=f"A session's intent, seal, actions and thoughts, {_PAGING_HINT}",
        mime_type=_MIME_TYPE,
    ),
]


def split_uri(uri: str) -> tuple[str, str]:
    """Return `(prefix, unescaped_id)` for a task or session URI, and `(uri, '')` for any other."""
    for prefix in (TASK_PREFIX, SESSION_PREFIX):
        if uri.startswith(prefix):
            return prefix, unquote(uri.removeprefix(prefix))
    return uri, ""


async def list_resources(log: Log) -> list[types.Resource]:
    """List the checkpoint and the most recent tasks and sessions. Templates address the rest."""
    tasks = [task.task_id for task in (await log.list_tasks(limit=_MAX_LISTED_RESOURCES)).tasks]
    sessions = [
        s.session_id for s in (await log.list_sessions(limit=_MAX_LISTED_RESOURCES)).sessions
    ]
    resources = [types.Resource(uri=CHECKPOINT_URI, name="Latest checkpoint", mime_type=_MIME_TYPE)]
    for prefix, label, ids in ((TASK_PREFIX, "Task", tasks), (SESSION_PREFIX, "Session", sessions)):
        links = ((prefix + quote(id, safe=""), f"{label} {id}") for id in ids)
        named = truncate_items(links, MAX_DATA_BYTES // 2)
        resources += [
            types.Resource(uri=uri, name=name, mime_type=_MIME_TYPE) for uri, name in named
        ]
    return resources


async def read_resource(log: Log, uri: str, revision: str) -> types.TextResourceContents:
    try:
        text = msgspec.json.encode(await _load_resource(log, *split_uri(uri))).decode()
    except ColibriError as error:
        is_client_error = isinstance(error, NotFound | InvalidParams)
        code = types.INVALID_PARAMS if is_client_error else types.INTERNAL_ERROR
        if isinstance(error, NotFound) and revision in HANDSHAKE_PROTOCOL_VERSIONS:
            code = _RESOURCE_NOT_FOUND
        raise MCPError(code, str(error), {"code": error.code}) from None
    return types.TextResourceContents(uri=uri, mime_type=_MIME_TYPE, text=text)


async def _load_resource(log: Log, prefix: str, id: str) -> object:
    if prefix == CHECKPOINT_URI:
        return await log.checkpoint()
    if prefix == TASK_PREFIX:
        head = await log.chain_head(id)
        if not head.length:
            raise NotFound(f"There is no task {id!r}; call task_list for the existing tasks.")
        summary = {"task_id": id, "hash": head.hash, "length": head.length}
        page = await log.list_records(task_id=id, newest_first=True, limit=_MAX_RECORDS)
    elif prefix == SESSION_PREFIX:
        summary = truncate_fields(await log.get_session(id), "intent", "project")
        page = await log.list_records(
            session_id=id, kind="all", newest_first=True, limit=_MAX_RECORDS
        )
    else:
        raise NotFound(f"There is no resource {prefix!r:.200}; list the resource templates.")
    return summary | make_record_page(page, MAX_DATA_BYTES - get_json_size(summary))
