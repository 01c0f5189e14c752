"""One session with a server, by way of the `mcp` package, and the tools that it has listed."""

import asyncio
import logging
from collections.abc import AsyncIterator, Coroutine, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from typing import Any

import httpx2
from mcp import Client, types
from mcp.client import MCPMessage, SendNext
from mcp.client.streamable_http import streamable_http_client
from mcp.client.subscriptions import SubscriptionLost
from mcp.shared.exceptions import MCPError
from mcp.types.methods import validate_server_result
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from appkit.concurrency.blocking import in_thread
from appkit.core.hosted import Offer
from appkit.core.results.conversion import Result
from appkit.errors import ToolError
from appkit.logs import log
from appkit.mcp.endpoint import Endpoint
from appkit.mcp.failure import ANSWER_SECONDS, Failure, as_failure, failure_of
from appkit.mcp.large_replies import MAX_REPLY_BYTES, Aside, put_back, restored
from appkit.mcp.masking import mask, mask_error
from appkit.mcp.policy import HostPolicy
from appkit.mcp.results import result_of_call, result_of_read
from appkit.mcp.transport import NOWHERE, Exchange, Transport, current
from appkit.net.http import Refusal
from appkit.workspace.client import Workspace

DEBOUNCE_SECONDS = 0.05  # so that a burst of announcements makes one listing
MAX_TOOLS = 500
LISTEN_SECONDS = 1  # some servers answer the request for notifications only with the first of them
LISTEN_AGAIN_SECONDS = 30
ANNOUNCE_SECONDS = 0.05
OLD_TRANSPORT = (
    "this URL speaks MCP's old HTTP+SSE transport, which is not supported. Use the server's URL "
    "for streamable HTTP, which often ends in /mcp."
)

# `mcp` logs whole messages. We report the failures of our own sessions ourselves.
for _logger in ("client", "mcp.client.streamable_http", "mcp.shared.jsonrpc_dispatcher"):
    logging.getLogger(_logger).addFilter(lambda record: current.get(False) is False)


class Listing:
    """A session's tools. One task lists them, waits in `until_stale`, and lists them again."""

    def __init__(self) -> None:
        self.offer: Offer | None = None
        self._stale = asyncio.Event()
        self._this_round, self._next_round = asyncio.Event(), asyncio.Event()  # set as they end

    def invalidate(self) -> None:
        self._stale.set()

    async def goes_stale(self, seconds: float | None) -> bool:
        return await _is_set_within(seconds, self._stale)

    async def settled(self, seconds: float) -> bool:
        """Waits until each change announced so far has been listed, or that has failed."""
        return await _is_set_within(
            seconds, self._next_round if self._stale.is_set() else self._this_round
        )

    async def until_stale(self, seconds: float | None) -> None:
        """Ends a round, and begins the next after a change or after `seconds`."""
        self._this_round.set()
        if await self.goes_stale(seconds):
            await asyncio.sleep(DEBOUNCE_SECONDS)
            self._stale.clear()
            self._this_round, self._next_round = self._next_round, asyncio.Event()

    def update(self, offer: Offer) -> None:
        """Replace the offer only if it differs, so that cached prompts and encodings stay valid."""
        if not same_offer(self.offer, offer):
            self.offer = offer


def same_offer(old: Offer | None, new: Offer) -> bool:
    return old is not None and (old.tools, old.instructions) == (new.tools, new.instructions)


async def _is_set_within(seconds: float | None, event: asyncio.Event) -> bool:
    if not event.is_set():
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await event.wait()
    return event.is_set()


