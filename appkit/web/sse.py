"""Sends a run's events to one client, as server-sent events."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Any, Protocol

import msgspec
from aiohttp import web
from aiohttp_sse import EventSourceResponse

from appkit.concurrency.pacing import apart
from appkit.core.events import Ended, Event, Resumed
from appkit.errors import TooMany
from appkit.runtime.runs import RunReader
from appkit.web.replies import off_loop_if_cited

HEARTBEAT_SECONDS = 10
WRITE_BYTES = 64 << 10
MAX_READERS_PER_RUN = 20
NUMBERS_PER_ATTEMPT = 1_000_000  # more payloads than a full journal gives
CUT_OFF = "The run was cut off from its store."
# OpenAI's Python client takes any blank line after an `id:` for an event, and fails on its lack of
# data. With this `sep`, a heartbeat is two comment lines and no blank one.
NO_BLANK_LINE = ":\n"
DONE = msgspec.Raw(b"[DONE]")

_HEADERS = {
    "Content-Type": "text/event-stream; charset=utf-8",
    "Cache-Control": "no-cache, no-transform",
}

Payload = dict[str, Any]

_readers: dict[str, int] = {}  # by the run's id


class Encoder(Protocol):
    def payloads(self, event: Event) -> Iterable[Payload]:
        """The same events always give the same payloads, which is what makes resuming exact."""

    def resumed(self, event: Resumed, is_ahead: bool) -> Iterable[Payload]:
        """`is_ahead` says that the reader has had text that was lost in the crash.

        An empty payload is not sent, and keeps the numbers the same for every reader.
        """


class DataEncoder(Protocol):
    """For the protocols whose events have no names and no numbers."""

    is_over: bool

    def payloads(self, event: Event) -> Iterable[object]: ...

    def cut_off(self) -> Iterable[object]:
        """The run's events have stopped before it was over."""


def send_events(
    request: web.Request, run: RunReader, encoder: Encoder, after: int = -1, sep: str = "\n"
) -> Awaitable[web.StreamResponse]:
    """Stream the payloads numbered above `after`, until the run or the client is gone."""
    return send(request, run, partial(_relay, request, run, encoder, after), sep=sep)


def send_data(
    request: web.Request,
    run: RunReader,
    encoder: DataEncoder,
    headers: Mapping[str, str] | None = None,
) -> Awaitable[web.StreamResponse]:
    return send(request, run, partial(_relay_data, request, run, encoder), headers)


def data_frames(payloads: Iterable[object]) -> bytes:
    return b"".join([b"data: %b\n\n" % msgspec.json.encode(payload) for payload in payloads])


async def send(
    request: web.Request,
    run: RunReader,
    relay: Callable[[web.StreamResponse], Awaitable[None]],
    headers: Mapping[str, str] | None = None,
    sep: str = "\n",
) -> web.StreamResponse:
    """`relay` writes the frames. Heartbeats go between them, as `: ping` and `sep` twice."""
    response = EventSourceResponse(
        headers=headers,
        sep=sep,
        allow_all_methods=True,
        ping_interval=HEARTBEAT_SECONDS,
        send_timeout=None,  # connections.py drops a client that has stalled
    )
    response.headers.update(_HEADERS)
    if (others := _readers.get(run.id, 0)) >= MAX_READERS_PER_RUN:
        raise TooMany(f"This run has {MAX_READERS_PER_RUN} readers already.")
    _readers[run.id] = others + 1
    try:
        await response.prepare(request)
        try:
            await relay(response)
        finally:
            response.stop_streaming()
        # Until the heartbeat's exception is taken, it holds the response in a reference cycle.
        await response.wait()
    except ConnectionError:
        pass  # the client has gone
    finally:
        _readers[run.id] -= 1
        if not _readers[run.id]:
            del _readers[run.id]
    return response


async def _relay(
    request: web.Request, run: RunReader, encoder: Encoder, after: int, response: web.StreamResponse
) -> None:
    number = 0
    prefix = b"id: %b:" % run.id.encode()
    while batch := await run.read():
        frames, size = b"", 0
        for event in batch:
            if isinstance(event, Resumed):  # the client may have read more than was stored
                payloads = encoder.resumed(event, is_ahead=after >= number)
                number = event.attempt * NUMBERS_PER_ATTEMPT
            elif isinstance(event, Ended):
                payloads = await off_loop_if_cited(event.outcome, list, encoder.payloads(event))
            else:
                payloads = encoder.payloads(event)
            for payload in payloads:
                if payload and "type" not in payload:  # as MLflow's clients expect a trace's id
                    frames += data_frames([payload])
                elif payload and number > after:
                    payload["sequence_number"] = number
                    name, data = payload["type"].encode(), msgspec.json.encode(payload)
                    frames += b"%b%d\nevent: %b\ndata: %b\n\n" % (prefix, number, name, data)
                number += 1
                if len(frames) >= WRITE_BYTES:
                    await _write_much(response, frames, size := size + len(frames))
                    frames = b""
        if isinstance(batch[-1], Ended):
            await response.write_eof(frames)
            return
        await response.write(frames)


async def _relay_data(
    request: web.Request, run: RunReader, encoder: DataEncoder, response: web.StreamResponse
) -> None:
    while batch := await run.read():
        frames, size = b"", 0
        for event in batch:
            payloads = encoder.payloads(event)
            if isinstance(event, Ended):
                payloads = await off_loop_if_cited(event.outcome, list, payloads)
            for payload in payloads:
                frames += b"data: %b\n\n" % msgspec.json.encode(payload)
            if encoder.is_over:
                return await response.write_eof(frames)
            if len(frames) >= WRITE_BYTES:
                await _write_much(response, frames, size := size + len(frames))
                frames = b""
        await response.write(frames)
    return await response.write_eof(data_frames(encoder.cut_off()))


async def _write_much(response: web.StreamResponse, frames: bytes, size: int) -> None:
    """`size` counts all that this batch of events has come to so far."""
    async with apart(size):
        await response.write(frames)
