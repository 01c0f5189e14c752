"""One request to a model, through the hooks, and the reading of its reply.

`ModelCall` streams the reply to the run's readers as it comes. Once it is whole, `read_reply` reads
it as text, tool calls or a typed answer.
"""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec.structs import replace

from appkit.concurrency.pacing import off_loop_if_long
from appkit.core.arguments.parsing import read_arguments
from appkit.core.events import FellBack, Notice, Origin, Retrying, Text, Thinking, Trimmed
from appkit.core.hooks import overriding
from appkit.core.messages import Reasoning, ToolCall, Usage, new_id
from appkit.core.model import Finish, ModelEvent, ModelRequest, RequestedCall, checked, model_name
from appkit.core.output import FINAL_ANSWER, Output
from appkit.core.spans import Span
from appkit.core.text import well_formed
from appkit.core.tools import Toolset
from appkit.errors import ModelError
from appkit.models import media
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.attachments import with_files
from appkit.runtime.failures import text_of
from appkit.runtime.hooking import through_model_hooks
from appkit.runtime.jobs import Job

MAX_REPLY_CHARS = 4 << 20
CALL_CHARS = 100  # reading a call costs as much as this many characters of arguments
CUT_OFF = "the reply reached its token limit in mid-call. Try again, more briefly."

Shown = tuple[type[Text | Thinking], ...]

TEXT_AND_THINKING = Text, Thinking

_files_of = attrgetter("files")


