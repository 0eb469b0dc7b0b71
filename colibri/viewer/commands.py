"""Commands that a page displays, with the options required to run them unmodified."""

import re
import shlex

from markupsafe import Markup

from colibri.api.browsing import StoreLocation
from colibri.viewer.formatting import escape_invisible

_CODE_SPAN = re.compile(r"`([\w -]+)`")
_STORE_COMMAND = re.compile(
    r"colibri (acknowledge|checkpoint|doctor|export|hold|install|record|replay|retain|search"
    r"|sessions|tasks|verify|view|why)( |\Z)"
)


def format_command(location: StoreLocation, command: str) -> str:
    """Return `command` with the store's `--db` and anchor directory, if it opens a store."""
    if not (location.db and _STORE_COMMAND.match(command)):
        return command
    command = f"{command} --db {quote_for_shell(location.db)}"
    if location.anchor_dir:
        return f"COLIBRI_ANCHOR_DIR={quote_for_shell(location.anchor_dir)} {command}"
    return command


def format_message(location: StoreLocation, text: str) -> Markup:
    """Escape the Colibri message `text`, and render its backtick spans as code."""
    parts = _CODE_SPAN.split(escape_invisible(text))
    return Markup().join(
        Markup("<code>{}</code>").format(format_command(location, part)) if index % 2 else part
        for index, part in enumerate(parts)
    )


def quote_for_shell(text: str) -> str:
    """Quote `text` as one POSIX shell word. Unprintable text is escaped so it can be copied."""
    if text.isprintable():
        return shlex.quote(text)
    escaped = (
        chr(byte) if 0x20 <= byte < 0x7F and byte not in b"'\\!" else f"\\{byte:03o}"
        for byte in text.encode()
    )
    return f"$'{''.join(escaped)}'"
