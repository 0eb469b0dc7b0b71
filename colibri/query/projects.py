"""Projects: the working directories that sessions declare.

A directory is free text, so it is stored in the session's content and is erased with it. The
entry keeps an opaque `project_id`, by which the session stays in its project.
"""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

from colibri.core.entries import SessionStart, Thought
from colibri.core.errors import ColibriError
from colibri.core.limits import require_text
from colibri.core.logs import get_logger
from colibri.core.sanitize import decode_salted_fields
from colibri.projections.definitions import SESSIONS, TASKS
from colibri.projections.lookup import compute_project_id
from colibri.projections.reader import LogReader
from colibri.query.verified import load_verified_contents, verify_entries
from colibri.store.tables import Head

logger = get_logger("query")

_MAX_RECENT_TASKS = 5
_BATCH_SIZE, _MAX_BATCHES = 64, 16


def load_session_starts(
    reader: LogReader, heads: Iterable[Head]
) -> dict[str, tuple[SessionStart, dict[str, Any], bool]]:
    """Map the session id of each of `heads` to (start entry, content fields, verified)."""
    entries = reader.read_entries(head.first_seq for head in heads)
    starts = [entry for entry in entries if isinstance(entry, SessionStart)]
    return {
        start.session_id: (start, decode_salted_fields(body), verified)
        for start, _, body, verified in load_verified_contents(reader, starts)
    }


def read_session_starts(
    reader: LogReader, session_ids: Iterable[str] | None = None
) -> list[SessionStart]:
    """Return the start entries of `session_ids`, or of every session, in log order."""
    if session_ids is None:
        batches = reader.iterate_recent_heads(SESSIONS, step=4096)
        heads = [head for batch in batches for head in batch.values()]
    else:
        heads = list(reader.read_heads(SESSIONS, session_ids).values())
    entries = reader.read_entries(head.first_seq for head in heads)
    return [entry for entry in entries if isinstance(entry, SessionStart)]


def load_project_directories(reader: LogReader, starts: list[SessionStart]) -> dict[str, str]:
    """Map the id of each session in `starts` to its project's directory, if that is known.

    Sessions with one `project_id` share a directory, so any unerased session supplies it.
    """

    def get_group(start: SessionStart) -> str | int:
        return start.project_id or start.seq  # format 1 has no `project_id`

    def load_directories(entries: Iterable[SessionStart]) -> None:
        for start, _, body, _ in load_verified_contents(
            reader, sorted(entries, key=lambda e: e.seq)
        ):
            if isinstance(directory := decode_salted_fields(body).get("project"), str):
                directories[get_group(start)] = directory

    directories: dict[str | int, str] = {}
    candidates = [start for start in starts if start.project_id or not start.source]
    load_directories({get_group(start): start for start in candidates}.values())
    if erased_ids := {start.project_id for start in starts if start.project_id} - set(directories):
        load_directories(s for s in read_session_starts(reader) if s.project_id in erased_ids)
    return {s.session_id: directories[get_group(s)] for s in starts if get_group(s) in directories}


def find_project_sessions(
    reader: LogReader, project: str, session_ids: Iterable[str] | None = None
) -> set[str]:
    """Return the `session_ids` (default: all sessions) that are in `project` or a subdirectory."""
    project_id = compute_project_id(reader, require_text("project", project))
    starts = read_session_starts(reader, session_ids)
    directories = load_project_directories(
        reader, [s for s in starts if s.project_id != project_id]
    )
    prefix = _normalize_directory(project)
    return {start.session_id for start in starts if start.project_id == project_id} | {
        id for id, path in directories.items() if _normalize_directory(path).startswith(prefix)
    }


def _normalize_directory(path: str) -> str:
    return os.path.join(os.path.normcase(os.path.normpath(path)), "")


def build_session_context(reader: LogReader, session_id: str, project: str | None) -> str:
    """Return one line of context for an agent. Ids are untrusted text, so they are JSON-quoted."""
    line = (
        f"Colibri records this session as session_id {_quote_id(session_id)}. Pass that to "
        "thought_record with your plans and decisions, so that they join its actions."
    )
    try:
        if tasks := project and list(
            islice(_iterate_recent_tasks(reader, project), _MAX_RECENT_TASKS)
        ):
            names = ", ".join(map(_quote_id, tasks))
            line += f" Recent tasks in this project (read with thought_record_list): {names}."
    except ColibriError as error:
        logger.debug("Cannot list the recent tasks of project %r: %s", project, error)
    return line


def _iterate_recent_tasks(reader: LogReader, project: str) -> Iterator[str]:
    """Yield tasks started or last written in `project`. The scan is bounded, as the host waits."""
    batches = reader.unrestricted.iterate_recent_heads(TASKS, step=_BATCH_SIZE)  # it needs no scan
    for heads in islice(batches, _MAX_BATCHES):
        endpoints = reader.read_entries(seq for head in heads.values() for seq in head[:2])
        thoughts = [e for e in endpoints if type(e) is Thought]
        session_ids = (thought.session_id for thought in thoughts if thought.session_id)
        starts = read_session_starts(reader, find_project_sessions(reader, project, session_ids))
        unverified = verify_entries(reader, starts)
        project_sessions = {start.session_id for start in starts if start.seq not in unverified}
        thoughts = [thought for thought in thoughts if thought.session_id in project_sessions]
        failures = verify_entries(reader, thoughts)
        project_tasks = {thought.task_id for thought in thoughts if thought.seq not in failures}
        yield from filter(project_tasks.__contains__, heads)


def _quote_id(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())
