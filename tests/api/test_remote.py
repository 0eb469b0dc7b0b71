"""What only a remote log has: retries, resumed streams, its token, and the command line."""

import asyncio
import inspect
import json
import socket
import subprocess
import threading
from contextlib import aclosing, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import msgspec
import pytest

import colibri
from colibri.api.access import METHOD_PERMISSIONS
from colibri.api.record_stream import stream_records
from colibri.api.remote.methods import REMOTE_METHODS
from colibri.api.remote.protocol import make_error_frame, make_result_frame
from colibri.cli.catalog import COMMANDS, STORE_OPTIONAL_COMMANDS
from colibri.core import errors
from tests.support.http_proxy import start_cutting_proxy
from tests.support.processes import COLIBRI, run_cli
from tests.support.repositories import Agent, Repository
from tests.support.servers import run_server
from tests.support.stores import (
    copy_store,
    execute_tampering,
    make_varied_store,
    record_thought,
)
from tests.support.tls import write_certificate

COMPOSED_METHODS = {"keep_indexed", "merkle_audit", "search", "session", "verify"}
COMPOSED_METHODS |= {"commit_history", "file_history"}


def create_token(db, name="a1", role="collaborator"):
    return run_cli("token", "create", name, "--role", role, "--db", db).stdout.strip()


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    directory = tmp_path_factory.mktemp("team")
    db = directory / "trail.db"
    asyncio.run(make_varied_store(db))
    token = create_token(db)
    with run_server(db, directory, "--verify-every", "off") as server:
        server.db, server.token = db, token
        yield server


@pytest.fixture
def environment(team, monkeypatch):
    monkeypatch.setenv("COLIBRI_URL", team.url)
    monkeypatch.setenv("COLIBRI_TOKEN", team.token)


