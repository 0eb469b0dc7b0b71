"""Trace a line back through a file's recorded versions to the change that wrote it.

Lines are matched by content and by adjacent lines, never by commit, so a rebase or a squash has no
effect. If two attributions are plausible, the result is a reason and no change.
"""

import re
from bisect import bisect_right
from itertools import accumulate
from typing import NamedTuple

from colibri.core.alignment import Alignment, align_lines, count_common_lines
from colibri.core.diffs import compute_fingerprint, split_lines, strip_line
from colibri.core.file_edits import Replacement, get_script, is_shell
from colibri.core.limits import check_count
from colibri.core.masking import MASK
from colibri.core.observations import TURN
from colibri.query.calls import list_calls, load_call_inputs
from colibri.query.change_search import FileChanges, is_same_file
from colibri.query.recorded_changes import RecordedChange
from colibri.query.turns import get_position

REASONS = {
    "not_recorded": "No recorded change wrote this line.",
    "between_turns": "This line appeared between turns, so a person or Git wrote it.",
    "open_turn": "This line appeared in or after a turn whose end was not observed.",
    "ambiguous": "The record does not distinguish this line from an identical one.",
    "rewritten": "An agent wrote the whole file, and the record lacks what it held before.",
    "removed": "This line was removed, and no recorded change put it back.",
    "concurrent": "This line appeared while several sessions were in a turn.",
    "no_version": "The file was not read, and the record lacks its last version.",
    "masked": "This line holds a secret, which the record masks.",
}
_MIN_DISTINCTIVE_CHARS = 12
_MIN_FRAGMENT_CHARS = 8
_UNKNOWN = "\0"
"""The prefix of a fingerprint that substitutes for a line's text."""
_RESTORING_COMMAND = re.compile(
    r"\bmv\b|\bgit\b.*\b(?:merge|stash|cherry-pick|checkout|restore|apply|am|reset|revert|rebase)\b"
)
_ABSENT, _UNCERTAIN = -1, -2


class Attribution(NamedTuple):
    change: RecordedChange | None = None
    reason: str | None = None
    """A key of REASONS, if there is no `change`."""
    command: RecordedChange | None = None
    """If `change` is an observation, the only command in its period that names the file."""
    is_partial: bool = False


class _Undo(NamedTuple):
    """A version of the file with one replacement undone."""

    lines: list[str]
    indexes: dict[int, int]
    """Maps each line that the replacement kept to its index in `lines`, or to _UNCERTAIN."""
    partial_indexes: set[int]


class FileTracer:
    """Traces the lines of one version of a file, and caches what the traces share."""

    def __init__(
        self,
        changes: FileChanges,
        lines: list[str],
        texts: list[str],
        branch: str | None = None,
        *,
        checks_removal: bool = True,
    ) -> None:
        """`lines` are fingerprints. `texts` are the masked lines that are available."""
        self.changes, self.lines, self.branch = changes, lines, branch
        self.checks_removal = checks_removal
        """False for a commit, which a rebase can reapply after any removal."""
        self.texts = {compute_fingerprint(text): strip_line(text) for text in texts}
        self._alignments: dict[tuple[int, int], tuple[Alignment, object]] = {}
        self._undos: dict[tuple[int, Replacement], tuple[_Undo | None, object]] = {}
        self._learned: set[RecordedChange] = set()
        self._learned_texts: set[str] = set()

    def trace_line(self, index: int, until: str = "~") -> Attribution:
        """Consider only changes that started by the time `until`."""
        check_count("The line's index", index, 0, len(self.lines) - 1)
        if MASK in self.texts.get(self.lines[index], ""):
            return Attribution(reason="masked")
        return _Trace(self, index).run_trace(until)

    def align_versions(self, old: list[str], new: list[str]) -> Alignment:
        if (key := (id(old), id(new))) not in self._alignments:
            self._alignments[key] = align_lines(old, new), (old, new)
        return self._alignments[key][0]

    def register_texts(self, change: RecordedChange) -> None:
        if change in self._learned:
            return
        self._learned.add(change)
        texts = split_lines(change.edit.old_text or "") if change.edit else []
        texts += split_lines(change.edit.new_text or "") if change.edit else []
        texts += [line[1:] for line in split_lines((change.file and change.file.diff) or "")]
        for text in set(texts) - self._learned_texts:
            self.texts[change.get_fingerprint(text)] = strip_line(text)
        self._learned_texts.update(texts)

    def undo_replacement(self, lines: list[str], replacement: Replacement) -> _Undo | None:
        """Return None unless the new text occurs in `lines` exactly once."""
        if (key := (id(lines), replacement)) not in self._undos:
            self._undos[key] = self._compute_undo(lines, replacement), lines
        return self._undos[key][0]

    def _compute_undo(self, lines: list[str], replacement: Replacement) -> _Undo | None:
        texts = [f"{self.texts.get(line, _UNKNOWN + line)}\n" for line in lines]
        old, new = (text.replace("\r\n", "\n") for text in replacement[:2])
        whole_text, anchor = "".join(texts), "\n" * replacement.has_whole_lines
        start = (anchor + whole_text).find(anchor + new)
        if not new or start < 0 or (anchor + whole_text).find(anchor + new, start + 1) >= 0:
            return None
        offsets, end = [0, *accumulate(map(len, texts))], start + len(new)
        first = bisect_right(offsets, start) - 1
        stop = bisect_right(offsets, end - (new.endswith("\n") and old[-1:] in ("", "\n")))
        stop = min(stop, len(lines))
        prefix, suffix = whole_text[offsets[first] : start], whole_text[end : offsets[stop]]
        old_texts = [strip_line(text) for text in split_lines(prefix + old + suffix)]
        old_region = [t[1:] if t[:1] == _UNKNOWN else compute_fingerprint(t) for t in old_texts]
        self.texts.update(zip(old_region, old_texts, strict=True))
        shift = len(old_region) - (stop - first)
        indexes = {i: i + shift * (i >= stop) for i in range(len(lines)) if not first <= i < stop}
        alignment = align_lines(old_region, lines[first:stop])
        indexes.update(
            (first + n, first + o) for n, o in (alignment.pairs | alignment.moved).items()
        )
        indexes.update((first + n, _UNCERTAIN) for n in alignment.uncertain)
        partial_indexes = {i for i, text in ((first, prefix), (stop - 1, suffix)) if text.strip()}
        return _Undo(lines[:first] + old_region + lines[stop:], indexes, partial_indexes)


