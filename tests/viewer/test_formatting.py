"""Each formatter's text, read back, gives the value that was formatted."""

import re
import shlex
from datetime import UTC, datetime
from html import unescape

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from colibri.api.browsing import StoreLocation
from colibri.api.diffs import FileDiff
from colibri.core.diffs import format_hunks
from colibri.core.formatting import format_cost, format_duration
from colibri.viewer import formatting
from colibri.viewer.commands import format_command, format_message, quote_for_shell
from colibri.viewer.content import list_diff_lines

UNIT_MS = {"ms": 1, "s": 1000, "min": 60_000, "h": 3_600_000}
TEXT = st.text(
    st.characters(codec="utf-8", exclude_characters="\u27e8") | st.sampled_from("\n\r \u202e")
)
TIMES = st.datetimes(datetime(1970, 1, 1), timezones=st.just(UTC))


def restore_code_points(text):
    return re.sub("\u27e8U\\+([0-9A-F]+)\u27e9", lambda match: chr(int(match[1], 16)), text)


@given(st.integers(0, 12).flatmap(lambda digits: st.integers(0, 10**digits)))
@example(90 * 60_000)
@example(59_999)
@example(3_599_999)
def test_duration_is_exact_to_its_last_unit(duration_ms):
    parts = [
        (float(n), unit) for n, unit in re.findall(r"([\d.]+) (\w+)", format_duration(duration_ms))
    ]
    precision_ms = 100 if [unit for _, unit in parts] == ["s"] else UNIT_MS[parts[-1][1]]
    assert 0 <= duration_ms - round(sum(n * UNIT_MS[unit] for n, unit in parts)) < precision_ms
    assert all(number < 60 for number, unit in parts if unit in ("s", "min"))


@given(st.integers(0, 10**15))
@example(1)
def test_number_has_separators_and_a_matching_noun(number):
    digits, noun = formatting.format_number(number, "call").split()
    assert re.fullmatch(r"\d{1,3}(,\d{3})*", digits)
    assert int(digits.replace(",", "")) == number
    assert noun == ("call" if number == 1 else "calls")
    assert formatting.format_number(number) == digits


@given(st.floats(0.0001, 1e7), st.booleans())
def test_cost_is_never_zero_and_a_partial_one_is_a_lower_bound(cost_usd, is_partial):
    prefix, digits = format_cost(cost_usd, is_partial=is_partial).split("$")
    assert prefix == ("at least " if is_partial else "")
    assert float(digits.replace(",", "")) == pytest.approx(cost_usd, abs=0.00501)
    assert float(digits.replace(",", "")) > 0


@given(TIMES)
def test_times_are_in_utc(time):
    timestamp = time.isoformat(timespec="milliseconds").replace("+00:00", "Z")
    assert formatting.format_date_time(timestamp) == f"{time:%Y-%m-%d %H:%M:%S}"
    assert formatting.format_recent_time(timestamp) in (
        f"on {time:%Y-%m-%d}",
        f"at {time:%H:%M} UTC",
    )


@given(TEXT)
def test_escaping_is_reversible_and_leaves_no_control_character(text):
    escaped = formatting.escape_invisible(formatting.format_name(text))
    assert restore_code_points(escaped) == text
    assert not re.search("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|^ | $", escaped)


@given(TEXT, st.integers(1, 20), st.integers(1, 4))
def test_truncated_text_is_the_longest_prefix_within_both_limits(text, max_chars, max_lines):
    prefixes = (text[:end] for end in range(max_chars + 1))
    expected = max((prefix for prefix in prefixes if prefix.count("\n") < max_lines), key=len)
    assert formatting.truncate_text(text, max_chars, max_lines) == expected


@given(st.lists(st.sampled_from(["src/app.py", "fix", "\u05ea\u05e7\u05df", "\u0627\u0644", "42"])))
def test_direction_is_that_of_most_words(words):
    rtl_count, ltr_count = sum(not w.isascii() for w in words), sum("a" < w < "z" for w in words)
    if rtl_count != ltr_count:
        expected = "rtl" if rtl_count > ltr_count else "ltr"
        assert formatting.detect_direction(" ".join(words)) == expected


@given(TEXT)
@example("<b>`colibri verify`</b> & `key`")
def test_message_has_no_markup_other_than_code(text):
    html = str(format_message(StoreLocation(), text))
    assert "<" not in re.sub("</?code>", "", html)
    assert restore_code_points(unescape(re.sub("</?code>", "`", html))) == text


@given(st.text(min_size=1).filter(str.isprintable))
def test_command_names_its_store_as_one_word(path):
    assert shlex.split(quote_for_shell(path)) == [path]
    words = shlex.split(format_command(StoreLocation(path, path), "colibri verify"))
    assert words == [f"COLIBRI_ANCHOR_DIR={path}", "colibri", "verify", "--db", path]


@given(*[st.lists(st.sampled_from(["a\n", "b\n", "+\n", "@@\n", "\n"]), max_size=25)] * 2)
def test_diff_lines_have_the_numbers_of_both_files(old, new):
    diff = FileDiff(path="f", status="modified", hunks=format_hunks(old, new))
    lines, remaining_count = list_diff_lines(diff, 100)
    assert remaining_count == 0
    assert bool(lines) == (old != new)
    for line in lines:
        if line.kind in ("removed", "context"):
            assert old[line.old_number - 1] == f"{line.text[1:]}\n"
        if line.kind in ("added", "context"):
            assert new[line.new_number - 1] == f"{line.text[1:]}\n"
