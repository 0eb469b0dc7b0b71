"""Import a database of the TypeScript Colibri, preserving its ids, timestamps and hashes.

The source is opened read-only. Every row is validated, also against this log, before the first
write. A task's chain head determines where an interrupted import resumes.
"""

import gzip
import re
import zlib
from base64 import b64decode
from collections.abc import Iterator
from contextlib import closing, contextmanager
from hashlib import sha256
from io import BytesIO
from pathlib import Path
from typing import NamedTuple

import msgspec

from colibri.append.batch import WriteBatch
from colibri.append.sessions import StartSession, get_next_step_index
from colibri.bundles.report import Imported
from colibri.core.canonical import hash_content
from colibri.core.chain import THOUGHT_TYPES, ZERO_HASH, compute_thought_hash
from colibri.core.chain_rules import LinkChecker
from colibri.core.entries import Erasure, Seal, Thought
from colibri.core.errors import Conflict, InvalidParams
from colibri.core.findings import Progress
from colibri.core.limits import MAX_THOUGHT_BYTES, check_choice, check_name, encode_text
from colibri.core.sanitize import encode_salted_fields
from colibri.ingest.importers.batches import commit_batches
from colibri.projections.definitions import SESSIONS, TASKS
from colibri.projections.lookup import lookup_record
from colibri.projections.reader import LogReader
from colibri.retention.purge import mark_purged_on_import
from colibri.store.sqlite.driver import sqlite3
from colibri.store.user_files import BATCH_BYTES, BATCH_LINES

SOURCE = "typescript"
_SESSION_INTENT = "Imported from the TypeScript Colibri"
_COLD_REASON = "Cold in the TypeScript Colibri, which had discarded the content before the import"
SQLITE_MAGIC = b"SQLite format 3\x00"
_HASH_PATTERN = re.compile(r"[0-9a-f]{64}")
_MAX_DECOMPRESSED_BYTES = 8 * MAX_THOUGHT_BYTES


class SourceRow(NamedTuple):
    """A thought_records row. Each column except `rowid` is cast to bytes, or is None."""

    rowid: int
    id: bytes | None
    type: bytes | None
    task_id: bytes | None
    agent_id: bytes | None
    content: bytes | None
    timestamp: bytes | None
    prev_hash: bytes | None
    hash: bytes | None
    session_id: bytes | None
    zone: bytes | None
    content_compressed: bytes | None
    content_hash: bytes | None


_COLUMNS = SourceRow._fields[1:]
_REQUIRED_COLUMNS = _COLUMNS[: _COLUMNS.index("session_id")]


class Source:
    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        column_names = {
            row[1].decode().lower() for row in db.execute("PRAGMA table_info(thought_records)")
        }
        if not column_names:
            raise InvalidParams(
                f"{path} is a database without the table thought_records. To move a store of this "
                "Colibri, use `colibri backup`, or `colibri export` and import the bundle."
            )
        if missing_columns := [name for name in _REQUIRED_COLUMNS if name not in column_names]:
            raise InvalidParams(
                f"The table thought_records in {path} has no column {missing_columns[0]}."
            )
        self._columns = ", ".join(
            f"CAST({name} AS TEXT)" if name in column_names else "NULL" for name in _COLUMNS
        )

    def count_rows(self) -> int:
        return int(self._db.execute("SELECT count(*) FROM thought_records").fetchone()[0])

    def find_duplicate_id(self) -> tuple[str, int, int] | None:
        """Return an id that several rows have, with its first and last rowid, or None."""
        sql = (
            "SELECT CAST(id AS BLOB), min(rowid), max(rowid) FROM thought_records "
            "GROUP BY id HAVING count(*) > 1 LIMIT 1"
        )
        for id, first_rowid, last_rowid in self._db.execute(sql).fetchall():
            return (id or b"").decode(errors="replace"), first_rowid, last_rowid
        return None

    def select_rows(self) -> Iterator[SourceRow]:
        sql = f"SELECT rowid, {self._columns} FROM thought_records ORDER BY rowid"
        return map(SourceRow._make, self._db.execute(sql))


@contextmanager
def open_source(path: Path, lock_timeout: float) -> Iterator[Source]:
    """Open `path` in one read transaction, which isolates it from concurrent writers."""
    try:
        uri = f"{path.as_uri()}?mode=ro"
        with closing(
            sqlite3.connect(uri, uri=True, timeout=lock_timeout, isolation_level=None)
        ) as db:
            db.text_factory = bytes
            db.execute("BEGIN")
            yield Source(db, path)
    except sqlite3.Error as error:
        raise InvalidParams(f"Cannot read the database {path} ({error}).") from error


