"""The request that appends an action."""

from collections.abc import Mapping
from typing import Any

import msgspec

from colibri.append.batch import (
    Request,
    WriteBatch,
    hash_idempotency_key,
    make_idempotency_conflict,
)
from colibri.append.details import validate_details
from colibri.append.sessions import get_next_step_index
from colibri.content.store import prepare_content
from colibri.core.entries import ACTION_STATUSES, Action, encode_entry
from colibri.core.errors import InvalidParams
from colibri.core.limits import (
    MAX_ACTION_BYTES,
    MAX_DEPTH,
    check_choice,
    check_name,
    check_optional_names,
)
from colibri.core.masking import TooManyCandidates, mask_secrets
from colibri.core.sanitize import (
    decode_salted_fields,
    encode_salted_fields,
    measure_json_bytes,
    to_json_data,
)
from colibri.core.tree import hash_leaf

_MAX_INLINE_CHARS = 32_768
_CHARS_PER_ITEM = 96
"""The length of text that takes as long to encode as one item of an array or object."""
_MAX_INLINE_CANDIDATES = 48
_NUMBER_TYPES = bool, int, float


class RecordedAction(msgspec.Struct, frozen=True):
    id: str
    step_index: int
    action_hash: str
    seq: int


def encode_action_content(input: Any = None, output: Any = None, context: Any = None) -> bytes:
    """Return the content to store: masked, salted and size-checked. It is never re-serialized."""
    parts = {"input": input, "output": output, "context": context}
    parts = {name: part for name, part in parts.items() if part is not None}
    # Check the size before masking too, because masking is slow.
    _check_size(sum(map(measure_json_bytes, parts, parts.values())))
    masked = {name: mask_secrets(to_json_data(name, parts[name])) for name in parts}
    _check_size(len(body := encode_salted_fields(masked)))
    return prepare_content(body, masked)


def try_encode_inline(input: Any, output: Any, context: Any) -> bytes | None:
    """Return the result of `encode_action_content`, or None if it could block an event loop."""
    parts = {"input": input, "output": output, "context": context}
    if not _is_small_plain_json(parts):
        return None
    try:
        masked = {
            name: mask_secrets(part, _MAX_INLINE_CANDIDATES)
            for name, part in parts.items()
            if part is not None
        }
        return prepare_content(encode_salted_fields(masked), masked)
    except (TooManyCandidates, UnicodeError):  # `encode_action_content` names the invalid part
        return None


def _is_small_plain_json(parts: dict[str, Any]) -> bool:
    """Return, in bounded time, whether `parts` is small and needs no conversion to JSON data."""
    remaining_chars, level = _MAX_INLINE_CHARS, [*parts.values()]
    for _ in range(MAX_DEPTH):
        children: list[Any] = []
        for value in level:
            if (value_type := type(value)) is str:
                remaining_chars -= len(value)
            elif value_type is dict or value_type is list:
                if (remaining_chars := remaining_chars - len(value) * _CHARS_PER_ITEM) < 0:
                    return False
                if value_type is dict:
                    if not {*map(type, value)} <= {str}:
                        return False
                    remaining_chars -= sum(map(len, value))
                children += value.values() if value_type is dict else value
            elif value is not None and not (value_type in _NUMBER_TYPES and abs(value) < 2**63):
                return False
        if not (level := children):
            return remaining_chars >= 0
    return False


def _check_size(size_bytes: int) -> None:
    if size_bytes > MAX_ACTION_BYTES:
        raise InvalidParams(
            f"The action's content is {size_bytes:,} bytes, over the limit of 8 MiB; "
            "shorten its input or output."
        )


class AppendAction(Request[RecordedAction]):
    def __init__(
        self,
        body: bytes,
        *,
        session_id: str,
        agent_id: str,
        tool: str,
        status: str = "ok",
        call_id: str | None = None,
        idempotency_key: str | None = None,
        details: Mapping[str, Any] | None = None,
        imported: bool = False,
        key_scope: str | None = None,
    ) -> None:
        """`body` is the result of `encode_action_content`, and `details` are ActionDetails.

        `idempotency_key` is unique within `key_scope`, which defaults to `agent_id`.
        """
        self.details, self.imported = validate_details(details or {}), imported
        check_name("session_id", session_id)
        check_name("agent_id", agent_id)
        check_name("tool", tool)
        check_choice("status", status, ACTION_STATUSES)
        check_optional_names(call_id=call_id, idempotency_key=idempotency_key)
        self.body, self.size_bytes = body, len(body)
        self.session_id, self.agent_id, self.tool = session_id, agent_id, tool
        self.status, self.call_id = status, call_id
        self.idempotency_hash = idempotency_key and hash_idempotency_key(
            key_scope or agent_id, idempotency_key
        )

    def stage_events(self, batch: WriteBatch) -> RecordedAction:
        if self.idempotency_hash and (
            original := batch.find_by_idempotency_hash(self.idempotency_hash)
        ):
            if not (isinstance(original, Action) and self._is_retry_of(batch, original)):
                raise make_idempotency_conflict(original)
            return _make_recorded_action(original)
        step_index = get_next_step_index(batch, self.session_id)
        entry = batch.add_event(
            Action,
            self.body,
            id=batch.generate_id(),
            session_id=self.session_id,
            step_index=step_index,
            agent_id=self.agent_id,
            tool=self.tool,
            status=self.status,
            task_id=batch.get_session_task(self.session_id),
            call_id=self.call_id,
            idempotency_hash=self.idempotency_hash,
            imported_at=batch.timestamp if self.imported else None,
            **self.details,
        )
        return _make_recorded_action(entry)

    def _is_retry_of(self, batch: WriteBatch, original: Action) -> bool:
        """Compare with `original`, ignoring the salt, the context and any erased content."""
        from colibri.projections.contents import load_contents

        fields = (self.session_id, self.tool, self.status, self.call_id)
        if fields != (original.session_id, original.tool, original.status, original.call_id):
            return False
        body = (
            dict(batch.bodies).get(original.seq) or next(load_contents(batch.reader, [original]))[2]
        )
        stored, requested = decode_salted_fields(body), decode_salted_fields(self.body)
        return body is None or all(stored.get(k) == requested.get(k) for k in ("input", "output"))


def _make_recorded_action(entry: Action) -> RecordedAction:
    leaf = hash_leaf(encode_entry(entry))
    return RecordedAction(entry.id, entry.step_index, leaf.hex(), entry.seq)
