"""Carries the `mcp` package's HTTP requests. All that leaves for a server leaves here.

Invariants:
- A socket is opened only to addresses that the policy has just passed, with no second look-up.
- Workspace credentials go to the workspace and its apps alone, and no redirect is followed.
- The `mcp` and `httpx2` packages know the server as `NOWHERE`, and never see its headers.
- Each response has a deadline and a size limit, but for a stream of notifications, whose events
  have a size limit each.
"""

import asyncio
import socket
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar

import aiohttp
import httpx2
import msgspec
from aiohttp.abc import ResolveResult

from appkit.concurrency.pacing import LARGE_BYTES, give_way
from appkit.errors import ConfigError, WorkspaceError
from appkit.mcp.endpoint import Endpoint
from appkit.mcp.large_replies import MAX_REPLY_BYTES, TOO_LARGE, Aside, EventLines, lightened
from appkit.mcp.masking import mask_error
from appkit.mcp.policy import HostPolicy
from appkit.net import http
from appkit.workspace.client import Workspace

GRACE_SECONDS = 2  # for telling the server that a call was cancelled
NOWHERE = "https://mcp.invalid/"
REFUSED = -31000  # the code of a JSON-RPC error that stands for an HTTP one
CONNECT_SECONDS = 15
NOTICE_SECONDS = 10  # `mcp` sends nothing else while a notification is unanswered
GOODBYE_SECONDS = 2  # so that no server holds up a shutdown

# None in a session's own tasks, and unset in code that is not ours.
current: ContextVar["Exchange | None"] = ContextVar("exchange")


class Exchange:
    """One call or listing, with all the HTTP requests that the `mcp` package makes for it.

    `mcp` sends each request from a task of its own, in a copy of the sender's context. It leaves
    the response open when the sender gives up, so the exchange is what ends it.
    """

    def __init__(self, identity: Workspace | None, *, endless: bool = False) -> None:
        """An `endless` exchange, as for notifications, does not count or keep its bytes."""
        self.identity = identity
        self.body = bytearray()  # of the last response that had one
        self._aside: Aside = {}
        self._response: object = None
        self._endless = endless
        self._bytes_left = MAX_REPLY_BYTES
        self._over = False
        self._waits: set[asyncio.Timeout] = set()

    @property
    def aside(self) -> Aside:
        """Where `lightened` puts what it takes out of replies."""
        return {} if self._endless else self._aside

    @contextmanager
    def running(self) -> Iterator["Exchange"]:
        token = current.set(self)
        try:
            yield self
        finally:
            current.reset(token)
            asyncio.get_running_loop().call_later(GRACE_SECONDS, self._end)

    @asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        """Raises `TimeoutError` once the exchange is over."""
        if self._over:
            raise TimeoutError
        async with asyncio.timeout(None) as wait:
            self._waits.add(wait)
            try:
                yield
            finally:
                self._waits.remove(wait)

    def count(self, chunk: bytes) -> bool:
        """Count a chunk of a response. Returns False if the exchange is now over its limit."""
        if not self._endless:
            self._bytes_left -= len(chunk)
        return self._bytes_left >= 0

    def keep(self, chunk: bytes, response: object) -> bytes:
        """Add a chunk to `body` on its way to `mcp`, and return it."""
        if chunk and not self._endless:
            if response is not self._response:
                self._response, self.body = response, bytearray()
            self.body += chunk
        return chunk

    def _end(self) -> None:
        """Drop the user's token and data, because copies of the context live on in `mcp`."""
        self._over, self.identity, self._response, self.body = True, None, None, bytearray()
        self._aside = {}
        for wait in self._waits:
            wait.reschedule(0)


class NotSent(httpx2.ConnectError):
    """The server never saw the message."""