class _Trace:
    """The state of one line's trace: its index in the oldest version found so far."""

    def __init__(self, tracer: FileTracer, index: int) -> None:
        self._tracer, self._changes = tracer, tracer.changes
        self._lines, self._index, self._line = tracer.lines, index, tracer.lines[index]
        self._open_periods: list[RecordedChange] = []
        """Observations that ended with the line, and whose start the trace has not reached."""
        self._absent_periods: list[RecordedChange] = []
        self._commands: list[RecordedChange] = []
        self._rewrite: RecordedChange | None = None
        """The oldest call so far that wrote a whole file with the line, over unknown content."""
        self._was_absent = False
        self._fallback = Attribution(reason="not_recorded")

    def run_trace(self, until: str) -> Attribution:
        for change in self._changes:
            if change.start_position[0] <= until and self._is_this_file(change):
                self._tracer.register_texts(change)
                if result := self._close_periods(change.position[0]) or self._visit_change(change):
                    return self._fallback if self._fallback.change and not result.change else result
        return self._close_periods("") or self._fallback

    def _is_this_file(self, change: RecordedChange) -> bool:
        is_own_name = self._changes.has_name(change.location)
        if is_own_name and not self._changes.is_after_rename(change):
            return True
        return is_same_file(change.new_lines or [], self._lines)

    @property
    def _text(self) -> str:
        return self._tracer.texts.get(self._line, "")

    @property
    def _is_distinctive(self) -> bool:
        return len("".join(self._text.split())) >= _MIN_DISTINCTIVE_CHARS

    def _find_line(self, version: list[str]) -> int:
        """Return the index of the line in `version`, or _ABSENT or _UNCERTAIN."""
        if self._line not in version:
            return _ABSENT
        alignment, index = self._tracer.align_versions(version, self._lines), self._index
        pairs = {-1: -1, len(self._lines): len(version), **alignment.pairs, **alignment.moved}
        if index in alignment.uncertain or index not in pairs:
            return _UNCERTAIN if index in alignment.uncertain else _ABSENT
        has_neighbor = any(pairs.get(index + step) == pairs[index] + step for step in (-1, 1))
        is_in_order = index in alignment.pairs and len(alignment.pairs) > 2
        is_word = bool(re.search(r"\w", self._text))
        is_certain = has_neighbor or self._is_distinctive or (is_in_order and is_word)
        return pairs[index] if is_certain else _UNCERTAIN

    def _visit_change(self, change: RecordedChange) -> Attribution | None:
        if change.is_command:
            self._commands.append(change)
        elif change.edit and change.status != "ok" and not self._list_periods(change):
            return None  # nothing shows that it ran
        elif change.new_lines is not None:
            return self._visit_version(change, change.new_lines)
        elif change.edit and not any(p.covers_change(change) for p in self._absent_periods):
            for replacement in reversed(change.edit.replacements):
                if result := self._visit_replacement(change, replacement):
                    return result
        return None

    def _list_periods(self, change: RecordedChange) -> list[RecordedChange]:
        return [period for period in self._open_periods if period.covers_change(change)]

    def _visit_version(self, change: RecordedChange, new_lines: list[str]) -> Attribution | None:
        index, old_lines = self._find_line(new_lines), change.old_lines
        if index < 0:
            self._absent_periods += [change] if change.file else []
            self._was_absent |= index == _ABSENT
            if index == _UNCERTAIN and self._may_have_added(change, new_lines):
                return Attribution(reason="ambiguous")
            if index == _ABSENT and self._is_removal(change):
                return self._fallback if self._fallback.change else Attribution(reason="removed")
            return None
        is_repeated = new_lines.count(self._line) > 1 or self._lines.count(self._line) > 1
        if self._was_absent and (is_repeated or not self._has_same_origin(new_lines, index)):
            return Attribution(reason="ambiguous")  # it may be another copy that came back
        self._lines, self._index, self._was_absent = new_lines, index, False
        if change.file:
            self._open_periods.append(change)
        elif old_lines is None:
            self._rewrite = change
            self._set_fallback_reason("rewritten")
        elif (index := self._find_line_before_edit(change, old_lines, new_lines)) >= 0:
            self._lines, self._index = old_lines, index
        else:
            return Attribution(change) if index == _ABSENT else Attribution(reason="ambiguous")
        return None

    def _has_same_origin(self, version: list[str], index: int) -> bool:
        """Return whether the line at `index` is the traced line, absent from a later version."""
        neighbors = [
            lines[max(0, i - 1) : i + 2]
            for lines, i in ((version, index), (self._lines, self._index))
        ]
        return self._is_distinctive or neighbors[0] == neighbors[1]

    def _set_fallback_reason(self, reason: str) -> None:
        self._fallback = self._fallback if self._fallback.change else Attribution(reason=reason)

    def _may_have_added(self, change: RecordedChange, new_lines: list[str]) -> bool:
        """Return whether `change` may have added a line that could be the traced one."""
        if change.old_lines is None:
            return True
        own = self._tracer.align_versions(change.old_lines, new_lines)
        later = self._tracer.align_versions(new_lines, self._lines)
        taken = {o for n, o in later.pairs.items() if n not in later.uncertain and n != self._index}
        return any(
            line == self._line and i not in taken and (i in own.uncertain or i not in own.pairs)
            for i, line in enumerate(new_lines)
        )

    def _is_removal(self, change: RecordedChange) -> bool:
        """Return whether `change` removed the line from the file as checked out now."""
        period = next((p for p in self._absent_periods if p.covers_change(change)), None)
        observation = change.observation or (period and period.observation)
        branches = {observation.branch, observation.previous_branch} if observation else set()
        return (
            self._tracer.checks_removal
            and change.location.path == self._changes.location.path
            and (not self._tracer.branch or branches <= {self._tracer.branch})
            and self._find_line(change.old_lines or []) >= 0
        )

    def _find_line_before_edit(
        self, change: RecordedChange, old_lines: list[str], new_lines: list[str]
    ) -> int:
        assert change.edit
        old_text, replacements = change.edit.old_text or "", change.edit.replacements
        prefix = suffix = 0
        if len(replacements) == 1 and old_text.count(old := replacements[0].old) == 1:
            # The position of the edit distinguishes identical lines.
            start = old_text.index(old)
            prefix = old_text.count("\n", 0, start)
            end = old_text.count("\n", 0, start + len(old) - 1) + 1
            suffix, _ = count_common_lines(old_lines[end:][::-1], new_lines[prefix:][::-1])
        if self._index < prefix:
            return self._index
        if self._index >= len(new_lines) - suffix:
            return self._index + len(old_lines) - len(new_lines)
        if prefix or suffix:
            old_region = old_lines[prefix : len(old_lines) - suffix]
            alignment = align_lines(old_region, new_lines[prefix : len(new_lines) - suffix])
        else:
            alignment = self._tracer.align_versions(old_lines, new_lines)
        if (index := self._index - prefix) in alignment.uncertain:
            return _UNCERTAIN
        pairs = alignment.pairs | alignment.moved
        return prefix + pairs[index] if index in pairs else _ABSENT

    def _visit_replacement(self, change: RecordedChange, item: Replacement) -> Attribution | None:
        """Visit an edit of which only the old and the new text are known."""
        is_observed = any(p.old_lines is not None for p in self._list_periods(change))
        undo = self._tracer.undo_replacement(self._lines, item)
        if undo and (index := undo.indexes.get(self._index, _ABSENT)) >= 0:
            self._lines, self._index = undo.lines, index
            return None
        is_long = len(item.new.strip()) >= _MIN_FRAGMENT_CHARS
        if undo and index == _ABSENT and (is_long or is_observed):
            return self._confirm_edit(change, is_partial=self._index in undo.partial_indexes)
        new_count, old_count = (
            [strip_line(text).strip() for text in side.split("\n")].count(self._text.strip())
            for side in (item.new, item.old)
        )
        is_added = new_count > old_count
        is_unique = self._lines.count(self._line) == 1 and new_count == 1 and not old_count
        is_exact = self._text in item.new.replace("\r\n", "\n").split("\n")
        if not undo and is_unique and is_exact and (self._is_distinctive or is_observed):
            return self._confirm_edit(change, is_partial=False)
        is_inside = bool(item.new.strip()) and item.new in self._text
        if item.replaces_all and is_inside and is_observed:
            return self._confirm_edit(change, is_partial=item.new != self._text)
        if (undo or is_added or is_inside) and not is_observed:
            return Attribution(reason="ambiguous")
        return None  # the observation decides

    def _confirm_edit(self, change: RecordedChange, *, is_partial: bool) -> Attribution | None:
        """Return None if an observation shows that the line existed before the turn."""
        periods = [p for p in self._list_periods(change) if p.old_lines is not None]
        if any(self._find_line(period.old_lines or []) >= 0 for period in periods):
            return None
        if self._was_absent and (self._lines.count(self._line) > 1 or not self._is_distinctive):
            return Attribution(reason="ambiguous")
        return Attribution(change, is_partial=is_partial)

    def _close_periods(self, time: str) -> Attribution | None:
        """Visit the start of each open period that began after `time`."""
        while self._open_periods:
            period = max(self._open_periods, key=lambda change: change.start_position)
            if period.start_position[0] <= time:
                return None
            self._open_periods.remove(period)
            if period.old_lines is None:
                continue
            if (index := self._find_line(period.old_lines)) >= 0:
                self._lines, self._index, self._rewrite = period.old_lines, index, None
                self._set_fallback_reason("not_recorded")
            elif index == _UNCERTAIN:
                return Attribution(reason="ambiguous")
            elif result := self._attribute_to_period(period):
                return result
        return None

    def _attribute_to_period(self, period: RecordedChange) -> Attribution | None:
        """Handle a line that appeared in `period`. Return None if it may have an earlier origin."""
        assert period.observation
        self._was_absent = True
        if self._rewrite and period.covers_change(self._rewrite):
            return Attribution(self._rewrite)
        periods = [
            other
            for other in (period, *self._open_periods)
            if other.is_during_turn and other.location == period.location
        ]
        commands = [command for command in self._commands if period.covers_change(command)]
        command = commands[0] if len(commands) == 1 else None
        if len(periods) > 1:
            session_id = command and command.action.session_id
            periods = [other for other in periods if other.action.session_id == session_id]
            if not periods:
                return Attribution(reason="concurrent")
        if not periods or not period.is_during_turn:
            self._set_fallback_reason("between_turns")
            self._was_absent = not periods
            return None
        period, observation = periods[0], periods[0].observation
        if observation and observation.period != TURN and not commands:
            self._set_fallback_reason("open_turn")
            return None
        result = Attribution(period, command=command)
        if not self._may_restore_lines(period):
            return result
        self._fallback = self._fallback if self._fallback.change else result
        return None

    def _may_restore_lines(self, period: RecordedChange) -> bool:
        """Return whether a command in `period` can restore lines that were written earlier."""
        index = self._changes.index
        actions = [
            action
            for action in index.conversations.get_conversation(period.action.session_id).actions
            if is_shell(action.tool)
            and period.start_position[0] <= get_position(action)[0] <= period.position[0]
        ]
        return any(
            _RESTORING_COMMAND.search(get_script(item.call.first.tool, item.input) or "")
            for item in load_call_inputs(index.reader, list_calls(index.reader, actions))
        )
