"""Every tool, resource, route, remote method and viewer page, called with every role.

Each interface must be listed here, so a new one fails a test until its access is checked. Calls
vary each argument over Ada's and another agent's ids. The roles that read everything call first, to
fill the server's caches and to show that the calls do reach the other agent's records.
"""

import asyncio
import json
import re
from contextlib import ExitStack
from datetime import UTC, datetime
from urllib.parse import urlencode

import httpx2
import msgspec
import pytest

import colibri
from colibri.access import writing
from colibri.access.principals import ROLES
from colibri.access.reader import DELEGATED_ATTRIBUTES, RestrictedReader
from colibri.api.access import METHOD_PERMISSIONS
from colibri.api.browsing import LogBrowser
from colibri.api.remote.methods import REMOTE_METHODS
from colibri.api.tokens import create_token
from colibri.append.batch import WriteBatch
from colibri.projections.reader import LogReader
from colibri.server.mcp import resources
from colibri.server.mcp.registry import discover_tools
from colibri.viewer.app import Viewer
from tests.support.mcp import serve_http
from tests.support.stores import execute_tampering
from tests.support.team import (
    COMMIT_ID,
    EDITED_FILE,
    MARKER,
    OTHER_AGENT,
    PROJECT,
    SHARED_TASK,
    find_leaks,
    make_team_store,
)
from tests.support.waiting import wait_until
from tests.support.wire import ENVELOPE, NEW, make_request

READERS, WRITERS = {"agent", "collaborator", "auditor"}, {"agent", "collaborator"}
ROLE_ORDER = ("auditor", "collaborator", "monitor", "agent")

RECORD_TOOLS = """
    thought_search thought_record_list task_list thought_get thought_tree session_list
    session_summary merkle_root merkle_proof merkle_verify merkle_attest merkle_audit
    merkle_diagnostics log_proof file_history
"""
LOG_TOOLS = "audit_verify_chain log_checkpoint server_health"
WRITE_TOOLS = (
    "thought_record thought_record_batch audit_session_start action_record merkle_finalize"
)
RESOURCE_PREFIXES = {resources.TASK_PREFIX: "task_id", resources.SESSION_PREFIX: "session_id"}
ROUTE_ROLES = {
    "POST /capture": WRITERS,
    "POST /v1/traces": WRITERS,
    "POST /v1/logs": WRITERS,
    "GET /metrics": {"auditor", "monitor"},
    "GET /viewer/": READERS,
}
OTHER_ROUTES = {"/mcp", "/api/{name}", "/healthz", "/"}
"""The first two are checked for each tool, resource and method. The others need no token."""
PAGE_PARAMETERS = {
    "/": "",
    "/tasks": "",
    "/sessions": "",
    "/task": "id=task_id at=seq",
    "/session": "id=session_id at=seq from=seq",
    "/event": "seq=seq",
    "/search": "q=query task=task_id session=session_id agent=agent_id",
    "/why": "q=history",
    "/verification": "",
    "/locate": "seq=seq",
    "/summary": "session=session_id day=day",
    "/proof": "seq=seq",
    "/content": "seq=seq",
    "/report": "task=task_id session=session_id",
}
"""Maps each page to its query parameters, and to the argument whose values each one takes."""
OTHER_PAGES = {"/style.css", "/viewer.js", "/icon.svg", "/changes", "/verify"}
"""These hold no record. test_sign_in.py checks that they need a sign-in."""

CONSTANT_ARGUMENTS = """
    type kind status source since until limit cursor offset newest_first flagged since_size
    expected_prev_hash tool input output context action_type occurred_at duration_ms
    input_tokens output_tokens cache_read_tokens cache_write_tokens content intent thoughts
    age by live after_hash checkpoint key allow_offline_archives include_altered last counts_calls
    cache_write_1h_tokens
    start end line local_file local_commit witnesses tsa_roots max_delay witnessed_since
"""
"""The arguments that cannot name anything of another agent."""


