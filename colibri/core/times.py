"""Format timestamps, and parse user-supplied dates, times and ages."""

import re
import time
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache

from colibri.core.errors import InvalidParams

_TIMESTAMP_PATTERN = re.compile(r"\d{4}-\d\d-\d\dT(?!24)\d\d:\d\d:\d\d\.\d{3}Z", re.ASCII)
_AGE_PATTERN = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdwy])", re.IGNORECASE)
_NAMED_DAYS = {"today": 0, "yesterday": 1}
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}


def get_time_ms() -> int:
    return time.time_ns() // 1_000_000


def format_timestamp(unix_ms: int) -> str:
    seconds, ms = divmod(unix_ms, 1000)
    return f"{_format_second(seconds)}.{ms:03d}Z"


@lru_cache(maxsize=1)
def _format_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


def parse_age(field: str, text: str, *, may_mean_months: bool = False) -> timedelta:
    """Parse an age such as `90s`, `30m`, `12h`, `183d`, `2w` or `1y`.

    Reject the unit `M` as ambiguous, and also `m` if `may_mean_months` is set.
    """
    match = _AGE_PATTERN.fullmatch(text.strip())
    if match and (match[2] == "M" or (match[2] == "m" and may_mean_months)):
        count = float(match[1])
        raise InvalidParams(
            f"{field} {match[0]!r:.80} could be months or minutes; "
            f"write {30 * count:.0f}d or {60 * count:.0f}s."
        )
    seconds = float(match[1]) * _UNIT_SECONDS[match[2].lower()] if match else -1
    if not 0 <= seconds <= 1000 * _UNIT_SECONDS["y"]:
        raise InvalidParams(
            f"{field} must be an age such as 90s, 12h, 183d or 1y (at most 1000y); "
            f"got {text!r:.80}."
        )
    return timedelta(seconds=seconds)


def parse_timestamp(
    field: str, value: str | datetime, *, end_of_day: bool = False, is_local: bool = False
) -> str:
    """Convert an ISO 8601 date or time, an age, `today` or `yesterday` to a timestamp.

    A date or time without an offset is UTC, unless `is_local`. A named day is always local.
    """
    try:
        if isinstance(value, datetime):
            parsed = value
        elif _TIMESTAMP_PATTERN.fullmatch(value):  # already normalized, if the date is valid
            datetime.fromisoformat(value)
            return value
        elif _AGE_PATTERN.fullmatch(value.strip()):
            parsed = datetime.now(UTC) - parse_age(field, value)
        else:
            if (days_ago := _NAMED_DAYS.get(value.strip().lower())) is not None:
                value, is_local = str(date.today() - timedelta(days=days_ago)), True
            parsed = datetime.fromisoformat(value.strip().upper())
            if end_of_day and len(value.strip()) <= len("YYYY-MM-DD"):
                parsed = parsed.replace(hour=23, minute=59, second=59, microsecond=999_000)
        parsed = parsed.astimezone(UTC) if parsed.tzinfo or is_local else parsed
    except (ValueError, OverflowError, AttributeError, TypeError):
        raise InvalidParams(
            f"{field} must be a date (2026-04-17), a time (2026-04-17T09:30:00Z), an age "
            f"(2h, 7d), today or yesterday; got {value!r:.80}."
        ) from None
    return parsed.replace(tzinfo=None).isoformat(timespec="milliseconds") + "Z"


def resolve_period(
    since: str | datetime | None, until: str | datetime | None, *, is_local: bool = False
) -> dict[str, str]:
    """Return the timestamps of `since` and `until`, by name. A date as `until` includes its day."""
    return {
        name: parse_timestamp(name, value, end_of_day=name == "until", is_local=is_local)
        for name, value in (("since", since), ("until", until))
        if value is not None
    }


def normalize_timestamp(timestamp: str) -> str:
    """Return `timestamp` as sortable ISO 8601. An imported one may use another form."""
    if len(timestamp) == 24 and timestamp[-1] == "Z":
        return timestamp
    if _AGE_PATTERN.fullmatch(timestamp.strip()) or timestamp.strip().lower() in _NAMED_DAYS:
        return timestamp  # a relative time would change on every read
    try:
        return parse_timestamp("timestamp", timestamp)
    except InvalidParams:
        return timestamp
