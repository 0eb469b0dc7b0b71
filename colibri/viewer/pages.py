"""The template context of each page, from its query parameters."""

import os
import re
from collections.abc import Awaitable, Callable, Mapping
from datetime import date, timedelta
from functools import partial
from typing import Any, cast
from urllib.parse import unquote

from msgspec.structs import asdict

from colibri.api.browsing import (
    LogBrowser,
    PageRequest,
    Subject,
    TimelineItem,
    TimelineRow,
    collect_findings,
)
from colibri.api.results import DEFAULT_PAGE_SIZE, Filters
from colibri.core.chain import THOUGHT_TYPES
from colibri.core.entries import ACTION_TYPES
from colibri.core.errors import InvalidParams, NotFound
from colibri.core.tree import hash_leaf
from colibri.viewer.charts import build_merkle_path
from colibri.viewer.content import flatten_fields
from colibri.viewer.rendering import make_link

Params = Mapping[str, str]
Context = dict[str, Any]
"""Template variables. `findings` join the verification status, whose findings annotate `events`."""

_OVERVIEW_PAGE_SIZE = 6
_CONTENT_PAGE_CHARS = 100_000
_MAX_LINK_SEQ = 10**17 - 1
_COMMIT_ID = re.compile("[0-9a-f]{7,64}")
_PATH_AND_LINE = re.compile(r"(.+?):([0-9]{1,9})(?::[0-9]*)?", re.DOTALL)
_SEARCH_FILTERS = {"kind": "kind", "type": "type", "status": "status", "agent": "agent_id"} | {
    name: name for name in ("tool", "since", "until")
}
"""Maps a query parameter of the search page to its filter."""


async def load_overview(browser: LogBrowser, params: Params) -> Context:
    tasks, sessions = await browser.list_recent_activity(_OVERVIEW_PAGE_SIZE)
    return {"tasks": tasks, "sessions": sessions}


async def load_tasks(browser: LogBrowser, params: Params) -> Context:
    cursor = params.get("cursor")
    return {"tasks": await browser.list_tasks(DEFAULT_PAGE_SIZE, cursor), "cursor": cursor}


async def load_sessions(browser: LogBrowser, params: Params) -> Context:
    cursor = params.get("cursor")
    sessions = await browser.list_conversations(DEFAULT_PAGE_SIZE, cursor)
    return {"sessions": sessions, "cursor": cursor}


async def load_summary(browser: LogBrowser, params: Params) -> Context:
    context: Context = {"session_id": params.get("session"), "usage": None, "days": None}
    if (session_id := params.get("session")) is not None:
        return context | {"summary": await browser.summarize_session(session_id)}
    since, until = "24h", None
    if text := params.get("day"):
        try:
            context["days"] = days = [date.fromisoformat(text) + timedelta(n) for n in (-1, 0, 1)]
        except (ValueError, OverflowError):
            raise InvalidParams(
                f"Query parameter day must be a date such as 2026-04-17, got {text!r:.40}."
            ) from None
        since, until = f"{days[1]}T00:00:00.000Z", f"{days[1]}T23:59:59.999Z"
    summary, usage = await browser.summarize_period(since, until, DEFAULT_PAGE_SIZE)
    return context | {"summary": summary, "usage": usage}


async def load_timeline(kind: str, browser: LogBrowser, params: Params) -> Context:
    subject = Subject(kind, params.get("id", ""))
    start, end, target_seq = (parse_integer(params, name) for name in ("from", "before", "at"))
    default_filter = PageRequest().row_filter
    row_filter = params.get("show", default_filter)
    request = PageRequest(start=start, end=end, target_seq=target_seq, row_filter=row_filter)
    page = await browser.get_timeline(subject, request)
    window = page.window
    row_filter = page.conversation.row_filter if page.conversation else default_filter
    show = None if row_filter == default_filter else row_filter
    # A live update requests the displayed range, so that no row leaves the page.
    bounds = {
        "from": window.first_seq if window.has_earlier else 0,
        "before": _MAX_LINK_SEQ if window.next_seq is None else window.next_seq,
    }
    return asdict(page) | {
        "subject": subject,
        "events": window.events,
        "show": show,
        "live_url": make_link(kind, id=subject.id, show=show, **bounds) if window.rows else None,
    }