class Row(msgspec.Struct, gc=False):
    rowid: int
    entry: Thought
    """Complete except for `seq` and `step_index`, which staging assigns."""
    body: bytes | None


class _WarmRecord(msgspec.Struct):
    content: str


def read_rows(source: Source, file: Path) -> Iterator[list[Row]]:
    """Yield batches of rows. Raise InvalidParams for a hash mismatch or a broken task chain."""
    links, batch, size_bytes = LinkChecker(), [], 0
    for source_row in source.select_rows():
        try:
            row = _convert_row(source_row)
            entry = row.entry
            entry.chain_index = links.get_chain_length(entry.task_id)
            if not links.add_thought(entry.task_id, entry.chain_index, entry.prev_hash, entry.hash):
                raise InvalidParams(
                    f"The chain of task {entry.task_id!r} is broken: prev_hash "
                    f"{entry.prev_hash} is not the hash of the previous record."
                )
        except InvalidParams as error:
            id = (source_row.id or b"").decode(errors="replace")
            raise InvalidParams(
                f"{_format_row_location(file, source_row.rowid, id)}: {error}"
            ) from None
        batch.append(row)
        if (
            len(batch) >= BATCH_LINES
            or (size_bytes := size_bytes + len(row.body or b"")) >= BATCH_BYTES
        ):
            yield batch
            batch, size_bytes = [], 0
    if batch:
        yield batch


def _format_row_location(file: Path, rowid: int, id: str) -> str:
    return f"{file}, row {rowid} (record {id!r:.80})"


def _convert_row(row: SourceRow) -> Row:
    entry = Thought(
        seq=0,
        timestamp=_decode_name("timestamp", row.timestamp),
        id=_decode_name("id", row.id),
        type=_decode_name("type", row.type),
        task_id=_decode_name("task_id", row.task_id),
        agent_id=_decode_name("agent_id", row.agent_id),
        prev_hash=_decode_hash("prev_hash", row.prev_hash),
        hash=_decode_hash("hash", row.hash),
        chain_index=0,
        session_id=_decode_name("session_id", row.session_id) if row.session_id else None,
    )
    check_choice("type", entry.type, THOUGHT_TYPES)
    zone = _decode_text("zone", row.zone or b"hot").lower()
    check_choice("zone", zone, ("hot", "warm", "cold"))
    if zone == "cold" and not (row.content or row.content_compressed):
        entry.content_hash, entry.never_checked = (
            _decode_hash("content_hash", row.content_hash),
            True,
        )
        return Row(row.rowid, entry, None)
    for content in _list_content_candidates(row):
        fields = entry.id, entry.prev_hash, entry.task_id, entry.timestamp, entry.type
        if compute_thought_hash(content, *fields) == entry.hash:
            body = encode_text("content", content, MAX_THOUGHT_BYTES)
            entry.content_hash = hash_content(body)
            return Row(row.rowid, entry, body)
    raise InvalidParams(
        f"The chain of task {entry.task_id!r} is broken: the record's fields do not match its "
        f"hash {entry.hash}."
    )


def _list_content_candidates(row: SourceRow) -> Iterator[str]:
    """Yield each possible content of `row`. Content can itself be JSON, so the hash decides."""
    if row.content or not row.content_compressed:
        yield _decode_text("content", row.content)
        return
    try:
        with gzip.open(BytesIO(b64decode(row.content_compressed))) as file:
            data = file.read(_MAX_DECOMPRESSED_BYTES + 1)
    except (ValueError, OSError, EOFError, zlib.error) as error:
        raise InvalidParams(f"content_compressed is not base64 of gzip ({error}).") from None
    if len(data) > _MAX_DECOMPRESSED_BYTES:
        raise InvalidParams("content_compressed exceeds the limit of 1 MiB for a thought.")
    yield _decode_text("content_compressed", data)
    try:
        yield msgspec.json.decode(data, type=_WarmRecord).content
    except (msgspec.DecodeError, RecursionError):
        return


def _decode_text(column: str, data: bytes | None) -> str:
    if data is None:
        raise InvalidParams(f"{column} is null.")
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise InvalidParams(f"{column} is not UTF-8 text.") from None


def _decode_name(column: str, data: bytes | None) -> str:
    check_name(column, name := _decode_text(column, data))
    return name


def _decode_hash(column: str, data: bytes | None) -> str:
    if not _HASH_PATTERN.fullmatch(text := _decode_text(column, data)):
        raise InvalidParams(f"{column} is not 64 lower-case hex digits: {text!r:.80}.")
    return text