class ModelCall:
    """One request to a model. It collects the reply, so a failed call keeps its partial text."""

    def __init__(
        self, job: Job, agent: RegisteredAgent, origin: Origin | None, span: Span, shown: Shown
    ) -> None:
        """Readers get only the kinds of event that are `shown`."""
        self.model = model_name(agent.adapter)  # with fallbacks, the one that was asked last
        self.said: list[str] = []
        self.spent: Usage | None = None
        self._thought: list[str] = []
        self._job, self._agent, self._origin, self._shown = job, agent, origin, shown
        self._parent_span = span
        self._span: Span | None = None

    @property
    def text(self) -> str:
        return "".join(self.said)

    @property
    def thinking(self) -> tuple[Reasoning, ...]:
        return (Reasoning("".join(self._thought)),) if self._thought else ()

    async def make(self, request: ModelRequest, trimmed: Trimmed | None = None) -> Finish:
        """Send the request and stream its reply.

        `trimmed` is emitted once the model has answered.
        """
        job, emit, origin = self._job, self._job.context.recorder.emit, self._origin
        self._span = self._parent_span.child("CHAT_MODEL", self.model, request)
        sent, context = request, job.context
        if any(map(_files_of, request.messages)):
            sent = await with_files(request, context.files, self.notify, context.file_screen)
        chars, finish = 0, None
        async with aclosing(self._events(sent)) as events:
            async for event in events:
                if job.given_up:  # the adapter, or a library under it, swallowed the cancel
                    raise asyncio.CancelledError
                if trimmed:
                    emit(trimmed)
                    trimmed = None
                if isinstance(event, TEXT_AND_THINKING):
                    text = well_formed(event.text)
                    if (chars := chars + len(text)) > MAX_REPLY_CHARS:
                        raise ModelError(f"The model's reply is over {MAX_REPLY_CHARS} characters.")
                    if text:
                        (self.said if isinstance(event, Text) else self._thought).append(text)
                    if text and isinstance(event, self._shown):
                        emit(type(event)(text, origin))
                elif isinstance(event, Retrying):
                    emit(event)
                elif isinstance(event, Notice):
                    self.notify(event)
                elif isinstance(event, FellBack):
                    self._fall_back(event, request)
                else:
                    finish = checked(self._agent.adapter, event)
        if finish is None:
            raise self._unfinished()
        span, self._span, self.spent = self._span, None, self.spent or finish.usage
        self.model = finish.model or self.model
        span.end({"content": self.text, "tool_calls": finish.calls}, usage=finish.usage)
        return finish

    def failed(self, error: BaseException) -> None:
        span, self._span = self._span, None
        if span:
            span.fail(error, self.text)

    def notify(self, notice: Notice) -> None:
        context = self._job.context
        if notice not in context.notices:
            context.notices.append(notice)
            context.recorder.emit(notice)

    def _fall_back(self, event: FellBack, request: ModelRequest) -> None:
        self.failed(ModelError(f"The model is down, so {event.model} was asked."))
        self.model = event.model
        self._span = self._parent_span.child("CHAT_MODEL", self.model, request)
        self._job.context.recorder.emit(replace(event, origin=self._origin))

    def _events(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        context = self._job.context
        hooks = context.hooks_of(self._job.conversation_id)
        if around := hooks and overriding(hooks, "around_model"):
            ctx = context.for_hooks(self._agent.id)
            return through_model_hooks(around, ctx, self._counted_events, request)
        return self._from_model(request)

    def _from_model(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        events, output = media.run(self._agent.adapter, request), output_in(request.tools)
        return _with_answer_as_text(events, output) if output else events

    async def _counted_events(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        """Count the tokens of every request, even if a hook drops the reply or asks twice."""
        finished = False
        async with aclosing(self._from_model(request)) as events:
            async for event in events:
                # Checked before the hooks see it, or they would be blamed for passing it on.
                if isinstance(event := checked(self._agent.adapter, event), Finish):
                    self.spent, finished = event.usage + (self.spent or Usage()), True
                yield event
        if not finished:
            raise self._unfinished()

    def _unfinished(self) -> ModelError:
        return ModelError(f"The adapter {self.model} ended without Finish.")


async def _with_answer_as_text(
    events: AsyncGenerator[ModelEvent, None], output: Output
) -> AsyncGenerator[ModelEvent, None]:
    """Rewrite a typed agent's reply: its answer becomes the text, and prose thinking.

    Hooks get the reply in this form, so a hook that checks the text checks the answer.
    """
    said, chars = [], 0
    async with aclosing(events):
        async for event in events:
            if isinstance(event, Text) and (chars := chars + len(event.text)) <= MAX_REPLY_CHARS:
                said.append(event.text)
            elif isinstance(event, Text):
                yield Text("".join([*said, event.text]))  # `ModelCall` will refuse this as too long
            elif isinstance(event, Finish):
                for part in await _answer_and_rest("".join(said), event, output):
                    yield part
            else:
                yield event


async def _answer_and_rest(said: str, finish: Finish, output: Output) -> list[ModelEvent]:
    if not finish.calls and finish.reason == "stop":
        return [Text(said), finish]
    parts: list[ModelEvent] = [Thinking(said)] if said.strip() else []
    if parts and finish.reasoning:
        finish = replace(finish, reasoning=(*finish.reasoning, Reasoning(well_formed(said))))
    # An answer that comes with other calls was given without their results, so it is left out.
    others = tuple(call for call in finish.calls if call.name != FINAL_ANSWER)
    if others or finish.reason != "stop":
        return [*parts, replace(finish, calls=others)]
    if len(finish.calls) > 1:
        return [*parts, finish]
    arguments = finish.calls[0].arguments
    answer = await off_loop_if_long(len(arguments), output.said_in, arguments)
    return [*parts, Text(answer), replace(finish, calls=())]


# Reading the whole reply.


class ParsedReply(NamedTuple):
    text: str
    calls: list[tuple[ToolCall, str | None]]  # each with its fault, if it has one
    value: Any = None  # a typed answer, in the user's type
    problem: str | None = None  # why `text` is not a valid typed answer


def output_in(tools: Toolset) -> Output | None:
    return tool if isinstance(tool := tools.get(FINAL_ANSWER), Output) else None


async def read_reply(text: str, finish: Finish, tools: Toolset) -> ParsedReply:
    if not (finish.calls or output_in(tools)):
        return ParsedReply(text, [])
    chars = len(text) + sum(len(call.arguments) + CALL_CHARS for call in finish.calls)
    return await off_loop_if_long(chars, _read_reply, text, finish, tools)


def _read_reply(text: str, finish: Finish, tools: Toolset) -> ParsedReply:
    wanted = () if finish.reason == "content_filter" else finish.calls
    output = output_in(tools)
    if output and (answers := [call.arguments for call in wanted if call.name == FINAL_ANSWER]):
        said = well_formed("\n".join(answers))
        return ParsedReply(said, [], problem=f"{FINAL_ANSWER} was called more than once")
    calls = [_read_call(call, tools, finish.reason == "length") for call in wanted]
    if not output or calls or finish.reason != "stop":
        return ParsedReply("" if output else text, calls)
    try:
        answer, value = output.read(text)
    except Exception as error:  # a validator of the user's may raise anything
        return ParsedReply(text, [], problem=text_of(error))
    return ParsedReply(answer, [], value)


def _read_call(wanted: RequestedCall, tools: Toolset, cut_off: bool) -> tuple[ToolCall, str | None]:
    tool = tools.get(wanted.name)
    shape = tool.shape if tool else None
    args, problem = ({}, CUT_OFF) if cut_off else read_arguments(wanted.arguments, shape)
    # Our own id, because providers repeat theirs or leave them out.
    call_id = f"call_{new_id().replace('-', '')}"
    call = ToolCall(call_id, well_formed(wanted.name), args, wanted.signature, wanted.issuer)
    return call, problem if tool else None
