"""The control events of a bundle. Their authenticity is known only after its last line is read."""

from collections.abc import Iterator

from colibri.checkpoints.trust import make_notice
from colibri.core.authentication import Ranges, is_in_ranges, resolve_ranges
from colibri.core.entries import (
    Action,
    Entry,
    Erasure,
    Genesis,
    Hold,
    Loss,
    NewKey,
    Release,
    SessionStart,
    Unauthenticated,
)
from colibri.core.findings import Finding, Notice, make_event_finding
from colibri.core.hold_rules import HoldHistory, SessionLink

_KINDS = frozenset({Genesis, NewKey, Loss, Unauthenticated, Hold, Release, Erasure})


class ControlEvents:
    def __init__(self) -> None:
        self._entries: list[Entry] = []
        self._notices: list[Notice] = []
        self._continuing_starts: dict[str, SessionLink] = {}
        self._late_links: list[Action] = []
        self._erased: list[Entry] = []
        self._cited_seqs: set[int] = set()

    def add_event(self, entry: Entry, content: str | None, erased_by: int | None) -> None:
        if type(entry) in _KINDS:
            self._entries.append(entry)
            if isinstance(entry, Loss | NewKey | Unauthenticated):
                self._notices.append(make_notice(entry, content))
        elif type(entry) is SessionStart and entry.continues:
            self._continuing_starts[entry.session_id] = entry
        elif type(entry) is Action and entry.conversation_id:
            self._late_links.append(entry)
        if content is None and erased_by is not None:
            self._erased.append(entry)
            self._cited_seqs.add(erased_by)

    def list_ranges(self) -> Ranges:
        return resolve_ranges(e for e in self._entries if isinstance(e, Unauthenticated))

    def _list_authentic_entries(self) -> list[Entry]:
        ranges = self.list_ranges()
        return [entry for entry in self._entries if not is_in_ranges(ranges, entry.seq)]

    def list_keys(self) -> list[tuple[int, str]]:
        """Return each verifier key of the log, with the `seq` of the event that introduced it."""
        return [
            (entry.seq, entry.verifier_key)
            for entry in self._list_authentic_entries()
            if type(entry) is NewKey or (type(entry) is Genesis and entry.seq == 0)
        ]

    def list_notices(self) -> list[Notice]:
        seqs = {entry.seq for entry in self._list_authentic_entries()}
        return [notice for notice in self._notices if notice.seq in seqs]

    def check_erasures(self, is_whole_store: bool) -> Iterator[Finding]:
        """Yield a finding for each cited erasure that is unauthenticated or violates a hold.

        Holds are checked only if `is_whole_store`, because a selection can omit their releases.
        """
        authentic = self._list_authentic_entries()
        void_seqs = self._cited_seqs - {entry.seq for entry in authentic}
        for entry in self._entries:
            if entry.seq in void_seqs:
                description = "is cited as an erasure, but is unauthenticated"
                yield make_event_finding(entry, "unauthenticated", description, broken=False)
        holds = [entry for entry in authentic if isinstance(entry, Hold | Release)]
        erasures = [entry for entry in authentic if isinstance(entry, Erasure)]
        ranges = self.list_ranges()
        links = self._continuing_starts | {
            link.call_id: link
            for link in self._late_links
            if link.call_id and not is_in_ranges(ranges, link.seq)
        }
        history = HoldHistory(holds, links.get)
        for entry in self._erased if holds and is_whole_store else ():
            if violation := history.describe_violation(entry, erasures):
                yield make_event_finding(entry, "missing", violation)
