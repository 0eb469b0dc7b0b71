import os
import shutil
import subprocess
import sys

import msgspec
import pytest

from colibri.core import tree
from colibri.core.findings import Report
from colibri.core.notes import VerifierKey, open_checkpoint
from tests.support.processes import ROOT, run_cli, run_cli_json
from tests.support.stores import copy_store, execute_tampering, make_store


def get_finding_kinds(db, *options):
    report = run_cli_json("verify", "--db", db, *options, expect=1)
    assert report["valid"] is False
    return {finding["kind"] for finding in report["findings"]}


def get_anchor_directory(db):
    return db.with_name(f"{db.name}.anchor")


@pytest.mark.slow
async def test_verify_accepts_intact_store_and_rejects_unknown_task(db):
    await make_store(db, 6, tasks=("t1", "t2"))
    assert run_cli("verify", "--db", db).stdout.startswith("Valid: 7 events, with 6 thoughts.\n")
    assert run_cli_json("verify", "--task", "t2", "--db", db)["record_count"] == 3
    result = run_cli("verify", "--task", "t3", "--db", db, expect=2)
    assert result.stdout == ""
    assert "'t3'" in result.stderr


@pytest.mark.parametrize(
    ("sql", "kind"),
    [
        ("DELETE FROM events WHERE seq = 6", "truncated"),
        ("""DELETE FROM events WHERE entry LIKE '%"task_id":"t1"%'""", "missing"),
        ("""UPDATE events SET entry = replace(entry, '"a1"', '"a9"') WHERE seq = 2""", "altered"),
    ],
    ids=["last record", "whole task", "agent"],
)
async def test_verify_reports_kind_of_tampering(db, sql, kind):
    await make_store(db, 6, tasks=("t1", "t2"))
    execute_tampering(db, sql)
    output = run_cli("verify", "--db", db, expect=1).stdout
    assert output.startswith("INVALID")
    assert f"\n{kind}" in output
    assert kind in get_finding_kinds(db, "--task", "t1" if kind == "missing" else "t2")


@pytest.mark.slow
async def test_rollback_fails_until_acknowledged_then_appears_as_notice(db, tmp_path):
    await make_store(db, 3)
    older = copy_store(db, tmp_path / "older" / db.name)
    await make_store(db, 3)
    shutil.copy(older, db)
    assert get_finding_kinds(db) == {"truncated"}
    assert "degraded" in run_cli("status", "--db", db).stdout
    assert len(run_cli("checkpoint", "--db", db, expect=2).stderr.splitlines()) == 1
    run_cli("acknowledge", "--reason", "Restored Monday's backup", "--db", db)
    output = run_cli("verify", "--db", db).stdout
    assert "A loss (truncated) was acknowledged" in output
    assert "Restored Monday's backup" in output


