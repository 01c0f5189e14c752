"""Reads a model's reply off the network, within limits of time and size.

Waking for each token costs more than all the rest of a turn. So tokens can gather until the next
beat, a timer that ticks every `BEAT_SECONDS`, and be handled together. All streams share the
beat, so they find the CPU's cache warm.

On Linux they gather in the kernel, by the socket's low-water mark. `pause_reading` would not:
over TLS uvloop goes on reading, and loses what it has read if the server then hangs up.
"""

import asyncio
import contextvars
import platform
import re
import socket
from collections.abc import Callable
from functools import lru_cache
from typing import Self

import aiohttp

from appkit.concurrency.pacing import LARGE_BYTES, give_way
from appkit.errors import ModelError
from appkit.models.deadline import Deadline

BEAT_SECONDS = 0.05
KERNEL_BYTES = 16 << 10  # the most that waits in the kernel, so a fast stream is not slowed
MAX_REPLY_BYTES = 128 << 20  # each token comes in an envelope of a few hundred bytes

# Before 4.18, Linux does not report the bytes that were waiting when the mark is lowered.
_RELEASE = [int(number) for number in re.findall(r"\d+", platform.release())[:2]]
KERNEL_GATHERS = platform.system() == "Linux" and _RELEASE >= [4, 18]


class BodyReader:
    """Reads a response's body from the buffer inside aiohttp's `StreamReader`.

    The public reads fall short in two ways. They spend 5 µs on each HTTP chunk, which is each
    token. And when a connection is cut, they raise without handing over the text that came before
    the cut.
    """

    def __init__(self, response: aiohttp.ClientResponse, deadline: Deadline) -> None:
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
