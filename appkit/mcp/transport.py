"""Carries the `mcp` package's HTTP requests. All that leaves for a server leaves here.

Invariants:
- A socket is opened only to addresses that the policy has just passed, with no second look-up.
- Workspace credentials go to the workspace's origin alone, and no redirect is followed.
- The `mcp` and `httpx2` packages know the server as `NOWHERE`, so they cannot log its URL.
"""

import socket
from collections.abc import AsyncIterator
from contextvars import ContextVar

import aiohttp
import httpx2
from aiohttp.abc import ResolveResult
from yarl import URL

from appkit.core.errors import ConfigError, WorkspaceError
from appkit.mcp.policy import HostPolicy, same_origin
from appkit.workspace import http
from appkit.workspace.client import Workspace

NOWHERE = "https://mcp.invalid/"
MAX_REPLY_BYTES = 8 << 20
REFUSED = -31000  # the code of a JSON-RPC error that stands for an HTTP one
# A call has its caller's deadline, and a stream of notifications has none.
_TIMEOUT = aiohttp.ClientTimeout(connect=15)
_GOODBYE_TIMEOUT = aiohttp.ClientTimeout(total=2)  # so that no server holds up a shutdown

# Whom a request is for. `mcp` sends each in the context of the task that made it.
acting_as: ContextVar[Workspace] = ContextVar("acting_as")


class NotSent(httpx2.ConnectError):
    """The server never saw the message."""


class Transport(httpx2.AsyncBaseTransport):
    def __init__(self, url: URL, on_workspace: bool, policy: HostPolicy) -> None:
        self._url = url
        self._on_workspace = on_workspace
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                resolver=_CheckingResolver(policy), use_dns_cache=False, limit=0
            ),
            cookie_jar=aiohttp.DummyCookieJar(),  # calls for different users share the session
            headers={"User-Agent": "appkit-agents"},
        )

    async def aclose(self) -> None:
        await self._http.close()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        try:
            response = await self._http.request(
                request.method,
                self._url,
                data=request.content or None,
                headers=_of_the_protocol(dict(request.headers)) | await self._credentials(),
                allow_redirects=False,
                timeout=_GOODBYE_TIMEOUT if request.method == "DELETE" else _TIMEOUT,
            )
            return await _translated(response)
        except (
            ConfigError,
            WorkspaceError,
            aiohttp.ClientConnectorError,
            aiohttp.ConnectionTimeoutError,
        ) as error:
            # A GET may be resuming the reply to a call that did arrive.
            failure = NotSent if request.method == "POST" else httpx2.ConnectError
            late = isinstance(error, TimeoutError)  # its text holds the URL
            raise failure("connecting timed out" if late else str(error)) from None
        except (*http.NETWORK_ERRORS, ValueError) as error:
            raise httpx2.ReadError(type(error).__name__) from None

    async def _credentials(self) -> dict[str, str]:
        if not self._on_workspace:
            return {}
        login = await acting_as.get().login()
        return login.headers if same_origin(self._url, login.host) else {}


class _CheckingResolver(aiohttp.ThreadedResolver):
    def __init__(self, policy: HostPolicy) -> None:
        super().__init__()
        self._policy = policy

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        for address in found:
            self._policy.check_address(host, address["host"])
        return found


class _Events(httpx2.AsyncByteStream):
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._response = response

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async for chunk in self._response.content.iter_any():
                yield chunk
        except http.NETWORK_ERRORS as error:
            raise httpx2.ReadError(type(error).__name__) from None

    async def aclose(self) -> None:
        self._response.release()


def _of_the_protocol(headers: dict[str, str]) -> dict[str, str]:
    """Leaves out the rest, and so cookies and redirects."""
    kept = ("accept", "content-type", "last-event-id")
    return {k: v for k, v in headers.items() if k.lower() in kept or k.lower().startswith("mcp-")}


async def _translated(response: aiohttp.ClientResponse) -> httpx2.Response:
    status, headers = response.status, _of_the_protocol(dict(response.headers))
    if status < 300 and response.content_type == "text/event-stream":
        return httpx2.Response(status, headers=headers, stream=_Events(response))
    async with response:
        limit = MAX_REPLY_BYTES + 1 if status < 300 else http.MAX_ERROR_BYTES
        body = await http.read_up_to(response, limit)
    if len(body) > MAX_REPLY_BYTES:
        return _error(status, -32603, f"its reply is over {MAX_REPLY_BYTES >> 20} MiB")
    in_session = "mcp-session-id" in response.request_info.headers
    if status == 400 and in_session and b"session" in body.lower():
        status = 404  # what the protocol asks of a server that has lost the session
    if status < 300 or (status in (400, 404) and b'"jsonrpc"' in body):
        return httpx2.Response(status, headers=headers, content=body)
    # `mcp` drops the status and the text of an HTTP error, but hands a JSON-RPC error on whole.
    refusal = http.Refusal.of(response, body)
    if status < 400:
        refusal.message = "a redirect, and none is followed. Use the URL that it leads to."
    return _error(status, REFUSED, refusal.message, [status, refusal.code, refusal.retry_after])


def _error(status: int, code: int, message: str, data: object = None) -> httpx2.Response:
    error = {"code": code, "message": message, "data": data}
    return httpx2.Response(status, json={"jsonrpc": "2.0", "id": None, "error": error})
