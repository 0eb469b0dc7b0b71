"""No page reports a tampered store as verified, and every page still loads."""

import shutil
from hashlib import sha256

import pytest

import colibri
from colibri.api.sample import SESSION, TASK
from tests.support.stores import connect_database, copy_store, execute_tampering
from tests.support.viewer import get_rows, get_state, get_text, run_viewer

TASK_PAGE, SESSION_PAGE = f"task?id={TASK}", f"session?id={SESSION}"


def fetch_all_pages(site, seq):
    links = ["", "tasks", "sessions", TASK_PAGE, SESSION_PAGE, "verification", "search?q=retry"]
    for link in [*links, f"event?seq={seq}"]:
        response = site.request(link)
        assert response.getheader("Content-Type").startswith("text/html"), link
        yield response.body.decode()


def rewrite_with_leaf(db, seq):
    with connect_database(db) as conn:
        entry, hashes = conn.execute(
            "SELECT entry, hashes FROM events WHERE seq = ?", (seq,)
        ).fetchone()
    entry = entry.replace('"coder"', '"other"')
    hashes = sha256(b"\0" + entry.encode()).digest() + hashes[32:]
    execute_tampering(
        db, "UPDATE events SET entry = ?, hashes = ? WHERE seq = ?", (entry, hashes, seq)
    )


def make_sql_tampering(sql):
    return lambda db, seq: execute_tampering(db, f"{sql} WHERE seq = ?", (seq,))


TAMPERINGS = {
    "author": (
        make_sql_tampering("UPDATE events SET entry = replace(entry, 'coder', 'other')"),
        "its hash",
    ),
    "task": (
        make_sql_tampering(f"UPDATE events SET entry = replace(entry, '{TASK}', 'other')"),
        "its hash",
    ),
    "garbage": (make_sql_tampering("UPDATE events SET entry = x'ff00'"), "Unreadable event"),
    "content deleted": (make_sql_tampering("DELETE FROM contents"), "has lost its content"),
    "leaf too": (rewrite_with_leaf, "the log's root"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TAMPERINGS)
def test_page_detects_tampering_after_verification(sample_copy, find_seq, name):
    tamper, expected_text = TAMPERINGS[name]
    seq = find_seq("only makes it rarer")
    with run_viewer(sample_copy) as site:
        assert get_state(site.get(TASK_PAGE)) == "verified"
        tamper(sample_copy, seq)
        assert expected_text in get_rows(site.get(TASK_PAGE))[seq][1]
        assert {get_state(page) for page in fetch_all_pages(site, seq)} == {"broken"}
        assert get_state(site.verify()) == "broken"
        location = site.request(f"locate?seq={seq}").getheader("Location")
        assert f"e{seq}" in location or f"Event {seq}" in site.get(location)
        for report in (f"report?task={TASK}", f"report?session={SESSION}"):
            page = site.get(report)
            assert get_state(page) == "broken"
            assert "has-finding" in get_rows(page)[seq][0]


def test_missing_index_row_is_reported_until_replay_and_verification(sample_copy, find_seq):
    seq = find_seq("only makes it rarer")
    with run_viewer(sample_copy) as site:
        execute_tampering(sample_copy, "DELETE FROM task_events WHERE seq = ?", (seq,))
        assert "does not follow" in get_rows(site.get(TASK_PAGE))[seq + 1][1]
        with colibri.open_log_sync(sample_copy) as log:
            log.replay()
        assert get_state(site.get()) == "broken"
        assert get_state(site.verify()) == "verified"


def test_tampered_erasure_range_is_reported(sample_copy, find_seq):
    seq = find_seq("only makes it rarer")
    with colibri.open_log_sync(sample_copy) as log:
        log.erase(log.resolve_id(f"#{seq + 1}"), reason="asked to")
    widen = f"""replace(entry, '"first_seq":{seq + 1}', '"first_seq":{seq}')"""
    execute_tampering(
        sample_copy, f"UPDATE events SET entry = {widen} WHERE entry LIKE '%\"erasure\"%'"
    )
    with run_viewer(sample_copy) as site:
        assert "has-finding" in get_rows(site.get(TASK_PAGE))[seq][0]


@pytest.mark.slow
def test_truncated_log_is_broken_until_acknowledged(sample_copy):
    with run_viewer(sample_copy) as site:
        execute_tampering(
            sample_copy, "DELETE FROM events WHERE seq > (SELECT max(seq) - 2 FROM events)"
        )
        assert {get_state(page) for page in fetch_all_pages(site, 5)} == {"broken"}
        assert "Go to where the log ends" in site.get("verification")
        with colibri.open_log_sync(sample_copy) as log:
            log.acknowledge("the disk failed")
        page = site.verify()
        assert get_state(page) == "qualified"
        assert "the disk failed" in page


def test_rollback_with_anchor_invalidates_verification(sample_copy, tmp_path):
    older = copy_store(sample_copy, tmp_path / "older" / "trail.db")
    with colibri.open_log_sync(sample_copy) as log:
        record = log.record_thought(type="plan", task_id="t", agent_id="a", content="regretted")
    with run_viewer(sample_copy) as site:
        execute_tampering(sample_copy, "DELETE FROM events WHERE seq = ?", (record.seq,))
        shutil.copytree(f"{older}.anchor", f"{sample_copy}.anchor", dirs_exist_ok=True)
        page = site.get()
        assert get_state(page) == "broken"
        assert "rolled back or replaced" in page


def test_unsigned_events_are_partial_and_missing_anchor_is_broken(sample_copy, tmp_path):
    older = copy_store(sample_copy, tmp_path / "older" / "trail.db")
    with colibri.open_log_sync(sample_copy) as log:
        record = log.record_thought(type="plan", task_id="t", agent_id="a", content="unsigned")
    shutil.copytree(f"{older}.anchor", f"{sample_copy}.anchor", dirs_exist_ok=True)
    with run_viewer(sample_copy) as site:
        for page in (site.get(), site.get("report?task=t")):
            assert get_state(page) == "partial"
            assert "not signed yet" in page
        assert "No checkpoint covers" in site.get(f"event?seq={record.seq}")
        shutil.rmtree(f"{sample_copy}.anchor")
        assert {get_state(page) for page in fetch_all_pages(site, 5)} == {"broken"}


def test_corrupt_database_page_is_reported_on_every_page(sample_copy):
    with connect_database(sample_copy) as conn:
        (size,) = conn.execute("PRAGMA page_size").fetchone()
        (root,) = conn.execute(
            "SELECT rootpage FROM sqlite_master WHERE name = 'events'"
        ).fetchone()
    with open(sample_copy, "r+b") as file:
        file.seek((root - 1) * size)
        file.write(b"\xff" * size)
    with run_viewer(sample_copy) as site:
        assert {get_state(page) for page in fetch_all_pages(site, 5)} == {"broken"}
        assert "The database is corrupt" in get_text(site.get(status=500))
