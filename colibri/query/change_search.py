"""Find the recorded changes to one file, under its present and its earlier names."""

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count

from colibri.core.alignment import compute_similarity
from colibri.core.diffs import compute_fingerprint
from colibri.core.entries import Action, Erasure, encode_field
from colibri.core.errors import DamagedStore
from colibri.projections.contents import load_coverage
from colibri.projections.path_tokens import (
    EDIT_TOKEN,
    get_path_tokens,
    make_file_token,
    may_change_files,
)
from colibri.projections.reader import MAX_SEQ, LogReader
from colibri.projections.search_index import read_indexed_size
from colibri.projections.search_tokens import fold_text, make_agent_token, split_words
from colibri.query.filters import RecordSelection
from colibri.query.recorded_changes import ChangeReader, Location, PathResolver, RecordedChange
from colibri.query.turns import ConversationCache, get_position
from colibri.query.verified import load_verified_contents
from colibri.store import events, schema
from colibri.store.backends import open_search_index
from colibri.store.search import UNREAD, Match

_MIN_SIMILARITY = 0.5
"""The minimum fraction of common lines for two versions to be treated as the same file."""
ANY_TIME = "~"
_MIN_KEPT_LINES = 8
_MAX_NAMES = 64
_MAX_SIMILAR_CANDIDATES = 100
_MAX_ERASED_ACTIONS = 2000
_BLANK_LINE = compute_fingerprint("")


def is_same_file(old_lines: Sequence[str], new_lines: Sequence[str]) -> bool:
    """Compare two versions by their fingerprints. The new version may have grown by any amount."""
    old, new = ([line for line in lines if line != _BLANK_LINE] for lines in (old_lines, new_lines))
    kept_count = len(set(old) & set(new))
    is_contained = kept_count >= max(_MIN_KEPT_LINES, _MIN_SIMILARITY * len(set(old)))
    return is_contained or compute_similarity(old, new) >= _MIN_SIMILARITY


class ChangeIndex(ChangeReader):
    """Finds actions by their path tokens, in the search index and in the events past its cursor."""

    def __init__(self, reader: LogReader, resolver: PathResolver) -> None:
        super().__init__(reader, resolver)
        self.conversations = ConversationCache(reader)
        # Format 1's index has no path tokens.
        self._indexed_size = read_indexed_size(reader) if schema.has_mac_column(reader.conn) else 0

    @cached_property
    def _unindexed_tokens(self) -> dict[int, set[str]]:
        tokens = {}
        selection = RecordSelection(self.reader, {"kind": "action"})
        for batch in selection.iterate_batches(self._indexed_size):
            actions = list(filter(may_change_files, batch))
            for action, _, body, _ in load_verified_contents(self.reader, actions):
                tokens[action.seq] = get_path_tokens(action, body)
                if body is None:
                    self.unread_seqs.add(action.seq)
        return tokens

    def find_actions(
        self, tokens: Iterable[str], words: Sequence[str] = (), limit: int = MAX_SEQ
    ) -> list[Action]:
        """Return the actions that may have one of `tokens` and all of `words`, newest first."""
        tokens = set(tokens)
        match = Match("OR", [Match("AND", [Match("OR", sorted(tokens)), *words]), UNREAD])
        if owner := self.reader.owner:  # other agents' actions must not use up `limit`
            match = Match("AND", [match, make_agent_token(owner)])
        try:
            index = open_search_index(self.reader.conn)
            seqs = index.find_matches(match, 0, self._indexed_size, limit)
        except DamagedStore as error:
            raise DamagedStore("The search index is corrupt; run `colibri replay`.") from error
        unindexed = [seq for seq, own in self._unindexed_tokens.items() if tokens & own]
        entries = self.reader.read_entries(seqs + unindexed[-limit:])
        actions = [e for e in entries if isinstance(e, Action) and may_change_files(e)]
        return sorted(actions, key=get_position, reverse=True)

    def count_unread_actions(self) -> int:
        """Return a lower bound on the actions that may have changed a file but were not read."""
        erased, remaining_count = load_coverage(self.reader, Erasure), _MAX_ERASED_ACTIONS
        for span in reversed(self.reader.read_control_events(Erasure)):
            rows = events.read_range(
                self.reader.conn,
                span.first_seq,
                min(span.last_seq + 1, span.first_seq + 16 * _MAX_ERASED_ACTIONS),
                remaining_count,
                containing=[encode_field("kind", "action")],
            )
            entries = filter(may_change_files, self.reader.read_entries(row[0] for row in rows))
            self.unread_seqs.update(entry.seq for entry in entries if erased.covers_entry(entry))
            if not (remaining_count := remaining_count - len(rows)):
                break
        return len(self.unread_seqs)


class FileChanges:
    """The changes to one file in every worktree of its project, newest first. Loaded on demand."""

    def __init__(self, index: ChangeIndex, location: Location, old_names: dict[str, str]) -> None:
        """`old_names` maps the file's earlier project paths to the times of their renames."""
        self.index, self.location = index, location
        self.names = {**old_names, location.path: ANY_TIME, location.project_path: ANY_TIME}
        self._add_recorded_names()
        self._changes: list[RecordedChange] = []
        actions = index.find_actions(map(make_file_token, self.names))
        self._pending = filter(self._is_match, index.iterate_changes(actions))

    def __iter__(self) -> Iterator[RecordedChange]:
        return self.iterate_from(0)

    def iterate_from(self, start: int) -> Iterator[RecordedChange]:
        for index in count(start):
            if index == len(self._changes):
                if not (change := next(self._pending, None)):
                    return
                self._changes.append(change)
            yield self._changes[index]

    def has_name(self, location: Location | None) -> bool:
        return any(path in self.names for path in location or ())

    def is_after_rename(self, change: RecordedChange) -> bool:
        """Return whether `change` uses a path that was already renamed, on at least one branch."""
        time = change.start_position[0]
        return not any(time <= self.names.get(path, "") for path in change.location)

    def _is_match(self, change: RecordedChange) -> bool:
        return self.has_name(change.location) or self.has_name(change.old_location)

    def _add_recorded_names(self) -> None:
        pending = list(self.names)
        while pending and len(self.names) < _MAX_NAMES:
            actions = self.index.find_actions(make_file_token(name, "rename") for name in pending)
            pending = []
            for change in self.index.iterate_changes(actions):
                if change.old_location and change.status == "ok" and self.has_name(change.location):
                    name = change.old_location.project_path
                    pending += [] if name in self.names else [name]
                    self.names[name] = max(self.names.get(name, ""), change.position[0])

    def find_similar_names(self, root: str, lines: list[str], texts: Iterable[str]) -> set[str]:
        """Return the deleted files of the project `root` that had one of `texts`, and most `lines`.

        Only this finds a rename that neither a session nor Git has recorded.
        """
        names = set()
        for text in texts:
            if not (words := list(dict.fromkeys(split_words(fold_text(text))))[:16]):
                continue
            actions = self.index.find_actions([EDIT_TOKEN], words, _MAX_SIMILAR_CANDIDATES)
            for change in self.index.iterate_changes(actions):
                name = change.location.project_path
                if name.startswith(root + os.sep) and name not in self.names:
                    tree = self.location.path.removesuffix(self.location.project_path[len(root) :])
                    is_deleted = not os.path.lexists(tree + name[len(root) :])
                    if is_deleted and is_same_file(change.new_lines or [], lines):
                        names.add(name)
        return names
