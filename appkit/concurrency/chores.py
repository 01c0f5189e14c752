"""Background work that costs nothing until there is some to do."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from time import monotonic
from typing import Self

from appkit.errors import Unavailable
from appkit.logs import log

RETRY_SECONDS = 0.5


class Chore:
    """Runs `work` in the background whenever it is due.

    `work` returns the seconds until its next run, or None to sleep until `within` is called.
    """

    def __init__(self, work: Callable[[], Awaitable[float | None]]) -> None:
        self._work = work
        self._due = asyncio.Event()
        self._due_at = math.inf
        self._timer: asyncio.TimerHandle | None = None

    async def __aenter__(self) -> Self:
        self._task = asyncio.create_task(self._repeat())
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._due_at = -math.inf
        if self._timer:
            self._timer.cancel()
        self._task.cancel()
        with suppress(asyncio.CancelledError):
            await self._task

    def within(self, seconds: float) -> None:
        """Make the work run within this many seconds."""
        if (at := monotonic() + seconds) < self._due_at:
            if self._timer:
                self._timer.cancel()
            self._due_at = at
            self._timer = asyncio.get_running_loop().call_later(seconds, self._due.set)

    async def _repeat(self) -> None:
        while True:
            await self._due.wait()
            self._due.clear()
            self._due_at = math.inf
            pause: float | None = RETRY_SECONDS
            try:
                pause = await self._work()
            except Unavailable:
                pass  # the database has logged its outage
            except Exception as error:
                log.error("background work failed", exc_info=error)
            if pause is not None:
                self.within(pause)
