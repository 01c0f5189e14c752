"""Finds the work that an eval started and did not await, whose checks would be lost.

Work is a task, a thread or an executor's job. It is an eval's if the project's code starts it in
that eval's context. So what the app, the runner or a library starts for itself is left alone.
"""

import asyncio
import gc
import inspect
import threading
import traceback
import warnings
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial, partialmethod
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from appkit.concurrency.blocking import in_thread
from appkit.errors import ConfigError

T = TypeVar("T")
Pending = Coroutine[Any, Any, T]

CANCEL_SECONDS = 10
THREAD_SECONDS = 1  # for a thread to end that has just been told to, as by `Timer.cancel`
OWNER = "appkit_awaits"  # the attribute by which an exception names the eval that it came from

# Evals run side by side, so this says which of them is running.
_current: ContextVar["Awaits"] = ContextVar("awaits")


class Awaits:
    """One eval's. Make it in the task that runs the eval."""

    def __init__(self, project_code: Path) -> None:
        self.project_code = project_code
        self.work: list[_Work] = []
        self.dropped: list[str] = []  # Python's warnings of coroutines that never started
        self.lost: list[BaseException] = []
        self.raised: set[type[BaseException]] = set()  # by its work, whether lost or not
        self._watched: list[Pending[object]] = []
        _current.set(self)

    def watch(self, pending: Pending[T]) -> Pending[T]:
        self._watched.append(pending)
        return pending

    async def require(self) -> None:
        """Raise unless all that the eval started has ended, or was cancelled."""
        if name := await self._outliving():
            raise ConfigError(f"'{name}' was still running at the eval's end. Wait for it.")
        if any(inspect.getcoroutinestate(p) != inspect.CORO_CLOSED for p in self._watched):
            raise ConfigError("a call of t.send or t.judge has no `await` before it.")
        self._release_work()
        if self.dropped:
            raise ConfigError(f"{self.dropped[0]}. Put `await` before the call.")

    def close(self) -> list[BaseException]:
        """Return the exceptions of the eval's work that nobody retrieved."""
        for pending in self._watched:
            if inspect.getcoroutinestate(pending) == inspect.CORO_CREATED:
                pending.close()  # or Python would blame a later eval for it
        self._release_work()
        return self.lost

    def _running(self) -> list["_Work"]:
        return [work for work in self.work if not (work.future.done() or work.is_daemon)]

    async def _outliving(self) -> str | None:
        if threads := [work.future for work in self._running() if isinstance(work.future, _Thread)]:
            await in_thread(wait, threads, THREAD_SECONDS)
        running = self._running()
        # A cancellation takes some turns of the loop to reach the work that it was waiting for.
        stopping = [w.future for w in running if isinstance(w.future, _Task) and w.is_cancelled]
        if stopping:
            await asyncio.wait(stopping, timeout=CANCEL_SECONDS)
        await asyncio.sleep(0)
        return next((work.name for work in running if not work.is_cancelled), None)

    def _release_work(self) -> None:
        """Let go of the work, as Python reports what was dropped only when it is collected."""
        self.lost += [error for work in self.work if not work.is_read and (error := work.error())]
        raised = {type(error) for work in self.work if (error := work.error())}
        self.raised |= raised
        while self.work:
            self.work.pop().release()
        if raised:  # `gather` and its like pass an exception on to a future of their own
            gc.collect()


class _Task(asyncio.Task[T]):
    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            yield from super().__await__()
        return self.result()  # a plain task's `await` does not call this


class _Thread(Future[None]):
    """How a thread has ended."""


