from contextlib import closing
from functools import partial

import pytest

import colibri
from colibri.append.maintenance import Maintenance
from colibri.append.opening import open_appender
from colibri.append.thoughts import AppendThought
from colibri.core.entries import Hold
from colibri.retention.holds import change_hold
from colibri.store.location import locate_store
from tests.support.processes import run_cli, run_cli_json
from tests.support.stores import (
    append_thoughts,
    execute_tampering,
    get_finding_kinds,
    make_store,
    record_thought,
    verify_store,
)
from tests.support.waiting import wait_until_async


def truncate_log(db, size):
    """Truncate to `size` events. This blocks the event loop, so no checkpoint is signed first."""
    execute_tampering(db, f"DELETE FROM events WHERE seq >= {size}")
    execute_tampering(db, f"DELETE FROM contents WHERE seq >= {size}")


@pytest.mark.parametrize("later_count", [0, 1, 2, 5])
async def test_loss_of_unsigned_records_fails_verification_until_acknowledged(db, later_count):
    await make_store(db, 3)
    async with colibri.open_log(db) as log:
        before = await log.checkpoint()
        await append_thoughts(log, 2)
        truncate_log(db, 4)
        await append_thoughts(log, later_count, seed=1)
    for report in await verify_store(db), await verify_store(db, "t1"):
        assert get_finding_kinds(report) == {"truncated"}
        assert "6 events" in report.findings[0].message
    async with colibri.open_log(db) as log:
        await record_thought(log)
        assert (await log.health()).status == "degraded"
        with pytest.raises(colibri.NotAnchored, match="acknowledge"):
            await log.checkpoint()
        await log.acknowledge("failed over")
        await record_thought(log)
        report = await log.verify(checkpoint=before.checkpoint)
    assert report.valid
    assert report.record_count == 5 + later_count
    assert [(n.cause, n.lost_size, n.reason) for n in report.notices] == [
        ("noticed", 6, None),
        ("truncated", None, "failed over"),
    ]


async def test_idle_writer_detects_a_loss_and_bundles_report_it(db, tmp_path):
    async with colibri.open_log(db) as log:
        await record_thought(log)
        saved = await log.checkpoint()
        await record_thought(log)
        truncate_log(db, 2)

        async def read_finding_kinds():
            return get_finding_kinds(await log.verify())

        assert await wait_until_async(read_finding_kinds) == {"truncated"}
        await log.acknowledge("failed over")
        await log.export(tmp_path / "t1.jsonl", tasks=["t1"])
    bundle_report = await colibri.verify_bundle(tmp_path / "t1.jsonl", key=saved.verifier_key)
    assert bundle_report.valid
    assert [n.cause for n in bundle_report.notices] == ["noticed", "truncated"]


async def test_supplied_checkpoint_does_not_mask_a_detected_loss(db, tmp_path):
    async with colibri.open_log(db) as log:
        saved = await log.checkpoint()
        await record_thought(log)
        truncate_log(db, 1)
    async with colibri.open_log(db, read_only=True, anchor_dir=tmp_path / "none") as log:
        assert get_finding_kinds(await log.verify(checkpoint=saved.checkpoint)) == {"truncated"}


async def test_loss_reported_by_the_checkpoint_is_not_logged_again(db):
    async with colibri.open_log(db) as log:
        await append_thoughts(log, 3)
        await log.checkpoint()
        await record_thought(log)
        truncate_log(db, 2)
    report = await verify_store(db)
    assert get_finding_kinds(report) == {"truncated"}
    assert (report.event_count, report.notices) == (
        2,
        [],
    )


async def test_lost_hold_event_is_detected(db):
    async with colibri.open_log(db) as log:
        await record_thought(log)
        await log.checkpoint()
        updates = log.runtime.run_job(
            partial(change_hold, kind=Hold, scope=("t1", None), reason="audit"), write=True
        )
        async for _ in updates:
            truncate_log(db, 2)
    report = await verify_store(db)
    assert get_finding_kinds(report) == {"truncated"}
    assert not report


async def test_loss_is_detected_without_the_signing_key(db):
    await make_store(db, 1)
    (key := locate_store(db).anchor_dir / "key").rename(saved := key.with_name("saved"))
    async with colibri.open_log(db) as log:
        await record_thought(log)
        truncate_log(db, 2)
    saved.rename(key)
    assert get_finding_kinds(await verify_store(db)) == {"truncated"}


@pytest.mark.slow
def test_acknowledged_loss_is_not_logged_again(db):
    with closing(open_appender(locate_store(db))) as appender:
        appender.commit_request(AppendThought(colibri.NewThought("plan", "t1", "a1", "signed")))
        assert Maintenance().run(appender)
        run_cli("checkpoint", "--db", db)
        truncate_log(db, 1)
        run_cli("acknowledge", "--reason", "restored", "--db", db)
        assert not Maintenance().run(appender)
    assert run_cli_json("verify", "--db", db)["valid"]


def test_new_log_ignores_the_commits_of_an_older_log(sqlite_db, tmp_path):
    with closing(open_appender(locate_store(sqlite_db))) as old:
        old.commit_request(AppendThought(colibri.NewThought("plan", "t1", "a1", "old")))
    with closing(open_appender(locate_store(tmp_path / "new.db"))) as new:
        new.conn.unsigned_commits.update(old.conn.unsigned_commits)
        assert not Maintenance().run(new)
        assert new.reader.size == 1
