"""The checks on everything that a token appends, made under the write lock."""

from typing import Any, TypeVar, cast

from colibri.access.principals import Principal
from colibri.access.reader import RestrictedReader
from colibri.append.batch import Request, WriteBatch
from colibri.core.entries import Entry, Record, Seal, SessionStart
from colibri.core.errors import Forbidden, SessionNotOwned

T = TypeVar("T")

DELEGATED_ATTRIBUTES = frozenset(
    {
        *("seq", "timestamp", "bodies", "used_entries", "generate_id", "roll_back_to"),
        *("add_entry", "add_event", "get_chain_head", "load_chain_heads"),
    }
)
"""The attributes of WriteBatch that need no filter. Added events are checked after staging."""


class AuthorizedRequest(Request[T]):
    """Stage `request` on behalf of `principal`, or fail it as a whole with Forbidden."""

    __slots__ = ("_principal", "_request", "size_bytes", "task_ids")

    def __init__(self, request: Request[T], principal: Principal) -> None:
        self._request, self._principal = request, principal
        self.size_bytes, self.task_ids = request.size_bytes, request.task_ids

    def prepare_content(self) -> None:
        self._request.prepare_content()

    def stage_events(self, batch: WriteBatch) -> T:
        principal, start = self._principal, len(batch.entries)
        if (owner := principal.owner) is not None:
            batch = cast(WriteBatch, RestrictedBatch(batch, owner))
        result = self._request.stage_events(batch)
        for entry in batch.unrestricted.entries[start:]:
            if isinstance(entry, Record | SessionStart):
                principal.check_agent_id(entry.agent_id or "")
            elif not isinstance(entry, Seal):
                raise Forbidden(f"No token can append an event of kind {entry.kind!r}.")
            for session_id in filter(None, (entry.session_id, getattr(entry, "continues", None))):
                batch.get_session_head(session_id)  # raises SessionNotOwned
        return result


class RestrictedBatch:
    """The interface of WriteBatch, without other agents' events. Chain heads stay shared."""

    def __init__(self, batch: WriteBatch, owner: str) -> None:
        self.unrestricted, self.reader = batch, RestrictedReader(batch.reader, owner)
        self._source: list[Entry] = []
        self._visible: list[Entry] = []
        self._filtered_count = 0
        self._owned_session_ids: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name in DELEGATED_ATTRIBUTES:
            return getattr(self.unrestricted, name)
        raise Forbidden(f"This write needs WriteBatch.{name}, which the role agent cannot use.")

    @property
    def entries(self) -> list[Entry]:
        """The visible staged events. Only new ones are filtered, until a rollback."""
        if (source := self.unrestricted.entries) is not self._source:
            self._source, self._visible, self._filtered_count = source, [], 0
        self._visible += filter(self.reader.is_visible, source[self._filtered_count :])
        self._filtered_count = len(source)
        return self._visible

    def get_session_head(self, session_id: str) -> Entry | None:
        """Raise SessionNotOwned for a session of another agent."""
        head = self.unrestricted.get_session_head(session_id)
        if head is None or session_id in self._owned_session_ids:
            return head
        if not self.reader.owns_session(session_id, self.unrestricted.entries):
            raise SessionNotOwned(
                f"Session {session_id!r} does not belong to this token; use another session_id, "
                "or a token with the role collaborator."
            )
        self._owned_session_ids.add(session_id)
        return head

    def get_session_task(self, session_id: str) -> str | None:
        self.get_session_head(session_id)
        return self.unrestricted.get_session_task(session_id)

    def find_by_idempotency_hash(self, idempotency_hash: str) -> Record | None:
        record = self.unrestricted.find_by_idempotency_hash(idempotency_hash)
        return record if record and self.reader.is_visible(record) else None
