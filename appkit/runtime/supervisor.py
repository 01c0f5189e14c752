"""The actor that owns the registry, the users' slots and the table of live streams.

Its mailbox never waits on I/O, and a slot is reserved or refused with no await in between, so
the limits are exact however many requests arrive together.
"""

import asyncio
import time
from contextlib import AsyncExitStack
from typing import NamedTuple, Self

import structlog

from appkit.core.errors import AppKitError, ThreadMoved, TooManyRuns, Unavailable
from appkit.core.events import Ended, Event, Text
from appkit.core.store import Run
from appkit.registry.registry import RegisteredAgent, Registry
from appkit.runtime.failures import stored
from appkit.runtime.journal import Archive, FinishedRun
from appkit.runtime.stream import Stream
from appkit.runtime.turn import Services, Turn
from appkit.tracing.metrics import Metrics

log = structlog.get_logger()

MAILBOX_SIZE = 10_000
MAX_QUEUED_ON_THREAD = 20
# Databricks Apps kills a process 15 s after SIGTERM.
DRAIN_SECONDS = 12.0
SETTLE_SECONDS = 1.5


class _Swap(NamedTuple):
    registry: Registry
    done: asyncio.Event


class Supervisor:
    def __init__(self, services: Services) -> None:
        self.services = services
        self.registry = Registry({}, None, AsyncExitStack())
        self.metrics = Metrics(lambda: len(self._live))
        self.draining = False
        self._mailbox: asyncio.Queue[Stream | _Swap] = asyncio.Queue(MAILBOX_SIZE)
        self._live: dict[str, Stream] = {}
        # A user's slots: the newest run on each of their busy threads.
        self._slots: dict[str, dict[str, Stream]] = {}
        self._archive = Archive()
        self._children: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._actor = asyncio.create_task(self._serve())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.drain()
        self._actor.cancel()
        await asyncio.wait([self._actor, *self._children], timeout=SETTLE_SECONDS)
        await self.registry.release()

    def refuse_if_draining(self) -> None:
        if self.draining:
            raise Unavailable("The server is shutting down.")

    def submit(self, turn: Turn) -> Stream:
        """Ask for a run. Await its `admitted()` to learn whether it starts."""
        self.refuse_if_draining()
        if self._mailbox.full():
            raise Unavailable("The server is overloaded.")
        stream = Stream(turn, self.services, self)
        self._mailbox.put_nowait(stream)
        return stream

    async def swap(self, registry: Registry) -> None:
        """New runs use `registry` from now on. Live ones keep the one that they began with."""
        message = _Swap(registry, asyncio.Event())
        await self._mailbox.put(message)
        await message.done.wait()

    async def find(self, stream_id: str) -> Run | None:
        local = self._live.get(stream_id) or self._archive.get(stream_id)
        return local or await stored(self.services.ledger.find(stream_id))

    async def active(self, user_id: str) -> dict[str, str]:
        """The stream id of each busy thread of the user's, on any instance."""
        elsewhere = await stored(self.services.ledger.active(user_id))
        return elsewhere | {t: stream.id for t, stream in self._slots.get(user_id, {}).items()}

    async def drain(self, seconds: float = DRAIN_SECONDS) -> None:
        """Refuse new runs, give live ones time to finish, and interrupt the rest."""
        if self.draining:
            return
        self.draining = True
        if self._children:
            await asyncio.wait(self._children, timeout=seconds)
        for stream in self._live.values():
            stream.abandon()
        if self._children:
            await asyncio.wait(self._children, timeout=SETTLE_SECONDS)

    def observe(self, stream: Stream, event: Event) -> None:
        self.metrics.count(stream.agent_id, event)
        if isinstance(event, Text):
            self.metrics.time_to_first_token.observe(time.monotonic() - stream.asked_at)
        elif isinstance(event, Ended):
            outcome = event.outcome
            (log.warning if outcome.error else log.info)(
                "run ended",
                stream=stream.id,
                agent=outcome.agent,
                user=stream.user_id,
                status=outcome.reason or outcome.status,
                ms=round((time.monotonic() - stream.asked_at) * 1000),
                tokens=outcome.usage.total_tokens,
                **({"error": outcome.error} if outcome.error else {}),
            )

    def release(self, stream: Stream) -> None:
        del self._live[stream.id]
        slots = self._slots[stream.user_id]
        newest = slots[stream.thread_id]
        newest.queued_behind -= 1
        if newest is stream:
            del slots[stream.thread_id]
        if not slots:
            del self._slots[stream.user_id]
        if stream.resumable and stream.journal.ended:
            self._archive.add(FinishedRun(stream.id, stream.user_id, stream.journal))

    async def _serve(self) -> None:
        while True:
            match await self._mailbox.get():
                case Stream() as stream:
                    try:
                        self._admit(stream)
                    except AppKitError as refusal:
                        stream.refuse(refusal)
                case _Swap(registry, done):
                    self._adopt(asyncio.create_task(self.registry.release()))
                    self.registry = registry
                    done.set()

    def _admit(self, stream: Stream) -> None:
        limits = self.services.limits
        agent = self.registry.find(stream.agent_id)
        slots = self._slots.get(stream.user_id, {})
        previous = slots.get(stream.thread_id)
        self.refuse_if_draining()
        if previous and not stream.interrupts:
            raise ThreadMoved
        if previous and previous.queued_behind >= MAX_QUEUED_ON_THREAD:
            raise TooManyRuns(MAX_QUEUED_ON_THREAD)
        if not previous and len(slots) >= limits.max_concurrent_streams_per_user:
            raise TooManyRuns(limits.max_concurrent_streams_per_user)
        if len(self._live) >= limits.max_live_runs:
            raise Unavailable(f"The server is at its limit of {limits.max_live_runs} live runs.")
        stream.queued_behind = previous.queued_behind + 1 if previous else 0
        self._live[stream.id] = self._slots.setdefault(stream.user_id, slots)[stream.thread_id] = (
            stream
        )
        self.registry.hold()
        self._adopt(asyncio.create_task(_run(stream, agent, previous, self.registry)))

    def _adopt(self, task: asyncio.Task[None]) -> None:
        self._children.add(task)
        task.add_done_callback(self._children.discard)


async def _run(
    stream: Stream, agent: RegisteredAgent, previous: Stream | None, registry: Registry
) -> None:
    try:
        await stream.live(agent, previous)
    finally:
        await registry.release()
