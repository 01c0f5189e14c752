"""What a run that died still owes its readers and its thread, worked out from its journal."""

from collections.abc import Sequence
from itertools import takewhile

from appkit.core import history
from appkit.core.events import (
    ApprovalPending,
    ApprovalResolved,
    Ended,
    Event,
    Text,
    ToolCalled,
    ToolReturned,
)
from appkit.core.messages import Message, Outcome

NEVER_APPROVED = "The tool was not run, because the run ended before the call was approved."


def closing_events(events: Sequence[Event], outcome: Outcome) -> list[Event]:
    """A verdict for each open approval, a result for each open call, and the ending."""
    asked = {e.approval_id: e.call.id for e in events if isinstance(e, ApprovalPending)}
    verdicts = {e.approval_id: e.decision for e in events if isinstance(e, ApprovalResolved)}
    never_ran = {call for approval, call in asked.items() if verdicts.get(approval) != "approve"}
    answered = {e.call_id for e in events if isinstance(e, ToolReturned)}
    closing: list[Event] = [ApprovalResolved(a, "expired") for a in asked if a not in verdicts]
    for event in reversed(events):  # a sub-agent's calls end before the call that it answers
        if isinstance(event, ToolCalled) and event.call.id not in answered:
            output = NEVER_APPROVED if event.call.id in never_ran else history.OUTCOME_UNKNOWN
            closing.append(ToolReturned(event.call.id, output, True, event.origin))
    return [*closing, Ended(outcome)]


def closing_messages(
    thread: Sequence[Message], events: Sequence[Event], outcome: Outcome
) -> list[Message]:
    """The step that was under way, with a result for each call, and then `outcome`."""
    stored = list(takewhile(lambda message: message.role != "user", reversed(thread)))
    stored_chars = sum(len(message.content) for message in stored if message.role == "assistant")
    stored_calls = {call.id for message in stored for call in message.tool_calls}
    text = "".join(e.text for e in events if isinstance(e, Text) and not e.origin)[stored_chars:]
    called = (e.call for e in events if isinstance(e, ToolCalled) and not e.origin)
    calls = tuple(call for call in called if call.id not in stored_calls)
    step = [Message("assistant", text, tool_calls=calls)] if calls else []

    known: dict[str | None, Message] = {
        e.call_id: Message("tool", e.output, tool_call_id=e.call_id, is_error=e.is_error)
        for e in events
        if isinstance(e, ToolReturned)
    }
    results = [known.get(m.tool_call_id, m) for m in history.missing_results(step or thread)]
    return [*step, *results, Message("assistant", "" if step else text, outcome=outcome)]
