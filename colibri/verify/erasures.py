"""Check that the erasures which account for missing content are signed and respect holds."""

from collections.abc import Iterator, Sequence

from colibri.checkpoints.signer import read_latest_checkpoint
from colibri.content.store import MISSING, ContentStore
from colibri.core.coverage import Coverage
from colibri.core.entries import Entry, Erasure
from colibri.core.findings import RESTORE_ADVICE, Finding, make_event_finding
from colibri.core.hold_rules import has_erasable_content
from colibri.core.notes import try_parse_head
from colibri.projections.contents import load_coverage
from colibri.projections.reader import LogReader
from colibri.query.integrity import check_holds, list_erasures


def check_erasures(
    reader: LogReader, entries: Sequence[Entry], anchored_size: int
) -> list[Finding]:
    """Check the erased `entries`. `anchored_size` is 0 if the checkpoint is a finding."""
    if not (coverage := load_coverage(reader, Erasure)):
        return []
    erased = [e for e in entries if coverage.covers_entry(e) and has_erasable_content(e)]
    if not erased:
        return []
    findings, erasures = [*check_holds(reader, erased)], list_erasures(reader, erased)
    if anchored_size and any(erasure.seq >= anchored_size for erasure in erasures):
        findings += _check_signatures(reader, erased, erasures, anchored_size)
    return findings


def _check_signatures(
    reader: LogReader, erased: list[Entry], erasures: list[Erasure], anchored_size: int
) -> Iterator[Finding]:
    # A concurrent erasure is signed before its bytes are removed, so read the checkpoint again.
    head = try_parse_head(read_latest_checkpoint(reader))
    signed_size, signed = max(anchored_size, head.size if head else 0), Coverage()
    for erasure in erasures:
        if erasure.seq < signed_size:
            signed.add_span(erasure)
    description = (
        "has lost its content, and no checkpoint covers the erasure that accounts for it; supply "
        f"a later checkpoint, or {RESTORE_ADVICE}"
    )
    for entry, state, _ in ContentStore(reader.conn).get(erased, signed):
        if state == MISSING:
            yield make_event_finding(entry, "missing", description)
