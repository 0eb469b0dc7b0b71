"""The public names, which the `colibri` package imports lazily."""

from colibri.api.evidence import (
    import_bundle,
    import_bundle_stream,
    restore_backup,
    restore_backup_stream,
    verify_bundle,
    verify_bundle_stream,
)
from colibri.api.log import Log, open_log
from colibri.api.sessions import Session
from colibri.api.sync import open_log_sync
from colibri.append.thoughts import NewThought
from colibri.bundles.report import BundleReport, NotVerified
from colibri.core.canonical import canonicalize, hash_content
from colibri.core.chain import (
    THOUGHT_TYPES,
    ZERO_HASH,
    ThoughtRecord,
    compute_hash,
)
from colibri.core.chain_rules import ChainVerdict, verify_chain
from colibri.core.errors import (
    Busy,
    ColibriError,
    Conflict,
    DamagedStore,
    Forbidden,
    InvalidParams,
    NewerFormat,
    NoRecords,
    NotAnchored,
    NotFinalized,
    NotFound,
    SessionExists,
    SessionSealed,
    StorageError,
)
from colibri.core.findings import Finding, Progress, Report
from colibri.core.session_tree import (
    EMPTY_TREE_ROOT,
    MerkleTree,
    ProofStep,
    build_merkle_tree,
    generate_proof,
    verify_proof,
)
from colibri.core.zones import ZoneBounds, compute_zone
from colibri.ingest.decorator import CaptureSession
from colibri.query.follow import Event
from colibri.query.records import StoredRecord

__all__ = [
    "EMPTY_TREE_ROOT",
    "THOUGHT_TYPES",
    "ZERO_HASH",
    "BundleReport",
    "Busy",
    "CaptureSession",
    "ChainVerdict",
    "ColibriError",
    "Conflict",
    "DamagedStore",
    "Event",
    "Finding",
    "Forbidden",
    "InvalidParams",
    "Log",
    "MerkleTree",
    "NewThought",
    "NewerFormat",
    "NoRecords",
    "NotAnchored",
    "NotFinalized",
    "NotFound",
    "NotVerified",
    "Progress",
    "ProofStep",
    "Report",
    "Session",
    "SessionExists",
    "SessionSealed",
    "StorageError",
    "StoredRecord",
    "ThoughtRecord",
    "ZoneBounds",
    "build_merkle_tree",
    "canonicalize",
    "compute_hash",
    "compute_zone",
    "generate_proof",
    "hash_content",
    "import_bundle",
    "import_bundle_stream",
    "open_log",
    "open_log_sync",
    "restore_backup",
    "restore_backup_stream",
    "verify_bundle",
    "verify_bundle_stream",
    "verify_chain",
    "verify_proof",
]
