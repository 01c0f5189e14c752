"""Views of a stored thread, for users and for models: without notes, and with calls paired up."""

from collections.abc import Sequence

from msgspec.structs import replace

from appkit.core.messages import Message, ToolCall, aside_id, new_id, without_asides
from appkit.core.notes import Opened
from appkit.core.text import to_json

OUTCOME_UNKNOWN = (
    "Outcome unknown: the tool was interrupted, and may or may not have taken effect. "
    "Do not repeat the call unless the user asks for it."
)
STEP_BREAK = "\n\n"


def spoken(messages: Sequence[Message]) -> list[Message]:
    """Return what the user and their agent said and did, without notes or sub-agents' work."""
    paired = _paired(without_asides(messages))
    return [m for m in paired if isinstance(m, Message)]


def with_sub_agents(messages: Sequence[Message]) -> list[Message]:
    """Return the messages with those of sub-agents, in the order in which they were stored."""
    return [*{m.id: _bare(m) for m in messages if m.parent_call_id or not m.is_aside}.values()]


def for_branch(messages: Sequence[Message]) -> list[Message]:
    """Copy messages for a new thread. The copies have no notes, so nothing in them can run.

    Sub-agents' messages come too, because their results hold documents, tables and files.
    """
    copies = with_sub_agents(messages)
    return [replace(m, id=aside_id() if m.is_aside else new_id()) for m in copies]


def last_agent(messages: Sequence[Message]) -> str | None:
    for message in reversed(messages):
        if message.outcome:
            return message.outcome.agent
        if isinstance(message.note, Opened):
            return message.note.agent
    return None


def for_model(messages: Sequence[Message]) -> list[Message]:
    """Drop system messages, and put exactly one result right after each call."""
    return [
        m if isinstance(m, Message) else _unknown_result(m)
        for m in _paired(messages)
        if isinstance(m, ToolCall) or m.role != "system"
    ]


def _unknown_result(call: ToolCall) -> Message:
    return Message("tool", OUTCOME_UNKNOWN, tool_call_id=call.id, is_error=True)


def _bare(message: Message) -> Message:
    return replace(message, note=None, usage=None) if message.note or message.usage else message


def _paired(messages: Sequence[Message]) -> list[Message | ToolCall]:
    """Put each result right after its call. A call that has no result appears there itself.

    Results are stored in the order in which they came. The first for a call wins, so that a client
    cannot replace one, unless it only says "unknown". A message counts once, even if a user's own
    store holds it twice. A client's history may reuse a call id in several replies.
    """
    ordered: list[Message | ToolCall] = []
    places: dict[str | None, int] = {}  # the index of the latest call with each id
    for message in {m.id: m for m in messages}.values():
        if message.role != "tool":
            ordered.append(_bare(message))
            for call in message.tool_calls:
                places[call.id] = len(ordered)
                ordered.append(call)
        elif (at := places.get(message.tool_call_id)) is not None:
            earlier = ordered[at]
            if isinstance(earlier, ToolCall) or _is_guess(earlier, message):
                ordered[at] = _bare(message)
    return ordered


def _is_guess(earlier: Message, later: Message) -> bool:
    return earlier.content == OUTCOME_UNKNOWN and bool(later.disposition or not earlier.disposition)


def chars(messages: Sequence[Message]) -> int:
    """Estimate how many characters the messages take in a request."""
    count = 0
    for message in messages:
        count += len(message.content)
        for call in message.tool_calls:
            count += call.chars
        for block in message.reasoning:
            count += len(block.text)
    return count


def stored_chars(messages: Sequence[Message]) -> int:
    """Count the notes too, which can hold long instructions and a caller's tools."""
    return chars(messages) + len(to_json([m.note for m in messages if m.note]))


def answer_text(messages: Sequence[Message]) -> str:
    """Join all that the assistant said in these messages, one paragraph for each reply."""
    return STEP_BREAK.join(m.content for m in messages if m.role == "assistant" and m.content)
