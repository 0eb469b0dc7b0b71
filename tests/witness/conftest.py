import pytest

from tests.support.bundles import get_verifier_key
from tests.support.witnesses import Authority, run_witness


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
async def witness(log, tmp_path):
    """A running witness that `log` is configured to use."""
    with run_witness(tmp_path / "witness", await get_verifier_key(log)) as endpoint:
        await log.add_witness(endpoint.url, key=endpoint.key)
        yield endpoint
