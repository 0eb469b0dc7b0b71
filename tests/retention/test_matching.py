import json

import pytest

from colibri.retention.matching import Matcher, MatchKind
from tests.support.retention import get_content_states
from tests.support.search import record_texts

ADDRESS = "alice@example.com"


@pytest.mark.parametrize(
    "text",
    [
        "Write to alice@example.com.",
        "<alice@example.com>, 'x'",
        "mailto:alice@example.com?subject=x",
        "https://example.org/?to=alice%40example.com&x=1",
        "https://example.org/?q=from+alice%40example.com",
        "next=%3Fto%3Dalice%2540example.com",
        "LIKE '%alice@example.com%'",
        "alice&#64;example.com",
        "\x1b[31malice@example.com\x1b[0m",
        "\x1b[01;31m\x1b[Kalice\x1b[m\x1b[K@example.com",
        json.dumps("\x1b[1malice\x1b[0m@example.com"),
        json.dumps(json.dumps("to\nalice@example.com")),
        "alice\\u0040example.com",
        "联系alice@example.com了",
        "malice@example.com and alice@example.com",
    ],
)
def test_whole_token_matches_in_every_encoding(text):
    assert Matcher(ADDRESS).search_texts([text]).kind == MatchKind.MATCH
    assert Matcher(ADDRESS).search_json(json.dumps({"a": text}).encode()).kind == MatchKind.MATCH


@pytest.mark.parametrize(
    "text",
    [
        "malice@example.com",
        "alice@example.com.au",
        "alice@example.community",
        "bob.alice@example.com",
        "bob_alice@example.com",
        "bob+alice@example.com",
        "?to=bob%2Balice%40example.com",
        "malice%40example.com",
        "alice@example.com%2Eau",
        "m\x1b[31malice@example.com\x1b[0m",
        "\x1b[31malice@example.com\x1b[0m.au",
    ],
)
def test_longer_token_matches_only_as_substring(text):
    assert Matcher(ADDRESS).search_texts([text]).kind == MatchKind.SUBSTRING
    assert Matcher(ADDRESS, substring=True).search_texts([text]).kind == MatchKind.MATCH


@pytest.mark.parametrize(
    ("needle", "text"),
    [("name", "C:\\name"), ("张三", "联系张三了"), ("Ada", "Ada's"), ("A B", "/?q=A+B")],
)
def test_other_token_boundaries(needle, text):
    assert Matcher(needle).search_texts([text]).kind == MatchKind.MATCH


async def test_erasure_reports_near_matches_and_shows_context_only_in_dry_run(log):
    texts = [f"to {ADDRESS} now", f"to m{ADDRESS} now", "to alice%40example.com"]
    records = await record_texts(log, texts)
    planned = await log.erase(matching=ADDRESS, dry_run=True)
    assert [match.context for match in planned.matches] == [texts[0], f"to {ADDRESS}"]
    assert [(m.id, m.context) for m in planned.near_matches] == [(records[1].id, texts[1])]
    receipt = await log.erase(matching=ADDRESS, reason="asked")
    assert await get_content_states(log) == "epe"
    assert receipt.near_match_count == 1
    assert "--substring" in receipt.warnings[0]
    assert "alice" not in repr(receipt)
    await log.erase(matching=ADDRESS, substring=True, reason="asked")
    assert await get_content_states(log) == "eee"
