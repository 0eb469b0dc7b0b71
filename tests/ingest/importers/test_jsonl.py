import asyncio
import json
import tracemalloc

import pytest

import colibri
from tests.support.bundles import AWKWARD
from tests.support.processes import start_script


def encode_line(content="same", **fields):
    fields = {"type": "plan", "task_id": "t1", "agent_id": "a1", "content": content, **fields}
    return json.dumps(fields, ensure_ascii=False).encode() + b"\n"


@pytest.fixture
def file(tmp_path):
    return tmp_path / "thoughts.jsonl"


async def import_bytes(log, file, data):
    file.write_bytes(data)
    result = await log.import_records(file)
    return result.imported_count, result.skipped_count


async def read_contents(log):
    return [event.content async for event in log.follow(live=False) if event.kind == "thought"]


async def test_duplicate_lines_are_imported_and_rerun_is_idempotent(log, file, unblocked):
    data = (
        encode_line(AWKWARD)
        + encode_line()
        + encode_line()
        + encode_line("", type="Decision", note="x")
    )
    assert await import_bytes(log, file, data) == (4, 0)
    assert (await log.import_records(file)).ignored_fields == ["note"]
    assert await import_bytes(log, file, b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n")) == (
        0,
        4,
    )
    assert await read_contents(log) == [AWKWARD, "same", "same", ""]
    assert all(record.imported_at for record in (await log.list_records()).records)
    assert await log.size() == 6
    assert (await log.verify()).valid


async def test_only_previously_imported_prefix_is_skipped(log, file):
    assert await import_bytes(log, file, encode_line("a") + encode_line("b")) == (2, 0)
    assert await import_bytes(
        log, file, encode_line("a") + encode_line("b") + encode_line("c")
    ) == (1, 2)
    assert await import_bytes(
        log, file, encode_line("a") + encode_line("b") + encode_line("c") + encode_line("d")
    ) == (1, 3)
    assert await import_bytes(log, file, encode_line("a") + encode_line("x")) == (2, 0)
    assert await read_contents(log) == list("abcdax")


async def test_invalid_record_aborts_import_with_line_number(log, file):
    for invalid_line, cause in [
        (b'{"type": "plan"}', "no task_id"),
        (encode_line(type="guess"), "type must be"),
        (encode_line(task_id=7), "task_id must be a string"),
        (encode_line(None), "content must be a string"),
        (encode_line("x" * (2**20 + 1)), "1 MiB"),
        (encode_line()[:-9], "JSON"),
        (encode_line().replace(b"same", b"\\ud83d"), "JSON"),
        (encode_line().replace(b"same", b"caf\xe9"), "UTF-8"),
        (b"[]", "object"),
    ]:
        with pytest.raises(colibri.InvalidParams, match=f"line 3: .*{cause}"):
            await import_bytes(log, file, encode_line() + b"\n" + invalid_line)
    for path in file.parent, file.with_name("absent"), log.runtime.store.address:
        with pytest.raises(colibri.InvalidParams):
            await log.import_records(path)
    assert await log.size() == 1


@pytest.mark.slow
async def test_concurrent_reruns_after_crash_add_each_record_once(log, db, file):
    file.write_bytes(b"".join(encode_line(str(i), task_id=f"t{i % 7}") for i in range(4500)))
    source = """
        import sys, colibri
        with colibri.open_log_sync(sys.argv[1]) as log:
            for step in log.import_records_stream(sys.argv[2]):
                if log.size() > 1:
                    print("begun", flush=True)
                    sys.stdin.read()
    """
    with start_script(source, db, file) as child:
        assert child.stdout.readline() == "begun\n"
    assert 0 < (before := len(await read_contents(log))) < 4500
    results = await asyncio.gather(log.import_records(file), log.import_records(file))
    assert sum(result.imported_count for result in results) == 4500 - before
    assert await read_contents(log) == [str(i) for i in range(4500)]
    assert await log.size() == 4502
    assert (await log.verify()).valid


async def test_entry_field_is_not_detected_as_bundle(log, file):
    assert await import_bytes(log, file, encode_line(entry="Monday")) == (1, 0)


async def test_ignored_fields_use_bounded_memory(log, file):
    data = encode_line(junk=[[]] * 500_000)
    tracemalloc.start()
    try:
        assert await import_bytes(log, file, data) == (1, 0)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(data)
    finally:
        tracemalloc.stop()


async def test_file_modified_during_import_raises_conflict(log, file):
    file.write_bytes(data := encode_line("a") + encode_line("b"))
    with pytest.raises(colibri.Conflict, match="changed during"):
        async for _ in log.import_records_stream(file):
            file.write_bytes(encode_line("a") + encode_line("x"))
    assert await import_bytes(log, file, data) == (2, 0)
    assert await read_contents(log) == ["a", "b"]


async def test_concurrent_imports_of_growing_file_add_each_record_once(log, db, file):
    file.write_bytes(encode_line("a"))
    first = log.import_records_stream(file)
    await anext(first)
    async with colibri.open_log(db, busy_timeout=0.3) as other:
        with pytest.raises(colibri.Busy, match="another import"):
            await import_bytes(other, file, encode_line("a") + encode_line("b"))
    assert [step async for step in first][-1].imported_count == 1
    assert await import_bytes(log, file, encode_line("a") + encode_line("b")) == (1, 1)
    assert await read_contents(log) == ["a", "b"]
