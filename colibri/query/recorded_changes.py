"""Extract file changes from tool calls and Git observations."""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

from colibri.core.diffs import compute_fingerprint, split_fingerprints, split_lines
from colibri.core.entries import Action, Entry
from colibri.core.file_edits import FileEdit, parse_edits
from colibri.core.observations import Observation, ObservedFile, parse_observation
from colibri.core.sanitize import decode_salted_fields
from colibri.projections.reader import LogReader
from colibri.query.call_diffs import format_edit
from colibri.query.calls import Call, find_calls, get_call_context
from colibri.query.modified_paths import find_shell_targets
from colibri.query.turns import Position, get_position
from colibri.query.verified import load_verified_contents

_HOST_WORKTREE = re.compile(r"(.*)([/\\]\.claude[/\\]worktrees[/\\][^/\\]+)(?=[/\\])", re.DOTALL)
_BATCH_SIZE = 16


class Location(NamedTuple):
    path: str
    """Absolute, in the working tree where the change was made."""
    project_path: str
    """The same file in the main working tree."""


class PathResolver:
    """Locates paths. Unless `reads_files` is set, it never accesses the file system."""

    def __init__(self, *, reads_files: bool, worktrees: dict[str, str] | None = None) -> None:
        """`worktrees` maps linked worktrees to their projects. Records add to it."""
        self._reads_files, self._worktrees = reads_files, worktrees or {}
        self._normalize_path = lru_cache(maxsize=4096)(self._normalize_uncached)

    def add_worktree(self, worktree: str, project: str) -> None:
        self._worktrees[worktree] = project

    def locate_path(self, path: str, context: dict[str, Any] | None = None) -> Location:
        """Resolve `path` against the cwd in `context`, or else against this process's."""
        cwd, worktree, project = map((context or {}).get, ("cwd", "worktree", "project"))
        if isinstance(worktree, str) and isinstance(project, str):
            self.add_worktree(worktree, project)
        path = self._normalize_path(cwd if isinstance(cwd, str) else "", path)
        for worktree, project in self._worktrees.items():
            if path.startswith(worktree + os.sep):
                return Location(path, project + path[len(worktree) :])
        match = _HOST_WORKTREE.match(path)  # `sub` would retry at each offset, in quadratic time
        return Location(path, match[1] + path[match.end() :] if match else path)

    def _normalize_uncached(self, cwd: str, path: str) -> str:
        if not self._reads_files or "\0" in cwd + path:
            return os.path.normpath(os.path.join(cwd, path))
        return os.path.realpath(os.path.join(cwd, os.path.expanduser(path)))


@dataclass(eq=False, kw_only=True)
class RecordedChange:
    """One file in one call or observation. A shell command has neither `edit` nor `file`."""

    action: Action
    position: Position
    """The end time of the change."""
    location: Location
    old_location: Location | None = None
    context: dict[str, Any]
    verified: bool
    get_fingerprint: Callable[[str], str]
    status: str = "ok"
    call: Call | None = None
    input: Any = None
    edit: FileEdit | None = None
    file: ObservedFile | None = None
    observation: Observation | None = None

    @property
    def is_command(self) -> bool:
        return not (self.edit or self.file)

    @property
    def is_during_turn(self) -> bool:
        return not self.observation or self.observation.is_during_turn

    @property
    def start_position(self) -> Position:
        if self.observation:
            return self.observation.since or "", self.action.seq
        return get_position(self.call.start) if self.call and self.call.start else self.position

    def covers_change(self, other: "RecordedChange") -> bool:
        """Return whether `other` was made in the period and the file of this observation."""
        return self.start_position[0] <= other.position[0] <= self.position[0] and (
            other.location in (self.location, self.old_location)
        )

    @cached_property
    def old_lines(self) -> list[str] | None:
        """The fingerprints of the file before the change, if they are known."""
        if self.edit and self.edit.old_text is not None:
            return list(map(self.get_fingerprint, split_lines(self.edit.old_text)))
        return split_fingerprints(self.file.old_fingerprints) if self.file else None

    @cached_property
    def new_lines(self) -> list[str] | None:
        if self.edit and self.edit.new_text is not None:
            return list(map(self.get_fingerprint, split_lines(self.edit.new_text)))
        return split_fingerprints(self.file.fingerprints) if self.file else None


def is_explained(observed: RecordedChange, calls: list[RecordedChange]) -> bool:
    """Return whether the editing calls among `calls` account for every line that was `observed`."""
    assert observed.file
    edits = [call.edit for call in calls if call.edit]
    if not edits or (observed.old_location and not any(edit.old_path for edit in edits)):
        return False
    is_rewritten = any(
        edit.status == "deleted" or (edit.old_text is None and edit.new_text is not None)
        for edit in edits
    )
    hunks = "".join(format_edit(edit).hunks for edit in edits)
    for sign in "+" if is_rewritten else "+-":
        known, lines = (
            _list_changed_lines(text, sign) for text in (hunks, observed.file.diff or "")
        )
        if not all(any(part in line for part in known) for line in lines - known):
            return False
    return True


def _list_changed_lines(hunks: str, sign: str) -> set[str]:
    return {line[1:].strip() for line in split_lines(hunks) if line[0] == sign} - {""}


