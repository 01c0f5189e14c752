"""The job that gets an agent's next reply.

It builds the system prompt and the tools, sends them with as much of the conversation as fits, and
records the reply or the reason why there is none.
"""

import asyncio
import inspect
from collections.abc import Sequence
from functools import partial

import msgspec
from msgspec.structs import replace

from appkit.concurrency.pacing import HUGE_BYTES, give_way, off_loop_if_many
from appkit.core import notes
from appkit.core.events import Notice, Text, Thinking, Trimmed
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
from appkit.core.output import FINAL_ANSWER
from appkit.core.results.ids import with_result_ids
from appkit.core.spans import Span
from appkit.core.text import result_text, to_json, well_formed
from appkit.core.tools import Toolset
from appkit.errors import AppKitError, ConfigError, ContextTooLong, DaySpent, Refused
from appkit.logs import log
from appkit.models.dialect import prepare_functions
from appkit.models.rewrites import without_unanswered
from appkit.registry.prompt import todays_date
from appkit.registry.registry import RegisteredAgent
from appkit.runtime import window
from appkit.runtime.admission import refuse_if_day_is_spent
from appkit.runtime.attachments import READ_TOOL
from appkit.runtime.failures import report, text_of
from appkit.runtime.jobs import Job, JobContext
from appkit.runtime.log import Conversation
from appkit.runtime.model_call import (
    TEXT_AND_THINKING,
    ModelCall,
    ParsedReply,
    Shown,
    output_in,
    read_reply,
)
from appkit.runtime.recorder import message_in

MAX_INSTRUCTION_CHARS = 1_000_000
FEW_AGENTS = 5  # in a run that has more, the sub-agents take turns to send their requests
ANSWER_BY_CALL = f"Give your answer by calling {FINAL_ANSWER}. Nothing else that you say is shown."
ANSWER_AS_JSON = "Answer with nothing but JSON that fits this schema: {}"
UNANSWERED_LEFT_OUT = (
    "The model was not shown what was refused, or got no answer, in earlier turns."
)

_CUT_SHORT: dict[FinishReason, notes.Reason] = {
    "length": "max_output_tokens",
    "content_filter": "content_filter",
}


