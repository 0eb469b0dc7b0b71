import os
import signal
import time

import pytest
from blockbuster import blockbuster_ctx
from hypothesis import settings

import colibri
from tests.support import postgres
from tests.support.stores import require_program

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and every child would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(autouse=True)
def scratch_home(tmp_path_factory, monkeypatch):
    """No test, and no process that one starts, can reach the user's own store or settings."""
    home = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if (
            name.startswith(("COLIBRI_", "XDG_", "CLAUDE_", "CODEX_", "GEMINI_", "COPILOT_", "PG"))
            and name != "COLIBRI_TEST_EVERYTHING"
        ):
            monkeypatch.delenv(name)
    for name in ("HOME", "USERPROFILE", "APPDATA", "LOCALAPPDATA"):
        monkeypatch.setenv(name, str(home))
    return home


@pytest.fixture
def sqlite_db(tmp_path):
    """The path of a store that does not exist yet, for tests that reach into its files."""
    return tmp_path / "trail.db"


@pytest.fixture(scope="session")
def cluster():
    """Shared, so no test may stop it."""
    require_program(postgres.find_bin_directory(), "PostgreSQL's initdb and pg_ctl")
    with postgres.run_cluster() as started:
        yield started


@pytest.fixture
def postgres_db(cluster):
    yield (address := cluster.make_address())
    cluster.execute(f"DROP SCHEMA IF EXISTS {postgres.get_schema(address)} CASCADE")


@pytest.fixture
def db(request, tmp_path, monkeypatch):
    """The address of a store that does not exist yet."""
    if getattr(request, "param", None) == "postgres":
        monkeypatch.setenv("COLIBRI_ARCHIVE_DIR", str(tmp_path / "archives"))
        return request.getfixturevalue("postgres_db")
    return tmp_path / "trail.db"


def is_store_contract(node_id):
    directories = ("access", "append", "bundles", "checkpoints", "content", "ingest/importers")
    directories += ("ingest/transcripts", "projections", "query", "retention", "verify", "witness")
    directories += ("ingest/otlp",)
    return node_id.startswith(tuple(f"tests/{name}/" for name in directories))


def pytest_generate_tests(metafunc):
    """The library's tests are the contract of a store, so they run on each kind."""
    test, names = metafunc.definition, metafunc.fixturenames
    sqlite_only = "sqlite_db" in names or test.get_closest_marker("sqlite")
    if "db" in names and is_store_contract(test.nodeid) and not sqlite_only:
        metafunc.parametrize("db", ["sqlite", "postgres"], indirect=True)


def pytest_collection_modifyitems(items):
    """A `journal` other than the default is SQLite's affair."""

    def is_applicable(item):
        case = item.callspec.params if hasattr(item, "callspec") else {}
        return case.get("db") != "postgres" or case.get("journal", "wal") in ("wal", "default")

    items[:] = filter(is_applicable, items)


@pytest.fixture
async def log(db):
    async with colibri.open_log(db) as opened:
        yield opened


@pytest.fixture
def unblocked():
    """Fails a blocking call that Colibri makes on the event loop."""
    with blockbuster_ctx(scanned_modules=["colibri"]) as buster:
        buster.functions["threading.Lock.acquire"].can_block_in(
            "store/connection_thread.py", "wait"
        )
        yield


@pytest.fixture
def set_time_zone():
    """Sets the local time zone of this process and its children, until the test ends."""
    if not hasattr(time, "tzset"):
        pytest.skip("needs time.tzset")
    with pytest.MonkeyPatch.context() as patch:

        def set_zone(name):
            patch.setenv("TZ", name)
            time.tzset()

        yield set_zone
    time.tzset()
