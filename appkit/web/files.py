"""Uploads and downloads. Nothing that is downloaded can run as a page of the app's origin."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from email.message import Message as EmailHeaders
from email.utils import collapse_rfc2231_value
from urllib.parse import quote

from aiohttp import BodyPartReader, MultipartReader, web
from aiohttp.http import HttpProcessingError

from appkit.core.files import BINARY, IMAGES, MAX_FILE_BYTES, PDF, File, FileGone, FileTooLarge
from appkit.core.messages import FileRef
from appkit.core.text import well_formed
from appkit.errors import AppKitError, Conflict, Forbidden, InvalidField, RequestError
from appkit.runtime.failures import store_call
from appkit.runtime.uploads import uploaded
from appkit.stores.files import FileStore
from appkit.web.bodies import BODY_SECONDS, media_type
from appkit.web.context import path_id, supervisor_of
from appkit.web.cors import is_allowed
from appkit.web.exports import break_off, send_export
from appkit.web.identity import get_caller
from appkit.web.replies import json_reply

routes = web.RouteTableDef()

MAX_FORM_BYTES = 64 << 10  # beside the file
MAX_SEMICOLONS = 50  # in a part's Content-Disposition, which is parsed in quadratic time
READ_BYTES = 64 << 10
UPLOAD_SECONDS = 900
NO_FILE = "Send the file as multipart/form-data, in the field `file`."
NOT_A_FILE = "The field `file` has no filename, so it is text. With curl, write -F file=@NAME."

_FORM = "multipart/form-data"
_UNENCODED = "binary", "8bit", "7bit"
# Types that a browser never runs, even if a page loads one as a script or makes a URL of it.
_INERT = {*IMAGES, PDF, "text/csv", "text/plain", "text/markdown", "application/json"}


@routes.post("/api/agents/files")
async def upload(request: web.Request) -> web.Response:
    return json_reply(await receive(request))


@routes.get("/api/agents/files/{id}", allow_head=False)
async def download(request: web.Request) -> web.StreamResponse:
    file = await attachment(request, path_id(request))
    caller, headers = get_caller(request), _headers(file.ref)
    if file.recipe is not None:
        return await send_export(request, caller, file.recipe, headers)
    response = web.StreamResponse(headers=headers)
    response.content_length, store = file.size, _store_of(request)
    try:
        async with store.downloads.turn(caller.user_id):
            await store.wait_to_start(file.size)
            async for chunk in file.chunks():  # a failure before the first still gets its status
                await response.prepare(request)
                await asyncio.wait_for(response.write(chunk), BODY_SECONDS)
    except (AppKitError, TimeoutError):
        if not response.prepared:
            raise
        break_off(request)
    return response


@routes.delete("/api/agents/files/{id}")
async def withdraw(request: web.Request) -> web.Response:
    file = await attachment(request, path_id(request))
    if not await store_call(_store_of(request).discard(get_caller(request).user_id, file.id)):
        raise Conflict(f"'{file.name}' is part of a thread, and is deleted with it.")
    return json_reply({"deleted": True})


async def attachment(request: web.Request, file_id: str) -> File:
    """One of the caller's files. Another user's is one that does not exist."""
    if file := await store_call(_store_of(request).get(get_caller(request).user_id, file_id)):
        return file
    raise FileGone(file_id)


async def receive(request: web.Request) -> FileRef:
    """Check and store the form's file as it arrives."""
    _refuse_other_sites(request)
    user_id, limits = get_caller(request).user_id, supervisor_of(request).services.limits
    if media_type(request) != _FORM or "Content-Encoding" in request.headers:
        raise web.HTTPUnsupportedMediaType(text=NO_FILE)
    store = _store_of(request)
    try:
        async with store.uploads.turn(user_id), asyncio.timeout(UPLOAD_SECONDS):
            await store.wait_to_start(request.content_length)
            form = await request.multipart()
            if (found := await asyncio.wait_for(_next_file(form), BODY_SECONDS)) is None:
                raise InvalidField("file", NO_FILE)
            part, name = found
            declared = part.headers.get("Content-Type")
            if part.headers.get("Content-Transfer-Encoding", "binary").lower() not in _UNENCODED:
                raise InvalidField("file", "Send the file's own bytes, with no transfer encoding.")
            if (request.content_length or 0) > MAX_FILE_BYTES + MAX_FORM_BYTES:
                raise FileTooLarge(name, MAX_FILE_BYTES)
            limit = limits.max_stored_bytes_per_user
            return await uploaded(store, user_id, limit, name, _content(form, part), declared)
    except TimeoutError:
        raise web.HTTPRequestTimeout(text="The file did not arrive in time") from None
    except (ValueError, AssertionError, HttpProcessingError, web.RequestPayloadError):
        raise RequestError(f"The form is malformed, or ends early. {NO_FILE}") from None


