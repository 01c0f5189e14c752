"""One session with a server, by way of the `mcp` package, whose errors all become `Failure`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import httpx2
import structlog
from mcp import Client, types
from mcp.client import MCPMessage, SendNext
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, MCPError, SessionNotFoundError
from mcp.types.methods import validate_server_result
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from yarl import URL

from appkit.mcp.failure import Failure
from appkit.mcp.policy import HostPolicy
from appkit.mcp.transport import MAX_REPLY_BYTES, NOWHERE, REFUSED, NotSent, Transport, acting_as
from appkit.workspace.client import Workspace
from appkit.workspace.http import Refusal

log = structlog.get_logger()
# We report its failures ourselves. Without a handler, it would print them too, with bodies.
logging.getLogger("mcp.client").addHandler(logging.NullHandler())

MAX_TOOLS = 500
ANSWER_SECONDS = 30  # for the handshake, and for a whole listing
LISTEN_AGAIN_SECONDS = 30


class Session:
    _client: Client

    def __init__(self, name: str, on_change: Callable[[], None]) -> None:
        """`on_change` is called when the server says that its tools have changed."""
        self._name = name
        self._on_change = on_change

    @asynccontextmanager
    async def open(self, url: URL, on_workspace: bool, policy: HostPolicy) -> AsyncIterator[None]:
        """One task must both enter and leave it."""
        with _as_failure(), _for(Workspace()):
            async with asyncio.timeout(ANSWER_SECONDS) as deadline, AsyncExitStack() as stack:
                transport = Transport(url, on_workspace, policy)
                http = httpx2.AsyncClient(transport=transport, trust_env=False)
                await stack.enter_async_context(http)
                self._client = await stack.enter_async_context(self._client_over(http))
                deadline.reschedule(None)
                listening = asyncio.create_task(self._listen())
                try:
                    yield
                finally:
                    listening.cancel()
                    await asyncio.wait([listening])

    async def list_tools(self) -> list[types.Tool]:
        tools: list[types.Tool] = []
        cursor = None
        with _as_failure(), _for(Workspace()):
            async with asyncio.timeout(ANSWER_SECONDS):
                for _ in range(MAX_TOOLS):
                    page = await self._client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor) or len(tools) > MAX_TOOLS:
                        break
        if cursor or len(tools) > MAX_TOOLS:
            log.warning(f"only the first {MAX_TOOLS} MCP tools are used", server=self._name)
        return tools[:MAX_TOOLS]

    async def call(
        self, name: str, arguments: dict[str, Any], user: Workspace
    ) -> types.CallToolResult:
        with _as_failure(), _for(user):
            return await self._client.call_tool(name, arguments)

    def _client_over(self, http: httpx2.AsyncClient) -> Client:
        streams = streamable_http_client(
            NOWHERE,
            http_client=http,
            max_sse_event_size=MAX_REPLY_BYTES,
            keep_open_on_network_error=True,
        )
        return Client(
            streams,
            cache=None,  # users share the client
            validate_tool_results=False,
            message_handler=self._notice,
            middleware=[self._without_malformed_tools],
        )

    async def _notice(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._on_change()

    async def _listen(self) -> None:
        """From the protocol's 2026 version on, notifications must be asked for."""
        offer = self._client.server_capabilities.tools
        modern = self._client.protocol_version in MODERN_PROTOCOL_VERSIONS
        while modern and offer and offer.list_changed:
            with suppress(MCPError, SubscriptionLost):
                async with self._client.listen(tools_list_changed=True) as changes:
                    self._on_change()  # for those that came before the subscription
                    async for _ in changes:
                        self._on_change()
            await asyncio.sleep(LISTEN_AGAIN_SECONDS)

    async def _without_malformed_tools(
        self, message: MCPMessage[Any], send: SendNext
    ) -> dict[str, Any]:
        """`mcp` would refuse a whole page for one of them."""
        page = await send(message)
        if message.method != "tools/list" or not isinstance(page.get("tools"), list):
            return page
        return page | {"tools": [tool for tool in page["tools"] if self._well_formed(tool, page)]}

    def _well_formed(self, tool: object, page: dict[str, Any]) -> bool:
        try:
            version = self._client.protocol_version
            validate_server_result("tools/list", version, page | {"tools": [tool]})
        except ValueError:
            name = tool.get("name") if isinstance(tool, dict) else None
            log.warning("an MCP tool is left out", server=self._name, tool=name, why="malformed")
            return False
        return True


@contextmanager
def _for(identity: Workspace) -> Iterator[None]:
    token = acting_as.set(identity)
    try:
        yield
    finally:
        acting_as.reset(token)


@contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise _failure(error) from None


def _failure(error: BaseException) -> Failure:
    match error:
        case BaseExceptionGroup():
            return _failure(error.exceptions[0])
        case SessionNotFoundError():
            return Failure(Refusal(404, "it does not know this session"), lost=True, harmless=True)
        case ConnectionClosedError(__cause__=NotSent() as cause):
            return Failure(Refusal(0, str(cause)), lost=True, harmless=True)
        case ConnectionClosedError():
            return Failure(Refusal(0, "the connection broke"), lost=True)
        case MCPError(data=[int(status), str(code), float() | int() | None as wait]) if (
            error.code == REFUSED
        ):
            return Failure(Refusal(status, error.message, code, wait), harmless=status < 500)
        case MCPError():
            rejected = error.code in (types.INVALID_PARAMS, types.METHOD_NOT_FOUND)
            return Failure(Refusal(200, error.message), harmless=rejected)
        case TimeoutError():
            return Failure(Refusal(0, f"no answer came in {ANSWER_SECONDS} s"), lost=True)
    return Failure(Refusal(200, f"its reply cannot be used ({type(error).__name__})"))
