"""The recent records of a trace, used to detect content that a later span duplicates."""

from collections import defaultdict, deque
from typing import Any, TypeVar

from colibri.append.batch import WriteBatch
from colibri.append.matching import load_content
from colibri.core.entries import Action, Entry, Record, Thought, is_agent_match
from colibri.core.sanitize import decode_salted_fields
from colibri.projections.definitions import LOOKUPS, SESSIONS, TASK_ACTIONS, TASKS

WINDOW_SIZE = 256
"""The maximum number of records read per session and kept per type. It bounds a span's cost."""
_TASK_WINDOW_SIZE = 64

R = TypeVar("R", Thought, Action)


class RecentRecords:
    def __init__(self, batch: WriteBatch, session_ids: list[str]) -> None:
        """`session_ids` are the sessions of one trace, oldest first."""
        self._batch = batch
        self._records: defaultdict[str, deque[Any]] = defaultdict(lambda: deque(maxlen=WINDOW_SIZE))
        self._contents: dict[int, dict[str, Any]] = {}
        seqs: list[int] = []
        for session_id in reversed(session_ids):
            limit = WINDOW_SIZE - len(seqs)
            seqs += batch.reader.read_seqs(SESSIONS, session_id, limit=limit, newest_first=True)
        self.is_complete = len(seqs) < WINDOW_SIZE
        """Whether the window includes the start of the trace."""
        if session_ids:
            staged = [e for e in batch.entries if getattr(e, "session_id", None) in session_ids]
            for entry in batch.reader.read_entries(sorted(seqs)) + staged:
                self.add_entry(entry)

    def add_entry(self, entry: Entry, content: dict[str, Any] | None = None) -> None:
        if isinstance(entry, Record):
            record_type = entry.action_type if isinstance(entry, Action) else entry.kind
            self._records[record_type or ""].appendleft(entry)
        if content is not None:
            self._contents[entry.seq] = content

    def list_actions(self, action_type: str) -> deque[Action]:
        """Return the recent actions of `action_type`, newest first."""
        return self._records[action_type]

    def list_thoughts(self) -> deque[Thought]:
        return self._records["thought"]

    def read_task_records(self, task_id: str, owner: str, record_type: type[R]) -> list[R]:
        """Return the last thoughts or actions of a conversation, which earlier traces recorded."""
        reader = self._batch.reader
        index = (TASKS, task_id) if record_type is Thought else (LOOKUPS, TASK_ACTIONS + task_id)
        seqs = reader.read_seqs(*index, limit=_TASK_WINDOW_SIZE, newest_first=True)
        return [
            entry
            for entry in reader.read_entries(sorted(seqs)) + self._batch.entries[-WINDOW_SIZE:]
            if isinstance(entry, record_type)
            and entry.task_id == task_id
            and is_agent_match(entry.agent_id, owner)
        ]

    def get_content(self, record: Record) -> dict[str, Any]:
        """Return `input`, `output` and `context`, or an empty dict if the content is erased."""
        if record.seq not in self._contents:
            self._contents[record.seq] = decode_salted_fields(load_content(self._batch, record))
        return self._contents[record.seq]

    def get_field(self, record: Record, part: str, name: str) -> Any:
        fields = self.get_content(record).get(part)
        return fields.get(name) if isinstance(fields, dict) else None
