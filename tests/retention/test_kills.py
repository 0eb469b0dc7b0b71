"""SIGKILL at random points of retention and erasure."""

import random
import signal
import sys

import pytest

import colibri
from tests.support.processes import start_script
from tests.support.retention import (
    find_byte_matches,
    get_content_states,
    list_all_records,
    list_archives,
)
from tests.support.search import build_index
from tests.support.stores import copy_store, verify_store

pytestmark = [pytest.mark.sqlite, pytest.mark.skipif(sys.platform == "win32", reason="needs fork")]
BOUNDS = colibri.ZoneBounds(20, 60)

# For each line, a fork runs the job and kills itself before its nth call into SQLite or the
# operating system. Unlike a timer, that is deterministic on any machine.
JOB_SCRIPT = """
    import atexit, os, signal, sys
    import colibri.api
    from colibri.store.sqlite import driver
    from colibri.store.location import locate_store
    from colibri.projections.reader import open_reader
    from colibri.retention import compact, erase, policy

    if sys.argv[2] == "delete":
        driver.sqlite3.sqlite_version_info = (3, 45, 1)
    calls = 0

    def count_call(frame, event, function):
        global calls
        if event == "c_call" and function.__name__ in ("execute", "fsync", "replace", "unlink"):
            sql = frame.f_locals.get("sql", "") if function.__name__ == "execute" else ""
            calls += not sql.startswith(("SELECT", "PRAGMA f", "BEGIN"))
            if calls == int(kill_at):
                os.kill(os.getpid(), signal.SIGKILL)

    for line in sys.stdin:
        kill_at, db = line.rstrip().split(" ", 1)
        if child := os.fork():
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
            continue
        atexit.register(print, calls)  # only a job that raises gets here; the test must not hang
        reader = open_reader(locate_store(db, bounds=colibri.ZoneBounds(20, 60)), write=True)
        if sys.argv[1] == "retain":
            steps = compact.apply_retention(reader, policy.Policy(), "policy", False)
        else:
            target = erase.make_target((), "t2", None, None)
            steps = erase.erase_content(reader, target, "asked", False)
        sys.setprofile(count_call)
        list(steps)
        print(calls, flush=True)
        os._exit(0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("job", ["retain", "erase"])
async def test_sigkill_loses_no_content_and_rerun_completes(tmp_path, job, journal):
    original = tmp_path / "original" / "trail.db"
    async with colibri.open_log(original, bounds=BOUNDS) as log:
        for batch in range(2):
            await log.retain()
            await log.record_thoughts(
                colibri.NewThought("plan", f"t{i % 2 + 1}", "a1", f"zq{i % 2}secret {batch} {i}")
                for i in range(150)
            )
        await build_index(log)
        before = await list_all_records(log)

    async def check_and_rerun(db):
        assert (await verify_store(db)).findings == []
        async with colibri.open_log(db, bounds=BOUNDS) as log:
            after = await list_all_records(log)
            erased = {r.id for r in after if r.content_state == "erased"}
            assert erased in (set(), {r.id for r in before if job == "erase" and r.task_id == "t2"})
            assert [r.content for r in after] == [
                None if r.id in erased else r.content for r in before
            ]
            if job == "erase":
                await log.erase(task_id="t2", reason="asked")
                assert find_byte_matches(db, r"zq\dsecret") == {"zq0secret"}
            else:
                assert (await log.retain()).warnings == []
            assert (await log.verify()).findings == (await log.health()).problems == []
            return await get_content_states(log), sorted(
                path.name for path in list_archives(db)[0].parent.iterdir()
            )

    with start_script(JOB_SCRIPT, job, journal) as child:

        def run_job(kill_at):
            db = copy_store(original, tmp_path / str(kill_at) / "trail.db")
            print(kill_at, db, file=child.stdin, flush=True)
            return db, int(child.stdout.readline())

        db, calls = run_job(-1)
        assert child.stdout.readline() == "0\n"
        expected = await check_and_rerun(db)
        for kill_at in random.Random(journal).sample(range(1, calls + 1), 12):
            db, status = run_job(kill_at)
            assert status == -signal.SIGKILL
            assert await check_and_rerun(db) == expected, kill_at
