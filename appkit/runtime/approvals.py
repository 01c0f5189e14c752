"""Asking for a call to be approved, and taking the answer."""

from decimal import Decimal
from typing import Any

import msgspec

from appkit.concurrency.pacing import off_loop_if_long
from appkit.core import notes
from appkit.core.arguments.parsing import read_arguments
from appkit.core.arguments.shape import Shape
from appkit.core.messages import new_id, now, now_ms
from appkit.core.tools import BY_OTHERS_MS, Approval, Tool
from appkit.errors import InvalidField, ToolError, Unavailable
from appkit.logs import log
from appkit.runtime.calls import checked_arguments, parsed
from appkit.runtime.jobs import JobContext
from appkit.runtime.log import Call
from appkit.stores.orders import Order

NOT_EDITABLE = "args cannot be given: this call's arguments may not be edited"

_DEFAULT = Approval()


def request_for(
    context: JobContext, call: Call, tool: Tool
) -> notes.Asked | notes.Waived | ToolError:
    """Make the request for a call's approval, unless it is invalid or the tool's rule waives it."""
    if isinstance(arguments := checked_arguments(context, call, tool), ToolError):
        return arguments
    rule, args = tool.approval or _DEFAULT, tool.shape.with_defaults(call.args)
    if not _applies(rule, args, tool, arguments):
        return notes.Waived(call.id)
    timeout = rule.timeout_ms or (BY_OTHERS_MS if rule.by else context.services.approval.timeout_ms)
    return notes.Asked(
        call.id,
        approval_id=new_id(),
        expires_at=now_ms() + timeout,
        digest=call.record.digest,
        annotations=tool.annotations,
        by=tuple(rule.by or ()),
        editable=rule.editable,
        is_personal=tool.is_personal,
        args=None if args == call.args else args,
    )


async def decide(context: JobContext, order: Order) -> bool:
    """Record a decision. Returns False if it is too late, or this sender may not make it.

    The route has already checked that the sender is among the approval's `by`.
    """
    call = context.recorder.log.awaiting(order.approval_id, now_ms())
    if not (call and call.asked and order.action in ("approve", "deny")):
        return False
    requester = context.caller.user_id
    if call.asked.by and (order.sender or requester).casefold() == requester.casefold():
        return False
    args = None
    if order.args is not None:
        if not call.asked.editable:
            raise InvalidField("args", NOT_EDITABLE)
        args = await _edited(context, call, order.args)
        if not context.recorder.log.awaiting(order.approval_id, now_ms()):  # it stopped meanwhile
            return False
    answer = notes.Answered(call.id, order.action, now(), order.sender, order.reason, args)
    context.recorder.note(answer)
    return True


class _Arguments(dict[str, Any]):
    """What `when` gets. Looking for a name that the tool lacks raises, even with `get` or `in`.

    Or else a misspelt name, or a rule that was meant for another tool of a server, would waive
    approval for every call.
    """

    shape: Shape

    def __contains__(self, name: object) -> bool:
        if not (is_given := super().__contains__(name)) and not self.shape.is_optional(str(name)):
            raise KeyError(name)
        return is_given

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default


def _applies(rule: Approval, args: dict[str, Any], tool: Tool, arguments: dict[str, Any]) -> bool:
    """Whether the call needs approval. It does if `when` raises or returns None."""
    if rule.when is None:
        return True
    exact = {name: value for name, value in arguments.items() if isinstance(value, Decimal)}
    shown = _Arguments(msgspec.to_builtins(args) | exact)  # a copy
    shown.shape = tool.shape
    try:
        verdict = rule.when(shown)
        return verdict is None or bool(verdict)
    except Exception as error:
        log.warning("Approval.when raised", tool=tool.name, error=type(error).__name__)
        return True


async def _edited(context: JobContext, call: Call, text: str) -> dict[str, Any] | None:
    """Validate the approver's arguments. Returns None if they equal those that were shown."""
    agents = context.agents_of(call.conversation_id)
    tools = agents[-1].prompt_and_tools(context.caller.user_id)[1] if agents else None
    if not (tool := tools and tools.get(call.record.name)):
        raise Unavailable("The arguments cannot be checked, because the app lacks this tool now.")
    args = await off_loop_if_long(len(text), _valid_arguments, context, tool, text)
    return None if args == call.shown.args else args


def _valid_arguments(context: JobContext, tool: Tool, text: str) -> dict[str, Any]:
    args, problem = read_arguments(text, tool.shape)
    try:
        if problem:
            raise ToolError(f"Invalid arguments for {tool.name}: {problem}")
        parsed(context, tool, args)
    except ToolError as error:
        raise InvalidField("args", str(error)) from None
    return args
