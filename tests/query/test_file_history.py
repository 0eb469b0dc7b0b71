import json

import pytest

import colibri
from colibri.query.modified_paths import get_modified_paths
from tests.support.hooks import API_KEY, capture_payloads, make_call_payload, make_payload
from tests.support.line_model import MIN_ATTRIBUTED_SHARE, run_models
from tests.support.processes import run_cli, run_cli_json
from tests.support.repositories import Agent, Repository

APP = "def upload(client):\n    return client.post(timeout=1)\n\n\ndef close(client):\n    pass\n"


@pytest.fixture
def repository(tmp_path):
    return Repository.create(tmp_path / "project", {"app.py": APP, "other.py": "count = 1\n"})


@pytest.fixture
def agent(sqlite_db, repository):
    return Agent(sqlite_db, repository)


def get_history(agent, name, line=None, **options):
    with colibri.open_log_sync(agent.db) as log:
        return log.file_history(agent.repository.root / name, line, **options)


def get_origin(agent, name, line, **options):
    """Return the prompt behind the line, or the reason why there is none."""
    history = get_history(agent, name, line, **options)
    return history.changes[0].prompt if history.changes else history.line.reason


@pytest.mark.slow
def test_each_change_includes_its_turn(db, tmp_path):
    file = tmp_path / "src/app.py"

    def make_edit_payloads(id, *events, path=file, tool="Edit", **fields):
        input = {"file_path": str(path), "old_string": "a", "new_string": id}
        return [
            make_call_payload(event, id, tool, input, cwd=tmp_path, **fields) for event in events
        ]

    def record_plan(content):
        with colibri.open_log_sync(db) as log:
            log.record_thought(
                type="plan", task_id="t", agent_id="a", content=content, session_id="s1"
            )

    start_and_result = ("PreToolUse", "PostToolUse")
    capture_payloads(db, make_payload("UserPromptSubmit", prompt="First\x1b[2J", prompt_id="p1"))
    record_plan("Before")
    capture_payloads(
        db,
        *make_edit_payloads("one", *start_and_result, prompt_id="p1"),
        *make_edit_payloads("read", *start_and_result, tool="Read"),
    )
    record_plan("After")
    capture_payloads(
        db,
        *make_edit_payloads("failed", "PreToolUse", "PostToolUseFailure"),
        *make_edit_payloads("elsewhere", *start_and_result, path=tmp_path / "app.py"),
        make_payload("SubagentStop", last_assistant_message="Not this"),
        make_payload("Stop", last_assistant_message="Did one", prompt_id="p1"),
        make_payload("UserPromptSubmit", prompt="Second"),
        make_call_payload(
            "PostToolUse", "sed", input={"command": "cd src && sed -i s/a/b/ app.py"}, cwd=tmp_path
        ),
        *make_edit_payloads("split", "PreToolUse", path="src/app.py"),
        make_payload("SessionEnd"),
        *make_edit_payloads("split", "PostToolUse", path="src/app.py"),
        *make_edit_payloads("late", "PreToolUse", prompt_id="p1"),
    )
    result = run_cli_json("why", "src/app.py", "--db", db, cwd=tmp_path)
    assert [
        (c["input"].get("new_string"), c["status"], c["inferred"], c["prompt"], c["last_message"])
        for c in result["changes"]
    ] == [
        ("late", "unresolved", False, "First\x1b[2J", "Did one"),
        ("split", "ok", False, "Second", None),
        (None, "ok", True, "Second", None),
        ("one", "ok", False, "First\x1b[2J", "Did one"),
    ]
    assert [t["content"] for t in result["changes"][3]["thoughts"]] == ["Before", "After"]
    assert result["changes"][1]["thoughts"] == []
    output = run_cli("why", file, "--db", db, "--limit", 1).stdout
    assert "(unresolved)" in output
    assert "First\\x1b[2J" in output
    assert "older changes" in output
    with colibri.open_log_sync(db) as log:
        log.erase(session_id="s1", reason="test")
    output = run_cli("why", file, "--db", db).stdout
    assert "First" not in output
    assert "erased, offline or altered" in output


