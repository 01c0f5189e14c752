"""Corrects a model's arguments, where the tool's schema leaves exactly one way to read them.

A value that fits the schema is never changed. One with no reading, or with two, is left for the
validator to refuse. The result is plain JSON, and reading it again changes nothing.
"""

import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

import msgspec

from appkit.core.arguments import loose_json
from appkit.core.arguments.loose_json import MAX_VALUES, TOO_MANY, Numeral
from appkit.core.arguments.shape import ANY_TYPE, Shape, type_of

MAX_NESTING = 64  # anything deeper could overflow the stack when it is stored
MAX_DIGITS = 4000  # Python converts no more than 4,300
MAX_ROUNDING = Decimal("1e-9")  # so a float may lose the far digits of a third, but never a cent

_NUMBER = re.compile(r"[-+]?(\d++(\.\d++)?|\.\d++)([eE][-+]?\d++)?", re.ASCII)
# JSON has no such numbers, but `Decimal` and pydantic's floats would read them from a string.
_NOT_FINITE = re.compile(r"\s*+[-+]?(s?nan\d*+|inf(inity)?)\s*+$", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_ONE_ITEM = re.compile(r"[\w.@/:+-]+")  # with no mark that could separate two


class Reading:
    """One pass over a value. It raises `ValueError` for what cannot be stored whole."""

    def __init__(self) -> None:
        self._values = 0

    def value(self, value: Any, shape: Shape, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise ValueError(TOO_MANY)
        if depth > MAX_NESTING:
            raise ValueError(f"they are nested more than {MAX_NESTING} deep")
        if type(value) is str and shape.wants_number and _NOT_FINITE.match(value.replace("_", "")):
            raise ValueError(f"{value[:100]!r} is not a finite number")
        if type(value) is str and not shape.takes(value):
            value = _unquoted(value, shape)
        if isinstance(value, Numeral):
            return _number(value, shape)
        if isinstance(value, list):
            return [self.value(item, shape.item(i), depth + 1) for i, item in enumerate(value)]
        if isinstance(value, dict):
            return self._fields(value, shape.narrowed(value), depth + 1)
        return value

    def _fields(self, given: dict[str, Any], shape: Shape, depth: int) -> dict[str, Any]:
        fields = {}
        for name, value in given.items():
            field = shape.field(name)
            if not _is_null(value, field):
                fields[name] = self.value(_listed(value, field), field, depth)
            elif "null" in field.types or not shape.is_optional(name):
                fields[name] = None
        return fields


def check_floats(text: bytes | msgspec.Raw) -> None:
    """Raise msgspec's `ValidationError` at a number that a `float` argument would refuse."""
    reading, shape = Reading(), Shape.of({"type": "number"})
    decoder = msgspec.json.Decoder(float_hook=lambda number: reading.value(Numeral(number), shape))
    decoder.decode(text)


def _is_null(value: object, shape: Shape) -> bool:
    if type(value) is str and value in ("null", "None") and not shape.takes(value):
        return not _choices(value, shape)
    return value is None


def _listed(value: object, shape: Shape) -> object:
    """Wrap a lone item where only a list will do. Not inside a list: `[1, 2]` may be one row."""
    if shape.types - {"null"} != {"array"} or isinstance(value, list):
        return value
    if isinstance(value, dict):
        return [value] if value and shape.item(0).types == {"object"} else value
    return value if isinstance(value, str) and not _ONE_ITEM.fullmatch(value) else [value]


def _unquoted(text: str, shape: Shape) -> object:
    """Read a string as the number, boolean, enum member or JSON that the schema wants."""
    readings: list[object] = [*_choices(text, shape)]
    bare = text.strip()
    if _NUMBER.fullmatch(bare):
        readings += [Numeral(bare)] if shape.types & {"integer", "number"} else []
    elif bare.lower() in _WORDS:
        word = _WORDS[bare.lower()]
        readings += [word] if type_of(word) in shape.types else []
    elif {"[": "array", "{": "object"}.get(bare[:1]) in shape.types:
        with suppress(ValueError):
            readings.append(loose_json.decode(bare))
    return readings[0] if len(readings) == 1 else text


def _choices(text: str, shape: Shape) -> set[str]:
    """The members of an enum that differ from `text` in case alone."""
    wanted = text.strip().casefold()
    members = (member for form in shape.strings for member in form.get("enum", ()))
    return {member for member in members if isinstance(member, str) and member.casefold() == wanted}


def _number(text: Numeral, shape: Shape) -> int | float | str:
    types = shape.types
    may_be_text = "string" in types and types != ANY_TYPE
    is_integer = text.lstrip("+-").isdigit()
    if may_be_text and not types & {"integer", "number"}:
        return str(text)
    if is_integer and len(text) <= (MAX_DIGITS if "integer" in types else 15):
        return int(text)
    if may_be_text and any(form.get("format") == "decimal" for form in shape.strings):
        return str(text)
    if (number := _held(text, types)) is not None:
        return number
    if may_be_text:
        return str(text)
    if "number" in types and (rounded := _rounded(text)):
        return rounded
    advice = "Round it, or write it as a string" if "string" in types else "Round it"
    raise ValueError(f"the number {text[:100]} cannot be passed on with every digit. {advice}")


def _held(text: str, types: frozenset[str]) -> int | float | None:
    """The integer or float that loses nothing of `text`, if there is one."""
    if len(text) > MAX_DIGITS or len(text.lower().partition("e")[2]) > 4:
        return None
    exact, near = Decimal(text), float(text)
    in_float = exact == Decimal(repr(near))
    # Gemini writes 5 as 5.0, and in a JSON schema that is an integer. No exponent may make a
    # short text into a long one.
    is_whole = exact == exact.to_integral_value() and exact.adjusted() < len(text) + 30
    needs_integer = "integer" in types and not (in_float and "number" in types)
    if is_whole and (abs(near) < 2**53 or needs_integer):
        return int(exact)
    return near if in_float else None


def _rounded(text: str) -> float | None:
    near = float(text)
    if near and math.isfinite(near) and abs(Decimal(repr(near)) - Decimal(text)) < MAX_ROUNDING:
        return near
    return None
