"""Export, import and backup methods, and the bundle functions that need no open log."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from contextlib import aclosing
from datetime import datetime
from functools import partial
from typing import Unpack

from colibri.api.forwarding import require_store
from colibri.api.runtime import FacadeBase, Runtime, run_job_in_thread, run_to_completion
from colibri.api.spool import run_evidence_job
from colibri.api.witnessing import list_cosigners, submit_log
from colibri.bundles.backup import Backup, create_backup
from colibri.bundles.check import verify_file
from colibri.bundles.encrypted_backup import (
    Restored,
    create_encrypted_backup,
    restore_encrypted_backup,
)
from colibri.bundles.encryption import parse_recipients, run_on_plaintext
from colibri.bundles.export import Exported, export_bundle, make_scope
from colibri.bundles.proofs import TrustRoot
from colibri.bundles.report import BundleReport, Imported
from colibri.bundles.restore import restore_bundle
from colibri.checkpoints.trust import parse_trust
from colibri.core.findings import Progress
from colibri.ingest.importers.files import import_records
from colibri.store.files import FilePath
from colibri.store.location import locate_store
from colibri.witness.policy import WitnessOptions


class EvidenceMethods(FacadeBase):
    def export_stream(
        self,
        path: FilePath,
        *,
        tasks: Iterable[str] = (),
        sessions: Iterable[str] = (),
        since: str | datetime | None = None,
        until: str | datetime | None = None,
        no_content: bool = False,
        withhold: Iterable[str] = (),
        since_checkpoint: str | None = None,
        encrypt_to: Iterable[str] = (),
    ) -> AsyncGenerator[Progress | Exported, None]:
        scope = make_scope(tasks, sessions, since, until, no_content, withhold)
        note = parse_trust(since_checkpoint, None).checkpoint
        recipients = parse_recipients(encrypt_to)
        job = partial(
            export_bundle, path=path, scope=scope, since_checkpoint=note, recipients=recipients
        )
        return run_evidence_job(self.runtime, _run_export(self.runtime, job))

    async def export(
        self,
        path: FilePath,
        *,
        tasks: Iterable[str] = (),
        sessions: Iterable[str] = (),
        since: str | datetime | None = None,
        until: str | datetime | None = None,
        no_content: bool = False,
        withhold: Iterable[str] = (),
        since_checkpoint: str | None = None,
        encrypt_to: Iterable[str] = (),
    ) -> Exported:
        """Write a signed bundle of `tasks` and `sessions`, or of the whole store, to `path`.

        `withhold` lists the ids of records whose content is omitted. `since_checkpoint` is the
        auditor's earlier checkpoint, and `encrypt_to` lists age recipients. The write is atomic,
        also under cancellation.
        """
        updates = self.export_stream(
            path,
            tasks=tasks,
            sessions=sessions,
            since=since,
            until=until,
            no_content=no_content,
            withhold=withhold,
            since_checkpoint=since_checkpoint,
            encrypt_to=encrypt_to,
        )
        return await run_to_completion(updates, Exported)

    def import_records_stream(self, path: FilePath) -> AsyncGenerator[Progress | Imported, None]:
        job = partial(import_records, path=path, mask=self.runtime.mask_thoughts)
        return self.runtime.run_job(job, write=True)

    async def import_records(self, path: FilePath) -> Imported:
        """Append the thoughts in `path`, a JSON Lines file or a TypeScript Colibri database.

        One invalid record rejects the whole file. Call it again to resume after an interruption.
        """
        return await run_to_completion(self.import_records_stream(path), Imported)

    def backup_stream(
        self, folder: FilePath, *, with_key: bool = False, encrypt_to: Iterable[str] = ()
    ) -> AsyncGenerator[Progress | Backup, None]:
        if recipients := parse_recipients(encrypt_to):
            job = partial(
                create_encrypted_backup,
                output_directory=folder,
                with_key=with_key,
                recipients=recipients,
            )
        else:
            job = partial(create_backup, output_directory=folder, with_key=with_key)
        return run_evidence_job(self.runtime, self.runtime.run_job(job))

    async def backup(
        self, folder: FilePath, *, with_key: bool = False, encrypt_to: Iterable[str] = ()
    ) -> Backup:
        """Copy the store into the directory `folder` without blocking writers.

        With age recipients in `encrypt_to`, the copy is one encrypted file. Raise NotVerified if
        the copy fails verification.
        """
        updates = self.backup_stream(folder, with_key=with_key, encrypt_to=encrypt_to)
        return await run_to_completion(updates, Backup)


async def _run_export(
    runtime: Runtime, job: Callable[..., Iterator[Progress | Exported]]
) -> AsyncGenerator[Progress | Exported, None]:
    """Run `job` with a new checkpoint that the configured witnesses were asked to sign."""
    cosigners = await list_cosigners(runtime)
    submission = await submit_log(runtime, cosigners) if cosigners else None
    async with aclosing(runtime.run_job(partial(job, submission=submission))) as updates:
        async for update in updates:
            yield update


def verify_bundle_stream(
    path: FilePath,
    *,
    key: str,
    checkpoint: str | None = None,
    identity: FilePath | None = None,
    **options: Unpack[WitnessOptions],
) -> AsyncGenerator[Progress | BundleReport, None]:
    job = partial(verify_file, trust_root=TrustRoot(key, checkpoint, **options))
    return run_job_in_thread(run_on_plaintext(job, path, identity))


async def verify_bundle(
    path: FilePath,
    *,
    key: str,
    checkpoint: str | None = None,
    identity: FilePath | None = None,
    **options: Unpack[WitnessOptions],
) -> BundleReport:
    """Verify the bundle, saved proof, attestation or receipt at `path` against `key`.

    If `checkpoint` is passed, the file must also prove that the log extends it. `identity` is the
    age key file for an encrypted bundle. `options` are `witnesses`, `tsa_roots`, `witnessed_since`
    and `max_delay`, as for `Log.verify`.
    """
    return await run_to_completion(
        verify_bundle_stream(path, key=key, checkpoint=checkpoint, identity=identity, **options),
        BundleReport,
    )


async def import_bundle_stream(
    path: FilePath,
    db: FilePath | None = None,
    *,
    key: str,
    anchor_dir: FilePath | None = None,
    identity: FilePath | None = None,
) -> AsyncGenerator[Progress | Imported, None]:
    require_store(db, "Importing a bundle")
    trust_root, store = (
        TrustRoot(key),
        await asyncio.to_thread(locate_store, db, anchor_dir=anchor_dir),
    )
    job = partial(restore_bundle, store=store, trust_root=trust_root)
    async with aclosing(run_job_in_thread(run_on_plaintext(job, path, identity))) as updates:
        async for update in updates:
            yield update


async def import_bundle(
    path: FilePath,
    db: FilePath | None = None,
    *,
    key: str,
    anchor_dir: FilePath | None = None,
    identity: FilePath | None = None,
) -> Imported:
    """Atomically create the store `db` from the whole-store bundle at `path`."""
    updates = import_bundle_stream(path, db, key=key, anchor_dir=anchor_dir, identity=identity)
    return await run_to_completion(updates, Imported)


def restore_backup_stream(
    path: FilePath,
    output_directory: FilePath | None,
    *,
    identity: FilePath,
    key: str | None = None,
    checkpoint: str | None = None,
) -> AsyncGenerator[Progress | Restored, None]:
    trust = parse_trust(checkpoint, key)
    return run_job_in_thread(restore_encrypted_backup(path, output_directory, identity, trust))


async def restore_backup(
    path: FilePath,
    output_directory: FilePath | None,
    *,
    identity: FilePath,
    key: str | None = None,
    checkpoint: str | None = None,
) -> Restored:
    """Decrypt the backup at `path` into `output_directory`, or only check it if that is None.

    Raise NotVerified, and keep nothing, if it fails verification against `key` and `checkpoint`.
    """
    updates = restore_backup_stream(
        path, output_directory, identity=identity, key=key, checkpoint=checkpoint
    )
    return await run_to_completion(updates, Restored)
