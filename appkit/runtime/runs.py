"""Runs as routes see them: the same whether they are here, elsewhere, waiting or over."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import chain
from weakref import WeakValueDictionary

from appkit.concurrency.pacing import MANY_MESSAGES, give_way
from appkit.concurrency.shares import Shares
from appkit.core.caller import Caller
from appkit.core.events import Ended, Event, Waiting
from appkit.core.messages import Thread, response_id, thread_of
from appkit.core.notes import Opened
from appkit.errors import Conflict, Forbidden, InvalidField, Unavailable
from appkit.runtime.approvals import NOT_EDITABLE
from appkit.runtime.failures import store_call
from appkit.runtime.feedback import Feedback
from appkit.runtime.journal import Journal
from appkit.runtime.recovery import replay
from appkit.runtime.scheduler import Scheduler
from appkit.runtime.stream import AWAITS_OTHERS
from appkit.runtime.supervisor import Supervisor
from appkit.runtime.turn import Turn
from appkit.stores import timing
from appkit.stores.branches import newest_branch
from appkit.stores.lease import Key, KeyTaken, LedgerEntry
from appkit.stores.orders import Order, Receipt
from appkit.stores.quota import StorageFull

FRESH_SECONDS = 300  # how long after a request its token is taken to be still valid


class RunReader:
    """Reads a run's events for its owner: from memory if the run is here, else from the ledger."""

    def __init__(
        self, runs: "Runs", run_id: str, caller: Caller, journal: Journal | None = None
    ) -> None:
        self.id = run_id
        self._supervisor, self._scheduler = runs.supervisor, runs.scheduler
        self._caller, self._journal = caller, journal
        self._arrived_at = time.monotonic()
        self._read = 0
        self._last: Event | None = None

    async def read(self) -> Sequence[Event]:
        """Its next events. There are none after the ending, or if the reader must reconnect."""
        while not isinstance(self._last, Ended):
            if isinstance(self._last, Waiting) and self._caller.token and not self._is_fresh:
                break  # to come back with a new token
            if journal := self._journal or self._local_journal():
                batch = await journal.read(self._read)
                self._journal = journal if batch else None
                if not batch and journal.is_cut:
                    break
            elif (from_ledger := await self._read_stored()) is None:
                break
            else:
                batch = from_ledger
            if batch:
                self._read, self._last = self._read + len(batch), batch[-1]
                return batch
        return ()

    async def so_far(self) -> list[Event]:
        """All its events up to now, with no wait for more."""
        if (journal := self._journal or self._local_journal()) and journal.shown:
            return journal.events[: journal.shown]
        ledger, events = self._supervisor.ledger, list[Event]()
        while more := await store_call(ledger.events(self.id, len(events))):
            events += more
        if events and (entry := await store_call(ledger.entry(self.id))):
            self._scheduler.sweep_soon_for(entry)
            self._sign_in(entry, events[-1])
        return events

    def _sign_in(self, entry: LedgerEntry, last: Event | None) -> bool:
        """Lend the caller's token to a run that waits for one."""
        is_needed = entry.state == "waiting" and isinstance(last, Waiting)
        if not (is_needed and self._caller.token) or self._supervisor.draining:
            return False
        self._supervisor.wake(entry).lend(self._caller, self._arrived_at)
        return True

    @property
    def _is_fresh(self) -> bool:
        return time.monotonic() - self._arrived_at < FRESH_SECONDS

    def _local_journal(self) -> Journal | None:
        if stream := self._supervisor.live.get(self.id):
            if self._is_fresh:
                stream.lend(self._caller, self._arrived_at)
            return stream.journal
        finished = self._supervisor.archive.get(self.id)
        return finished.journal if finished else None

    async def _read_stored(self) -> Sequence[Event] | None:
        """New events, or an empty list after waiting for a change. None if no more will come."""
        supervisor, ledger = self._supervisor, self._supervisor.ledger
        try:
            # The entry is read first: once it is gone, all the run's events have been stored.
            entry = await ledger.entry(self.id)
            if events := await ledger.events(self.id, self._read):
                return events
        except Unavailable:
            await asyncio.sleep(timing.SWEEP_SECONDS)
            return ()
        if entry is None:
            return None
        self._scheduler.sweep_soon_for(entry)
        if self._sign_in(entry, self._last):
            await asyncio.sleep(timing.TICK_SECONDS)  # in case its thread cannot be read
        if self.id not in supervisor.live:
            await ledger.watch(self.id, self._read)
        return ()


