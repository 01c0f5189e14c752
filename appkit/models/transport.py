"""One model call over HTTP, whatever the protocol: retries, reading, pacing and size caps."""

import asyncio
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import Protocol

import aiohttp

from appkit.core.errors import ContextTooLong, ModelError
from appkit.core.events import Retrying
from appkit.core.model import Finish, ModelEvent, ModelRequest
from appkit.core.sse import MAX_EVENT_BYTES, EventTooLarge, Frame, SseParser
from appkit.models.endpoint import Endpoint
from appkit.workspace import http
from appkit.workspace.http import Refusal

IDLE_SECONDS = 300.0  # a reasoning model may say nothing for minutes
# Waking for each token costs more than all else in a turn. So, after the first few reads, tokens
# gather for a moment that no reader notices. The end of the reply cuts the moment short.
EAGER_READS = 4
GATHER_SECONDS = 0.05

_TOO_LONG = re.compile(
    r"context[ _](length|size|window|limit)|(prompt|input) is too long|too many (input )?tokens"
    r"|(input|prompt) token count.*exceed|maximum (number of|allowed).*tokens allowed"
    r"|request size cannot exceed",
    re.IGNORECASE,
)


class Reply(Protocol):
    """Assembles one reply, without I/O."""

    over: bool  # the stream has said its last word, good or bad

    def feed(self, frames: list[Frame]) -> list[ModelEvent]: ...

    def feed_whole(self, body: bytes) -> list[ModelEvent]:
        """For a reply that was not streamed."""

    def finish(self) -> Finish:
        """Raises `ModelError` if the reply failed or stopped short."""


class Dialect(Protocol):
    """A model's wire protocol."""

    def encode(self, request: ModelRequest) -> bytes: ...

    def reply(self, request: ModelRequest) -> Reply: ...

    def adapt(self, refusal: Refusal) -> None:
        """Learn from a 400 how this model wants to be asked, if it says."""


class _Refused(Exception):
    def __init__(self, refusal: Refusal) -> None:
        self.refusal = refusal


class HttpAdapter:
    def __init__(self, name: str, endpoint: Endpoint, dialect: Dialect) -> None:
        self.name = name
        self.endpoint = endpoint
        self.dialect = dialect

    async def run(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        attempts = count(1)
        while True:
            body, reply = self.dialect.encode(request), self.dialect.reply(request)
            spoke = False
            try:
                with _as_refusal():
                    async with await self._post(body) as response:
                        reader = _Reader(response, reply)
                        while (events := await reader.read()) is not None:
                            for event in events:
                                spoke = True
                                yield event
                yield reply.finish()
                return
            except _Refused as refused:
                refusal = refused.refusal
            if spoke:
                raise ModelError(f"Model '{self.name}' broke off its answer: {refusal.message}")
            if refusal.status == 400:
                self.dialect.adapt(refusal)
                if self.dialect.encode(request) != body:  # learnt now, or by a call beside this one
                    continue
            attempt = next(attempts)
            wait = http.backoff(attempt, refusal.retry_after)
            if wait is None or not self.may_repeat(refusal):
                raise self.failure(refusal)
            yield Retrying(attempt, round(wait * 1000))
            await asyncio.sleep(wait)

    def may_repeat(self, refusal: Refusal) -> bool:
        return refusal.transient or refusal.status == 0

    def failure(self, refusal: Refusal) -> ModelError:
        what = f"answered {refusal.status}" if refusal.status else "could not be reached"
        text = f"Model '{self.name}' {what}: {refusal.message} {self.endpoint.advice(refusal)}"
        too_long = refusal.status == 413 or (
            refusal.status == 400 and _TOO_LONG.search(f"{refusal.code} {refusal.message}")
        )
        return (ContextTooLong if too_long else ModelError)(text.strip())

    async def _post(self, body: bytes) -> aiohttp.ClientResponse:
        url, headers = await self.endpoint.address()
        response = await http.send(
            "POST",
            url,
            data=body,
            headers={**headers, "Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(connect=30, sock_read=IDLE_SECONDS),
        )
        if response.status != 200:
            raise _Refused(await Refusal.read(response))
        return response


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except aiohttp.SocketTimeoutError:
        raise ModelError(f"The model sent nothing for {IDLE_SECONDS:g} s.") from None
    except http.NETWORK_ERRORS as error:
        raise _Refused(Refusal(0, str(error) or type(error).__name__)) from None
    except EventTooLarge:
        raise ModelError(f"The model sent an event of over {MAX_EVENT_BYTES >> 20} MiB.") from None


class _Reader:
    """Turns a response into events, a whole network read at a time."""

    def __init__(self, response: aiohttp.ClientResponse, reply: Reply) -> None:
        self._response = response
        self._reply = reply
        self._parser = SseParser()
        self._reads = 0
        self._ended = False
        self._gathering: asyncio.Future[None] | None = None
        response.content.on_eof(self._wake)

    async def read(self) -> list[ModelEvent] | None:
        """The next events, or None at the end."""
        if self._ended:
            return None
        if not self._reads and self._response.content_type == "application/json":
            return await self._read_whole()
        content = self._response.content
        # Once the reply is over, the wait lets the body end too, so the connection can be reused.
        if (self._reads >= EAGER_READS or self._reply.over) and not content.is_eof():
            await self._gather()
        if self._reply.over:
            return None
        try:
            chunk = await content.readany()
        except aiohttp.ClientError:
            # aiohttp reports a cut before the bytes that came ahead of it, and hides those.
            if not (chunk := content._read_nowait(-1)):
                raise
        self._ended = not chunk
        events = self._reply.feed(self._parser.feed(chunk) if chunk else self._parser.close())
        self._reads += bool(events)
        return events

    async def _read_whole(self) -> list[ModelEvent]:
        self._ended = True
        body = await http.read_up_to(self._response, MAX_EVENT_BYTES + 1)
        if len(body) > MAX_EVENT_BYTES:
            raise EventTooLarge
        return self._reply.feed_whole(body)

    async def _gather(self) -> None:
        loop = asyncio.get_running_loop()
        self._gathering = loop.create_future()
        timer = loop.call_later(GATHER_SECONDS, self._wake)
        try:
            await self._gathering
        finally:
            timer.cancel()

    def _wake(self) -> None:
        if self._gathering:
            with suppress(asyncio.InvalidStateError):
                self._gathering.set_result(None)
