"""Render the figures that have a peer as an SVG bar chart on a logarithmic scale."""

import math
from collections.abc import Iterable
from html import escape

from bench.harness import Figure
from bench.table import format_number

PEERS = "eventsourcing", "logsiegel", "vaara", "pymerkle", "the SDK"
_WIDTH, _ROW, _TOP, _EVEN, _DECADE = 960, 38, 44, 590, 140


def render_chart(figures: Iterable[Figure]) -> str:
    rows = [f for f in figures if f.against.startswith(PEERS)]
    height = _TOP + _ROW * len(rows) + 12

    def scale_ratio(ratio: float) -> float:
        return round(_EVEN + _DECADE * math.log10(ratio), 1)

    parts = [f'<rect width="{_WIDTH}" height="{height}" fill="white"/>']
    for ratio in (1, 10, 100):
        label = "as fast as the peer" if ratio == 1 else f"{ratio} times"
        parts += [
            f'<path d="M{scale_ratio(ratio)} {_TOP - 10}V{height - 8}" stroke="#c8cfd2"/>',
            f'<text x="{scale_ratio(ratio)}" y="{_TOP - 18}" text-anchor="middle" fill="#566">'
            f"{label}</text>",
        ]
    for row, figure in enumerate(rows):
        y, ends = _TOP + row * _ROW, sorted((_EVEN, scale_ratio(figure.score)))
        color = "#0b7268" if figure.score >= 1 else "#b3541e"
        parts += [
            f'<text x="12" y="{y + 12}" fill="#122">{escape(figure.work)}</text>',
            f'<text x="12" y="{y + 26}" fill="#566" font-size="11">{escape(figure.against)}</text>',
            f'<rect x="{ends[0]}" y="{y + 4}" width="{ends[1] - ends[0]:.1f}" height="18"'
            f' fill="{color}"/>',
            f'<text x="{ends[1] + 6}" y="{y + 18}" fill="#122">'
            f"{format_number(figure.score)}x</text>",
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}"'
            ' font-family="system-ui, sans-serif" font-size="13">',
            *parts,
            "</svg>\n",
        ]
    )
