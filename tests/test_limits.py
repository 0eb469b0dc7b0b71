"""Each documented limit, at its boundary and far above it. Other tests cover most at limit + 1."""

import json
import tracemalloc
from functools import partial

import pytest

import colibri
from colibri.core.notes import SigningKey
from tests.support.mcp import serve_stdio
from tests.support.processes import run_cli, run_cli_json
from tests.support.stores import append_thoughts, record_thought
from tests.support.wire import make_record_call, make_tool_call, parse_tool_result, start_host

MIB = 1 << 20
NAME = "🐦" * 256
OVERSIZED = "word " * (4 * MIB)
LARGEST_OUTPUT = 8 * MIB - len('{"output":"","salt":""}') - 32


def make_nested_list(depth):
    return json.loads("[" * depth + "]" * depth)


def make_line(**fields):
    return json.dumps({"type": "plan", "task_id": "t1", "agent_id": "a1", "content": ""} | fields)


@pytest.mark.slow
async def test_python_api_accepts_values_at_limits(log, tmp_path):
    names = dict.fromkeys(("session_id", "task_id"), NAME)
    await log.start_session("i" * MIB, project="/" + "p" * (MIB - 1), **names)
    await record_thought(log, "🐦" * (MIB // 4), agent_id=NAME, idempotency_key=NAME, **names)
    record_action = partial(
        log.record_action, session_id=NAME, agent_id=NAME, tool=NAME, call_id=NAME
    )
    largest, deepest = (
        await record_action(output="\\" * (LARGEST_OUTPUT // 2) + "x"),
        await record_action(input=make_nested_list(100)),
    )
    assert len((await log.get_record(largest.id)).content) == 8 * MIB
    assert json.loads((await log.get_record(deepest.id)).content)["input"] == make_nested_list(100)
    await log.merkle_finalize(NAME)
    await log.hold(task_id=NAME, reason="🐦" * 2000)
    await log.acknowledge("r" * MIB, new_key=True)
    await append_thoughts(log, 1001)
    assert len((await log.list_records(limit=1000)).records) == 1000
    await record_thought(log, query := "é" * 1000)
    assert len((await log.search(query, limit=1000, since="1000y")).records) == 1

    # What the limits let in must also fit an archive, a bundle and an import.
    await log.retain(older_than="0s")
    bundle = await log.export(tmp_path / "all.jsonl")
    await colibri.import_bundle(bundle.path, tmp_path / "moved.db", key=bundle.verifier_key)
    assert (await log.verify()).valid


async def test_python_api_rejects_values_far_above_limits(log):
    await log.start_session("work", session_id="s1")
    record_action = partial(log.record_action, session_id="s1", agent_id="a1", tool="ls")
    deep = []
    for _ in range(100_000):
        deep = [deep]
    for limit, requests in {
        "1 MiB": [
            lambda: record_thought(log, OVERSIZED),
            lambda: log.start_session(OVERSIZED),
            lambda: log.acknowledge(OVERSIZED),
            lambda: log.erase(matching=OVERSIZED, reason="asked to"),
            lambda: log.verify(checkpoint=OVERSIZED),
        ],
        "8 MiB": [
            lambda: record_action(output="x" * (LARGEST_OUTPUT + 1)),
            lambda: record_action(context=OVERSIZED),
        ],
        "100": [
            lambda: record_action(input=make_nested_list(101)),
            lambda: record_action(input=deep),
        ],
        "256": [
            *(
                partial(record_action, **{name: OVERSIZED})
                for name in ("session_id", "tool", "call_id")
            ),
            *(
                partial(record_thought, log, **{name: OVERSIZED})
                for name in ("parent_id", "idempotency_key")
            ),
            lambda: log.start_session("work", continues=OVERSIZED),
            lambda: log.list_records(agent_id=OVERSIZED),
            lambda: log.export("unused", tasks=[OVERSIZED]),
            *(partial(read, OVERSIZED) for read in (log.get_record, log.prove, log.verify)),
            *(
                partial(read, OVERSIZED)
                for read in (log.thought_tree, log.merkle_root, log.chain_head)
            ),
        ],
        "1,000": [
            lambda: log.search(OVERSIZED),
            lambda: log.search("word", limit=10**30),
            lambda: log.thought_tree("t1", limit=10**30),
            lambda: log.list_sessions(limit=10**30),
        ],
        "2,000": [
            lambda: log.hold(task_id="t1", reason=OVERSIZED),
            lambda: log.erase(task_id="t1", reason="r" * 2001),
        ],
        "1000y": [lambda: log.retain(older_than="1001y"), lambda: log.seal_idle("9" * 99 + "s")],
    }.items():
        for request in requests:
            with pytest.raises(
                colibri.InvalidParams, match=f"(limit of|to|most) {limit}"
            ) as caught:
                await request()
            assert len(str(caught.value)) < 300
    assert await log.size() == 2


async def test_an_action_is_measured_before_it_is_built_and_masked(log):
    wide = [[]] * (3 * MIB)
    tracemalloc.start()
    try:
        with pytest.raises(colibri.InvalidParams, match="8 MiB"):
            await log.record_action(session_id="s1", agent_id="a1", tool="ls", input=wide)
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()


async def test_a_checkpoint_may_have_a_hundred_signatures(log):
    note = (await log.checkpoint()).checkpoint
    witness = SigningKey("witness").sign_note("text\n").partition("\n\n")[2]
    assert (await log.verify(checkpoint=note + witness * 99)).valid
    with pytest.raises(colibri.InvalidParams, match="100 signatures"):
        await log.verify(checkpoint=note + witness * 100)


@pytest.mark.slow
async def test_file_line_limit_is_enforced(log, tmp_path):
    (file := tmp_path / "thoughts.jsonl").write_text(make_line().ljust(64 * MIB - 2) + "\r\n")
    assert (await log.import_records(file)).imported_count == 1
    file.write_text(make_line() + "\n" + make_line().ljust(65 * MIB))
    with pytest.raises(colibri.InvalidParams, match=r"Line 2 .* 64 MiB"):
        await log.import_records(file)


@pytest.mark.slow
async def test_mcp_argument_limits_are_enforced(db):
    async with serve_stdio(db) as agent:
        names = dict.fromkeys(("session_id", "task_id"), NAME)
        await agent.call("audit_session_start", intent="i" * MIB, **names)
        await agent.record_thought("\x00" * MIB, agent_id=NAME, **names)
        action = {"session_id": NAME, "agent_id": NAME, "tool": NAME}
        await agent.call("action_record", output="x" * LARGEST_OUTPUT, **action)
        await agent.call("thought_search", query="q" * 1000, limit=1000)
        assert len((await agent.call("session_list", limit=1000))["sessions"]) == 1
        await agent.call("thought_record_batch", thoughts=[json.loads(make_line())] * 1000)
        oversized = OVERSIZED[: 15 * MIB]
        for limit, tool, arguments in [
            ("1 MiB", "audit_session_start", {"intent": oversized}),
            ("8 MiB", "action_record", action | {"input": oversized}),
            ("256", "thought_get", {"id": oversized}),
            ("1,000", "thought_search", {"query": oversized}),
            ("1,000", "thought_record_batch", {"thoughts": [{}] * 100_000}),
        ]:
            assert f"limit of {limit}" in await agent.call_expecting_error(
                tool, "INVALID_PARAMS", **arguments
            )
        assert (await agent.call("audit_verify_chain"))["event_count"] == 1004


@pytest.mark.slow
def test_mcp_request_limits_are_enforced(db):
    with start_host(db) as client:
        client.initialize()
        assert parse_tool_result(
            client.send_request(
                make_tool_call(1, "audit_session_start", intent="i", session_id="s")
            )
        )["ok"]
        action = partial(
            make_tool_call, 2, "action_record", session_id="s", agent_id="a1", tool="ls"
        )
        assert parse_tool_result(client.send_request(action(input=make_nested_list(97))))[
            "ok"
        ]  # within three objects
        assert (
            "limit of 100"
            in parse_tool_result(client.send_request(action(input=make_nested_list(98))))["error"][
                "message"
            ]
        )
        start = json.dumps(make_record_call(3)).encode()[:-1]
        assert parse_tool_result(client.send_request(start.ljust(16 * MIB - 1) + b"}"))["ok"]
        for size in 16 * MIB, 100 * MIB:
            reply = client.send_request(start.ljust(size) + b"}")
            assert reply["id"] == 3
            assert "limit of 16 MiB" in reply["error"]["message"]
        assert parse_tool_result(client.send_request(make_record_call(4)))["data"]["seq"] == 4


@pytest.mark.slow
def test_cli_limits_are_enforced(db, tmp_path):
    oversized, record_arguments = (
        OVERSIZED[:100_000],
        ("record", "--type", "plan", "--agent", NAME, "--task"),
    )
    assert run_cli_json(*record_arguments, NAME, "--db", db, input="q" * 1000)["task_id"] == NAME
    assert run_cli_json("search", "q" * 1000, "--task", NAME, "--db", db)["seq"] == 1
    run_cli("hold", "--task", NAME, "--reason", "r" * 2000, "--db", db)
    (file := tmp_path / "far").write_text(OVERSIZED)
    for limit, arguments in [
        ("1 MiB", (*record_arguments, "t1")),
        ("256", (*record_arguments, oversized, "text")),
        ("1,000", ("search", oversized)),
        ("2,000", ("release", "--task", NAME, "--reason", oversized)),
        ("1 MiB", ("verify", "--checkpoint", file)),
    ]:
        with file.open() as stdin:
            stderr_text = run_cli(*arguments, "--db", db, expect=2, input=None, stdin=stdin).stderr
        assert limit in stderr_text
        assert len(stderr_text) < 300
