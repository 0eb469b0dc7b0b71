import shutil

import pytest

import colibri
from colibri.api.evidence import import_bundle, import_bundle_stream
from colibri.bundles.report import NotVerified
from colibri.store.location import locate_store
from tests.support.bundles import read_contents, record_work
from tests.support.processes import start_script
from tests.support.stores import (
    append_thoughts,
    get_finding_kinds,
    make_store,
    record_thought,
    verify_store,
)


@pytest.fixture
def new_db(tmp_path):
    return tmp_path / "new" / "trail.db"


@pytest.fixture
async def bundle(db, tmp_path):
    async with colibri.open_log(db, bounds=colibri.ZoneBounds(hot=2, warm=6)) as log:
        await record_work(log)
        records = await append_thoughts(log, 12, ["t3"])
        await record_thought(log, "once", idempotency_key="k")
        await log.retain()
        await log.erase([records[1].id], reason="asked")
        await log.hold(task_id="t1", reason="dispute")
        await log.acknowledge("routine", new_key=True)
        return await log.export(tmp_path / "all.jsonl")


@pytest.mark.parametrize("signing_key", ["old key", "new key"])
async def test_restore_reproduces_the_store_at_a_new_path(bundle, db, new_db, signing_key):
    result = await import_bundle(bundle.path, new_db, key=bundle.verifier_key)
    assert result.imported_count == bundle.size
    assert "--new-key" in result.message
    assert await read_contents(new_db) == await read_contents(db)
    report = await verify_store(new_db, checkpoint=bundle.checkpoint, key=bundle.verifier_key)
    assert (report.valid, report.event_count, report.erased_count) == (True, bundle.size, 1)
    rerun = await import_bundle(bundle.path, new_db, key=bundle.verifier_key)
    assert (rerun.imported_count, rerun.skipped_count) == (0, bundle.size)

    if signing_key == "old key":
        shutil.copy(locate_store(db).anchor_dir / "key", f"{new_db}.anchor/key")
    async with colibri.open_log(new_db, bounds=colibri.ZoneBounds(hot=2, warm=6)) as log:
        if signing_key == "new key":
            await log.acknowledge("moved", new_key=True)
        assert (await log.health()).problems == []
        assert (await record_thought(log, "once", idempotency_key="k")).seq < bundle.size
        assert [hit.content for hit in (await log.search("private")).records] == ["private"]
        await record_thought(log)
        await log.retain()
        assert (await log.checkpoint()).size == await log.size()
        assert (await log.verify()).valid
        assert (await log.replay(check=True)).valid


@pytest.mark.slow
async def test_content_erased_during_the_export_is_pending_purge(log, new_db, tmp_path):
    records = await append_thoughts(log, 4200)
    updates = log.export_stream(tmp_path / "all.jsonl")
    await anext(updates)
    await log.erase([records[0].id, records[-1].id], reason="meanwhile")
    bundle = [update async for update in updates][-1]
    await import_bundle(bundle.path, new_db, key=bundle.verifier_key)
    async with colibri.open_log(new_db) as copy:
        assert "erasure" in (await copy.health()).problems[0]


async def test_rejected_bundle_creates_no_files(bundle, log, new_db, tmp_path):
    file = tmp_path / "bad.jsonl"
    for scope in {"tasks": ["t1"]}, {"no_content": True}:
        await log.export(file, **scope)
        with pytest.raises(colibri.InvalidParams, match="omits events or content"):
            await import_bundle(file, new_db, key=bundle.verifier_key)
    with pytest.raises(colibri.InvalidParams, match="--key"):
        await log.import_records(file)
    file.write_bytes((tmp_path / "all.jsonl").read_bytes().replace(b"private", b"pirates"))
    with pytest.raises(NotVerified) as rejection:
        await import_bundle(file, new_db, key=bundle.verifier_key)
    assert "line 8" in [finding.place for finding in rejection.value.findings]
    assert not new_db.parent.exists()


async def test_existing_store_and_anchor_are_not_modified(bundle, new_db, tmp_path):
    await make_store(new_db, 2)
    for db in new_db, tmp_path / "elsewhere.db":
        with pytest.raises(colibri.Conflict):
            await import_bundle(
                bundle.path, db, key=bundle.verifier_key, anchor_dir=f"{new_db}.anchor"
            )
    with pytest.raises(colibri.Conflict, match="another store at"):
        await import_bundle(bundle.path, new_db, key=bundle.verifier_key, anchor_dir=tmp_path / "a")
    assert (await verify_store(new_db)).record_count == 2
    assert (await verify_store(new_db)).valid


async def test_newer_anchor_reports_the_restored_log_as_truncated(bundle, db, new_db):
    await make_store(db, 1)
    shutil.copytree(locate_store(db).anchor_dir, f"{new_db}.anchor")
    assert (
        "it was truncated"
        in (await import_bundle(bundle.path, new_db, key=bundle.verifier_key)).message
    )
    assert get_finding_kinds(await verify_store(new_db)) == {"truncated"}


async def test_bundle_modified_after_verification_is_rejected(bundle, new_db, tmp_path):
    updates, file = (
        import_bundle_stream(bundle.path, new_db, key=bundle.verifier_key),
        tmp_path / "all.jsonl",
    )
    await anext(updates)
    file.write_bytes(file.read_bytes().replace(b"private", b"pirates"))
    with pytest.raises(colibri.Conflict, match="changed"):
        [update async for update in updates]
    with pytest.raises(colibri.NotFound):
        await verify_store(new_db)


@pytest.mark.slow
async def test_killed_restore_leaves_no_store_and_a_rerun_completes(log, new_db, tmp_path):
    await append_thoughts(log, 4200)
    bundle = await log.export(tmp_path / "all.jsonl")
    source = """
        import sys
        from colibri.store.location import locate_store
        from colibri.bundles.restore import TrustRoot, restore_bundle
        store, trust_root = locate_store(sys.argv[2]), TrustRoot(sys.argv[3])
        for update in restore_bundle(sys.argv[1], store, trust_root):
            if update.done > update.total * 0.9:
                print("nearly", flush=True)
                sys.stdin.read()
    """
    with start_script(source, bundle.path, new_db, bundle.verifier_key) as child:
        assert child.stdout.readline() == "nearly\n"
    with pytest.raises(colibri.NotFound):
        await verify_store(new_db)
    assert (
        await import_bundle(bundle.path, new_db, key=bundle.verifier_key)
    ).imported_count == 4201
    assert (await verify_store(new_db)).valid
