"""Request bodies, and the limits that they are held to."""

import asyncio
import re
import zlib
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from appkit.core.arguments.parsing import locate
from appkit.core.files import MAX_FILES
from appkit.core.messages import MAX_TITLE_CHARS, as_title
from appkit.core.values import TooDeep
from appkit.errors import InvalidField, RequestError, TooLarge

T = TypeVar("T")

MAX_BODY_BYTES = 1 << 20
MAX_MESSAGE_CHARS = 64_000
BODY_SECONDS = 30
_GZIP_OR_DEFLATE = zlib.MAX_WBITS | 32

# An id is never anything else, and these characters are safe for every store and log.
Id = Annotated[str, Meta(max_length=200, pattern=r"^[^\x00-\x1f]*\Z")]
Remark = Annotated[str, Meta(max_length=4000, pattern=r"^[^\x00]*\Z")]
MlflowRunId = Annotated[str, Meta(max_length=64)]


class _Body(Struct, rename="camel"): ...


class ChatBody(_Body):
    message: str = ""
    attachments: Annotated[list[Id], Meta(max_length=MAX_FILES)] = []
    thread_id: Id = ""
    agent: Id = ""
    skill: Id = ""
    mlflow_run_id: MlflowRunId = ""
    inputs: dict[str, Any] = {}
    # Likely slips. If they were ignored, the turn would go on without its thread or its files.
    snake_thread_id: Any = msgspec.field(default=None, name="thread_id")
    files: Any = None

    def __post_init__(self) -> None:
        if self.snake_thread_id and not self.thread_id:
            raise InvalidField("thread_id", "write it as threadId")
        if self.files and not self.attachments:
            raise InvalidField("files", "upload each file, and list the ids as attachments")
        if self.message.strip() or not self.attachments:
            check_text("message", self.message)
        else:
            self.message = ""


class CancelBody(_Body):
    stream_id: Id = ""

    def __post_init__(self) -> None:
        _require("streamId", self.stream_id)


class ApproveBody(_Body, forbid_unknown_fields=True):
    """If a misspelt `args` were ignored, the call would run without the approver's changes."""

    decision: Literal["approve", "deny"]
    stream_id: Id = ""
    approval_id: Id = ""
    reason: Remark | None = None
    args: msgspec.Raw = msgspec.Raw(b"null")  # as it was written, so that it keeps every digit

    def __post_init__(self) -> None:
        _require("streamId", self.stream_id)
        _require("approvalId", self.approval_id)
        if self.edited is not None and (self.decision == "deny" or self.edited[0] != "{"):
            raise InvalidField("args", "args must be an object, and goes only with approve")

    @property
    def edited(self) -> str | None:
        return None if (text := bytes(self.args).decode()) == "null" else text


class FeedbackBody(_Body):
    response_id: Id
    value: Literal["up", "down"] | None
    comment: Remark | None = None


class RenameBody(_Body):
    title: str

    def __post_init__(self) -> None:
        check_text("title", self.title, MAX_TITLE_CHARS)
        self.title = as_title(self.title)
        check_text("title", self.title)


def check_text(field: str, text: str, limit: int = MAX_MESSAGE_CHARS) -> None:
    if not text or text.isspace():
        raise InvalidField(field, f"{field} must not be empty")
    if len(text) > limit:
        raise InvalidField(field, f"{field} exceeds the {limit}-character limit")


def _require(field: str, value: str) -> None:
    if not value:
        raise InvalidField(field, f"{field} is required")


def media_type(request: web.Request) -> str:
    """aiohttp's `content_type` parses the parameters too, which is slow, and fails on some."""
    return request.headers.get("Content-Type", "").partition(";")[0].strip().lower()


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
        if request.headers.get("Content-Encoding", "identity").lower() != "identity":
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
    return decode_body(data, shape)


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
