"""Checks a value against a JSON schema, in time that no value can make explode.

`jsonschema-rs` decides. Three of its parts are replaced, as each can take minutes: `uniqueItems`
on large integers, a pattern that backtracks, and its account of a union that does not fit.
"""

import re
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

import jsonschema_rs

from appkit.core.text import to_json
from appkit.errors import ConfigError

# For a pattern with look-around or back-references, which has no linear-time form.
MAX_BACKTRACKS = 20_000
MAX_BACKTRACKED_CHARS = 4096
MAX_COMPILED_BYTES = 32 << 20  # a counted repeat of any letter takes megabytes
MAX_UNTRUSTED_BYTES = 512 << 10  # for each pattern of a schema that a request has brought
MAX_PROBLEM_CHARS = 1000
_URI = "urn:appkit:arguments"

Path = list[str | int]
Matcher = Callable[[str], str | None]

# Schemas share a compiled pattern. It can be large, so it lasts only as long as they do.
_matchers = WeakValueDictionary[tuple[str, int], Matcher]()


class Validator:
    def __init__(self, schema: dict[str, Any], formats: bool = False, trusted: bool = True) -> None:
        """With `formats`, a value must also be a date, an address or whatever `format` says."""
        max_bytes = MAX_COMPILED_BYTES if trusted else MAX_UNTRUSTED_BYTES
        self._schema, self._options = schema, partial(_options, formats, max_bytes)
        self._part = cache(self._compile_part)
        try:
            self._whole = jsonschema_rs.validator_for(schema, **self._options())
        except (ValueError, jsonschema_rs.ReferencingError) as error:
            raise ConfigError(f"not a JSON schema: {getattr(error, 'message', error)}") from None

    def problem(self, value: object) -> str | None:
        """The first thing that is wrong with `value`, as `<path>: <problem>`."""
        if self._whole.is_valid(value):
            return None
        options = self._options(anyOf=self._union, oneOf=self._union)
        try:
            jsonschema_rs.validator_for(self._schema, **options).validate(value)
        except jsonschema_rs.ValidationError as error:
            path = ".".join(map(str, error.instance_path)) or "(root)"
            return f"{path}: {_shortened(error.message)}"
        return "(root): they do not fit the tool's schema"

    def _union(self, parent: object, members: list[object], path: Path) -> "_Keyword":
        def problem(value: object) -> str | None:
            fitting = sum(self._part(*path, i).is_valid(value) for i in range(len(members)))
            if fitting == 1 or (fitting and path[-1] == "anyOf"):
                return None
            return f"{to_json(value)} must fit one of {to_json(members)}, and fits {fitting}"

        return _Keyword(problem)

    def _compile_part(self, *path: str | int) -> jsonschema_rs.Validator:
        pointer = "".join(f"/{str(key).replace('~', '~0').replace('/', '~1')}" for key in path)
        registry = jsonschema_rs.Registry([(_URI, self._schema)])
        return jsonschema_rs.validator_at(_URI, pointer, registry=registry, **self._options())


class _Keyword:
    """The form in which the library takes a keyword of ours."""

    def __init__(self, problem: Callable[[Any], str | None]) -> None:
        self._problem = problem

    def validate(self, value: object) -> None:
        if problem := self._problem(value):
            raise ValueError(problem)


def _options(formats: bool, max_bytes: int, **keywords: object) -> dict[str, Any]:
    pattern = partial(_pattern, max_bytes)
    return {
        "offline": True,  # so no $ref is ever fetched
        "validate_formats": formats,
        "pattern_options": jsonschema_rs.FancyRegexOptions(MAX_BACKTRACKS, max_bytes),
        "keywords": {"pattern": pattern, "uniqueItems": _unique_items, **keywords},
    }


def _pattern(max_bytes: int, parent: object, pattern: str, path: Path) -> _Keyword:
    mismatch = matcher(pattern, max_bytes)
    if mismatch is None:
        raise ValueError(f"{pattern!r} is not a regular expression, or repeats too much")
    return _Keyword(lambda value: mismatch(value) if isinstance(value, str) else None)


def matcher(pattern: str, max_bytes: int = MAX_COMPILED_BYTES) -> Matcher | None:
    r"""A function that says why a string does not match. None if `pattern` cannot be read.

    The engine's own syntax comes first, for there `\w` takes any letter, as it does in Python.
    """
    if known := _matchers.get((pattern, max_bytes)):
        return known
    portable = re.sub(r"(?<!\\)\\Z", "$", pattern)  # only Python has it
    linear, backtracking = jsonschema_rs.RegexOptions, jsonschema_rs.FancyRegexOptions
    for engine in (
        linear(syntax="engine", size_limit=max_bytes),
        linear(size_limit=max_bytes),
        backtracking(MAX_BACKTRACKS, max_bytes, syntax="engine"),
        backtracking(MAX_BACKTRACKS, max_bytes),
    ):
        with suppress(ValueError):
            compiled = jsonschema_rs.validator_for({"pattern": portable}, pattern_options=engine)
            break
    else:
        return None

    def mismatch(text: str) -> str | None:
        if isinstance(engine, backtracking) and len(text) > MAX_BACKTRACKED_CHARS:
            return f"Expected at most {MAX_BACKTRACKED_CHARS} characters, to match {pattern!r}"
        return None if compiled.is_valid(text) else f"Expected `str` matching regex {pattern!r}"

    _matchers[pattern, max_bytes] = mismatch
    return mismatch


def _unique_items(parent: object, wanted: object, path: Path) -> _Keyword:
    def problem(value: object) -> str | None:
        repeats = wanted and isinstance(value, list) and len({*map(_identity, value)}) < len(value)
        return "Expected items that all differ" if repeats else None

    return _Keyword(problem)


def _identity(value: object) -> Hashable:
    """Make a key that is equal for values that JSON Schema calls equal.

    Numbers become text, whose hash is salted, so that no input can force collisions.
    """
    if isinstance(value, dict):
        return frozenset((name, _identity(item)) for name, item in value.items())
    if isinstance(value, list):
        return tuple(map(_identity, value))
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)


def _shortened(message: str) -> str:
    """Cut out a message's middle. Its start quotes the value, and its end gives the problem."""
    half = MAX_PROBLEM_CHARS // 2
    return message if len(message) <= 2 * half else f"{message[:half]} ... {message[-half:]}"