class _Work:
    """Notes whether a future's outcome was read, for which Python has no public attribute."""

    def __init__(
        self, owner: Awaits, what: object, future: _Task[Any] | Future[Any], is_daemon: bool = False
    ) -> None:
        self.name = str(getattr(what, "__qualname__", what))
        self.future = future
        self.is_daemon = is_daemon
        self.is_read = False
        self._owner = owner
        self._is_abandoned = False
        self._exception = future.exception
        self._wrappers: dict[str, Any] = {"result": self._read, "exception": self._read}
        if isinstance(future, Future):
            self._wrappers["cancel"] = self._abandon
        for name, wrapper in self._wrappers.items():
            setattr(future, name, partial(wrapper, getattr(future, name)))
        owner.work.append(self)

    @property
    def is_cancelled(self) -> bool:
        return (
            self.future.cancelling() > 0 if isinstance(self.future, _Task) else self._is_abandoned
        )

    def error(self) -> BaseException | None:
        if not self.future.done() or self.future.cancelled() or self._is_abandoned:
            return None
        return self._exception()

    def release(self) -> None:
        """Unwrap the future, which is otherwise held in a cycle."""
        while self._wrappers:
            delattr(self.future, self._wrappers.popitem()[0])

    def _read(self, method: Callable[..., T], *args: Any, **more: Any) -> T:
        try:
            return method(*args, **more)
        finally:
            self.is_read = self.future.done()
            if (error := self.error()) is not None:
                vars(error)[OWNER] = self._owner

    def _abandon(self, cancel: Callable[[], bool]) -> bool:
        """A job that has begun cannot be stopped, and its future keeps no trace of the attempt."""
        self._is_abandoned |= not self.future.done()
        return cancel()


@contextmanager
def noticing_work() -> Iterator[None]:
    """Within this block, each eval's `Awaits` hears of the work that it starts or drops."""
    loop = asyncio.get_running_loop()
    with ExitStack() as undo:

        def wrap(kind: type, name: str, wrapper: Callable[..., object]) -> None:
            undo.callback(setattr, kind, name, method := getattr(kind, name))
            setattr(kind, name, partialmethod(wrapper, method))

        # Python has no hook for the start of a thread or a job.
        wrap(threading.Thread, "start", _start_thread)
        wrap(ThreadPoolExecutor, "submit", _submit)
        wrap(ProcessPoolExecutor, "submit", _submit)
        undo.callback(loop.set_task_factory, loop.get_task_factory())
        loop.set_task_factory(_create_task)
        undo.callback(loop.set_exception_handler, loop.get_exception_handler())
        loop.set_exception_handler(_handle_exception)
        undo.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("always", "coroutine .* was never awaited", RuntimeWarning)
        warnings.showwarning = partial(_show_warning, warnings.showwarning)
        yield


def _starter() -> Awaits | None:
    """Return the eval that is starting work, if it is its own code that does so."""
    if awaits := _current.get(None):
        # The first two frames are this function and the wrapper that asks.
        for frame, _ in islice(traceback.walk_stack(inspect.currentframe()), 2, None):
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            if package not in ("asyncio", "concurrent", "functools"):
                is_own = Path(frame.f_code.co_filename).is_relative_to(awaits.project_code)
                return awaits if is_own else None
    return None


def _create_task(loop: asyncio.AbstractEventLoop, coro: Any, **options: Any) -> asyncio.Task[Any]:
    if not (awaits := _starter()):
        return asyncio.Task(coro, loop=loop, **options)
    task: _Task[Any] = _Task(coro, loop=loop, **options)
    _Work(awaits, coro, task)
    return task


def _submit(
    pool: Executor, submit: Callable[..., Future[T]], job: object, /, *args: Any, **more: Any
) -> Future[T]:
    future = submit(pool, job, *args, **more)
    if awaits := _starter():
        _Work(awaits, job, future)
    return future


def _start_thread(thread: threading.Thread, start: Callable[[threading.Thread], None]) -> None:
    if not (awaits := _starter()):
        return start(thread)
    run, outcome = thread.run, _Thread()

    def report() -> None:
        _current.set(awaits)
        try:
            outcome.set_result(run())
        except BaseException as error:
            outcome.set_exception(error)
            raise

    vars(thread)["run"] = report
    start(thread)
    _Work(awaits, thread.name, outcome, thread.daemon)
    return None


def _handle_exception(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    if awaits := getattr(context.get("exception"), OWNER, None):
        awaits.lost.append(context["exception"])
    else:
        loop.default_exception_handler(context)


def _show_warning(show: Callable[..., None], message: object, *details: Any, **more: Any) -> None:
    if (awaits := _current.get(None)) and str(message).endswith("was never awaited"):
        awaits.dropped.append(str(message))
    else:
        show(message, *details, **more)
