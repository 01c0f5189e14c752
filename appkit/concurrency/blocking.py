"""Blocking calls, off the event loop."""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


async def in_thread(
    function: Callable[..., T], *args: Any, on_exit: Callable[[], None] | None = None
) -> T:
    """Like `asyncio.to_thread`, but a call that hangs holds up no pool and no shutdown.

    `on_exit` runs on the loop when the thread ends, even if the caller has stopped waiting.
    """
    loop = asyncio.get_running_loop()
    result: asyncio.Future[T] = loop.create_future()

    def deliver(setter: Callable[[Any], None], value: object) -> None:
        if on_exit:
            on_exit()
        if not result.done():
            setter(value)

    def work() -> None:
        outcome: tuple[Callable[[Any], None], object]
        try:
            outcome = result.set_result, function(*args)
        except (StopIteration, SystemExit) as error:  # a future can carry neither
            outcome = result.set_exception, RuntimeError(f"raised {error!r}")
        except BaseException as error:
            outcome = result.set_exception, error
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(deliver, *outcome)

    try:
        threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True).start()
    except RuntimeError as error:  # the system has no thread to spare
        deliver(result.set_exception, error)
    return await result
