"""Full-text search.

The index only supplies candidates, ordered by the prominence of the query's words and then newest
first. Each candidate's content is matched and scored, so a stale or tampered index cannot produce a
false hit. Candidates are ranked one window at a time, so the cost of a page is independent of the
number of matches.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec

from colibri.core.canonical import hash_content
from colibri.core.entries import Record
from colibri.core.errors import DamagedStore, InvalidParams
from colibri.core.findings import Progress
from colibri.core.limits import MAX_PAGE_CHARS, MAX_PAGE_SIZE, check_count
from colibri.projections.contents import ERASED, load_contents
from colibri.projections.definitions import SESSIONS
from colibri.projections.lookup import match_session_ids
from colibri.projections.reader import MAX_SEQ, LogReader
from colibri.projections.search_index import read_indexed_size
from colibri.projections.search_tokens import (
    FIELDS,
    PROMINENCE,
    extract_searchable_text,
    fold_text,
    make_agent_token,
    make_field_token,
    make_level_token,
)
from colibri.projections.workers import compute_chunk_size
from colibri.query.filters import Filters, RecordSelection
from colibri.query.query_parser import Query
from colibri.query.records import StoredRecord, load_records
from colibri.query.verified import ALTERED, load_verified_contents
from colibri.store.backends import open_search_index
from colibri.store.search import UNREAD, Match

DEFAULT_HIT_COUNT = 20
CANDIDATE_WINDOW = 200
_LEVEL_STRIDE = 2**40
"""A candidate's sort key is `level * _LEVEL_STRIDE + seq`. Higher keys are read first."""
_MAX_SORT_KEY = (len(PROMINENCE) + 1) * _LEVEL_STRIDE
_MAX_SESSION_TOKENS = 256
_MAX_SCORE = 1000
_CURSOR = re.compile(r"[0-9a-f]{1,12}(-[0-9a-f]{1,12}){4}")


class SearchHit(StoredRecord, kw_only=True):
    snippet: str
    highlights: list[tuple[int, int]]
    """The start and end in `snippet` of each match, in characters."""
    score: float
    cursor: str
    """The cursor for the hits after this one."""


class SearchPage(msgspec.Struct, omit_defaults=True):
    records: list[SearchHit]
    next_cursor: str | None = None
    unchecked_count: int = 0
    """The number of candidates whose content is unavailable or altered."""


class _HitPosition(NamedTuple):
    """A hit's position: the log's size at the first page, its window's key range, and its rank."""

    size: int
    max_key: int
    min_key: int
    score: int
    seq: int

    def __str__(self) -> str:
        return "-".join(f"{number:x}" for number in self)


def _parse_cursor(cursor: str) -> _HitPosition:
    if isinstance(cursor, str) and _CURSOR.fullmatch(cursor):
        position = _HitPosition(*(int(number, 16) for number in cursor.split("-")))
        if position.min_key < position.max_key <= _MAX_SORT_KEY:
            return position
    raise InvalidParams(
        f"cursor must be a next_cursor of the same search, got {cursor!r:.40}; omit it for the "
        "first page."
    )


