"""The request that starts a session, and the allocation of its members' step indexes."""

import msgspec

from colibri.append.batch import Request, WriteBatch
from colibri.append.details import validate_details
from colibri.core.entries import Seal, SessionStart
from colibri.core.errors import SessionExists, SessionSealed
from colibri.core.limits import check_optional_names, require_text
from colibri.core.masking import mask_secrets
from colibri.core.sanitize import encode_salted_fields
from colibri.projections.definitions import get_member_count
from colibri.projections.lookup import (
    compute_project_id,
    find_last_successor,
    make_session_not_found,
)


class StartedSession(msgspec.Struct, frozen=True):
    session_id: str
    started_at: str


class StartSession(Request[StartedSession]):
    def __init__(
        self,
        intent: str,
        *,
        session_id: str | None = None,
        task_id: str | None = None,
        continues: str | None = None,
        project: str | None = None,
        agent_id: str | None = None,
        source: str | None = None,
        occurred_at: str | None = None,
    ) -> None:
        """`agent_id` is the session's owner."""
        check_optional_names(
            session_id=session_id, task_id=task_id, continues=continues, agent_id=agent_id
        )
        self.agent_id, self.project = agent_id, project
        self.details = validate_details({"source": source, "occurred_at": occurred_at})
        self.session_id, self.task_id, self.continues = session_id, task_id, continues
        self.body = encode_salted_fields(
            {
                "intent": mask_secrets(require_text("intent", intent)),
                "project": project and require_text("project", project),
            }
        )
        self.size_bytes = len(self.body)

    def stage_events(self, batch: WriteBatch) -> StartedSession:
        session_id = self.session_id or batch.generate_id()
        if batch.get_session_head(session_id):
            raise SessionExists(
                f"Session {session_id!r} already exists; record into it, or use another session_id."
            )
        task_id = self.task_id
        if self.continues:
            inherited_task_id = batch.get_session_task(self.continues)  # raises NotFound
            task_id = task_id or inherited_task_id
        batch.add_event(
            SessionStart,
            self.body,
            session_id=session_id,
            task_id=task_id,
            continues=self.continues,
            agent_id=self.agent_id,
            project_id=compute_project_id(batch.reader, self.project) if self.project else None,
            **self.details,
        )
        return StartedSession(session_id, batch.timestamp)


def get_next_step_index(batch: WriteBatch, session_id: str) -> int:
    """Return the `step_index` of a new member. Raise NotFound or SessionSealed if not open."""
    latest = batch.get_session_head(session_id)
    if latest is None:
        raise make_session_not_found(session_id)
    if isinstance(latest, Seal):
        successor = find_last_successor(batch.reader, session_id, batch.entries)
        advice = (
            f"it continues in session {successor!r}"
            if successor != session_id
            else f"start a new session with continues={session_id!r}"
        )
        raise SessionSealed(f"Session {session_id!r} is sealed; {advice}.")
    return get_member_count(latest)
