import os
import sys
from contextlib import closing

import pytest

import colibri
from colibri.ingest.exclusions import Exclusions, write_exclusions
from colibri.ingest.git import comparison, snapshots
from colibri.ingest.git.observer import observe_working_trees
from colibri.ingest.hook_recording import parse_payload
from colibri.ingest.recorder import LocalSink, Recorder
from colibri.store.location import locate_store
from tests.support.hooks import API_KEY, make_payload, read_all_bytes, read_sessions_and_actions
from tests.support.repositories import Agent, Repository, read_observations

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs sh and symbolic links")


@pytest.fixture
def repository(tmp_path):
    files = {"a.txt": "one\ntwo\n", "b.txt": "three\n", ".gitignore": "*.log\n"}
    return Repository.create(tmp_path / "project", files)


@pytest.fixture
def agent(sqlite_db, repository):
    return Agent(sqlite_db, repository)


def get_last_files(agent):
    return {file["path"]: file for file in read_observations(agent.db)[-1].get("files", [])}


def test_turn_records_script_edits_and_quiet_commits(db, repository):
    agent, first_head = Agent(db, repository), repository.run_git("rev-parse", "HEAD")
    repository.write_files({"a.txt": "one\nperson\n", "private.txt": "never touched\n"})
    with agent.run_turn("First"):
        repository.write_files({"a.txt": "script\nperson\n", "debug.log": "ignored\n"})
        repository.run_git("mv", "b.txt", "c.txt")
        repository.run_git("commit", "-qam", "Quiet")
    with agent.run_turn("Nothing changes"):
        pass
    repository.write_files({"a.txt": "typed between turns\n"})
    agent.send_event("SessionEnd")

    baseline, turn, between = read_observations(db)
    head = repository.run_git("rev-parse", "HEAD")
    assert baseline == {"root": str(repository.root), "head": first_head, "branch": "main"}
    assert (turn["period"], turn["previous_head"], turn["head"]) == ("turn", first_head, head)
    assert turn["commits"] == [{"id": head, "subject": "Quiet", "operation": "commit"}]
    assert [(f["path"], f["status"], f.get("old_path"), f["diff"]) for f in turn["files"]] == [
        ("a.txt", "modified", None, "@@ -1,2 +1,2 @@\n-one\n+script\n person\n"),
        ("c.txt", "renamed", "b.txt", ""),
    ]
    assert between["period"] == "between_turns"
    assert [(f["path"], f["omitted"]) for f in between["files"]] == [("a.txt", "between_turns")]
    assert "typed" not in str(between)
    assert "private.txt" not in str(read_observations(db))
    assert not list(locate_store(db).spool_dir.glob(".observations/*"))


def test_interrupted_turn_is_an_open_turn(agent, repository):
    agent.send_event("UserPromptSubmit", prompt="Interrupted")
    repository.write_files({"a.txt": "changed\n"})
    agent.send_event("SubagentStop", agent_id="a1", agent_type="general-purpose")
    agent.send_event("UserPromptSubmit", prompt="Next")
    assert [o.get("period") for o in read_observations(agent.db)] == [None, "open_turn"]


@pytest.mark.parametrize("has_reflog", [True, False])
def test_checked_out_files_and_commits_are_not_the_turns(agent, repository, has_reflog):
    if not has_reflog:
        repository.run_git("config", "core.logAllRefUpdates", "false")
        (repository.root / ".git/logs/HEAD").unlink()
    repository.run_git("checkout", "-qb", "other")
    repository.write_files({"a.txt": "one\ntwo\nupstream\n", "b.txt": "upstream\n"})
    repository.commit_all_files()
    repository.run_git("checkout", "-q", "main")
    repository.commit_all_files("Diverge")
    with agent.run_turn("Switch"):
        repository.run_git("checkout", "-q", "other")
        repository.write_files({"a.txt": "one\ntwo\nupstream\nscript\n"})
    assert "commits" not in read_observations(agent.db)[-1]
    assert {path: file["diff"] for path, file in get_last_files(agent).items()} == {
        "a.txt": "@@ -1,3 +1,4 @@\n one\n two\n upstream\n+script\n"
    }
    with agent.run_turn("Commit"):
        commit_id = repository.commit_all_files()
    assert [c["id"] for c in read_observations(agent.db)[-1]["commits"]] == [commit_id]
    assert get_last_files(agent) == {}


