"""Deals with clients that stall or flood, before any route sees them."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import cast

IDLE_SECONDS = 75.0  # for the head of a request to arrive, counted from the one before
STALL_SECONDS = 30.0  # how long a client may go without reading what it is sent
LOOKS = 6
UPLOAD_BYTES = 32 << 10  # in a connection's first read
REST_SECONDS = 0.004
MAX_RESTS, RESTS_PER_SECOND = 100, 25  # in a row, and in the long run
_HEARTBEAT_BYTES = 1024  # more than heartbeats add between two looks


class Door:
    """The protocol factory to listen with. Connections come in by it, and leave, one at a time.

    A client may open thousands, and then send on all at once, or close them all. If the event loop
    took that on as it came, every answer that is under way would stand still for it.
    """

    def __init__(self, new_handler: Callable[[], asyncio.Protocol]) -> None:
        self.arrivals, self.departures = _Pacer(), _Pacer()
        self.open: set[asyncio.Transport] = set()
        self._new_handler = new_handler

    def __call__(self) -> asyncio.Protocol:
        return _Connection(self, self._new_handler())

    async def drop_stalled(self) -> None:
        """Close connections that stop reading. One task checks all, so no write needs a timer."""
        seen: dict[asyncio.Transport, tuple[int, int]] = {}
        while True:
            await asyncio.sleep(STALL_SECONDS / LOOKS)
            before, seen = seen, {}
            for transport in [*self.open]:
                if unsent := transport.get_write_buffer_size():
                    earlier, looks = before.get(transport, (unsent, 0))
                    is_stuck = earlier <= unsent < earlier + _HEARTBEAT_BYTES
                    seen[transport] = unsent, looks + 1 if is_stuck else 0
                    if seen[transport][1] > LOOKS:
                        transport.abort()


class _Pacer:
    """Starts one thing in each round of the event loop, and spreads a burst out with rests.

    Most of a request's work comes after its first round, and that of a burst would pile up there.
    The rests are rationed, so that a steady crowd loses at most a tenth of its time to them.
    """

    def __init__(self) -> None:
        self.is_taken = False
        self._waiting: deque[tuple[Callable[[], None], bool]] = deque()
        self._no_rest_until = 0.0
        self._loop = asyncio.get_running_loop()

    def take(self, start: Callable[[], None], is_upload: bool = False) -> None:
        if self.is_taken:
            self._waiting.append((start, is_upload))
            return
        self.is_taken = True
        if is_upload:  # it goes on to fill its buffers
            self._loop.call_later(REST_SECONDS, self._next)
        elif self._loop.time() < self._no_rest_until:
            self._loop.call_soon(self._next)
        else:  # a round later, by when the next of a burst has come
            self._loop.call_soon(self._loop.call_soon, self._rest_in_a_burst)
        start()

    def _rest_in_a_burst(self) -> None:
        if not self._waiting:
            self._next()
            return
        saved_since = max(self._no_rest_until, self._loop.time() - MAX_RESTS / RESTS_PER_SECOND)
        self._no_rest_until = saved_since + 1 / RESTS_PER_SECOND
        self._loop.call_later(REST_SECONDS, self._next)

    def _next(self) -> None:
        self.is_taken = False
        if self._waiting:
            self.take(*self._waiting.popleft())


class _Connection(asyncio.Protocol):
    """Passes all on to aiohttp's handler. Only the first bytes and the closing are paced."""

    def __init__(self, door: Door, handler: asyncio.Protocol) -> None:
        self._door, self._handler, self._is_new = door, handler, True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._door.open.add(self._transport)
        self._handler.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if not self._is_new:
            self._handler.data_received(data)
            return
        self._is_new = False
        if self._door.arrivals.is_taken:
            self._transport.pause_reading()
        self._door.arrivals.take(partial(self._begin, data), len(data) >= UPLOAD_BYTES)

    def eof_received(self) -> bool:
        self._door.departures.take(self._transport.close)
        return True  # so that it stays open until then

    def connection_lost(self, exc: Exception | None) -> None:
        self._door.open.discard(self._transport)
        self._handler.connection_lost(exc)

    def pause_writing(self) -> None:
        self._handler.pause_writing()

    def resume_writing(self) -> None:
        self._handler.resume_writing()

    def _begin(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self._handler.data_received(data)
