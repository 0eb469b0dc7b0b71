"""Validation of the optional entry fields that describe a record's origin, timing and usage."""

import re
from collections.abc import Mapping
from datetime import datetime
from typing import Any, TypedDict

from colibri.core.entries import ACTION_TYPES, USAGE_FIELDS
from colibri.core.errors import InvalidParams
from colibri.core.limits import check_choice, check_count, check_name
from colibri.core.times import parse_timestamp

_SOURCE_PATTERN = re.compile(r"[a-z][a-z0-9-]{0,31}")
_MAX_COUNT = 10**12


class ActionDetails(TypedDict, total=False):
    """Optional fields of an action's entry. docs/format.md defines them."""

    action_type: str | None
    source: str | None
    occurred_at: str | datetime | None
    duration_ms: int | None
    parent_call_id: str | None
    model: str | None
    input_tokens: int | None
    output_tokens: int | None
    cache_read_tokens: int | None
    cache_write_tokens: int | None
    cache_write_1h_tokens: int | None


DETAIL_FIELDS = tuple(ActionDetails.__annotations__)


def validate_details(details: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fields of `details` that are not None, with `occurred_at` normalized."""
    fields = {name: value for name, value in details.items() if value is not None}
    for name, value in fields.items():
        if name == "action_type":
            check_choice(name, value, ACTION_TYPES)
        elif name == "source":
            if not (isinstance(value, str) and _SOURCE_PATTERN.fullmatch(value)):
                raise InvalidParams(
                    "source must be at most 32 lower-case letters, digits and hyphens, such as "
                    f"claude-code; got {value!r:.80}."
                )
        elif name == "occurred_at":
            fields[name] = parse_timestamp(name, value)
        elif name == "duration_ms" or name in USAGE_FIELDS:
            check_count(name, value, 0, _MAX_COUNT)
        elif name in DETAIL_FIELDS:
            check_name(name, value)
        else:
            raise InvalidParams(
                f"Unknown action field {name!r:.80}; expected one of {', '.join(DETAIL_FIELDS)}."
            )
    if "cache_write_1h_tokens" in fields:
        maximum = fields.get("cache_write_tokens", 0)
        if fields["cache_write_1h_tokens"] > maximum:
            raise InvalidParams(
                f"cache_write_1h_tokens must not exceed cache_write_tokens ({maximum:,}), which "
                f"includes it; got {fields['cache_write_1h_tokens']:,}."
            )
    return fields
