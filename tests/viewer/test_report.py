import os
import re
import shutil
import subprocess
from contextlib import closing
from functools import partial
from html import unescape
from pathlib import Path

import pytest

import colibri
from colibri.api.browsing import StoreLocation, Subject
from colibri.api.report_job import ReportJob
from colibri.api.sample import SESSION, TASK
from colibri.api.verification_status import TrustOptions
from colibri.projections.reader import open_reader
from colibri.store.location import locate_store
from colibri.viewer.report import render_report
from tests.support.hooks import capture_payloads, make_payload
from tests.support.processes import COLIBRI, run_cli, run_cli_json
from tests.support.stores import execute_tampering, require_program
from tests.support.viewer import get_rows, get_state, get_text, run_viewer


def extract_block(page, id):
    return unescape(re.search(rf'id="{id}">(.*?)</pre>', page, re.S)[1])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["-it's a $(task)/..", "a\n\u202e'b\\!"])
def test_report_commands_verify_the_matching_bundle(db, tmp_path, task):
    bash = require_program(shutil.which("bash"), "bash")
    with colibri.open_log_sync(db) as log:
        log.record_thought(type="plan", task_id=task, agent_id="a", content="hello")
        note = log.checkpoint().checkpoint
    run_cli("report", "--db", db, f"--task={task}", "-o", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert get_state(page) == "verified"
    assert extract_block(page, "note") == note
    assert not re.search(r"<[^>]* (href|src)=|<script|url\(|@import", page)
    path = f"{Path(COLIBRI).parent}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(
        [bash, "-ec", f"{extract_block(page, 'export')}\n{extract_block(page, 'check')}"],
        env={**os.environ, "COLIBRI_DB": str(tmp_path / "other.db"), "PATH": path},
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )


@pytest.mark.slow
def test_report_is_complete_and_aborts_on_concurrent_tampering(db, tmp_path):
    with colibri.open_log_sync(db) as log:
        thoughts = (colibri.NewThought("plan", "t", "a", f"thought {n}.") for n in range(1300))
        records = log.record_thoughts(thoughts)
    result = run_cli_json("report", "--db", db, "--task", "t", "-o", tmp_path / "r.html")
    assert result["valid"]
    assert result["record_count"] == 1300
    rows = get_rows((tmp_path / "r.html").read_text(encoding="utf-8"))
    assert len(rows) == 1300
    assert all(r.content in rows[r.seq][1] and r.hash in rows[r.seq][1] for r in records)

    with closing(open_reader(locate_store(db, read_only=True))) as reader:
        render = partial(render_report, StoreLocation())
        steps = ReportJob(Subject("task", "t"), TrustOptions(), render).run(reader)
        next(step for step in steps if isinstance(step, bytes))
        execute_tampering(
            db, "UPDATE contents SET body = 'other' WHERE seq = ?", (records[-1].seq,)
        )
        with pytest.raises(colibri.DamagedStore, match="changed while the report was written"):
            list(steps)


def test_report_of_tampered_store_shows_findings(sample_copy, find_seq, tmp_path):
    execute_tampering(sample_copy, "DELETE FROM events WHERE seq = ?", (seq := find_seq("FAILED"),))
    process = run_cli(
        "report", "--db", sample_copy, "--session", SESSION, "-o", tmp_path / "r.html", expect=1
    )
    assert "Verification failed" in process.stdout
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert get_state(page) == "broken"
    assert "Missing event" in get_rows(page)[seq][1]
    assert "does not match the session's members" in get_rows(page)[max(get_rows(page))][1]
    assert "End of the report" in get_text(page)


