import gzip
import os
import re
from pathlib import Path

import pytest

import colibri
from tests.support.retention import disable_encoding, list_all_records, list_archives
from tests.support.stores import (
    append_thoughts,
    connect_database,
    execute_tampering,
    record_thought,
)

BOUNDS = {"compressed": colibri.ZoneBounds(1, 1000), "archived": colibri.ZoneBounds(1, 1)}


@pytest.fixture(autouse=True)
def store_unencoded_rows(monkeypatch):
    disable_encoding(monkeypatch)  # so that a few records fill a block


def read_marker_numbers(files):
    return {
        int(n) for f in files for n in re.findall(rb"old-(\d+)", gzip.decompress(f.read_bytes()))
    }


async def make_truncated_store(db, state, last):
    """Store twenty records in two blocks, then truncate the log after event `last`."""
    async with colibri.open_log(db, bounds=BOUNDS[state]) as log:
        old = [
            await record_thought(log, f"old-{seq} {os.urandom(2500).hex()}") for seq in range(1, 21)
        ]
        await log.retain()
    execute_tampering(db, f"DELETE FROM events WHERE seq > {last}")
    return old[:last]


@pytest.mark.slow
@pytest.mark.parametrize("state", BOUNDS)
@pytest.mark.parametrize(("order", "last"), [("awr", 10), ("wra", 10), ("rwar", 13), ("w1a", 0)])
async def test_new_records_reuse_seqs_of_truncated_events(db, state, order, last):
    records = await make_truncated_store(db, state, last)
    async with colibri.open_log(db, bounds=BOUNDS[state]) as log:
        for step in order:
            if step == "a":
                await log.acknowledge("cut")
            elif step == "w":
                records += await append_thoughts(log, 15, ("new",))
            elif step == "1":
                await log.archive_record(records[-1].id)
            else:
                await log.retain()
        assert any("only copy" in warning for warning in (await log.retain()).warnings)
        assert [r.content for r in await list_all_records(log)] == [r.content for r in records]
        assert (await log.verify()).findings == []
        assert sum((await log.health()).content_states.values()) == len(records)
    assert read_marker_numbers(list_archives(db)) >= set(range(last + 1, 20))


async def test_acknowledge_lists_quarantined_files_that_block_erasure(db):
    kept = await make_truncated_store(db, "compressed", 10)
    async with colibri.open_log(db) as log:
        files = [*map(Path, (await log.acknowledge("cut")).set_aside)]
        assert read_marker_numbers(files) == set(range(11, 21))
        with pytest.raises(colibri.StorageError, match="only copy"):
            await log.erase(kept[0].id, reason="asked")
        for file in files:
            file.unlink()
        await log.erase(kept[0].id, reason="asked")
        assert (await log.verify()).valid


async def test_offline_archive_with_orphans_blocks_only_retention(db):
    await make_truncated_store(db, "archived", 10)
    (file,) = list_archives(db)
    moved_path = file.rename(file.with_name("away"))
    async with colibri.open_log(db, bounds=BOUNDS["archived"]) as log:
        await log.acknowledge("cut")
        await append_thoughts(log, 15, ("new",))
        with pytest.raises(colibri.StorageError, match="restore it"):
            await log.retain()
        moved_path.rename(file)
        await log.retain()
        assert (await log.verify()).valid


@pytest.mark.slow
@pytest.mark.parametrize("columns", [None, "other TEXT", "size INTEGER, place TEXT"])
async def test_purge_cursor_table_is_recreated(db, columns):
    async with colibri.open_log(db) as log:
        first, second = await append_thoughts(log, 2)
        await log.erase(first.id, reason="asked")
    with connect_database(db) as conn:
        conn.execute("DROP TABLE purges")
        if columns:
            conn.execute(f"CREATE TABLE purges ({columns})")
    async with colibri.open_log(db) as log:
        assert "run `colibri retain`" in (await log.health()).problems[0]
        await log.retain()
        assert (await log.health()).problems == []
        await log.erase(second.id, reason="asked")
        assert (await log.verify()).valid
