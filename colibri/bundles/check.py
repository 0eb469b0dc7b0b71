"""Verify a bundle in one pass, without a store, against a key supplied by the caller.

Memory use is one small state per task and session, plus 32 bytes per member of an open session
and the entries of control events and erased records.
"""

import logging
from collections.abc import Generator, Iterator
from contextlib import closing
from hashlib import sha256
from itertools import islice
from pathlib import Path

import msgspec

from colibri.bundles.control_events import ControlEvents
from colibri.bundles.cosignatures import add_witnessed_fields, finish_file_check, make_prefix_test
from colibri.bundles.format import (
    BUNDLE_VERSION,
    BundleLine,
    BundleScope,
    BundleSelection,
    Counts,
    Statement,
    count_line,
    decode_line,
    encode_line,
    list_gap_nodes,
    open_statement,
    parse_hashes,
)
from colibri.bundles.proofs import TrustRoot, check_saved_proof, read_saved_proof
from colibri.bundles.report import (
    BundleReport,
    BundleSession,
    BundleTask,
    make_bundle_report,
    make_file_finding,
)
from colibri.core import tree
from colibri.core.authentication import Ranges, is_in_ranges
from colibri.core.canonical import hash_content
from colibri.core.chain_rules import describe_broken_link, is_seal_valid
from colibri.core.coverage import is_covered_by_span
from colibri.core.entries import (
    FORMAT_VERSIONS,
    Action,
    Cosignature,
    Entry,
    Erasure,
    Format,
    Genesis,
    Seal,
    SessionStart,
    Thought,
    Unreadable,
    decode_entry,
)
from colibri.core.errors import BadNote, InvalidParams
from colibri.core.findings import MAX_FINDINGS, Finding, Progress
from colibri.core.notes import TreeHead, VerifierKey, try_parse_head
from colibri.core.tree import HASH_SIZE
from colibri.projections.contents import check_body
from colibri.store.files import FilePath
from colibri.store.user_files import get_size_bytes, read_lines, resolve_input_file
from colibri.verify.chunks import SEAL_MISMATCH, FindingCollector

logger = logging.getLogger("colibri.bundles")

_MAX_LISTED_ITEMS = 1000
"""The maximum number of tasks, and of sessions, listed in a report."""
_MAX_LOG_EVENTS = 2**53
_MAX_DEFERRED_FINDINGS = 100_000


def verify_file(
    path: FilePath, trust_root: TrustRoot
) -> Generator[Progress | BundleReport, None, None]:
    """Verify a bundle or a saved proof; raise InvalidParams if `path` is neither."""
    file = resolve_input_file(path)
    if saved := read_saved_proof(file):
        yield check_saved_proof(saved, trust_root)
    elif is_bundle(file):
        yield from BundleCheck(file, trust_root).run()
    else:
        raise InvalidParams(
            f"{file} is not a bundle, a saved log_proof or merkle_attest response, or an erasure "
            "receipt in UTF-8. Save a record's proof with `colibri prove ID --json`."
        )


def is_bundle(file: Path) -> bool:
    """Return whether `file` starts like a bundle, even if its header is corrupt or missing."""
    with closing(read_lines(file)) as batches:
        lines = [decode_line(data) for _, data in next(batches, ([], 0))[0][:4]]
    entries = [line.entry for line in lines if line.entry and not line.checkpoint]  # not a proof
    return any(line.colibri_bundle is not None for line in lines) or '"seq":' in "".join(entries)


