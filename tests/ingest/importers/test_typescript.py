import gzip
import json
from base64 import b64encode

import pytest

import colibri
from colibri.api.evidence import verify_bundle
from tests.support.bundles import AWKWARD
from tests.support.stores import connect_database, execute_tampering, record_thought

BASE_COLUMNS = ["id", "type", "task_id", "agent_id", "content", "timestamp", "prev_hash", "hash"]
OPTIONAL_COLUMNS = ["session_id", "zone", "content_compressed", "content_hash"]
MIXED_ZONES = ["cold", "cold", "cold", "warm", "record", "hot", "cold", None, "warm"]


def make_source(file, zones, columns=BASE_COLUMNS + OPTIONAL_COLUMNS):
    """Write rows that alternate between two tasks. Zone `record` compresses the whole record."""
    records, heads = [], {}
    with connect_database(file) as conn:
        conn.execute("BEGIN")
        conn.execute("DROP TABLE IF EXISTS thought_records")
        conn.execute(f"CREATE TABLE thought_records ({', '.join(columns)}, created_at)")
        for i, zone in enumerate(zones):
            task_id = f"t{i % 2}"
            content = json.dumps({"content": "inner"}) if i == 3 else f"{i} {AWKWARD}"
            values = f"r{i}", "plan", task_id, "a1", content, "2026-04-17T00:00:00Z"
            record = dict(
                zip(BASE_COLUMNS, (*values, heads.get(task_id, colibri.ZERO_HASH)), strict=False)
            )
            heads[task_id] = record["hash"] = colibri.compute_hash(record)
            row = record | {"zone": zone, "session_id": "old" if i in (2, 5) else None}
            if zone in ("warm", "record"):
                compressed = gzip.compress(
                    (content if zone == "warm" else json.dumps(record)).encode()
                )
                row |= {
                    "zone": "warm",
                    "content": None,
                    "content_compressed": b64encode(compressed).decode(),
                }
            elif zone == "cold":
                row |= {"content": None, "content_hash": colibri.hash_content(content)}
            placeholders = "?, " * len(columns)
            conn.execute(
                f"INSERT INTO thought_records VALUES ({placeholders} 0)", [*map(row.get, columns)]
            )
            records.append(record)
        conn.execute("COMMIT")
    return records


@pytest.fixture
def file(tmp_path):
    return tmp_path / "old.db"


@pytest.mark.parametrize(
    ("zones", "columns"),
    [(MIXED_ZONES, BASE_COLUMNS + OPTIONAL_COLUMNS), ([None] * 3, BASE_COLUMNS)],
)
async def test_records_are_imported_verbatim(log, file, tmp_path, zones, columns):
    records = make_source(file, zones, columns)
    before = file.read_bytes()
    result = await log.import_records(file)
    assert (result.imported_count, result.never_checked_count) == (len(zones), zones.count("cold"))
    for record, zone in zip(records, zones, strict=True):
        stored, cold = await log.get_record(record["id"]), zone == "cold"
        assert {f: getattr(stored, f) for f in BASE_COLUMNS} == record | (
            {"content": None} if cold else {}
        )
        assert (stored.never_checked, stored.content_state == "erased") == (cold, cold)
        assert stored.imported_at
        assert stored.verified
    assert (await record_thought(log, task_id="t0")).prev_hash == records[-1]["hash"]
    size = await log.size()
    assert (await log.import_records(file)).skipped_count == len(zones)
    assert await log.size() == size
    assert file.read_bytes() == before
    assert (await log.health()).problems == []
    report = await log.verify()
    assert (report.valid, report.erased_count) == (True, zones.count("cold"))
    bundle = await log.export(tmp_path / "all.jsonl")
    bundle_report = await verify_bundle(bundle.path, key=bundle.verifier_key)
    assert (bundle_report.valid, bundle_report.never_checked_count) == (True, zones.count("cold"))


@pytest.mark.slow
async def test_interrupted_import_resumes_with_appended_rows(log, file):
    make_source(file, ["cold"] * 2100)
    stream = log.import_records_stream(file)
    while await log.size() == 1:
        await anext(stream)
    await stream.aclose()
    assert (await log.verify()).valid
    make_source(file, ["cold"] * 2100 + ["hot"] * 10)
    result = await log.import_records(file)
    assert (result.imported_count, result.skipped_count) == (62, 2048)
    assert (await log.verify()).record_count == 2110
    assert (await log.verify()).valid
    assert (await log.merkle_finalize("old")).action_count == 2


async def test_corrupt_source_is_rejected_with_row_location(log, file):
    for sql, error_pattern in [
        ("UPDATE thought_records SET content = 'x' WHERE id = 'r5'", "row 6 .*'r5'.*its hash"),
        ("DELETE FROM thought_records WHERE id = 'r2'", "row 5 .*'r4'.*prev_hash"),
        ("UPDATE thought_records SET content_compressed = 'AAAA' WHERE id = 'r3'", "'r3'.*gzip"),
        ("UPDATE thought_records SET content = NULL WHERE id = 'r7'", "'r7'.*content is null"),
        ("UPDATE thought_records SET content_hash = NULL WHERE id = 'r6'", "'r6'.*content_hash"),
        (
            "UPDATE thought_records SET id = 'r0' WHERE id = 'r6'",
            "row 7.*'r0'.*Duplicate id.*row 1",
        ),
        ("ALTER TABLE thought_records DROP COLUMN hash", "no column hash"),
        ("DROP TABLE thought_records", "without the table"),
    ]:
        make_source(file, MIXED_ZONES)
        execute_tampering(file, sql)
        with pytest.raises(colibri.InvalidParams, match=error_pattern):
            await log.import_records(file)
    assert await log.size() == 1


async def test_existing_task_or_session_raises_conflict(log, file):
    make_source(file, MIXED_ZONES)
    await log.start_session("mine", session_id="old")
    with pytest.raises(colibri.Conflict, match="session 'old'"):
        await log.import_records(file)
    await record_thought(log, task_id="t1")
    with pytest.raises(colibri.Conflict, match="task 't1'"):
        await log.import_records(file)
    assert await log.size() == 3
