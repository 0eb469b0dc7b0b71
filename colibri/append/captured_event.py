"""The host-neutral event. Its encoding is the format of spool files and of `/capture` bodies."""

from typing import Any

import msgspec

HOOK, TRANSCRIPT = "hook", "transcript"
"""The channels of a host, as values of `context.source`."""
REASONING = "reasoning"
AMBIGUOUS = "ambiguous"
"""Several events can have this key. Those with a different text or input are distinct."""
ANONYMOUS = "anonymous"
"""Hooks and transcripts have no common id for this event, so it is matched by content and time."""


class CapturedEvent(msgspec.Struct, kw_only=True, omit_defaults=True):
    """A host-neutral action or reasoning block, with the fields needed to start its session."""

    key: str
    """The idempotency key, so that an event that is delivered again is recorded only once."""
    session_id: str
    agent_id: str | None = None
    intent: str
    project: str | None = None
    task_id: str | None = None
    tool: str
    status: str = "ok"
    call_id: str | None = None
    input: Any = None
    output: Any = None
    context: dict[str, Any] = {}
    include_context: bool = msgspec.field(default=False, name="greets")
    """Whether the result should include `session_context` for the model."""
    seals: bool = False
    imported: bool = False
    action_type: str | None = None
    """One of ACTION_TYPES, or REASONING to record the text in `output` as a thought."""
    thought_type: str = "analysis"
    """The type of that thought."""
    source: str | None = None
    occurred_at: str | None = None
    duration_ms: int | None = None
    parent_call_id: str | None = None
    model: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int | None = None
    cache_write_tokens: int | None = None
    cache_write_1h_tokens: int | None = None
    identity: str | None = None
    """How the event is recognized when `key` alone is insufficient: AMBIGUOUS or ANONYMOUS."""
    alias: str | None = None
    """A key under which a hook may have recorded this event, with the same content."""
    revision: str | None = None
    """A label that makes this a correction, once, of an event already recorded under `key`.

    If `tool` is empty, the correction inherits the original's tool and input.
    """
    started_at: str | None = None
    """On a call's result from a transcript, the `occurred_at` of the call's start."""
