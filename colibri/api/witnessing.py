"""Methods that configure witnesses and timestamp authorities, and submit checkpoints to them."""

import asyncio
import logging
from importlib import import_module

import msgspec

from colibri.api.runtime import FacadeBase, Runtime
from colibri.api.spool import prepare_evidence
from colibri.checkpoints.cosigners import (
    Cosigner,
    CosignerFiles,
    HistoryConflict,
    find_witness_conflicts,
)
from colibri.checkpoints.signer import SignedHead, require_signer, sign_log
from colibri.core.errors import ColibriError, NotFound
from colibri.core.findings import Finding
from colibri.core.times import get_time_ms
from colibri.projections.reader import LogReader
from colibri.witness import history, status
from colibri.witness.history import Submission
from colibri.witness.status import WitnessStatus

logger = logging.getLogger("colibri.witness")

SUBMISSION_TIMEOUT_SECONDS = 10.0
_MAX_ROUND_COUNT = 3


class WitnessSync(msgspec.Struct, frozen=True, kw_only=True):
    valid: bool
    """False if a witness has cosigned a larger or divergent tree."""
    failed_count: int
    witnesses: list[WitnessStatus]
    findings: list[Finding]


class WitnessMethods(FacadeBase):
    async def add_witness(
        self,
        url: str,
        *,
        key: str | None = None,
        tsa_root: str | None = None,
        every: str | None = None,
    ) -> WitnessStatus:
        """Configure the witness with `key`, or the timestamp authority with the PEM `tsa_root`.

        A running server submits new events `every` such age. Nothing is contacted yet.
        """
        await _require_writable_signer(self.runtime)
        cosigner = await asyncio.to_thread(status.make_cosigner, url, key, tsa_root, every)
        await asyncio.to_thread(status.add_cosigner, self.runtime.store, cosigner)
        return await self.runtime.run_in_snapshot(status.read_witness_status, cosigner)

    async def list_witnesses(self) -> list[WitnessStatus]:
        """Return each configured witness and timestamp authority, with its last cosignature."""
        return await self.runtime.run_in_snapshot(status.list_witness_statuses)

    async def remove_witness(self, selector: str) -> WitnessStatus:
        """Stop submitting to the cosigner whose id, URL or key is `selector`. Its events remain."""
        await _require_writable_signer(self.runtime)
        store = self.runtime.store
        cosigner = await asyncio.to_thread(status.find_cosigner, store, selector)
        removed = await self.runtime.run_in_snapshot(status.read_witness_status, cosigner)
        await asyncio.to_thread(CosignerFiles(store).remove_cosigner, cosigner)
        return removed

    async def sync_witnesses(self, *, timeout: float = SUBMISSION_TIMEOUT_SECONDS) -> WitnessSync:
        """Submit a checkpoint to every witness and timestamp authority, and log their signatures.

        A failed submission does not raise an exception.
        """
        await _require_writable_signer(self.runtime)
        cosigners = await list_cosigners(self.runtime)
        if not cosigners:
            raise NotFound("No witness is configured; add one with `colibri witness add`.")
        await prepare_evidence(self.runtime)
        submission = await _sync_cosigners(self.runtime, cosigners, timeout)
        findings = await self.runtime.run_in_snapshot(find_witness_conflicts)
        return WitnessSync(
            valid=not findings,
            failed_count=len(submission.errors),
            witnesses=await self.list_witnesses(),
            findings=findings,
        )


async def _require_writable_signer(runtime: Runtime) -> None:
    if runtime.store.read_only:
        raise runtime.store.make_read_only_error()
    await runtime.run_on_reader(require_signer)


async def list_cosigners(runtime: Runtime) -> list[Cosigner]:
    return await asyncio.to_thread(CosignerFiles(runtime.store).list_cosigners)


async def sync_due_cosigners(runtime: Runtime) -> None:
    """Submit to each cosigner whose interval has elapsed. A server calls this periodically."""
    if await list_cosigners(runtime) and (
        due := await runtime.run_in_snapshot(status.list_due_cosigners)
    ):
        await _sync_cosigners(runtime, due, SUBMISSION_TIMEOUT_SECONDS)


