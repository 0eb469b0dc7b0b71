"""Maintain the search index: add records and remove erased ones.

Appends never wait for indexing. Search scans the records past the index cursor directly.
The indexer attests the bytes of each segment, so that a check need not tokenize its records again.
"""

import logging
from bisect import bisect_left
from collections.abc import Container, Iterator
from functools import partial
from hashlib import sha256
from typing import NamedTuple

from colibri.core.coverage import find_covering_spans
from colibri.core.entries import Erasure, Record
from colibri.core.errors import DamagedStore
from colibri.core.findings import Progress
from colibri.projections.attestations import (
    Attestation,
    are_entries_in_tree,
    is_range_in_tree,
    read_attestation,
    write_attestation,
)
from colibri.projections.contents import ERASED, load_contents, load_coverage
from colibri.projections.definitions import check_kinds, decode_rows
from colibri.projections.path_tokens import get_path_tokens
from colibri.projections.reader import MAX_SEQ, LogReader
from colibri.projections.search_tokens import (
    PURGED_CURSOR,
    SEARCH_CURSOR,
    extract_searchable_text,
    get_record_tokens,
)
from colibri.projections.workers import CHUNK_EVENTS, compute_chunk_size, run_jobs, split_range
from colibri.store import events, schema, tables
from colibri.store.backends import open_search_index
from colibri.store.connection import yield_write_lock
from colibri.store.search import Document, Segment

logger = logging.getLogger("colibri.projections")

_MAX_TSVECTOR_BYTES = 1_000_000
"""A PostgreSQL `tsvector` holds under 1 MiB of words."""
_ATTESTATION_PREFIX = "digest of search "
_MAX_TRANSACTION_CHARS = 1 << 20


class DocumentBatch(NamedTuple):
    end: int
    erasure_count: int
    documents: list[Document]
    """The documents of the unerased records."""
    is_authentic: bool
    """Whether the documents derive from the entries and content that a commit's MAC covers."""


def _read_cursor(reader: LogReader, name: str) -> int | None:
    """Return the cursor `name`, or None if it is missing or from another history."""
    _, _, size, leaf = tables.read_position(reader.conn, name)
    if type(size) is not int or size < 0:
        return None
    return size if size == 0 or events.read_leaf(reader.conn, size - 1) == leaf else None


def _write_cursor(reader: LogReader, name: str, size: int) -> None:
    leaf = events.read_leaf(reader.conn, size - 1) if size else None
    tables.write_cursor(reader.conn, name, size, leaf or b"")


def read_indexed_size(reader: LogReader) -> int:
    """Return the number of indexed events. Call inside a snapshot."""
    if not schema.has_mac_column(reader.conn):
        return 0  # format 1 has another tokenizer, so its index is not used
    return _read_cursor(reader, SEARCH_CURSOR) or 0


def clear_index(reader: LogReader) -> None:
    """Empty the index and reset its cursors. Call inside a transaction."""
    open_search_index(reader.conn).clear_index()
    reader.conn.query("DELETE FROM cursors WHERE name LIKE ?", [f"{_ATTESTATION_PREFIX}%"])
    _write_cursor(reader, SEARCH_CURSOR, 0)
    _write_cursor(reader, PURGED_CURSOR, events.read_size(reader.conn))


