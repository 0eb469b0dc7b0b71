"""The changes to a file or a line, each with the prompt, thoughts and reply of its turn."""

from collections.abc import Iterator
from itertools import islice, takewhile
from typing import Any

import msgspec

from colibri.core.diffs import compute_fingerprint, split_lines, strip_line
from colibri.core.errors import InvalidParams
from colibri.core.masking import MASK
from colibri.core.sanitize import escape_surrogates
from colibri.projections.reader import LogReader
from colibri.query.call_diffs import format_edit
from colibri.query.change_search import ANY_TIME, ChangeIndex, FileChanges
from colibri.query.checkouts import LocalFile
from colibri.query.line_tracing import REASONS, Attribution, FileTracer
from colibri.query.recorded_changes import PathResolver, RecordedChange, is_explained
from colibri.query.turns import TurnThought

DEFAULT_CHANGE_COUNT = 20
_PROBE_LINE_COUNT = 3


class Change(msgspec.Struct, kw_only=True):
    id: str
    seq: int
    timestamp: str
    session_id: str
    agent_id: str
    subagent: str | None
    path: str
    """The file's name at the time, in the worktree of the change."""
    tool: str
    status: str
    """`ok`, `interrupted`, `unresolved` if no result was recorded, or `error` for a command."""
    inferred: bool
    """Whether the path was parsed from a shell command rather than an editing tool's input."""
    observed: bool
    """Whether Git observed `diff` during the turn, so that a person may have made it."""
    input: Any
    diff: str | None
    """Unified hunks."""
    prompt: str | None
    thoughts: list[TurnThought]
    last_message: str | None
    verified: bool


class LineOrigin(msgspec.Struct, kw_only=True):
    number: int
    text: str | None
    """Masked. None if the file was not read and the record has only the line's fingerprint."""
    basis: str
    """What `number` refers to: `file`, or `record` for the file's last recorded version."""
    is_partial: bool = False
    """Whether the edit wrote a part of the line, and the record does not show the rest."""
    reason: str | None = None
    """The reason that no change is returned: a key of REASONS."""
    explanation: str | None = None


class Changes(msgspec.Struct, kw_only=True):
    path: str
    line: LineOrigin | None = None
    changes: list[Change]
    """For a line, the change that wrote it, or none."""
    more: bool = False
    """Whether older changes exist beyond `limit`."""
    unread_count: int
    """A lower bound on the actions with unavailable or altered content that may modify `path`."""


def find_file_changes(
    reader: LogReader,
    path: str,
    line: int | None,
    limit: int,
    local_file: LocalFile | None,
    reads_files: bool,
) -> Changes:
    """Return the changes to the absolute `path`, newest first, or the one that wrote `line`.

    Only with `reads_files` are recorded paths looked up in this machine's file system.
    """
    search = _Search(reader, path, local_file, reads_files)
    origin = None
    if line is None:
        pairs = list(islice(search.list_changes(), limit + 1))
    else:
        origin, (change, _, command, _) = search.trace_line(line)
        pairs = [(command or change, change)] if change else []
    return Changes(
        path=escape_surrogates(search.changes.location.path),
        line=origin,
        changes=[_describe_change(search.changes.index, *pair) for pair in pairs[:limit]],
        more=len(pairs) > limit,
        unread_count=search.changes.index.count_unread_actions(),
    )


_Pair = tuple[RecordedChange, RecordedChange]
"""A change, and the record that has its diff: itself, or the observation of a command."""


