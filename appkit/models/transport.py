"""One model call over HTTP, whatever the protocol: retries, reading and size caps."""

import asyncio
import re
from collections.abc import AsyncGenerator, Iterable
from itertools import count

import aiohttp

from appkit.core.errors import ContextTooLong, ModelError
from appkit.core.events import Retrying
from appkit.core.model import ModelEvent, ModelRequest
from appkit.core.sse import MAX_EVENT_BYTES, EventTooLarge, SseParser
from appkit.models.dialect import Dialect, Quirks, Reply
from appkit.models.endpoint import Endpoint
from appkit.models.intake import Intake, unless_silent
from appkit.workspace import http
from appkit.workspace.http import Refusal

EAGER_READS = 4  # these are passed on at once; later tokens gather first
# aiohttp's own idle timeout would set a timer for each token.
_TIMEOUT = aiohttp.ClientTimeout(connect=30)

_TOO_LONG = re.compile(
    r"context[ _](length|size|window|limit)|(prompt|input) (is )?too long|too many (input )?tokens"
    r"|(input|prompt) (token count|tokens|length).*exceed|maximum (prompt|model) length"
    r"|maximum (number of|allowed).*tokens allowed|reduce the length of the messages"
    r"|model token limit|`inputs` (tokens|must have less)|request size (cannot )?exceed",
    re.IGNORECASE,
)


class HttpAdapter:
    def __init__(
        self, name: str, endpoint: Endpoint, dialect: Dialect, quirks: Iterable[str] = ()
    ) -> None:
        self.name = name
        self.endpoint = endpoint
        self._dialect = dialect
        self._quirks = frozenset(quirks)

    async def run(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        attempts, quirks = count(1), self._quirks
        while True:
            body, reply = self._dialect.encode(request, quirks), self._dialect.reply(request)
            spoke = False
            try:
                answer = await unless_silent(self._post(body))
                if not isinstance(answer, Refusal):
                    # Only now: a refusal may quote a user's words, and all users share these.
                    self._quirks |= quirks
                    async with answer:
                        reader = _Reader(answer, reply)
                        while (events := await reader.read()) is not None:
                            for event in events:
                                spoke = True
                                yield event
                    yield reply.finish()
                    return
                refusal = answer
            except http.NETWORK_ERRORS as error:
                refusal = Refusal.unanswered(error)
            except ModelError as error:  # some servers answer 200, and refuse within the stream
                if not spoke and _TOO_LONG.search(str(error)):
                    raise ContextTooLong(str(error)) from None
                raise
            except EventTooLarge:
                raise ModelError(
                    f"The model sent an event of over {MAX_EVENT_BYTES >> 20} MiB."
                ) from None
            if spoke:
                raise ModelError(f"Model '{self.name}' broke off its answer: {refusal.message}")
            if _too_long(refusal):
                raise self.failure(refusal)
            quirks |= self._asked_for(refusal)
            if refusal.status == 400 and self._dialect.encode(request, quirks) != body:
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
        return (ContextTooLong if _too_long(refusal) else ModelError)(text.strip())

    def _asked_for(self, refusal: Refusal) -> Quirks:
        known = self._dialect.QUIRKS if refusal.status == 400 else {}
        return frozenset(q for q in known if re.search(known[q], refusal.message, re.IGNORECASE))

    async def _post(self, body: bytes) -> aiohttp.ClientResponse | Refusal:
        url, headers = await self.endpoint.address()
        headers = {**headers, "Content-Type": "application/json"}
        response = await http.send("POST", url, data=body, headers=headers, timeout=_TIMEOUT)
        return response if response.status == 200 else await Refusal.read(response)


def _too_long(refusal: Refusal) -> bool:
    """Not a 429, whose "too many tokens" are those of the minute."""
    worded = _TOO_LONG.search(f"{refusal.code} {refusal.message}")
    return refusal.status == 413 or (refusal.status in (400, 422, 500) and bool(worded))


class _Reader:
    """Turns a response into events, a whole network read at a time."""

    def __init__(self, response: aiohttp.ClientResponse, reply: Reply) -> None:
        self._intake = Intake(response.content)
        self._streamed = response.content_type != "application/json"
        self._reply = reply
        self._parser = SseParser()
        self._reads = 0
        self._ended = False

    async def read(self) -> list[ModelEvent] | None:
        """The next events, or None at the end."""
        if self._ended:
            return None
        if not self._streamed:
            return await self._read_whole()
        # Once the reply is over, the wait lets the body end too, so the connection can be reused.
        if self._reads >= EAGER_READS or self._reply.over:
            await self._intake.gather()
        if self._reply.over:
            return None
        chunk = await self._intake.take()
        self._ended = not chunk
        events = self._reply.feed(self._parser.feed(chunk) if chunk else self._parser.close())
        self._reads += bool(events)
        return events

    async def _read_whole(self) -> list[ModelEvent]:
        self._ended = True
        body = bytearray()
        while chunk := await self._intake.take():
            body += chunk
            if len(body) > MAX_EVENT_BYTES:
                raise EventTooLarge
        return self._reply.feed_whole(bytes(body))
