"""Terminal primitives: escaping of control characters, styles and line wrapping."""

import os
import re
import sys
from typing import Any, Literal

import click

Style = Literal["", "success", "error", "warning", "dim", "bold"]

_STYLES: dict[Style, dict[str, Any]] = {
    "success": {"fg": "green", "bold": True},
    "error": {"fg": "red", "bold": True},
    "warning": {"fg": "yellow"},
    "dim": {"dim": True},
    "bold": {"bold": True},
}
# DEL, C1 controls, bidirectional controls, and the line and paragraph separators.
_UNESCAPED_BY_JSON = r"\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069"
_JSON_CONTROLS = re.compile(f"[{_UNESCAPED_BY_JSON}]")
_LINE_CONTROLS = re.compile(rf"[\x00-\x1f{_UNESCAPED_BY_JSON}\ud800-\udfff]")
_MULTILINE_CONTROLS = re.compile(rf"[\x00-\x08\x0b-\x1f{_UNESCAPED_BY_JSON}\ud800-\udfff]")


def escape_control_chars(text: str, *, multiline: bool = False) -> str:
    """Replace control characters with escapes such as `\\x1b`. `multiline` keeps LF and tab."""
    if text.isprintable():
        return text
    pattern = _LINE_CONTROLS
    if multiline:
        pattern, text = _MULTILINE_CONTROLS, text.replace("\r\n", "\n")
    return pattern.sub(lambda match: ascii(match[0])[1:-1], text)


def format_safe_json(data: bytes) -> bytes:
    """Escape the control characters that JSON allows in `data`, without changing its value."""
    if data.isascii() and b"\x7f" not in data:
        return data
    return _JSON_CONTROLS.sub(lambda match: f"\\u{ord(match[0]):04x}", data.decode()).encode()


def is_terminal(*, err: bool = False) -> bool:
    """Return whether stdout, or stderr if `err`, is a terminal that supports control sequences."""
    return (sys.stderr if err else sys.stdout).isatty() and os.environ.get("TERM") != "dumb"


def has_color(*, err: bool = False) -> bool:
    return is_terminal(err=err) and not os.environ.get("NO_COLOR")


def apply_style(escaped_text: str, style: Style) -> str:
    return click.style(escaped_text, **_STYLES[style]) if style else escaped_text


def get_terminal_width() -> int:
    from shutil import get_terminal_size

    return max(get_terminal_size().columns, 40)


def print_line(
    text: str = "", style: Style = "", *, err: bool = False, multiline: bool = False
) -> None:
    """Print `text` escaped and unwrapped. `multiline` keeps its newlines."""
    escaped_text = escape_control_chars(text, multiline=multiline)
    click.echo(apply_style(escaped_text, style), err=err, color=has_color(err=err))


def print_wrapped(text: str, style: Style = "", *, indent: int = 0, err: bool = False) -> None:
    """Print `text` escaped: word-wrapped on a terminal, and as one line on a pipe."""
    for line in wrap_text(escape_control_chars(text), indent, err=err):
        print_line(" " * indent + line, style, err=err)


def wrap_text(escaped_text: str, indent: int, *, err: bool = False) -> list[str]:
    """Wrap text to the width left after `indent`. Never split a word, so hashes stay copyable."""
    width = max(min(get_terminal_width(), 100) - indent, 20)
    if len(escaped_text) <= width or not is_terminal(err=err):
        return [escaped_text]
    from textwrap import wrap

    return wrap(escaped_text, width, break_long_words=False, break_on_hyphens=False)
