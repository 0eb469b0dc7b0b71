import pytest

import colibri
from colibri.core.times import normalize_timestamp, parse_age


def test_a_stored_timestamp_is_never_read_as_an_age():
    assert normalize_timestamp("5m") == "5m"
    assert normalize_timestamp("2026-04-17T02:00:00+02:00") == "2026-04-17T00:00:00.000Z"


def test_capital_m_is_rejected_as_ambiguous():
    assert parse_age("age", "6m") == parse_age("age", "360S")
    with pytest.raises(colibri.InvalidParams, match="180d or 360s"):
        parse_age("age", "6M")
