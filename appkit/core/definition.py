"""An agent as its author writes it."""

import sys
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import isawaitable
from types import UnionType
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypedDict

import msgspec
from typing_extensions import TypeForm, TypeVar

from appkit.core.arguments.parsing import locate
from appkit.core.arguments.pickling import TypeKeeper
from appkit.core.hooks import Hooks, check_hooks
from appkit.core.hosted import HostedTool, McpServer
from appkit.core.model import Adapter
from appkit.core.principals import principals
from appkit.core.tools import RunContext, Tool
from appkit.errors import ConfigError

T = TypeVar("T", default=Any)


class PromptContext(NamedTuple):
    agent_name: str
    plugin_names: list[str]
    tool_names: list[str]


class GenerationParams(TypedDict, total=False):
    temperature: float
    top_p: float
    stop: str | list[str]
    frequency_penalty: float
    presence_penalty: float
    reasoning_effort: str
    thinking: dict[str, Any]
    output_config: dict[str, Any]


Positive = Annotated[int, msgspec.Meta(ge=1)]
OneModel = str | Adapter | Awaitable[Adapter]
Model = OneModel | Sequence[OneModel]  # in a list, the first model that is up answers
Instructions = str | Callable[[RunContext], str | Awaitable[str]]
BasePrompt = str | Literal[False] | Callable[[PromptContext], str]
AnyTool = Tool | McpServer | HostedTool
Tools = Mapping[str, AnyTool] | Sequence[AnyTool]


@dataclass(frozen=True, eq=False, kw_only=True)
class AgentDefinition(Generic[T]):
    """An agent. Its id is the name of its folder, or the name that it is registered under."""

    instructions: Instructions
    description: str = ""  # what a parent agent is told about it
    model: Model | None = None
    tools: Tools | Callable[[Any], Tools] | None = None
    # Sub-agents by key; a string is the id of another agent.
    agents: "Mapping[str, AgentDefinition | str] | Sequence[str]" = ()
    skills: Sequence[str] = ()
    default: bool = False
    max_steps: int = 10
    max_tokens: int = 4096
    generation_params: GenerationParams = field(default_factory=GenerationParams)
    base_system_prompt: BasePrompt | None = None
    ephemeral: bool = False
    allow: Sequence[str] | None = None  # who may use it; by default, anyone
    hooks: Sequence[Hooks] = ()
    # The answer's type, or a JSON schema.
    output: TypeForm[T] | dict[str, Any] | UnionType | None = None
    written_at: tuple[str, int] = field(init=False, repr=False)  # for messages about its faults

    def __post_init__(self) -> None:
        author = sys._getframe(2)
        object.__setattr__(self, "written_at", (author.f_code.co_filename, author.f_lineno))
        for name, hint in _CHECKED.items():
            check_type(name, getattr(self, name), hint)
        if not callable(self.instructions):
            check_type("instructions", self.instructions, str)
        check_model("model", self.model)
        check_base_prompt(self.base_system_prompt)
        check_hooks(self.hooks)
        if isinstance(self.tools, Tool):  # it is callable, so it would be run to list the tools
            raise ConfigError(f"tools takes a list: write tools=[{self.tools.name}].")
        if self.allow is not None:
            object.__setattr__(self, "allow", principals("allow", self.allow))
        if unknown := self.generation_params.keys() - GenerationParams.__optional_keys__:
            known = ", ".join(GenerationParams.__annotations__)
            raise ConfigError(f"generation_params has no '{unknown.pop()}'. Available: {known}.")
        if not isinstance(self.agents, Mapping):
            check_type("agents (a dict of agents, or a list of ids)", self.agents, list[str])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_types": TypeKeeper([self.output])}

    @property
    def sub_agents(self) -> "Mapping[str, AgentDefinition | str]":
        """`agents` by key, in whichever form it was given."""
        return self.agents if isinstance(self.agents, Mapping) else {i: i for i in self.agents}


create_agent = AgentDefinition

_CHECKED = {
    "description": str,
    "skills": list[str],
    "default": bool,
    "max_steps": Positive,
    "max_tokens": Positive,
    "generation_params": GenerationParams,
    "ephemeral": bool,
}


def check_type(name: str, value: object, hint: Any) -> None:
    try:
        msgspec.convert(value, hint)
    except msgspec.ValidationError as error:
        path, problem = locate(error)
        raise ConfigError(f"{name}{f' ({path})' if path else ''}: {problem}") from None


def models_in(model: Any) -> Sequence[Any]:
    return model if isinstance(model, list | tuple) else [model]


def check_model(name: str, model: object) -> None:
    if not models_in(model):
        raise ConfigError(f"{name} is an empty list. Name a model, or leave it out.")
    for one in () if model is None else models_in(model):
        if isinstance(one, type):
            raise ConfigError(f"{name} must be an adapter, not its class: {one.__name__}(...)")
        if not (isinstance(one, str | Adapter) or isawaitable(one)):
            raise ConfigError(f"{name} must be a name or an adapter, not {type(one).__name__}")


def check_base_prompt(prompt: object) -> None:
    if not (prompt is None or prompt is False or isinstance(prompt, str) or callable(prompt)):
        raise ConfigError("base_system_prompt must be False, a string or a function")
