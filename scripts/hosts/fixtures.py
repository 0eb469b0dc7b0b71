"""Save a run's hook payloads and transcripts as small test fixtures."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from hosts.runner import HostRun
from tests.support.processes import COLIBRI

_HOME = "/home/user"
_MAX_TEXT_CHARS = 160
_MAX_SCRIPTED_CHARS = 1200
_SCRIPTED_TEXT = re.compile(r"(PROMPT|SUBTASK|THINKING|TEXT|FINAL)_\d|timeout=1|test failed|-rf")
_INSTRUCTION_LINE = re.compile(r"^(You are|Call this|The following|\[Subagent).*", re.MULTILINE)
_CUT_KEYS = frozenset(
    {"tools", "base_instructions", "systemPrompt", "permission_profile", "state"}
    | {"addedLines", "addedNames"}
)
"""Keys whose values are the maker's prompts and tool definitions."""


def save_fixtures(run: HostRun, output_directory: Path) -> None:
    """Write the transcripts as `N.jsonl` or `N.json`, `paths.json` and `hooks.jsonl`.

    `paths.json` maps each transcript to its path in the home directory. A line of `hooks.jsonl`
    has a payload, and the number of lines that each transcript had when the hook ran.
    """
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir(parents=True)

    def write_documents(name: str, documents: list[str]) -> None:
        values = (_truncate_prompts(json.loads(_replace_paths(text, run))) for text in documents)
        lines = (json.dumps(value, separators=(",", ":")) + "\n" for value in values)
        (output_directory / name).write_text("".join(lines))

    home, names = run.driver.home, {}
    for number, file in enumerate(sorted(home.glob(run.driver.transcripts_pattern)), 1):
        name = names[str(file.relative_to(home))] = f"{number}{file.suffix}"
        text = file.read_text()
        write_documents(name, text.splitlines() if file.suffix == ".jsonl" else [text])
    paths = json.dumps({name: path for path, name in names.items()}, indent=2)
    (output_directory / "paths.json").write_text(_replace_paths(paths, run) + "\n")
    hooks = []
    for file in sorted(run.payloads_directory.glob("*.json")):
        rows = re.findall(r"(\d+) \./(.*)", file.with_suffix(".lines").read_text())
        line_counts = {names[path]: int(count) for count, path in rows if path in names}
        hooks.append(
            json.dumps({"line_counts": line_counts, "payload": json.loads(file.read_text())})
        )
    write_documents("hooks.jsonl", hooks)


def _replace_paths(text: str, run: HostRun) -> str:
    """Replace the run's paths, also where a host has encoded them as a directory name."""
    text = text.replace(COLIBRI, f"{_HOME}/.local/bin/colibri")
    for path in (str(run.driver.home), str(run.directory)):
        text = text.replace(path, _HOME).replace(re.sub(r"\W|_", "-", path), "-home-user")
    return text


def _truncate_prompts(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            key: type(item)() if key in _CUT_KEYS else _truncate_prompts(item)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_truncate_prompts(item) for item in value]
    if not isinstance(value, str) or value.startswith(_HOME):
        return value
    if len(value) <= (_MAX_SCRIPTED_CHARS if _SCRIPTED_TEXT.search(value) else _MAX_TEXT_CHARS):
        return _INSTRUCTION_LINE.sub(r"\1 [cut]", value)
    tag = re.match(r"\s*<([\w-]+)>", value)
    return f"<{tag[1]}>[cut]</{tag[1]}>" if tag else "[cut]"
