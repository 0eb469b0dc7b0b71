"""One support agent in three frameworks. It runs in an environment without Colibri.

Usage: agents.py FRAMEWORK INSTRUMENTATION CONVERSATION_COUNT. The exporters are configured only by
OTEL_EXPORTER_OTLP_ENDPOINT and OTEL_EXPORTER_OTLP_HEADERS.
"""

import asyncio
import importlib
import sys
from importlib.util import find_spec

from opentelemetry import logs, trace
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

MODEL = "gpt-5"
TRIAGE, REFUNDS = "You triage tickets.", "You issue refunds."
INSTRUMENTORS = {
    ("pydantic-ai", "genai"): [],
    ("openai-agents", "genai"): [
        "opentelemetry.instrumentation.genai.openai:OpenAIInstrumentor",
        "opentelemetry.instrumentation.genai.openai_agents:OpenAIAgentsInstrumentor",
    ],
    ("openai-agents", "openinference"): [
        "openinference.instrumentation.openai_agents:OpenAIAgentsInstrumentor"
    ],
    ("openai-agents", "traceloop"): [
        "opentelemetry.instrumentation.openai_agents:OpenAIAgentsInstrumentor"
    ],
    ("langgraph", "genai"): ["opentelemetry.instrumentation.genai.langchain:LangChainInstrumentor"],
    ("langgraph", "nested"): [  # two spans for each model call
        "opentelemetry.instrumentation.langchain:LangchainInstrumentor",
        "opentelemetry.instrumentation.genai.openai:OpenAIInstrumentor",
    ],
    ("langgraph", "openinference"): [
        "openinference.instrumentation.langchain:LangChainInstrumentor"
    ],
    ("langgraph", "traceloop"): ["opentelemetry.instrumentation.langchain:LangchainInstrumentor"],
}


def look_up_order(order_id: int) -> dict:
    """Return the order identified by order_id."""
    return {"order_id": order_id, "state": "shipped"}


def issue_refund(order_id: int) -> str:
    """Refund order_id."""
    raise TimeoutError(f"payment gateway timeout for order_id={order_id}")


async def run_pydantic_ai(conversation_id, prompts):
    from pydantic_ai import Agent, ModelRetry, RunContext

    Agent.instrument_all()
    model = f"openai-responses:{MODEL}"
    refunds = Agent(model, name="refunds", instructions=REFUNDS)
    triage = Agent(model, name="triage", instructions=TRIAGE, tools=[look_up_order])

    @refunds.tool_plain(name="issue_refund")
    def retry_refund(order_id: int) -> str:
        try:
            return issue_refund(order_id)
        except TimeoutError as error:
            raise ModelRetry(str(error)) from error

    @triage.tool
    async def transfer_to_refunds(context: RunContext) -> str:
        return (await refunds.run(context.prompt, conversation_id=conversation_id)).output

    history = []
    for prompt in prompts:
        result = await triage.run(prompt, message_history=history, conversation_id=conversation_id)
        history = result.all_messages()


async def run_openai_agents(conversation_id, prompts):
    from agents import Agent, RunConfig, Runner, function_tool

    refunds = Agent("refunds", instructions=REFUNDS, tools=[function_tool(issue_refund)])
    tools = [function_tool(look_up_order)]
    triage = Agent("triage", instructions=TRIAGE, tools=tools, handoffs=[refunds])
    config = RunConfig(model=MODEL, workflow_name="support", group_id=conversation_id)
    history = []
    for prompt in prompts:
        messages = [*history, {"role": "user", "content": prompt}]
        history = (await Runner.run(triage, messages, run_config=config)).to_input_list()


async def run_langgraph(conversation_id, prompts):
    from langchain_core.messages import SystemMessage
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode, tools_condition

    tools = [look_up_order, issue_refund]
    model = ChatOpenAI(model=MODEL, use_responses_api=True).bind_tools(tools)

    def call_model(state):
        return {"messages": [model.invoke([SystemMessage(TRIAGE), *state["messages"]])]}

    builder = StateGraph(MessagesState)
    builder.add_node("model", call_model)
    builder.add_node("tools", ToolNode(tools, handle_tool_errors=True))
    builder.add_edge(START, "model").add_edge("tools", "model")
    builder.add_conditional_edges("model", tools_condition)
    graph = builder.compile(InMemorySaver(), name="support")
    for prompt in prompts:
        config = {"configurable": {"thread_id": conversation_id}}
        graph.invoke({"messages": [("user", prompt)]}, config)


def set_up_telemetry(framework, instrumentation):
    resource = Resource.create({"service.name": "support"})
    tracer_provider, logger_provider = TracerProvider(resource=resource), LoggerProvider(resource)
    # Small batches split each trace, so that children arrive in earlier requests than parents.
    tracer_provider.add_span_processor(
        BatchSpanProcessor(OTLPSpanExporter(), schedule_delay_millis=200, max_export_batch_size=7)
    )
    logger_provider.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
    trace.set_tracer_provider(tracer_provider)
    logs.set_logger_provider(logger_provider)
    if framework == "openai-agents":
        from agents import set_trace_processors

        set_trace_processors([])  # the default processor uploads to OpenAI
    for path in INSTRUMENTORS[framework, instrumentation]:
        module, _, name = path.partition(":")
        getattr(importlib.import_module(module), name)().instrument()
    return tracer_provider, logger_provider


async def main(framework, instrumentation, conversation_count):
    if find_spec("colibri"):
        sys.exit("Colibri must not be installed in the agents' environment.")
    providers = set_up_telemetry(framework, instrumentation)
    run_conversation = {
        "pydantic-ai": run_pydantic_ai,
        "openai-agents": run_openai_agents,
        "langgraph": run_langgraph,
    }[framework]
    for number in range(1, int(conversation_count) + 1):
        await run_conversation(f"conv-{number}", [f"Refund order {number}.", "Thank you."])
    for provider in providers:
        provider.shutdown()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
