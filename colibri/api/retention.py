"""Log methods that compress, archive, erase and hold content."""

from collections.abc import AsyncGenerator, Iterable
from functools import partial

from colibri.api.runtime import FacadeBase, run_to_completion
from colibri.core.entries import Hold, Release
from colibri.core.findings import Progress
from colibri.projections.lookup import find_record
from colibri.query import records
from colibri.retention import holds
from colibri.retention.compact import RetainReport, apply_retention, archive_record
from colibri.retention.erase import erase_content, make_target
from colibri.retention.holds import HoldEvent
from colibri.retention.policy import Age, make_policy
from colibri.retention.receipts import Receipt

DISCARD_REASON = "retention policy"


class RetentionMethods(FacadeBase):
    def retain_stream(
        self,
        *,
        dry_run: bool = False,
        older_than: Age | None = None,
        discard: bool = False,
        min_age: Age | None = None,
        reason: str = DISCARD_REASON,
    ) -> AsyncGenerator[Progress | RetainReport, None]:
        """Yield progress updates, then the report of `retain`."""
        policy = make_policy(older_than, discard, min_age)
        job = partial(apply_retention, policy=policy, reason=reason, dry_run=dry_run)
        return self.runtime.run_job(job, write=not dry_run)

    async def retain(
        self,
        *,
        dry_run: bool = False,
        older_than: Age | None = None,
        discard: bool = False,
        min_age: Age | None = None,
        reason: str = DISCARD_REASON,
    ) -> RetainReport:
        """Compress warm content, and archive content that is cold or `older_than`, such as `90d`.

        With `discard`, erase instead of archiving, except content that is held or younger than
        `min_age` (default: `older_than` if set, else 183 days). Writers are not blocked. If the run
        is cancelled or killed, the next run completes it.
        """
        steps = self.retain_stream(
            dry_run=dry_run, older_than=older_than, discard=discard, min_age=min_age, reason=reason
        )
        return await run_to_completion(steps, RetainReport)

    def erase_stream(
        self,
        ids: str | Iterable[str] = (),
        *,
        task_id: str | None = None,
        session_id: str | None = None,
        matching: str | None = None,
        ignore_case: bool = False,
        substring: bool = False,
        reason: str = "",
        dry_run: bool = False,
    ) -> AsyncGenerator[Progress | Receipt, None]:
        """Yield progress updates, then the receipt of `erase`."""
        target = make_target(ids, task_id, session_id, matching, ignore_case, substring)
        job = partial(erase_content, target=target, reason=reason, dry_run=dry_run)
        return self.runtime.run_job(job, write=not dry_run)

    async def erase(
        self,
        ids: str | Iterable[str] = (),
        *,
        task_id: str | None = None,
        session_id: str | None = None,
        matching: str | None = None,
        ignore_case: bool = False,
        substring: bool = False,
        reason: str = "",
        dry_run: bool = False,
    ) -> Receipt:
        """Erase the content of records `ids`, a task, a session, or records containing `matching`.

        Return only once the bytes are removed. If an open reader or a missing archive prevents
        that, raise; repeating the call completes the erasure. Raise Forbidden if a hold applies.
        `reason` is required unless `dry_run` is set. `matching` must be a whole token, unless
        `substring` is set.
        """
        steps = self.erase_stream(
            ids,
            task_id=task_id,
            session_id=session_id,
            matching=matching,
            ignore_case=ignore_case,
            substring=substring,
            reason=reason,
            dry_run=dry_run,
        )
        return await run_to_completion(steps, Receipt)

    async def hold(
        self, *, task_id: str | None = None, session_id: str | None = None, reason: str
    ) -> HoldEvent:
        """Protect the existing and future content of a task or session from erasure."""
        job = partial(holds.change_hold, kind=Hold, scope=(task_id, session_id), reason=reason)
        return await run_to_completion(self.runtime.run_job(job, write=True), HoldEvent)

    async def release(
        self, *, task_id: str | None = None, session_id: str | None = None, reason: str
    ) -> HoldEvent:
        """Release every hold on a task or session."""
        job = partial(holds.change_hold, kind=Release, scope=(task_id, session_id), reason=reason)
        return await run_to_completion(self.runtime.run_job(job, write=True), HoldEvent)

    async def list_holds(self) -> list[HoldEvent]:
        """Return the active holds, oldest first."""
        return await self.runtime.run_in_snapshot(holds.list_holds)

    async def archive_record(self, id: str) -> records.StoredRecord:
        """Archive one record in any zone. An archived or erased record is left unchanged."""
        job = partial(archive_record, id=id)
        await run_to_completion(self.runtime.run_job(job, write=True), Progress)
        return await self.retrieve_record(id)

    async def retrieve_record(self, id: str) -> records.StoredRecord:
        """Return a record, with only its content hash if the content is erased or offline."""
        return await self.runtime.run_in_snapshot(records.get_record, id)

    async def record_position(self, id: str) -> int:
        """Return a thought's position in its task, or an action's in its session; newest is 1."""
        return await self.runtime.run_in_snapshot(
            lambda reader: records.compute_positions(reader, [find_record(reader, id)])[0][0]
        )
