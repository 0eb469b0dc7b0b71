"""Initializing the anchor directory: for a new log, a backup or a restore, and after a loss."""

import os
from collections.abc import Callable

import msgspec

from colibri.checkpoints.cosigners import CosignerFiles, find_witness_conflicts
from colibri.checkpoints.incidents import Incident, read_incident
from colibri.checkpoints.signer import (
    SignedHead,
    find_remote_signer,
    find_verifier_key,
    load_signing_key,
    publish_checkpoint,
    save_checkpoint,
    select_signing_key,
    sign_log,
    verify_anchor_checkpoint,
    verify_checkpoint,
)
from colibri.core.authentication import CommitKey
from colibri.core.errors import BadNote, Conflict, DamagedStore, NotAnchored
from colibri.core.findings import Finding
from colibri.core.notes import (
    SigningKey,
    TreeHead,
    VerifierKey,
    get_first_origin,
    open_checkpoint,
    parse_unverified_head,
    sign_checkpoint,
    try_parse_head,
)
from colibri.core.tree import EMPTY_ROOT
from colibri.projections.reader import LogReader
from colibri.store import events, schema
from colibri.store.anchor import Anchor
from colibri.store.authentication import read_trusted_state
from colibri.store.connection import Connection
from colibri.store.location import Store


class RecoveryPlan(msgspec.Struct, frozen=True):
    loss_cause: str | None
    """The kind of the finding to acknowledge, or None for a key rotation alone."""
    abandoned_note: str | None
    """The checkpoint that the log no longer extends, if any."""
    incident: Incident | None
    key: SigningKey
    """The key to sign with. Its name differs from `previous_origin` if a new origin starts."""
    previous_origin: str
    previous_head: TreeHead | None
    """The last checkpoint of `previous_origin`, if it is known."""
    commit_keys: list[CommitKey]
    """The anchor's commit keys before the recovery."""

    @property
    def starts_origin(self) -> bool:
        return self.key.verifier.name != self.previous_origin


def create_first_key(conn: Connection) -> VerifierKey:
    """Generate a new log's key and sign the empty log, so that no crash leaves it unanchored.

    An anchor whose checkpoint covers events is not modified: it is the evidence that a database
    was deleted, and the new log stays unsigned until an operator acknowledges that.
    """
    from uuid import uuid4

    anchor, key = Anchor(conn.store.anchor_dir), SigningKey(f"colibri/{uuid4()}")
    anchor.create_directory()
    with anchor.acquire_lock(conn.timeouts.lock):
        if (note := anchor.read_checkpoint()) is not None:
            if not _is_empty_checkpoint(note, anchor):
                return key.verifier
            anchor.checkpoint_file.unlink()
        anchor.preserve_file(
            anchor.key_file if anchor.key_file.exists() else anchor.commit_key_file
        )
        anchor.write_keys([key])
        anchor.write_commit_key(key)
        anchor.write_checkpoint(sign_checkpoint(0, EMPTY_ROOT, key))
    return key.verifier


def _is_empty_checkpoint(note: str, anchor: Anchor) -> bool:
    try:
        return open_checkpoint(note, [key.verifier for key in anchor.read_keys()]).size == 0
    except BadNote:
        return False


def plan_recovery(reader: LogReader, new_key: bool) -> RecoveryPlan:
    """Determine the loss to acknowledge and the key to sign with. Nothing is modified."""
    anchor = Anchor(reader.store.anchor_dir)
    note = anchor.read_checkpoint()
    with reader.snapshot():
        current_key = find_verifier_key(reader, reader.size)
        if current_key is None:
            raise DamagedStore(
                "The event with the log's origin and key is missing or corrupt; restore the store "
                "from a backup, or create a new store."
            )
        events.read_roots(reader.conn, [(0, reader.size)])  # raises if there is no root to sign
        result = verify_anchor_checkpoint(reader, note)
        checkpoint = None if note is None else verify_checkpoint(reader, note, "the checkpoint")
        conflicts = find_witness_conflicts(reader)
        state = reader.authenticate_log()
        origin = f"{get_first_origin(current_key.name)}/{os.urandom(8).hex()}"
        key = SigningKey(origin) if new_key else select_signing_key(reader, anchor.read_keys())
    if state.log_size > 1 and not (state.effective_size or new_key):
        raise NotAnchored(
            "No checkpoint or MAC covers any part of this log. If it is a restored backup, pass "
            "the backup's checkpoint as --checkpoint. Otherwise --new-key logs all its events as "
            "unauthenticated."
        )
    loss_cause = next((f.kind for f in (result, *conflicts) if isinstance(f, Finding)), None)
    if isinstance(key, Finding):
        raise NotAnchored(
            f"{anchor.directory} does not contain the log's signing key; restore it, or pass "
            "--new-key."
        )
    if not (loss_cause or new_key):
        raise Conflict(
            "There is no loss to acknowledge: the log extends its checkpoint. An altered record "
            "remains a finding until it is restored."
        )
    is_abandoned = isinstance(checkpoint, Finding)
    is_lost = isinstance(checkpoint, Finding) and checkpoint.kind in ("truncated", "forked")
    if is_lost or conflicts:
        key = key.with_name(origin)  # a witness accepts only one history for each origin
    head = try_parse_head(note)
    return RecoveryPlan(
        loss_cause=loss_cause,
        abandoned_note=note if is_abandoned else None,
        incident=read_incident(anchor),
        key=key,
        previous_origin=current_key.name,
        previous_head=head if head and head.origin == current_key.name else None,
        commit_keys=anchor.read_commit_keys(),
    )


