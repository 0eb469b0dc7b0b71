import json
import random

import pytest

import colibri
from colibri.append.batch import hash_idempotency_key
from colibri.core.notes import parse_checkpoint, split_note
from colibri.core.tree import check_inclusion, hash_leaf
from colibri.store import spool
from colibri.store.location import locate_store
from tests.support.retention import (
    SMALL,
    find_byte_matches,
    get_content_states,
    hold_snapshot,
    list_all_records,
    list_archives,
)
from tests.support.search import build_index, record_texts, search_contents
from tests.support.stores import append_thoughts, execute_tampering, record_thought, verify_store

SECRET_PATTERN = r"zq\d+secret"


async def list_erasures(log):
    return [event async for event in log.follow(live=False) if event.kind == "erasure"]


@pytest.mark.sqlite
async def test_erased_text_is_removed_from_all_files_in_every_state(db, journal):
    async with colibri.open_log(db, bounds=SMALL) as log, colibri.open_log(db) as other:
        records = await record_texts(log, [f"it is zq{i}secret" for i in range(12)])
        await build_index(log)
        await log.retain()
        assert (
            len(await search_contents(other, "it"))
            == len(find_byte_matches(db, SECRET_PATTERN))
            == 12
        )
        receipt = await log.erase([records[i].id for i in (1, 6, 10)], reason="asked")
        assert find_byte_matches(db, SECRET_PATTERN) == {
            f"zq{i}secret" for i in range(12) if i not in (1, 6, 10)
        }
        assert receipt.ids == [records[i].id for i in (1, 6, 10)]
        assert await get_content_states(other) == "aeaaccec" + "cpep"
        assert len(await search_contents(other, "it")) == 9
        report, erased = await other.verify(), await other.get_record(records[1].id)
        assert (report.valid, report.erased_count) == (True, 3)
        assert (erased.content, erased.content_available, erased.verified) == (None, False, True)
        assert (await log.health()).problems == []


@pytest.mark.slow
@pytest.mark.sqlite
@pytest.mark.parametrize("seed", range(3))
async def test_erased_text_is_removed_from_rebalanced_pages(db, seed):
    rng, tasks = random.Random(seed), [f"t{i}" for i in range(6)]
    async with colibri.open_log(db, bounds=colibri.ZoneBounds(90, 130)) as log:
        records = await log.record_thoughts(
            colibri.NewThought("plan", task, "a1", f"zq{i}secret " * rng.choice((2, 9, 30, 70)))
            for i, task in enumerate(rng.choices(tasks, (9, 5, 3, 2, 2, 1), k=1200))
        )
        await build_index(log)
        await log.retain()
        for task in rng.sample(tasks, 4):
            await log.erase(task_id=task, reason="asked")
            records = [record for record in records if record.task_id != task]
            assert find_byte_matches(db, SECRET_PATTERN) == {
                record.content.split()[0] for record in records
            }


@pytest.mark.slow
async def test_receipt_proves_one_event_for_a_whole_task(small):
    await append_thoughts(small, 5000, ("t1", "t2"))
    receipt = await small.erase(task_id="t2", reason="request 17")
    assert (receipt.erased_count, len(receipt.ids)) == (2500, 1000)
    assert "backups" in receipt.note
    ((event,), (proof,)) = await list_erasures(small), receipt.proofs
    head, path = parse_checkpoint(split_note(proof.checkpoint)[0]), map(bytes.fromhex, proof.proof)
    check_inclusion(hash_leaf(event.entry.encode()), event.seq, head.size, [*path], head.root)
    assert (event.fields.task_id, event.fields.count) == ("t2", 2500)
    assert json.loads(event.content).items() >= {"reason": "request 17", "by": "task"}.items()
    later = await record_thought(small, "written afterwards", "t2")
    assert (await small.get_record(later.id)).content == later.content


async def test_repeated_erasure_appends_nothing_and_returns_first_proof(small):
    record = await record_thought(small)
    first, again = [await small.erase(record.id, reason="asked") for _ in range(2)]
    assert (again.erased_count, again.already_erased_count) == (0, 1)
    assert again.proofs == first.proofs != []


async def test_session_erasure_removes_intent_and_preserves_seal(small):
    await record_thought(small, "outside")
    async with small.session(intent="private", agent_id="a1") as session:
        action = await session.record_action(tool="Bash", input="ls")
        await session.record_thought(type="plan", task_id="t1", content="inside")
    receipt = await small.erase(session_id=session.session_id, reason="asked")
    assert (receipt.erased_count, await get_content_states(small)) == (3, "pee")
    assert (await small.get_session(session.session_id)).intent is None
    assert (await small.merkle_verify(session.session_id, action.id)).valid
    assert (await small.verify()).valid
    assert (await small.health()).content_states["erased"] == 2


