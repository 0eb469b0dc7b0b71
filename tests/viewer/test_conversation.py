"""Sessions, their content, and the explanations and commands that pages print."""

import os
import re
import shutil
import subprocess
from html import unescape
from pathlib import Path

import pytest

import colibri
from colibri.api.sample import OPEN_SESSION, SESSION
from tests.support.processes import COLIBRI
from tests.support.stores import execute_tampering, require_program
from tests.support.viewer import (
    find_link,
    get_rows,
    get_state,
    get_text,
    record_action,
    record_plan,
    run_viewer,
)


def run_printed_command(html, directory):
    path = f"{Path(COLIBRI).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(
        [require_program(shutil.which("bash"), "bash"), "-ec", unescape(html)],
        env={**os.environ, "PATH": path},
        cwd=directory,
        check=True,
        capture_output=True,
        text=True,
    ).stdout


def test_call_of_ninety_minutes(live):
    log, site = live
    log.start_session("slow", session_id="slow")
    record_action(log, "slow", "started", "c", occurred_at="2026-04-17T10:00:00Z")
    record_action(log, "slow", "ok", "c", occurred_at="2026-04-17T11:30:00Z")
    for link in ("session?id=slow", "report?session=slow"):
        assert "1 h 30 min" in site.get(link)


@pytest.mark.slow
def test_filters_and_counts_cover_the_session_and_pages_do_not_repeat(live):
    log, site = live
    log.start_session("many", session_id="many")
    starts = []
    for first in range(0, 320, 40):  # each result is 40 events after its start
        numbers = range(first, first + 40)
        starts += [record_action(log, "many", "started", f"c{n}") for n in numbers]
        for n in numbers:
            record_action(log, "many", "error" if n == 7 else "ok", f"c{n}")
    assert "Calls 320 Failed 1" in get_text(site.get("session?id=many"))
    assert list(get_rows(site.get("session?id=many&show=failed"))) == [starts[7]]
    for first_link, rel in (("", "prev"), ("&from=0", "next")):
        seqs, link = [], f"session?id=many&show=calls{first_link}"
        while link:
            page = site.get(link)
            seqs += get_rows(page)
            link = find_link(page, rel)
        assert sorted(seqs) == starts


def test_long_error_is_readable_in_full(live):
    log, site = live
    log.start_session("error", session_id="error")
    for line_count in (4450, 40_000):
        error = "".join(f'line "{n:07}" bad \\\n' for n in range(line_count))
        seq = record_action(log, "error", "error", None, output={"error": error})
        assert f'href="event?seq={seq}#content"' in site.get("session?id=error")
        page = site.get(f"event?seq={seq}")
        if line_count == 4450:
            assert error in unescape(page)
            continue
        text, link = "", re.search(r'class="more" href="([^"#]*)', page)
        while link:
            page = site.get(unescape(link[1]))
            text += unescape(re.search('<pre class="block">(.*?)</pre>', page, re.S)[1])
            link = re.search('id="more" href="([^"]*)', page)
        assert text == error


@pytest.mark.parametrize("new_line", ["changed\n", ""], ids=["edit", "deletion"])
def test_edit_is_a_diff_with_the_changed_line(live, new_line):
    log, site = live
    log.start_session("edit", session_id=(id := f"edit-{len(new_line)}"))
    head, tail = "".join(f"line {n}\n" for n in range(1, 7)), "line 8\n"
    old = f"{head}line 7\n{tail}"
    edit = {"file_path": "/p/a.py", "old_string": old, "new_string": head + new_line + tail}
    seq = record_action(log, id, "ok", "c", tool="Edit", input=edit, output={"originalFile": old})
    for link in (f"session?id={id}", f"event?seq={seq}"):
        page = site.get(link)
        assert '<tr class="removed"><th>7</th><th></th><td>-line 7</td>' in page
        assert ("<td>+changed</td>" in page) == bool(new_line)


def test_task_link_of_a_session_with_only_actions(live):
    log, site = live
    log.start_session("act", session_id="act", task_id="only-actions")
    assert "task?id=" not in site.get("session?id=act")
    seq = record_action(log, "act", "ok", None, input="make all")
    link = re.search(r'href="(task\?id=[^"]*)', site.get("session?id=act"))[1]
    assert "make all" in get_rows(site.get(link))[seq][1]


