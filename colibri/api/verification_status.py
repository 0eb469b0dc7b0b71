"""A store's current verification status: an earlier result combined with the latest checkpoint."""

import logging
from collections.abc import Iterator

import msgspec

from colibri.checkpoints.signer import SignedHead, read_latest_checkpoint
from colibri.checkpoints.trust import Trust, verify_checkpoints
from colibri.core.errors import ColibriError, DamagedStore
from colibri.core.findings import Finding, Progress, Report, make_corruption_finding
from colibri.core.times import format_timestamp, get_time_ms
from colibri.projections.reader import LogReader
from colibri.store.events import read_roots
from colibri.verify.scopes import Scope
from colibri.verify.verifier import Verifier
from colibri.witness.policy import NO_WITNESSES, WitnessPolicy

logger = logging.getLogger("colibri.api")


class TrustOptions(msgspec.Struct, frozen=True):
    """The options of `colibri verify` that specify trusted keys and requirements."""

    trust: Trust = Trust()
    allow_offline_archives: bool = False
    witness_policy: WitnessPolicy = NO_WITNESSES


class CompletedVerification(msgspec.Struct, frozen=True):
    report: Report
    timestamp: str
    """The start time. A later change to an event that was already checked is not detected."""
    root: bytes | None


class VerificationHistory(msgspec.Struct, frozen=True):
    """The verification results that a caller has accumulated."""

    last: CompletedVerification | None = None
    progress: Progress | None = None
    """Set while a verification is running."""
    error: str | None = None
    """The reason that the latest verification did not complete."""
    read_findings: tuple[Finding, ...] = ()
    """Findings from individual reads that no later verification has re-examined."""


class VerificationStatus(msgspec.Struct, frozen=True):
    history: VerificationHistory
    trust: Trust
    size: int = 0
    signed_head: SignedHead | None = None
    checkpoint_findings: list[Finding] = []

    @property
    def report(self) -> Report | None:
        return self.history.last.report if self.history.last else None

    @property
    def _sources(self) -> list[Report | Progress]:
        return [source for source in (self.report, self.history.progress) if source is not None]

    @property
    def findings(self) -> list[Finding]:
        """The verification's findings, then one other finding for each remaining location."""
        findings = [finding for source in self._sources for finding in source.findings]
        locations = set(map(_get_location, findings))
        for finding in (*self.checkpoint_findings, *self.history.read_findings):
            if (location := _get_location(finding)) not in locations:
                locations.add(location)
                findings.append(finding)
        return [*dict.fromkeys(findings)]

    @property
    def finding_count(self) -> int:
        return max([len(self.findings), *(source.finding_count for source in self._sources)])

    @property
    def state(self) -> str:
        """The overall state. Only `verified` means that every event passed every check."""
        if self.finding_count:
            return "broken"
        if self.history.progress:
            return "running"
        if self.report is None or self.history.error:
            return "unverified"
        if self.report.notices or self.report.unchecked_count:
            return "qualified"
        return "verified" if self.report.anchored_size >= self.size else "partial"


def _get_location(finding: Finding) -> str | int:
    return finding.place if finding.seq is None else finding.seq


def run_verification(
    reader: LogReader, options: TrustOptions, scope: Scope | None = None
) -> Iterator[Progress | CompletedVerification]:
    """Verify the store, or only `scope`, yielding progress and then the result."""
    started_at = format_timestamp(get_time_ms())
    offline = options.allow_offline_archives
    verifier = Verifier(
        reader,
        scope,
        options.trust,
        allow_offline_archives=offline,
        witness_policy=options.witness_policy,
    )
    for step in verifier.run():
        if isinstance(step, Report):
            yield CompletedVerification(step, started_at, _read_root(reader, step.event_count))
        else:
            yield step


def read_verification_status(
    reader: LogReader, history: VerificationHistory, trust: Trust
) -> VerificationStatus:
    """Check the latest checkpoint and `history.last` in O(log n). Call this outside a snapshot."""
    try:
        note = read_latest_checkpoint(reader)
        with reader.snapshot():
            results = verify_checkpoints(reader, note, trust)
            signed_head, last = results[-1], history.last
            findings = [result for result in results if isinstance(result, Finding)]
            if findings or isinstance(signed_head, Finding):
                return VerificationStatus(history, trust, reader.size, None, findings)
            if last and last.report.valid:
                root = _read_root(reader, last.report.event_count)
                findings = [] if root == last.root else [_make_fork_finding(last)]
            return VerificationStatus(history, trust, reader.size, signed_head, findings)
    except DamagedStore as error:
        finding = make_corruption_finding("its tables", error)
        return VerificationStatus(history, trust, checkpoint_findings=[finding])
    except ColibriError as error:
        return VerificationStatus(msgspec.structs.replace(history, error=str(error)), trust)


def _read_root(reader: LogReader, size: int) -> bytes | None:
    try:
        return read_roots(reader.conn, [(0, size)])[0]
    except DamagedStore as error:
        logger.debug("Cannot read the root at size %d: %s", size, error)
        return None


def _make_fork_finding(last: CompletedVerification) -> Finding:
    return Finding(
        kind="forked",
        place="the log",
        message=f"The log no longer starts with the {last.report.event_count:,} events verified at "
        f"{last.timestamp}: it was rolled back or replaced together with its anchor directory. If "
        "that was intended, restart the viewer.",
    )