class Search:
    """A resumable search. Each call of `advance` is short and may use a different LogReader."""

    def __init__(self, query: str, filters: Filters, limit: int, cursor: str | None) -> None:
        check_count("limit", limit, 1, MAX_PAGE_SIZE)
        self._query, self._filters, self._limit = Query(query), filters, limit
        self._text = query.strip()
        self._resume = None if cursor is None else _parse_cursor(cursor)
        self._max_key = self._resume.max_key if self._resume else _MAX_SORT_KEY
        self._size = self._resume.size if self._resume else None
        self._scanned_from = MAX_SEQ
        self._scanned_keys: list[int] = []
        """The sort keys of the candidates from `_scanned_from` on, which may not be indexed."""
        self._positions: list[_HitPosition] = []
        self._unchecked_count = 0

    def run_step(self, reader: LogReader) -> Progress | SearchPage:
        if not self._max_key or len(self._positions) > self._limit:
            return self._build_page(reader)
        selection = RecordSelection(reader, self._filters)
        size = self._size = reader.size if self._size is None else self._size
        start, end = selection.narrow_range(0, min(size, reader.size))
        end = min(end, self._scanned_from)
        if (indexed := max(read_indexed_size(reader), start)) < end:
            self._scan_unindexed_records(reader, selection, indexed, end)
            if self._scanned_from > indexed:
                return Progress(done=size - self._scanned_from, total=size - indexed)
            end = indexed
            self._scanned_keys.sort()
        resume, self._resume = self._resume, None
        min_key = resume.min_key if resume else 0
        # A resumed window keeps its key range, however many candidates it now contains.
        keys = self._find_candidates(
            reader, selection, start, end, min_key, MAX_SEQ if resume else CANDIDATE_WINDOW
        )
        if not resume and len(keys) == CANDIDATE_WINDOW:
            min_key = keys[-1]
        entries = selection.select_records(reader.read_entries(p % _LEVEL_STRIDE for p in keys))
        session_seq = _find_session_record(reader, selection, self._text, size)
        positions = [
            _HitPosition(size, self._max_key, min_key, score, entry.seq)
            for entry, folded in self._load_texts(reader, entries)
            if (score := self._query.compute_score(folded)) is not None and entry.seq != session_seq
        ]
        if session_seq is not None and self._max_key == _MAX_SORT_KEY:
            positions.append(_HitPosition(size, self._max_key, min_key, _MAX_SCORE, session_seq))
        self._positions += sorted((m for m in positions if not resume or m < resume), reverse=True)
        self._max_key = min_key
        if min_key and len(self._positions) <= self._limit:
            return Progress(done=size - min_key % _LEVEL_STRIDE, total=size)
        return self._build_page(reader)

    def _load_texts(
        self, reader: LogReader, entries: Sequence[Record]
    ) -> Iterator[tuple[Record, str]]:
        for entry, state, body in load_contents(reader, entries):
            if body is not None:
                # Only the hits are checked against the tree. Altered text may no longer match.
                if hash_content(body) != entry.content_hash:
                    _, _, _, verified = next(load_verified_contents(reader, [entry]))
                    self._unchecked_count += not verified
                yield entry, fold_text(extract_searchable_text(entry, body))
            elif state != ERASED:
                self._unchecked_count += 1

    def _scan_unindexed_records(
        self, reader: LogReader, selection: RecordSelection, start: int, end: int
    ) -> None:
        """Collect candidates from the newest batch of the unindexed records in [start, end)."""
        query = self._query
        entries = next(
            selection.iterate_batches(
                start, end, newest_first=True, batch_size=compute_chunk_size(reader)
            ),
            [],
        )
        self._scanned_keys += [
            query.compute_level(folded) * _LEVEL_STRIDE + entry.seq
            for entry, folded in self._load_texts(reader, entries[::-1])
            if query.may_match(folded)
        ]
        self._scanned_from = entries[-1].seq if entries else start

    def _find_candidates(
        self,
        reader: LogReader,
        selection: RecordSelection,
        start: int,
        end: int,
        min_key: int,
        limit: int,
    ) -> list[int]:
        """Return the sort keys of the next window in descending order, none below `min_key`."""
        low, high = (
            bisect_left(self._scanned_keys, min_key),
            bisect_left(self._scanned_keys, self._max_key),
        )
        keys = self._scanned_keys[max(low, high - limit) : high]
        indexed_keys: list[int] = []
        for level, match in _build_index_queries(self._query.words, selection):
            base = level * _LEVEL_STRIDE
            first, stop = max(start, min_key - base), min(end, self._max_key - base)
            if first < stop and len(indexed_keys) < limit:
                indexed_keys += [
                    base + seq
                    for seq in _query_index(reader, match, first, stop, limit - len(indexed_keys))
                ]
        return sorted(keys + indexed_keys, reverse=True)[:limit]

    def _build_page(self, reader: LogReader) -> SearchPage:
        positions = self._positions[: self._limit]
        hits, char_count, consumed_count = [], 0, 0
        entries = {
            entry.seq: entry
            for entry in _read_records(reader, [position.seq for position in positions])
        }
        while consumed_count < len(positions) and char_count < MAX_PAGE_CHARS:
            batch = positions[consumed_count : consumed_count + DEFAULT_HIT_COUNT]
            batch_entries = [
                entries[seq] for seq in sorted({m.seq for m in batch} & entries.keys())
            ]
            records = {record.seq: record for record in load_records(reader, batch_entries)}
            for position in batch:
                # The record may have been erased since it was scored.
                record = records.get(position.seq)
                if record and (record.content is not None or record.content_state == ALTERED):
                    content = record.content or ""
                    hits.append(self._build_hit(entries[position.seq], record, content, position))
                    char_count += len(content)
            consumed_count += len(batch)
        del self._positions[:consumed_count]
        unchecked_count, self._unchecked_count = self._unchecked_count, 0
        return SearchPage(
            hits, str(positions[consumed_count - 1]) if self._positions else None, unchecked_count
        )

    def _build_hit(
        self, entry: Record, record: StoredRecord, content: str, position: _HitPosition
    ) -> SearchHit:
        snippet, highlights = self._query.make_snippet(
            extract_searchable_text(entry, content.encode())
        )
        return SearchHit(
            **msgspec.structs.asdict(record),
            snippet=snippet,
            highlights=highlights,
            score=position.score / 1000,
            cursor=str(position),
        )


