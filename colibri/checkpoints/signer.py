"""Verifying a checkpoint against the log, and signing the next one.

If several machines share a database, only the one with the anchor directory signs. It publishes
its latest checkpoint in the database, where the other machines read and verify it.
"""

import time
from contextlib import suppress
from functools import lru_cache
from typing import TypeVar

import msgspec

from colibri.checkpoints.incidents import find_incident, save_incident
from colibri.core.entries import NOTICED, Entry, Genesis, Loss, NewKey, Unauthenticated
from colibri.core.errors import BadNote, DamagedStore, NotAnchored
from colibri.core.findings import Finding, format_event_range
from colibri.core.notes import (
    SigningKey,
    TreeHead,
    VerifierKey,
    get_first_origin,
    open_checkpoint,
    parse_unverified_head,
    sign_checkpoint,
)
from colibri.projections.definitions import CONTROL_EVENTS
from colibri.projections.reader import LogReader
from colibri.store import events, schema
from colibri.store.anchor import Anchor
from colibri.store.authentication import TrustedState
from colibri.store.connection import Connection, PublishedCheckpoint

E = TypeVar("E", bound=Entry)

_ACKNOWLEDGE_ADVICE = "or record the loss with `colibri acknowledge --reason TEXT`"
_NEW_KEY_ADVICE = "or record the loss with `colibri acknowledge --new-key --reason TEXT`"
_REMOTE_SIGNER_TIMEOUT_SECONDS = 3.0
_REMOTE_SIGNER_POLL_SECONDS = 0.02


class SignedHead(msgspec.Struct, frozen=True):
    """A checkpoint that the log was verified to extend."""

    note: str
    head: TreeHead
    key: VerifierKey


_parse_key = lru_cache(maxsize=8)(VerifierKey.parse)


@lru_cache(maxsize=8)
def _verify_signature(note: str, key: VerifierKey) -> TreeHead:
    return open_checkpoint(note, [key])


def find_verifier_key(reader: LogReader, size: int) -> VerifierKey | None:
    """Return the key that signs the log at `size`, or None if its event is missing or corrupt."""
    key_events = [entry for entry in reader.read_control_events(NewKey) if entry.seq < size]
    for entry in key_events[-1:] or reader.read_entries([0]):
        if isinstance(entry, Genesis | NewKey):
            with suppress(BadNote):
                return _parse_key(entry.verifier_key)
    return None


def verify_checkpoint(
    reader: LogReader, note: str, label: str, trusted_key: VerifierKey | None = None
) -> SignedHead | Finding:
    """Verify that the log extends the checkpoint `note`, which findings refer to as `label`.

    `note` must be signed by the log's key at that size, and by `trusted_key` if one is passed.
    `trusted_key` may have the name of another of the log's origins.
    """

    def make_finding(kind: str, description: str) -> Finding:
        message = f"{label[0].upper()}{label[1:]} {description}"
        return Finding(kind=kind, place=label, message=message)

    try:
        # 1. Verify the signature. The unverified head is used only to select the key.
        claim = parse_unverified_head(note)
        if trusted_key:
            _verify_signature(note, trusted_key.with_name(claim.origin))
        key = find_verifier_key(reader, claim.size)
        if key is None:
            return make_finding(
                "bad_signature",
                "cannot be verified: the event with the log's key is missing or corrupt. "
                "Restore the store from a backup.",
            )
        if get_first_origin(claim.origin) != get_first_origin(key.name):
            return make_finding(
                "forked",
                f"has origin {claim.origin!r:.80}, but the log has origin {key.name!r:.80}: "
                f"the database was replaced. Restore it, {_NEW_KEY_ADVICE}.",
            )
        # A key of another origin may be in events that were lost, which step 2 reports.
        head = claim if trusted_key or claim.origin != key.name else _verify_signature(note, key)
        # 2. Verify that the log is at least as long, and has the same root at that size.
        if head.size > reader.size:
            return make_finding(
                "truncated",
                f"covers {head.size:,} events, but the log has {reader.size:,}: it was truncated "
                f"or replaced by an older copy. Restore the newer copy, {_ACKNOWLEDGE_ADVICE}.",
            )
        (root,) = events.read_roots(reader.conn, [(0, reader.size)])
        if not events.is_prefix(reader.conn, head, reader.size, root):
            return make_finding(
                "forked",
                f"has root {head.root.hex()[:8]}… at size {head.size:,}, which the log does not "
                "extend: history was rewritten, or an older copy was appended to. "
                f"Restore the store, {_ACKNOWLEDGE_ADVICE}.",
            )
        # 3. Reject a trusted key that was rotated before this size.
        _verify_signature(note, key)
    except BadNote as error:
        return make_finding(
            "bad_signature",
            f"has no valid signature for this log. {error} Check the key, or restore the file.",
        )
    except DamagedStore:
        return make_finding(
            "missing",
            "cannot be verified: events that its root depends on are missing or corrupt. "
            "Restore the store from a backup.",
        )
    return SignedHead(note, head, key)


