"""Multi-row tampering with knowledge of the schema, but without the signing key."""

import json

import pytest

import colibri
from colibri.core import tree
from tests.support.stores import (
    append_thoughts,
    connect_database,
    execute_tampering,
    get_finding_kinds,
    insert_forged_event,
    make_store,
    record_thought,
    verify_store,
)

pytestmark = pytest.mark.sqlite


def read_entry(db, seq):
    with connect_database(db) as conn:
        return json.loads(
            conn.execute("SELECT entry FROM events WHERE seq = ?", [seq]).fetchone()[0]
        )


def rewrite_event(db, seq, content):
    """Replace the content, entry and leaf hash of event `seq`, but not its ancestor nodes."""
    entry = colibri.canonicalize(
        read_entry(db, seq) | {"content_hash": colibri.hash_content(content)}
    )
    execute_tampering(db, "UPDATE contents SET body = ? WHERE seq = ?", (content, seq))
    leaf = tree.hash_leaf(entry.encode())
    execute_tampering(
        db, "UPDATE events SET entry = ?, hashes = ? WHERE seq = ?", (entry, leaf, seq)
    )


async def make_session(db, seal):
    """Create session `s` and return its actions, which are events 2 to 5."""
    async with colibri.open_log(db) as log:
        await log.start_session("deploy", session_id="s", task_id="t1")
        actions = [
            await log.record_action(session_id="s", agent_id="a", tool="sh", input=i)
            for i in "abcd"
        ]
        await append_thoughts(log, 2)
        if seal:
            await log.merkle_finalize("s")
    return actions


async def test_task_verification_covers_actions(db):
    actions = await make_session(db, seal=False)
    async with colibri.open_log(db) as log:
        late_action = await log.record_action(session_id="s", agent_id="a", tool="sh")
        await log.start_session("only acts", session_id="s2", task_id="t2")
        await log.record_action(session_id="s2", agent_id="a", tool="sh")
    for task_id, thought_count in ("t1", 2), ("t2", 0):
        report = await verify_store(db, task_id)
        assert (report.valid, report.record_count, report.message) == (True, thought_count, None)
    for count, action in enumerate((late_action, actions[1]), 1):
        execute_tampering(db, "UPDATE contents SET body = '{}' WHERE seq = ?", [action.seq])
        report = await verify_store(db, "t1")
        assert (report.first_broken_at, report.broken_count) == (action.id, count)


async def test_finalize_rejects_rewritten_member(db):
    await make_session(db, seal=False)
    rewrite_event(db, 2, "{}")
    async with colibri.open_log(db) as log:
        with pytest.raises(colibri.DamagedStore, match="cannot be sealed"):
            await log.merkle_finalize("s")


async def test_second_seal_does_not_validate_rewritten_member(db):
    actions = await make_session(db, seal=True)
    seal = read_entry(db, 8)
    insert_forged_event(db, **seal)
    rewrite_event(db, 2, "{}")
    leaves = [tree.hash_leaf(colibri.canonicalize(read_entry(db, a.seq)).encode()) for a in actions]
    forged = colibri.canonicalize(
        read_entry(db, 9) | {"root_hash": colibri.build_merkle_tree(leaves).root}
    )
    with connect_database(db) as conn:
        (left,) = conn.execute("SELECT hashes FROM events WHERE seq = 8").fetchone()
    leaf = tree.hash_leaf(forged.encode())
    execute_tampering(
        db,
        "UPDATE events SET entry = ?, hashes = ? WHERE seq = 9",
        (forged, leaf + tree.hash_children(left, leaf)),
    )
    async with colibri.open_log(db, read_only=True) as log:
        assert not (await log.merkle_verify("s", actions[0].id)).valid
        assert (await log.merkle_audit("s")).integrity == "COMPROMISED"


