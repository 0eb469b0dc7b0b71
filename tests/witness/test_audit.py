"""What an auditor establishes with a bundle or a proof, the log's key and a witness's key."""

import base64
import json

import msgspec
import pytest

import colibri
from colibri.append.batch import AppendEvents
from colibri.core.entries import Cosignature
from colibri.witness.service import Witness
from tests.support.bundles import get_verifier_key, read_bundle_entries
from tests.support.stores import record_thought
from tests.support.witnesses import DAY_SECONDS, run_endpoint, run_witness, shift_clock


async def audit_log(log, witness, tasks=(), **options):
    file = witness.directory.with_name("bundle.jsonl")
    await log.export(file, tasks=tasks)
    key = await get_verifier_key(log)
    return await colibri.verify_bundle(file, key=key, witnesses=[witness.key], **options)


def list_kinds(report):
    return [finding.kind for finding in report.findings]


async def test_an_honest_bundle_is_witnessed_whole_and_bounds_each_record(log, witness):
    for days in (1, 2):
        with shift_clock(days * DAY_SECONDS):
            await record_thought(log)
            await log.sync_witnesses()
    with shift_clock(3 * DAY_SECONDS):
        last = await record_thought(log)
    with shift_clock(3 * DAY_SECONDS + 60):
        report = await audit_log(log, witness)
    assert report.findings == []
    assert report.witnessed_size == report.size == 6
    assert [(i.first_seq, i.last_seq) for i in report.intervals] == [(0, 1), (3, 3), (5, 5)]
    first, second, third = report.intervals
    assert first.not_before is None
    assert first.not_after == second.not_before
    assert second.not_after == third.not_before
    assert third.not_before < last.timestamp < third.not_after == report.witnessed_at


async def test_no_witness_is_trusted_unless_it_is_an_argument(log, witness, tmp_path):
    await log.sync_witnesses()
    await log.export(file := tmp_path / "bundle.jsonl")
    key = await get_verifier_key(log)
    assert (await colibri.verify_bundle(file, key=key)).witnessed_size is None
    assert (await log.verify()).witnessed_size is None
    other_key = str(Witness(tmp_path / "other", [key], witness.witness.key.name).key)
    for report in (
        await colibri.verify_bundle(file, key=key, witnesses=[witness.key, other_key]),
        await log.verify(witnesses=[other_key]),
    ):
        assert list_kinds(report) == ["unwitnessed"]
        assert report.witnessed_size == 0


async def test_a_backdated_record_is_a_finding(log, witness):
    await log.sync_witnesses()
    with shift_clock(-30 * DAY_SECONDS):
        record = await record_thought(log)
    await record_thought(log, task_id="t2")
    await log.sync_witnesses()
    for report in (
        await audit_log(log, witness),
        await audit_log(log, witness, tasks=["t1"]),
        await log.verify(witnesses=[witness.key]),
        await log.verify("t1", witnesses=[witness.key]),
    ):
        assert [(f.kind, f.id) for f in report.findings] == [("misdated", record.id)]
    assert (await log.verify("t2", witnesses=[witness.key])).valid


async def test_a_postdated_record_is_a_finding(log, witness):
    with shift_clock(DAY_SECONDS):
        await record_thought(log)
    report = await audit_log(log, witness)
    assert [(finding.kind, finding.seq) for finding in report.findings] == [("misdated", 1)]


async def test_backdating_without_a_lower_bound_shows_as_a_delay(log, witness):
    with shift_clock(-30 * DAY_SECONDS):
        await record_thought(log)
    assert (await audit_log(log, witness)).witness_delay_seconds >= 30 * DAY_SECONDS - 1
    report = await audit_log(log, witness, max_delay="1d")
    assert [(finding.kind, finding.seq) for finding in report.findings] == [("unwitnessed", 1)]


