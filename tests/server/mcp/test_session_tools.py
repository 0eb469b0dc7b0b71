import json

import pytest

import colibri
from colibri.store.files import find_project_root
from tests.support.mcp import serve_stdio
from tests.support.processes import run_cli_json
from tests.support.stores import execute_tampering

FIELDS = {
    "merkle_finalize": "session_id root_hash action_count tree_depth duration_ms",
    "merkle_root": "session_id root_hash action_count thought_count finalized_at",
    "merkle_proof": "action_id action_hash step_index proof_path root_hash proof_depth "
    "generation_time_ms",
    "merkle_verify": "valid action_id action_hash root_hash verification_time_ms",
    "merkle_attest": "attestation seal",
    "merkle_audit": "session_id root_hash total_actions verified_count failed_count integrity "
    "audit_time_ms",
    "merkle_diagnostics": "diagnostics",
}


@pytest.mark.slow
async def test_session_tools_seal_prove_and_detect_tampering(db, tmp_path):
    async with serve_stdio(db) as agent:
        s1 = {"session_id": "s1"}
        action_fields = {**s1, "agent_id": "a1", "tool": "Bash"}
        assert (await agent.call("audit_session_start", intent="x" * 60_000, **s1))["started_at"]
        await agent.call_expecting_error(
            "audit_session_start", "ERR_SESSION_EXISTS", intent="again", **s1
        )
        await agent.call_expecting_error("merkle_finalize", "ERR_NO_RECORDS", **s1)
        action = await agent.call(
            "action_record", input='{"a": 1}', output={"b": [None]}, **action_fields
        )
        content = json.loads((await agent.call("thought_get", id=action["id"]))["content"])
        assert (content["input"], content["output"]) == ('{"a": 1}', {"b": [None]})
        for _ in range(60):
            await agent.record_thought(**s1)
        await agent.call_expecting_error("merkle_root", "ERR_NOT_FINALIZED", **s1)

        data = {}
        for name, fields in FIELDS.items():
            member = {"action_id": action["id"]} if "action_id" in fields else {}
            data[name] = await agent.call(name, **s1, **member)
            assert data[name].keys() >= set(fields.split())
        proof, root = data["merkle_proof"], data["merkle_root"]["root_hash"]
        assert colibri.verify_proof(action["action_hash"], proof["proof_path"], root, 61)
        assert data["merkle_verify"]["valid"]
        assert data["merkle_audit"]["integrity"] == "FULL"
        (saved := tmp_path / "attested.json").write_text(json.dumps(data["merkle_attest"]))
        key = (await agent.call("log_checkpoint"))["verifier_key"]
        assert run_cli_json("verify-bundle", saved, "--key", key)["kind"] == "attestation"

        await agent.call("audit_session_start", intent="go on", session_id="s2", continues="s1")
        assert "s2" in await agent.call_expecting_error(
            "action_record", "ERR_SESSION_SEALED", **action_fields
        )
        _, listed = await agent.collect_pages(
            "session_list", "sessions", limit=1, project=find_project_root(".")
        )
        assert (listed["successor"], listed["root_hash"], listed["intent_truncated"]) == (
            "s2",
            root,
            True,
        )

        execute_tampering(db, "UPDATE contents SET body = 'x' WHERE seq BETWEEN 2 AND 62")
        progress = []

        async def on_progress(done, total, message):
            progress.append((done, total))

        audit = (await agent.call_raw("merkle_audit", s1, progress_callback=on_progress))["data"]
        assert (audit["integrity"], audit["failed_count"]) == ("COMPROMISED", 61)
        assert len(audit["findings"]) == 50
        assert progress
        assert not (await agent.call("merkle_verify", action_id=action["id"], **s1))["valid"]


@pytest.mark.slow
async def test_session_summary_fits_in_a_response_and_filters_select_calls(db, log):
    await log.start_session("Clean up", session_id="s1")
    for number in range(200):
        command = f"rm -r {'directory' * 10}{number}"
        await log.record_action(
            session_id="s1", agent_id="a1", tool="Bash", input={"command": command}
        )
    await log.record_action(session_id="s1", agent_id="a1", tool="Read", status="denied")
    async with serve_stdio(db) as agent:
        data = await agent.call("session_summary", session_id="s1")
        assert (data["title"], data["denied_count"]) == ("Clean up", 1)
        assert len(data["flags"]) + data["flags_omitted_count"] == 200
        data = await agent.call("thought_record_list", type="tool_call", status="denied")
        assert [record["tool"] for record in data["records"]] == ["Read"]
        await agent.call_expecting_error("session_summary", "ERR_NOT_FOUND", session_id="absent")
