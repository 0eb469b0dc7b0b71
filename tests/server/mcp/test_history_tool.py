import httpx2
import pytest

import colibri
from colibri.api.tokens import create_token
from tests.support.mcp import serve_http, serve_stdio
from tests.support.repositories import Agent, Repository
from tests.support.wire import ENVELOPE, NEW, make_request


@pytest.fixture
def repository(sqlite_db, tmp_path):
    """An agent wrote line 1 of `app.py`, and a person then moved it to line 2."""
    repository = Repository.create(tmp_path / "project", {"app.py": "timeout_seconds = 1\n"})
    with Agent(sqlite_db, repository).run_turn("Raise the timeout") as agent:
        agent.replace_text("app.py", "= 1", "= 10")
    repository.write_files({"app.py": "# only on disk\ntimeout_seconds = 10\n"})
    (tmp_path / "outside.txt").write_text("only on disk\n")
    return repository


async def test_stdio_client_gets_lines_of_its_project_only(sqlite_db, repository, monkeypatch):
    (repository.root / "link").symlink_to(repository.root.parent / "outside.txt")
    monkeypatch.chdir(repository.root)
    async with serve_stdio(sqlite_db) as client:
        data = await client.call("file_history", path="app.py", line=2)
        assert data["line"]["basis"] == "file"
        assert [change["prompt"] for change in data["changes"]] == ["Raise the timeout"]
        for path in ("../outside.txt", "link"):
            data = await client.call("file_history", path=path, line=1)
            assert (data["line"]["text"], data["line"]["reason"]) == (None, "no_version")


@pytest.mark.slow
def test_server_reads_no_file_for_a_token(sqlite_db, repository):
    secret, path = create_token(sqlite_db, "ada", role="auditor").secret, repository.root / "app.py"
    headers = {"authorization": f"Bearer {secret}", "mcp-protocol-version": NEW}
    headers |= {"accept": "application/json, text/event-stream"}
    headers |= {"mcp-method": "tools/call", "mcp-name": "file_history"}
    arguments = {"path": str(path), "line": 1}
    request = make_request(
        1, "tools/call", name="file_history", arguments=arguments, _meta=ENVELOPE
    )
    with serve_http(sqlite_db) as url:
        text = httpx2.post(url, json=request, headers=headers, trust_env=False).text
        assert '"basis":"record"' in text
        assert "only on disk" not in text

        # A Python client reads its own file and repository.
        with colibri.open_log_sync(url.removesuffix("/mcp"), token=secret) as log:
            assert log.file_history(path, 2).changes[0].prompt == "Raise the timeout"
            history = log.commit_history(repository.commit_all_files(), repository=repository.root)
            assert [session.line_count for session in history.sessions] == [1]
            assert log.session_diff("s1").files == ["app.py"]
