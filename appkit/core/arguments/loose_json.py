"""JSON as models write it. Nothing is completed: text that was cut off is an error."""

import json
import re
from typing import Any, NoReturn

MAX_VALUES = 25_000
TOO_MANY = f"they hold more than {MAX_VALUES} values"

# The closing quotes are optional, so that a string that never ends is scanned only once.
_STRING = r""" "(?:[^"\\]++|\\.)*+"? | '(?P<single>(?:[^'\\]++|\\.)*+)(?P<closed>')? """
_STRINGS = re.compile(_STRING, re.VERBOSE | re.DOTALL)
_SLIPS = re.compile(rf"{_STRING} | True|False|None | ,(?=\s*+[]}}])", re.VERBOSE | re.DOTALL)
_MENDED = {"True": "true", "False": "false", "None": "null", ",": ""}
_REQUOTED = {"\\'": "'", '"': '\\"'}
_FENCED = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


class Numeral(str):
    """A number as it was written, so that it loses no digit before its type is known."""


def decode(text: str) -> Any:
    """Parse JSON, with any code fence, Python spelling, trailing comma or line break in a string.

    Raises `ValueError`.
    """
    if fenced := _FENCED.fullmatch(text):
        text = fenced[1]
    if len(text) > MAX_VALUES and text.count(",") > MAX_VALUES and _has_too_many(text):
        raise ValueError(TOO_MANY)
    try:
        try:
            return _decoder.decode(text)
        except json.JSONDecodeError:
            return _decoder.decode(_SLIPS.sub(_mended, text, 3 * MAX_VALUES))
    except RecursionError:
        raise ValueError("nested too deep") from None


def _has_too_many(text: str) -> bool:
    """Count the values without decoding them, which would take far longer."""
    return _STRINGS.sub("", text, 2 * MAX_VALUES).count(",") > MAX_VALUES


def _mended(slip: re.Match[str]) -> str:
    if not slip["closed"]:
        return _MENDED.get(slip[0], slip[0])
    inside = re.sub(r'\\.|"', lambda found: _REQUOTED.get(found[0], found[0]), slip["single"])
    return f'"{inside}"'


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise ValueError(f"{name[:100]!r} has two different values")
    return found


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"JSON has no {constant}")


_decoder = json.JSONDecoder(
    parse_int=Numeral,
    parse_float=Numeral,
    parse_constant=_refuse,
    object_pairs_hook=_object,
    strict=False,
)
