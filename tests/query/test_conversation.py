import random

import pytest

from colibri.api.browsing import LogBrowser, PageRequest, Subject
from colibri.query.conversation import ConversationIndex, load_conversation_index


async def record_call(log, call_id, status="ok", second=0, session_id="s", **fields):
    action = await log.record_action(
        session_id=session_id,
        agent_id="a",
        tool="Bash",
        status=status,
        call_id=call_id,
        occurred_at=f"2026-04-17T10:00:{second:02}.000Z",
        **fields,
    )
    return action.seq


async def read_page(log, **fields):
    return await LogBrowser(log).get_timeline(Subject("session", "s"), PageRequest(**fields))


async def test_rows_follow_event_time_with_each_subagent_under_its_call(log):
    await log.start_session("work", session_id="s")
    left, right = [await record_call(log, id, "started", 2 + n) for n, id in enumerate("LR")]
    right_child = await record_call(log, "r1", second=4, parent_call_id="R")
    left_child = await record_call(log, "l1", "started", second=5)
    await record_call(log, "l1", second=6, parent_call_id="L")
    grandchild = await record_call(log, "l2", second=7, parent_call_id="l1")
    orphan = await record_call(log, "o", second=8, parent_call_id="absent")
    earliest = await record_call(log, "e", second=1)
    await log.merkle_finalize("s")
    await log.start_session("resume", session_id="s.2", continues="s")
    resumed = await record_call(log, "n", second=9, session_id="s.2")

    rows = (await read_page(log)).window.rows
    assert [(row.entry.seq, row.depth) for row in rows if row.entry.kind == "action"] == [
        *((earliest, 0), (left, 0), (left_child, 1), (grandchild, 2)),
        *((right, 0), (right_child, 1), (orphan, 0), (resumed, 0)),
    ]
    kinds = [row.entry.kind for row in rows]
    assert (kinds[0], *kinds[-3:]) == ("session_start", "seal", "session_start", "action")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
async def test_extended_index_equals_a_new_one_and_has_each_event_once(log, seed):
    def describe_index(index):
        return [
            (i.seqs, i.depth, i.call_result, list(i.flags)) for i in index.items
        ], index.positions

    def compare_indexes(reader):
        (new := ConversationIndex("s")).add_new_events(reader)
        assert describe_index(load_conversation_index(reader, "s")) == describe_index(new)
        return sorted(seq for item in new.items for seq in item.seqs)

    rng, call_ids = random.Random(seed), [None, *"abcdef"]
    await log.start_session("work", session_id="s")
    seqs = [await log.size() - 1]
    for _ in range(40):
        seq = await record_call(
            log,
            rng.choice(call_ids),
            rng.choice(["started", "started", "ok", "error", "denied"]),
            rng.randrange(60),
            parent_call_id=rng.choice(call_ids),
            input={"command": rng.choice(["ls", "sudo ls"])},
        )
        seqs.append(seq)
        assert await log.runtime.run_in_snapshot(compare_indexes) == seqs


async def test_erasure_removes_the_flag_from_a_cached_index(log):
    await log.start_session("work", session_id="s")
    await record_call(log, "c", input={"command": "sudo cat private-name"})
    assert (await read_page(log)).conversation.counts["flagged"] == 1
    await log.erase(session_id="s", reason="asked to")
    conversation = (await read_page(log)).conversation
    assert (conversation.counts["flagged"], conversation.unread_count) == (0, 1)
