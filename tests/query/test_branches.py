import random

import pytest

import colibri
from tests.support.stores import append_thoughts, record_thought


async def list_all_nodes(log, id=None, limit=7):
    nodes, cursor = [], None
    while True:
        tree = await log.thought_tree("t1", id, limit=limit, cursor=cursor)
        nodes += tree.nodes
        if not (cursor := tree.next_cursor):
            return sorted(nodes, key=lambda node: node.seq)


async def test_a_task_branches_at_parent_id(log):
    plan, first = await record_thought(log, "plan"), await record_thought(log, "try one")
    await record_thought(log, "elsewhere", task_id="t2")
    second = await record_thought(log, "try two", parent_id=plan.id)
    done = await record_thought(log, "done " * 100)
    tree = await log.thought_tree("t1")
    assert [(n.id, n.follows, n.depth, n.branch, n.child_count) for n in tree.nodes] == [
        (plan.id, None, 0, 0, 2),
        (first.id, plan.id, 1, 0, 0),
        (second.id, plan.id, 1, 1, 1),
        (done.id, second.id, 2, 1, 0),
    ]
    assert [(b.from_id, b.first_id, b.last_id, b.length) for b in tree.branches] == [
        (None, plan.id, first.id, 2),
        (plan.id, second.id, done.id, 2),
    ]
    assert [node.preview_truncated for node in tree.nodes] == [False, False, False, True]
    trail = await log.thought_tree("t1", second.id)
    assert [node.id for node in trail.nodes] == [plan.id, second.id, done.id]


async def test_ancestors_and_descendants_match_reference_model(log):
    rng, ids, ancestors = random.Random(4), [], {}
    for _ in range(60):
        parent = rng.choice(ids) if ids and rng.random() < 0.4 else None
        id = (await record_thought(log, parent_id=parent)).id
        follows = parent or (ids[-1] if ids else None)
        ancestors[id] = [*ancestors[follows], follows] if follows else []
        ids.append(id)
    assert [(n.id, n.depth) for n in await list_all_nodes(log)] == [
        (i, len(ancestors[i])) for i in ids
    ]
    for id in ids[::9]:
        expected = [*ancestors[id], id, *(other for other in ids if id in ancestors[other])]
        assert [node.id for node in await list_all_nodes(log, id)] == expected


@pytest.mark.slow
async def test_first_page_of_deep_tree_has_forks_and_leaves(log):
    records = await append_thoughts(log, 5000)
    fork = await record_thought(log, parent_id=records[4000].id)
    outline = {node.id for node in (await log.thought_tree("t1", limit=4)).nodes}
    assert outline == {records[0].id, records[4000].id, records[-1].id, fork.id}
    near = await log.thought_tree("t1", records[3000].id, limit=5)
    assert [node.depth for node in near.nodes] == [2998, 2999, 3000, 3001, 3002]
    assert len(await list_all_nodes(log, fork.id, limit=1000)) == 4002


async def test_erased_thought_remains_in_tree(log):
    first, _ = await record_thought(log, "secret"), await record_thought(log, "")
    await log.erase([first.id], reason="asked")
    nodes = (await log.thought_tree("t1")).nodes
    assert [(n.preview, n.content_state) for n in nodes] == [(None, "erased"), ("", "plain")]


async def test_invalid_task_id_or_cursor_is_rejected(log):
    _, other = await record_thought(log), await record_thought(log, task_id="t2")
    for arguments in [("none",), ("t1", "none")]:
        with pytest.raises(colibri.NotFound):
            await log.thought_tree(*arguments)
    with pytest.raises(colibri.InvalidParams, match="task 't1'"):
        await log.thought_tree("t1", other.id)
    with pytest.raises(colibri.InvalidParams, match="cursor"):
        await log.thought_tree("t1", cursor="x")
