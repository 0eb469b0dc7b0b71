"""Detection of commits that were lost before a checkpoint covered them.

A failover to a lagging standby can drop the last, unsigned events of a log. Only the process
that committed them can detect that.
"""

import msgspec

from colibri.checkpoints.signer import SignedHead, read_latest_checkpoint, verify_checkpoint
from colibri.core.entries import NOTICED, Loss
from colibri.core.findings import Finding
from colibri.projections.reader import LogReader
from colibri.store import events
from colibri.store.connection import Commits

_ROLLBACK_FINDING_KINDS = "truncated", "forked"


class RollbackCheck(msgspec.Struct, frozen=True):
    lost_commits: list[tuple[int, bytes]]
    unreported_size: int
    """The largest lost log size that no checkpoint or acknowledgement reports, or 0."""
    signed_size: int


def detect_rollback(reader: LogReader, commits: Commits) -> RollbackCheck:
    """Check which of `commits` are missing from the log. Call it outside a snapshot."""
    note = read_latest_checkpoint(reader)
    with reader.snapshot():
        result = verify_checkpoint(reader, note, "the checkpoint") if note else None
        leaves = events.read_nodes(reader.conn, [(0, size - 1) for size, _ in commits])
        lost_commits = [
            (size, hashes)
            for size, hashes in commits
            if leaves.get((0, size - 1)) != events.get_node_hash(hashes, 0)
        ]
        unreported_sizes = [
            size
            for size, hashes in lost_commits
            if not _is_loss_acknowledged(reader, size, commits[size, hashes])
        ]
    if isinstance(result, Finding) and result.kind in _ROLLBACK_FINDING_KINDS:
        unreported_sizes = []  # the checkpoint itself reports the loss
    signed_size = result.head.size if isinstance(result, SignedHead) else 0
    return RollbackCheck(lost_commits, max(unreported_sizes, default=0), signed_size)


def _is_loss_acknowledged(reader: LogReader, size: int, committed_at: str) -> bool:
    """Return whether the log was recreated, or a loss of `size` acknowledged, after the commit."""
    if any(genesis.timestamp > committed_at for genesis in reader.read_entries([0])):
        return True
    return any(
        loss.cause != NOTICED and (loss.lost_size or 0) >= size and loss.timestamp >= committed_at
        for loss in reader.read_control_events(Loss)
    )