class Session:
    """The app's session or, given a `user`, a personal one that carries only their token."""

    _client: Client
    _transport: Transport

    def __init__(self, endpoint: Endpoint, listing: Listing, user: Workspace | None = None) -> None:
        self.endpoint = endpoint
        self.listing = listing  # invalidated when the server says that its tools have changed
        self._is_personal = user is not None
        self._own = Exchange(user or Workspace(), endless=True)
        self._callers = 0
        self._quiet: set[str] = set()  # tools whose calls were followed by no announcement

    @asynccontextmanager
    async def open(self, policy: HostPolicy) -> AsyncIterator["Session"]:
        """Open the session. The same task must enter and leave this block."""
        current.set(None)
        on_break = (lambda: None) if self._is_personal else self.listing.invalidate
        # A stream of notifications would keep the user's token beyond the call that lent it.
        may_listen = not (self._is_personal and self.endpoint.takes_tokens)
        with as_failure():
            async with asyncio.timeout(ANSWER_SECONDS) as deadline, AsyncExitStack() as stack:
                self._transport = Transport(self.endpoint, policy, self._own, on_break, may_listen)
                http = httpx2.AsyncClient(transport=self._transport, trust_env=False)
                await stack.enter_async_context(http)
                await self._shake_hands(http, stack)
                deadline.reschedule(None)
                async with in_background(self._listen()):
                    yield self

    @contextmanager
    def acting_as(self, user: Workspace) -> Iterator[None]:
        """Lend a personal session its user's token, for as long as they have a call on it."""
        self._own.identity = user
        self._callers += 1
        try:
            yield
        finally:
            self._callers -= 1
            if not self._callers and self.endpoint.takes_tokens:
                self._own.identity = None

    @property
    def has_id(self) -> bool:
        """Whether the server issues sessions, and so may keep state in them."""
        return self._transport.session_id is not None

    @property
    def has_resources(self) -> bool:
        return self._client.server_capabilities.resources is not None

    @property
    def instructions(self) -> str:
        return self._client.instructions or ""

    async def list_tools(self) -> list[types.Tool]:
        tools: list[types.Tool] = []
        cursor = None
        with as_failure(), Exchange(self._own.identity).running() as exchange:
            async with asyncio.timeout(ANSWER_SECONDS):
                for _ in range(MAX_TOOLS):
                    page = await self._client.list_tools(cursor=cursor)
                    tools += page.tools
                    if not (cursor := page.next_cursor) or len(tools) > MAX_TOOLS:
                        break
        if cursor or len(tools) > MAX_TOOLS:
            name = self.endpoint.server.name
            log.warning(f"only the first {MAX_TOOLS} MCP tools are used", server=name)
        aside = exchange.aside
        return await in_thread(list, (_restored(tool, aside) for tool in tools[:MAX_TOOLS]))

    async def call(self, name: str, arguments: dict[str, Any], user: Workspace) -> Result:
        with as_failure(), Exchange(user).running() as exchange:
            result = await self._client.call_tool(name, arguments)
        put_back(result.content, exchange.aside)
        made = result_of_call(result, exchange.body)
        if result.is_error:
            raise ToolError(mask_error(made.text, self.endpoint.server) or "The tool failed.")
        await self._await_announcement(name)
        return made._replace(text=mask(made.text, self.endpoint.server))

    async def read(self, uri: str, user: Workspace) -> Result:
        with as_failure(), Exchange(user).running() as exchange:
            result = await self._client.read_resource(uri)
        put_back(result.contents, exchange.aside)
        made = result_of_read(result)
        return made._replace(text=mask(made.text, self.endpoint.server))

    async def _shake_hands(self, http: httpx2.AsyncClient, stack: AsyncExitStack) -> None:
        try:
            self._client = await stack.enter_async_context(self._client_over(http))
        except Exception as error:
            if failure_of(error).refusal.status in (404, 405) and await _streams_unasked(http):
                raise Failure(Refusal(200, OLD_TRANSPORT)) from None
            raise
        if self._is_personal and self._announces_changes:  # or we could miss its first change
            await _is_set_within(LISTEN_SECONDS, self._transport.listening)

    def _client_over(self, http: httpx2.AsyncClient) -> Client:
        streams = streamable_http_client(
            NOWHERE,
            http_client=http,
            max_sse_event_size=MAX_REPLY_BYTES,
            keep_open_on_network_error=True,
        )
        return Client(
            streams,
            cache=None,  # users may share the client
            validate_tool_results=False,
            message_handler=self._notice,
            middleware=[self._without_malformed_tools],
        )

    @property
    def _announces_changes(self) -> bool:
        tools = self._client.server_capabilities.tools
        return bool(tools and tools.list_changed)

    async def _await_announcement(self, tool: str) -> None:
        """Wait briefly in case a call has changed the tools, which is announced later.

        Few tools change any, so a tool that once did not is never waited for again.
        """
        may_come = self._announces_changes and tool not in self._quiet
        if may_come and not await self.listing.goes_stale(ANNOUNCE_SECONDS):
            self._quiet.add(tool)

    async def _notice(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self.listing.invalidate()

    async def _listen(self) -> None:
        """Subscribe to changes of the tools, as the protocol requires from its 2026 version on."""
        modern = self._client.protocol_version in MODERN_PROTOCOL_VERSIONS
        while modern and self._announces_changes:
            with suppress(MCPError, SubscriptionLost):
                async with self._client.listen(tools_list_changed=True) as changes:
                    try:
                        self.listing.invalidate()  # for those that came before the subscription
                        async for _ in changes:
                            self.listing.invalidate()
                    finally:
                        self.listing.invalidate()  # to find out whether the server has gone
            await asyncio.sleep(LISTEN_AGAIN_SECONDS)

    async def _without_malformed_tools(
        self, message: MCPMessage[Any], send: SendNext
    ) -> dict[str, Any]:
        """Drop malformed tools, since `mcp` would refuse a whole page for one."""
        page = await send(message)
        if message.method != "tools/list" or not isinstance(page.get("tools"), list):
            return page
        tools, aside = page["tools"][: 2 * MAX_TOOLS], (current.get() or self._own).aside
        good = (tool for tool in tools if self._well_formed(tool, page, aside))
        return page | {"tools": await in_thread(list, good)}

    def _well_formed(self, tool: object, page: dict[str, Any], aside: Aside) -> bool:
        try:
            version = self._client.protocol_version
            if isinstance(tool, dict):
                tool = tool | {"inputSchema": restored(tool.get("inputSchema"), aside)}
            validate_server_result("tools/list", version, page | {"tools": [tool]})
        except ValueError:
            server = self.endpoint.server.name
            name = tool.get("name") if isinstance(tool, dict) else None
            log.warning("an MCP tool is left out", server=server, tool=name, why="malformed")
            return False
        return True


def _restored(tool: types.Tool, aside: Aside) -> types.Tool:
    return tool.model_copy(update={"input_schema": restored(tool.input_schema, aside)})


@asynccontextmanager
async def in_background(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    task = asyncio.create_task(work)
    try:
        yield
    finally:
        task.cancel()
        await asyncio.wait([task])


async def _streams_unasked(http: httpx2.AsyncClient) -> bool:
    """Whether a GET opens a stream, which is the sign of the old transport."""
    with suppress(httpx2.HTTPError):
        async with http.stream("GET", NOWHERE, headers={"Accept": "text/event-stream"}) as reply:
            return reply.headers.get("content-type", "").startswith("text/event-stream")
    return False
