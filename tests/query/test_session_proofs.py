import json
import shutil

import pytest

import colibri
from colibri.core import tree
from colibri.store.location import locate_store
from tests.support.stores import execute_tampering, get_finding_kinds, record_thought, verify_store


@pytest.fixture
async def members(db):
    """Return the five members of sealed session s1, after appending one later thought."""
    async with colibri.open_log(db) as log:
        async with log.session("work", session_id="s1", task_id="t1", agent_id="a1") as session:
            records = [
                await session.record_action(tool="Bash", output=f"out {i}") for i in range(4)
            ]
            records.append(await session.record_thought(type="reflection", content="done"))
        await record_thought(log)
    return records


async def audit_and_verify(db, member):
    async with colibri.open_log(db, read_only=True) as log:
        return await log.merkle_audit("s1"), await log.merkle_verify("s1", member.id)


async def test_valid_session_passes_every_query(members, log, unblocked):
    root = await log.merkle_root("s1")
    assert (root.action_count, root.thought_count) == (5, 1)
    for step, member in enumerate(members):
        proof = await log.merkle_proof("s1", member.id)
        assert (
            proof.action_hash == tree.hash_leaf((await log.prove(member.id)).entry.encode()).hex()
        )
        assert (proof.step_index, proof.proof_depth) == (step, 3)
        assert colibri.verify_proof(proof.action_hash, proof.proof_path, root.root_hash, 5)
        assert (await log.merkle_verify("s1", member.id)).valid
    diagnostics = (await log.merkle_diagnostics("s1")).diagnostics
    assert (diagnostics.tree_depth, diagnostics.estimated_hash_computations) == (4, 9)
    attested = await log.merkle_attest("s1")
    assert attested.attestation.merkle_root == json.loads(attested.seal.entry)["root_hash"]
    *progress, audit = [update async for update in log.merkle_audit_stream("s1")]
    assert (progress[0].done, progress[-1].done, progress[-1].total) == (0, *[await log.size()] * 2)
    assert (audit.integrity, audit.verified_count, audit.failed_count) == ("FULL", 5, 0)


async def test_unsealed_session_and_non_member_are_rejected(members, log):
    await log.start_session("open", session_id="s2")
    non_member = await record_thought(log, session_id="s2")
    for method in log.merkle_root, log.merkle_attest, log.merkle_audit, log.merkle_diagnostics:
        with pytest.raises(colibri.NotFinalized):
            await method("s2")
        with pytest.raises(colibri.NotFound):
            await method("nobody")
    for method in log.merkle_proof, log.merkle_verify:
        with pytest.raises(colibri.NotFound, match="not a member"):
            await method("s1", non_member.id)


@pytest.mark.parametrize(
    ("sql", "kind"),
    [
        ("UPDATE contents SET body = replace(body, 'out', 'OUT') WHERE seq = ?", "altered"),
        ("DELETE FROM contents WHERE seq = ?", "missing"),
        ("UPDATE events SET entry = replace(entry, '\"a1\"', '\"a2\"') WHERE seq = ?", "altered"),
    ],
)
async def test_only_modified_member_fails(members, db, sql, kind):
    execute_tampering(db, sql, [members[2].seq])
    audit, result = await audit_and_verify(db, members[2])
    assert (audit.integrity, audit.verified_count, audit.failed_count) == ("COMPROMISED", 4, 1)
    assert [(finding.id, finding.kind) for finding in audit.findings] == [(members[2].id, kind)]
    assert not result.valid
    assert (await audit_and_verify(db, members[1]))[1].valid


async def test_cached_tree_does_not_hide_modification(members, log, db):
    await log.merkle_proof("s1", members[0].id)
    execute_tampering(db, "UPDATE events SET entry = replace(entry, 'Bash', 'Read') WHERE seq = 2")
    assert not (await log.merkle_verify("s1", members[0].id)).valid
    with pytest.raises(colibri.DamagedStore):
        await log.merkle_proof("s1", members[0].id)


async def test_audit_reports_deleted_member(members, db):
    execute_tampering(db, "DELETE FROM events WHERE seq = ?", [members[2].seq])
    audit, _ = await audit_and_verify(db, members[0])
    assert (audit.integrity, audit.failed_count, get_finding_kinds(audit)) == (
        "COMPROMISED",
        1,
        get_finding_kinds(await verify_store(db)),
    )


async def test_audit_reports_modified_intent(members, db):
    execute_tampering(db, "UPDATE contents SET body = replace(body, 'work', 'play') WHERE seq = 1")
    audit, _ = await audit_and_verify(db, members[0])
    assert (audit.integrity, audit.failed_count) == ("COMPROMISED", 0)


@pytest.mark.parametrize("reseal", [False, True])
async def test_audit_reports_rehashed_rewrite(members, db, reseal):
    async with colibri.open_log(db, read_only=True) as log:
        entries = [event.entry.encode() async for event in log.follow(live=False)]
    entries[2] = entries[2].replace(b"Bash", b"Read")
    if reseal:
        root = colibri.build_merkle_tree(map(tree.hash_leaf, entries[2:7])).root
        entries[7] = entries[7].replace(json.loads(entries[7])["root_hash"].encode(), root.encode())
    for seq, (entry, hashes) in enumerate(
        zip(entries, tree.append_leaves([], 0, entries), strict=True)
    ):
        execute_tampering(
            db,
            "UPDATE events SET entry = ?, hashes = ? WHERE seq = ?",
            [entry.decode(), hashes, seq],
        )
    audit, result = await audit_and_verify(db, members[0])
    assert audit.integrity == "COMPROMISED"
    assert not result.valid
    assert (
        get_finding_kinds(audit)
        == get_finding_kinds(await verify_store(db))
        == {"forked"} | (set() if reseal else {"altered"})
    )


async def test_missing_anchor_is_reported_as_unanchored(members, db):
    shutil.rmtree(locate_store(db).anchor_dir)
    audit, result = await audit_and_verify(db, members[0])
    assert get_finding_kinds(audit) == get_finding_kinds(result) == {"unanchored"}


@pytest.mark.slow
async def test_audit_streams_multiple_chunks(log, db):
    await log.start_session("long", session_id="s1")
    thoughts = (colibri.NewThought("plan", "t1", "a1", str(i), "s1") for i in range(9000))
    records = await log.record_thoughts(thoughts)
    assert (await log.merkle_finalize("s1")).tree_depth == 15
    execute_tampering(db, "UPDATE contents SET body = 'x' WHERE seq IN (5, 8000)")
    *progress, audit = [update async for update in log.merkle_audit_stream("s1")]
    assert (audit.verified_count, audit.failed_count) == (8998, 2)
    assert [f.id for update in progress for f in update.findings] == [
        records[3].id,
        records[7998].id,
    ]
    assert len({update.done for update in progress}) > 2


async def test_seals_and_proofs_verify_in_every_content_state(db):
    async with colibri.open_log(db, bounds=colibri.ZoneBounds(hot=1, warm=3)) as log:
        async with log.session("work", session_id="s1", task_id="t1", agent_id="a1") as session:
            records = [await session.record_action(tool="Bash", output=i) for i in range(5)]
            records.append(await session.record_thought(type="reflection", content="done"))
        await log.retain()
        await log.erase([records[0].id], reason="asked")
        states = {(await log.get_record(member.id)).content_state for member in records}
        assert states == {"plain", "compressed", "archived", "erased"}
    for member in records:
        audit, result = await audit_and_verify(db, member)
        assert (audit.integrity, audit.verified_count, audit.erased_count) == ("FULL", 6, 1)
        assert result.valid
        assert result.root_hash == session.seal.root_hash
