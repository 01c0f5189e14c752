"""The thread routes."""

import base64
from collections.abc import Mapping

import msgspec
from aiohttp import web

from appkit.core.errors import InvalidField, NotFound
from appkit.core.messages import ThreadSummary
from appkit.core.store import Position
from appkit.runtime.failures import stored
from appkit.web.bodies import Id, RenameBody, read_body
from appkit.web.context import path_id, store_of, supervisor_of
from appkit.web.identity import get_caller
from appkit.web.replies import json_reply

routes = web.RouteTableDef()

DEFAULT_PAGE = 100
MAX_PAGE = 1000
NOT_FOUND = "Thread not found"


@routes.get("/api/agents/threads", allow_head=False)
async def list_threads(request: web.Request) -> web.StreamResponse:
    user_id, store = get_caller(request).user_id, store_of(request)
    limit, before, with_messages = _listing(request.query)
    found = await stored(store.list(user_id, limit + 1, before))
    page, active = found[:limit], await supervisor_of(request).active(user_id)
    cursor = _cursor(page[-1]) if len(found) > limit else None
    if not with_messages:
        return json_reply({"threads": [_shown(t, active) for t in page], "nextCursor": cursor})

    # One thread at a time, because a page of whole threads can be of any size.
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    await response.write(b'{"nextCursor":%b,"threads":[' % msgspec.json.encode(cursor))
    comma = b""
    for summary in page:
        if thread := await stored(store.get(summary.id, user_id)):
            await response.write(comma + msgspec.json.encode(_shown(thread, active)))
            comma = b","
    await response.write_eof(b"]}")
    return response


@routes.get("/api/agents/threads/{id}")
async def get_thread(request: web.Request) -> web.Response:
    user_id = get_caller(request).user_id
    # In this order, a run that ends in between is either named or already in the messages.
    active = await supervisor_of(request).active(user_id)
    thread = await stored(store_of(request).get(path_id(request), user_id))
    if thread is None:
        raise NotFound(NOT_FOUND)
    return json_reply(_shown(thread, active))


@routes.patch("/api/agents/threads/{id}")
async def rename_thread(request: web.Request) -> web.StreamResponse:
    title = (await read_body(request, RenameBody)).title
    await stored(store_of(request).rename(path_id(request), get_caller(request).user_id, title))
    return await get_thread(request)


@routes.delete("/api/agents/threads/{id}")
async def delete_thread(request: web.Request) -> web.Response:
    user_id, thread_id = get_caller(request).user_id, path_id(request)
    supervisor = supervisor_of(request)
    stream_id = (await supervisor.active(user_id)).get(thread_id)
    if stream_id and (run := await supervisor.find(stream_id)):
        await run.cancel("interrupted")
    if not await stored(store_of(request).delete(thread_id, user_id)):
        raise NotFound(NOT_FOUND)
    return json_reply({"deleted": True})


def _shown(thread: ThreadSummary, active: Mapping[str, str]) -> dict[str, object]:
    fields = zip(thread.__struct_encode_fields__, msgspec.structs.astuple(thread), strict=True)
    return dict(fields, activeStreamId=active.get(thread.id))


def _listing(query: Mapping[str, str]) -> tuple[int, Position | None, bool]:
    limit, view = query.get("limit", str(DEFAULT_PAGE)), query.get("view", "full")
    if not (limit.isdecimal() and len(limit) < 10 and 1 <= int(limit) <= MAX_PAGE):
        raise InvalidField("limit", f"limit must be from 1 to {MAX_PAGE}")
    if view not in ("summary", "full"):
        raise InvalidField("view", "view must be summary or full")
    return int(limit), _position(query["cursor"]) if query.get("cursor") else None, view == "full"


def _cursor(last: ThreadSummary) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode((last.updated_at, last.id))).decode()


def _position(cursor: str) -> Position:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(cursor), type=tuple[Id, Id])
    except ValueError:
        raise InvalidField("cursor", "cursor must be the nextCursor of an earlier page") from None
