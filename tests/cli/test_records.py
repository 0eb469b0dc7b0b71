import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

import colibri
from colibri.store import spool
from colibri.store.location import locate_store
from tests.support.processes import COLIBRI, run_cli, run_cli_json, start_script
from tests.support.search import record_texts
from tests.support.stores import (
    append_thoughts,
    execute_tampering,
    make_store,
    record_thought,
    require_program,
)

RECORD_ARGS = ("record", "--type", "plan", "--task", "t1", "--agent", "a1")
CONTENTS = ["é 🐦 a\u2028b \0 one\r\ntwo\n", "", "\ufeff\x1b[31m\x7f\x9b\u202e"]


def record_bytes(db, data):
    return subprocess.run([COLIBRI, *RECORD_ARGS, "--db", db], input=data, capture_output=True)


@pytest.mark.slow
def test_four_processes_create_one_store_concurrently(db):
    """Each process calls `run_command_line` 50 times, to avoid 200 interpreter startups."""
    source = """
        import sys
        from colibri.cli.app import run_command_line
        import colibri.api.log
        print("ready", flush=True)
        sys.stdin.readline()
        sys.exit(max(run_command_line([*sys.argv[1:], str(n)]) for n in range(50)))
    """
    with ExitStack() as stack:
        writers = [
            stack.enter_context(start_script(source, *RECORD_ARGS, "--db", db)) for _ in range(4)
        ]
        for writer in writers:
            writer.stdout.readline()
        for writer in writers:
            writer.stdin.close()
        assert [writer.stdout.read().count("Recorded") for writer in writers] == [50] * 4
        assert [writer.wait() for writer in writers] == [0] * 4
    report = run_cli_json("verify", "--db", db)
    assert (report["record_count"], report["event_count"], report["anchored_size"]) == (
        200,
        201,
        201,
    )