def list_argument_values(team):
    """Return the values to try for each argument. The first is one that Ada may use."""
    own, other = team.own, team.other
    record_ids = [own.ids[0], own.ids[-3], own.ids[-2], other.ids[0], other.ids[3], other.ids[-1]]
    return {
        "session_id": [
            own.sealed,
            own.open,
            own.joined,
            own.guest,
            own.sequel,
            other.sealed,
            other.open,
        ],
        "continues": [own.sealed, other.sealed],
        "task_id": [own.task, SHARED_TASK, other.task],
        "id": record_ids,
        "action_id": record_ids,
        "parent_id": record_ids,
        "agent_id": ["ada", OTHER_AGENT],
        "project": [PROJECT, f"{PROJECT}/{MARKER}"],
        "day": [datetime.now(UTC).date().isoformat()],
        "path": [EDITED_FILE],
        "history": [EDITED_FILE, f"{EDITED_FILE}:1", COMMIT_ID],
        "commit": [COMMIT_ID],
        "query": ["common", MARKER, other.sealed, other.ids[0], other.ids[0][:-6], "#3"],
        "model": ["own", MARKER],
        "call_id": ["call-1"],
        "parent_call_id": ["call-1"],
        "idempotency_key": ["key True True"],
        "seq": range(team.size + len(ROLES)),
        "after": [-1, 4],
        "action_seqs": [[*range(team.size)]],
        "text": [*record_ids, other.ids[0][:-6], "2", "3"],
        "prefix": [own.sealed[:6], other.sealed[:6]],
    }


def vary_arguments(team, names, required, defaults):
    """Yield calls with each of `names` at each value, and with the other agent's ids throughout."""
    values = list_argument_values(team)
    base = {name: values[name][0] for name in required if name in values}
    base |= {name: value for name, value in defaults.items() if name in names}
    yield base
    yield from (base | {name: value} for name in names for value in values.get(name, ()))
    for task_id in (SHARED_TASK, team.other.task):
        foreign = {"session_id": team.other.sealed, "task_id": task_id}
        foreign |= dict.fromkeys(("id", "action_id"), team.other.ids[task_id == SHARED_TASK])
        yield base | {name: value for name, value in foreign.items() if name in names}


@pytest.fixture(scope="module", params=["intact", "tampered"])
def team(request, tmp_path_factory):
    db = tmp_path_factory.mktemp("team") / "trail.db"
    team = asyncio.run(make_team_store(db))
    team.is_intact = request.param == "intact"
    names = {role: "ada" if role == "agent" else f"{MARKER}-{role}" for role in ROLES}
    secrets = {role: create_token(db, name, role=role).secret for role, name in names.items()}
    if not team.is_intact:  # so that findings and problems name the other agent's task and session
        execute_tampering(db, f"UPDATE contents SET body = '{MARKER} forged' WHERE seq IN (2, 3)")
        execute_tampering(db, "DELETE FROM task_events WHERE seq = 2")
    with ExitStack() as stack:
        url = stack.enter_context(serve_http(db, logs_error=not team.is_intact))
        team.clients = {
            role: stack.enter_context(
                httpx2.Client(
                    base_url=url.removesuffix("/mcp"),
                    headers={"authorization": f"Bearer {secrets[role]}"},
                    trust_env=False,
                    timeout=60,
                )
            )
            for role in ROLE_ORDER
        }
        yield team


def send_mcp_request(client, method, **params):
    """Return the whole response, with any notifications."""
    headers = {"accept": "application/json, text/event-stream", "mcp-protocol-version": NEW}
    headers |= {"mcp-method": method, "mcp-name": params.get("name") or params.get("uri") or "-"}
    request = make_request(1, method, **params, _meta=ENVELOPE | {"progressToken": 1})
    return client.post("/mcp", json=request, headers=headers).text


def assert_private(team, responses):
    """`responses` holds a (request, response) pair for each of Ada's calls."""
    leaks = [(r, leaks) for r, text in responses if (leaks := find_leaks(team, text, str(r)))]
    assert not leaks


def test_every_facade_method_declares_its_permission():
    assert {name for name in dir(colibri.Log) if name[0] != "_"} == METHOD_PERMISSIONS.keys()


def test_every_reader_method_is_filtered_or_known_to_need_no_filter():
    writer_methods = {"close", "reset", "record_append", "save_projections"}
    writer_methods |= {"invalidate_projections", "are_heads_consistent"}
    names = {name for name in vars(LogReader) if name[0] != "_"} - {"owner", "unrestricted"}
    assert names - vars(RestrictedReader).keys() - DELEGATED_ATTRIBUTES == writer_methods


def test_every_batch_method_is_filtered_or_known_to_need_no_filter():
    names = {name for name in vars(WriteBatch) if name[0] != "_"} - {"unrestricted"}
    unfiltered = names - vars(writing.RestrictedBatch).keys() - writing.DELEGATED_ATTRIBUTES
    # These return nothing, and are called only on the unrestricted batch.
    assert unfiltered == {"begin_batch", "clear_head_cache", "load_idempotency_hashes"}