async def test_an_outage_an_import_a_late_delivery_and_skew_are_no_findings(log, witness, tmp_path):
    await log.sync_witnesses()
    with shift_clock(-120):
        await record_thought(log)
    with shift_clock(9 * DAY_SECONDS):
        await log.sync_witnesses()  # this checkpoint is nine days old
        await log.start_session("late", session_id="s1")
        occurred_at = "2020-01-01T00:00:00Z"
        await log.record_action(session_id="s1", agent_id="a", tool="t", occurred_at=occurred_at)
        thought = {"type": "plan", "task_id": "t9", "agent_id": "a", "content": "old"}
        (file := tmp_path / "old.jsonl").write_text(json.dumps(thought))
        await log.import_records(file)
        assert (await audit_log(log, witness)).findings == []


async def test_a_selection_carries_only_the_cosignatures_that_bound_it(log, witness, tmp_path):
    for day, task_id in enumerate(["t2", "t2", "t2", "t1", "t2", "t2", "t2"]):
        with shift_clock(day * DAY_SECONDS):
            await record_thought(log, task_id=task_id)
            await log.sync_witnesses()
    with shift_clock(7 * DAY_SECONDS):
        whole, selection = await audit_log(log, witness), await audit_log(log, witness, ["t1"])
    assert selection.valid
    assert selection.intervals[-1] == next(i for i in whole.intervals if i.first_seq == 7)
    entries = read_bundle_entries(tmp_path / "bundle.jsonl")
    assert [entry["seq"] for entry in entries if entry["kind"] == "cosignature"] == [2, 6, 8, 14]


async def test_a_proof_carries_its_first_cosignature(log, witness, tmp_path):
    async def check_proof(record):
        file, key = tmp_path / "proof.json", await get_verifier_key(log)
        file.write_bytes(msgspec.json.encode(await log.prove(record.id)))
        return await colibri.verify_bundle(file, key=key, witnesses=[witness.key])

    witnessed = await record_thought(log)
    await log.sync_witnesses()
    later = await record_thought(log)
    report = await check_proof(witnessed)
    assert (report.valid, report.witnessed_size) == (True, 2)
    assert list_kinds(await check_proof(later)) == ["unwitnessed"]
    report = await log.verify(witnesses=[witness.key])
    assert (report.valid, report.witnessed_size, report.unwitnessed_count) == (True, 2, 1)


async def test_cosignatures_survive_a_backup_a_bundle_import_and_a_new_key(log, witness, tmp_path):
    await record_thought(log)
    await log.sync_witnesses()
    old_key, backup = await get_verifier_key(log), await log.backup(tmp_path / "backup")
    await log.export(file := tmp_path / "all.jsonl")
    await colibri.import_bundle(file, tmp_path / "imported.db", key=old_key)
    for path, witness_count in (backup.path, 1), (tmp_path / "imported.db", 0):
        async with colibri.open_log(path, read_only=True) as copy:
            assert (await copy.verify(witnesses=[witness.key])).witnessed_size == 2
            assert len(await copy.list_witnesses()) == witness_count
    new_key = (await log.acknowledge("routine", new_key=True)).verifier_key
    assert new_key in (await log.sync_witnesses()).witnesses[0].error
    assert (await log.verify(witnesses=[witness.key])).witnessed_size == 2
    witness.witness = Witness(witness.directory, [old_key, new_key])
    assert (await log.sync_witnesses()).failed_count == 0
    assert (await audit_log(log, witness)).valid
    assert not (witness.directory / "evidence").exists()


@pytest.fixture
async def rolled_back(tmp_path):
    """Yield a store's copy, with its keys, that lacks two witnessed records; and the witness."""
    async with colibri.open_log(tmp_path / "live" / "trail.db") as log:
        with run_witness(tmp_path / "witness", await get_verifier_key(log)) as witness:
            await log.add_witness(witness.url, key=witness.key)
            await record_thought(log)
            await log.sync_witnesses()
            backup = await log.backup(tmp_path / "copy", with_key=True)
            await record_thought(log, "approve")
            await record_thought(log, "deploy")
            await log.sync_witnesses()
            await log.export(tmp_path / "live.jsonl")
            async with colibri.open_log(backup.path) as copy:
                yield copy, witness


