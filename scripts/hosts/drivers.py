"""How to configure and start each host, and the names of its tools."""

import json
from abc import ABC, abstractmethod
from pathlib import Path
from typing import ClassVar

from hosts import protocols
from hosts.protocols import Json, ToolCall
from hosts.scenario import DENIED_PROGRAM, Call, Step

MOCK_PORT = 8901
_MOCK_URL = f"http://127.0.0.1:{MOCK_PORT}"
_DUMMY_KEY = "dummy"


class Driver(ABC):
    package: str
    """The npm package, with the version that the adapter was last checked against."""
    program: str
    protocol: protocols.Protocol
    environment: ClassVar[dict[str, str]]
    settings: ClassVar[dict[str, str]]
    """The user's files before `colibri install`, by path relative to the home directory."""
    hooks_file: str
    transcripts_pattern: str
    waits_for_subagents = False
    subagent_end_tool: str | None = None
    """The tool that a subagent must call in its last step."""

    def __init__(self, run_directory: Path) -> None:
        self.home = run_directory / "home"
        self.project = self.home / "project"

    @abstractmethod
    def build_arguments(self, prompt: str, *, resume: bool) -> list[str]:
        """Return the arguments that run `prompt` in a new session, or in the latest one."""

    @abstractmethod
    def translate_call(self, call: Call) -> ToolCall:
        """Return the host's tool and arguments for `call`."""

    def translate_step(self, step: Step, request: Json) -> ToolCall | None:
        return step.call and self.translate_call(step.call)


