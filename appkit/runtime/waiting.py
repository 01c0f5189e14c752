"""How a run lets go of what it holds while it cannot go on.

A run that waits for a person frees its slot and its lease at once. Its stream stays in memory for
a little longer, so that a quick decision finds the user's token and the trace still there.
"""

import time

from msgspec.structs import replace

from appkit.core.events import Waiting
from appkit.core.messages import now_ms
from appkit.runtime.journal import Journal
from appkit.runtime.mailbox import Mail, Mailbox
from appkit.runtime.recorder import Recorder
from appkit.runtime.recovery import is_kept_whole
from appkit.runtime.steps import Wait
from appkit.stores.lease import LedgerEntry, Move
from appkit.stores.ledger import Ledger

LINGER_SECONDS = 5.0
LINGER_WHILE_READ_SECONDS = 120.0
MAX_LINGERING = 50
SHORTEST_DEFERRAL_MS, LONGEST_DEFERRAL_MS = 500, 60_000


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
