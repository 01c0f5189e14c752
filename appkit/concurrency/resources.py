"""Resources that open for their first user and close after their last."""

import asyncio
import contextvars
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

ROOM_SECONDS = 30  # how long a new resource waits for one of the others to fall idle


class Full(Exception):
    """As many resources are open as may be, and each is in use."""


class _Entry(Generic[V]):
    def __init__(self, linger: float) -> None:
        self.value: asyncio.Future[V] = asyncio.get_running_loop().create_future()
        self.users = 0
        self.linger = linger
        self.unwanted = asyncio.Event()
        self.timer: asyncio.TimerHandle | None = None
        self.owner: asyncio.Task[None]

    def stay(self) -> None:
        if self.timer:
            self.timer.cancel()

    def close(self) -> None:
        self.stay()
        self.unwanted.set()
        if not self.value.done():
            self.owner.cancel()


class Shared(Generic[K, V]):
    """A pool of resources by key, each shared by all who `use` that key.

    Each resource is entered and left by a task of its own, as task groups require. An unused one
    stays open for `linger` seconds, or until its event loop ends. At the `limit`, which suits one
    event loop only, the resource that has been unused longest makes room for a new one.
    """

    def __init__(
        self,
        opener: Callable[..., AbstractAsyncContextManager[V]],
        linger: float = 0,
        limit: int | None = None,
    ) -> None:
        self._open = opener
        self._linger = linger
        self._limit = limit
        self._entries: dict[tuple[asyncio.AbstractEventLoop, K], _Entry[V]] = {}  # by last use
        self._owners: set[asyncio.Task[None]] = set()  # also of those that have been retired
        self._fell_idle = asyncio.Event()

    @asynccontextmanager
    async def use(self, key: K, *details: object) -> AsyncIterator[V]:
        """Borrow a resource.

        If it is not open yet, the opener is called with `key` and `details`.
        """
        entry = await self._entry(key, details)
        entry.stay()
        entry.users += 1
        try:
            yield await asyncio.shield(entry.value)
        finally:
            entry.users -= 1
            if not entry.users:
                await self._leave(entry)

    def peek(self, key: K) -> V | None:
        """The resource, if it is open."""
        entry = self._entries.get((asyncio.get_running_loop(), key))
        is_open = entry and entry.value.done() and not entry.unwanted.is_set()
        return entry.value.result() if entry and is_open else None

    def retire(self, key: K, value: V) -> None:
        """Give later users a new resource, and close `value` once its current users are done."""
        if self.peek(key) is value:
            self._entries.pop((asyncio.get_running_loop(), key)).linger = 0

    async def aclose(self) -> None:
        for entry in self._entries.values():
            entry.close()
        if self._owners:
            await asyncio.wait(self._owners)

    async def _entry(self, key: K, details: tuple[object, ...]) -> _Entry[V]:
        loop = asyncio.get_running_loop()
        patience = loop.time() + ROOM_SECONDS
        while True:
            entry = self._entries.get((loop, key))
            if entry and entry.unwanted.is_set():
                await asyncio.wait([entry.owner])
            elif entry:
                self._entries[loop, key] = self._entries.pop((loop, key))
                return entry
            elif self._limit and len(self._entries) >= self._limit:
                await self._make_room(patience)
            else:
                self._entries[loop, key] = self._start(key, self._open(key, *details))

    def _start(self, key: K, resource: AbstractAsyncContextManager[V]) -> _Entry[V]:
        loop = asyncio.get_running_loop()
        entry = _Entry[V](self._linger)

        def forget() -> None:
            entry.value.cancel()
            if self._entries.get((loop, key)) is entry:
                del self._entries[loop, key]

        async def own() -> None:
            try:
                async with resource as value:
                    entry.value.set_result(value)
                    await entry.unwanted.wait()
            except Exception as error:
                if entry.value.done():
                    raise
                entry.value.set_exception(error)
            finally:
                entry.unwanted.set()

        # It outlives its first user, so it must not keep that user's context variables.
        entry.owner = loop.create_task(own(), context=contextvars.Context())
        entry.owner.add_done_callback(lambda _: forget())
        entry.owner.add_done_callback(self._owners.discard)
        self._owners.add(entry.owner)
        return entry

    async def _leave(self, entry: _Entry[V]) -> None:
        self._fell_idle.set()
        if entry.linger and entry.value.done() and not entry.unwanted.is_set():
            entry.timer = asyncio.get_running_loop().call_later(entry.linger, entry.close)
        else:
            entry.close()
            await asyncio.wait([entry.owner])

    async def _make_room(self, patience: float) -> None:
        if idle := next((slot for slot, entry in self._entries.items() if not entry.users), None):
            return self._entries.pop(idle).close()
        self._fell_idle.clear()
        try:
            async with asyncio.timeout_at(patience):
                await self._fell_idle.wait()
        except TimeoutError:
            raise Full from None