def verify_anchor_checkpoint(
    reader: LogReader, note: str | None, trusted_key: VerifierKey | None = None
) -> SignedHead | Finding:
    """Verify the anchor's `note`, which must have been read before the snapshot began."""
    if note is None:
        return make_unanchored_finding(
            f"{reader.store.anchor_dir} has no checkpoint, so truncation cannot be detected. "
            "Restore the directory or set COLIBRI_ANCHOR_DIR to it, supply a checkpoint, "
            f"{_NEW_KEY_ADVICE}."
        )
    result = verify_checkpoint(reader, note, "the anchor's checkpoint", trusted_key)
    if isinstance(result, Finding):
        return result
    if result.head.size < reader.size:
        return find_unacknowledged_incident(reader) or result
    return find_incident(reader) or result


def find_unacknowledged_incident(reader: LogReader) -> Finding | None:
    """Return the reason, other than the checkpoint, that the log must not be signed."""
    return find_unauthenticated_range(reader) or find_noticed_loss(reader) or find_incident(reader)


def find_unauthenticated_range(reader: LogReader) -> Finding | None:
    """Return a finding for unauthenticated events that are not yet acknowledged."""
    state = reader.authenticate_log()
    if state.key and state.effective_size < state.log_size:
        start, end = state.effective_size, state.log_size
    elif state.ranges and not any(
        loss.cause != NOTICED and loss.seq > state.ranges[-1][1]
        for loss in reader.read_control_events(Loss)
    ):
        start, end = state.ranges[-1]
    elif logged := _list_unverifiable(reader, Unauthenticated):
        start, end = logged[-1].first_seq, logged[-1].seq
    else:
        return None
    location = format_event_range(start, end)
    advice = "Find out who can write the database, then run `colibri acknowledge --reason TEXT`"
    if reader.store.postgres:
        advice += " on the signer; if its key was replaced, copy its file `commit-key` here instead"
    return Finding(
        kind="unauthenticated",
        place=location,
        message=f"No valid MAC covers {location}: the rows were added or modified without the "
        f"commit key in {reader.store.anchor_dir}. {advice}.",
        seq=start,
    )


def make_unanchored_finding(message: str) -> Finding:
    return Finding(kind="unanchored", place="the anchor folder", message=message)


def find_noticed_loss(reader: LogReader) -> Finding | None:
    """Return a finding for a rollback that a writer logged and that is not yet acknowledged."""
    for loss in [*reader.read_control_events(Loss), *_list_unverifiable(reader, Loss)][-1:]:
        if loss.cause == NOTICED and loss.altered_seq is not None:
            return Finding(
                kind="altered",
                place=f"event {loss.seq}",
                message=f"At {loss.timestamp} a writer relied on event {loss.altered_seq}, which "
                "did not match the tree, so a record may be mislabelled or missing. Restore the "
                f"store, {_ACKNOWLEDGE_ADVICE}.",
                seq=loss.seq,
            )
        if loss.cause == NOTICED:
            return Finding(
                kind="truncated",
                place=f"event {loss.seq}",
                message=f"The log was rolled back: at {loss.timestamp} a writer detected that its "
                f"commit at a size of {loss.lost_size or 0:,} events was missing. "
                f"Restore the newer copy, {_ACKNOWLEDGE_ADVICE}.",
                seq=loss.seq,
            )
    return None


