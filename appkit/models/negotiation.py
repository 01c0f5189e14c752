"""Finds a form of one request that the model takes, and remembers what worked. It does no I/O.

Invariants:
- Each concession changes the request, and there are at most MAX_CONCESSIONS.
- A refusal may quote a user's words. So a quirk is remembered, for all users, only if it was the
  last change before the model accepted.
- A repair of the history is remembered for that history alone.
"""

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from appkit.concurrency.pacing import LARGE_BYTES, give_way, off_loop_if_many
from appkit.core.events import Notice
from appkit.core.model import ModelRequest
from appkit.logs import log
from appkit.models import families, media, rewrites
from appkit.models.decoding import ReplyAssembler
from appkit.models.dialect import Dialect
from appkit.models.endpoint import Endpoint
from appkit.models.families import Quirk, Quirks, says
from appkit.models.rewrites import Messages, Rewrite
from appkit.net.http import Refusal

K = TypeVar("K")
V = TypeVar("V")

MAX_CONCESSIONS = 16
MAX_REMEMBERED = 10_000
MIN_REPLY_TOKENS = 256
CHARS_A_TOKEN = 4
CRASHES_TO_BLAME_FILES = 3


class Route(NamedTuple):
    endpoint: Endpoint
    dialect: Dialect
    quirk: Quirk | None = None  # the quirk that selects this route over earlier ones


class Lessons:
    """What one adapter knows of its model."""

    def __init__(self, model: str, routes: list[Route], quirks: Quirks) -> None:
        self.model = model
        self._routes = routes
        self._family = quirks
        # By a request's parameters: a model may take a temperature only while it does not think.
        self._quirks: OrderedDict[str, Quirks] = OrderedDict()
        # By the id of the last message that was repaired. Those after it go as they are.
        self._repairs: OrderedDict[str, frozenset[Rewrite]] = OrderedDict()
        self._warned: set[str] = set()
        self.runs_tools = self.route(quirks).dialect.runs_tools

    def route(self, quirks: Quirks) -> Route:
        for route in reversed(self._routes):
            if route.quirk in quirks:
                return route
        return self._routes[0]

    def quirks(self, params: Mapping[str, object]) -> Quirks:
        return self._quirks.get(repr(params), self._family) if self._quirks else self._family

    def learn(self, params: Mapping[str, object], quirk: Quirk) -> None:
        quirks = self.quirks(params) | {quirk}
        _remember(self._quirks, repr(params), quirks)
        self.runs_tools |= self.route(quirks).dialect.runs_tools

    def repairs(self, messages: Messages) -> tuple[int, frozenset[Rewrite]]:
        """Return how many of `messages`, from the first, have needed repairs, and which."""
        for at in reversed(range(len(messages)) if self._repairs else ()):
            if repairs := self._repairs.get(messages[at].id):
                return at + 1, repairs
        return 0, frozenset()

    def learn_repairs(self, messages: Messages, repairs: frozenset[Rewrite]) -> None:
        _remember(self._repairs, messages[-1].id, repairs)
        names = sorted(repair.__name__ for repair in repairs)
        log.warning("the model took a thread only after repairs", model=self.model, repairs=names)

    def warn_once(self, ignored: list[str]) -> None:
        if new := [name for name in ignored if name not in self._warned]:
            self._warned.update(new)
            log.warning("the model does not take these settings", model=self.model, ignored=new)


def _remember(memory: OrderedDict[K, V], key: K, value: V) -> None:
    memory[key] = value
    if len(memory) > MAX_REMEMBERED:
        memory.popitem(last=False)


class _Form(Struct, frozen=True):
    quirks: Quirks
    max_tokens: int
    repaired: int  # how many messages, from the first
    repairs: frozenset[Rewrite]
    lesson: Quirk | None = None  # the quirk that was just added, if it may be remembered


