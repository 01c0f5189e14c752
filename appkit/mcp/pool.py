"""Connections to MCP servers, one for each server however many agents use it."""

import importlib
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from yarl import URL

from appkit.core.errors import ConfigError
from appkit.core.hosted import McpServer
from appkit.core.policy import McpPolicy
from appkit.core.shared import Shared
from appkit.core.threads import in_thread
from appkit.core.tools import ToolSource
from appkit.mcp.policy import HostPolicy


class McpPool:
    def __init__(self, policy: McpPolicy, production: bool, linger: float = 0) -> None:
        """A connection closes `linger` seconds after its last user has left."""
        self._policy = HostPolicy(policy, production)
        self._connections: Shared[McpServer, ToolSource] = Shared(self._connect, linger)

    def use(self, server: McpServer) -> AbstractAsyncContextManager[ToolSource]:
        """A URL that the policy refuses raises `ConfigError`. A server that is down only warns."""
        return self._connections.use(server)

    @asynccontextmanager
    async def _connect(self, server: McpServer) -> AsyncIterator[ToolSource]:
        await self._check(server)
        await in_thread(importlib.import_module, "appkit.mcp.connection")  # `mcp` takes a second
        from appkit.mcp.connection import Connection

        connection = Connection(server, self._policy)
        async with connection.running():
            yield connection

    async def _check(self, server: McpServer) -> None:
        try:
            url = URL(server.url)
            if url.absolute or not server.url.startswith("/"):
                await self._policy.check_url(url)
        except ValueError:  # its text quotes the URL
            raise ConfigError(f"MCP server '{server.name}': its URL is malformed") from None
        except ConfigError as error:
            raise ConfigError(f"MCP server '{server.name}': {error}") from None