@pytest.mark.parametrize("object_format", ["sha1", "sha256"])
def test_repository_without_commits(sqlite_db, tmp_path, object_format):
    repository = Repository.create(tmp_path / "new", {}, f"--object-format={object_format}")
    repository.write_files({"old.txt": "old\n"})
    with (agent := Agent(sqlite_db, repository)).run_turn("Start"):
        repository.write_files({"new.txt": "new\n"})
        commit_id = repository.commit_all_files()
    assert [c["id"] for c in read_observations(sqlite_db)[-1]["commits"]] == [commit_id]
    assert list(get_last_files(agent)) == ["new.txt"]


@posix_only
@pytest.mark.parametrize("scope", ["--local", "--global"])
def test_no_configured_program_runs_and_nothing_is_written(agent, repository, tmp_path, scope):
    program, marker = tmp_path / "program", tmp_path / "marker"
    program.write_text(f'#!/bin/sh\necho "$0 $*" >> {marker}\nexit 1\n')
    program.chmod(0o755)
    (hooks := tmp_path / "hooks").mkdir()
    for name in ("post-index-change", "reference-transaction", "fsmonitor-watchman"):
        (hooks / name).symlink_to(program)
    repository.write_files({"c.bin": "x\n", "d.bin": "x\n"})
    repository.commit_all_files()
    repository.write_files(
        {".gitattributes": "*.txt diff=d\nc.bin filter=a.b=c\nd.bin filter=long\n"}
    )
    keys = (
        *("core.fsmonitor", "core.pager", "pager.status", "core.sshCommand", "core.askPass"),
        *("filter.a.b=c.clean", "filter.a.b=c.smudge", "filter.long.process"),
        *("diff.external", "diff.d.textconv", "diff.d.command", "credential.helper"),
        *("gpg.program", "core.alternateRefsCommand"),
    )
    settings = {
        **dict.fromkeys(keys, program),
        **dict.fromkeys(("filter.long.required", "log.showSignature"), "true"),
        "core.untrackedCache": "true",
        "core.hooksPath": hooks,
        "trace2.eventTarget": marker,
    }
    for key, value in settings.items():
        repository.run_git("config", scope, key, value)
    marker.unlink(missing_ok=True)

    def list_git_files():
        paths = [repository.root / ".git", *(repository.root / ".git").rglob("*")]
        return {path: path.stat().st_mtime_ns for path in paths}

    git_files = list_git_files()
    with agent.run_turn("Edit"):
        os.utime(repository.root / "b.txt", (1, 1))  # makes Git want to refresh the index
        repository.write_files({"a.txt": "one\n2\n", "c.bin": "y\n", "d.bin": "y\n"})
    assert not marker.exists()
    assert list_git_files() == git_files
    assert {path: file.get("omitted") for path, file in get_last_files(agent).items()} == {
        "a.txt": None,
        "c.bin": "filter",
        "d.bin": "filter",
    }
    repository.run_git("status", check=False)
    assert str(program) in marker.read_text()


