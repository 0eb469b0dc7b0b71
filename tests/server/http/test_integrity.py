"""A server withholds altered content, and its health and metrics follow."""

import httpx2
import pytest

from tests.support.mcp import connect_http, serve_http
from tests.support.processes import run_cli_json
from tests.support.stores import execute_tampering, make_store


@pytest.mark.slow
async def test_altered_record_degrades_health_until_verification_passes(db):
    (record,) = await make_store(db, 1)
    token = run_cli_json("token", "create", "a1", "--read-only", "--db", db)["token"]
    headers = {"Authorization": f"Bearer {token}"}
    execute_tampering(db, "UPDATE contents SET body = 'forged' WHERE seq = ?", [record.seq])
    with (
        serve_http(db, logs_error=True) as url,
        httpx2.Client(base_url=url.removesuffix("/mcp"), trust_env=False) as http,
    ):
        async with connect_http(url, token) as agent:
            (listed,) = (await agent.call("thought_record_list", task_id="t1"))["records"]
            assert (listed["verified"], listed["content"]) == (False, None)
            assert http.get("/healthz").json() == {"status": "degraded"}
            assert "colibri_integrity_failed 1.0" in http.get("/metrics", headers=headers).text
            sql = "UPDATE contents SET body = ? WHERE seq = ?"
            execute_tampering(db, sql, [record.content, record.seq])
            assert (await agent.call("audit_verify_chain"))["valid"]
            assert "colibri_integrity_failed 0.0" in http.get("/metrics", headers=headers).text