async def load_event(browser: LogBrowser, params: Params) -> Context:
    """`field` selects one content field by its index, and `offset` a part of the text."""
    details = await browser.get_event_details(parse_seq(params))
    event, proof, signed_head = details.event, details.proof, details.signed_head
    row = TimelineRow(TimelineItem(event.entry), [event])
    fields = list(flatten_fields(row.fields[0])) if event.entry.kind != "thought" else []
    if (field_index := parse_integer(params, "field")) is not None and field_index >= len(fields):
        raise InvalidParams(
            f"Query parameter field must be less than {len(fields)}; got {field_index}."
        )
    return asdict(details) | {
        "row": row,
        "events": [event],
        "findings": collect_findings([event]),
        "leaf": hash_leaf(event.data).hex(),
        "fields": fields,
        "field_index": field_index,
        "offset": parse_integer(params, "offset") or 0,
        "page_chars": _CONTENT_PAGE_CHARS,
        "path": build_merkle_path(proof, signed_head.head.size) if proof and signed_head else [],
    }


async def load_search(browser: LogBrowser, params: Params) -> Context:
    """Decode `task` and `session` twice, because forms would alter raw newlines and NUL."""
    query = params.get("q", "").strip()
    values = {
        name: params[name] for name in (*_SEARCH_FILTERS, "task", "session") if params.get(name)
    }
    filters: dict[str, Any] = {"kind": "all"}
    for name, value in values.items():
        is_scope = name in ("task", "session")
        filters[f"{name}_id" if is_scope else _SEARCH_FILTERS[name]] = (
            unquote(value) if is_scope else value.strip()
        )
    context: Context = {"query": query, "filters": filters, "form": values}
    context.update(results=None, id_matches=None, errors=[], types=THOUGHT_TYPES + ACTION_TYPES)
    if query:
        try:
            context["id_matches"] = await browser.match_id(query)
        except InvalidParams as error:
            context["errors"].append(str(error))
        try:
            context["results"], context["findings"] = await browser.search_records(
                query,
                cast(Filters, filters),
                params.get("cursor"),
            )
        except InvalidParams as error:
            context["errors"].append(str(error))
    return context


async def load_why(browser: LogBrowser, params: Params) -> Context:
    """`q` is a commit id, or a path with an optional line number."""
    query = params.get("q", "").strip()
    directory = os.getcwd() if browser.reads_files else None
    context: Context = {"query": query, "directory": directory, "history": None, "error": None}
    try:
        if _COMMIT_ID.fullmatch(query):
            context["history"] = await browser.get_commit_history(query)
        elif match := _PATH_AND_LINE.fullmatch(query):
            context["history"] = await browser.get_file_history(match[1], int(match[2]))
        elif query:
            context["history"] = await browser.get_file_history(query, None)
    except (InvalidParams, NotFound) as error:
        context["error"] = str(error)
    return context


async def load_verification(browser: LogBrowser, params: Params) -> Context:
    return {}


PAGE_LOADERS: dict[str, Callable[[LogBrowser, Params], Awaitable[Context]]] = {
    "overview": load_overview,
    "summary": load_summary,
    "tasks": load_tasks,
    "sessions": load_sessions,
    "task": partial(load_timeline, "task"),
    "session": partial(load_timeline, "session"),
    "event": load_event,
    "search": load_search,
    "why": load_why,
    "verification": load_verification,
}
"""The loader of each template."""


def parse_integer(params: Params, name: str) -> int | None:
    text = params.get(name)
    if text is not None and not (text.isascii() and text.isdigit() and len(text) < 18):
        raise InvalidParams(
            f"Query parameter {name} must be a non-negative integer of at most 17 digits, "
            f"got {text!r:.40}."
        )
    return None if text is None else int(text)


def parse_seq(params: Params) -> int:
    if (seq := parse_integer(params, "seq")) is None:
        raise InvalidParams("Query parameter seq is required, as in ?seq=12.")
    return seq