class ModelJob(Job):
    def __init__(
        self, context: JobContext, conversation: Conversation, agent: RegisteredAgent, span: Span
    ) -> None:
        super().__init__(context)
        self.conversation_id = conversation.id
        self._conversation, self._agent, self._span = conversation, agent, span
        self._call: ModelCall | None = None  # the latest attempt at the reply
        self._is_typed = False  # a typed answer is shown only once it is known to be valid

    async def perform(self) -> None:
        context, recorder = self.context, self.context.recorder
        if self.conversation_id and len(recorder.log.conversations) > FEW_AGENTS:
            await give_way()
        if context.services.limits.max_daily_tokens_per_user and recorder.log.calls:
            await recorder.saved()  # so that today's usage includes this run's
            await refuse_if_day_is_spent(context.services, context.caller)
        request = await _base_request(context, self._conversation, self._agent)
        await prepare_functions(request.tools)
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
            if isinstance(error, Refused):
                recorder.emit(Notice(self.context.caller.without_token(text_of(error))))
            recorder.note(self._stop_for(error))
        return None

    async def _ask_within_window(self, request: ModelRequest) -> tuple[str, Finish]:
        """Send the conversation, and less of it for as long as it is too long or is refused."""
        context, windows = self.context, self.context.services.windows
        key = model_name(self._agent.adapter), context.thread_id
        run_id = context.recorder.log.opened.stream_id
        whole, size = self._conversation.for_model()
        if context.agent and context.agent.takes_result_ids:
            results = [*context.recorder.log.results]
            whole, size = await off_loop_if_many(whole, with_result_ids, whole, results), None
        budget = known = windows.budget(key, run_id)
        fits = size is not None and size <= budget
        if size and size > HUGE_BYTES:
            await give_way()
        messages, trimmed = (
            (whole, None) if fits else await self._fitted(whole, budget, request.tools)
        )
        has_blanks = False
        while True:
            if len(messages) < len(whole):  # so what is left fills the window
                await give_way()
            self._call = call = self._new_call((Thinking,) if self._is_typed else TEXT_AND_THINKING)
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
            except Refused as refusal:
                # What a hook refused in an earlier turn must not end every later one.
                rest = await off_loop_if_many(messages, without_unanswered, messages)
                if call.said or call.thinking or call.spent or rest == [*messages]:
                    raise
                call.failed(refusal)
                messages, has_blanks = rest, True
        if has_blanks:
            call.notify(Notice(UNANSWERED_LEFT_OUT))
        if budget != known:
            windows.remember(key, run_id, max(budget, window.size(messages)))
        return call.text, finish

    async def _fitted(
        self, whole: Sequence[Message], budget: int, tools: Toolset
    ) -> tuple[Sequence[Message], Trimmed | None]:
        """Fit the conversation to the budget: whole, or else summarised, or else cut."""
        conversation, model = self._conversation, model_name(self._agent.adapter)
        aged = await off_loop_if_many(whole, window.aged, whole)
        messages = await off_loop_if_many(aged, window.fit, aged, budget, tools)
        is_summarised = False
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
            shorter = window.with_summary(messages, self._conversation.summary)
            fitted = await off_loop_if_many(shorter, window.fit, shorter, budget, tools)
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
            made = await window.summarise(messages, self._conversation.summary, budget, ask)
        except AppKitError as error:
            made, context.may_summarise = None, False
            log.warning("a thread could not be summarised", why=for_log(error))
        if made:
            text, end = made
            old = messages[:end]
            writes = await off_loop_if_many(old, window.writes, old, tools, budget // 8)
            recorder.note(notes.Summarised(text, writes, messages[end].id, model))
        return made is not None

    def _new_call(self, shown: Shown) -> ModelCall:
        return ModelCall(self, self._agent, self._conversation.origin, self._span, shown)

    def _record_reply(self, call: ModelCall, reply: ParsedReply, finish: Finish) -> None:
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


async def _base_request(
    context: JobContext, conversation: Conversation, agent: RegisteredAgent
) -> ModelRequest:
    """Build the parts of a request that do not depend on how much history fits.

    The prompt's sections are ordered from those that never change to those that change with each
    run, so that providers can cache its start.
    """
    definition, opened = agent.definition, context.recorder.log.opened
    prompt, tools = agent.prompt_and_tools(context.caller.user_id, context.principals)
    tools = conversation.tools(tools, agent.output)
    sections = [prompt]
    # Such a service cannot call our tools.
    if conversation.extra_tools and runs_tools(agent.adapter):
        tools = Toolset(tool for tool in tools if tool is not READ_TOOL)
    if output := output_in(tools):
        as_json = runs_tools(agent.adapter)  # such a service takes no tools of ours
        sections.append(
            ANSWER_AS_JSON.format(to_json(output.schema)) if as_json else ANSWER_BY_CALL
        )
    if agent.tells_date:
        sections.append(todays_date())
    sections.append(await agent.catalog.private_prompt(context.caller))
    if callable(definition.instructions):
        sections.append(await _instructions(context, conversation, agent))
    if agent.briefings:
        sections += await _briefings(context, agent)
    sections += conversation.past.instructions
    max_tokens, params = definition.max_tokens, dict(definition.generation_params)
    if not conversation.id:  # the caller's wishes are for the agent that it called
        max_tokens, params = opened.max_tokens or max_tokens, params | opened.params
        sections.append(opened.instructions)
    system = "\n\n".join(filter(None, sections))
    return ModelRequest(system, (), tools, max_tokens, params, agent.hosted_tools)


async def _instructions(
    context: JobContext, conversation: Conversation, agent: RegisteredAgent
) -> str:
    """Call the agent's `instructions` function, once a run.

    The text is stored, so a recovered run goes on with the same instructions.
    """
    if conversation.instructions is not None:
        return conversation.instructions
    function, services = agent.definition.instructions, context.services
    assert callable(function)
    call = partial(function, context.for_hooks(agent.id))
    try:
        async with asyncio.timeout(services.limits.tool_call_timeout_ms / 1000):
            is_async = inspect.iscoroutinefunction(function)
            text = call() if is_async else await services.workers.run(context.caller.user_id, call)
            text = await text if inspect.isawaitable(text) else text
    except AppKitError:
        raise
    except Exception as error:
        why = report(error, "instructions raised", services.production, context.caller)
        failed = f"The instructions of '{agent.id}' failed: {why}"
        raise ConfigError(context.caller.without_token(failed)) from None
    if not isinstance(text, str) or len(text) > MAX_INSTRUCTION_CHARS:
        wanted = f"a str, of at most {MAX_INSTRUCTION_CHARS:,} characters"
        raise ConfigError(f"The instructions of '{agent.id}' must return {wanted}.")
    text = well_formed(context.caller.without_token(text))
    context.recorder.note(notes.Instructed(text, conversation.id))
    return text


async def _briefings(context: JobContext, agent: RegisteredAgent) -> list[str]:
    """Fetch what plugins add to the prompt, such as memories, once a run.

    The text is not stored, so a memory that the user deletes leaves no copy.
    """
    if agent not in context.briefings:
        ctx = context.for_hooks(agent.id)
        context.briefings[agent] = [await briefing(ctx) for briefing in agent.briefings]
    return context.briefings[agent]
