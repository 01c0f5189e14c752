"""The chat routes: start a run, resume it, answer its approvals, cancel it."""

import re

from aiohttp import web

from appkit.core.errors import Forbidden, NotFound, RequestError
from appkit.core.messages import Message
from appkit.core.store import Run
from appkit.runtime.turn import Turn
from appkit.web.bodies import ApproveBody, CancelBody, ChatBody, read_body
from appkit.web.chat_wire import ChatEncoder
from appkit.web.context import path_id, supervisor_of
from appkit.web.identity import get_caller
from appkit.web.replies import json_reply
from appkit.web.sse import send_events

routes = web.RouteTableDef()

_EVENT_ID = re.compile(r"([0-9a-f-]{36}):([0-9]{1,9})")
_AFTER = re.compile(r"-1|[0-9]{1,9}")


@routes.post("/chat")
@routes.post("/api/agents/chat")
async def chat(request: web.Request) -> web.StreamResponse:
    if request.headers.get("Last-Event-ID"):  # a client that reconnects must not ask twice
        return await _resume(request, *_last_event(request))
    supervisor = supervisor_of(request)
    body = await read_body(request, ChatBody)
    agent = supervisor.registry.find(body.agent)
    caller = get_caller(request)
    text, skill = agent.catalog.chosen(body.message, body.skill)
    stream = supervisor.submit(
        Turn(
            agent=agent.id,
            caller=caller,
            messages=[Message("user", text)],
            thread_id=body.thread_id or None,
            keep=not agent.definition.ephemeral,
            attended=True,
            skill=skill,
            mlflow_run_id=body.mlflow_run_id or None,
        )
    )
    await stream.admitted()
    return await send_events(request, stream, ChatEncoder(stream.id))


@routes.get("/api/agents/streams/{id}", allow_head=False)
async def resume(request: web.Request) -> web.StreamResponse:
    stream_id, after = path_id(request), request.query.get("after", "-1")
    if request.headers.get("Last-Event-ID"):  # which a browser keeps newer than the URL
        named, number = _last_event(request)
        if named != stream_id:
            raise RequestError("Last-Event-ID belongs to another stream")
        return await _resume(request, stream_id, number)
    if not _AFTER.fullmatch(after):
        raise RequestError("after must be the sequence number of an event")
    return await _resume(request, stream_id, int(after))


@routes.post("/api/agents/cancel")
async def cancel(request: web.Request) -> web.Response:
    body = await read_body(request, CancelBody)
    if run := await _own_live_run(request, body.stream_id):
        await run.cancel()
    return json_reply({"cancelled": True})


@routes.post("/api/agents/approve")
async def approve(request: web.Request) -> web.Response:
    body = await read_body(request, ApproveBody)
    run = await _own_live_run(request, body.stream_id)
    if run is None:
        raise NotFound("Stream not found or already completed")
    if not await run.decide(body.approval_id, body.decision):
        raise NotFound("Approval not found or already settled")
    return json_reply({"decision": body.decision})


async def _resume(request: web.Request, stream_id: str, after: int) -> web.StreamResponse:
    user_id = get_caller(request).user_id
    run = await supervisor_of(request).find(stream_id)
    if run is None:
        raise NotFound("Stream not found, or ended too long ago. Its thread has the answer.")
    if run.user_id != user_id:
        raise Forbidden("Forbidden")
    return await send_events(request, run, ChatEncoder(run.id), after)


def _last_event(request: web.Request) -> tuple[str, int]:
    found = _EVENT_ID.fullmatch(request.headers["Last-Event-ID"].strip())
    if not found:
        raise RequestError("Last-Event-ID must be <streamId>:<sequence_number>")
    return found[1], int(found[2])


async def _own_live_run(request: web.Request, stream_id: str) -> Run | None:
    user_id = get_caller(request).user_id
    run = await supervisor_of(request).find(stream_id)
    if run is None or not await run.is_live():
        return None
    if run.user_id != user_id:
        raise Forbidden("Forbidden")
    return run
