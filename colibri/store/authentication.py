"""Determine the authentic events from the last valid MAC or else the checkpoint."""

from collections.abc import Sequence

import msgspec

from colibri.core import tree
from colibri.core.authentication import CommitKey, Ranges, is_in_ranges, resolve_ranges
from colibri.core.entries import Unauthenticated, decode_entry, encode_field
from colibri.core.errors import BadNote
from colibri.core.logs import get_logger
from colibri.core.notes import TreeHead, open_checkpoint, try_parse_head
from colibri.store import events, schema
from colibri.store.anchor import Anchor
from colibri.store.connection import Connection

_MAX_MAC_CANDIDATES = 64
"""The number of MACs tried, newest first, before falling back to the checkpoint."""

logger = get_logger("store")


class TrustedState(msgspec.Struct, frozen=True, kw_only=True):
    """The longest prefix of a snapshot that a MAC or a checkpoint covers."""

    size: int
    """The prefix's length, or 0 if nothing authenticates the log against the anchor directory."""
    root: bytes
    ranges: Ranges
    """The logged ranges of unauthenticated events."""
    effective_size: int
    """`size`, or `log_size` where nothing can be checked: in format 1, or without an anchor."""
    log_size: int
    frontier: list[bytes]
    """The frontier at `log_size`, which extends `root`."""
    key: CommitKey | None
    """The key of the last valid MAC, or else any commit key of the anchor directory."""
    has_mac: bool = False
    """Whether a MAC, rather than a checkpoint, covers the prefix."""

    @property
    def is_complete(self) -> bool:
        return self.size == self.log_size

    @property
    def log_root(self) -> bytes:
        return tree.fold_frontier(self.frontier)

    def is_authentic(self, seq: int) -> bool:
        """Return whether event `seq` may take effect. The genesis event always does."""
        return (seq < self.effective_size or seq == 0) and not is_in_ranges(self.ranges, seq)


def read_trusted_state(
    conn: Connection,
    size: int,
    *,
    anchor: Anchor | None = None,
    keys: Sequence[CommitKey] | None = None,
    trusted_head: TreeHead | None = None,
) -> TrustedState:
    """Authenticate the log of `size` events, in the caller's snapshot or transaction.

    An intact log costs one query of O(log n) rows. `anchor` and `keys` default to the store's,
    and `trusted_head` is a further checkpoint that the operator trusts.
    """
    anchor = anchor or Anchor(conn.store.anchor_dir)
    keys = anchor.read_commit_keys() if keys is None else keys
    has_macs = schema.has_mac_column(conn)
    frontier, mac = (
        events.read_commit(conn, size) if has_macs else (events.read_frontier(conn, size), b"")
    )
    root = tree.fold_frontier(frontier)

    def make_state(
        prefix: tuple[int, bytes], ranges: Ranges, key: CommitKey | None, has_mac: bool = False
    ) -> TrustedState:
        return TrustedState(
            size=prefix[0],
            root=prefix[1],
            ranges=ranges,
            effective_size=prefix[0],
            log_size=size,
            frontier=frontier,
            key=key,
            has_mac=has_mac,
        )

    # 1. The last commit's MAC.
    if match := _verify_mac(keys, mac, size, frontier):
        return make_state((size, root), *match, has_mac=True)
    # 2. An earlier MAC that is past the checkpoint, if the log extends that commit.
    keys = [key for key in keys if key.find_verifier()]
    is_local = not conn.store.postgres or anchor.is_in_use()
    note = (
        anchor.read_checkpoint_if_permitted()
        if is_local
        else _read_published_checkpoint(conn, keys)
    )
    own_head = try_parse_head(note)
    heads = [h for h in (own_head, trusted_head) if h and events.is_prefix(conn, h, size, root)]
    head = max(heads, key=lambda head: head.size, default=TreeHead("", 0, tree.EMPTY_ROOT))
    start = max(head.size - 1, 0)
    for seq in (
        events.list_commit_seqs(conn, start, size - 1, _MAX_MAC_CANDIDATES)
        if keys and has_macs
        else ()
    ):
        old_frontier, mac = events.read_commit(conn, seq + 1)
        if match := _verify_mac(keys, mac, seq + 1, old_frontier):
            commit = TreeHead("", seq + 1, tree.fold_frontier(old_frontier))
            if events.is_prefix(conn, commit, size, root):
                return make_state((commit.size, commit.root), *match, has_mac=True)
    # 3. The checkpoint.
    is_unanchored = not heads and (not keys or (is_local and note is None))
    if is_local and head is own_head:
        ranges: Ranges = tuple(span for span in anchor.read_ranges() if span[1] < head.size)
    else:
        ranges = _scan_ranges(conn, size if is_unanchored else head.size)
    state = make_state((head.size, head.root), ranges, keys[0] if keys else None)
    if is_format_1(conn, anchor) or is_unanchored:
        return msgspec.structs.replace(state, effective_size=size)
    return state


def is_format_1(conn: Connection, anchor: Anchor | None = None) -> bool:
    """Return whether the store has format 1, and was not downgraded to it."""
    anchor = anchor or Anchor(conn.store.anchor_dir)
    return not (schema.has_mac_column(conn) or anchor.has_seen_format_2())


def _verify_mac(
    keys: Sequence[CommitKey], mac: bytes, size: int, frontier: list[bytes]
) -> tuple[Ranges, CommitKey] | None:
    for key in keys:
        if (ranges := key.verify_mac(mac, size, frontier)) is not None:
            return ranges, key
    return None


def _read_published_checkpoint(conn: Connection, keys: Sequence[CommitKey]) -> str | None:
    """Return the published checkpoint. It is untrusted, so check it if there are `keys`."""
    published = conn.read_published_checkpoint()
    if not published or not (head := try_parse_head(published.note)):
        return None
    if keys:
        verifiers = filter(None, (key.find_verifier() for key in keys))
        try:
            open_checkpoint(published.note, [key.with_name(head.origin) for key in verifiers])
        except BadNote as error:
            logger.debug("The published checkpoint does not match the commit key: %s", error)
            return None
    return published.note


def _scan_ranges(conn: Connection, size: int) -> Ranges:
    """Read the ranges from the log itself, where no MAC or anchor directory lists them."""
    rows = events.read_range(conn, 0, size, containing=[encode_field("kind", "unauthenticated")])
    entries = (decode_entry(seq, data) for seq, data, _ in rows)
    return resolve_ranges(entry for entry in entries if isinstance(entry, Unauthenticated))