@pytest.mark.parametrize(
    ("command", "paths"),
    [
        ("cat a | grep -i x > 'b c' 2>&1; echo hi >>d", ["b c", "d"]),
        ("cp -r a b && git mv c d && git diff e", ["b", "c", "d"]),
        (
            "sed -i s/a/b/ c; perl -pi -e s/a/b/ d; git checkout main; git checkout -- e",
            list("cde"),
        ),
        ("cp src/a.py lib/ 2>/dev/null", ["/dev/null", "lib/a.py"]),
        ("grep '>' a; git commit -m 'one\nrm b' # > c\ngit restore --staged d", []),
        ("echo $'it\\'s' > a\nrm b\necho 'z'", ["a", "b"]),
        ("(cd src && touch a) && echo hi > b", ["src/a", "b"]),
        ("cat > a <<'EOF'\nrm b\nEOF\nsudo rm -f /c", ["a", "/c"]),
        ("sed -n 1p a; python b < c; echo 'rm d", []),
    ],
)
def test_modified_paths_are_parsed_from_shell_commands(command, paths):
    assert get_modified_paths("Bash", {"command": command}) == paths


@pytest.mark.slow
def test_command_uses_initial_cwd_and_denied_command_is_ignored(db, tmp_path):
    moving, denied = {"command": "touch a && cd src"}, {"command": "rm a"}
    capture_payloads(
        db,
        make_call_payload("PreToolUse", "1", input=moving, cwd=tmp_path),
        make_call_payload("PostToolUse", "1", input=moving, cwd=tmp_path / "src"),
        *(
            make_call_payload(e, "2", input=denied, cwd=tmp_path)
            for e in ("PreToolUse", "PermissionDenied")
        ),
    )
    result = [
        run_cli_json("why", tmp_path / path, "--db", db)["changes"] for path in ("a", "src/a")
    ]
    assert [[(c["input"], c["status"]) for c in changes] for changes in result] == [
        [(moving, "ok")],
        [],
    ]


@pytest.mark.slow
def test_line_is_traced_through_edits_retention_and_erasure(db, repository):
    agent = Agent(db, repository)
    with agent.run_turn("Raise the timeout"), colibri.open_log_sync(db) as log:
        log.record_thought(
            type="plan", task_id="t", agent_id="a", content="Too short", session_id="s1"
        )
        agent.replace_text("app.py", "timeout=1", "timeout=10")
    with Agent(db, repository, "s2").run_turn("Close it") as other_agent:
        text = repository.read_file("app.py").replace("pass", "client.close()")
        other_agent.run_script({"app.py": text}, "sed -i s/pass/client.close()/ app.py")
    repository.write_files({"app.py": "\ufeff# Uploads.\r\n" + text.replace("\n", "\r\n")})

    def check_lines():
        assert [get_origin(agent, "app.py", line) for line in (1, 2, 3, 7)] == [
            *("not_recorded", "not_recorded", "Raise the timeout", "Close it")
        ]

    check_lines()
    (edit,) = get_history(agent, "app.py", 3).changes
    assert (edit.tool, edit.observed, edit.last_message) == (
        "Edit",
        False,
        "Done: Raise the timeout",
    )
    assert [(t.content, t.is_before_change) for t in edit.thoughts] == [("Too short", True)]
    changes = get_history(agent, "app.py").changes
    assert [(c.tool, c.observed) for c in changes] == [("Bash", True), ("Edit", False)]
    assert "+    client.close()" in changes[0].diff
    with colibri.open_log_sync(db) as log:
        log.replay()
        for record in log.list_records(kind="all", limit=100).records:
            log.archive_record(record.id)
        log.retain()
    check_lines()
    with colibri.open_log_sync(db) as log:
        log.erase(session_id="s1", reason="test")
        assert log.verify().valid
    assert get_origin(agent, "app.py", 3) == "not_recorded"
    assert get_history(agent, "app.py", 3).unread_count > 0
    assert get_origin(agent, "app.py", 7) == "Close it"


