"""Reads a model's reply off the network, within limits of time and size.

Waking for each token costs more than all the rest of a turn. So tokens can gather until the next
beat, a timer that ticks every `BEAT_SECONDS`, and be handled together. All streams share the
beat, so they find the CPU's cache warm.

On Linux they gather in the kernel, by the socket's low-water mark. `pause_reading` would not:
over TLS uvloop goes on reading, and loses what it has read if the server then hangs up.
"""

import asyncio
import contextvars
import math
import platform
import re
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import groupby
from typing import Self

import aiohttp

from appkit.concurrency.pacing import LARGE_BYTES, give_way
from appkit.core.events import Text
from appkit.errors import ModelError
from appkit.models.decoding import Piece, ReplyAssembler
from appkit.net import http
from appkit.net.sse import MAX_EVENT_BYTES, EventTooLarge, SseParser

BEAT_SECONDS = 0.05
EAGER_READS = 4  # the first reads are passed on at once; later tokens are batched
KERNEL_BYTES = 16 << 10  # the most that waits in the kernel, so a fast stream is not slowed
MAX_REPLY_BYTES = 128 << 20  # each token comes in an envelope of a few hundred bytes

IDLE_SECONDS = 300.0  # a reasoning model may say nothing for minutes
LATE_SECONDS = 0.05  # a wait may be ended this late, so that waits which fail together end at once

_JSON = re.compile(r"application/json\s*(;|$)", re.IGNORECASE)

# Before 4.18, Linux does not report the bytes that were waiting when the mark is lowered.
_RELEASE = [int(number) for number in re.findall(r"\d+", platform.release())[:2]]
KERNEL_GATHERS = platform.system() == "Linux" and _RELEASE >= [4, 18]


class ReplyReader:
    """Turns a response into events, a whole network read at a time."""

    def __init__(
        self, response: aiohttp.ClientResponse, reply: ReplyAssembler, deadline: "Deadline"
    ) -> None:
        self.done = False
        self._body = response.content
        self._bytes = _BodyReader(response, deadline)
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
            await self._bytes.linger()
            return []
        gathers = self._reads >= EAGER_READS
        if gathers and self._in_text:
            self._bytes.gather()
        events = self._parse(await self._bytes.take())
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
            async with asyncio.timeout(BEAT_SECONDS):
                while not (self._in_text or self.done or self._reply.over):
                    events += self._parse(await self._bytes.take())
        return [kind("".join(e.text for e in run)) for kind, run in groupby(events, type)]

    async def _read_whole(self) -> list[Piece]:
        self.done = True
        body = bytearray()
        while chunk := await self._bytes.take():
            body += chunk
            if len(body) > MAX_EVENT_BYTES:
                raise EventTooLarge
        return self._reply.feed_whole(bytes(body))


class _BodyReader:
    """Reads a response's body from the buffer inside aiohttp's `StreamReader`.

    The public reads fall short in two ways. They spend 5 µs on each HTTP chunk, which is each
    token. And when a connection is cut, they raise without handing over the text that came before
    the cut.
    """

    def __init__(self, response: aiohttp.ClientResponse, deadline: "Deadline") -> None:
        self._response = response
        self._body = response.content
        self._deadline = deadline
        # Resolves at the beat that we last waited for.
        self._beat: asyncio.Future[None] | None = None
        self._mark: _LowWaterMark | None = None
        self._last_bytes = 0

    def gather(self) -> None:
        """Have the next `take` wait for the beat, or until the body is seen to have ended."""
        is_trickle = self._last_bytes < KERNEL_BYTES and not self._body._buffer
        if not self._join_beat().done() and is_trickle and KERNEL_GATHERS:
            self._mark = self._mark or _LowWaterMark.of(self._response)
            if self._mark:
                self._mark.move_to(KERNEL_BYTES)

    async def linger(self) -> None:
        """Give the body until the beat to end, so that its connection can be used again."""
        await self._join_beat()

    async def take(self) -> bytes:
        """Return all the bytes that have arrived, or none at the end of the body."""
        self._deadline.check()  # or a reply that never pauses would never time out
        if self._last_bytes > LARGE_BYTES:
            await give_way()
        body = self._body
        pieces = body._buffer
        while not pieces:
            if error := body.exception():
                raise error
            if body.is_eof():
                return b""
            try:
                with self._deadline:
                    await body._wait("take")
            except aiohttp.ClientError:
                continue  # raised above, once the pieces are out
        if self._beat:
            await self._beat
        if body.total_bytes > MAX_REPLY_BYTES:
            raise ModelError(f"The model sent over {MAX_REPLY_BYTES >> 20} MiB.")
        whole = b"".join(pieces)
        pieces.clear()
        self._last_bytes = len(whole)
        if body.is_eof():  # there is no flow left to control
            return whole
        pieces.append(whole)
        return body._read_nowait(-1)

    def _join_beat(self) -> asyncio.Future[None]:
        loop, is_first = self._deadline.loop, self._beat is None
        self._beat = beat = loop.create_future()
        if self._body.is_eof():
            beat.set_result(None)
            return beat
        _beat_of(loop).call(self._let_through)
        if is_first:  # the connection's next request must not find the mark raised
            self._body.on_eof(self._let_through)
        return beat

    def _let_through(self) -> None:
        if self._mark:
            self._mark.move_to(1)
        if self._beat and not self._beat.done():
            self._beat.set_result(None)


