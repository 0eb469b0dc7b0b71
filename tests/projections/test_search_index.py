import asyncio
import random
import shutil

import pytest

import colibri
from colibri.projections import search_check
from tests.support.retention import disable_encoding
from tests.support.search import build_index, get_indexed_size, record_texts, search_contents
from tests.support.stores import (
    append_thoughts,
    connect_database,
    execute_tampering,
    record_thought,
)
from tests.support.waiting import wait_until_async


def has_text(db, word):
    """Return whether any file of the closed store `db` contains `word`."""
    files = [path for path in db.parent.rglob("*") if path.is_file()]
    return any(word.encode() in path.read_bytes() for path in files)


@pytest.mark.slow
async def test_indexing_is_deferred_until_log_is_idle(log):
    await append_thoughts(log, 300)
    assert await get_indexed_size(log) == 0
    indexer = asyncio.create_task(log.keep_indexed())

    async def is_indexed():
        return await get_indexed_size(log) >= 301

    await wait_until_async(is_indexed)
    indexer.cancel()


@pytest.mark.slow
async def test_concurrent_indexers_index_each_record_once(log, db):
    await append_thoughts(log, 9000)
    async with colibri.open_log(db) as other:
        await asyncio.gather(build_index(log), build_index(other), build_index(log))
    assert await get_indexed_size(log) == 9001
    assert (await log.replay(check=True)).valid


@pytest.mark.sqlite
@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO search (rowid, words) VALUES (2, 'needle needle·1 needle·2')",
        "INSERT INTO search (search, rowid, words) VALUES ('delete', 2, 'hay')",
        "INSERT INTO search (rowid, words) VALUES (0, 'needle')",
    ],
)
async def test_tampered_index_returns_no_wrong_record_and_replay_repairs_it(log, db, sql):
    await record_texts(log, ["needle", "hay"])
    await build_index(log)
    execute_tampering(db, sql)
    assert await search_contents(log, "needle", kind="all") == ["needle"]
    assert not (await log.verify()).valid
    (finding,) = (await log.replay(check=True)).findings
    assert (finding.kind, finding.place) == ("projection_drift", "table search")
    await log.replay()
    assert await get_indexed_size(log) == 3
    assert await search_contents(log, "hay") == ["hay"]
    assert (await log.replay(check=True)).valid


@pytest.mark.sqlite
@pytest.mark.parametrize(
    "sql",
    [
        "DROP TABLE search",
        "DROP TABLE search_data",
        "DROP TABLE search_config",
        "DROP TABLE search_idx",
        "UPDATE search_data SET block = x'ffffffffffffffffff'",
    ],
)
async def test_corrupt_index_raises_and_replay_repairs_it(db, sql):
    async with colibri.open_log(db) as log:
        await record_thought(log, "needle")
        await build_index(log)
    with connect_database(db) as conn:
        conn.execute(sql)
    async with colibri.open_log(db) as log:
        with pytest.raises(colibri.DamagedStore, match="colibri replay"):
            await log.search("needle")
        assert not (await log.replay(check=True)).valid
        await log.replay()
        assert await search_contents(log, "needle") == ["needle"]


async def test_cursor_from_another_history_is_ignored(log, db):
    await record_thought(log, "one")
    await build_index(log)
    await record_thought(log, "two")
    execute_tampering(db, "UPDATE cursors SET size = 3 WHERE name = 'search'")
    assert await search_contents(log, "two") == ["two"]
    await build_index(log)
    assert await get_indexed_size(log) == 3
    assert (await log.replay(check=True)).valid


async def test_search_finds_compressed_and_archived_content(log):
    await record_texts(
        log, ["needle cold"] + ["hay"] * 500 + ["needle warm"] + ["hay"] * 600 + ["needle"]
    )
    await log.retain()

    async def search_states():
        page = await log.search("needle")
        return sorted(hit.content_state for hit in page.records), page.unchecked_count

    assert await search_states() == (["archived", "compressed", "plain"], 0)
    directory = log.runtime.store.archive_dir
    shutil.move(directory, moved := directory.with_name("away"))
    assert await search_states() == (["compressed", "plain"], 1)
    assert (await log.replay(check=True)).valid
    await log.replay()
    shutil.move(moved, directory)
    assert await search_states() == (["archived", "compressed", "plain"], 0)
    assert (await log.replay(check=True)).valid


