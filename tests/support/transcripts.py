"""A builder of Claude Code transcripts and their hook payloads, in the shapes that 2.1 writes."""

import json
import uuid
from collections import Counter
from datetime import UTC, datetime

import colibri
from colibri.core.entries import TOKEN_FIELDS
from tests.support.hooks import make_payload


def make_id(prefix=""):
    return prefix + uuid.uuid4().hex


class Conversation:
    """Each method appends to the transcript, and returns the hook payloads of that step."""

    def __init__(self, directory, cwd="/repo"):
        self.session_id, self.cwd, self.prompt_id = make_id(), str(cwd), None
        self.path = directory / f"{self.session_id}.jsonl"
        self.line_fields, self.payload_fields = {}, {}
        directory.mkdir(parents=True, exist_ok=True)

    def append_line(self, type, **fields):
        timestamp = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
        line = {"type": type, "uuid": make_id(), "timestamp": timestamp, "cwd": self.cwd}
        line |= {"sessionId": self.session_id, **self.line_fields, **fields}
        with open(self.path, "a") as file:
            file.write(json.dumps(line) + "\n")

    def append_user_line(self, content, **fields):
        message = {"role": "user", "content": content}
        self.append_line("user", message=message, promptId=self.prompt_id, **fields)

    def append_response(self, *blocks, stop_reason="tool_use"):
        """Append one line per block. Only the last has the final count of 150 output tokens."""
        message = {"id": make_id("msg_"), "model": "model-1", "stop_reason": stop_reason}
        for index, block in enumerate(blocks):
            usage = {"input_tokens": 10, "output_tokens": 150 if block is blocks[-1] else 1}
            content = {**message, "content": [block], "usage": usage}
            self.append_line("assistant", message=content, apiBlockIndex=index)

    def make_payload(self, event, **fields):
        fields = {"transcript_path": str(self.path), **self.payload_fields, **fields}
        return make_payload(event, self.session_id, self.cwd, prompt_id=self.prompt_id, **fields)

    def submit_prompt(self, text):
        self.prompt_id = make_id()
        self.append_user_line(text, turnPromptId=self.prompt_id)
        return [self.make_payload("UserPromptSubmit", prompt=text)]

    def start_call(self, command, *blocks):
        self.call_id, input = make_id("toolu_"), {"command": command}
        call = {"type": "tool_use", "id": self.call_id, "name": "Bash", "input": input}
        self.append_response(*blocks, call)
        self._call = {"tool_name": "Bash", "tool_use_id": self.call_id, "tool_input": input}
        return [self.make_payload("PreToolUse", **self._call)]

    def finish_call(self, **output):
        block = {"type": "tool_result", "tool_use_id": self.call_id, "content": "done"}
        self.append_user_line([block], toolUseResult=output)
        return [self.make_payload("PostToolUse", tool_response=output, **self._call)]

    def fail_call(self, error, **fields):
        block = {"type": "tool_result", "tool_use_id": self.call_id, "is_error": True}
        self.append_user_line([{**block, "content": error}], **fields)
        return [self.make_payload("PostToolUseFailure", error=error, **self._call)]

    def end_turn(self, text, event="Stop"):
        self.append_response({"type": "text", "text": text}, stop_reason="end_turn")
        return [self.make_payload(event, last_assistant_message=text)]

    def run_turn(self, label):
        """Run a turn of 8 records: a prompt, reasoning, 2 texts, 2 responses, a start, a result."""
        thinking = {"type": "thinking", "thinking": f"think {label}"}
        return [
            *self.submit_prompt(f"prompt {label}"),
            *self.start_call(f"run {label}", thinking, {"type": "text", "text": f"text {label}"}),
            *self.finish_call(stdout=f"output {label}"),
            *self.end_turn(f"final {label}"),
        ]

    def start_subagent(self, agent_id):
        """Return the conversation of a subagent that runs under the current call."""
        subagent = Conversation(self.path.with_suffix("") / "subagents", self.cwd)
        subagent.session_id, subagent.prompt_id = self.session_id, self.prompt_id
        subagent.path = subagent.path.with_name(f"agent-{agent_id}.jsonl")
        subagent.line_fields = {"isSidechain": True, "agentId": agent_id}
        subagent.payload_fields = {"agent_id": agent_id, "transcript_path": str(self.path)}
        subagent.append_user_line("Do the subtask")
        return subagent


def read_records(db):
    """Verify the store, and return its thoughts and actions, each merged with its content."""
    records = []
    with colibri.open_log_sync(db, read_only=True) as log:
        assert log.verify().valid
        for event in log.follow(live=False):
            if event.kind == "thought":
                fields = {"action_type": "reasoning", "output": event.content}
                records.append(json.loads(event.entry) | fields)
            elif event.kind == "action":
                records.append(json.loads(event.content or "{}") | json.loads(event.entry))
    return records


def summarize_records(records):
    """Return a multiset of texts, calls and token totals, which is independent of the channel."""
    summary = Counter()
    for record in records:
        action_type, input, output = map(record.get, ("action_type", "input", "output"))
        if action_type == "model_call":
            summary.update({name: record[name] for name in TOKEN_FIELDS if record.get(name)})
        elif action_type == "tool_call":
            summary[f"{(input or {}).get('command')}: {record['status']}"] += 1
        elif action_type == "prompt":
            summary[input and input["prompt"]] += 1
        elif action_type == "message":
            summary[output and output["text"]] += 1
        elif action_type == "reasoning":
            summary[output] += 1
    return summary


def summarize_turns(*labels):
    """Return the summary of `Conversation.run_turn` for each label."""
    summary = Counter()
    for label in labels:
        summary.update(f"{name} {label}" for name in ("prompt", "think", "text", "final"))
        summary.update(f"run {label}: {status}" for status in ("started", "ok"))
        summary.update(input_tokens=20, output_tokens=300)
    return summary


def summarize_store(db):
    return summarize_records(read_records(db))


def import_transcripts(db, *paths, **options):
    with colibri.open_log_sync(db) as log:
        return log.import_transcripts(*paths, **options)