class BundleCheck:
    """Verify a bundle's line order, tree, checkpoint and statement."""

    def __init__(self, file: Path, trust_root: TrustRoot) -> None:
        self.digest = sha256()
        """The digest of the lines before the statement."""
        self._file, self._trust_root, self._collector = file, trust_root, FindingCollector()
        self._validator = _EventValidator(BundleScope(), self._collector)
        self._header: BundleLine | None = None
        self._checkpoint: BundleLine | None = None
        self._statement: str | None = None
        self._line_count = self._size = 0
        self._frontier: list[bytes] = []
        self._root_at_trusted_size: bytes | None = None
        self._is_malformed = self._is_newer_format = False
        self._newer_format_seqs: list[int] = []
        self._witness_findings = FindingCollector()
        self._witness_check = trust_root.create_witness_check(self._witness_findings.add_findings)

    def run(self) -> Iterator[Progress | BundleReport]:
        total_bytes = get_size_bytes(self._file)
        for batch, read_bytes in read_lines(self._file):
            for line_number, data in batch:
                if error := self._add_line(line_number, data):
                    self._report_malformed(line_number, error)
            yield self._collector.make_progress(read_bytes, total_bytes)
        yield self._build_report()

    def _add_line(self, line_number: int, data: bytes) -> str | None:
        """Process one line; return a description of the error if it is malformed or misplaced."""
        line = decode_line(data)
        if self._statement is not None:
            return "comes after the statement"
        if line.statement is not None:
            self._statement = line.statement
            is_exact = data == encode_line(BundleLine(statement=line.statement))
            return None if is_exact else "contains data other than the statement"
        self.digest.update(data + b"\n")
        self._line_count += 1
        if self._line_count == 1 and line.colibri_bundle is not None:
            self._header, self._is_newer_format = line, line.colibri_bundle != BUNDLE_VERSION
            self._validator = _EventValidator(line.scope or BundleScope(), self._collector)
        elif self._checkpoint:
            return "comes after the checkpoint"
        elif line.colibri_bundle is not None:
            return "is a header, which is valid only as the first line"
        elif (entry_bytes := line.entry_bytes) is not None:
            return self._add_event(line_number, line, entry_bytes)
        elif line.proof is not None:
            return self._add_gap(line_number, parse_hashes(line.proof), line.next)
        elif line.checkpoint is not None:
            self._checkpoint = line
        else:
            return "is not a valid bundle line"
        return None

    def _add_event(self, line_number: int, line: BundleLine, data: bytes) -> str | None:
        entry = decode_entry(seq := self._size, data)
        if self._witness_check:
            root = tree.fold_frontier(self._frontier) if type(entry) is Cosignature else b""
            self._witness_check.add_event(
                entry, make_prefix_test(seq, root, line.consistency_proof)
            )
        (hashes,) = tree.append_leaves(self._frontier, seq, [data])
        self._advance_size(1)
        if type(entry) is Unreadable and line.entry is not None:
            self._is_newer_format |= bool(entry.unknown_kind)
            return f"is not event {seq}: a line was removed, added or modified"
        if isinstance(entry, Genesis | Format) and entry.format_version not in FORMAT_VERSIONS:
            self._newer_format_seqs.append(seq)
        self._validator.add_event(line_number, line, entry, hashes[:HASH_SIZE])
        return None

    def _add_gap(self, line_number: int, hashes: list[bytes], end: int) -> str | None:
        nodes = list(list_gap_nodes(self._size, min(end, _MAX_LOG_EVENTS)))
        if self._validator.scope.is_whole_store:
            self._report_malformed(line_number, "omits events from a whole-store bundle")
        if not nodes or len(nodes) != len(hashes) or not all(hashes) or end > _MAX_LOG_EVENTS:
            return "is not a valid proof for the omitted events"
        for (level, index), node_hash in zip(nodes, hashes, strict=True):
            tree.append_node(self._frontier, index, node_hash)
            self._advance_size(1 << level)
        return None

    def _advance_size(self, leaf_count: int) -> None:
        self._size += leaf_count
        if self._size == self._trust_root.size:
            self._root_at_trusted_size = tree.fold_frontier(self._frontier)

    def _report_malformed(self, line_number: int, description: str) -> None:
        """Report only the first malformed line, because it displaces all later lines."""
        if not self._is_malformed:
            self._add_finding("altered", f"line {line_number}", description)
        self._is_malformed = True

    def _add_finding(self, kind: str, location: str, description: str) -> None:
        self._collector.add_findings([make_file_finding(kind, location, description)])

    def _build_report(self) -> BundleReport:
        collector, validator, head = self._collector, self._validator, None
        ranges = validator.control_events.list_ranges()
        collector.add_findings(validator.list_deferred_findings(ranges))
        self._is_newer_format |= not all(is_in_ranges(ranges, s) for s in self._newer_format_seqs)
        # 1. The trusted key signed the statement, and the statement's digest matches the lines.
        statement = self._open_statement()
        if isinstance(statement, Finding):
            collector.findings.insert(0, statement)
            collector.finding_count += 1
        elif self._is_newer_format:
            raise InvalidParams(f"{self._file} has a newer format; upgrade colibri-trail.")
        elif not self._is_malformed:
            # 2. The events and proofs hash to the root of a checkpoint signed by the same key.
            head = self._check_checkpoint()
            # 3. The events match the statement's scope and counts.
            collector.add_findings(validator.check_completeness())
            collector.add_findings(
                validator.control_events.check_erasures(validator.scope.is_whole_store)
            )
            header_scope = self._header and self._header.scope
            if (statement.scope, statement.counts) != (header_scope, validator.counts):
                description = "has a scope or counts that do not match the events"
                self._add_finding("altered", "the statement", description)
        witnessed = None
        if self._witness_check and self._checkpoint and head and isinstance(statement, Statement):
            # 4. Each required witness covers every event, and no commit time contradicts one.
            witnessed = finish_file_check(
                self._witness_check, head, self._checkpoint.cosignatures, statement.created_at
            )
            collector.add_findings(self._witness_findings.findings)
            omitted_count = self._witness_findings.finding_count - MAX_FINDINGS
            collector.finding_count += max(0, omitted_count)
        report = make_bundle_report(
            "bundle", collector.findings, collector.finding_count, validator.counts
        )
        if self._witness_check and witnessed:
            add_witnessed_fields(report, self._witness_check, witnessed)
        if report.valid:
            assert head
            assert self._checkpoint
            assert isinstance(statement, Statement)
            report.origin, report.size, report.root_hash = head.origin, head.size, head.root.hex()
            report.checkpoint = self._checkpoint.checkpoint
            report.extends_size = self._trust_root.size
            report.created_at, report.scope = statement.created_at, statement.scope
            report.notices = validator.control_events.list_notices()
            report.never_checked_count = validator.never_checked_count
            report.task_count, report.session_count = len(validator.tasks), len(validator.sessions)
            report.tasks = list(islice(validator.tasks.values(), _MAX_LISTED_ITEMS))
            report.sessions = list(islice(validator.sessions.values(), _MAX_LISTED_ITEMS))
        return report

    def _get_current_key(self) -> VerifierKey:
        """Return the trusted public key under the origin of the bundle's checkpoint."""
        head = try_parse_head(self._checkpoint.checkpoint if self._checkpoint else None)
        return self._trust_root.key.with_name(head.origin) if head else self._trust_root.key

    def _open_statement(self) -> Statement | Finding:
        if self._statement is None:
            description = "does not end in a signed statement"
            return make_file_finding("truncated", "the bundle", description)
        try:
            statement = open_statement(self._statement, self._get_current_key())
        except BadNote as error:
            description = f"is not signed by this key ({error})"
            advice = "check the key and the file"
            earlier_keys = self._validator.control_events.list_keys()[:-1]
            if any(self._trust_root.key.matches_text(key) for _, key in earlier_keys):
                description += ", and the file claims that the key was replaced"
                advice = "get the current key from the log's owner, never from the file"
            return make_file_finding("bad_signature", "the statement", description, advice)
        if statement.line_count != self._line_count:
            description = (
                f"signs {statement.line_count:,} lines, but there are {self._line_count:,}"
            )
        elif statement.sha256 != self.digest.hexdigest():
            description = "has a sha256 that does not match the lines: one was modified or moved"
        else:
            return statement
        return make_file_finding("altered", "the statement", description)

    def _check_checkpoint(self) -> TreeHead | None:
        """Return the bundle's tree head, or None if its signature or root is invalid."""
        trust_root, keys = self._trust_root, self._validator.control_events.list_keys()
        line = self._checkpoint or BundleLine()
        try:
            head = trust_root.open_checkpoint(line.checkpoint or "")
            if not keys or keys[0][0] != 0 or keys[-1][1] != str(self._get_current_key()):
                raise BadNote("The genesis and key events specify a different key, or none.")
        except BadNote as error:
            self._add_finding("bad_signature", "the checkpoint", f"is not valid ({error})")
            return None
        if (self._size, tree.fold_frontier(self._frontier)) != (head.size, head.root):
            description = "has a size or root that does not match the events"
            self._add_finding("altered", "the checkpoint", description)
            return None
        # The auditor's checkpoint must be signed by the key that was current at its size.
        earlier_key = [key for seq, key in keys if seq < (trust_root.size or 1)][-1]
        try:
            earlier_keys = [VerifierKey.parse(earlier_key)]
        except BadNote as error:  # check_consistency then reports bad_signature
            logger.debug("Invalid verifier key in %s: %s", self._file, error)
            earlier_keys = []
        has_proof = line.since_size == trust_root.size
        proof = parse_hashes(line.consistency_proof or []) if has_proof else None
        self._collector.add_findings(
            trust_root.check_consistency(
                head, earlier_keys, root=self._root_at_trusted_size, proof=proof
            )
        )
        return head