@pytest.mark.slow
@pytest.mark.sqlite
async def test_erased_tokens_are_removed_for_any_index_layout(db, monkeypatch):
    disable_encoding(monkeypatch)
    rng, remaining = random.Random(1), {}
    for round in range(25):
        async with colibri.open_log(db) as log:
            for _ in range(rng.randint(1, 4)):
                # Each starts with a letter of its own, or the index would store only its end.
                words = [f"{chr(0x561 + round)}{rng.randbytes(8).hex()}" for _ in range(3)]
                filler = " ".join(rng.randbytes(4).hex() for _ in range(rng.choice([1, 2000])))
                records = await record_texts(log, [f"{word} {filler}" for word in words])
                remaining |= dict(zip(words, records, strict=True))
                await build_index(log)
            erased = rng.sample(sorted(remaining), rng.choice([1, 2, len(remaining)]))
            await log.erase([remaining.pop(word).id for word in erased], reason="asked")
            assert [await search_contents(log, word) for word in erased] == [[]] * len(erased)
            assert all([await search_contents(log, word) for word in remaining])
            assert await get_indexed_size(log)
            assert (await log.replay(check=True)).valid
        assert not any(has_text(db, word[-10:]) for word in erased)
        assert all(has_text(db, word) for word in remaining)


@pytest.fixture
def tokenized_starts(monkeypatch):
    """The first `seq` of each range that a check of the index compares with its records."""
    starts, sum_tokens = [], search_check._sum_indexed_tokens
    monkeypatch.setattr(
        search_check, "_sum_indexed_tokens", lambda *a: starts.append(a[1]) or sum_tokens(*a)
    )
    monkeypatch.setattr("colibri.store.search.SEGMENT_EVENTS", 8)
    return starts


@pytest.mark.sqlite
async def test_only_segments_that_changed_since_indexing_are_tokenized(log, tokenized_starts):
    for _ in range(4):
        thoughts = await record_texts(log, ["hay"] * 5)
        await build_index(log)
    assert (await log.verify()).valid
    assert tokenized_starts == []
    await log.erase([thoughts[-1].id], reason="test")
    assert (await log.verify()).valid
    assert tokenized_starts == [16]
    await log.retain()
    assert (await log.verify()).valid
    assert tokenized_starts == [16, 16]
    await log.replay()
    assert (await log.verify()).valid
    assert tokenized_starts == [16, 16]


@pytest.mark.sqlite
@pytest.mark.parametrize(
    "statements",
    [
        ["INSERT INTO search_8 (search_8) VALUES ('delete-all')"],
        ["INSERT INTO search_16 (search_16, rowid, words) VALUES ('delete', 17, 'hay')"],
        ["DROP TABLE search_8_postings", "DROP TABLE search_8"],
    ],
)
async def test_later_indexing_does_not_attest_an_edit(log, db, tokenized_starts, statements):
    await record_texts(log, ["hay"] * 18)
    await build_index(log)
    for sql in statements:
        execute_tampering(db, sql)
    await record_texts(log, ["hay"] * 18)
    await build_index(log)
    await log.retain()
    assert [finding.place for finding in (await log.verify()).findings] == ["table search"]


@pytest.mark.sqlite
@pytest.mark.parametrize(
    "template",
    [
        "UPDATE contents SET body = replace(body, '{}', '{}')",
        "UPDATE events SET entry = replace(entry, '{}', '{}')",
    ],
)
async def test_record_that_was_altered_only_while_indexing_is_found(log, db, template):
    await record_texts(log, ["needle"], task_id="needle")
    execute_tampering(db, template.format("needle", "thread"))
    await build_index(log)
    await log.retain()
    execute_tampering(db, template.format("thread", "needle"))
    assert [finding.place for finding in (await log.verify()).findings] == ["table search"]


@pytest.mark.sqlite
async def test_segment_is_closed_at_its_size_limit(log, db, monkeypatch):
    monkeypatch.setattr("colibri.store.search.SEGMENT_BYTES", 1000)
    for number in range(3):
        await record_texts(log, [" ".join(f"w{number}x{i} needle" for i in range(500))])
        await build_index(log)
    with connect_database(db) as conn:
        assert conn.execute("SELECT count(*) FROM search_3_data").fetchone()[0]
    assert len(await search_contents(log, "needle")) == 3
    assert (await log.verify()).valid
