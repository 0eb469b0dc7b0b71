"""Direct SQL tampering, which the demo applies to copies of a store to show its detection."""

from contextlib import closing
from pathlib import Path

from colibri.store.sqlite.driver import sqlite3


def rewrite_content(db: Path, seq: int, text: str) -> None:
    with closing(sqlite3.connect(db)) as conn, conn:
        conn.execute("UPDATE contents SET body = ? WHERE seq = ?", (text, seq))


def truncate_log(db: Path, seq: int) -> None:
    """Delete event `seq` and all later events, with their content."""
    with closing(sqlite3.connect(db)) as conn, conn:
        conn.execute("DROP TRIGGER events_no_delete")
        conn.execute("DELETE FROM events WHERE seq >= ?", (seq,))
        conn.execute("DELETE FROM contents WHERE seq >= ?", (seq,))
