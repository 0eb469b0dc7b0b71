"""Record the new lines of live transcripts, from the hooks that run at turn boundaries."""

import os
import time
from pathlib import Path

import msgspec

from colibri.append.captured import CapturedEvent
from colibri.core.logs import get_logger
from colibri.ingest.events import sanitize_event
from colibri.ingest.exclusions import Exclusions
from colibri.ingest.factory import HOOK, EventFactory, is_valid_path
from colibri.ingest.recorder import Recorder
from colibri.ingest.transcripts import TranscriptReader, load_reader
from colibri.ingest.transcripts.files import (
    LineProblem,
    Transcript,
    TranscriptScan,
    get_state_directory,
    identify_transcript,
    load_cursor,
    make_state_name,
    save_state,
)

_MAX_IDLE_SECONDS = 7 * 86400
"""The idle timeout since the last turn, after which an unended session is no longer checked."""

logger = get_logger("ingest")


class FollowedSession(msgspec.Struct):
    """A session whose transcripts may have unread lines. It persists across processes."""

    host_name: str
    session_id: str
    agent_id: str
    paths: list[str]
    has_ended: bool = False


class Follower:
    """Reads transcripts until `timeout` elapses. A later hook resumes from the saved cursors."""

    def __init__(self, recorder: Recorder, exclusions: Exclusions, timeout: float) -> None:
        self._recorder, self._exclusions = recorder, exclusions
        self._deadline = time.monotonic() + timeout
        state_directory = get_state_directory(recorder.store, recorder.sink.name)
        self._cursor_directory = state_directory / "live"
        self._session_directory = state_directory / "sessions"

    def follow_session(self, session: FollowedSession) -> None:
        """Record the new lines of `session`, and register it for `recover_sessions`."""
        name = make_state_name(session.session_id)
        if saved := _load_session(self._session_directory / name):
            session.paths = list(dict.fromkeys(saved.paths + session.paths))
        if session.paths:
            save_state(self._session_directory, name, session)
            self._read_session(session)

    def recover_sessions(self) -> None:
        """Record the lines that were written after each session's last hook, as after a kill."""
        for path in self._session_directory.glob("[!.]*"):
            if time.monotonic() >= self._deadline:
                return
            try:
                is_idle = time.time() - path.stat().st_mtime > _MAX_IDLE_SECONDS
                session = _load_session(path)
                if not session or (self._read_session(session) and (session.has_ended or is_idle)):
                    path.unlink()
            except OSError as error:  # another hook removed it
                logger.debug("Cannot recover the session in %s: %s", path, error)

    def _read_session(self, session: FollowedSession) -> bool:
        """Return whether every transcript of `session` was read to its end."""
        if not (reader_type := load_reader(session.host_name)):
            return True
        paths = {Path(path): None for path in session.paths if is_valid_path(path)}
        for path in list(paths):
            paths.update(dict.fromkeys(reader_type(path, {}).list_related_paths()))
        for path in paths:
            try:
                if not self._read_file(path, reader_type, session):
                    return False
            except OSError as error:
                logger.debug("Cannot read the transcript %s: %s", path, error)
        return True

    def _read_file(
        self, path: Path, reader_type: type[TranscriptReader], session: FollowedSession
    ) -> bool:
        if not os.path.isfile(path):
            return True
        cursor = load_cursor(self._cursor_directory, path)
        if cursor.offset == path.stat().st_size:
            return True
        transcript = identify_transcript(path, [reader_type])
        # A fork is named after its own session, but can start with its parent's lines. A
        # subagent's file may name the session only by its directory.
        names = path.stem, path.parent.name
        if not transcript or session.session_id not in (transcript.session_id, *names):
            logger.debug("%s is not a transcript of session %r", path, session.session_id)
            return True
        scan = TranscriptScan(transcript, cursor, self._exclusions, is_live=True)
        for batch in scan.read_batches():
            events = batch.events
            if batch.problems and not batch.excluded_count:
                events += self._describe_problems(transcript, session, batch.problems)
            for event in events:
                event.agent_id = session.agent_id
            if events:
                self._recorder.record_events(events)
            if batch.cursor.offset > cursor.offset or transcript.is_document:
                save_state(self._cursor_directory, make_state_name(path), batch.cursor)
            if batch.cursor.offset > cursor.offset and time.monotonic() >= self._deadline:
                return False
        return True

    def _describe_problems(
        self, transcript: Transcript, session: FollowedSession, problems: list[LineProblem]
    ) -> list[CapturedEvent]:
        """Return an event for the first line with each reason, since a hook prints no result."""
        reader_type = transcript.reader_type
        factory = EventFactory(reader_type.source, reader_type.title, HOOK, session.session_id)
        first_problems = {problem.reason: problem for problem in reversed(problems)}
        return [
            sanitize_event(
                factory.make_lifecycle(
                    factory.make_scoped_id(reason),
                    "UnreadTranscriptLine",
                    msgspec.structs.asdict(problem),
                )
            )
            for reason, problem in first_problems.items()
        ]


def _load_session(path: Path) -> FollowedSession | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=FollowedSession)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        logger.debug("Cannot load the session in %s: %s", path, error)
        return None