@pytest.mark.parametrize("text", ['Zoë "Z" O\\Neil', "line\nbreak", "4111111", "name"])
async def test_matching_is_exact_and_does_not_log_the_text(small, text):
    await small.start_session(f"help {text}", session_id="s1")
    await small.start_session("other", session_id="s2")
    await small.hold(session_id="s2", reason=f"about {text}")
    await small.release(session_id="s2", reason="done")
    number = int(text) if text.isdigit() else text
    for output in text, {text: 1}, [{"a": [number]}], json.dumps({"x": text}), "\name", text[:-1]:
        await small.record_action(session_id="s2", agent_id="a1", tool="x", output=output)
    await record_texts(small, [f"({text})", text.upper() if text.isalpha() else text[1:]])
    await small.retain(older_than="0s")
    planned = await small.erase(matching=text, dry_run=True)
    assert "e" not in await get_content_states(small)
    receipt = await small.erase(matching=text, reason="asked")
    assert (receipt.erased_count, receipt.ids) == (7, planned.ids)
    assert await get_content_states(small) == "eeeeaaea"
    assert [s.intent for s in (await small.list_sessions()).sessions] == ["other", None]
    for event in await list_erasures(small):
        assert json.loads(event.content).keys() == {"reason", "by", "salt"}
    assert (await small.erase(matching=text, dry_run=True)).erased_count == 0


async def test_matching_ignores_salts_and_internal_field_names(small):
    await small.start_session("x", session_id="s1")
    action = await small.record_action(session_id="s1", agent_id="a1", tool="x", input={"k": "v"})
    salt = json.loads((await small.get_record(action.id)).content)["salt"]
    for text, count in (salt, 0), ("input", 0), ('"k":"v"', 1):
        assert (await small.erase(matching=text, dry_run=True)).erased_count == count


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({}, "exactly one"),
        ({"task_id": "t1", "matching": "a"}, "exactly one"),
        ({"task_id": "t1", "reason": " "}, "reason"),
        ({"task_id": "t1", "reason": "x" * 2001}, "limit"),
        ({"matching": " "}, "empty"),
        ({"matching": "thought", "reason": "a thought"}, "must not contain the text"),
        ({"task_id": "typo"}, "no task"),
        ({"session_id": "typo"}, "no session"),
        ({"ids": ["typo"]}, "No record"),
        ({"ids": 5}, "string"),
    ],
)
async def test_invalid_erasure_is_rejected_and_appends_nothing(log, options, error):
    await record_thought(log)
    with pytest.raises(colibri.ColibriError, match=error):
        await log.erase(**{"reason": "asked", **options})
    assert await log.size() == 2


async def test_open_snapshot_keeps_its_content_and_delays_purge(db):
    async with colibri.open_log(db, bounds=SMALL, busy_timeout=0.2) as log:
        records = await record_texts(log, ["zq1secret", *"abcdefghijk"])
        await log.retain()
        with hold_snapshot(db) as count_findings_and_erased:
            with pytest.raises(colibri.Busy, match=r"reads return nothing.*still reading"):
                await log.erase(records[0].id, reason="asked")
            assert count_findings_and_erased() == (0, 0)
            assert (await log.get_record(records[0].id)).content is None
            assert (await log.verify()).valid
            assert "erasure" in (await log.health()).problems[0]
        await log.erase(records[0].id, reason="asked")
        assert not find_byte_matches(db, SECRET_PATTERN)
        assert (len(await list_erasures(log)), (await log.health()).problems) == (1, [])


async def test_offline_archive_blocks_only_erasures_that_need_it(small, db):
    records = await record_texts(small, ["zq1secret", "zq2secret", *"abcdefghij"])
    await small.retain()
    directory = locate_store(db).archive_dir
    moved_directory = directory.rename(directory.with_name("away"))
    assert (await small.erase(records[-1].id, reason="asked")).warnings == []
    assert (await small.erase(matching="zq2secret", dry_run=True)).unsearched_count == 4
    with pytest.raises(colibri.StorageError, match="4 records could not be searched"):
        await small.erase(matching="zq2secret", reason="asked")
    with pytest.raises(colibri.StorageError, match="missing"):
        await small.erase(records[0].id, reason="asked")
    assert "unfinished" in (await small.retain()).warnings[0]
    moved_directory.rename(directory)
    assert (await small.retain()).warnings == []
    assert find_byte_matches(db, SECRET_PATTERN) == {"zq2secret"}
    assert (await small.verify()).valid


async def test_erasure_does_not_rewrite_modified_archive(small, db):
    records = await append_thoughts(small, 12)
    await small.retain()
    (path,) = list_archives(db)
    path.write_bytes(path.read_bytes() + b"\0")
    with pytest.raises(colibri.StorageError, match="was modified"):
        await small.erase(records[0].id, reason="asked")
    assert not (await small.verify()).valid


async def test_corrupt_block_is_removed_when_all_its_records_are_erased(small, db):
    records = await append_thoughts(small, 5)
    await small.retain()
    execute_tampering(db, "UPDATE blocks SET body = substr(body, 1, 60)")
    with pytest.raises(colibri.StorageError, match="corrupt"):
        await small.erase(records[0].id, reason="asked")
    await small.erase(records[1].id, reason="asked")
    assert (await small.health()).problems == []


