"""Turns an `agent.md` into an agent definition."""

import re
from collections.abc import Container, Iterator, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from appkit.core.definition import (
    AgentDefinition,
    AnyTool,
    GenerationParams,
    Positive,
    check_type,
)
from appkit.core.principals import principals
from appkit.errors import ConfigError, DefinitionError, Fault, available, did_you_mean
from appkit.logs import log
from appkit.registry.frontmatter import MarkdownFile
from appkit.registry.toolkits import Plugins

_Model = str | Annotated[list[str], msgspec.Meta(min_length=1)]

# Each frontmatter key, with its option of create_agent and its type. `model` beats `endpoint`.
KEYS: dict[str, tuple[str, Any]] = {
    "endpoint": ("model", _Model),
    "model": ("model", _Model),
    "description": ("description", str),
    "tools": ("tools", list[str | dict[str, Any]]),
    "skills": ("skills", list[str]),
    "agents": ("agents", list[str]),
    "default": ("default", bool),
    "maxSteps": ("max_steps", Positive),
    "maxTokens": ("max_tokens", Positive),
    "generationParams": ("generation_params", GenerationParams),
    "baseSystemPrompt": ("base_system_prompt", str | Literal[False]),
    "output": ("output", dict[str, Any]),
    "ephemeral": ("ephemeral", bool),
    "allow": ("allow", list[Any]),
}
_LISTS = ("tools", "skills", "agents")
# If one of these were ignored, the agent would be open to everyone, or store what it must not.
_GUARDS = ("allow", "ephemeral")
# Settings below a title, with no opening line, or between dashes that an editor has joined.
_STRAY_HEADER = re.compile(
    rf"(?:\A|^[-\u2013\u2014]+ *\n)(?=(?:{'|'.join(KEYS)}):)(?:.+\n?)+", re.MULTILINE
)


# Claude Code's model aliases. They name no endpoint, so the app's default model is used.
_CLAUDE_CODE_MODELS = ("sonnet", "opus", "haiku", "fable")
# Claude Code's built-in tools, and those from its own MCP settings.
_CLAUDE_CODE_TOOL = re.compile(
    r"(Read|Write|(Multi|Notebook)?Edit|NotebookRead|Glob|Grep|LS|LSP|Bash(Output)?|Kill(Bash|Shell)"
    r"|Web(Fetch|Search)|Todo(Read|Write)|Task(Create|Get|List|Output|Stop|Update)?|Agent|Skill"
    r"|Team(Create|Delete)|SendMessage|SlashCommand|AskUserQuestion|(Enter|Exit)PlanMode"
    r"|ToolSearch|mcp__\S+)(\(.*\))?"
)


class _ToolkitOptions(msgspec.Struct, forbid_unknown_fields=True):
    only: list[str] | None = None
    exclude: list[str] = msgspec.field(default_factory=list, name="except")
    prefix: str | None = None
    rename: dict[str, str] = {}


def definition_of(document: MarkdownFile, ambient: Mapping[str, AnyTool]) -> AgentDefinition:
    options: dict[str, Any] = {}
    faults = [*_stray_settings(document), *_unknown_keys(document, document.fields, KEYS)]
    for key, (option, hint) in KEYS.items():
        if key not in document.fields:
            continue
        value = document.fields[key]
        if key in _LISTS and (listed := document.listed(key)) is not None:
            value = listed
        elif key == "allow" and isinstance(value, str):  # a group's name may have spaces
            value = value.split(",")
        try:
            check_type(key, value, hint)
            options[option] = (
                principals(key, value) if key == "allow" else msgspec.convert(value, hint)
            )
        except ConfigError as error:
            faults.append(document.fault(str(error), key))
    if isinstance(params := document.fields.get("generationParams"), dict):
        faults += _unknown_keys(document, params, GenerationParams.__annotations__)
    if faults:
        raise DefinitionError(*faults)
    if "tools" in options:
        options["tools"] = partial(_tools, document, options["tools"], ambient)
    return AgentDefinition(instructions=document.body, **options)