@pytest.mark.parametrize(("count", "kind"), [(1, "truncated"), (3, "forked"), (6, "forked")])
async def test_a_fork_is_caught_by_the_auditor_and_by_the_operator(rolled_back, count, kind):
    copy, witness = rolled_back
    for _ in range(count):
        await record_thought(copy, "reject")
    report = await audit_log(copy, witness)
    assert (list_kinds(report), report.witnessed_size) == (["unwitnessed"], 2)
    result = await copy.sync_witnesses()
    assert list_kinds(result) == [kind]
    assert (await copy.verify()).findings == result.findings
    assert (await copy.health()).problems == [result.findings[0].message]
    (evidence,) = (witness.directory / "evidence").rglob("*.json")
    assert json.loads(evidence.read_text())["submitted"] == (await copy.checkpoint()).checkpoint


async def test_a_rewrite_that_reuses_a_cosignature_is_caught(rolled_back, tmp_path):
    copy, witness = rolled_back
    await record_thought(copy, "reject")
    await record_thought(copy, "deploy")
    entry = read_bundle_entries(tmp_path / "live.jsonl")[-1]

    def make_entry(**fields):
        return Cosignature(cosigner=entry["cosigner"], checkpoint=entry["checkpoint"], **fields)

    await copy.runtime.writer.submit_request(AppendEvents((make_entry, None)))
    assert "forked" in list_kinds(await audit_log(copy, witness))
    assert "forked" in list_kinds(await copy.verify(witnesses=[witness.key]))


async def test_a_rollback_is_caught_whatever_the_clock_of_the_export(rolled_back):
    copy, witness = rolled_back
    await copy.remove_witness(witness.url)
    with shift_clock(DAY_SECONDS):
        (finding,) = (await audit_log(copy, witness)).findings
    assert "rolled back" in finding.message
    with shift_clock(60):
        request_time = (await record_thought(copy, task_id="t2")).timestamp
    (finding,) = (await audit_log(copy, witness, ["t1"], witnessed_since=request_time)).findings
    assert "rolled back" in finding.message


async def test_a_loss_is_witnessed_only_after_the_witness_lists_the_new_origin(rolled_back):
    copy, witness = rolled_back
    old_key = await get_verifier_key(copy)
    assert not (await copy.sync_witnesses()).valid
    new_key = (await copy.acknowledge("restored a backup")).verifier_key
    assert (await copy.verify(witnesses=[witness.key])).witnessed_size == 2
    for _ in range(2):  # first shorter than the witnessed history, then longer
        result = await copy.sync_witnesses()
        assert result.valid
        assert new_key in result.witnesses[0].error
        assert not (await audit_log(copy, witness)).valid
        await record_thought(copy)
        await record_thought(copy)
    witness.witness = Witness(witness.directory, [old_key, new_key])
    report = await audit_log(copy, witness)
    assert report.valid
    assert [notice.kind for notice in report.notices] == ["loss", "key"]


async def test_a_timestamp_is_stored_and_openssl_accepts_it(log, authority, tmp_path):
    with run_endpoint(authority.respond) as endpoint:
        await log.add_witness(endpoint.url, tsa_root=authority.root)
        await record_thought(log)
        assert (await log.sync_witnesses()).witnesses[0].witnessed_size == 2
        with shift_clock(-DAY_SECONDS):
            backdated = await record_thought(log)
        await log.export(file := tmp_path / "bundle.jsonl")
    key = await get_verifier_key(log)
    report = await colibri.verify_bundle(file, key=key, tsa_roots=[authority.root])
    assert report.witnessed_size == 4
    assert [(f.kind, f.id) for f in report.findings] == [("misdated", backdated.id)]
    entry = read_bundle_entries(file)[2]
    (tmp_path / "note").write_bytes(entry["checkpoint"].encode())
    arguments = f"ts -verify -CAfile root.pem -data {tmp_path / 'note'} -in /dev/stdin"
    assert b"Verification: OK" in authority.run_openssl(arguments, base64.b64decode(entry["token"]))
