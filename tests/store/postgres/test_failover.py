import asyncio
import json
import os
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import count

import pytest

import colibri
from colibri.store.location import locate_store
from tests.support.mcp import connect_http, serve_http
from tests.support.postgres import find_bin_directory, run_cluster
from tests.support.processes import COLIBRI, run_cli_json
from tests.support.stores import (
    append_thoughts,
    copy_commit_key,
    get_finding_kinds,
    make_store,
    record_thought,
    require_program,
    verify_store,
)
from tests.support.waiting import wait_until_async

INITIALIZE_PARAMS = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "t", "version": "1"},
}


@pytest.fixture
def replicated_clusters():
    """A primary and its streaming standby."""
    require_program(find_bin_directory(), "PostgreSQL's initdb and pg_ctl")
    with run_cluster() as primary, run_cluster(standby_of=primary) as standby:
        yield primary, standby


async def wait_for_replication(primary, standby):
    ((position,),) = primary.execute("SELECT pg_current_wal_lsn()::text")
    await wait_until_async(
        lambda: standby.execute("SELECT pg_last_wal_replay_lsn() >= %s", [position])[0][0]
    )


class Server:
    """A `colibri serve` process with its own data directory. Unanswered calls return None."""

    def __init__(self, process):
        self.process, self.pending, self.ids = process, {}, count()
        self.reader = asyncio.create_task(self._read_responses())

    async def _read_responses(self):
        while (line := await self.process.stdout.readline()).endswith(b"\n"):
            message = json.loads(line)
            self.pending.pop(message["id"]).set_result(message["result"])
        for response in self.pending.values():
            response.set_result(None)

    def send_message(self, **message):
        self.process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    async def send_request(self, method, **params):
        if self.reader.done():
            return None
        response = self.pending[id := next(self.ids)] = asyncio.get_running_loop().create_future()
        self.send_message(id=id, method=method, params=params)
        return await response

    async def call_tool(self, name, **arguments):
        result = await self.send_request("tools/call", name=name, arguments=arguments)
        return result and result["structuredContent"]


@asynccontextmanager
async def start_server(db, home):
    pipes = dict.fromkeys(("stdin", "stdout"), asyncio.subprocess.PIPE)
    environment = {**os.environ, "COLIBRI_DB": db, "XDG_DATA_HOME": str(home)}
    server = Server(
        await asyncio.create_subprocess_exec(COLIBRI, "serve", env=environment, **pipes)
    )
    try:
        assert await server.send_request("initialize", **INITIALIZE_PARAMS)
        server.send_message(method="notifications/initialized")
        yield server
    finally:
        with suppress(ProcessLookupError):
            server.process.kill()
        await server.process.wait()
        await server.reader


@pytest.mark.slow
async def test_failover_loses_and_duplicates_no_record(replicated_clusters, tmp_path):
    primary, standby = replicated_clusters
    primary.execute("ALTER SYSTEM SET synchronous_standby_names = '*'")
    primary.execute("SELECT pg_reload_conf()")
    await wait_until_async(
        lambda: primary.execute("SELECT sync_state FROM pg_stat_replication") == [("sync",)]
    )
    db, acknowledged, rejected, stop = primary.make_address(standby), {}, set(), False

    async def run_agent(number):
        """Record thoughts. Odd agents retry with an idempotency key; even agents never retry."""
        for step in count():
            content = f"{number} {step}"
            thought = {"type": "plan", "task_id": f"t{step % 4}", "agent_id": f"a{number}"}
            key = {"idempotency_key": content} if number % 2 else {}
            for attempt in count(number + step):
                response = await servers[attempt % 3].call_tool(
                    "thought_record", content=content, **thought, **key
                )
                if response and response["ok"]:
                    acknowledged[response["data"]["id"]] = content
                    break
                if not key:
                    if response and "unknown" not in response["error"]["message"]:
                        rejected.add(content)
                    break
            if stop:
                return

    async def wait_for_progress():
        target_count = len(acknowledged) + 400
        await wait_until_async(lambda: len(acknowledged) >= target_count, timeout=60)

    async with AsyncExitStack() as stack:
        servers = [await stack.enter_async_context(start_server(db, tmp_path / n)) for n in "abc"]
        (signer_anchor_dir,) = (tmp_path / "a").rglob("*.anchor")
        for name in "bc":
            anchor_dir = tmp_path / name / signer_anchor_dir.relative_to(tmp_path / "a")
            copy_commit_key(signer_anchor_dir, anchor_dir)
        agents = asyncio.gather(*map(run_agent, range(64)))
        await wait_for_progress()
        servers[2].process.kill()
        await wait_for_progress()
        await asyncio.to_thread(primary.crash)
        await asyncio.to_thread(primary.start)
        await wait_for_progress()
        await asyncio.to_thread(primary.crash)
        await asyncio.to_thread(standby.promote)
        await wait_for_progress()
        stop = True
        await agents
        signed = (await servers[0].call_tool("log_checkpoint"))["data"]
        for server in servers[:2]:
            report = (await server.call_tool("audit_verify_chain"))["data"]
            assert report["valid"], report
            assert report["anchored_size"] == report["event_count"], report

    async with colibri.open_log(db, read_only=True) as log:
        stored = {e.fields.id: e.content async for e in log.follow(after=0, live=False)}
        assert (await log.verify(checkpoint=signed["checkpoint"])).valid
    assert acknowledged.items() <= stored.items()
    assert set(Counter(stored.values()).values()) == {1}
    assert not rejected & set(stored.values())


