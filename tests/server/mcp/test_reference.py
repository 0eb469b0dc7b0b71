"""Tool schemas are portable and match the manual; private names of the SDK stay confined."""

import ast
import json
import re

import pytest
from jsonschema import Draft202012Validator
from mcp.server.connection import Connection
from mcp.server.session import ServerSession

from colibri.server.mcp.registry import discover_tools
from colibri.server.mcp.subscriptions import get_connection
from tests.support.mcp import serve_stdio
from tests.support.processes import ROOT
from tests.support.wire import NEW


def iterate_subschemas(schema):
    yield schema
    for part in [*schema.get("properties", {}).values(), *schema.get("anyOf", [])]:
        yield from iterate_subschemas(part)
    if schema.get("type") == "array":
        yield from iterate_subschemas(schema["items"])


@pytest.mark.slow
async def test_tool_schemas_are_portable_and_match_the_manual(db):
    async with serve_stdio(db) as agent:
        tools, instructions = (await agent.client.list_tools()).tools, agent.client.instructions
    core, actual = {tool.name for tool in discover_tools() if tool.core}, {}
    for tool in tools:
        for schema in (tool.input_schema, tool.output_schema):
            Draft202012Validator.check_schema(schema)
            assert schema["type"] == "object"
            assert "anyOf" not in schema
            assert "$ref" not in json.dumps(schema)
            assert all("type" in part or "anyOf" in part for part in iterate_subschemas(schema))
        assert tool.description
        assert tool.annotations.destructive_hint is False
        required = tool.input_schema["required"]
        names = [name + "?" * (name not in required) for name in tool.input_schema["properties"]]
        flags = ["writes"] * (not tool.annotations.read_only_hint) + ["core"] * (tool.name in core)
        actual[tool.name] = (", ".join(flags), ", ".join(names))

    manual = (ROOT / "docs/mcp.md").read_text(encoding="utf-8")
    rows = re.findall(
        r"^\| `(\w+)` \|(.*?)\|(.*?)\|", manual.split("## Tools")[1].split("\n## ")[0], re.M
    )
    assert {name: (flags.strip(), args.strip(" `")) for name, flags, args in rows} == actual
    assert set(re.findall(r"\w+_\w+", instructions)) - {"task_id"} <= core


def test_get_connection_returns_the_connection_of_an_sdk_session():
    """Guard the one private name of the SDK that the server uses."""
    connection = Connection.from_envelope(NEW, None, None)
    assert get_connection(ServerSession(None, connection)) is connection


def test_server_uses_no_other_private_name_and_no_runtime():
    usages = set()
    for path in (ROOT / "colibri/server").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                text = ast.unparse(node)
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "os"):
                text = f".{node.attr}"
            else:
                continue
            usages.update(
                (path.name, name) for name in re.findall(r"\b(_[a-z]\w*|runtime)\b", text)
            )
    assert usages == {("subscriptions.py", "_connection")}
