"""Wakes the runs that nobody holds, and delivers the orders that other instances send here.

It sleeps until the next deadline. While any instance has runs at work, and for some minutes after,
it also checks the ledger once a second. An idle database gets no queries.
"""

import asyncio
import time
from contextlib import AsyncExitStack, suppress
from typing import Self

from appkit.concurrency.chores import Chore
from appkit.core.messages import now_ms
from appkit.errors import AppKitError, InvalidField, StoreError
from appkit.runtime import on_end
from appkit.runtime.stream import Stream
from appkit.runtime.supervisor import Supervisor
from appkit.stores import orders, timing
from appkit.stores.errands import Errand
from appkit.stores.lease import LedgerEntry
from appkit.stores.orders import Order

WAKES_PER_SWEEP = 500
MAX_STRANDED = 10_000  # any more are found when their lease, or this process, ends
UNREADABLE_MS = 30_000  # between tries at a run whose thread cannot be read


class Scheduler:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._ledger = supervisor, supervisor.ledger
        self._sweeping, self._serving = Chore(self._sweep), Chore(self._serve_orders)
        self._is_open = False
        self._busy_at = self._expired_at = time.monotonic()
        # Runs that may be held in this instance's name, though no stream has them.
        self._stranded: dict[str, tuple[LedgerEntry, Order | None]] = {}
        self._unreadable: list[LedgerEntry] = []
        self._deliveries: set[asyncio.Task[None]] = set()
        supervisor.on_start, supervisor.on_release = self._started, self._released
        self._ledger.errands.performers[on_end.KIND] = self._call_on_end

    async def __aenter__(self) -> Self:
        self._chores = AsyncExitStack()
        for chore in self._sweeping, self._serving:
            await self._chores.enter_async_context(chore)
        return self

    async def __aexit__(self, *exception: object) -> None:
        # Orders are still served meanwhile.
        await asyncio.gather(self._supervisor.drain(), self._ledger.errands.close())
        await self._chores.aclose()
        if self._deliveries:
            await asyncio.wait(self._deliveries, timeout=timing.TICK_SECONDS)
        for task in self._deliveries:
            task.cancel()

    def open(self) -> None:
        """Start to wake runs and to do errands, now that the app has all its agents."""
        self._is_open = True
        self._sweeping.within(0)
        if self._supervisor.recovers:
            self._ledger.errands.open()

    def sweep_soon_for(self, entry: LedgerEntry) -> None:
        """Sweep soon, because a request has come across a run that is not in this process.

        Such a run may have a deadline that we do not know of, or a holder that may die.
        """
        if entry.id not in self._supervisor.live:
            if entry.state != "waiting":
                self._busy_at = time.monotonic()
            self._sweeping.within(timing.SWEEP_SECONDS / 4)

    def _started(self, stream: Stream) -> None:
        self._serving.within(timing.TICK_SECONDS)
        self._sweeping.within(timing.SWEEP_SECONDS)

    def _released(self, stream: Stream) -> None:
        self._busy_at = time.monotonic()
        if stream.is_stranded and len(self._stranded) < MAX_STRANDED:
            # A caller who was refused believes that the run never started, so it must not go on.
            refused = stream.refusal and not stream.is_resumed
            self._stranded[stream.entry.id] = (
                stream.entry,
                Order("interrupted") if refused else None,
            )
        elif stream.is_resumed and isinstance(stream.refusal, StoreError):
            self._unreadable.append(stream.entry)

    async def _sweep(self) -> float | None:
        """Wake the runs that are stranded or due. Returns the seconds until the next sweep."""
        supervisor, ledger = self._supervisor, self._ledger
        if supervisor.draining or not self._is_open:
            return None
        while self._unreadable:
            await ledger.postpone(self._unreadable.pop(), now_ms() + UNREADABLE_MS)
        survey = await ledger.survey(WAKES_PER_SWEEP)
        if supervisor.draining:
            return None
        if survey.has_errands:  # they may be those of an instance that has died
            ledger.errands.look_within(timing.SWEEP_SECONDS)
        for entry, order in self._stranded.values():
            stream = supervisor.wake(entry)
            if order:
                stream.mailbox.post(order)
        self._stranded.clear()
        room = supervisor.services.limits.max_live_runs - len(supervisor.live)
        due = [entry for entry in survey.due if entry.id not in supervisor.live]
        for entry in due[: max(room, 0)] if supervisor.recovers else ():
            supervisor.wake(entry)
        if supervisor.live or survey.held_elsewhere:
            self._busy_at = time.monotonic()
        if time.monotonic() - self._expired_at >= timing.SWEEP_SECONDS:
            await ledger.expire()
            self._expired_at = time.monotonic()
        hurry = survey.held_elsewhere or len(survey.due) == WAKES_PER_SWEEP
        return self._pause(survey.next_wake_at, hurry)

    def _pause(self, next_wake_at: int | None, hurry: bool) -> float | None:
        pauses = [] if next_wake_at is None else [(next_wake_at - now_ms() + 1) / 1000]
        if time.monotonic() - self._busy_at < timing.KEEP_SECONDS + timing.LEASE_SECONDS:
            pauses.append(timing.SWEEP_SECONDS / (4 if hurry else 1))
        return min(pauses, default=None)

    async def _call_on_end(self, errand: Errand) -> bool:
        return await on_end.call_again(self._supervisor.services, self._supervisor.registry, errand)

    async def _serve_orders(self) -> float | None:
        for number, run_id, order in await orders.take(self._ledger.database):
            self._deliveries.add(
                task := asyncio.create_task(self._carry_out(number, run_id, order))
            )
            task.add_done_callback(self._deliveries.discard)
        return timing.TICK_SECONDS if self._supervisor.live else None

    async def _carry_out(self, number: int, run_id: str, order: Order) -> None:
        with suppress(AppKitError):  # the sender will time out
            try:
                receipt, refusal = await self._supervisor.tell(run_id, order), None
            except InvalidField as error:
                receipt, refusal = "too_late", str(error).replace("\0", "")
            await orders.answer(self._ledger.database, number, receipt, refusal)
