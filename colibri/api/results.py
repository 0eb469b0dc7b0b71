"""Result types and default page sizes of the Log facade, for the server, viewer and CLI."""

from colibri.access.principals import Principal
from colibri.api.witnessing import WitnessSync
from colibri.append.actions import RecordedAction
from colibri.append.recovery import Acknowledgement
from colibri.append.sessions import StartedSession
from colibri.append.thoughts import NewThought
from colibri.bundles.backup import Backup
from colibri.bundles.encrypted_backup import Restored as Restored
from colibri.bundles.export import Exported
from colibri.bundles.format import BundleScope, Counts
from colibri.bundles.report import BundleReport, Imported, NotVerified
from colibri.ingest.transcripts.importing import ImportedTranscripts
from colibri.query.branches import DEFAULT_NODE_COUNT, ThoughtTree
from colibri.query.commit_history import CommitHistory
from colibri.query.file_history import Change, Changes
from colibri.query.filters import Filters
from colibri.query.flags import Flag
from colibri.query.follow import Event
from colibri.query.listing import (
    DEFAULT_PAGE_SIZE,
    RecordPage,
    SessionPage,
    SessionSummary,
    TaskPage,
    TaskSummary,
)
from colibri.query.proofs import Checkpoint, Proof
from colibri.query.records import StoredRecord
from colibri.query.rows import Row, RowBuilder
from colibri.query.search import DEFAULT_HIT_COUNT, SearchHit, SearchPage
from colibri.query.session_diff import SessionDiff
from colibri.query.session_proofs import (
    AttestedSeal,
    Diagnostics,
    Finalized,
    MemberProof,
    SessionRoot,
)
from colibri.query.summary import ActivitySummary, ConversationSummary, FlaggedCall
from colibri.query.usage import Usage, UsageReport, UsageRow
from colibri.retention.compact import RetainReport
from colibri.retention.holds import HoldEvent
from colibri.retention.receipts import MatchContext, Receipt
from colibri.store.tokens import Token
from colibri.verify.replay import ReplayReport
from colibri.verify.session import Audit, MemberResult
from colibri.witness.policy import WitnessOptions
from colibri.witness.status import WitnessStatus

__all__ = [
    "DEFAULT_HIT_COUNT",
    "DEFAULT_NODE_COUNT",
    "DEFAULT_PAGE_SIZE",
    "Acknowledgement",
    "ActivitySummary",
    "AttestedSeal",
    "Audit",
    "Backup",
    "BundleReport",
    "BundleScope",
    "Change",
    "Changes",
    "Checkpoint",
    "CommitHistory",
    "ConversationSummary",
    "Counts",
    "Diagnostics",
    "Event",
    "Exported",
    "Filters",
    "Finalized",
    "Flag",
    "FlaggedCall",
    "HoldEvent",
    "Imported",
    "ImportedTranscripts",
    "MatchContext",
    "MemberProof",
    "MemberResult",
    "NewThought",
    "NotVerified",
    "Principal",
    "Proof",
    "Receipt",
    "RecordPage",
    "RecordedAction",
    "ReplayReport",
    "RetainReport",
    "Row",
    "RowBuilder",
    "SearchHit",
    "SearchPage",
    "SessionDiff",
    "SessionPage",
    "SessionRoot",
    "SessionSummary",
    "StartedSession",
    "StoredRecord",
    "TaskPage",
    "TaskSummary",
    "ThoughtTree",
    "Token",
    "Usage",
    "UsageReport",
    "UsageRow",
    "WitnessOptions",
    "WitnessStatus",
    "WitnessSync",
]
