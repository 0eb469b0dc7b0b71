"""Modified, missing and forged archives and blocks."""

import gzip
import hashlib
import zlib

import pytest

import colibri
from colibri.api.monitoring import PeriodicVerification
from colibri.content.blocks import MAX_BLOCK_TEXT_BYTES, unpack_block
from tests.support.retention import SMALL, find_byte_matches, get_content_states, list_archives
from tests.support.stores import (
    append_thoughts,
    copy_store,
    execute_tampering,
    get_finding_kinds,
    record_thought,
    verify_store,
)

FORGED_LINE = b'{"seq":1,"content":"forged"}\n'


@pytest.fixture
async def records(small):
    """The first 12 are archived, the next 5 compressed."""
    records = await append_thoughts(small, 20)
    await small.retain()
    return records


async def test_missing_archive_is_reported_unless_offline_archives_are_allowed(small, db, records):
    (path,) = list_archives(db)
    moved_path = path.rename(path.parent.with_name("away"))
    report = await small.verify()
    assert (get_finding_kinds(report), report.broken_count) == ({"missing"}, 12)
    assert path.name in report.findings[0].message
    for task_id in None, "t1":
        report = await small.verify(task_id, allow_offline_archives=True)
        assert (report.valid, report.unchecked_count) == (True, 12)
    record = await small.retrieve_record(records[0].id)
    assert (record.content, record.content_available) == (None, False)
    assert record.content_hash == colibri.hash_content(records[0].content)
    moved_path.rename(path)
    assert (await small.retrieve_record(records[0].id)).content == records[0].content


@pytest.mark.parametrize(("is_allowed", "expected"), [(True, "ok"), (False, "degraded")])
async def test_a_callers_option_does_not_override_the_servers_health(
    small, db, records, is_allowed, expected
):
    list_archives(db)[0].unlink()
    await PeriodicVerification(3600, allow_offline_archives=is_allowed).verify_log(small)
    await small.verify(allow_offline_archives=not is_allowed)
    assert (await small.health()).status == expected


async def test_archived_placement_without_archive_event_is_reported(small, db):
    records = await append_thoughts(small, 16, ("long", "long", "long", "short"))
    await small.retain()
    assert (await get_content_states(small))[:6] == "aaacac"
    execute_tampering(
        db, "UPDATE placements SET file = ? WHERE id = 4", (f"{4:012}-{'0' * 32}.jsonl.gz",)
    )
    report = await small.verify(allow_offline_archives=True)
    assert (report.unchecked_count, report.first_broken_at) == (0, records[3].id)


@pytest.mark.sqlite
async def test_verify_detects_every_modified_archive_byte(small, db):
    await record_thought(small, "short")
    await small.retain(older_than="0s")
    (path,) = list_archives(db)
    data = path.read_bytes()
    changes = [data[:i] + bytes([data[i] ^ 0x80]) + data[i + 1 :] for i in range(len(data))]
    for changed in *changes, data[:-1], b"", data + b"\0", data + gzip.compress(FORGED_LINE):
        path.write_bytes(changed)
        assert get_finding_kinds(await small.verify("t1", allow_offline_archives=True)) == {
            "altered"
        }


async def test_modified_archive_breaks_only_the_modified_record(small, db, records):
    (path,) = list_archives(db)
    path.write_bytes(gzip.compress(gzip.decompress(path.read_bytes()).replace(b'"3: ', b'"X: ')))
    report = await small.verify()
    assert (report.broken_count, report.first_broken_at) == (1, records[3].id)
    assert (await small.get_record(records[4].id)).content == records[4].content


@pytest.mark.parametrize(
    "forge",
    [
        lambda text: gzip.compress(text) + gzip.compress(FORGED_LINE),
        lambda text: gzip.compress(text + FORGED_LINE),
        lambda text: gzip.compress(text.replace(b'"content"', b'"content":"x","content"', 1)),
        lambda text: gzip.compress(text.replace(b'"id":"0', b'"id":"f', 1)),
    ],
    ids=["another member", "another line", "a repeated key", "another id"],
)
async def test_verify_detects_forged_archive_with_matching_placement(small, db, records, forge):
    (path,) = list_archives(db)
    data = forge(gzip.decompress(path.read_bytes()))
    name = f"{1:012}-{hashlib.sha256(data).hexdigest()[:32]}.jsonl.gz"
    path.rename(path.with_name(name)).write_bytes(data)
    execute_tampering(
        db, "UPDATE placements SET file = ?, length = ? WHERE id = 1", (name, len(data))
    )
    assert get_finding_kinds(await small.verify()) == {"altered"}


@pytest.mark.sqlite
@pytest.mark.parametrize(
    "sql",
    [
        "UPDATE blocks SET body = substr(body, 1, 40)",
        "UPDATE blocks SET body = 7",
        "DELETE FROM blocks",
        "DELETE FROM placements",
        "UPDATE placements SET members = x'01'",
        "UPDATE placements SET start = 'x', length = -1",
        "UPDATE placements SET start = 9223372036854775807, length = 9223372036854775807",
        "UPDATE placements SET file = '../trail.db'",
    ],
)
async def test_corrupt_block_is_reported_and_retention_continues(small, db, records, sql):
    execute_tampering(db, sql)
    await append_thoughts(small, 10)
    await small.retain()
    assert not (await small.verify(allow_offline_archives=True)).valid
    assert len(await get_content_states(small)) == 30


def test_unpack_block_rejects_decompression_bomb():
    line = b'{"seq":1,"content":"%b"}\n'
    assert unpack_block(zlib.compress(line % b"a", 1, 31), [1])
    assert unpack_block(zlib.compress(line % (b"a" * MAX_BLOCK_TEXT_BYTES), 1, 31), [1]) is None


@pytest.mark.sqlite
async def test_archive_of_rolled_back_records_is_preserved(db, tmp_path):
    async with colibri.open_log(db, bounds=SMALL) as log:
        first = await record_thought(log, "zq1secret")
    backup = copy_store(db, tmp_path.with_name(f"{tmp_path.name}-older") / "trail.db")
    async with colibri.open_log(db, bounds=SMALL) as log:
        await append_thoughts(log, 20)
        await log.retain()
    backup.replace(db)
    (path,) = list_archives(db)
    async with colibri.open_log(db, bounds=SMALL) as log:
        await log.acknowledge("restored")
        assert path.name in (await log.retain()).warnings[0]
        with pytest.raises(colibri.StorageError, match=path.name):
            await log.erase(first.id, reason="asked")
        path.unlink()
        await log.erase(first.id, reason="asked")
    assert not find_byte_matches(db, "zq1secret")
    assert (await verify_store(db)).valid
