"""The tool for a file's or a line's history."""

import asyncio
import os
from typing import Annotated, Any

from colibri.api.results import Change
from colibri.core.errors import InvalidParams
from colibri.server.mcp.arguments import Limit, describe_argument
from colibri.server.mcp.registry import Call, tool
from colibri.server.mcp.truncation import truncate_fields, truncate_items

_MAX_TEXT_BYTES = 1500


@tool()
async def file_history(
    call: Call,
    *,
    path: Annotated[str, describe_argument("An absolute path.")],
    line: Annotated[int | None, describe_argument("Only the change that wrote this line.")] = None,
    limit: Limit = 5,
) -> dict[str, Any]:
    """Show why a file or a line is as it is: the recorded changes, newest first, each with its
    prompt and reasoning. Call it before changing code whose purpose is unclear."""
    # Only a client that started this server may have it read files, and only in their project.
    is_local = False
    if call.project:
        path = os.path.join(call.project, path)
        is_local = await asyncio.to_thread(_is_in_project, path, call.project)
    elif not os.path.isabs(path):
        raise InvalidParams(f"path must be absolute, got {path!r:.80}.")
    history = await call.log.file_history(path, line, limit=limit, read_files=is_local)
    changes = truncate_items(map(_summarize_change, history.changes))
    data = {"changes": changes, "more": history.more or len(changes) < len(history.changes)}
    if history.line:
        data["line"] = truncate_fields(history.line, "text")
    return {**data, "unread_count": history.unread_count}


def _is_in_project(path: str, project: str) -> bool:
    from colibri.api.stores import find_project_root

    if "\0" in path:
        return False
    real_path = os.path.realpath(path)
    is_inside = real_path.startswith(os.path.join(project, ""))
    return is_inside or find_project_root(os.path.dirname(real_path)) == project


def _summarize_change(change: Change) -> dict[str, Any]:
    data = truncate_fields(change, "prompt", "diff", "last_message", max_bytes=_MAX_TEXT_BYTES)
    input = data.pop("input")
    if change.inferred and isinstance(input, dict):
        command = {"command": str(input.get("command") or input.get("cmd"))}
        data |= truncate_fields(command, "command")
    return data | {"thoughts": [truncate_fields(thought) for thought in change.thoughts]}
