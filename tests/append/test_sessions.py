import asyncio
import json
from contextlib import ExitStack, closing

import pytest

import colibri
from colibri.append.actions import AppendAction, encode_action_content
from colibri.append.opening import open_appender
from colibri.append.sealing import SealSession
from colibri.store.location import locate_store
from tests.support.processes import start_script
from tests.support.stores import execute_tampering, record_thought


def record_action(log, session_id="s1", **fields):
    return log.record_action(session_id=session_id, **{"agent_id": "a1", "tool": "Bash", **fields})


async def test_session_block_seals_on_return_error_and_cancellation(log, unblocked):
    async with log.session(intent="completed", task_id="t1", agent_id="a1") as completed:
        thought = await completed.record_thought(type="plan", content="look")
        action = await completed.record_action(tool="Read")
    assert (thought.step_index, action.step_index, completed.seal.action_count) == (0, 1, 2)
    assert (await log.get_record(action.id)).task_id == "t1"

    with pytest.raises(KeyError):
        async with log.session("fails") as failed:
            await failed.record_action(tool="Read", agent_id="a1")
            raise KeyError
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout, log.session("is cancelled") as cancelled:
            await cancelled.record_action(tool="Read", agent_id="a1")
            timeout.reschedule(0)
            await asyncio.Event().wait()
    for session in completed, failed, cancelled:
        assert (await log.merkle_root(session.session_id)).root_hash == session.seal.root_hash

    async with log.session("does nothing") as empty:
        with pytest.raises(colibri.InvalidParams, match="agent_id"):
            await empty.record_action(tool="Read")
    assert empty.seal is None
    assert not (await log.get_session(empty.session_id)).sealed


def test_session_block_works_synchronously(db):
    with colibri.open_log_sync(db) as log:
        with log.session(intent="sync", agent_id="a1") as session:
            session.record_action(tool="Read")
        assert log.merkle_audit(session.session_id).integrity == "FULL"


async def test_invalid_session_calls_raise_and_append_nothing(log):
    await log.start_session("one", session_id="s1")
    for error, call in [
        (colibri.SessionExists, lambda: log.start_session("again", session_id="s1")),
        (colibri.NotFound, lambda: log.start_session("two", continues="nobody")),
        (colibri.InvalidParams, lambda: log.start_session(" ")),
        (colibri.NotFound, lambda: record_action(log, "nobody")),
        (colibri.InvalidParams, lambda: record_action(log, status="done")),
        (colibri.InvalidParams, lambda: record_action(log, input=object())),
        (colibri.InvalidParams, lambda: record_action(log, output="x " * (4 << 20))),
        (colibri.NoRecords, lambda: log.merkle_finalize("s1")),
        (colibri.NotFound, lambda: log.merkle_finalize("nobody")),
    ]:
        with pytest.raises(error):
            await call()
    assert await log.size() == 2


async def test_non_json_value_is_stored_as_text(log):
    async with log.session("train", agent_id="a1") as session:
        output = {"loss": float("nan"), "range": (-float("inf"), 0.5, None)}
        action = await session.record_action(tool="fit", input=b"PASSWORD=hunter2", output=output)
    stored = json.loads((await log.get_record(action.id)).content)
    assert stored["input"] == "PASSWORD=[masked]"
    assert stored["output"] == {"loss": "nan", "range": ["-inf", 0.5, None]}


async def test_sealed_session_error_names_the_last_successor(log):
    await log.start_session("one", session_id="s1")
    await record_action(log)
    seal = await log.merkle_finalize("s1")
    size = await log.size()
    assert (await log.merkle_finalize("s1")).root_hash == seal.root_hash
    assert await log.size() == size
    await log.start_session("two", session_id="s2", continues="s1")
    await log.start_session("three", session_id="s3", continues="s2")
    for late in record_action(log), record_thought(log, session_id="s1"):
        with pytest.raises(colibri.SessionSealed, match="'s3'"):
            await late


