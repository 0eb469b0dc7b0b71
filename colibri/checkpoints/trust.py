"""Opening the snapshot to verify, and checking it against the trusted checkpoints."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from colibri.checkpoints.cosigners import find_witness_conflicts
from colibri.checkpoints.signer import (
    SignedHead,
    find_remote_signer,
    find_unacknowledged_incident,
    find_verifier_key,
    select_signing_key,
    verify_anchor_checkpoint,
    verify_checkpoint,
)
from colibri.core.entries import Loss, NewKey, Unauthenticated
from colibri.core.errors import BadNote, InvalidParams
from colibri.core.findings import Finding, Notice
from colibri.core.notes import SigningKey, VerifierKey, normalize_note, parse_unverified_head
from colibri.core.sanitize import decode_salted_fields
from colibri.projections.contents import load_contents
from colibri.projections.reader import LogReader
from colibri.store.anchor import Anchor

NoticeEntry = Loss | NewKey | Unauthenticated


class Trust(msgspec.Struct, frozen=True):
    """A checkpoint and a verifier key that the caller stores independently of the log."""

    checkpoint: str | None = None
    key: VerifierKey | None = None


class Anchoring(msgspec.Struct):
    findings: list[Finding] = []
    anchored_size: int = 0
    verifier_key: str | None = None
    caveat: str | None = None
    """A description of what this machine cannot verify."""


def parse_trust(checkpoint: str | None, key: str | None) -> Trust:
    """Parse the caller's arguments. A malformed `checkpoint` raises BadNote; it is no finding."""
    if not (isinstance(checkpoint, str | None) and isinstance(key, str | None)):
        raise InvalidParams("checkpoint and key must be strings, as returned by `checkpoint()`.")
    note = None if checkpoint is None else normalize_note(checkpoint)
    if note is not None:
        try:
            parse_unverified_head(note)
        except BadNote as error:
            raise BadNote(f"The supplied checkpoint is malformed. {error}") from None
    return Trust(note, None if key is None else VerifierKey.parse(key.strip()))


@contextmanager
def open_anchored_snapshot(reader: LogReader, trust: Trust) -> Iterator[Anchoring]:
    """Open a snapshot after reading the checkpoint, so that an intact log always extends it."""
    anchor = Anchor(reader.store.anchor_dir)
    remote = find_remote_signer(reader)
    note, keys = (
        (remote.note, None)
        if remote
        else (anchor.read_checkpoint(), _read_keys_if_permitted(anchor))
    )
    with reader.snapshot():
        results = verify_checkpoints(reader, note, trust)
        signed = [result for result in results if isinstance(result, SignedHead)]
        findings = [result for result in results if isinstance(result, Finding)]
        size = max(
            (s.head.size for s in signed if not trust.key or trust.key.matches(s.key)), default=0
        )
        if not findings and not trust.checkpoint and size < reader.size and keys is not None:
            # Read again: a new key may have been logged since the first read.
            key = select_signing_key(reader, keys + (_read_keys_if_permitted(anchor) or []))
            findings += [key] if isinstance(key, Finding) else []
        findings = findings or find_witness_conflicts(reader)
        # A key event after `size` is not covered by a checkpoint.
        current_key = find_verifier_key(reader, size or reader.size)
        caveat = None
        if remote and not trust.checkpoint:
            caveat = (
                f"The checkpoint came from the database, as the anchor is at {remote.signer}. "
                "To rule out that both were rolled back or replaced, verify there, or supply one."
            )
        yield Anchoring(findings, size, str(current_key) if current_key else None, caveat)


def verify_checkpoints(
    reader: LogReader, note: str | None, trust: Trust
) -> list[SignedHead | Finding]:
    """Verify `trust.checkpoint` and the anchor's `note`. One of the two is required."""
    results = (
        [_verify_supplied_checkpoint(reader, trust.checkpoint, trust.key, note)]
        if trust.checkpoint
        else []
    )
    if note is not None or not trust.checkpoint:
        results.append(
            verify_anchor_checkpoint(reader, note, None if trust.checkpoint else trust.key)
        )
    elif finding := find_unacknowledged_incident(reader):
        results.append(finding)
    return results


def _verify_supplied_checkpoint(
    reader: LogReader, supplied: str, key: VerifierKey | None, note: str | None
) -> SignedHead | Finding:
    """Verify `supplied`, accepting an earlier key of the log if `key` signed a later `note`."""
    label = "the supplied checkpoint"
    result = verify_checkpoint(reader, supplied, label, key)
    if key and note and isinstance(result, Finding):
        latest = verify_checkpoint(reader, note, label, key)
        if (
            isinstance(latest, SignedHead)
            and parse_unverified_head(supplied).size <= latest.head.size
        ):
            return verify_checkpoint(reader, supplied, label)
    return result


def _read_keys_if_permitted(anchor: Anchor) -> list[SigningKey] | None:
    """Return the anchor's keys, or None for an auditor without read access to the key file."""
    is_unreadable = os.path.exists(anchor.key_file) and not os.access(anchor.key_file, os.R_OK)
    return None if is_unreadable else anchor.read_keys()


def make_notice(entry: NoticeEntry, content: str | bytes | None) -> Notice:
    return Notice(
        kind=entry.kind,
        seq=entry.seq,
        timestamp=entry.timestamp,
        reason=decode_salted_fields(content).get("reason"),
        cause=getattr(entry, "cause", None),
        lost_size=getattr(entry, "lost_size", None),
        lost_root=getattr(entry, "lost_root", None),
        verifier_key=getattr(entry, "verifier_key", None),
        first_seq=getattr(entry, "first_seq", None),
    )


def read_notices(reader: LogReader) -> list[Notice]:
    range_ends = [end for _, end in reader.trusted.ranges]
    entries: list[NoticeEntry] = [
        *reader.read_control_events(Loss),
        *reader.read_control_events(NewKey),
        *(e for e in reader.read_entries(range_ends) if isinstance(e, Unauthenticated)),
    ]
    entries.sort(key=lambda entry: entry.seq)
    return [make_notice(entry, body) for entry, _, body in load_contents(reader, entries)]
