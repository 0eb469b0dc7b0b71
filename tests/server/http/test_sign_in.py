"""The viewer on the team server, and changes to a token during open requests."""

import asyncio
from contextlib import AsyncExitStack, contextmanager

import httpx2
import pytest

import colibri
from colibri.api.tokens import create_token, revoke_tokens, update_tokens
from tests.support.mcp import connect_http, serve_http
from tests.support.team import MARKER, SHARED_TASK, find_leaks, make_team_store
from tests.support.viewer import find_chromium, launch_chromium
from tests.support.waiting import wait_until
from tests.support.wire import ENVELOPE, NEW, make_initialize_request, make_request
from tests.support.witnesses import run_witness


@pytest.fixture(scope="module")
def team(tmp_path_factory):
    team = asyncio.run(make_team_store(tmp_path_factory.mktemp("team") / "trail.db"))
    with serve_http(team.db) as team.url:
        team.base_url = team.url.removesuffix("mcp")
        yield team


@contextmanager
def open_client(base_url, **headers):
    with httpx2.Client(base_url=base_url, headers=headers, trust_env=False, timeout=20) as client:
        yield client


def sign_in(client, secret, next_link="", **headers):
    return client.post(
        "/viewer/sign-in", data={"token": secret, "next": next_link}, headers=headers
    )


def test_every_page_needs_a_sign_in(team):
    with open_client(team.base_url) as client:
        for path in ("", "tasks", "event?seq=2", "content?seq=2", "changes", "viewer.js", "absent"):
            response = client.get(f"/viewer/{path}")
            assert (response.status_code, "Sign in" in response.text) == (401, True)
            assert response.headers["cache-control"] == "no-store"
        assert client.post("/viewer/verify").status_code == 401
        assert client.get("/", follow_redirects=True).url.path == "/viewer/"
        assert client.get("/viewer/a/b", follow_redirects=True).url.path == "/viewer/"
        assert sign_in(client, "colibri_guess").status_code == 401
        assert sign_in(client, create_token(team.db, "m", role="monitor").secret).status_code == 403
        assert client.post("/viewer/sign-in", content=b"x" * 20_000).status_code == 413
        assert not client.cookies


def test_cookie_stands_for_the_token_in_the_viewer_only_until_sign_out(team):
    secret = create_token(team.db, "ada").secret
    with open_client(team.base_url) as client:
        response = sign_in(client, f" {secret}\n", "task?id=own-task")
        assert (response.status_code, response.headers["location"]) == (303, "./task?id=own-task")
        cookie = response.headers["set-cookie"]
        assert {"HttpOnly", "SameSite=lax"} <= set(cookie.split("; "))
        assert secret not in cookie
        assert "own-task" in client.get("/viewer/tasks").text
        assert client.post("/capture", json={"events": []}).status_code == 401
        assert client.get("/viewer/sign-out").status_code == 200
        assert client.get("/viewer/tasks").status_code == 200
        assert client.post("/viewer/sign-out").status_code == 303
        assert not client.cookies
        replayed = client.get("/viewer/tasks", headers={"cookie": cookie.partition(";")[0]})
        assert replayed.status_code == 401


def test_other_origins_hosts_and_destinations_are_refused(team):
    secret = create_token(team.db, "ada").secret
    with open_client(team.base_url) as client:
        for origin in ("https://other.example", "null"):
            assert sign_in(client, secret, origin=origin).status_code == 403
        for link in ("//other.example", "https://other.example", "../mcp", "\\x", "a?\r\nb"):
            assert sign_in(client, secret, link).headers["location"] == "./"
        for path in ("sign-out", "verify"):
            response = client.post(f"/viewer/{path}", headers={"origin": "https://other.example"})
            assert response.status_code == 403
        assert client.get("/viewer/", headers={"host": "other.example"}).status_code == 421
        assert client.get("/viewer/").status_code == 200


@pytest.mark.slow
def test_cookie_is_secure_behind_a_tls_proxy(db):
    secret = create_token(db, "ada").secret
    with serve_http(db, "--behind-proxy") as url, open_client(url.removesuffix("mcp")) as client:
        cookie = sign_in(client, secret).headers["set-cookie"]
    assert cookie.startswith("__Host-")
    assert "Secure" in cookie.split("; ")


@pytest.mark.parametrize("change", ["revocation", "role", "expiry"])
def test_change_to_a_token_ends_its_streams_and_sessions(team, change):
    secret = create_token(team.db, "ada", role="collaborator").secret
    headers = {"authorization": f"Bearer {secret}", "accept": "application/json, text/event-stream"}
    listen = make_request(1, "subscriptions/listen", notifications={}, _meta=ENVELOPE)
    listen_headers = {"mcp-protocol-version": NEW, "mcp-method": "subscriptions/listen"}
    with open_client(team.base_url) as browser, open_client(team.base_url, **headers) as client:
        sign_in(browser, secret)
        assert MARKER in browser.get("/viewer/tasks").text
        response = client.post("/mcp", json=make_initialize_request())
        session = {"mcp-session-id": response.headers["mcp-session-id"]}
        with (
            browser.stream("GET", "/viewer/changes") as changes,
            client.stream("POST", "/mcp", json=listen, headers=listen_headers) as subscription,
            client.stream("GET", "/mcp", headers=session) as notifications,
        ):
            if change == "revocation":
                revoke_tokens(team.db, secret)
            else:
                update_tokens(
                    team.db, secret, **{"role": "agent"} if change == "role" else {"expires": "1s"}
                )
            for stream in (changes, subscription, notifications):
                assert stream.status_code == 200
                stream.read()  # returns when the server ends the stream
        page = browser.get("/viewer/tasks")
        assert (page.status_code, MARKER in page.text) == (200 if change == "role" else 401, False)
        assert client.get("/mcp", headers=session).status_code == (404 if change == "role" else 401)


