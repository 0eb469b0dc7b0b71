"""Thought records and the hash that links the thoughts of a task."""

from collections.abc import Mapping
from hashlib import sha256
from typing import Any

import msgspec

from colibri.core.errors import InvalidParams
from colibri.core.limits import check_choice

THOUGHT_TYPES = ("plan", "analysis", "decision", "reflection")
ZERO_HASH = "0" * 64

_encode_json = msgspec.json.Encoder().encode


class ThoughtRecord(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    id: str
    type: str
    task_id: str
    agent_id: str
    content: str
    timestamp: str
    prev_hash: str
    hash: str
    seq: int | None = None
    session_id: str | None = None
    step_index: int | None = None
    parent_id: str | None = None

    def __post_init__(self) -> None:
        if self.type not in THOUGHT_TYPES:
            check_choice("type", self.type, THOUGHT_TYPES)
        if not (self.id and self.task_id and self.agent_id and self.timestamp):
            raise InvalidParams("id, task_id, agent_id and timestamp must not be empty.")
        if not len(self.prev_hash) == len(self.hash) == 64:
            raise InvalidParams(
                "prev_hash and hash must have 64 characters each; "
                f"got {len(self.prev_hash)} and {len(self.hash)}."
            )


class VerificationResult:
    """Base class whose truth value is `valid`, so that `if await log.verify():` is correct."""

    __slots__ = ()
    valid: bool

    def __bool__(self) -> bool:
        return self.valid


class _HashedFields(msgspec.Struct, gc=False):
    """The fields covered by a thought's hash, in sorted order so that the JSON is canonical."""

    content: str
    id: str
    prev_hash: str
    task_id: str
    timestamp: str
    type: str


def compute_thought_hash(
    content: str, id: str, prev_hash: str, task_id: str, timestamp: str, type: str
) -> str:
    return sha256(
        _encode_json(_HashedFields(content, id, prev_hash, task_id, timestamp, type))
    ).hexdigest()


def compute_hash(record: Mapping[str, Any] | object) -> str:
    """Return the hash of the six hashed fields of `record`; raise TypeError if one is invalid."""
    try:
        fields = msgspec.convert(record, _HashedFields, from_attributes=True)
        return compute_thought_hash(*msgspec.structs.astuple(fields))
    except (msgspec.ValidationError, UnicodeError) as error:
        raise TypeError(f"Cannot hash this record: {error}") from None
