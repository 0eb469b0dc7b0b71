"""An open log used from another event loop, or across a fork."""

import asyncio
import os

import pytest

import colibri
from tests.support.processes import start_script
from tests.support.stores import record_thought, verify_store

requires_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

PREAMBLE = """
import os, sys, threading, warnings, colibri
warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
def record(log, content):
    return log.record_thought(type="plan", task_id="t", agent_id="a", content=content)
"""


async def test_another_event_loop_is_refused_before_writing(log):
    for call in (record_thought(log), log.size(), log.verify()):
        with pytest.raises(colibri.InvalidParams, match="open_log_sync"):
            await asyncio.to_thread(asyncio.run, call)
    await record_thought(log)
    assert (await log.verify()).record_count == 1


@requires_fork
async def test_forked_child_is_refused_the_parents_log_and_can_use_its_own(db):
    source = """
reader, writer = os.pipe()
with colibri.open_log_sync(sys.argv[1]) as log:
    record(log, "parent")
    if (pid := os.fork()) == 0:
        try:
            record(log, "inherited")
        except colibri.InvalidParams:
            print("refused", flush=True)
        with colibri.open_log_sync(sys.argv[1]) as own:
            record(own, "before the parent closes")
            os.write(writer, b"x")
            sys.stdin.readline()
            record(own, "after the parent closes")
        sys.exit(0)
    os.read(reader, 1)
print("closed", flush=True)
print(os.waitpid(pid, 0)[1], flush=True)
"""
    with start_script(PREAMBLE + source, db) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["refused\n", "closed\n"]
        async with colibri.open_log(db) as log:
            await record_thought(log, "another process", "t")
        assert process.communicate("\n")[0] == "0\n"
    report = await verify_store(db)
    assert (report.valid, report.record_count) == (True, 4)


@requires_fork
async def test_forking_during_writes_loses_nothing(db):
    source = """
with colibri.open_log_sync(sys.argv[1]) as log:
    stopped, records = threading.Event(), []
    def write_until_stopped():
        while not stopped.is_set():
            records.append(record(log, "parent"))
    (thread := threading.Thread(target=write_until_stopped)).start()
    for _ in range(8):
        if (pid := os.fork()) == 0:
            with colibri.open_log_sync(sys.argv[1]) as own:
                record(own, "child")
            os._exit(0)
        os.waitpid(pid, 0)
    stopped.set()
    thread.join()
print(len(records) + 8)
"""
    with start_script(PREAMBLE + source, db) as process:
        expected_count = int(process.communicate()[0])
    report = await verify_store(db)
    assert (report.valid, report.record_count) == (True, expected_count)


@requires_fork
def test_child_forked_during_a_snapshot_is_refused(db):
    source = """
from colibri.store.backends import connect
from colibri.store.location import locate_store
with colibri.open_log_sync(sys.argv[1]), connect(locate_store(sys.argv[1])).snapshot():
    if (pid := os.fork()) == 0:
        try:
            connect(locate_store(sys.argv[1]), write=True)
        except colibri.StorageError as error:
            print(error, flush=True)
        os._exit(0)
    os.waitpid(pid, 0)
"""
    with start_script(PREAMBLE + source, db) as process:
        assert "spawn" in process.communicate()[0]