async def test_failing_over_to_a_standby_that_lags_is_a_rollback(replicated_clusters, tmp_path):
    primary, standby = replicated_clusters
    db, other_machine_options = (
        primary.make_address(standby),
        {"anchor_dir": tmp_path / "other machine"},
    )
    async with colibri.open_log(db) as signer:
        await append_thoughts(signer, 3)
        await signer.checkpoint()
        await wait_for_replication(primary, standby)
        standby.crash()
        await append_thoughts(signer, 3)
        lost = await signer.checkpoint()
        primary.crash()
        standby.start()
        standby.promote()

        assert get_finding_kinds(await signer.verify()) == {"truncated"}
        with pytest.raises(colibri.NotAnchored, match="covers 7 events, but the log has 4"):
            await signer.checkpoint()
        assert get_finding_kinds(await verify_store(db)) == {"truncated"}
        copy_commit_key(locate_store(db).anchor_dir, tmp_path / "other machine")
        async with colibri.open_log(db, **other_machine_options) as other:
            await append_thoughts(other, 5, seed=1)
            assert get_finding_kinds(await other.verify()) == {"forked"}
            for log in signer, other:
                with pytest.raises(colibri.NotAnchored):
                    await log.checkpoint()
            with pytest.raises(colibri.NotAnchored, match="on the signer"):
                await other.acknowledge("failed over")
            await signer.acknowledge("failed over")
            await other.prove((await record_thought(other)).id)
            report = await other.verify()
            assert report.valid
            assert report.notices[0].lost_size == 7
            assert get_finding_kinds(await other.verify(checkpoint=lost.checkpoint)) == {"forked"}


async def test_failover_that_loses_unsigned_writes_is_a_rollback(replicated_clusters, tmp_path):
    primary, standby = replicated_clusters
    db = primary.make_address(standby)
    await make_store(db, 3)  # and the signer stops
    await wait_for_replication(primary, standby)
    copy_commit_key(locate_store(db).anchor_dir, tmp_path / "other machine")
    async with colibri.open_log(db, anchor_dir=tmp_path / "other machine") as other:
        standby.crash()
        await append_thoughts(other, 3)
        primary.crash()
        standby.start()
        standby.promote()

        async def get_failed_report():
            report = await verify_store(db)
            return [] if report.valid else [report]

        (report,) = await wait_until_async(get_failed_report)
    assert get_finding_kinds(report) == {"truncated"}
    assert report.notices[0].lost_size == 7


@pytest.mark.slow
async def test_http_call_completes_after_an_outage():
    require_program(find_bin_directory(), "PostgreSQL's initdb and pg_ctl")
    with run_cluster() as cluster:
        token = run_cli_json("token", "create", "a1", "--db", db := cluster.make_address())["token"]
        with serve_http(db) as url:
            async with connect_http(url, token) as agent:
                await asyncio.to_thread(cluster.crash)
                calls = asyncio.gather(agent.record_thought(), agent.record_thought())
                await asyncio.wait([calls], timeout=1.2)  # longer than the reconnect timeout
                await asyncio.to_thread(cluster.start)
                assert {record["seq"] for record in await calls} == {2, 3}
