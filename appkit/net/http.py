"""Outbound HTTP: one session for each event loop, and what every caller needs to retry well."""

import asyncio
import io
import random
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import cache
from typing import Any
from urllib.request import getproxies_environment, proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp
import msgspec
from aiohttp.http import HttpProcessingError
from yarl import URL

from appkit.concurrency.pacing import LARGE_BYTES, give_way
from appkit.core.text import from_model_json, well_formed

MAX_ATTEMPTS = 4
MAX_WAIT_SECONDS = 60
MAX_ERROR_BYTES = 64 << 10
MAX_ERROR_CHARS = 2000
READ_BYTES = 256 << 10
MAX_BODY_SECONDS = 600  # for a body that is read whole, however steadily it trickles
# No total timeout: a stream may last as long as it keeps talking.
TIMEOUT = aiohttp.ClientTimeout(total=None, connect=30, sock_read=120)
NETWORK_ERRORS = (aiohttp.ClientError, HttpProcessingError, TimeoutError)
# aiohttp's errors quote URLs, of which all but the origin may be a secret.
_URL = re.compile(r"(https?://)(?:[^/\s]*@)?([^/?\s']*)[^\s']*")

_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, object]] = {}


async def session() -> aiohttp.ClientSession:
    """Return the running loop's session, which closes when the loop does."""
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        lifetime = _lifetime(loop)
        _sessions[loop] = await anext(lifetime), lifetime
    return _sessions[loop][0]


async def _lifetime(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[aiohttp.ClientSession, None]:
    # A loop closes its suspended generators as it shuts down, and has no other hook for that.
    try:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=TIMEOUT,
            cookie_jar=aiohttp.DummyCookieJar(),  # calls for different users share the session
            headers={"User-Agent": "appkit-agents"},
        ) as opened:
            yield opened
    finally:
        del _sessions[loop]


@cache
def proxy_for(scheme: str, host: str | None) -> URL | None:
    """Find the proxy for a host. aiohttp's `trust_env` would cost a thread hop per request."""
    if host in ("localhost", "127.0.0.1", "::1") or proxy_bypass_environment(host or ""):
        return None
    if not (given := getproxies_environment().get(scheme, "").strip()):
        return None
    with suppress(ValueError):
        proxy = URL(given if "://" in given else f"http://{given}")  # as curl reads it
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise aiohttp.ClientError(f"{scheme.upper()}_PROXY must name a proxy, as http://HOST:PORT.")


async def send(method: str, url: URL, **options: Any) -> aiohttp.ClientResponse:
    """Send a request once. Redirects are never followed, so credentials go to `url` alone."""
    proxy = proxy_for(url.scheme, url.host)
    client = await session()
    try:
        return await client.request(method, url, allow_redirects=False, proxy=proxy, **options)
    except NETWORK_ERRORS as error:
        if proxy:
            error.add_note(f"(through the proxy in {url.scheme.upper()}_PROXY)")
        raise


async def read_up_to(response: aiohttp.ClientResponse, limit: int) -> bytes:
    """The body's first `limit` bytes. They are copied as they come, so no one copy is large.

    A large body gives way as it comes, since a run may fetch fifty at once.
    """
    body = io.BytesIO()
    async with asyncio.timeout(MAX_BODY_SECONDS):
        while chunk := await response.content.read(min(limit - body.tell(), READ_BYTES)):
            body.write(chunk)
            if body.tell() > LARGE_BYTES:
                await give_way()
    return body.getvalue()


class Refusal(msgspec.Struct):
    """An HTTP error, parsed from any of the usual shapes. `status` is 0 if no answer came."""

    status: int
    message: str
    code: str = ""
    retry_after: float | None = None

    @property
    def transient(self) -> bool:
        return self.status in (408, 429) or (self.status >= 500 and self.status != 501)

    @classmethod
    def unanswered(cls, error: Exception) -> "Refusal":
        if isinstance(error, aiohttp.ClientPayloadError | HttpProcessingError):
            return cls(0, "the connection was cut before the reply was complete.")
        text = _URL.sub(r"\1\2", str(error)) or type(error).__name__
        return cls(0, " ".join([text, *getattr(error, "__notes__", ())]))

    @classmethod
    async def read(cls, response: aiohttp.ClientResponse) -> "Refusal":
        async with response:
            return cls.of(response, await read_up_to(response, MAX_ERROR_BYTES))

    @classmethod
    def of(cls, response: aiohttp.ClientResponse, body: bytes) -> "Refusal":
        reason = well_formed(response.reason or "").encode()
        refusal = cls.parse(response.status, body.strip() or reason)
        if seconds := re.fullmatch(r"\d{1,9}(\.\d+)?", response.headers.get("Retry-After", "")):
            refusal.retry_after = float(seconds[0])
        return refusal

    @classmethod
    def parse(cls, status: int, body: bytes) -> "Refusal":
        refusal = cls(status, "")
        detail: Any = body.decode(errors="replace")
        for _ in range(6):  # errors nest, also as JSON inside a string
            if isinstance(detail, str) and detail.startswith(("{", "[")):
                with suppress(ValueError, RecursionError):
                    detail = from_model_json(detail.encode())
            if isinstance(detail, list) and len(detail) == 1:  # as Gemini sends it
                [detail] = detail
            if not isinstance(detail, dict):
                break
            code = detail.get("error_code") or detail.get("code") or detail.get("type")
            refusal.code = str(code or refusal.code)
            if isinstance(detail.get("retry_after"), int | float):
                refusal.retry_after = detail["retry_after"]
            detail = detail.get("message") or detail.get("error") or detail.get("detail") or detail
        refusal.message = well_formed(str(detail))[:MAX_ERROR_CHARS]
        return refusal


def backoff(attempt: int, hint: float | None = None) -> float | None:
    """Seconds to wait after the failure of `attempt`, counted from 1. None means give up."""
    if attempt >= MAX_ATTEMPTS or (hint or 0) > MAX_WAIT_SECONDS:
        return None
    if hint is not None and hint >= 0:
        return hint * random.uniform(1, 1.2)
    return 2.0**attempt * random.uniform(0.125, 0.25)
