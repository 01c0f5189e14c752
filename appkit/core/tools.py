"""The one tool type. Functions, plugins, MCP servers, skills and sub-agents all resolve to it."""

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property, partial, wraps
from typing import Any, Literal, Self, TypedDict, Unpack, get_args, overload

import docstring_parser

from appkit.core.arguments.parsing import Arguments, from_parameters, from_schema, from_type
from appkit.core.arguments.shape import Shape
from appkit.core.arguments.signature import (
    name_for_pickle,
    parameters_of,
    receiver_of,
    takes,
    without_partial,
)
from appkit.core.caller import Caller, WorkspaceApi
from appkit.core.files import File, Recipe
from appkit.core.messages import Message
from appkit.core.principals import principals
from appkit.core.results.conversion import file_of
from appkit.core.results.spreadsheet import Batches
from appkit.core.text import collect
from appkit.errors import ConfigError, available

BY_OTHERS_MS = 7 * 24 * 3600 * 1000

Effect = Literal["read", "write", "update", "destructive"]
Screen = Callable[[str], Awaitable[str]]  # passes a text through the `on_message` hooks


@dataclass(frozen=True, kw_only=True)
class Approval:
    """A tool's own rule for approval."""

    when: Callable[[dict[str, Any]], bool] | None = None  # by default, always
    by: Sequence[str] | None = None  # who decides; if given, never the requester
    editable: bool = False  # whether the approver may change the arguments
    timeout_ms: int | None = None  # by default the app's, or a week with `by`

    def __post_init__(self) -> None:
        if self.when is not None and not takes(self.when, ["args"]):
            raise ConfigError(
                "Approval.when must be a function of the call's arguments, which it gets as one "
                'dict: lambda args: args["euros"] > 100'
            )
        if inspect.iscoroutinefunction(self.when):
            raise ConfigError("Approval.when must be a plain function, not an `async def`")
        if self.by is not None:
            object.__setattr__(self, "by", principals("Approval.by", self.by))
            if not self.by:
                raise ConfigError("Approval.by names nobody. Leave it out to ask the requester.")
        if not isinstance(self.editable, bool):
            raise ConfigError("Approval.editable must be True or False")
        timeout = self.timeout_ms
        if timeout is not None and (type(timeout) is not int or not 1000 <= timeout < 1 << 40):
            raise ConfigError("Approval.timeout_ms must be a number of milliseconds, from 1000")


def check_approval(approval: object) -> None:
    if not isinstance(approval, Approval | None):
        raise ConfigError("approval must be Approval(...)")


@dataclass(frozen=True, slots=True)
class RunContext:
    """What a hook can know about its run."""

    caller: Caller
    agent: str
    thread_id: str
    workspace: WorkspaceApi  # acts as the user
    inputs: Mapping[str, Any] = field(default_factory=dict, kw_only=True)  # the caller's: untrusted

    @property
    def user_id(self) -> str:
        return self.caller.user_id

    @property
    def email(self) -> str | None:
        return self.caller.email


@dataclass(frozen=True, slots=True)
class ToolContext(RunContext):
    """What a tool can know about its call. The model never sees a parameter of this type."""

    call_id: str
    _: KW_ONLY
    files: Sequence[File] = ()  # all that the user has sent in this thread, the oldest first
    attached: list[File] = field(default_factory=list)
    # The results of the thread's calls so far, with those of sub-agents.
    earlier_results: Callable[[], Sequence[Message]] = field(default=tuple, repr=False)
    screen: Screen | None = field(default=None, repr=False)  # for the text of the user's files

    def attach(self, name: str, data: object, media_type: str | None = None) -> None:
        """Give the user a file when the tool returns. The model hears only its name.

        `data` is bytes, text, an image, a matplotlib figure or a table, which becomes CSV.
        """
        self.attached.append(file_of(name, data, media_type))


