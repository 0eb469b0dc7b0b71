"""Look up records by id or id prefix, and sessions with their successors."""

import os
import re

from colibri.core.canonical import hash_content
from colibri.core.entries import (
    Action,
    Entry,
    Genesis,
    Record,
    SessionStart,
    encode_field,
    get_continuing_session,
)
from colibri.core.errors import InvalidParams, NotFound
from colibri.core.ids import UUID_PREFIX_PATTERN, parse_seq_from_id
from colibri.core.limits import check_name
from colibri.projections.definitions import (
    IMPORTED_ID,
    LOOKUPS,
    SESSION_LINK,
    SESSIONS,
    SUCCESSORS,
    TASK_LINKS,
    decode_rows,
)
from colibri.projections.reader import LogReader
from colibri.store import events

_SEQ_PATTERN = re.compile(r"#?([0-9]{1,15})")
_MIN_PREFIX_CHARS = 4
_UUID_PATTERN = r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}"


def lookup_record(reader: LogReader, id: str) -> Record | None:
    """Return the thought or action with exactly this `id`, or None."""
    seq = parse_seq_from_id(id)
    return _select_record(id, reader.read_entries([] if seq is None else [seq])) or _select_record(
        id, reader.get_indexed_entries(LOOKUPS, IMPORTED_ID + id)
    )


def find_record(reader: LogReader, id: str, *, field: str = "id") -> Record:
    check_name(field, id)
    if record := lookup_record(reader, id):
        return record
    raise NotFound(f"No record has the {field} {id!r}; list the records to see their ids.")


def resolve_id(reader: LogReader, text: str) -> str:
    """Return the record id for `text`: an id, a record's `seq`, or a unique id prefix.

    Up to seven digits, or any number after `#`, is a `seq`. A prefix may require a scan.
    """
    check_name("id", text)
    if record := lookup_record(reader, text) or lookup_record(reader, text.strip().lower()):
        return record.id
    if (
        (number := _SEQ_PATTERN.fullmatch(text))
        and (len(text) < 8 or text[0] == "#")
        and text[0] != "0"
    ):
        entries = reader.read_entries([int(number[1])])
    elif len(text) >= _MIN_PREFIX_CHARS:
        seq = parse_seq_from_id(text)
        start, end = (0, reader.size) if seq is None else (seq, seq + 1)
        patterns = [encode_field("id", text)[:-1]]
        patterns += [encode_field("agent_id", reader.owner)[:-1]] if reader.owner else []
        entries = decode_rows(events.read_range(reader.conn, start, end, 2, containing=patterns))
    else:
        entries = []
    ids = [entry.id for entry in entries if isinstance(entry, Record) and reader.is_visible(entry)]
    if len(ids) > 1:
        raise InvalidParams(
            f"Several ids start with {text!r}; use a longer prefix or the record's seq."
        )
    return ids[0] if ids else find_record(reader, text).id


def _select_record(id: str, entries: list[Entry]) -> Record | None:
    return next((e for e in entries if isinstance(e, Record) and e.id == id), None)


def match_session_ids(reader: LogReader, prefix: str) -> list[str]:
    """Return `prefix` if it is a session's id, or else the session UUIDs with that prefix.

    Only UUIDs are expanded: the name `run-1` must never match `run-10`.
    """
    is_uuid_prefix = re.fullmatch(UUID_PREFIX_PATTERN, prefix)
    ids = reader.read_heads_between(SESSIONS, prefix, prefix + "g" if is_uuid_prefix else prefix)
    if prefix in ids:
        return [prefix]
    return sorted(id for id in ids if id.startswith(prefix) and re.fullmatch(_UUID_PATTERN, id))


def make_session_not_found(session_id: str) -> NotFound:
    return NotFound(
        f"There is no session {session_id!r}; list the sessions to see their ids, "
        "or start it first."
    )


