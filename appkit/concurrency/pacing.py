"""Keeps heavy work from crowding the event loop, and one user's from crowding another's.

A short turn needs some twenty rounds of the loop, and waits for all else that each round holds. So
even small pieces of heavy work delay it badly, if every round has a few. There are three remedies:

- `give_way`, before a few milliseconds of work in C, such as encoding or copying a large value.
- `off_loop`, for Python code that takes long. It lets go of the GIL, so a thread helps.
- `children.in_child`, for a long call into C, which would hold the GIL in any thread.
"""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sized
from contextlib import asynccontextmanager
from functools import cache
from time import perf_counter, thread_time
from typing import TypeVar
from weakref import WeakValueDictionary

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.shares import UserSemaphores, working_for

T = TypeVar("T")

QUICK_CHARS = 2000  # of JSON, whose values Python goes through in a few milliseconds at most
MANY_MESSAGES = 1000  # which take 3 to 5 ms to encode, to shorten or to repair
LARGE_BYTES = 200_000  # work on less takes under a millisecond, and need not give way
# Work on a whole thread or a whole commit gives way only above this size. An ordinary long thread
# is over `LARGE_BYTES`, and its turns should not have to queue.
HUGE_BYTES = 1 << 20

REST_FACTOR, MAX_REST_SECONDS = 3, 0.05
BURST_SECONDS = 0.002  # of small pieces of work, which the loop takes with no rest
STAGGER_SECONDS = 0.003
BACK_OFF_SECONDS = 0.25
STUCK_SECONDS = 10

_turns: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()
_in_line, _threads, _starting = UserSemaphores(1), UserSemaphores(1), UserSemaphores(1)
_rested_at = 0.0  # when the loop will have made up for its small pieces of work


def rest_for(seconds: float) -> float:
    """How long light work has the loop after so much heavy work."""
    return min(REST_FACTOR * seconds, MAX_REST_SECONDS)


async def give_way() -> None:
    """Wait for a turn at heavy work. It lasts until the caller next waits for something.

    Callers go one at a time, and a user has one place in the line. After each turn, the loop is
    left to light work for a while.
    """
    loop = asyncio.get_running_loop()
    turn = _turns.setdefault(loop, asyncio.Lock())
    await asyncio.sleep(0)  # to part the coming work from any that the caller has just done
    async with _in_line.of(working_for.get()):
        await turn.acquire()
    started = perf_counter()

    def rest() -> None:
        loop.call_later(rest_for(perf_counter() - started), turn.release)

    loop.call_soon(rest)


@asynccontextmanager
async def apart(size: int) -> AsyncIterator[None]:
    """If `size` is large, part a block from the heavy work that comes before and after it."""
    if size > LARGE_BYTES:
        await give_way()
    yield
    if size > LARGE_BYTES:
        await give_way()


async def stagger() -> None:
    """Let a user's many tasks start a moment apart, or their work would all come at once."""
    async with _starting.of(working_for.get()):
        await asyncio.sleep(STAGGER_SECONDS)


async def at_once_unless_crowded(function: Callable[..., T], *arguments: object) -> T:
    """Call code that takes a few milliseconds at most, but of which a burst may bring hundreds.

    It gives way only while such calls would take over a third of the loop's time.
    """
    global _rested_at
    if _rested_at > perf_counter() + rest_for(BURST_SECONDS):
        await give_way()
    started = perf_counter()
    try:
        return function(*arguments)
    finally:
        _rested_at = max(_rested_at, started) + rest_for(perf_counter() - started)


async def off_loop(function: Callable[..., T], *arguments: object) -> T:
    """Call Python code that takes long.

    A busy thread still slows the loop. So each user has one, which rests after each call. It cannot
    be stopped, and so keeps its turn if the caller is cancelled, unless it seems to be stuck.
    """
    loop, turn, spent = asyncio.get_running_loop(), _threads.of(working_for.get()), 0.0

    def timed() -> T:
        nonlocal spent
        try:
            return function(*arguments)
        finally:
            spent = thread_time()  # all of it, since the thread is new

    @cache  # so that it acts only once
    def pass_on() -> None:
        loop.call_later(rest_for(spent), turn.release)

    await turn.acquire()
    try:
        return await in_thread(timed, on_exit=pass_on)
    except asyncio.CancelledError:
        loop.call_later(STUCK_SECONDS, pass_on)
        raise


async def off_loop_if_long(chars: int, function: Callable[..., T], *arguments: object) -> T:
    """Call Python code that goes through `chars` characters of JSON, value by value."""
    if chars < QUICK_CHARS:
        return function(*arguments)
    async with apart(chars):
        return await off_loop(function, *arguments)


async def off_loop_if_many(
    messages: Sized, function: Callable[..., T], *arguments: object, passes: int = 1
) -> T:
    """Call Python code that goes through a thread's `messages` one by one, `passes` times."""
    if passes * len(messages) <= MANY_MESSAGES:
        return function(*arguments)
    return await off_loop(function, *arguments)


async def rest_after(work: Awaitable[T]) -> T:
    """Wait for heavy work that is done off the loop, and then as long again.

    Those whom it has held up can then finish before the caller's next piece.
    """
    started = perf_counter()
    result = await work
    await asyncio.sleep(min(perf_counter() - started, MAX_REST_SECONDS))
    return result


class Lane:
    """Lets one piece of work at a time load something that others need too, such as a database.

    While more is waiting, each piece is followed by a rest as long as itself. So a crowd leaves
    half of the time to others, and work that comes alone is not slowed. Two slow pieces in a row
    mean that the other side has work of its own, such as a checkpoint. Then the rest is long.
    """

    def __init__(self) -> None:
        self._lock, self._waiting = asyncio.Lock(), 0
        self._recent = deque[float](maxlen=100)  # how long each piece took

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        self._waiting += 1
        try:
            await self._lock.acquire()
        finally:
            self._waiting -= 1
        started = perf_counter()
        try:
            yield
        finally:
            self._recent.append(perf_counter() - started)
            if self._waiting:
                asyncio.get_running_loop().call_later(self._rest(), self._lock.release)
            else:
                self._lock.release()

    def _rest(self) -> float:
        recent = [*self._recent]
        if min(recent[-2:]) > 2 * sum(recent) / len(recent):
            return BACK_OFF_SECONDS
        return min(recent[-1], MAX_REST_SECONDS)
