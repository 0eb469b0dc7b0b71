"""The snapshot's tree, verified against the anchor, with a cache of its verified nodes."""

from collections.abc import Mapping
from contextlib import closing
from hashlib import sha256

from colibri.checkpoints.signer import (
    SignedHead,
    find_unauthenticated_range,
    read_latest_checkpoint,
    verify_anchor_checkpoint,
    verify_checkpoint,
)
from colibri.checkpoints.trust import Trust
from colibri.core import tree
from colibri.core.authentication import Ranges, is_in_ranges
from colibri.core.errors import BadProof, DamagedStore, StorageError
from colibri.core.findings import Finding
from colibri.core.logs import get_logger
from colibri.projections.reader import LogReader
from colibri.store import events, schema
from colibri.store.backends import connect

logger = get_logger("query")

_MAX_CACHED_NODES_PER_LEVEL = 8192
_UNTIED_KINDS = ("unanchored", "truncated", "missing")
"""Checkpoint findings that do not invalidate the remaining events."""


class TrustedTree:
    """One reader's verified nodes. A complete subtree never changes, so appends keep them valid."""

    def __init__(self) -> None:
        self.finding: Finding | None = None
        """Why some or all events are not verified against the anchor, unless acknowledged."""
        self.is_forged = False
        """Whether those events contradict the anchor, so that their content is withheld."""
        self._trusted_size = 0
        self._ranges: Ranges = ()
        self._state: object = None
        self._size = 0
        self._frontier: dict[tree.Node, bytes] = {}
        self._levels: list[dict[int, bytes]] = []

    def refresh(self, reader: LogReader) -> None:
        """Verify the snapshot's root against the anchor, unless neither has changed."""
        try:
            note = read_latest_checkpoint(reader)
        except StorageError as error:
            logger.debug("Cannot read the checkpoint: %s", error)
            note = None
        state = note, reader.position[:2]
        if state == self._state and not self.finding:
            return
        result = _verify_note(reader, note)
        if isinstance(result, Finding) and result.kind == "truncated":
            result = _verify_in_later_snapshot(reader) or result
        if self.finding or isinstance(result, Finding):
            self._levels = []
        trusted = reader.trusted
        self._ranges = trusted.ranges
        if isinstance(result, Finding):
            self.finding, self._trusted_size = result, 0
            self.is_forged = result.kind not in _UNTIED_KINDS and not trusted.has_mac
        else:
            self._trusted_size = trusted.effective_size if trusted.key else reader.size
            is_clean = self._trusted_size == reader.size and not trusted.ranges
            self.finding = None if is_clean else find_unauthenticated_range(reader)
            self.is_forged = bool(self.finding)
        self._size = reader.size
        self._frontier = events.read_nodes(reader.conn, tree.list_span_nodes((0, self._size)))
        self._levels += [{} for _ in range(self._size.bit_length() - len(self._levels))]
        self._add_frontier()
        self._state = state

    @property
    def is_wholly_authentic(self) -> bool:
        return self._trusted_size >= self._size and not self._ranges

    def is_authentic(self, seq: int) -> bool:
        """Return whether the anchor covers the leaf at `seq`."""
        return seq < self._trusted_size and not (self._ranges and is_in_ranges(self._ranges, seq))

    def _add_frontier(self) -> None:
        for (level, index), digest in self._frontier.items():
            self._levels[level][index] = digest

    def find_failures(self, reader: LogReader, leaves: Mapping[int, bytes]) -> dict[int, bool]:
        """Map the `seq` of each of `leaves` that is not in the tree to whether it contradicts it.

        The value is False if the leaf cannot be checked because a node on its path is missing.
        """
        if not self._levels:
            return dict.fromkeys(leaves, True)
        cached = self._levels[0]
        pending = {seq: leaf for seq, leaf in leaves.items() if cached.get(seq) != leaf}
        if not pending or (result := self._verify_paths(reader, pending)):
            return {}
        if len(pending) == 1:
            return dict.fromkeys(pending, result is False)
        items = list(pending.items())
        halves = items[: len(items) // 2], items[len(items) // 2 :]
        return {s: v for half in halves for s, v in self.find_failures(reader, dict(half)).items()}

    def _verify_paths(self, reader: LogReader, leaves: dict[int, bytes]) -> bool | None:
        """Hash `leaves` up to cached nodes, and cache their paths. Return None on a gap."""
        levels, indexes = self._levels, set(leaves)
        sibling_seqs: set[int] = set()  # `tree.get_last_leaf_index` is inlined here and below
        for level, cached in enumerate(levels):
            if not (indexes := {i for i in indexes if i not in cached}):
                break
            sibling_seqs.update(
                [((i ^ 1) + 1 << level) - 1 for i in indexes if i ^ 1 not in indexes]
            )
            indexes = {i >> 1 for i in indexes}
        stored = events.read_hashes(reader.conn, sibling_seqs)
        computed, verified = leaves, []
        for level, cached in enumerate(levels):
            nodes, parents = dict(computed), {}
            start, end = level * tree.HASH_SIZE, (level + 1) * tree.HASH_SIZE
            for index, digest in computed.items():
                if index in cached:
                    if cached[index] != digest:
                        return False
                elif index >> 1 not in parents:
                    if (sibling := computed.get(other := index ^ 1)) is None:
                        sibling = nodes[other] = stored.get((other + 1 << level) - 1, b"")[
                            start:end
                        ]
                        if len(sibling) != tree.HASH_SIZE:
                            return None
                    pair = sibling + digest if index & 1 else digest + sibling
                    parents[index >> 1] = sha256(b"\x01" + pair).digest()
            verified.append(nodes)
            if not (computed := parents):
                break
        if computed:
            return None
        for cached, nodes in zip(levels, verified, strict=False):
            if len(cached) > _MAX_CACHED_NODES_PER_LEVEL:
                cached.clear()
                self._add_frontier()
            cached.update(nodes)
        return True


def load_trusted_tree(reader: LogReader) -> TrustedTree:
    """Return the tree of the current snapshot. It is discarded if the history changes."""
    trusted: TrustedTree = reader.cache.get("trusted tree") or TrustedTree()
    reader.cache["trusted tree"] = trusted
    trusted.refresh(reader)
    return trusted


def _verify_note(reader: LogReader, note: str | None) -> SignedHead | Finding:
    """Verify the checkpoint only: an open incident does not invalidate the events it covers."""
    if note is None:
        if (trust := reader.get_shared(Trust)).checkpoint:
            return verify_checkpoint(reader, trust.checkpoint, "the supplied checkpoint", trust.key)
        return verify_anchor_checkpoint(reader, note)
    return verify_checkpoint(reader, note, "the anchor's checkpoint")


def _verify_in_later_snapshot(reader: LogReader) -> SignedHead | None:
    """Return the checkpoint if it was signed after `reader`'s snapshot began, and extends it."""
    # Reading the schema version would wait behind a table swap that waits for `reader`.
    with closing(LogReader(connect(reader.store, timeouts=reader.conn.timeouts))) as later:
        later.conn.has_mac_column = schema.has_mac_column(reader.conn)
        note = read_latest_checkpoint(later)
        with later.snapshot():
            result, size = _verify_note(later, note), reader.size
            if isinstance(result, Finding) or not 0 < size <= later.size:
                return None
            spans = [(0, later.size), *tree.list_consistency_spans(size, later.size)]
            try:
                (old_root,) = events.read_roots(reader.conn, [(0, size)])
                root, *proof = events.read_roots(later.conn, spans)
                tree.check_consistency(size, old_root, later.size, root, proof)
            except (BadProof, DamagedStore) as error:
                logger.debug("The checkpoint does not extend the snapshot at %d: %s", size, error)
                return None
            return result
