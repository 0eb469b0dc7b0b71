import shutil

import pytest

import colibri
from colibri.core import tree
from colibri.core.notes import SigningKey, VerifierKey, open_checkpoint, sign_checkpoint
from colibri.store.location import locate_store
from tests.support.stores import (
    append_thoughts,
    copy_store,
    get_finding_kinds,
    make_store,
    record_thought,
    verify_store,
)


@pytest.fixture
def anchor_dir(db):
    return locate_store(db).anchor_dir


def open_tree_head(signed):
    return open_checkpoint(signed.checkpoint, [VerifierKey.parse(signed.verifier_key)])


async def create_checkpoint(db):
    async with colibri.open_log(db) as log:
        return await log.checkpoint()


async def verify_against(db, signed):
    return await verify_store(db, checkpoint=signed.checkpoint, key=signed.verifier_key)


async def test_proofs_and_checkpoints_verify_with_the_public_key_alone(log):
    records = await append_thoughts(log, 20)
    old = await log.checkpoint()
    records += await append_thoughts(log, 13)
    for record in records:
        proof = await log.prove(record.id)
        head, path = open_tree_head(proof), [bytes.fromhex(digest) for digest in proof.proof]
        leaf = tree.hash_leaf(proof.entry.encode())
        tree.check_inclusion(leaf, proof.index, head.size, path, head.root)
        assert record.hash in proof.entry
        assert head.size == 34
    new = await log.checkpoint(since_size=old.size)
    path = [bytes.fromhex(digest) for digest in new.consistency_proof]
    tree.check_consistency(
        old.size, open_tree_head(old).root, new.size, open_tree_head(new).root, path
    )
    assert (await log.checkpoint(since_size=0)).consistency_proof == []
    with pytest.raises(colibri.InvalidParams, match="rolled back"):
        await log.checkpoint(since_size=35)


@pytest.mark.sqlite
async def test_rollback_blocks_signing_until_acknowledged(db, anchor_dir, tmp_path):
    await make_store(db, 3)
    shutil.copy(db, tmp_path / "older")
    await make_store(db, 3)
    lost = await create_checkpoint(db)
    shutil.copy(tmp_path / "older", db)
    assert (
        get_finding_kinds(await verify_store(db))
        == get_finding_kinds(await verify_store(db, "t1"))
        == {"truncated"}
    )
    async with colibri.open_log(db) as log:
        record = (await append_thoughts(log, 5, seed=1))[0]
        for call in (log.checkpoint(), log.prove(record.id)):
            with pytest.raises(colibri.NotAnchored, match="acknowledge"):
                await call
        assert (await log.health()).status == "degraded"
    assert (anchor_dir / "checkpoint").read_text(encoding="utf-8") == lost.checkpoint
    assert get_finding_kinds(await verify_store(db)) == {"forked"}

    async with colibri.open_log(db) as log:
        await log.acknowledge("restored last night's backup")
        await record_thought(log)
    for report in (await verify_store(db), await verify_store(db, "t1")):
        assert report.valid
        assert report.anchored_size == report.event_count
        notice, origin_change = report.notices
        assert origin_change.kind == "key"
        assert (notice.kind, notice.cause, notice.lost_size) == ("loss", "forked", 7)
        assert notice.reason == "restored last night's backup"
    assert get_finding_kinds(await verify_against(db, lost)) == {"forked"}


@pytest.mark.sqlite
async def test_missing_anchor_requires_a_supplied_checkpoint_or_a_new_key(db, anchor_dir):
    await make_store(db, 3)
    saved = await create_checkpoint(db)
    shutil.rmtree(anchor_dir)
    async with colibri.open_log(db) as log:
        await record_thought(log)
        assert get_finding_kinds(await log.verify()) == {"unanchored"}
        with pytest.raises(colibri.NotAnchored, match="--new-key"):
            await log.acknowledge("the disk died")
    assert not anchor_dir.exists()
    report = await verify_against(db, saved)
    assert (report.valid, report.anchored_size, report.event_count) == (True, 4, 5)

    async with colibri.open_log(db) as log:
        acknowledgement = await log.acknowledge("the disk died", new_key=True)
    report = await verify_store(db)
    assert report.valid
    assert [notice.kind for notice in report.notices] == ["loss", "key"]
    assert report.verifier_key == acknowledgement.verifier_key != saved.verifier_key
    assert (await verify_against(db, saved)).anchored_size == 4  # the old key signed nothing later
    assert get_finding_kinds(await verify_store(db, key=saved.verifier_key)) == {"bad_signature"}


