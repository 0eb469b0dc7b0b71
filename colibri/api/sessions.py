"""Log methods for sessions and their Merkle trees."""

import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Any

from colibri.api.recording import RecordingMethods
from colibri.api.runtime import run_to_completion
from colibri.api.spool import prepare_evidence
from colibri.append.actions import RecordedAction
from colibri.append.sealing import SealSession, list_idle_sessions
from colibri.append.session_retries import StartSessionOnce
from colibri.append.sessions import StartedSession, StartSession
from colibri.core.chain import ThoughtRecord
from colibri.core.errors import Conflict, InvalidParams, NoRecords
from colibri.core.findings import Progress
from colibri.core.times import parse_age, parse_timestamp
from colibri.query.session_proofs import (
    AttestedSeal,
    Diagnostics,
    Finalized,
    MemberProof,
    SessionRoot,
    SessionTreeCache,
    attest_seal,
    get_diagnostics,
    get_session_root,
    make_finalize_result,
    prove_member,
)
from colibri.store.connection_thread import await_shielded
from colibri.verify.session import Audit, MemberResult, audit_session, verify_member

logger = logging.getLogger("colibri.api")


class Session:
    """An open session, whose methods supply `session_id` and the default task and agent."""

    def __init__(
        self,
        log: RecordingMethods,
        started: StartedSession,
        task_id: str | None,
        agent_id: str | None,
    ) -> None:
        self.session_id, self.started_at = started.session_id, started.started_at
        self.seal: Finalized | None = None
        """Set on exit from the `session` block, unless the session is empty."""
        self._log, self._defaults = log, {"task_id": task_id, "agent_id": agent_id}

    async def record_thought(self, **fields: Any) -> ThoughtRecord:
        fields = self._apply_defaults(fields, "task_id", "agent_id")
        return await self._log.record_thought(**fields)

    async def record_action(self, **fields: Any) -> RecordedAction:
        return await self._log.record_action(**self._apply_defaults(fields, "agent_id"))

    def _apply_defaults(self, fields: dict[str, Any], *names: str) -> dict[str, Any]:
        if fields.setdefault("session_id", self.session_id) != self.session_id:
            raise InvalidParams(
                f"session_id must be omitted or equal {self.session_id!r}; "
                f"got {fields['session_id']!r:.80}."
            )
        for name in names:
            if fields.setdefault(name, self._defaults[name]) is None:
                raise InvalidParams(
                    f"{name} is required; pass it here, or to session() as the default."
                )
        return fields


class SessionMethods(RecordingMethods):
    @cached_property
    def _tree_cache(self) -> SessionTreeCache:
        return SessionTreeCache()

    async def start_session(
        self,
        intent: str,
        *,
        session_id: str | None = None,
        task_id: str | None = None,
        continues: str | None = None,
        project: str | None = None,
        agent_id: str | None = None,
        idempotency_key: str | None = None,
    ) -> StartedSession:
        """Start a session owned by `agent_id`. `project` is the root directory of the work.

        A retry with the same `session_id` and `idempotency_key` returns the same session.
        """
        make_request: Callable[..., StartSession] = StartSession
        if idempotency_key is not None:
            make_request = partial(StartSessionOnce, idempotency_key=idempotency_key)
        request = make_request(
            intent,
            session_id=session_id,
            task_id=task_id,
            continues=continues,
            project=project,
            agent_id=agent_id,
        )
        return await self.runtime.writer.submit_request(request)

    @asynccontextmanager
    async def session(
        self,
        intent: str,
        *,
        session_id: str | None = None,
        task_id: str | None = None,
        agent_id: str | None = None,
        continues: str | None = None,
        project: str | None = None,
    ) -> AsyncIterator[Session]:
        """Start a session, and seal it on exit, including on an exception or cancellation.

        An empty session has no root and stays open.
        """
        started = await self.start_session(
            intent,
            session_id=session_id,
            task_id=task_id,
            continues=continues,
            project=project,
            agent_id=agent_id,
        )
        session = Session(self, started, task_id, agent_id)

        async def seal_session() -> None:
            try:
                session.seal = await self.merkle_finalize(session.session_id)
            except NoRecords:
                logger.debug("Session %r is empty and stays open.", session.session_id)

        try:
            yield session
        finally:
            await await_shielded(seal_session())

    async def merkle_finalize(self, session_id: str) -> Finalized:
        """Seal a session and save a checkpoint. A repeated call returns the same seal."""
        await prepare_evidence(self.runtime)
        sealed = await self._submit_seal(SealSession(session_id))
        await self.runtime.try_sign_log()
        return sealed

    async def seal_idle(self, age: str | timedelta) -> list[Finalized]:
        """Seal every session whose last member is older than `age`, such as `12h`."""
        _ = self.runtime.writer  # raises if the log is read-only
        age = age if isinstance(age, timedelta) else parse_age("age", str(age))
        await prepare_evidence(self.runtime)
        since, sealed = parse_timestamp("age", datetime.now(UTC) - age), []
        for session_id in await self.runtime.run_in_snapshot(list_idle_sessions, since):
            try:
                sealed.append(await self._submit_seal(SealSession(session_id, idle_since=since)))
            except Conflict:
                logger.debug("Session %r has a new member and stays open.", session_id)
        await self.runtime.try_sign_log()
        return sealed

    async def _submit_seal(self, request: SealSession) -> Finalized:
        started, writer = time.perf_counter(), self.runtime.writer
        await self.runtime.run_on_reader(request.prepare_tree)
        seal = await writer.submit_request(request)
        self._tree_cache.add_tree(request.tree)
        return make_finalize_result(seal, started)

    async def merkle_root(self, session_id: str) -> SessionRoot:
        """Return the root and counts in a session's seal, without verifying them."""
        return await self.runtime.run_in_snapshot(get_session_root, session_id)

    async def merkle_proof(self, session_id: str, action_id: str) -> MemberProof:
        """Return the inclusion proof of a member (action or thought) in its session's tree."""
        return await self.runtime.run_in_snapshot(
            prove_member, self._tree_cache, session_id, action_id
        )

    async def merkle_verify(self, session_id: str, action_id: str) -> MemberResult:
        """Verify one member, from its stored content up to the checkpoint."""
        return await self.runtime.run_on_reader(
            verify_member, self._tree_cache, session_id, action_id
        )

    async def merkle_attest(self, session_id: str) -> AttestedSeal:
        """Return a session's seal and a signed checkpoint, for third-party verification."""
        await prepare_evidence(self.runtime)
        return await self.runtime.run_on_reader(attest_seal, session_id)

    def merkle_audit_stream(self, session_id: str) -> AsyncGenerator[Progress | Audit, None]:
        """Yield progress updates with findings, then the result of `merkle_audit`."""
        return self.runtime.run_job(partial(audit_session, session_id=session_id))

    async def merkle_audit(self, session_id: str) -> Audit:
        """Verify every member, from its stored content up to the checkpoint."""
        return await run_to_completion(self.merkle_audit_stream(session_id), Audit)

    async def merkle_diagnostics(self, session_id: str) -> Diagnostics:
        """Return the size and depth of a session's tree."""
        return await self.runtime.run_in_snapshot(get_diagnostics, session_id)