@pytest.mark.slow
def test_why_prints_a_line_and_rejects_bad_targets(agent, repository):
    with agent.run_turn("Format"):
        agent.run_script({"app.py": APP.replace("pass", "return")}, "make format")

    def run_why(target, **options):
        return run_cli("why", target, "--db", agent.db, cwd=repository.root, **options)

    output = run_why("app.py:6").stdout
    assert "a person may have made it" in output
    assert "+    return" in output
    assert "observed during the turn: app.py" in run_cli("log", "--db", agent.db).stdout
    assert "Cannot tell" in run_why("app.py:1").stdout
    assert "has no line 7" in run_why("app.py:7", expect=2).stderr
    assert "has a commit" in run_why("abcdef12", expect=2).stderr


@pytest.mark.parametrize("rename", ["agent", "staged", "committed", "unstaged"])
def test_edit_is_found_after_a_rename(agent, repository, rename):
    with agent.run_turn("Raise the timeout"):
        agent.replace_text("app.py", "timeout=1", "timeout=10")
        if rename == "agent":
            agent.run_git("mv", "app.py", "client.py")
    agent.send_event("SessionEnd")
    if rename == "unstaged":
        (repository.root / "app.py").rename(repository.root / "client.py")
    elif rename != "agent":
        repository.run_git("mv", "app.py", "client.py")
    if rename == "committed":
        repository.commit_all_files()
    assert get_origin(agent, "client.py", 2) == "Raise the timeout"
    assert get_history(agent, "client.py").changes[-1].path == str(repository.root / "app.py")


def test_worktree_belongs_to_its_main_repository(agent, repository, tmp_path):
    agent.repository = worktree = repository.add_worktree(tmp_path / "worktree", "feature")
    with agent.run_turn("Raise the timeout"):
        agent.replace_text("app.py", "timeout=1", "timeout=10")
        agent.run_script({"other.py": "count = 2\n"})
        commit_id = worktree.commit_all_files()
    assert get_origin(agent, "app.py", 2) == "Raise the timeout"
    agent.repository = repository
    assert get_origin(agent, "app.py", 2) == "not_recorded"
    repository.run_git("merge", "--squash", "feature")
    repository.run_git("worktree", "remove", worktree.root)
    assert get_origin(agent, "app.py", 2) == "Raise the timeout"
    assert get_origin(agent, "other.py", 1) == "Raise the timeout"
    with colibri.open_log_sync(agent.db) as log:
        (summary,) = log.summary(project=str(repository.root)).sessions
    assert (summary.files, summary.commits) == (["app.py", "other.py"], [commit_id])


def test_line_that_a_person_retyped_is_not_the_agents(agent, repository):
    with agent.run_turn("Raise the timeout"):
        agent.replace_text("app.py", "timeout=1", "timeout=10")
    edited_text = repository.read_file("app.py")
    repository.write_files({"app.py": APP})
    with agent.run_turn("Something else"):
        pass
    repository.write_files({"app.py": edited_text})
    assert get_origin(agent, "app.py", 2) == "removed"


def test_squash_by_a_later_turn_does_not_take_the_line(agent, repository):
    repository.run_git("checkout", "-qb", "feature")
    with agent.run_turn("Raise the timeout"):
        agent.replace_text("app.py", "timeout=1", "timeout=10")
        repository.commit_all_files()
    with agent.run_turn("Squash it"):
        agent.run_git("checkout", "main")
    with agent.run_turn("Go on"):
        agent.run_git("merge", "--squash", "feature")
    assert get_origin(agent, "app.py", 2) == "Raise the timeout"


def test_concurrent_turns_are_told_apart_only_by_their_calls(agent, repository):
    with agent.run_turn("First"), Agent(agent.db, repository, "s2").run_turn("Second"):
        agent.replace_text("app.py", "timeout=1", "timeout=10")
        agent.run_script({"other.py": "count = 2\n"}, "sed -i s/1/2/ other.py")
        agent.run_script({"new.py": "generated = True\n"})
    assert get_origin(agent, "app.py", 2) == "First"
    assert get_origin(agent, "other.py", 1) == "First"
    assert get_origin(agent, "new.py", 1) == "concurrent"
    assert [change.prompt for change in get_history(agent, "app.py").changes] == ["First"]
    with colibri.open_log_sync(agent.db) as log:
        assert ["app.py" in log.session_diff(id).files for id in ("s1", "s2")] == [True, False]
        summaries = [log.summary(session_id=id).sessions[0] for id in ("s1", "s2")]
    assert ["app.py" in summary.files for summary in summaries] == [True, False]
    assert ["new.py" in summary.files for summary in summaries] == [True, True]


