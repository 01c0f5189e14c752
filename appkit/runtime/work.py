"""Carries out a run's steps: it starts jobs, writes notes, and hands sub-agents their tasks."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from appkit.concurrency.pacing import QUICK_CHARS, off_loop_if_long
from appkit.core import history, notes
from appkit.core.hooks import Hooks
from appkit.core.messages import Message, now, now_ms
from appkit.core.spans import UNTRACED, Span
from appkit.core.tools import Tool
from appkit.errors import AppKitError, ToolError
from appkit.registry.registry import RegisteredAgent
from appkit.runtime import steps
from appkit.runtime.approvals import request_for
from appkit.runtime.calls import ToolJob, checked_arguments, settle_invalid
from appkit.runtime.failures import text_of
from appkit.runtime.hooking import screened
from appkit.runtime.jobs import GiveUpReason, Job, JobContext
from appkit.runtime.log import Call
from appkit.runtime.recorder import message_in
from appkit.runtime.replying import ModelJob
from appkit.runtime.steps import (
    DENIED,
    NOBODY_TO_ASK,
    NOT_RUN,
    Ask,
    CallModel,
    RunCalls,
    Settle,
    Write,
)

T = TypeVar("T")

Check = Callable[[JobContext, Call, Tool], T]  # it changes nothing, so any thread may call it


class Work:
    """The jobs and spans of one open run. Its stream calls `next_step`, and then `do`."""

    def __init__(
        self,
        context: JobContext,
        question: Sequence[Message],
        attended: bool,
        on_change: Callable[[], None],
    ) -> None:
        self.context = context
        self.jobs: dict[str, Job] = {}  # by the id of their call or their conversation
        self._checked: dict[tuple[Check[object], str], Any] = {}  # by `long_check`, for `do`
        self._attended, self._on_change = attended, on_change
        self.awake_since = now_ms()  # sub-agents' time limits count from here at the earliest
        services, log = context.services, context.recorder.log
        self._terms = steps.Terms(
            services.limits,
            services.approval,
            context.caller.user_id,
            context.principals,
            services.times_sub_agents,
        )
        root = services.tracer.start(
            log.opened.agent,
            question,
            context.caller,
            context.thread_id,
            log.opened.mlflow_run_id,
        )
        self._spans = {"": [root]}  # by conversation; a sub-agent's is inside that of its call

    def next_step(self) -> steps.Step:
        context, log = self.context, self.context.recorder.log
        token_lost = log.opened.had_token and context.caller.token is None
        moment = steps.Moment(now_ms(), self.jobs, token_lost, self.awake_since)
        return steps.next_step(log, context.agent, self._terms, moment)

    def long_check(self, step: steps.Step) -> Awaitable[None] | None:
        """The check of calls' arguments that must come before `do`, if it needs a thread."""
        check: Check[object]
        if isinstance(step, RunCalls):
            check, calls = checked_arguments, step.calls
        elif isinstance(step, Ask):
            check, calls = request_for, [(step.call, step.tool)]
        else:
            return None
        unchecked = [(call, tool) for call, tool in calls if (check, call.id) not in self._checked]
        chars = sum(call.chars for call, _ in unchecked)
        return self._check_in_thread(check, unchecked, chars) if chars >= QUICK_CHARS else None

    def do(self, step: CallModel | RunCalls | Ask | Settle | Write) -> None:
        match step:
            case CallModel(conversation, agent):
                span = self._span(conversation.id)
                self._start(conversation.id, ModelJob(self.context, conversation, agent, span))
            case RunCalls(agent, calls):
                self._run(agent, calls)
            case Ask(call, tool):
                self._ask(call, tool)
            case Settle(call, output, disposition):
                self.context.recorder.settle(call, output, disposition)
                for span in reversed(self._spans.pop(call.id, ())):
                    span.end(output, None if disposition == "ok" else output)
            case Write(notes.Stopped() as stop):
                self.stop(stop)
            case Write(note):
                self.context.recorder.note(note)

    def stop(self, stop: notes.Stopped) -> None:
        """Stop an agent and those below it, unless it is stopped already."""
        recorder = self.context.recorder
        if not recorder.log.conversations[stop.call_id].stopped:
            recorder.note(stop)
        for job in self.jobs.values():
            lineage = recorder.log.conversations[job.conversation_id].lineage
            if stop.call_id in lineage and not job.outlasts_stop:
                job.give_up("stopped")

    def give_up(self, why: GiveUpReason) -> None:
        for job in self.jobs.values():
            job.give_up(why)

    def end_trace(self, error: str | None) -> str | None:
        """End all open spans, and return the trace's id. A resumed run starts a new trace."""
        if not self._spans or self._spans[""][0] is UNTRACED:
            return None
        spans, self._spans = [span for pair in self._spans.values() for span in pair], {}
        with suppress(Exception):  # a trace must not keep a run from ending
            for span in reversed(spans[1:]):
                span.end(None, error)
            text = history.answer_text(self.context.recorder.log.top.replies)
            spans[0].end({"role": "assistant", "content": text}, error)
        return spans[0].trace_id

    async def _check_in_thread(
        self, check: Check[object], calls: list[tuple[Call, Tool]], chars: int
    ) -> None:
        def check_all() -> dict[tuple[Check[object], str], object]:
            return {(check, call.id): check(self.context, call, tool) for call, tool in calls}

        self._checked |= await off_loop_if_long(chars, check_all)

    def _result_of(self, check: Check[T], call: Call, tool: Tool) -> T:
        known: T | None = self._checked.pop((check, call.id), None)
        return check(self.context, call, tool) if known is None else known

    def _ask(self, call: Call, tool: Tool) -> None:
        match self._result_of(request_for, call, tool):
            case ToolError() as error:
                settle_invalid(self.context, call, error)
            case notes.Asked() if not self._attended:
                denial = f"{DENIED.format(tool.name)} {NOBODY_TO_ASK}"
                self.context.recorder.settle(call, denial, "denied")
            case note:
                self.context.recorder.note(note)

    def _run(self, agent: RegisteredAgent, calls: list[tuple[Call, Tool]]) -> None:
        context, may_write = self.context, []
        for call, tool in calls:
            if isinstance(arguments := self._result_of(checked_arguments, call, tool), ToolError):
                settle_invalid(context, call, arguments)
                continue
            hooks = context.hooks_of(call.conversation_id)
            if tool.sub_agent is not None:
                self._delegate(call, agent.children[tool.sub_agent], arguments["input"], hooks)
                continue
            span = self._span(call.conversation_id)
            self._start(call.id, ToolJob(context, call, tool, arguments, agent.id, hooks, span))
            if tool.effect != "read":  # a tool with no marks may be a write that nobody marked
                may_write.append(call.id)
        # The jobs have not run yet, since nothing has awaited. Each waits for this note's commit.
        if may_write:
            first = calls[0][1]
            at = now() if first.gated else None
            context.recorder.note(notes.Began(tuple(may_write), first.gated, at, first.is_personal))

    def _delegate(
        self, call: Call, child: RegisteredAgent, task: str, above: Sequence[Hooks]
    ) -> None:
        if own := [hooks for hooks in child.definition.hooks if hooks not in above]:
            self._start(call.id, _ScreeningJob(self.context, call, child.id, task, own))
        else:
            _open_conversation(self.context, call, child.id, task)

    def _start(self, key: str, job: Job) -> None:
        self.jobs[key] = job
        job.start(partial(self._finished, key))

    def _finished(self, key: str) -> None:
        del self.jobs[key]
        if stop := self.context.recorder.log.top.stopped:  # this job may have stopped the whole run
            self.stop(stop)
        self._on_change()

    def _span(self, conversation_id: str) -> Span:
        if conversation_id not in self._spans:
            log = self.context.recorder.log
            call, child = log.calls[conversation_id], log.conversations[conversation_id]
            assert child.origin
            outer = self._span(call.conversation_id).child(
                "TOOL", call.record.name, call.record.args
            )
            inner = outer.child("AGENT", child.origin.agent, {"input": child.messages[0].content})
            self._spans[conversation_id] = [outer, inner]
        return self._spans[conversation_id][-1]