def _find_session_record(
    reader: LogReader, selection: RecordSelection, query: str, size: int
) -> int | None:
    """Return the seq of the first selected record of the session that `query` names, if any.

    An id without a digit may be an ordinary word, so it is matched only as text.
    """
    if not (any(map(str.isdigit, query)) and query.isprintable()):
        return None
    for session_id in match_session_ids(reader, query)[:1]:
        seqs = reader.read_seqs(SESSIONS, session_id, 0, size, CANDIDATE_WINDOW)
        records = [r for r in _read_records(reader, seqs) if r.session_id == session_id]
        return next((record.seq for record in selection.select_records(records)), None)
    return None


def _read_records(reader: LogReader, seqs: list[int]) -> list[Record]:
    return [entry for entry in reader.read_entries(seqs) if isinstance(entry, Record)]


def _query_index(reader: LogReader, match: Match, start: int, end: int, limit: int) -> list[int]:
    try:
        return open_search_index(reader.conn).find_matches(match, start, end, limit)
    except DamagedStore as error:
        raise DamagedStore("The search index is corrupt; run `colibri replay`.") from error


def _build_index_queries(
    words: list[str], selection: RecordSelection
) -> Iterator[tuple[int, Match]]:
    """Yield the index query for each level, highest first. The queries are mutually exclusive."""
    filters: list[Match | str] = [
        make_field_token(*pair) for pair in selection.exact.items() if pair[0] in FIELDS
    ]
    filters += map(make_agent_token, selection.agent_names)
    sessions = selection.sessions
    if sessions is not None and len(sessions) <= _MAX_SESSION_TOKENS:
        if not sessions:
            return
        filters.append(Match("OR", [make_field_token("session_id", id) for id in sessions]))
    if not words:
        any_kind = Match("OR", [make_field_token("kind", kind) for kind in ("thought", "action")])
        yield 0, Match("AND", filters or [any_kind])
        return
    higher_levels: list[Match] = []
    for level in reversed(range(len(PROMINENCE) + 1)):
        all_words = Match("AND", [make_level_token(word, level) for word in words])
        level_match = Match(
            "AND", [all_words if level else Match("OR", [all_words, UNREAD]), *filters]
        )
        yield level, Match("NOT", [level_match, *higher_levels])
        higher_levels.append(all_words)
