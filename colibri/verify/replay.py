"""Rebuild the projections from the log, or compare them with it."""

import time
from collections.abc import Iterator

import msgspec

from colibri.core.chain import VerificationResult
from colibri.core.findings import Finding, Progress, Report
from colibri.projections.reader import LogReader
from colibri.projections.replay import rebuild_projections
from colibri.projections.search_check import check_index
from colibri.projections.search_index import read_indexed_size, update_index
from colibri.verify.verifier import Verifier


class ReplayReport(VerificationResult, msgspec.Struct, frozen=True, kw_only=True):
    valid: bool
    """Whether the projections now match the log."""
    rebuilt: bool
    event_count: int
    findings: list[Finding] = []
    duration_ms: int


def replay_projections(reader: LogReader, check: bool) -> Iterator[Progress | ReplayReport]:
    """Rebuild the projections or, if `check`, only compare them with the log.

    The search index is rebuilt up to its previous size; the next search indexes the remainder.
    """
    start_time, findings = time.monotonic(), []
    if check:
        for update in Verifier(reader, projections_only=True).run():
            if isinstance(update, Report):
                size, findings = update.event_count, update.findings
            else:
                yield update
        for progress in check_index(reader):
            findings += progress.findings
            yield progress
    else:
        with reader.snapshot():
            indexed_size = read_indexed_size(reader)
        for progress in rebuild_projections(reader):
            size = progress.total
            yield progress
        yield from update_index(reader, indexed_size)
    yield ReplayReport(
        valid=not findings,
        rebuilt=not check,
        event_count=size,
        findings=findings,
        duration_ms=round(1000 * (time.monotonic() - start_time)),
    )