def resume_signing(
    reader: LogReader, new_key: bool, commit_events: Callable[[RecoveryPlan], None]
) -> SignedHead:
    """Plan the recovery, call `commit_events` and sign the log, all under the anchor lock.

    The old key is removed last, so a crash at any point leaves a state that a rerun completes.
    """
    anchor = Anchor(reader.store.anchor_dir)
    anchor.create_directory()
    with anchor.acquire_lock(reader.conn.timeouts.lock):
        plan = plan_recovery(reader, new_key)
        if new_key:
            old_keys = anchor.read_keys()
            first_origin = get_first_origin(plan.previous_origin)
            if any(get_first_origin(key.verifier.name) != first_origin for key in old_keys):
                anchor.preserve_file(anchor.key_file)
            anchor.write_keys([plan.key, *old_keys])
        commit_events(plan)
        if plan.loss_cause:
            anchor.preserve_file(anchor.checkpoint_file)
        anchor.write_commit_key(plan.key)
        with reader.snapshot():
            signed = save_checkpoint(reader, plan.key, reader.authenticate_log())
        anchor.write_keys([plan.key])
        anchor.close_incident()
    return signed


def sign_copy(
    source: LogReader, copy: LogReader, earlier: SignedHead, with_key: bool
) -> SignedHead | Finding:
    """Create the anchor of `copy`, with a checkpoint of all its events.

    `earlier` is the checkpoint of `source` from before the copy was made. Return a finding if
    `copy` does not extend it.
    """
    anchor = Anchor(copy.store.anchor_dir)
    anchor.create_directory()
    for cosigner in CosignerFiles(source.store).list_cosigners():
        CosignerFiles(copy.store).save_cosigner(cosigner)
    sign_log(source)  # makes the copied events durable in `source` before anything covers them
    with copy.snapshot():
        result = verify_anchor_checkpoint(copy, earlier.note)
        if isinstance(result, Finding):
            return result
        current_key = find_verifier_key(copy, copy.size)
        if with_key:
            anchor.write_keys([key := load_signing_key(source, current_key)])
            if schema.has_mac_column(copy.conn):
                anchor.write_commit_key(key)
        state = read_trusted_state(
            copy.conn,
            copy.size,
            anchor=Anchor(source.store.anchor_dir),
            trusted_head=earlier.head,
        )
        if copy.size > earlier.head.size:
            return save_checkpoint(copy, load_signing_key(source, current_key), state)
    anchor.write_ranges(state.ranges)
    anchor.write_checkpoint(earlier.note)
    return earlier


def has_foreign_anchor(store: Store, origin: str | None) -> bool:
    """Return whether the anchor of `store` has a checkpoint of a log other than `origin`."""
    head = try_parse_head(Anchor(store.anchor_dir).read_checkpoint())
    return head is not None and get_first_origin(head.origin) != get_first_origin(origin or "")


def find_commit_key(store: Store, verifier_key: VerifierKey) -> CommitKey | None:
    """Return the commit key of `verifier_key`, if the anchor of `store` has it."""
    keys = Anchor(store.anchor_dir).read_commit_keys()
    return next((key for key in keys if verifier_key.matches(key.find_verifier())), None)


def import_checkpoint(reader: LogReader, imported_note: str | None, size: int | None) -> str | None:
    """Save `imported_note` if the store has `size` events and no checkpoint yet.

    Return a message if an operator must act before new events can be signed.
    """
    anchor = Anchor(reader.store.anchor_dir)
    anchor.create_directory()
    with anchor.acquire_lock(reader.conn.timeouts.lock):
        note = anchor.read_checkpoint()
        with reader.snapshot():
            if not reader.conn.read_published_checkpoint():
                if note is None and imported_note and reader.size == size:
                    reader.trusted_head = parse_unverified_head(imported_note)
                    anchor.write_ranges(reader.authenticate_log().ranges)
                    anchor.write_checkpoint(note := imported_note)
                publish_checkpoint(reader.conn)
            elif find_remote_signer(reader):
                return None
            result = verify_anchor_checkpoint(reader, note)
            key = select_signing_key(reader, anchor.read_keys())
        if isinstance(key, SigningKey):
            anchor.write_commit_key(key)
    if isinstance(result, Finding):
        return result.message
    if isinstance(key, Finding):
        return (
            "To sign new events, copy the file `key` from the old anchor directory into "
            f"{anchor.directory}, or run `colibri acknowledge --new-key --reason TEXT`."
        )
    return None