class Negotiation:
    """One request, in its current form. After a refusal, `concede` tries another form."""

    def __init__(self, request: ModelRequest, lessons: Lessons) -> None:
        self._request = request
        self._lessons = lessons
        self._concessions = self._crashes = 0
        # The refusal that repairs were begun for. If they fail, it is the one worth reporting.
        self.unexplained: Refusal | None = None
        known = lessons.repairs(request.messages)
        self._form = _Form(lessons.quirks(request.params), request.max_tokens, *known)

    async def begin(self) -> None:
        """Encode the request in its first form."""
        self.route, self.body, self.notices = await self._encode(self._form)

    def reply(self) -> ReplyAssembler:
        return self.route.dialect.reply(self._request, self._form.quirks)

    async def concede(self, refusal: Refusal) -> bool:
        """Change the request in a way that may answer `refusal`. False if none is left."""
        self._crashes += refusal.status == 500
        if self._concessions < MAX_CONCESSIONS:
            for form in self._alternatives(refusal):
                if len(self.body) > LARGE_BYTES:
                    await give_way()
                route, body, notices = await self._encode(form)
                if body != self.body:
                    self._form, self.route, self.body, self.notices = form, route, body, notices
                    self._concessions += 1
                    return True
        return False

    def accepted(self) -> None:
        request, form = self._request, self._form
        if form.lesson:
            self._lessons.learn(request.params, form.lesson)
        if self.unexplained:
            self._lessons.learn_repairs(request.messages, form.repairs)
        ignored = [name for name in request.params if f"no_{name}" in form.quirks]
        if "reasoning_off" in form.quirks and request.tools.names:
            ignored.append("reasoning_effort")
        if self.route.quirk == "agent" and request.tools.names:
            ignored.append("tools")
        if ignored:
            self._lessons.warn_once(ignored)

    async def _encode(self, form: _Form) -> tuple[Route, bytes, Sequence[Notice]]:
        passes = 1 + 2 * len(form.repairs)  # each copies the messages, some more than once
        return await off_loop_if_many(self._request.messages, self._encoded, form, passes=passes)

    def _encoded(self, form: _Form) -> tuple[Route, bytes, Sequence[Notice]]:
        request, notices = self._request, list[Notice]()
        if form.repairs:
            head, tail = request.messages[: form.repaired], request.messages[form.repaired :]
            request = replace(request, messages=[*rewrites.repaired(head, form.repairs), *tail])
        if form.max_tokens != request.max_tokens:
            request = replace(request, max_tokens=form.max_tokens)
        if request.files:
            request, notices = media.settled(request, form.quirks)
        route = self._lessons.route(form.quirks)
        request = rewrites.with_quirks(request, form.quirks)
        return route, route.dialect.encode(request, form.quirks), notices

    def _alternatives(self, refusal: Refusal) -> Iterator[_Form]:
        form, words = replace(self._form, lesson=None), _words(refusal)
        if too_long(refusal):
            if says(families.COUNTS_THE_REPLY, words) and self._reply_outweighs_history():
                yield from _with_less(form, form.max_tokens // 2)
            if self._request.files:
                yield from self._with_fewer_files(form, refusal)
            return
        if not (invalid(refusal) or refusal.status in (404, 500)):
            return
        if says(families.MAX_TOKENS_TOO_HIGH, words):
            numbers = map(int, re.findall(r"\b\d{4,9}\b", refusal.message))
            lower = [number for number in numbers if number < form.max_tokens]
            yield from _with_less(form, max(lower, default=form.max_tokens // 2))
            return
        for quirk, asking in families.ASKED_FOR.items():
            if quirk not in form.quirks and says(asking, words):
                # After a 500, the next attempt might have worked as it was.
                lesson = None if refusal.status == 500 else quirk
                yield replace(form, quirks=form.quirks | {quirk}, lesson=lesson)
        if invalid(refusal):
            self.unexplained = self.unexplained or refusal
            only_content = says(families.CONTENT_REFUSED, words)
            if self._request.files and says(families.ABOUT_FILES, words) and not only_content:
                yield from self._adding(form, rewrites.OF_FILES)
            yield from self._repairs(form, only_content)
        elif self._request.files and self._crashes >= CRASHES_TO_BLAME_FILES:
            yield from self._adding(form, [rewrites.without_old_files])

    def _with_fewer_files(self, form: _Form, refusal: Refusal) -> Iterator[_Form]:
        """Drop old files and PDFs. New images take few tokens, so go only to save bytes."""
        repairs: Sequence[Rewrite] = rewrites.without_old_files, rewrites.without_pdfs
        if refusal.status == 413 or says(families.TOO_MANY_BYTES, _words(refusal)):
            yield replace(form, quirks=form.quirks | {"small_requests"}, lesson="small_requests")
            if len(self.body) > 2 * sum(len(m.content) for m in self._request.messages):
                repairs = rewrites.OF_FILES
        yield from self._adding(form, repairs)

    def _repairs(self, form: _Form, only_content: bool) -> Iterator[_Form]:
        """Yield forms with a repaired history. What a guardrail refused is never just reshaped."""
        whole = len(self._request.messages)
        if form.repaired < whole:
            yield replace(form, repaired=whole)  # what earlier messages needed, on the new ones
        repairs = [rewrites.without_unanswered] if only_content else rewrites.REPAIRS
        yield from self._adding(form, repairs)

    def _adding(self, form: _Form, repairs: Sequence[Rewrite]) -> Iterator[_Form]:
        whole = len(self._request.messages)
        for repair in repairs:
            if repair not in form.repairs or form.repaired < whole:
                yield replace(form, repaired=whole, repairs=form.repairs | {repair})

    def _reply_outweighs_history(self) -> bool:
        """Whether `max_tokens`, rather than the history, is the larger to cut."""
        messages = self._request.messages
        question = next((m.content for m in reversed(messages) if m.role == "user"), "")
        trimmable = sum(len(message.content) for message in messages) - len(question)
        return self._form.max_tokens * CHARS_A_TOKEN > trimmable


def _with_less(form: _Form, max_tokens: int) -> list[_Form]:
    return [replace(form, max_tokens=max_tokens)] if max_tokens >= MIN_REPLY_TOKENS else []


def _words(refusal: Refusal) -> str:
    return f"{refusal.code} {refusal.message}"


def too_long(refusal: Refusal) -> bool:
    """Whether the prompt is too long. A 429's "too many tokens" is a rate limit instead."""
    worded = refusal.status in (200, 400, 422, 500) and says(families.TOO_LONG, _words(refusal))
    return worded or refusal.status == 413


def invalid(refusal: Refusal) -> bool:
    """Whether the request itself is at fault, so that sending it again cannot help."""
    if refusal.status == 200:  # the refusal came within the stream
        return says(families.CALLERS_FAULT, refusal.code)
    if refusal.status == 500:
        return says(families.TEMPLATE_FAILED, refusal.message)
    return refusal.status in (400, 422)
