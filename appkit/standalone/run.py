"""Runs an agent with no app and no server: in a script, a job or a notebook."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from typing import Any, TypeVar, Unpack

from appkit.core import events
from appkit.core.definition import AgentDefinition
from appkit.core.files import Given
from appkit.errors import AppKitError
from appkit.logs import log
from appkit.standalone import background
from appkit.standalone.question import Messages, Question
from appkit.standalone.runner import RunnerOptions, RunResult, prepared

T = TypeVar("T")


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
    return background.wait_for(run_agent(agent, messages, **options))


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
