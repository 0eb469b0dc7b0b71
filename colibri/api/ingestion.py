"""Import of transcripts, and the directories that are excluded from capture."""

import asyncio
import os
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing, closing

import msgspec

from colibri.api.runtime import FacadeBase, run_to_completion
from colibri.append.captured import CapturedEvent, RecordEvents
from colibri.core.errors import InvalidParams, NotFound
from colibri.core.findings import Progress
from colibri.ingest import exclusions
from colibri.ingest.events import make_event
from colibri.ingest.factory import is_valid_path
from colibri.ingest.recorder import Recorder, open_sink
from colibri.ingest.transcripts.importing import ImportedTranscripts, TranscriptImport
from colibri.store.files import FilePath
from colibri.store.location import locate_store


class ExcludedDirectories(msgspec.Struct):
    directories: list[str]


class IngestionMethods(FacadeBase):
    async def import_transcripts_stream(
        self, *paths: FilePath, host: str | None = None, agent_id: str | None = None
    ) -> AsyncGenerator[Progress | ImportedTranscripts, None]:
        job = await asyncio.to_thread(TranscriptImport, self.runtime.store, paths, host, agent_id)
        async with aclosing(self.runtime.run_job(job.import_locally, write=True)) as updates:
            async for update in updates:
                yield update

    async def import_transcripts(
        self, *paths: FilePath, host: str | None = None, agent_id: str | None = None
    ) -> ImportedTranscripts:
        """Record the transcripts in the files and directories `paths`, or in the history of `host`.

        Only what is missing is recorded, so calling it again resumes after an interruption.
        """
        updates = self.import_transcripts_stream(*paths, host=host, agent_id=agent_id)
        return await run_to_completion(updates, ImportedTranscripts)

    async def exclude(self, directory: FilePath, *, remove: bool = False) -> ExcludedDirectories:
        """Stop this user's capture in `directory`, or with `remove` resume it. Log the change."""
        directories, event = await asyncio.to_thread(_plan_exclusion, directory, remove)
        if event:
            await self.runtime.writer.submit_request(RecordEvents([event]))
            await asyncio.to_thread(exclusions.write_exclusions, directories)
        return ExcludedDirectories(directories)

    async def list_exclusions(self) -> ExcludedDirectories:
        return await asyncio.to_thread(list_exclusions)


def list_exclusions() -> ExcludedDirectories:
    return ExcludedDirectories(exclusions.read_exclusions())


def exclude_directory(
    directory: str, *, remove: bool, db: str | None, url: str | None
) -> ExcludedDirectories:
    """Update the exclusion list like `Log.exclude`, logging to the store, server or spool."""
    directories, event = _plan_exclusion(directory, remove)
    if event:
        store = locate_store(db)
        with closing(Recorder(store, open_sink(store, url))) as recorder:
            recorder.record_events([event])
        exclusions.write_exclusions(directories)
    return ExcludedDirectories(directories)


def _plan_exclusion(directory: FilePath, remove: bool) -> tuple[list[str], CapturedEvent | None]:
    """Return the new list, and the event that logs the change, or None if nothing changes."""
    path, directories = (
        os.path.realpath(os.path.expanduser(directory)),
        exclusions.read_exclusions(),
    )
    if remove:
        if path not in directories:
            raise NotFound(f"{path} is not in the list; see `colibri exclude --list`.")
        directories = [excluded for excluded in directories if excluded != path]
    elif path in directories:
        return directories, None
    elif os.fspath(directory) and os.path.isdir(path) and is_valid_path(path):
        directories.append(path)
    else:
        raise InvalidParams(f"{os.fspath(directory)!r} is not a directory with a printable name.")
    return directories, make_event(
        "colibri",
        {},
        session_id=str(uuid.uuid4()),
        agent_id="colibri",
        intent=f"{'Resume' if remove else 'Stop'} capture in {path}",
        tool="ExclusionRemoved" if remove else "ExclusionAdded",
        input={"directory": path},
        seals=True,
    )
