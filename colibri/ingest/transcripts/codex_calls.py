"""Codex's tool calls, with the names and inputs that they have in its hook payloads.

A model calls a tool directly, or from JavaScript that it passes to the `exec` tool. A call from a
script appears only as a completed item, and not at all if it is denied or killed. So a script that
merely makes one literal call is recorded as that call, and any other as `exec` plus its items.
"""

import re
import shlex
from collections.abc import Iterable, Iterator
from typing import Any

from colibri.append.captured import ANONYMOUS, CapturedEvent
from colibri.ingest.hosts.codex import is_own_tool, normalize_tool_name, parse_call_output
from colibri.ingest.payloads import decode_embedded_json
from colibri.ingest.transcripts.calls import Call, CallReader

_Item = dict[str, Any]
_Events = Iterable[CapturedEvent]

ITEM_STATUSES = {"failed": "error", "declined": "denied", "interrupted": "interrupted"}

_SHELL_TOOLS = ("exec_command", "shell", "shell_command", "container.exec", "local_shell")
_SHELL_PROGRAM = re.compile(r"(?:^|[/\\])(?:\w*sh|powershell|cmd)(?:\.exe)?$", re.IGNORECASE)
_STRING = r'"(?:[^"\\]|\\.)*+"'
_LITERAL_CALL = re.compile(
    rf'tools\.(?:exec_command\(\s*\{{\s*"?cmd"?\s*:\s*({_STRING})\s*[,}}]'
    rf"|apply_patch\(\s*({_STRING})\s*\))"
)
_CONTROL_FLOW = re.compile(r"\b(?:if|for|while|switch|function)\b|=>|&&|\|\||\?")


class CodexCallReader(CallReader):
    def parse_call(self, item: _Item) -> _Events:
        id = self.factory.qualify_id(item.get("call_id") or item["id"])
        name = item.get("name") or item["type"].removesuffix("_call")
        name = normalize_tool_name(name, item.get("namespace") or "")
        input = decode_embedded_json(item.get("arguments", item.get("action")))
        if item["type"] == "custom_tool_call":
            if name == "exec" and (call := _unwrap_script(id, item["input"])):
                return self.start_call(call)
            input = {"command" if name == "apply_patch" else "code": item["input"]}
        elif isinstance(input, dict) and name in _SHELL_TOOLS:
            command = input.get("cmd", input.get("command"))
            name, input = "Bash", {"command": _format_command(command)}
        elif isinstance(input, dict) and name == "apply_patch":
            input = {"command": input.get("input", input.get("patch"))}
        return self.start_call(Call(id, name, input, is_own_tool(name)))

    def parse_output(self, item: _Item) -> Iterator[CapturedEvent]:
        """Yield the result in the output sent to the model, unless a completed item preceded it."""
        id = self.factory.qualify_id(item["call_id"])
        call = self.open_calls.pop(id, None) or Call(id)
        if call.has_result:
            return
        output = item.get("output", item.get("tools"))
        if isinstance(output, list) and item["type"] != "tool_search_output":
            output = "".join(block.get("text") or "" for block in output)
        status, result, exit_code = parse_call_output(call.tool, output)
        if call.tool == "exec":
            yield from self._list_denials(call, status, str(output))
        elif call.identity == ANONYMOUS and status == "ok":
            printed = decode_embedded_json(str(output).partition("\nOutput:\n")[2])
            if isinstance(printed, dict) and type(printed.get("exit_code")) is int:
                result, exit_code = printed.get("output"), printed["exit_code"]
                status, result = ("error", {"error": result}) if exit_code else (status, result)
            else:
                self.open_calls[id] = call  # it may still be running, and complete later
        yield from self.make_result(call, status, result, exit_code)

    def _list_denials(self, script: Call, status: str, output: str) -> Iterator[CapturedEvent]:
        """Yield a result for each literal call in `script` that `output` reports as rejected."""
        calls = _list_literal_calls(script.id, script.input["code"])
        calls = [call for call in calls if call.input not in script.completed_inputs]
        for call in calls:
            rejection = f"{shlex.quote(call.input['command'])}` rejected: "
            if (status == "denied" and len(calls) == 1) or rejection in output:
                call.start = script.start
                yield from self.make_result(call, "denied", {"error": output})

    def parse_completed_item(self, kind: str, item: _Item) -> _Events:
        """Return the result in a CommandExecution, FileChange or McpToolCall `item`."""
        status, exit_code = ITEM_STATUSES.get(item.get("status", ""), "ok"), item.get("exit_code")
        output: Any
        if kind == "CommandExecution":
            if exit_code is None and status == "ok":
                return ()
            tool, input = "Bash", {"command": _format_command(item["command"])}
            output, has_failed = item.get("aggregated_output") or "", bool(exit_code)
        elif kind == "FileChange":
            tool, input = "apply_patch", {"command": _format_patch(item.get("changes") or {})}
            output = (item.get("stdout") or "") + (item.get("stderr") or "")
            has_failed = item.get("success") is False
        else:
            request, result = item.get("invocation", item), item.get("result") or {}
            tool, input = f"mcp__{request['server']}__{request['tool']}", request.get("arguments")
            error = item.get("error") or result.get("Err")
            output = error or result.get("Ok", result)
            has_failed = bool(error or output.get("isError"))
        status = "error" if has_failed and status == "ok" else status
        id = self.factory.qualify_id(item.get("call_id") or item["id"])
        call = self.open_calls.get(id) or self._find_script_call(Call(id, tool, input))
        output = output if status == "ok" else {"error": output}
        return self.make_result(call, status, output, None if status == "denied" else exit_code)

    def _find_script_call(self, completed: Call) -> Call:
        """Return the unwrapped script that made the call `completed`, or else that call."""
        completed.is_own_tool = is_own_tool(completed.tool)
        for call in reversed(self.open_calls.values()):
            if call.tool == "exec":
                call.completed_inputs.append(completed.input)
            elif (call.identity, call.tool) == (ANONYMOUS, completed.tool):
                is_patch = call.tool == "apply_patch" and not call.has_result
                if not call.completed_inputs and (is_patch or call.input == completed.input):
                    call.completed_inputs.append(completed.input)
                    return call
        return completed


