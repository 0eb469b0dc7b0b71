import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st

import colibri
from colibri.core import ids
from colibri.core.times import normalize_timestamp, parse_age, parse_timestamp
from colibri.core.zones import DEFAULT_BOUNDS, compute_zone_sizes


def build_chain(length):
    records, prev_hash = [], colibri.ZERO_HASH
    for i in range(length):
        record = {"id": f"r{i}", "type": "plan", "task_id": "t", "content": str(i)}
        record |= {"timestamp": "2026-04-17T00:00:00.000Z", "prev_hash": prev_hash}
        record["hash"] = prev_hash = colibri.compute_hash(record)
        records.append(record)
    return records


def summarize_verification(records):
    result = colibri.verify_chain(records)
    return result.valid, result.broken_count, result.first_broken_at


def test_valid_and_empty_chains_verify():
    assert (
        summarize_verification([])
        == summarize_verification(build_chain(5))
        == summarize_verification(iter(build_chain(2)))
        == (True, 0, None)
    )
    assert colibri.verify_chain(build_chain(5)).record_count == 5


@pytest.mark.parametrize(
    ("change", "broken"),
    [
        ({"content": "x"}, 1),
        ({"content": None}, 1),
        ({"prev_hash": "f" * 64}, 1),
        ({"hash": ""}, 2),
    ],
)
def test_changed_record_is_reported_and_later_links_use_stored_hashes(change, broken):
    records = build_chain(5)
    records[2] |= change
    assert summarize_verification(records) == (False, broken, "r2")


def test_removed_and_swapped_records_break_the_chain():
    a, b, c, d = build_chain(4)
    assert summarize_verification([b, c, d]) == (False, 1, "r1")
    assert summarize_verification([a, c, d]) == (False, 1, "r2")
    assert summarize_verification([a, c, b, d]) == (False, 3, "r2")


def test_zone_follows_position():
    zones = [colibri.compute_zone(position) for position in (1, 100, 101, 1000, 1001)]
    assert zones == ["hot", "hot", "warm", "warm", "cold"]
    assert [colibri.compute_zone(p, sealed=True) for p in (1, 1001)] == ["warm", "cold"]
    assert colibri.compute_zone(3, colibri.ZoneBounds(1, 2)) == "cold"
    assert compute_zone_sizes(1200, DEFAULT_BOUNDS) == (100, 900, 200)
    for wrong in (lambda: colibri.compute_zone(0), lambda: colibri.ZoneBounds(5, 4)):
        with pytest.raises(colibri.InvalidParams):
            wrong()


@given(st.integers(0, 2**48 - 1), st.integers(0, 2**40 - 1))
def test_an_id_is_a_version_7_uuid_that_carries_its_seq(unix_ms, seq):
    id = ids.make_id(ids.format_time_prefix(unix_ms), seq, ids.generate_random_suffixes(1)[:9])
    parsed = uuid.UUID(id)
    assert (str(parsed), parsed.version, parsed.int >> 80) == (id, 7, unix_ms)
    assert ids.parse_seq_from_id(id) == seq


def test_parse_timestamp_accepts_dates_times_and_ages():
    assert parse_timestamp("since", "2026-04-17") == "2026-04-17T00:00:00.000Z"
    assert parse_timestamp("until", "2026-04-17", end_of_day=True) == "2026-04-17T23:59:59.999Z"
    assert parse_timestamp("since", "2026-04-17t02:00:00+02:00") == "2026-04-17T00:00:00.000Z"
    assert parse_timestamp("since", "2d") < parse_timestamp("since", "1H")
    assert parse_age("age", "1.5h").total_seconds() == 5400
    assert normalize_timestamp("2026-04-17T00:00:00Z") == "2026-04-17T00:00:00.000Z"
    for text in ("last week", "01/02/2024", "", "999999999y", "-1d", 5):
        with pytest.raises(colibri.InvalidParams, match="since"):
            parse_timestamp("since", text)