@posix_only
def test_partial_clone_fetches_nothing(sqlite_db, repository, tmp_path):
    repository.run_git("config", "uploadpack.allowFilter", "true")
    options = "-q", "--filter=blob:none", "--no-checkout"
    repository.run_git("clone", *options, repository.root.as_uri(), tmp_path / "clone")
    clone, marker = Repository(tmp_path / "clone"), tmp_path / "marker"
    clone.run_git("config", "remote.origin.uploadpack", f"touch {marker}; false")
    clone.run_git("read-tree", "HEAD")
    with (agent := Agent(sqlite_db, clone)).run_turn("Edit"):
        clone.write_files({"new.txt": "new\n", "b.txt": "three\n"})
    assert not marker.exists()
    assert get_last_files(agent)["new.txt"]["diff"] == "@@ -0,0 +1 @@\n+new\n"
    assert get_last_files(agent)["b.txt"]["status"] == "added"
    with agent.run_turn("Edit a file whose blob is missing"):
        clone.write_files({"b.txt": "four\n"})
    assert not marker.exists()
    clone.run_git("-c", "protocol.file.allow=always", "show", "HEAD:a.txt", check=False)
    assert marker.exists()


@posix_only
def test_unusual_files(agent, repository, tmp_path):
    (tmp_path / "outside").write_text("not in the repository\n")
    repository.write_files({"soon-ignored.txt": "kept\n"})
    with agent.run_turn("Edit"):
        (repository.root / "link").symlink_to(tmp_path / "outside")
        os.mkfifo(repository.root / "pipe")
        (repository.root / "b.txt").chmod(0o755)
        repository.write_files(
            {
                ".gitignore": "soon-*\n",
                "image.png": b"\x89PNG\0",
                "latin.txt": b"caf\xe9\n",
                os.fsdecode(b"name\xff"): "x\n",
                "large.txt": "x" * (snapshots.MAX_FILE_BYTES + 1),
                "key.env": f"KEY={API_KEY}\n",
            }
        )
    files = get_last_files(agent)
    assert {
        path: file.get("omitted") or file.get("is_inexact") for path, file in files.items()
    } == {
        **dict.fromkeys((".gitignore", "b.txt", "link", "name\\udcff")),
        **dict.fromkeys(("latin.txt", "key.env"), True),
        "image.png": "binary",
        "large.txt": "size",
    }
    assert files["b.txt"]["mode"] == "100755"
    assert "not in the repository" not in files["link"]["diff"]
    assert read_observations(agent.db)[-1]["limits"] == ["size"]
    assert API_KEY not in files["key.env"]["diff"]
    assert API_KEY.encode() not in read_all_bytes(locate_store(agent.db).spool_dir)
    with agent.run_turn("Commit"):
        repository.commit_all_files()
    assert get_last_files(agent) == {}


def test_line_end_conversion_is_no_change(agent, repository):
    repository.run_git("config", "core.autocrlf", "true")
    with agent.run_turn("Edit"):
        repository.write_files({"a.txt": "one\r\n2\r\n"})
    assert get_last_files(agent)["a.txt"]["diff"] == "@@ -1,2 +1,2 @@\n one\n-two\n+2\n"


def test_limits_are_recorded(agent, repository, monkeypatch):
    monkeypatch.setattr(comparison, "MAX_FILES", 2)
    monkeypatch.setattr(snapshots, "MAX_DIRTY_FILES", 4)
    with agent.run_turn("Three files"):
        repository.write_files({f"{number}.txt": "x\n" for number in range(3)})
    assert read_observations(agent.db)[-1]["limits"] == ["file_count"]
    assert list(get_last_files(agent)) == ["0.txt", "1.txt"]
    with agent.run_turn("Too many untracked files"):
        repository.write_files({"3.txt": "x\n", "4.txt": "x\n", "a.txt": "x\n"})
    assert read_observations(agent.db)[-1]["limits"] == ["file_count"]
    assert list(get_last_files(agent)) == ["a.txt"]

    store = locate_store(agent.db)
    payload = parse_payload(make_payload("Stop", cwd=repository.root).encode())[1]
    with closing(Recorder(store, LocalSink(store))) as recorder:
        observe_working_trees(recorder, Exclusions(), payload, timeout=0)
    assert read_observations(agent.db)[-1]["limits"] == ["time"]