def _read_links(reader: LogReader, key: str) -> list[Entry]:
    """Omit a forged action, which could put any session into the scope of an erasure."""
    entries = reader.get_indexed_entries(LOOKUPS, key)
    return [e for e in entries if type(e) is not Action or reader.trusted.is_authentic(e.seq)]


def list_successors(
    reader: LogReader, session_id: str, staged: list[Entry] | None = None
) -> list[str]:
    """Return the sessions whose `continues` is `session_id`, oldest first."""
    entries = _read_links(reader, SUCCESSORS + session_id) + (staged or [])
    links = (entry for entry in entries if getattr(entry, "continues", None) == session_id)
    return [*filter(None, map(get_continuing_session, links))]


def find_session_link(reader: LogReader, start: Entry) -> Action | None:
    """Return the action that linked a session to its conversation after `start`, if any."""
    if type(start) is not SessionStart or start.source != "otlp" or start.task_id:
        return None
    entries = _read_links(reader, SESSION_LINK + start.session_id)
    return next((entry for entry in entries if type(entry) is Action), None)


def find_predecessor(reader: LogReader, start: Entry) -> str | None:
    """Return the session that the session of `start` continues."""
    link = find_session_link(reader, start)
    return link.continues if link else getattr(start, "continues", None)


def list_linked_sessions(reader: LogReader, task_id: str) -> set[str]:
    """Return the sessions that joined the conversation `task_id` after their start."""
    links = _read_links(reader, TASK_LINKS + task_id)
    ids = {link.call_id for link in links if type(link) is Action and link.call_id}
    return ids.union(*(list_all_successors(reader, id) for id in ids))


def list_all_successors(reader: LogReader, session_id: str) -> list[str]:
    """Return the sessions that continue `session_id`, directly or transitively."""
    ids = list_successors(reader, session_id)
    for predecessor in ids:
        ids += [id for id in list_successors(reader, predecessor) if id not in ids]
    return ids


def is_session_hidden(reader: LogReader, session_id: str) -> bool:
    """Return whether `reader` is restricted to an agent that does not own the session.

    The agent's own entries can still name it, if the agent was once allowed to join it.
    """
    return bool(reader.owner) and not reader.read_heads(SESSIONS, [session_id])


def list_conversation(reader: LogReader, session_id: str) -> list[str]:
    """Return every session that is linked to `session_id`. The first is the conversation's id."""
    ids = [session_id]
    while (starts := reader.get_indexed_entries(SESSIONS, ids[-1], limit=1)) and (
        (predecessor := find_predecessor(reader, starts[0]))
        and predecessor not in ids
        and not is_session_hidden(reader, predecessor)
    ):
        ids.append(predecessor)
    return list(dict.fromkeys([ids[-1], *list_all_successors(reader, ids[-1]), *ids]))


def find_last_successor(
    reader: LogReader, session_id: str, staged: list[Entry] | None = None
) -> str:
    """Return the last session in the chain that continues `session_id`, or `session_id` itself."""
    seen = {session_id}
    while (successors := list_successors(reader, session_id, staged)) and successors[
        -1
    ] not in seen:
        seen.add(session_id := successors[-1])
    return session_id


def find_session_start(
    reader: LogReader, session_id: str, staged: list[Entry] | None = None
) -> SessionStart:
    """Return a session's first entry from the index, `staged` or a scan; else raise NotFound."""
    for entry in reader.get_indexed_entries(SESSIONS, session_id, limit=1) or staged or []:
        if type(entry) is SessionStart and entry.session_id == session_id:
            return entry
    if reader.read_latest_entries(SESSIONS, [session_id]):
        for entry in reader.scan_entries(SESSIONS, session_id):
            if type(entry) is SessionStart:
                return entry
    raise make_session_not_found(session_id)


def compute_project_id(reader: LogReader, directory: str) -> str:
    """Return the opaque id of the project at `directory`, salted with the log's first origin."""
    origins = [entry.origin for entry in reader.read_entries([0]) if isinstance(entry, Genesis)]
    return hash_content("\n".join([*origins, os.path.normcase(os.path.normpath(directory))]))[:32]