class _OpenSession(msgspec.Struct, gc=False):
    thought_count: int = 0
    leaves: bytearray = msgspec.field(default_factory=bytearray)


class _ErasedRange(msgspec.Struct, gc=False):
    """The range of the events that cite one erasure, and their common task and session."""

    first_seq: int
    last_seq: int
    task_id: str | None
    session_id: str | None


class _EventValidator:
    """Apply the content, link, seal and erasure rules to a bundle's events, in log order."""

    def __init__(self, scope: BundleScope, collector: FindingCollector) -> None:
        self.scope, self.counts = scope, Counts()
        self.tasks: dict[str, BundleTask] = {}
        self.sessions: dict[str, BundleSession] = {}
        self.control_events = ControlEvents()
        self.never_checked_count = 0
        self._collector, self._selection = collector, BundleSelection(scope)
        self._open_sessions: dict[str, _OpenSession] = {}
        self._erased_ranges: dict[int, _ErasedRange] = {}
        self._session_task_ids: set[str | None] = set()
        self._line_number = 0
        self._deferred_findings: list[tuple[int, int, Finding]] = []
        """A finding is dropped if an unauthenticated event lies between its two `seq` values."""

    def add_event(self, line_number: int, line: BundleLine, entry: Entry, leaf: bytes) -> None:
        self._line_number = line_number
        count_line(self.counts, entry, line)
        self._check_content(line, entry)
        if type(entry) is Thought:
            self.never_checked_count += entry.never_checked
            self._add_thought(entry)
        if isinstance(entry, (Thought, Action)):
            if entry.session_id:
                self._add_member(entry, entry.session_id, leaf)
            if type(entry) is Action and entry.conversation_id:
                self._session_task_ids.add(entry.conversation_id)
        elif type(entry) is SessionStart:
            self._selection.add_session_start(entry)
            self._session_task_ids.add(entry.task_id)
            self._check_step(entry, entry.session_id)
        elif type(entry) is Seal:
            self._add_seal(entry)
        elif type(entry) is Erasure:
            self._check_erasure(entry)
        elif type(entry) is Unreadable:
            self._defer_finding(entry, "altered", "is not a valid entry")
        self.control_events.add_event(entry, line.content, line.erased_by)

    def check_completeness(self) -> Iterator[Finding]:
        """Yield a finding for each cited erasure, scoped task or scoped session that is missing."""
        for seq, erased in self._erased_ranges.items():
            description = f"has no content, and the erasure that it cites (event {seq}) is missing"
            yield make_file_finding("missing", f"event {erased.first_seq}", description)
        description = "is in the bundle's scope, but has no events"
        for task_id in self.scope.tasks if not self.scope.has_time_range else ():
            if task_id not in self.tasks and task_id not in self._session_task_ids:
                yield make_file_finding("missing", f"task {task_id!r}", description)
        for session_id in self.scope.sessions:
            if session_id not in self.sessions:
                yield make_file_finding("missing", f"session {session_id!r}", description)

    def list_deferred_findings(self, ranges: Ranges) -> list[Finding]:
        """Return the deferred findings that the unauthenticated `ranges` do not account for."""
        return [
            finding
            for first_seq, last_seq, finding in self._deferred_findings
            if not any(start <= last_seq and first_seq < end for start, end in ranges)
        ]

    def _add_finding(self, entry: Entry, kind: str, description: str) -> None:
        self._collector.add_findings([self._make_finding(entry, kind, description)])

    def _defer_finding(
        self, entry: Entry, kind: str, description: str, depends_on_earlier: bool = False
    ) -> None:
        """Add a finding unless `entry`, or an earlier event that it may follow, is forged."""
        finding = self._make_finding(entry, kind, description)
        if len(self._deferred_findings) < _MAX_DEFERRED_FINDINGS:
            first_seq = 0 if depends_on_earlier else entry.seq
            self._deferred_findings.append((first_seq, entry.seq, finding))
        else:
            self._collector.add_findings([finding])

    def _make_finding(self, entry: Entry, kind: str, description: str) -> Finding:
        location = f"line {self._line_number}"
        finding = make_file_finding(kind, location, f"(event {entry.seq}) {description}")
        fields = {name: getattr(entry, name, None) for name in ("id", "task_id", "session_id")}
        return msgspec.structs.replace(finding, seq=entry.seq, **fields)

    def _check_content(self, line: BundleLine, entry: Entry) -> None:
        if line.content is not None:
            if check_body(entry, body := line.content.encode()):
                field = "hash" if hash_content(body) == entry.content_hash else "content_hash"
                self._add_finding(entry, "altered", f"does not match its {field}")
        elif line.erased_by is not None:
            owner = getattr(entry, "task_id", None), getattr(entry, "session_id", None)
            erased = self._erased_ranges.setdefault(
                line.erased_by, _ErasedRange(entry.seq, 0, *owner)
            )
            erased.last_seq = entry.seq
            erased.task_id = erased.task_id if erased.task_id == owner[0] else None
            erased.session_id = erased.session_id if erased.session_id == owner[1] else None
        elif entry.content_hash is not None:
            is_declared = (
                self.scope.no_content or getattr(entry, "id", 0) in self._selection.withheld
            )
            if not (line.withheld and is_declared):
                description = "has no content, but is not erased or withheld"
                self._defer_finding(entry, "missing", description)

    def _check_erasure(self, erasure: Erasure) -> None:
        erased = self._erased_ranges.pop(erasure.seq, None)
        if erased and not all(
            is_covered_by_span(erasure, seq, erased.task_id, erased.session_id)
            for seq in (erased.first_seq, erased.last_seq)
        ):
            self._add_finding(erasure, "missing", "does not cover every event that cites it")

    def _is_complete(self, id: str, requested_ids: set[str]) -> bool:
        """Return whether the scope requires every event of the task or session `id`."""
        return self.scope.is_whole_store or (id in requested_ids and not self.scope.has_time_range)

    def _add_thought(self, entry: Thought) -> None:
        if (task := self.tasks.get(entry.task_id)) is None:
            complete = self._is_complete(entry.task_id, self._selection.tasks)
            task = self.tasks[entry.task_id] = BundleTask(entry.task_id, complete=complete)
        if not self._collector.links.add_thought(
            entry.task_id, entry.chain_index, entry.prev_hash, entry.hash, not task.complete
        ):
            description = describe_broken_link(in_task=True)
            self._defer_finding(entry, "bad_link", description, not task.complete)
        task.record_count += 1
        task.length, task.hash = entry.chain_index + 1, entry.hash

    def _check_step(self, entry: Entry, session_id: str) -> BundleSession:
        """Check the order of a start, member or seal, and return its session's summary."""
        if (session := self.sessions.get(session_id)) is None:
            complete = self._is_complete(session_id, self._selection.whole_sessions)
            session = self.sessions[session_id] = BundleSession(session_id, complete=complete)
        if not self._collector.links.add_session_event(entry, not session.complete):
            description = describe_broken_link(in_task=False)
            self._defer_finding(entry, "bad_link", description, not session.complete)
        return session

    def _add_member(self, entry: Thought | Action, session_id: str, leaf: bytes) -> None:
        self._check_step(entry, session_id).action_count += 1
        members = self._open_sessions.setdefault(session_id, _OpenSession())
        members.thought_count += type(entry) is Thought
        members.leaves += leaf

    def _add_seal(self, seal: Seal) -> None:
        session = self._check_step(seal, seal.session_id)
        members = self._open_sessions.pop(seal.session_id, _OpenSession())
        session.root_hash = seal.root_hash
        session.complete |= session.action_count >= seal.action_count
        if session.complete:
            data = bytes(members.leaves)
            leaves = [data[i : i + HASH_SIZE] for i in range(0, len(data), HASH_SIZE)]
            if not is_seal_valid(seal, leaves, members.thought_count):
                description = f"is a seal that {SEAL_MISMATCH}"
                self._defer_finding(seal, "altered", description, depends_on_earlier=True)