@pytest.mark.filterwarnings("ignore:resources/subscribe is removed")
@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_agent_is_notified_only_of_its_own_records(team, mode):
    uris, notified = (
        [f"colibri://tasks/{MARKER}-{mode}", f"colibri://tasks/own-{mode}"],
        asyncio.Queue(),
    )

    async def on_notification(message):
        if uri := getattr(message.params, "uri", None):
            notified.put_nowait(uri)

    secret, thought = create_token(team.db, "ada").secret, {"type": "plan", "content": "text"}
    async with (
        colibri.open_log(team.db) as log,
        connect_http(team.url, secret, mode=mode, message_handler=on_notification) as agent,
        AsyncExitStack() as stack,
    ):
        if mode == "legacy":
            for uri in uris:
                await agent.client.subscribe_resource(uri)
        else:
            await stack.enter_async_context(agent.client.listen(resource_subscriptions=uris))
        await log.record_thought(**thought, task_id=f"{MARKER}-{mode}", agent_id="bob")
        for _ in range(2):  # the second notification follows everything from the first poll
            await agent.call("thought_record", **thought, task_id=f"own-{mode}")
            assert await asyncio.wait_for(notified.get(), 20) == uris[1]


@pytest.mark.slow
def test_capture_sessions_of_one_token_keep_their_names(team, monkeypatch):
    monkeypatch.setenv("COLIBRI_URL", team.url)
    monkeypatch.setenv("COLIBRI_TOKEN", create_token(team.db, "shop").secret)
    for name in ("triage", "refunds"):
        with colibri.CaptureSession("work", agent_id=name) as session:
            session.record(tool="len")(len)("text")
    with colibri.open_log_sync(team.db, read_only=True) as log:
        records = log.list_records(kind="action", agent_id="shop").records
    assert {record.agent_id for record in records} == {"shop/triage", "shop/refunds"}


@pytest.mark.slow
@pytest.mark.skipif(not find_chromium(), reason="Chromium is not installed")
def test_sign_in_live_updates_and_sign_out_in_a_browser(team):
    secret, urls = create_token(team.db, "ada").secret, []
    with launch_chromium() as browser, colibri.open_log_sync(team.db) as log:
        page = browser.new_page()
        page.on("request", lambda request: urls.append(request.url))
        page.goto(f"{team.base_url}viewer/task?id={SHARED_TASK}")
        page.get_by_label("Token").fill(secret)
        page.get_by_role("button", name="Sign in").click()
        page.get_by_text("common own thought").first.wait_for()
        for name, content in (("bob", MARKER), ("ada", "arrived live")):
            log.record_thought(type="plan", task_id=SHARED_TASK, agent_id=name, content=content)
        page.get_by_text("arrived live").first.wait_for()
        assert not find_leaks(team, page.content())
        assert "This log is broken" not in page.content()
        assert page.evaluate("document.cookie") == ""
        page.get_by_role("button", name="Sign out").click()
        page.get_by_label("Token").fill(secret)
        page.get_by_role("button", name="Sign in").click()
        page.get_by_role("button", name="Live").wait_for()
        revoke_tokens(team.db, secret)
        page.get_by_label("Token").wait_for()
    assert not any(secret in url for url in urls)


async def test_overview_says_how_far_a_witness_has_signed(team, tmp_path):
    secret = create_token(team.db, "auditor", role="auditor").secret
    async with colibri.open_log(team.db) as log:
        with run_witness(tmp_path, (await log.checkpoint()).verifier_key) as witness:
            await log.add_witness(witness.url, key=witness.key)
            await log.sync_witnesses()
            (status,) = await log.list_witnesses()
            with open_client(team.base_url, Authorization=f"Bearer {secret}") as client:
                page = client.get("/viewer/").text
            await log.remove_witness(status.id)
    assert f"signed events 0 to {status.witnessed_size - 1}, as of" in page


def test_an_agents_first_visit_reuses_a_passed_verification(team):
    def read_overview(secret):
        with open_client(team.base_url, Authorization=f"Bearer {secret}") as client:
            return client.get("/viewer/").text

    for name, role in ("reader", "auditor"), ("first", "agent"):
        secret = create_token(team.db, name, role=role).secret
        wait_until(lambda secret=secret: "checked at" in read_overview(secret))
    page = read_overview(create_token(team.db, "second").secret)  # its token is a newer event
    assert "not verified yet" in page
    assert MARKER not in page
