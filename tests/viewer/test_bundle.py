"""`colibri view BUNDLE`."""

import re
import signal
import sys

import pytest

import colibri
from colibri.api.sample import SESSION, TASK
from tests.support.processes import run_cli
from tests.support.viewer import get_rows, get_state, get_text, run_view_command
from tests.support.witnesses import run_witness

LINKS = ["", "summary", "sessions", "tasks", "verification", "search?q=retry", "why?q=/a:1"]
LINKS += [f"session?id={SESSION}", f"task?id={TASK}"]


@pytest.fixture
def export_bundle(sample_copy, tmp_path, monkeypatch):
    """A function that exports a bundle, and returns the arguments with which to view it."""
    (tmp_path / "tmp").mkdir()

    def export(**scope):
        with colibri.open_log_sync(sample_copy) as log:
            key = log.export(tmp_path / "b.jsonl", **scope).verifier_key
        monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
        monkeypatch.setenv("COLIBRI_ANCHOR_DIR", str(tmp_path / "tmp" / "own-anchor"))
        return tmp_path / "b.jsonl", "--key", key

    return export


@pytest.mark.slow
@pytest.mark.parametrize("scope", [{}, {"sessions": [SESSION]}, {"tasks": [TASK]}], ids=str)
def test_valid_bundle_is_shown_and_removed_afterwards(export_bundle, find_seq, tmp_path, scope):
    with run_view_command(*(arguments := export_bundle(**scope))) as site:
        for link in LINKS:
            page = site.get(link)
            assert get_state(page) == "verified", link
            assert "Valid bundle" in page
            assert "Download report" not in page
        assert "found 2" in site.get(f"session?id={SESSION}")
        assert ("support-triage" in site.get("tasks")) == (not scope)
        (proof := tmp_path / "proof.json").write_text(site.get(f"proof?seq={find_seq('FAILED')}"))
        run_cli("verify-bundle", proof, *arguments[1:])
        for link in ("event?seq=3", "proof?seq=3", "event?seq=5", "content?seq=3"):
            site.get(link, 404 if scope else 200)
        assert get_state(site.verify()) == "verified"
        assert list((tmp_path / "tmp").iterdir())
    assert site.process.returncode == 0
    assert not list((tmp_path / "tmp").iterdir())


def test_withheld_erased_and_omitted_records_are_no_finding(export_bundle, sample_copy, find_seq):
    seqs = [find_seq(text) for text in ("took the money", "only makes it rarer", "small fix")]
    with colibri.open_log_sync(sample_copy) as log:
        first, withheld, erased = (log.get_record(log.resolve_id(f"#{seq}")) for seq in seqs)
        log.erase(erased.id, reason="asked to")
    arguments = export_bundle(sessions=[SESSION], since=first.timestamp, withhold=[withheld.id])
    with run_view_command(*arguments) as site:
        rows = get_rows(site.get(f"session?id={SESSION}"))
        assert min(rows) == first.seq
        assert "The bundle withholds the content" in rows[withheld.seq][1]
        assert "Reason: asked to" in rows[erased.seq][1]
        for link in [f"event?seq={withheld.seq}", f"locate?seq={first.seq}", *LINKS]:
            response = site.request(link)
            page = site.get(response.getheader("Location") or link)
            assert get_state(page) == "verified", link
        assert re.search(f"session {SESSION} \\d+ partial", get_text(site.get()))


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGHUP")
def test_invalid_bundle_is_invalid_on_every_page(export_bundle, tmp_path):
    path, *options = export_bundle(sessions=[SESSION])
    path.write_text(path.read_text().replace("found 2", "found 1"))
    with run_view_command(path, *options) as site:
        for link in [*LINKS, "event?seq=1", "content?seq=1", "nowhere"]:
            page = site.get(link)
            assert get_state(page) == "broken"
            assert "Invalid bundle" in page
            assert "found 1" not in page
        site.process.send_signal(signal.SIGHUP)
        assert site.process.wait() == 1
    assert not list((tmp_path / "tmp").iterdir())


def test_invalid_arguments_are_rejected(export_bundle, sample_copy, tmp_path):
    path, *options = export_bundle(tasks=[TASK])
    for arguments, expected_text in [
        ([path], "key is required"),
        ([sample_copy, *options], "is not a bundle"),
        ([path, *options, "--db", sample_copy], "either BUNDLE or --db"),
    ]:
        assert expected_text in run_cli("view", *arguments, expect=2).stderr
    assert not list((tmp_path / "tmp").iterdir())


@pytest.mark.slow
def test_an_event_shows_the_interval_that_a_witness_proves(tmp_path):
    with colibri.open_log_sync(tmp_path / "trail.db") as log:
        key = log.checkpoint().verifier_key
        with run_witness(tmp_path / "witness", key) as witness:
            log.add_witness(witness.url, key=witness.key)
            log.sync_witnesses()
            seq = log.record_thought(type="plan", task_id="t1", agent_id="a1", content="x").seq
            log.export(bundle := tmp_path / "b.jsonl")
    with run_view_command(bundle, "--key", key, "--witness", witness.key) as site:
        assert re.search(r"Logged after 2.+ and before 2.+ UTC", site.get(f"event?seq={seq}"))
        assert "Logged before 2" in site.get("event?seq=0")
