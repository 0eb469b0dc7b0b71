"""The viewer and the report in headless Chromium."""

import json
import re
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

import colibri
from colibri.api.sample import OPEN_SESSION, SESSION, TASK
from tests.support.processes import run_cli
from tests.support.stores import execute_tampering
from tests.support.viewer import record_action, run_viewer

MARKUP = (
    "\"'><img src=//127.0.0.1:{port}/leak onerror=alert(1)><script>alert(2)</script>{{{{7*7}}}}"
)


@pytest.mark.slow
def test_live_updates_show_new_records_as_unverified(page, sample_copy):
    with run_viewer(sample_copy) as site, colibri.open_log_sync(sample_copy) as log:
        page.goto(f"{site.address}session?id={OPEN_SESSION}")
        expect(page.locator("#status")).to_contain_text("Verified at")
        expect(page.locator(".row.unresolved")).to_contain_text("no result yet")
        page.locator(".row-link").first.focus()
        page.evaluate("window.focused = document.activeElement")
        size = log.size()

        call = log.list_records(kind="action", newest_first=True, limit=1).records[0]
        fields = {"session_id": OPEN_SESSION, "agent_id": "coder"}
        log.record_action(tool="Bash", call_id=call.call_id, output="canary is up", **fields)
        log.record_thought(type="plan", task_id="ship-2.4", content="Widen to 50%.", **fields)
        expect(page.locator(".row").last).to_contain_text("Widen to 50%.")
        expect(page.locator(f"#e{call.seq}")).to_contain_text("canary is up")
        expect(page.locator(".row.unresolved")).to_have_count(0)
        expect(page.locator("#status")).to_have_text(f"Verified up to event {size - 1}")
        assert page.evaluate("window.focused === document.activeElement")
        ids = "rows => rows.map(row => row.id)"
        patched = page.locator("#timeline > li").evaluate_all(ids)
        page.reload()
        assert patched == page.locator("#timeline > li").evaluate_all(ids)

        page.click("text=Overview")
        expect(page.locator("#stats dd").first).to_have_text(str(log.health().thought_count))
        log.record_thought(type="plan", task_id="ship-2.4", content="Then to all.", **fields)
        expect(page.locator("#stats dd").first).to_have_text(str(log.health().thought_count))
        log.checkpoint()
        page.click("#status a")
        expect(page.locator("#verification-result")).to_contain_text(
            "3 newer events not verified yet"
        )
        page.click("#verify")
        expect(page.locator("#verification-result-title")).to_have_text("Verified")
        site.process.terminate()
        expect(page.locator("#live")).to_have_text("Offline")


@pytest.mark.slow
def test_verify_detects_tampering_and_links_to_the_event(page, sample_copy, find_seq):
    altered, removed = find_seq("took the money"), find_seq("only makes it rarer")
    with run_viewer(sample_copy) as site:
        page.goto(site.address)
        expect(page.locator("#verification-result-title")).to_have_text("Verified")
        execute_tampering(
            sample_copy, "UPDATE contents SET body = 'All is well.' WHERE seq = ?", (altered,)
        )
        execute_tampering(sample_copy, "DELETE FROM events WHERE seq = ?", (removed,))
        page.click("#verify")
        expect(page.locator("#verification-result-title")).to_contain_text("Broken")

        page.click(f"text=Go to event {altered}")
        row = page.locator(".row.has-finding:target")
        expect(row).to_contain_text("has other content than was recorded")
        expect(row).to_be_in_viewport()
        expect(page.locator("h1")).to_have_text(TASK)
        expect(page.locator(f"#e{removed}")).to_contain_text("Missing event")
        expect(page.locator(f"#e{removed + 1}")).to_contain_text("does not follow")
        page.click(".alert a")
        page.click(f"text=Go to event {removed}")
        expect(page.locator("h1")).to_have_text("Missing event")


@pytest.mark.slow
def test_markup_is_escaped_and_no_external_request_is_made(page, db, tmp_path):
    with colibri.open_log_sync(db) as log, run_viewer(db) as site:
        markup = MARKUP.format(port=urlsplit(site.address).port)
        names = "task session later agent tool call intent project thought key input output cwd why"
        values = {name: f"{name}{markup}" for name in names.split()}
        log.start_session(
            values["intent"],
            session_id=values["session"],
            task_id=values["task"],
            project=values["project"],
        )
        log.start_session(values["intent"], session_id=values["later"], continues=values["session"])
        member = {"session_id": values["session"], "agent_id": values["agent"]}
        thought = log.record_thought(
            type="plan", task_id=values["task"], content=values["thought"], **member
        )
        call = {"tool": values["tool"], "call_id": values["call"], **member}
        action = log.record_action(
            status="started",
            input={values["key"]: values["input"]},
            context={"cwd": values["cwd"]},
            **call,
        )
        log.record_action(status="error", output=values["output"], **call)
        log.acknowledge(values["why"], new_key=True)
        site.verify()

        def assert_displayed(*names):
            text = page.locator("main").text_content()
            assert [name for name in names if values[name] not in text] == [], page.url
            assert page.locator("main img, main script, [onerror]").count() == 0

        page.goto(site.address)
        assert_displayed("task", "session", "agent", "intent", "why")
        page.get_by_role("link", name=values["task"]).click()
        assert_displayed("task", "session", "agent", "thought")
        page.get_by_role("link", name=values["session"]).first.click()
        assert_displayed("session", "later", "task", "intent", "project", "tool", "input", "output")
        page.click("text=Search in it")
        page.fill("#q", values["thought"])
        with page.expect_navigation():
            page.press("#q", "Enter")
        assert_displayed("session", "agent", "task")
        expect(page.locator("#q")).to_have_value(values["thought"])
        page.goto(f"{site.address}event?seq={action.seq}")
        assert_displayed("tool", "agent", "call", "input", "cwd")
        for link in ("tasks", "sessions", "verification", f"event?seq={thought.seq}"):
            page.goto(site.address + link)
            assert_displayed()
        execute_tampering(
            db, "UPDATE contents SET body = body || ' ' WHERE seq = ?", (thought.seq,)
        )
        page.reload()
        expect(page.locator(".finding")).to_contain_text("<script>alert(2)</script>")
        assert len(page.requested) > 20
        for request in page.requested:
            assert request.url.startswith(site.address)
            assert not request.headers.get("referer")

    report = tmp_path / "report.html"
    run_cli("report", "--db", db, "--session", values["session"], "-o", report, expect=1)
    page.goto(report.as_uri())
    page.requested.clear()
    page.reload()
    assert_displayed(*values.keys() - {"call", "thought"})
    expect(page.locator(".thought.has-finding")).to_contain_text("The content is withheld")
    assert [request.url for request in page.requested] == [report.as_uri()]
    expect(page.locator(".verification-result")).to_have_css("display", "flex")


