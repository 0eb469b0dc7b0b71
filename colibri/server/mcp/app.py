"""The MCP request handlers, registered with the SDK's low-level server."""

from typing import Any

import mcp_types as types
from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.models import InitializationOptions
from mcp.shared.exceptions import MCPError
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS

import colibri
from colibri.api.results import Principal
from colibri.server.mcp import resources
from colibri.server.mcp.context import Context, bind_context, get_principal
from colibri.server.mcp.handshake import INSTRUCTIONS
from colibri.server.mcp.registry import ENVELOPE_SCHEMA, Tool, ToolRegistry, make_tool_result
from colibri.server.mcp.subscriptions import Subscriptions


def _describe_tool(tool: Tool, principal: Principal) -> types.Tool:
    return types.Tool(
        name=tool.name,
        description=tool.description,
        input_schema=tool.parser.build_schema(
            authenticated=tool.writes and bool(principal.agent_id)
        ),
        output_schema=ENVELOPE_SCHEMA,
        annotations=types.ToolAnnotations(
            read_only_hint=not tool.writes,
            destructive_hint=False,
            idempotent_hint=tool.idempotent,
            open_world_hint=False,
        ),
    )


class _Server(Server[Any]):
    def create_initialization_options(self, *args: Any, **kwargs: Any) -> InitializationOptions:
        return super().create_initialization_options(NotificationOptions(resources_changed=True))


def build_server(registry: ToolRegistry, subscriptions: Subscriptions) -> Server[Any]:
    async def list_tools(context: Context, params: object) -> types.ListToolsResult:
        principal = get_principal(context)
        tools = [_describe_tool(tool, principal) for tool in registry.list_tools(principal)]
        return types.ListToolsResult(tools=tools)

    async def call_tool(
        context: Context, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if (tool := registry.tools.get(params.name)) is None:
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {params.name!r:.80}.")
        envelope = await registry.call_tool(
            tool, params.arguments or {}, get_principal(context), context.session.report_progress
        )
        return types.CallToolResult.model_validate(make_tool_result(envelope))

    async def list_resources(context: Context, params: object) -> types.ListResourcesResult:
        if context.protocol_version in HANDSHAKE_PROTOCOL_VERSIONS:
            await subscriptions.ensure_subscriber(context)  # to notify it of list changes
        return types.ListResourcesResult(
            resources=await resources.list_resources(bind_context(registry.log, context))
        )

    async def list_templates(context: Context, params: object) -> types.ListResourceTemplatesResult:
        return types.ListResourceTemplatesResult(resource_templates=resources.TEMPLATES)

    async def read_resource(
        context: Context, params: types.ReadResourceRequestParams
    ) -> types.ReadResourceResult:
        contents = await resources.read_resource(
            bind_context(registry.log, context), params.uri, context.protocol_version
        )
        return types.ReadResourceResult(contents=[contents])

    return _Server(
        "colibri",
        version=colibri.__version__,
        instructions=INSTRUCTIONS,
        get_tool_input_schema=lambda name: None,  # no argument is mirrored in a header
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_resources=list_resources,
        on_list_resource_templates=list_templates,
        on_read_resource=read_resource,
        on_subscribe_resource=subscriptions.subscribe_resource,
        on_unsubscribe_resource=subscriptions.unsubscribe_resource,
        on_subscriptions_listen=subscriptions.listen_for_changes,
    )
