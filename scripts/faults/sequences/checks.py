"""Each verification and read must agree with the model, or report a fault."""

import json
import shutil
from collections.abc import Awaitable, Iterable
from pathlib import Path
from typing import Any, TypeVar

import colibri
from colibri.api.browsing import LogBrowser, Subject
from faults.sequences.database import Database
from faults.sequences.model import COMMON_WORD, Model

T = TypeVar("T")


def _get_text(content: str | None, kind: str) -> str | None:
    return content if content is None or kind == "thought" else json.loads(content)["input"]


class Checker:
    def __init__(self, log: colibri.Log, database: Database, model: Model, scratch: Path) -> None:
        self.log, self.model, self.scratch = log, model, scratch
        self.entries = database.read_entries()
        self.forged_seqs = {s for s, entry in self.entries.items() if entry in model.forged_entries}
        self.is_valid = False
        """Whether the whole store passed verification."""

    async def _try_call(self, call: Awaitable[T], is_valid: bool | None = None) -> T | None:
        """Return the result of `call`, or None if it reports a fault in an invalid store."""
        try:
            return await call
        except colibri.ColibriError:
            if self.is_valid if is_valid is None else is_valid:
                raise
            return None

    def _select_ids(self, scope: dict[str, str]) -> set[str]:
        return {
            id
            for id, record in self.model.records.items()
            if id not in self.model.lost_ids
            and all(getattr(record, name) == value for name, value in scope.items())
        }

    def _check_content(
        self, id: str, kind: str, content: str | None, is_read: bool = False
    ) -> None:
        expected = self.model.records[id]
        assert content or is_read or not expected.is_erasure_forbidden, f"{id} was under a hold"
        if not (content is None and expected.may_be_erased):
            assert _get_text(content, kind) == expected.text, f"{id} has the wrong content"

    def _check_returned_record(self, record: Any) -> None:
        if record.verified:
            expected = self.model.records.get(record.id)
            assert expected, f"the forged event {record.seq} is verified"
            assert record.seq == expected.seq, f"the forged event {record.seq} is verified"
            assert self.entries[record.seq] == expected.entry, f"{record.seq} was altered"
            self._check_content(record.id, record.kind, record.content, is_read=True)

    def _check_notices(self, notices: Iterable[Any]) -> None:
        listed_seqs = set()
        for notice in notices:
            listed_seqs.update(range(notice.first_seq or notice.seq, notice.seq + 1))
        assert self.forged_seqs <= listed_seqs, "a valid result omits a forged event"
        assert self.model.losses.keys() <= listed_seqs, "a valid result omits a loss"

    async def _check_scope_complete(self, **scope: str) -> None:
        """Assert what a valid result claims: each record of `scope` is there, as recorded."""
        page = await self.log.list_records(kind="all", limit=500, **scope)
        records = {r.id: r for r in page.records if r.seq not in self.forged_seqs}
        for id in self._select_ids(scope):
            assert id in records, f"a valid result for {scope} omits {id}"
            expected, record = self.model.records[id], records[id]
            assert self.entries[record.seq] == expected.entry, f"{id} was altered"
            assert record.task_id == expected.task_id, f"{id} is in the wrong task"
            self._check_content(id, record.kind, record.content)

    async def check_store(self) -> None:
        report = await self._try_call(self.log.verify())
        self.is_valid = bool(report)
        assert report or self.model.is_edited, f"a false alarm: {report}"
        if report:
            self._check_notices(report.notices)
            await self._check_scope_complete()
            held_tasks = {hold.task_id for hold in await self.log.list_holds()}
            assert held_tasks >= self.model.holds.keys(), "a hold was lifted"

    async def check_task(self, task_id: str) -> None:
        report = await self._try_call(self.log.verify(task_id))
        assert report or not self.is_valid, f"only the task is invalid: {report}"
        if report:
            self._check_notices(report.notices)
            await self._check_scope_complete(task_id=task_id)

    async def check_session(self, session_id: str) -> None:
        if audit := await self._try_call(self.log.merkle_audit(session_id), False):
            assert audit.root_hash == self.model.seals.get(session_id), "the seal is forged"
            assert audit.total_actions >= len(self._select_ids({"session_id": session_id}))
            await self._check_scope_complete(session_id=session_id)
        assert audit or self.model.is_edited or session_id not in self.model.seals, audit

    async def check_report(self, kind: str, id: str) -> None:
        seqs: set[int] = set()

        def render_seqs(data: Any) -> Iterable[str]:
            seqs.update(event.entry.seq for window in data.windows for event in window.events)
            yield ""

        path = self.scratch / "report.html"
        call = LogBrowser(self.log).save_report(
            Subject(kind, id), render_seqs, path, lambda _: None
        )
        if (result := await self._try_call(call, not self.model.is_edited)) and result.valid:
            self._check_notices(result.notices)
            expected = {self.model.records[i].seq for i in self._select_ids({f"{kind}_id": id})}
            assert expected <= seqs, f"the report of {id} omits a record"
            await self._check_scope_complete(**{f"{kind}_id": id})

    async def check_bundle(self, task_id: str | None) -> None:
        path, scope = self.scratch / "bundle.jsonl", {"task_id": task_id} if task_id else {}
        exported = await self._try_call(self.log.export(path, tasks=scope.values()))
        if exported is None:
            return
        report = await self._try_call(colibri.verify_bundle(path, key=exported.verifier_key))
        assert report or not self.is_valid, f"the bundle of a valid store is invalid: {report}"
        if report:
            self._check_notices(report.notices)
            lines = map(json.loads, path.read_bytes().splitlines())
            contents = {x["entry"].encode(): x.get("content") for x in lines if "entry" in x}
            for id in self._select_ids(scope):
                entry = self.model.records[id].entry
                assert entry in contents, f"a valid bundle omits {id}"
                self._check_content(id, json.loads(entry)["kind"], contents[entry])

    async def check_copies(self) -> None:
        """Assert no false alarm in a backup of a valid store, or in a store made of its bundle."""
        shutil.rmtree(directory := self.scratch / "copies", ignore_errors=True)
        directory.mkdir()
        backup = await self.log.backup(directory / "backup", with_key=True)
        bundle, restored = directory / "all.jsonl", directory / "restored.db"
        key = (await self.log.export(bundle)).verifier_key
        shutil.copytree(f"{backup.path}.anchor", f"{restored}.anchor")
        await colibri.import_bundle(bundle, restored, key=key)
        for path in backup.path, restored:
            async with colibri.open_log(path) as copy:
                await copy.record_thought(type="plan", task_id="t3", agent_id="a1", content="new")
                report = await copy.verify()
            assert report, f"a false alarm in {path}: {report.findings}"
            self._check_notices(report.notices)

    async def check_reads(self) -> None:
        page = await self._try_call(self.log.list_records(kind="all", limit=500))
        hits = await self._try_call(self.log.search(COMMON_WORD, kind="all", limit=500))
        records = page.records if page else []
        for record in (*records, *(hits.records if hits else ())):
            self._check_returned_record(record)
        if hits and self.is_valid:
            expected = {r.seq for r in records if r.verified and r.content}
            assert expected <= {hit.seq for hit in hits.records}, "search omits a record"
        await self._try_call(self._check_follow())
        await self._try_call(self.log.health())
        sessions = await self._try_call(self.log.list_sessions())
        for summary in sessions.sessions if sessions else ():
            if summary.verified and summary.sealed:
                assert summary.last_seq not in self.forged_seqs, "a forged seal is verified"
        for record in (r for r in records if r.seq in self.forged_seqs):
            proof = await self._try_call(self.log.prove(record.id), False)
            assert not proof or proof.index not in self.forged_seqs, "a forged event has a proof"

    async def _check_follow(self) -> None:
        async for event in self.log.follow(live=False):
            if event.verified:
                assert event.seq not in self.forged_seqs, f"event {event.seq} is forged"
                if event.kind in ("thought", "action"):
                    self._check_content(event.fields.id, event.kind, event.content, is_read=True)
