"""What a tool's function asks for: its parameters, with their type hints resolved."""

import inspect
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from types import FrameType, SimpleNamespace
from typing import Annotated, Any, get_origin, get_type_hints

RECEIVERS = ("self", "cls")


def receiver_of(function: Callable[..., Any]) -> str | None:
    """`self` or `cls`, if `function` is a method that is not yet bound."""
    first = next(iter(inspect.signature(function).parameters), None)
    return first if first in RECEIVERS else None


def without_partial(function: Callable[..., Any]) -> Callable[..., Any]:
    return function.func if isinstance(function, partial) else function


def name_for_pickle(function: Callable[..., Any]) -> None:
    """Fix the function's qualified name, which `@tool` has rebound to the tool itself."""
    function = without_partial(function)
    module = sys.modules.get(getattr(function, "__module__", ""))
    for attribute in (".function", ".function.func"):  # the second, of a class method
        with suppress(AttributeError):
            if attrgetter(name := function.__qualname__ + attribute)(module) is function:
                function.__qualname__ = name


def parameters_of(
    function: Callable[..., Any], context: type
) -> tuple[list[inspect.Parameter], str | None]:
    """The parameters that the model fills, and the name of the one that takes a `context`."""
    bound = getattr(function, "keywords", ())  # a partial's, which may be secrets
    hidden = {receiver_of(function), *bound}
    shown = [p for p in inspect.signature(function).parameters.values() if p.name not in hidden]
    # Resolve only these hints. The return type is often imported for the type checker only.
    written = {p.name: p.annotation for p in shown if p.annotation is not p.empty}
    names = {context.__name__: context} | _names_in_sight(without_partial(function))
    hints = get_type_hints(SimpleNamespace(__annotations__=written), names, {}, include_extras=True)

    def takes_context(name: str) -> bool:
        hint = hints.get(name, context if name == "ctx" else Any)
        hint = hint.__origin__ if get_origin(hint) is Annotated else hint
        return hint in (context, context | None)

    taker = next((p.name for p in shown if takes_context(p.name)), None)
    return [p.replace(annotation=hints.get(p.name, Any)) for p in shown if p.name != taker], taker


def _names_in_sight(function: Callable[..., Any]) -> dict[str, Any]:
    """Collect the names that a string hint may use: the module's and enclosing scopes'."""
    source = inspect.unwrap(function)
    source = source if inspect.isroutine(source) else type(source).__call__
    module = getattr(source, "__globals__", {})
    enclosing: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe()
    while frame:
        scope = f"{frame.f_code.co_qualname}."
        if frame.f_globals is module and source.__qualname__.startswith(scope):
            # Only what can be a type, or else a method named `list` would hide the built-in.
            types = {n: v for n, v in frame.f_locals.items() if not hasattr(type(v), "__get__")}
            enclosing = types | enclosing
        frame = frame.f_back
    return module | enclosing


def takes(function: Callable[..., Any], parameters: Sequence[str]) -> bool:
    """Whether a user's function can be called with one positional argument for each name."""
    try:
        inspect.signature(function).bind(*parameters)
    except TypeError:
        return False
    except ValueError:  # some built-in functions have no signature
        pass
    return True
