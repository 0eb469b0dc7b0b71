"""Formatting of numbers, times and stored text for display."""

import re
import unicodedata

from colibri.core.formatting import format_count
from colibri.core.times import format_timestamp, get_time_ms, normalize_timestamp

# Control characters other than tab and newline, bidirectional controls, and invisible characters.
_INVISIBLE = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2060-\u2069\ufeff"
    "\U000e0000-\U000e007f](?<!\r(?=\n))"
)
_WHITESPACE_IN_NAME = re.compile(r"[\t\n\r]|^ | \Z")
_FIRST_LETTER_OF_WORD = re.compile(r"([^\W\d_])\S*")


def _format_code_point(match: re.Match[str]) -> str:
    return f"\u27e8U+{ord(match[0]):04X}\u27e9"


def escape_invisible(text: str) -> str:
    """Replace each character that is invisible, or that reorders text, with its code point."""
    return text if text.isprintable() else _INVISIBLE.sub(_format_code_point, text)


def format_name(text: str) -> str:
    """Make newlines, tabs and outer spaces visible, because they distinguish two ids."""
    return _WHITESPACE_IN_NAME.sub(_format_code_point, text)


def detect_direction(text: str) -> str:
    """Return `rtl` or `ltr`: the direction of most words or, on a tie, of the first word.

    A browser uses only the first letter, so a Hebrew sentence that starts with a file name would
    have its clauses in reverse order.
    """
    if text.isascii():
        return "ltr"
    letters = _FIRST_LETTER_OF_WORD.findall(text)
    is_rtl = [unicodedata.bidirectional(letter) in ("R", "AL") for letter in letters]
    return "rtl" if 2 * sum(is_rtl) + any(is_rtl[:1]) > len(is_rtl) else "ltr"


def format_number(number: int, noun: str = "") -> str:
    return format_count(number, noun) if noun else f"{number:,}"


def format_date_time(timestamp: str) -> str:
    return normalize_timestamp(timestamp)[:19].replace("T", " ")


def format_recent_time(timestamp: str) -> str:
    is_today = timestamp[:10] == format_timestamp(get_time_ms())[:10]
    return f"at {timestamp[11:16]} UTC" if is_today else f"on {timestamp[:10]}"


def truncate_text(text: str, max_chars: int, max_lines: int) -> str:
    return "\n".join(text[:max_chars].split("\n")[:max_lines])
