import pytest

import colibri
from colibri.store.sqlite import driver
from tests.support.retention import SMALL


@pytest.fixture
async def small(db):
    """Open a log whose hot and warm zones end at positions 3 and 8."""
    async with colibri.open_log(db, bounds=SMALL) as log:
        yield log


@pytest.fixture(params=["wal", "delete"])
def journal(request, monkeypatch):
    """For `delete`, report a SQLite version on which WAL mode is unsafe."""
    if request.param == "delete":
        monkeypatch.setattr(driver.sqlite3, "sqlite_version_info", (3, 45, 1))
    return request.param