class Runs:
    """Starts, finds and gives orders to runs, on whichever instance they are."""

    def __init__(self, supervisor: Supervisor, scheduler: Scheduler) -> None:
        self.supervisor, self.scheduler = supervisor, scheduler
        self._ledger = supervisor.ledger
        self.feedback = Feedback(self._ledger.books, self._ledger.errands)
        self._loading = Shares(1, "reads of threads")
        self._sending: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()

    def start(self, turn: Turn) -> Awaitable[tuple[RunReader, LedgerEntry]]:
        """A new run, or the one that the turn's idempotency key has started."""
        start = partial(self.start_new, turn)
        return self.once(turn.caller, turn.key, start) if turn.key else start()

    async def once(
        self,
        caller: Caller,
        key: Key | None,
        start: Callable[[], Awaitable[tuple[RunReader, LedgerEntry]]],
    ) -> tuple[RunReader, LedgerEntry]:
        """Call `start`, unless this idempotency key has started a run already."""
        if key is None:
            return await start()
        async with self._sending.setdefault((caller.user_id, key.key_hash), asyncio.Lock()):
            if repeated := await self._repeated(caller, key):
                return repeated
            try:
                return await start()
            except KeyTaken:  # on another instance, a moment ago
                if repeated := await self._repeated(caller, key):
                    return repeated
                raise

    async def start_new(self, turn: Turn) -> tuple[RunReader, LedgerEntry]:
        """Start a run, and wait until it is admitted. Raises if it is refused."""
        stream = await self.supervisor.start(turn)
        try:
            await stream.admitted.wait()
        except asyncio.CancelledError:
            if not (turn.attended or turn.key):
                self.abandon(stream.entry.id)
            raise
        full = isinstance(stream.refusal, StorageFull)
        if full and await store_call(self._ledger.quota.recount(turn.caller.user_id)):
            return await self.start_new(turn)
        if stream.refusal:
            try:
                raise stream.refusal
            finally:
                del stream  # or the traceback makes a cycle, which keeps the turn's messages
        return RunReader(self, stream.entry.id, turn.caller, stream.journal), stream.entry

    def abandon(self, run_id: str) -> None:
        """Cancel a run whose caller has left, and cannot come back to it."""
        if stream := self.supervisor.live.get(run_id):
            stream.mailbox.post(Order("cancelled"))

    async def find(self, stream_id: str, caller: Caller) -> RunReader | None:
        stream, finished = (
            self.supervisor.live.get(stream_id),
            self.supervisor.archive.get(stream_id),
        )
        known = stream.entry if stream else finished
        owner = known.user_id if known else await store_call(self._ledger.owner(stream_id))
        return RunReader(self, stream_id, _as_owner(caller, owner)) if owner else None

    async def going(self, response: str, user_id: str) -> LedgerEntry | None:
        """The user's run that is to give this response, unless it has ended."""
        entries = chain(
            await store_call(self._ledger.of_user(user_id)),
            (stream.entry for stream in self.supervisor.live.values()),  # some store nothing
        )
        return next((e for e in entries if (e.response_id, e.user_id) == (response, user_id)), None)

    async def recall(self, response: str, caller: Caller, exact: bool = False) -> RunReader | None:
        """The run of a response, even after its ending.

        Events that have expired are made again from the thread, unless they must be `exact`.
        """
        if entry := await self.going(response, caller.user_id):
            return RunReader(self, entry.id, caller)
        if (thread := await self.thread(thread_of(response), caller.user_id)) is None:
            return None
        for note in (message.note for message in thread.messages):
            if isinstance(note, Opened) and response_id(thread.id, note.stream_id) == response:
                entry = LedgerEntry(note.stream_id, caller.user_id, thread.id, response, note.agent)
                found = await self.find(entry.id, caller)
                return found if found or exact else self._replayed(entry, thread, caller)
        return None

    async def interrupt(self, entries: Sequence[LedgerEntry]) -> None:
        """Stop these runs as a new message would. It is refused if one waits for someone else."""
        for entry in entries:
            if await store_call(self._ledger.books.awaits_others(entry.id)):
                raise Conflict(AWAITS_OTHERS)
        await self.supervisor.interrupt(entries)

    async def decide(self, stream_id: str, caller: Caller, order: Order) -> Receipt:
        """Like `tell`, for an approval. The owner decides, unless the rule's `by` names others."""
        books, approval_id = self._ledger.books, order.approval_id or ""
        request = await store_call(books.request(stream_id, approval_id))
        if request and request.pending.by:
            people = self.supervisor.services.people
            if caller.user_id.casefold() == request.user_id.casefold():
                raise Forbidden("Nobody decides on their own request. To withdraw it, cancel.")
            if not (people and await people.is_among(caller, request.pending.by)):
                raise Forbidden("You are not among those who may decide on this call.")
            return await self.supervisor.tell(stream_id, order)  # without the approver's token
        if order.args is not None and not request:
            entry = await self.supervisor.entry(stream_id)
            if entry and not entry.mark:  # an instance of 0.1 holds it, and would ignore the edit
                raise InvalidField("args", NOT_EDITABLE)
        try:
            return await self.tell(stream_id, caller, order)
        except Forbidden:
            if request or not await store_call(books.is_settled(approval_id)):
                raise
            return "too_late"  # an approver who comes second

    async def tell(self, stream_id: str, caller: Caller, order: Order) -> Receipt:
        """Give the caller's own run an order. It is undelivered if the run is unknown or over."""
        stream = self.supervisor.live.get(stream_id)
        if entry := stream.entry if stream else await self.supervisor.entry(stream_id):
            return await self.supervisor.tell(stream_id, order, _as_owner(caller, entry.user_id))
        return "undelivered"

    async def active(self, user_id: str) -> dict[str, LedgerEntry]:
        """The newest run of each busy thread of the user's, on any instance."""
        entries = await store_call(self._ledger.of_user(user_id))
        for entry in entries:
            self.scheduler.sweep_soon_for(entry)
        return {entry.thread_id: entry for entry in entries}

    async def thread(self, thread_id: str, user_id: str) -> Thread | None:
        """A thread can be large, so each user loads only one at a time."""
        async with self._loading.turn(user_id):
            thread = await store_call(self._ledger.store.get(thread_id, user_id))
            if thread and len(thread.messages) > MANY_MESSAGES:
                await give_way()  # for the caller, who goes through them all
            return thread

    async def newest_branch(
        self, prefix: str, user_id: str, known: str | None = None
    ) -> str | None:
        async with self._loading.turn(user_id):
            return await store_call(newest_branch(self._ledger.store, prefix, user_id, known))

    async def _repeated(self, caller: Caller, key: Key) -> tuple[RunReader, LedgerEntry] | None:
        if not (found := await store_call(self._ledger.keyed(caller.user_id, key.key_hash))):
            return None
        entry, body_hash = found
        if body_hash != key.body_hash:
            raise Conflict("This Idempotency-Key was used for another request.")
        if run := await self.find(entry.id, caller):
            return run, entry
        thread = await self.thread(entry.thread_id, caller.user_id)
        if not (run := self._replayed(entry, thread, caller) if thread else None):
            raise Conflict(
                "This Idempotency-Key has started a run, whose answer is not stored. "
                "To ask again, send a new key."
            )
        return run, entry

    def _replayed(self, entry: LedgerEntry, thread: Thread, caller: Caller) -> RunReader | None:
        if not (events := replay(entry, thread)):
            return None
        journal = Journal()
        for event in events:
            journal.append(event)
        return RunReader(self, entry.id, caller, journal)


def _as_owner(caller: Caller, owner: str) -> Caller:
    if caller.user_id != owner:
        raise Forbidden("Forbidden")
    return caller