def url_of(request: web.Request, file: FileRef) -> str:
    """Where a client can download a file. It is a full URL, as the client may be on another origin.

    The headers can be forged, but the result goes only to whoever sent them.
    """
    scheme = request.headers.get("X-Forwarded-Proto", request.scheme).partition(",")[0]
    host = request.headers.get("X-Forwarded-Host", request.host).partition(",")[0]
    origin = f"{scheme}://{host}"
    return f"{origin if origin.isascii() else ''}/api/agents/files/{file.id}"


def described(request: web.Request, files: Sequence[FileRef]) -> list[dict[str, object]]:
    return [
        {
            "id": f.id,
            "name": f.name,
            "mediaType": f.media_type,
            "size": f.size,
            "url": url_of(request, f),
        }
        for f in files
    ]


async def _next_file(form: MultipartReader) -> tuple[BodyPartReader, str] | None:
    """The next part that is named `file`, and its file's name."""
    skipped = 0
    try:
        while isinstance(part := await form.next(), BodyPartReader):
            if (disposition := _disposition(part)).get("name") == "file":
                if "filename" not in disposition:
                    raise InvalidField("file", NOT_A_FILE)
                return part, disposition["filename"]
            while not part.at_eof():
                if (skipped := skipped + len(await part.read_chunk()) + 1000) > MAX_FORM_BYTES:
                    raise InvalidField("file", f"The form's other fields are too large. {NO_FILE}")
    except (RuntimeError, TypeError) as error:  # for a bad `_charset_` field, or a bad `filename*`
        raise ValueError from error
    return None


def _disposition(part: BodyPartReader) -> dict[str, str]:
    """aiohttp's own parser loses a name that has two semicolons, and drops backslashes."""
    headers, text = EmailHeaders(), part.headers.get("Content-Disposition", "")
    if text.count(";") > MAX_SEMICOLONS:
        raise ValueError
    headers["Content-Disposition"] = well_formed(text)
    pairs = headers.get_params([], "Content-Disposition")
    return {name: collapse_rfc2231_value(value) for name, value in pairs}


async def _content(form: MultipartReader, part: BodyPartReader) -> AsyncIterator[bytes]:
    while not part.at_eof():
        async with asyncio.timeout(BODY_SECONDS):
            chunk = await part.read_chunk(READ_BYTES)
        yield chunk
    if await asyncio.wait_for(_next_file(form), BODY_SECONDS):
        raise InvalidField("file", "Send each file in a request of its own.")


def _refuse_other_sites(request: web.Request) -> None:
    """Any site's form can post multipart, and the browser would add the user's cookies."""
    site = request.headers.get("Sec-Fetch-Site", "none")
    if site not in ("same-origin", "none") and not is_allowed(request):
        raise Forbidden("A page of another site cannot upload files.")


def _headers(ref: FileRef) -> dict[str, str]:
    plain = re.sub(r"[^\w .()+,=@-]", "_", ref.name, flags=re.ASCII)
    names = f"filename=\"{plain}\"; filename*=UTF-8''{quote(ref.name, safe='')}"
    return {
        "Content-Type": ref.media_type if ref.media_type in _INERT else BINARY,
        "Content-Disposition": f"attachment; {names}",
        "X-Content-Type-Options": "nosniff",
        "Content-Security-Policy": "default-src 'none'; sandbox",
        "Cache-Control": "private, no-store",
    }


def _store_of(request: web.Request) -> FileStore:
    return supervisor_of(request).ledger.files
