"""Verify checkpoints, saved proofs, attestations and receipts against the auditor's trust root."""

import json
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple, Unpack, cast

import msgspec

from colibri.bundles.cosignatures import add_witnessed_fields, finish_file_check
from colibri.bundles.format import BundleLine, Counts, count_line, parse_hashes
from colibri.bundles.report import BundleReport, make_bundle_report, make_file_finding
from colibri.checkpoints.trust import parse_trust
from colibri.core import tree
from colibri.core.entries import Entry, Erasure, Seal, Unreadable, decode_entry
from colibri.core.errors import BadNote, BadProof, InvalidParams
from colibri.core.findings import MAX_FINDINGS, Finding
from colibri.core.notes import (
    MAX_NOTE_BYTES,
    TreeHead,
    VerifierKey,
    get_first_origin,
    open_checkpoint,
    parse_unverified_head,
)
from colibri.query.proofs import Proof
from colibri.query.session_proofs import AttestedSeal, make_attestation
from colibri.retention.receipts import Receipt, is_receipt_consistent
from colibri.store.files import translate_file_errors
from colibri.store.user_files import MAX_LINE_CHARS, get_size_bytes
from colibri.witness.bounds import WitnessCheck
from colibri.witness.policy import WitnessOptions, parse_policy

Document = Proof | AttestedSeal | Receipt
_REPORT_KINDS = {Proof: "proof", AttestedSeal: "attestation", Receipt: "receipt"}


class SavedProof(NamedTuple):
    document: Document
    is_exact: bool
    """Whether the file has no extra or duplicate field, which a reader could mistake for proved."""


class TrustRoot:
    """The auditor's verifier key and, optionally, an earlier checkpoint and required witnesses."""

    def __init__(
        self, key: str | None, checkpoint: str | None = None, **options: Unpack[WitnessOptions]
    ) -> None:
        self._policy = parse_policy(**options)
        trust = parse_trust(checkpoint, key)
        if trust.key is None:
            raise InvalidParams(
                "key is required: pass the log's verifier key, as printed by `colibri checkpoint`. "
                "Do not take it from the bundle itself."
            )
        self.key, self.note = trust.key, trust.checkpoint
        self.size = parse_unverified_head(self.note).size if self.note else None

    def create_witness_check(
        self, add_findings: Callable[[Sequence[Finding]], None]
    ) -> WitnessCheck | None:
        """Return a new check, or None if no witness or timestamp authority is required."""
        policy = self._policy
        return WitnessCheck(policy, self.key.name, add_findings) if policy.verifiers else None

    def open_checkpoint(self, note: str) -> TreeHead:
        """Return the head in `note`; raise BadNote unless the key signed it for the key's log."""
        head = open_checkpoint(note, [self.key.with_name(parse_unverified_head(note).origin)])
        if get_first_origin(head.origin) != get_first_origin(self.key.name):
            raise BadNote(f"Origin mismatch: expected {self.key.name!r}, got {head.origin!r:.80}.")
        return head

    def check_consistency(
        self,
        head: TreeHead,
        keys: Iterable[VerifierKey],
        *,
        root: bytes | None = None,
        proof: Sequence[bytes] | None = None,
    ) -> list[Finding]:
        """Check that `head` extends the auditor's checkpoint, which one of `keys` must have signed.

        This requires either the log's `root` at that checkpoint's size or a consistency `proof`.
        """
        if self.note is None:
            return []

        def make_findings(kind: str, description: str, *advice: str) -> list[Finding]:
            return [make_file_finding(kind, "the supplied checkpoint", description, *advice)]

        try:
            origin = parse_unverified_head(self.note).origin
            earlier = open_checkpoint(self.note, [key.with_name(origin) for key in keys])
            if get_first_origin(earlier.origin) != get_first_origin(head.origin):
                raise BadNote(f"Its origin is {earlier.origin!r:.80}, not {head.origin!r}.")
        except BadNote as error:
            return make_findings("bad_signature", f"is not this log's ({error})", "check the files")
        if earlier.size > head.size:
            return make_findings(
                "truncated",
                f"covers {earlier.size:,} events and this file only {head.size:,}: the file is "
                "older, or the log was rolled back",
            )
        root = {0: tree.EMPTY_ROOT, head.size: head.root}.get(earlier.size, root)
        if root is None and proof is None:
            advice = "request a bundle exported with --since-checkpoint and that checkpoint"
            return make_findings("unanchored", "has no consistency proof in this file", advice)
        try:
            if root is None:
                tree.check_consistency(
                    earlier.size, earlier.root, head.size, head.root, proof or []
                )
            elif root != earlier.root:
                raise BadProof(f"Root mismatch: expected {earlier.root.hex()}, got {root.hex()}.")
        except BadProof:
            description = f"does not match the first {earlier.size:,} events of this log"
            return make_findings(
                "forked", f"{description}: history was rewritten", "keep both files"
            )
        return []


