"""A conversation's changes to its project as one unified diff."""

import os
from collections.abc import Iterator

import msgspec

from colibri.core.diffs import compose_hunks, format_file_header
from colibri.core.entries import Action
from colibri.core.masking import MASK
from colibri.core.observations import REGULAR_MODE, TURN_END_EVENTS, Observation
from colibri.projections.lookup import find_session_start
from colibri.projections.path_tokens import make_file_token, may_change_files
from colibri.projections.reader import LogReader
from colibri.query.call_diffs import format_edit
from colibri.query.change_search import ChangeIndex
from colibri.query.projects import load_project_directories
from colibri.query.recorded_changes import PathResolver, RecordedChange, load_observations
from colibri.query.turns import Conversation, Position, get_position

GAPS = {
    "binary": "it is binary",
    "size": "it exceeded a size limit",
    "time": "the observation exceeded its time limit",
    "file_count": "too many files changed",
    "filter": "Git stores it through a filter",
    "checkout": "a checkout, merge or reset also changed it",
    "unavailable": "its earlier content was unavailable",
    "inexact": "masking or decoding altered its text",
    "fragment": "the host recorded only parts of it",
    "command": "a command may have changed it, and Git did not observe that",
    "outside": "it is outside the project",
    "interleaved": "something else changed it in between",
    "error": "Git could not be observed",
}


class DiffGap(msgspec.Struct, frozen=True):
    path: str | None
    """None if it is unknown which files are affected."""
    reason: str
    explanation: str


class SessionDiff(msgspec.Struct, kw_only=True):
    session_id: str
    project: str | None
    diff: str
    """For `git apply` in the working tree as of the session's start, if `complete`."""
    files: list[str]
    observed_files: list[str]
    """The subset of `files` whose changes Git observed; these may include a person's edits."""
    complete: bool
    gaps: list[DiffGap]
    unread_count: int
    verified: bool


class _FilePatch(msgspec.Struct, kw_only=True):
    """Consecutive changes to one file."""

    old_path: str | None
    path: str | None
    old_mode: str
    mode: str
    line_count: int
    last_lines: list[str] | None
    diffs: list[str]


def build_session_diff(reader: LogReader, session_id: str) -> SessionDiff:
    start, conversation = find_session_start(reader, session_id), Conversation(reader, session_id)
    project = load_project_directories(reader, [start]).get(session_id)
    actions = list(filter(may_change_files, conversation.actions))
    index = ChangeIndex(reader, PathResolver(reads_files=False))
    changes = sorted(index.iterate_changes(actions), key=lambda change: change.position)
    unread_count = len(index.unread_seqs)
    changes = _remove_foreign_changes(index, changes, conversation.session_ids)
    observations = list(load_observations(reader, actions))
    boundaries = map(get_position, filter(_is_observation_point, conversation.actions))
    builder = _DiffBuilder(
        project, [item for _, item, _ in observations if item], max(boundaries, default=("", 0))
    )
    for change in _select_changes(changes):
        builder.add_change(change)
    return SessionDiff(
        session_id=session_id,
        project=project,
        diff="".join(builder.format_patches()),
        files=sorted(builder.paths),
        observed_files=sorted(builder.observed_paths),
        complete=not (builder.gaps or unread_count),
        gaps=list(builder.gaps),
        unread_count=unread_count,
        verified=all(c.verified for c in changes) and all(item[2] for item in observations),
    )


def _is_observation_point(action: Action) -> bool:
    """Return whether Git was observed at `action`. An unchanged tree adds no `file_change`."""
    return not action.imported_at and (
        action.action_type == "file_change"
        or action.tool in TURN_END_EVENTS
        or action.tool.lower() == "sessionend"
    )


def _remove_foreign_changes(
    index: ChangeIndex, changes: list[RecordedChange], session_ids: list[str]
) -> list[RecordedChange]:
    """Exclude the observed changes that are fully attributable to concurrent sessions' edits."""
    if not (observed := [change for change in changes if change.file and change.file.diff]):
        return changes
    actions = index.find_actions(make_file_token(change.location.path) for change in observed)
    foreign = index.find_foreign_changes(observed, actions, session_ids)
    return [change for change in changes if change not in foreign]


