"""The facade bound to a principal: what an agent reads, writes and is told."""

import json
import shutil

import pytest

import colibri
from colibri.access.principals import Principal
from colibri.api import access, serving
from colibri.api.access import METHOD_PERMISSIONS, bind_log
from colibri.api.capture import receive_events
from colibri.api.tokens import Authenticator, list_tokens, update_tokens
from colibri.append.batch import AppendEvents
from colibri.core.entries import Hold
from tests.support.processes import ROOT
from tests.support.stores import execute_tampering
from tests.support.team import (
    ADA,
    OTHER_AGENT,
    SHARED_TASK,
    find_leaks,
    make_team_store,
    open_log_as,
    write_format_1_tokens,
)

THOUGHT = {"type": "plan", "task_id": SHARED_TASK, "content": "more"}


@pytest.fixture
async def team(db):
    return await make_team_store(db)


async def get_error(call):
    with pytest.raises(colibri.ColibriError) as caught:
        await call
    return caught.value.code, str(caught.value)


async def test_agent_reads_all_of_its_records_and_no_others(team):
    async with open_log_as(team.db) as log:
        records = (await log.list_records(kind="all", limit=100)).records
        assert [record.id for record in records] == team.own.ids
        assert all(record.verified for record in records)
        events = [event async for event in log.follow(live=False)]
        assert [e.fields.id for e in events if e.kind in ("thought", "action")] == team.own.ids
        assert not find_leaks(team, str(events))
        hits = (await log.search("common", limit=100)).records
        assert {hit.id for hit in hits} == {r.id for r in records if r.kind == "thought"}
        assert (await log.usage(by="agent")).total.input_tokens == 14
        for summary in (await log.summary(), await log.summary(since="1d")):
            assert sum(session.usage.input_tokens for session in summary.sessions) == 14
            assert team.own.sequel in {id for s in summary.sessions for id in s.session_ids}
            assert not find_leaks(team, str(summary))
        for by in ("project", "session"):
            usage = await log.usage(by=by)
            assert (usage.total.output_tokens, find_leaks(team, str(usage))) == (2, set())
        by_bot = (await log.list_records(agent_id="ada/bot", kind="all")).records
        assert by_bot == [record for record in records if record.agent_id == "ada/bot"]
        assert (await log.health()).event_count == team.size


async def test_pages_of_sessions_and_tasks_are_complete_and_in_order(team):
    async with colibri.open_log(team.db) as shared:
        await shared.record_thought(**THOUGHT, agent_id=OTHER_AGENT, session_id=team.own.open)
        log, session_ids, cursor = bind_log(shared, ADA), [], None
        while cursor or not session_ids:
            page = await log.list_sessions(limit=1, cursor=cursor)
            session_ids, cursor = [*session_ids, page.sessions[0].session_id], page.next_cursor
        assert session_ids == [team.own.sequel, team.own.joined, team.own.open, team.own.sealed]
        first = await log.list_tasks(limit=1)
        (task,), head = first.tasks, await shared.chain_head(SHARED_TASK)
        assert (task.hash, task.length, task.last_id) == (head.hash, head.length, team.own.ids[-3])
        rest = await log.list_tasks(cursor=first.next_cursor)
        assert [task.task_id for task in rest.tasks] == [team.own.task]


async def test_reading_anothers_id_is_the_same_as_reading_an_unknown_one(team):
    id, session_id = team.other.ids[0], team.other.sealed
    unknown_id, unknown_session = id[:-1] + ("1" if id[-1] == "0" else "0"), "unknown-1"
    async with open_log_as(team.db) as log:
        for read in (log.get_record, log.prove, log.resolve_id, log.record_position):
            code, message = await get_error(read(id))
            assert (code, message.replace(id, unknown_id)) == await get_error(read(unknown_id))
        for read in (log.get_session, log.merkle_root, log.merkle_audit, log.merkle_attest):
            code, message = await get_error(read(session_id))
            expected = await get_error(read(unknown_session))
            assert (code, message.replace(session_id, unknown_session)) == expected


