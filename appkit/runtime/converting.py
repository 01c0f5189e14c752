"""Lets a user's plain `def` tools convert their results one at a time.

Dozens of busy threads would leave the event loop little of the GIL. `off_loop` cannot serve here,
because a result may hold something that only its own thread can read, such as a SQLite cursor.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from appkit.concurrency.pacing import rest_for

PATIENCE_SECONDS = 2  # a result may block while it is read, and must not hold up others for good


class Converter:
    """One user's. It is forgotten once none of their calls holds it."""

    def __init__(self) -> None:
        self._lock, self._rested_at = threading.Lock(), 0.0

    @contextmanager
    def turn(self) -> Iterator[None]:
        """It blocks. The next turn starts after a rest."""
        has_lock = self._lock.acquire(timeout=PATIENCE_SECONDS)
        time.sleep(max(self._rested_at - time.monotonic(), 0))
        started = time.thread_time()
        try:
            yield
        finally:
            self._rested_at = time.monotonic() + rest_for(time.thread_time() - started)
            if has_lock:
                self._lock.release()


_converters = WeakValueDictionary[str, Converter]()


def converter_of(user_id: str) -> Converter:
    return _converters.setdefault(user_id, Converter())
