"""Requests to one app."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any, TypeVar

import aiohttp
import msgspec
from yarl import URL

from appkit.core.text import from_json
from appkit.errors import AppKitError, ConfigError
from appkit.net import http

T = TypeVar("T")

PATIENCE_SECONDS = 120.0  # enough for an app to restart, or for its database to come back

Headers = Mapping[str, str] | Callable[[], Awaitable[Mapping[str, str]]]


class ApiError(AppKitError):
    """The app refused a request. `status` is 0 if it could not be reached."""

    def __init__(self, message: str, status: int = 0, retry_after: int = 0) -> None:
        super().__init__(message)
        self.status, self.retry_after = status, retry_after


async def with_retries(request: Callable[[], Awaitable[T]]) -> T:
    """Repeat a request that is safe to repeat, while the app is down or unreachable."""
    give_up_at, wait = time.monotonic() + PATIENCE_SECONDS, 0.05
    while True:
        try:
            return await request()
        except ApiError as error:
            if error.status not in (0, 502, 503, 504) or time.monotonic() + wait > give_up_at:
                raise
        await asyncio.sleep(wait := min(2 * wait, 1))


def parse_url(text: str) -> URL:
    with suppress(ValueError):
        if (url := URL(text)).scheme in ("http", "https") and url.host:
            return url
    raise ConfigError(f"'{text}' is not a URL. Write it like http://localhost:8000.")


class Connection:
    def __init__(self, url: str, headers: Headers | None = None) -> None:
        """`headers` may be a coroutine function, for tokens that expire."""
        self.url = parse_url(url)
        self._headers = headers or {}

    async def request(self, method: str, path: str, **options: Any) -> Any:
        """The JSON reply of a route under /api/agents/."""
        try:
            async with await self.open(method, path, **options) as response:
                return await response.json(loads=from_json)
        except (*http.NETWORK_ERRORS, ValueError) as error:
            raise ApiError(f"{self.url} did not answer as an appkit app: {error}") from None

    async def download(self, file_id: str) -> AsyncIterator[bytes]:
        """A file's bytes, a piece at a time."""
        try:
            async with await self.open("GET", f"files/{file_id}") as response:
                async for chunk in response.content.iter_any():
                    yield chunk
        except http.NETWORK_ERRORS:
            raise ApiError("The download broke off, so the file is not whole.") from None

    async def open(self, method: str, path: str, **options: Any) -> aiohttp.ClientResponse:
        headers = await self._headers() if callable(self._headers) else self._headers
        headers = {**headers, **options.pop("headers", {})}
        try:
            url = self.url / "api/agents" / path
            response = await http.send(method, url, headers=headers, **options)
            if response.status == 200:
                return response
            async with response:
                body = await http.read_up_to(response, http.MAX_ERROR_BYTES)
        except http.NETWORK_ERRORS as error:
            raise ApiError(f"Cannot reach {self.url}: {str(error) or 'timed out'}") from None
        status, wait = response.status, response.headers.get("Retry-After", "")
        seconds = int(wait) if wait.isdecimal() else 0
        raise ApiError(f"HTTP {status}: {_reason(response, body)}", status, seconds)


class _Invalid(msgspec.Struct):
    details: dict[str, list[str]]


def _reason(response: aiohttp.ClientResponse, body: bytes) -> str:
    try:
        details = from_json(body, _Invalid).details.items()
        return "; ".join(
            why if field in why else f"{field}: {why}" for field, whys in details for why in whys
        )
    except ValueError:
        return http.Refusal.parse(response.status, body).message or response.reason or ""
