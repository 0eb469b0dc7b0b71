"""HTML for stored text: Markdown, and plain text with a direction for each paragraph.

Stored text cannot add an element of its own, load a resource or hide a link's target.
"""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup, escape

from colibri.viewer.formatting import detect_direction, escape_invisible

_MAX_MARKDOWN_CHARS = 50_000
"""Longer text is displayed unparsed, since parsing time is not linear for every input."""
_LINK_PATTERN = re.compile(r"(?i)https?://")
_TAG_PATTERN = re.compile(r"<[^>]*>")
_WORD_PATTERN = re.compile(r"[^\W\d_]+")
_DIRECTED_TOKENS = ("paragraph_open", "heading_open", "list_item_open", "td_open", "th_open")
_HEADING_OFFSET = 2


def render_text(text: str) -> Markup:
    """Return `text` for an element that preserves white space."""
    text = escape_invisible(text)
    if text.isascii():
        return escape(text)
    lines = [(detect_direction(line), line) for line in text.split("\n")]
    if all(direction == "ltr" for direction, _ in lines):
        return escape(text)
    return Markup().join(
        Markup('<span class="paragraph" dir="{}">{}\n</span>').format(*pair) for pair in lines
    )


def render_markdown(text: str) -> Markup:
    """Return `text` as Markdown or, if that would omit any of its words, as plain text."""
    if len(text) <= _MAX_MARKDOWN_CHARS:
        html = _convert_markdown(escaped_text := escape_invisible(text))
        # The parser drops a table's extra cells, and whatever is nested too deeply.
        if not _count_words(escaped_text) - _count_words(_TAG_PATTERN.sub(" ", html)):
            return Markup(html)
    return Markup('<p class="prose">{}</p>').format(render_text(text))


def _count_words(text: str) -> Counter[str]:
    return Counter(_WORD_PATTERN.findall(text))


def _convert_markdown(text: str) -> str:
    parser = _get_parser()
    tokens = parser.parse(text)
    for index, token in enumerate(tokens):
        token.attrs.pop("style", None)  # a table's alignment, which the CSP would block
        if token.type in ("heading_open", "heading_close"):
            token.tag = f"h{min(int(token.tag[1]) + _HEADING_OFFSET, 6)}"
        elif token.children:
            token.children = _show_link_targets(token.children)
        if token.type in _DIRECTED_TOKENS:
            content = next((t.content for t in tokens[index : index + 3] if t.type == "inline"), "")
            token.attrs["dir"] = detect_direction(content)
    return str(parser.renderer.render(tokens, parser.options, {}))


def _show_link_targets(tokens: Sequence[Token]) -> list[Token]:
    """Follow each link whose text is not its target with the target and the title."""
    result, target = [], ""
    for token in tokens:
        result.append(token)
        if token.type == "link_open":
            target = " ".join(map(str, token.attrs.values())) if token.markup != "autolink" else ""
            token.attrs = {"href": token.attrs["href"], "rel": "noreferrer nofollow"}
        elif token.type == "link_close" and target:
            result.append(Token("text", "", 0, content=f" ({escape_invisible(target)})"))
    return result


def _render_fence(renderer: object, tokens: Sequence[Token], index: int, *_: object) -> str:
    """Display the info string as a label, where the default rule would put it in an attribute."""
    label, code = tokens[index].info.strip(), tokens[index].content
    caption = Markup('<span class="muted">{}\n</span>').format(label) if label else ""
    return str(Markup("<pre>{}<code>{}</code></pre>").format(caption, code))


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:
        return bool(_LINK_PATTERN.match(url))

    def normalizeLinkText(self, link: str) -> str:
        return link  # decoding could produce invisible characters


@cache
def _get_parser() -> MarkdownIt:
    # A reference definition is not displayed, and an entity can encode an invisible character.
    parser = _Parser("commonmark", {"html": False, "breaks": True})
    parser.add_render_rule("fence", _render_fence)
    return parser.enable(["table", "strikethrough"]).disable(["image", "reference", "entity"])