async def test_others_matches_do_not_affect_a_search(db):
    async with colibri.open_log(db) as shared:
        log = bind_log(shared, ADA)
        await log.record_thought(**THOUGHT)
        await shared.record_thoughts([colibri.NewThought(**THOUGHT, agent_id="bob")] * 500)
        await shared.search("more")  # updates the index
        for agent_id, hit_count in ((None, 1), ("bob", 0)):
            (page,) = [update async for update in log.search_stream("more", agent_id=agent_id)]
            assert (len(page.records), page.next_cursor) == (hit_count, None)


async def test_agent_cannot_join_continue_or_seal_anothers_session(team):
    async with open_log_as(team.db) as log:
        for id in (team.other.open, team.other.sealed):
            for call in (
                log.record_thought(**THOUGHT, session_id=id),
                log.record_thoughts([THOUGHT | {"agent_id": "ada", "session_id": id}]),
                log.record_action(session_id=id, tool="Bash"),
                log.start_session("mine", session_id=id),
                log.start_session("mine", continues=id),
                log.merkle_finalize(id),
            ):
                code, message = await get_error(call)
                assert (code, find_leaks(team, message, id)) == ("ERR_FORBIDDEN", set())
        code, message = await get_error(log.record_thought(**THOUGHT, session_id=team.own.joined))
        assert (code, find_leaks(team, message)) == ("ERR_SESSION_SEALED", set())
        assert await log.size() == team.size
        assert [seal.session_id for seal in await log.seal_idle("0s")] == [
            team.own.open,
            team.own.sequel,
        ]


async def test_agent_seals_and_proves_a_session_that_a_collaborator_joined(team):
    async with colibri.open_log(team.db) as shared:
        log, session = bind_log(shared, ADA), await shared.get_session(team.own.open)
        assert (await log.merkle_finalize(team.own.open)).action_count == session.action_count
        assert (await log.merkle_audit(team.own.open)).integrity == "FULL"
        assert (await log.merkle_verify(team.own.joined, team.own.ids[-3])).valid


async def test_token_writes_only_under_its_own_names(db):
    async with colibri.open_log(db) as shared:
        theirs = await shared.record_thought(**THOUGHT, agent_id="bob", idempotency_key="key")
        for principal in (ADA, Principal("ada", "collaborator")):
            log = bind_log(shared, principal)
            for name in ("bob", "adam", "Ada"):
                with pytest.raises(colibri.Forbidden):
                    await log.record_thought(**THOUGHT, agent_id=name, idempotency_key="key")
                with pytest.raises(colibri.Forbidden):
                    await log.record_thoughts([colibri.NewThought(**THOUGHT, agent_id=name)])
            with pytest.raises(colibri.Forbidden):
                await log.runtime.writer.submit_request(AppendEvents((Hold, None)))
        log = bind_log(shared, ADA)
        with pytest.raises(colibri.Forbidden):
            await log.record_thoughts([THOUGHT | {"agent_id": "bob", "idempotency_key": "key"}])
        head = await log.chain_head(SHARED_TASK)
        own = await log.record_thought(
            **THOUGHT, idempotency_key="key", expected_prev_hash=head.hash
        )
        assert (own.agent_id, own.prev_hash) == ("ada", theirs.hash)
        assert (await log.record_thought(**THOUGHT, agent_id="ada/x")).agent_id == "ada/x"
        assert await log.size() == 4


async def test_captured_event_in_anothers_session_is_rejected_alone(team):
    event = {"intent": "own", "tool": "Bash", "key": "key"}
    events = [event | {"session_id": id} for id in (team.other.open, team.own.joined)]
    async with open_log_as(team.db) as log:
        response = await receive_events(log, json.dumps({"events": events}).encode())
    rejected, recorded = response.outcomes
    assert "does not belong" in rejected.rejection_reason
    assert recorded.session_id == f"{team.own.joined}.2"  # not the collaborator's successor


