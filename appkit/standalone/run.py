"""Runs an agent with no app and no server: in a script, a job or a notebook."""

import asyncio
import atexit
import os
import threading
from collections.abc import AsyncGenerator, Coroutine, Mapping, Sequence
from functools import cache
from typing import Any, TypeVar, Unpack

from appkit.core import events
from appkit.core.definition import AgentDefinition
from appkit.core.files import Given
from appkit.errors import AppKitError, ConfigError
from appkit.logs import log
from appkit.standalone.runner import Messages, Question, RunnerOptions, RunResult, prepared

T = TypeVar("T")

_THREAD_NAME = "appkit-runs"


class RunOptions(RunnerOptions, total=False):
    inputs: Mapping[str, Any]
    files: Sequence[Given]


class RunFailed(AppKitError):
    """The run failed. `result` has what it had done until then."""

    def __init__(self, message: str, result: RunResult[None]) -> None:
        super().__init__(message)
        self.result = result

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.result)


async def run_agent(
    agent: AgentDefinition[T], messages: Messages, **options: Unpack[RunOptions]
) -> RunResult[T]:
    """Run an agent to its end, as the app and with no approval gate. For trusted prompts only.

    Inside a tool it acts as the user of that tool's run instead, and passes that run's gate.
    """
    question = _question(messages, options)
    async with prepared(agent, options) as runner, runner.start(question) as run:
        await run.ended()
    return _unless_failed(agent, run.result())


async def stream_agent(
    agent: AgentDefinition[Any], messages: Messages, **options: Unpack[RunOptions]
) -> AsyncGenerator[events.Event, None]:
    """`run_agent`, event by event. Closing it early cancels the run."""
    question, read = _question(messages, options), 0
    async with prepared(agent, options) as runner, runner.start(question) as run:
        while more := await run.stream.journal.read(read):
            read += len(more)
            for event in more:
                yield event
    _unless_failed(agent, run.result())


def run_agent_sync(
    agent: AgentDefinition[T], messages: Messages, **options: Unpack[RunOptions]
) -> RunResult[T]:
    """`run_agent` for code that cannot await. It also works where a loop is already running."""
    return run_blocking(run_agent(agent, messages, **options))


def _question(messages: Messages, options: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := options.keys() - RunOptions.__optional_keys__:
        raise TypeError(f"run_agent() got an unexpected keyword argument '{unknown.pop()}'")
    return {"messages": messages} | {k: options[k] for k in Question.__optional_keys__ & {*options}}


def _unless_failed(agent: AgentDefinition[T], result: RunResult[Any]) -> RunResult[T]:
    for notice in result.notices:
        log.warning(notice)
    if result.error:
        raise RunFailed(result.error, result)
    if agent.output is not None and result.status != "completed":  # its type promises a value
        raise RunFailed(f"The run ended before it had an answer ({result.reason}).", result)
    return result


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Run `work` for code that cannot await, whether or not a loop of its own is running.

    It runs on a loop in another thread, with the caller's context. Ctrl-C cancels it.
    """
    if threading.current_thread().name == _THREAD_NAME:  # it would wait for itself
        work.close()
        raise ConfigError(
            "Inside an `async def` tool, write `await run_agent(...)` or `await run_batch(...)`."
        )
    future = asyncio.run_coroutine_threadsafe(work, _background_loop(os.getpid()))
    try:
        return future.result()
    finally:
        future.cancel()


@cache
def _background_loop(process: int) -> asyncio.AbstractEventLoop:
    """One loop for all synchronous calls, so that they share connections. A fork gets its own."""
    runner = asyncio.Runner(loop_factory=asyncio.new_event_loop)
    loop = runner.get_loop()
    thread = threading.Thread(target=loop.run_forever, name=_THREAD_NAME, daemon=True)
    thread.start()

    @atexit.register
    def close() -> None:
        if os.getpid() == process:
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            runner.close()

    return loop
