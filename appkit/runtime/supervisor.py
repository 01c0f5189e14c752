"""Starts and tracks this process's streams, and owns the registry of agents.

Changes to the registry go through a mailbox, one at a time. Starting a run does not, so no chat
waits for a reload. A permit is taken or refused with no wait in between, so the limits are exact
however many requests arrive together.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import NamedTuple, Self

from appkit.core.caller import Caller
from appkit.core.definition import AgentDefinition
from appkit.core.events import Ended, Event, Text
from appkit.errors import (
    ConfigError,
    StartedMeanwhile,
    ThreadMoved,
    TooMany,
    TooManyRuns,
    TooManyWaiting,
    Unavailable,
    available,
)
from appkit.logs import log
from appkit.registry.discovery import Project
from appkit.registry.loader import Loader
from appkit.registry.registry import Registry
from appkit.runtime.failures import store_call
from appkit.runtime.journal import Archive
from appkit.runtime.stream import STOP_WAIT_SECONDS, Owner, Stream
from appkit.runtime.turn import Services, Turn, new_entry
from appkit.runtime.waiting import Lingering, Slot
from appkit.stores import orders, timing
from appkit.stores.lease import MAX_WAITING_PER_USER, LedgerEntry
from appkit.stores.ledger import Ledger
from appkit.stores.orders import Order, Receipt
from appkit.tracing.metrics import Metrics

MAILBOX_SIZE = 100
MAX_QUEUED_ON_THREAD = 20
# Databricks Apps kills a process 15 s after SIGTERM.
DRAIN_SECONDS = 12.0
SETTLE_SECONDS = 1.5


class Reload(NamedTuple):
    skills_volume: bool


class Register(NamedTuple):
    name: str
    definition: AgentDefinition | None  # None unregisters the agent


@dataclass(slots=True)
class _User:
    """A user's streams in this process, by thread, and the semaphore that limits them."""

    permits: asyncio.Semaphore
    slots: int
    threads: dict[str, list[Stream]] = field(default_factory=dict)


