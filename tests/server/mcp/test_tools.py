"""The tools, through real servers and the SDK's client."""

import asyncio
import json
import subprocess
from contextlib import ExitStack
from shutil import which

import pytest
from mcp import MCPError

import colibri
from colibri.core import tree
from colibri.core.notes import VerifierKey, open_checkpoint
from tests.support.mcp import serve_stdio
from tests.support.processes import hold_write_lock
from tests.support.stores import (
    append_thoughts,
    execute_tampering,
    make_store,
    require_program,
    verify_store,
)
from tests.support.wire import THOUGHT

EDGE_CASE_TEXTS = ["é", "🐦", "a\u2028b", "a\x00b", "a\r\nb\r\n", "", '"\\', " padded "]


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "revision"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
async def test_recorded_thoughts_round_trip(db, mode, revision):
    async with serve_stdio(db, mode=mode) as agent:
        assert agent.client.protocol_version == revision
        records = [
            await agent.record_thought(text, f"t{i % 2}") for i, text in enumerate(EDGE_CASE_TEXTS)
        ]
        for record, text in zip(records, EDGE_CASE_TEXTS, strict=True):
            stored = await agent.call("thought_get", id=record["id"])
            assert record["content"] == stored["content"] == text
            assert stored["verified"]
            assert record["hash"] == colibri.compute_hash(record)
        report = await agent.call("audit_verify_chain")
        assert report["valid"]
        assert report["record_count"] == 8
        assert "first_broken_at" not in report
        tasks = await agent.collect_pages("task_list", "tasks", limit=1)
        assert [(t["task_id"], t["length"], t["hash"]) for t in tasks] == [
            ("t1", 4, records[-1]["hash"]),
            ("t0", 4, records[-2]["hash"]),
        ]

        proof = await agent.call("log_proof", id=records[2]["id"])
        head = open_checkpoint(proof["checkpoint"], [VerifierKey.parse(proof["verifier_key"])])
        path = [bytes.fromhex(step) for step in proof["proof"]]
        leaf = tree.hash_leaf(proof["entry"].encode())
        tree.check_inclusion(leaf, proof["index"], head.size, path, head.root)
        checkpoint = await agent.call("log_checkpoint", since_size=3)
        assert checkpoint["size"] == 9
        assert checkpoint["consistency_proof"]
        health = await agent.call("server_health")
        assert (health["status"], health["thought_count"], health["path"]) == ("ok", 8, str(db))

        await agent.call_expecting_error("thought_get", "ERR_NOT_FOUND", id="nothing")
        with pytest.raises(MCPError, match="no tool"):
            await agent.client.call_tool("erase", {})

    script = """
        const records = JSON.parse(process.argv[1])
        for (const {content, id, prev_hash, task_id, timestamp, type} of records)
            console.log(require("crypto").createHash("sha256")
                .update(JSON.stringify({content, id, prev_hash, task_id, timestamp, type}))
                .digest("hex"))
    """
    node = require_program(which("node"), "Node.js")
    hashes = subprocess.check_output([node, "-e", script, json.dumps(records)], text=True)
    assert hashes.split() == [record["hash"] for record in records]


@pytest.mark.slow
async def test_four_concurrent_servers_append_to_one_task(db):
    async def append_from_server(name):
        async with serve_stdio(db) as agent:
            await asyncio.gather(
                *(agent.record_thought(f"{name} {i}", agent_id=name) for i in range(50))
            )

    await asyncio.gather(*map(append_from_server, "abcd"))
    report = await verify_store(db)
    assert (report.valid, report.record_count, report.event_count) == (True, 200, 201)


@pytest.mark.slow
async def test_arguments_are_normalized_or_rejected_with_a_reason(db):
    async with serve_stdio(db) as agent:
        first = await agent.record_thought(
            '{"a": 1}', "null", type="Plan", session_id=None, parent_id=None
        )
        assert (first["type"], first["content"], first["task_id"]) == ("plan", '{"a": 1}', "null")
        batch = json.dumps([THOUGHT | {"type": "DECISION", "task_id": 7, "parent_id": None}] * 6)
        records = (await agent.call("thought_record_batch", thoughts=batch))["records"]
        assert [(r["task_id"], "content" in r) for r in records] == [("7", False)] * 6

        page = await agent.call("thought_record_list", limit="5", newest_first="false", type=None)
        assert [record["seq"] for record in page["records"]] == [1, 2, 3, 4, 5]
        page = await agent.call("thought_record_list", cursor=5, limit=1.0, kind="All")
        assert [record["seq"] for record in page["records"]] == [6]
        page = await agent.call("thought_record_list", task_id="null")
        assert [record["id"] for record in page["records"]] == [first["id"]]

        for fields, hint in [
            ({"type": "idea"}, "must be one of analysis, decision, plan, reflection"),
            ({"task": "t1"}, "no argument 'task'; the arguments are: type, task_id"),
            ({"content": None}, "missing: content"),
            ({"content": {"a": 1}}, "content: Expected str"),
            ({"task_id": ""}, "task_id must not be empty"),
            ({"task_id": "t" * 257}, "limit of 256"),
            ({"content": "é" * (2**19 + 1)}, "limit of 1 MiB"),
        ]:
            assert hint in await agent.call_expecting_error(
                "thought_record", "INVALID_PARAMS", **THOUGHT | fields
            )
        for thoughts, hint in [
            ([THOUGHT] * 1001, "limit of 1,000"),
            ([THOUGHT, THOUGHT | {"type": "x"}], "thoughts[1].type"),
            ([THOUGHT, THOUGHT | {"agent_id": ""}], "thoughts[1]"),
            ("[", "must be an array"),
        ]:
            assert hint in await agent.call_expecting_error(
                "thought_record_batch", "INVALID_PARAMS", thoughts=thoughts
            )
        for limit in (0, 1001, "many", True):
            assert "limit" in await agent.call_expecting_error(
                "task_list", "INVALID_PARAMS", limit=limit
            )
        assert (await agent.call("server_health"))["thought_count"] == 7


