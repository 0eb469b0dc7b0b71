"""OTLP bodies: protobuf and JSON, traces and logs, and the messages inside their attributes."""

import gzip
import json

from colibri.api.otlp import OtlpReceiver
from colibri.api.results import Principal
from faults.mutations import Mutator
from faults.parsers.samples import Samples, register_parser
from tests.support import otlp

_PRINCIPAL = Principal("a1", "agent")
_CALL = {"type": "tool_call", "id": "c1", "name": "ls", "arguments": "{}"}
_HISTORY = [
    otlp.make_message("system", "Be brief."),
    {"role": "user", "content": [{"type": "text", "text": "go"}, {"type": "blob"}]},
    otlp.make_message("assistant", {"type": "reasoning", "summary": [{"text": "é"}]}, _CALL),
    {"role": "assistant", "tool_calls": [{"id": "c2", "function": {"name": "ls"}}]},
    otlp.make_message("tool", {"type": "tool_call_response", "id": "c1", "response": [1]}),
]


async def _check_resend(fixtures: Samples, signal: str, body: bytes, **options: bool) -> str:
    """Check that a body which is accepted adds nothing when it is sent again."""
    for _ in range(2):
        result = await OtlpReceiver(fixtures.log).receive_export(
            signal, body, _PRINCIPAL, **options
        )
    assert not result.counts["stored"]
    return "partly rejected" if result.rejections else "accepted"


@register_parser(3)
async def fuzz_otlp_protobuf(fixtures: Samples, mutator: Mutator) -> str:
    rng = mutator.rng
    variant = rng.choice(sorted(otlp.FIXTURES.glob("*.traces.pb.gz"))).name.rsplit(".", 3)[0]
    spans, trace_id = rng.sample(otlp.list_spans(otlp.read_fixture(variant)), 3), rng.randbytes(16)
    for span in spans:
        span.trace_id = trace_id
        value = rng.choice(span.attributes).value
        value.string_value = mutator.mutate_text(value.string_value).encode(errors="ignore")
    body, is_gzip = otlp.encode_protobuf(spans), rng.random() < 0.2
    body = gzip.compress(body) if is_gzip else body
    body = mutator.mutate_bytes(body) if rng.random() < 0.5 else body
    return await _check_resend(fixtures, "traces", body, is_json=False, is_gzip=is_gzip)


@register_parser(6)
async def fuzz_otlp_json(fixtures: Samples, mutator: Mutator) -> str:
    rng, trace = mutator.rng, mutator.rng.getrandbits(64)
    history = mutator.mutate_json(_HISTORY).decode(errors="replace")
    extra = {"gen_ai.input.messages": history, "gen_ai.output.messages": history}
    if (signal := rng.choice(("traces", "logs"))) == "traces":
        body = otlp.encode_spans(
            otlp.make_chat(1, trace=trace, parent=3, conversation="c", extra=extra),
            otlp.make_tool(2, trace=trace, parent=3, extra={"gen_ai.tool.call.result": history}),
            otlp.make_agent(3, "triage", extra, trace=trace, status={"code": 2}),
        )
    else:
        records = [
            otlp.make_log("gen_ai.client.inference.operation.details", attributes=extra),
            otlp.make_log("gen_ai.choice", span=2, body={"message": _HISTORY[3]}),
            otlp.make_log("gen_ai.user.message", span=2, body=history),
        ]
        body = otlp.encode_logs(*(r | {"traceId": otlp.make_trace_id(trace)} for r in records))
    body = mutator.mutate_json(json.loads(body)) if rng.random() < 0.5 else body
    return await _check_resend(fixtures, signal, body, is_json=True)
