"""Compare a store's records with the script. Both become lists of facts, as text."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from hosts.drivers import DRIVERS
from hosts.scenario import TURNS, Call, Turn, list_steps

Record = dict[str, Any]

_TOKEN_FIELDS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_CORRECTED_FIELDS = ("status", "output", "parent_call_id")
_CALLS = sorted(
    (step.call for turn in TURNS for step in turn.steps if step.call),
    key=lambda call: call.kind == "read",  # an edit's input also contains the path
)


def compare_records(host_name: str, log_lines: list[str], check_order: bool = True) -> list[str]:
    """Return the differences between the script and the lines of `colibri log --json`."""
    records = [
        record | json.loads(record["content"]) if record["kind"] == "action" else record
        for record in map(json.loads, log_lines)
    ]
    records.sort(key=lambda record: record.get("occurred_at") or record["timestamp"])
    conversations: defaultdict[str, list[Record]] = defaultdict(list)
    for record in records:
        conversations[record["session_id"].partition(".")[0]].append(record)
    actual = [
        f"conversation {number}, {fact}"
        for number, members in enumerate(conversations.values(), 1)
        for fact in _generate_facts(members)
    ]
    expected, number = [], 0
    for turn in TURNS:
        number += turn.mode == "new"
        expected += [
            f"conversation {number}, {f}" for f in _generate_expected_facts(host_name, turn)
        ]
    sources = {record.get("source") for record in records} - {host_name}
    differences = [
        *(f"missing: {fact}" for fact in (Counter(expected) - Counter(actual)).elements()),
        *(f"extra: {fact}" for fact in (Counter(actual) - Counter(expected)).elements()),
        *(f"extra: source {source}" for source in sources),
    ]
    return differences or (_compare_order(expected, actual) if check_order else [])


def _compare_order(expected: list[str], actual: list[str]) -> list[str]:
    """Check the order in time of the prompts, reasoning and messages outside the subagent."""
    excluded = [
        "call",
        *(t for turn in TURNS if turn.mode == "subagent" for t in _list_texts(turn)),
    ]
    expected, actual = (
        [fact for fact in facts if not any(text in fact for text in excluded)]
        for facts in (expected, actual)
    )
    pairs = zip(expected, actual, strict=True)
    return [f"out of order: {found}" for scripted, found in pairs if scripted != found]


def _list_texts(turn: Turn) -> list[str]:
    return [text for step in turn.steps for text in (step.reasoning, step.text) if text]


def _generate_expected_facts(host_name: str, turn: Turn) -> Iterator[str]:
    driver, is_subagent = DRIVERS[host_name], turn.mode == "subagent"
    if not is_subagent:
        yield f"prompt {turn.prompt!r}"
    elif driver.subagent_end_tool:
        yield _describe_call(driver.subagent_end_tool, "ok", None, is_subagent)
    for step in list_steps(turn, waits_for_subagents=driver.waits_for_subagents):
        if step.reasoning:
            yield f"reasoning {step.reasoning!r}"
        if step.text:
            yield f"message {step.text!r}"
        if call := step.call:
            yield _describe_call(call.argument, call.status, call.exit_code, is_subagent)
        unreported = {} if driver.protocol.has_cache_writes else {"cache_write_tokens": 0}
        yield _describe_usage(step.usage | unreported)


def _generate_facts(records: list[Record]) -> Iterator[str]:
    calls: defaultdict[str, list[Record]] = defaultdict(list)
    usages: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        action_type, key = record.get("action_type"), record.get("call_id") or record["id"]
        if record["kind"] == "thought":
            yield f"reasoning {record['content']!r}"
        elif action_type == "prompt":
            yield f"prompt {record.get('input', {}).get('prompt')!r}"
        elif action_type == "message":
            yield f"message {record.get('output', {}).get('text')!r}"
        elif action_type == "tool_call":
            calls[key].append(record)
        elif action_type == "model_call":
            usages[key].update({name: record.get(name) or 0 for name in _TOKEN_FIELDS})
    for call_records in calls.values():
        yield from _generate_call_facts(sorted(call_records, key=lambda record: record["seq"]))
    yield from map(_describe_usage, usages.values())


def _generate_call_facts(records: list[Record]) -> Iterator[str]:
    """Describe the call's latest result, and each record that only repeats an earlier one."""
    call = _find_scripted_call(json.dumps([record.get("input") for record in records]))
    label = call.argument if call else records[0]["tool"]
    results = [record for record in records if record["status"] != "started"]
    # A killed host writes no result, so the call may also remain unresolved.
    result = results[-1] if results else {"status": "interrupted"}
    in_subagent = any(_get_context(record, "subagent") for record in records)
    yield _describe_call(label, result["status"], _get_context(result, "exit_code"), in_subagent)
    versions = Counter(
        json.dumps([*map(record.get, _CORRECTED_FIELDS), _get_context(record, "exit_code")])
        for record in records
    )
    yield from (f"duplicate of call {label!r}: {v}" for v, count in versions.items() if count > 1)


def _get_context(record: Record, key: str) -> Any:
    return record.get("context", {}).get(key)


def _find_scripted_call(input_text: str) -> Call | None:
    return next((call for call in _CALLS if call.argument in input_text), None)


def _describe_call(label: str, status: str, exit_code: int | None, in_subagent: bool) -> str:
    details = [status, exit_code and f"exit code {exit_code}", in_subagent and "in a subagent"]
    return f"call {label!r}: {', '.join(filter(None, details))}"


def _describe_usage(usage: dict[str, int]) -> str:
    return "model call: " + ", ".join(f"{usage[name]} {name}" for name in _TOKEN_FIELDS)
