"""Splits a markdown file into its YAML header and its body."""

import json
import re
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError

from appkit.core.errors import DefinitionError, Fault

MAX_FILE_BYTES = 1_000_000
MAX_HEADER_CHARS = 64_000

_OPENING = re.compile(r"\s*---[^\S\n]*(\n|\Z)")
_CLOSING = re.compile(r"^---[^\S\n]*$", re.MULTILINE)
# People write these as prose, colons and brackets included, and other tools accept that.
_PROSE = re.compile(r"""^(description: +(?![\s"'\[{|>])|argument-hint: +)(.+?) *$""", re.MULTILINE)


@dataclass(frozen=True)
class Document:
    source: PurePath
    fields: dict[str, Any]
    body: str
    head: str = ""  # the file up to the header's end

    def fault(self, message: str, key: str = "", value: str = "") -> Fault:
        """A fault at the line of `key`, or of `value` below it."""
        found = re.search(rf"""^ *["']?{re.escape(key)}["']? *:""", self.head, re.MULTILINE)
        if not (key and found):
            return Fault(message, self.source, 1)
        named = re.compile(rf"(?<![\w-]){re.escape(value)}(?![\w-])").search(self.head, found.end())
        at = named.start() if value and named else found.start()
        return Fault(message, self.source, self.head.count("\n", 0, at) + 1)


def read(path: Path, source: PurePath) -> bytes:
    """Enough of the file to parse it, or to know that it is too large."""
    try:
        with path.open("rb") as file:
            return file.read(min(path.stat().st_size, MAX_FILE_BYTES) + 1)
    except OSError as error:
        raise DefinitionError(Fault(f"cannot be read: {error.strerror}", source)) from None


def parse(data: bytes, source: PurePath) -> Document:
    def failure(message: str, line: int = 1) -> DefinitionError:
        return DefinitionError(Fault(message, source, line))

    if len(data) > MAX_FILE_BYTES:
        raise failure(f"the file is over the limit of {MAX_FILE_BYTES} bytes")
    try:
        text = data.decode("utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise failure("this is not UTF-8 text. Save the file as UTF-8.", line) from None
    if "\0" in text:
        raise failure("this is not UTF-8 text. Save the file as UTF-8.")

    opening = _OPENING.match(text)
    if not opening:
        return Document(source, {}, text.strip())
    first = opening[0].count("\n")
    closing = _CLOSING.search(text, opening.end())
    if not closing:
        raise failure("the frontmatter that opens here has no closing --- line", first or 1)
    header = text[opening.end() : closing.start()]
    if len(header) > MAX_HEADER_CHARS:
        raise failure(f"the frontmatter is over the limit of {MAX_HEADER_CHARS} characters", first)
    try:
        fields = _load(header)
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        if error.context_mark and "flow" in error.context:  # an unclosed bracket: show its start
            mark = error.context_mark
        raise failure(f"invalid YAML: {error.problem}", first + mark.line + 1) from None
    except Exception as error:  # the library also lets out those of int(), date() and others
        raise failure(f"invalid YAML: {error}".partition("\n")[0], first + 1) from None
    if not isinstance(fields, dict):
        raise failure("the frontmatter must be `key: value` lines", first + 1)
    fields = {str(key): value for key, value in fields.items()}
    return Document(source, fields, text[closing.end() :].strip(), text[: closing.start()])


def _load(header: str) -> object:
    def quoted(line: re.Match[str]) -> str:
        return line[1] + json.dumps(line[2], ensure_ascii=False)

    try:
        fields = YAML(typ="safe", pure=True).load(header)
    except MarkedYAMLError:
        fields = YAML(typ="safe", pure=True).load(_PROSE.sub(quoted, header))
    return {} if fields is None else fields
