"""JSON replies, and the one place where an exception gets its HTTP status."""

from collections.abc import AsyncIterable, Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from appkit import errors
from appkit.concurrency.pacing import LARGE_BYTES, give_way, off_loop
from appkit.core.messages import Outcome
from appkit.runtime.failures import report, text_of
from appkit.web.identity import CALLER, Identity

T = TypeVar("T")

LONG_ANSWER_TOKENS = 4000

_STATUSES: dict[type, int] = {
    errors.Unauthorized: 401,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.Conflict: 409,
    errors.TooLarge: 413,
    errors.TooMany: 429,
    errors.RequestError: 400,
    errors.Unavailable: 503,
    errors.AppKitError: 500,
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    503: {"Retry-After": "5"},
}
# Platforms probe these by any name for the host.
_PROBES = ("/health", "/ready")
OPENAI_CALLS = ("/responses", "/chat/completions")


def json_reply(body: object, status: int = 200, headers: Any = None) -> web.Response:
    data = msgspec.json.encode(body)
    return web.Response(body=data, status=status, headers=headers, content_type="application/json")


async def list_reply(
    request: web.Request, name: str, batches: AsyncIterable[Sequence[object]], **fields: object
) -> web.StreamResponse:
    """Reply with `fields` and a list that may be long, in pieces between which others have a turn.

    A short one goes in one piece, so an error in `batches` still gets its status.
    """
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    piece, comma = bytearray(msgspec.json.encode({**fields, name: []})[:-2]), b""
    async for batch in batches:
        if batch:
            piece += comma + msgspec.json.encode(batch)[1:-1]
            comma = b","
        if len(piece) > LARGE_BYTES:
            await response.prepare(request)
            await response.write(b"" if request.method == "HEAD" else piece)
            await give_way()
            piece = bytearray()
    if not response.prepared:
        return web.Response(body=piece + b"]}", content_type="application/json")
    await response.write_eof(b"" if request.method == "HEAD" else bytes(piece) + b"]}")
    return response


async def off_loop_if_cited(outcome: Outcome, function: Callable[..., T], *args: object) -> T:
    """For making the end of an answer, which lists its citations. A long one has thousands."""
    if outcome.sources and outcome.usage.output_tokens > LONG_ANSWER_TOKENS:
        return await off_loop(function, *args)
    return function(*args)


class Problem(NamedTuple):
    """A request's failure, before it is put in the shape of a protocol."""

    status: int
    text: str
    field: str | None
    headers: Mapping[str, str]

    @property
    def message(self) -> str:
        """The text for a client that shows nothing else. A decoder's own does not say where."""
        is_bare = self.field and self.text.startswith(("Expected ", "Invalid enum "))
        return f"{self.field}: {self.text}" if is_bare else self.text

    def renamed(self, names: Mapping[str, str]) -> "Problem":
        return self._replace(field=names.get(self.field or "", self.field))

    def reply(self, body: object) -> web.Response:
        response = json_reply(body, self.status, self.headers)
        if self.status == 429:  # or a flood's thousands of connections would all close at once
            response.force_close()
        return response


ErrorReply = Callable[[web.Request, Problem], web.Response]


def is_ai_sdk(request: web.Request) -> bool:
    """Whether it may be the AI SDK, which in a browser cannot send its name.

    So any page counts that calls a route of OpenAI's without OpenAI's own client.
    """
    headers = request.headers
    is_page = "Origin" in headers and "X-Stainless-Lang" not in headers
    is_named = "ai-sdk" in headers.get("User-Agent", "")
    return is_named or (is_page and request.path.endswith(OPENAI_CALLS))


def our_error(request: web.Request, problem: Problem) -> web.Response:
    """OpenAI's clients show no shape but their own, so they get that on any route."""
    headers = request.headers
    is_openai = "openai" in headers.get("User-Agent", "").lower() or "X-Stainless-Lang" in headers
    if is_openai or is_ai_sdk(request):
        return openai_error(request, problem)
    if problem.field:
        details = {problem.field: [problem.text]}
        return problem.reply({"error": "Invalid request", "details": details})
    return problem.reply({"error": problem.text})


def openai_error(request: web.Request, problem: Problem) -> web.Response:
    kind = "invalid_request_error" if problem.status < 500 else "server_error"
    error = {"message": problem.message, "type": kind, "param": problem.field, "code": None}
    return problem.reply({"error": error})


def guard(
    identity: Identity,
    production: bool,
    private: Container[Handler],
    shapes: Mapping[Handler, ErrorReply],
) -> Middleware:
    """Identifies the caller before a `private` handler runs, and gives errors their `shapes`."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            if request.path not in _PROBES:
                identity.screen(request)
            if request.match_info.handler in private:
                request[CALLER] = identity.caller(request)
            return await handler(request)
        except web.HTTPError as error:
            if error.content_type != "text/plain":  # a route of the user's has made its own body
                raise
            headers = {k: v for k, v in error.headers.items() if not k.startswith("Content-")}
            problem = Problem(error.status, error.text or "", None, headers)
        except (web.HTTPException, ConnectionError):
            raise
        except Exception as error:
            if request.writer.output_size:  # too late for a status
                raise
            problem = _problem_of(error, production, request)
        return shapes.get(request.match_info.handler, our_error)(request, problem)

    return middleware


def _problem_of(error: Exception, production: bool, request: web.Request) -> Problem:
    status = next((_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES), None)
    text = text_of(error)
    if status is None:
        status, text = 500, report(error, "a route raised", production, path=request.path)
    field = error.field if isinstance(error, errors.InvalidField) else None
    if isinstance(error, errors.TooMany):
        return Problem(status, text, field, {"Retry-After": str(error.retry_after)})
    # OpenAI's clients repeat a request after a 5xx, and its tools may have run.
    return Problem(status, text, field, _HEADERS.get(status, {"x-should-retry": "false"}))
