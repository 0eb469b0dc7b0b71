"""The text that best describes an action's input or output."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

INPUT_KEYS = (
    *("command", "cmd", "file_path", "pattern", "path", "query", "url"),
    *("prompt", "message", "text"),
)
OUTPUT_KEYS = (
    *("error", "text", "last_assistant_message", "stdout", "stderr", "output", "content"),
    *("llmContent", "file"),
)
"""The members that best describe an input or an output, in order of preference."""
MAX_PART_CHARS = 200
_MAX_LISTED_MEMBERS = 16


def summarize_value(value: Any, keys: Sequence[str], max_depth: int = 3) -> str:
    """Return the first of `keys` whose value has text, or else the members as `key: value`."""
    if not isinstance(value, dict | list) or not max_depth:
        return "" if value is None else format_value(value, 0)
    if isinstance(value, list):
        parts = (summarize_value(v, keys, max_depth - 1) for v in value[:_MAX_LISTED_MEMBERS])
        return " ".join(parts)
    if preferred := [key for key in keys if key in value]:
        texts = (summarize_value(value[key], keys, max_depth - 1) for key in preferred)
        return next(filter(None, texts), "")
    members = (
        (key, summarize_value(member, (), max_depth - 1)[: 2 * MAX_PART_CHARS])
        for key, member in islice(value.items(), _MAX_LISTED_MEMBERS)
    )
    return ", ".join(f"{key}: {text}" for key, text in members if text)


def format_value(value: Any, indent: int) -> str:
    from msgspec import json

    if isinstance(value, str):
        return value
    return json.format(json.encode(value), indent=indent).decode()
