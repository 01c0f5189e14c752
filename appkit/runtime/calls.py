"""One call to a tool's function, whose result says whether it ran, failed or may have written.

A stopped run gives up most calls at once. It waits for a gated one, until that call's own timeout
or the end of the process.
"""

import asyncio
import inspect
from collections.abc import Awaitable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.pacing import off_loop, off_loop_if_long, stagger
from appkit.core.caller import Caller
from appkit.core.history import OUTCOME_UNKNOWN
from appkit.core.hooks import Hooks, overriding
from appkit.core.messages import Disposition, Usage
from appkit.core.results.conversion import Result, quick_result_of, result_of
from appkit.core.spans import Span
from appkit.core.text import result_text, to_json
from appkit.core.tools import Tool, ToolContext
from appkit.errors import HookFailed, InvalidArguments, Refused, ToolError
from appkit.runtime.converting import converter_of
from appkit.runtime.delivery import Delivery, stem_of
from appkit.runtime.failures import report, text_of
from appkit.runtime.hooking import through_tool_hooks
from appkit.runtime.jobs import Job, JobContext
from appkit.runtime.log import Call, Log
from appkit.runtime.recorder import Bookkeeper, result_message
from appkit.runtime.steps import CANCELLED, NOT_RUN, TIMED_OUT
from appkit.runtime.turn import Services

FEW_CALLS = 10  # of one reply, which may all start at once
NO_THREAD = "It was not run, because the user's earlier calls still hold all of their threads."
WITHHELD = "The tool ran, but its result was withheld."


@dataclass(slots=True)
class OuterRun:
    """What `run_agent` takes over from the run in whose tool it is called."""

    caller: Caller
    services: Services
    bookkeeper: Bookkeeper | None
    span: Span
    log: Log
    usage: Usage | None = None


calling: ContextVar[OuterRun | None] = ContextVar("calling", default=None)


def parsed(
    context: JobContext, tool: Tool, args: dict[str, Any], is_screened: bool = False
) -> dict[str, Any]:
    """Return the function's keyword arguments. Raises `ToolError` if `args` are not valid."""
    try:
        return tool.arguments.parse(to_json(args))
    except Exception as error:  # a validator of the user's may raise anything
        is_ours = isinstance(error, InvalidArguments)
        problem = str(error) if is_ours else _error_text(context, tool, error, is_screened)
        raise ToolError(f"Invalid arguments for {tool.name}: {problem}") from None


def checked_arguments(context: JobContext, call: Call, tool: Tool) -> dict[str, Any] | ToolError:
    """Like `parsed`, for a call as it now stands, but this returns the error."""
    is_as_shown = call.asked and not call.is_edited
    if is_as_shown and tool.shape.with_defaults(call.args) != call.shown.args:
        return ToolError("Its defaults are no longer those that were shown.")
    try:
        return parsed(context, tool, call.args)
    except ToolError as error:
        return error.with_traceback(None)


def settle_invalid(context: JobContext, call: Call, error: ToolError) -> None:
    output = result_text(str(error), context.caller.without_token)
    if call.asked:  # they passed when they were shown
        output = f"The tool was not run, because it has changed since it was approved. {output}"
    context.recorder.settle(call, output, "not_run" if call.asked else "error")


