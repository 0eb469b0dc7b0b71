"""Recognize a transcript file, and read its events in batches from a saved cursor."""

import os
from collections.abc import Iterable, Iterator
from hashlib import sha256
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from colibri.append.captured import AMBIGUOUS, REASONING, CapturedEvent
from colibri.core.logs import get_logger
from colibri.core.sanitize import parse_json
from colibri.ingest.events import sanitize_event
from colibri.ingest.exclusions import Exclusions
from colibri.ingest.transcripts import TranscriptReader, UnknownLine
from colibri.store.files import make_private_directory, open_private_file
from colibri.store.location import Store

_MAX_LINE_BYTES = 64 << 20
_MAX_DOCUMENT_BYTES = 256 << 20
_MAX_HEAD_LINES = 1000
_MAX_BATCH_EVENTS = 500
_MAX_BATCH_BYTES = 2 << 20
_FINGERPRINT_BYTES = 4096
_FACTORY_FIELDS = "session_id", "cwd", "occurred_at", "parent_call_id", "id_scope", "context"

logger = get_logger("ingest")


class Cursor(msgspec.Struct):
    """A position after a whole line, with the reader's state at that position."""

    offset: int = 0
    line_number: int = 0
    fingerprint: str = ""
    """A hash of the bytes before `offset`, which detects a replaced file."""
    reader_state: bytes = b""
    event_count: int = 0
    last_record: tuple[int, str] | None = None
    """The `seq` and id of a record from this file, which detect a replaced store."""


class LineProblem(msgspec.Struct):
    """A line of a transcript that was not imported."""

    path: str
    line: int
    reason: str


class Batch(NamedTuple):
    events: list[CapturedEvent]
    """Sanitized, without those in excluded directories."""
    problems: list[LineProblem]
    excluded_count: int
    cursor: Cursor
    """The position to save after `events` are durable."""
    bytes_read: int


class Transcript(NamedTuple):
    path: Path
    reader_type: type[TranscriptReader]
    session_id: str
    """The first session id in the file, or "" if it has none."""
    is_document: bool


def get_state_directory(store: Store, destination: str) -> Path:
    """Return the directory of the cursors for `destination`. Deleting it only causes a reread."""
    return store.spool_dir / ".transcripts" / destination


def make_state_name(text: str | Path) -> str:
    return sha256(str(text).encode(errors="surrogatepass")).hexdigest()[:32]


def load_cursor(directory: Path, path: Path) -> Cursor:
    """Return the saved cursor of `path`, or a new one if the file no longer matches it."""
    try:
        cursor = msgspec.json.decode((directory / make_state_name(path)).read_bytes(), type=Cursor)
        with open(path, "rb") as file:
            if _compute_fingerprint(file, cursor.offset) == cursor.fingerprint:
                return cursor
    except FileNotFoundError:
        pass
    except (OSError, ValueError, msgspec.DecodeError) as error:
        logger.debug("Ignoring the cursor of %s: %s", path, error)
    return Cursor()


def save_state(directory: Path, name: str, value: object) -> None:
    """Replace the file `name` with `value`. It is not synced: losing it only causes a reread."""
    try:
        make_private_directory(directory)
        temporary_path = directory / f".{name}.{os.getpid()}"
        with open(temporary_path, "wb", opener=open_private_file) as file:
            file.write(msgspec.json.encode(value))
        temporary_path.replace(directory / name)
    except (OSError, UnicodeError) as error:
        logger.debug("Cannot save %s in %s: %s", name, directory, error)


def _compute_fingerprint(file: BufferedReader, offset: int) -> str:
    position, digest = file.tell(), sha256()
    for start in 0, max(0, offset - _FINGERPRINT_BYTES):
        file.seek(start)
        digest.update(file.read(min(offset, _FINGERPRINT_BYTES)))
    file.seek(position)
    return digest.hexdigest()


def identify_transcript(
    path: Path, reader_types: Iterable[type[TranscriptReader]]
) -> Transcript | None:
    """Return `path` as a transcript, or None unless it is a regular file of one of these hosts."""
    if not os.path.isfile(path):
        return None
    transcript, reader_types = None, list(reader_types)
    with open(path, "rb") as file:
        document = _read_document(file, path)
        lines = (_parse_object(data) for data, _ in islice(_read_lines(file), _MAX_HEAD_LINES))
        for line in filter(None, [document] if document else lines):
            for reader_type in reader_types:
                if isinstance(session_id := reader_type.find_session_id(line), str):
                    transcript = Transcript(path, reader_type, session_id, bool(document))
                    if session_id:
                        return transcript
    return transcript


def _read_document(file: BufferedReader, path: Path) -> dict[str, Any] | None:
    """Return the file's content if it is one JSON object instead of JSON Lines."""
    is_indented = file.readline(16).removeprefix(b"\xef\xbb\xbf").strip() == b"{"
    file.seek(0)
    if not (is_indented or path.suffix.lower() == ".json"):
        return None
    is_small = os.fstat(file.fileno()).st_size <= _MAX_DOCUMENT_BYTES
    document = _parse_object(file.read()) if is_small else None
    file.seek(0)
    return document


def _parse_object(data: bytes | None) -> dict[str, Any] | None:
    try:
        value = parse_json(data) if data else None
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _read_lines(file: BufferedReader) -> Iterator[tuple[bytes | None, bool]]:
    """Yield each line, or None for one over the size limit, and whether it is terminated."""
    while data := file.readline(_MAX_LINE_BYTES):
        is_oversized = False
        while len(data) == _MAX_LINE_BYTES and not data.endswith(b"\n"):
            is_oversized, data = True, file.readline(_MAX_LINE_BYTES)
        yield None if is_oversized else data, data.endswith(b"\n")


