"""A tool's arguments: their JSON schema, how a model's are read, and how they are checked.

A call takes two steps. `read_arguments` is lenient, and gives the plain JSON that is stored and
shown to an approver. `Arguments.parse` is strict, and gives the function exactly that.
"""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from pathlib import PurePath
from typing import Any, NamedTuple, Optional

import msgspec
from msgspec.inspect import type_info

from appkit.core.arguments import loose_json, pydantic_arguments
from appkit.core.arguments.pickling import Parser
from appkit.core.arguments.pydantic_arguments import (
    Compiled,
    is_pydantic,
    needs_msgspec,
    parts_of,
    suits_pydantic,
)
from appkit.core.arguments.reading import Reading
from appkit.core.arguments.shape import Shape, look_up
from appkit.core.arguments.times import may_have_nanoseconds, to_microseconds
from appkit.core.text import to_json, well_formed
from appkit.errors import ConfigError, InvalidArguments


class Arguments(NamedTuple):
    schema: dict[str, Any]
    parse: Callable[[str], dict[str, Any]]  # JSON text to the function's keyword arguments


def read_arguments(text: str, shape: Shape | None = None) -> tuple[dict[str, Any], str | None]:
    """Read what a model meant by `text`. On failure, returns no arguments and the reason."""
    text = well_formed(text).strip()
    try:
        written = _object_in(text)
    except ValueError as error:
        return {}, f"they must be one JSON object ({error}). Received: {text[:200]}"
    try:
        arguments = Reading().value(written, shape or Shape.of({}))
        msgspec.json.encode(arguments)
    except UnicodeEncodeError:
        return {}, "they hold half of a surrogate pair, which is no character."
    except ValueError as error:
        return {}, f"{error}."
    return arguments, None


def _object_in(text: str) -> dict[str, Any]:
    value = loose_json.decode(text or "{}")
    if type(value) is str:  # it was encoded twice
        value = loose_json.decode(value or "{}")
    if value is None or value == []:
        return {}
    if not isinstance(value, dict):
        raise ValueError("it is another kind of value")
    return value


def from_parameters(
    parameters: Sequence[inspect.Parameter], descriptions: Mapping[str, str]
) -> Arguments:
    """Compile parameters with msgspec or pydantic, which calls the other only if it must."""
    for p in parameters:
        if p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
            shown = p.replace(annotation=p.empty)
            raise ConfigError(
                f"a model cannot fill '{shown}'. Name each argument, or pass schema=. "
                "A decorator needs functools.wraps."
            )
    if suits_pydantic(parameters):
        foreign = {p.name: _compile(p.annotation) for p in parameters if needs_msgspec(p)}
        schema, parse = pydantic_arguments.compile_signature(parameters, foreign)
    else:
        schema, parse = _compile_signature(parameters)
    for p, shown_as in zip(parameters, schema["properties"].values(), strict=True):
        shown_as |= _notes(p, descriptions.get(p.name))
    remake = partial(from_parameters, parameters, descriptions)
    return Arguments(schema, Parser(parse, remake, [p.annotation for p in parameters]))


def _notes(p: inspect.Parameter, documented: str | None) -> dict[str, Any]:
    """The description, from the docstring or from `Annotated[str, "..."]`, and the default."""
    annotated = (m for m in getattr(p.annotation, "__metadata__", ()) if isinstance(m, str))
    notes = {}
    if description := documented or next(annotated, None):
        notes["description"] = description
    if p.default is not None and p.default is not p.empty:
        with suppress(TypeError):  # it has no JSON form
            notes["default"] = msgspec.json.decode(msgspec.json.encode(p.default))
    return notes


def from_type(hint: type, parameter: str) -> Arguments:
    """Compile a tool whose arguments are all one value of type `hint`, passed as `parameter`."""
    schema, decode = _compile_pydantic(hint) if is_pydantic(hint) else _compile(hint)
    remake = partial(from_type, hint, parameter)
    return Arguments(_opened(schema), Parser(lambda t: {parameter: decode(t)}, remake, [hint]))


def from_schema(schema: dict[str, Any], formats: bool = False, trusted: bool = True) -> Arguments:
    from appkit.core.arguments.json_schema import Validator  # which loads a large library

    validator = Validator(schema, formats, trusted)

    def parse(text: str) -> dict[str, Any]:
        arguments: dict[str, Any] = msgspec.json.decode(text)
        if problem := validator.problem(arguments):
            raise InvalidArguments(problem)
        return arguments

    return Arguments(schema, Parser(parse, partial(from_schema, schema, formats, trusted), []))


