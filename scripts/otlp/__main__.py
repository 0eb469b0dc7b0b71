"""Run real agents against a scripted model, and compare the record with what the model served.

The agents have an environment without Colibri, a scratch home directory and a dummy key. Everything
runs in a network namespace that has only loopback. Needs Linux, util-linux and iproute2.
"""

import argparse
import gzip
import json
import os
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from otlp.processes import ISOLATE, Server, create_environment, is_isolated, wait_until
from otlp.servers import MockModel, forward_post, serve_posts

VARIANTS = (
    *("pydantic-ai:genai", "openai-agents:genai", "openai-agents:openinference"),
    *("openai-agents:traceloop", "langgraph:genai", "langgraph:openinference"),
    *("langgraph:traceloop", "langgraph:nested"),
)
MODES = {
    "direct": "no fault",
    "killed": "the server is killed in mid-run and restarted",
    "unanswered": "the server is killed after a commit, and its response is lost",
}
_DIRECTORY = Path(__file__).parent
_CONVERSATION_COUNT = 6
_FAULT_RESPONSE_NUMBER, _FAULT_REQUEST_NUMBER = 12, 3


def run_agents(
    python: Path, variant: str, model: MockModel, url: str, token: str, count: int
) -> None:
    with serve_posts(model.handle_post) as model_url, tempfile.TemporaryDirectory() as home:
        environment = {
            "OTEL_EXPORTER_OTLP_ENDPOINT": url,
            "OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Bearer%20{token}",
            "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT": "SPAN_AND_EVENT",
            "OPENAI_BASE_URL": f"{model_url}/v1",
            "OPENAI_API_KEY": "dummy",
            "LANGSMITH_TRACING": "false",
            "LOGFIRE_SEND_TO_LOGFIRE": "false",
            "HOME": home,
        }
        command = [python, "-I", _DIRECTORY / "agents.py", *variant.split(":"), str(count)]
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode or "Failed to export" in result.stderr:
        raise RuntimeError(f"The agents of {variant} failed:\n{result.stderr[-3000:]}")


def compare_record(server: Server, model: MockModel) -> Iterator[str]:
    """Yield each difference between the store and what `model` served."""
    lines = server.run_command("log", "--json", "--limit", "100000").splitlines()
    records = [json.loads(line) for line in lines]
    records = [r | json.loads(r["content"]) if r["kind"] == "action" else r for r in records]

    def select_actions(action_type: str) -> list[dict]:
        return [record for record in records if record.get("action_type") == action_type]

    calls, token_fields = select_actions("tool_call"), ("input", "cache_read", "output")
    reasoning = [record["content"] for record in records if record.get("type") == "analysis"]
    # A handoff has no tool span. Its result is a notification if a log record brings it first.
    handoffs = [
        record["context"]["tool"]
        for record in select_actions("notification")
        if record["tool"] == "ToolResult" and record["context"]["tool"] == "transfer_to_refunds"
    ]
    prompts = [f"Refund order {number + 1}." for number in range(_CONVERSATION_COUNT)]
    comparisons = {
        "tokens of each model call": (
            [
                tuple(r.get(f"{f}_tokens") for f in token_fields)
                for r in select_actions("model_call")
            ],
            model.usage,
        ),
        "tool calls": ([call["tool"] for call in calls] + handoffs, model.tool_calls),
        "failures": (
            [record["tool"] for record in records if record.get("status", "ok") != "ok"],
            ["issue_refund"] * _CONVERSATION_COUNT,
        ),
        "prompts": (
            [record["input"]["prompt"] for record in select_actions("prompt")],
            prompts + ["Thank you."] * _CONVERSATION_COUNT,
        ),
        "messages": ([r["output"]["text"] for r in select_actions("message")], model.texts),
        # Some instrumentations omit reasoning, so only repeated or unknown text is a difference.
        "reasoning": (reasoning, set(reasoning) & set(model.reasoning)),
        "agents": ({record["agent_id"].split("/")[0] for record in records}, {"support"}),
    }
    for name, (actual, expected) in comparisons.items():
        actual, expected = Counter(actual), Counter(expected)
        if actual != expected:
            yield f"{name}: missing {dict(expected - actual)}, extra {dict(actual - expected)}"


