"""Responses that are over, read back from their threads."""

from collections.abc import Iterable, Iterator, Sequence

from aiohttp import web

from appkit.concurrency.pacing import MANY_MESSAGES, give_way
from appkit.core import history
from appkit.core.messages import Message, Thread, ToolCall, thread_of, to_ms
from appkit.core.notes import Opened
from appkit.core.text import to_json
from appkit.errors import InvalidField, NotFound, TooLarge
from appkit.runtime.admission import MAX_THREAD_CHARS
from appkit.runtime.answer import MadeCall
from appkit.web.protocols import ids
from appkit.web.protocols.client_messages import ClientCall, ClientMessage
from appkit.web.protocols.openai_common import tool_errors
from appkit.web.protocols.past_runs import endings
from appkit.web.protocols.placement import own_thread
from appkit.web.protocols.responses.encoder import final_fields, new_response
from appkit.web.replies import off_loop_if_cited
from appkit.web.sse import Payload


async def up_to_response(request: web.Request, response_id: str) -> tuple[Thread, list[Message]]:
    """A response's thread, and what was said in it up to the end of that response."""
    thread = await own_thread(request, thread_of(response_id))
    if thread and (messages := _up_to(thread, response_id)):
        return thread, history.spoken(messages)
    raise NotFound(f"Response {response_id} not found")


async def response_of(request: web.Request, response_id: str) -> Payload:
    thread = await own_thread(request, thread_of(response_id))
    if not (thread and (run := _last_run(_up_to(thread, response_id)))):
        raise NotFound(f"Response {response_id} not found")
    outcome, files = run[-1].outcome, [f for m in run[1:] if m.role == "tool" for f in m.files]
    assert outcome
    created_at = to_ms(run[0].created_at) / 1000
    return (
        new_response(outcome.id, outcome.agent, created_at, stored=True)
        | await off_loop_if_cited(outcome, final_fields, request, outcome, _text(run), files)
        | tool_errors(outcome, _made_calls(run))
    )


async def referred_to(request: web.Request, item_ids: Iterable[str]) -> dict[str, ClientMessage]:
    """The items of earlier responses that a request gives only by their ids."""
    found: dict[str, ClientMessage] = {}
    thread: Thread | None = None
    chars = searched = 0
    for item_id in item_ids:
        response_id, call_id = ids.response_in(item_id), item_id.removeprefix("fc_")
        thread_id = thread_of(response_id) if response_id else ids.thread_in(call_id)
        if not (thread and thread.id == thread_id):
            thread = await own_thread(request, thread_id)
        searched += len(thread.messages) if thread else 0
        if searched > 10 * MANY_MESSAGES:  # each item takes a search of its whole thread
            await give_way()
            searched = 0
        if thread and response_id and (run := _last_run(_up_to(thread, response_id))):
            found[item_id] = ClientMessage("assistant", _text(run), id=item_id)
        elif thread and (call := _handed_back(thread, call_id)):
            found[item_id] = ClientMessage(
                "assistant", calls=[ClientCall(call_id, call.name, to_json(call.args))]
            )
        else:
            advice = "Its response may have had store=false, or have been deleted."
            raise InvalidField("input", f"the item '{item_id[:100]}' was not found. {advice}")
        chars += len(found[item_id].text) + sum(len(c.arguments) for c in found[item_id].calls)
        if chars > MAX_THREAD_CHARS:
            raise TooLarge(f"The items that input refers to exceed {MAX_THREAD_CHARS} characters.")
    return found


def _up_to(thread: Thread, response_id: str) -> list[Message]:
    return thread.messages[: endings(thread).get(response_id, 0)]


def _last_run(messages: Sequence[Message]) -> Sequence[Message]:
    """From its `Opened` note on. Version 0.1 wrote none, so there it starts at the question."""
    for start in reversed(range(len(messages))):
        message = messages[start]
        if isinstance(message.note, Opened) or (message.role == "user" and not message.is_aside):
            return messages[start:]
    return messages


def _text(run: Sequence[Message]) -> str:
    if (outcome := run[-1].outcome) and outcome.has_output:
        return run[-1].content
    # The model's own replies have calls, an outcome or usage. Any other came from the client.
    replies = [m for m in run[1:] if m.tool_calls or m.outcome or m.usage is not None]
    return history.answer_text([m for m in replies if not m.is_aside])


def _made_calls(run: Sequence[Message]) -> Iterator[MadeCall]:
    results = {m.tool_call_id: m for m in run[1:] if m.role == "tool"}
    for call in (call for message in run[1:] for call in message.tool_calls):
        if result := results.get(call.id):
            yield MadeCall(
                *(call.id, call.name, call.args),
                output=result.content,
                is_error=result.is_error,
                disposition=result.disposition,
            )


def _handed_back(thread: Thread, call_id: str) -> ToolCall | None:
    outcomes = (message.outcome for message in thread.messages if message.outcome)
    calls = (c for o in outcomes for c in o.handed_back if ids.handed_back_id(o.id, c) == call_id)
    return next(calls, None)
