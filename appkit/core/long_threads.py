"""Work that goes through all of a thread's messages, of which there may be ten thousand."""

from collections.abc import Callable, Sized
from typing import TypeVar

from appkit.concurrency.pacing import off_loop

T = TypeVar("T")

MANY_MESSAGES = 2000  # which take 5 to 10 ms to encode, to shorten or to repair
_EVERYONE = ""  # an adapter does not know whose request it has, so long threads share one queue


async def off_loop_if_many(
    messages: Sized, function: Callable[..., T], *arguments: object, passes: int = 1
) -> T:
    """Call Python code that goes through `messages` one by one, `passes` times."""
    if passes * len(messages) < MANY_MESSAGES:
        return function(*arguments)
    return await off_loop(_EVERYONE, function, *arguments)
