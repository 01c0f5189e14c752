"""An agent's typed answer: how a model gives it, and how it is checked."""

import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec

from appkit.core.arguments import loose_json
from appkit.core.arguments.parsing import Arguments, from_parameters, from_schema, read_arguments
from appkit.core.arguments.reading import Reading
from appkit.core.arguments.shape import Schema, Shape, look_up
from appkit.core.text import to_json
from appkit.core.tools import Tool
from appkit.errors import ConfigError, InvalidArguments, available

FINAL_ANSWER = "final_answer"
DESCRIPTION = "Give your answer, once you have all that it needs. Call it alone, and only once."

_KEYWORDS = {"type", "properties", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}

Parse = Callable[[str], Any]


@dataclass(frozen=True, eq=False, kw_only=True)
class Output(Tool):
    """The tool `final_answer`. Its function turns an answer's JSON into the user's type."""

    schema: Schema  # of the answer itself, which the tool's parameters may wrap

    @cached_property
    def _answer_shape(self) -> Shape:
        return Shape.of(self.schema)

    def said_in(self, arguments: str) -> str:
        """Extract the answer from a call to this tool, as if the model had replied with it."""
        fields, problem = read_arguments(arguments, self.shape)
        if problem:
            return arguments
        is_wrapped = [*fields] == ["value"] and not _has_fields(self.schema)
        return to_json(fields["value"] if is_wrapped else fields)

    def read(self, text: str) -> tuple[str, Any]:
        """Parse an answer into JSON and the user's type, or raise a reason that a model can use."""
        shape = self._answer_shape
        try:
            written = loose_json.decode(text.strip())
        except ValueError as error:
            if shape.types - {"null"} != {"string"} or not text.strip():
                raise InvalidArguments(f"it is not JSON: {error}") from None
            written = text.strip()
        if isinstance(written, dict) and [*written] == ["value"] and "object" not in shape.types:
            written = written["value"]
        value = Reading().value(written, shape)
        _refuse_unknown_fields(value, shape, "")
        return (text := to_json(value)), self.function(text)


def output_of(wanted: Any, trusted: bool = True) -> Output:
    """Make the tool for a type or a JSON schema. Raises `ConfigError` for anything else.

    The patterns of a schema that is not `trusted` get little memory.
    """
    schema, parse = _given(wanted, trusted) if isinstance(wanted, dict) else _compiled(wanted)
    about = f"{DESCRIPTION} {schema.get('description', '')}".strip()
    parameters = Arguments(schema if _has_fields(schema) else _wrapped(schema), parse)
    return Output(FINAL_ANSWER, about, parameters, parse, effect="read", schema=schema)


def _refuse_unknown_fields(value: object, shape: Shape, path: str) -> None:
    """Keep an answer of another shape from passing as a record with empty fields."""
    if isinstance(value, list):
        for index, item in enumerate(value):
            _refuse_unknown_fields(item, shape.item(index), f"{path}[{index}]")
    elif isinstance(value, dict):
        known = (shape := shape.narrowed(value)).names
        for name, item in value.items():
            place = f"{path}.{name}".removeprefix(".")
            if known is not None and name not in known:
                raise InvalidArguments(f"{place}: there is no such field. {available(known)}")
            _refuse_unknown_fields(item, shape.field(name), place)


def _has_fields(schema: Schema) -> bool:
    return schema.get("type", "object") == "object" and bool(schema.get("properties"))


def _wrapped(schema: Schema) -> Schema:
    """Wrap a schema in an object, as a tool's parameters must be, and adjust its references."""
    text = re.sub(
        r'("\$ref":"#)(?!/\$defs/|/definitions/)', r"\1/properties/value", to_json(schema)
    )
    own = msgspec.json.decode(text)
    named = {key: own.pop(key) for key in ("$defs", "definitions") if key in own}
    return {"type": "object", "properties": {"value": own}, "required": ["value"], **named}


def _given(schema: Schema, trusted: bool) -> tuple[Schema, Parse]:
    """Check a JSON schema.

    Unknown keys are ignored, so `{"name": "string"}` would pass anything.
    """
    if schema and not schema.keys() & _KEYWORDS:
        raise ConfigError("not a JSON schema: it needs `type`, and its fields under `properties`")
    return from_schema(schema, formats=True, trusted=trusted)


def _compiled(hint: Any) -> tuple[Schema, Parse]:
    """Compile a type as the one parameter of a tool, so that it follows the same rules."""
    if not (isinstance(hint, type) or type(hint).__module__.startswith(("typing", "types"))):
        raise ConfigError(f"must be a type or a JSON schema, not {hint!r:.60}")
    parameter = inspect.Parameter("value", inspect.Parameter.KEYWORD_ONLY, annotation=hint)
    whole, parse_whole = from_parameters([parameter], {})
    named: dict[str, Schema] = {}
    schema = _without_definitions(whole, named)["properties"]["value"]
    if ref := schema.pop("$ref", None):
        schema = look_up(ref, [{"$defs": named}]) | schema
    text = to_json([schema, named])
    if used := {name: part for name, part in named.items() if f'"#/$defs/{name}"' in text}:
        schema["$defs"] = used

    def parse(text: str) -> Any:
        try:
            return parse_whole(f'{{"value":{text}}}')["value"]
        except InvalidArguments as error:
            raise InvalidArguments(str(error).removeprefix("value.")) from None

    return schema, parse


def _without_definitions(node: Any, named: dict[str, Schema]) -> Any:
    """Move all nested `$defs` to `named`. A nested pydantic model brings its own."""
    if isinstance(node, list):
        return [_without_definitions(item, named) for item in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _without_definitions(item, named) for key, item in node.items()}
    for name, part in [*copy.get("$defs", {}).items()]:
        if named.setdefault(name, part) == part:  # another type of that name stays where it is
            del copy["$defs"][name]
    return {key: item for key, item in copy.items() if item or key != "$defs"}
