"""The state that an appender extends, and the events that it must log before any other."""

from collections.abc import Callable, Iterable
from functools import partial

import msgspec

from colibri.append.batch import WriteBatch
from colibri.checkpoints.signer import find_verifier_key
from colibri.checkpoints.tree_checks import is_in_tree
from colibri.core.authentication import CommitKey, Ranges
from colibri.core.entries import (
    FORMAT_VERSION,
    NOTICED,
    Entry,
    Format,
    Genesis,
    Loss,
    NewKey,
    Unauthenticated,
)
from colibri.core.errors import NotAnchored
from colibri.core.tree import fold_frontier
from colibri.projections.definitions import CONTROL_EVENTS
from colibri.projections.reader import LogReader
from colibri.store import events, schema
from colibri.store.anchor import Anchor
from colibri.store.authentication import TrustedState


class CommitBase(msgspec.Struct, frozen=True):
    frontier: list[bytes]
    key: CommitKey | None
    """None if commits get no MAC, until an operator acknowledges the cause."""
    ranges: Ranges
    pending_events: list[Callable[..., Entry]] = []
    """The events that start the next commit."""


def read_commit_base(reader: LogReader) -> CommitBase:
    """Authenticate the end of the log, in the write transaction."""
    if not schema.has_mac_column(reader.conn):
        raise _make_unmigrated_error(reader)
    state = reader.authenticate_log()
    if state.has_mac and state.is_complete:
        return CommitBase([*state.frontier], state.key, state.ranges)
    key = state.key if state.has_mac or not state.log_size else _select_commit_key(reader)
    if reader.store.postgres and (key is None or _is_key_replaced(reader, state, key)):
        raise _make_missing_key_error(reader)
    # With no trusted prefix, a logged range would cover the whole log, and could not be undone.
    if key is None or (state.log_size and not state.size):
        return CommitBase([*state.frontier], None, state.ranges)
    return make_commit_base(reader, state, key, state.size)


def make_commit_base(
    reader: LogReader, state: TrustedState, key: CommitKey, trusted_size: int
) -> CommitBase:
    """Return a base that logs the events from `trusted_size` on as unauthenticated."""
    start, end, ranges = max(trusted_size, 1), state.log_size, state.ranges
    pending: list[Callable[..., Entry]] = []
    if start < end:
        pending.append(partial(Unauthenticated, first_seq=start))
        ranges = (*ranges, (start, end))
    if end and not (state.has_mac or _has_current_format(reader)):
        pending.append(partial(Format, format_version=FORMAT_VERSION))
    return CommitBase([*state.frontier], key, ranges, pending)


def log_altered_entry(batch: WriteBatch, base: CommitBase) -> None:
    """Stage a loss if `batch` relied on an entry that is not under the authenticated root.

    Otherwise an edit that is reverted afterwards could relabel or suppress a record unnoticed.
    """
    reader, root = batch.reader, fold_frontier(base.frontier)

    def is_intact(seqs: Iterable[int]) -> bool:
        return is_in_tree(reader, events.read_rows(reader.conn, seqs), reader.size, root)

    if not base.key or is_intact(batch.used_entries):
        return
    logged = {x.altered_seq for x in reader.read_control_events(Loss) if is_intact([x.seq])}
    altered_seqs = (s for s in batch.used_entries if s not in logged and not is_intact([s]))
    if (seq := next(altered_seqs, None)) is not None:
        batch.add_event(Loss, cause=NOTICED, altered_seq=seq)
    reader.cache.clear()


def _has_current_format(reader: LogReader) -> bool:
    return any(
        isinstance(entry, Genesis | Format) and entry.format_version == FORMAT_VERSION
        for entry in (*reader.read_entries([0]), *reader.read_control_events(Format))
    )


def _select_commit_key(reader: LogReader) -> CommitKey | None:
    """Return the anchor's commit key for the log's current signing key."""
    if not reader.trusted.size:  # the log's key events cannot be trusted, and no MAC is written
        return reader.trusted.key
    from colibri.checkpoints.lifecycle import find_commit_key  # off a hook's usual import path

    current_key = find_verifier_key(reader, reader.size)
    return find_commit_key(reader.store, current_key) if current_key else None


def _is_key_replaced(reader: LogReader, state: TrustedState, key: CommitKey) -> bool:
    """Return whether the signer may have replaced `key`, which would explain an invalid MAC."""
    anchor, published = Anchor(reader.store.anchor_dir), reader.conn.read_published_checkpoint()
    if anchor.is_in_use() and (not published or published.signer == anchor.location):
        return False
    seqs = reader.read_seqs(CONTROL_EVENTS, "key", state.size, limit=1, newest_first=True)
    verifier = key.find_verifier()
    return any(
        isinstance(entry, NewKey) and not (verifier and verifier.matches_text(entry.verifier_key))
        for entry in reader.read_entries(seqs)
    )


def _make_missing_key_error(reader: LogReader) -> NotAnchored:
    published = reader.conn.read_published_checkpoint()
    signer = f" ({published.signer})" if published else ""
    return NotAnchored(
        f"Nothing was written: {reader.store.anchor_dir} does not contain the log's current commit "
        f"key. Copy the file `commit-key` into it from the signer's anchor directory{signer}, "
        "where Colibri 0.2 or later creates it. If that directory is lost, run "
        "`colibri acknowledge --new-key --reason TEXT`."
    )


def _make_unmigrated_error(reader: LogReader) -> NotAnchored:
    anchor = Anchor(reader.store.anchor_dir)
    if reader.store.postgres and not anchor.read_commit_keys():
        return _make_missing_key_error(reader)
    if not anchor.has_seen_format_2():
        return NotAnchored(
            f"Nothing was written: {reader.store} could not be migrated; run `colibri verify`."
        )
    return NotAnchored(
        f"Nothing was written: {reader.store} has format 1, but {anchor.directory} has seen format "
        "2, so the database was replaced or downgraded. If you restored a backup, run `colibri "
        "acknowledge --checkpoint FILE` with the backup's checkpoint."
    )