def test_diff_reports_a_command_of_a_turn_that_never_ended(agent):
    with agent.run_turn("Rewrite the same text"):
        agent.run_script({}, "echo 'count = 1' > other.py")
    agent.send_event("UserPromptSubmit", prompt="Migrate")
    agent.run_script({"migration.log": "started\n"}, "echo started > migration.log")
    with colibri.open_log_sync(agent.db) as log:
        gaps = log.session_diff("s1").gaps
    assert [(gap.path, gap.reason) for gap in gaps] == [("migration.log", "command")]


def test_summary_counts_an_erased_observation(agent):
    with agent.run_turn("Generate"):
        agent.run_script({"new.py": "generated = True\n"})
    run_cli("erase", "--matching", "generated", "--reason", "test", "--yes", "--db", agent.db)
    with colibri.open_log_sync(agent.db) as log:
        (summary,) = log.summary().sessions
    assert (summary.files, summary.unread_count) == ([], 1)


def test_secret_is_neither_attributed_nor_shown(agent):
    with agent.run_turn("Configure"):
        agent.write_file("settings.py", f'key = "{API_KEY}"\nretry_count = 3\n')
    history = get_history(agent, "settings.py", 1)
    assert history.line.reason == "masked"
    assert API_KEY not in history.line.text
    assert get_origin(agent, "settings.py", 2) == "Configure"


def test_lines_are_traced_without_git(sqlite_db, tmp_path):
    agent = Agent(sqlite_db, Repository(tmp_path))
    agent.repository.write_files({"app.py": APP, "old.py": "kept = True\n"})
    with agent.run_turn("Edit"):
        agent.replace_text("app.py", "timeout=1", "timeout=10", reports_file=False)
        agent.replace_text("app.py", "    pass\n", "    client.close()\n", reports_file=False)
        agent.report_call("write_file", {"file_path": "old.py", "content": "kept = True\n"})
    assert [get_origin(agent, "app.py", line) for line in (1, 2, 6)] == [
        "not_recorded",
        "Edit",
        "Edit",
    ]
    assert [get_history(agent, "app.py", line).line.is_partial for line in (2, 6)] == [True, False]
    assert get_origin(agent, "old.py", 1) == "rewritten"


def test_history_without_files_uses_the_last_recorded_version(agent, repository):
    with agent.run_turn("Raise the timeout"):
        agent.replace_text("app.py", "timeout=1", "timeout=10")
    repository.write_files({"app.py": "changed on disk\n"})
    history = get_history(agent, "app.py", 2, read_files=False)
    assert (history.line.basis, history.line.text) == (
        "record",
        "    return client.post(timeout=10)",
    )
    assert history.changes[0].prompt == "Raise the timeout"
    assert get_origin(agent, "other.py", 1, read_files=False) == "no_version"


@pytest.mark.slow
def test_commit_is_traced_to_its_sessions(db, repository):
    with (agent := Agent(db, repository)).run_turn("Raise the timeout"):
        agent.replace_text("app.py", "timeout=1", "timeout=10")
    with Agent(db, repository, "s2").run_turn("Commit"):
        recorded_id = repository.commit_all_files("Raise the timeout")
    repository.write_files({"other.py": "count = 1\nname = 'person'\n"})
    repository.run_git("commit", "-qa", "--amend", "-m", "Amended")

    def list_sessions(revision, directory=repository.root):
        with colibri.open_log_sync(db) as log:
            history = log.commit_history(revision, repository=directory)
        sessions = [(s.session_id, s.committed, s.line_count, s.prompts) for s in history.sessions]
        return history.added_line_count, sessions

    author, committer = ("s1", False, 1, ["Raise the timeout"]), ("s2", True, 0, ["Commit"])
    assert list_sessions(recorded_id[:8]) == (1, [author, committer])
    assert list_sessions("HEAD") == (2, [author])
    assert list_sessions("HEAD~1") == (7, [])
    assert list_sessions(recorded_id, repository.root.parent) == (None, [committer])
    with pytest.raises(colibri.NotFound):
        list_sessions("--all")
    assert "1 of 2 added" in run_cli("why", "HEAD", "--db", db, cwd=repository.root).stdout


