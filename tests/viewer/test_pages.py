"""The pages of a valid store."""

import re
import shutil
from html import unescape

import pytest

import colibri
from colibri.api.health import HourlyActivity
from colibri.api.sample import SESSION, TASK
from colibri.viewer.charts import build_activity_chart
from colibri.viewer.rendering import make_link
from tests.support.viewer import (
    find_link,
    get_rows,
    get_state,
    get_text,
    record_action,
    record_plan,
    run_viewer,
)

SPECIAL_IDS = [
    "..",
    ".",
    "a/../b",
    "a?b#c&id=d",
    "%2e%2e",
    " + ",
    "x\r\ny",
    "\0",
    "\u202egnp.exe",
    "任务",
]


def test_overview_shows_counts_and_activity(site):
    page = site.get()
    assert get_state(page) == "verified"
    text = get_text(page)
    for expected_text in (
        "Tasks 3 Sessions 4",
        "Activity per hour",
        "cold 0",
        "erased 0",
        TASK,
        SESSION,
    ):
        assert expected_text in text
    bars = re.findall(r"(\d+) thoughts?, \d+ actions?</title>", page)
    assert f"Thoughts {sum(map(int, bars))} " in text


def test_session_page_pairs_calls(site, find_seq):
    page = site.get(f"session?id={SESSION}")
    rows = get_rows(page)
    classes, text = rows[find_seq("FAILED") - 1]
    assert "failed" in classes
    assert "31.4 s" in text
    assert "pytest" in text
    assert "found 2" in text
    assert find_seq("FAILED") not in rows
    classes, text = rows[find_seq("replay-traffic")]
    assert "unresolved" in classes
    assert "sealed without a result" in text
    assert "Calls 5 Edits 1 Failed 1 Unresolved 1" in get_text(page)
    assert "Sealed 16 steps" in rows[max(rows)][1]


def test_task_page_shows_branches(site, find_seq):
    page = site.get(f"task?id={TASK}")
    text = get_rows(page)[find_seq("as an idempotency key")][1]
    assert "decision coder" in text
    assert f"branches from #{find_seq('took the money')}" in text
    assert page.count('class="branch-lines"') == 4


@pytest.mark.parametrize(("first", "rel"), [("", "prev"), ("&from=0", "next")])
def test_pagination_returns_every_record_once(site, first, rel):
    seqs, address = [], f"task?id=support-triage{first}"
    while address:
        page = site.get(address)
        assert "has-finding" not in page
        seqs += get_rows(page)
        address = find_link(page, rel)
    assert len(seqs) == len(set(seqs)) == 128


def test_calls_pair_across_pages_reused_ids_and_sessions(live):
    log, site = live
    log.start_session("pair", session_id="s")
    far, hung = (
        record_action(log, "s", "started", "far", input="ask"),
        record_action(log, "s", "started", "again"),
    )
    again = record_action(log, "s", "started", "again", input="once")
    record_action(
        log, "s", "ok", "again", input="once", output="twice", context={"duration_ms": 61_000}
    )
    early = record_action(log, "s", "error", "early", output="too soon")
    record_action(log, "s", "started", "early")
    late, without_call_id = (
        record_action(log, "s", "started", "late"),
        record_action(log, "s", "started", None),
    )
    log.record_thoughts(colibri.NewThought("plan", "t", "a", "filler", "s") for _ in range(700))
    result = record_action(log, "s", "ok", "far", output="answer")
    log.merkle_finalize("s")
    log.start_session("go on", session_id="s2", continues="s")
    after_seal = record_action(log, "s2", "ok", "late")

    page = site.get("session?id=s&from=0")
    rows = get_rows(page)
    assert "ok" in rows[far][0]
    assert "answer" in rows[far][1]
    assert "unresolved" in rows[hung][0] & rows[without_call_id][0]
    assert rows[again][1].count("once") == 1
    assert "1 min 1 s" in rows[again][1]
    assert "failed" in rows[early][0]
    assert early + 1 not in rows
    assert "ok" in rows[late][0]
    assert f"#{after_seal}" in rows[late][1]
    assert "Calls 6 Failed 1 Unresolved 2" in get_text(page)
    assert f"#{result}" not in site.get("session?id=s")

    report = site.get("report?session=s")
    assert "3 ok 1 failed 2 unresolved" in get_text(report)
    assert report.count("answer") == 1
    assert "End of the report: 710 records" in report