async def test_every_tool_argument_resource_and_page_is_listed(sqlite_db):
    team = await make_team_store(sqlite_db)
    tools = discover_tools()
    assert {t.name for t in tools if t.writes} == set(WRITE_TOOLS.split())
    assert {t.name for t in tools if not t.writes} == {*RECORD_TOOLS.split(), *LOG_TOOLS.split()}
    names = {name for tool in tools for name in get_schema(tool)["properties"]}
    assert not names - list_argument_values(team).keys() - set(CONSTANT_ARGUMENTS.split())
    templates = {template.uri_template for template in resources.TEMPLATES}
    assert templates == {f"{prefix}{{{name}}}" for prefix, name in RESOURCE_PREFIXES.items()}
    async with colibri.open_log(sqlite_db) as log:
        paths = {route.path for route in Viewer(LogBrowser(log), bool).app.routes}
    assert paths == PAGE_PARAMETERS.keys() | OTHER_PAGES


def get_schema(tool):
    return tool.parser.build_schema(authenticated=True)


def call_tool_variants(team, role, tool, defaults):
    schema = get_schema(tool)
    return [
        (call, send_mcp_request(team.clients[role], "tools/call", name=tool.name, arguments=call))
        for call in vary_arguments(team, schema["properties"], schema["required"], defaults)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "tool", [t for t in discover_tools() if not t.writes], ids=lambda t: t.name
)
def test_reading_tool(team, tool):
    responses = {role: call_tool_variants(team, role, tool, {"kind": "all"}) for role in ROLE_ORDER}
    assert all("ERR_FORBIDDEN" in text for _, text in responses["monitor"])
    for role in READERS:
        assert '"ok":true' in responses[role][0][1]
        assert not any("ERR_FORBIDDEN" in text for _, text in responses[role])
    assert_private(team, responses["agent"])
    successes = {r: sum('"ok":true' in text for _, text in responses[r]) for r in READERS}
    if tool.name in RECORD_TOOLS.split():
        has_leak = any(find_leaks(team, text, str(call)) for call, text in responses["auditor"])
        assert has_leak or successes["auditor"] > successes["agent"]
    elif not team.is_intact and tool.name != "log_checkpoint":
        assert any(find_leaks(team, text, str(call)) for call, text in responses["auditor"])


@pytest.mark.slow
def test_resources_and_tool_lists(team):
    values = list_argument_values(team)
    uris = [p + value for p, name in RESOURCE_PREFIXES.items() for value in values[name]]
    requests = [("resources/read", {"uri": uri}) for uri in (resources.CHECKPOINT_URI, *uris)]
    requests.append(("resources/list", {}))
    for role, client in team.clients.items():
        responses = [(p, send_mcp_request(client, method, **p)) for method, p in requests]
        assert {"ERR_FORBIDDEN" in text for _, text in responses} == {role not in READERS}
        has_leak = any(find_leaks(team, text, str(params)) for params, text in responses)
        assert has_leak == (role in ("auditor", "collaborator"))
        listed = set(re.findall(r'"name":"(\w+)"', send_mcp_request(client, "tools/list")))
        listed.discard("colibri")  # the server's name
        assert listed == {
            t.name for t in discover_tools() if role in (WRITERS if t.writes else READERS)
        }


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGE_PARAMETERS)
def test_viewer_page(team, page):
    values = list_argument_values(team)
    pairs = [pair.split("=") for pair in PAGE_PARAMETERS[page].split()]
    base = {key: values[name][0] for key, name in pairs if key in ("id", "q")}
    queries = [urlencode(base | {key: value}) for key, name in pairs for value in values[name]] + [
        ""
    ]
    for role, client in team.clients.items():
        wait_until(lambda client=client: "<progress" not in client.get("/viewer/verification").text)
        tried = queries if role in ("agent", "collaborator") else queries[:2]
        responses = {query: client.get(f"/viewer{page}?{query}") for query in tried}
        statuses = {response.status_code for response in responses.values()}
        assert statuses == {403} if role not in READERS else statuses <= {200, 307, 400, 404}
        texts = [(query, f"{r.headers.get('location')} {r.text}") for query, r in responses.items()]
        if role == "agent":
            assert min(statuses) < 400
            assert responses[""].status_code == 200 or pairs
            assert_private(team, texts)
            assert str(team.db.parent) not in str(texts) or not team.is_intact
            assert not (team.is_intact and "This log is broken" in str(texts))
        elif role == "collaborator":
            texts = [(q, text.replace(f"{MARKER}-{role}", "")) for q, text in texts]
            assert any(find_leaks(team, text, query) for query, text in texts)