@pytest.mark.slow
def test_content_round_trips_and_hash_matches_javascript(db):
    for content in CONTENTS:
        assert record_bytes(db, content.encode()).returncode == 0
    listing = run_cli("log", "--json", "--db", db, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    records = [json.loads(line) for line in listing.stdout.splitlines()]
    assert [record["content"] for record in records] == CONTENTS
    assert colibri.verify_chain(records).valid
    hashes = """
        for (const line of require("fs").readFileSync(0, "utf8").trim().split("\\n")) {
            const {content, id, prev_hash, task_id, timestamp, type} = JSON.parse(line);
            const text = JSON.stringify({content, id, prev_hash, task_id, timestamp, type});
            console.log(require("crypto").createHash("sha256").update(text).digest("hex"));
        }
    """
    node = require_program(shutil.which("node"), "Node.js")
    computed = subprocess.check_output([node, "-e", hashes], input=listing.stdout, encoding="utf-8")
    assert computed.split() == [record["hash"] for record in records]


def test_record_rejects_invalid_utf8_and_oversized_input(db):
    assert record_bytes(db, b"x" * 2**20).returncode == 0
    for data, expected_message in [
        (b"a\xed\xa0\xbd", b"not UTF-8"),
        (b"x" * (2**20 + 1), b"1 MiB"),
    ]:
        result = record_bytes(db, data)
        assert result.returncode == 2
        assert expected_message in result.stderr
    assert "not Unicode text" in run_cli(*RECORD_ARGS, "a\udced", "--db", db, expect=2).stderr
    assert run_cli_json("verify", "--db", db)["record_count"] == 1


def test_idempotency_key_returns_first_result_and_rejects_different_content(db):
    keyed_args = (*RECORD_ARGS, "--db", db, "--idempotency-key", "k1")
    first = run_cli_json(*keyed_args, "once")
    assert run_cli_json(*keyed_args, "once") == first
    assert "idempotency_key" in run_cli(*keyed_args, "other", expect=2).stderr
    assert run_cli_json("status", "--db", db)["thought_count"] == 1


async def test_record_applies_parent_session_and_expected_prev_hash(db, log):
    await log.start_session("work", session_id="s1")
    root = run_cli_json("record", "--type", "Plan", *RECORD_ARGS[3:], "root", "--db", db)
    conditional_args = (*RECORD_ARGS, "--db", db, "--expected-prev-hash", root["hash"])
    child = run_cli_json(
        *conditional_args, "-", "--parent", root["seq"], "--session", "s1", input="piped"
    )
    assert (child["parent_id"], child["session_id"], child["content"]) == (
        root["id"],
        "s1",
        "piped",
    )
    assert child["hash"] in run_cli(*conditional_args, "late", expect=2).stderr


def read_log_json(db, *options, **settings):
    lines = run_cli("log", "--json", "--db", db, *options, **settings).stdout.splitlines()
    return [json.loads(line) for line in lines]


def read_log_seqs(db, *options, **settings):
    return [record["seq"] for record in read_log_json(db, *options, **settings)]


@pytest.mark.slow
async def test_log_filters_apply_to_thoughts_and_actions(db, log, tmp_path):
    repository = tmp_path.resolve() / "shop"
    (repository / ".git").mkdir(parents=True)
    (repository / "src").mkdir()
    await log.start_session("here", session_id="s1", task_id="t1", project=str(repository))
    await log.start_session("there", session_id="s2", project=f"{repository}-other")
    one = (await record_thought(log, session_id="s1")).seq
    two = (await record_thought(log, task_id="t2", agent_id="a2", type="decision")).seq
    bash = (await log.record_action(session_id="s1", agent_id="a2", tool="Bash", input="ls")).seq
    edit = (await log.record_action(session_id="s2", agent_id="a1", tool="Edit")).seq
    for options, expected in {
        "--since 1h": [one, two, bash, edit],
        "--task t1": [one, bash],
        "--session s2": [edit],
        "--agent a2 --newest-first": [bash, two],
        "--tool Bash": [bash],
        "--type Decision": [two],
        "--kind action -n 1": [edit],
        "--project .": [one, bash],
        "--until 2020-01-01": [],
    }.items():
        assert read_log_seqs(db, *options.split(), cwd=repository / "src") == expected, options
    tasks = run_cli_json("tasks", "--project", repository, "--db", db)["tasks"]
    assert [task["task_id"] for task in tasks] == ["t1"]
    assert "is not a directory" in run_cli("log", "--project", "shpo", "--db", db, expect=2).stderr
    assert "must be a date" in run_cli("log", "--since", "soon", "--db", db, expect=2).stderr
    assert run_cli("log", "--tool", "Bash", "--db", db).stdout.endswith("Bash ok  a2  t1  ls\n")


@pytest.mark.slow
async def test_log_json_prints_every_record_once_untruncated(db, log):
    await append_thoughts(log, 1500)
    for letter in "abcde":
        await record_thought(log, letter * 2**20)
    await append_thoughts(log, 1000)
    records = read_log_json(db)
    assert [record["seq"] for record in records] == list(range(1, 2506))
    assert [record["content"] for record in records[1500:1505]] == [c * 2**20 for c in "abcde"]
    assert read_log_seqs(db, "--limit", 1200, "--newest-first") == list(range(2505, 1305, -1))
    assert len(run_cli("log", "--db", db).stdout.splitlines()) == 2505


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
async def test_follow_prints_existing_and_new_records_until_sigint(db, log, tmp_path):
    project = str(tmp_path.resolve())
    await log.start_session("first", session_id="s1", project=project)
    await record_thought(log, "before", session_id="s1")
    command = [COLIBRI, "log", "--follow", "--json", "--project", project, "--db", db]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env={**os.environ, "PYTHONUNBUFFERED": ""},
    ) as child:
        try:
            assert json.loads(child.stdout.readline())["content"] == "before"
            await record_thought(log, "of no project")
            await log.start_session("second", session_id="s2", project=project)
            await record_thought(log, "after", session_id="s2")
            assert json.loads(child.stdout.readline())["content"] == "after"
        finally:
            child.send_signal(signal.SIGINT)
        assert child.communicate() == (b"", b"")
    assert child.returncode == 0


async def test_show_accepts_seq_or_prefix_and_reports_tampering(db):
    _, second, _ = await make_store(db, 3)
    assert run_cli_json("show", second.id[:28], "--db", db)["verified"] is True
    output = run_cli("show", second.seq, "--db", db).stdout
    assert second.id in output
    assert output.endswith(f"verified  yes\n\n{second.content}\n")
    assert "Several ids" in run_cli("show", second.id[:5], "--db", db, expect=2).stderr
    execute_tampering(db, "UPDATE contents SET body = 'forged' WHERE seq = 2")
    assert "verified  NO" in run_cli("show", 2, "--db", db, expect=1).stdout