@pytest.mark.slow
def test_invalid_arguments_leave_files_unchanged(sample_copy, tmp_path):
    output = tmp_path / "out" / "r.html"
    output.parent.mkdir()
    output.write_text("earlier")
    for arguments, expected_text in [
        (["--task", "none", "-o", output], "no task 'none'"),
        (["--session", "none", "-o", output], "no session 'none'"),
        (["-o", output], "either --task or --session"),
        (["--task", TASK, "-o", tmp_path / "absent" / "r.html"], "Cannot write"),
        (["--task", TASK, "-o", sample_copy], "store"),
        (["--task", TASK, "-o", f"{sample_copy}.anchor/key"], "store"),
    ]:
        assert expected_text in run_cli("report", "--db", sample_copy, *arguments, expect=2).stderr
    assert os.listdir(output.parent) == ["r.html"]
    assert output.read_text() == "earlier"
    run_cli("verify", "--db", sample_copy)


def test_task_report_includes_actions(db, tmp_path):
    def create_report():
        result = run_cli_json("report", "--db", db, "--task", "t", "-o", tmp_path / "r.html")
        return result["record_count"], get_text((tmp_path / "r.html").read_text(encoding="utf-8"))

    with colibri.open_log_sync(db) as log:
        log.start_session("work", session_id="s", task_id="t")
        call = {"session_id": "s", "agent_id": "a", "tool": "Bash", "call_id": "c"}
        log.record_action(**call, status="started", input="make all")
        log.record_action(**call, input="make all", output="it built")
        count, text = create_report()
        assert count == 2
        assert "it built" in text
        assert "in session s" in text
        # The report's second window begins with a thought that follows an action.
        log.record_thoughts(colibri.NewThought("plan", "t", "a", "before") for _ in range(497))
        log.record_action(session_id="s", agent_id="a", tool="Read", input="between")
        log.record_thought(type="plan", task_id="t", agent_id="a", content="afterwards")
    count, text = create_report()
    assert count == 501
    assert text.index("it built") < text.index("between") < text.index("afterwards")


@pytest.mark.slow
def test_report_and_viewer_accept_verify_options(db, tmp_path):
    with colibri.open_log_sync(tmp_path / "other.db") as log:
        foreign_key = log.checkpoint().verifier_key
    with colibri.open_log_sync(db) as log:
        record = log.record_thought(type="plan", task_id="t", agent_id="a", content="hello")
        log.archive_record(record.id)
        log.search("hello")
        checkpoint = log.checkpoint()
    (saved := tmp_path / "checkpoint").write_text(checkpoint.checkpoint, encoding="utf-8")

    def get_report_state(*options, expect):
        run_cli(
            "report", "--db", db, "--task", "t", "-o", tmp_path / "r.html", *options, expect=expect
        )
        return get_state((tmp_path / "r.html").read_text(encoding="utf-8"))

    assert get_report_state("--key", foreign_key, expect=1) == "broken"
    shutil.rmtree(f"{db}.anchor")
    options = ["--checkpoint", str(saved), "--key", checkpoint.verifier_key]
    assert get_report_state(*options, expect=0) == "verified"
    shutil.rmtree(f"{db}.archive")
    assert get_report_state(*options, expect=1) == "broken"
    assert get_report_state(*options, "--allow-offline-archives", expect=0) == "qualified"
    with run_viewer(db, *options, "--allow-offline-archives") as site:
        for link in ("task?id=t", "event?seq=1", "search?q=hello", "report?task=t", ""):
            assert get_state(site.get(link)) == "qualified", link


@pytest.mark.slow
def test_report_verifies_every_session_of_a_conversation(db, tmp_path):
    capture_payloads(
        db,
        make_payload("UserPromptSubmit", prompt="First"),
        make_payload("SessionEnd"),
        make_payload("UserPromptSubmit", prompt="Second"),
        make_payload("Notification", message="Waiting"),
    )
    arguments = "report", "--db", db, "--session", "s1", "-o", tmp_path / "r.html"
    assert run_cli_json(*arguments)["valid"]
    run_cli("replay", "--db", db)
    execute_tampering(db, "UPDATE session_heads SET count = 9 WHERE key = 's1.2'")
    run_cli(*arguments, expect=1)
