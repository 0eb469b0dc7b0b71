"""Helpers that run `colibri view` and a headless browser."""

import re
import shutil
import subprocess
from contextlib import contextmanager
from html import unescape
from http.client import HTTPConnection
from urllib.parse import urljoin, urlsplit

from tests.support.processes import COLIBRI
from tests.support.waiting import wait_until

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


class Site:
    def __init__(self, address, process):
        self.address, self.process = address, process

    def request(self, link="", method="GET", **headers):
        """Send a request without following redirects, and return the response with its `body`."""
        url = urlsplit(urljoin(self.address, link))
        connection = HTTPConnection(url.netloc, timeout=60)
        try:
            connection.request(method, f"{url.path}?{url.query}", headers=headers)
            response = connection.getresponse()
            response.body = response.read()
        finally:
            connection.close()
        return response

    def get(self, link="", status=200):
        response = self.request(link)
        assert response.status == status, (link, response.body[-2000:])
        return response.body.decode()

    def wait_for_verification(self):
        """The verification page, once no verification is under way."""

        def get_finished_page():
            page = self.get("verification")
            return None if "verification-result running" in page or "<progress" in page else page

        return wait_until(get_finished_page, timeout=600)

    def verify(self):
        assert self.request("verify", "POST").status == 303
        return self.wait_for_verification()


def run_viewer(db, *options):
    return run_view_command("--db", db, *options)


@contextmanager
def run_view_command(*arguments):
    command = [COLIBRI, "view", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        try:
            address = process.stdout.readline().strip()
            assert address, process.stderr.read()
            site = Site(address, process)
            site.wait_for_verification()
            yield site
        finally:
            process.terminate()
        errors = process.stderr.read()
        assert "Warning" not in errors.replace("Warning: Integrity check failed.", ""), errors


@contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(), args=OFFLINE_FLAGS)
        yield browser
        browser.close()


def find_chromium():
    return shutil.which("chromium") or shutil.which("chromium-browser")


def record_plan(log, task_id, content="a thought", **fields):
    return log.record_thought(type="plan", task_id=task_id, agent_id="a", content=content, **fields)


def record_action(log, session_id, status, call_id, **fields):
    fields = {"agent_id": "a", "tool": "Bash", **fields}
    return log.record_action(session_id=session_id, status=status, call_id=call_id, **fields).seq


def get_text(page):
    return " ".join(unescape(re.sub(r"<style>.*?</style>|<[^>]*>", " ", page, flags=re.S)).split())


def get_rows(page):
    """Return the CSS classes and text of each timeline row, by `seq`."""
    rows = re.findall(r'<li id="e(\d+)" class="row ([^"]*)">(.*?)</li>', page, re.S)
    return {int(seq): (set(classes.split()), get_text(body)) for seq, classes, body in rows}


def get_state(page):
    return re.search(r'class="(?:chip|verification-result) (\w+)"', page)[1]


def find_link(page, rel):
    match = re.search(rf'rel="{rel}" href="([^"]*)"', page)
    return match and unescape(match[1])
