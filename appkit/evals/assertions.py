"""Matchers, and the handle by which an eval adjusts an assertion."""

import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

from appkit.errors import ConfigError
from appkit.evals.results import Assertion

MAX_QUOTED_CHARS = 200


class Match(NamedTuple):
    passed: bool
    score: float | None = None
    detail: str | None = None


Matcher = Callable[[Any], Match | bool]


class AssertionHandle:
    def __init__(self, assertion: Assertion) -> None:
        self._assertion = assertion
        self._score = float(assertion.passed) if assertion.score is None else assertion.score

    def soft(self) -> Self:
        """Record a miss without failing the eval, except under `--strict`."""
        self._assertion.severity = "soft"
        return self

    def gate(self) -> Self:
        self._assertion.severity = "gate"
        return self

    def at_least(self, threshold: float) -> Self:
        """Pass if the score reaches this. An assertion with no score counts as 1 or 0."""
        self._assertion.passed = self._score >= threshold
        return self

    def __bool__(self) -> bool:
        return self._assertion.passed


def includes(part: object) -> Matcher:
    """Text that has this in it, in the same case, or a collection that has it as an item."""

    def match(value: Any) -> Match:
        if isinstance(value, str) and part == "":
            raise ConfigError("includes() was given empty text, which every text includes.")
        return _match(part in value, value, f"to include {quote(part)}")

    return match


def equals(expected: object) -> Matcher:
    return lambda value: _match(value == expected, value, f"to equal {quote(expected)}")


def matches(pattern: str | re.Pattern[str]) -> Matcher:
    """Text in which the regular expression is found, anywhere."""
    regex = re.compile(pattern)
    if not regex.pattern:
        raise ConfigError("matches() was given an empty pattern, which every text matches.")
    return lambda value: _match(bool(regex.search(value)), value, f"to match /{regex.pattern}/")


def apply(matcher: Matcher, value: object) -> Match:
    match matcher(value) if callable(matcher) else None:
        case bool(passed):
            return Match(passed)
        case Match(passed, score, detail):  # from numpy, say, these are not yet JSON's types
            return Match(bool(passed), None if score is None else float(score), detail)
    raise ConfigError(
        "t.check takes a value and a matcher: includes(...), equals(...), matches(...), or a "
        "function that returns a bool or a Match."
    )


def contains(actual: object, expected: object) -> bool:
    """Objects may have more keys than expected, at any depth. Lists match item by item."""
    if isinstance(expected, Mapping):
        return isinstance(actual, Mapping) and all(
            key in actual and contains(actual[key], value) for key, value in expected.items()
        )
    if isinstance(expected, list | tuple):
        if not isinstance(actual, list) or len(actual) != len(expected):
            return False
        return all(map(contains, actual, expected))
    return actual == expected and isinstance(actual, bool) == isinstance(expected, bool)


def quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= MAX_QUOTED_CHARS else f"{text[:MAX_QUOTED_CHARS]}…"


def _match(passed: bool, value: object, wanted: str) -> Match:
    return Match(passed, detail=None if passed else f"expected {quote(value)} {wanted}")
