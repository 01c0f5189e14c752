"""Your own code around a run's messages, model calls and tool calls."""

import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from difflib import get_close_matches
from typing import Any

from appkit.core.arguments.signature import takes
from appkit.core.messages import Outcome
from appkit.core.model import ModelEvent, ModelRequest
from appkit.core.tools import RunContext, ToolContext
from appkit.errors import ConfigError, available

ModelCall = Callable[[ModelRequest], AsyncIterator[ModelEvent]]
ToolCaller = Callable[[dict[str, Any]], Awaitable[str]]

_METHODS = "on_message", "around_model", "around_tool", "on_end"
_NAMED_LIKE_A_HOOK = re.compile(r"(on|around|before|after)[_A-Z]")


class Hooks:
    """Override any of these, and raise `Refused` to refuse. One that you leave costs nothing."""

    # `around_tool` sees only the sample of a long table, so the other rows cannot be downloaded.
    # Set this to False in a hook that never needs to keep rows from the user.
    screens_rows = True

    async def on_message(self, ctx: RunContext, text: str) -> str:
        """Return the text to store, trace and send in place of the user's."""
        return text

    async def around_model(
        self, ctx: RunContext, request: ModelRequest, call: ModelCall
    ) -> AsyncIterator[ModelEvent]:
        async for event in call(request):
            yield event

    async def around_tool(
        self, ctx: ToolContext, name: str, args: dict[str, Any], call: ToolCaller
    ) -> object:
        """Wrap a tool call. `call` runs the tool, and returns the text for the model."""
        return await call(args)

    async def on_end(self, ctx: RunContext, outcome: Outcome) -> None:
        """The run has ended, and its answer is stored.

        After a crash it may be called again for the same run, with the same `outcome.id`.
        """


def overriding(hooks: Iterable[Hooks], method: str) -> list[Any]:
    """List the hooks' implementations of `method`, outermost first, skipping the default."""
    once = {id(each): each for each in hooks}.values()
    return [getattr(h, method) for h in once if getattr(type(h), method) is not vars(Hooks)[method]]


def screen_rows(hooks: Iterable[Hooks]) -> bool:
    """Whether any of them must see a table's rows before the user does."""
    return bool(overriding((each for each in hooks if each.screens_rows), "around_tool"))


def check_hooks(hooks: object) -> None:
    if not isinstance(hooks, Sequence) or not all(isinstance(each, Hooks) for each in hooks):
        raise ConfigError("hooks takes a list of instances of Hooks, such as [Redact()]")
    for each in hooks:
        _refuse_unknown_methods(type(each))
        for method in _METHODS:
            _check_method(each, method)


def _refuse_unknown_methods(kind: type) -> None:
    """Refuse a misspelt hook, which would never run and so would stop nothing."""
    for name in dir(kind):
        if name in _METHODS or name.startswith("_") or not callable(getattr(kind, name)):
            continue
        if _NAMED_LIKE_A_HOOK.match(name) or get_close_matches(name, _METHODS, cutoff=0.85):
            raise ConfigError(
                f"{kind.__name__}.{name} is no hook, so it would never run. {available(_METHODS)} "
                "If it is a helper, start its name with _."
            )


def _check_method(hooks: Hooks, name: str) -> None:
    method, yields = getattr(hooks, name), name == "around_model"
    _, *parameters = inspect.signature(getattr(Hooks, name)).parameters
    is_async = inspect.isasyncgenfunction if yields else inspect.iscoroutinefunction
    if not ((is_async(method) or is_async(inspect.unwrap(method))) and takes(method, parameters)):
        raise ConfigError(
            f"{type(hooks).__name__}.{name} must be `async def {name}(self, "
            f"{', '.join(parameters)})`, and must {'' if yields else 'not '}use `yield`."
        )