class _Search:
    def __init__(
        self, reader: LogReader, path: str, local_file: LocalFile | None, reads_files: bool
    ) -> None:
        self._file, self._reads_files = local_file, reads_files
        self._texts = split_lines((local_file and local_file.text) or "")
        self._lines = list(map(compute_fingerprint, self._texts))
        resolver = PathResolver(reads_files=reads_files)
        if local_file:
            for worktree in local_file.checkout.worktrees:
                resolver.add_worktree(worktree, local_file.checkout.project)
        old_names = local_file.old_names if local_file else {}
        self.changes = FileChanges(
            ChangeIndex(reader, resolver), resolver.locate_path(path), old_names
        )

    def _add_similar_names(self, probes: list[str]) -> bool:
        if not (self._file and self._reads_files):
            return False
        changes = self.changes
        if names := changes.find_similar_names(self._file.checkout.project, self._lines, probes):
            names_by_time = {**dict.fromkeys(names, ANY_TIME), **changes.names}
            self.changes = FileChanges(changes.index, changes.location, names_by_time)
        return bool(names)

    def list_changes(self) -> Iterator[_Pair]:
        """Yield each change once, whether a call, an observation or both recorded it."""
        if not any(change.is_during_turn for change in self.changes):
            self._add_similar_names(sorted(self._texts, key=len)[-_PROBE_LINE_COUNT:])
        observations: dict[RecordedChange, RecordedChange] = {}
        listed_seqs: set[int] = set()
        for index, change in enumerate(self.changes):
            is_own = self.changes.has_name(change.location) and not self.changes.is_after_rename(
                change
            )
            is_moved_away = change.old_location == self.changes.location
            is_checkout = change.file and change.file.omitted == "checkout"
            if not (is_own or is_moved_away) or not change.is_during_turn or is_checkout:
                continue
            if change.file:
                calls = list(self._iterate_calls(change, index + 1))
                commands = {call.action.seq: call for call in calls if call.is_command}
                if is_explained(change, calls):
                    continue
                if len(commands) == 1:
                    observations.update(dict.fromkeys(filter(_is_command, calls), change))
                    continue
            if change.action.seq not in listed_seqs:
                listed_seqs.add(change.action.seq)
                yield change, observations.get(change, change)

    def _iterate_calls(self, observed: RecordedChange, start: int) -> Iterator[RecordedChange]:
        since = observed.start_position[0]
        earlier = takewhile(lambda c: c.position[0] >= since, self.changes.iterate_from(start))
        return (change for change in earlier if change.call and observed.covers_change(change))

    def trace_line(self, number: int) -> tuple[LineOrigin, Attribution]:
        if not self._file or self._file.text is None:
            return self._trace_recorded_line(number)
        if (index := self._file.line_index) is None:
            result = Attribution(reason="masked")
            return _make_origin(number, MASK, "file", result), result
        arguments = self._lines, self._texts, self._file.checkout.branch
        result = FileTracer(self.changes, *arguments).trace_line(index)
        is_new = result.reason in ("not_recorded", "between_turns")
        if is_new and self._add_similar_names([self._texts[index]]):
            result = FileTracer(self.changes, *arguments).trace_line(index)
        return _make_origin(number, strip_line(self._texts[index]), "file", result), result

    def _trace_recorded_line(self, number: int) -> tuple[LineOrigin, Attribution]:
        path = self.changes.location.path
        lines = next((c.new_lines for c in self.changes if c.location.path == path), None)
        if not lines:
            result = Attribution(reason="no_version")
            return _make_origin(number, None, "record", result), result
        if number > len(lines):
            raise InvalidParams(
                f"{path!r} has no line {number}; as recorded, it has {len(lines):,}."
            )
        tracer = FileTracer(self.changes, lines, [])
        result = tracer.trace_line(number - 1)
        return _make_origin(number, tracer.texts.get(lines[number - 1]), "record", result), result


def _make_origin(number: int, text: str | None, basis: str, result: Attribution) -> LineOrigin:
    return LineOrigin(
        number=number,
        text=text,
        basis=basis,
        is_partial=result.is_partial,
        reason=result.reason,
        explanation=REASONS.get(result.reason or ""),
    )


def _is_command(change: RecordedChange) -> bool:
    return change.is_command


def _describe_change(index: ChangeIndex, change: RecordedChange, source: RecordedChange) -> Change:
    action, context = change.action, change.context
    conversation = index.conversations.get_conversation(action.session_id)
    position = change.position if change.file else change.start_position
    turn = conversation.find_turn(position, context.get("prompt_id"), change.start_position)
    subagent = context.get("subagent")
    diff = source.file.diff if source.file else change.edit and format_edit(change.edit).hunks
    return Change(
        id=action.id,
        seq=action.seq,
        timestamp=action.occurred_at or str(context.get("observed_at") or action.timestamp),
        session_id=action.session_id,
        agent_id=action.agent_id,
        subagent=str(subagent) if subagent else None,
        path=change.location.path,
        tool=action.tool,
        status=change.status,
        inferred=change.is_command,
        observed=bool(source.file),
        input=change.input,
        diff=diff or None,
        prompt=turn.prompt,
        thoughts=turn.thoughts,
        last_message=turn.last_message,
        verified=turn.verified and change.verified and source.verified,
    )
