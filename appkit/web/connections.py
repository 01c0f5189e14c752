"""Deals with clients that stall, flood or send nonsense, before any route sees them."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web

from appkit.web.replies import json_reply

IDLE_SECONDS = 75.0  # for the head of a request to arrive, counted from the one before
STALL_SECONDS = 30.0  # how long a client may go without reading what it is sent
LOOKS = 6
UPLOAD_BYTES = 32 << 10  # in a connection's first read
UPLOAD_GAP_SECONDS = 0.003
_HEARTBEAT_BYTES = 1024  # more than heartbeats add between two looks


def refuse_odd_expectations(server: web.Server) -> None:
    """aiohttp looks at `Expect` before any middleware, and crashes on one that is not UTF-8."""
    handle = server.request_handler

    async def refuse() -> web.StreamResponse:
        return json_reply({"error": "Expect must be 100-continue"}, 417)

    def screened(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        return handle(request) if request.headers.get("Expect", "").isascii() else refuse()

    server.request_handler = screened


def admit_in_turn(server: web.Server) -> None:
    """Begin one new connection's request in each round of the event loop, as it accepts them.

    A client may open thousands and then send on all at once. If a single round took those on,
    every answer that is under way would stand still for it.
    """
    register, turns = server.connection_made, _OneARound()

    def connection_made(handler: web.RequestHandler, transport: asyncio.Transport) -> None:
        register(handler, transport)
        transport.set_protocol(_Newcomer(handler, transport, turns))

    server.connection_made = connection_made  # type: ignore[method-assign]


class _OneARound:
    def __init__(self) -> None:
        self.is_taken = False
        self.waiting: deque[tuple[int, Callable[[], None]]] = deque()

    def take(self, size: int) -> None:
        self.is_taken, loop = True, asyncio.get_running_loop()
        if size < UPLOAD_BYTES:
            loop.call_soon(self._next)
        else:  # it goes on to fill its buffers
            loop.call_later(UPLOAD_GAP_SECONDS, self._next)

    def _next(self) -> None:
        self.is_taken = False
        if self.waiting:
            size, go_on = self.waiting.popleft()
            self.take(size)
            go_on()


class _Newcomer(asyncio.Protocol):
    """Stands in for a connection's handler until its first bytes arrive."""

    def __init__(
        self, handler: web.RequestHandler, transport: asyncio.Transport, turns: _OneARound
    ) -> None:
        self._handler, self._transport, self._turns = handler, transport, turns

    def data_received(self, data: bytes) -> None:
        self._transport.set_protocol(self._handler)
        if self._turns.is_taken:
            self._transport.pause_reading()
            self._turns.waiting.append((len(data), partial(self._go_on, data)))
        else:
            self._turns.take(len(data))
            self._handler.data_received(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._handler.connection_lost(exc)

    def _go_on(self, data: bytes) -> None:
        if not self._transport.is_closing():
            self._transport.resume_reading()
            self._handler.data_received(data)


async def drop_stalled(server: web.Server) -> None:
    """Close connections that stop reading. One task checks all, so no write needs a timer."""
    seen: dict[asyncio.Transport, tuple[int, int]] = {}
    while True:
        await asyncio.sleep(STALL_SECONDS / LOOKS)
        before, seen = seen, {}
        for transport in filter(None, (handler.transport for handler in server.connections)):
            if unsent := transport.get_write_buffer_size():
                earlier, looks = before.get(transport, (unsent, 0))
                is_stuck = earlier <= unsent < earlier + _HEARTBEAT_BYTES
                seen[transport] = unsent, looks + 1 if is_stuck else 0
                if seen[transport][1] > LOOKS:
                    transport.abort()