class ToolJob(Job):
    def __init__(
        self,
        context: JobContext,
        call: Call,
        tool: Tool,
        arguments: dict[str, Any],
        agent_id: str,
        hooks: Sequence[Hooks],
        span: Span,
    ) -> None:
        super().__init__(context)
        self.conversation_id = call.conversation_id
        self._call, self._tool, self._arguments, self._agent_id = call, tool, arguments, agent_id
        self._hooks = hooks and overriding(hooks, "around_tool")
        self._caller = context.caller
        self.span = span.child("TOOL", tool.name, call.args)
        bookkeeper, log = context.recorder.bookkeeper, context.recorder.log
        self._outer = OuterRun(
            self._caller, context.services, bookkeeper, self.span, log.outer or log
        )
        self._was_called = self._started = False
        self._returned: str | None = None
        self._raised: BaseException | None = None
        self._output: str | None = None
        self._delivery: Delivery | None = None  # unless the result is only text

    async def perform(self) -> None:
        calling.set(self._outer)
        if self._call.began:
            await self.context.recorder.saved()
        if len(self.context.recorder.log.conversations[self.conversation_id].open) > FEW_CALLS:
            await stagger()
        self.limit(self.context.services.limits.tool_call_timeout_ms / 1000)
        ctx = None
        if self._hooks:
            ctx, name = self._tool_context(), self._tool.name
            run = through_tool_hooks(self._hooks, ctx, name, self._call_from_hook, self._shown)
            self._output = await run(msgspec.to_builtins(self._call.args))  # a copy
        else:
            self._output = await self._invoke(self._arguments)
        if self._delivery or (ctx and ctx.attached):
            await self._delivering().store(self._output, ctx.attached if ctx else ())

    def record(self, error: BaseException | None) -> None:
        # A task or a connection that the tool began may keep `calling`, so take the token out.
        if self._caller.token:
            self._outer.caller = replace(self._caller, token=None, may_act_as_app=False)
        will_run_again = error and self.given_up == "handed_over" and not self._call.began
        if self._output is not None:  # then only its files failed, which is for the log
            if isinstance(error, Exception):
                self._error_text(error)
            error = None
        output, disposition = self._fate(error)
        output = self._shown(output) if error else output
        message = result_message(self._call, output, disposition, bool(error), self._outer.usage)
        if self._delivery and not error:
            message = self._delivery.completed(message, self.span)
        self.span.end(output, error=output if error else None)
        if will_run_again:
            return  # it only reads, so whoever takes the run up calls it again
        recorder = self.context.recorder
        recorder.add(message)
        if self._tool.gated:  # a crash should not make this result unknown
            recorder.start_saving()

    async def _call_from_hook(self, args: dict[str, Any]) -> str:
        if self._tool.gated and args != self._call.args:
            raise ToolError("A hook cannot change the arguments of a call that passes the gate.")
        arguments = await off_loop_if_long(
            self._call.chars, parsed, self.context, self._tool, args, True
        )
        if self._was_called and self._call.began:
            raise ToolError("A hook cannot repeat a call that may write.")
        self._was_called = True
        try:
            return await self._invoke(arguments)
        except Exception as error:  # so that a hook has only `ToolError` to catch and to screen
            raise ToolError(self._error_text(error)) from None

    async def _invoke(self, arguments: dict[str, Any]) -> str:
        function, workers = self._tool.function, self.context.services.workers
        ctx, user_id, mask = None, self._caller.user_id, self._caller.without_token
        if self._tool.context_parameter:
            ctx = arguments[self._tool.context_parameter] = self._tool_context()

        def converted(value: object) -> Result:
            return result_of(value, stem_of(self._tool), mask)

        def call_in_thread() -> Any:
            value = function(**arguments)
            if inspect.isawaitable(value):
                return value
            if isinstance(value, Iterator):  # it does its work as it is read, and may wait
                return converted(value)
            if quick := quick_result_of(value, mask):
                return quick
            with converter_of(user_id).turn():
                return converted(value)

        async def when_done(work: Awaitable[object]) -> Result:
            value = await work
            if isinstance(value, Iterator):
                return await in_thread(converted, value)
            return quick_result_of(value, mask) or await off_loop(converted, value)

        try:
            if self._tool.is_async:
                self._start()
                made = await when_done(function(**arguments))
            else:
                value = await workers.run(user_id, call_in_thread, self._start)
                made = value if isinstance(value, Result) else await when_done(value)
        except SystemExit as error:  # which would end the server
            raise RuntimeError(f"raised {error!r}") from error
        except Exception as error:
            self._raised = error
            raise
        if ctx and ctx.attached:
            made = made._replace(files=[*ctx.attached, *made.files])
        self._returned = made.text if made.is_only_text else self._delivering().take(made)
        return self._returned

    def _delivering(self) -> Delivery:
        if not self._delivery:
            self._delivery = Delivery(self.context, self._call, self._tool, self._agent_id)
        return self._delivery

    def _tool_context(self) -> ToolContext:
        context, log = self.context, self.context.recorder.log
        workspace = context.services.workspace.acting_as(self._caller)
        return ToolContext(
            *(self._caller, self._agent_id, context.thread_id, workspace, self._call.id),
            inputs=log.opened.inputs,
            files=context.files.sent(log.top.messages),
            earlier_results=log.results.copy,
            screen=context.file_screen,
        )

    def _shown(self, value: object) -> str:
        if isinstance(value, str) and value is self._returned:  # a hook has passed it on
            return value
        return result_text(value, self._caller.without_token)

    def _error_text(self, error: BaseException) -> str:
        return _error_text(self.context, self._tool, error, is_screened=bool(self._hooks))

    def _start(self) -> None:
        self._started, self.outlasts_stop = True, self._tool.gated and bool(self._call.began)

    def _fate(self, error: BaseException | None) -> tuple[str, Disposition]:
        may_write = self._call.began is not None
        in_doubt = may_write and isinstance(self._raised, ToolError) and self._raised.in_doubt
        if error is None:
            return self._output or "", "unknown" if in_doubt else "ok"
        cancelled = isinstance(error, asyncio.CancelledError)
        if self._returned is not None:  # and then a hook refused, failed or was stopped
            return WITHHELD if cancelled else f"{WITHHELD} {text_of(error)}", "ok"
        if not cancelled and (self._started or self._hooks):
            told = self._error_text(error)
            if self._started and self._raised is None and may_write and self._hooks:
                return f"{told} {OUTCOME_UNKNOWN}", "unknown"  # a hook gave up waiting for it
            return told, "unknown" if in_doubt else "error" if self._started else "not_run"
        if self.given_up == "timed_out":
            late = TIMED_OUT.format(self.context.services.limits.tool_call_timeout_ms)
            if not self._started:
                return f"{late} {NOT_RUN if self._hooks else NO_THREAD}", "not_run"
            return (f"{late} {OUTCOME_UNKNOWN}", "unknown") if may_write else (late, "error")
        if not self._started:
            return NOT_RUN, "not_run"
        return (OUTCOME_UNKNOWN, "unknown") if may_write else (CANCELLED, "cancelled")


def _error_text(context: JobContext, tool: Tool, error: BaseException, is_screened: bool) -> str:
    if isinstance(error, ToolError | HookFailed | Refused):
        return text_of(error)
    production = context.services.production
    return report(error, "a tool raised", production, context.caller, is_screened, tool=tool.name)
