"""Import of transcripts for a caller that has no open Log, such as the command line."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing

from colibri.api.log import open_log
from colibri.api.runtime import run_job_in_thread
from colibri.core.findings import Progress
from colibri.ingest.transcripts import importing
from colibri.ingest.transcripts.importing import ImportedTranscripts, TranscriptImport
from colibri.store.location import locate_store


def is_transcript_source(db: str | None, path: str) -> bool:
    return importing.is_transcript_source(path, locate_store(db))


def describe_transcript_formats() -> str:
    return importing.describe_transcript_formats()


async def stream_transcript_import(
    paths: Iterable[str], host: str | None, agent_id: str | None, db: str | None, url: str | None
) -> AsyncGenerator[Progress | ImportedTranscripts, None]:
    """Import to the server at `url`, or else to `db`, which invalid `paths` do not create."""
    job = await asyncio.to_thread(lambda: TranscriptImport(locate_store(db), paths, host, agent_id))
    if url:
        async with aclosing(run_job_in_thread(job.import_remotely(url))) as updates:
            async for update in updates:
                yield update
        return
    async with (
        open_log(db) as log,
        aclosing(log.runtime.run_job(job.import_locally, write=True)) as updates,
    ):
        async for update in updates:
            yield update
