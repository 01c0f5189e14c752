"""The AI SDK's UI message stream, which `useChat` reads."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta

from appkit.core import events
from appkit.core.messages import Outcome, Source, ToolCall
from appkit.core.notes import CallerTool
from appkit.core.text import from_model_json
from appkit.runtime.answer import went_wrong
from appkit.web.bodies import Id, Remark, in_thread_if_large
from appkit.web.context import path_id
from appkit.web.files import url_of
from appkit.web.protocols import ui_streams
from appkit.web.protocols.ai_sdk_resume import last_message
from appkit.web.protocols.client_messages import (
    BOUNDED,
    ClientCall,
    ClientFile,
    ClientMessage,
    Name,
    role_of,
)
from appkit.web.protocols.large_bodies import Pausing, large_body
from appkit.web.protocols.submission import Submission, submit
from appkit.web.protocols.ui_streams import (
    ApprovalReply,
    Camel,
    PartKind,
    Payloads,
    Progress,
    UiEncoder,
)
from appkit.web.replies import Problem
from appkit.web.sse import CUT_OFF, DONE, Payload, send_data

routes = web.RouteTableDef()

_HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
# A line break would end the event, and the client fails on an object with either of these keys.
_ONLY_AS_TEXT = "\n", "\r", '"__proto__":', '"prototype":'
_FINISH_REASONS = {
    "max_output_tokens": "length",
    "max_steps": "length",
    "content_filter": "content-filter",
}


class _Approval(Camel):
    id: Id
    approved: bool | None = None
    reason: Remark | None = None


class _Part(Camel, Pausing):
    type: Name
    text: str = ""
    url: str = ""
    filename: str | None = None
    media_type: Name | None = None
    tool_call_id: str = ""
    tool_name: Name = ""
    state: str = ""
    input: msgspec.Raw = msgspec.Raw(b"{}")
    output: msgspec.Raw = msgspec.Raw(b'""')
    error_text: str | None = None
    approval: _Approval | None = None

    def call(self) -> ClientCall:
        name = self.tool_name or self.type.removeprefix("tool-")
        return ClientCall(self.tool_call_id, name, bytes(self.input).decode(errors="replace"))

    def result(self) -> ClientMessage:
        data = b'"The user denied it."' if self.state == "output-denied" else bytes(self.output)
        output = from_model_json(data) if data[:1] == b'"' else data.decode(errors="replace")
        text, is_error = self.error_text or output, self.state == "output-error"
        return ClientMessage("tool", text, call_id=self.tool_call_id, is_error=is_error)


class _Message(Camel, Pausing):
    role: str
    parts: Annotated[list[_Part], BOUNDED]
    id: str = ""
    metadata: Any = None


class _Tool(Camel):
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    parameters: dict[str, Any] | None = None  # as assistant-ui names it


class ChatRequest(Camel):
    id: Annotated[Id, Meta(min_length=1)]
    messages: Annotated[list[_Message], Meta(min_length=1), BOUNDED]
    # These come from the transport's `body`.
    agent: Id | None = None
    system: str | None = None
    inputs: dict[str, Any] | None = None
    tools: dict[str, _Tool] | None = None

    def submission(self, agent: str | None) -> Submission:
        return Submission(
            messages=[item for message in self.messages for item in _decode(message)],
            agent=agent or self.agent,
            conversation=self.id,
            attended=True,
            instructions=self.system or "",
            inputs=self.inputs or {},
            tools=[
                CallerTool(name, tool.description or "", tool.input_schema or tool.parameters or {})
                for name, tool in (self.tools or {}).items()
            ],
        ).system_as_instructions()

    def replies(self) -> list[ApprovalReply]:
        """List the decisions in the last message. Any earlier message's run is over."""
        parts = (p for p in self.messages[-1].parts if p.state == "approval-responded")
        answers = (part.approval for part in parts if part.approval)
        return [ApprovalReply(a.id, a.approved is True, a.reason) for a in answers]


def _decode(message: _Message) -> Iterator[ClientMessage]:
    """Split a message. The AI SDK has one for a whole answer; we have one per step and result."""
    if (role := role_of(message.role)) != "assistant":
        sent = [p for p in message.parts if p.type == "file"]
        files = [ClientFile(p.url, None, p.filename, p.media_type) for p in sent]
        yield ClientMessage(role, _text(message.parts), files, id=message.id)
        return
    # A message that goes on after the client's own tools keeps its id, and gets new metadata.
    about = message.metadata if isinstance(message.metadata, dict) else {}
    latest = str(about.get("responseId") or message.id)
    steps = groupby(message.parts, lambda part: part.type == "step-start")
    for parts in [[*parts] for is_border, parts in steps if not is_border] or [[]]:
        tools = [p for p in parts if p.type == "dynamic-tool" or p.type.startswith("tool-")]
        yield ClientMessage(role, _text(parts), (), [part.call() for part in tools], id=latest)
        yield from (part.result() for part in tools if part.state.startswith("output-"))


def _text(parts: list[_Part]) -> str:
    return "\n".join(part.text for part in parts if part.type == "text")


@routes.post("/api/agents/ai-sdk")
async def chat(request: web.Request) -> web.StreamResponse:
    async with large_body(request, ChatRequest) as (body, spool):
        submission = await in_thread_if_large(request, body.submission, request.query.get("agent"))
        if replies := body.replies():
            run, progress = await ui_streams.decide(request, body.id, submission.messages, replies)
        else:
            run = (await submit(request, body, spool, submission)).run
            progress = await ui_streams.from_start(run)
    is_new = body.messages[-1].role != "assistant"
    return await send_data(request, run, _Encoder(request, progress, is_new), _HEADERS)


