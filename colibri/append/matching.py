"""Find the record of an event for which hooks and transcripts have no common id.

That applies to hosts whose hooks omit ids, and to every record of the format-1 hook, which used
random keys. Content is compared with the stored content, so no permanent hash of it is needed.
"""

from collections.abc import Iterator
from datetime import datetime
from itertools import islice
from typing import Any

from colibri.append.batch import WriteBatch
from colibri.append.captured_event import ANONYMOUS, TRANSCRIPT, CapturedEvent
from colibri.core.entries import Action, Entry, get_action_type, get_event_time
from colibri.core.sanitize import decode_salted_fields
from colibri.core.times import parse_timestamp
from colibri.projections.definitions import LOOKUPS, SESSIONS, make_call_key
from colibri.projections.lookup import list_all_successors

_MAX_HOOK_DELAY_SECONDS = 600
"""The maximum delay of a hook after the transcript's time, such as for a permission prompt."""
_MAX_HOOK_LEAD_SECONDS = 60
_MAX_CALL_HOOK_LEAD_SECONDS = 10
_MAX_ERASED_OFFSET_SECONDS = 10
"""The maximum time difference for an erased record, which has no content to compare."""
_MAX_RECENT_ACTIONS = 256
_MAX_CACHED_SESSIONS = 16
_READ_BATCH_SIZE = 64


def load_content(batch: WriteBatch, entry: Entry) -> bytes | None:
    """Return the staged or stored content of `entry`, or None if it is erased or unavailable."""
    if entry.seq >= batch.reader.size:
        return next((body for seq, body in reversed(batch.bodies) if seq == entry.seq), None)
    from colibri.projections.contents import load_contents

    return next(load_contents(batch.reader, [entry]))[2]


def get_comparable_content(action_type: str | None, input: Any, output: Any) -> Any:
    """Return the part of an event's content that is equal in a hook and in a transcript."""
    part = output if action_type == "message" else input
    if action_type in ("prompt", "message") and isinstance(part, dict):
        text = part.get("prompt") or part.get("text") or part.get("last_assistant_message")
        return text.strip() if isinstance(text, str) else text
    return part


def is_from_transcript(context: Any) -> bool:
    return isinstance(context, dict) and context.get("source") == TRANSCRIPT


def _to_seconds(timestamp: str) -> float:
    return datetime.fromisoformat(parse_timestamp("occurred_at", timestamp)).timestamp()


class _SessionIndex:
    """The actions that were recorded live in one session, loaded backward as far as needed."""

    def __init__(self, size: int) -> None:
        self.actions: list[Action] = []
        self.start_seq = self.end_seq = size
        self.start_seconds = float("inf")
        self.claims: dict[int, str] = {}
        """The key of the event that each record matched, so that matching is one-to-one."""
        self.call_ids: dict[str, str | None] = {}
        """The `call_id` of the record that each key matched."""

    def load_actions(self, batch: WriteBatch, session_id: str, since_seconds: float) -> None:
        reader = batch.reader
        if self.end_seq < reader.size:
            self._add_entries(
                reader.read_entries(reader.read_seqs(SESSIONS, session_id, self.end_seq))
            )
            self.end_seq = reader.size
        while self.start_seconds >= since_seconds:
            seqs = reader.read_seqs(
                SESSIONS, session_id, 0, self.start_seq, 4 * _READ_BATCH_SIZE, newest_first=True
            )
            if not (entries := reader.read_entries(seqs)):
                self.start_seconds = float("-inf")
                break
            self._add_entries(entries)
            self.start_seq, self.start_seconds = entries[0].seq, _to_seconds(entries[0].timestamp)

    def _add_entries(self, entries: list[Entry]) -> None:
        self.actions += (e for e in entries if type(e) is Action and not e.imported_at)


