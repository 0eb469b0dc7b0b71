import asyncio
import shutil

import pytest

from tests.support.processes import run_cli, run_cli_json
from tests.support.stores import make_store


@pytest.fixture
def records(db, monkeypatch):
    monkeypatch.setenv("COLIBRI_DB", str(db))
    monkeypatch.setenv("COLIBRI_HOT_BOUND", "2")
    monkeypatch.setenv("COLIBRI_WARM_BOUND", "5")
    return asyncio.run(make_store(db, 20, ("t1", "t2")))


@pytest.mark.slow
def test_retain_erases_only_with_discard_and_yes(records):
    assert "nothing was changed" in run_cli("retain", "--dry-run").stdout
    report = run_cli_json("retain")
    assert (report["compressed_count"], report["archived_count"]) == (6, 10)
    assert "--yes" in run_cli("retain", "--discard", "--min-age", "0s", expect=2).stderr
    assert run_cli_json("retain", "--discard", "--yes")["discarded_count"] == 0
    assert "10 records" in run_cli("retain", "--discard", "--min-age", "0s", "--yes").stdout
    assert run_cli_json("verify")["erased_count"] == 10


@pytest.mark.slow
def test_ambiguous_age_unit_is_rejected(records):
    for option in "--older-than", "--min-age":
        assert "180d" in run_cli("retain", "--discard", option, "6m", "--yes", expect=2).stderr
    assert "none newer than" in run_cli("retain", "--discard", "--dry-run").stdout


def test_repeated_single_value_option_is_rejected(records):
    for command in ["verify"], ["hold", "--reason", "x"], ["erase", "--reason", "x", "--yes"]:
        assert "one value" in run_cli(*command, "--task", "t1", "--task=t2", expect=2).stderr
    assert run_cli_json("verify")["event_count"] == 21


@pytest.mark.slow
def test_erase_requires_reason_confirmation_and_no_hold(records):
    assert "--reason" in run_cli("erase", "1", "--yes", expect=2).stderr
    assert "--yes" in run_cli("erase", "1", "--reason", "asked", expect=2).stderr
    assert records[0].id in run_cli("erase", "1", "--dry-run").stdout
    run_cli("hold", "--task", "t1", "--reason", "audit \x1b]0;title")
    assert "audit \\x1b]0;title" in run_cli("hold", "--list").stdout
    assert "hold" in run_cli("erase", "1", "--reason", "asked", "--yes", expect=2).stderr
    assert run_cli_json("release", "--task", "t1", "--reason", "closed")["kind"] == "release"
    receipt = run_cli_json("erase", "1", records[1].id, "--reason", "asked", "--yes")
    assert receipt["ids"] == [records[0].id, records[1].id]
    assert [proof["index"] for proof in receipt["proofs"]] == receipt["events"] == [23]


def test_retain_never_creates_a_store(db):
    assert "no store" in run_cli("retain", "--db", db, expect=2).stderr
    assert not db.exists()


@pytest.mark.slow
def test_erasure_receipt_verifies_without_store(records, tmp_path):
    result = run_cli(
        "erase", "--matching", records[3].content.upper(), "--reason", "asked", "--yes"
    )
    assert "Nothing was erased" in result.stdout
    assert "--ignore-case" in result.stderr
    options = ["--ignore-case", "--reason", "asked", "--yes", "--json"]
    saved = tmp_path / "receipt.json"
    saved.write_text(run_cli("erase", "--matching", records[3].content.upper(), *options).stdout)
    checked = run_cli(
        "verify-bundle", saved, "--key", run_cli_json("checkpoint")["verifier_key"]
    ).stdout
    assert "Valid receipt" in checked
    assert "the erasure of 1 record," in checked


def test_missing_archive_findings_are_grouped(records, db):
    run_cli("retain")
    shutil.rmtree(f"{db}.archive")
    text = " ".join(run_cli("verify", expect=1).stdout.split())
    assert text.count("is in the archive") == 1
    assert "The same applies to 9 more, from event 2 to event 10." in text
