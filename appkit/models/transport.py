"""One model call over HTTP, whatever the protocol: sending, retrying and explaining a failure."""

import asyncio
import re
from collections.abc import AsyncGenerator
from functools import partial
from typing import Any, Self

import aiohttp

from appkit.core.definition import Positive, check_type
from appkit.core.events import Retrying, Text
from appkit.core.model import ModelEvent, ModelRequest, ServiceError
from appkit.errors import ConfigError, ContextTooLong, ModelError
from appkit.models.decoding import Broken
from appkit.models.families import Quirks
from appkit.models.intake import Deadline, ReplyReader
from appkit.models.negotiation import Lessons, Negotiation, Route, invalid, too_long
from appkit.net import http
from appkit.net.http import Refusal
from appkit.net.sse import MAX_EVENT_BYTES, EventTooLarge

TIMEOUT_MS = 1_800_000
# aiohttp's own idle timeout would set a timer for each token.
_TIMEOUT = aiohttp.ClientTimeout(connect=30)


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
        await negotiation.begin()
        while True:
            spoke = False
            try:
                with deadline:
                    answer = await _post(negotiation)
                if not isinstance(answer, Refusal):
                    reply = negotiation.reply()
                    try:
                        reader = ReplyReader(answer, reply, deadline)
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
                is_plain = too_long(refusal) or _is_transient(refusal) or _is_spent(refusal)
                if negotiation.unexplained and not is_plain:
                    refusal = negotiation.unexplained
                raise self.failure(refusal, route)
            yield Retrying(attempt, round(wait * 1000), refusal.status, _code_of(refusal))
            with deadline:
                await asyncio.sleep(wait)

    def failure(self, refusal: Refusal, route: Route, begun: bool = False) -> ServiceError:
        """Make the error for a refusal. A call that has `begun` must never be sent again."""
        unanswered = "broke off its answer" if begun else "could not be reached"
        what = {0: unanswered, 200: "failed"}.get(refusal.status, f"answered {refusal.status}")
        start, advice = f"Model '{self.name}' {what}", route.endpoint.advice(refusal)
        stop = "." if advice and refusal.message[-1:].isalnum() else ""
        text = summary = f"{start}: {refusal.message}{stop} {advice}".strip()
        if refusal.status:  # the words are the service's, and may quote the conversation
            code = f" ({refusal.code})" if _code_of(refusal) else ""
            summary = f"{start}{code}. {advice}".strip()
        error = (WindowFull if too_long(refusal) and not begun else ServiceError)(text, summary)
        is_spent = _is_spent(refusal)
        error.is_outage = is_spent or _is_transient(refusal) or refusal.status in (404, 501)
        error.status = 0 if is_spent else refusal.status
        error.code, error.retry_after = _code_of(refusal), refusal.retry_after
        return error


async def _post(negotiation: Negotiation) -> aiohttp.ClientResponse | Refusal:
    url, headers = await negotiation.route.endpoint.address()
    headers = {**headers, "Content-Type": "application/json"}
    response = await http.send(
        "POST", url, data=negotiation.body, headers=headers, timeout=_TIMEOUT
    )
    return response if response.status == 200 else await Refusal.read(response)


def _code_of(refusal: Refusal) -> str:
    """The refusal's code, unless it is prose, which may quote the conversation."""
    return refusal.code if re.fullmatch(r"[\w.-]{1,64}", refusal.code) else ""


def _is_spent(refusal: Refusal) -> bool:
    """Whether the account's quota is used up, which OpenAI answers with 429 too."""
    return refusal.code == "insufficient_quota" and refusal.retry_after is None


def _is_transient(refusal: Refusal) -> bool:
    """Whether the same request may succeed after a wait."""
    lasting = invalid(refusal) or too_long(refusal) or _is_spent(refusal)
    return not lasting and (refusal.transient or refusal.status in (0, 200))
