"""Log methods that explain files, lines and commits, and that give a session's diff.

Files and repositories are read on the caller's machine, and never for a token.
"""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import aclosing

from colibri.api.forwarding import forward_if_remote
from colibri.api.runtime import FacadeBase
from colibri.api.search import SearchMethods
from colibri.core.errors import InvalidParams
from colibri.core.findings import Progress
from colibri.core.limits import MAX_PAGE_SIZE, check_count, check_name
from colibri.query.checkouts import (
    LocalCommit,
    LocalFile,
    find_earliest_seconds,
    read_local_commit,
    read_local_file,
)
from colibri.query.commit_history import CommitHistory, find_commit_sessions
from colibri.query.file_history import DEFAULT_CHANGE_COUNT, Changes, find_file_changes
from colibri.query.session_diff import SessionDiff, build_session_diff
from colibri.store.files import FilePath

ProgressCallback = Callable[[Progress], Awaitable[object]]


class HistoryMethods(SearchMethods):
    async def file_history(
        self,
        path: FilePath,
        line: int | None = None,
        *,
        limit: int = DEFAULT_CHANGE_COUNT,
        read_files: bool = True,
        progress: ProgressCallback | None = None,
    ) -> Changes:
        """Return the changes to the file `path`, newest first, or the one that wrote its `line`.

        With `read_files=False`, neither the file nor its repository is read: `path` must be as
        recorded, and `line` refers to the last recorded version. `progress` is as for `search`.
        """
        path = os.fspath(path) if isinstance(path, os.PathLike) else path
        _check_file_query(path, line, limit)
        local_file, since_seconds = None, 0
        if not _is_remote(self):
            await self._index_recent_events(progress)
            since_seconds = await self.runtime.run_in_snapshot(find_earliest_seconds)
        if read_files and _may_read_files(self):
            path, local_file = await asyncio.to_thread(read_local_file, path, line, since_seconds)
        return await query_file_history(self, path, line, limit, local_file)

    async def commit_history(
        self, commit: str, *, repository: FilePath = ".", progress: ProgressCallback | None = None
    ) -> CommitHistory:
        """Return the sessions that created `commit` or wrote its lines.

        `commit` is a revision of `repository`, or the id of a commit that a session observed.
        """
        check_name("commit", commit)
        local_commit = None
        if not _is_remote(self):
            await self._index_recent_events(progress)
        if _may_read_files(self):
            local_commit = await asyncio.to_thread(read_local_commit, os.fspath(repository), commit)
        return await query_commit_history(self, commit, local_commit)

    async def session_diff(self, session_id: str) -> SessionDiff:
        """Return the changes of a session and its continuations as a unified diff."""
        check_name("session_id", session_id)
        await self._index_recent_events(None)
        return await self.runtime.run_in_snapshot(build_session_diff, session_id)

    async def _index_recent_events(self, progress: ProgressCallback | None) -> None:
        if await self._should_update_index():
            async with aclosing(self._update_index()) as updates:
                async for update in updates:
                    if progress:
                        await progress(update)


def _is_remote(log: FacadeBase) -> bool:
    return hasattr(log, "_call_remote")


def _may_read_files(log: FacadeBase) -> bool:
    return _is_remote(log) or not log.runtime.principal.role


def _check_file_query(path: str, line: int | None, limit: int) -> None:
    if not (path and isinstance(path, str)) or "\0" in path:
        raise InvalidParams(f"path must be a non-empty string without NUL, got {path!r:.80}.")
    check_count("limit", limit, 1, MAX_PAGE_SIZE)
    if line is not None:
        check_count("line", line, 1)


@forward_if_remote
async def query_file_history(
    log: FacadeBase,
    path: str,
    line: int | None = None,
    limit: int = DEFAULT_CHANGE_COUNT,
    local_file: LocalFile | None = None,
) -> Changes:
    _check_file_query(path, line, limit)
    reads_files = bool(local_file) and _may_read_files(log)
    return await log.runtime.run_in_snapshot(
        find_file_changes, path, line, limit, local_file, reads_files
    )


@forward_if_remote
async def query_commit_history(
    log: FacadeBase, commit: str, local_commit: LocalCommit | None = None
) -> CommitHistory:
    reads_files = _may_read_files(log)
    return await log.runtime.run_in_snapshot(
        find_commit_sessions, commit, local_commit, reads_files
    )
