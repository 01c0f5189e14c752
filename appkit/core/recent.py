"""A cache that is bounded by the size of its values, and by their age."""

import threading
import time
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

V = TypeVar("V")


class Recent(Generic[V]):
    def __init__(self, max_size: int, seconds: float) -> None:
        self._max_size, self._seconds = max_size, seconds
        self._entries: OrderedDict[Hashable, tuple[V, int, float]] = OrderedDict()
        self._size = 0

    def get(self, key: Hashable) -> V | None:
        self._expire()
        return found[0] if (found := self._entries.get(key)) else None

    def keep(self, key: Hashable, value: V, size: int) -> None:
        self.forget(key)
        self._entries[key] = value, size, time.monotonic() + self._seconds
        self._size += size
        self._expire()

    def forget(self, key: Hashable) -> None:
        if found := self._entries.pop(key, None):
            self._size -= found[1]

    def _expire(self) -> None:
        while self._entries:
            oldest, (_, _, until) = next(iter(self._entries.items()))
            if self._size <= self._max_size and until > time.monotonic():
                break
            self.forget(oldest)


class RecentPerLoop(threading.local, Recent[V]):
    """A cache that a module can keep with no lock, since each event loop gets its own."""