@pytest.mark.slow
def test_session_diff_applies_to_the_initial_tree(db, repository):
    numbers = "".join(f"{number}\n" for number in range(40))
    repository.write_files({"long name.txt": numbers, "dos.txt": "a\r\nb", "gone.txt": "x\n"})
    repository.commit_all_files()
    with (agent := Agent(db, repository)).run_turn("First"):
        agent.replace_text("app.py", "timeout=1", "timeout=10", reports_file=False)
        agent.run_script({"long name.txt": numbers.replace("\n5\n", "\nfive\n"), "tmp": "x\n"})
        agent.write_file('quo"té.txt', "")
    with agent.run_turn("Second"):
        agent.replace_text("long name.txt", "\n30\n", "\nthirty\n")
        agent.replace_text("app.py", "timeout=10", "timeout=20")
        agent.run_script({"dos.txt": "a\r\nc"})
        agent.run_git("mv", "app.py", "client.py")
        for name in ("gone.txt", "tmp"):
            (repository.root / name).unlink()
    final_id = repository.commit_all_files()
    result = run_cli_json("diff", "s1", "--db", db)
    assert (result["complete"], result["gaps"]) == (True, [])
    assert result["files"] == ["client.py", "dos.txt", "gone.txt", "long name.txt", 'quo"té.txt']
    assert "timeout=10" not in result["diff"]
    repository.run_git("checkout", "-q", "HEAD~1")
    repository.run_git("apply", "--index", input=result["diff"].encode())
    assert repository.run_git("diff", "--cached", final_id) == ""

    with colibri.open_log_sync(db) as log:
        log.erase(matching="five", reason="test")
        assert not log.session_diff("s1").complete


def test_session_diff_names_what_it_lacks(agent, repository, tmp_path):
    with agent.run_turn("First"):
        agent.run_script({"image.png": b"\0", "key.env": f"KEY={API_KEY}\n", "other.py": "1\n"})
        agent.write_file(str(tmp_path / "outside.txt"), "x\n")
    repository.write_files({"other.py": "person\n"})
    with agent.run_turn("Second"):
        agent.run_script({"other.py": "2\n"})
    gaps = json.loads(run_cli("diff", "s1", "--db", agent.db, "--json").stdout)["gaps"]
    assert {gap["path"]: gap["reason"] for gap in gaps} == {
        "image.png": "binary",
        "key.env": "inexact",
        "other.py": "interleaved",
        str(tmp_path / "outside.txt"): "outside",
    }
    result = run_cli("diff", "s1", "--db", agent.db)
    assert "-person\n+2\n" in result.stdout
    assert "Incomplete: image.png" in result.stderr


def test_indexed_and_unindexed_changes_agree(db, repository):
    with (agent := Agent(db, repository)).run_turn("Raise the timeout"):
        agent.replace_text("app.py", "timeout=1", "timeout=10")
        agent.run_git("mv", "app.py", "client.py")
    unindexed = get_history(agent, "client.py", read_files=False)
    assert [change.tool for change in unindexed.changes] == ["Bash", "Edit"]
    with colibri.open_log_sync(db) as log:
        log.replay()
    assert get_history(agent, "client.py", read_files=False) == unindexed


@pytest.mark.slow
def test_model_of_interleaved_work_has_no_wrong_line(tmp_path):
    results, errors = run_models(range(2), 20, tmp_path)
    assert errors == []
    assert results["attributed"] >= MIN_ATTRIBUTED_SHARE * results["agent lines"]


def test_common_line_is_not_taken_for_one_that_another_worktree_removed(
    agent, repository, tmp_path
):
    with agent.run_turn("Return"):
        agent.replace_text("app.py", "    pass\n", "    log()\n    return None\n")
    repository.commit_all_files()
    worktree = repository.add_worktree(tmp_path / "worktree", "feature")
    with Agent(agent.db, worktree, "s2").run_turn("Remove") as other_agent:
        other_agent.replace_text("app.py", "    log()\n    return None\n", "    pass\n")
    assert get_origin(agent, "app.py", 7) == "Return"
    repository.write_files({"app.py": f"{APP}    return None\n"})
    assert get_origin(agent, "app.py", 7) == "ambiguous"
