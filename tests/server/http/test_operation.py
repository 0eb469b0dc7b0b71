"""Periodic verification, certificate reload, slow clients, and the metrics that alerts use."""

import re
import select
import signal
import socket
import ssl
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from time import sleep

import httpx2
import pytest

from tests.support.processes import ROOT, run_cli
from tests.support.servers import run_server
from tests.support.stores import execute_tampering, make_store
from tests.support.tls import write_certificate
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def create_headers(db, role):
    token = run_cli("token", "create", role, "--role", role, "--db", db).stdout.strip()
    return {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}


def get_path(server, path, headers=None):
    return httpx2.get(server.url + path, headers=headers, verify=False, trust_env=False)


def read_metrics(server, headers):
    text = get_path(server, "/metrics", headers).text
    return {name: float(v) for name, v in re.findall(r"^(\w+)\S* (\S+)$", text, re.MULTILINE)}


async def test_periodic_verification_finds_tampering_that_nobody_reads(db, tmp_path):
    (record,) = await make_store(db, 1)
    headers, sql = create_headers(db, "monitor"), "UPDATE contents SET body = ? WHERE seq = ?"
    with run_server(db, tmp_path, "--verify-every", "1s", "--read-only") as server:
        wait_until(lambda: read_metrics(server, headers)["colibri_verification_timestamp_seconds"])
        for content, status in (("forged", "degraded"), (record.content, "ok")):
            execute_tampering(db, sql, [content, record.seq])
            wait_until(lambda s=status: get_path(server, "/healthz").json() == {"status": s})
            metrics = read_metrics(server, headers)
            assert metrics["colibri_integrity_failed"] == (status == "degraded")
            assert metrics["colibri_degraded"] == (status == "degraded")
        assert "Integrity check failed" in server.read_log()


async def test_http_server_verifies_at_start_unless_turned_off(db, tmp_path):
    (record,) = await make_store(db, 1)
    headers = create_headers(db, "monitor")
    execute_tampering(db, "UPDATE contents SET body = 'forged' WHERE seq = ?", [record.seq])
    with run_server(db, tmp_path) as server:
        wait_until(lambda: get_path(server, "/healthz").json() == {"status": "degraded"})
        assert read_metrics(server, headers)["colibri_verification_interval_seconds"] == 3600
    with run_server(db, tmp_path, "--verify-every", "off") as server:
        server.process.send_signal(signal.SIGHUP)  # harmless without a certificate
        assert "colibri_verification_interval_seconds" not in read_metrics(server, headers)
    assert "1s or more" in run_cli("serve", "--db", db, "--verify-every", "0s", expect=2).stderr


def test_sighup_loads_a_valid_certificate_and_rejects_any_other(db, tmp_path):
    chain, key = write_certificate(tmp_path)
    (other_directory := tmp_path / "other").mkdir()
    headers = create_headers(db, "monitor")
    replacements = {
        "KEY_VALUES_MISMATCH": lambda: write_certificate(other_directory)[0].replace(chain),
        "It expired": lambda: write_certificate(tmp_path, remaining_days=-1),
        "as PEM": lambda: chain.write_text("not a certificate"),
        "No such file": chain.unlink,
    }
    with run_server(db, tmp_path, "--tls-cert", chain, "--tls-key", key) as server:

        def get_certificates():  # a client sends no server name to an address
            hosts = ("localhost", "127.0.0.1")
            return {ssl.get_server_certificate((host, server.port)) for host in hosts}

        original = chain.read_text()
        for count, (reason, replace_files) in enumerate(replacements.items(), 1):
            replace_files()
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda n=count: server.read_log().count("stays in use") == n)
            assert reason in server.read_log().splitlines()[-1]
            assert get_certificates() == {original}
        before = read_metrics(server, headers)
        write_certificate(tmp_path, remaining_days=31)
        server.process.send_signal(signal.SIGHUP)
        wait_until(lambda: get_certificates() == {chain.read_text()})
        expiry = "colibri_certificate_expiry_timestamp_seconds"
        assert round((read_metrics(server, headers)[expiry] - before[expiry]) / 86400) == 30


def test_every_metric_in_the_alert_rules_exists(db, tmp_path):
    chain, key = write_certificate(tmp_path)
    headers = create_headers(db, "monitor")
    names = set(re.findall(r"colibri_\w+", (ROOT / "deploy/colibri-alerts.yml").read_text()))
    assert len(names) > 5
    with run_server(db, tmp_path, "--tls-cert", chain, "--tls-key", key) as server:
        text = get_path(server, "/metrics", headers).text
    # A metric with labels, such as one for each witness, may have only its TYPE line.
    assert names - set(re.findall(r"^(?:# TYPE )?(\w+)", text, re.MULTILINE)) == set()


def test_slow_requests_are_dropped_and_a_steady_upload_is_not(db, tmp_path):
    headers = create_headers(db, "agent")

    def make_head(path, headers):
        fields = {"Host": "localhost", "Content-Length": 1000, **headers}
        lines = [f"POST {path} HTTP/1.1", *(f"{k}: {v}" for k, v in fields.items()), "", ""]
        return "\r\n".join(lines).encode()

    def send_slowly(prefix):
        """Send five bytes a second, never idle for the timeout. Return the status line."""
        response = b""
        with socket.create_connection(("127.0.0.1", server.port)) as client:
            client.sendall(prefix)
            for _ in range(100):
                try:
                    if not select.select([client], [], [], 0.2)[0]:
                        client.sendall(b"x")
                    elif data := client.recv(4096):
                        response += data
                    else:
                        return response[:12]
                except ConnectionError:
                    return response[:12]
        pytest.fail("The connection is still open after 20 s.")

    def send_steadily():
        def generate_body():
            for _ in range(15):
                yield b" " * 4096
                sleep(0.2)
            yield b'{"events": []}'

        with closing(HTTPConnection("127.0.0.1", server.port)) as connection:
            connection.request("POST", "/capture", generate_body(), headers)
            return connection.getresponse().status

    paths = ("/mcp", "/capture", "/api/size", "/v1/traces")
    expected = {
        b"POST /mcp HTTP/1.1\r\nX-Slow: ": b"",
        make_head("/mcp", {}): b"HTTP/1.1 401",
        **{make_head(p, headers): b"HTTP/1.1 408" for p in paths},
    }
    with run_server(db, tmp_path, "--client-timeout", 2) as server, ThreadPoolExecutor(8) as pool:
        upload = pool.submit(send_steadily)
        assert [*pool.map(send_slowly, expected)] == [*expected.values()]
        assert upload.result() == 200
