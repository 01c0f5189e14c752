"""Answers a step's tool calls. Budget, approval, timeout and identity are applied here alone.

Invariants:
- Every call gets exactly one result, whatever goes wrong.
- A mutating call runs alone, at most once, after its approval and after it is stored.
- Once it has started, only its timeout or the end of the process stops the wait for it.
"""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any

from appkit.core.arguments import InvalidArguments, read_arguments
from appkit.core.errors import BudgetExhausted, ToolError, available
from appkit.core.events import ToolCalled, ToolReturned
from appkit.core.history import result_of
from appkit.core.messages import Message, ToolCall, new_id
from appkit.core.model import RequestedCall
from appkit.core.spans import Span
from appkit.core.text import result_text, to_json, well_formed
from appkit.core.tools import Tool, ToolContext, Toolset
from appkit.runtime.execution import execute
from appkit.runtime.failures import report, stored, text_of
from appkit.runtime.scope import Allowance, Scope

Delegate = Callable[["Call", str, str], Awaitable[str]]

CUT_OFF = "the reply reached its token limit in mid-call. Try again, more briefly."
NOT_RUN = "The tool was not run, because the run ended first."


async def answer_calls(scope: Scope, calls: Sequence["Call"], delegate: Delegate) -> None:
    unrecorded = deque(calls)
    try:
        for group in _groups(calls):
            await _together([call.dispatch(delegate) for call in group])
            for _ in group:
                scope.transcript.add(unrecorded.popleft().answer(NOT_RUN))
            if group[0].mutating:
                await scope.transcript.save()
    finally:
        for call in unrecorded:
            scope.transcript.add(call.answer(NOT_RUN))


def _groups(calls: Sequence["Call"]) -> Iterator[list["Call"]]:
    for mutating, adjacent in groupby(calls, lambda call: call.mutating):
        group = list(adjacent)
        yield from ([call] for call in group) if mutating else [group]


async def _together(work: list[Awaitable[None]]) -> None:
    """Unlike in a task group, one failure lets the others finish."""
    if len(work) == 1:
        return await work[0]
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if outcome:
            raise outcome
    return None


class Call:
    """One tool call, from the model's request to its result."""

    allowance: Allowance
    span: Span

    def __init__(self, scope: Scope, tools: Toolset, wanted: RequestedCall, cut_off: bool) -> None:
        self.scope = scope
        self._tools = tools
        self._tool = tools.get(wanted.name)
        self._announced = False
        self._result: Message | None = None
        args, self._unreadable = ({}, CUT_OFF) if cut_off else read_arguments(wanted.arguments)
        # Our own id, because providers repeat theirs or leave them out.
        call_id = f"call_{new_id().replace('-', '')}"
        name = well_formed(wanted.name)
        self.record = ToolCall(call_id, name, args, wanted.signature, wanted.issuer)

    @property
    def mutating(self) -> bool:
        return self._tool is not None and self._tool.mutating

    def answer(self, output: str, is_error: bool = True) -> Message:
        """Give the call its result, unless it has one."""
        if self._result is None:
            self._announce()
            self._result = result_of(self.record, output, is_error)
            self.scope.run.emit(ToolReturned(self.record.id, output, is_error, self.scope.origin))
        return self._result

    async def dispatch(self, delegate: Delegate) -> None:
        run, tool = self.scope.run, self._tool
        self._announce()
        run.tool_calls += 1
        if run.tool_calls > run.services.limits.max_tool_calls:
            exhausted = BudgetExhausted(run.services.limits.max_tool_calls)
            self.answer(str(exhausted))
            raise exhausted
        if tool is None:
            self.answer(f"Unknown tool: {self.record.name}. {available(self._tools.names)}")
        elif (arguments := self._checked_arguments(tool, delegate)) is None:
            return
        elif not tool.mutating:
            await self._execute(tool, arguments)
        elif await self._approved(tool):
            async with run.write_lock:  # sub-agents work side by side
                await run.transcript.save()
                await stored(run.lease.confirm())
                await self._execute(tool, arguments)

    def _announce(self) -> None:
        if not self._announced:
            self._announced = True
            self.scope.run.emit(ToolCalled(self.record, self.scope.origin))

    def _checked_arguments(self, tool: Tool, delegate: Delegate) -> dict[str, Any] | None:
        try:
            if self._unreadable:
                raise InvalidArguments(f"(root): {self._unreadable}")
            arguments = tool.arguments.parse(to_json(self.record.args))
        except Exception as error:  # a validator of the user's may raise anything
            problem = str(error) if isinstance(error, InvalidArguments) else self._describe(error)
            self.answer(result_text(f"Invalid arguments for {tool.name}: {problem}"))
            return None
        if tool.context_parameter:
            run = self.scope.run
            arguments[tool.context_parameter] = ToolContext(
                run.turn.caller,
                self.scope.agent.id,
                run.thread_id,
                self.record.id,
                run.services.workspace.acting_as(run.turn.caller),
                partial(delegate, self),
            )
        return arguments

    async def _approved(self, tool: Tool) -> bool:
        run = self.scope.run
        approved = not run.services.approval.require_for_destructive
        try:
            if not approved and run.turn.attended:
                with self.scope.waiting_for_a_person():
                    approved = await run.approvals.ask(self.record, tool)
        finally:
            if not approved:
                denial = f"Tool execution denied by user approval gate (tool: {tool.name})."
                self.answer(denial, is_error=False)
        return approved

    async def _execute(self, tool: Tool, arguments: dict[str, Any]) -> None:
        run = self.scope.run
        self.allowance = Allowance(run.services.limits.tool_call_timeout_ms / 1000)
        self.span = self.scope.span.child("TOOL", tool.name, self.record.args)
        result, is_error, cancelled = await execute(tool, arguments, run, self.allowance)
        output = result if isinstance(result, str) else self._describe(result)
        output = run.turn.caller.without_token(output)
        if is_error and self.allowance.writes:  # or else the model would do them again
            output += f"\nBefore that, the sub-agent ran: {'; '.join(self.allowance.writes)}"
        for caller in self.scope.callers if tool.mutating else ():
            caller.writes.append(
                f"{tool.name}({to_json(self.record.args)[:500]}) -> {output[:500]}"
            )
        self.answer(result_text(output) if is_error else output, is_error)
        self.span.end(output, error=output if is_error else None)
        if tool.delegates and not isinstance(result, str | ToolError):
            raise result  # the budget or the store, which belong to the whole run
        if cancelled:
            raise asyncio.CancelledError

    def _describe(self, error: BaseException) -> str:
        if isinstance(error, ToolError | BudgetExhausted):
            return text_of(error)
        production, caller = self.scope.run.services.production, self.scope.run.turn.caller
        return report(error, "a tool raised", production, caller, tool=self.record.name)