@contextmanager
def run_mock_server(responses, **headers):
    """Yield a URL that cycles through (status, body) `responses`, and the requested paths."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            status, body = responses[len(paths) % len(responses)]
            paths.append(self.path)
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(status)
            for name, value in {"content-length": len(body), **headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", paths
        finally:
            server.shutdown()


async def open_and_close(url, **options):
    async with colibri.open_log(url, **{"token": "colibri_x", "busy_timeout": 0.2} | options):
        pass


def test_table_has_every_method_that_a_token_may_call_and_no_other():
    methods = {name: method for name, method in REMOTE_METHODS.items() if method.is_log_method}
    permitted = {name for name, value in METHOD_PERMISSIONS.items() if value != "operate"}
    assert set(methods) == permitted - COMPOSED_METHODS
    for name, method in REMOTE_METHODS.items():
        assert method.writes == (METHOD_PERMISSIONS.get(name) == "write")
        assert "PathLike" not in str(method.arguments_type.__annotations__)
        assert method.result_decoders


def test_every_error_class_survives_the_encoding():
    for _, error_class in inspect.getmembers(errors, inspect.isclass):
        if issubclass(error_class, colibri.ColibriError):
            decoded = make_error_frame(error := error_class("text")).error.make_exception()
            assert (type(decoded), str(decoded)) == (error_class, str(error))


@pytest.mark.slow
async def test_retry_after_a_cut_response_records_once(team):
    thought = {"type": "plan", "task_id": "cut", "content": "same"}
    async with (
        start_cutting_proxy(team.port) as proxy,
        colibri.open_log(proxy.url, token=team.token) as log,
    ):
        for call in (
            lambda: log.record_thought(**thought),
            lambda: log.record_thought(**thought),
            lambda: log.record_thoughts([{"agent_id": "a1", **thought}]),
            lambda: log.start_session("Unnamed"),
            lambda: log.start_session("Named", session_id="cut"),
            lambda: log.record_action(session_id="cut", tool="shell", input={"token": "abc123abc"}),
            lambda: log.merkle_finalize("cut"),
        ):
            size, cut_count = await log.size(), proxy.cut_count
            proxy.cuts = [0, 20, 140]  # before the response, in its headers, and in its body
            await call()
            assert (await log.size(), proxy.cut_count) == (size + 1, cut_count + 3)
        proxy.cuts = [0]
        with pytest.raises(colibri.SessionExists):
            await log.start_session("Named", session_id="cut")


async def test_exhausted_retries_say_whether_the_outcome_is_known(team):
    async with (
        start_cutting_proxy(team.port) as proxy,
        colibri.open_log(proxy.url, token=team.token, busy_timeout=0.2) as log,
    ):
        proxy.cuts = [0] * 99
        with pytest.raises(colibri.StorageError, match="outcome of record_thought is unknown"):
            await record_thought(log, task_id="unknown")
        proxy.cuts = []
        assert (await log.chain_head("unknown")).length == 1
    with socket.socket() as unreachable, pytest.raises(colibri.Busy, match="nothing was written"):
        unreachable.bind(("127.0.0.1", 0))  # it never listens
        await open_and_close(f"http://127.0.0.1:{unreachable.getsockname()[1]}")


async def test_busy_store_after_a_lost_response_is_an_unknown_outcome():
    frames = make_result_frame(1), make_error_frame(colibri.Busy("locked"))
    size, busy = (msgspec.json.encode(frame) + b"\n" for frame in frames)
    responses = [(200, size), (422, busy), (504, b""), (422, busy)]
    with run_mock_server(responses) as (url, _):
        async with colibri.open_log(url, token="colibri_x") as log:
            with pytest.raises(colibri.Busy):
                await record_thought(log)
            with pytest.raises(colibri.StorageError, match="unknown"):
                await record_thought(log)


async def test_cut_streams_resume_without_a_gap_or_a_repeat(team):
    async def collect_records(**options):
        return [r async for page in stream_records(log, filters, **options) for r in page]

    async def collect_hits():
        pages = log.search_stream("resumed", limit=400)
        return [hit.id async for page in pages for hit in getattr(page, "records", [])]

    async def collect_events():
        return [event async for event in log.follow(first.seq, live=False)]

    async with (
        start_cutting_proxy(team.port) as proxy,
        colibri.open_log(proxy.url, token=team.token) as log,
    ):
        filters = {"task_id": "long"}
        first, *_ = await log.record_thoughts(
            [colibri.NewThought("plan", "long", "a1", f"resumed {n}") for n in range(1100)]
        )
        for collect, cuts in [
            (collect_events, [5000, 0, 70_000]),
            (collect_records, [None, 510_000]),  # in the second page
            (lambda: collect_records(newest_first=True), [None, 510_000]),
            (collect_hits, [None, 5000]),
        ]:
            expected, proxy.cuts, proxy.cut_count = await collect(), [*cuts], 0
            assert len(expected) >= 1099
            assert await collect() == expected
            assert proxy.cut_count == len(cuts) - cuts.count(None)
        proxy.cuts = [200]
        assert await log.verify()


@pytest.mark.slow
async def test_follow_and_writes_continue_across_restarts(db, tmp_path):
    token, backup = create_token(db), copy_store(db, tmp_path / "backup/trail.db")
    with run_server(db, tmp_path) as server:
        async with (
            colibri.open_log(server.url, token=token) as log,
            aclosing(log.follow(await log.size() - 1)) as events,
        ):
            for stop_server in (server.stop, server.kill):
                await record_thought(log, "before")
                assert (await anext(events)).content == "before"
                next_event = asyncio.ensure_future(anext(events))
                await asyncio.to_thread(stop_server)
                assert " ERROR " not in server.read_log()
                write = asyncio.create_task(record_thought(log, "during"))
                await asyncio.to_thread(server.start)
                assert (await next_event).seq == (await write).seq
            next_event = asyncio.ensure_future(anext(events))
            await asyncio.to_thread(server.stop)
            copy_store(backup, db)
            await asyncio.to_thread(server.start)
            with pytest.raises(colibri.Conflict, match="another history"):
                await next_event


async def test_agent_follows_only_its_own_records_until_its_token_is_revoked(team):
    token = create_token(team.db, "private", "agent")
    async with (
        colibri.open_log(team.url, token=token) as log,
        aclosing(log.follow()) as events,
    ):
        record = await log.record_thought(type="plan", task_id="t1", content="mine")
        assert (await anext(events)).fields.agent_id == record.agent_id == "private"
        assert [r.id async for page in stream_records(log, {}) for r in page] == [record.id]
        with pytest.raises(colibri.Forbidden, match="writes as 'private'"):
            await record_thought(log, agent_id="a1")
        run_cli("token", "revoke", "private", "--db", team.db)
        with pytest.raises(colibri.Forbidden, match="revoked"):
            await anext(events)
    assert " ERROR " not in team.read_log()


async def test_token_is_sent_to_no_other_address(team, monkeypatch):
    with run_mock_server([(200, b"")]) as (other_url, other_paths):
        with pytest.raises(colibri.InvalidParams, match="plaintext"):
            await open_and_close(other_url.replace("127.0.0.1", "0.0.0.0"))  # not a loopback name
        monkeypatch.setenv("HTTP_PROXY", other_url)
        monkeypatch.delenv("NO_PROXY", raising=False)
        monkeypatch.delenv("no_proxy", raising=False)
        await open_and_close(f"{team.url}/mcp", token=team.token)
        with (
            run_mock_server([(307, b"")], location=f"{other_url}/api/size") as (url, _),
            pytest.raises(colibri.StorageError, match="redirect"),
        ):
            await open_and_close(url)
    assert other_paths == []


async def test_wrong_server_token_or_option_is_named(team):
    for status, text in ((200, "not a Colibri server"), (404, "HTTP 404"), (503, "HTTP 503")):
        with (
            run_mock_server([(status, b"<html>\n")]) as (url, _),
            pytest.raises(colibri.ColibriError, match=text),
        ):
            await open_and_close(url)
    for options, text in [
        ({}, "unknown, expired or revoked"),
        ({"token": None}, "COLIBRI_TOKEN"),
        ({"mask_thoughts": False}, "set them on the server"),
    ]:
        with pytest.raises(colibri.ColibriError, match=text):
            await open_and_close(team.url, **options)


@pytest.mark.slow
async def test_https_needs_a_trusted_certificate(db, tmp_path, monkeypatch, unblocked):
    chain, key = write_certificate(tmp_path)
    token = create_token(db)
    with run_server(db, tmp_path, "--tls-cert", chain, "--tls-key", key) as server:
        with pytest.raises(colibri.StorageError, match="not trusted"):
            await open_and_close(server.url, token=token)
        monkeypatch.setenv("SSL_CERT_FILE", str(chain))
        async with colibri.open_log(server.url, token=token) as log:
            assert (await record_thought(log)).content == "a thought"


def test_endpoint_rejects_other_methods_and_malformed_arguments(team, tmp_path):
    headers = {"Authorization": f"Bearer {team.token}", "Content-Type": "application/json"}
    with httpx2.Client(base_url=team.url, headers=headers, trust_env=False) as http:
        for name in ("export", "backup", "erase", "runtime", "__init__"):
            assert http.post(f"/api/{name}", json={"path": str(tmp_path / "x")}).status_code == 404
        for name, body in [
            *(("size", body) for body in ("", "[]", '{"log": 1}', "[" * 9999)),
            ("get_record", "{}"),
            ("load_page_calls", json.dumps({"action_seqs": [2**63]})),
            ("record_action", '{"session_id": "s", "tool": "t", "input": %s}' % ("[" * 9999)),
        ]:
            response = http.post(f"/api/{name}", content=body)
            assert response.json()["error"]["code"] == "INVALID_PARAMS"


@pytest.mark.slow
def test_history_uses_the_clients_repository_and_none_of_the_servers_files(
    team, environment, tmp_path, monkeypatch
):
    repository = Repository.create(tmp_path / "project", {"app.py": "a = 1\n"})
    agent = Agent(tmp_path / "spool.db", repository, "history")  # COLIBRI_URL takes precedence
    with agent.run_turn("Add b"):
        agent.replace_text("app.py", "a = 1\n", "a = 1\nb = 2\n")
    repository.commit_all_files()
    repository.write_files({"app.py": "import os\na = 1\nb = 2\n"})
    monkeypatch.chdir(repository.root)
    for command, text in [
        ("why app.py:3", "Add b"),
        ("why app.py", "Add b"),
        ("why HEAD", "Add b"),
        ("diff history", "+b = 2"),
    ]:
        output = run_cli(*command.split()).stdout
        assert text in output
        assert output == run_cli(*command.split(), "--db", team.db).stdout

    (secret_file := tmp_path / "secret.txt").write_text("on the server\n")
    (link := tmp_path / "link").symlink_to(secret_file)
    local_file = {"checkout": {"root": "/", "project": "/"}, "old_names": {}}
    headers, url = {"Authorization": f"Bearer {team.token}"}, f"{team.url}/api/query_file_history"
    for arguments, status in [
        ({}, 200),
        ({"local_file": local_file}, 200),
        ({"local_file": local_file | {"text": "a", "line_index": 1}}, 422),
    ]:
        arguments |= {"path": str(link), "line": 1}
        response = httpx2.post(url, json=arguments, headers=headers, trust_env=False)
        assert response.status_code == status
        assert "secret.txt" not in response.text
        assert "on the server" not in response.text


async def test_environment_selects_the_server_and_creates_no_store(
    team, environment, scratch_home, tmp_path
):
    async with colibri.open_log() as log:
        record = await record_thought(log, "from the environment")
        for call in (
            lambda: log.export(tmp_path / "bundle"),
            lambda: log.backup(tmp_path / "backup"),
            lambda: log.erase(record.id, reason="test"),
            lambda: log.acknowledge("test"),
            lambda: colibri.import_bundle(tmp_path / "bundle", key="key"),
        ):
            with pytest.raises(colibri.Forbidden, match="needs the store itself"):
                await call()
    async with colibri.open_log(team.db, read_only=True) as store:
        assert (await store.get_record(record.id)).content == record.content
    assert [*scratch_home.rglob("*"), *tmp_path.iterdir()] == []


@pytest.mark.slow
def test_commands_print_the_same_for_a_server_as_for_its_store(team, environment, scratch_home):
    with colibri.CaptureSession("Calls", agent_id="a1", task_id="cli") as session:
        session.record(len)("rm -rf /")
        session.record_model_call("m1", input_tokens=3)
    prefix = session.session_id[:8]
    text = run_cli("record", "--type", "plan", "--task", "cli", "--agent", "a1", "--json", "hi")
    seq = json.loads(text.stdout)["seq"]
    for command in [
        f"log --session {prefix}",
        "log -n 30 --newest-first --json",
        "log --flagged --since today",
        "search hi --json",
        f"show {seq}",
        f"prove {seq}",
        f"seal {prefix}",
        "summary --since today --json",
        *("usage --by model", "tasks --json", "sessions --json", "hold --list", "checkpoint"),
        "witness list --json",
    ]:
        output = run_cli(*command.split()).stdout
        assert output == run_cli(*command.split(), "--db", team.db).stdout
    assert json.loads(run_cli("status", "--db", team.url, "--json").stdout)["status"] == "ok"
    sql = "UPDATE contents SET body = ? WHERE seq = ?"
    execute_tampering(team.db, sql, ["forged", seq])
    for command in ("verify", "log --task cli", f"show {seq}"):
        run_cli(*command.split(), expect=1)
    run_cli("log", "--session", prefix)
    execute_tampering(team.db, sql, ["hi", seq])
    run_cli("verify")
    command = [COLIBRI, "log", "--follow", "--task", "cli", "-n", "1", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as follower:
        try:
            assert json.loads(follower.stdout.readline())["content"] == "hi"
            run_cli("record", "--type", "plan", "--task", "cli", "live")
            assert json.loads(follower.stdout.readline())["content"] == "live"
        finally:
            follower.kill()
    assert [*scratch_home.rglob("trail.db")] == []


@pytest.mark.slow
def test_command_that_needs_the_store_says_so(environment, scratch_home, tmp_path):
    (records := tmp_path / "records.jsonl").write_text(
        '{"type": "plan", "task_id": "t", "agent_id": "a", "content": "c"}\n'
    )
    storeless = {"demo", "completion", "restore", "verify-bundle"}
    subcommands = {"token": "token create a", "witness": "witness sync"}
    commands = [
        *(subcommands.get(n, n) for n in set(COMMANDS) - STORE_OPTIONAL_COMMANDS - storeless),
        *("view", "report --task t1 -o r.html", "hold --task t1 --reason r", f"import {records}"),
    ]
    for command in commands:
        stderr = run_cli(*command.split(), expect=2, cwd=tmp_path).stderr
        assert "needs the store itself" in " ".join(stderr.split()), command
    assert [*scratch_home.rglob("trail.db*")] == []
