"""How a stream waits: for a job, for a slot, or for a person.

Every wait is a wait for the stream's `Mailbox`. Whatever may let the run go on posts an order
there, or pokes it.

A run that waits for a person frees its slot and its lease at once. Its stream stays in memory for
a little longer, so that a quick decision finds the user's token and the trace still there.
"""

import asyncio
import time
from collections.abc import Callable

from msgspec.structs import replace

from appkit.core.events import Waiting
from appkit.core.messages import now_ms
from appkit.errors import Unavailable
from appkit.runtime.journal import Journal
from appkit.runtime.recorder import Recorder
from appkit.runtime.recovery import is_kept_whole
from appkit.runtime.steps import Wait
from appkit.stores import timing
from appkit.stores.lease import Lease, LedgerEntry, Move
from appkit.stores.ledger import Ledger
from appkit.stores.orders import Order

MAILBOX_SIZE = 64
LOOK_AGAIN_TICKS = 3  # while the user's slots are in use on other instances
LINGER_SECONDS = 5.0
LINGER_WHILE_READ_SECONDS = 120.0
MAX_LINGERING = 50
SHORTEST_DEFERRAL_MS, LONGEST_DEFERRAL_MS = 500, 60_000

# Resolves to the recorder that noted an order, or to None if the order came too late.
Handled = asyncio.Future[Recorder | None]
Mail = tuple[Order, Handled] | None  # None says only that something has changed


class Mailbox(asyncio.Queue[Mail]):
    """Carries decisions, stops, and pokes that tell the stream to look again."""

    def __init__(self) -> None:
        super().__init__(MAILBOX_SIZE)
        self._stop: Handled | None = None

    def poke(self) -> None:
        """Wake the stream, so that it works out its next step again."""
        if self.empty():
            self.put_nowait(None)

    def post(self, order: Order) -> Handled:
        """Queue an order. A run stops only once, so all stops share the future of the first."""
        is_stop = order.approval_id is None
        if is_stop and self._stop:
            return self._stop
        if self.full():
            raise Unavailable("The run has too many decisions to see to.")
        self.put_nowait((order, handled := Handled()))
        if is_stop:
            self._stop = handled
        return handled

    async def next(self, until: int | None) -> Mail:
        """Wait for mail, or until a time."""
        loop = asyncio.get_running_loop()
        alarm = until and loop.call_later((until - now_ms() + 1) / 1000, self.poke)
        mail = await self.get()
        if alarm:
            alarm.cancel()
        return mail


class Slot:
    """A run's permission to work.

    It needs a permit from the user's semaphore, which counts this process's runs, and then the
    consent of the ledger, which counts those of all instances.
    """

    def __init__(self, permits: asyncio.Semaphore) -> None:
        self.has_permit = False
        self.is_ready = False
        self._permits = permits
        self._queuing: asyncio.Task[None] | None = None

    async def take_now(self) -> bool:
        """Take a permit without waiting. The ledger checks a new run when it claims its thread."""
        if not self._permits.locked():
            self.has_permit = self.is_ready = await self._permits.acquire()
        return self.is_ready

    def take_over(self, other: "Slot") -> None:
        """Take the permit of a run that this one interrupts."""
        if other.has_permit and not self.has_permit:
            other.has_permit = False
            self.has_permit = self.is_ready = True

    def queue(self, lease: Lease | None, on_ready: Callable[[], None]) -> None:
        """Wait for a slot in the background, and then call `on_ready`."""

        async def wait() -> None:
            self.has_permit = self.has_permit or await self._permits.acquire()
            while lease and not await lease.take_slot():  # noqa: ASYNC110
                await asyncio.sleep(LOOK_AGAIN_TICKS * timing.TICK_SECONDS)
            self.is_ready = True
            on_ready()

        self._queuing = self._queuing or asyncio.create_task(wait())

    def release(self) -> None:
        if self._queuing:
            self._queuing.cancel()
        if self.has_permit:
            self._permits.release()
        self.has_permit, self.is_ready, self._queuing = False, False, None


class Leave(Exception):
    """Raised to finish a stream whose run is not over, or is now another stream's."""


async def store_wait(
    wait: Wait, entry: LedgerEntry, recorder: Recorder, ledger: Ledger | None
) -> None:
    """Record that the run waits. If it can be read back from its thread, give up its lease."""
    move = Move("waiting", wait.until or 0)
    if wait.sign_in and not isinstance(recorder.journal.events[-1], Waiting):
        recorder.emit(Waiting("sign_in"), withhold=True)
    if ledger and entry.durable and not ledger.keeps_notes:
        # A user's own store may drop notes. Keep the lease until we know that it did not.
        await recorder.save(replace(move, keeps_lease=True))
        entry.durable = await is_kept_whole(ledger, entry, recorder.log)
    await recorder.save(move)


async def defer(recorder: Recorder, at_once: bool) -> None:
    """Put the run back in the queue. The longer it has been idle, the later it is tried again."""
    pause = min(max(recorder.log.idle_ms // 10, SHORTEST_DEFERRAL_MS), LONGEST_DEFERRAL_MS)
    await recorder.save(Move("queued", now_ms() + (0 if at_once else pause)))


class Lingering:
    """The streams of a process that wait in memory without a lease."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._count = 0

    async def await_mail(
        self, run_id: str, journal: Journal, mailbox: Mailbox, since: float, until: int | None
    ) -> Mail:
        """Wait for mail, at most `until` the run's deadline. Its wait began at `since`.

        Raises `Leave` if it has lingered long enough, or if another instance moves the run on.
        """
        allowed = LINGER_WHILE_READ_SECONDS if journal.is_read else LINGER_SECONDS
        left = since + allowed - time.monotonic()
        if left <= 0 or self._count >= MAX_LINGERING:
            raise Leave
        moved = self._ledger.watch(run_id, len(journal.events))
        moved.add_done_callback(lambda _: None if moved.cancelled() else mailbox.poke())
        look_at = now_ms() + round(min(left, LINGER_SECONDS) * 1000)
        self._count += 1
        try:
            mail = await mailbox.next(min(until or look_at, look_at))
        finally:
            self._count -= 1
            has_moved = not moved.cancel()
        if has_moved and mail is None:
            raise Leave
        return mail
