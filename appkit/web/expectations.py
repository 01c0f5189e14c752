"""Answers the `Expect` header, since aiohttp's own answer fails on one that is not UTF-8.

That comes before any middleware, and only a route can replace it. So every request needs a route.
"""

from collections.abc import Iterable, Iterator

from aiohttp import HttpVersion11, web

from appkit.web.replies import OPENAI_CALLS, json_reply


def screened(routes: Iterable[web.AbstractRouteDef]) -> Iterator[web.AbstractRouteDef]:
    """The same routes with our answer, and a last one for the requests that match none."""
    ours = {"expect_handler": _answer}
    for route in *routes, web.route("*", "/{unknown:(?s:.*)}", _no_route):
        if isinstance(route, web.RouteDef):
            yield web.route(route.method, route.path, route.handler, **ours | route.kwargs)
        elif isinstance(route, web.StaticDef):
            yield web.static(route.prefix, route.path, **ours | route.kwargs)
        else:
            yield route


async def _answer(request: web.Request) -> web.Response | None:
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