def update_index(reader: LogReader, until: int = MAX_SEQ) -> Iterator[Progress]:
    """Index the existing events below `until`. Several processes may do so concurrently."""
    while True:
        with reader.snapshot():
            start, end = _read_cursor(reader, SEARCH_CURSOR), min(reader.size, until)
            chunk_size = compute_chunk_size(reader)
        if start is None:
            with reader.conn.transaction():
                if _read_cursor(reader, SEARCH_CURSOR) is None:
                    clear_index(reader)
            continue
        until = end
        if start >= end:
            return
        jobs = (
            partial(read_documents, *chunk) for chunk in split_range(reader, start, end, chunk_size)
        )
        for batch in run_jobs(reader, jobs, (end - start) // chunk_size):
            if not _save_documents(reader, start, batch):
                break
            start = batch.end
            yield Progress(done=start, total=end)
        if start >= end:
            return


def read_documents(
    start: int, end: int, reader: LogReader, unread_seqs: Container[int] = ()
) -> DocumentBatch:
    """Tokenize the records in [start, end). The content of `unread_seqs` counts as unreadable."""
    with reader.snapshot():
        rows = events.read_range(reader.conn, start, end)
        entries = decode_rows(rows)
        check_kinds(reader.conn, rows, entries)
        records = [entry for entry in entries if isinstance(entry, Record)]
        is_authentic = end <= reader.trusted.size and is_range_in_tree(reader, start, end, rows)
        documents, erased = [], []
        for record, state, body in load_contents(reader, records):
            if state == ERASED:
                erased.append(record)
                continue
            body = None if record.seq in unread_seqs else body
            is_authentic &= body is None or sha256(body).hexdigest() == record.content_hash
            tokens = _join_tokens(record, body)
            if reader.store.postgres and len(tokens.encode()) >= _MAX_TSVECTOR_BYTES:
                tokens = _join_tokens(record, None)  # search scans a record without content tokens
            documents.append((record.seq, tokens))
        erasures = reader.read_control_events(Erasure)
        if erased and is_authentic:
            span_seqs = find_covering_spans(erasures, erased)
            applied_seqs = set(span_seqs.values())
            is_authentic = len(span_seqs) == len(erased) and are_entries_in_tree(
                reader, [span for span in erasures if span.seq in applied_seqs]
            )
        return DocumentBatch(end, len(erasures), documents, is_authentic)


def _join_tokens(record: Record, body: bytes | None) -> str:
    text = None if body is None else extract_searchable_text(record, body)
    return " ".join((*get_record_tokens(record, text), *get_path_tokens(record, body)))


def _save_documents(reader: LogReader, start: int, batch: DocumentBatch) -> bool:
    """Index `batch`. Return False if the cursor or erasure count changed since the read."""
    for stop, documents in _split_batches(batch.documents, batch.end):
        with reader.conn.transaction():
            reader.refresh()
            if (
                _read_cursor(reader, SEARCH_CURSOR) != start
                or len(reader.read_control_events(Erasure)) != batch.erasure_count
            ):
                return False
            _extend_index(reader, start, stop, documents, batch.is_authentic)
            _write_cursor(reader, SEARCH_CURSOR, stop)
        start = stop
        yield_write_lock()
    return True


def _extend_index(
    reader: LogReader, start: int, end: int, documents: list[Document], is_authentic: bool
) -> None:
    """Add the `documents` of [start, end), and attest each segment that was correct before."""
    index = open_search_index(reader.conn)
    if start == 0:
        index.clear_index()
    last, _, _ = index.list_segments(0, max(start, 1))[-1]
    is_last_valid = start == 0 or is_attested(reader, last, start)
    # Only the segments that `add_documents` creates are known to have been empty.
    stale_firsts = {first for _, first, _ in index.list_segments()} - {last.first_seq}
    index.add_documents(documents)
    for segment, first, stop in index.list_segments(last.first_seq, end):
        is_valid = is_last_valid if first == last.first_seq else first not in stale_firsts
        attestation = describe_segment(reader, segment, stop) if is_valid and is_authentic else None
        write_attestation(reader, get_attestation_name(segment), attestation)


def get_attestation_name(segment: Segment) -> str:
    return f"{_ATTESTATION_PREFIX}{segment.first_seq}"


def describe_segment(reader: LogReader, segment: Segment, end: int) -> Attestation | None:
    """A later erasure changes the result, since the attested bytes still hold its words."""
    if (digest := segment.compute_digest()) is None:
        return None
    erasures = reader.read_control_events(Erasure)
    count = sum(span.first_seq < end and span.last_seq >= segment.first_seq for span in erasures)
    return Attestation(end, digest + count.to_bytes(8))


def is_attested(reader: LogReader, segment: Segment, end: int) -> bool:
    """Return whether `segment` is unchanged since it was indexed up to `end`."""
    attestation = read_attestation(reader, get_attestation_name(segment))
    return attestation is not None and attestation == describe_segment(reader, segment, end)


def _split_batches(documents: list[Document], end: int) -> Iterator[tuple[int, list[Document]]]:
    """Yield (next cursor, documents) for one short transaction at a time."""
    first = chars = 0
    for index, (seq, tokens) in enumerate(documents[:-1], 1):
        if (chars := chars + len(tokens)) >= _MAX_TRANSACTION_CHARS:
            yield seq + 1, documents[first:index]
            first, chars = index, 0
    yield end, documents[first:]


def _list_pending_erasures(reader: LogReader) -> list[Erasure]:
    purged = _read_cursor(reader, PURGED_CURSOR) or 0
    return [erasure for erasure in reader.read_control_events(Erasure) if erasure.seq >= purged]


def is_erasure_pending(reader: LogReader) -> bool:
    """Return whether the index may hold tokens of erased records. Call inside a snapshot."""
    return bool(_list_pending_erasures(reader))


def purge_erased_documents(reader: LogReader) -> Iterator[Progress]:
    """Remove the tokens of every erased record from the index, without reading its content."""
    with reader.snapshot():
        if not is_erasure_pending(reader):
            return
    conn, index = reader.conn, open_search_index(reader.conn)
    with conn.lock_job("replay"):
        with reader.snapshot():
            size, indexed_size = reader.size, _read_cursor(reader, SEARCH_CURSOR)
            seqs = list_erased_seqs(reader, indexed_size or 0)
        is_purged = indexed_size is not None
        with conn.transaction():  # a digest must not confirm the erased words
            for segment, low, high in index.list_segments():
                if bisect_left(seqs, low) < bisect_left(seqs, high):
                    write_attestation(reader, get_attestation_name(segment), None)
        try:
            for _ in index.remove_documents(seqs):
                yield Progress(done=0, total=len(seqs))
                yield_write_lock()
        except DamagedStore as error:
            logger.info("Rebuilding the corrupt search index: %s", error)
            is_purged = False
        with conn.transaction():
            if is_purged:
                _write_cursor(reader, PURGED_CURSOR, size)
            else:
                clear_index(reader)
    if not is_purged:
        yield from update_index(reader, indexed_size or 0)


def estimate_purge_bytes(reader: LogReader, start: int, end: int) -> int:
    """Return the temporary disk space that removing records in [start, end) needs at most."""
    try:
        # A segment is copied twice in one transaction, through the write-ahead log.
        return 4 * open_search_index(reader.conn).measure_largest_segment(start, end)
    except DamagedStore as error:  # `purge_erased_documents` rebuilds it
        logger.debug("Cannot measure the search index: %s", error)
        return 0


def list_erased_seqs(reader: LogReader, end: int) -> list[int]:
    erased, seqs, done = load_coverage(reader, Erasure), [], 0
    for first, last in sorted(
        (span.first_seq, span.last_seq) for span in _list_pending_erasures(reader)
    ):
        for chunk in split_range(reader, max(first, done), min(last + 1, end), CHUNK_EVENTS):
            entries = decode_rows(events.read_range(reader.conn, *chunk))
            seqs += [e.seq for e in entries if isinstance(e, Record) and erased.covers_entry(e)]
        done = max(done, last + 1)
    return seqs
