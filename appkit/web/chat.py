"""The chat routes: start a run, resume it, answer its approvals, cancel it."""

import re
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from appkit.core.caller import Caller
from appkit.core.files import MAX_FILES
from appkit.core.messages import Message, Thread
from appkit.errors import InvalidField, NotFound, RequestError, ThreadNotFound
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.runs import Runs
from appkit.runtime.turn import Turn
from appkit.stores.orders import Order
from appkit.web.bodies import Id, MlflowRunId, Remark, check_text, read_body
from appkit.web.chat_wire import ChatEncoder
from appkit.web.context import idempotency_key, path_id, require_access, runs_of
from appkit.web.files import attachment
from appkit.web.identity import get_caller
from appkit.web.replies import json_reply
from appkit.web.sse import send_events

routes = web.RouteTableDef()

_EVENT_ID = re.compile(r"([0-9a-f-]{36}):([0-9]{1,12})")
_AFTER = re.compile(r"-1|[0-9]{1,12}")


class _ChatBody(Struct, rename="camel"):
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


class _CancelBody(Struct, rename="camel"):
    stream_id: Id = ""

    def __post_init__(self) -> None:
        _require("streamId", self.stream_id)


class _ApproveBody(Struct, rename="camel", forbid_unknown_fields=True):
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


@routes.post("/chat")
@routes.post("/api/agents/chat")
async def chat(request: web.Request) -> web.StreamResponse:
    if request.headers.get("Last-Event-ID"):  # a client that reconnects must not ask twice
        return await _resume(request, *_last_event(request))
    runs, caller = runs_of(request), get_caller(request)
    body = await read_body(request, _ChatBody)
    agent, thread = await _choose_agent(runs, caller, body.agent, body.thread_id)
    await require_access(request, agent)
    text, skill = agent.catalog.chosen(body.message, body.skill)
    files = {id: await attachment(request, id) for id in body.attachments}
    refs = tuple(file.ref for file in files.values())
    run, _ = await runs.start(
        Turn(
            agent=agent.id,
            caller=caller,
            messages=[Message("user", text, skill=skill, files=refs)],
            files=files,
            thread_id=body.thread_id or None,
            thread=thread,
            keep=not agent.definition.ephemeral,
            attended=True,
            key=idempotency_key(request, body),
            skill=skill,
            mlflow_run_id=body.mlflow_run_id or None,
            inputs=body.inputs,
        )
    )
    return await send_events(request, run, ChatEncoder(run.id))


@routes.get("/api/agents/streams/{id}", allow_head=False)
async def resume(request: web.Request) -> web.StreamResponse:
    stream_id, after = path_id(request), request.query.get("after", "-1")
    if request.headers.get("Last-Event-ID"):  # a browser keeps this header newer than the URL
        named, number = _last_event(request)
        if named != stream_id:
            raise RequestError("Last-Event-ID belongs to another stream")
        return await _resume(request, stream_id, number)
    if not _AFTER.fullmatch(after):
        raise RequestError("after must be the sequence number of an event")
    return await _resume(request, stream_id, int(after))


@routes.post("/api/agents/cancel")
async def cancel(request: web.Request) -> web.Response:
    caller, body = get_caller(request), await read_body(request, _CancelBody)
    await runs_of(request).tell(body.stream_id, caller, Order("cancelled"))
    return json_reply({"cancelled": True})


@routes.post("/api/agents/approve")
async def approve(request: web.Request) -> web.Response:
    caller, body = get_caller(request), await read_body(request, _ApproveBody)
    order = Order(body.decision, body.approval_id, caller.user_id, body.reason or None, body.edited)
    receipt = await runs_of(request).decide(body.stream_id, caller, order)
    if receipt == "undelivered":
        raise NotFound("Stream not found or already completed")
    if receipt == "too_late":
        raise NotFound("Approval not found or already settled")
    return json_reply({"decision": body.decision})


async def _choose_agent(
    runs: Runs, caller: Caller, named: str, thread_id: str
) -> tuple[RegisteredAgent, Thread | None]:
    """Pick the named agent, or else the thread's last. Also returns the thread if it was read."""
    registry = runs.supervisor.registry
    if named or not thread_id or len(registry.agents) < 2:
        return registry.find(named), None
    thread = await runs.thread(thread_id, caller.user_id)
    if thread is None:
        raise ThreadNotFound(thread_id)
    return registry.of_thread(thread.messages), thread


async def _resume(request: web.Request, stream_id: str, after: int) -> web.StreamResponse:
    run = await runs_of(request).find(stream_id, get_caller(request))
    if run is None:
        raise NotFound("Stream not found, or ended too long ago. Its thread has the answer.")
    return await send_events(request, run, ChatEncoder(run.id), after)


def _last_event(request: web.Request) -> tuple[str, int]:
    found = _EVENT_ID.fullmatch(request.headers["Last-Event-ID"].strip())
    if not found:
        raise RequestError("Last-Event-ID must be <streamId>:<sequence_number>")
    return found[1], int(found[2])


def _require(field: str, value: str) -> None:
    if not value:
        raise InvalidField(field, f"{field} is required")
