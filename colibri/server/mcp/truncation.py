"""Truncation and paging that keep a tool result under 40,000 characters, including escapes.

Sizes are bytes of UTF-8 JSON: an upper bound on characters, and a better estimate of tokens.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, TypeVar

import msgspec

from colibri.api.results import RecordPage

T = TypeVar("T")

MAX_DATA_BYTES = 36_000
"""The limit for the variable-size part of a result. Fixed fields have the other 4,000."""
MAX_FINDINGS = 50
_PREVIEW_BYTES = 500
_MAX_PREVIEW_BYTES = 4000
_RECORD_OVERHEAD_BYTES = 700
"""The approximate size of a listed record without its content."""


def get_json_size(value: object) -> int:
    return len(msgspec.json.encode(value))


def truncate_text(text: str, max_bytes: int) -> str:
    """Return the longest prefix of `text` that occupies at most `max_bytes` in a JSON string."""
    text = text[:max_bytes]
    if get_json_size(text) - 2 <= max_bytes:
        return text
    length = bisect_right(
        range(len(text)), max_bytes, key=lambda index: get_json_size(text[: index + 1]) - 2
    )
    return text[:length]


def truncate_fields(item: object, *fields: str, max_bytes: int = _PREVIEW_BYTES) -> dict[str, Any]:
    """Convert a Struct to a dict, truncating `fields` (default: `content`) to `max_bytes`.

    For each truncated field, add `<field>_truncated` and the original `<field>_length`.
    """
    data: dict[str, Any] = msgspec.to_builtins(item)
    for field in fields or ("content",):
        if (text := data.get(field)) and len(prefix := truncate_text(text, max_bytes)) < len(text):
            data |= {field: prefix, f"{field}_truncated": True, f"{field}_length": len(text)}
    return data


def truncate_items(items: Iterable[T], max_bytes: int = MAX_DATA_BYTES) -> list[T]:
    """Return the leading items that fit in `max_bytes`; at least one, so that paging advances."""
    selected: list[T] = []
    for item in items:
        max_bytes -= get_json_size(item) + 1
        if max_bytes < 0 and selected:
            break
        selected.append(item)
    return selected


def truncate_findings(report: object, max_bytes: int = MAX_DATA_BYTES) -> dict[str, Any]:
    """Convert `report` to a dict with only its first findings. `finding_count` stays the total."""
    data: dict[str, Any] = msgspec.to_builtins(report)
    return data | {"findings": truncate_items(data.get("findings", [])[:MAX_FINDINGS], max_bytes)}


def make_page(
    key: str,
    items: Sequence[T],
    next_cursor: str | None,
    get_cursor: Callable[[T], object],
    max_bytes: int = MAX_DATA_BYTES,
) -> dict[str, Any]:
    """Return `{key: items, next_cursor}`. If truncated, continue from `get_cursor(last_item)`."""
    selected = truncate_items(items, max_bytes)
    if len(selected) < len(items):
        next_cursor = str(get_cursor(selected[-1]))
    return {key: selected} | ({"next_cursor": next_cursor} if next_cursor else {})


def make_record_page(page: RecordPage, max_bytes: int = MAX_DATA_BYTES) -> dict[str, Any]:
    """Return `page` with content previews; a short page gets longer ones, to save further calls."""
    available_bytes = max_bytes // max(1, len(page.records)) - _RECORD_OVERHEAD_BYTES
    preview_bytes = max(_PREVIEW_BYTES, min(available_bytes, _MAX_PREVIEW_BYTES))
    previews = [truncate_fields(record, max_bytes=preview_bytes) for record in page.records]
    return make_page("records", previews, page.next_cursor, itemgetter("seq"), max_bytes)
