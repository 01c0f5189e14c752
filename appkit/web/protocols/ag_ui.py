"""AG-UI 1.0, which CopilotKit speaks. An approval is an interrupt."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

import msgspec
from aiohttp import web
from msgspec import Meta

from appkit.core import events
from appkit.core.messages import Outcome, ToolCall, timestamp
from appkit.core.notes import CallerTool
from appkit.core.text import to_json
from appkit.errors import InvalidField
from appkit.web.bodies import Id, Remark, in_thread_if_large
from appkit.web.files import described
from appkit.web.identity import get_caller
from appkit.web.protocols import ids, placement, ui_streams
from appkit.web.protocols.client_messages import (
    BOUNDED,
    ClientFile,
    ClientMessage,
    FunctionCall,
    Name,
    role_of,
    unsupported,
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
from appkit.web.sse import CUT_OFF, Payload, send_data

routes = web.RouteTableDef()

_EVENTS = {"text": "TEXT_MESSAGE", "reasoning": "REASONING_MESSAGE"}


class _Source(Camel):
    type: Literal["data", "url", "file"]
    value: str
    mime_type: Name | None = None


class _Part(Camel, Pausing):
    type: str
    text: str = ""
    source: _Source | None = None
    metadata: Any = None


class _Message(Camel, Pausing):
    role: str
    id: str = ""
    content: str | Annotated[list[_Part], BOUNDED] | dict[str, Any] | None = None
    tool_calls: Annotated[list[FunctionCall], BOUNDED] | None = None
    tool_call_id: str | None = None
    error: str | None = None


class _Tool(Camel):
    name: str
    description: str = ""
    parameters: dict[str, Any] | None = None


class _Context(Camel):
    description: str
    value: str


class _Decision(Camel):
    approved: bool
    reason: Remark | None = None
    edited_args: msgspec.Raw = msgspec.Raw(b"null")  # as it was written, to keep every digit


class _Resume(Camel):
    interrupt_id: Id
    status: Literal["resolved", "cancelled"]
    payload: _Decision | None = None

    def reply(self) -> ApprovalReply:
        if self.status == "cancelled":
            return ApprovalReply(self.interrupt_id, approved=False)
        if (decision := self.payload) is None:
            raise InvalidField("resume", "a resolved interrupt needs a payload with `approved`")
        args = bytes(decision.edited_args).decode(errors="replace") if decision.approved else "null"
        edited = None if args == "null" else args
        return ApprovalReply(self.interrupt_id, decision.approved, decision.reason, edited)


class RunInput(Camel):
    thread_id: Annotated[Id, Meta(min_length=1)]
    run_id: Id
    messages: Annotated[list[_Message], BOUNDED] = msgspec.field(default_factory=list)
    tools: list[_Tool] | None = None
    context: list[_Context] | None = None
    state: Any = None
    forwarded_props: dict[str, Any] | None = None
    resume: Annotated[list[_Resume], BOUNDED] | None = None

    def submission(self, agent: str | None) -> Submission:
        return Submission(
            messages=[_decode(m) for m in self.messages if m.role not in ("reasoning", "activity")],
            agent=agent,
            conversation=self.thread_id,
            attended=True,
            instructions="\n\n".join(f"{c.description}:\n{c.value}" for c in self.context or ()),
            inputs=(self.forwarded_props or {}) | ({"state": self.state} if self.state else {}),
            tools=[CallerTool(t.name, t.description, t.parameters or {}) for t in self.tools or ()],
        ).system_as_instructions()


def _decode(message: _Message) -> ClientMessage:
    content = message.content or []
    if isinstance(content, dict):
        raise InvalidField("messages", "a message's content is a string or a list")
    texts = [message.error] if message.error else []  # first, because a long result is cut
    files = []
    for part in [_Part("text", content)] if isinstance(content, str) else content:
        if part.type == "text":
            texts.append(part.text)
        elif part.type in ("image", "document") and (source := part.source):
            name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
            data, file_id = ("", source.value) if source.type == "file" else (source.value, None)
            files.append(ClientFile(data, file_id, name and str(name), source.mime_type))
        else:
            raise unsupported("content", part.type)
    calls = [call.decode() for call in message.tool_calls or ()]
    result = message.tool_call_id or "", bool(message.error)
    return ClientMessage(role_of(message.role), "\n".join(texts), files, calls, *result, message.id)


@routes.post("/api/agents/ag-ui")
async def run_agent(request: web.Request) -> web.StreamResponse:
    async with large_body(request, RunInput) as (body, spool):
        submission = await in_thread_if_large(request, body.submission, request.query.get("agent"))
        sent, replies = submission.messages, [entry.reply() for entry in body.resume or ()]
        spool.require_whole("resume", replies)
        # The client must answer each interrupt even when its user has moved on to a new message.
        if replies and not await _has_new_message(request, body.thread_id, sent):
            run, progress = await ui_streams.decide(request, body.thread_id, sent, replies)
        elif any(reply.approved for reply in replies):
            raise InvalidField("resume", "an approval cannot come together with a new message")
        else:
            run = (await submit(request, body, spool, submission)).run
            progress = await ui_streams.from_start(run)
    return await send_data(request, run, _Encoder(request, progress, body.thread_id, body.run_id))


def error_reply(request: web.Request, problem: Problem) -> web.Response:
    return problem.reply(_error(problem.message, str(problem.status)))


async def _has_new_message(
    request: web.Request, conversation: str, sent: Sequence[ClientMessage]
) -> bool:
    if not sent or sent[-1].role != "user":
        return False
    if any(message.role == "assistant" for message in sent):
        return True
    # With no answer before it, this may be the very message that the run is answering.
    prefix = ids.conversation_prefix(get_caller(request).user_id, conversation)
    return (await placement.in_conversation(request, prefix, sent)).is_at_end


class _Encoder(UiEncoder):
    def __init__(
        self, request: web.Request, progress: Progress, thread_id: str, run_id: str
    ) -> None:
        super().__init__(request, progress)
        self._run = {"threadId": thread_id, "runId": run_id}
        self._message_id = ""  # of the assistant's message that takes this step's calls
        self._step_parts: list[str] = []

    def opening(self, event: events.Started) -> Payloads:
        yield {"type": "RUN_STARTED", **self._run, "protocolVersion": "1.0"}
        yield self.custom("metadata", self._about_run())

    def step(self, step_id: str) -> Payloads:
        self._message_id, self._step_parts = step_id, []
        return ()

    def begin(self, kind: PartKind, part_id: str) -> Payloads:
        self._step_parts.append(part_id)
        if kind == "text":
            self._message_id = part_id
        else:
            yield {"type": "REASONING_START", "messageId": part_id}
        role = "assistant" if kind == "text" else "reasoning"
        yield {"type": f"{_EVENTS[kind]}_START", "messageId": part_id, "role": role}

    def delta(self, kind: PartKind, part_id: str, text: str) -> Payload:
        return {"type": f"{_EVENTS[kind]}_CONTENT", "messageId": part_id, "delta": text}

    def end(self, kind: PartKind, part_id: str) -> Payloads:
        yield {"type": f"{_EVENTS[kind]}_END", "messageId": part_id}
        if kind == "reasoning":
            yield {"type": "REASONING_END", "messageId": part_id}

    def take_back(self) -> Payloads:
        yield self.custom("resumed", {"discardedMessageIds": self._step_parts})
        yield from self.step(self._next_id())

    def call(self, call: ToolCall, is_callers: bool) -> Payloads:
        named = {"toolCallName": call.name, "parentMessageId": self._message_id}
        yield {"type": "TOOL_CALL_START", "toolCallId": call.id, **named}
        yield {"type": "TOOL_CALL_ARGS", "toolCallId": call.id, "delta": to_json(call.args)}
        yield {"type": "TOOL_CALL_END", "toolCallId": call.id}

    def result(self, event: events.ToolReturned) -> Payloads:
        yield {
            "type": "TOOL_CALL_RESULT",
            "messageId": f"result_{event.call_id}",
            "toolCallId": event.call_id,
            "content": event.output,
            "metadata": {"disposition": event.disposition or ("error" if event.is_error else "ok")},
        }

    def files(self, event: events.ToolReturned) -> Payloads:
        files = described(self._request, event.files)
        yield self.custom("files", {"toolCallId": event.call_id, "files": files})

    def approval(self, event: events.ApprovalPending, pauses: bool) -> Payloads:
        if not pauses:
            return
        fields = {"approved": {"type": "boolean"}, "reason": {"type": "string"}}
        fields |= {"editedArgs": {"type": "object"}} if event.editable else {}
        interrupt = {
            "id": event.approval_id,
            "reason": "tool_call",
            "message": f"Allow {event.call.name}?",
            "toolCallId": event.call.id,
            "responseSchema": {"type": "object", "properties": fields, "required": ["approved"]},
            "expiresAt": timestamp(event.expires_at),
            "metadata": {"annotations": event.annotations},
        }
        outcome = {"type": "interrupt", "interrupts": [interrupt]}
        yield {"type": "RUN_FINISHED", **self._run, "outcome": outcome}

    def resolved(self, event: events.ApprovalResolved) -> Payloads:
        return ()  # the call's result says it

    def custom(self, name: str, value: object) -> Payload:
        return {"type": "CUSTOM", "name": f"appkit.{name}", "value": value}

    def ending(self, outcome: Outcome) -> Payloads:
        if outcome.sources:
            yield self.custom("sources", outcome.sources)
        if outcome.has_output:
            yield self.custom("output", {"output": outcome.output})
        if outcome.trace_id:
            yield self.custom("metadata", {"mlflowTraceId": outcome.trace_id})
        usage = {"usage": [_usage(outcome)]}
        if outcome.reason in ("cancelled", "interrupted"):
            yield {"type": "RUN_FINISHED", **self._run, "outcome": {"type": "cancelled"}, **usage}
        elif outcome.status != "completed":
            text = outcome.error or f"The answer was cut short ({outcome.reason})."
            yield _error(text, outcome.reason or "failed") | usage
        else:
            handed = [call.id for call in outcome.handed_back]
            success = {"type": "success", **({"pendingToolCallIds": handed} if handed else {})}
            # The protocol allows no `result` that is null.
            result = {} if outcome.output is None else {"result": outcome.output}
            yield {"type": "RUN_FINISHED", **self._run, "outcome": success, **result, **usage}

    def cut_off(self) -> Iterator[object]:
        yield _error(CUT_OFF, "503")


def _usage(outcome: Outcome) -> Payload:
    usage = outcome.usage
    return {
        **({"model": outcome.model} if outcome.model else {}),
        "inputTokens": usage.input_tokens,
        "outputTokens": usage.output_tokens,
        "totalTokens": usage.total_tokens,
        "reasoningTokens": usage.reasoning_tokens,
        "cachedInputTokens": usage.cached_tokens,
    }


def _error(text: str, code: str) -> Payload:
    return {"type": "RUN_ERROR", "message": text, "code": code}
