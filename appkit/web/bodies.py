"""Reads JSON request bodies, within limits. The shape of each is beside its route."""

import asyncio
import re
import zlib
from collections.abc import Callable
from typing import Annotated, TypeVar, TypeVarTuple

import msgspec
from aiohttp import web
from msgspec import Meta

from appkit.concurrency.pacing import (
    QUICK_CHARS,
    at_once_unless_crowded,
    off_loop,
    off_loop_if_long,
)
from appkit.core.arguments.parsing import locate
from appkit.core.arguments.reading import check_floats
from appkit.core.values import TooDeep
from appkit.errors import InvalidField, RequestError, TooLarge

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

MAX_BODY_BYTES = 1 << 20
MAX_MESSAGE_CHARS = 64_000
QUICK_BYTES = 32 << 10  # a larger body is decoded in a thread, and so are its messages
BODY_SECONDS = 30
_GZIP_OR_DEFLATE = zlib.MAX_WBITS | 32
# The fields in which the protocols carry a run's inputs, each with its name on the wire.
_INPUTS = {
    "inputs": "inputs",
    "custom_inputs": "custom_inputs",
    "forwarded_props": "forwardedProps",
    "state": "state",
}
_fields = msgspec.json.Decoder(dict[str, msgspec.Raw])

# An id is never anything else, and these characters are safe for every store and log.
Id = Annotated[str, Meta(max_length=200, pattern=r"^[^\x00-\x1f]*\Z")]
Remark = Annotated[str, Meta(max_length=4000, pattern=r"^[^\x00]*\Z")]
MlflowRunId = Annotated[str, Meta(max_length=64)]


def check_text(field: str, text: str, limit: int = MAX_MESSAGE_CHARS) -> None:
    if not text or text.isspace():
        raise InvalidField(field, f"{field} must not be empty")
    if len(text) > limit:
        raise InvalidField(field, f"{field} exceeds the {limit}-character limit")


def media_type(request: web.Request) -> str:
    """aiohttp's `content_type` parses the parameters too, which is slow, and fails on some."""
    return request.headers.get("Content-Type", "").partition(";")[0].strip().lower()


def is_compressed(request: web.Request) -> bool:
    return request.headers.get("Content-Encoding", "identity").lower() != "identity"


async def in_thread_if_large(
    request: web.Request, function: Callable[[*Arguments], T], *args: *Arguments
) -> T:
    """For work that grows with the request's body."""
    size = MAX_BODY_BYTES if is_compressed(request) else request.content.total_bytes
    if size < QUICK_CHARS:
        return function(*args)
    return await (off_loop if size > QUICK_BYTES else at_once_unless_crowded)(function, *args)


async def read_body(request: web.Request, shape: type[T]) -> T:
    # Another site's form can post any other type without the browser asking us first.
    if media_type(request) != "application/json":
        raise web.HTTPUnsupportedMediaType(text="Content-Type must be application/json")
    try:
        if request.content.is_eof():  # as a small body is, by the time that its handler runs
            data = request.content.read_nowait()
        elif (request.content_length or 0) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, request.content_length or 0)
        else:
            data = await asyncio.wait_for(request.read(), BODY_SECONDS)
        if is_compressed(request):
            data = zlib.decompressobj(_GZIP_OR_DEFLATE).decompress(data, MAX_BODY_BYTES + 1)
        if len(data) > MAX_BODY_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY_BYTES, len(data))
    except zlib.error:
        raise RequestError(
            "The request body is not gzip or deflate, as its encoding must be"
        ) from None
    except web.HTTPRequestEntityTooLarge:
        raise TooLarge(f"The request body exceeds the {MAX_BODY_BYTES}-byte limit") from None
    except TimeoutError:
        raise web.HTTPRequestTimeout(text="The request body did not arrive in time") from None
    except web.RequestPayloadError as error:
        raise RequestError(f"The request body is not valid JSON in UTF-8: {error}") from None
    body = await in_thread_if_large(request, decode_body, data, shape)
    return await with_exact_inputs(request, body, data)


def decode_body(data: bytes | bytearray, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=shape)
    except msgspec.ValidationError as error:
        path, problem = locate(error)
        missing = re.search(r"field `(\w+)`", problem)
        field = re.split(r"[.\[]", path)[0] or (missing[1] if missing else "body")
        raise InvalidField(
            field, problem if path in ("", field) else f"{path}: {problem}"
        ) from None
    except RecursionError:
        raise RequestError(f"The request body cannot be read: {TooDeep()}") from None
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON in UTF-8: {error}") from None


async def with_exact_inputs(request: web.Request, body: T, data: bytes | bytearray) -> T:
    """Refuse a number that decoding has rounded. Only the body's text still shows that."""
    for attribute, field in _INPUTS.items():
        if getattr(body, attribute, None):
            written = _fields.decode(data)[field]
            try:
                await off_loop_if_long(len(written), check_floats, written)
            except msgspec.ValidationError as error:
                raise InvalidField(field, f"{field} cannot be taken: {locate(error)[1]}") from None
    return body
