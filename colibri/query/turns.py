"""The prompt, thoughts and last message of the turn that contains an event."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from colibri.core.entries import Action, Entry, Thought, get_action_type, get_event_time
from colibri.core.sanitize import decode_salted_fields
from colibri.core.times import normalize_timestamp
from colibri.projections.contents import decode_body
from colibri.projections.definitions import SESSIONS
from colibri.projections.lookup import list_conversation
from colibri.projections.reader import MAX_SEQ, LogReader
from colibri.query.verified import load_verified_contents

Position = tuple[str, int]
"""An event's time and `seq`. Transcripts are read late, so `seq` alone is not the order."""
_THOUGHTS_EACH_SIDE = 5
_MAX_MESSAGES_READ = 8


class TurnThought(msgspec.Struct):
    id: str
    seq: int
    type: str
    task_id: str
    content: str | None
    verified: bool
    is_before_change: bool


class Turn(NamedTuple):
    prompt: str | None
    thoughts: list[TurnThought]
    last_message: str | None
    verified: bool


class _Message(NamedTuple):
    text: str | None
    prompt_id: str | None
    is_subagents: bool
    verified: bool


def get_position(entry: Entry) -> Position:
    return normalize_timestamp(get_event_time(entry)), entry.seq


class Conversation:
    """A session with all of its predecessors and successors."""

    def __init__(self, reader: LogReader, session_id: str) -> None:
        self._reader, self.session_ids = reader, list_conversation(reader, session_id)
        entries = sorted(
            (e for id in self.session_ids for e in reader.get_indexed_entries(SESSIONS, id)),
            key=get_position,
        )
        self.actions = [entry for entry in entries if type(entry) is Action]
        self._thoughts = [entry for entry in entries if type(entry) is Thought]
        self._prompts = [a for a in self.actions if get_action_type(a) == "prompt"]
        self._replies = [
            action
            for action in self.actions
            if action.tool == "StopFailure"
            or (get_action_type(action) == "message" and action.tool != "SubagentStop")
        ]
        self._messages: dict[int, _Message] = {}

    def find_turn(self, position: Position, prompt_id: object, started_at: Position) -> Turn:
        """Return the turn that was open at `started_at`, with the thoughts around `position`.

        `prompt_id` takes precedence: a background call can end after its turn.
        """
        prompts = self._prompts
        count = bisect_right(prompts, started_at, key=get_position)
        indexes = (*reversed(range(count)), *range(count, len(prompts))) if prompt_id else ()
        matches = (i for i in indexes if self._load_message(prompts[i]).prompt_id == prompt_id)
        index = next(matches, count - 1)
        prompt = self._load_message(prompts[index]) if index >= 0 else None
        start = min(get_position(prompts[index]), position) if prompt else ("", 0)
        end = get_position(prompts[index + 1]) if index + 1 < len(prompts) else ("~", MAX_SEQ)
        if prompt and prompt_id and prompt.prompt_id not in (None, prompt_id):
            prompt = None
        reply = next(self._iterate_replies(start, end, prompt_id), None)
        low, middle, high = (
            bisect_left(self._thoughts, bound, key=get_position)
            for bound in (start, min(position, end), end)
        )
        low, high = max(low, middle - _THOUGHTS_EACH_SIDE), min(high, middle + _THOUGHTS_EACH_SIDE)
        thoughts = [
            TurnThought(e.id, e.seq, e.type, e.task_id, decode_body(body), verified, i < middle)
            for i in range(low, high)
            for e, _, body, verified in load_verified_contents(self._reader, [self._thoughts[i]])
        ]
        parts: list[Any] = [prompt, reply, *thoughts]
        is_verified = all(part.verified for part in parts if part)
        return Turn(
            prompt.text if prompt else None, thoughts, reply.text if reply else None, is_verified
        )

    def _iterate_replies(
        self, start: Position, end: Position, prompt_id: object
    ) -> Iterator[_Message]:
        low, high = (bisect_left(self._replies, bound, key=get_position) for bound in (start, end))
        for action in reversed(self._replies[max(low, high - _MAX_MESSAGES_READ) : high]):
            message = self._load_message(action)
            if not message.is_subagents and (
                not prompt_id or message.prompt_id in (None, prompt_id)
            ):
                yield message

    def _load_message(self, action: Action) -> _Message:
        if action.seq not in self._messages:
            ((_, _, body, verified),) = load_verified_contents(self._reader, [action])
            fields = decode_salted_fields(body)
            self._messages[action.seq] = _Message(
                _get_text_field(fields, "input", "prompt")
                or _get_text_field(fields, "output", "text")
                or _get_text_field(fields, "output", "last_assistant_message"),
                _get_text_field(fields, "context", "prompt_id"),
                bool(_get_text_field(fields, "context", "subagent")),
                verified,
            )
        return self._messages[action.seq]


class ConversationCache:
    def __init__(self, reader: LogReader) -> None:
        self._reader = reader
        self._conversations: dict[str, Conversation] = {}

    def get_conversation(self, session_id: str) -> Conversation:
        if session_id not in self._conversations:
            conversation = Conversation(self._reader, session_id)
            self._conversations.update(dict.fromkeys(conversation.session_ids, conversation))
        return self._conversations[session_id]


def _get_text_field(fields: dict[str, Any], section: str, name: str) -> str | None:
    value = inner.get(name) if isinstance(inner := fields.get(section), dict) else None
    return value if isinstance(value, str) else None