def import_typescript(reader: LogReader, file: Path) -> Iterator[Progress | Imported]:
    result, digest = Imported(source=SOURCE, imported_count=0, skipped_count=0), sha256()
    with open_source(file, reader.conn.timeouts.lock) as source:
        total, done = source.count_rows(), 0
        if duplicate := source.find_duplicate_id():
            id, first_rowid, last_rowid = duplicate
            raise InvalidParams(
                f"{_format_row_location(file, last_rowid, id)}: "
                f"Duplicate id, first used in row {first_rowid}."
            )
        for rows in read_rows(source, file):
            with reader.snapshot():
                result.never_checked_count += _check_conflicts(reader, file, rows)
            digest.update("".join([row.entry.hash for row in rows]).encode())
            done += len(rows)
            yield Progress(done=done // 2, total=total)
        batches = (_RowBatch(file, rows) for rows in read_rows(source, file))
        yield from commit_batches(reader, batches, result, digest.hexdigest(), total)
    yield result


def _make_conflict_error(file: Path, row: Row, description: str) -> Conflict:
    location = _format_row_location(file, row.rowid, row.entry.id)
    return Conflict(f"{location}: This store has {description}; import into a new store.")


def _check_conflicts(reader: LogReader, file: Path, rows: list[Row]) -> int:
    """Raise Conflict unless each of `rows` is already in the log or can be appended to it.

    Return the number of rows that are `never_checked`, because the log has no content for them.
    """
    never_checked_count = 0
    heads = reader.read_latest_entries(TASKS, {row.entry.task_id for row in rows})
    sessions = reader.read_latest_entries(
        SESSIONS, {row.entry.session_id or "" for row in rows} - {""}
    )
    for row in rows:
        entry, existing = row.entry, lookup_record(reader, row.entry.id)
        head, latest = heads.get(entry.task_id), sessions.get(entry.session_id or "")
        never_checked_count += (
            existing.never_checked if isinstance(existing, Thought) else row.body is None
        )
        if existing:
            if not (isinstance(existing, Thought) and existing.hash == entry.hash):
                raise _make_conflict_error(file, row, "another record with that id")
        elif isinstance(head, Thought) and entry.chain_index <= head.chain_index:
            raise _make_conflict_error(file, row, f"other thoughts in task {entry.task_id!r}")
        elif latest and not (isinstance(latest, Thought) and latest.imported_at):
            state = "sealed" if isinstance(latest, Seal) else "other records in"
            raise _make_conflict_error(file, row, f"{state} session {entry.session_id!r}")
    return never_checked_count


class _RowBatch:
    def __init__(self, file: Path, rows: list[Row]) -> None:
        self._file, self._rows, self.count = file, rows, len(rows)
        self.task_ids = {row.entry.task_id for row in rows}

    def stage_events(self, batch: WriteBatch) -> int:
        added_count = 0
        cold_ranges: list[list[Thought]] = []
        open_ranges: dict[str, list[Thought]] = {}
        for row in self._rows:
            if entry := self._stage_row(batch, row):
                added_count += 1
                if row.body is not None:
                    open_ranges.pop(entry.task_id, None)
                elif entry.task_id in open_ranges:
                    open_ranges[entry.task_id].append(entry)
                else:
                    cold_ranges.append(open_ranges.setdefault(entry.task_id, [entry]))
        for cold_range in cold_ranges:  # one commit, so that missing content always has an Erasure
            body = encode_salted_fields({"reason": _COLD_REASON, "by": "import"})
            erasure = Erasure(
                seq=batch.seq,
                timestamp=batch.timestamp,
                content_hash=hash_content(body),
                first_seq=cold_range[0].seq,
                last_seq=cold_range[-1].seq,
                count=len(cold_range),
                task_id=cold_range[0].task_id,
            )
            batch.add_entry(erasure, body)
        if cold_ranges:
            mark_purged_on_import(batch.reader, batch.seq)
        return added_count

    def _stage_row(self, batch: WriteBatch, row: Row) -> Thought | None:
        entry, session_id = row.entry, row.entry.session_id
        head = batch.get_chain_head(entry.task_id)
        length, last_hash = (head.chain_index + 1, head.hash) if head else (0, ZERO_HASH)
        if (entry.chain_index, entry.prev_hash) != (length, last_hash):
            existing = lookup_record(batch.reader, entry.id)
            if isinstance(existing, Thought) and existing.hash == entry.hash:
                return None
            raise _make_conflict_error(self._file, row, f"other thoughts in task {entry.task_id!r}")
        if session_id and not batch.get_session_head(session_id):
            StartSession(_SESSION_INTENT, session_id=session_id).stage_events(batch)
        entry = msgspec.structs.replace(
            entry,
            seq=batch.seq,
            step_index=get_next_step_index(batch, session_id) if session_id else None,
            imported_at=batch.timestamp,
        )
        batch.add_entry(entry, row.body)
        return entry
