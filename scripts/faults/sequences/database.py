"""SQL access to a store of either backend, with a Merkle tree that shares no code with Colibri."""

import json
from contextlib import ExitStack
from hashlib import sha256
from typing import Any

import psycopg

from colibri.store.sqlite.driver import sqlite3
from tests.support.postgres import is_postgres
from tests.support.stores import connect_database

SQL_ERRORS = sqlite3.Error, psycopg.Error


class Database:
    def __init__(self, address: str, stack: ExitStack) -> None:
        """Connect until `stack` closes, with the append-only triggers out of the way."""
        self.is_postgres = is_postgres(address)
        self.text_parameter = "?" if self.is_postgres else "CAST(? AS TEXT)"
        self._conn = stack.enter_context(connect_database(address))
        if self.is_postgres:
            self.execute("SET session_replication_role = replica")
        else:
            self._conn.text_factory = bytes
            self.execute("PRAGMA synchronous=OFF")
            for name in "update", "delete":
                self.execute(f"DROP TRIGGER IF EXISTS events_no_{name}")

    def execute(self, sql: str, *parameters: object) -> list[Any]:
        sql = sql.replace("?", "%s") if self.is_postgres else sql
        cursor = self._conn.execute(sql, parameters)
        return cursor.fetchall() if cursor.description else []

    def read_entries(self) -> dict[int, bytes]:
        return dict(self.execute("SELECT seq, entry FROM events ORDER BY seq"))

    def compute_hashes(self, seq: int, entry: bytes) -> bytes:
        """Return the leaf hash of `entry` at `seq`, and each node that it completes."""
        stored = dict(self.execute("SELECT seq, hashes FROM events"))
        nodes = [sha256(b"\0" + entry).digest()]
        while seq >> (level := len(nodes) - 1) & 1:
            left = stored.get(seq - (1 << level), b"")[32 * level : 32 * level + 32]
            nodes.append(sha256(b"\1" + left + nodes[-1]).digest())
        return b"".join(nodes)

    def set_content(self, seq: int, body: bytes) -> None:
        self.execute("DELETE FROM contents WHERE seq = ?", seq)
        self.execute(f"INSERT INTO contents VALUES (?, {self.text_parameter})", seq, body)


def encode_json(fields: dict[str, Any]) -> bytes:
    fields = {name: value for name, value in fields.items() if value is not None}
    return json.dumps(fields, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode()


def decode_json(entry: bytes) -> dict[str, Any]:
    """Return the fields of `entry`, or no fields if it is malformed."""
    try:
        fields = json.loads(entry)
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}