def _list_unverifiable(reader: LogReader, kind: type[E]) -> list[E]:
    """Return the unsigned warning events that a reader without a commit key cannot authenticate."""
    state = reader.trusted
    if state.key or state.effective_size >= state.log_size:
        return []
    seqs = reader.read_seqs(CONTROL_EVENTS, str(kind.__struct_config__.tag), state.effective_size)
    return [
        entry
        for entry in reader.read_entries(seqs)
        if isinstance(entry, kind) and getattr(entry, "cause", NOTICED) == NOTICED
    ]


def find_remote_signer(reader: LogReader) -> PublishedCheckpoint | None:
    """Return the published checkpoint if the signer is another machine."""
    if not reader.store.postgres or (anchor := Anchor(reader.store.anchor_dir)).is_in_use():
        return None
    published = reader.conn.read_published_checkpoint()
    return published if published and published.signer != anchor.location else None


def read_latest_checkpoint(reader: LogReader) -> str | None:
    """Return the signer's latest note. Call it before the snapshot that verifies the note."""
    remote = find_remote_signer(reader)
    return remote.note if remote else Anchor(reader.store.anchor_dir).read_checkpoint()


def require_signer(reader: LogReader) -> None:
    """Raise NotAnchored if the signing key is on another machine."""
    if remote := find_remote_signer(reader):
        raise NotAnchored(
            f"This operation requires the signing key; run it on the signer, at {remote.signer}."
        )


def select_signing_key(reader: LogReader, keys: list[SigningKey]) -> SigningKey | Finding:
    """Return the log's current signing key from `keys`, or a finding if it is not among them."""
    current_key = find_verifier_key(reader, reader.size)
    matches = (
        key.with_name(current_key.name)
        for key in keys
        if current_key and current_key.matches(key.verifier)
    )
    return next(matches, None) or make_unanchored_finding(
        f"{reader.store.anchor_dir} does not contain the log's signing key, so new events are "
        f"not signed. Restore its file `key`, {_NEW_KEY_ADVICE}."
    )


def load_signing_key(reader: LogReader, verifier_key: VerifierKey | None) -> SigningKey:
    """Return the anchor's private key for `verifier_key`, or raise NotAnchored."""
    require_signer(reader)
    for key in Anchor(reader.store.anchor_dir).read_keys():
        if verifier_key and verifier_key.matches(key.verifier):
            return key.with_name(verifier_key.name)
    raise NotAnchored(
        f"This operation requires the log's signing key, which is not in {reader.store.anchor_dir}"
        "; restore its file `key`, or run `colibri acknowledge --new-key --reason TEXT`."
    )


def sign_log(reader: LogReader, *, wait_for: int | None = None) -> SignedHead:
    """Return a checkpoint of the whole log, saving it if it is new. Call it outside a snapshot.

    If the store is read-only, return its latest checkpoint. If another machine signs, wait up to
    3 seconds for a checkpoint that covers `wait_for` events (default: all), and return the latest.
    Raise NotAnchored if the log does not extend the latest checkpoint.
    """
    if find_remote_signer(reader):
        return _wait_for_remote_signer(reader, wait_for)
    anchor = Anchor(reader.store.anchor_dir)
    note = anchor.read_checkpoint()
    with reader.snapshot():
        result = verify_anchor_checkpoint(reader, note)
        if reader.store.read_only or not _is_anchor_stale(reader, note, result):
            return _require_valid(result)
    with anchor.acquire_lock(reader.conn.timeouts.lock):
        return _sign_locally(reader, anchor)


