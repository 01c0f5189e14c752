"""Puts the routes together."""

import asyncio
import logging
from collections.abc import Iterable
from types import ModuleType

from aiohttp import web
from aiohttp.http import HttpProcessingError

from appkit.concurrency.shares import Shares
from appkit.core.settings import Settings
from appkit.runtime.runs import Runs
from appkit.web import books, chat, files, memories, status, threads
from appkit.web.bodies import MAX_BODY_BYTES
from appkit.web.context import RUNS, SETTINGS
from appkit.web.expectations import screened
from appkit.web.identity import IDENTITY, Identity, get_caller
from appkit.web.protocols import ag_ui, ai_sdk, completions, large_bodies, mcp, resources
from appkit.web.protocols.responses import routes as responses
from appkit.web.replies import guard

_BEFORE_OWN = chat, responses, threads, files, memories, books, status
# An app may have a route or a page of its own at /models or /mcp, which comes before these.
_AFTER_OWN = completions, resources, mcp, ag_ui, ai_sdk
_ALSO_PAGES = "/models", "/models/{id}", "/mcp", "/agent/info"


def _is_our_fault(record: logging.LogRecord) -> bool:
    """Broken HTTP gets its 400. The traceback would quote the request, tokens and all."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


_http_log = logging.getLogger("aiohttp.server.appkit")
_http_log.addFilter(_is_our_fault)


def web_application(
    settings: Settings,
    identity: Identity,
    runs: Runs | None,
    routes: Iterable[web.AbstractRouteDef],
) -> web.Application:
    own, pages = [*routes], web.UrlDispatcher()
    pages.add_routes(own)
    before, after = (_routes(*modules) if runs else [] for modules in (_BEFORE_OWN, _AFTER_OWN))
    private = {route.handler for route in (*before, *after)} - {*status.PUBLIC}
    shapes = {r.handler: m.error_reply for m in (responses, *_AFTER_OWN) for r in _routes(m)}
    for place, route in enumerate(after):
        if route.method == "GET" and route.path in _ALSO_PAGES:
            after[place] = _pages_first(route, pages)
            shapes[after[place].handler] = shapes[route.handler]
    application = web.Application(
        middlewares=[guard(identity, settings.production, private, shapes)],
        client_max_size=MAX_BODY_BYTES,
        handler_args={
            "logger": _http_log,
            "auto_decompress": False,  # aiohttp would unpack all of a body, even a refused one
            "read_bufsize": 64 << 10,  # so that many uploads at once take little memory
        },
    )
    application[SETTINGS], application[IDENTITY] = settings, identity
    application[threads.SENDING] = Shares(threads.MAX_SENDING, "reads of threads")
    application[large_bodies.READING] = Shares(large_bodies.MAX_AT_ONCE, "large requests")
    application[large_bodies.SPOOLING] = asyncio.Lock()
    if runs:
        application[RUNS] = runs
    application.add_routes(screened([web.get("/health", status.health), *before, *own, *after]))
    return application


def _routes(*modules: ModuleType) -> list[web.RouteDef]:
    return [route for module in modules for route in module.routes]


def _pages_first(route: web.RouteDef, own: web.UrlDispatcher) -> web.RouteDef:
    """A browser gets the app's own page, even from a catch-all, which aiohttp would pass over."""

    async def handler(request: web.Request) -> web.StreamResponse:
        page = await own.resolve(request)
        if page.http_exception is None and "text/html" in request.headers.get("Accept", ""):
            request.match_info.update(page)
            return await page.handler(request)
        get_caller(request)
        return await route.handler(request)

    return web.RouteDef(route.method, route.path, handler, route.kwargs)
