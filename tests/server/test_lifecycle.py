"""The server's background jobs."""

import asyncio
import json
from functools import partial

import pytest

from colibri.store import spool
from colibri.store.location import locate_store
from tests.support.mcp import serve_stdio
from tests.support.processes import hold_write_lock, run_cli
from tests.support.stores import append_thoughts
from tests.support.waiting import wait_until_async


async def is_compressed(log, id):
    return (await log.get_record(id)).content_state == "compressed"


@pytest.mark.slow
async def test_server_drains_the_spool_and_runs_retention_periodically(db, log, monkeypatch):
    monkeypatch.setenv("COLIBRI_HOT_BOUND", "10")
    payload = {"session_id": "s1", "hook_event_name": "UserPromptSubmit", "prompt": "spooled"}
    with hold_write_lock(db):
        run_cli("hook", "--db", db, input=json.dumps(payload))
    assert spool.list_files(locate_store(db))

    async with serve_stdio(db, "--retain-every", "1s") as agent, asyncio.timeout(30):
        async for event in log.follow():
            if event.kind == "action":
                assert "spooled" in event.content
                break
        for task in ("t1", "t2"):  # two rounds require at least two runs
            oldest = (await append_thoughts(log, 250, [task]))[0]
            await wait_until_async(partial(is_compressed, log, oldest.id), interval=0.1)
        assert (await agent.call("thought_get", id=oldest.id))["content"] == oldest.content
        assert (await agent.call("audit_verify_chain"))["valid"]
