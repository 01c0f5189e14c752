"""Keeps work on large values from crowding the event loop.

A short turn needs some twenty rounds of the loop, and waits for all else that each round holds. So
even small pieces of heavy work delay it badly, if every round has a few. Threads are no way out,
since encoding or copying a large value holds the GIL.
"""

import asyncio
from time import perf_counter
from weakref import WeakValueDictionary

LARGE_BYTES = 200_000  # work on less takes under a millisecond, and need not give way
MAX_REST_SECONDS = 0.05

_turns: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()


async def give_way() -> None:
    """Wait for a turn at heavy work. It lasts until the caller next waits for something.

    Callers go one at a time. After each, the loop is left to light work for twice as long.
    """
    loop = asyncio.get_running_loop()
    turn = _turns.setdefault(loop, asyncio.Lock())
    await asyncio.sleep(0)  # to part the coming work from any that the caller has just done
    await turn.acquire()
    started = perf_counter()

    def rest() -> None:
        loop.call_later(min(2 * (perf_counter() - started), MAX_REST_SECONDS), turn.release)

    loop.call_soon(rest)
