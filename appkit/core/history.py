"""A stored thread as a model can take it: every call answered, and the whole within a budget."""

from collections.abc import Sequence

from msgspec.structs import replace

from appkit.core.messages import Message, ToolCall
from appkit.core.text import to_json

OUTCOME_UNKNOWN = (
    "Outcome unknown: the tool was interrupted, and may or may not have taken effect. "
    "Do not repeat the call unless the user asks for it."
)
ELIDED = "[This result was removed to fit the context window.]"
CUT = "\n\n[The rest of this result was cut to fit the context window.]"
DROPPED = "[Earlier messages were left out to fit the context window.]\n\n"
MIN_RESULT_CHARS = 200
STEP_BREAK = "\n\n"


def result_of(call: ToolCall, output: str, is_error: bool) -> Message:
    return Message("tool", output, tool_call_id=call.id, is_error=is_error)


def missing_results(messages: Sequence[Message]) -> list[Message]:
    """Results for the calls that a crash left unanswered at the end of a thread."""
    answered = set()
    for message in reversed(messages):
        if message.role != "tool":
            unanswered = (call for call in message.tool_calls if call.id not in answered)
            return [result_of(call, OUTCOME_UNKNOWN, True) for call in unanswered]
        answered.add(message.tool_call_id)
    return []


def for_model(messages: Sequence[Message]) -> list[Message]:
    """Without system messages, and with exactly one result right after each call.

    Two processes on one SQLite file, or a write that lands after its timeout, can put a result
    late, twice or nowhere. A model would refuse that thread ever after.
    """
    ordered: list[Message | ToolCall] = []  # a call holds the place of its result
    places: dict[str | None, int] = {}
    for message in messages:
        if message.role == "tool":
            if message.tool_call_id in places and message.content != OUTCOME_UNKNOWN:
                ordered[places[message.tool_call_id]] = message
        elif message.role != "system":
            ordered.append(message)
            for call in message.tool_calls:
                places[call.id] = len(ordered)
                ordered.append(call)
    return [m if isinstance(m, Message) else result_of(m, OUTCOME_UNKNOWN, True) for m in ordered]


def size(messages: Sequence[Message]) -> int:
    return sum(map(_size, messages))


def _size(message: Message) -> int:
    chars = len(message.content) + 16
    if message.tool_calls or message.reasoning:
        chars += len(to_json(message.tool_calls)) + sum(len(r.text) for r in message.reasoning)
    return chars


def fit(messages: Sequence[Message], budget: int) -> Sequence[Message]:
    """Shrink to about `budget` characters, giving up the least useful parts first.

    First go old tool results, then whole old turns, then the tails of the newest results. What
    the user last said always stays, so the result may still be over budget.
    """
    excess = size(messages) - budget
    if excess <= 0:
        return messages
    kept = list(messages)
    newest = max(i for i, m in enumerate(kept) if m.role != "tool")
    for i, message in enumerate(kept[:newest]):
        if excess > 0 and message.role == "tool" and len(message.content) > len(ELIDED):
            excess -= len(message.content) - len(ELIDED)
            kept[i] = replace(message, content=ELIDED)

    start = 0
    for turn in (i for i, m in enumerate(kept) if m.role == "user"):
        if excess > 0:
            excess -= size(kept[start:turn])
            start = turn
    if start:
        kept[start] = replace(kept[start], content=DROPPED + kept[start].content)

    results = kept[newest + 1 :]
    if excess > 0 and results:
        share = max((size(results) - excess) // len(results), MIN_RESULT_CHARS)
        kept[newest + 1 :] = [_cut(result, share) for result in results]
    return kept[start:]


def _cut(result: Message, chars: int) -> Message:
    if len(result.content) <= chars + len(CUT):
        return result
    return replace(result, content=result.content[:chars] + CUT)


def answer_text(messages: Sequence[Message]) -> str:
    """All that the assistant said in these messages, a paragraph for each step."""
    return STEP_BREAK.join(m.content for m in messages if m.role == "assistant" and m.content)