def require_signing(reader: LogReader, size: int = 0) -> None:
    """Raise NotAnchored unless the log can be signed, and a checkpoint covers `size` events."""
    signed = sign_log(reader, wait_for=size)
    if not (remote := find_remote_signer(reader)):
        load_signing_key(reader, signed.key)
    elif signed.head.size < size:
        raise NotAnchored(
            f"Content is removed only after its erasure is signed; start the signer, at "
            f"{remote.signer}, then run `colibri retain`."
        )


def _is_anchor_stale(reader: LogReader, note: str | None, result: SignedHead | Finding) -> bool:
    """Return whether there are events to sign, an incident to save or a `note` to publish."""
    if note is not None and (isinstance(result, Finding) or result.head.size < reader.size):
        return True
    published = reader.conn.read_published_checkpoint()
    return bool(reader.store.postgres) and note not in (None, published and published.note)


def _sign_locally(reader: LogReader, anchor: Anchor) -> SignedHead:
    """Sign any new events and publish the checkpoint. The caller holds the anchor lock."""
    note = anchor.read_checkpoint()
    with reader.snapshot():
        result = verify_anchor_checkpoint(reader, note)
        key = select_signing_key(reader, anchor.read_keys())
        if isinstance(result, SignedHead) and isinstance(key, SigningKey):
            if result.head.size < reader.size:
                if schema.has_mac_column(reader.conn):
                    anchor.write_commit_key(key)
                return save_checkpoint(reader, key, reader.trusted)
            publish_checkpoint(reader.conn)
            return result
        if isinstance(result, Finding) and note is not None:
            save_incident(reader, result)
        # Publish an invalid checkpoint too, so that the other machines detect a rollback.
        published = reader.conn.read_published_checkpoint()
        if not published or published.signer == anchor.location:
            publish_checkpoint(reader.conn)
        signed = _require_valid(result)
        if isinstance(key, Finding) and signed.head.size < reader.size:
            raise NotAnchored(key.message)
        return signed


def _wait_for_remote_signer(reader: LogReader, size: int | None) -> SignedHead:
    deadline = time.monotonic() + min(reader.conn.timeouts.lock, _REMOTE_SIGNER_TIMEOUT_SECONDS)
    while True:
        note = read_latest_checkpoint(reader)
        with reader.snapshot():
            signed = _require_valid(verify_anchor_checkpoint(reader, note))
        size = reader.size if size is None else size
        if signed.head.size >= size or time.monotonic() >= deadline:
            return signed
        time.sleep(_REMOTE_SIGNER_POLL_SECONDS)


def _require_valid(result: SignedHead | Finding) -> SignedHead:
    if isinstance(result, Finding):
        raise NotAnchored(result.message)
    return result


def save_checkpoint(reader: LogReader, key: SigningKey, state: TrustedState) -> SignedHead:
    """Sign the snapshot with `state`. The caller holds the anchor lock and has verified the log."""
    if state.effective_size < reader.size:
        location = format_event_range(state.effective_size, reader.size)
        raise NotAnchored(f"No valid MAC covers {location}; run `colibri verify`.")
    anchor, root = Anchor(reader.store.anchor_dir), state.log_root
    reader.conn.make_durable()
    note = sign_checkpoint(reader.size, root, key)
    anchor.write_ranges(state.ranges)
    anchor.write_checkpoint(note)
    publish_checkpoint(reader.conn)
    return SignedHead(note, TreeHead(key.verifier.name, reader.size, root), key.verifier)


def publish_checkpoint(conn: Connection) -> None:
    """Copy the anchor's checkpoint into a PostgreSQL store, for the other machines to read."""
    anchor = Anchor(conn.store.anchor_dir)
    if conn.store.postgres and (note := anchor.read_checkpoint()):
        conn.publish_checkpoint(PublishedCheckpoint(note, anchor.location))