class _LowWaterMark(socket.socket):
    """Sets the mark of a transport's socket, which it borrows and never closes.

    uvloop's own handle would make a new Python socket for each call.
    """

    _lender: socket.socket
    _size = 1

    @classmethod
    def of(cls, response: aiohttp.ClientResponse) -> Self | None:
        transport = response.connection and response.connection.transport
        if not transport or transport.is_closing():
            return None
        lender = transport.get_extra_info("socket")
        mark = cls(lender.family, lender.type, lender.proto, lender.fileno())
        mark._lender = lender
        return mark

    def move_to(self, size: int) -> None:
        # Once the lender has closed the socket, its number may be another's.
        if size != self._size and self._lender.fileno() >= 0:
            self._size = size
            try:  # noqa: SIM105 (`suppress` would take longer than the call)
                self.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, size)
            except OSError:  # a sandbox may lack the option
                pass

    def __del__(self) -> None:
        self.detach()


class _Beat:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._due: list[Callable[[], None]] = []

    def call(self, callback: Callable[[], None]) -> None:
        if not self._due:
            self._loop.call_later(BEAT_SECONDS, self._strike, context=contextvars.Context())
        self._due.append(callback)

    def _strike(self) -> None:
        due, self._due = self._due, []
        for callback in due:
            callback()


_beat_of = lru_cache(maxsize=8)(_Beat)


class Deadline:
    """The time limit of one call, across all its attempts. Put each wait in `with deadline:`.

    The block works as `asyncio.timeout` does, but sets no timer of its own.
    """

    def __init__(self, timeout_ms: int, overdue: str) -> None:
        """`overdue` is the error's text, with {} for `timeout_ms`."""
        self.loop = asyncio.get_running_loop()
        self._watchdog = _watchdog_of(self.loop)
        self._timeout_ms = timeout_ms
        self._overdue = overdue
        self._at = self.loop.time() + timeout_ms / 1000
        self._expired = False

    def check(self) -> None:
        if self.loop.time() >= self._at:
            raise ModelError(self._overdue.format(self._timeout_ms))

    def __enter__(self) -> None:
        task = asyncio.current_task(self.loop)
        assert task
        self._task, self._cancels = task, task.cancelling()
        self._until = min(self._at, self.loop.time() + IDLE_SECONDS)
        self._watchdog.watch(self, self._until)

    def __exit__(self, *exception: object) -> None:
        if not self._expired:
            del self._watchdog.waits[self]
            return
        self._expired = False
        if self._task.uncancel() <= self._cancels:  # nobody else has cancelled the task
            overdue = self._overdue.format(self._timeout_ms)
            silent = f"The model sent nothing for {IDLE_SECONDS:g} s."
            raise ModelError(overdue if self._until == self._at else silent) from None

    def expire(self) -> None:
        self._expired = True
        self._task.cancel()


class _Watchdog:
    """One timer for all the waits on an event loop. Nearly all of them end long before it rings."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waits: dict[Deadline, float] = {}  # each wait, and when it times out
        self._loop = loop
        self._timer: asyncio.TimerHandle | None = None
        self._rings_at = math.inf

    def watch(self, wait: Deadline, until: float) -> None:
        self.waits[wait] = until
        if until < self._rings_at:
            self._ring_at(until)

    def _ring_at(self, when: float) -> None:
        if self._timer:
            self._timer.cancel()
        # The timer outlives the call that set it, so it must not keep that call's context.
        self._timer = self._loop.call_at(when, self._ring, context=contextvars.Context())
        self._rings_at = when

    def _ring(self) -> None:
        now, self._rings_at = self._loop.time(), math.inf
        for wait in [wait for wait, until in self.waits.items() if until <= now]:
            del self.waits[wait]
            wait.expire()
        if self.waits:
            self._ring_at(max(min(self.waits.values()), now + LATE_SECONDS))


# A watchdog that falls out of the cache is kept alive by its timer.
_watchdog_of = lru_cache(maxsize=8)(_Watchdog)