def check_variant(python: Path, variant: str, mode: str, directory: Path) -> list[str]:
    server, paths, restarts = Server(directory, "--otlp-idle", "1s"), [], []

    def restart_server() -> None:
        server.kill_process()
        restarts.append(mode)
        server.start_process()

    def on_response(number: int) -> None:
        if mode == "killed" and number == _FAULT_RESPONSE_NUMBER:
            restart_server()

    def relay_post(path: str, headers: dict[str, str], body: bytes) -> tuple[str, bytes] | None:
        response = forward_post(server.url + path, headers, body)
        paths.append(path)
        if path == "/v1/traces" and paths.count(path) == _FAULT_REQUEST_NUMBER:
            return restart_server()
        return response

    def are_sessions_sealed() -> bool:
        output = server.run_command("sessions", "--json", "--limit", "1000")
        return all(session["sealed"] for session in json.loads(output)["sessions"])

    try:
        model = MockModel(on_response)
        with serve_posts(relay_post) as relay_url:
            url = relay_url if mode == "unanswered" else server.url
            run_agents(python, variant, model, url, server.token, _CONVERSATION_COUNT)
        wait_until(are_sessions_sealed, "the seals", timeout=60)
        server.run_command("verify")
        is_fault_missing = len(restarts) != (mode != "direct")
        return [*compare_record(server, model), *["the fault did not occur"] * is_fault_missing]
    finally:
        server.kill_process()


def save_fixtures(python: Path, variant: str, directory: Path) -> None:
    """Save the exports of one conversation, without the stack traces, which name local paths."""
    traces, logs = ExportTraceServiceRequest(), ExportLogsServiceRequest()

    def merge_post(path: str, headers: dict[str, str], body: bytes) -> tuple[str, bytes]:
        (traces if path == "/v1/traces" else logs).MergeFromString(body)
        return "application/x-protobuf", b""

    with serve_posts(merge_post) as url:
        run_agents(python, variant, MockModel(lambda number: None), url, "dummy", 1)
    scopes = [scope for resource in traces.resource_spans for scope in resource.scope_spans]
    events = [r for group in logs.resource_logs for s in group.scope_logs for r in s.log_records]
    for span in (span for scope in scopes for span in scope.spans):
        span.status.message = span.status.message.partition("Traceback")[0]
        events += span.events
    for attribute in (attribute for event in events for attribute in event.attributes):
        if attribute.key == "exception.stacktrace":
            attribute.value.string_value = "Traceback"
    for signal, request in ("traces", traces), ("logs", logs):
        if body := request.SerializeToString():
            path = directory / f"{variant.replace(':', '.')}.{signal}.pb.gz"
            path.write_bytes(gzip.compress(body, mtime=0))


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/check-otlp", description=__doc__)
    parser.add_argument("directory", type=Path, help="the agents' environment, which is reused")
    parser.add_argument("variants", nargs="*", help=f"of {', '.join(VARIANTS)}; default: all")
    parser.add_argument("--mode", action="append", choices=MODES, help="default: all")
    parser.add_argument("--fixtures", type=Path, help="only save the exported bodies here")
    options = parser.parse_args()
    requirements = "--requirement", str(_DIRECTORY / "requirements.txt")
    python = create_environment(options.directory.absolute(), *requirements) / "python"
    if not is_isolated():
        os.execvp(ISOLATE[0], [*ISOLATE, sys.executable, "-P", "-m", "otlp", *sys.argv[1:]])
    failure_count = 0
    for variant in options.variants or VARIANTS:
        if options.fixtures:
            save_fixtures(python, variant, options.fixtures)
            continue
        for mode in options.mode or MODES:
            with tempfile.TemporaryDirectory(prefix="colibri-otlp-") as directory:
                differences = check_variant(python, variant, mode, Path(directory))
            print(f"{variant}, {MODES[mode]}: {'FAILED' if differences else 'passed'}")
            print("".join(f"  {line}\n" for line in differences), end="", flush=True)
            failure_count += bool(differences)
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