class ClaudeCode(Driver):
    package = "@anthropic-ai/claude-code@2.1.359"
    program = "claude"
    protocol = protocols.MESSAGES
    environment: ClassVar = {
        "ANTHROPIC_BASE_URL": _MOCK_URL,
        "ANTHROPIC_API_KEY": _DUMMY_KEY,
        "DISABLE_TELEMETRY": "1",
        "DISABLE_AUTOUPDATER": "1",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    settings: ClassVar = {
        ".claude/settings.json": json.dumps(
            {"showThinkingSummaries": True, "permissions": {"deny": [f"Bash({DENIED_PROGRAM}:*)"]}}
        )
    }
    hooks_file = ".claude/settings.json"
    transcripts_pattern = ".claude/projects/**/*.json*"

    def build_arguments(self, prompt: str, *, resume: bool) -> list[str]:
        permissions = ["--permission-mode", "default", "--allowedTools=Read,Edit,Bash,Agent"]
        reasoning = ["--thinking-display", "summarized"]
        return ["-p", prompt, *permissions, *reasoning, *["--continue"] * resume]

    def translate_call(self, call: Call) -> ToolCall:
        file = {"file_path": str(self.project / call.path)}
        subagent = {"subagent_type": "general-purpose", "run_in_background": False}
        return {
            "read": ("Read", file),
            "edit": ("Edit", {**file, "old_string": call.old_text, "new_string": call.argument}),
            "shell": ("Bash", {"command": call.argument}),
            "subagent": ("Agent", {"description": "Retries", "prompt": call.argument, **subagent}),
        }[call.kind]


class Codex(Driver):
    package = "@openai/codex@0.177.4"
    program = "codex"
    protocol = protocols.RESPONSES
    environment: ClassVar = {"MOCK_API_KEY": _DUMMY_KEY}
    settings: ClassVar = {
        ".codex/config.toml": f"""\
model_provider = "mock"
model_reasoning_summary = "auto"
check_for_update_on_startup = false
approval_policy = "never"
sandbox_mode = "workspace-write"
analytics.enabled = false
feedback.enabled = false

[model_providers.mock]
name = "mock"
base_url = "{_MOCK_URL}/v1"
wire_api = "responses"
env_key = "MOCK_API_KEY"
""",
        # The sandbox mounts .git read-only, so a commit needs a rule that allows it.
        ".codex/rules/default.rules": (
            f'prefix_rule(pattern=["{DENIED_PROGRAM}"], decision="forbidden")\n'
            'prefix_rule(pattern=["git", "commit"], decision="allow")\n'
        ),
    }
    hooks_file = ".codex/hooks.json"
    transcripts_pattern = ".codex/sessions/**/*.jsonl"
    waits_for_subagents = True

    def build_arguments(self, prompt: str, *, resume: bool) -> list[str]:
        return ["exec", "--dangerously-bypass-hook-trust", *["resume", "--last"] * resume, prompt]

    def translate_call(self, call: Call) -> ToolCall:
        if call.kind == "subagent":
            return "collaboration.spawn_agent", {"task_name": "retries", "message": call.argument}
        if call.kind == "wait":
            return "collaboration.wait_agent", {call.argument: 120_000}
        if call.kind == "edit":
            lines = (self.project / call.path).read_text().splitlines()
            old_line = next(line for line in lines if call.old_text in line)
            hunk = f"@@\n-{old_line}\n+{old_line.replace(call.old_text, call.argument)}"
            patch = f"*** Begin Patch\n*** Update File: {call.path}\n{hunk}\n*** End Patch\n"
            return "exec", f"text(await tools.apply_patch({json.dumps(patch)}))"
        command = f"cat {call.path}" if call.kind == "read" else call.argument
        return "exec", f"text(await tools.exec_command({json.dumps({'cmd': command})}))"


class Gemini(Driver):
    package = "@google/gemini-cli@0.72.0"
    program = "gemini"
    protocol = protocols.GENERATE_CONTENT
    environment: ClassVar = {"GEMINI_API_KEY": _DUMMY_KEY, "GOOGLE_GEMINI_BASE_URL": _MOCK_URL}
    settings: ClassVar = {
        ".gemini/settings.json": json.dumps(
            {
                "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
                "privacy": {"usageStatisticsEnabled": False},
                "security": {
                    "auth": {"selectedType": "gemini-api-key"},
                    "folderTrust": {"enabled": False},
                },
            }
        ),
        ".gemini/policies/deny.toml": (
            '[[rule]]\ntoolName = "run_shell_command"\n'
            f'commandPrefix = "{DENIED_PROGRAM}"\ndecision = "deny"\npriority = 900\n'
        ),
    }
    hooks_file = ".gemini/settings.json"
    transcripts_pattern = ".gemini/tmp/*/chats/**/*.json*"
    subagent_end_tool = "complete_task"

    def build_arguments(self, prompt: str, *, resume: bool) -> list[str]:
        options = ["-m", "gemini-2.5-pro", "--approval-mode", "yolo"]
        return [*options, *["--resume", "latest"] * resume, "-p", prompt]

    def translate_call(self, call: Call) -> ToolCall:
        file = {"file_path": call.path}
        edit = {"instruction": "Edit", "old_string": call.old_text, "new_string": call.argument}
        return {
            "read": ("read_file", file),
            "edit": ("replace", {**file, **edit}),
            "shell": ("run_shell_command", {"command": call.argument}),
            "subagent": ("invoke_agent", {"agent_name": "generalist", "prompt": call.argument}),
        }[call.kind]

    def translate_step(self, step: Step, request: Json) -> ToolCall | None:
        if not step.call and f'"name": "{self.subagent_end_tool}"' in json.dumps(request["tools"]):
            return self.subagent_end_tool, {"result": {"response": "Done."}}
        return super().translate_step(step, request)


class Copilot(Driver):
    package = "@github/copilot@1.0.102"
    program = "copilot"
    protocol = protocols.CHAT_COMPLETIONS
    environment: ClassVar = {
        "COPILOT_OFFLINE": "true",
        "COPILOT_AUTO_UPDATE": "false",
        "COPILOT_ALLOW_ALL": "true",
        "COPILOT_MODEL": "gpt-4.1",
        "COPILOT_PROVIDER_BASE_URL": f"{_MOCK_URL}/v1",
        "COPILOT_PROVIDER_API_KEY": _DUMMY_KEY,
    }
    settings: ClassVar = {}
    hooks_file = ".copilot/hooks/colibri.json"
    transcripts_pattern = ".copilot/session-state/*/events.jsonl"

    def build_arguments(self, prompt: str, *, resume: bool) -> list[str]:
        return [f"--deny-tool=shell({DENIED_PROGRAM})", *["--continue"] * resume, "-p", prompt]

    def translate_call(self, call: Call) -> ToolCall:
        file = {"path": str(self.project / call.path)}
        subagent = {"agent_type": "general-purpose", "name": "retries", "mode": "sync"}
        return {
            "read": ("view", file),
            "edit": ("edit", {**file, "old_str": call.old_text, "new_str": call.argument}),
            "shell": ("bash", {"command": call.argument, "description": "Run a command"}),
            "subagent": ("task", {"description": "Retries", "prompt": call.argument, **subagent}),
        }[call.kind]


DRIVERS: dict[str, type[Driver]] = {
    "claude-code": ClaudeCode,
    "codex": Codex,
    "gemini": Gemini,
    "copilot": Copilot,
}