def load_observations(
    reader: LogReader, entries: Iterable[Entry]
) -> Iterator[tuple[Action, Observation | None, bool]]:
    """Yield each `file_change` in `entries`, its observation if readable, and whether verified."""
    actions = [e for e in entries if type(e) is Action and e.action_type == "file_change"]
    for action, _, body, verified in load_verified_contents(
        reader, sorted(actions, key=lambda a: a.seq)
    ):
        yield action, parse_observation(decode_salted_fields(body).get("output")), verified


class ChangeReader:
    def __init__(self, reader: LogReader, resolver: PathResolver) -> None:
        self.reader, self.resolver = reader, resolver
        self._get_fingerprint = cache(compute_fingerprint)  # versions share most of their lines
        self.unread_seqs: set[int] = set()
        """The actions whose content is erased, offline or altered."""

    def iterate_changes(self, actions: Sequence[Action]) -> Iterator[RecordedChange]:
        """Yield the changes of `actions` in their order, and each call's changes once.

        Denied calls and failed edits yield no change. A failed command may have written its files.
        """
        visited_seqs: set[int] = set()
        for start in range(0, len(actions), _BATCH_SIZE):
            batch = [a for a in actions[start : start + _BATCH_SIZE] if a.seq not in visited_seqs]
            calls = find_calls(self.reader, batch)
            parts = {a.seq: a for call in calls.values() for a in call.actions}
            contents = self._load_contents({**parts, **{a.seq: a for a in batch}})
            for action in batch:
                if action.seq in visited_seqs:
                    continue
                if call := calls.get(action.seq):
                    visited_seqs.update(part.seq for part in call.actions)
                    yield from self._read_call(call, contents)
                elif action.action_type == "file_change":
                    yield from self._read_observation(action, *contents[action.seq])

    def find_foreign_changes(
        self, observed: list[RecordedChange], actions: Iterable[Action], session_ids: list[str]
    ) -> set[RecordedChange]:
        """Return the `observed` changes attributable to `actions` outside `session_ids`."""
        start, end = min(c.start_position for c in observed), max(c.position for c in observed)
        foreign_actions = [
            action
            for action in actions
            if start <= get_position(action) <= end
            and action.session_id not in session_ids
            and action.action_type != "file_change"
        ]
        edits: dict[str, list[RecordedChange]] = {}
        for edit in self.iterate_changes(foreign_actions):
            edits.setdefault(edit.location.path, []).append(edit)
        return {
            change
            for change in observed
            if is_explained(
                change, [*filter(change.covers_change, edits.get(change.location.path, ()))]
            )
        }

    def _load_contents(self, actions: dict[int, Action]) -> dict[int, tuple[dict[str, Any], bool]]:
        contents = {}
        for action, _, body, verified in load_verified_contents(
            self.reader, [actions[seq] for seq in sorted(actions)]
        ):
            contents[action.seq] = decode_salted_fields(body), verified
            if body is None:
                self.unread_seqs.add(action.seq)
        return contents

    def _read_observation(
        self, action: Action, fields: dict[str, Any], verified: bool
    ) -> Iterator[RecordedChange]:
        if not (observation := parse_observation(fields.get("output"))):
            return
        context = {**get_call_context(fields), "cwd": observation.root}
        for file in observation.files:
            yield RecordedChange(
                action=action,
                position=get_position(action),
                location=self.resolver.locate_path(file.path, context),
                old_location=self._locate_optional(file.old_path, context),
                context=context,
                get_fingerprint=self._get_fingerprint,
                verified=verified,
                file=file,
                observation=observation,
            )

    def _read_call(
        self, call: Call, contents: dict[int, tuple[dict[str, Any], bool]]
    ) -> Iterator[RecordedChange]:
        results = [action for action in call.actions if action.status != "started"]
        # Only the start has the initial cwd. A correction may lack what the first result reported.
        parts = [contents[a.seq][0] for a in (*filter(None, [call.start]), *results)]
        fields = next((part for part in parts if part.get("input") is not None), {})
        output = next((part["output"] for part in parts if part.get("output") is not None), None)
        tool, input, context = call.first.tool, fields.get("input"), get_call_context(fields)
        is_denied = any(get_call_context(p).get("event") == "PermissionDenied" for p in parts)
        if call.status == "denied" or is_denied:  # format 1 stored a denial as an error
            return
        edits = [] if call.status == "error" else parse_edits(tool, input, output)
        targets = dict.fromkeys(find_shell_targets(tool, input))
        for path, old_path, edit in (
            *((edit.path, edit.old_path, edit) for edit in edits),
            *((target.path, target.moved_from, None) for target in targets),
        ):
            yield RecordedChange(
                action=results[0] if results else call.first,
                position=get_position(results[0] if results else call.first),
                location=self.resolver.locate_path(path, context),
                old_location=self._locate_optional(old_path, context),
                context=context,
                get_fingerprint=self._get_fingerprint,
                verified=all(contents[action.seq][1] for action in call.actions),
                status=call.status,
                call=call,
                input=input,
                edit=edit,
            )

    def _locate_optional(self, path: str | None, context: dict[str, Any]) -> Location | None:
        return self.resolver.locate_path(path, context) if path else None