async def test_relabelled_last_record_is_detected_without_index_row(db):
    await make_store(db, 10, tasks=("t1", "t2"))
    execute_tampering(
        db, """UPDATE events SET entry = replace(entry, '"t1"', '"t2"') WHERE seq = 9"""
    )
    execute_tampering(db, "DELETE FROM task_events WHERE seq = 9")
    execute_tampering(db, "UPDATE chain_heads SET count = count + iif(key = 't1', -1, 1)")
    assert "altered" in get_finding_kinds(await verify_store(db, "t1"))
    execute_tampering(db, "UPDATE chain_heads SET last_seq = 7 WHERE key = 't1'")
    assert "altered" in get_finding_kinds(await verify_store(db, "t1"))


async def test_chain_continues_after_projection_rows_are_deleted(db):
    records = await make_store(db, 10, tasks=("t1", "t2"))
    for table in ("task_events", "chain_heads"):
        execute_tampering(db, f"DELETE FROM {table} WHERE key = 't1'")
    async with colibri.open_log(db) as log:
        assert (await record_thought(log)).prev_hash == records[8].hash
        report = await log.verify("t1")
        assert (report.record_count, get_finding_kinds(report)) == (6, {"projection_drift"})
        await log.replay()
        await record_thought(log)
    async with colibri.open_log(db, read_only=True) as log:
        assert (await log.verify()).valid
        assert (await log.health()).projection_lag == 0


async def test_imported_record_cannot_impersonate_corrupt_record(db):
    record = (await make_store(db, 4))[1]
    fields = read_entry(db, 2) | {"content_hash": colibri.hash_content("x"), "imported_at": "now"}
    insert_forged_event(
        db, "x", **fields | {"hash": colibri.compute_hash(fields | {"content": "x"})}
    )
    execute_tampering(
        db, """UPDATE events SET entry = replace(entry, '"id":"', '"id":"x') WHERE seq = 2"""
    )
    async with colibri.open_log(db, read_only=True) as log:
        stored = await log.get_record(record.id)
    assert (stored.content, stored.verified) == (None, False)


@pytest.mark.parametrize(
    "sql",
    [
        "CREATE TRIGGER drops BEFORE INSERT ON events BEGIN SELECT RAISE(IGNORE); END",
        "CREATE INDEX lies ON contents (seq, body)",
        "ALTER TABLE contents RENAME TO old; CREATE TABLE contents AS SELECT * FROM old",
    ],
)
async def test_schema_change_is_reported_and_blocks_writes(db, sql):
    async with colibri.open_log(db) as log:
        await record_thought(log)
        with connect_database(db) as conn:
            conn.executescript("CREATE VIEW mine AS SELECT entry FROM events")
            await record_thought(log)
            conn.executescript(sql)
        with pytest.raises(colibri.DamagedStore, match="Nothing was written"):
            await record_thought(log)
        for task_id in (None, "t1"):
            assert "the schema" in [f.place for f in (await log.verify(task_id)).findings]


async def test_rewrite_during_verification_is_reported(db, tmp_path):
    await make_store(db, 5)
    async with colibri.open_log(db, read_only=True) as log:
        updates = log.verify_stream()
        await anext(updates)
        execute_tampering(db, """UPDATE events SET entry = replace(entry, '"a1"', '"zz"')""")
        with connect_database(db) as conn:
            entries = [row[0].encode() for row in conn.execute("SELECT entry FROM events")]
        for seq, hashes in enumerate(tree.append_leaves([], 0, entries)):
            execute_tampering(db, "UPDATE events SET hashes = ? WHERE seq = ?", (hashes, seq))
        assert get_finding_kinds([update async for update in updates][-1]) == {"forked"}


async def test_unsigned_events_cannot_hide_findings_or_replace_key(db, tmp_path):
    await make_store(db, 5)
    await make_store(tmp_path / "other.db", 1)
    key, other = (
        (await verify_store(db)).verifier_key,
        (await verify_store(tmp_path / "other.db")).verifier_key,
    )
    insert_forged_event(db, kind="key", timestamp="", verifier_key=other)
    assert (await verify_store(db)).verifier_key == key
    insert_forged_event(db, kind="omen", timestamp="")
    execute_tampering(db, "UPDATE contents SET body = '' WHERE seq = 2")
    report = await verify_store(db)
    assert get_finding_kinds(report) == {"unauthenticated", "altered"}
