"""Compression and deduplication of large content, and the erasure of shared chunks."""

import base64
import random
import subprocess
import sys

import pytest

import colibri
from colibri.content.encoding import decode_content, prepare_content
from colibri.core.canonical import hash_content
from colibri.core.sanitize import decode_salted_fields, encode_salted_fields
from tests.support.retention import SMALL, find_byte_matches, get_content_states
from tests.support.stores import connect_database, execute_tampering, record_thought


def make_file(seed, line_count=1500):
    rng = random.Random(seed)
    return "".join(f'é "{rng.randbytes(12).hex()}"\n' for _ in range(line_count))


async def record_reads(log, *texts):
    if not (await log.list_sessions()).sessions:
        await log.start_session("work", session_id="s1")
    return [
        await log.record_action(session_id="s1", agent_id="a1", tool="Read", output={"text": text})
        for text in texts
    ]


async def read_text(log, action):
    return decode_salted_fields((await log.get_record(action.id)).content)["output"]["text"]


def read_chunks(db):
    with connect_database(db) as conn:
        bodies = [bytes(body) for (body,) in conn.execute("SELECT body FROM chunks").fetchall()]
    return [body for body in bodies if any(body)]


@pytest.mark.parametrize("seed", range(30))
def test_encoding_round_trips(seed):
    rng = random.Random(seed)
    texts = [make_file(seed, rng.choice((1, 40, 900))), "\0" * 1024, "\\n" * 9000, "x" * 40_000]
    value = {f"k{i}": rng.choice((text, [text, {"a": text}])) for i, text in enumerate(texts)}
    for body in (
        encode_salted_fields(value),
        rng.choice(texts[1:]).encode(),
        b'{ "a": "%s"}' % (b"\\/" * 2000),
    ):
        prepared = prepare_content(body)
        assert decode_content(prepared.row, prepared.chunks) == body
        assert prepared.content_hash == hash_content(body)
        assert decode_content(prepared.row, [*prepared.chunks, prepared.row[4:]]) is None


async def test_repeated_and_edited_content_is_stored_once(log, db):
    lines = make_file(0, 6000).splitlines(keepends=True)
    image = base64.b64encode(random.Random(0).randbytes(100_000)).decode()
    await record_reads(log, "".join(lines), image)
    first_bytes = sum(map(len, read_chunks(db)))
    await record_reads(log, "".join(lines), image, image)
    assert sum(map(len, read_chunks(db))) == first_bytes
    lines[100] = "an edit that changes the length\n"
    (edited,) = await record_reads(log, "".join(lines))
    assert sum(map(len, read_chunks(db))) < first_bytes * 1.1
    assert await read_text(log, edited) == "".join(lines)
    assert await get_content_states(log) == "p" * 6
    assert (await log.verify()).valid


async def test_erasing_the_last_reference_removes_chunks_and_digests(log, db):
    first, second = await record_reads(log, *[f"zq1secret\n{make_file(0)}"] * 2)
    chunks = read_chunks(db)
    await log.erase(first.id, reason="asked")
    assert (await read_text(log, second)).startswith("zq1secret")
    assert read_chunks(db) == chunks
    (third,) = await record_reads(log, f"zq1secret\n{make_file(0)}")
    await log.erase([second.id, third.id], reason="asked")
    assert read_chunks(db) == []
    with connect_database(db) as conn:
        assert conn.execute("SELECT * FROM chunk_digests").fetchall() == []
    assert (await log.verify()).valid


@pytest.mark.slow
@pytest.mark.sqlite
@pytest.mark.parametrize("seed", range(3))
async def test_no_file_keeps_erased_content_after_any_history(db, seed):
    rng, live = random.Random(seed), {}
    async with colibri.open_log(db, bounds=colibri.ZoneBounds(12, 30)) as log:
        for step in range(6):
            for number in range(step * 30, step * 30 + 30):
                text = f"zq{number}secret " * 3 + make_file(number, rng.choice((1, 9, 45, 90)))
                live[f"zq{number}secret"] = (await record_thought(log, text, f"t{number % 3}")).id
            if rng.random() < 0.6:
                await log.retain()
            await log.erase([live.pop(word) for word in rng.sample([*live], 3)], reason="asked")
            assert find_byte_matches(db, r"zq\d+secret") <= live.keys()
        assert (await log.verify()).valid