def read_saved_proof(file: Path) -> SavedProof | None:
    """Return the document in `file`, with or without the MCP envelope, or None if it has none."""
    if get_size_bytes(file) > MAX_NOTE_BYTES and not _is_possible_receipt(file):
        return None
    try:
        with translate_file_errors(f"read {file}"):
            root = msgspec.json.decode(text := file.read_text(encoding="utf-8-sig"), type=dict)
        data = root.get("data", root)
        names = data if isinstance(data, dict) else {}
        kind = AttestedSeal if "attestation" in names else Receipt if "proofs" in names else Proof
        document = cast(Document, msgspec.convert(data, kind))
        encodings = map(msgspec.json.encode, (document, {"ok": True, "data": document}))
        return SavedProof(document, _parse_json_pairs(text) in map(_parse_json_pairs, encodings))
    except (msgspec.DecodeError, ValueError, RecursionError):
        return None


def check_saved_proof(saved: SavedProof, trust_root: TrustRoot) -> BundleReport:
    document, kind, counts = saved.document, _REPORT_KINDS[type(saved.document)], Counts()
    if isinstance(document, Receipt):
        proofs = document.proofs
    else:
        proofs = [document if isinstance(document, Proof) else document.seal]
    entries = [decode_entry(proof.index, proof.entry.encode()) for proof in proofs]
    head, findings = _check_proofs(proofs, entries, trust_root)
    if isinstance(document, AttestedSeal) and not (
        isinstance(entries[0], Seal) and document.attestation == make_attestation(entries[0])
    ):
        findings.append(make_file_finding("altered", "the attestation", "does not match its seal"))
    if isinstance(document, Receipt) and proofs and not is_receipt_consistent(document, entries):
        findings.append(make_file_finding("altered", "the receipt", "does not match its events"))
    if not saved.is_exact:
        description = f"has fields that are not part of the {kind}"
        findings.append(make_file_finding("altered", "the file", description))
    witnessed = None
    if (check := trust_root.create_witness_check(findings.extend)) and head and not findings:
        for entry in sorted(entries, key=lambda entry: entry.seq):
            check.add_dated_event(entry)
        cosignatures = [cosigned for proof in proofs for cosigned in proof.cosignatures or ()]
        witnessed = finish_file_check(check, head, cosignatures)
    for entry in entries:
        count_line(counts, entry, BundleLine())
        if isinstance(document, Receipt) and isinstance(entry, Erasure):
            counts.erased_count += entry.count
    report = make_bundle_report(kind, findings[:MAX_FINDINGS], len(findings), counts)
    if check and witnessed:
        add_witnessed_fields(report, check, witnessed)
    if report.valid and head:
        report.origin, report.size, report.root_hash = head.origin, head.size, head.root.hex()
        report.checkpoint, report.extends_size = proofs[0].checkpoint, trust_root.size
        report.entry = None if isinstance(document, Receipt) else proofs[0].entry
    return report


def _check_proofs(
    proofs: list[Proof], entries: list[Entry], trust_root: TrustRoot
) -> tuple[TreeHead | None, list[Finding]]:
    """Return the tree head that all `proofs` share, and their findings."""
    if not proofs:
        description = "has no proof: it is from a dry run, erased nothing, or had no checkpoint"
        return None, [make_file_finding("unanchored", "the receipt", description)]
    try:
        head = trust_root.open_checkpoint(proofs[0].checkpoint)
        key = str(trust_root.key.with_name(head.origin))
        if any(proof.verifier_key != key for proof in proofs):
            raise BadNote(f"The file's verifier_key differs from the supplied key {key}.")
        if any(proof.checkpoint != proofs[0].checkpoint for proof in proofs):
            raise BadNote("The proofs have different checkpoints.")
    except BadNote as error:
        description = f"is not valid for this key ({error})"
        return None, [make_file_finding("bad_signature", "the checkpoint", description)]
    findings = []
    for proof, entry in zip(proofs, entries, strict=True):
        try:
            leaf, path = tree.hash_leaf(proof.entry.encode()), parse_hashes(proof.proof)
            tree.check_inclusion(leaf, proof.index, head.size, path, head.root)
            if isinstance(entry, Unreadable) and not entry.unknown_kind:
                raise BadProof(f"The entry is not valid for index {proof.index}.")
        except BadProof as error:
            location = "the entry" if len(proofs) == 1 else f"the entry of event {proof.index}"
            description = f"has an invalid inclusion proof ({error})"
            findings.append(make_file_finding("altered", location, description))
    return head, findings or trust_root.check_consistency(head, [trust_root.key])


def _is_possible_receipt(file: Path) -> bool:
    """Detect a receipt, which has one proof per event and so can exceed MAX_NOTE_BYTES."""
    with translate_file_errors(f"read {file}"), file.open("rb") as stream:
        prefix = stream.read(4096)
    return get_size_bytes(file) <= MAX_LINE_CHARS and b'"already_erased_count"' in prefix


def _parse_json_pairs(text: str | bytes) -> object:
    """Parse each JSON object as a sorted list of pairs, which preserves duplicate keys."""
    return json.loads(text, object_pairs_hook=partial(sorted, key=itemgetter(0)))
