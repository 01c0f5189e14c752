"""Lets pages on the origins that `Server(allowed_origins=...)` names call the app."""

from collections.abc import Iterable

from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from appkit.errors import ConfigError

PREFLIGHT_SECONDS = 600

_ORIGINS = web.AppKey("allowed_origins", frozenset[str])
_EXPOSED = "Retry-After, Content-Disposition, x-should-retry, x-vercel-ai-ui-message-stream"


def checked_origins(given: Iterable[str]) -> frozenset[str]:
    """Check the origins, and put each in the form in which a browser sends it."""
    if isinstance(given, str):
        raise ConfigError(f"allowed_origins must be a list: write ['{given}'].")
    return frozenset(map(_origin, given))


def allow(application: web.Application, origins: frozenset[str]) -> None:
    if origins:
        application[_ORIGINS] = origins
        application.middlewares.insert(0, _preflight)
        application.on_response_prepare.append(_add_headers)


def is_allowed(request: web.Request) -> bool:
    return request.headers.get("Origin") in request.config_dict.get(_ORIGINS, ())


def _origin(text: str) -> str:
    try:
        url = URL(text)
        is_bare = url.path == "/" and not (url.query or url.user or "*" in text)
        if url.scheme in ("http", "https") and url.host and is_bare:
            return str(url.origin())
    except (TypeError, ValueError):
        pass
    raise ConfigError(
        f"allowed_origins has {text!r}, which is not an origin such as 'https://app.example.com'. "
        "Each must be named in full, because its pages can act as the signed-in user."
    )


@web.middleware
async def _preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Answer a preflight. It has no credentials, so this runs before the caller is identified."""
    method = request.headers.get("Access-Control-Request-Method")
    if not (request.method == "OPTIONS" and method and is_allowed(request)):
        return await handler(request)
    headers = {
        "Access-Control-Allow-Methods": method,
        "Access-Control-Allow-Headers": request.headers.get("Access-Control-Request-Headers", ""),
        "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
    }
    return web.Response(status=204, headers={k: v for k, v in headers.items() if v.isascii()})


async def _add_headers(request: web.Request, response: web.StreamResponse) -> None:
    response.headers.add("Vary", "Origin")
    if is_allowed(request):
        response.headers["Access-Control-Allow-Origin"] = request.headers["Origin"]
        response.headers["Access-Control-Allow-Credentials"] = "true"
        response.headers["Access-Control-Expose-Headers"] = _EXPOSED