def _stray_settings(document: MarkdownFile) -> Iterator[Fault]:
    """Warn of settings that stand outside the frontmatter. A guard among them is a fault."""
    if not document.head and (stray := _STRAY_HEADER.search(document.body)):
        advice = "read as instructions. Put them between --- lines at the very top."
        if guard := next((key for key in _GUARDS if f"\n{key}:" in f"\n{stray[0]}"), None):
            yield document.fault(f"'{guard}' and the other settings would be {advice}")
        else:
            log.warning(str(document.fault(f"settings are {advice}")))


def _unknown_keys(
    document: MarkdownFile, given: Mapping[str, Any], known: Mapping[str, Any]
) -> Iterator[Fault]:
    """Warn of each key that is not known. One that is a guard, misspelt or indented, is a fault."""
    for key in map(str, given):
        if key in known:
            continue
        if guard := get_close_matches(key.lower(), _GUARDS, cutoff=0.8):
            advice = f"Did you mean '{guard[0]}', at the start of the line?"
            yield document.fault(f"unknown key '{key}'. {advice}", key)
        else:
            advice = did_you_mean(key, known)
            log.warning(str(document.fault(f"unknown key '{key}' is ignored. {advice}", key)))


def _tools(
    document: MarkdownFile, entries: list[Any], ambient: Mapping[str, AnyTool], plugins: Plugins
) -> dict[str, AnyTool]:
    tools: dict[str, AnyTool] = {}
    faults: list[Fault] = []
    for entry in entries:
        name, options = (
            next(iter(entry.items()), ("", 0)) if isinstance(entry, dict) else (entry, None)
        )
        try:
            if isinstance(entry, dict) and len(entry) != 1:
                raise ConfigError("a tools entry has one key. Indent options below their plugin.")
            tools |= _entry(name, options, ambient, plugins)
        except ConfigError as error:
            faults.append(document.fault(str(error), "tools", name))
    if faults:
        raise DefinitionError(*faults)
    return tools


def _entry(
    name: str, options: object, ambient: Mapping[str, AnyTool], plugins: Plugins
) -> Mapping[str, AnyTool]:
    if name == "plugin" and isinstance(options, str):  # typed with a space after the colon
        name, options = f"plugin:{options}", None
    if name.startswith("plugin:"):
        options = {"only": options} if isinstance(options, list) else options or {}
        check_type(
            f"{name} takes a list, or only, except, prefix, rename", options, _ToolkitOptions
        )
        chosen = msgspec.structs.asdict(msgspec.convert(options, _ToolkitOptions))
        return dict(plugins[name.removeprefix("plugin:").strip()].toolkit(**chosen))
    if options is not None:
        raise ConfigError(f"'{name}' takes no options. For a plugin, write plugin:{name}.")
    if name not in ambient:
        where = "Agents(tools=...); a plugin's tools are written plugin:NAME"
        raise ConfigError(f"no tool '{name}' in {where}. {available(ambient)}")
    return {name: ambient[name]}


def from_claude_code(
    document: MarkdownFile, our_tools: Container[str]
) -> tuple[MarkdownFile, list[str]]:
    """Translate the settings of a file that was written for Claude Code, which are near to ours.

    Also returns the models and tools that it asks for, and that only Claude Code has.
    """
    fields = {key: value for key, value in document.fields.items() if key not in ("name", "color")}
    missing = []
    if "maxTurns" in fields:
        fields.setdefault("maxSteps", fields.pop("maxTurns"))
    if (model := str(fields.get("model")).lower()) in ("inherit", *_CLAUDE_CODE_MODELS):
        del fields["model"]
        missing += [f"the model '{model}'"] if model in _CLAUDE_CODE_MODELS else []
    if "tools" in fields and (tools := document.listed("tools")) is not None:
        theirs = [t for t in tools if isinstance(t, str) and _CLAUDE_CODE_TOOL.fullmatch(t)]
        theirs = [name for name in theirs if name not in our_tools]
        fields["tools"] = [tool for tool in tools if tool not in theirs]
        missing += theirs
    return replace(document, fields=fields), missing
