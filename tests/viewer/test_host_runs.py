"""The everyday questions, asked in a browser about the recorded runs of real hosts."""

import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import colibri
from colibri.core.formatting import format_cost
from tests.support.host_runs import RecordedRun
from tests.support.viewer import run_viewer

HOSTS = ("claude-code", "codex", "gemini", "copilot")


def check_session(page, site, session):
    page.goto(f"{site.address}session?id={session.session_id}")
    expect(page.locator("h1")).to_have_text("PROMPT_1: fix the flaky upload test.")
    expect(page.locator(".row.prompt")).to_contain_text(["PROMPT_1", "PROMPT_2", "PROMPT_3"])
    expect(page.locator(".row.thought")).to_have_count(6)
    expect(page.locator(".row.nested.thought")).to_have_text(re.compile("THINKING_4"))
    expect(page.locator(".row.nested.ok", has_text="sed -i")).to_have_count(1)
    expect(page.locator(".row.ok .diff .added")).to_contain_text("timeout=10")
    expect(page.locator("#cost")).to_have_text(format_cost(session.usage.cost_usd))
    page.click("#filters .failed")
    expect(page.locator(".row")).to_have_text(re.compile("exit code 3.*1 test failed", re.S))
    page.click("#filters .flagged")
    expect(page.locator(".row.denied")).to_have_text(re.compile("recursive delete.*rm -rf", re.S))
    page.click(".heading >> text=Summary")
    expect(page.locator(".flags")).to_contain_text("rm -rf build")
    page.click(".files >> text=src/app.py")
    expect(page.locator(".change").first).to_contain_text("PROMPT_1")


@pytest.mark.slow
@pytest.mark.parametrize("db", ["sqlite", "postgres"], indirect=True)
def test_questions_are_answered_before_and_after_retention_and_erasure(page, db):
    for host in HOSTS:
        RecordedRun(host).replay_hooks(db)
    (file := Path.home() / "project" / "src" / "app.py").parent.mkdir(parents=True)
    file.write_text("def upload(client, data):\n    return client.post(data, timeout=10)\n")
    with colibri.open_log_sync(db) as log, run_viewer(db) as site:
        sessions = [session for session in log.summary().sessions if session.prompt_count == 3]
        assert sorted(session.source for session in sessions) == sorted(HOSTS)
        total = log.usage().total
        for is_archived in (False, True):
            if is_archived:
                log.retain(older_than="0s")
            for session in sessions:
                check_session(page, site, session)
            page.fill("#target", f"{file}:2")
            page.press("#target", "Enter")
            expect(page.locator("#line")).to_contain_text("timeout=10")
            expect(page.locator(".change")).to_contain_text("PROMPT_1")

        for session in sessions:
            log.erase(session_id=session.session_id, reason="asked to")
            page.goto(f"{site.address}session?id={session.session_id}&from=0")
            expect(page.locator("#cost")).to_have_text(format_cost(session.usage.cost_usd))
            expect(page.locator(".row.denied")).to_have_count(1)
            expect(page.locator("main")).to_contain_text("Reason: asked to")
            expect(page.locator("main")).not_to_contain_text(re.compile("PROMPT_|THINKING_|rm -rf"))
        page.goto(f"{site.address}why?q={file}:2")
        expect(page.locator("main")).to_contain_text("Cannot tell")
        expect(page.locator("main")).not_to_contain_text("timeout=10")
        page.goto(site.address)
        page.click("#verify")
        expect(page.locator("#verification-result-title")).to_have_text("Verified")
        page.goto(site.address)
        total_cost = format_cost(total.cost_usd, is_partial=total.cost_is_partial)
        expect(page.locator("#costs tfoot")).to_contain_text(total_cost)
