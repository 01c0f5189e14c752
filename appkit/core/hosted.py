"""Tools that live elsewhere: on an MCP server, or in a service that Databricks hosts."""

from typing import Literal

from msgspec import Struct

from appkit.core.errors import ConfigError
from appkit.core.tools import Effect, check_effect

HostedKind = Literal["genie_space", "uc_function", "knowledge_assistant", "app", "uc_connection"]


class McpServer(Struct, frozen=True):
    name: str
    url: str  # a path, if the server is on the workspace
    effect: Effect | None = None
    description: str = ""  # put before each tool's own

    def __repr__(self) -> str:
        return f"mcp_server({self.name!r})"  # the URL may hold a token


def mcp_server(name: str, url: str, *, effect: Effect | None = None) -> McpServer:
    """All the tools of an MCP server, each as `mcp.<name>.<tool>`.

    `effect` replaces what the server says about them, and so decides which need approval.
    """
    check_effect(effect)
    if not all(isinstance(text, str) and text.strip() for text in (name, url)) or "/" in name:
        raise ConfigError(
            'mcp_server takes a name and then a URL: mcp_server("crm", "https://...")'
        )
    return McpServer(name, url.strip(), effect)


class HostedTool(Struct, frozen=True):
    kind: HostedKind
    id: str
    description: str

    def __post_init__(self) -> None:
        if not all(isinstance(text, str) and text.strip() for text in (self.id, self.description)):
            raise ConfigError(
                f"supervisor_tools.{self.kind} needs an identifier and a description. "
                "The model chooses between tools by their descriptions."
            )
