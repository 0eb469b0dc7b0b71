"""Import transcripts from files, directories and a host's history, to a store or a server."""

import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path

import msgspec

from colibri.append.appender import Appender
from colibri.append.captured import (
    CapturedEvent,
    CaptureResult,
    RecordEvents,
    deliver_spooled_events,
)
from colibri.append.writer import MAX_PROJECTION_LAG
from colibri.core.errors import InvalidParams
from colibri.core.findings import Progress
from colibri.core.limits import check_choice, check_optional_names
from colibri.core.sanitize import escape_surrogates
from colibri.ingest.exclusions import Exclusions
from colibri.ingest.hosts import list_host_names, load_host
from colibri.ingest.transcripts import TranscriptReader, load_reader
from colibri.ingest.transcripts.files import (
    Batch,
    Cursor,
    LineProblem,
    Transcript,
    TranscriptScan,
    get_state_directory,
    identify_transcript,
    load_cursor,
    make_state_name,
    save_state,
)
from colibri.projections.reader import LogReader
from colibri.projections.workers import stream_job
from colibri.store import spool
from colibri.store.connection import yield_write_lock
from colibri.store.files import FilePath, resolve_path, translate_file_errors
from colibri.store.location import Store
from colibri.store.user_files import check_outside_store, resolve_input_file

_MAX_LISTED_PROBLEMS = 100
_MIN_WORKER_BYTES = 8 << 20
"""At or above this size, a worker process parses and masks while the parent process appends."""
_MAX_HEAD_BYTES = 1 << 16
_REQUEST_TIMEOUT_SECONDS = 120.0


class ImportedTranscripts(msgspec.Struct, kw_only=True):
    source: str = "transcripts"
    file_count: int = 0
    imported_count: int = 0
    """The number of new thoughts and actions."""
    skipped_count: int = 0
    """The number of records that a hook or an earlier import had recorded, or that were erased."""
    excluded_count: int = 0
    """The number of records from excluded directories."""
    problem_count: int = 0
    """The number of corrupt, truncated or unknown lines, and of files that were not read."""
    problems: list[LineProblem] = []
    """The first 100 problems. `line` is 0 for a whole file."""

    def add_problem(self, path: str | Path, line: int, reason: str) -> None:
        self.problem_count += 1
        if len(self.problems) < _MAX_LISTED_PROBLEMS:
            self.problems.append(LineProblem(escape_surrogates(str(path)), line, reason))


def _list_reader_types() -> list[type[TranscriptReader]]:
    return [reader for name in list_host_names() if (reader := load_reader(name))]


def describe_transcript_formats() -> str:
    return f"a transcript of {', '.join(reader.title for reader in _list_reader_types())}"


def is_transcript_source(path: FilePath, store: Store) -> bool:
    """Return whether `path` is a directory or a host's transcript."""
    if os.path.isdir(resolve_path(path)):
        return True
    check_outside_store(file := resolve_input_file(path), store)
    with translate_file_errors(f"read {file}"):
        return identify_transcript(file, _list_reader_types()) is not None


def _read_first_timestamp(path: Path) -> bytes:
    with open(path, "rb") as file:
        match = re.search(rb'"timestamp":\s*"([^"]+)"', file.read(_MAX_HEAD_BYTES))
    return match[1] if match else b""