def _open_conversation(context: JobContext, call: Call, agent_id: str, task: str) -> None:
    """Give a sub-agent its task. The `Delegated` note starts its conversation in the log."""
    note, task = notes.Delegated(call.id, agent_id), task if task.strip() else "(no input)"
    context.recorder.add(message_in(call.id, "user", task, note=note))


class _ScreeningJob(Job):
    """Passes a task through the sub-agent's own `on_message` hooks, then delegates it."""

    def __init__(
        self, context: JobContext, call: Call, agent_id: str, task: str, hooks: Sequence[Hooks]
    ) -> None:
        super().__init__(context)
        self.conversation_id = call.conversation_id
        self._call, self._agent_id, self._task_text, self._hooks = call, agent_id, task, hooks

    async def perform(self) -> None:
        ctx = self.context.for_hooks(self._agent_id)
        seconds = self.context.services.limits.tool_call_timeout_ms / 1000
        self._task_text = await screened(self._hooks, ctx, self._task_text, seconds)

    def record(self, error: BaseException | None) -> None:
        if error is None:
            _open_conversation(self.context, self._call, self._agent_id, self._task_text)
        elif self.given_up != "handed_over":
            why = text_of(error) if isinstance(error, AppKitError) else NOT_RUN
            self.context.recorder.settle(self._call, why, "not_run")