class Supervisor(Owner):
    ledger: Ledger

    def __init__(self, services: Services, ledger: Ledger, loader: Loader, recovers: bool) -> None:
        self.services, self.ledger, self.recovers = services, ledger, recovers
        self.registry = Registry({}, None, {}, AsyncExitStack())
        self.live: dict[str, Stream] = {}
        self.archive, self.lingering = Archive(), Lingering(ledger)
        self.metrics = Metrics(lambda: sum(not s.resting_since for s in self.live.values()))
        self.on_start: Callable[[Stream], None] = lambda stream: None
        self.on_release: Callable[[Stream], None] = lambda stream: None
        self._loader, self._project = loader, Project()
        self._registered: Mapping[str, AgentDefinition] = {}
        self._mailbox = asyncio.Queue[tuple[Reload | Register, asyncio.Future[None]]](MAILBOX_SIZE)
        self._users: dict[str, _User] = {}
        self._registries: dict[Stream, Registry] = {}  # the registry that each stream began with
        # A registry is held by its streams, and by the supervisor while it is the newest.
        self._registry_users = Counter([self.registry])
        self._children: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._actor = asyncio.create_task(self._serve())
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.drain()
        await self._children_end(0.1)
        for task in (tasks := [self._actor, *self._children]):
            task.cancel()
        await asyncio.wait(tasks, timeout=SETTLE_SECONDS)
        await self.registry.close()

    async def change(self, change: Reload | Register) -> None:
        """Apply a change to the registry. Live runs keep the registry that they began with."""
        done: asyncio.Future[None] = asyncio.Future()
        await self._mailbox.put((change, done))
        await done

    def refuse_if_draining(self) -> None:
        if self.draining:
            raise Unavailable("The server is shutting down.")

    async def start(self, turn: Turn) -> Stream:
        """Start a stream for a new run, or raise if a limit forbids it.

        The stream may still refuse the run: await its `admitted`, then check its `refusal`.
        """
        self.refuse_if_draining()
        limits, agent = self.services.limits, self.registry.find(turn.agent)
        entry = new_entry(turn, self.recovers, limits.slots_of(turn.caller))
        user = self._user(entry)
        ahead, slot = [*user.threads.get(entry.thread_id, ())], Slot(user.permits)
        if ahead and turn.after:
            raise ThreadMoved
        if ahead and turn.new_thread_id:
            raise StartedMeanwhile
        if len(ahead) > MAX_QUEUED_ON_THREAD:
            raise TooMany(f"{MAX_QUEUED_ON_THREAD} messages are waiting for this thread already.")
        if len(self.live) >= limits.max_live_runs:
            raise Unavailable(f"The server is at its limit of {limits.max_live_runs} live runs.")
        if not ahead and _is_at_waiting_limit(user):
            raise TooManyWaiting(MAX_WAITING_PER_USER)
        if not any(s.slot.has_permit for s in ahead) and not await slot.take_now():
            raise TooManyRuns(entry.slots)
        stream = Stream(entry, self.services, slot, self)
        self._adopt(stream, user, stream.begin(turn, agent, ahead))
        return stream

    def wake(self, entry: LedgerEntry) -> Stream:
        """Return the stream of a run that no other instance holds, and start one if need be."""
        if (stream := self.live.get(entry.id)) is None:
            user = self._user(entry)
            stream = Stream(entry, self.services, Slot(user.permits), self)
            self._adopt(stream, user, stream.resume(self.registry))
            if self.draining or not self.recovers:
                stream.hand_over()
        return stream

    async def tell(self, run_id: str, order: Order, caller: Caller | None = None) -> Receipt:
        """Deliver a decision or a stop to a run, on any instance, however often it moves."""
        brought_at = time.monotonic()
        give_up_at = brought_at + timing.LEASE_SECONDS + 2 * orders.LAST_WORD_SECONDS
        while time.monotonic() < give_up_at:
            entry = s.entry if (s := self.live.get(run_id)) else await self.entry(run_id)
            if entry is None:
                return "too_late"
            if run_id not in self.live and self.ledger.is_elsewhere(entry):
                receipt = await store_call(self._tell_elsewhere(entry, order, give_up_at))
            else:
                stream = self.wake(entry)
                if caller:
                    stream.lend(caller, brought_at)
                receipt = await stream.tell(order)
            if receipt != "undelivered":
                return receipt
            await asyncio.sleep(timing.TICK_SECONDS / 10)
        raise Unavailable("The run's instance did not answer. Its stream shows what happened.")

    async def entry(self, run_id: str) -> LedgerEntry | None:
        return await store_call(self.ledger.entry(run_id))

    async def interrupt(self, ahead: Sequence[LedgerEntry]) -> None:
        await asyncio.gather(*(self.tell(entry.id, Order("interrupted")) for entry in ahead))

    async def drain(self, seconds: float = DRAIN_SECONDS) -> None:
        """Refuse new runs, give those at work time to finish, and hand the rest over."""
        if self.draining:
            return
        self.draining = True
        self.services.tracer.finish_within(seconds + SETTLE_SECONDS)
        for stream in self.live.values():
            stream.mailbox.poke()
        await self._children_end(seconds)
        for stream in self.live.values():
            stream.hand_over()
        await self._children_end(SETTLE_SECONDS)

    def observe(self, stream: Stream, event: Event) -> None:
        if isinstance(event, Text):
            self.metrics.time_to_first_token.observe(time.monotonic() - stream.arrived_at)
        else:
            self.metrics.count(stream.entry.agent, event)

    def release(self, stream: Stream) -> None:
        entry, journal = stream.entry, stream.journal
        del self.live[entry.id]
        self.ledger.dismiss(stream)
        self._let_go_of(self._registries.pop(stream))
        threads = self._users[entry.user_id].threads
        threads[entry.thread_id].remove(stream)
        if not threads[entry.thread_id]:
            del threads[entry.thread_id]
        if not threads:
            del self._users[entry.user_id]
        self.on_release(stream)
        if ending := journal.ending:
            if stream.is_attended and not entry.resumable:
                self.archive.add(entry.id, entry.user_id, journal)
            self.observe(stream, ending)
            _log_ending(stream, ending)

    async def _serve(self) -> None:
        while True:
            change, done = await self._mailbox.get()
            try:
                await self._rebuild(change)
            except Exception as error:
                if not done.done():
                    done.set_exception(error)
            if not done.done():
                done.set_result(None)

    async def _rebuild(self, change: Reload | Register) -> None:
        """Build a new registry and swap it in. A change that fails changes nothing."""
        project, registered = self._project, dict(self._registered)
        match change:
            case Reload(skills_volume):
                if skills_volume:
                    await self._loader.skills.fetch_volume()
                project = await self._loader.scan()
            case Register(name, None) if name not in registered:
                raise ConfigError(f"'{name}' was not registered. {available(registered)}")
            case Register(name, None):
                del registered[name]
            case Register(name, definition) if definition:
                registered[name] = definition
        registry = await self._loader.build(project, registered)
        self._let_go_of(self.registry)
        self._registry_users[registry] += 1
        self.registry, self._project, self._registered = registry, project, registered

    async def _tell_elsewhere(self, entry: LedgerEntry, order: Order, until: float) -> Receipt:
        """Send an order to the instance that holds the run. After a stop, await the end."""
        ended_by = time.monotonic() + STOP_WAIT_SECONDS
        receipt = await orders.send(self.ledger.database, entry, order, until)
        is_stopping = receipt == "carried_out" and order.approval_id is None
        while is_stopping and time.monotonic() < ended_by:
            if await self.ledger.entry(entry.id) is None:
                break
            await asyncio.sleep(timing.TICK_SECONDS / 2)
        return receipt

    def _user(self, entry: LedgerEntry) -> _User:
        """Find or make the user's record, and add permits if their limit has risen.

        A limit that has fallen is enforced by the ledger.
        """
        user = self._users.get(entry.user_id) or _User(asyncio.Semaphore(entry.slots), entry.slots)
        while user.slots < entry.slots:
            user.slots += 1
            user.permits.release()
        return user

    def _adopt(self, stream: Stream, user: _User, driving: Coroutine[None, None, None]) -> None:
        entry = stream.entry
        self.live[entry.id], self._users[entry.user_id] = stream, user
        user.threads.setdefault(entry.thread_id, []).append(stream)
        self.ledger.attend(stream)
        self._registries[stream] = self.registry
        self._registry_users[self.registry] += 1
        self._spawn(driving)
        self.on_start(stream)

    def _let_go_of(self, registry: Registry) -> None:
        self._registry_users[registry] -= 1
        if not self._registry_users[registry]:
            del self._registry_users[registry]
            self._spawn(registry.close())

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._children.add(task := asyncio.create_task(work))
        task.add_done_callback(self._children.discard)

    async def _children_end(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._children:
                    await asyncio.wait(self._children)


def _is_at_waiting_limit(user: _User) -> bool:
    """Count waiting runs in memory, as the ledger may lack those that store nothing."""
    if len(user.threads) < MAX_WAITING_PER_USER:
        return False
    resting = [streams for streams in user.threads.values() if streams[0].resting_since]
    return len(resting) >= MAX_WAITING_PER_USER


def _log_ending(stream: Stream, ending: Ended) -> None:
    outcome = ending.outcome
    (log.warning if outcome.error else log.info)(
        "run ended",
        stream=stream.entry.id,
        agent=outcome.agent,
        user=stream.entry.user_id,
        status=outcome.reason or outcome.status,
        ms=round((time.monotonic() - stream.arrived_at) * 1000),
        tokens=outcome.usage.total_tokens,
        **({"error": stream.error_summary or outcome.error} if outcome.error else {}),
    )
