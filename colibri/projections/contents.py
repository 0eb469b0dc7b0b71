"""Read the content of events, applying the erasures that the log records."""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple, TypeVar

from colibri.content.store import (
    ARCHIVED,
    COMPRESSED,
    CONTENT_STATES,
    ERASED,
    MISSING,
    PLAIN,
    ContentStore,
)
from colibri.core.authentication import Ranges
from colibri.core.chain import compute_thought_hash
from colibri.core.coverage import Coverage
from colibri.core.entries import Entry, Erasure, Loss, Span, Thought
from colibri.core.findings import RESTORE_ADVICE, Finding, make_event_finding
from colibri.projections.reader import LogReader

__all__ = ["ARCHIVED", "COMPRESSED", "CONTENT_STATES", "ERASED", "MISSING", "PLAIN"]

E = TypeVar("E", bound=Entry)


class Omissions(NamedTuple):
    """The omissions that an unpacked bundle's signed statement declares. A store omits nothing."""

    has_gaps: bool = False
    """Whether events outside the bundle's scope are absent, or are placeholders with hashes."""
    withholds_all: bool = False
    withheld_ids: frozenset[str] = frozenset()

    def is_withheld(self, entry: Entry) -> bool:
        return self.withholds_all or getattr(entry, "id", None) in self.withheld_ids


def load_contents(
    reader: LogReader, entries: Sequence[E], contents: ContentStore | None = None
) -> Iterator[tuple[E, str | None, bytes | None]]:
    """Yield (entry, state, body) as `ContentStore.get` does. Call inside a snapshot.

    Pass `contents` to share its block cache between calls in the same snapshot. Content that a
    bundle withholds has the state None, like an event without content.
    """
    results = (contents or ContentStore(reader.conn)).get(entries, load_coverage(reader, Erasure))
    omissions = reader.get_shared(Omissions)
    if not (omissions.withholds_all or omissions.withheld_ids):
        return results
    return (
        (entry, None if state == MISSING and omissions.is_withheld(entry) else state, body)
        for entry, state, body in results
    )


def check_body(entry: Entry, body: bytes) -> Finding | None:
    """Return a finding unless `body` matches the content hash and, for a thought, its hash."""
    if sha256(body).hexdigest() != entry.content_hash:
        return make_event_finding(
            entry, "altered", f"has other content than was recorded; {RESTORE_ADVICE}"
        )
    if type(entry) is Thought and entry.hash != compute_thought_hash(
        body.decode(errors="replace"),
        entry.id,
        entry.prev_hash,
        entry.task_id,
        entry.timestamp,
        entry.type,
    ):
        return make_event_finding(
            entry, "altered", f"does not match its own hash; {RESTORE_ADVICE}"
        )
    return None


def list_invalid_ranges(reader: LogReader) -> Ranges:
    """Return the unauthenticated events that were acknowledged to have no valid content."""
    if not reader.trusted.ranges:
        return ()
    return tuple(span for loss in reader.read_control_events(Loss) for span in loss.invalid_ranges)


def decode_body(body: bytes | None) -> str | None:
    """Decode `body` for display. Only corruption, which verification reports, is invalid UTF-8."""
    return None if body is None else body.decode(errors="replace")


def load_coverage(reader: LogReader, kind: type[Span]) -> Coverage:
    """Return the coverage of all events of `kind`, cached on `reader` so that each is read once."""
    spans = reader.read_control_events(kind)
    coverage: Coverage = reader.cache.setdefault(f"{kind.__name__} coverage", Coverage())
    for span in spans[coverage.span_count :]:
        coverage.add_span(span)
    return coverage
