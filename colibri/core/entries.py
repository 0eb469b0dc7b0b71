"""Log entry types, one Struct per event kind. docs/format.md specifies their encoding."""

from collections.abc import Callable
from typing import Annotated

import msgspec

from colibri.core.canonical import encode_canonical
from colibri.core.times import normalize_timestamp

FORMAT_VERSION = 2
FORMAT_VERSIONS = (1, 2)
ACTION_STATUSES = ("started", "ok", "error", "denied", "interrupted")
ACTION_TYPES = (
    "prompt",
    "message",
    "tool_call",
    "model_call",
    "notification",
    "lifecycle",
    "file_change",
)
TOKEN_FIELDS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
"""Disjoint counts, whose sum is a call's total."""
USAGE_FIELDS = (*TOKEN_FIELDS, "cache_write_1h_tokens")
_FORMAT_1_ACTION_TYPES = {
    "UserPromptSubmit": "prompt",
    **dict.fromkeys(("Stop", "StopFailure", "SubagentStop"), "message"),
    **dict.fromkeys(("SessionStart", "SessionEnd", "SubagentStart", "PreCompact"), "lifecycle"),
    "Notification": "notification",
}
"""Format 1 has no `action_type`; its hook stored these event names in `tool`."""
NOTICED = "noticed"
"""The `cause` of a loss that a writer logged and that is not yet acknowledged."""


# A row that breaks these is no entry, so that it cannot stop a task or overflow a projection.
_Hash = Annotated[str, msgspec.Meta(min_length=64, max_length=64)]
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**53)]


class Entry(msgspec.Struct, tag_field="kind", kw_only=True, omit_defaults=True, gc=False):
    seq: int
    timestamp: str
    content_hash: str | None = None

    @property
    def kind(self) -> str:
        return str(self.__struct_config__.tag)


class Genesis(Entry, tag="genesis", kw_only=True):
    origin: str
    verifier_key: str
    format_version: int


class Thought(Entry, tag="thought", kw_only=True):
    id: str
    type: str
    task_id: str
    agent_id: str
    prev_hash: str
    hash: _Hash
    chain_index: int
    session_id: str | None = None
    step_index: int | None = None
    parent_id: str | None = None
    idempotency_hash: str | None = None
    imported_at: str | None = None
    never_checked: bool = False
    source: str | None = None
    occurred_at: str | None = None


class Action(Entry, tag="action", kw_only=True):
    id: str
    session_id: str
    step_index: int
    agent_id: str
    tool: str
    status: str
    task_id: str | None = None
    call_id: str | None = None
    idempotency_hash: str | None = None
    imported_at: str | None = None
    action_type: str | None = None
    source: str | None = None
    occurred_at: str | None = None
    duration_ms: int | None = None
    parent_call_id: str | None = None
    model: str | None = None
    input_tokens: _Count | None = None
    output_tokens: _Count | None = None
    cache_read_tokens: _Count | None = None
    cache_write_tokens: _Count | None = None
    cache_write_1h_tokens: _Count | None = None
    """The subset of `cache_write_tokens` that is cached for one hour, at a higher price."""
    conversation_id: str | None = None
    """Set if this action links the session `call_id`, after its start, to a conversation."""
    continues: str | None = None


class SessionStart(Entry, tag="session_start", kw_only=True):
    session_id: str
    task_id: str | None = None
    continues: str | None = None
    agent_id: str | None = None
    project_id: str | None = None
    source: str | None = None
    occurred_at: str | None = None


class Seal(Entry, tag="seal", kw_only=True):
    session_id: str
    root_hash: str
    action_count: int
    thought_count: int


class Span(Entry, kw_only=True):
    """An event that changes the content state of `count` events in [first_seq, last_seq].

    `task_id` or `session_id` optionally restricts the range.
    """

    first_seq: int
    last_seq: int
    count: int
    task_id: str | None = None
    session_id: str | None = None


class Archive(Span, tag="archive"):
    pass


class Erasure(Span, tag="erasure", kw_only=True):
    receipt_hash: str | None = None


class Hold(Entry, tag="hold", kw_only=True):
    task_id: str | None = None
    session_id: str | None = None


class Release(Entry, tag="release", kw_only=True):
    task_id: str | None = None
    session_id: str | None = None


class NewKey(Entry, tag="key", kw_only=True):
    """A new origin, with a new or the same key pair. `previous_*` is the last origin's head."""

    verifier_key: str
    previous_origin: str | None = None
    previous_size: int | None = None
    previous_root: str | None = None


