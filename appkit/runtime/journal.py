"""A run's events. Readers are cursors into it, so none can stall the run or grow a buffer."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Sequence
from typing import Literal

import msgspec

from appkit.core.events import Ended, Event, Text
from appkit.core.store import StopReason

MAX_BYTES = 16 << 20
KEEP_SECONDS = 300
MAX_KEPT_BYTES = 32 << 20
MAX_BATCH = 500
_EVENT_BYTES = 100  # what Python spends on an event beside its content


class Journal:
    __slots__ = ("_events", "_readers", "size")

    def __init__(self) -> None:
        self.size = 0
        self._events: list[Event] = []
        self._readers: list[asyncio.Future[None]] = []

    @property
    def ended(self) -> bool:
        return bool(self._events) and isinstance(self._events[-1], Ended)

    def append(self, event: Event) -> None:
        self._events.append(event)
        content = event.text if isinstance(event, Text) else msgspec.json.encode(event)
        self.size += len(content) + _EVENT_BYTES
        for reader in self._readers:
            if not reader.done():
                reader.set_result(None)
        self._readers.clear()

    def since(self, start: int) -> Sequence[Event]:
        return self._events[start:]

    async def follow(self) -> AsyncIterator[Sequence[Event]]:
        cursor = 0
        while True:
            if cursor == len(self._events):
                self._readers.append(more := asyncio.get_running_loop().create_future())
                await more
            batch = self._events[cursor : cursor + MAX_BATCH]
            cursor += len(batch)
            yield batch
            if isinstance(batch[-1], Ended):
                return
            if len(batch) == MAX_BATCH:  # a long replay lets other runs have their turn
                await asyncio.sleep(0)


class FinishedRun:
    """All that is kept of a run after its ending; in particular, not its user's token."""

    __slots__ = ("ended_at", "id", "journal", "user_id")

    def __init__(self, stream_id: str, user_id: str, journal: Journal) -> None:
        self.id = stream_id
        self.user_id = user_id
        self.journal = journal
        self.ended_at = time.monotonic()

    def follow(self) -> AsyncIterator[Sequence[Event]]:
        return self.journal.follow()

    async def is_live(self) -> bool:
        return False

    async def cancel(self, reason: StopReason = "cancelled") -> None:
        """There is nothing left to stop."""

    async def decide(self, approval_id: str, decision: Literal["approve", "deny"]) -> bool:
        return False


class Archive:
    """Finished runs, for readers who come back late. The oldest go first."""

    def __init__(self) -> None:
        self._runs: OrderedDict[str, FinishedRun] = OrderedDict()
        self._size = 0

    def add(self, run: FinishedRun) -> None:
        self._runs[run.id] = run
        self._size += _weight(run)
        self._expire()

    def get(self, stream_id: str) -> FinishedRun | None:
        self._expire()
        return self._runs.get(stream_id)

    def _expire(self) -> None:
        too_old = time.monotonic() - KEEP_SECONDS
        while self._runs:
            oldest = next(iter(self._runs.values()))
            if self._size <= MAX_KEPT_BYTES and oldest.ended_at > too_old:
                break
            self._size -= _weight(self._runs.pop(oldest.id))


def _weight(run: FinishedRun) -> int:
    return run.journal.size + 8 * _EVENT_BYTES
