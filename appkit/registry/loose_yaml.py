"""Reads a header as YAML, and mends the mistakes that other tools let pass."""

import json
import re
from collections.abc import Callable
from functools import cache
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.reader import ReaderError

from appkit.core.text import well_formed
from appkit.core.values import MAX_NESTING, TooDeep, check_nesting

MAX_EXPANDED_CHARS = 1_000_000

# People write these as prose, colons and brackets included, and other tools accept that.
_PROSE = re.compile(
    r"^(description|baseSystemPrompt|argument-hint|when_to_use|compatibility|author|globs"
    r"|allowed-tools): ++([^\n|>].*"
    r"(?:\n[ \t]++(?![a-z][\w-]*:\s).*)*)",  # and the lines below, up to a wrongly indented key
    re.MULTILINE,
)
_HASH_IN_PROSE = re.compile(r"""[^"'#].* #\S""")  # `ticket #12`, which YAML would cut at the #
# Claude Code's descriptions may go on, with no indent, through dialogues between <example> tags.
_EXAMPLES = re.compile(
    r"^(description): ++([^\n|>](?s:.*)</(?:example|commentary)>.*)", re.MULTILINE
)


def read(header: str, failure: Callable[[str, int], Exception], first: int) -> object:
    """Parse a header. `first` is the number of the line before it, for error messages."""
    try:
        check_nesting(fields := _load(header))
        return fields
    except (TooDeep, RecursionError):
        problem = f"the frontmatter is nested over {MAX_NESTING} deep, or an alias refers to itself"
        raise failure(problem, first) from None
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        if error.context_mark and "flow" in error.context:  # an unclosed bracket: show its start
            mark = error.context_mark
        raise failure(f"invalid YAML: {error.problem}", first + mark.line + 1) from None
    except ReaderError as error:
        line = first + header.count("\n", 0, header.find(chr(error.character))) + 1
        raise failure(f"remove the control character U+{error.character:04X}", line) from None
    except Exception as error:  # the library also lets out those of int(), date() and others
        raise failure(f"invalid YAML: {error}".partition("\n")[0], first + 1) from None


def _load(header: str) -> object:
    header = _PROSE.sub(lambda e: _quoted(e) if _HASH_IN_PROSE.match(e[2]) else e[0], header)
    try:
        fields = _yaml(header)
    except MarkedYAMLError:
        fields = _yaml(_PROSE.sub(_repaired, _EXAMPLES.sub(_repaired, header, count=1)))
    return {} if fields is None else fields


def _repaired(entry: re.Match[str]) -> str:
    try:
        _yaml(entry[0])
    except MarkedYAMLError:
        return _quoted(entry)
    return entry[0]


def _quoted(entry: re.Match[str]) -> str:
    """Quote an entry's value, and keep its line count so that later errors name the right line."""
    text = json.dumps(" ".join(entry[2].split()), ensure_ascii=False)
    return f"{entry[1]}: {text}" + "\n" * entry[2].count("\n")


def _yaml(text: str) -> object:
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    return yaml.load(text)


class _Constructor(SafeConstructor):
    """Makes only values that can be written out again, in a message or in a request."""

    def construct_document(self, node: Node) -> Any:
        if _expanded_chars(node) > MAX_EXPANDED_CHARS:
            raise ValueError(f"its aliases expand to over {MAX_EXPANDED_CHARS} characters")
        return super().construct_document(node)

    def construct_object(self, node: Node, deep: bool = False) -> Any:
        value = super().construct_object(node, deep)
        if isinstance(value, int):
            str(value)  # raises if it has too many digits, which Python does not check in hex
        return well_formed(value) if isinstance(value, str) else value


def _expanded_chars(document: Node) -> int:
    """A document's size with each alias written out. A few lines can stand for gigabytes."""

    @cache
    def size(node: Node) -> int:
        if isinstance(node, ScalarNode):
            return 1 + len(node.value)
        rows = node.value if isinstance(node, MappingNode) else [node.value]
        return 1 + sum(size(part) for row in rows for part in row)

    return size(document)
