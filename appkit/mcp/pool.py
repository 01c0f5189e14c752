"""Connections to MCP servers, one for each server however many agents use it."""

from contextlib import AbstractAsyncContextManager

from appkit.core.hosted import McpServer
from appkit.core.policy import McpPolicy
from appkit.core.tools import ToolSource


class McpPool:
    def __init__(self, policy: McpPolicy, production: bool, linger: float = 0) -> None: ...

    def use(self, server: McpServer) -> AbstractAsyncContextManager[ToolSource]:
        raise NotImplementedError
