"""`colibri token`, and how a server treats tokens that have no event in the log."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec.structs import replace

import colibri
from colibri.api import tokens
from colibri.api.tokens import (
    Authenticator,
    create_token,
    list_tokens,
    revoke_tokens,
    update_tokens,
)
from colibri.store.backends import connect
from colibri.store.location import locate_store
from colibri.store.tokens import TokenFile, locate_tokens
from tests.support.processes import run_cli, run_cli_json
from tests.support.stores import execute_tampering, insert_forged_event, verify_store
from tests.support.team import make_stored_token, write_format_1_tokens


async def get_roles(db, *secrets):
    async with colibri.open_log(db, read_only=True) as log:
        principals = [await Authenticator(log).authenticate_secret(secret) for secret in secrets]
    return [principal and principal.role for principal in principals]


def edit_stored_tokens(db, edit):
    store = locate_store(db)
    with (
        closing(connect(store, write=True)) as conn,
        locate_tokens(store).edit_tokens(conn) as stored,
    ):
        edit(stored)


@pytest.mark.slow
@pytest.mark.sqlite
async def test_tokens_are_created_updated_listed_and_revoked(db):
    assert run_cli_json("token", "list", "--db", db) == {"tokens": []}
    secrets = [run_cli("token", "create", "ci\x1b[2J", "--db", db).stdout.strip()]
    secrets += [create_token(db, name).secret for name in ("b", "b", "c", "d")]
    created = run_cli_json("token", "create", "e", "--read-only", "--expires", "1h", "--db", db)
    assert (created["role"], created["read_only"]) == ("auditor", True)
    assert created["expires_at"] > created["created_at"]
    assert TokenFile(locate_store(db)).path.stat().st_mode & 0o077 == 0

    for selector in (list_tokens(db)[0].id, "b", secrets[3]):
        run_cli("token", "revoke", selector, "--db", db)
    assert "Already" in run_cli("token", "revoke", "b", "--db", db).stdout
    assert "Updated 1" in run_cli("token", "update", "d", "--role", "Monitor", "--db", db).stdout
    assert await get_roles(db, *secrets) == [None] * 4 + ["monitor"]
    table = run_cli("token", "list", "--db", db).stdout
    assert table.count("revoked") == 4
    assert "\x1b" not in table
    stored_bytes = b"".join(path.read_bytes() for path in db.parent.iterdir() if path.is_file())
    assert not any(secret in table or secret.encode() in stored_bytes for secret in secrets)
    arguments = ["token", "create", "a", "--db", db]
    assert "excludes" in run_cli(*arguments, "--read-only", "--role", "agent", expect=2).stderr
    db.write_text("some other file")
    assert "not a Colibri store" in run_cli(*arguments, expect=2).stderr


def test_invalid_arguments_change_nothing(db):
    token = create_token(db, "a").token
    for call in (
        lambda: create_token(db, ""),
        lambda: create_token(db, "b", role="admin"),
        lambda: create_token(db, "b", expires="0s"),
        lambda: update_tokens(db, "a", expires="soon"),
        lambda: update_tokens(db, "a"),
    ):
        with pytest.raises(colibri.InvalidParams):
            call()
    with pytest.raises(colibri.NotFound):
        revoke_tokens(db, "nobody")
    assert list_tokens(db) == [token]


async def test_every_change_is_logged_and_signed(db):
    token = create_token(db, "a", expires="1d").token
    update_tokens(db, token.id, role="collaborator", expires="never")
    revoke_tokens(db, "a")
    with pytest.raises(colibri.InvalidParams, match="revoked"):
        update_tokens(db, "a", role="agent")
    async with colibri.open_log(db, read_only=True) as log:
        events = [event.fields async for event in log.follow(0, live=False)]
        report = await log.verify()
    assert [(e.token_id, e.role, e.expires_at, e.revoked) for e in events] == [
        (token.id, "agent", token.expires_at, False),
        (token.id, "collaborator", None, False),
        (token.id, "collaborator", None, True),
    ]
    assert (report.valid, report.anchored_size) == (True, 4)


async def test_token_expires(db, monkeypatch):
    secret, now_ms = create_token(db, "a", expires="1h").secret, tokens.get_time_ms()
    assert await get_roles(db, secret) == ["agent"]
    monkeypatch.setattr(tokens, "get_time_ms", lambda: now_ms + 3_600_000)
    assert await get_roles(db, secret) == [None]
    update_tokens(db, "a", expires="1h")
    assert await get_roles(db, secret) == ["agent"]


async def test_editing_the_token_store_grants_nothing(db, caplog):
    kept, revoked = create_token(db, "a").secret, create_token(db, "b").secret
    revoke_tokens(db, "b")

    def raise_roles(stored):
        for digest, token in stored.items():
            stored[digest] = replace(token, role="auditor", read_only=True, revoked_at=None)
        stored |= make_stored_token("planted", role="collaborator", read_only=False)
        stored |= make_stored_token("planted as released", read_only=True)

    edit_stored_tokens(db, raise_roles)
    roles = await get_roles(db, kept, revoked, "planted", "planted as released")
    assert roles == ["agent", None, None, None]
    assert "no authentic event" in caplog.text
    states = [tokens.get_token_state(token) for token in list_tokens(db)]
    assert states == ["active", "revoked", "unlogged", "unlogged"]
    with pytest.raises(colibri.InvalidParams, match="not in the log"):
        update_tokens(db, "eve", role="agent")


async def test_forged_token_event_grants_nothing_even_after_later_writes(db):
    secret = create_token(db, "a").secret
    planted = make_stored_token("planted", role="auditor", read_only=True)
    edit_stored_tokens(db, lambda stored: stored.update(planted))
    for text in (secret, "planted"):
        token_hash = colibri.hash_content(colibri.hash_content(text))
        fields = {"token_id": "id", "token_hash": token_hash, "name": "a", "role": "auditor"}
        insert_forged_event(db, kind="token", **fields)
    for _ in range(2):
        assert await get_roles(db, secret, "planted") == ["agent", None]
        assert not (await verify_store(db)).valid
        create_token(db, "b")


@pytest.mark.sqlite
async def test_altered_token_event_grants_nothing(db):
    secret, other = create_token(db, "a").secret, create_token(db, "b").secret
    sql = "UPDATE events SET entry = replace(entry, '\"agent\"', '\"auditor\"') WHERE seq = 1"
    execute_tampering(db, sql)
    async with colibri.open_log(db, read_only=True) as log:
        assert await Authenticator(log).authenticate_secret(secret) is None
        assert await Authenticator(log).authenticate_secret(other)
        assert (await log.health()).status == "degraded"


@pytest.mark.sqlite
async def test_token_file_of_version_0_1_is_adopted_by_a_new_store(db):
    write_format_1_tokens(db, old=False)
    assert [token.role for token in list_tokens(db)] == ["agent"]
    async with colibri.open_log(db):
        assert await get_roles(db, "old") == ["agent"]


async def test_concurrent_creation_loses_no_token(db):
    with ThreadPoolExecutor(4) as pool:
        secrets = list(pool.map(lambda index: create_token(db, f"a{index}").secret, range(8)))
    assert await get_roles(db, *secrets) == ["agent"] * 8