@pytest.mark.sqlite
async def test_secrets_are_masked_in_every_file(db):
    secrets = ["sk-" + "Ab3dEf6hIj9kLm2nOp5qRs8tUv1w", "hunter2hunter2", "MIIEvQIBADANBgkqhkiG9w0"]
    pem = f"-----BEGIN PRIVATE KEY-----\n{secrets[2]}\n-----END PRIVATE KEY-----"
    async with colibri.open_log(db) as log:
        await log.start_session(f"use {secrets[0]}", session_id="s1")
        output = {"key": secrets[0], "url": f"https://me:{secrets[1]}@example.org", "pem": [pem]}
        action = await record_action(log, output=output)
        assert (
            "example.org" in json.loads((await log.get_record(action.id)).content)["output"]["url"]
        )
    stored = b"".join(path.read_bytes() for path in db.parent.rglob("*") if path.is_file())
    assert not [secret for secret in secrets if secret.encode() in stored]


async def test_action_retry_is_idempotent_after_the_seal(log):
    await log.start_session("one", session_id="s1")
    first = await record_action(log, input={"a": 1}, idempotency_key="k")
    await log.merkle_finalize("s1")
    assert await record_action(log, input={"a": 1}, idempotency_key="k") == first
    with pytest.raises(colibri.Conflict):
        await record_action(log, input={"a": 2}, idempotency_key="k")


async def test_members_appended_after_prepare_are_sealed(db):
    def make_action_request():
        return AppendAction(encode_action_content(), session_id="s1", agent_id="a1", tool="Bash")

    async with colibri.open_log(db) as log:
        await log.start_session("one", session_id="s1")
        await record_action(log)
        with closing(open_appender(locate_store(db))) as appender:
            request = SealSession("s1")
            request.prepare_tree(appender.reader)
            await record_action(log)
            _, seal, late = appender.commit([make_action_request(), request, make_action_request()])
        assert seal.action_count == 3
        assert isinstance(late, colibri.SessionSealed)
        assert (await log.merkle_audit("s1")).integrity == "FULL"


@pytest.mark.slow
async def test_seal_includes_every_concurrently_appended_member(log, db):
    writer_script = """
        import sys, colibri
        with colibri.open_log_sync(sys.argv[1]) as log:
            for session_id in map(str.strip, sys.stdin):
                ids = []
                try:
                    while True:
                        action = log.record_action(session_id=session_id, agent_id="a", tool="t")
                        ids.append(action.id)
                        if len(ids) == 1:
                            print("writing", flush=True)
                except colibri.SessionSealed:
                    print(*ids, flush=True)
    """
    with ExitStack() as stack:
        children = [stack.enter_context(start_script(writer_script, db)) for _ in range(2)]
        for session_id in "abcde":
            await log.start_session("race", session_id=session_id)
            for child in children:
                print(session_id, file=child.stdin, flush=True)
            assert [child.stdout.readline() for child in children] == ["writing\n"] * 2
            seals = await asyncio.gather(*(log.merkle_finalize(session_id) for _ in range(2)))
            ids = [id for child in children for id in child.stdout.readline().split()]
            assert {(s.root_hash, s.action_count) for s in seals} == {
                (seals[0].root_hash, len(ids))
            }
            for id in ids:
                assert (await log.merkle_proof(session_id, id)).root_hash == seals[0].root_hash
    assert (await log.verify()).valid


async def test_seal_includes_members_missing_from_the_index(db):
    async with colibri.open_log(db) as log:
        await log.start_session("one", session_id="s1")
        actions = [await record_action(log) for _ in range(4)]
    execute_tampering(
        db, "DELETE FROM session_events WHERE seq IN (?, ?)", [a.seq for a in actions[1::2]]
    )
    async with colibri.open_log(db) as log:
        seal = await log.merkle_finalize("s1")
        assert seal.root_hash == colibri.build_merkle_tree(a.action_hash for a in actions).root
        assert (await log.merkle_audit("s1")).verified_count == 4


async def test_only_idle_sessions_with_members_are_sealed(log):
    for session_id in "s1", "empty":
        await log.start_session("one", session_id=session_id)
    await record_action(log)
    assert await log.seal_idle("1h") == []
    with pytest.raises(colibri.Conflict):
        await log.runtime.writer.submit_request(
            SealSession("s1", idle_since="2001-01-01T00:00:00.000Z")
        )
    assert [seal.session_id for seal in await log.seal_idle("0s")] == ["s1"]
    assert await log.seal_idle("0s") == []
