"""Erase what the hooks keep of working trees between two Git observations."""

import os
from contextlib import suppress

import msgspec

from colibri.core.coverage import Scope
from colibri.projections.lookup import list_all_successors
from colibri.projections.reader import LogReader
from colibri.retention.matching import Matcher, MatchKind
from colibri.store import spool
from colibri.store.files import translate_file_errors


class _StateHeader(msgspec.Struct):
    session_id: str


def clear_observations(reader: LogReader, matcher: Matcher | None, scopes: set[Scope]) -> None:
    """Remove all file copies, and truncate each state that `matcher`, or else `scopes`, selects.

    A state has the names of uncommitted files. Other sessions need theirs to record the current
    turn. The hook reports a truncated state as a gap, whereas a missing one starts a session.
    """
    spool.remove_file_copies(reader.store)
    directory = spool.get_observation_directory(reader.store)
    for path in directory.glob(f"*/*{spool.OBSERVATION_STATE_NAME}*"):  # with temporary files
        with translate_file_errors(f"truncate {path}"), suppress(FileNotFoundError):
            data = path.read_bytes()
            if _has_match(data, matcher) if matcher else _is_in_scopes(reader, data, scopes):
                os.truncate(path, 0)


def _has_match(state: bytes, matcher: Matcher) -> bool:
    text = state.decode(errors="replace")
    decoded_paths = text.encode("latin-1", "replace").decode(errors="replace")  # see Snapshot.files
    return matcher.search_texts([text, decoded_paths]).kind == MatchKind.MATCH


def _is_in_scopes(reader: LogReader, state: bytes, scopes: set[Scope]) -> bool:
    try:
        session_id = msgspec.json.decode(state, type=_StateHeader).session_id
    except (msgspec.DecodeError, UnicodeError):  # a partial write, which may be of any session
        return True
    with reader.snapshot():
        session_ids = [session_id, *list_all_successors(reader, session_id)]
    return any((None, id) in scopes for id in session_ids)
