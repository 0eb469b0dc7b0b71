"""The rule that no erasure may cover content under a hold, for stores and bundles."""

from collections.abc import Callable, Iterable, Iterator

from colibri.core.coverage import Scope, get_scopes, is_covered_by_span
from colibri.core.entries import Action, Entry, Erasure, Hold, Record, Release, SessionStart

SessionLink = Action | SessionStart
"""A session's start, or the later action that linked the session to a conversation."""


class HoldHistory:
    """The ranges of `seq` during which each task or session was held."""

    def __init__(
        self, events: Iterable[Hold | Release], get_link: Callable[[str], SessionLink | None]
    ) -> None:
        """`get_link` returns the entry that declares what a session continues."""
        self._get_link = get_link
        self._periods: dict[Scope, list[tuple[int, float]]] = {}
        for event in sorted(events, key=lambda event: event.seq):
            periods = self._periods.setdefault((event.task_id, event.session_id), [])
            is_held = bool(periods) and periods[-1][1] == float("inf")
            if isinstance(event, Hold) and not is_held:
                periods.append((event.seq, float("inf")))
            elif isinstance(event, Release) and is_held:
                periods[-1] = periods[-1][0], event.seq

    def describe_violation(self, entry: Entry, erasures: Iterable[Erasure]) -> str | None:
        """Describe the first of `erasures`, in log order, that covers `entry`, if it was held."""
        periods = [
            (start, linked_seq, end)
            for scope, linked_seq in self._list_scopes(entry)
            for start, end in self._periods.get(scope, ())
        ]
        if not (periods and has_erasable_content(entry)):
            return None
        owner = getattr(entry, "task_id", None), getattr(entry, "session_id", None)
        erasure = next((e for e in erasures if is_covered_by_span(e, entry.seq, *owner)), None)
        for start, linked_seq, end in periods:
            if erasure and max(start, linked_seq) < erasure.seq < end:
                return f"was erased by event {erasure.seq} while the hold in event {start} applied"
        return None

    def _list_scopes(self, entry: Entry) -> Iterator[tuple[Scope, int]]:
        """Yield each scope whose holds cover `entry`, with the first `seq` of that coverage."""
        yield from ((scope, 0) for scope in get_scopes(entry)[1:])
        session_id, visited, linked_seq = getattr(entry, "session_id", None), set(), 0
        while session_id and session_id not in visited and (link := self._get_link(session_id)):
            visited.add(session_id)
            linked_seq = max(linked_seq, link.seq)
            if type(link) is Action:
                yield (link.conversation_id, None), linked_seq
            if session_id := link.continues:
                yield (None, session_id), linked_seq


def has_erasable_content(entry: Entry) -> bool:
    """Return False for a control event, and for a thought that was imported without content."""
    return isinstance(entry, Record | SessionStart) and not getattr(entry, "never_checked", False)