async def _sync_cosigners(
    runtime: Runtime, cosigners: list[Cosigner], timeout: float
) -> Submission:
    submission = await submit_log(runtime, cosigners, timeout)
    if submission.cosigned:
        await runtime.writer.submit_request(history.AppendCosignatures(submission.cosigned))
    await asyncio.to_thread(_save_results, CosignerFiles(runtime.store), cosigners, submission)
    return submission


def _save_results(files: CosignerFiles, cosigners: list[Cosigner], submission: Submission) -> None:
    configured_ids = {cosigner.id for cosigner in files.list_cosigners()}
    for cosigner in cosigners:
        if cosigner.id in submission.cosigned or cosigner.id not in configured_ids:
            files.clear_failures(cosigner)
            continue
        message, previous = submission.errors[cosigner.id], files.read_failure(cosigner)
        if conflict := submission.conflicts.get(cosigner.id):
            files.save_conflict(cosigner, conflict)
        if not previous or previous.message != message:
            level = logging.ERROR if conflict else logging.WARNING
            logger.log(level, "%s did not sign the checkpoint. %s", cosigner.url, message)
        files.save_failure(cosigner, message, get_time_ms())


async def submit_log(
    runtime: Runtime, cosigners: list[Cosigner], timeout: float = SUBMISSION_TIMEOUT_SECONDS
) -> Submission:
    """Sign the log and submit that checkpoint to all `cosigners`, without holding a lock.

    Another process may submit a later checkpoint first. A witness's larger size is therefore a
    conflict only if it exceeds a checkpoint that was signed after its response.
    """
    await asyncio.to_thread(import_module, "colibri.witness.client")  # it takes 200 ms
    from colibri.witness import client

    async def read_proof(old_size: int, size: int) -> list[bytes]:
        return await runtime.run_in_snapshot(history.read_consistency_proof, old_size, size)

    async def submit_to_cosigner(cosigner: Cosigner) -> None:
        old_size = await runtime.run_in_snapshot(_read_old_size, cosigner, signed)
        try:
            submission.cosigned[cosigner.id] = await client.submit_checkpoint(
                http, cosigner, signed, old_size, read_proof, timeout
            )
        except ColibriError as error:
            submission.errors[cosigner.id] = str(error)
            if isinstance(error, client.HistoryMismatch):
                witness_sizes[cosigner] = error.size

    async with await asyncio.to_thread(client.create_http_client) as http:
        latest = await runtime.run_on_reader(sign_log)
        for _ in range(_MAX_ROUND_COUNT):
            signed, submission = latest, Submission(latest)
            witness_sizes: dict[Cosigner, int] = {}
            await asyncio.gather(*map(submit_to_cosigner, cosigners))
            latest = await runtime.run_on_reader(sign_log) if witness_sizes else signed
            is_superseded = False
            for cosigner, size in witness_sizes.items():
                if signed.head.size < size <= latest.head.size:
                    is_superseded = True
                    submission.errors[cosigner.id] = "A later checkpoint was submitted first."
                else:
                    submission.conflicts[cosigner.id] = _make_conflict(cosigner, signed, size)
            if not is_superseded:
                break
    return submission


def _read_old_size(reader: LogReader, cosigner: Cosigner, signed: SignedHead) -> int:
    """Return the size that the witness last cosigned for this origin, according to the log."""
    heads = (head for _, head in history.read_latest_cosignatures(reader, cosigner.id))
    origin, size = signed.head.origin, signed.head.size
    return next((head.size for head in heads if head.origin == origin and head.size <= size), 0)


def _make_conflict(cosigner: Cosigner, signed: SignedHead, size: int) -> HistoryConflict:
    is_longer = size > signed.head.size
    description = (
        f"but the log had {signed.head.size:,}: it was rolled back"
        if is_longer
        else "which the log does not extend: history was rewritten"
    )
    return HistoryConflict(
        signed.head.origin,
        "truncated" if is_longer else "forked",
        f"The witness at {cosigner.url} reports that it cosigned {size:,} events, {description}, "
        "or a copy of the store is in use. Restore the newer copy and run `colibri witness sync`, "
        "or record the loss with `colibri acknowledge`.",
    )
