"""The titles of sessions and tasks."""

from collections.abc import Iterable, Sequence

from colibri.core.entries import Action, Entry, Thought, get_action_type
from colibri.core.formatting import strip_color_codes
from colibri.core.sanitize import decode_salted_fields
from colibri.projections.contents import decode_body
from colibri.projections.definitions import SESSIONS, TASKS
from colibri.projections.reader import LogReader
from colibri.query.verified import load_verified_contents

_MAX_TITLE_CHARS = 200
_SEARCHED_EVENT_COUNTS = (8, 64)
"""The number of a session's first events to search for its first prompt, in each of two passes."""


def load_session_titles(reader: LogReader, session_ids: Iterable[str]) -> dict[str, str]:
    """Map each session to the start of its first prompt or, if it has none, of its intent."""
    entries = [entry for id in session_ids for entry in _read_title_entries(reader, id)]
    titles = {}
    for entry, _, body, _ in load_verified_contents(
        reader, sorted(entries, key=lambda entry: entry.seq)
    ):
        fields = decode_salted_fields(body)
        text = fields.get("input") if isinstance(entry, Action) else fields.get("intent")
        if title := _make_title(text.get("prompt") if isinstance(text, dict) else text):
            titles[getattr(entry, "session_id", "")] = title
    return titles


def _read_title_entries(reader: LogReader, session_id: str) -> list[Entry]:
    """Return the session's start, then its first prompt if it has one."""
    for limit in _SEARCHED_EVENT_COUNTS:
        entries = reader.get_indexed_entries(SESSIONS, session_id, limit)
        for entry in entries:
            if type(entry) is Action and get_action_type(entry) == "prompt":
                return [entries[0], entry]
        if len(entries) < limit:
            break
    return entries[:1]


def load_task_titles(reader: LogReader, task_ids: Sequence[str]) -> dict[str, str]:
    """Map each task to the start of its first thought, or for captured reasoning, its prompt."""
    entries = reader.read_entries(h.first_seq for h in reader.read_heads(TASKS, task_ids).values())
    thoughts = [entry for entry in entries if type(entry) is Thought]
    sessions = {t.task_id: t.session_id for t in thoughts if t.source and t.session_id}
    session_titles = load_session_titles(reader, set(sessions.values()))
    titles = {task_id: session_titles.get(id, "") for task_id, id in sessions.items()}
    untitled = [thought for thought in thoughts if not titles.get(thought.task_id)]
    for thought, _, body, _ in load_verified_contents(reader, untitled):
        titles[thought.task_id] = _make_title(decode_body(body))
    return {task_id: title for task_id, title in titles.items() if title}


def _make_title(text: object) -> str:
    if not isinstance(text, str):
        return ""
    title = " ".join(strip_color_codes(text.lstrip()[: 8 * _MAX_TITLE_CHARS]).split())
    return title if len(title) <= _MAX_TITLE_CHARS else f"{title[: _MAX_TITLE_CHARS - 1]}…"