def test_missing_git_is_recorded(agent, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    agent.send_event("SessionStart")
    assert "Cannot run git" in read_observations(agent.db)[-1]["error"]


def test_exclusions_and_the_store_itself_are_skipped(repository, tmp_path):
    agent = Agent(repository.root / "trail.db", repository)
    write_exclusions([str(repository.root / "private")])
    with agent.run_turn("Edit"):
        repository.write_files({"private/plan.txt": "confidential\n", "a.txt": "x\n"})
    assert list(get_last_files(agent)) == ["a.txt"]
    assert b"confidential" not in read_all_bytes(locate_store(agent.db).spool_dir)

    write_exclusions([str(repository.root)])
    worktree = repository.add_worktree(tmp_path / "worktree", "feature")
    with Agent(agent.db, worktree, "s2").run_turn("Edit"):
        worktree.write_files({"a.txt": "y\n"})
    assert list(read_sessions_and_actions(agent.db)[1]) == ["s1"]


def test_worktree_that_the_turn_creates_is_observed(agent, repository, tmp_path):
    with agent.run_turn("Work in a worktree"):
        agent.repository = repository.add_worktree(tmp_path / "worktree", "feature")
        agent.run_script({"b.txt": "four\n"})
        commit_id = agent.repository.commit_all_files()
    assert get_last_files(agent)["b.txt"]["diff"] == "@@ -1 +1 @@\n-three\n+four\n"
    assert [c["id"] for c in read_observations(agent.db)[-1]["commits"]] == [commit_id]


@pytest.mark.parametrize("target", ["matching", "session_id", "successor", "ids"])
def test_erasure_removes_the_names_of_uncommitted_files(agent, repository, target):
    if target == "successor":
        agent.send_event("UserPromptSubmit", prompt="First")
        agent.send_event("SessionEnd")
    with agent.run_turn("Edit"):
        repository.write_files({"Jürgen Mustermann/notes.txt": "text\n"})
    spool_directory = locate_store(agent.db).spool_dir
    assert b"Mustermann" in read_all_bytes(spool_directory)
    with colibri.open_log_sync(agent.db) as log:
        records = log.list_records(kind="action", tool="git").records
        arguments = {
            "matching": {"matching": "Jürgen Mustermann"},
            "session_id": {"session_id": "s1"},
            "successor": {"session_id": "s1.2"},
            "ids": {"ids": [record.id for record in records]},
        }
        log.erase(**arguments[target], reason="test")
    assert b"Mustermann" not in read_all_bytes(spool_directory)


def test_erasure_during_a_turn_is_a_gap_only_for_the_selected_state(agent, repository, tmp_path):
    other_repository = Repository.create(tmp_path / "other", {"a.txt": "one\n"})
    other_agent = Agent(agent.db, other_repository, "s2")
    repository.write_files({"Mustermann/notes.txt": "text\n"})
    with agent.run_turn("Edit"), other_agent.run_turn("Edit"):
        agent.run_script({"a.txt": "changed\n"})
        other_agent.run_script({"a.txt": "changed\n"})
        with colibri.open_log_sync(agent.db) as log:
            log.start_session("unrelated", session_id="s3")
            log.erase(session_id="s3", reason="test")
            log.erase(matching="Mustermann", reason="test")
    with colibri.open_log_sync(agent.db) as log:
        assert "error" in [gap.reason for gap in log.session_diff("s1").gaps]
        other_diff = log.session_diff("s2")
    assert (other_diff.complete, other_diff.files) == (True, ["a.txt"])


def test_erasure_removes_the_copies_of_uncommitted_files(agent, repository):
    with agent.run_turn("Edit"):
        repository.write_files({"a.txt": "Erika Mustermann\n"})
    spool_directory = locate_store(agent.db).spool_dir
    assert b"Mustermann" in read_all_bytes(spool_directory)
    with colibri.open_log_sync(agent.db) as log:
        log.erase(matching="Mustermann", reason="test")
    assert b"Mustermann" not in read_all_bytes(spool_directory)
