"""Splits a markdown file into its YAML header and its body."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import accumulate
from pathlib import Path, PurePath
from typing import Any

from msgspec import Struct

from appkit.errors import DefinitionError, Fault

MAX_FILE_BYTES = 1_000_000
MAX_HEADER_CHARS = 64_000
MAX_MERGED_ALIASES = 24
MAX_OPEN_BRACKETS = 32
MAX_NAMES_IN_WARNING = 8

_OPENING = re.compile(r"\s*---[^\S\n]*(\n|\Z)")
_CLOSING = re.compile(r"^---[^\S\n]*$", re.MULTILINE)
_NAME = re.compile(r"[^\s,(]+(?:\([^)]{0,200}\))?")  # as in `Read, Bash(git add:*)`

_WORD = r"[A-Za-z][\w.-]{0,100}"
_ENTRY = re.compile(
    rf"""(?P<key>{_WORD}):\ +
    (?: "(?P<text>[^"\\]*)" | '(?P<quoted>[^']*)' | (?P<bare>[A-Za-z].*)
      | \[(?P<names>{_WORD}(?:,\ *{_WORD})*)\] )""",
    re.VERBOSE | re.ASCII,
)
_SECTION = re.compile(rf"(?P<key>{_WORD}):(?P<lines>(?:\n  [A-Za-z].*)+)", re.ASCII)
_NOT_TEXT = ("true", "false", "null")


class MarkdownFile(Struct, frozen=True):
    source: PurePath
    fields: dict[str, Any]
    body: str
    head: str = ""  # the file up to the header's end

    def listed(self, key: str) -> list[Any] | None:
        """The list under `key`, which may be names with commas between. None if it is no list."""
        value = self.fields.get(key)
        if isinstance(value, str | None):
            return _NAME.findall(value or "")
        return value if isinstance(value, list) else None

    def fault(self, message: str, key: str = "", value: str = "") -> Fault:
        """A fault at the line of `key`, or of `value` below it."""
        found = re.search(rf"""^ *["']?{re.escape(key)}["']? *:""", self.head, re.MULTILINE)
        if not (key and found):
            return Fault(message, self.source, 1)
        named = re.compile(rf"(?<![\w-]){re.escape(value)}(?![\w-])").search(self.head, found.end())
        at = named.start() if value and named else found.start()
        return Fault(message, self.source, self.head.count("\n", 0, at) + 1)


def a_few(names: Iterable[str]) -> str:
    """The commonest of `names`, for one warning that stands for many files."""
    ranked = [name for name, _ in Counter(names).most_common()]
    more = len(ranked) - MAX_NAMES_IN_WARNING
    return ", ".join(ranked[:MAX_NAMES_IN_WARNING]) + (f" and {more} more" if more > 0 else "")


def read(path: Path, source: PurePath) -> bytes:
    """Read enough of a file to parse it, or to know that it is too large."""
    try:
        with path.open("rb") as file:
            return file.read(min(path.stat().st_size, MAX_FILE_BYTES) + 1)
    except OSError as error:
        raise DefinitionError(Fault(f"cannot be read: {error.strerror}", source)) from None


def parse(data: bytes, source: PurePath) -> MarkdownFile:
    def failure(message: str, line: int = 1) -> DefinitionError:
        return DefinitionError(Fault(message, source, line))

    if len(data) > MAX_FILE_BYTES:
        raise failure(f"the file is over the limit of {MAX_FILE_BYTES} bytes")
    try:
        text = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise failure("this is not UTF-8 text. Save the file as UTF-8.", line) from None
    if "\0" in text[:4]:  # UTF-16 with no byte order mark
        raise failure("this is not UTF-8 text. Save the file as UTF-8.")

    opening = _OPENING.match(text)
    if not opening:
        return MarkdownFile(source, {}, text.strip())
    first = opening[0].count("\n")
    closing = _CLOSING.search(text, opening.end())
    if not closing:
        raise failure("the frontmatter that opens here has no closing --- line", first or 1)
    # Pasted from a web page, it may have no-break spaces, which YAML takes for letters.
    header = text[opening.end() : closing.start()].replace("\xa0", " ")
    if limit := _limit_passed(header):
        raise failure(f"the frontmatter is over the limit of {limit}", first)
    fields: object = read_plain_yaml(header)
    if fields is None:
        from appkit.registry import loose_yaml  # which most projects need not load

        fields = loose_yaml.read(header, failure, first)
    if not isinstance(fields, dict):
        raise failure("the frontmatter must be `key: value` lines", first + 1)
    fields = {str(key): value for key, value in fields.items()}
    return MarkdownFile(source, fields, text[closing.end() :].strip(), text[: closing.start()])


def _limit_passed(header: str) -> str | None:
    """Name a limit that the header breaks. Deep brackets and merges make YAML very slow."""
    if len(header) > MAX_HEADER_CHARS:
        return f"{MAX_HEADER_CHARS} characters"
    depths = accumulate(1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", header))
    if max(depths, default=0) > MAX_OPEN_BRACKETS:
        return f"{MAX_OPEN_BRACKETS} nested brackets"
    if "<<" in header and len(re.findall(r"[ \[,]\*\w", header)) > MAX_MERGED_ALIASES:
        return f"{MAX_MERGED_ALIASES} merged aliases"
    return None


def read_plain_yaml(header: str) -> dict[str, object] | None:
    """Read the YAML that nearly all headers are, thirty times as fast as a full parser in Python.

    That is lines of `key: text` and `key: [name, name]`, which may stand indented under a `key:`.
    Returns what a YAML parser would, or None if the header is any less plain.
    """
    fields: dict[str, object] = {}
    for lines in filter(None, re.split(r"\n(?! )", header)):
        key, value = _plain_entry(lines)
        if value is None or key in fields or key.lower() in _NOT_TEXT:
            return None
        fields[key] = value
    return fields


def _plain_entry(lines: str) -> tuple[str, object]:
    if section := _SECTION.fullmatch(lines):
        return section["key"], read_plain_yaml(section["lines"].replace("\n  ", "\n"))
    if not (lines.isprintable() and (entry := _ENTRY.fullmatch(lines.rstrip(" ")))):
        return "", None
    bare, names = entry["bare"] or "", (entry["names"] or "").replace(",", " ").split()
    is_syntax = ": " in bare or " #" in bare or bare.endswith(":")
    if is_syntax or any(word.lower() in _NOT_TEXT for word in (bare, *names)):
        return "", None
    return entry["key"], bare or names or entry["text"] or entry["quoted"] or ""
