"""What a request may bring beside its message: inputs, a format for the answer, tools of its own.

None of it is trusted, so each part is bounded before the run starts.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import msgspec

from appkit.concurrency.pacing import off_loop, off_loop_if_long
from appkit.core.arguments.parsing import Arguments
from appkit.core.arguments.reading import Reading
from appkit.core.arguments.shape import Schema, Shape, look_up
from appkit.core.notes import CallerTool, Opened
from appkit.core.output import FINAL_ANSWER, Output, output_of
from appkit.core.text import to_json
from appkit.core.tools import Tool
from appkit.errors import ConfigError, InvalidField
from appkit.models.schema import simplify
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.attachments import READ_TOOL

MAX_INPUT_CHARS = 64_000
MAX_TOOLS = 128
MAX_SCHEMA_CHARS = 500_000  # of a format, and of all tools together, with references followed
MAX_PATTERNS = 50
MAX_DEPTH = 64

_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)


async def check(
    agent: RegisteredAgent,
    inputs: dict[str, Any],
    output: Schema | None,
    tools: Sequence[CallerTool],
) -> None:
    """Raise `InvalidField` if the inputs, the format or the tools cannot be accepted."""
    if inputs:
        await off_loop_if_long(len(to_json(inputs)), _check_inputs, inputs)
    if tools:
        await off_loop(_check_tools, tools, agent.tools.names)
    if output is not None:
        if agent.tools.get(FINAL_ANSWER):
            raise InvalidField("output", f"the agent has a tool of its own named {FINAL_ANSWER}")
        await off_loop(_check_format, output, agent.output)


def tools_of(opened: Opened) -> tuple[Tool, ...]:
    """Turn the caller's tools and answer format into tools for the run's own agent."""
    tools = _tools(to_json(opened.tools)) if opened.tools else ()
    return tools if opened.output is None else (*tools, _output(to_json(opened.output)))


# A client sends the same ones with each request, and an adapter keeps its encoding of each.
@lru_cache(maxsize=32)
def _tools(text: str) -> tuple[Tool, ...]:
    decode = msgspec.json.decode
    return tuple(
        Tool(t.name, t.description, Arguments(t.parameters, decode), decode, is_callers=True)
        for t in decode(text, type=list[CallerTool])
    )


@lru_cache(maxsize=8)  # since the patterns of each may take 25 MB
def _output(text: str) -> Output:
    return output_of(msgspec.json.decode(text), trusted=False)


def _check_inputs(inputs: dict[str, Any]) -> None:
    if len(to_json(inputs)) > MAX_INPUT_CHARS:
        raise InvalidField("inputs", f"inputs exceeds the {MAX_INPUT_CHARS}-character limit")
    try:
        Reading().value(inputs, Shape.of({}))
    except ValueError as error:
        raise InvalidField("inputs", f"the inputs cannot be taken: {error}") from None


def _check_tools(tools: Sequence[CallerTool], own: list[str]) -> None:
    if len(tools) > MAX_TOOLS:
        raise InvalidField("tools", f"tools exceeds the {MAX_TOOLS}-item limit")
    # Models see `files.read` as `files__read`, so a tool of that name would pass for it.
    taken = {name.replace(".", "__") for name in (*own, FINAL_ANSWER, READ_TOOL.name)}
    for tool in tools:
        if not _NAME.fullmatch(tool.name):
            raise InvalidField("tools", "a tool's name must be 1 to 64 letters, digits, _ or -")
        if (name := tool.name.replace(".", "__")) in taken:
            raise InvalidField("tools", f"the name '{tool.name}' is taken by another tool")
        taken.add(name)
    parts = (part for t in tools for part in _parts(t.parameters, t.parameters, "tools", ()))
    _bounded(parts, "tools")


def _check_format(schema: Schema, own: Output | None) -> None:
    parts = _bounded(_parts(schema, schema, "output", ()), "output")
    if own:
        if not _fits(simplify(_field(schema)), simplify(_field(own.schema))):
            problem = f"the agent answers in a format of its own: {to_json(own.schema)}"
            raise InvalidField("output", problem)
        return
    patterns = sum(("pattern" in p) + len(_dict(p.get("patternProperties"))) for p in parts)
    if patterns > MAX_PATTERNS:
        raise InvalidField("output", f"the format has over {MAX_PATTERNS} patterns")
    try:
        _output(to_json(schema))
    except ConfigError as error:
        raise InvalidField("output", f"the format is {error}") from None


def _bounded(parts: Iterator[object], field: str) -> list[Schema]:
    """Raise if the parts of a schema are too large together. Returns those that are objects."""
    objects, chars = [], 0
    for part in parts:
        chars += 8
        if isinstance(part, dict):
            objects.append(part)
            chars += sum(map(len, part))
        elif isinstance(part, str):
            chars += len(part)
        if chars > MAX_SCHEMA_CHARS:
            limit = f"{MAX_SCHEMA_CHARS:,} characters, with its references followed"
            raise InvalidField(field, f"the JSON schema has over {limit}")
    return objects


def _parts(node: object, root: Schema, field: str, path: tuple[object, ...]) -> Iterator[object]:
    """Yield every value in a schema, as often as a validator may visit it."""
    if len(path) > MAX_DEPTH:
        raise InvalidField(field, f"the JSON schema is nested over {MAX_DEPTH} deep")
    yield node
    if isinstance(node, dict):
        ref = node.get("$ref")
        # A format that refers to itself can take for ever to check. Tools are not checked here.
        if field == "output" and not _is_plain(node, ref, path):
            raise InvalidField(field, "a format may refer only to its own $defs, and not in a loop")
        if isinstance(ref, str) and ref not in path:
            yield from _parts(look_up(ref, [root]), root, field, (*path, ref))
    for item in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _parts(item, root, field, (*path, None))


def _is_plain(node: Schema, ref: object, path: tuple[object, ...]) -> bool:
    if node.keys() & {"$dynamicRef", "$recursiveRef"} or (path and "$id" in node):
        return False
    return not isinstance(ref, str) or (ref.startswith("#/") and ref not in path)


def _field(schema: Schema) -> Schema:
    return {**schema, "type": "object", "properties": {"value": schema}}


def _fits(wanted: Schema, own: Schema) -> bool:
    """Whether both have the same types and fields, as far as `wanted` names any."""

    def types(schema: Schema) -> set[str]:
        named = schema.get("type", [])
        return {*([named] if isinstance(named, str) else named)} - {"null"}

    fields, own_fields = wanted.get("properties", {}), own.get("properties", {})
    return (
        (not (types(wanted) and types(own)) or types(wanted) == types(own))
        and (not fields or fields.keys() == own_fields.keys())
        and all(_fits(field, own_fields[name]) for name, field in fields.items())
        and ("items" not in wanted or _fits(wanted["items"], own.get("items", {})))
    )


def _dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
