"""Describe what changed in a working tree between two snapshots."""

import time
from collections.abc import Callable, Iterator
from itertools import groupby

import msgspec

from colibri.core.alignment import compute_similarity
from colibri.core.diffs import compute_fingerprints, format_hunks, split_lines
from colibri.core.masking import MASK
from colibri.core.observations import REGULAR_MODE, Observation, ObservedFile
from colibri.ingest.git import reflog, snapshots
from colibri.ingest.git.snapshots import FileCopies, FileText, Snapshot, decode_path
from colibri.store.git import Blob, GitTimeout, Repository

MAX_FILES = 500
_MAX_RECORD_CHARS = 2 << 20
_MAX_BLOB_BYTES = 8 << 20
_MAX_RENAME_PAIRS = 2500
_MIN_RENAME_SIMILARITY = 0.5


class _Change(msgspec.Struct):
    path: str
    old: Blob | None
    new: Blob | None
    old_path: str | None = None
    omitted: str | None = None


class Comparison:
    """Populates `observation`. A partial result remains valid if Git exceeds the deadline."""

    def __init__(
        self,
        repository: Repository,
        old: Snapshot,
        new: Snapshot,
        copies: FileCopies,
        observation: Observation,
    ) -> None:
        self._repository, self._old, self._new = repository, old, new
        self._copies, self._observation = copies, observation
        self._texts: dict[str, FileText] = {}
        self._remaining_chars = _MAX_RECORD_CHARS

    def add_changes(self, is_excluded: Callable[[str], bool]) -> None:
        moves, observation = self._list_moves(), self._observation
        commit_moves = [move for move in moves if move.creates_commit]
        if len(commit_moves) > reflog.MAX_COMMITS:
            self._add_limit("commit_count")
        observation.commits = reflog.describe_commits(
            self._repository, commit_moves[-reflog.MAX_COMMITS :]
        )
        changes = [c for c in self._list_changes() if not is_excluded(c.path)]
        changes = self._remove_checkouts(changes, moves)
        if len(changes) > MAX_FILES:
            self._add_limit("file_count")
        changes = changes[:MAX_FILES]
        try:
            self._load_texts([change for change in changes if not change.omitted])
        except GitTimeout:
            for change in changes:
                change.omitted = change.omitted or "time"
        observation.files = [self._describe_change(c) for c in self._pair_renames(changes)]

    def _add_limit(self, limit: str) -> None:
        if limit not in self._observation.limits:
            self._observation.limits.append(limit)

    def _list_moves(self) -> list[reflog.HeadMove]:
        old, new = self._old, self._new
        moves = reflog.read_reflog(self._repository.root, old.reflog_offset, new.reflog_offset)
        if moves and not moves[0].old and moves[0].new == old.head:
            del moves[0]  # the creation of a worktree
        if moves and (moves[0].old, moves[-1].new) == (old.head, new.head):
            return moves
        if old.head == new.head:
            return []
        return reflog.infer_moves(self._repository, old.head, new.head, old.timestamp)

    def _list_changes(self) -> Iterator[_Change]:
        old_files, new_files = (
            {decode_path(key): file for key, file in snapshot.files.items()}
            for snapshot in (self._old, self._new)
        )
        committed = {
            c.path: c for c in self._repository.compare_commits(self._old.head, self._new.head)
        }
        for path in sorted({*old_files, *new_files, *committed}):
            old, new, commit = old_files.get(path), new_files.get(path), committed.get(path)
            old_base, new_base = commit[1:] if commit else 2 * ((old or new_files[path]).base,)
            change = _Change(path, old.blob if old else old_base, new.blob if new else new_base)
            if old and not new and (status := snapshots.stat_file(self._repository.root, path)):
                is_unchanged = old.omitted and old.signature == snapshots.get_signature(status)
                if is_unchanged or not new_base:  # committed as it was, or now ignored
                    continue
            if change.old != change.new and (change.old or not self._old.omits_untracked):
                change.omitted = (new and new.omitted) or (old and old.omitted) or None
                yield change

    def _remove_checkouts(
        self, changes: list[_Change], moves: list[reflog.HeadMove]
    ) -> list[_Change]:
        """Exclude from `changes` the effects of a checkout, merge, rebase or reset."""
        own_commits = {self._old.head, *(move.new for move in moves if not move.updates_files)}
        by_path = {change.path: change for change in changes}
        for updates_files, group in groupby(moves, lambda move: move.updates_files):
            run = list(group)
            # A reset may keep the files, so it is unknown which version they then had.
            is_reset = any(move.operation == "reset" for move in run)
            if not (updates_files and by_path) or (is_reset and run[-1].new in own_commits):
                continue
            for path, old, new in self._repository.compare_commits(run[0].old, run[-1].new):
                if not (change := by_path.get(path)):
                    continue
                if change.old == old and not is_reset:
                    change.old = new
                elif change.new == new and not is_reset and self._is_clean_in_old_snapshot(path):
                    change.new = old  # it was edited and committed before the move
                else:
                    change.omitted = "checkout"
        return [change for change in changes if change.old != change.new]

    def _is_clean_in_old_snapshot(self, path: str) -> bool:
        return snapshots.encode_path(path) not in self._old.files

    def _load_texts(self, changes: list[_Change]) -> None:
        ids = dict.fromkeys(blob.id for c in changes for blob in (c.old, c.new) if blob)
        self._texts = {id: text for id in ids if (text := self._copies.load_copy(id))}
        # A file that is still modified had its attributes checked by the snapshot.
        paths = [c.path for c in changes if not (c.new and c.new.id in self._texts)]
        attributes = snapshots.read_attributes(self._repository, paths)
        for change in changes:
            if snapshots.is_filtered(attributes.get(change.path, {})):
                change.omitted = "filter"
        unread_ids = [id for id in ids if id not in self._texts]
        blobs = self._repository.read_blobs(unread_ids, snapshots.MAX_FILE_BYTES, _MAX_BLOB_BYTES)
        for id, data in blobs.items():
            if data is None or self._is_overdue():
                self._texts[id] = FileText(omitted="size" if data is None else "time")
            else:
                self._texts[id] = snapshots.decode_file(data)

    def _is_overdue(self) -> bool:
        return time.monotonic() > self._repository.deadline

    def _get_text(self, blob: Blob | None) -> FileText:
        return self._texts.get(blob.id, FileText(omitted="unavailable")) if blob else FileText()

    def _pair_renames(self, changes: list[_Change]) -> list[_Change]:
        """Merge each deleted file with the one added file that is equal or most similar to it."""
        deleted = [change for change in changes if not change.new]
        added = [change for change in changes if not change.old]
        compares_text = len(deleted) * len(added) <= _MAX_RENAME_PAIRS
        lines = {
            change.path: self._get_text(change.old or change.new).text.split("\n")
            for change in (deleted + added if compares_text and deleted and added else ())
        }
        scores = []
        for source, target in ((s, t) for s in deleted for t in added):
            if source.old and target.new and source.old.id == target.new.id:
                scores.append((2.0, source, target))
            elif compares_text and not self._is_overdue():
                old, new = ([*filter(str.strip, lines[c.path])] for c in (source, target))
                if (score := compute_similarity(old, new)) >= _MIN_RENAME_SIMILARITY:
                    scores.append((score, source, target))
        for _, source, target in sorted(scores, key=lambda item: -item[0]):
            if source.old and not target.old:
                target.old, target.old_path, source.old = source.old, source.path, None
                target.omitted = target.omitted or source.omitted
        return [change for change in changes if change.old or change.new]

    def _describe_change(self, change: _Change) -> ObservedFile:
        status = "renamed" if change.old_path else "modified" if change.old else "added"
        file = ObservedFile(
            path=change.path,
            status=status if change.new else "deleted",
            old_path=change.old_path,
            old_mode=change.old.mode if change.old else REGULAR_MODE,
            mode=change.new.mode if change.new else REGULAR_MODE,
        )
        old, new = self._get_text(change.old), self._get_text(change.new)
        file.omitted = change.omitted or old.omitted or new.omitted
        file.omitted = file.omitted or ("time" if self._is_overdue() else None)
        if not file.omitted:
            fingerprints = ["".join(compute_fingerprints(side.text)) for side in (old, new)]
            is_during_turn = self._observation.is_during_turn
            diff = format_hunks(*map(split_lines, (old.text, new.text))) if is_during_turn else None
            size_chars = sum(map(len, fingerprints)) + len(diff or "")
            if size_chars > self._remaining_chars:
                file.omitted = "size"
            else:
                self._remaining_chars -= size_chars
                file.old_fingerprints, file.fingerprints = fingerprints
                file.diff, file.omitted = diff, None if is_during_turn else "between_turns"
                is_same = change.old and change.new and change.old.id == change.new.id
                file.is_inexact = (
                    (old.is_lossy or new.is_lossy)
                    and not is_same
                    and (not diff or MASK in diff or "\ufffd" in diff)
                )
        if file.omitted in ("size", "time"):
            self._add_limit(file.omitted)
        return file
