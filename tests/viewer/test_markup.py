import re
from html import unescape
from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from colibri.viewer.markup import render_markdown, render_text

ALLOWED_TAG = "p|br|hr|em|strong|s|code|pre|blockquote|[uo]l|li|h[3-6]|a|span"
ALLOWED_TAG += "|table|thead|tbody|tr|th|td"
FRAGMENTS = [
    *("<script>", "<img src=x onerror=y>", "![a](http://h/i.png)", "[a](javascript:b)", "[a](b)"),
    *("[a](http://h 'x\"y')", "<http://h/%E2%80%AE>", "<data:x>", "&#x202E;", "\u202e", "\u05ea"),
    *("\n", "\n\n", "```", "```x\n", "> ", "- ", "1. ", "# ", "*", "`", "|a|b|\n|:-|-:|\n", "word"),
]


def list_tags(html):
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(html)
    return tags


@settings(max_examples=300)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join))
def test_markdown_yields_only_inert_elements(text):
    html = str(render_markdown(text))
    assert "\u202e" not in unescape(html)
    for tag, attributes in list_tags(html):
        assert re.fullmatch(ALLOWED_TAG, tag)
        assert attributes.keys() <= {"dir", "href", "rel", "start", "class"}
        assert attributes.get("class", "paragraph") in ("paragraph", "prose", "muted")
        assert attributes.get("href", "http://").startswith("http://")


def test_markdown_is_rendered():
    html = render_markdown("# Plan\n\n1. **Fix** `a<b`\n\n```py\nx = 1\n```\n\n|a|\n|-|\n|b|")
    tags = [tag for tag, _ in list_tags(html)]
    assert tags[:7] == ["h3", "ol", "li", "strong", "code", "pre", "span"]
    assert "td" in tags


@pytest.mark.parametrize(
    "text",
    [
        "<!-- secret -->",
        "[//]: # (secret)",
        "[docs](https://example.com/secret)",
        '[docs](https://example.com "secret")',
        "![secret](x.png)",
        "```sh secret\nls\n```",
        "|a|\n|-|\n|b|secret|",
        "> " * 40 + "secret",
        "- " * 40 + "secret",
        "[" * 60_000 + "secret",
    ],
    ids=lambda text: text[:20],
)
def test_markdown_hides_no_text(text):
    assert "secret" in re.sub("<[^>]*>", "", render_markdown(text))


@given(st.text('a<&" \n\u05ea'))
def test_plain_text_keeps_every_character(text):
    html = str(render_text(text))
    assert {tag for tag, _ in list_tags(html)} <= {"span"}
    assert unescape(re.sub("<[^>]*>", "", html)) in (text, f"{text}\n")
