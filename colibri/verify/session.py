"""The results of verifying a sealed session, or one of its members."""

import time
from collections.abc import Generator, Iterable, Iterator

import msgspec

from colibri.core.authentication import is_in_ranges
from colibri.core.chain import VerificationResult
from colibri.core.entries import Record, Seal
from colibri.core.errors import DamagedStore, NotFinalized
from colibri.core.findings import (
    MAX_FINDINGS,
    RESTORE_ADVICE,
    Finding,
    Progress,
    Report,
    make_event_finding,
)
from colibri.core.limits import check_name
from colibri.projections.lookup import make_session_not_found
from colibri.projections.reader import LogReader
from colibri.query.monitor import IntegrityMonitor
from colibri.query.session_proofs import SessionTreeCache, find_member, get_elapsed_ms
from colibri.verify.scopes import Scope
from colibri.verify.verifier import Verifier


class Audit(msgspec.Struct, frozen=True, kw_only=True):
    session_id: str
    root_hash: str
    total_actions: int
    verified_count: int
    failed_count: int
    integrity: str
    """`FULL`, or `COMPROMISED` if there is any finding."""
    erased_count: int
    finding_count: int
    findings: list[Finding]
    audit_time_ms: float

    def __bool__(self) -> bool:
        return not self.finding_count


class MemberResult(VerificationResult, msgspec.Struct, frozen=True):
    valid: bool
    action_id: str
    action_hash: str
    root_hash: str
    findings: list[Finding]
    verification_time_ms: float


def audit_session(reader: LogReader, session_id: str) -> Iterator[Progress | Audit]:
    """Verify the sealed session; yield progress updates, then the audit."""
    check_name("session_id", session_id)
    start_time, verifier = time.perf_counter(), Verifier(reader, Scope("session_id", session_id))
    report = yield from _run_verifier(verifier)
    seal_seq, collector = verifier.prefix.seal_seq, verifier.collector
    with reader.snapshot():
        seal = next(iter(reader.read_entries([seal_seq] if seal_seq else [])), None)
        unauthenticated = _find_unauthenticated_events(reader, verifier.prefix.seqs)
    if unauthenticated:
        report = msgspec.structs.replace(
            report,
            valid=False,
            findings=[*report.findings, *unauthenticated][:MAX_FINDINGS],
            finding_count=report.finding_count + len(unauthenticated),
        )
    if not isinstance(seal, Seal):
        if report.finding_count:
            raise DamagedStore(f"Session {session_id!r} has no seal. {report.findings[0].message}")
        if not verifier.prefix.seqs:
            raise make_session_not_found(session_id)
        raise NotFinalized(
            f"Session {session_id!r} is not sealed yet; seal it with merkle_finalize first."
        )
    total = max(seal.action_count, 0)
    missing_count = max(total - collector.record_count - collector.action_count, 0)
    altered_ids = {
        f.id for f in report.findings if f.session_id == session_id and f.kind != "bad_link"
    }
    failed_count = (
        missing_count + len(altered_ids - {None}) + report.finding_count - len(report.findings)
    )
    if not failed_count and any(finding.seq == seal.seq for finding in report.findings):
        failed_count = total  # the seal does not identify the member that differs
    yield Audit(
        session_id=session_id,
        root_hash=seal.root_hash,
        total_actions=total,
        verified_count=max(total - failed_count, 0),
        failed_count=min(failed_count, total),
        integrity="FULL" if report.valid else "COMPROMISED",
        erased_count=report.erased_count,
        finding_count=report.finding_count,
        findings=report.findings,
        audit_time_ms=get_elapsed_ms(start_time),
    )


def verify_member(
    reader: LogReader, trees: SessionTreeCache, session_id: str, action_id: str
) -> MemberResult:
    """Verify one member's content, entry, seal and checkpoint. Call it outside a snapshot."""
    start_time = time.perf_counter()
    with reader.snapshot():
        seal, member, leaf = find_member(reader, session_id, action_id)
        unauthenticated = _find_unauthenticated_events(reader, [member.seq, seal.seq])
        has_proof = trees.get_proof_path(reader, seal, leaf) is not None
    verifier = Verifier(reader, Scope("session_id", session_id), only_seqs={member.seq, seal.seq})
    report = next(update for update in verifier.run() if isinstance(update, Report))
    findings = [f for f in report.findings if not _is_other_member_altered(f, member)]
    if report.finding_count > len(report.findings):
        findings = report.findings
    findings = findings + unauthenticated
    if not (findings or has_proof):
        description = "does not hash to its session's root: it or another member was modified"
        findings = [make_event_finding(member, "altered", f"{description}; {RESTORE_ADVICE}")]
        reader.get_shared(IntegrityMonitor).record_failure(findings)
    return MemberResult(
        not findings, action_id, leaf.hex(), seal.root_hash, findings, get_elapsed_ms(start_time)
    )


def _find_unauthenticated_events(reader: LogReader, seqs: Iterable[int]) -> list[Finding]:
    """Return a finding for each of `seqs` in a logged range: these results have no notices."""
    ranges = reader.trusted.ranges
    entries = reader.read_entries(s for s in seqs if is_in_ranges(ranges, s)) if ranges else []
    description = "is unauthenticated: nothing proves that Colibri wrote it"
    return [make_event_finding(entry, "unauthenticated", description) for entry in entries]


def _is_other_member_altered(finding: Finding, member: Record) -> bool:
    is_other_member = finding.session_id == member.session_id and finding.seq != member.seq
    return finding.kind == "altered" and finding.id is not None and is_other_member


def _run_verifier(verifier: Verifier) -> Generator[Progress, None, Report]:
    for update in verifier.run():
        if isinstance(update, Report):
            report = update
        else:
            yield update
    return report
