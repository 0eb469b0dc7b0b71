"""Acknowledging a loss or rotating the key, after which the log is signed again."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec

from colibri.append.appender import Appender
from colibri.append.authentication import make_commit_base
from colibri.append.batch import AppendEvents
from colibri.checkpoints.lifecycle import RecoveryPlan, plan_recovery, resume_signing
from colibri.checkpoints.signer import require_signer, verify_checkpoint
from colibri.checkpoints.trust import parse_trust, read_notices
from colibri.content.store import ContentStore
from colibri.core.authentication import Ranges, derive_commit_key
from colibri.core.entries import NOTICED, Entry, Loss, NewKey
from colibri.core.errors import Conflict, StorageError
from colibri.core.findings import Finding, Notice
from colibri.core.limits import require_text
from colibri.core.logs import get_logger
from colibri.core.notes import parse_unverified_head, try_parse_head
from colibri.core.sanitize import encode_salted_fields
from colibri.projections.contents import MISSING, check_body, load_contents
from colibri.projections.definitions import decode_rows
from colibri.projections.reader import LogReader
from colibri.projections.replay import rebuild_projections
from colibri.store import events, schema
from colibri.store.authentication import read_trusted_state

_MAX_ORIGIN_CHARS = 256
_READ_BATCH_EVENTS = 1024
_MAX_JSON_INTEGER = 2**53 - 1

logger = get_logger("append")


class Acknowledgement(msgspec.Struct, frozen=True):
    logged: list[Notice]
    checkpoint: str
    verifier_key: str
    size: int
    set_aside: list[str]
    """The quarantined files with the content of the lost events."""


def acknowledge_loss(
    reader: LogReader, reason: str, new_key: bool, checkpoint: str | None = None
) -> Acknowledgement:
    """Append a loss event, a key event or both, and sign the log. A rerun resumes after a crash.

    The events that `checkpoint` covers are trusted even if no MAC does.
    """
    require_text("reason", reason)
    if not new_key:
        require_signer(reader)
    if checkpoint is not None:
        _trust_checkpoint(reader, checkpoint)
    conn = reader.conn
    quarantined = _quarantine_orphans(reader) if plan_recovery(reader, new_key).loss_cause else []
    appended_seqs: set[int] = set()

    def commit_events(plan: RecoveryPlan) -> None:
        with conn.transaction():
            # Authenticate first: a migration must not decide what is trusted.
            reader.refresh()
            state = read_trusted_state(
                conn, reader.size, keys=plan.commit_keys, trusted_head=reader.trusted_head
            )
            schema.apply_migrations(conn)
            key = derive_commit_key(plan.key)
            base = make_commit_base(reader, state, key, state.effective_size)
            invalid_ranges = _find_invalid_contents(reader, base.ranges) if plan.loss_cause else ()
            request = AppendEvents(*_build_events(plan, reason, invalid_ranges))
            entries = Appender(conn, lambda _: base).append_request(request)
        appended_seqs.update(range(state.log_size, entries[-1].seq + 1))

    signed = resume_signing(reader, new_key, commit_events)
    with reader.snapshot():
        notices = [notice for notice in read_notices(reader) if notice.seq in appended_seqs]
    if reader.projections_invalid:  # they included the lost events
        for _ in rebuild_projections(reader):
            pass
    return Acknowledgement(notices, signed.note, str(signed.key), signed.head.size, quarantined)


def _trust_checkpoint(reader: LogReader, checkpoint: str) -> None:
    note = parse_trust(checkpoint, None).checkpoint or ""
    reader.trusted_head = parse_unverified_head(note)
    with reader.snapshot():
        reader.authenticate_log()
        result = verify_checkpoint(reader, note, "the supplied checkpoint")
    if isinstance(result, Finding):
        raise Conflict(f"Nothing was acknowledged. {result.message}")


def _quarantine_orphans(reader: LogReader) -> list[str]:
    """Quarantine the content of lost events. A failure must not prevent signing."""
    content_store = ContentStore(reader.conn)
    try:
        with content_store.lock_content():
            content_store.quarantine_orphans()
            return content_store.list_quarantined_paths()  # also those that an appender made
    except StorageError as error:
        logger.warning("The content of the lost events was not quarantined: %s", error)
        return []


def _find_invalid_contents(reader: LogReader, ranges: Ranges) -> Ranges:
    """Return the events of the unacknowledged `ranges` whose content no backup could restore.

    The content of the other unauthenticated events stays protected by verification.
    """
    losses = [loss for loss in reader.read_control_events(Loss) if loss.cause != NOTICED]
    invalid: list[tuple[int, int]] = []
    for start, end in ranges:
        if losses and losses[-1].seq > end:
            continue
        while rows := events.read_range(reader.conn, start, end, _READ_BATCH_EVENTS):
            start = rows[-1][0] + 1
            for entry, state, body in load_contents(reader, decode_rows(rows)):
                if state == MISSING or (body is not None and check_body(entry, body)):
                    first = (
                        invalid.pop()[0] if invalid and invalid[-1][1] == entry.seq else entry.seq
                    )
                    invalid.append((first, entry.seq + 1))
    return tuple(invalid)


def _build_events(
    plan: RecoveryPlan, reason: str, invalid_ranges: Ranges
) -> Iterator[tuple[Callable[..., Entry], bytes]]:
    if plan.loss_cause:
        incident = plan.incident and msgspec.to_builtins(plan.incident)
        yield (
            partial(
                Loss, cause=plan.loss_cause, invalid_ranges=invalid_ranges, **_get_lost_head(plan)
            ),
            encode_salted_fields(
                {"reason": reason, "checkpoint": plan.abandoned_note, "incident": incident}
            ),
        )
    if plan.starts_origin:
        head = plan.previous_head
        key_event = partial(
            NewKey,
            verifier_key=str(plan.key.verifier),
            previous_origin=plan.previous_origin,
            previous_size=min(head.size, _MAX_JSON_INTEGER) if head else None,
            previous_root=head.root.hex() if head else None,
        )
        yield key_event, encode_salted_fields({"reason": reason})


def _get_lost_head(plan: RecoveryPlan) -> dict[str, Any]:
    """Return the `lost_*` fields of a Loss: the head of the abandoned checkpoint, if any."""
    if head := try_parse_head(plan.abandoned_note):
        return {
            "lost_origin": head.origin[:_MAX_ORIGIN_CHARS],
            "lost_size": min(head.size, _MAX_JSON_INTEGER),
            "lost_root": head.root.hex(),
        }
    return {}