@pytest.mark.slow
def test_keyboard_navigation_and_proof_download(page, site, tmp_path):
    page.goto(f"{site.address}task?id=support-triage")
    with page.expect_navigation(url=re.compile("before=")):
        page.keyboard.press("[")
    for key in "jjjk":
        page.keyboard.press(key)
    expect(page.locator(".row-link").nth(1)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator(".merkle .root")).to_be_visible()

    with page.expect_download() as download:
        page.click("#proof")
    download.value.save_as(saved := tmp_path / "proof.json")
    proof = json.loads(saved.read_text(encoding="utf-8"))
    assert page.locator(".merkle .sibling title").all_text_contents() == proof["proof"]
    run_cli("verify-bundle", saved, "--key", proof["verifier_key"])
    root = page.locator(".merkle .root title").text_content()
    assert root in site.get("verification")

    page.keyboard.press("/")
    page.keyboard.type("idempotency\n")
    expect(page.locator("mark").first).to_have_text("idempotency")


@pytest.mark.slow
def test_every_page_fits_a_narrow_window_in_both_schemes(page, site, find_seq):
    page.set_viewport_size({"width": 340, "height": 700})
    links = ["", "tasks", "sessions", f"task?id={TASK}", f"session?id={SESSION}", "verification"]
    for link in [*links, f"event?seq={find_seq('FAILED')}", "search?q=retry", "summary"]:
        page.goto(site.address + link)
        assert page.evaluate("document.documentElement.scrollWidth") <= 340, link
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 247, 247)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 20, 22)")


@pytest.mark.slow
def test_live_update_keeps_an_early_row_with_its_scroll_position_and_focus(page, live):
    log, site = live
    log.start_session("long", session_id="long")
    seqs = [record_action(log, "long", "ok", None, input=f"call {n}") for n in range(55)]
    page.goto(f"{site.address}session?id=long")
    link = page.locator(f"#e{seqs[6]} .row-link")
    link.focus()
    page.mouse.wheel(0, 150)
    page.wait_for_function("() => scrollY > 0")
    expect(page.locator("#live")).to_have_text("Live")
    top = link.bounding_box()["y"]
    for n in range(10):
        last_seq = record_action(log, "long", "ok", None, input=f"later {n}")
    expect(page.locator(f"#e{last_seq}")).to_be_attached()
    expect(page.locator(".row")).to_have_count(60)
    expect(link).to_be_focused()
    assert link.bounding_box()["y"] == top


def test_each_paragraph_has_its_own_direction(page, live):
    log, site = live
    log.start_session("rtl", session_id="rtl")
    first, last = "\u05ea\u05e7\u05df \u05d0\u05ea", "\u05d1\u05d1\u05e7\u05e9\u05d4"
    text = f"{first} app.py {last}\n\napp.py {first} {last}\n\nopen the file {last} now"
    record_action(log, "rtl", "ok", None, action_type="prompt", input={"prompt": text})
    record_action(log, "rtl", "ok", None, action_type="message", output={"text": text})
    page.goto(f"{site.address}session?id=rtl")
    is_first_word_on_the_right = """elements => elements.filter(e => e.innerText.trim()).map(e => {
        const getLeft = (offset) => {
            const range = new Range();
            range.setStart(e.firstChild, offset);
            range.setEnd(e.firstChild, offset + 1);
            return range.getBoundingClientRect().left;
        };
        return getLeft(0) > getLeft(e.textContent.trimEnd().length - 1);
    })"""
    for selector in (".prompt .paragraph", ".message .markdown p"):
        assert page.locator(selector).evaluate_all(is_first_word_on_the_right) == [
            True,
            True,
            False,
        ]


@pytest.mark.slow
def test_search_is_narrowed_by_a_filter_and_a_hit_opens_in_its_timeline(page, site, find_seq):
    page.goto(f"{site.address}search")
    page.fill("#q", "charge")
    page.press("#q", "Enter")
    expect(page.locator(".hits li").nth(1)).to_be_visible()
    page.select_option("[name=status]", "error")
    page.click("button:text('Search')")
    expect(page.locator(".hits li")).to_have_count(1)
    page.click(".hits .row-link")
    expect(page.locator(".row.failed")).to_contain_text("FAILED")
    expect(page.locator(f"#e{find_seq('FAILED')}:target")).to_be_in_viewport()
