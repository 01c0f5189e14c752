"""Ids by which a model can name an earlier result.

Most models never see a call's id, and some get another one on the wire. So where an agent has a
tool that takes such ids, each result that may hold data begins with a short form of its call's.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from zlib import crc32

from msgspec.structs import replace

from appkit.core.messages import Message

MAX_LISTED = 20  # of a sub-agent's results


def result_id_of(result: Message) -> str:
    return f"r{crc32((result.tool_call_id or '').encode(errors='replace')):08x}"


def may_hold_data(result: Message) -> bool:
    return result.role == "tool" and not result.is_error and "{" in result.content[:200]


def with_result_ids(messages: Sequence[Message], results: Iterable[Message]) -> list[Message]:
    """Put its id at the start of each result that may hold data.

    `results` are the whole thread's. A sub-agent's answer gets the ids of the results that it used.
    """
    below: dict[str | None, list[str]] = defaultdict(list)  # by the call to a sub-agent
    for result in results:
        if result.parent_call_id:
            own = [result_id_of(result)] if may_hold_data(result) else []
            below[result.parent_call_id] += below.get(result.tool_call_id) or own

    def shown(message: Message) -> Message:
        if ids := below.get(message.tool_call_id):
            heading = f"Ids of this agent's results, in order: {', '.join(ids[-MAX_LISTED:])}"
        elif may_hold_data(message):
            heading = f"Result id: {result_id_of(message)}"
        else:
            return message
        return replace(message, content=f"[{heading}]\n{message.content}")

    return [*map(shown, messages)]