class TranscriptScan:
    """One read of `transcript`, from `cursor` to the end of the file."""

    def __init__(
        self, transcript: Transcript, cursor: Cursor, exclusions: Exclusions, *, is_live: bool
    ) -> None:
        """If `is_live`, an incomplete last line is still being written, and is not a problem."""
        self._transcript, self._exclusions, self._is_live = transcript, exclusions, is_live
        self._cursor = Cursor() if transcript.is_document else cursor
        self._event_count = self._cursor.event_count
        saved = msgspec.json.decode(self._cursor.reader_state or b"{}")
        self._first_cwd = saved.get("first_cwd")
        self._reader = transcript.reader_type(transcript.path, saved.get("state", {}))
        self._reader.factory.session_id = transcript.session_id
        for name in _FACTORY_FIELDS:
            if name in saved:
                setattr(self._reader.factory, name, saved[name])
        self._events: dict[object, tuple[CapturedEvent, int]] = {}
        self._problems: list[LineProblem] = []

    def read_batches(self) -> Iterator[Batch]:
        """Yield at least one batch. Raise OSError if the file cannot be read."""
        with open(self._transcript.path, "rb") as file:
            if self._transcript.is_document:
                yield from self._read_document_batches(file)
            else:
                yield from self._read_line_batches(file)

    def _read_document_batches(self, file: BufferedReader) -> Iterator[Batch]:
        document = _parse_object(file.read())
        try:
            lines = list(self._reader.split_document(document or {}))
        except Exception as error:
            lines = []
            self._add_problem(1, f"damaged document ({type(error).__name__})")
        for number, line in enumerate(lines, 1):
            self._parse_line(line, number)
            if len(self._events) >= _MAX_BATCH_EVENTS:
                yield self._pop_batch(file)
        self._cursor = Cursor(file.tell(), event_count=self._event_count + len(self._events))
        yield self._pop_batch(file)

    def _read_line_batches(self, file: BufferedReader) -> Iterator[Batch]:
        batch_offset = file.seek(self._cursor.offset)
        lines = enumerate(_read_lines(file), self._cursor.line_number + 1)
        for number, (data, is_terminated) in lines:
            has_model_call = False
            if (line := _parse_object(data)) is not None:
                has_model_call = self._parse_line(line, number)
            elif data is None:
                self._add_problem(number, "over the limit of 64 MiB")
            elif data.strip(b"\xef\xbb\xbf \t\r\n") and (is_terminated or not self._is_live):
                self._add_problem(number, "not a JSON object" if is_terminated else "truncated")
            if not is_terminated:
                break  # the host may complete this line while the file is open
            offset = file.tell()
            if not self._reader.open_calls:
                self._advance_cursor(offset, number)
            # The next line may update a model call's usage, so prefer not to end a batch there.
            fill = max(
                len(self._events) / _MAX_BATCH_EVENTS, (offset - batch_offset) / _MAX_BATCH_BYTES
            )
            if fill >= (1.5 if has_model_call else 1):
                yield self._pop_batch(file)
                batch_offset = offset
        yield self._pop_batch(file)

    def _parse_line(self, line: dict[str, Any], number: int) -> bool:
        """Collect the events of `line`, and return whether one is a model call."""
        has_model_call = False
        try:
            for event in self._reader.parse_line(line):
                has_model_call |= event.action_type == "model_call"
                if not (isinstance(event.session_id, str) and event.session_id):
                    raise ValueError("no session id")
                if event.action_type != REASONING or event.output.strip():
                    version = len(self._events) if event.identity == AMBIGUOUS else event.revision
                    self._events[event.key, version] = event, number
        except UnknownLine as error:
            self._add_problem(number, f"unknown type {str(error)[:80]!r}")
        except Exception as error:
            logger.debug("Cannot parse %s:%d: %r", self._transcript.path, number, error)
            self._add_problem(number, f"missing or invalid fields ({type(error).__name__})")
        self._first_cwd = self._first_cwd or self._reader.factory.cwd
        return has_model_call

    def _add_problem(self, line_number: int, reason: str) -> None:
        self._problems.append(LineProblem(str(self._transcript.path), line_number, reason))

    def _advance_cursor(self, offset: int, line_number: int) -> None:
        saved = {name: getattr(self._reader.factory, name) for name in _FACTORY_FIELDS}
        saved["state"], saved["first_cwd"] = self._reader.state, self._first_cwd
        try:
            state = msgspec.json.encode(saved)
        except (UnicodeError, RecursionError) as error:
            logger.debug("Cannot save the reader's state at line %d: %s", line_number, error)
        else:
            event_count = self._event_count + len(self._events)
            self._cursor = Cursor(offset, line_number, "", state, event_count)

    def _pop_batch(self, file: BufferedReader) -> Batch:
        is_excluded = self._exclusions.contains_directory(self._first_cwd)
        events, excluded_count = [], 0
        for event, line_number in self._events.values():
            if is_excluded or self._exclusions.contains_event(event):
                excluded_count += 1
            else:
                events.append(sanitize_event(event))
                events[-1].context["line"] = line_number
        self._cursor.fingerprint = _compute_fingerprint(file, self._cursor.offset)
        batch = Batch(events, self._problems, excluded_count, self._cursor, file.tell())
        self._event_count += len(self._events)
        self._events, self._problems = {}, []
        return batch