class Transport(httpx2.AsyncBaseTransport):
    def __init__(
        self,
        endpoint: Endpoint,
        policy: HostPolicy,
        own: Exchange,
        on_break: Callable[[], None],
        may_listen: bool,
    ) -> None:
        """`own` is for what no call sends: the handshake, the notifications and the goodbye.

        `on_break` is called when one of those fails, which may mean that the server has gone.
        """
        self.session_id: str | None = None
        self.listening = asyncio.Event()  # set when the request for notifications is answered
        self._endpoint = endpoint
        self._own = own
        self._on_break = on_break
        self._may_listen = may_listen
        resolver = _CheckingResolver(policy, endpoint.on_databricks)
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(resolver=resolver, use_dns_cache=False, limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),  # calls for different users share the session
            headers={"User-Agent": "appkit-agents"},
        )

    async def aclose(self) -> None:
        await self._http.close()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        exchange = current.get() or self._own
        listens = request.method == "GET" and exchange is self._own
        try:
            if listens and not self._may_listen:
                return httpx2.Response(405)
            async with exchange.deadline():
                response = await self._send(request, exchange.identity)
                return await self._translated(response, exchange)
        except (
            ConfigError,
            WorkspaceError,
            aiohttp.ClientConnectorError,
            aiohttp.ConnectionTimeoutError,
        ) as error:
            self._broke(exchange)
            # A GET may be resuming the reply to a call that did arrive.
            failure = NotSent if request.method == "POST" else httpx2.ConnectError
            late = isinstance(error, TimeoutError)  # its text holds the URL
            raise failure("connecting timed out" if late else str(error)) from None
        except (*http.NETWORK_ERRORS, ValueError) as error:
            raise httpx2.ReadError(type(error).__name__) from None
        finally:
            if listens:
                self.listening.set()

    async def _send(
        self, request: httpx2.Request, identity: Workspace | None
    ) -> aiohttp.ClientResponse:
        endpoint, url = self._endpoint, self._endpoint.url
        return await self._http.request(
            request.method,
            url,
            data=request.content or None,
            headers=_of_the_protocol(request.headers) | await endpoint.headers(identity),
            allow_redirects=False,
            # A proxy looks the host up itself, so only hosts that may be at any address use one.
            proxy=http.proxy_for(url.scheme, url.host) if endpoint.on_databricks else None,
            timeout=aiohttp.ClientTimeout(total=_own_deadline(request), connect=CONNECT_SECONDS),
        )

    async def _translated(
        self, response: aiohttp.ClientResponse, exchange: Exchange
    ) -> httpx2.Response:
        status, headers = response.status, _of_the_protocol(response.headers)
        if status < 300:
            self.session_id = response.headers.get("mcp-session-id", self.session_id)
        # Not `content_type`, whose parser raises on some malformed parameters.
        media_type = response.headers.get("Content-Type", "").partition(";")[0].strip().lower()
        if status < 300 and media_type == "text/event-stream":
            events = _Events(response, exchange, lambda: self._broke(exchange))
            return httpx2.Response(status, headers=headers, stream=events)
        async with response:
            limit = MAX_REPLY_BYTES + 1 if status < 300 else http.MAX_ERROR_BYTES
            body = await http.read_up_to(response, limit)
        if status >= 300:
            return self._refused(response, body)
        if len(body) > MAX_REPLY_BYTES or not exchange.count(body):
            return _error(status, -32603, TOO_LARGE)
        content = exchange.keep(await lightened(body, exchange.aside), response)
        return httpx2.Response(status, headers=headers, content=content)

    def _refused(self, response: aiohttp.ClientResponse, body: bytes) -> httpx2.Response:
        status, sent = response.status, response.request_info.headers
        # Masked before it is cut, or else the start of a secret could be left.
        text = body.decode(errors="replace")
        body = mask_error(text, self._endpoint.server, sent.get("authorization", "")).encode()
        if status == 400 and "mcp-session-id" in sent and "session" in text.lower():
            status = 404  # what the protocol asks of a server that has lost the session
        if status in (400, 404) and b'"jsonrpc"' in body:
            return httpx2.Response(status, headers=_of_the_protocol(response.headers), content=body)
        # `mcp` drops the status and the text of an HTTP error, but hands a JSON-RPC error on whole.
        refusal = http.Refusal.of(response, body)
        if status < 400:
            refusal.message = "a redirect, and none is followed. Use the URL that it leads to."
        return _error(status, REFUSED, refusal.message, [status, refusal.code, refusal.retry_after])

    def _broke(self, exchange: Exchange) -> None:
        if exchange is self._own and self.session_id:
            self._on_break()


class _CheckingResolver(aiohttp.ThreadedResolver):
    def __init__(self, policy: HostPolicy, may_be_private: bool) -> None:
        super().__init__()
        self._policy = policy
        self._may_be_private = may_be_private

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        for address in found:
            self._policy.check_address(host, address["host"], self._may_be_private)
        return found


class _Events(httpx2.AsyncByteStream):
    def __init__(
        self, response: aiohttp.ClientResponse, exchange: Exchange, on_break: Callable[[], None]
    ) -> None:
        self._response = response
        self._exchange = exchange
        self._on_break = on_break

    async def __aiter__(self) -> AsyncIterator[bytes]:
        lines, exchange = EventLines(), self._exchange
        while chunk := await self._read():
            if not exchange.count(chunk):
                raise httpx2.SSEError(TOO_LARGE)
            if len(lines.partial) > LARGE_BYTES:  # a run may fetch fifty such at once
                await give_way()
            yield exchange.keep(await lines.feed(chunk, exchange.aside), self._response)

    async def _read(self) -> bytes:
        try:
            async with self._exchange.deadline():
                return await self._response.content.readany()
        except http.NETWORK_ERRORS as error:
            self._on_break()
            raise httpx2.ReadError(type(error).__name__) from None

    async def aclose(self) -> None:
        self._response.release()


class _Envelope(msgspec.Struct):
    id: int | str | None = None
    method: str | None = None


def _own_deadline(request: httpx2.Request) -> float | None:
    """Give a time limit to a message that nobody waits on. A request has its sender's."""
    if request.method != "POST":
        return GOODBYE_SECONDS if request.method == "DELETE" else None
    message = msgspec.json.decode(request.content, type=_Envelope)
    return None if message.method and message.id is not None else NOTICE_SECONDS


def _of_the_protocol(headers: Mapping[str, str]) -> dict[str, str]:
    """Keep only MCP's own headers, which leaves out cookies and redirects."""
    kept = ("accept", "content-type", "last-event-id")
    return {k: v for k, v in headers.items() if k.lower() in kept or k.lower().startswith("mcp-")}


def _error(status: int, code: int, message: str, data: object = None) -> httpx2.Response:
    error = {"code": code, "message": message, "data": data}
    return httpx2.Response(status, json={"jsonrpc": "2.0", "id": None, "error": error})
