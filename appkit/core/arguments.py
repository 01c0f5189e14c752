"""A function's signature as a JSON schema, and as a check on a call's arguments."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple, Optional

import msgspec

from appkit.core.errors import ConfigError
from appkit.core.pydantic_arguments import PydanticParameter, uses_pydantic
from appkit.core.text import well_formed

MAX_NESTING = 64


class InvalidArguments(Exception):
    """Its text is `<path>: <problem>`."""


class Arguments(NamedTuple):
    schema: dict[str, Any]
    parse: Callable[[str], dict[str, Any]]  # JSON text to the function's keyword arguments


def from_parameters(
    parameters: Sequence[inspect.Parameter], descriptions: Mapping[str, str]
) -> Arguments:
    for p in parameters:
        if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            shown = p.replace(annotation=p.empty)
            raise ConfigError(
                f"a model cannot fill '{shown}'. Name each argument, or pass schema=. "
                "A decorator needs functools.wraps."
            )
    foreign = {p.name: PydanticParameter(p) for p in parameters if uses_pydantic(p)}
    fields = [_field(p, foreign.get(p.name)) for p in parameters]
    struct = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
    schema, decode = _compile(struct)
    for p in parameters:
        schema["properties"][p.name] |= foreign[p.name].schema if p.name in foreign else {}
        schema["properties"][p.name] |= _notes(p, descriptions.get(p.name))

    def parse(text: str) -> dict[str, Any]:
        given = msgspec.structs.asdict(decode(text))
        for name, parameter in foreign.items():
            try:
                given[name] = parameter.parse(given[name])
            except ValueError as error:
                raise InvalidArguments(f"{name}: {error}") from None
        return {name: value for name, value in given.items() if value is not msgspec.UNSET}

    return Arguments(schema, parse)


def _field(p: inspect.Parameter, foreign: PydanticParameter | None) -> tuple[str, Any, object]:
    """An optional one stays `UNSET`, so that the function's own default applies."""
    hint: Any = Optional[p.annotation] if p.default is None else p.annotation  # noqa: UP045
    required = foreign.required if foreign else p.default is p.empty
    return p.name, Any if foreign else hint, msgspec.NODEFAULT if required else msgspec.UNSET


def _notes(p: inspect.Parameter, documented: str | None) -> dict[str, Any]:
    """The description, from the docstring or from `Annotated[str, "..."]`, and the default."""
    annotated = (m for m in getattr(p.annotation, "__metadata__", ()) if isinstance(m, str))
    notes = {}
    if description := documented or next(annotated, None):
        notes["description"] = description
    if isinstance(p.default, str | int | float):
        notes["default"] = msgspec.to_builtins(p.default)
    return notes


def from_type(hint: type, parameter: str) -> Arguments:
    """The whole call is one `hint`, passed as `parameter`."""
    schema, decode = _compile(hint)
    return Arguments(schema, lambda text: {parameter: decode(text)})


def from_schema(schema: dict[str, Any]) -> Arguments:
    import jsonschema
    import referencing

    dialect = jsonschema.validators.validator_for(schema)
    try:
        dialect.check_schema(schema)
    except jsonschema.SchemaError as error:
        raise ConfigError(f"not a JSON schema: {error.message}") from None
    validator = dialect(schema, registry=referencing.Registry())  # so no $ref is ever fetched

    def parse(text: str) -> dict[str, Any]:
        arguments: dict[str, Any] = msgspec.json.decode(text)
        problems = [
            f"{'.'.join(map(str, error.absolute_path)) or '(root)'}: {error.message}"
            for error in validator.iter_errors(arguments)
        ]
        if problems:
            raise InvalidArguments("; ".join(problems))
        return arguments

    return Arguments(schema, parse)


def locate(error: msgspec.ValidationError) -> tuple[str, str]:
    """The path (empty at the root) and the problem that a msgspec error names."""
    found = re.fullmatch(r"(.*?)(?: - at `(?:key` in `)?\$\.?(.*)`)?", str(error), re.DOTALL)
    assert found
    return found[2] or "", found[1]


def _compile(hint: Any) -> tuple[dict[str, Any], Callable[[str], Any]]:
    try:
        schema = msgspec.json.schema(hint, schema_hook=_foreign_schema)
        decoder = msgspec.json.Decoder(hint, dec_hook=_foreign_value)
    except (TypeError, NameError) as error:
        raise ConfigError(f"its arguments have no JSON form: {error}") from None
    if "$ref" in schema:
        schema = schema["$defs"][schema.pop("$ref").rpartition("/")[2]] | schema

    def decode(text: str) -> Any:
        try:
            return decoder.decode(text)
        except msgspec.ValidationError as error:
            path, problem = locate(error)
            raise InvalidArguments(f"{path or '(root)'}: {problem}") from None

    return schema, decode


def _foreign_schema(hint: Any) -> dict[str, Any]:
    if hasattr(hint, "model_json_schema"):  # pydantic
        return dict(hint.model_json_schema())
    if issubclass(hint, PurePath):
        return {"type": "string"}
    if hint is object:
        return {"title": "Any value"}  # msgspec takes an empty schema for none
    raise TypeError(f"{hint.__name__} is not a struct, dataclass, TypedDict or enum")


def _foreign_value(hint: Any, value: object) -> object:
    if hint is object:
        return value
    return hint(value) if issubclass(hint, PurePath) else hint.model_validate(value)


def _number(text: str) -> float | int:
    """Gemini writes 5 as 5.0, and in a JSON schema that is an integer."""
    if whole := re.fullmatch(r"(-?\d{1,15})\.0+", text):
        return int(whole[1])
    return msgspec.json.decode(text, type=float)


_decoder = msgspec.json.Decoder(dict[str, Any], float_hook=_number)


def read_arguments(text: str) -> tuple[dict[str, Any], str | None]:
    """What a model wrote as a JSON object, or else none and the reason."""
    try:
        arguments = _decoder.decode(well_formed(text).strip() or "{}")
    except (ValueError, RecursionError) as error:
        return {}, f"they must be one JSON object ({error}). Received: {well_formed(text[:200])}"
    level: list[Any] = [arguments]
    for _ in range(MAX_NESTING):  # anything deeper could overflow the stack when it is stored
        nested = (v for item in level for v in (item.values() if isinstance(item, dict) else item))
        if not (level := [value for value in nested if isinstance(value, dict | list)]):
            return arguments, None
    return {}, f"they are nested more than {MAX_NESTING} deep."