def test_search_finds_a_number_and_the_start_of_an_id(live):
    log, site = live
    session_id = log.start_session(
        "uuid", session_id="0b6f1c52-1111-4111-8111-111111111111"
    ).session_id
    record = record_plan(log, "found")
    for query in (f"%23{record.seq}", record.id[:13], record.id[:30].upper(), record.id):
        assert f'href="locate?seq={record.seq}">event' in site.get(f"search?q={query}"), query
    assert f'href="session?id={session_id}"' in site.get("search?q=0b6f1c52")
    assert "Nothing matches" in site.get("search?q=%2399999")


def test_session_list_has_one_titled_row_for_a_conversation(live):
    log, site = live
    for id, continues in (("first", None), ("first.2", "first")):
        log.start_session("a host's session", session_id=id, continues=continues)
        record_action(log, id, "ok", None, action_type="prompt", input={"prompt": f"Do {id}"})
    rows = re.findall(r'href="session\?id=(first[^"]*)"><bdi>([^<]*)', site.get("sessions"))
    assert rows == [("first", "Do first")]
    assert "Prompts 2" in get_text(site.get("session?id=first"))


def test_unknown_cost_is_never_shown_as_zero(db):
    with colibri.open_log_sync(db) as log, run_viewer(db) as site:
        log.start_session("cost", session_id="s")
        tokens = {"action_type": "model_call", "input_tokens": 100_000, "output_tokens": 0}
        record_action(log, "s", "ok", "m1", model="in-house-7b", **tokens)
        for link in ("", "summary", "session?id=s"):
            text = get_text(site.get(link))
            assert "unknown" in text, link
            assert "$" not in text, link
        record_action(log, "s", "ok", "m2", model="claude-sonnet-4-5", **tokens)
        for link in ("summary", "session?id=s"):
            assert "at least $0.30" in get_text(site.get(link)), link


def test_commands_in_pages_run_as_printed(live, tmp_path):
    log, site = live
    record = record_plan(log, "printed-task")
    log.checkpoint()
    page = site.get("task?id=nope", 404)
    assert "&lt;code" not in page
    assert "printed-task" in run_printed_command(re.search("<code>(.*?)</code>", page)[1], tmp_path)
    (tmp_path / f"proof-{record.seq}.json").write_text(site.get(f"proof?seq={record.seq}"))
    command = re.search('id="check">(.*?)</pre>', site.get(f"event?seq={record.seq}"))[1]
    assert "Valid proof" in run_printed_command(command, tmp_path)


def test_erasure_is_explained_once_with_its_time_reason_and_event(live):
    log, site = live
    seqs = [record_plan(log, "private").seq for _ in range(3)]
    log.erase(task_id="private", reason="a customer asked")
    page, erasure_seq = site.get("task?id=private"), log.size() - 1
    first, *others = (get_rows(page)[seq][1] for seq in seqs)
    assert re.search(r"erased on \d{4}-\d\d-\d\d \d\d:.* Reason: a customer asked", first)
    assert page.count("a customer asked") == 1
    assert all(f"Erased by #{erasure_seq}" in text for text in others)
    assert f'href="event?seq={erasure_seq}"' in page
    assert "a customer asked" in site.get(f"event?seq={seqs[2]}")


def test_absent_archive_is_explained_once(sample_copy):
    with colibri.open_log_sync(sample_copy) as log:
        log.retain(older_than="0s")
    shutil.rmtree(f"{sample_copy}.archive")
    with run_viewer(sample_copy) as site:
        for link in ("verification", f"session?id={SESSION}"):
            page = site.get(link)
            assert get_state(page) == "broken"
            names = re.findall(r"is in the archive (\S+)", page)
            assert len(names) == len(set(names)) > 0, link


@pytest.mark.slow
def test_end_of_a_cut_log_is_marked_until_the_printed_command_is_run(sample_copy, tmp_path):
    execute_tampering(sample_copy, "DELETE FROM events WHERE seq = (SELECT max(seq) FROM events)")
    with run_viewer(sample_copy) as site:
        assert "The log was cut after event" in site.get(f"session?id={OPEN_SESSION}")
        assert "The log was cut" not in site.get(f"session?id={SESSION}")
        command = re.search("<code>(colibri acknowledge.*?)</code>", site.get("verification"))[1]
        run_printed_command(command, tmp_path)
        assert get_state(site.verify()) == "qualified"
        assert "acknowledged directly after this event" in site.get(f"session?id={OPEN_SESSION}")


def test_why_shows_no_line_that_the_log_does_not_account_for(live, tmp_path):
    _, site = live
    (file := tmp_path / "private.txt").write_text("never recorded\n")
    page = site.get(f"why?q={file}:1")
    assert "Cannot tell" in page
    assert "never recorded" not in page
    assert "has no line 2" in site.get(f"why?q={file}:2")
