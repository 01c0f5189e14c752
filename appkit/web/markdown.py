"""Renders the chat page's markdown. Whatever the text, the HTML is safe to put in the page."""

import time
from collections.abc import Sequence
from functools import cache
from html import escape
from typing import TYPE_CHECKING, Annotated, Any

from aiohttp import web
from msgspec import Meta, Struct

from appkit.core.errors import InvalidField
from appkit.runtime.workers import Workers
from appkit.web.bodies import read_body
from appkit.web.identity import get_caller
from appkit.web.replies import json_reply

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.token import Token

MAX_TEXTS = 50
MAX_CHARS = 150_000  # of all the texts in one request
# The processor time that a text may take: several times what prose of its length needs.
SECONDS_PER_TEXT = 0.5  # enough for a garbage collection that happens to fall in it
SECONDS_PER_CHAR = 20e-6
PAUSE_EVERY_SECONDS = 0.001

_LINK = '<a href="{}" target="_blank" rel="noopener noreferrer">'
_SCHEMES = ("http://", "https://", "mailto:")


class Batch(Struct):
    texts: Annotated[list[str], Meta(max_length=MAX_TEXTS)]

    def __post_init__(self) -> None:
        if sum(map(len, self.texts)) > MAX_CHARS:
            raise InvalidField("texts", f"texts exceed the {MAX_CHARS}-character limit")


class Block(Struct):
    """A paragraph, list, table or the like. `line` lets a client send only a text's open end."""

    line: int
    html: str


def markdown_route() -> web.RouteDef:
    workers = Workers(per_user=1)

    async def markdown(request: web.Request) -> web.Response:
        user_id = get_caller(request).user_id
        texts = (await read_body(request, Batch)).texts
        return json_reply({"rendered": await workers.run(user_id, lambda: [*map(_render, texts)])})

    return web.post("/api/agents/markdown", markdown)


def _render(text: str) -> list[Block] | None:
    """None if the text is too costly to render. The page then shows it as it is."""
    parser = _parser()
    try:
        tokens = parser.parse(text, {"budget": _Budget(len(text))})
    except TimeoutError:
        return None
    blocks, start = [], 0
    for end, token in enumerate(tokens, 1):
        if token.level >= parser.options["maxNesting"] - 1:  # the parser drops what lies deeper
            return None
        if style := token.attrs.pop("style", None):  # which the page's policy would refuse
            token.attrs["class"] = str(style).removeprefix("text-align:")
        if token.level == 0 and token.nesting <= 0:
            html = parser.renderer.render(tokens[start:end], parser.options, {})
            blocks.append(Block((tokens[start].map or [0])[0], html))
            start = end
    return blocks


class _Budget:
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


def _check_budget(state: Any, *_: object) -> bool:
    """A rule that matches nothing, and that the parser tries first at every step."""
    state.env["budget"].check()
    return False


@cache
def _parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"html": False, "breaks": True})
    parser.enable(["table", "strikethrough"])
    # One definition can be used without end, and would tie a text's blocks to each other.
    parser.disable("reference")
    for_each_line = ["paragraph", "blockquote", "list"]  # the chains that end a block, or a table
    parser.block.ruler.before("table", "budget", _check_budget, {"alt": for_each_line})
    parser.inline.ruler.before("text", "budget", _check_budget)
    parser.validateLink = lambda url: url.lower().startswith(_SCHEMES)  # type: ignore[method-assign]
    parser.add_render_rule("link_open", _link)
    parser.add_render_rule("image", _image_as_link)
    return parser


def _link(renderer: object, tokens: Sequence["Token"], index: int, *_: object) -> str:
    return _LINK.format(escape(str(tokens[index].attrs["href"])))


def _image_as_link(renderer: object, tokens: Sequence["Token"], index: int, *_: object) -> str:
    """Fetching an image would send whatever the model put in its address to a stranger."""
    image = tokens[index]
    address = str(image.attrs["src"])
    return f"{_LINK.format(escape(address))}{escape(image.content or address)}</a>"
