"""Puts the routes together, so that every request has one."""

import asyncio
import logging
from collections.abc import Iterable, Iterator
from types import ModuleType

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from appkit.concurrency.shares import Shares
from appkit.core.settings import Settings
from appkit.runtime.runs import Runs
from appkit.web import books, chat, files, memories, status, threads
from appkit.web.bodies import MAX_BODY_BYTES
from appkit.web.context import RUNS, SETTINGS
from appkit.web.identity import IDENTITY, Identity, get_caller
from appkit.web.protocols import ag_ui, ai_sdk, completions, large_bodies, mcp, resources
from appkit.web.protocols.responses import routes as responses
from appkit.web.replies import OPENAI_CALLS, guard, json_reply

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
    application[threads.LISTING] = Shares(1, "listings of threads")
    application[large_bodies.READING] = Shares(large_bodies.MAX_AT_ONCE, "large requests")
    application[large_bodies.SPOOLING] = asyncio.Lock()
    if runs:
        application[RUNS] = runs
    application.add_routes(
        _with_expect_handler([web.get("/health", status.health), *before, *own, *after])
    )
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


def _with_expect_handler(routes: Iterable[web.AbstractRouteDef]) -> Iterator[web.AbstractRouteDef]:
    """Give each route our answer to `Expect`, since aiohttp's own fails on one that is not UTF-8.

    That comes before any middleware, and only a route can replace it. So a last route is added, for
    the requests that match no other.
    """
    ours = {"expect_handler": _answer_expect}
    for route in *routes, web.route("*", "/{unknown:(?s:.*)}", _no_route):
        if isinstance(route, web.RouteDef):
            yield web.route(route.method, route.path, route.handler, **ours | route.kwargs)
        elif isinstance(route, web.StaticDef):
            yield web.static(route.prefix, route.path, **ours | route.kwargs)
        else:
            yield route


async def _answer_expect(request: web.Request) -> web.Response | None:
    if request.version != HttpVersion11:
        return None
    if request.headers["Expect"].lower() != "100-continue":
        return json_reply({"error": "Expect must be 100-continue"}, 417)
    if request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    return None


async def _no_route(request: web.Request) -> web.StreamResponse:
    if request.method == "POST" and request.path.endswith(OPENAI_CALLS):
        advice = "The base URL is this app's origin and /v1."
        raise web.HTTPNotFound(text=f"There is no route {request.path}. {advice}")
    allowed: set[str] = set()
    for resource in request.app.router.resources():
        if resource is not request.match_info.route.resource:
            allowed |= (await resource.resolve(request))[1]
    raise web.HTTPMethodNotAllowed(request.method, allowed) if allowed else web.HTTPNotFound()
