"""From the parser's tokens to elements. Whatever the text, they are safe to put in the page."""

import re
from collections.abc import Sequence

from markdown_it.token import Token

from appkit.web.markdown.code import highlighted
from appkit.web.markdown.maths import mathml
from appkit.web.markdown.syntax import TERM, build_parser
from appkit.web.markdown.tree import Block, Budget, Element, Node

_parser = build_parser()


def render(text: str) -> list[Block] | None:
    """None if the text is too costly to render. The page then shows it as it is."""
    budget = Budget(len(text))
    try:
        tokens = _parser.parse(text, {"budget": budget})
        if any(token.level >= _parser.options["maxNesting"] - 1 for token in tokens):
            return None  # the parser drops what lies deeper
        lines = [token.map[0] for token in tokens if token.level == 0 and token.map]
        return [*map(Block, lines, _nested(tokens, budget))]
    except TimeoutError:
        return None


def _nested(tokens: Sequence[Token], budget: Budget) -> Element:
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


def _leaf(token: Token, budget: Budget) -> Node:
    match token.type:
        case "softbreak" | "hardbreak" | "hr":
            return [token.tag, {}]
        case "code_inline":
            return ["code", {}, token.content]
        case "fence" | "code_block":
            label, code = token.info.strip(), token.content.removesuffix("\n")
            return ["pre", {"title": label}, *highlighted(code, label, budget)]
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
