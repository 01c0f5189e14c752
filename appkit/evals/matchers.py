"""Matchers, for `t.check`, and the verdicts that they give."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from numbers import Number
from typing import Any, NoReturn

from appkit.errors import ConfigError

MAX_QUOTED_CHARS = 200


@dataclass
class Match:
    """A matcher's verdict. It is true if it passed, so it works with `assert`, `and` and `all`."""

    passed: bool
    score: float | None = None
    detail: str | None = None

    def __post_init__(self) -> None:
        passed: object = self.passed
        if isinstance(passed, Number) and not isinstance(passed, bool):
            raise ConfigError(
                f"A verdict is True or False, not the number {passed}. Compare it with "
                "something, or give it as the score in Match(passed, score)."
            )
        if isinstance(passed, Iterable) or callable(passed):  # "no" and [False] would be true
            raise ConfigError(f"A verdict is True or False, not {quote(passed)}.")
        # From numpy, say, these are not yet JSON's types.
        self.passed = bool(passed)
        self.score = None if self.score is None else float(self.score)

    def __bool__(self) -> bool:
        return self.passed


Matcher = Callable[[Any], Match | bool]


@dataclass
class _Expectation:
    """A matcher that refuses to be true, as a function would be: `a and b` would drop `a`."""

    holds: Callable[[Any], object]
    wanted: str

    def __call__(self, value: object) -> Match:
        if self.holds(value):
            return Match(True)
        return Match(False, detail=f"expected {quote(value)} {self.wanted}")

    def __bool__(self) -> NoReturn:
        raise ConfigError(
            "A matcher is neither true nor false, as it has checked nothing yet. "
            "Give each one its own t.check(value, matcher)."
        )


def includes(part: object) -> Matcher:
    """Text that has this in it, in the same case, or a collection that has it as an item."""

    def holds(value: Any) -> bool:
        if isinstance(value, str) and part == "":
            raise ConfigError("includes() was given empty text, which every text includes.")
        return part in value

    return _Expectation(holds, f"to include {quote(part)}")


def equals(expected: object) -> Matcher:
    return _Expectation(lambda value: value == expected, f"to equal {quote(expected)}")


def matches(pattern: str | re.Pattern[str]) -> Matcher:
    """Text in which the regular expression is found, anywhere."""
    regex = re.compile(pattern)
    if not regex.pattern:
        raise ConfigError("matches() was given an empty pattern, which every text matches.")
    return _Expectation(regex.search, f"to match /{regex.pattern}/")


def apply(matcher: Matcher, value: object) -> Match:
    match matcher(value) if callable(matcher) else None:
        case bool(passed):
            return Match(passed)
        case Match() as verdict:
            return verdict
    raise ConfigError(
        "t.check takes a value and a matcher: includes(...), equals(...), matches(...), or a "
        "function that returns a bool or a Match."
    )


def quote(value: object) -> str:
    text = repr(value)
    return text if len(text) <= MAX_QUOTED_CHARS else f"{text[:MAX_QUOTED_CHARS]}…"