def _list_literal_calls(id: str, script: str) -> list[Call]:
    calls = []
    for index, (command, patch) in enumerate(_LITERAL_CALL.findall(script)):
        if isinstance(input := decode_embedded_json(f'{{"command":{command or patch}}}'), dict):
            tool = "Bash" if command else "apply_patch"
            calls.append(Call(f"{id}/{index}", tool, input, identity=ANONYMOUS))
    return calls


def _unwrap_script(id: str, script: str) -> Call | None:
    """Return the only call in `script`, if it is literal and unconditional."""
    code, calls = _LITERAL_CALL.sub("", script), _list_literal_calls(id, script)
    if len(calls) != 1 or "tools" in code or _CONTROL_FLOW.search(code):
        return None
    calls[0].id = id
    return calls[0]


def _format_command(command: Any) -> Any:
    """Return the script of an argv such as `bash -lc SCRIPT`, or else the quoted argv."""
    if not isinstance(command, list):
        return command
    is_script = len(command) > 2 and command[-2].lower() in ("-c", "-lc", "-command", "/c")
    return command[-1] if is_script and _SHELL_PROGRAM.search(command[0]) else shlex.join(command)


def _format_patch(changes: _Item) -> str:
    """Return `changes`, which maps paths to contents or unified diffs, as `apply_patch` input."""
    lines = ["*** Begin Patch"]
    for path, change in changes.items():
        lines.append(f"*** {change['type'].title()} File: {path}")
        if change.get("move_path"):
            lines.append(f"*** Move to: {change['move_path']}")
        if change["type"] == "add":
            lines += [f"+{line}" for line in change["content"].removesuffix("\n").split("\n")]
        elif diff := change.get("unified_diff"):
            lines.append(re.sub(r"(?m)^@@ .*", "@@", diff).removesuffix("\n"))
    return "\n".join([*lines, "*** End Patch\n"])
