"""The `view` command and its access control."""

import signal
import socket
import sys
from urllib.parse import urlsplit

import pytest

import colibri
from tests.support.processes import run_cli
from tests.support.viewer import get_text, run_viewer
from tests.support.waiting import wait_until


@pytest.mark.parametrize("link", ["/", "/style.css", "/x/", "/%C3%A9/tasks", "/changes"])
def test_request_without_token_is_rejected(site, link):
    assert site.request(link).status == 403


def test_token_prefix_is_rejected(site):
    path = urlsplit(site.address).path
    assert site.request(path[:-2] + "/").status == 403
    assert site.request(path[:-1]).getheader("Location") == path


@pytest.mark.skipif(sys.platform == "win32", reason="needs a shell script as the browser")
def test_open_passes_a_single_use_address_to_the_browser(sample, tmp_path, monkeypatch):
    (script := tmp_path / "browser").write_text(
        '#!/bin/sh\necho "$1" >"$0.tmp"; mv "$0.tmp" "$0.url"'
    )
    script.chmod(0o700)
    monkeypatch.setenv("BROWSER", str(script))
    with run_viewer(sample, "--open") as site:
        wait_until(script.with_suffix(".url").exists)
        launch_path = urlsplit(script.with_suffix(".url").read_text().strip()).path
        assert site.request(launch_path).getheader("Location") == urlsplit(site.address).path
        assert site.request(launch_path).status == 403


def test_non_loopback_host_header_is_rejected(site):
    for host in ("rebound.invalid", "127.0.0.1.rebound.invalid", "localhost@rebound.invalid", ""):
        assert site.request(Host=host).status == 421
    assert site.request(Host="localhost:9000").status == 200


def test_every_response_has_security_headers(site):
    for link in ("", "viewer.js", "nowhere", "content?seq=2", "/"):
        response = site.request(link)
        policy = response.getheader("Content-Security-Policy")
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy
        assert response.getheader("Referrer-Policy") == "no-referrer"
        assert response.getheader("X-Content-Type-Options") == "nosniff"


@pytest.mark.parametrize(
    ("link", "status", "expected_text"),
    [
        ("task?id=none", 404, "There is no task 'none'"),
        ("report?session=none", 404, "There is no session 'none'"),
        ("task", 400, "task_id must not be empty"),
        ("event?seq=-1", 400, "seq must be a non-negative integer"),
        ("event?seq=" + "9" * 30, 400, "seq must be a non-negative integer"),
        ("event?seq=99999", 404, "There is no event 99999"),
        ("proof?seq=99999", 404, "There is no event 99999"),
        ("content?seq=0", 404, "no content"),
        ("tasks?cursor=x", 400, "cursor"),
        ("search?q=a&kind=x", 200, "kind must be one of"),
        ("search?q=%22%00%ff", 200, "Search"),
        ("nowhere", 404, "no page at this URL"),
    ],
)
def test_invalid_url_returns_error_page(site, link, status, expected_text):
    assert expected_text in get_text(site.get(link, status))


def test_view_rejects_missing_store_and_port_in_use(sample, db):
    assert "no store" in run_cli("view", "--db", db, expect=2).stderr
    assert not db.exists()
    with socket.create_server(("127.0.0.1", 0)) as bound_socket:
        port = bound_socket.getsockname()[1]
        assert f"port {port}" in run_cli("view", "--db", sample, "--port", port, expect=2).stderr


@pytest.mark.skipif(sys.platform == "win32", reason="sends SIGINT")
def test_empty_store_shows_instructions_and_is_not_modified(db):
    with colibri.open_log_sync(db):
        pass
    before = db.read_bytes()
    with run_viewer(db) as site:
        text = get_text(site.get())
        assert "colibri record" in text
        assert "No sessions yet" in text
        url = urlsplit(site.address)
        with socket.create_connection((url.hostname, url.port)) as listener:
            listener.sendall(f"GET {url.path}changes HTTP/1.1\r\nHost: localhost\r\n\r\n".encode())
            assert b"200 OK" in listener.recv(4096)
            site.process.send_signal(signal.SIGINT)
            assert site.process.wait() == 0
    assert db.read_bytes() == before
