"""The job that gets a model's next reply. It sends as much of the conversation as fits."""

import asyncio
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from appkit.concurrency.pacing import give_way
from appkit.core import notes
from appkit.core.events import Text, Thinking, Trimmed
from appkit.core.messages import Message, Usage, aside_id
from appkit.core.model import (
    Finish,
    FinishReason,
    ModelRequest,
    ServiceError,
    for_log,
    members_of,
    model_name,
    runs_tools,
)
from appkit.core.results.ids import with_result_ids
from appkit.core.spans import Span
from appkit.core.text import result_text
from appkit.core.tools import Toolset
from appkit.errors import AppKitError, ContextTooLong, DaySpent, Refused
from appkit.logs import log
from appkit.registry.registry import RegisteredAgent
from appkit.runtime import window
from appkit.runtime.admission import refuse_if_day_is_spent
from appkit.runtime.failures import report, text_of
from appkit.runtime.jobs import Context, Job
from appkit.runtime.log import Conversation
from appkit.runtime.recorder import message_in
from appkit.runtime.replying import summaries
from appkit.runtime.replying.model_call import ALL, ModelCall, Shown
from appkit.runtime.replying.prompting import base_request
from appkit.runtime.replying.replies import Reply, output_in, read_reply

_CUT_SHORT: dict[FinishReason, notes.Reason] = {
    "length": "max_output_tokens",
    "content_filter": "content_filter",
}