def test_special_characters_in_ids_work_in_pages_search_and_reports(live):
    log, site = live
    for index, id in enumerate(SPECIAL_IDS):
        log.start_session("odd", session_id=id)
        record_plan(log, id, f"oddity number{index}", session_id=id)
    for kind in ("task", "session"):
        listing = site.get(f"{kind}s")
        assert "\u202e" not in listing
        assert "\0" not in listing
        assert "⟨U+202E⟩gnp.exe" in listing
        links = re.findall(r'class="row-link" href="([^"]*)"', listing)[: len(SPECIAL_IDS)]
        for index, address in enumerate(reversed(links)):
            page = site.get(unescape(address))
            assert f"number{index}" in page
            results = site.get(re.search(r'href="(search\?[^"]*)"', page)[1] + "&q=oddity")
            assert re.findall(r"number\d+", results) == [f"number{index}"]
    for id in SPECIAL_IDS:
        header = site.request(make_link("report", task=id)).getheader("Content-Disposition")
        assert re.fullmatch(r'attachment; filename="task[-A-Za-z0-9]*\.html"', header)


def test_large_content_is_truncated_only_on_pages(live):
    log, site = live
    log.start_session("large", session_id="large")
    output = "all work and no play\n" * 200_000 + "THE END"
    starts = [record_action(log, "large", "started", f"c{n}", input=n) for n in range(2)]
    ends = [record_action(log, "large", "ok", f"c{n}", output=output) for n in range(2)]
    page = site.get(f"session?id=large&at={ends[1]}")
    assert len(page) < 20_000
    assert starts[1] in get_rows(page)
    assert f"all {len(output):,} characters" in page
    assert starts[0] in get_rows(site.get("session?id=large&from=0"))
    assert len(site.get(f"event?seq={ends[0]}")) < 150_000
    content = site.get(f"content?seq={ends[0]}")
    assert content == log.get_record(log.resolve_id(f"#{ends[0]}")).content
    assert "THE END" in site.get(f"event?seq={ends[0]}&offset={len(content) - 100}")
    report = site.get("report?session=large")
    assert report.count(output) == 2
    assert "2 ok" in report
    assert "report: 4 records" in report


def test_report_includes_large_json_in_full(live):
    log, site = live
    log.start_session("wide", session_id="wide")
    numbers = list(range(30_000))
    seq = record_action(
        log, "wide", "ok", None, input=numbers, output={"rows": numbers, "note": "a\nb"}
    )
    assert "output.note a b" in get_text(site.get(f"event?seq={seq}"))
    assert site.get("report?session=wide").count(",".join(map(str, numbers))) == 2


def test_erased_content_is_not_a_finding(live):
    log, site = live
    record = record_plan(log, "private", "a secret word")
    log.erase([record.id], reason="asked to")
    for address in ("task?id=private", f"event?seq={record.seq}", "report?task=private"):
        page = site.get(address)
        assert "was erased" in page
        assert "secret" not in page
        assert get_state(page) != "broken"


def test_packed_content_is_shown_and_missing_archive_is_reported(sample_copy, find_seq):
    with run_viewer(sample_copy) as site, colibri.open_log_sync(sample_copy) as log:
        for state, options in (("compressed", {}), ("archived", {"older_than": "0s"})):
            log.retain(**options)
            page = site.get(f"event?seq={find_seq('FAILED')}")
            assert f"content {state}" in page
            assert "found 2" in page
            assert get_state(site.get(f"session?id={SESSION}")) != "broken"
        shutil.rmtree(f"{sample_copy}.archive")
        assert get_state(site.get(f"session?id={SESSION}")) == "broken"


def test_search_finds_a_record_by_its_id(live):
    log, site = live
    record = record_plan(log, "found")
    assert f"This is the id of event {record.seq}" in get_text(site.get(f"search?q={record.id}"))


@pytest.mark.parametrize(
    ("first", "period"),
    [("2026-04-17T09", "hour"), ("2026-03-01T00", "day"), ("0001-01-01T00", "30 days")],
)
def test_activity_chart_counts_every_record(first, period):
    hours = [(first, 2), ("2026-04-17T10", 3), ("no time", 5)]
    chart = build_activity_chart([HourlyActivity(hour, "thought", count) for hour, count in hours])
    assert chart.period == period
    assert 24 <= len(chart.bars) <= 72
    assert sum(bar.thoughts for bar in chart.bars) + chart.earlier_count == 10