async def test_missing_key_is_reported_once_events_are_unsigned(db, anchor_dir):
    await make_store(db, 3)
    (anchor_dir / "key").unlink()
    assert (await verify_store(db)).valid
    await make_store(db, 1)
    assert get_finding_kinds(await verify_store(db)) == {"unanchored"}


async def test_rotated_key_cannot_sign_later_checkpoints(db, anchor_dir):
    async with colibri.open_log(db) as log:
        leaked = SigningKey.parse((anchor_dir / "key").read_text().strip())
        with pytest.raises(colibri.Conflict, match="no loss"):
            await log.acknowledge("nothing happened")
        acknowledgement = await log.acknowledge("it leaked", new_key=True)
        assert [notice.kind for notice in acknowledgement.logged] == ["key"]
    assert leaked.format_private_key() not in "".join(
        path.read_text("utf-8") for path in anchor_dir.iterdir()
    )
    forged = sign_checkpoint(acknowledgement.size, open_tree_head(acknowledgement).root, leaked)
    assert get_finding_kinds(
        await verify_store(db, checkpoint=forged, key=str(leaked.verifier))
    ) == {"bad_signature"}


@pytest.mark.sqlite
async def test_recreated_database_does_not_overwrite_the_anchor(db, anchor_dir):
    await make_store(db, 3)
    key = (anchor_dir / "key").read_text()
    db.unlink()
    await make_store(db, 9)
    assert get_finding_kinds(await verify_store(db)) == {"forked"}
    async with colibri.open_log(db) as log:
        await log.acknowledge("starting over", new_key=True)
    assert (await verify_store(db)).valid
    assert [path.read_text() for path in anchor_dir.glob("key.replaced-*")] == [key]


@pytest.mark.sqlite
async def test_external_checkpoint_detects_a_rewritten_database_and_anchor(db, tmp_path):
    await make_store(db, 3)
    fork = copy_store(db, tmp_path / "fork" / "trail.db")
    await make_store(db, 3)
    saved = await create_checkpoint(db)
    await make_store(fork, 5)
    await make_store(other := tmp_path / "other.db", 9)
    for forged in (fork, other):
        assert (await verify_store(forged)).valid
        assert get_finding_kinds(await verify_against(forged, saved)) == {"forked"}
    assert (
        await verify_store(db, checkpoint="\ufeff" + saved.checkpoint.replace("\n", "\r\n"))
    ).valid
    with pytest.raises(colibri.InvalidParams, match="malformed"):
        await verify_store(db, checkpoint="hello")


@pytest.mark.parametrize("change", [lambda text: text.replace("\n4\n", "\n3\n"), lambda text: ""])
async def test_modified_checkpoint_is_reported_as_bad_signature(db, anchor_dir, change):
    await make_store(db, 3)
    file = anchor_dir / "checkpoint"
    file.write_text(change(file.read_text(encoding="utf-8")), encoding="utf-8")
    await make_store(db, 1)
    assert get_finding_kinds(await verify_store(db)) == {"bad_signature"}


@pytest.mark.sqlite
async def test_anchor_directory_is_configurable(db, anchor_dir, tmp_path, monkeypatch):
    monkeypatch.setenv("COLIBRI_ANCHOR_DIR", str(tmp_path / "vault"))
    await make_store(db, 1)
    assert (await verify_store(db)).valid
    assert not anchor_dir.exists()
    monkeypatch.delenv("COLIBRI_ANCHOR_DIR")
    assert get_finding_kinds(await verify_store(db)) == {"unanchored"}


@pytest.mark.sqlite
async def test_current_key_accepts_a_checkpoint_signed_before_rotation(db, tmp_path):
    async with colibri.open_log(db) as log:
        await record_thought(log)
        old = await log.checkpoint()
        key = (await log.acknowledge("routine", new_key=True)).verifier_key
        report = await log.verify(checkpoint=old.checkpoint, key=key)
        assert report.valid
        assert report.anchored_size == 3
        unrelated_key = (await create_checkpoint(tmp_path / "other.db")).verifier_key
        assert get_finding_kinds(
            await log.verify(checkpoint=old.checkpoint, key=unrelated_key)
        ) == {"bad_signature"}
    async with colibri.open_log(db, read_only=True, anchor_dir=tmp_path / "none") as log:
        assert get_finding_kinds(await log.verify(checkpoint=old.checkpoint, key=key)) == {
            "bad_signature"
        }
