"""Tools that live elsewhere: on an MCP server, or in a service that Databricks hosts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from msgspec import Struct

from appkit.core.tools import Approval, Effect, Tool, check_approval, check_effect
from appkit.errors import ConfigError

HostedKind = Literal["genie_space", "uc_function", "knowledge_assistant", "app", "uc_connection"]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_RESERVED_HEADER = re.compile(r"mcp-.*|content-.*|accept|host|last-event-id|transfer-encoding")


@dataclass(frozen=True, repr=False)
class McpServer:
    name: str
    url: str  # a path, if the server is on the workspace
    effect: Effect | None = None
    description: str = ""  # put before each tool's own
    headers: tuple[tuple[str, str], ...] = ()  # with names in lower case
    required: bool = False
    is_app: bool = False  # it was declared as a Databricks app
    approval: Approval | None = None

    def __repr__(self) -> str:
        return f"mcp_server({self.name!r})"  # the URL and the headers may hold tokens


def mcp_server(
    name: str,
    url: str,
    *,
    effect: Effect | None = None,
    headers: Mapping[str, str] | None = None,
    required: bool = False,
    approval: Approval | None = None,
) -> McpServer:
    """All the tools of an MCP server, each as `mcp.<name>.<tool>`.

    `effect` replaces what the server says about them, and so decides which need approval.
    `headers` go with each request, and are never logged. While a `required` server is
    unavailable, its agents refuse to run. `approval` is the rule for its gated tools.
    """
    check_effect(effect)
    check_approval(approval)
    if not all(isinstance(text, str) and text.strip() for text in (name, url)) or "/" in name:
        raise ConfigError(
            'mcp_server takes a name and then a URL: mcp_server("crm", "https://...")'
        )
    if not isinstance(headers, Mapping | None) or not isinstance(required, bool):
        raise ConfigError(f"MCP server '{name}': headers must be a dict, and required a bool")
    checked = sorted(_header(name, *header) for header in (headers or {}).items())
    return McpServer(
        name, url.strip(), effect, headers=tuple(checked), required=required, approval=approval
    )


def _header(server: str, name: object, value: object) -> tuple[str, str]:
    """Check a header. No error quotes a value, or a name that might be a value."""
    if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
        raise ConfigError(f"MCP server '{server}': a header's name must be one word, with no colon")
    if _RESERVED_HEADER.fullmatch(name.lower()):
        raise ConfigError(f"MCP server '{server}': the protocol sets the header '{name}' itself")
    if not (isinstance(value, str) and value.strip() and value.strip().isprintable()):
        raise ConfigError(f"MCP server '{server}': the header '{name}' needs one line of text")
    return name.lower(), value.strip()


class Offer(Struct, frozen=True, eq=False):
    """The tools and instructions that a server offers now. Each change makes a new one."""

    tools: tuple[Tool, ...] = ()
    instructions: str = ""


class Outage(NamedTuple):
    server: str
    required: bool
    reason: str  # safe to show to anyone: it quotes no address, and nothing that the server said


class ToolSource(Protocol):
    """Tools that come and go, as those of an MCP server do."""

    outage: Outage | None
    trouble: str | None  # the outage in full, for the app's developer

    @property
    def has_listed(self) -> bool: ...

    def offer(self, user_id: str | None = None) -> Offer:
        """Return the tools for a user. With a session for each user, they may differ."""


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
