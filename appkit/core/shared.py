"""Resources that open for their first user and close after their last."""

import asyncio
from collections.abc import AsyncIterator, Callable, Hashable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")


class _Entry(Generic[V]):
    def __init__(self) -> None:
        self.value: asyncio.Future[V] = asyncio.get_running_loop().create_future()
        self.users = 0
        self.unwanted = asyncio.Event()
        self.timer: asyncio.TimerHandle | None = None
        self.owner: asyncio.Task[None]


class Shared(Generic[K, V]):
    """Each resource has a task of its own that enters and leaves it, as task groups require.

    An unused one stays open for `linger` seconds, or until its event loop ends.
    """

    def __init__(self, opener: Callable[[K], AbstractAsyncContextManager[V]], linger: float = 0):
        self._open = opener
        self._linger = linger
        self._entries: dict[tuple[asyncio.AbstractEventLoop, K], _Entry[V]] = {}

    @asynccontextmanager
    async def use(self, key: K) -> AsyncIterator[V]:
        loop = asyncio.get_running_loop()
        while (entry := self._entries.get((loop, key))) and entry.unwanted.is_set():
            await asyncio.wait([entry.owner])
        if entry is None:
            entry = self._entries[loop, key] = _Entry()
            entry.owner = loop.create_task(self._own(key, entry))
        if entry.timer:
            entry.timer.cancel()
        entry.users += 1
        try:
            yield await asyncio.shield(entry.value)
        finally:
            entry.users -= 1
            if not entry.users and self._linger:
                entry.timer = loop.call_later(self._linger, entry.unwanted.set)
            elif not entry.users:
                entry.unwanted.set()
                if not entry.value.done():
                    entry.owner.cancel()
                await asyncio.wait([entry.owner])

    async def _own(self, key: K, entry: _Entry[V]) -> None:
        try:
            async with self._open(key) as value:
                entry.value.set_result(value)
                await entry.unwanted.wait()
        except Exception as error:
            if entry.value.done():
                raise
            entry.value.set_exception(error)
        finally:
            entry.value.cancel()
            del self._entries[asyncio.get_running_loop(), key]
