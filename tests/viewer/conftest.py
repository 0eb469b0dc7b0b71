import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from playwright.sync_api import expect

import colibri
from colibri.api.sample import record_sample
from tests.support.stores import copy_store, require_program
from tests.support.viewer import find_chromium, launch_chromium, run_viewer


@pytest.fixture(scope="session")
def sample(tmp_path_factory):
    """A closed store with the demo's sample data. Tests must not modify it."""

    async def create_store():
        async with colibri.open_log(path) as log:
            await record_sample(log)

    path = tmp_path_factory.mktemp("sample") / "trail.db"
    with ThreadPoolExecutor(1) as pool:  # Playwright keeps a loop running on this thread
        pool.submit(asyncio.run, create_store()).result()
    return path


@pytest.fixture
def sample_copy(sample, tmp_path):
    return copy_store(sample, tmp_path / "copy" / "trail.db")


@pytest.fixture(scope="session")
def site(sample):
    with run_viewer(sample) as running:
        yield running


@pytest.fixture(scope="module")
def live(tmp_path_factory):
    """A writable log and a viewer that serves it."""
    db = tmp_path_factory.mktemp("live") / "trail.db"
    with colibri.open_log_sync(db) as log, run_viewer(db) as site:
        yield log, site


@pytest.fixture(scope="session")
def find_seq(sample):
    """A function that returns the seq of the first record that contains `expected_text`."""
    with colibri.open_log_sync(sample, read_only=True) as log:
        records = log.list_records(kind="all", limit=1000).records
    return lambda expected_text: next(
        record.seq for record in records if expected_text in record.content
    )


@pytest.fixture(scope="module")
def browser():
    require_program(find_chromium(), "Chromium")
    expect.set_options(timeout=30_000)
    with launch_chromium() as running:
        yield running


@pytest.fixture
def page(browser):
    """A page that fails the test on a script error, a dialog or a CSP violation."""
    with browser.new_context() as context:
        page = context.new_page()
        page.requested, errors = [], []
        page.on("request", lambda request: page.requested.append(request))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog), dialog.dismiss()))
        page.on("console", lambda line: "Policy" in line.text and errors.append(line.text))
        yield page
        assert not errors
