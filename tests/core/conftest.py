import json

import pytest

from tests.support.processes import ROOT

VECTORS = ROOT.parent / "shared" / "vectors"
"""Other projects' test vectors, which are kept outside the repository."""


@pytest.fixture
def vectors():
    if not VECTORS.is_dir():
        pytest.skip("the directory of external test vectors is absent")
    return lambda name: json.loads((VECTORS / f"{name}.json").read_text(encoding="utf-8"))
