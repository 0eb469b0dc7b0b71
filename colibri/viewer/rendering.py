"""The template environment."""

import zlib
from functools import cache, partial
from importlib.resources import files
from typing import Any
from urllib.parse import quote, urlencode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from colibri.api.browsing import StoreLocation, decode_body
from colibri.api.results import Usage
from colibri.core.chain import THOUGHT_TYPES
from colibri.core.entries import get_event_time
from colibri.core.findings import describe_witnessing
from colibri.core.formatting import format_cost, format_duration
from colibri.core.previews import INPUT_KEYS, summarize_value
from colibri.viewer import commands, content, formatting, markup
from colibri.viewer.charts import assign_branch_lanes


def _finalize_value(value: object) -> object:
    """Replace invisible characters in every value that a template prints, before HTML escaping."""
    if isinstance(value, str) and not isinstance(value, Markup):
        return formatting.escape_invisible(value)
    return value


def _format_usage_cost(usage: Usage) -> str:
    return format_cost(usage.cost_usd, is_partial=usage.cost_is_partial)


def make_link(page: str, **query: object) -> str:
    """Return a relative URL. Ids go in `query` because browsers normalize `.` and `..` in paths."""
    params = {name: value for name, value in query.items() if value is not None}
    return f"{page}?{urlencode(params, quote_via=quote)}" if params else page


@cache
def read_asset(name: str) -> str:
    return (files("colibri.viewer") / "static" / name).read_text(encoding="utf-8")


@cache
def get_environment(location: StoreLocation) -> Environment:
    """Return the environment whose printed commands open the store at `location`."""
    env = Environment(
        loader=PackageLoader("colibri.viewer"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_finalize_value,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    env.globals.update(
        link=make_link,
        assign_branch_lanes=assign_branch_lanes,
        find_repeated_notes=content.find_repeated_notes,
        find_text=content.find_text,
        describe_witnessing=describe_witnessing,
        group_findings=content.group_findings,
        list_diff_lines=content.list_diff_lines,
        make_change_diff=content.make_change_diff,
        list_input_fields=content.list_input_fields,
        list_output_fields=content.list_output_fields,
    )
    env.filters.update(
        command=partial(commands.format_command, location),
        message=partial(commands.format_message, location),
        shell_word=commands.quote_for_shell,
        name=formatting.format_name,
        count=formatting.format_number,
        timestamp=formatting.format_date_time,
        recent_time=formatting.format_recent_time,
        direction=formatting.detect_direction,
        truncate_text=formatting.truncate_text,
        markdown=markup.render_markdown,
        paragraphs=markup.render_text,
        flatten_fields=content.flatten_fields,
        input_summary=partial(summarize_value, keys=INPUT_KEYS),
        event_time=get_event_time,
        duration=format_duration,
        cost=_format_usage_cost,
        dollars=format_cost,
        text=decode_body,
        type_class=lambda type: type if type in THOUGHT_TYPES else "",
        hue=lambda name: zlib.crc32(name.encode()) % 8,
    )
    return env


def compile_templates(location: StoreLocation) -> None:
    """Compile every template, so that the first request for a page does not have to."""
    env = get_environment(location)
    for name in env.list_templates():
        env.get_template(name)


def render_template(location: StoreLocation, template: str, /, **context: Any) -> str:
    return get_environment(location).get_template(f"{template}.html").render(context)
