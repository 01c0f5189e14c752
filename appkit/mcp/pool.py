"""Connections to MCP servers, one for each server however many agents use it."""

import importlib
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import cache

from yarl import URL

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.resources import Shared
from appkit.core.hosted import McpServer, ToolSource
from appkit.core.policy import McpPolicy
from appkit.errors import ConfigError
from appkit.mcp.endpoint import in_apps_domain
from appkit.mcp.policy import HostPolicy


class McpPool:
    def __init__(self, policy: McpPolicy, production: bool, linger: float = 0) -> None:
        """A connection closes `linger` seconds after its last user has left."""
        self._policy = HostPolicy(policy, production)
        self._connections: Shared[McpServer, ToolSource] = Shared(self._connect, linger)

    def use(self, server: McpServer) -> AbstractAsyncContextManager[ToolSource]:
        """Borrow a connection. A forbidden URL raises, but a server that is down only warns."""
        return self._connections.use(server)

    @asynccontextmanager
    async def _connect(self, server: McpServer) -> AsyncIterator[ToolSource]:
        await self._check(server)
        await in_thread(_load)
        from appkit.mcp.connection import McpConnection

        connection = McpConnection(server, self._policy)
        async with connection.running():
            yield connection

    async def _check(self, server: McpServer) -> None:
        try:
            url = URL(server.url)
            is_path = server.url.startswith("/") and not url.absolute
            if not (is_path or in_apps_domain(url)):  # those are checked on connecting
                await self._policy.check_url(url)
        except ValueError:  # its text quotes the URL
            raise ConfigError(f"MCP server '{server.name}': its URL is malformed") from None
        except ConfigError as error:
            raise ConfigError(f"MCP server '{server.name}': {error}") from None


@cache
def _load() -> None:
    """Imports all that a connection needs, which takes a second and would stall the event loop."""
    import anyio

    async def use_anyio() -> None:  # it imports its parts when they are first used
        for end in anyio.create_memory_object_stream[None]():
            end.close()

    importlib.import_module("appkit.mcp.connection")
    anyio.run(use_anyio)
