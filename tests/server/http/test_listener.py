"""Addresses and TLS."""

import socket
import ssl

import httpx2
import pytest

from colibri.api.tokens import create_token
from tests.support.mcp import connect_http, serve_http
from tests.support.processes import run_cli
from tests.support.stores import make_store, verify_store
from tests.support.tls import write_certificate
from tests.support.wire import THOUGHT


@pytest.mark.slow
async def test_https_on_a_public_address_checks_host_and_origin(db, tmp_path):
    cert, key = write_certificate(tmp_path)
    token = create_token(db, "a1").secret
    ssl_context = ssl.create_default_context(cafile=cert)
    with serve_http(db, "--tls-cert", cert, "--tls-key", key, address="0.0.0.0:0") as url:
        url = url.replace("0.0.0.0", "localhost")
        async with connect_http(url, token, verify=ssl_context) as agent:
            await agent.record_thought()
        with httpx2.Client(verify=ssl_context, trust_env=False) as http:
            assert http.get(url, headers={"host": "foreign.example"}).status_code == 421
            assert http.get(url, headers={"origin": "https://foreign.example"}).status_code == 403
    assert (await verify_store(db)).anchored_size == 3


@pytest.mark.slow
async def test_read_only_server_rejects_writes_from_any_token(db):
    await make_store(db, 1)
    token = create_token(db, "a1").secret
    with serve_http(db, "--read-only", "--behind-proxy", address="0.0.0.0:0") as url:
        url = url.replace("0.0.0.0", "127.0.0.1")
        async with connect_http(url, token) as agent:
            await agent.call_expecting_error("thought_record", "ERR_FORBIDDEN", **THOUGHT)
        with httpx2.Client(headers={"authorization": f"Bearer {token}"}, trust_env=False) as http:
            assert http.post(url.replace("mcp", "capture"), json={"events": []}).status_code == 403
            http.headers["authorization"] = f"Bearer {create_token(db, 'm', role='monitor').secret}"
            assert "colibri_appends_total 0" in http.get(url.replace("mcp", "metrics")).text


@pytest.mark.slow
def test_invalid_address_is_rejected_before_the_store_is_created(db, tmp_path):
    cert, _ = write_certificate(tmp_path)
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        for options, hint in [
            (["0.0.0.0:0"], "unencrypted"),
            (["localhost"], "HOST:PORT"),
            ([occupied.getsockname()[1]], "in use"),
            (["0", "--tls-cert", cert], "its unencrypted key"),
        ]:
            assert hint in run_cli("serve", "--db", db, "--http", *options, expect=2).stderr
    assert not db.exists()
