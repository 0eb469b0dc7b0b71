"""Read-only queries about the anchor directory, for health checks and diagnostics."""

import os

import msgspec

from colibri.checkpoints.signer import (
    SignedHead,
    find_remote_signer,
    make_unanchored_finding,
    select_signing_key,
    verify_anchor_checkpoint,
)
from colibri.core.errors import StorageError
from colibri.core.findings import Finding
from colibri.core.notes import parse_unverified_head
from colibri.core.times import format_timestamp, get_time_ms
from colibri.projections.reader import LogReader
from colibri.store.anchor import Anchor
from colibri.store.location import Store

_MAX_SIGNING_DELAY_MS = 30_000
"""This threshold allows for clock skew between machines."""


class SigningStatus(msgspec.Struct, frozen=True):
    checkpoint: SignedHead | Finding
    """The latest checkpoint if the log extends it, otherwise the finding."""
    log_size: int
    remote_signer: str | None
    """The host and directory of the signer, if that is another machine."""
    key_finding: Finding | None
    """Set if this machine is the signer but cannot load the log's signing key."""
    is_anchor_writable: bool
    is_overdue: bool
    """Whether an unsigned event's age exceeds the signing delay of a running signer."""


def read_signing_status(reader: LogReader) -> SigningStatus:
    """Return the state of the latest checkpoint and of the signer. Call it outside a snapshot."""
    anchor = Anchor(reader.store.anchor_dir)
    remote = find_remote_signer(reader)
    note = remote.note if remote else anchor.read_checkpoint()
    with reader.snapshot():
        checkpoint = verify_anchor_checkpoint(reader, note)
        return SigningStatus(
            checkpoint=checkpoint,
            log_size=reader.size,
            remote_signer=remote.signer if remote else None,
            key_finding=None if remote else _check_signing_key(reader, anchor),
            is_anchor_writable=os.access(anchor.directory, os.W_OK),
            is_overdue=isinstance(checkpoint, SignedHead) and _is_overdue(reader, checkpoint),
        )


def _is_overdue(reader: LogReader, checkpoint: SignedHead) -> bool:
    cutoff = format_timestamp(get_time_ms() - _MAX_SIGNING_DELAY_MS)
    return any(entry.timestamp < cutoff for entry in reader.read_entries([checkpoint.head.size]))


def _check_signing_key(reader: LogReader, anchor: Anchor) -> Finding | None:
    try:
        keys = anchor.read_keys()
    except StorageError as error:
        return make_unanchored_finding(str(error))
    key = select_signing_key(reader, keys)
    return key if isinstance(key, Finding) else None


def read_anchored_size(store: Store) -> int:
    """Return the unverified size in the anchor's checkpoint, or 0 if there is no checkpoint.

    The database is not opened. Raise BadNote or StorageError if the checkpoint is unreadable.
    """
    note = Anchor(store.anchor_dir).read_checkpoint()
    return parse_unverified_head(note).size if note else 0
