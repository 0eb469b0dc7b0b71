"""Verification, proof and replay methods, and verification of a store by address."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial
from typing import Unpack

from colibri.api.runtime import FacadeBase, Runtime, run_to_completion
from colibri.api.spool import prepare_evidence
from colibri.append.recovery import Acknowledgement, acknowledge_loss
from colibri.checkpoints.trust import parse_trust
from colibri.core.errors import NotAStore, NotFound
from colibri.core.findings import Finding, Progress, Report
from colibri.core.limits import check_optional_names
from colibri.query import proofs
from colibri.store.connection import LOCK_TIMEOUT_SECONDS
from colibri.store.connection_thread import await_shielded
from colibri.store.files import FilePath
from colibri.store.location import find_server_url, locate_store
from colibri.verify.replay import ReplayReport, replay_projections
from colibri.verify.scopes import Scope
from colibri.verify.verifier import Verifier, check_missing_database, make_failure_report
from colibri.witness.policy import WitnessOptions, parse_policy


class VerificationMethods(FacadeBase):
    def verify_stream(
        self,
        task_id: str | None = None,
        *,
        checkpoint: str | None = None,
        key: str | None = None,
        allow_offline_archives: bool = False,
        witnesses: Sequence[str] = (),
        tsa_roots: Sequence[str] = (),
        witnessed_since: str | None = None,
        max_delay: str | None = None,
    ) -> AsyncGenerator[Progress | Report, None]:
        """Yield progress updates with new findings, then the report, without blocking writers.

        `checkpoint` and `key` are an externally stored checkpoint and verifier key. `witnesses`
        (verifier keys) and `tsa_roots` (PEM texts) must each have signed a checkpoint of the log.
        """
        check_optional_names(task_id=task_id)
        trust = parse_trust(checkpoint, key)
        policy = parse_policy(
            witnesses=witnesses,
            tsa_roots=tsa_roots,
            witnessed_since=witnessed_since,
            max_delay=max_delay,
        )
        scope = None if task_id is None else Scope("task_id", task_id)
        return self.runtime.run_job(
            lambda reader: Verifier(
                reader,
                scope,
                trust,
                allow_offline_archives=allow_offline_archives,
                witness_policy=policy,
            ).run()
        )

    async def verify(
        self,
        task_id: str | None = None,
        *,
        checkpoint: str | None = None,
        key: str | None = None,
        allow_offline_archives: bool = False,
        witnesses: Sequence[str] = (),
        tsa_roots: Sequence[str] = (),
        witnessed_since: str | None = None,
        max_delay: str | None = None,
    ) -> Report:
        """Return the report of `verify_stream`. An invalid log does not raise an exception."""
        updates = self.verify_stream(
            task_id,
            checkpoint=checkpoint,
            key=key,
            allow_offline_archives=allow_offline_archives,
            witnesses=witnesses,
            tsa_roots=tsa_roots,
            witnessed_since=witnessed_since,
            max_delay=max_delay,
        )
        return await run_to_completion(updates, Report)

    async def checkpoint(self, since_size: int | None = None) -> proofs.Checkpoint:
        """Return a signed checkpoint, with a consistency proof from `since_size` if passed."""
        await prepare_evidence(self.runtime)
        return await self.runtime.run_on_reader(proofs.get_checkpoint, since_size)

    async def prove(self, id: str) -> proofs.Proof:
        """Return the inclusion proof of record `id` under a signed checkpoint."""
        await prepare_evidence(self.runtime)
        return await self.runtime.run_on_reader(proofs.prove_record, id)

    def replay_stream(
        self, *, check: bool = False
    ) -> AsyncGenerator[Progress | ReplayReport, None]:
        return self.runtime.run_job(partial(replay_projections, check=check), write=not check)

    async def replay(self, *, check: bool = False) -> ReplayReport:
        """Rebuild every projection from the log or, with `check`, only compare them with it."""
        return await run_to_completion(self.replay_stream(check=check), ReplayReport)

    async def acknowledge(
        self, reason: str, *, new_key: bool = False, checkpoint: str | None = None
    ) -> Acknowledgement:
        """Record an incident, a lost anchor or a key rotation, so that signing can resume.

        `checkpoint` is a restored backup's own; it authenticates the events that it covers.
        """
        updates = self.runtime.run_job(
            lambda reader: iter([acknowledge_loss(reader, reason, new_key, checkpoint)]), write=True
        )
        return await run_to_completion(updates, Acknowledgement)


async def verify_store_stream(
    db: FilePath | None = None,
    task_id: str | None = None,
    *,
    checkpoint: str | None = None,
    key: str | None = None,
    allow_offline_archives: bool = False,
    **options: Unpack[WitnessOptions],
) -> AsyncGenerator[Progress | Report, None]:
    """Open the store at `db` read-only and yield the updates of `Log.verify_stream`.

    If the database is missing but its anchor is not, yield a failed report instead of raising.
    """
    store = await asyncio.to_thread(locate_store, db, read_only=True)
    runtime = Runtime(store, LOCK_TIMEOUT_SECONDS)
    try:
        await runtime.open(False)
        updates = VerificationMethods(runtime).verify_stream(
            task_id,
            checkpoint=checkpoint,
            key=key,
            allow_offline_archives=allow_offline_archives,
            **options,
        )
        async with aclosing(updates):
            async for update in updates:
                yield update
    except (NotFound, NotAStore):
        if not (finding := await asyncio.to_thread(check_missing_database, store)):
            raise
        yield make_failure_report(finding, task_id)
    finally:
        await await_shielded(runtime.close())


def find_missing_database(db: FilePath | None = None) -> Finding | None:
    """Return a finding if the anchor of `db` covers events but the database is missing. Blocks."""
    return None if find_server_url(db) else check_missing_database(locate_store(db))