@pytest.mark.slow
async def test_saved_checkpoint_replaces_deleted_anchor(db, tmp_path):
    await make_store(db, 3)
    note = run_cli("checkpoint", "--db", db, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    key, as_json = note.stderr.split()[-1], run_cli("checkpoint", "--json", "--db", db).stdout
    shutil.rmtree(get_anchor_directory(db))
    assert get_finding_kinds(db) == {"unanchored"}
    saved = tmp_path / "saved"
    for text in (note.stdout.replace("\n", " \n  "), as_json):
        saved.write_text(f"\n{text}\n", encoding="utf-8-sig", newline="\r\n")
        assert run_cli_json("verify", "--db", db, "--checkpoint", saved, "--key", key)["valid"]
    for data, expected_message in [
        (b"", "malformed"),
        (b'{"a":' * 9999, "checkpoint --json"),
        (b"{}", "checkpoint --json"),
        (b"\xff\xfe", "UTF-8"),
    ]:
        saved.write_bytes(data)
        assert (
            expected_message
            in run_cli("verify", "--db", db, "--checkpoint", saved, expect=2).stderr
        )
    (logged, *_) = run_cli_json("acknowledge", "--reason", "lost", "--new-key", "--db", db)[
        "logged"
    ]
    assert logged["cause"] == "unanchored"


@pytest.mark.slow
async def test_trusted_key_detects_replaced_store_and_anchor(db, tmp_path):
    await make_store(db, 3)
    signed = run_cli_json("checkpoint", "--db", db)
    await make_store(forged := tmp_path / "forged.db", 3)
    trust = ("--checkpoint", "-", "--key", signed["verifier_key"])
    run_cli("verify", "--db", db, *trust, input=signed["checkpoint"])
    run_cli("verify", "--db", forged, *trust, input=signed["checkpoint"], expect=1)


@pytest.mark.slow
async def test_inclusion_proof_verifies_against_checkpoint(db):
    await make_store(db, 9)
    proof = run_cli_json("prove", 4, "--db", db)
    head = open_checkpoint(proof["checkpoint"], [VerifierKey.parse(proof["verifier_key"])])
    path = [bytes.fromhex(sibling) for sibling in proof["proof"]]
    tree.check_inclusion(tree.hash_leaf(proof["entry"].encode()), 4, head.size, path, head.root)
    output = run_cli("prove", 4, "--db", db).stdout
    assert all(part in output for part in (proof["entry"], *proof["proof"], proof["checkpoint"]))
    assert run_cli_json("checkpoint", "--since-size", 3, "--db", db)["consistency_proof"]


@pytest.mark.slow
async def test_replay_detects_and_repairs_modified_projection(db):
    await make_store(db, 6, tasks=("t1", "t2"))
    execute_tampering(db, "UPDATE chain_heads SET count = 99")
    assert "projection drift" in run_cli("replay", "--check", "--db", db, expect=1).stdout
    script = [sys.executable, ROOT / "scripts" / "replay.py", "--db", db]
    assert subprocess.check_output(script, text=True) == "Rebuilt the projections from 7 events.\n"
    assert run_cli_json("replay", "--check", "--db", db)["valid"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("replacement", "expected_message"),
    [(None, "is missing"), (b"", "is empty"), (b"x" * 4096, "is no longer a Colibri store")],
    ids=["deleted", "emptied", "overwritten"],
)
async def test_missing_database_with_anchor_is_a_finding(db, replacement, expected_message):
    await make_store(db, 3)
    db.unlink() if replacement is None else db.write_bytes(replacement)
    report = run_cli_json("verify", "--db", db, expect=1)
    assert msgspec.convert(report, Report).valid is False
    assert expected_message in report["findings"][0]["message"]
    assert "4 events" in str(report)
    assert expected_message in " ".join(run_cli("status", "--db", db, expect=2).stderr.split())
    assert expected_message in run_cli_json("doctor", "--db", db, expect=2)["checks"][0]["detail"]
    assert (db.read_bytes() if db.exists() else None) == replacement
    shutil.rmtree(get_anchor_directory(db))
    assert "4 events" not in run_cli("verify", "--db", db, expect=2).stderr


async def test_task_with_only_actions_verifies(db, log):
    await log.start_session("work", session_id="s", task_id="t")
    await log.record_action(session_id="s", agent_id="a", tool="ls")
    assert run_cli("verify", "--task", "t", "--db", db).stdout.startswith("Valid: task 't'")


@pytest.mark.slow
async def test_checkpoint_is_saved_as_utf8_and_utf16_is_named(log, db, tmp_path):
    saved = tmp_path / "saved.txt"
    assert run_cli("checkpoint", "-o", saved, "--db", db).stdout == ""
    run_cli("verify", "--checkpoint", saved, "--db", db)
    saved.write_text(saved.read_text("utf-8"), "utf-16")
    assert "UTF-16" in run_cli("verify", "--checkpoint", saved, "--db", db, expect=2).stderr
    assert "part of the store" in run_cli("checkpoint", "-o", db, "--db", db, expect=2).stderr
