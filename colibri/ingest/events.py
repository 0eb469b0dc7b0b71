"""Create and sanitize captured events, and define the bodies of the `/capture` endpoint."""

import os
from functools import lru_cache
from typing import Any

import msgspec

from colibri.append.captured import CapturedEvent, CaptureResult
from colibri.core.errors import InvalidParams
from colibri.core.limits import MAX_ACTION_BYTES
from colibri.core.masking import mask_secrets
from colibri.core.sanitize import (
    coerce_to_json,
    encode_json,
    escape_surrogates,
    truncate_json,
    truncate_name,
)
from colibri.core.times import format_timestamp, get_time_ms, parse_timestamp

SESSION_START, SESSION_END = "SessionStart", "SessionEnd"

_RESERVED_BYTES = 1024
"""Reserved for the salt and for context fields that are added during delivery."""
_MAX_LABEL_BYTES = 4096
_MAX_COUNT = 10**12


class CaptureRequest(msgspec.Struct):
    events: list[CapturedEvent]


class CaptureResponse(msgspec.Struct, omit_defaults=True):
    outcomes: list[CaptureResult]
    is_signing_stopped: bool = False
    """Whether the server cannot sign its log until an operator acts."""


def make_event(source: str, context: dict[str, Any], **fields: Any) -> CapturedEvent:
    """Return a sanitized event from `source` with a random key and the current timestamp."""
    now = format_timestamp(get_time_ms())
    context = {**context, "source": source, "observed_at": now}
    action_type = "tool_call" if fields.get("call_id") else "lifecycle"
    fields = {"source": source, "occurred_at": now, "action_type": action_type, **fields}
    return sanitize_event(CapturedEvent(key=os.urandom(16).hex(), context=context, **fields))


def sanitize_event(event: CapturedEvent) -> CapturedEvent:
    """Return a copy of `event` that is valid JSON data, masked, then truncated to the limits."""
    parts = [_mask_part(event.input), _mask_part(event.output), _mask_context(event.context)]
    if (size_bytes := len(encode_json(parts))) > MAX_ACTION_BYTES - _RESERVED_BYTES:
        context = truncate_json(parts.pop(), MAX_ACTION_BYTES // 8)
        context = context if isinstance(context, dict) else {"rest": context}
        parts = truncate_json(
            parts, MAX_ACTION_BYTES - 2 * _RESERVED_BYTES - len(encode_json(context))
        )
        parts.append({**context, "cut_from_bytes": size_bytes})
    write_count = _sanitize_count(event.cache_write_tokens)
    one_hour_count = _sanitize_count(event.cache_write_1h_tokens)
    return msgspec.structs.replace(
        event,
        session_id=truncate_name(event.session_id),
        intent=truncate_json(_mask_label(event.intent), _MAX_LABEL_BYTES),
        project=event.project and escape_surrogates(event.project[:_MAX_LABEL_BYTES]),
        tool=truncate_name(_mask_label(str(event.tool))),
        key=truncate_name(event.key),
        alias=_sanitize_name(event.alias),
        call_id=_sanitize_name(event.call_id),
        parent_call_id=_sanitize_name(event.parent_call_id),
        model=_sanitize_name(event.model),
        occurred_at=_sanitize_timestamp(event.occurred_at),
        started_at=_sanitize_timestamp(event.started_at),
        duration_ms=_sanitize_count(event.duration_ms),
        input_tokens=_sanitize_count(event.input_tokens),
        output_tokens=_sanitize_count(event.output_tokens),
        cache_read_tokens=_sanitize_count(event.cache_read_tokens),
        cache_write_tokens=write_count,
        cache_write_1h_tokens=min(one_hour_count or 0, write_count or 0) or None,
        input=parts[0],
        output=parts[1],
        context=parts[2],
    )


def _mask_part(value: Any) -> Any:
    return None if value is None else mask_secrets(coerce_to_json(value))


def _mask_context(context: dict[str, Any]) -> Any:
    """Mask `context`. The result is cached, because a transcript's context repeats for a turn."""
    if all(type(value) is str and len(value) < _MAX_LABEL_BYTES for value in context.values()):
        return dict(_mask_items(tuple(context.items())))
    return _mask_part(context)


@lru_cache(maxsize=16)
def _mask_items(items: tuple[tuple[str, str], ...]) -> Any:
    return _mask_part(dict(items))


@lru_cache(maxsize=64)
def _mask_label(text: str) -> str:
    return str(mask_secrets(escape_surrogates(text)))


def _sanitize_name(value: object) -> str | None:
    return truncate_name(str(value)) if value else None


def _sanitize_count(value: object) -> int | None:
    """Return `value` as an integer, or None if it is invalid, which must not lose the event."""
    return round(value) if isinstance(value, int | float) and 0 <= value <= _MAX_COUNT else None


def _sanitize_timestamp(value: str | None) -> str | None:
    try:
        return parse_timestamp("occurred_at", value) if value else None
    except InvalidParams:
        return None