class ModelJob(Job):
    def __init__(
        self, context: Context, conversation: Conversation, agent: RegisteredAgent, span: Span
    ) -> None:
        super().__init__(context)
        self.conversation_id = conversation.id
        self._conversation, self._agent, self._span = conversation, agent, span
        self._call: ModelCall | None = None  # the latest attempt at the reply
        self._is_typed = False  # a typed answer is shown only once it is known to be valid

    async def perform(self) -> None:
        context, recorder = self.context, self.context.recorder
        if context.services.limits.max_daily_tokens_per_user and recorder.log.calls:
            await recorder.saved()  # so that today's usage includes this run's
            await refuse_if_day_is_spent(context.services, context.caller)
        request = await base_request(context, self._conversation, self._agent)
        if runs_tools(self._agent.adapter):
            recorder.note(notes.Consulted(self.conversation_id))
            await recorder.saved()
        self._is_typed = output_in(request.tools) is not None
        text, self._finish = await self._ask_within_window(request)
        self._reply = await read_reply(text, self._finish, request.tools)

    def record(self, error: BaseException | None) -> None:
        recorder, call = self.context.recorder, self._call
        self._call = None  # it refers to this job, and a cycle would keep both in memory
        if error is None:
            assert call
            return self._record_reply(call, self._reply, self._finish)
        if call:
            call.failed(error)
        if self.given_up == "handed_over":  # whoever takes the run makes the call again
            return None
        if call and (call.said or call.thinking or call.spent):
            text, usage = "" if self._is_typed else call.text, call.spent or Usage()
            fields = {"usage": usage, "reasoning": call.thinking}
            recorder.add(message_in(self.conversation_id, "assistant", text, **fields))
        if not self.given_up:
            recorder.note(self._stop_for(error))
        return None

    async def _ask_within_window(self, request: ModelRequest) -> tuple[str, Finish]:
        """Send the conversation, and less of it for as long as the model finds it too long."""
        context, windows = self.context, self.context.services.windows
        key = model_name(self._agent.adapter), context.thread_id
        run_id = context.recorder.log.opened.stream_id
        whole, size = self._conversation.for_model()
        if context.agent and context.agent.takes_result_ids:
            whole, size = with_result_ids(whole, context.recorder.log.results), None
        budget = known = windows.budget(key, run_id)
        fits = size is not None and size <= budget
        messages, trimmed = (
            (whole, None) if fits else await self._fitted(whole, budget, request.tools)
        )
        while True:
            if len(messages) < len(whole):  # so what is left fills the window
                await give_way()
            self._call = call = self._new_call((Thinking,) if self._is_typed else ALL)
            try:
                finish = await call.make(replace(request, messages=messages), trimmed)
                break
            except ContextTooLong as error:
                if call.said:
                    raise
                call.failed(error)
                refused = window.size(messages)
                budget = windows.smaller(key, budget, refused)
                messages, trimmed = await self._fitted(whole, budget, request.tools)
                if window.size(messages) >= refused:
                    raise
        if budget != known:
            windows.remember(key, run_id, max(budget, window.size(messages)))
        return call.text, finish

    async def _fitted(
        self, whole: Sequence[Message], budget: int, tools: Toolset
    ) -> tuple[Sequence[Message], Trimmed | None]:
        """Fit the conversation to the budget: whole, or else summarised, or else cut."""
        conversation, model = self._conversation, model_name(self._agent.adapter)
        aged = window.aged(whole)
        messages, is_summarised = window.fit(aged, budget, tools), False
        # A summary that was made for another model's window is used only if it is needed.
        if len(messages) < len(aged) or (
            conversation.summary and conversation.summary.model == model
        ):
            shorter = await self._summarised(aged, budget, tools)
            if shorter and window.size(shorter) <= max(budget, window.size(messages)):
                messages, is_summarised = shorter, True
        if messages is whole:
            return whole, None
        lost = len(whole) - len(messages), window.shortened(whole, messages)
        return messages, Trimmed(*lost, conversation.origin, is_summarised)

    async def _summarised(
        self, messages: Sequence[Message], budget: int, tools: Toolset
    ) -> Sequence[Message] | None:
        """Replace old turns with the thread's summary, and renew that until the rest fits."""
        while True:
            shorter = summaries.applied(messages, self._conversation.summary)
            fitted = window.fit(shorter, budget, tools)
            if len(fitted) == len(shorter) < len(messages):
                return fitted
            if not await self._summarise(messages, budget, tools):
                return None

    async def _summarise(self, messages: Sequence[Message], budget: int, tools: Toolset) -> bool:
        """Ask the model for a new summary, and note it. Returns whether that worked."""
        context, recorder, model = self.context, self.context.recorder, ""
        if not (recorder.keeps and context.may_summarise) or runs_tools(self._agent.adapter):
            return False

        async def ask(request: ModelRequest) -> str:
            nonlocal model
            await give_way()
            call = self._new_call(())
            try:
                finish, model = await call.make(request), call.model
            except BaseException as error:
                call.failed(error)
                raise
            finally:
                if call.spent:
                    recorder.add(Message("system", "", aside_id(), usage=call.spent))
            return "" if finish.reason == "content_filter" else call.text

        await give_way()
        try:
            made = await summaries.summarise(messages, self._conversation.summary, budget, ask)
        except AppKitError as error:
            made, context.may_summarise = None, False
            log.warning("a thread could not be summarised", why=for_log(error))
        if made:
            text, end = made
            writes = window.writes(messages[:end], tools, budget // 8)
            recorder.note(notes.Summarised(text, writes, messages[end].id, model))
        return made is not None

    def _new_call(self, shown: Shown) -> ModelCall:
        return ModelCall(self, self._agent, self._conversation.origin, self._span, shown)

    def _record_reply(self, call: ModelCall, reply: Reply, finish: Finish) -> None:
        recorder, conversation = self.context.recorder, self._conversation
        if len(members_of(self._agent.adapter)) > 1:
            conversation.model = call.model
        if reply.problem:
            problem = self.context.caller.without_token(reply.problem)
            note = notes.Rejected(reply.text, problem, conversation.id)
            return recorder.add(Message("system", "", aside_id(), usage=call.spent, note=note))
        reasoning = finish.reasoning or call.thinking
        if conversation.rejections and not reply.calls:
            # Later turns do not see the rejected answers, which a signature may cover.
            reasoning = call.thinking
        if self._is_typed and reply.text:
            recorder.emit(Text(reply.text, conversation.origin))
            conversation.output, conversation.value = msgspec.json.decode(reply.text), reply.value
        fields = {"tool_calls": tuple(made for made, _ in reply.calls), "reasoning": reasoning}
        recorder.add(
            message_in(conversation.id, "assistant", reply.text, usage=call.spent, **fields)
        )
        for made, fault in reply.calls:
            if fault:
                output = result_text(f"Invalid arguments for {made.name}: (root): {fault}")
                recorder.settle(recorder.log.calls[made.id], output, "error")
        if not reply.calls and finish.reason in _CUT_SHORT:
            recorder.note(notes.Stopped(_CUT_SHORT[finish.reason], call_id=conversation.id))
        return None

    def _stop_for(self, error: BaseException) -> notes.Stopped:
        if isinstance(error, asyncio.CancelledError):
            return notes.Stopped("interrupted", call_id=self.conversation_id)
        if isinstance(error, Refused):
            return notes.Stopped("content_filter", call_id=self.conversation_id)
        if isinstance(error, DaySpent):  # this stops the whole run, not just a sub-agent
            return notes.Stopped(error=str(error))
        if isinstance(error, AppKitError):
            summary = error.summary if isinstance(error, ServiceError) else None
            return notes.Stopped(None, text_of(error), self.conversation_id, summary)
        production, caller = self.context.services.production, self.context.caller
        text = report(error, "a model call crashed", production, caller)
        return notes.Stopped(error=caller.without_token(text), call_id=self.conversation_id)