@routes.get("/api/agents/ai-sdk/{id}/stream", allow_head=False)
async def resume(request: web.Request) -> web.StreamResponse:
    if (replay := await last_message(request, path_id(request))) is None:
        return web.Response(status=204)
    progress = await ui_streams.from_start(replay.run, replay.before)
    encoder = _Encoder(request, progress, is_new=True, message_id=replay.message_id)
    return await send_data(request, replay.run, encoder, _HEADERS)


def error_reply(request: web.Request, problem: Problem) -> web.Response:
    """The client makes the whole body its error's message."""
    return web.Response(text=problem.message, status=problem.status, headers=problem.headers)


class _Encoder(UiEncoder):
    def __init__(
        self, request: web.Request, progress: Progress, is_new: bool, message_id: str | None = None
    ) -> None:
        super().__init__(request, progress)
        self._is_new = is_new  # false if the stream goes on with the client's last message
        self._message_id = message_id  # if it is not the response's id
        self._in_step = False
        self._asked: dict[str, str] = {}  # approvals' ids, by their calls'

    def opening(self, event: events.Started) -> Payloads:
        named = {"messageId": self._message_id or event.response_id} if self._is_new else {}
        yield {"type": "start", **named, "messageMetadata": self._about_run()}

    def step(self, step_id: str) -> Payloads:
        yield from self._finish_step()
        self._in_step = True
        yield {"type": "start-step"}

    def begin(self, kind: PartKind, part_id: str) -> Payloads:
        yield {"type": f"{kind}-start", "id": part_id}

    def delta(self, kind: PartKind, part_id: str, text: str) -> Payload:
        return {"type": f"{kind}-delta", "id": part_id, "delta": text}

    def end(self, kind: PartKind, part_id: str) -> Payloads:
        yield {"type": f"{kind}-end", "id": part_id}

    def take_back(self) -> Payloads:
        yield {"type": "reset-step"}

    def call(self, call: ToolCall, is_callers: bool) -> Payloads:
        fields = {"toolCallId": call.id, "toolName": call.name, "input": call.args}
        yield {"type": "tool-input-available", **fields, "providerExecuted": not is_callers}

    def result(self, event: events.ToolReturned) -> Payloads:
        call = {"toolCallId": event.call_id}
        was_refused = event.disposition in ("denied", "expired", "cancelled")
        if was_refused and event.call_id in self._asked and not event.is_error:
            yield {"type": "tool-output-denied", **call}
        elif went_wrong(event):
            yield {"type": "tool-output-error", **call, "errorText": event.output}
        else:
            yield {"type": "tool-output-available", **call, "output": _value(event.output)}

    def files(self, event: events.ToolReturned) -> Payloads:
        for file in event.files:
            about = {"mediaType": file.media_type, "filename": file.name}
            yield {"type": "file", "url": url_of(self._request, file), **about}

    def approval(self, event: events.ApprovalPending, pauses: bool) -> Payloads:
        self._asked[event.call.id] = event.approval_id
        ids = {"approvalId": event.approval_id, "toolCallId": event.call.id}
        yield {"type": "tool-approval-request", **ids}
        yield from self._finish({"finishReason": "tool-calls"}) if pauses else ()

    def resolved(self, event: events.ApprovalResolved) -> Payloads:
        asked, approved = event.approval_id, event.decision == "approve"
        is_known = any(reply[:2] == (asked, approved) for reply in self._progress.replies)
        if asked in self._asked.values() and not is_known:
            yield {"type": "tool-approval-response", "approvalId": asked, "approved": approved}

    def custom(self, name: str, value: object) -> Payload:
        return {"type": f"data-{name}", "data": value}

    def ending(self, outcome: Outcome) -> Payloads:
        yield from map(_source, outcome.sources)
        facts = {
            "status": outcome.status,
            "reason": outcome.reason,
            "usage": outcome.usage,
            "model": outcome.model,
            "mlflowTraceId": outcome.trace_id,
        }
        metadata = {name: fact for name, fact in facts.items() if fact is not None}
        metadata |= {"output": outcome.output} if outcome.has_output else {}
        reason = "tool-calls" if outcome.handed_back else "stop"
        if outcome.error:
            reason = "error"
            yield {"type": "error", "errorText": outcome.error}
        elif outcome.reason:
            reason = _FINISH_REASONS.get(outcome.reason, "other")
        yield from self._finish({"finishReason": reason, "messageMetadata": metadata})

    def cut_off(self) -> Iterator[object]:
        yield {"type": "error", "errorText": CUT_OFF}

    def _finish_step(self) -> Payloads:
        return [{"type": "finish-step"}] if self._in_step else []

    def _finish(self, fields: Payload) -> Payloads:
        return [*self._finish_step(), {"type": "finish", **fields}, DONE]


def _value(output: str) -> object:
    """Pass a tool's JSON on as JSON, not as text, so that a page can render its fields."""
    if output.startswith(("{", "[")) and not any(text in output for text in _ONLY_AS_TEXT):
        with suppress(ValueError, RecursionError):
            return msgspec.json.decode(output, type=msgspec.Raw)
    return output


def _source(source: Source) -> Payload:
    fields = {"sourceId": str(source.number), "title": source.title}
    if source.url:
        return {"type": "source-url", "url": source.url, **fields}
    return {"type": "source-document", "mediaType": "text/plain", **fields}
