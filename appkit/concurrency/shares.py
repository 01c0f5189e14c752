"""Each user's share of what all users draw on, so that no one user can take all of it."""

import asyncio
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import TypeVar
from weakref import WeakValueDictionary

from appkit.concurrency.blocking import in_thread
from appkit.errors import TooMany

T = TypeVar("T")

MAX_WAITING = 500
MAX_THREADS_PER_USER = 32

# Whose request or run this task serves. It says only whose turn heavy work takes, so that code such
# as a model's adapter need not know of users. Never decide from it what someone may do.
working_for = ContextVar("working_for", default="")


class UserSemaphores:
    """A semaphore for each user, on any event loop."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._in_use: WeakValueDictionary[object, asyncio.Semaphore] = WeakValueDictionary()

    def of(self, user_id: str) -> asyncio.Semaphore:
        """Enter it to take one of the user's places. It is forgotten once nobody holds it."""
        key = asyncio.get_running_loop(), user_id  # a semaphore belongs to one loop
        return self._in_use.setdefault(key, asyncio.Semaphore(self._size))


class Shares:
    """Lets each user do `size` things at once. Any more wait, and hold up nobody else."""

    def __init__(self, size: int, what: str) -> None:
        self._size, self._what = size, what
        self._places = UserSemaphores(size)
        self._asking: Counter[str] = Counter()

    @asynccontextmanager
    async def turn(self, user_id: str) -> AsyncIterator[None]:
        if self._asking[user_id] >= self._size + MAX_WAITING:
            raise TooMany(f"You have over {MAX_WAITING} {self._what} waiting. Send fewer at once.")
        self._asking[user_id] += 1
        try:
            async with self._places.of(user_id):
                yield
        finally:
            self._asking[user_id] -= 1
            if not self._asking[user_id]:
                del self._asking[user_id]


class FairLock:
    """A lock for threads, at which nobody waits behind more than one thread of another user's."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._users: WeakValueDictionary[str, threading.RLock] = WeakValueDictionary()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._users.setdefault(working_for.get(), threading.RLock()), self._lock:
            yield


class Workers:
    """Threads for blocking work. A thread cannot be stopped, so each user has only so many."""

    def __init__(self, per_user: int = MAX_THREADS_PER_USER) -> None:
        self._places = UserSemaphores(per_user)

    async def run(
        self, user_id: str, function: Callable[[], T], on_start: Callable[[], None] = lambda: None
    ) -> T:
        places = self._places.of(user_id)
        await places.acquire()
        on_start()
        return await in_thread(function, on_exit=places.release)
