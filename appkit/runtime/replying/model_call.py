"""One request to a model, through the hooks, with its reply streamed to the run's readers."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from operator import attrgetter

from msgspec.structs import replace

from appkit.core.events import FellBack, Notice, Origin, Retrying, Text, Thinking, Trimmed
from appkit.core.hooks import overriding
from appkit.core.messages import Reasoning, Usage
from appkit.core.model import (
    Finish,
    ModelEvent,
    ModelRequest,
    checked,
    model_name,
)
from appkit.core.spans import Span
from appkit.core.text import well_formed
from appkit.errors import ModelError
from appkit.models import media
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.attachments import with_files
from appkit.runtime.hooking import through_model_hooks
from appkit.runtime.jobs import Job
from appkit.runtime.replying.replies import MAX_REPLY_CHARS, output_in, with_answer_as_text

Shown = tuple[type[Text | Thinking], ...]

ALL = Text, Thinking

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
            sent = await with_files(request, context.files, self._notify, context.file_screen)
        chars, finish = 0, None
        async with aclosing(self._events(sent)) as events:
            async for event in events:
                if job.given_up:  # the adapter, or a library under it, swallowed the cancel
                    raise asyncio.CancelledError
                if trimmed:
                    emit(trimmed)
                    trimmed = None
                if isinstance(event, ALL):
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
                    self._notify(event)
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

    def _notify(self, notice: Notice) -> None:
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
        return with_answer_as_text(events, output) if output else events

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
