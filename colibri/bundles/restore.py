"""Restoring a store from a whole-store bundle, with identical events and root.

The bundle is verified before the store is opened. The schema and all events are then written in
one transaction, so a crash leaves an empty database, which is not a store.
"""

from collections.abc import Generator, Iterator
from contextlib import closing
from hashlib import sha256
from itertools import groupby
from pathlib import Path

from colibri.append.appender import Appender
from colibri.append.writer import MAX_PROJECTION_LAG
from colibri.bundles.check import BundleCheck, is_bundle
from colibri.bundles.format import BundleLine, decode_line, list_gap_nodes, parse_hashes
from colibri.bundles.proofs import TrustRoot
from colibri.bundles.report import BundleReport, Imported, NotVerified
from colibri.checkpoints.lifecycle import find_commit_key, has_foreign_anchor, import_checkpoint
from colibri.core.authentication import CommitKey
from colibri.core.entries import FORMAT_VERSION, Format, Genesis, decode_entry
from colibri.core.errors import Conflict, InvalidParams
from colibri.core.findings import Progress
from colibri.core.tree import HASH_SIZE, append_node, get_last_leaf_index
from colibri.projections.definitions import CURSOR, ProjectionDelta
from colibri.projections.reader import LogReader
from colibri.retention.purge import mark_purged_on_restore
from colibri.store import events, schema, tables
from colibri.store.backends import connect
from colibri.store.connection import Connection
from colibri.store.files import FilePath
from colibri.store.location import Store
from colibri.store.user_files import (
    check_outside_store,
    get_size_bytes,
    read_lines,
    resolve_input_file,
)


def restore_bundle(
    path: FilePath, store: Store, trust_root: TrustRoot
) -> Generator[Progress | Imported, None, None]:
    check_outside_store(file := resolve_input_file(path), store)
    if not is_bundle(file):
        raise InvalidParams(f"{file} is not a bundle; --key applies only to bundles.")
    check = BundleCheck(file, trust_root)
    report = yield from verify_before_loading(check)
    _check_restorable(report, file, store)
    size = report.event_count
    with closing(connect(store, write=True, create=True)) as conn:
        is_new = schema.read_supported_version(conn) == 0
        if is_new:
            with conn.transaction():
                if is_new := schema.apply_migrations(conn) == 0:
                    key = find_commit_key(store, trust_root.key)
                    yield from load_events(conn, file, check.digest.digest(), report, key)
                    mark_purged_on_restore(LogReader(conn))
        reader = LogReader(conn)
        with reader.snapshot():
            root = events.read_roots(conn, [(0, min(size, reader.size))])[0].hex()
        if root != report.root_hash:
            raise Conflict(
                f"There is another store at {store}, and a bundle cannot be merged into it; "
                "pass a new path as --db."
            )
        message = import_checkpoint(reader, report.checkpoint, report.size)
    yield Imported(
        source="bundle",
        imported_count=size * is_new,
        skipped_count=size * (not is_new),
        never_checked_count=report.never_checked_count,
        root_hash=root,
        message=message,
    )


def verify_before_loading(check: BundleCheck) -> Generator[Progress, None, BundleReport]:
    """Yield the first half of the progress; `load_events` yields the second."""
    for update in check.run():
        if isinstance(update, BundleReport):
            report = update
        else:
            yield Progress(done=update.done // 2, total=update.total)
    return report


def _check_restorable(report: BundleReport, file: Path, store: Store) -> None:
    if not report.valid:
        message = f"{file} failed verification, so nothing was imported."
        raise NotVerified(message, report.findings, report.finding_count)
    if not (report.scope and report.scope.is_whole_store) or report.withheld_count:
        raise InvalidParams(
            f"{file} omits events or content, so it cannot be restored; export a bundle "
            "without --task, --session, --since, --until, --no-content or --withhold."
        )
    if has_foreign_anchor(store, report.origin):
        raise Conflict(
            f"{store.anchor_dir} is the anchor directory of another store; pass a new path as "
            "--db, and check that COLIBRI_ANCHOR_DIR does not point to another store's."
        )


def load_events(
    conn: Connection,
    file: Path,
    verified_digest: bytes,
    report: BundleReport,
    key: CommitKey | None,
) -> Iterator[Progress]:
    """Insert the events. In format 2, the last one gets a MAC if the anchor has the log's `key`."""
    ranges = tuple((n.first_seq, n.seq) for n in report.notices if n.first_seq is not None)
    has_current_format = False
    digest, total, size = sha256(), get_size_bytes(file), 0
    appender = Appender(conn)
    delta, saved_size = ProjectionDelta(), 0
    for batch, done in read_lines(file):
        lines = []
        for _, data in batch:
            if (line := decode_line(data)).statement is None:
                digest.update(data + b"\n")
                if line.colibri_bundle is None and (line.entry_bytes, line.proof) != (None, None):
                    lines.append(line)
        for is_gap, group in groupby(lines, key=lambda line: line.entry_bytes is None):
            if is_gap:
                for line in group:
                    size = _insert_placeholders(conn, size, line)
                continue
            run = list(enumerate(group, size))
            entries = [line.entry_bytes or b"" for _, line in run]
            bodies = [(seq, line.content.encode()) for seq, line in run if line.content is not None]
            seqs = range(size, size + len(entries))
            decoded = [*map(decode_entry, seqs, entries)]
            has_current_format = has_current_format or any(
                isinstance(entry, Genesis | Format) and entry.format_version == FORMAT_VERSION
                for entry in decoded
            )
            needs_mac = has_current_format and seqs.stop == report.event_count
            appender.append_encoded(size, entries, bodies, key if needs_mac else None, ranges)
            delta.add_entries(decoded)
            size = seqs.stop
        if size - saved_size >= MAX_PROJECTION_LAG:
            delta.save_to_tables(conn)
            delta, saved_size = ProjectionDelta(), size
        yield Progress(done=(total + done) // 2, total=total)
    if digest.digest() != verified_digest:
        raise Conflict(f"{file} changed after verification, so nothing was imported; retry.")
    delta.save_to_tables(conn)
    tables.write_cursor(conn, CURSOR, size, events.read_leaf(conn, size - 1) or b"")


def _insert_placeholders(conn: Connection, start: int, line: BundleLine) -> int:
    """Store each node of the proof `line` in the row of its last leaf. Return the new size."""
    frontier, rows = events.read_frontier(conn, start), []
    nodes = list_gap_nodes(start, line.next)
    for (level, index), node_hash in zip(nodes, parse_hashes(line.proof or []), strict=False):
        hashes = bytes(level * HASH_SIZE) + append_node(frontier, index, node_hash)
        rows.append((get_last_leaf_index((level, index)), b"{}", hashes))
    events.insert_rows(conn, rows, b"")
    return line.next
