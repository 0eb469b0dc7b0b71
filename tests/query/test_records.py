import asyncio
import itertools

import pytest

import colibri
from tests.support.stores import append_thoughts, record_thought


async def collect_pages(list_page, field, **options):
    items, cursor = [], None
    while True:
        page = await list_page(cursor=cursor, **options)
        items += getattr(page, field)
        if not (cursor := page.next_cursor):
            return items


@pytest.fixture
async def records(log):
    """120 thoughts: 60 in the saved projections and 60 appended after the projection cursor."""
    saved = await append_thoughts(log, 60, tasks=("t1", "t2", "t3", "old"))
    await log.runtime.writer.save_projections()
    return saved + await append_thoughts(log, 60, tasks=("t1", "t2", "t3", "new"), seed=1)


async def test_pagination_returns_every_match_once_in_order(log, records, unblocked):
    choices = {"task_id": "t2", "agent_id": "a1", "type": "plan"}
    for n, newest_first in itertools.product(range(4), (False, True)):
        for fields in itertools.combinations(choices, n):
            filters = {field: choices[field] for field in fields}
            expected = [r.id for r in records if all(getattr(r, f) == filters[f] for f in filters)]
            items = await collect_pages(
                log.list_records, "records", limit=7, newest_first=newest_first, **filters
            )
            assert [r.id for r in items] == expected[:: -1 if newest_first else 1]


async def test_time_filters_are_inclusive(log, records):
    for timestamp in {record.timestamp for record in records}:
        items = await collect_pages(log.list_records, "records", since=timestamp, until=timestamp)
        assert [r.id for r in items] == [r.id for r in records if r.timestamp == timestamp]
    assert len(await collect_pages(log.list_records, "records", since="1h")) == 120
    assert await collect_pages(log.list_records, "records", until="2020-01-01") == []


async def test_tasks_are_listed_most_recent_first(log, records):
    tasks = await collect_pages(log.list_tasks, "tasks", limit=2)
    lengths = [(task.task_id, task.length) for task in tasks]
    assert lengths == [("new", 15), ("t3", 30), ("t2", 30), ("t1", 30), ("old", 15)]
    assert tasks[0].hash == records[-1].hash
    health = await log.health()
    assert (health.thought_count, health.task_count, health.event_count) == (120, 5, 121)


async def test_record_zone_changes_as_task_grows(db):
    async with colibri.open_log(db, bounds=colibri.ZoneBounds(2, 3)) as log:
        first, zones = await record_thought(log), []
        for _ in range(4):
            zones.append((await log.get_record(first.id)).zone)
            await append_thoughts(log, 2, tasks=("t1", "other"))
        assert zones == ["hot", "hot", "warm", "cold"]
        assert (await log.health()).zones == {"hot": 4, "warm": 2, "cold": 3}


async def test_list_filters_by_session_project_and_kind(log):
    for name, project in (("in", "/projects/app/src"), ("out", "/projects/app2")):
        await log.start_session("fix it", session_id=name, task_id=f"{name}-task", project=project)
        await record_thought(log, name, f"{name}-task", session_id=name)
        await log.record_action(session_id=name, agent_id="a1", tool=f"{name}-tool")

    async def list_seqs(**filters):
        return [record.seq for record in (await log.list_records(**filters)).records]

    assert await list_seqs() == [2, 5]
    assert await list_seqs(kind="action") == [3, 6]
    assert await list_seqs(kind="all", project="/projects/app") == [2, 3]
    assert await list_seqs(kind="all", task_id="out-task") == await list_seqs(
        kind="all", session_id="out"
    )
    assert await list_seqs(tool="out-tool") == [6]
    assert [t.task_id for t in (await log.list_tasks(project="/projects/app")).tasks] == ["in-task"]
    assert [s.session_id for s in await collect_pages(log.list_sessions, "sessions", limit=1)] == [
        "out",
        "in",
    ]


async def test_resolve_id_accepts_seq_or_id_prefix(log, records):
    record = records[41]
    for text in (record.id, record.id.upper(), record.id[:28], "42", "#42"):
        assert await log.resolve_id(text) == record.id
    with pytest.raises(colibri.InvalidParams, match="Several"):
        await log.resolve_id(record.id[:5])
    for text in ("999", "ffffffff", record.id[:-1] + "x"):
        with pytest.raises(colibri.NotFound):
            await log.resolve_id(text)


@pytest.mark.parametrize(
    "options",
    [
        {"limit": 0},
        {"limit": 1001},
        {"cursor": "x"},
        {"cursor": "9" * 99},
        {"task": "t"},
        {"kind": "x"},
    ],
)
async def test_invalid_options_are_rejected(log, options):
    with pytest.raises(colibri.InvalidParams):
        await log.list_records(**options)


async def test_follow_catches_up_and_then_sees_another_writer(db, log):
    await record_thought(log, "before")
    seen = []

    async def follow_log():
        async for event in log.follow():
            seen.append(event)
            if event.content == "last":
                return

    task = asyncio.create_task(follow_log())
    async with colibri.open_log(db) as other:
        await append_thoughts(other, 2500)
        await record_thought(log, "last")
    await task
    assert [event.seq for event in seen] == list(range(2503))
    assert (seen[0].kind, seen[1].content, seen[1].content_state) == ("genesis", "before", "plain")
    assert seen[1].leaf_hash == colibri.hash_content("\x00" + seen[1].entry)


async def test_cursor_from_another_history_is_rejected(log):
    await append_thoughts(log, 3)
    events = [event async for event in log.follow(live=False)]
    resumed = log.follow(after=1, after_hash=events[1].leaf_hash, live=False)
    assert [event async for event in resumed] == events[2:]
    for after in (2, 99):
        with pytest.raises(colibri.Conflict, match="another history"):
            await anext(log.follow(after=after, after_hash=events[1].leaf_hash))


async def test_closing_the_log_ends_its_followers(db):
    async def collect_seqs(log):
        return [event.seq async for event in log.follow()]

    async with colibri.open_log(db) as log:
        followers = [asyncio.create_task(collect_seqs(log)) for _ in range(10)]
        await log.health()
    assert all(seqs in ([], [0]) for seqs in await asyncio.gather(*followers))