def locate(error: msgspec.ValidationError) -> tuple[str, str]:
    """The path (empty at the root) and the problem that a msgspec error names."""
    found = re.fullmatch(r"(.*?)(?: - at `(?:key` in `)?\$\.?(.*)`)?", str(error), re.DOTALL)
    assert found
    return found[2] or "", found[1]


def _compile_signature(parameters: Sequence[inspect.Parameter]) -> Compiled:
    """Compile with msgspec. An omitted argument stays `UNSET`, so its default applies."""
    fields = [
        (p.name, _hint(p), msgspec.NODEFAULT if p.default is p.empty else msgspec.UNSET)
        for p in parameters
    ]
    struct = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
    schema, decode = _compile(struct)

    def parse(text: str) -> dict[str, Any]:
        given = msgspec.structs.asdict(decode(text))
        return {name: value for name, value in given.items() if value is not msgspec.UNSET}

    return _opened(schema), parse


def _hint(p: inspect.Parameter) -> Any:
    return Optional[p.annotation] if p.default is None else p.annotation  # noqa: UP045


def _opened(schema: dict[str, Any]) -> dict[str, Any]:
    """Inline a schema's top-level reference, so that its fields are at the top."""
    own = dict(schema)
    return look_up(own.pop("$ref"), [schema]) | own if "$ref" in own else own


def _compile(hint: Any) -> Compiled:
    try:
        schema = msgspec.json.schema(hint, schema_hook=_foreign_schema)
        decoder = msgspec.json.Decoder(hint, dec_hook=_foreign_value)
    except (TypeError, NameError) as error:
        raise ConfigError(f"its arguments have no JSON form: {error}") from None
    for kind in parts_of(hint, set()):  # the decoder has its own copy, and this cannot be pickled
        if isinstance(kind, type) and "__msgspec_cache__" in vars(kind):
            delattr(kind, "__msgspec_cache__")
    screen = _pattern_screen(schema) if '"pattern":' in to_json(schema) else None

    def decode(text: str) -> Any:
        if screen:
            screen(msgspec.json.decode(text))
        if may_have_nanoseconds(text):
            text = to_json(to_microseconds(msgspec.json.decode(text), type_info(hint)))
        try:
            return decoder.decode(text)
        except msgspec.ValidationError as error:
            path, problem = locate(error)
            raise InvalidArguments(f"{path or '(root)'}: {problem}") from None

    return schema, decode


def _pattern_screen(schema: dict[str, Any]) -> Callable[[object], None]:
    """Make a check that refuses, in linear time, strings that do not match their pattern.

    msgspec matches patterns with `re`, which can take for ever to find that a string does not
    match.
    """
    from appkit.core.arguments.json_schema import matcher

    compiled = cache(matcher)

    def screen(value: object, shape: Shape, path: str) -> None:
        if isinstance(value, list):
            for index, item in enumerate(value):
                screen(item, shape.item(index), f"{path}[{index}]")
        elif isinstance(value, dict):
            shape = shape.narrowed(value)
            for name, item in value.items():
                screen(name, shape.key(), path)
                screen(item, shape.field(name), f"{path}.{name}")
        elif isinstance(value, str) and shape.strings:
            matchers = [compiled(form.get("pattern", "")) for form in shape.strings]
            if all(problems := [mismatch and mismatch(value) for mismatch in matchers]):
                raise InvalidArguments(f"{path.lstrip('.') or '(root)'}: {problems[0]}")

    return partial(screen, shape=Shape.of(schema), path="")


_compile_pydantic = lru_cache(maxsize=256)(pydantic_arguments.compile_type)


def _foreign_schema(hint: Any) -> dict[str, Any]:
    if is_pydantic(hint):
        return dict(_compile_pydantic(hint)[0])
    if issubclass(hint, PurePath):
        return {"type": "string"}
    if hint is object:
        return {"title": "Any value"}  # msgspec takes an empty schema for none
    raise TypeError(f"{hint.__name__} is not a struct, dataclass, TypedDict or enum")


def _foreign_value(hint: Any, value: object) -> object:
    if hint is object:
        return value
    return hint(value) if issubclass(hint, PurePath) else _compile_pydantic(hint)[1](to_json(value))