@pytest.mark.slow
def test_every_route(team):
    message = team.clients["agent"].get("/absent").json()["error"]["message"]
    listed = {route.split()[1].rstrip("/") for route in ROUTE_ROLES} | OTHER_ROUTES
    assert set(message.rstrip(".").partition("are ")[2].split(", ")) == listed
    for route, roles in ROUTE_ROLES.items():
        for role, client in team.clients.items():
            response = client.request(*route.split(), json={"events": []})
            assert response.status_code == (200 if role in roles else 403), (route, role)
        response = client.request(*route.split(), json={}, headers={"authorization": ""})
        assert response.status_code == 401


def call_method_variants(team, role, method):
    fields = msgspec.structs.fields(method.arguments_type)
    names, required = [f.name for f in fields], [f.name for f in fields if f.required]
    assert not set(names) - list_argument_values(team).keys() - set(CONSTANT_ARGUMENTS.split())
    defaults = {"kind": "all", "live": False, "newest_first": False, "include_altered": True}
    defaults |= {"start": 0, "end": team.size, "last": 5, "counts_calls": True, "by": "session"}
    if method.writes:
        thought = {"type": "plan", "task_id": SHARED_TASK, "agent_id": "ada", "content": "own"}
        defaults |= {"type": "plan", "content": "own", "tool": "Bash", "intent": "own", "age": "0s"}
        defaults["thoughts"] = [thought | {"session_id": team.other.open}]
    return [
        (call, team.clients[role].post(f"/api/{method.name}", json=call))
        for call in vary_arguments(team, names, required, defaults)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, m in REMOTE_METHODS.items() if not m.writes])
def test_reading_remote_method(team, name):
    responses = {r: call_method_variants(team, r, REMOTE_METHODS[name]) for r in ROLE_ORDER}
    roles = READERS - {"agent"} if METHOD_PERMISSIONS.get(name) == "read_all" else READERS
    for role, pairs in responses.items():
        assert {"ERR_FORBIDDEN" in response.text for _, response in pairs} == {role not in roles}
        assert pairs[0][1].status_code == (200 if role in roles else 403)
    assert_private(team, [(call, response.text) for call, response in responses["agent"]])
    if name in ("list_records", "stream_record_range", "resolve_id", "summary"):
        assert any(find_leaks(team, r.text, str(call)) for call, r in responses["auditor"])
    path = f"/api/{name}"
    assert team.clients["agent"].post(path, headers={"authorization": ""}).status_code == 401


def list_foreign_records(team):
    """Return the other agent's sessions and their records, as an auditor reads them."""
    return [
        send_mcp_request(
            team.clients["auditor"], "resources/read", uri=resources.SESSION_PREFIX + id
        )
        for id in (team.other.sealed, team.other.open)
    ]


@pytest.mark.slow
def test_writing_tools_and_capture(team):
    """This test and the next are last, as they change the store."""
    before, responses = list_foreign_records(team), []
    thought = {"type": "plan", "content": "own", "task_id": SHARED_TASK}
    for tool in discover_tools():
        if tool.writes:
            defaults = {"type": "plan", "content": "own", "tool": "Bash", "intent": "own"}
            defaults["thoughts"] = [thought, thought | {"session_id": team.other.open}]
            responses += call_tool_variants(team, "agent", tool, defaults)
            for role in set(ROLES) - WRITERS:
                texts = [text for _, text in call_tool_variants(team, role, tool, defaults)]
                assert all("ERR_FORBIDDEN" in text for text in texts)
    event = {"intent": "own", "tool": "Bash", "project": PROJECT, "greets": True, "seals": True}
    for index, id in enumerate(list_argument_values(team)["session_id"]):
        body = {"events": [event | {"key": f"key {index}", "session_id": id}]}
        response = team.clients["agent"].post("/capture", json=body)
        responses.append((body, response.text))
        (result,) = response.json()["data"]["outcomes"]
        assert (
            "refusal" in result
            if MARKER in id or id == team.own.guest
            else "own-task" in result["greeting"]
        )
    assert_private(team, responses)
    assert list_foreign_records(team) == before
    arguments = thought | {"session_id": team.other.open}
    text = send_mcp_request(
        team.clients["collaborator"], "tools/call", name="thought_record", arguments=arguments
    )
    assert json.loads(text)["result"]["structuredContent"]["ok"]


@pytest.mark.slow
def test_writing_remote_methods(team):
    before = list_foreign_records(team)
    for method in REMOTE_METHODS.values():
        if method.writes:
            pairs = call_method_variants(team, "agent", method)
            assert_private(team, [(call, response.text) for call, response in pairs])
            for role in set(ROLES) - WRITERS:
                assert {r.status_code for _, r in call_method_variants(team, role, method)} == {403}
    assert list_foreign_records(team) == before