class Matcher:
    """Searches of one conversation, which is a session and its successors, during one request."""

    def __init__(self, batch: WriteBatch, session_id: str, agent_id: str) -> None:
        self._batch, self._agent_id = batch, agent_id
        self._session_ids = [session_id, *list_all_successors(batch.reader, session_id)]

    def list_call_records(self, call_id: str) -> list[Action]:
        """Return the start and the results of the call `call_id`, oldest first."""
        entries = [
            entry
            for session_id in self._session_ids
            for entry in self._batch.reader.get_indexed_entries(
                LOOKUPS, make_call_key(session_id, call_id)
            )
        ]
        actions = (entry for entry in entries + self._batch.entries if type(entry) is Action)
        return [a for a in actions if a.call_id == call_id and self._is_member(a)]

    def find_open_start(self, event: CapturedEvent, *, from_transcript: bool) -> Action | None:
        """Return the latest recent start with the tool and input of `event`, and no result."""
        finished_call_ids = set()
        for action in islice(self._iterate_recent_actions(), _MAX_RECENT_ACTIONS):
            if action.status != "started":
                finished_call_ids.add(action.call_id)
            elif action.tool == event.tool and action.call_id not in finished_call_ids:
                content = decode_salted_fields(load_content(self._batch, action))
                is_eligible = not from_transcript or is_from_transcript(content.get("context"))
                if is_eligible and content.get("input") == event.input:
                    return action
        return None

    def find_counterpart(self, event: CapturedEvent) -> Action | None:
        """Return the nearest record of `event` from the other channel that is not yet matched."""
        if not event.occurred_at:
            return None
        seconds, matches = _to_seconds(event.occurred_at), []
        for index, action in self._list_candidates(seconds - _MAX_HOOK_DELAY_SECONDS):
            if _has_same_role(action, event) and index.claims.get(action.seq) in (None, event.key):
                offset = _to_seconds(get_event_time(action)) - seconds
                is_claimed = action.seq in index.claims
                matches.append((not is_claimed, abs(offset), action.seq, offset, index, action))
        for *_, offset, index, action in sorted(matches, key=lambda match: match[:3]):
            if self._is_counterpart(action, event, offset):
                index.claims[action.seq], index.call_ids[event.key] = event.key, action.call_id
                return action
        return None

    def get_matched_call_id(self, key: str) -> str | None:
        """Return the `call_id` of the record that this process matched with the event `key`."""
        indexes = self._batch.reader.cache.get("capture indexes", {})
        call_ids = (indexes[id].call_ids.get(key) for id in self._session_ids if id in indexes)
        return next(filter(None, call_ids), None)

    def _is_counterpart(self, action: Action, event: CapturedEvent, offset: float) -> bool:
        is_transcript_event = is_from_transcript(event.context)
        hook_delay = offset if is_transcript_event else -offset
        is_call = event.action_type == "tool_call"
        if hook_delay < -(_MAX_CALL_HOOK_LEAD_SECONDS if is_call else _MAX_HOOK_LEAD_SECONDS):
            return False
        # A format-1 record has only its commit time, which the spool can delay without limit.
        if hook_delay > _MAX_HOOK_DELAY_SECONDS and action.occurred_at:
            return False
        if (body := load_content(self._batch, action)) is None:
            return is_transcript_event and abs(offset) <= _MAX_ERASED_OFFSET_SECONDS
        content = decode_salted_fields(body)
        if is_from_transcript(content.get("context")) == is_transcript_event:
            return False
        return event.action_type == "lifecycle" or bool(
            get_comparable_content(event.action_type, content.get("input"), content.get("output"))
            == get_comparable_content(event.action_type, event.input, event.output)
        )

    def _list_candidates(self, since_seconds: float) -> Iterator[tuple[_SessionIndex, Action]]:
        indexes = self._batch.reader.cache.setdefault("capture indexes", {})
        if len(indexes) > _MAX_CACHED_SESSIONS and self._session_ids[0] not in indexes:
            indexes.clear()
        for session_id in self._session_ids:
            index = indexes.setdefault(session_id, _SessionIndex(self._batch.reader.size))
            index.load_actions(self._batch, session_id, since_seconds)
            yield from ((index, a) for a in index.actions if a.agent_id == self._agent_id)
        for entry in self._batch.entries:
            if type(entry) is Action and not entry.imported_at and self._is_member(entry):
                yield index, entry

    def _iterate_recent_actions(self) -> Iterator[Action]:
        reader, session_id = self._batch.reader, self._session_ids[-1]
        entries, end_seq = self._batch.entries, reader.size
        while True:
            yield from (e for e in reversed(entries) if type(e) is Action and self._is_member(e))
            seqs = reader.read_seqs(
                SESSIONS, session_id, 0, end_seq, _READ_BATCH_SIZE, newest_first=True
            )
            if not seqs:
                return
            entries, end_seq = reader.read_entries(seqs), seqs[-1]

    def add_session(self, session_id: str) -> None:
        """Include `session_id`, which may be a successor that this request started."""
        if session_id not in self._session_ids:
            self._session_ids.append(session_id)

    def _is_member(self, action: Action) -> bool:
        return action.session_id in self._session_ids and action.agent_id == self._agent_id


def _has_same_role(action: Action, event: CapturedEvent) -> bool:
    if get_action_type(action) != event.action_type:
        return False
    if event.action_type in ("prompt", "message"):
        # A message with a common id needs matching only against the format-1 hook's records.
        return bool(event.identity or event.action_type == "prompt" or not action.action_type)
    is_same_phase = (action.status == "started") == (event.status == "started")
    return event.identity == ANONYMOUS and action.tool == event.tool and is_same_phase
