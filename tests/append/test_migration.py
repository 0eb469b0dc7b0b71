"""Upgrading from the real 0.1.0, which is built from the Git history."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest

import colibri
from colibri.api.tokens import Authenticator, update_tokens
from colibri.store.location import locate_store
from tests.support.hooks import make_call_payload, run_hook
from tests.support.mcp import serve_http
from tests.support.processes import ROOT, run_cli_json
from tests.support.stores import (
    connect_database,
    execute_tampering,
    get_finding_kinds,
    insert_forged_event,
    make_store,
    record_thought,
    verify_store,
)

RELEASE_COMMIT = "e2acf48"
RECORD = "log.record_thought(type='plan', task_id='t1', agent_id='a1', content='from 0.1.0')"
OPEN = "import colibri, os, sys\nwith colibri.open_log_sync(sys.argv[1]) as log:\n    "


@pytest.fixture(scope="session")
def release_directory(tmp_path_factory):
    command = ["git", "-C", ROOT, "archive", RELEASE_COMMIT, "colibri", "migrations"]
    result = shutil.which("git") and subprocess.run(command, capture_output=True)
    if not result or result.returncode:
        pytest.skip("needs the Git history")
    directory = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(result.stdout)) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            (path := directory / member.name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return directory


@pytest.fixture
def run_release(release_directory):
    def run_python(*args, input=""):
        command = [sys.executable, *map(str, args)]
        return subprocess.run(
            command, cwd=release_directory, input=input, capture_output=True, text=True, check=True
        ).stdout

    return run_python


async def list_kinds(db):
    async with colibri.open_log(db, read_only=True) as log:
        return [event.kind async for event in log.follow(live=False)]


async def test_store_is_read_as_it_is_and_migrated_with_its_unsigned_events(db, run_release):
    run_release("-c", f"{OPEN}{RECORD}; log.checkpoint(); {RECORD}; os._exit(0)", db)
    assert (await verify_store(db)).valid
    assert await list_kinds(db) == ["genesis", "thought", "thought"]
    await make_store(db, 1)
    report = await verify_store(db)
    assert (report.valid, report.anchored_size, report.notices) == (True, 5, [])
    assert await list_kinds(db) == ["genesis", "thought", "thought", "format", "thought"]


@pytest.mark.slow
async def test_running_release_writes_nothing_and_its_spool_is_delivered(
    db, run_release, release_directory
):
    script = f"{OPEN}{RECORD}; print(flush=True); input(); {RECORD}"
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-c", script, db]
    with subprocess.Popen(command, cwd=release_directory, text=True, **pipes) as process:
        process.stdout.readline()
        await make_store(db, 1)
        process.communicate("\n")
    assert process.returncode == 1
    run_release("-m", "colibri", "hook", "--db", db, input=make_call_payload("PreToolUse"))
    assert await list_kinds(db) == ["genesis", "thought", "format", "thought"]
    run_hook(db, make_call_payload("PostToolUse"))
    assert (await list_kinds(db))[4:] == ["session_start", "action", "action"]
    report = await verify_store(db)
    assert (report.valid, report.notices) == (True, [])


@pytest.mark.parametrize("is_column_dropped", [False, True])
async def test_running_release_signs_nothing_and_reports_no_finding(
    db, release_directory, is_column_dropped
):
    script = f"""{OPEN}{RECORD}; log.checkpoint(); log.search("from"); print(flush=True); input()
    for method in log.checkpoint, log.verify, log.replay, log.retain:
        try:
            print(method(), flush=True)
        except colibri.ColibriError as error:
            print(error.code, flush=True)
        if {is_column_dropped}:
            os._exit(0)
    """
    command = [sys.executable, "-c", script, db]
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=release_directory, text=True, **pipes) as process:
        process.stdout.readline()
        await make_store(db, 1)
        checkpoint = (path := locate_store(db).anchor_dir / "checkpoint").read_text()
        if is_column_dropped:
            with connect_database(db) as conn:
                conn.execute("ALTER TABLE cursors DROP COLUMN hashes")
        insert_forged_event(db, kind="release", task_id="t1")
        codes = process.communicate("\n")[0].split()
    assert codes == ["ERR_STORAGE"] * (1 if is_column_dropped else 4)
    assert path.read_text() == checkpoint
    assert "unauthenticated" in get_finding_kinds(await verify_store(db))


@pytest.mark.slow
async def test_token_of_the_release_authenticates_after_the_migration(db, run_release):
    created = run_release("-m", "colibri", "token", "create", "builder", "--json", "--db", db)
    await make_store(db, 1)
    with serve_http(db) as url:
        run_hook(
            db,
            make_call_payload("PreToolUse"),
            env={**os.environ, "COLIBRI_URL": url, "COLIBRI_TOKEN": json.loads(created)["token"]},
        )
    async with colibri.open_log(db, read_only=True) as log:
        (record,) = (await log.list_records(kind="action")).records
    assert record.agent_id == "builder"


@pytest.mark.slow
async def test_proof_of_the_release_stays_valid(db, run_release, tmp_path):
    id = run_release("-c", f"{OPEN}print({RECORD}.id)", db).strip()
    text = run_release("-m", "colibri", "prove", id, "--json", "--db", db)
    (path := tmp_path / "proof.json").write_text(text)
    proof = json.loads(text)
    await make_store(db, 1)
    assert (await colibri.verify_bundle(path, key=proof["verifier_key"])).valid
    report = await verify_store(db, checkpoint=proof["checkpoint"], key=proof["verifier_key"])
    assert report.valid, report.findings


async def test_search_index_of_the_release_is_valid(db, run_release):
    thought = "colibri.NewThought('plan', 't1', 'team/a1', 'from \\x1b[31m0.1.0')"
    run_release("-c", f"{OPEN}log.record_thoughts([{thought}] * 300); log.search('from')", db)
    assert (await verify_store(db)).findings == []
    await make_store(db, 1)
    async with colibri.open_log(db) as log:
        assert (await log.verify()).findings == []
        assert len((await log.search("from", agent_id="team/a1", limit=5)).records) == 5


@pytest.mark.slow
@pytest.mark.parametrize(
    "function",
    ["schema.apply_migrations", "events.insert_rows", "anchor.Anchor.write_commit_key"],
)
async def test_kill_during_the_migration_loses_nothing(db, run_release, function):
    run_release("-c", f"{OPEN}{RECORD}", db)
    call = "None" if "anchor" in function else "original(*args)"
    script = (
        f"import os\nfrom colibri.store import anchor, events, schema\noriginal = {function}\n"
        f"{function} = lambda *args: ({call}, os._exit(9))\n{OPEN}pass"
    )
    assert subprocess.run([sys.executable, "-c", script, os.fspath(db)]).returncode == 9
    assert (await verify_store(db)).valid
    await make_store(db, 1)
    assert await list_kinds(db) == ["genesis", "thought", "format", "thought"]
    assert (await verify_store(db)).valid
    assert (locate_store(db).anchor_dir / "commit-key").exists()


async def test_old_backup_under_a_newer_anchor_needs_its_checkpoint(
    sqlite_db, run_release, tmp_path
):
    db, backup = sqlite_db, tmp_path / "backup" / "trail.db"
    run_release("-c", f"{OPEN}{RECORD}; log.backup(sys.argv[2])", db, backup.parent)
    await make_store(db, 2)
    shutil.copy(backup, db)
    entry = '{"kind":"release","seq":2,"task_id":"t1","timestamp":""}'
    hashes = colibri.core.tree.hash_leaf(entry.encode())
    execute_tampering(db, "INSERT INTO events VALUES (2, ?, ?)", (entry, hashes))
    async with colibri.open_log(db) as log:
        with pytest.raises(colibri.NotAnchored, match="--checkpoint"):
            await record_thought(log)
        with pytest.raises(colibri.NotAnchored, match="--checkpoint"):
            await log.acknowledge("restored")
        assert get_finding_kinds(await log.verify()) == {"truncated"}
        options = "--checkpoint", f"{backup}.anchor/checkpoint", "--db", db
        run_cli_json("acknowledge", "--reason", "restored", *options)
        await record_thought(log)
        report = await log.verify()
    assert report.valid, report.findings
    assert (report.notices[0].first_seq, report.notices[0].seq) == (2, 3)


async def test_bundle_of_the_release_is_restored_and_extended(db, run_release, tmp_path):
    old, bundle = tmp_path / "old" / "trail.db", tmp_path / "all.jsonl"
    script = f"{OPEN}{RECORD}; print(log.export(sys.argv[2]).verifier_key)"
    key = run_release("-c", script, old, bundle).strip()
    shutil.copytree(f"{old}.anchor", locate_store(db).anchor_dir)
    await colibri.import_bundle(bundle, db, key=key)
    await make_store(db, 1)
    report = await verify_store(db, key=key)
    assert (report.valid, report.anchored_size, report.notices) == (True, 4, [])


@pytest.mark.slow
async def test_released_tokens_get_roles(db, run_release):
    writer, reader = (
        run_release("-m", "colibri", "token", "create", *options, "--db", db).strip()
        for options in (["a1"], ["audit", "--read-only"])
    )
    run_release("-c", f"{OPEN}{RECORD}", db)
    async with colibri.open_log(db) as log:
        principals = [await Authenticator(log).authenticate_secret(s) for s in (writer, reader)]
        assert [principal.role for principal in principals] == ["agent", "auditor"]
        update_tokens(db, principals[0].token_id, role="collaborator")
        assert (await Authenticator(log).authenticate_secret(writer)).role == "collaborator"
        assert (await log.verify()).valid
