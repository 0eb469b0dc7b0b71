import random
from collections import Counter

import pytest

import colibri
from tests.support.retention import SMALL, list_all_records
from tests.support.stores import append_thoughts, record_thought


async def test_zones_follow_record_position_in_task(log):
    records = await append_thoughts(log, 2002, ("t1", "t2"))
    first, second = records[::2], records[1::2]

    async def get_zones(task, positions):
        assert [await log.record_position(task[-p].id) for p in positions] == positions
        return [(await log.retrieve_record(task[-p].id)).zone for p in positions]

    edges, expected = [1, 100, 101, 1000, 1001], ["hot", "hot", "warm", "warm", "cold"]
    assert await get_zones(first, edges) == expected
    was_hot, was_warm = first[-100], first[-1000]
    first.append(await record_thought(log))
    assert [(await log.get_record(r.id)).zone for r in (was_hot, was_warm)] == ["warm", "cold"]
    assert await get_zones(first, edges) == await get_zones(second, edges) == expected
    assert (await log.health()).zones == {"hot": 200, "warm": 1800, "cold": 3}


@pytest.mark.slow
async def test_health_zone_counts_match_records(db):
    rng, open_sessions = random.Random(4), []
    for _ in range(4):  # closing saves the projections, so both they and their tail are counted
        async with colibri.open_log(db, bounds=SMALL) as log:
            for _ in range(4):
                open_sessions.append((await log.start_session("work")).session_id)
                for session_id in rng.choices(open_sessions, k=14):
                    if rng.random() < 0.3:
                        await record_thought(log, session_id=session_id)
                    else:
                        await log.record_action(session_id=session_id, agent_id="a", tool="x")
                if rng.random() < 0.6:
                    open_sessions.remove(session_id)
                    await log.merkle_finalize(session_id)
                records, health = await list_all_records(log), await log.health()
                assert +Counter(health.zones) == Counter(r.zone for r in records)
                thoughts = Counter(r.zone for r in records if r.kind == "thought")
                assert +Counter(health.thought_zones) == thoughts
    assert {r.zone for r in records if r.kind == "action"} == {"hot", "warm", "cold"}
