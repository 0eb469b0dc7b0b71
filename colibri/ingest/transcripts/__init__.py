"""Transcript readers. They parse lines, and `files` does the I/O.

A host's reader is `READER` in the module that has the name of the host's module.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from colibri.append.captured import CapturedEvent
from colibri.ingest.factory import TRANSCRIPT, EventFactory


class UnknownLine(Exception):
    """A line or block of an unknown type, which is the argument. The pipeline counts it."""


class TranscriptReader(ABC):
    """A resumable parser of one transcript. `colibri.ingest.factory` defines the events' keys."""

    source: str
    """The host's name."""
    title: str

    def __init__(self, path: Path, state: dict[str, Any]) -> None:
        """`state` is empty at the start of the file, or else the value saved at a line's end."""
        self.path = path
        self.state = state
        """Small JSON data that is saved unmasked: ids and counters, never content."""
        self.open_calls: dict[str, Any] = {}
        """Content needed by later lines, such as the input of a call that has no result yet.

        It is not saved. Reading resumes after the last line that left it empty, so clear it when
        a turn ends or starts.
        """
        self.factory = EventFactory(self.source, self.title, TRANSCRIPT)
        """The factory's session id, cwd, time, parent call, id scope and context are also saved."""

    @classmethod
    @abstractmethod
    def find_session_id(cls, line: dict[str, Any]) -> str | None:
        """Return the session id if `line` identifies a transcript of this host, else None.

        It is called on a file's first lines, or on the whole document if the file is one JSON
        object. It must return None for other hosts' lines. For a subagent's transcript, return
        the session id that its hook payloads have.
        """

    @classmethod
    def split_document(cls, document: dict[str, Any]) -> Iterable[dict[str, Any]]:
        """Return the lines equivalent to a transcript that is one JSON object.

        Such a file is read from the start whenever it changes.
        """
        return [document]

    @abstractmethod
    def parse_line(self, line: dict[str, Any]) -> Iterable[CapturedEvent]:
        """Yield the events in `line`: none for a known type that has nothing to record.

        Raise UnknownLine for an unknown type. The pipeline counts the line as malformed on any
        other exception, so fields need no type checks. Events yielded before either are kept.
        """

    def list_related_paths(self) -> Iterable[Path]:
        """Return the transcripts of this session's subagents, which are read after this one."""
        return ()


def load_reader(host_name: str) -> type[TranscriptReader] | None:
    """Import and return the reader of the host `host_name`, if it has one."""
    module_name = f"{__name__}.{host_name.replace('-', '_')}"
    return import_module(module_name).READER if find_spec(module_name) else None
