"""Where a request belongs among its user's threads, and which of its messages are new.

Most clients send their whole history each time. It lacks the agent's own steps, which the thread
has. So the turn takes the thread up to the last point that both share, and the request from there
on. If the thread goes on beyond that point, the user has edited or regenerated. The turn then
starts a branch, which is a new thread, so the model never sees what the user has taken back.
"""

from collections.abc import Sequence
from typing import NamedTuple

from aiohttp import web

from appkit.core import history
from appkit.core.messages import Message, Thread, thread_of
from appkit.errors import Conflict, NotFound
from appkit.web.context import runs_of
from appkit.web.identity import get_caller
from appkit.web.protocols import ids
from appkit.web.protocols.client_messages import ClientMessage


class Placement(NamedTuple):
    new: Sequence[ClientMessage]  # the client's messages that the thread does not have
    thread: Thread | None = None
    end: int = 0  # how many of the thread's messages come before those

    @property
    def earlier(self) -> list[Message]:
        return self.thread.messages[: self.end] if self.thread else []

    @property
    def is_at_end(self) -> bool:
        return self.thread is not None and self.end == len(self.thread.messages)


class _Shared(NamedTuple):
    """The last point that a client's history and a thread share, as a position in each."""

    in_sent: int
    in_thread: int


_NOTHING = _Shared(0, 0)


async def after_response(
    request: web.Request, response_id: str, sent: Sequence[ClientMessage]
) -> Placement:
    thread = await own_thread(request, thread_of(response_id))
    if not (thread and (end := endings(thread).get(response_id))):
        if await runs_of(request).going(response_id, get_caller(request).user_id):
            raise Conflict(f"Response {response_id} is not over yet. Wait for it, or cancel it.")
        raise NotFound(f"Response {response_id} not found")
    return Placement(sent, thread, end)


async def after_calls(request: web.Request, sent: Sequence[ClientMessage]) -> Placement:
    """Place a request that names no thread, by the ids of the calls that it answers."""
    thread = await own_thread(request, _thread_named_by_calls(sent))
    place = _in_thread(sent, thread)
    return place if place.end else Placement(sent)


async def in_conversation(
    request: web.Request, prefix: str, sent: Sequence[ClientMessage]
) -> Placement:
    """Place a request in its conversation's newest thread, unless an older one fits better.

    An older one does when a user switches back to an answer that they had regenerated.
    """
    named = thread_of(last_response(sent) or "") or _thread_named_by_calls(sent)
    named = named if named and named.startswith(prefix) else None
    in_named = _in_thread(sent, await own_thread(request, named))
    # A question that has no answer in the history may have been asked again in a branch.
    if in_named.is_at_end and not all(map(_is_question, sent[-2:])):
        return in_named
    newest = await runs_of(request).newest_branch(prefix, get_caller(request).user_id)
    if newest == named:
        return in_named
    in_newest = _in_thread(sent, await own_thread(request, newest))
    return in_newest if in_newest.end or not in_named.end else in_named


def last_response(sent: Sequence[ClientMessage]) -> str | None:
    """The id of the response that gave the history's last answer, if the client has kept it."""
    return ids.response_in(answer.id) if (answer := _last_answer(sent)) else None


async def own_thread(request: web.Request, thread_id: str | None) -> Thread | None:
    user_id = get_caller(request).user_id
    return await runs_of(request).thread(thread_id, user_id) if thread_id else None


def endings(thread: Thread) -> dict[str, int]:
    """Map each response's id to how many messages the thread had when that run was over."""
    return {m.outcome.id: end for end, m in enumerate(thread.messages, 1) if m.outcome}


def _last_answer(sent: Sequence[ClientMessage]) -> ClientMessage | None:
    return next((message for message in reversed(sent) if message.role == "assistant"), None)


def _is_question(message: ClientMessage | Message) -> bool:
    return message.role == "user"


def _thread_named_by_calls(sent: Sequence[ClientMessage]) -> str | None:
    answer = _last_answer(sent)
    return ids.thread_in(answer.calls[-1].id) if answer and answer.calls else None


def _in_thread(sent: Sequence[ClientMessage], thread: Thread | None) -> Placement:
    if thread is None:
        return Placement(sent)
    start, end = _last_shared(sent, thread)
    if not start:
        return Placement(sent, thread, end)
    # The thread has the results of the agent's own calls, so the client's copies are left out.
    awaited = _handed_back_ids(thread.messages[end - 1])
    return Placement(
        [m for m in sent[start:] if m.role != "tool" or m.call_id in awaited], thread, end
    )


def _last_shared(sent: Sequence[ClientMessage], thread: Thread) -> _Shared:
    """Goes back through the history, to its last answer or to a message that the thread has."""
    positions = {message.id: position for position, message in enumerate(thread.messages)}
    whole, is_asked_again = len(thread.messages), False
    for count in range(len(sent), 0, -1):
        message = sent[count - 1]
        if message.role == "assistant":
            end = _end_of_run(message, sum(map(_is_question, sent[:count])), thread)
            return _Shared(count, end) if end else _NOTHING
        position = positions.get(ids.message_id(thread.id, message.id)) if message.id else None
        if position is None:
            continue
        if count < len(sent):  # its run failed or was stopped, so the client has no answer to it
            return _Shared(
                count, next((e for e in endings(thread).values() if e > position), whole)
            )
        if len(sent) == 1:  # a client that sends only its last message wants another answer to it
            return _Shared(0, position)
        is_asked_again = True
    return _NOTHING if is_asked_again else _Shared(0, whole)


def _end_of_run(answer: ClientMessage, questions: int, thread: Thread) -> int | None:
    """Find where in the thread the run that gave this answer ends.

    `questions` is how many user messages come before the answer in the client's history.
    """
    messages = thread.messages
    if response_id := ids.response_in(answer.id):
        is_going = thread_of(response_id) == thread.id and not messages[-1].outcome
        return endings(thread).get(response_id, len(messages) if is_going else None)
    found, start, seen = None, 0, 0
    for end in endings(thread).values():
        run, start = [m for m in messages[start:end] if not m.is_aside], end
        seen += sum(map(_is_question, run))
        if _is_answer_of(answer, run):
            found = end
            if seen == questions:  # this tells two equal answers apart
                break
    return found


def _is_answer_of(answer: ClientMessage, run: Sequence[Message]) -> bool:
    """Match an answer to a run by its calls or its text, for clients that keep no ids."""
    outcome = run[-1].outcome
    assert outcome
    if answer.calls:
        return answer.calls[-1].id in _handed_back_ids(run[-1])
    question = max((position for position, m in enumerate(run) if _is_question(m)), default=0)
    ours, theirs = history.answer_text(run[question:]).strip(), answer.text.strip()
    return ours == theirs or (outcome.status != "completed" and ours.startswith(theirs))


def _handed_back_ids(last: Message) -> set[str]:
    """List both ids of each call that was handed back: ours, and that for OpenAI's clients."""
    if not (outcome := last.outcome):
        return set()
    return {id for c in outcome.handed_back for id in (c.id, ids.handed_back_id(outcome.id, c))}
