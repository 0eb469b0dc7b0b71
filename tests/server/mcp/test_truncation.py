import json

from hypothesis import given
from hypothesis import strategies as st

from colibri.server.mcp.truncation import make_page, truncate_text


def get_escaped_size(text):
    return len(json.dumps(text, ensure_ascii=False).encode()) - 2


@given(st.text('a"\\\x00\né🐦', max_size=40), st.integers(0, 100))
def test_truncate_text_returns_the_longest_prefix_that_fits(text, max_bytes):
    prefix = truncate_text(text, max_bytes)
    assert text.startswith(prefix)
    assert get_escaped_size(prefix) <= max_bytes
    assert prefix == text or get_escaped_size(text[: len(prefix) + 1]) > max_bytes


@given(st.lists(st.integers(0, 60), min_size=1, max_size=20))
def test_paging_advances_and_returns_each_item_once(sizes):
    items, seen, data = [[i, "x" * n] for i, n in enumerate(sizes)], [], {"next_cursor": "-1"}
    while "next_cursor" in data:
        data = make_page(
            "items", items[int(data["next_cursor"]) + 1 :], None, lambda i: i[0], max_bytes=50
        )
        assert len(data["items"]) == 1 or len(json.dumps(data["items"]).replace(" ", "")) <= 51
        seen += data["items"]
    assert seen == items
