"""The search index interface: a set of tokens per record.

The only ASCII characters in a token are lower-case letters and digits, so tokens need no escaping.
"""

import re
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from colibri.store.connection import Connection

Document = tuple[int, str]
"""A record's `seq` and its space-separated tokens."""
UNREAD = "·unread"
"""The token of a record whose words are not all indexed. It matches every query."""
SEGMENT_EVENTS = 65_536
"""The range of events in one segment. An erasure rewrites only the segments that it affects."""
SEGMENT_BYTES = 32 << 20
"""The size at which a segment is closed before it has SEGMENT_EVENTS."""
_SEGMENT_NAME = re.compile(r"search_([1-9][0-9]{0,17})")


class Match(NamedTuple):
    """A boolean query: `AND` or `OR` of `parts`, or `NOT` (the first part minus the others)."""

    operator: str
    parts: Sequence["Match | str"]

    def render_query(self, quote: str, operators: dict[str, str]) -> str:
        parts = (
            f"{quote}{part}{quote}"
            if isinstance(part, str)
            else part.render_query(quote, operators)
            for part in self.parts
        )
        return f"({operators[self.operator].join(parts)})"


class Segment(ABC):
    """One table of the index, for the records from `first_seq` up to the next segment."""

    def __init__(self, conn: Connection, first_seq: int) -> None:
        self.conn, self.first_seq = conn, first_seq
        self.table = f"search_{first_seq}" if first_seq else "search"

    @abstractmethod
    def add_documents(self, documents: Sequence[Document]) -> None:
        """Index `documents` in the caller's transaction."""

    @abstractmethod
    def create_tables(self) -> None: ...

    @abstractmethod
    def drop_tables(self) -> None:
        """Drop the segment, even if it is corrupt, in the caller's transaction."""

    @abstractmethod
    def find_matches(self, match: Match, start: int, end: int, limit: int) -> list[int]:
        """Return up to `limit` seqs in [start, end) that satisfy `match`, in descending order."""

    @abstractmethod
    def iterate_postings(self, start: int, end: int) -> Iterator[tuple[str, list[int]]]:
        """Yield (token, seqs) pairs for the records in [start, end)."""

    @abstractmethod
    def remove_documents(self, seqs: Sequence[int]) -> Iterator[None]:
        """Purge the tokens of `seqs`, yielding after each short transaction."""

    @abstractmethod
    def get_size_bytes(self) -> int: ...

    def compute_digest(self) -> bytes | None:
        """Hash everything that a query of the segment depends on. None if that is unsupported."""
        return None

    def has_valid_pages(self) -> bool:
        """Check the pages that a lookup reads and that `compute_digest` may skip."""
        return True


class SearchIndex:
    """The segments of one store. Each method applies the method of Segment with its name."""

    def __init__(self, conn: Connection, segment_type: type[Segment]) -> None:
        self._conn, self._segment_type = conn, segment_type

    def list_segments(self, start: int = 0, end: int = 2**62) -> list[tuple[Segment, int, int]]:
        """Return each segment that overlaps [start, end), with the overlap, oldest first."""
        names = filter(None, map(_SEGMENT_NAME.fullmatch, self._conn.list_tables()))
        firsts = [0, *sorted(int(name[1]) for name in names)]
        return [
            (self._segment_type(self._conn, first), max(first, start), min(stop, end))
            for first, stop in zip(firsts, [*firsts[1:], end], strict=True)
            if max(first, start) < min(stop, end)
        ]

    def add_documents(self, documents: Sequence[Document]) -> None:
        """`documents` must be in ascending order, after every indexed record."""
        if not documents:
            return
        segments = [segment for segment, _, _ in self.list_segments()]
        while segments[1:] and segments[-1].first_seq >= documents[0][0]:
            segments.pop().drop_tables()  # left by restoring an older dump over the store
        segment = segments[-1]
        while True:
            end = segment.first_seq + SEGMENT_EVENTS
            is_full = segment.get_size_bytes() >= SEGMENT_BYTES
            count = 0 if is_full else bisect_left(documents, (end, ""))
            segment.add_documents(documents[:count])
            if not (documents := documents[count:]):
                return
            segment = self._segment_type(self._conn, documents[0][0])
            segment.create_tables()

    def clear_index(self) -> None:
        """Recreate the index empty, even if it is corrupt, in the caller's transaction."""
        for segment, _, _ in self.list_segments():
            segment.drop_tables()
        self._segment_type(self._conn, 0).create_tables()

    def find_matches(self, match: Match, start: int, end: int, limit: int) -> list[int]:
        matches: list[int] = []
        for segment, low, high in reversed(self.list_segments(start, end)):
            if len(matches) < limit:
                matches += segment.find_matches(match, low, high, limit - len(matches))
        return matches

    def iterate_postings(self, start: int, end: int) -> Iterator[tuple[str, list[int]]]:
        for segment, low, high in self.list_segments(start, end):
            yield from segment.iterate_postings(low, high)

    def remove_documents(self, seqs: Sequence[int]) -> Iterator[None]:
        """`seqs` must be in ascending order."""
        for segment, low, high in self.list_segments():
            if segment_seqs := seqs[bisect_left(seqs, low) : bisect_left(seqs, high)]:
                yield from segment.remove_documents(segment_seqs)

    def measure_largest_segment(self, start: int, end: int) -> int:
        """Return the size in bytes of the largest segment that overlaps [start, end)."""
        return max((s.get_size_bytes() for s, _, _ in self.list_segments(start, end)), default=0)
