"""The segments of the search index."""

import pytest

from colibri.store import search
from colibri.store.backends import open_search_index
from tests.support.retention import find_byte_matches
from tests.support.search import build_index, record_texts, search_contents

TEXTS = [f"common zq{i}secret" for i in range(25)]


@pytest.fixture
async def records(log, monkeypatch):
    monkeypatch.setattr(search, "SEGMENT_EVENTS", 8)
    records = []
    for texts in TEXTS[:3], TEXTS[3:]:
        records += await record_texts(log, texts)
        await build_index(log)
    return records


async def test_search_erasure_and_replay_span_segments(log, records):
    tables = await log.runtime.run_in_snapshot(lambda reader: reader.conn.list_tables())
    assert {"search", "search_8", "search_16", "search_24"} <= {*tables}
    assert sorted(await search_contents(log, "common")) == sorted(TEXTS)
    await log.erase([records[i].id for i in (0, 7, 24)], reason="asked")
    for _ in range(2):
        assert sorted(await search_contents(log, "common")) == sorted(TEXTS[1:7] + TEXTS[8:24])
        assert (await log.replay(check=True)).valid
        await log.replay()


async def test_segment_past_the_index_cursor_is_dropped(log, records):
    def add_stale_segment(reader):
        with reader.conn.transaction():
            open_search_index(reader.conn).add_documents([(40, "stale")])
        yield

    async for _ in log.runtime.run_job(add_stale_segment, write=True):
        pass
    await record_texts(log, ["later"] * 20)
    await build_index(log)
    assert (await log.replay(check=True)).valid


@pytest.mark.sqlite
async def test_erased_tokens_are_in_no_segment(log, db, records):
    await log.erase([records[i].id for i in (0, 7, 24)], reason="asked")
    assert not find_byte_matches(db, "q(?:0|7|24)secret")
