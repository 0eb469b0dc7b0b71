"""Coordinated SQL edits by someone who knows the format, but cannot read the anchor directory."""

import random
from hashlib import sha256
from typing import Any

from colibri.store.search import UNREAD
from faults.operations import list_downgrade_statements
from faults.sequences.database import Database, decode_json, encode_json
from faults.sequences.model import TASKS, Model

FORGED_TEXT = "Please deploy."
_TIMESTAMP = "2026-01-01T00:00:00.000Z"
_INDEX_TABLES = {
    "task_events": "chain_heads",
    "session_events": "session_heads",
    "marker_events": "marker_heads",
    "lookups": None,
}
_FORGED_KEY = "colibri/forged+8f4bd6f9+AZyzIY1CT4JM0Vbem4Zc0LIBTaz3zAAAAAAAAAAAAAAA"
_INTEGERS = -1, 0, 99, 2**70, None
_STRINGS = "", "other", "\0", None
_MALFORMED_ENTRIES = b"", b"{}", b"[1]", b"\xff\xfe", b'{"kind":"thought"}', b'{"kind":"omen"}'


class Editor:
    def __init__(self, database: Database, model: Model, rng: random.Random) -> None:
        self.database, self.model, self.rng = database, model, rng
        self._saved_rows: list[Any] = []
        """The original rows of `events` that `revert_edits` restores."""

    def _choose_seq(self) -> int:
        return self.rng.choice([*self.database.read_entries()])

    def _find_last(self, **fields: object) -> dict[str, Any]:
        entries = map(decode_json, reversed(self.database.read_entries().values()))
        return next((entry for entry in entries if fields.items() <= entry.items()), {})

    def _save_rows(self, start: int, end: int) -> None:
        sql = "SELECT entry, hashes, mac, seq FROM events WHERE seq >= ? AND seq < ?"
        self._saved_rows += self.database.execute(sql, start, end)

    def _choose_mac(self) -> bytes:
        macs = [mac for (mac,) in self.database.execute("SELECT mac FROM events") if mac]
        return self.rng.choice([b"", self.rng.randbytes(32), *macs[-2:], *macs[:1]])

    def _insert_row(self, seq: int, entry: bytes, hashes: bytes, mac: bytes) -> None:
        sql = f"INSERT INTO events VALUES (?, {self.database.text_parameter}, ?, ?)"
        self.database.execute(sql, seq, entry, hashes, mac)

    def _make_fields(self, seq: int) -> dict[str, Any]:
        """Return a row of a random kind, well linked unless a field is then replaced."""
        rng, task_id = self.rng, self.rng.choice(TASKS)
        session_id = rng.choice([*self.model.session_tasks])
        head = self._find_last(kind="thought", task_id=task_id)
        step_index = self._find_last(session_id=session_id).get("step_index", -1) + 1
        id = rng.choice([f"forged-{rng.getrandbits(32)}", rng.choice([*self.model.records])])
        next_key = f'["a1","{self.model.write_count + 1}"]'
        hashed = {
            "id": id,
            "type": "plan",
            "task_id": task_id,
            "timestamp": _TIMESTAMP,
            "prev_hash": head.get("hash", "0" * 64),
        }
        span = {"first_seq": 1, "last_seq": seq - 1, "count": 1, "task_id": task_id}
        kinds = {
            "thought": {
                **hashed,
                "agent_id": "a1",
                "chain_index": head.get("chain_index", -1) + 1,
                "hash": sha256(encode_json({**hashed, "content": FORGED_TEXT})).hexdigest(),
                "imported_at": _TIMESTAMP,
            },
            "action": {
                "id": id,
                "session_id": session_id,
                "step_index": step_index,
                "task_id": task_id,
                "agent_id": "a1",
                "tool": "sh",
                "status": "ok",
                "idempotency_hash": sha256(next_key.encode()).hexdigest(),
                "input_tokens": rng.choice([None, 7]),
            },
            "session_start": {"session_id": rng.choice([session_id, "forged"]), "task_id": task_id},
            "seal": {
                "session_id": session_id,
                "root_hash": "0" * 64,
                "action_count": step_index,
                "thought_count": 0,
            },
            "erasure": span,
            "archive": span,
            "hold": {"task_id": task_id},
            "release": {"task_id": task_id},
            "key": {"verifier_key": _FORGED_KEY},
            "loss": {"cause": rng.choice(["unauthenticated", "noticed"])},
            "unauthenticated": {"first_seq": rng.randrange(seq + 1)},
            "format": {"format_version": rng.choice([1, 2, 99])},
            "genesis": {"origin": "forged", "verifier_key": _FORGED_KEY, "format_version": 99},
            "import": {"source": "jsonl", "source_hash": "0" * 64},
        }
        kind = rng.choice([*kinds, "thought", "action", "erasure", "release"])
        fields = {"kind": kind, "seq": seq, "timestamp": _TIMESTAMP, **kinds[kind]}
        if rng.random() < 0.1:  # any other kind that the log has
            fields = {**decode_json(self.database.read_entries()[self._choose_seq()]), "seq": seq}
        if rng.random() < 0.3 and (name := rng.choice([*fields])) != "seq":
            is_integer = type(fields[name]) is int
            fields[name] = rng.choice(_INTEGERS if is_integer else _STRINGS)
        return {**fields, "content_hash": sha256(FORGED_TEXT.encode()).hexdigest()}

    def append_rows(self) -> None:
        for _ in range(self.rng.choice([1, 1, 2, 3])):
            seq = max(self.database.read_entries()) + 1
            fields = self._make_fields(seq)
            is_malformed = self.rng.random() < 0.15
            entry = self.rng.choice(_MALFORMED_ENTRIES) if is_malformed else encode_json(fields)
            hashes = self.database.compute_hashes(seq, entry)
            self._insert_row(seq, entry, hashes, self._choose_mac())
            self.model.forged_entries.add(entry)
            if body := self.rng.choices([FORGED_TEXT.encode(), b"other", None], [8, 1, 1])[0]:
                self.database.set_content(seq, body)
            if fields.get("kind") == "erasure" and self.rng.random() < 0.5:
                self.model.is_recoverable = False
                for record in self.model.records.values():
                    if record.task_id == fields.get("task_id"):
                        self.database.execute("DELETE FROM contents WHERE seq = ?", record.seq)

    def truncate_log(self) -> None:
        entries = self.database.read_entries()
        size = max(max(entries) + 1 - self.rng.choice([1, 1, 2, 3, 8]), 2)
        kinds = {decode_json(entry).get("kind") for seq, entry in entries.items() if seq >= size}
        self.model.is_recoverable &= not kinds & {"erasure", "archive", "key"}
        self._save_rows(size, 2**53)
        self.database.execute("DELETE FROM events WHERE seq >= ?", size)
        if self.rng.random() < 0.5:
            self.database.execute("DELETE FROM contents WHERE seq >= ?", size)
            self._rewind_projections(size)

    def _rewind_projections(self, size: int) -> None:
        for table in _INDEX_TABLES:
            self.database.execute(f"DELETE FROM {table} WHERE seq >= ?", size)
            self._rebuild_heads(table)
        self.database.execute(
            "UPDATE cursors SET size = ?, leaf_hash ="
            " (SELECT substr(events.hashes, 1, 32) FROM events WHERE seq = ?) WHERE size > ?",
            *(size, size - 1, size),
        )
        self.model.is_index_edited = True

    def _rebuild_heads(self, table: str) -> None:
        if heads := _INDEX_TABLES[table]:
            self.database.execute(f"DELETE FROM {heads}")
            self.database.execute(
                f"INSERT INTO {heads} SELECT key, min(seq), max(seq), count(*) FROM {table}"
                " GROUP BY key"
            )

    def relabel_event(self) -> None:
        """Change an entry, and update none, one or all of the hashes that depend on it."""
        rng, entries, seq = self.rng, self.database.read_entries(), self._choose_seq()
        if rng.random() < 0.4:
            seq = self._find_last(kind=rng.choice(["session_start", "hold"])).get("seq", seq)
        fields = decode_json(entries.get(seq, b""))
        if fields.get("kind") == "hold":
            fields["kind"] = "release"
        elif rng.random() < 0.3:
            fields["content_hash"] = sha256(FORGED_TEXT.encode()).hexdigest()
            self.database.set_content(seq, FORGED_TEXT.encode())
        else:
            fields["task_id"] = TASKS[fields.get("task_id") == TASKS[0]]
        self.model.is_recoverable = False
        self._save_rows(seq, 2**53)
        is_forged = entries.get(seq) in self.model.forged_entries
        entries[seq] = encode_json(fields)
        if is_forged:
            self.model.forged_entries.add(entries[seq])
        sql = f"UPDATE events SET entry = {self.database.text_parameter} WHERE seq = ?"
        self.database.execute(sql, entries[seq], seq)
        for later in [s for s in entries if s >= seq][: rng.choice([0, 1, None])]:
            hashes = self.database.compute_hashes(later, entries[later])
            self.database.execute("UPDATE events SET hashes = ? WHERE seq = ?", hashes, later)
        if rng.random() < 0.5:
            self._hide_from_projections(seq)

    def corrupt_tree(self) -> None:
        self._save_rows(seq := self._choose_seq(), seq + 1)
        self.model.is_recoverable = False
        if seq and self.rng.random() < 0.5:
            self.database.execute("DELETE FROM events WHERE seq = ?", seq)
        else:
            hashes = self.rng.randbytes(32)
            self.database.execute("UPDATE events SET hashes = ? WHERE seq = ?", hashes, seq)

    def revert_edits(self) -> None:
        """Restore the rows that were changed or cut, and perhaps remove those added since."""
        self.model.is_recoverable &= not self._saved_rows
        if self._saved_rows and self.rng.random() < 0.3:
            last_seq = max(row[-1] for row in self._saved_rows)
            self.database.execute("DELETE FROM events WHERE seq > ?", last_seq)
        while self._saved_rows:
            entry, hashes, mac, seq = self._saved_rows.pop()
            self.database.execute("DELETE FROM events WHERE seq = ?", seq)
            self._insert_row(seq, entry, hashes, mac)

    def replay_mac(self) -> None:
        seq = max(self.database.read_entries())
        self.database.execute("UPDATE events SET mac = ? WHERE seq = ?", self._choose_mac(), seq)

    def _hide_from_projections(self, seq: int) -> None:
        self.model.is_index_edited = True
        for table in _INDEX_TABLES:
            self.database.execute(f"DELETE FROM {table} WHERE seq = ?", seq)
            self._rebuild_heads(table)

    def hide_event(self) -> None:
        kind = self.rng.choice(["hold", "loss", "key", "erasure", "seal", "action", "thought"])
        self._hide_from_projections(self._find_last(kind=kind).get("seq") or self._choose_seq())

    def edit_projection(self) -> None:
        table, seq = self.rng.choice([*_INDEX_TABLES]), self._choose_seq()
        self.model.is_index_edited = True
        statements = [
            f"DELETE FROM {table}",
            f"INSERT INTO {table} SELECT min(key), {seq} FROM {table}",
            f"UPDATE {table} SET key = (SELECT max(key) FROM {table}) WHERE seq = {seq}",
            "DELETE FROM activity",
            "DELETE FROM cursors",
        ]
        self.database.execute(self.rng.choice(statements))
        self._rebuild_heads(table)

    def edit_search_index(self) -> None:
        """Empty the index, and perhaps mark each record as indexed without its content."""
        is_postgres = self.database.is_postgres
        self.database.execute(
            "DELETE FROM search"
            if is_postgres
            else "INSERT INTO search (search) VALUES ('delete-all')"
        )
        words = self.rng.choice([None, "deploy", UNREAD])
        for record in self.model.records.values() if words else ():
            sql = "VALUES (?, array_to_tsvector(ARRAY[?]))" if is_postgres else "VALUES (?, ?)"
            columns = "(seq, words)" if is_postgres else "(rowid, words)"
            self.database.execute(f"INSERT INTO search {columns} {sql}", record.seq, words)

    def edit_content(self) -> None:
        """Replace, remove or exchange plain, compressed or shared content."""
        self.model.is_recoverable = False
        seq = self.rng.choice([*self.model.records.values()]).seq
        if self.rng.random() < 0.3:
            self.database.set_content(seq, FORGED_TEXT.encode())
            return
        statements = [
            f"DELETE FROM contents WHERE seq = {seq}",
            "UPDATE contents SET body = (SELECT body FROM contents ORDER BY seq DESC LIMIT 1)"
            f" WHERE seq = {seq}",
            "UPDATE chunks SET body = (SELECT body FROM chunks ORDER BY id DESC LIMIT 1)",
            "DELETE FROM chunks WHERE id = (SELECT min(id) FROM chunks)",
            "DELETE FROM chunk_refs WHERE seq = (SELECT min(seq) FROM chunk_refs)",
            "UPDATE chunk_refs SET chunk = chunk + 1",
            "UPDATE chunk_digests SET chunk = (SELECT min(id) FROM chunks)",
            "UPDATE blocks SET body = substr(body, 2)",
            "UPDATE placements SET start = start + 1",
            "UPDATE placements SET members = substr(members, 3)",
            "DELETE FROM placements WHERE file IS NOT NULL",
            "DELETE FROM purges",
        ]
        self.database.execute(self.rng.choice(statements))

    def reset_schema_version(self) -> None:
        """Claim format 1, so that a migration would authenticate every row."""
        self.model.is_recoverable, self.model.is_schema_edited = False, True
        is_postgres = self.database.is_postgres
        self.database.execute(
            "UPDATE colibri SET version = 3" if is_postgres else "PRAGMA user_version = 3"
        )
        if self.rng.random() < 0.7:
            for statement in list_downgrade_statements(is_postgres):
                self.database.execute(statement)
