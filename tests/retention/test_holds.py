import pytest

import colibri
from tests.support.retention import get_content_states
from tests.support.stores import append_thoughts, execute_tampering, record_thought


@pytest.mark.slow
@pytest.mark.parametrize("scope", [{"task_id": "t1"}, {"session_id": "s1"}])
async def test_hold_blocks_every_erasure_target(small, scope):
    await small.start_session("work", session_id="s1")
    await record_thought(small, "free words", "t2")
    await record_thought(small)
    hold = await small.hold(**scope, reason="audit")
    held = await record_thought(small, "held words", session_id="s1")
    assert await small.list_holds() == [hold]
    targets = [{"ids": held.id}, {"task_id": "t1"}, {"session_id": "s1"}, {"matching": "words"}]
    for target in targets:
        planned = await small.erase(**target, dry_run=True)
        assert planned.held_count
        assert planned.warnings
        with pytest.raises(colibri.Forbidden, match=repr(*scope.values())):
            await small.erase(**target, reason="asked")
    assert await get_content_states(small) == "ppp"
    await small.release(**scope, reason="closed")
    assert (await small.list_holds(), (await small.health()).hold_count) == ([], 0)
    await small.erase(matching="words", reason="asked")
    assert await get_content_states(small) == "epe"


@pytest.mark.slow
@pytest.mark.parametrize("scope", [{"task_id": "t1"}, {"session_id": "s1"}])
async def test_hold_extends_to_successor_sessions(log, scope):
    await log.start_session("work", session_id="s1", task_id="t1")
    await log.start_session("more", session_id="s2", continues="s1")
    await log.hold(**scope, reason="audit")
    await log.start_session("yet more", session_id="s3", continues="s2")
    await log.start_session("other", session_id="s4")
    for session_id in "s2", "s3", "s4":
        await log.record_action(session_id=session_id, agent_id="a1", tool="ls")
    with pytest.raises(colibri.Forbidden, match=repr(*scope.values())):
        await log.erase(session_id="s3", reason="asked")
    report = await log.retain(discard=True, older_than="0s")
    assert (report.discarded_count, report.held_count) == (1, 2)
    await log.release(**scope, reason="closed")
    assert (await log.erase(session_id="s1", reason="asked")).erased_count == 5
    assert (await log.erase(task_id="t1", reason="asked")).erased_count == 0


@pytest.mark.parametrize("discard", [False, True])
async def test_hold_placed_after_planning_blocks_erasure(small, discard):
    await append_thoughts(small, 12)
    steps = (
        small.retain_stream(discard=True, min_age="0s")
        if discard
        else small.erase_stream(task_id="t1", reason="asked")
    )
    await anext(steps)
    await small.hold(task_id="t1", reason="just in time")
    with pytest.raises(colibri.Forbidden):
        async for _ in steps:
            pass
    assert await get_content_states(small) == "p" * 12


async def test_hold_missing_from_projections_blocks_erasure(db):
    async with colibri.open_log(db) as log:
        await record_thought(log)
        await log.hold(task_id="t1", reason="audit")
    execute_tampering(db, "DELETE FROM marker_events")
    execute_tampering(db, "DELETE FROM marker_heads")
    async with colibri.open_log(db) as log:
        with pytest.raises(colibri.Forbidden):
            await log.erase(task_id="t1", reason="asked")


async def test_hold_and_release_reject_invalid_scopes(log):
    await record_thought(log)
    for change, scope, error in (
        (log.hold, {}, colibri.InvalidParams),
        (log.hold, {"task_id": "t1", "session_id": "s1"}, colibri.InvalidParams),
        (log.hold, {"task_id": "typo"}, colibri.NotFound),
        (log.release, {"task_id": "t1"}, colibri.NotFound),
    ):
        with pytest.raises(error):
            await change(**scope, reason="why")
    assert await log.size() == 2