@pytest.mark.sqlite
async def test_agent_verifies_a_shared_chain_and_learns_only_of_its_own_findings(team):
    async with open_log_as(team.db) as log:
        assert (await log.verify(SHARED_TASK)).valid
        own_seq = (await log.get_record(team.own.ids[-3])).seq
        execute_tampering(team.db, "UPDATE contents SET body = 'x' WHERE seq IN (3, ?)", [own_seq])
        updates = [update async for update in log.verify_stream(SHARED_TASK)]
        health = await log.health()
    report = updates[-1]
    assert not report.valid
    assert [(f.seq, f.id) for f in report.findings] == [(3, None), (own_seq, team.own.ids[-3])]
    assert health.status == "degraded"
    assert not find_leaks(team, str([updates, health]))


@pytest.mark.sqlite
@pytest.mark.parametrize("role", ["agent", "collaborator", "auditor"])
async def test_caller_with_a_wrong_key_does_not_degrade_health(log, tmp_path, role):
    async with colibri.open_log(tmp_path / "other.db") as other:
        key = (await other.checkpoint()).verifier_key
    assert not (await bind_log(log, Principal("ada", role)).verify(key=key)).valid
    assert (await log.health()).status == "ok"


async def test_changes_by_others_notify_nothing(team):
    async with colibri.open_log(team.db) as shared:
        log = bind_log(shared, ADA)
        position = await serving.read_position(log)
        await shared.start_session("theirs", agent_id="bob", continues=team.own.open)
        await shared.record_thought(**THOUGHT, agent_id="bob", session_id=team.own.open)
        changes = await serving.read_changes(log, position)
        assert (changes.task_ids, changes.session_ids) == (set(), set())
        assert not changes.listing_changed
        await log.record_thought(**THOUGHT | {"task_id": team.other.task})
        changes = await serving.read_changes(log, position)
        assert (changes.task_ids, changes.listing_changed) == ({team.other.task}, True)


@pytest.mark.sqlite
@pytest.mark.parametrize(
    ("role", "permissions"),
    [
        ("agent", {"read", "write"}),
        ("collaborator", {"read", "read_all", "write"}),
        ("auditor", {"read", "read_all"}),
        ("monitor", set()),
        ("of a later release", set()),
    ],
)
async def test_methods_outside_the_role_are_refused(log, role, permissions):
    bound = bind_log(log, Principal("ada", role))
    for name, permission in METHOD_PERMISSIONS.items():
        if permission not in permissions:
            with pytest.raises(colibri.Forbidden):
                getattr(bound, name)()
    with pytest.raises(colibri.Forbidden):
        bound.runtime.run_job(iter, write=True)
    with pytest.raises(colibri.Forbidden):
        bind_log(bound, Principal())


@pytest.mark.sqlite
async def test_undeclared_method_or_reader_attribute_is_refused(log):
    bound = bind_log(log, ADA)
    with pytest.raises(colibri.Forbidden, match="METHOD_PERMISSIONS"):
        access._guard_method("new_query", colibri.Log.size)(bound)
    with pytest.raises(colibri.Forbidden):
        await bound.runtime.run_in_snapshot(lambda reader: reader.tail)
    with pytest.raises(colibri.Forbidden):
        await colibri.Log.list_holds(bound)


async def test_upgrade_keeps_tokens_and_gives_a_session_to_its_first_member(tmp_path):
    db = shutil.copytree(ROOT / "tests/golden/format-1", tmp_path / "golden") / "trail.db"
    shutil.rmtree(f"{db}.anchor")  # it has no signing key
    write_format_1_tokens(db, writer=False, reader=True)
    for read_only in (True, False):  # before and after the migration
        async with colibri.open_log(db, read_only=read_only) as log:
            principals = [
                await Authenticator(log).authenticate_secret(s) for s in ("writer", "reader")
            ]
            assert [principal.role for principal in principals] == ["agent", "auditor"]
            first = (await log.list_records(session_id="s1", kind="all")).records[0]
            assert (
                await bind_log(log, Principal(first.agent_id, "agent")).get_session("s1")
            ).sealed
            assert not (await bind_log(log, principals[0]).list_sessions()).sessions
    (updated,) = update_tokens(db, list_tokens(db)[0].id, role="collaborator")
    assert list_tokens(db)[0].role == updated.role == "collaborator"
