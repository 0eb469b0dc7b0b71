"""The MCP protocol: tools, resources, subscriptions and the stdio transport."""
