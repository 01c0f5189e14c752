"""A run's events, in order. A reader is only a position in them, so it cannot stall the run.

An event that announces a message is withheld until that message is stored, and so is every later
event. After a crash, therefore, only streamed text has to be taken back.
"""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from appkit.concurrency.pacing import LARGE_BYTES, give_way
from appkit.core.events import Ended, Event, Text
from appkit.core.recent import Recent

MAX_BYTES = 16 << 20
KEEP_SECONDS = 300
MAX_KEPT_BYTES = 32 << 20
MAX_BATCH = 500
_EVENT_BYTES = 100  # what Python spends on an event beside its content


class Journal:
    __slots__ = (
        "_last_large",
        "_readers",
        "_withheld",
        "closed",
        "events",
        "is_cut",
        "shown",
        "size",
    )

    def __init__(self) -> None:
        self.events: list[Event] = []
        self.shown = 0  # how many events readers may see
        self.size = 0
        self.closed = False  # this process will add no more
        self.is_cut = False  # the ledger may lack events that were shown, so readers reconnect
        self._withheld: deque[int] | None = None  # the positions of those events
        self._last_large = -1  # the position of the last event that is costly to send
        self._readers: list[asyncio.Future[None]] = []

    @property
    def ending(self) -> Ended | None:
        last = self.events[-1] if self.events and not self._withheld else None
        return last if isinstance(last, Ended) else None

    @property
    def is_read(self) -> bool:
        """Whether a reader is waiting for the next event."""
        return not all(reader.done() for reader in self._readers)

    def append(self, event: Event, withhold: bool = False) -> None:
        if withhold:
            self._withheld = self._withheld or deque()
            self._withheld.append(len(self.events))
        self.events.append(event)
        content = event.text if isinstance(event, Text) else msgspec.json.encode(event)
        self.size += len(content) + _EVENT_BYTES
        if len(content) > LARGE_BYTES:
            self._last_large = len(self.events) - 1
        if not self._withheld:
            self.shown += 1
            self._wake_readers()

    def show(self, upto: int) -> None:
        """Show the withheld events among the first `upto`, now that their messages are stored."""
        while self._withheld and self._withheld[0] < upto:
            self._withheld.popleft()
        self._withheld = self._withheld or None
        self.shown = self._withheld[0] if self._withheld else len(self.events)
        self._wake_readers()

    def show_all(self) -> None:
        self.show(len(self.events))

    def close(self, is_cut: bool) -> None:
        self.closed, self.is_cut = True, is_cut
        self._wake_readers()

    async def read(self, start: int) -> Sequence[Event]:
        """Wait for events after the first `start`. Returns none once the journal is closed."""
        while start >= self.shown and not self.closed:
            self._readers.append(more := asyncio.get_running_loop().create_future())
            await more
        if start <= self._last_large:
            await give_way()
        elif self.shown - start > MAX_BATCH:  # a long replay lets other runs have their turn
            await asyncio.sleep(0)
        return self.events[start : min(self.shown, start + MAX_BATCH)]

    def _wake_readers(self) -> None:
        for reader in self._readers:
            if not reader.done():
                reader.set_result(None)
        self._readers.clear()


class Finished(NamedTuple):
    """All that is kept of a run after its ending; in particular, not its user's token."""

    user_id: str
    journal: Journal


class Archive(Recent[Finished]):
    """Finished runs whose events are stored nowhere, for late readers. The oldest go first."""

    def __init__(self) -> None:
        super().__init__(MAX_KEPT_BYTES, KEEP_SECONDS)

    def add(self, stream_id: str, user_id: str, journal: Journal) -> None:
        self.keep(stream_id, Finished(user_id, journal), journal.size + 8 * _EVENT_BYTES)
