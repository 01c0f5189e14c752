"""Renders markdown to elements as data, with its code highlighted.

No HTML is written or parsed on the way. Whatever the text, the elements are safe in the page.
"""

import re
import time
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import Any

from markdown_it.token import Token
from msgspec import Struct
from pygments.lexer import Lexer
from pygments.lexers import find_lexer_class_by_name, get_all_lexers
from pygments.token import Token as CodeToken

from appkit.web.markdown.maths import mathml
from appkit.web.markdown.syntax import TERM, build_parser

# The processor time that a text may take: several times what prose of its length needs.
SECONDS_PER_TEXT = 0.5  # enough for a garbage collection that happens to fall in it
SECONDS_PER_CHAR = 20e-6
PAUSE_EVERY_SECONDS = 0.001

# One match of a lexer's pattern cannot be interrupted, so its input is bounded instead.
MAX_CODE_CHARS = 20_000
MAX_CODE_LINE_CHARS = 500
LANGUAGES = {
    *("Bash", "C", "C#", "C++", "CSS", "Diff", "Docker", "Go", "HTML", "INI", "JSON", "Java"),
    *("JavaScript", "Kotlin", "MySQL", "PostgreSQL SQL dialect", "PowerShell", "Python", "Rust"),
    *("S", "SQL", "Scala", "TOML", "Terraform", "TypeScript", "XML", "YAML"),
}

_CODE_CLASSES = {
    CodeToken.Comment: "comment",
    CodeToken.Keyword: "keyword",
    CodeToken.Operator.Word: "keyword",
    CodeToken.String: "string",
    CodeToken.Number: "number",
    CodeToken.Name.Builtin: "name",
    CodeToken.Name.Class: "name",
    CodeToken.Name.Decorator: "name",
    CodeToken.Name.Function: "name",
    CodeToken.Name.Tag: "name",
    CodeToken.Generic.Inserted: "string",
    CodeToken.Generic.Deleted: "deleted",
}
_ALIASES = {
    alias: aliases[0]
    for name, aliases, *_ in get_all_lexers(plugins=False)
    if name in LANGUAGES
    for alias in aliases
}

Element = list[Any]  # a tag, its attributes, and then its children
Node = Element | str

_parser = build_parser()


class Block(Struct):
    """A paragraph, list, table or the like. `line` lets a client send only a text's open end."""

    line: int
    node: Element


class TimeBudget:
    """The processor time that is left for one text."""

    def __init__(self, chars: int) -> None:
        self._paused = time.thread_time()
        self._deadline = self._paused + SECONDS_PER_TEXT + chars * SECONDS_PER_CHAR

    def check(self) -> None:
        now = time.thread_time()
        if now > self._deadline:
            raise TimeoutError
        if now - self._paused > PAUSE_EVERY_SECONDS:
            self._paused = now
            time.sleep(0)  # lets the event loop have the interpreter


def render(text: str) -> list[Block] | None:
    """Render a text. Returns None if that is too costly, and the page then shows it as it is."""
    budget = TimeBudget(len(text))
    try:
        tokens = _parser.parse(text, {"budget": budget})
        if any(token.level >= _parser.options["maxNesting"] - 1 for token in tokens):
            return None  # the parser drops what lies deeper
        lines = [token.map[0] for token in tokens if token.level == 0 and token.map]
        return [*map(Block, lines, _nested(tokens, budget))]
    except TimeoutError:
        return None


def _nested(tokens: Sequence[Token], budget: TimeBudget) -> Element:
    open_elements: list[Element] = [[]]
    for token in tokens:
        if token.nesting > 0:
            open_elements[-1].append(element := _opened(token))
            open_elements.append(element)
            if len(open_elements) > _parser.options["maxNesting"]:  # emphasis has no limit
                raise TimeoutError
        elif token.nesting < 0:
            if (closed := open_elements.pop())[0] == "ul":
                _choose_bullets(closed)
        elif token.type == "inline":
            open_elements[-1] += _nested(token.children or (), budget)
        elif leaf := _leaf(token, budget):
            open_elements[-1].append(leaf)
    return open_elements[0]


def _opened(token: Token) -> Element:
    match token.type:
        case "link_open" if not token.attrs["href"]:  # it would reload the page
            return ["span", {}]
        case "link_open":
            return ["a", token.attrs]
        case "list_item_open":  # its mark is text, so that no browser renumbers or clips it
            return ["li", {}, ["span", {"class": "mark"}, token.info + token.markup]]
        case "paragraph_open" if token.hidden:
            return ["div", {}]
        case "th_open" | "td_open" if style := token.attrs.get("style"):
            return [token.tag, {"class": str(style).removeprefix("text-align:")}]
    return [token.tag, {}]


def _leaf(token: Token, budget: TimeBudget) -> Node:
    match token.type:
        case "softbreak" | "hardbreak" | "hr":
            return [token.tag, {}]
        case "code_inline":
            return ["code", {}, token.content]
        case "fence" | "code_block":
            label, code = token.info.strip(), token.content.removesuffix("\n")
            return ["pre", {"title": label}, *_highlighted(code, label, budget)]
        case "formula":
            budget.check()
            return mathml(token.content, token.block) or ["code", {}, token.markup]
        case "image":  # fetching it would send whatever the model put in its address to a stranger
            address = str(token.attrs["src"])
            return ["a", {"href": address}, token.content or address] if address else token.content
    return token.content


def _choose_bullets(bullet_list: Element) -> None:
    """A "-" before a term may be a minus, so such a list keeps the marks that it was given."""
    items = bullet_list[2:]
    if not any(item[2][2] == "+" or re.match(TERM, _first_text(item[3:])) for item in items):
        for item in items:
            item[2][2] = "•"


def _first_text(blocks: Element) -> str:
    match blocks:
        case [[_, _, str(text), *_], *_] | [["ol", _, [_, _, [_, _, text], *_], *_], *_]:
            return str(text)
    return ""


def _highlighted(code: str, label: str, budget: TimeBudget) -> list[Node]:
    """Split code into coloured spans, if `label` starts with a language that we know."""
    language = _ALIASES.get(label.partition(" ")[0].lower())
    if (
        not language
        or len(code) > MAX_CODE_CHARS
        or max(map(len, code.split("\n"))) > MAX_CODE_LINE_CHARS
    ):
        return [code]
    pieces = []
    for kind, text in _lexer(language).get_tokens(code):
        budget.check()
        pieces.append((_class_of(kind), text))
    if "".join(text for _, text in pieces) != code:
        return [code]
    runs = ((kind, "".join(t for _, t in run)) for kind, run in groupby(pieces, lambda p: p[0]))
    return [["span", {"class": kind}, text] if kind else text for kind, text in runs]


@cache
def _lexer(language: str) -> Lexer:
    return find_lexer_class_by_name(language)(stripnl=False, ensurenl=False)


@cache
def _class_of(kind: tuple[str, ...]) -> str | None:
    return next(
        (name for family, name in _CODE_CLASSES.items() if kind[: len(family)] == family), None
    )
