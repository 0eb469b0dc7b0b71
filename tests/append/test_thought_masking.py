import asyncio
import json

import pytest

from colibri import Conflict, InvalidParams, NewThought, open_log, open_log_sync
from colibri.core.limits import MAX_THOUGHT_BYTES
from tests.support.mcp import serve_stdio

TOKEN = "ghp" + "_" + "Zq7Lm2Xv9Rt4Kp8Wn3Bc6Hd1Fy5Gs0JaQ4x7"
TEMPLATE = "Use {} and postgres://app:{}@db; the docs say PASSWORD=hunter2."
CONTENT, MASKED = TEMPLATE.format(TOKEN, "s3cr3t"), TEMPLATE.format("[masked]", "[masked]")
FIELDS = {"type": "plan", "task_id": "t", "agent_id": "a"}


async def test_thoughts_are_masked_before_hashing(log, tmp_path):
    records = [await log.record_thought(content=CONTENT, **FIELDS)]
    records += await log.record_thoughts([NewThought(content=CONTENT, **FIELDS)])
    assert [record.content for record in records] == [MASKED, MASKED]
    path = tmp_path / "thoughts.jsonl"
    path.write_text(json.dumps({"content": CONTENT, **FIELDS}))
    assert (await log.import_records(path)).imported_count == 1
    assert (await log.import_records(path)).imported_count == 0
    page = await log.list_records(task_id="t")
    assert [record.content for record in page.records] == [MASKED] * 3
    assert (await log.verify()).valid


@pytest.mark.parametrize("mask_first", [True, False])
@pytest.mark.parametrize("mask_retry", [True, False])
async def test_retry_returns_the_stored_thought(db, mask_first, mask_retry):
    async with open_log(db, mask_thoughts=mask_first) as log:
        original = await log.record_thought(content=CONTENT, idempotency_key="k", **FIELDS)
    assert original.content == (MASKED if mask_first else CONTENT)
    async with open_log(db, mask_thoughts=mask_retry) as log:
        assert await log.record_thought(content=CONTENT, idempotency_key="k", **FIELDS) == original
        with pytest.raises(Conflict):
            await log.record_thought(content=f"{CONTENT}!", idempotency_key="k", **FIELDS)


async def test_large_thought_keeps_its_order(log):
    contents = [f"{CONTENT} {'word ' * 100_000}", "small"]
    records = await asyncio.gather(*(log.record_thought(content=c, **FIELDS) for c in contents))
    assert records[0].content.startswith(MASKED)
    assert records[1].prev_hash == records[0].hash


async def test_thought_that_masking_makes_too_large_is_rejected(log):
    content = "ftp://a:x1@h ".ljust(MAX_THOUGHT_BYTES, " ")
    with pytest.raises(InvalidParams, match="after masking"):
        await log.record_thought(content=content, **FIELDS)


def test_synchronous_log_can_store_thoughts_as_given(sqlite_db):
    with open_log_sync(sqlite_db, mask_thoughts=False) as log:
        assert log.record_thought(content=CONTENT, **FIELDS).content == CONTENT


@pytest.mark.slow
@pytest.mark.parametrize(("options", "expected"), [([], MASKED), (["--no-mask-thoughts"], CONTENT)])
async def test_server_masks_thoughts_unless_disabled(sqlite_db, options, expected):
    async with serve_stdio(sqlite_db, *options) as agent:
        assert (await agent.record_thought(CONTENT))["content"] == expected