class Format(Entry, tag="format", kw_only=True):
    """The start of `format_version` in a log that was created with an earlier one."""

    format_version: int


class Unauthenticated(Entry, tag="unauthenticated", kw_only=True):
    """No valid MAC covered the events from `first_seq` up to this one."""

    first_seq: int


class Loss(Entry, tag="loss", kw_only=True):
    cause: str
    lost_origin: str | None = None
    lost_size: int | None = None
    lost_root: str | None = None
    altered_seq: int | None = None
    """An event that did not match the tree when a writer relied on it."""
    invalid_ranges: tuple[tuple[int, int], ...] = ()
    """The [start, end) ranges of unauthenticated events that had no valid content."""


class TokenChange(Entry, tag="token", kw_only=True):
    """The state of a bearer token after it was created, updated or revoked."""

    token_id: str
    token_hash: str
    """The SHA-256 of the hexadecimal SHA-256 of the secret."""
    name: str
    role: str
    expires_at: str | None = None
    revoked: bool = False


class Import(Entry, tag="import", kw_only=True):
    source: str
    source_hash: str


class Cosignature(Entry, tag="cosignature", kw_only=True):
    """A witness's cosignature or an authority's timestamp of an earlier checkpoint of this log."""

    cosigner: str
    """The id of the configured witness or timestamp authority. It is a hint, and never trusted."""
    checkpoint: str
    """The signed note. It includes a witness's signature line."""
    token: str | None = None
    """The RFC 3161 TimeStampResp for `checkpoint`, as base64 DER."""


class Unreadable(Entry, tag="unreadable", kw_only=True):
    """A placeholder for bytes that do not decode as an entry. It is never written."""

    unknown_kind: str | None = None


Record = Thought | Action
_WrittenEntry = (
    Genesis
    | Record
    | SessionStart
    | Seal
    | Archive
    | Erasure
    | Hold
    | Release
    | NewKey
    | Loss
    | TokenChange
    | Import
    | Format
    | Unauthenticated
    | Cosignature
)
WRITTEN_KINDS: tuple[type[Entry], ...] = _WrittenEntry.__args__
KINDS = tuple(kind.__struct_config__.tag for kind in WRITTEN_KINDS)


class _AnyKind(msgspec.Struct):
    kind: str


encode_entry: Callable[[Entry], bytes] = encode_canonical
_decode_written_entry = msgspec.json.Decoder(_WrittenEntry).decode


def decode_entry(seq: int, data: bytes) -> Entry:
    """Decode `data` as the entry at `seq`. Return `Unreadable` if it is invalid."""
    try:
        entry: Entry = _decode_written_entry(data)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return Unreadable(seq=seq, timestamp="", unknown_kind=_find_unknown_kind(data))
    return entry if entry.seq == seq else Unreadable(seq=seq, timestamp="")


def _find_unknown_kind(data: bytes) -> str | None:
    try:
        kind = msgspec.json.decode(data, type=_AnyKind).kind
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None
    return None if kind in KINDS else kind


def get_event_time(entry: Entry) -> str:
    """Return the event's time: `occurred_at` if the source supplied it, else the commit time."""
    return getattr(entry, "occurred_at", None) or entry.timestamp


def get_commit_time(entry: Entry) -> str:
    """Return when the event was appended. An imported thought may keep an earlier `timestamp`."""
    return normalize_timestamp(getattr(entry, "imported_at", None) or entry.timestamp)


def get_continuing_session(entry: Entry) -> str | None:
    """Return the session that continues `entry.continues`, if `entry` declares that."""
    if type(entry) is Action:
        return entry.call_id if entry.continues and entry.conversation_id else None
    return entry.session_id if type(entry) is SessionStart and entry.continues else None


def get_action_type(action: Action) -> str:
    """Return `action_type`, or derive it from `tool` if the action has no `action_type`."""
    if action.action_type:
        return action.action_type
    return "tool_call" if action.call_id else _FORMAT_1_ACTION_TYPES.get(action.tool, "tool_call")


def is_agent_match(agent_id: str, name: str) -> bool:
    """Return whether `agent_id` is `name` or one of its sub-identities, `name/anything`."""
    return agent_id == name or agent_id.startswith(f"{name}/")


def encode_field(name: str, value: str) -> bytes:
    """Return the field's bytes as encoded in an entry. No string value can contain them."""
    return b'"%b":%b' % (name.encode(), encode_canonical(value))