@dataclass(frozen=True, eq=False)
class Tool:
    name: str
    description: str
    arguments: Arguments
    function: Callable[..., Any]  # a coroutine function, or a plain one that runs in a thread
    context_parameter: str | None = None
    effect: Effect | None = None
    idempotent: bool | None = None
    requires_user_context: bool | None = None
    auto_inheritable: bool = False
    approval: Approval | None = None
    of_plugin: bool = False
    sub_agent: str | None = None  # the key of the sub-agent that it stands for
    takes_result_ids: bool = False  # if so, models in its runs are shown each result's id
    # Fetches the whole of a table that the tool has cut, for the user who downloads it.
    export: Callable[[Recipe, Caller], Batches] | None = None
    is_personal: bool = False  # if so, the audit leaves out its arguments and results
    is_callers: bool = False  # the run hands its calls back, for the caller to run
    # Adds to the prompt of any agent that has this tool. It is called once a run.
    briefing: Callable[[RunContext], Awaitable[str]] | None = None

    @cached_property
    def shape(self) -> Shape:
        return Shape.of(self.arguments.schema)

    @cached_property
    def is_async(self) -> bool:
        return inspect.iscoroutinefunction(self.function)

    @property
    def delegates(self) -> bool:
        return self.sub_agent is not None

    @property
    def needs_token(self) -> bool:
        """Whether a run that has lost its user's token must wait for another to call it."""
        return self.of_plugin if self.requires_user_context is None else self.requires_user_context

    @property
    def mutating(self) -> bool:
        return self.effect not in (None, "read")

    @cached_property
    def gated(self) -> bool:
        """Whether its calls pass the gate, which makes each of them run alone."""
        return self.mutating or self.approval is not None

    def needs_approval(self, gate_is_on: bool) -> bool:
        """Whether a call may need approval. A rule with `by` applies even if the gate is off."""
        return self.gated and (gate_is_on or bool(self.approval and self.approval.by))

    @property
    def annotations(self) -> dict[str, Any]:
        marks = {
            "effect": self.effect,
            "idempotent": self.idempotent,
            "requiresUserContext": self.requires_user_context,
        }
        return {name: mark for name, mark in marks.items() if mark is not None}

    def named(self, name: str) -> "Tool":
        return self if name == self.name else replace(self, name=name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        name_for_pickle(self.function)
        return {each.name: getattr(self, each.name) for each in fields(self)}  # nothing cached

    def __get__(self, instance: object, owner: type | None = None) -> Self:
        """Bind a tool that is a method."""
        receiver = receiver_of(self.function)
        if receiver == "cls" and not isinstance(instance, type):
            instance = owner
        if receiver is None or instance is None:
            return self
        return replace(self, function=partial(self.function, instance))


class ToolOptions(TypedDict, total=False):
    name: str
    description: str
    schema: type | dict[str, Any]
    effect: Effect
    destructive: bool
    idempotent: bool
    requires_user_context: bool
    auto_inheritable: bool
    approval: Approval


@overload
def tool(function: Callable[..., Any], /, **options: Unpack[ToolOptions]) -> Tool: ...
@overload
def tool(**options: Unpack[ToolOptions]) -> Callable[[Callable[..., Any]], Tool]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Unpack[ToolOptions]) -> Any:
    """Make a tool of a function, with the schema of its signature and the words of its docstring.

    `schema` replaces the signature: with a type, the function gets one value of it; with a JSON
    schema, it gets keyword arguments.
    """
    if function is None:
        return partial(tool, **options)
    if isinstance(function, Tool):  # wrapping it anew would drop its effect, and so its gate
        raise ConfigError(f"'{function.name}' is a tool already. To rename it, pass a dict.")
    if isinstance(function, classmethod | staticmethod):
        function = function.__func__
    if not callable(function):
        raise ConfigError(f"tool() takes a function. For a name, write @tool(name={function!r}).")
    if unknown := options.keys() - ToolOptions.__optional_keys__:
        choices = available(ToolOptions.__optional_keys__)
        raise ConfigError(f"tool() has no option '{unknown.pop()}'. {choices}")
    check_effect(options.get("effect"))
    check_approval(options.get("approval"))
    plain = without_partial(function)
    name = options.get("name") or getattr(plain, "__name__", type(plain).__name__)
    doc = docstring_parser.parse(inspect.getdoc(plain) or "")
    try:
        parameters, context_parameter = parameters_of(function, ToolContext)
        described = {p.arg_name: p.description or "" for p in doc.params}
        arguments = _arguments(options.get("schema"), parameters, described)
    except (ConfigError, NameError) as error:
        raise ConfigError(f"tool '{name}': {error}") from None
    return Tool(
        name,
        options.get("description") or (doc.description or "").strip(),
        arguments,
        _collecting(function) if inspect.isasyncgenfunction(function) else function,
        context_parameter,
        effect="destructive" if options.get("destructive") else options.get("effect"),
        idempotent=options.get("idempotent"),
        requires_user_context=options.get("requires_user_context"),
        auto_inheritable=options.get("auto_inheritable", False),
        approval=options.get("approval"),
    )


def with_approval(tools: Sequence[Tool], approval: Approval | None) -> Sequence[Tool]:
    """Give a rule to the tools that are gated or, if none is, to them all."""
    if approval is None:
        return tools
    for_all = not any(each.gated for each in tools)
    return [replace(t, approval=approval) if for_all or t.gated else t for t in tools]


def check_effect(effect: object) -> None:
    if effect is not None and effect not in get_args(Effect):
        raise ConfigError(f"no effect {effect!r}. {available(get_args(Effect))}")


def _collecting(generator: Callable[..., Any]) -> Callable[..., Awaitable[list[object]]]:
    """Wrap an async generator, so that its result is the list of what it yields."""

    @wraps(generator)
    async def collected(*args: Any, **kwargs: Any) -> list[object]:
        async with aclosing(generator(*args, **kwargs)) as items:
            return await collect(items)

    return collected


def _arguments(
    schema: type | dict[str, Any] | None,
    parameters: list[inspect.Parameter],
    descriptions: dict[str, str],
) -> Arguments:
    if schema is None:
        return from_parameters(parameters, descriptions)
    if isinstance(schema, dict):
        return from_schema(schema)
    if len(parameters) != 1:
        raise ConfigError(f"with schema={schema.__name__}, it must take exactly one argument")
    return from_type(schema, parameters[0].name)


class Toolset:
    """An agent's tools. It never changes, so adapters keep their encodings of it."""

    def __init__(self, tools: Iterable[Tool] = ()) -> None:
        self._by_name = {tool.name: tool for tool in tools}

    def __iter__(self) -> Iterator[Tool]:
        return iter(self._by_name.values())

    def __len__(self) -> int:
        return len(self._by_name)

    def get(self, name: str) -> Tool | None:
        return self._by_name.get(name)

    @property
    def names(self) -> list[str]:
        return list(self._by_name)
