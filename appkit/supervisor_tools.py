"""Tools that Databricks hosts.

The Supervisor API ran all five until it was retired on 2026-09-30. On any other model,
`genie_space`, `uc_function` and `uc_connection` become the matching managed MCP servers.
"""

from appkit.core.hosted import HostedTool

__all__ = ["app", "genie_space", "knowledge_assistant", "uc_connection", "uc_function"]


def genie_space(*, id: str, description: str) -> HostedTool:
    """A Genie space, which answers questions about its tables."""
    return HostedTool("genie_space", id, description)


def uc_function(*, name: str, description: str) -> HostedTool:
    """A Unity Catalog function, named `catalog.schema.function`."""
    return HostedTool("uc_function", name, description)


def uc_connection(*, name: str, description: str) -> HostedTool:
    """An external MCP server behind a Unity Catalog connection."""
    return HostedTool("uc_connection", name, description)


def knowledge_assistant(*, knowledge_assistant_id: str, description: str) -> HostedTool:
    """A Knowledge Assistant. Only for the Supervisor API."""
    return HostedTool("knowledge_assistant", knowledge_assistant_id, description)


def app(*, name: str, description: str) -> HostedTool:
    """Another Databricks app. Only for the Supervisor API."""
    return HostedTool("app", name, description)
