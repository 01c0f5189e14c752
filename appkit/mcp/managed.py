"""Databricks' own MCP servers, and the ways in which an agent names one."""

from collections.abc import Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from appkit.core.hosted import HostedTool, McpServer
from appkit.core.tools import Effect
from appkit.errors import ConfigError, available


class ServerKind(NamedTuple):
    scope: str | None = None  # what the app needs in its user_api_scopes
    unmarked: Effect | None = "destructive"  # the effect of a tool that does not state one
    searches: bool = False  # so that its results can be cited


_KINDS = {
    "/api/2.0/mcp/genie": ServerKind("genie", unmarked="read"),
    "/api/2.0/mcp/vector-search": ServerKind("vector-search", unmarked="read", searches=True),
    "/api/2.0/mcp/ai-search": ServerKind("ai-search", unmarked="read", searches=True),
    # A function changes no table, so it needs no approval. But it can call out, so it runs once.
    "/api/2.0/mcp/functions": ServerKind("mcp.functions", unmarked=None),
    "/api/2.0/mcp/sql": ServerKind("sql"),
    "/api/2.0/mcp/external": ServerKind("catalog.connections"),
    "/ai-gateway": ServerKind("ai-gateway"),
}
_FORMS = {
    "genie-space": ("genie_space", "id"),
    "vector_search_index": ("vector_search_index", "name"),
    "external_mcp_server": ("external_mcp_server", "connection_name"),
    "custom_mcp_server": ("custom_mcp_server", "app_name", "app_url"),
}


def server_for_tool(key: str, tool: HostedTool) -> McpServer:
    """Find the managed MCP server that replaces one of the Supervisor API's hosted tools."""
    if tool.kind == "genie_space":
        path = _path("genie", tool.id)
    elif tool.kind == "uc_function":
        path = _path("functions", *_three_parts(tool.id))
    elif tool.kind == "uc_connection":
        path = _path("external", tool.id)
    else:
        raise ConfigError(
            f"tool '{key}': supervisor_tools.{tool.kind} runs only on the Supervisor API, which "
            "Databricks retired on 2026-09-30, and no managed MCP server replaces it. Reach an "
            "app with mcp_server(name, url), and a knowledge assistant as a sub-agent whose "
            "model is its serving endpoint."
        )
    return McpServer(key, path, description=tool.description)


def server_for_record(record: Mapping[str, Any]) -> McpServer:
    """Make a server from a record such as `{"type": "genie-space", "genie_space": {...}}`."""
    kind = str(record.get("type"))
    if kind not in _FORMS:
        raise ConfigError(f"no hosted tool has the type '{kind}'. {available(_FORMS)}")
    payload, *fields = _FORMS[kind]
    try:
        name, *url = (str(record[payload][field]) for field in fields)
    except (KeyError, TypeError):
        raise ConfigError(f"a {kind} tool needs '{payload}' with {' and '.join(fields)}") from None
    if kind == "genie-space":
        return McpServer(f"genie-{name}", _path("genie", name))
    if kind == "vector_search_index":
        parts = _three_parts(name)
        return McpServer(f"vs-{'-'.join(parts)}", _path("vector-search", *parts))
    if kind == "custom_mcp_server":
        return McpServer(name, url[0], is_app=True)
    return McpServer(name, _path("external", name))


def kind_at(path: str) -> ServerKind:
    """What is known of the server at `path` on the workspace."""
    return next(
        (k for start, k in _KINDS.items() if f"{path}/".startswith(f"{start}/")), ServerKind()
    )


def _three_parts(name: str) -> list[str]:
    parts = name.split(".")
    if len(parts) != 3 or not all(parts):
        raise ConfigError(f"'{name}' must have three parts: catalog.schema.name")
    return parts


def _path(*segments: str) -> str:
    return "/api/2.0/mcp/" + "/".join(quote(segment, safe="") for segment in segments)
