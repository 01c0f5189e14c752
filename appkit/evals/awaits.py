"""Finds the work that an eval started and did not await, whose checks would be lost."""

import asyncio
import inspect
import warnings
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from appkit.errors import ConfigError

T = TypeVar("T")
Pending = Coroutine[Any, Any, T]

# Evals run side by side, so this says which of them dropped a coroutine.
_dropped: ContextVar[list[str]] = ContextVar("dropped")


@contextmanager
def noticing_dropped_coroutines() -> Iterator[None]:
    """Pass Python's warning of a coroutine that was never awaited to the eval that caused it."""
    show = warnings.showwarning

    def notice(message: Warning | str, *details: Any, **more: Any) -> None:
        dropped = _dropped.get(None)
        if dropped is not None and str(message).endswith("was never awaited"):
            dropped.append(str(message))
        else:
            show(message, *details, **more)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", "coroutine .* was never awaited", RuntimeWarning)
        warnings.showwarning = notice
        yield


class Awaits:
    """One eval's. Make it in the task that runs the eval."""

    def __init__(self) -> None:
        self._watched: list[Pending[object]] = []
        self._dropped: list[str] = []
        _dropped.set(self._dropped)

    def watch(self, pending: Pending[T]) -> Pending[T]:
        self._watched.append(pending)
        return pending

    def require(self, t: object) -> None:
        """Raise unless everything was awaited."""
        if running := _tasks_with(t):
            name = getattr(running[0].get_coro(), "__qualname__", "")
            raise ConfigError(f"'{name}' was still running at the eval's end. Put `await` on it.")
        if any(inspect.getcoroutinestate(p) != inspect.CORO_CLOSED for p in self._watched):
            raise ConfigError("a call of t.send or t.judge has no `await` before it.")
        if self._dropped:
            raise ConfigError(f"{self._dropped[0]}. Put `await` before the call.")

    def close(self) -> None:
        """Close what never started, or Python would blame a later eval for it."""
        for pending in self._watched:
            if inspect.getcoroutinestate(pending) == inspect.CORO_CREATED:
                pending.close()


def _tasks_with(t: object) -> list[asyncio.Task[Any]]:
    """Find the other tasks that were given `t`. The rest belong to other evals, or to the app."""
    return [
        task
        for task in asyncio.all_tasks() - {asyncio.current_task()}
        if not task.cancelling()
        and (frame := getattr(task.get_coro(), "cr_frame", None))
        and any(value is t for value in frame.f_locals.values())
    ]