@pytest.mark.sqlite
async def test_no_part_of_an_erased_chunk_remains_in_a_file(log, db):
    (action,) = await record_reads(log, f"zq1secret {make_file(0, 40)}")
    assert find_byte_matches(db, "zq1secret")
    await log.erase(action.id, reason="asked")
    assert not find_byte_matches(db, "zq1secret")
    (action,) = await record_reads(log, make_file(1))
    parts = [c[i : i + 32].hex() for c in read_chunks(db) for i in range(0, len(c) - 32, 512)]
    source = """
import pathlib, sys
data = b"".join(p.read_bytes() for p in pathlib.Path(sys.argv[1]).glob("*") if p.is_file())
print(sum(bytes.fromhex(part) in data for part in sys.argv[2:]))
"""
    command = [sys.executable, "-c", source, db.parent, *parts]
    assert int(subprocess.check_output(command)) > len(parts) * 0.8
    await log.erase(action.id, reason="asked")
    assert int(subprocess.check_output(command)) == 0


async def test_retain_keeps_warm_chunks_shared_and_archives_cold_content(db):
    async with colibri.open_log(db, bounds=SMALL) as log:
        texts = [make_file(0)] * 10 + [make_file(1)]
        actions = await record_reads(log, *reversed(texts))
        report = await log.retain()
        assert (report.compressed_count, report.archived_count) == (5, 3)
        assert (await log.retain()).compressed_count == 0
        assert await get_content_states(log) == "aaacccccppp"
        assert (await log.health()).content_states["compressed"] == 5
        assert read_chunks(db) == prepare_content(encode_salted_fields({"a": texts[0]})).chunks
        assert [await read_text(log, action) for action in reversed(actions)] == texts
        assert (await log.verify()).valid


@pytest.mark.parametrize(
    "sql",
    [
        "DELETE FROM chunk_refs WHERE seq = 2",
        "DELETE FROM chunk_refs WHERE seq = 2 AND ordinal = 0",
        "UPDATE chunk_refs SET chunk = (SELECT max(id) FROM chunks) WHERE seq = 2",
        "INSERT INTO chunk_refs VALUES (2, 99, 1)",
        "DELETE FROM chunks WHERE id = 1",
        "UPDATE chunks SET body = substr(body, 1, 20) WHERE id = 1",
    ],
)
async def test_modified_reference_is_detected_and_does_not_affect_erasure(log, db, sql):
    target, other = await record_reads(log, make_file(0), make_file(1))
    execute_tampering(db, sql)
    assert not (await log.verify()).valid
    await log.erase(target.id, reason="asked")
    assert await read_text(log, other) == make_file(1)
    assert read_chunks(db) == prepare_content(encode_salted_fields({"a": make_file(1)})).chunks


@pytest.mark.parametrize("seq", [1, 999])
async def test_reference_from_no_encoded_row_keeps_no_chunk(log, db, seq):
    (target,) = await record_reads(log, make_file(0))
    execute_tampering(db, f"INSERT INTO chunk_refs SELECT {seq}, ordinal, chunk FROM chunk_refs")
    await log.erase(target.id, reason="asked")
    assert read_chunks(db) == []


async def test_modified_digest_or_chunk_does_not_corrupt_a_new_record(log, db):
    await record_reads(log, make_file(0), make_file(1))
    execute_tampering(db, "UPDATE chunk_digests SET chunk = 1")
    execute_tampering(db, "UPDATE chunks SET body = substr(body, 1, 20) WHERE id = 1")
    for seed in 0, 1:
        assert await read_text(log, *await record_reads(log, make_file(seed))) == make_file(seed)


async def test_backup_contains_the_chunks(log, tmp_path):
    (action,) = await record_reads(log, make_file(0))
    backup = await log.backup(tmp_path / "backup")
    async with colibri.open_log(backup.path, read_only=True) as copy:
        assert await read_text(copy, action) == make_file(0)


@pytest.mark.sqlite
async def test_erasure_zeroes_the_row_in_place(log, db):
    records = [await record_thought(log, f"thought {i} " * 20) for i in range(40)]
    await log.erase(records[5].id, reason="asked")
    with connect_database(db) as conn:
        row = conn.execute("SELECT body FROM contents WHERE seq = 6").fetchone()
    assert row == (bytes(len(records[5].content)),)
