"""Text formatting shared by all interfaces."""

import re

COLOR_CODE_PATTERN = r"\x1b\[[0-9;:]*[mK]|\x1b\(B"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_duration(duration_ms: int) -> str:
    if duration_ms < 1000:
        return f"{duration_ms} ms"
    if duration_ms < 60_000:
        return f"{duration_ms // 100 / 10} s"
    minutes, seconds = divmod(duration_ms // 1000, 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def strip_color_codes(text: str) -> str:
    return re.sub(COLOR_CODE_PATTERN, "", text) if "\x1b" in text else text


def format_cost(cost_usd: float | None, *, is_partial: bool = False) -> str:
    """Format a cost in US dollars. A partial cost omits unknown models: it is a lower bound."""
    if cost_usd is None:
        return "unknown"
    return "at least " * is_partial + f"${cost_usd:,.{4 if 0 < cost_usd < 0.01 else 2}f}"
