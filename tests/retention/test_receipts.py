import json

import msgspec
import pytest

import colibri
from tests.support.stores import append_thoughts, record_thought


async def record_action(log, session_id="s", **fields):
    return await log.record_action(session_id=session_id, agent_id="a", tool="Bash", **fields)


async def test_other_letter_case_is_counted_and_erased_with_ignore_case(log):
    await log.start_session("mail", session_id="s")
    for text in ("éva@example.com", "Éva@Example.com", "eva"):
        await record_thought(log, text)
    await record_action(log, output=json.dumps({"to": "ÉVA@example.com"}))
    for dry_run in (True, False):
        receipt = await log.erase(matching="éva@example.com", reason="asked", dry_run=dry_run)
        assert (receipt.erased_count, receipt.other_case_count) == (1, 2)
        assert "--ignore-case" in receipt.warnings[0]
    with pytest.raises(colibri.InvalidParams, match="reason"):
        await log.erase(matching="éva@", ignore_case=True, reason="ÉVA@ asked")
    receipt = await log.erase(matching="éva@example.com", ignore_case=True, reason="asked")
    assert (receipt.erased_count, receipt.other_case_count, receipt.warnings) == (2, 0, [])
    with pytest.raises(colibri.InvalidParams, match="ignore_case"):
        await log.erase(task_id="t1", ignore_case=True, dry_run=True)


async def test_receipt_lists_paired_actions(log):
    await log.start_session("work", session_id="s")
    start = await record_action(log, call_id="c", status="started", input="x")
    end = await record_action(log, call_id="c", input="x", output="needle")
    early = await record_action(log, call_id="c", status="started", input="y")
    await log.merkle_finalize("s")
    await log.start_session("more", session_id="s2", continues="s")
    late = await record_action(log, "s2", call_id="c", input="y")
    for target, expected in [
        ({"ids": start.id}, [end]),
        ({"matching": "needle"}, [start]),
        ({"ids": [start.id, end.id]}, []),
        ({"session_id": "s"}, []),
        ({"session_id": "s2"}, [early]),
        ({"ids": late.id}, [early]),
    ]:
        assert (await log.erase(**target, dry_run=True)).other_halves == [a.id for a in expected]
    assert end.id in (await log.erase(start.id, reason="asked")).warnings[0]
    assert (await log.erase(end.id, reason="asked")).warnings == []


@pytest.mark.slow
async def test_saved_receipt_with_modified_claims_fails_verification(log, tmp_path):
    ids = [record.id for record in await append_thoughts(log, 6)]
    key = (await log.checkpoint()).verifier_key

    async def verify_receipt(receipt, **changes):
        (file := tmp_path / "receipt.json").write_text(
            json.dumps({**msgspec.to_builtins(receipt), **changes})
        )
        return await colibri.verify_bundle(file, key=key)

    assert not (await verify_receipt(await log.erase(ids[0], dry_run=True))).valid
    await log.erase(ids[0], reason="asked")
    receipt = await log.erase([ids[0], ids[2], ids[4]], reason="asked")
    report = await verify_receipt(receipt)
    assert (report.valid, report.kind, report.erased_count) == (True, "receipt", 3)
    proofs, other = msgspec.to_builtins(receipt.proofs), await log.prove(ids[1])
    forged = {**proofs[0], "entry": proofs[0]["entry"].replace('"count":1', '"count":2')}
    for changes in [
        {"erased_count": 3},
        {"already_erased_count": 2},
        {"ids": [ids[2], ids[5]]},
        {"events": receipt.events[1:]},
        {"events": receipt.events[1:], "proofs": proofs[1:]},
        {"events": [other.index], "proofs": [msgspec.to_builtins(other)]},
        {"proofs": [forged, *proofs[1:]]},
        {"proofs": []},
        {"dry_run": True},
        {"also": "the backups"},
    ]:
        assert not (await verify_receipt(receipt, **changes)).valid, changes
    repeat = await log.erase(ids[2], reason="asked")
    assert (await verify_receipt(repeat)).valid
    assert not (await verify_receipt(repeat, already_erased_count=2)).valid