@pytest.mark.slow
async def test_results_respect_the_size_limit_and_pages_are_complete(db):
    """`Agent` checks each result's size. A NUL takes six characters of JSON."""
    nul_text = "\x00" * 250
    async with colibri.open_log(db) as log:
        await append_thoughts(log, 5000)
    async with serve_stdio(db) as agent:
        large = ("\x00🐦" * 20_000 + "x" * 2**20)[:980_000]
        big = await agent.record_thought(large)
        assert big["content_truncated"]
        assert big["content_length"] == len(large)
        parts, chunk = [], {"next_offset": 0}
        while "next_offset" in chunk:
            chunk = await agent.call("thought_get", id=big["id"], offset=chunk["next_offset"])
            parts.append(chunk["content"])
        assert "".join(parts) == large
        await agent.call_expecting_error(
            "thought_get", "INVALID_PARAMS", id=big["id"], offset=len(large) + 1
        )

        listed = await agent.collect_pages("thought_record_list", "records", limit=100)
        assert [record["seq"] for record in listed] == list(range(1, 5002))
        assert [r["id"] for r in listed if r.get("content_truncated")] == [big["id"]]

        names = [f"{nul_text}{i}" for i in range(30)]
        thoughts = [
            THOUGHT | {"task_id": n, "agent_id": nul_text, "content": nul_text * 9} for n in names
        ]
        await agent.call("thought_record_batch", thoughts=thoughts)
        await agent.record_thought(nul_text * 16, names[-1], agent_id=nul_text)
        tasks = await agent.collect_pages("task_list", "tasks")
        assert [task["task_id"] for task in tasks] == [*reversed(names), "t1"]
        listed = await agent.collect_pages(
            "thought_record_list", "records", agent_id=nul_text, newest_first=True
        )
        assert [record["seq"] for record in listed] == list(range(5032, 5001, -1))
        for uri in ("colibri://tasks/t1", (await agent.client.list_resources()).resources[1].uri):
            assert len((await agent.client.read_resource(uri)).contents[0].text) <= 40_000

        batch = await agent.call("thought_record_batch", thoughts=[THOUGHT] * 1000)
        assert len(batch["records"]) + batch["omitted_count"] == batch["recorded_count"] == 1000

        execute_tampering(db, "UPDATE contents SET body = x'21' WHERE seq BETWEEN 4800 AND 5031")
        progress = []

        async def on_progress(done, total, message):
            progress.append((done, total, message))

        report = (await agent.call_raw("audit_verify_chain", {}, progress_callback=on_progress))[
            "data"
        ]
        assert (report["valid"], report["broken_count"], len(report["findings"])) == (
            False,
            232,
            50,
        )
        assert report["finding_count"] >= 232
        assert [done for done, _, _ in progress] == sorted({done for done, _, _ in progress})
        assert report["findings"][0]["message"] in progress[-1][2]


@pytest.mark.slow
async def test_idempotency_key_survives_a_restart(db):
    async with serve_stdio(db) as agent:
        first = await agent.record_thought(idempotency_key="k")
    async with serve_stdio(db, "--tools", "core") as agent:
        assert await agent.record_thought(idempotency_key="k") == first
        other = THOUGHT | {"content": "other"}
        await agent.call_expecting_error(
            "thought_record", "ERR_CONFLICT", **other, idempotency_key="k"
        )
        await agent.call_expecting_error(
            "thought_record", "ERR_CONFLICT", **other, expected_prev_hash="0" * 64
        )
        assert (await agent.call("audit_verify_chain", task_id="t1"))["record_count"] == 1
        assert {tool.name for tool in (await agent.client.list_tools()).tools} == {
            *("thought_record", "thought_record_batch", "thought_record_list", "task_list"),
            *("thought_get", "thought_search", "audit_verify_chain"),
        }


@pytest.mark.slow
async def test_write_lock_held_for_eight_seconds_delays_only_the_write(db):
    await make_store(db, 3)
    with ExitStack() as lock_stack:
        lock_stack.enter_context(hold_write_lock(db))
        async with serve_stdio(db) as agent:
            pending_write = asyncio.ensure_future(agent.record_thought("patient"))
            assert len((await agent.call("thought_record_list"))["records"]) == 3
            assert (await agent.call("audit_verify_chain"))["valid"]
            assert not (await asyncio.wait([pending_write], timeout=8))[0]
            lock_stack.close()
            assert (await pending_write)["seq"] == 4
    assert (await verify_store(db)).record_count == 4


async def test_read_only_server_does_not_modify_the_store(db):
    await make_store(db, 3)
    before = db.read_bytes()
    async with serve_stdio(db, "--read-only") as agent:
        tools = (await agent.client.list_tools()).tools
        assert tools
        assert all(tool.annotations.read_only_hint for tool in tools)
        assert "read-only" in await agent.call_expecting_error(
            "thought_record", "ERR_FORBIDDEN", **THOUGHT
        )
        await agent.call_expecting_error("audit_session_start", "ERR_FORBIDDEN", intent="write")
        assert (await agent.call("audit_verify_chain"))["valid"]
        assert (await agent.call("log_checkpoint"))["size"] == 4
    assert db.read_bytes() == before