def _select_changes(changes: list[RecordedChange]) -> Iterator[RecordedChange]:
    """Yield the changes of turns, without the calls whose effect an observation records."""
    observed: dict[str, list[RecordedChange]] = {}
    for change in changes:
        if change.file and change.file.diff is not None:
            for location in filter(None, (change.location, change.old_location)):
                observed.setdefault(location.path, []).append(change)
    for change in changes:
        periods = observed.get(change.location.path, []) if change.call else []
        if change.is_during_turn and not any(period.covers_change(change) for period in periods):
            yield change


class _DiffBuilder:
    def __init__(
        self, project: str | None, observations: list[Observation], observed_until: Position
    ) -> None:
        self._observed_until = observed_until
        self._project, self._observations = project, observations
        self._patches: list[_FilePatch] = []
        self._last_patches: dict[str, _FilePatch] = {}
        self.paths: set[str] = set()
        self.observed_paths: set[str] = set()
        self.gaps: dict[DiffGap, None] = {}
        for observation in observations:
            for limit in {"time", "file_count"}.intersection(observation.limits):
                self._add_gap(None, limit)
            if observation.error:
                self._add_gap(None, "error")

    def _add_gap(self, path: str | None, reason: str) -> None:
        self.gaps[DiffGap(path, reason, GAPS.get(reason, reason))] = None

    def _get_relative_path(self, path: str) -> str | None:
        prefix = os.path.join(self._project or "\0", "")
        return path[len(prefix) :].replace(os.sep, "/") if path.startswith(prefix) else None

    def _is_observed(self, change: RecordedChange) -> bool:
        return change.start_position < self._observed_until and any(
            change.location.path.startswith(o.root + os.sep) for o in self._observations
        )

    def add_change(self, change: RecordedChange) -> None:
        file, edit = change.file, change.edit
        if change.is_command and (self._is_observed(change) or change.location.path[:5] == "/dev/"):
            return None
        if not (path := self._get_relative_path(change.location.project_path)):
            return self._add_gap(change.location.path, "outside")
        if file and file.diff is None:
            return self._add_gap(path, file.omitted or "unavailable")
        if not (record := file or edit):
            return self._add_gap(path, "command")
        hunks = format_edit(edit).hunks if edit else (file and file.diff) or ""
        if edit and (change.old_lines is None or change.new_lines is None or change.status != "ok"):
            self._add_gap(path, "fragment")
        if MASK in hunks or (file and file.is_inexact):
            self._add_gap(path, "inexact")
        old_path = self._get_relative_path((change.old_location or change.location).project_path)
        self._add_patch(
            _FilePatch(
                old_path=None if record.status == "added" else old_path,
                path=None if record.status == "deleted" else path,
                old_mode=file.old_mode if file else REGULAR_MODE,
                mode=file.mode if file else REGULAR_MODE,
                line_count=len(change.old_lines or ()),
                last_lines=change.new_lines,
                diffs=[hunks],
            ),
            change,
        )
        self.observed_paths.update([path] if file else [])
        return None

    def _add_patch(self, patch: _FilePatch, change: RecordedChange) -> None:
        old_name, name = patch.old_path or patch.path or "", patch.path or patch.old_path or ""
        last = self._last_patches.pop(old_name, None)
        if last and change.old_lines is not None and last.last_lines == change.old_lines:
            last.path, last.last_lines = patch.path, patch.last_lines
            last.mode = patch.mode if change.file else last.mode
            last.diffs += patch.diffs
            patch = last
        else:
            if last and None not in (last.last_lines, change.old_lines):
                self._add_gap(name, "interleaved")
            self._patches.append(patch)
        self._last_patches[name] = patch

    def format_patches(self) -> Iterator[str]:
        for patch in self._patches:
            if not (name := patch.path or patch.old_path):
                continue  # created, then deleted
            hunks = compose_hunks(patch.diffs, patch.line_count) if patch.diffs[1:] else None
            diffs = patch.diffs if hunks is None else [hunks]
            if not any(diffs) and (patch.old_path, patch.old_mode) == (patch.path, patch.mode):
                continue
            self.paths.add(name)
            diffs = list(filter(None, diffs)) or [""]
            for index, diff in enumerate(diffs):
                old = (name, patch.old_mode) if index else (patch.old_path, patch.old_mode)
                new = (
                    (patch.path, patch.mode) if index == len(diffs) - 1 else (name, patch.old_mode)
                )
                yield format_file_header(old[0], new[0], old[1], new[1], bool(diff)) + diff
        self.observed_paths &= self.paths
