"""Reduces SQL to its outline, finding comments and quotes exactly where the engine does.

An outline is the tokens in upper case, without comments, and with `'1'` for every string. Text that
an engine's versions read differently is refused. PostgreSQL is taken to run with its default,
`standard_conforming_strings = on`.
"""

import re
from collections.abc import Iterator
from functools import cache
from typing import Literal

Dialect = Literal["databricks", "postgres"]

MAX_NAME_CHARS = 63  # PostgreSQL reads no more of a name
PIECE_CHARS = 2000
MAX_MATCH_CHARS = 4 * MAX_NAME_CHARS


class Violation(Exception):
    """The SQL is not provably a read. The message says what to change."""


_ESCAPED_STRING = r"'(?:[^'\\]|\\.|'')*+'"
_OPERATOR = r"(?:(?!--|/\*|://)[-+*/<>=~!@\#%^&|?:])+"

# After scan.l, where every character beyond ASCII is a letter. That is written as a negation,
# because a class with the range itself takes milliseconds to compile.
_LETTER = r"(?:[A-Za-z_]|[^\x00-\x7f])"
# A string that resumes on a later line keeps the escapes of its first part.
_LINE_GAP = r"(?:[ \t\f\v]|--[^\n\r]*+)*+[\n\r](?:\s|--[^\n\r]*+)*+"
_POSTGRES = rf"""
    (?P<blank>   \s+ | --[^\n\r]* )
  | (?P<comment> /\* )
  | (?P<string>  [eE]{_ESCAPED_STRING} (?:{_LINE_GAP}{_ESCAPED_STRING})*
               | (?:[bBnNxX]|[uU]&)? '(?:[^']|'')*+'
               | (?P<tag>\$(?:{_LETTER}(?:{_LETTER}|\d)*+)?\$) .*? (?P=tag) )
  | (?P<quoted>  "(?:[^"]|"")*+" )
  | (?P<word>    (?![eE]'|[uU]&") {_LETTER} (?:[\w$]++|{_LETTER})*+ )
  | (?P<number>  (?> \$\d+ | 0[xXoObB][\da-fA-F_]+
                   | (?:\d[\d_]*\.?|\.\d)[\d_]* (?:[eE][-+]?\d+)? ) (?!{_LETTER}|\$) )
  | (?P<symbol>  {_OPERATOR} | [()\[\],;.] )
"""

# After Spark's SqlBaseLexer.g4. A hint holds code, so only a plain one may be skipped, and a
# backslash carries a line comment on to the next line.
_PLAIN_HINT = r"(?: [\w\s(),.=+] | -(?!-) | '[^'\\*]*' | `[^`*]*` )*+"
_DATABRICKS = rf"""
    (?P<blank>   \s+ | --[^\n\r]*+(?<!\\) | /\*\+ {_PLAIN_HINT} \*/ )
  | (?P<comment> /\*(?!\+) )
  | (?P<string>  [rR]'[^']*' | [rR]"[^"]*" | [xX]?{_ESCAPED_STRING} )
  | (?P<quoted>  `(?:[^`]|``)*+` | "(?:[^"\\]|\\.|"")*+" )
  | (?P<number>  (?:[0-9]++\.[0-9]*+|\.[0-9]++) (?!\w) )
  | (?P<word>    (?![rR]['"]) \w+ )
  | (?P<symbol>  {_OPERATOR} | [()\[\]{{}},;.] )
"""

_PLAIN_NAME = re.compile(r"\w+", re.ASCII)
_COMMENT_EDGE = re.compile(r"/\*\+?|\*/")


@cache
def _token_pattern(dialect: Dialect) -> re.Pattern[str]:
    """Compile the pattern when it is first needed, as that takes as long as twenty checks."""
    if dialect == "postgres":
        return re.compile(_POSTGRES, re.VERBOSE | re.DOTALL | re.ASCII)
    return re.compile(_DATABRICKS, re.VERBOSE | re.DOTALL)


def outline(sql: str, dialect: Dialect) -> Iterator[str]:
    _check_raw_text(sql, dialect)
    position, token_at = 0, _token_pattern(dialect).match
    while position < len(sql):
        token = token_at(sql, position)
        if token is None:
            raise _unreadable(sql, position)
        position = token.end()
        match token.lastgroup:
            case "symbol":
                yield token[0]
            case "word":
                yield _plain(token[0])
            case "number":
                yield token[0][:MAX_NAME_CHARS]
            case "string":
                yield "'1'"
            case "quoted":
                yield token[0][0] + _plain(token[0][1:-1]) + token[0][0]
            case "comment":
                position = _comment_end(sql, token.start(), dialect)


def matches(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """Find a pattern of a few tokens in an outline.

    A search holds the GIL, so each one covers only a piece of the text.
    """
    for start in range(0, len(text), PIECE_CHARS):
        end = start + PIECE_CHARS
        found = pattern.finditer(text, start, end + MAX_MATCH_CHARS)
        yield from (match for match in found if match.start() < end)


def _check_raw_text(sql: str, dialect: Dialect) -> None:
    if "\0" in sql:
        raise Violation("a NUL character is not allowed, even in quotes or comments. Remove it.")
    # Spark replaces ${name} before it reads the text. The name has no blanks.
    if dialect == "databricks" and any("}" in v for v in re.findall(r"\$\{\S*", sql, re.ASCII)):
        raise Violation(
            "the warehouse replaces ${name}, even in quotes. In a string, write '$' || '{name}'."
        )


def _plain(name: str) -> str:
    """Normalise a name. One with unusual characters cannot be a keyword, so it becomes `_`."""
    name = name[:MAX_NAME_CHARS].upper()
    return name if _PLAIN_NAME.fullmatch(name) else "_"


def _comment_end(sql: str, start: int, dialect: Dialect) -> int:
    depth = 0
    for edge in _COMMENT_EDGE.finditer(sql, start):
        if edge[0] == "/*+" and dialect == "databricks":  # Unlike a comment, it does not nest.
            raise _unreadable(sql, edge.start())
        depth += -1 if edge[0] == "*/" else 1
        if depth == 0:
            return edge.end()
    raise _unreadable(sql, start)


def _unreadable(sql: str, position: int) -> Violation:
    return Violation(
        f"the text at character {position + 1}, {sql[position : position + 20]!r}, is unclosed or "
        "ambiguous. Close every quote and comment, and use plain quotes, comments and names."
    )
