"""What to replay to `useChat` when it resumes a conversation.

Its request does not say what it has. It builds a message afresh from the replay, and puts that in
the place of the one with the same id, or else at the end. So a replay is safe whether it has none,
part or all of the answer, as long as it has the whole message, under that message's id.
"""

from collections.abc import Sequence
from typing import NamedTuple

from aiohttp import web

from appkit.core.events import Ended, Event, Started, ToolReturned
from appkit.core.messages import Thread, response_id
from appkit.runtime.runs import RunReader
from appkit.web.context import runs_of
from appkit.web.identity import get_caller
from appkit.web.protocols import ids
from appkit.web.protocols.past_runs import PastRun, runs_in
from appkit.web.protocols.placement import off_loop_if_large, own_thread
from appkit.web.protocols.ui_streams import active_run


class Replay(NamedTuple):
    """A message that goes on after the client's own tools is the work of several runs."""

    run: RunReader  # the last of them
    message_id: str | None = None  # the response id of the first, if that is another
    before: Sequence[Event] = ()  # the events of the others, with the results of those tools


async def last_message(request: web.Request, conversation: str) -> Replay | None:
    runs, caller = runs_of(request), get_caller(request)
    # In this order, a run that ends meanwhile is found in its thread.
    run = await active_run(request, conversation)
    prefix = ids.conversation_prefix(caller.user_id, conversation)
    thread = await own_thread(request, await runs.newest_branch(prefix, caller.user_id))
    if not (thread and (parts := await off_loop_if_large(request, [thread], _parts, thread))):
        return Replay(run) if run else None
    *earlier, last = parts
    if run and last.outcome.id != response_id(thread.id, run.id):  # its message is not stored yet
        return Replay(run)
    # The client runs each call to its own tool that a stream brings, even one that it has run.
    if not run and last.outcome.handed_back:
        return None
    if not (run := run or await runs.recall(last.outcome.id, caller)):
        return None
    results = {m.tool_call_id: m for part in parts for m in part.messages if m.role == "tool"}
    before: list[Event] = []
    for part in earlier:
        reader = await runs.recall(part.outcome.id, caller)
        past = await reader.so_far() if reader else []
        before += [event for event in past if not isinstance(event, Started | Ended)]
        for call in part.outcome.handed_back:
            if result := results.get(call.id):
                before.append(ToolReturned(call.id, result.content, result.is_error))
    return Replay(run, earlier[0].outcome.id if earlier else None, before)


def _parts(thread: Thread) -> list[PastRun]:
    """The runs since the thread's last question."""
    parts: list[PastRun] = []
    for run in runs_in(thread):
        if run.questions:
            parts.clear()
        parts.append(run)
    return parts