class TranscriptImport:
    """The transcripts in `paths` and in the history of `host`. Construction writes nothing."""

    def __init__(
        self, store: Store, paths: Iterable[FilePath], host: str | None, agent_id: str | None
    ) -> None:
        check_optional_names(agent_id=agent_id)
        self._store, self._agent_id, self._exclusions = store, agent_id, Exclusions()
        self._result = ImportedTranscripts()
        self._reader_types = _list_reader_types()
        self._transcripts: dict[Path, Transcript | None] = {}
        self._sizes: dict[Path, int] = {}
        self._ages: dict[Path, tuple[bytes, float]] = {}
        paths = list(paths)
        if host is not None:
            check_choice("host", host, tuple(reader.source for reader in self._reader_types))
            self._reader_types = [r for r in self._reader_types if r.source == host]
        elif not paths:
            raise InvalidParams("Specify the paths of transcripts, or a host.")
        for path in paths:
            self._add_path(path)
        if host is not None and not paths:
            host_type = load_host(host)
            paths = [host_type.locate_history()]
            for path in host_type.list_history():
                self._add_file(path)
            if not self._transcripts:
                raise InvalidParams(
                    f"{host} has no history in {paths[0]}. If its transcripts are in another "
                    "directory, specify that path."
                )
        if not any(self._transcripts.values()):
            raise InvalidParams(
                f"No file in {', '.join(map(str, paths))} is {describe_transcript_formats()}."
            )

    def _add_path(self, path: FilePath) -> None:
        if os.path.isdir(directory := resolve_path(path)):
            for parent, _, names in os.walk(directory, onerror=self._add_read_error):
                for name in sorted(names):
                    if name.lower().endswith((".jsonl", ".json", ".jsonl.zst")):
                        self._add_file(Path(parent, name))
        elif is_transcript_source(path, self._store) and self._add_file(directory):
            return
        else:
            raise InvalidParams(f"{os.fspath(path)} is not {describe_transcript_formats()}.")

    def _add_file(self, path: Path) -> bool:
        if (path := Path(os.path.abspath(path))) in self._transcripts:
            return self._transcripts[path] is not None
        try:
            transcript = self._transcripts[path] = identify_transcript(path, self._reader_types)
            info = path.stat()
            started_at = _read_first_timestamp(path) if transcript else b""
        except OSError as error:
            self._transcripts[path] = None
            self._add_read_error(error)
            return False
        if not transcript:
            if path.suffix == ".jsonl" and info.st_size:
                self._result.add_problem(path, 0, "not a transcript")
            elif path.suffix == ".zst":
                self._result.add_problem(path, 0, "compressed; decompress it with `zstd -d`")
            return False
        self._sizes[path], self._ages[path] = info.st_size, (started_at, info.st_mtime)
        for related_path in transcript.reader_type(path, {}).list_related_paths():
            self._add_file(related_path)
        return True

    def _add_read_error(self, error: OSError) -> None:
        self._result.add_problem(str(error.filename), 0, error.strerror or "unreadable")

    def import_locally(self, reader: LogReader) -> Iterator[Progress | ImportedTranscripts]:
        appender = Appender(reader.conn)

        def append_events(events: list[CapturedEvent]) -> list[CaptureResult]:
            results = appender.commit_request(RecordEvents(events))
            if appender.reader.size - appender.reader.cursor >= MAX_PROJECTION_LAG:
                appender.reader.save_projections()
            yield_write_lock()
            return results

        yield from self._import_files(spool.LOCAL, append_events, reader)
        appender.reader.save_projections()
        yield self._result

    def import_remotely(self, url: str) -> Generator[Progress | ImportedTranscripts, None, None]:
        from colibri.ingest.remote_sink import RemoteSink

        token = os.environ.get("COLIBRI_TOKEN", "")
        with closing(RemoteSink(url, token, _REQUEST_TIMEOUT_SECONDS)) as sink:
            yield from self._import_files(sink.name, sink.send_events, None)
        yield self._result

    def _import_files(
        self,
        destination: str,
        send: Callable[[list[CapturedEvent]], list[CaptureResult]],
        reader: LogReader | None,
    ) -> Iterator[Progress]:
        """`reader` is the destination's log, or None for a server."""
        deliver_spooled_events(spool.list_files(self._store, destination), send)
        directory = get_state_directory(self._store, destination) / "import"
        pending = list(self._list_pending_transcripts(directory, reader))
        total_bytes = sum(self._sizes[transcript.path] for transcript, _ in pending)
        scan = partial(_scan_files, pending, self._exclusions)
        is_large = sum(self._sizes[t.path] - c.offset for t, c in pending) >= _MIN_WORKER_BYTES
        done_bytes = 0
        with closing(stream_job(reader, scan) if reader and is_large else scan(None)) as batches:
            for index, file_batches in groupby(batches, key=itemgetter(0)):
                transcript, cursor = pending[index]
                size_bytes, last_record = self._sizes[transcript.path], cursor.last_record
                omitted_count = self._result.problem_count + self._result.excluded_count
                for _, batch in file_batches:
                    last_record = self._send_batch(transcript.path, batch, send) or last_record
                    # The cursor stays before an omitted line, so that the next import retries it.
                    if self._result.problem_count + self._result.excluded_count == omitted_count:
                        batch.cursor.last_record = last_record
                        save_state(directory, make_state_name(transcript.path), batch.cursor)
                    done = done_bytes + min(batch.bytes_read, size_bytes)
                    yield Progress(done=done, total=total_bytes)
                done_bytes += size_bytes

    def _list_pending_transcripts(
        self, cursor_directory: Path, reader: LogReader | None
    ) -> Iterator[tuple[Transcript, Cursor]]:
        """Yield the transcripts that have new lines, and count the events before their cursors."""
        # Oldest first, so that a replayed message belongs to the session that produced it.
        for path in sorted(self._sizes, key=self._ages.__getitem__):
            transcript, cursor = self._transcripts[path], load_cursor(cursor_directory, path)
            assert transcript
            # A server's log cannot be checked against a cursor, so every file is sent again.
            if not (reader and cursor.last_record and _has_record(reader, *cursor.last_record)):
                cursor = Cursor()
            is_unchanged = cursor.offset == self._sizes[path]
            self._result.file_count += 1
            if is_unchanged or not transcript.is_document:
                self._result.skipped_count += cursor.event_count
            if not is_unchanged:
                yield transcript, cursor

    def _send_batch(
        self, path: Path, batch: Batch, send: Callable[[list[CapturedEvent]], list[CaptureResult]]
    ) -> tuple[int, str] | None:
        """Record and count `batch`. Return the `seq` and id of its latest record, if any."""
        result, records = self._result, []
        for event in batch.events:
            event.agent_id, event.imported = self._agent_id, True
        outcomes = send(batch.events) if batch.events else []
        result.excluded_count += batch.excluded_count
        for problem in batch.problems:
            result.add_problem(path, problem.line, problem.reason)
        for event, outcome in zip(batch.events, outcomes, strict=True):
            if outcome.rejection_reason:
                result.add_problem(path, event.context["line"], outcome.rejection_reason)
                continue
            result.skipped_count += outcome.is_duplicate
            result.imported_count += not outcome.is_duplicate
            if outcome.id and outcome.seq is not None:
                records.append((outcome.seq, outcome.id))
        return max(records, default=None)


def _has_record(reader: LogReader, seq: int, id: str) -> bool:
    with reader.snapshot():
        return any(getattr(entry, "id", None) == id for entry in reader.read_entries([seq]))


def _scan_files(
    pending: list[tuple[Transcript, Cursor]], exclusions: Exclusions, reader: LogReader | None
) -> Generator[tuple[int, Batch], None, None]:
    """Yield each batch with its transcript's index in `pending`. A worker passes `reader`."""
    for index, (transcript, cursor) in enumerate(pending):
        scan = TranscriptScan(transcript, cursor, exclusions, is_live=False)
        try:
            for batch in scan.read_batches():
                yield index, batch
        except OSError as error:
            problem = LineProblem(str(transcript.path), 0, error.strerror or "unreadable")
            yield index, Batch([], [problem], 0, cursor, 0)
