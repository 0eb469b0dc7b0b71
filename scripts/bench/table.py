"""Figures as a Markdown table."""

from bench.harness import Figure

HEADER = "| Work | Colibri | Against | Ratio | Must | Goal |\n|---|--:|---|--:|---|---|"


def format_number(value: float) -> str:
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def format_row(figure: Figure) -> str:
    unit = figure.unit if figure.unit.startswith("/") else f" {figure.unit}".rstrip()

    def format_target(bound: float | None) -> str:
        if bound is None:
            return ""
        sign = "≥" if figure.unit.endswith("/s") else "≤"
        result = "met" if figure.meets_target(bound) else "**missed**"
        return f"{sign} {format_number(bound)}{'x' if figure.reference else unit}: {result}"

    against = ratio = ""
    if figure.reference:
        against = f"{figure.against}: {format_number(figure.reference)}{unit}"
        ratio = f"{format_number(figure.score)}x"
    cells = figure.work, format_number(figure.value) + unit, against, ratio
    return f"| {' | '.join((*cells, format_target(figure.must), format_target(figure.goal)))} |"