async def test_tasks_paginates_and_status_prints_counts(db):
    await make_store(db, 7, tasks=("t1", "t2", "t3"))
    first = run_cli("tasks", "--limit", 2, "--db", db)
    assert [row.split()[:2] for row in first.stdout.splitlines()[1:]] == [["t1", "3"], ["t3", "2"]]
    cursor = first.stderr.split()[-1].rstrip(".")
    (rest,) = run_cli_json("tasks", "--cursor", cursor, "--db", db)["tasks"]
    assert rest["task_id"] == "t2"
    assert "7 in 3 tasks" in run_cli("status", "--db", db).stdout


def test_status_reports_spool_backlog_without_store(db):
    spool.write_event(locate_store(db), "key", spool.LOCAL, b"{}")
    error_output = run_cli("status", "--db", db, expect=2).stderr
    assert "no store" in error_output
    assert "1 captured event waits" in error_output


async def test_show_formats_action_as_outline(db, log):
    await log.start_session("work", session_id="s1")
    parts = {"input": {"command": "ls"}, "output": {"stdout": "a\nb\n", "code": 0}}
    await log.record_action(session_id="s1", agent_id="a1", tool="Bash", **parts)
    outline = "input:\n  command: ls\noutput:\n  stdout:\n    a\n    b\n  code: 0\n"
    assert run_cli("show", 2, "--db", db).stdout.endswith(f"\n\n{outline}")


@pytest.mark.slow
async def test_session_prefix_resolves_only_uuids(db, log):
    rest = "-1d05-40e6-a099-6a1ad791b126"
    for session_id in (f"c6f8b54c{rest}", f"c6f8b5ff{rest}", f"c6f8b54c{rest}.2", "decade-10"):
        await log.start_session("work", session_id=session_id)
        await record_thought(log, session_id=session_id)
    env = {**os.environ, "COLIBRI_DB": str(db)}
    assert json.loads(run_cli("log", "--json", "--session", "c6f8b54", env=env).stdout)["seq"] == 2
    assert read_log_seqs(db, "--session", "decade-1") == []
    assert "Several sessions" in run_cli("log", "--session", "c6f8b5", "--db", db, expect=2).stderr


@pytest.mark.slow
async def test_call_without_result_is_marked_unresolved(db, log):
    await log.start_session("work", session_id="s1")
    calls = ["a started", "b started", "c started", "a ok", "b error", "a started", "late started"]
    for call_id, status in map(str.split, calls):
        await log.record_action(
            session_id="s1", agent_id="a1", tool="Bash", status=status, call_id=call_id
        )
    await log.merkle_finalize("s1")
    await log.start_session("more", session_id="s2", continues="s1")
    await log.record_action(session_id="s2", agent_id="a1", tool="Bash", call_id="late")
    output = " ".join(row.split()[4] for row in run_cli("log", "--db", db).stdout.splitlines())
    assert output == "ok error unresolved unresolved ok"
    assert "status    unresolved" in run_cli("show", 4, "--db", db).stdout
    assert run_cli_json("show", 4, "--db", db)["status"] == "started"


@pytest.mark.slow
async def test_search_covers_thoughts_and_actions(db):
    long = "needle " + "hay " * 5000
    async with colibri.open_log(db) as log:
        await record_texts(log, [long, "needle \x1b[2J --force"] + ["many"] * 1100)
        session = (await log.start_session("work")).session_id
        await log.record_action(session_id=session, agent_id="a1", tool="Bash", output="needle")

    def search_json(*args):
        lines = run_cli("search", "--db", db, "--json", *args).stdout.splitlines()
        return [json.loads(line) for line in lines]

    hits = search_json("needle")
    assert [hit["kind"] for hit in hits].count("action") == 1
    assert hits[2]["content"] == long
    assert len(search_json("needle", "--tool", "Bash")) == 1
    assert len({hit["id"] for hit in search_json("many")}) == 1100
    assert len(search_json("many", "-n", "1001")) == 1001
    text = run_cli("search", "--db", db, "--", "needle", "--force").stdout
    assert len(text.splitlines()) == 1
    assert "--force" in text
    assert "\x1b" not in text
    assert run_cli("search", "--db", db, "absent").stderr == "No record matches.\n"


def test_search_creates_no_store(db):
    assert "no store" in run_cli("search", "--db", db, "x", expect=2).stderr
    assert not list(db.parent.iterdir())
