"""One model call over HTTP, whatever the protocol: retries, reading and size caps."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from itertools import groupby
from typing import Any, Self

import aiohttp

from appkit.core.definition import Positive, check_type
from appkit.core.events import Retrying, Text
from appkit.core.model import ModelEvent, ModelRequest, ServiceError
from appkit.errors import ConfigError, ContextTooLong, ModelError
from appkit.models import intake
from appkit.models.deadline import Deadline
from appkit.models.decoding import Broken
from appkit.models.dialect import Reply
from appkit.models.families import Quirks
from appkit.models.negotiation import Lessons, Negotiation, Route, invalid, too_long
from appkit.models.thoughts import Piece
from appkit.net import http
from appkit.net.http import Refusal
from appkit.net.sse import MAX_EVENT_BYTES, EventTooLarge, SseParser

TIMEOUT_MS = 1_800_000
EAGER_READS = 4  # the first reads are passed on at once; later tokens are batched
# aiohttp's own idle timeout would set a timer for each token.
_TIMEOUT = aiohttp.ClientTimeout(connect=30)
_JSON = re.compile(r"application/json\s*(;|$)", re.IGNORECASE)


class WindowFull(ServiceError, ContextTooLong): ...


class HttpAdapter:
    OVERDUE = "The model gave no full answer within {} ms (timeout_ms)."

    takes_files = True
    _remake: partial[Any]

    def __new__(cls, *args: Any, **options: Any) -> Self:
        adapter = super().__new__(cls)
        adapter._remake = partial(cls, *args, **options)
        return adapter

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the call that made the adapter, so that no key from the environment goes too."""
        if self._remake.keywords.get("workspace_client"):
            raise ConfigError(
                "An adapter with a workspace_client cannot be pickled, because its credentials "
                "would go along. Leave it out, and each process uses its own."
            )
        return self._remake, ()

    def __init__(
        self,
        name: str,
        routes: list[Route],
        quirks: Quirks = frozenset(),
        timeout_ms: int = TIMEOUT_MS,
    ) -> None:
        check_type("timeout_ms", timeout_ms, Positive)
        self.name = name
        self.endpoint = routes[0].endpoint
        self._lessons = Lessons(name, routes, quirks)
        self._timeout_ms = timeout_ms

    @property
    def runs_tools(self) -> bool:
        return self._lessons.runs_tools

    async def run(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        deadline = Deadline(self._timeout_ms, self.OVERDUE)
        negotiation, attempt = Negotiation(request, self._lessons), 0
        while True:
            spoke = False
            try:
                with deadline:
                    answer = await _post(negotiation)
                if not isinstance(answer, Refusal):
                    reply = negotiation.reply()
                    try:
                        reader = _Reader(answer, reply, deadline)
                        while not reader.done:
                            for event in await reader.read():
                                if not spoke and isinstance(event, Text):
                                    spoke = True
                                    negotiation.accepted()
                                    for notice in negotiation.notices:
                                        yield notice
                                yield event
                    finally:
                        answer.release()
                    finish = reply.finish()
                    if not spoke:
                        negotiation.accepted()
                        for notice in negotiation.notices:
                            yield notice
                    yield finish
                    return
                refusal = answer
            except http.NETWORK_ERRORS as cut:
                refusal = Refusal.unanswered(cut)
            except Broken as broken:  # some servers answer 200, and refuse within the stream
                refusal = broken.refusal
            except EventTooLarge:
                raise ModelError(
                    f"The model sent an event of over {MAX_EVENT_BYTES >> 20} MiB."
                ) from None
            route = negotiation.route
            # A service that runs tools may have run one, unless it turned the request away.
            turned_away = refusal.status != 408 and 400 <= refusal.status < 500
            if spoke or (route.dialect.runs_tools and not turned_away):
                error = self.failure(refusal, route, begun=spoke or refusal.status == 200)
                error.is_outage, error.status = False, 0
                raise error
            if await negotiation.concede(refusal):
                continue
            attempt += 1
            wait = http.backoff(attempt, refusal.retry_after)
            if wait is None or not _is_transient(refusal):
                if negotiation.unexplained and not (too_long(refusal) or _is_transient(refusal)):
                    refusal = negotiation.unexplained
                raise self.failure(refusal, route)
            yield Retrying(attempt, round(wait * 1000), refusal.status)
            with deadline:
                await asyncio.sleep(wait)

    def failure(self, refusal: Refusal, route: Route, begun: bool = False) -> ServiceError:
        """Make the error for a refusal. A call that has `begun` must never be sent again."""
        unanswered = "broke off its answer" if begun else "could not be reached"
        what = {0: unanswered, 200: "failed"}.get(refusal.status, f"answered {refusal.status}")
        start, advice = f"Model '{self.name}' {what}", route.endpoint.advice(refusal)
        text = summary = f"{start}: {refusal.message} {advice}".strip()
        if refusal.status:  # the words are the service's, and may quote the conversation
            code = f" ({refusal.code})" if re.fullmatch(r"[\w.-]{1,64}", refusal.code) else ""
            summary = f"{start}{code}. {advice}".strip()
        error = (WindowFull if too_long(refusal) and not begun else ServiceError)(text, summary)
        error.is_outage = _is_transient(refusal) or refusal.status in (404, 501)
        error.status, error.retry_after = refusal.status, refusal.retry_after
        return error


async def _post(negotiation: Negotiation) -> aiohttp.ClientResponse | Refusal:
    url, headers = await negotiation.route.endpoint.address()
    headers = {**headers, "Content-Type": "application/json"}
    response = await http.send(
        "POST", url, data=negotiation.body, headers=headers, timeout=_TIMEOUT
    )
    return response if response.status == 200 else await Refusal.read(response)


def _is_transient(refusal: Refusal) -> bool:
    """Whether the same request may succeed after a wait."""
    lasting = invalid(refusal) or too_long(refusal)
    return not lasting and (refusal.transient or refusal.status in (0, 200))


class _Reader:
    """Turns a response into events, a whole network read at a time."""

    def __init__(self, response: aiohttp.ClientResponse, reply: Reply, deadline: Deadline) -> None:
        self.done = False
        self._body = response.content
        self._intake = intake.BodyReader(response, deadline)
        self._streamed = not _JSON.match(response.headers.get("Content-Type", ""))
        self._reply = reply
        self._parser = SseParser()
        self._reads = 0  # how many reads have given events
        self._in_text = False  # the last event was text, not thinking

    async def read(self) -> list[Piece]:
        if not self._streamed:
            return await self._read_whole()
        if self._reply.over:
            self.done = True
            await self._intake.linger()
            return []
        gathers = self._reads >= EAGER_READS
        if gathers and self._in_text:
            self._intake.gather()
        events = self._parse(await self._intake.take())
        if gathers and events and not self._in_text:
            return await self._with_more_thinking(events)
        return events

    def _parse(self, chunk: bytes) -> list[Piece]:
        events = self._reply.feed(self._parser.feed(chunk) if chunk else self._parser.close())
        self.done = not chunk or (self._reply.over and self._body.is_eof())
        if events:
            self._reads += 1
            self._in_text = isinstance(events[-1], Text)
        return events

    async def _with_more_thinking(self, events: list[Piece]) -> list[Piece]:
        """Gather more thinking for a beat, but return as soon as text arrives."""
        # These include the timeout. An error of the connection comes again with the next read.
        with suppress(*http.NETWORK_ERRORS):
            async with asyncio.timeout(intake.BEAT_SECONDS):
                while not (self._in_text or self.done or self._reply.over):
                    events += self._parse(await self._intake.take())
        return [kind("".join(e.text for e in run)) for kind, run in groupby(events, type)]

    async def _read_whole(self) -> list[Piece]:
        self.done = True
        body = bytearray()
        while chunk := await self._intake.take():
            body += chunk
            if len(body) > MAX_EVENT_BYTES:
                raise EventTooLarge
        return self._reply.feed_whole(bytes(body))