@pytest.mark.sqlite
async def test_erasure_removes_only_matching_spool_files(small, db):
    def spool_event(key, session_id, text):
        event = {"key": key, "session_id": session_id, "intent": "x", "tool": "x", "input": text}
        return spool.write_event(
            small.runtime.store,
            hash_idempotency_key("a1", key),
            "local",
            json.dumps(event).encode(),
        )

    await small.start_session("x", session_id="s1", task_id="t1")
    action = await small.record_action(
        session_id="s1", agent_id="a1", tool="x", input="zq1secret", idempotency_key="k1"
    )
    (
        spool_event("k1", "s1", "zq1secret"),
        spool_event("k2", "s1", "zq2secret"),
        spool_event("k3", "s2", "zq3secret"),
    )
    path = spool_event("k4", "s2", "zq3secret").path
    path.rename(path.with_name(f".{path.name}.00.tmp"))
    spool_event("k5", "s2", "zq5secret")
    await small.erase(action.id, reason="asked")
    assert find_byte_matches(db, SECRET_PATTERN) == {"zq2secret", "zq3secret", "zq5secret"}
    await small.hold(task_id="t1", reason="audit")
    with pytest.raises(colibri.Forbidden):
        await small.erase(matching="zq2secret", reason="asked")
    await small.release(task_id="t1", reason="done")
    assert (await small.erase(task_id="t1", reason="asked")).spooled_count == 1
    assert (await small.erase(matching="zq3secret", reason="asked")).spooled_count == 2
    assert find_byte_matches(db, SECRET_PATTERN) == {"zq5secret"}


async def test_spooled_events_are_recorded_before_erasure(log):
    event = {"key": "k", "session_id": "s", "agent_id": "a1", "intent": "x", "tool": "rm"}
    data = json.dumps({**event, "input": "zq1secret"}).encode()
    spool.write_event(log.runtime.store, hash_idempotency_key("a1", "k"), spool.LOCAL, data)
    assert "spool" in (await log.erase(matching="zq1secret", dry_run=True)).warnings[0]
    with pytest.raises(colibri.NotFound, match="spool"):
        await log.hold(session_id="s", reason="audit")
    receipt = await log.erase(matching="zq1secret", reason="asked")
    action = await log.get_record(*receipt.ids)
    assert (action.tool, action.content_state) == ("rm", "erased")
    assert not spool.list_files(log.runtime.store)


@pytest.mark.parametrize("query", ["Jos\u00e9", "Jose\u0301"])
async def test_matching_finds_every_unicode_form(log, query):
    await log.start_session("x", session_id="s")
    for text in "Jos\u00e9", "Jose\u0301", json.dumps(["Jos\u00e9"]), "Josh":
        await record_thought(log, text)
        await log.record_action(session_id="s", agent_id="a1", tool="x", output=text)
    assert (await log.erase(matching=query, reason="asked")).erased_count == 6


async def test_discard_skips_recent_and_held_records(small):
    await append_thoughts(small, 24, ("t1", "t2"))
    assert (await small.retain(discard=True)).discarded_count == 0
    assert (await small.retain(discard=True, older_than="0s", min_age="1d")).discarded_count == 0
    await small.hold(task_id="t2", reason="audit")
    for dry_run in True, False:
        report = await small.retain(discard=True, min_age="0s", dry_run=dry_run, reason="policy")
        assert (report.discarded_count, report.held_count) == (4, 4)
    assert await get_content_states(small) == "ea" * 4 + "a" * 16
    await small.retain(discard=True, older_than="0s")
    assert await get_content_states(small) == "ea" * 12
    assert json.loads((await list_erasures(small))[0].content)["reason"] == "policy"
    assert all(r.content_available == (r.task_id == "t2") for r in await list_all_records(small))
    assert (await small.verify()).valid


async def test_matching_warns_about_text_in_names(log):
    await record_thought(log, "for ada", "ticket-ada")
    assert "ids or names" in (await log.erase(matching="ada", reason="asked")).warnings[0]


async def test_widened_erasure_event_fails_every_check(db):
    async with colibri.open_log(db) as log:
        await log.start_session("work", session_id="s1")
        target, other = (
            await record_thought(log, session_id="s1"),
            await record_thought(log, task_id="t2"),
        )
        await log.erase(other.id, reason="asked")
        await record_thought(log)
        await log.merkle_finalize("s1")
    execute_tampering(
        db, """UPDATE events SET entry = replace(entry, '"first_seq":3', '"first_seq":2')"""
    )
    execute_tampering(db, "DELETE FROM contents WHERE seq = 2")
    assert not (await verify_store(db)).valid
    assert not (await verify_store(db, "t1")).valid
    async with colibri.open_log(db, read_only=True) as log:
        assert not (await log.get_record(target.id)).verified
        assert (await log.merkle_audit("s1")).integrity == "COMPROMISED"


async def test_purge_cursor_past_log_end_skips_no_erasure(log, db):
    first, second = await record_texts(log, ["zq1secret", "zq2secret"])
    await log.erase(first.id, reason="asked")
    execute_tampering(db, "UPDATE purges SET size = size + 1")
    await log.erase(second.id, reason="asked")
    assert not find_byte_matches(db, SECRET_PATTERN)
