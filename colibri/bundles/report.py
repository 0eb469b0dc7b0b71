"""Results of verifying or importing a bundle or a saved proof."""

import msgspec

from colibri.bundles.format import BundleScope, Counts
from colibri.core.chain import VerificationResult
from colibri.core.errors import DamagedStore
from colibri.core.findings import Finding, Notice
from colibri.witness.bounds import Interval

_DEFAULT_ADVICE = "do not rely on this file, and request a new copy from its sender"


class BundleTask(msgspec.Struct, gc=False):
    task_id: str
    record_count: int = 0
    length: int = 0
    """The chain length at the last included thought."""
    hash: str = ""
    complete: bool = False
    """Whether the statement declares the task complete and its chain is unbroken from index 0."""


class BundleSession(msgspec.Struct, gc=False):
    session_id: str
    action_count: int = 0
    """The number of included members."""
    root_hash: str | None = None
    """The root hash of the seal, if the seal is included."""
    complete: bool = False
    """Whether every member is included and, if the session is sealed, they match its root."""


class BundleReport(VerificationResult, Counts, kw_only=True, omit_defaults=True):
    """The verification result. If `valid` is false, only findings and witness fields are set."""

    valid: bool
    kind: str
    """`bundle`, `proof`, `attestation` or `receipt`."""
    finding_count: int
    findings: list[Finding]
    notices: list[Notice]
    """Every acknowledged loss and key rotation. Empty for a saved proof."""
    origin: str | None = None
    size: int | None = None
    root_hash: str | None = None
    checkpoint: str | None = None
    extends_size: int | None = None
    """The size of the supplied checkpoint, which `checkpoint` is proved to extend."""
    created_at: str | None = None
    scope: BundleScope | None = None
    never_checked_count: int = 0
    task_count: int = 0
    session_count: int = 0
    tasks: list[BundleTask] = msgspec.field(default_factory=list)
    sessions: list[BundleSession] = msgspec.field(default_factory=list)
    entry: str | None = None
    """The entry proved by a saved proof."""
    witnessed_size: int | None = None
    """The number of events that every required witness and timestamp authority covers."""
    witnessed_at: str | None = None
    unwitnessed_count: int | None = None
    witness_delay_seconds: int | None = None
    intervals: list[Interval] = msgspec.field(default_factory=list)
    event_count: int
    record_count: int
    action_count: int
    erased_count: int
    withheld_count: int


class NotVerified(DamagedStore):
    """A bundle to import, or a new backup, failed verification. Nothing was stored."""

    def __init__(self, message: str, findings: list[Finding], finding_count: int) -> None:
        super().__init__(message, findings, finding_count)
        self.findings, self.finding_count = findings, finding_count

    def __str__(self) -> str:
        return f"{self.args[0]} {self.findings[0].message}"


def make_file_finding(
    kind: str, location: str, description: str, advice: str = _DEFAULT_ADVICE
) -> Finding:
    """Return a finding whose message has the subject `location` and predicate `description`."""
    message = f"{location[0].upper()}{location[1:]} {description}; {advice}."
    return Finding(kind=kind, place=location, message=message)


def make_bundle_report(
    kind: str, findings: list[Finding], finding_count: int, counts: Counts
) -> BundleReport:
    return BundleReport(
        **msgspec.structs.asdict(Counts() if finding_count else counts),
        valid=not finding_count,
        kind=kind,
        finding_count=finding_count,
        findings=findings,
        notices=[],
    )


class Imported(msgspec.Struct, kw_only=True, omit_defaults=True):
    source: str
    """`bundle`, `jsonl` or `typescript`."""
    imported_count: int
    """The number of imported thoughts or, for a bundle, events."""
    skipped_count: int
    """The number already imported by an earlier run."""
    never_checked_count: int = 0
    ignored_fields: list[str] = []
    root_hash: str | None = None
    message: str | None = None
