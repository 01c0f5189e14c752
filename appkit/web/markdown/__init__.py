"""The route that renders the chat page's markdown."""

import time
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from appkit.concurrency.shares import Workers
from appkit.errors import InvalidField
from appkit.web.bodies import read_body
from appkit.web.identity import get_caller
from appkit.web.replies import json_reply

MAX_TEXTS = 50
MAX_CHARS = 150_000  # of all the texts in one request
MAX_SECONDS = 3.0  # of processor time, after which a request's other texts are declined


class _Body(Struct):
    texts: Annotated[list[str], Meta(max_length=MAX_TEXTS)]

    def __post_init__(self) -> None:
        if sum(map(len, self.texts)) > MAX_CHARS:
            raise InvalidField("texts", f"texts exceed the {MAX_CHARS}-character limit")


def markdown_route() -> web.RouteDef:
    workers = Workers(per_user=1)

    async def markdown(request: web.Request) -> web.Response:
        user_id = get_caller(request).user_id
        texts = (await read_body(request, _Body)).texts
        return json_reply({"rendered": await workers.run(user_id, lambda: _render_all(texts))})

    return web.post("/api/agents/markdown", markdown)


def _render_all(texts: list[str]) -> list[object]:
    from appkit.web.markdown.render import render  # its libraries load here, in a thread

    deadline = time.thread_time() + MAX_SECONDS
    return [render(text) if time.thread_time() < deadline else None for text in texts]
