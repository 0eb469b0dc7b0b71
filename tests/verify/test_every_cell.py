"""After any single cell change or row deletion, verification fails or no query result changes."""

import shutil

import pytest

import colibri
from tests.support.snapshots import collect_query_results, generate_cell_changes
from tests.support.stores import execute_tampering, make_varied_store


@pytest.mark.slow
async def test_single_cell_change_is_detected_or_has_no_effect(sqlite_db, tmp_path):
    db, clean = sqlite_db, tmp_path / "clean"
    ids = await make_varied_store(db)
    shutil.copy(db, clean)
    async with colibri.open_log(db, read_only=True) as log:
        assert (await log.verify()).valid
        expected = await collect_query_results(log, ids)
    tables = set()
    for table, sql, parameters in generate_cell_changes(db):
        shutil.copy(clean, db)
        if not execute_tampering(db, sql, parameters, may_fail=True):
            continue
        tables.add(table)
        async with colibri.open_log(db, read_only=True) as log:
            if (await log.verify()).valid:
                assert await collect_query_results(log, ids) == expected, (sql, parameters)
    assert {"events", "contents", "cursors", "chain_heads", "lookups", "marker_heads"} <= tables
