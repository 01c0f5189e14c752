"""Runs the user's hooks. One that raises fails closed, and what it saw stays out of the log."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

from appkit.core.hooks import Hooks, overriding
from appkit.core.messages import Outcome
from appkit.core.model import EVENTS_RULE, Finish, ModelEvent, ModelRequest, fault_in
from appkit.core.text import well_formed
from appkit.core.tools import RunContext, ToolContext
from appkit.errors import AppKitError, HookFailed, Refused
from appkit.runtime.failures import report_hook

Asking = Callable[[ModelRequest], AsyncGenerator[ModelEvent, None]]


async def screened(hooks: Sequence[Hooks], ctx: RunContext, text: str, seconds: float) -> str:
    """Pass a user's text through each `on_message` hook."""
    for on_message in overriding(hooks, "on_message"):
        try:
            async with asyncio.timeout(seconds):
                text = await on_message(ctx, text)
            if not isinstance(text, str):
                raise AppKitError(f"on_message must return text, not {type(text).__name__}.")
        except Refused:
            raise
        except Exception as error:
            raise report_hook(error) from None
    return well_formed(text)


async def through_model_hooks(
    hooks: Sequence[Any], ctx: RunContext, ask: Asking, request: ModelRequest
) -> AsyncGenerator[ModelEvent, None]:
    """Call the model inside the `around_model` hooks.

    Every generator that a hook starts is closed, whether or not the hook reads it to the end.
    """

    def start(generator: Callable[..., Any], *before: object, **after: object) -> Any:
        events = generator(*before, **after)
        stack.push_async_callback(events.aclose)
        return events

    def around(hook: Any, call: Asking, request: ModelRequest) -> Any:
        return start(_checked_events, hook, start(hook, ctx, request, call))

    async with AsyncExitStack() as stack:
        call: Asking = partial(start, ask)
        for hook in reversed(hooks):
            call = partial(around, hook, call)
        try:
            async for event in call(request):
                yield event
        except AppKitError:
            raise
        except Exception as error:
            raise report_hook(error) from None


async def _checked_events(hook: Any, events: AsyncIterator[Any]) -> AsyncIterator[ModelEvent]:
    fault: str | None = "it ended without Finish"
    async for event in events:
        if wrong := fault_in(event):
            fault = wrong
            break
        if isinstance(event, Finish):
            fault = None
        yield event
    if fault:
        raise HookFailed(f"A hook failed: {hook.__qualname__} {EVENTS_RULE}, but {fault}.")


def through_tool_hooks(
    hooks: Sequence[Any],
    ctx: ToolContext,
    name: str,
    run: Callable[[dict[str, Any]], Awaitable[str]],
    shown: Callable[[object], str],
) -> Callable[[dict[str, Any]], Awaitable[str]]:
    async def around(hook: Any, call: Any, args: dict[str, Any]) -> str:
        try:
            return shown(_checked_result(await hook(ctx, name, args, call)))
        except AppKitError:
            raise
        except Exception as error:
            raise report_hook(error) from None

    for hook in reversed(hooks):
        run = partial(around, hook, run)
    return run


def _checked_result(value: object) -> object:
    if isinstance(value, Refused):  # returned in place of raised, it would pass for a result
        raise value
    if inspect.iscoroutine(value):
        value.close()
    elif value is not None:
        return value
    raise HookFailed("A hook failed: around_tool must return a result, as `await call(args)` is.")


async def tell_of_ending(
    hooks: Sequence[Hooks], ctx: RunContext, outcome: Outcome, seconds: float
) -> None:
    for on_end in reversed(overriding(hooks, "on_end")):
        try:
            async with asyncio.timeout(seconds):
                await on_end(ctx, outcome)
        except Exception as error:  # the run is over, whatever this does
            report_hook(error)
        except asyncio.CancelledError as error:  # the hook may have awaited a cancelled task
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            report_hook(error)
