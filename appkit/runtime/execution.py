"""Runs a tool's function, for as long as it may take.

A cancelled run gives up a read at once. It waits for a write, until the write's own timeout or the
end of the process.
"""

import asyncio
import inspect
from typing import Any, NamedTuple

from appkit.core.history import OUTCOME_UNKNOWN
from appkit.core.text import result_text
from appkit.core.tools import Tool
from appkit.runtime.scope import Allowance, RunState

CLEANUP_SECONDS = 1  # for a cancelled tool to tell its own service
CANCELLED = "The tool was cancelled before it finished."


class Execution(NamedTuple):
    result: str | BaseException  # what the tool returned or raised, or why it was given up
    is_error: bool
    cancelled: bool  # the run was, meanwhile: record the result, then raise CancelledError


async def execute(
    tool: Tool, arguments: dict[str, Any], run: RunState, allowance: Allowance
) -> Execution:
    task = asyncio.create_task(_invoke(tool, arguments, run))
    cancelled = await _wait_for(task, tool, run, allowance)
    if task.done() and not task.cancelled():
        if (failure := task.exception()) is not None:
            return Execution(failure, True, cancelled)
        return Execution(task.result(), False, cancelled)
    why = OUTCOME_UNKNOWN if tool.mutating else CANCELLED
    if allowance.left <= 0:
        timeout_ms = run.services.limits.tool_call_timeout_ms
        why = f"The tool timed out after {timeout_ms} ms (tool_call_timeout_ms). {why}"
    return Execution(why, True, cancelled)


async def _invoke(tool: Tool, arguments: dict[str, Any], run: RunState) -> str:
    def call_in_thread() -> Any:
        value = tool.function(**arguments)  # a generator does its work as it is read
        return value if inspect.isawaitable(value) else result_text(value)

    try:
        if inspect.iscoroutinefunction(tool.function):
            return result_text(await tool.function(**arguments))
        value = await run.services.workers.run(run.turn.caller.user_id, call_in_thread)
        return value if isinstance(value, str) else result_text(await value)
    except SystemExit as error:  # which would end the server
        raise RuntimeError(f"raised {error!r}") from error


async def _wait_for(
    task: asyncio.Task[str], tool: Tool, run: RunState, allowance: Allowance
) -> bool:
    """Wait until `task` ends or has been given up. True if the run was cancelled meanwhile."""
    cancelled = giving_up = False
    while not task.done():
        try:
            if giving_up:
                task.cancel()
                # A sub-agent may be in the middle of a write, which has its own timeout.
                await asyncio.wait([task], timeout=None if tool.delegates else CLEANUP_SECONDS)
                break
            await asyncio.wait([task], timeout=allowance.left)
            giving_up = allowance.left <= 0
        except asyncio.CancelledError:
            cancelled = True
            giving_up = giving_up or not tool.mutating or run.abandoned
    return cancelled
