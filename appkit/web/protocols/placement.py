"""Which of its user's threads a request belongs to, and where in it.

Most clients send their whole history each time. It lacks the agent's own steps, which the thread
has. So the turn takes the thread up to the last point that both share, and the request from there
on. If the thread goes on beyond that point, the user has edited or regenerated. The turn then
starts a branch, which is a new thread, so the model does not see what the user has taken back.

Branches that belong together have ids with one prefix, so a later request finds the newest, and any
write that failed there. Of the threads that a history can name, only the newest grows, so it has
all such writes. With `previous_response_id` any thread may grow, so there each response has its own
prefix.
"""

from collections.abc import Callable, Sequence
from itertools import dropwhile
from typing import NamedTuple, TypeVar

from aiohttp import web

from appkit.concurrency.pacing import MANY_MESSAGES, off_loop
from appkit.core.messages import Message, Thread, thread_of
from appkit.errors import Conflict, NotFound
from appkit.web.bodies import in_thread_if_large
from appkit.web.context import runs_of, supervisor_of
from appkit.web.identity import get_caller
from appkit.web.protocols import ids
from appkit.web.protocols.client_messages import ClientMessage
from appkit.web.protocols.matching import handed_back_ids, last_shared
from appkit.web.protocols.past_runs import Agents, endings, runs_in, unseen_writes

T = TypeVar("T")


class Placement(NamedTuple):
    new: Sequence[ClientMessage]  # the client's messages that the thread does not have
    thread: Thread | None = None
    end: int = 0  # how many of the thread's messages come before those
    known: Sequence[ClientMessage] = ()  # the client's form of the messages before `end`
    must_branch: bool = False  # even from the thread's end
    other: Thread | None = None  # another thread that the request may have been tried in
    prefix: str | None = None  # of the id that a new thread gets, if it is to be found again

    @property
    def earlier(self) -> list[Message]:
        return self.thread.messages[: self.end] if self.thread else []

    @property
    def is_at_end(self) -> bool:
        if self.thread is None or self.must_branch:
            return False
        return self.end == len(self.thread.messages)

    @property
    def threads(self) -> list[Thread]:
        return [thread for thread in (self.thread, self.other) if thread]


async def after_response(
    request: web.Request, response_id: str, sent: Sequence[ClientMessage]
) -> Placement:
    thread = await own_thread(request, thread_of(response_id))
    if not (thread and (end := endings(thread).get(response_id))):
        if await runs_of(request).going(response_id, get_caller(request).user_id):
            raise Conflict(f"Response {response_id} is not over yet. Wait for it, or cancel it.")
        raise NotFound(f"Response {response_id} not found")
    place = Placement(sent, thread, end, prefix=(prefix := ids.branch_prefix(response_id)))
    if place.is_at_end:
        return place
    newest = await runs_of(request).newest_branch(prefix, thread.user_id)
    return place._replace(other=await own_thread(request, newest))


async def after_calls(request: web.Request, sent: Sequence[ClientMessage]) -> Placement:
    """Place a request that names no thread, by the ids of the calls that were handed to it."""
    if (named := _thread_named_by_calls(sent)) is None:
        return Placement(sent)
    place = await _among_branches(request, prefix := ids.branch_prefix(named), named, sent)
    # The id came from the client, so its prefix counts only if the user has such a thread.
    return place._replace(prefix=prefix) if place.thread else place


async def in_conversation(
    request: web.Request, prefix: str, sent: Sequence[ClientMessage]
) -> Placement:
    named = thread_of(last_response(sent) or "") or _thread_named_by_calls(sent)
    named = named if named and named.startswith(prefix) else None
    return (await _among_branches(request, prefix, named, sent))._replace(prefix=prefix)


def after_unseen_writes(place: Placement, agents: Agents, interrupts: bool) -> Placement:
    """Move a request to its thread's end, if only runs with no answer lie between, and one wrote.

    A branch would have to take such a run along, so this saves a copy of the thread. `interrupts`
    is whether the request ends a run that is still going.
    """
    thread = place.thread
    if place.other and unseen_writes([place.other], thread.messages if thread else (), agents):
        return place._replace(must_branch=True)
    if not thread or place.must_branch or not (interrupts or thread.messages[-1].outcome):
        return place
    runs = [*runs_in(thread, place.end)]
    if not (all(r.is_unanswered for r in runs) and any(r.may_have_written(agents) for r in runs)):
        return place
    # Those runs have stored what their requests brought: a greeting, or results of its own tools.
    said = {m.content for m in thread.messages[place.end :] if m.role == "assistant" and m.content}
    repeated = [n for n, m in enumerate(place.new, 1) if m.role == "assistant" and m.text in said]
    new = place.new[max(repeated, default=0) :]
    if repeated or runs[0].messages[0].role == "tool":
        new = [*dropwhile(lambda message: message.role == "tool", new)]
    if not new or new[0].role == "tool" or not any(message.role == "user" for message in new):
        return place
    return place._replace(new=new, end=len(thread.messages))


def last_response(sent: Sequence[ClientMessage]) -> str | None:
    """The id of the latest response that gave the history an answer, if the client has kept it."""
    answers = (message for message in reversed(sent) if message.role == "assistant")
    return next(filter(None, (ids.response_in(answer.id) for answer in answers)), None)


async def own_thread(request: web.Request, thread_id: str | None) -> Thread | None:
    user_id = get_caller(request).user_id
    return await runs_of(request).thread(thread_id, user_id) if thread_id else None


async def off_loop_if_large(
    request: web.Request, threads: Sequence[Thread], function: Callable[..., T], *args: object
) -> T:
    """For work that grows with these threads and with the request's body."""
    if sum(len(thread.messages) for thread in threads) > MANY_MESSAGES:
        return await off_loop(function, *args)
    return await in_thread_if_large(request, function, *args)


def _thread_named_by_calls(sent: Sequence[ClientMessage]) -> str | None:
    named = (ids.thread_in(message.calls[-1].id) for message in reversed(sent) if message.calls)
    return next(filter(None, named), None)


async def _among_branches(
    request: web.Request, prefix: str, named: str | None, sent: Sequence[ClientMessage]
) -> Placement:
    """Place a request in the newest branch, unless the thread that its history names fits better.

    That one does when a user switches back to an answer that they had regenerated.
    """
    newest = await runs_of(request).newest_branch(prefix, get_caller(request).user_id, named)
    in_newest = await _placed(request, sent, newest)
    if named is None or named == newest or in_newest.is_at_end:
        return in_newest
    in_named = await _placed(request, sent, named)
    if newest is None:
        return in_named
    if len(in_named.known) > len(in_newest.known):
        return in_named._replace(must_branch=True, other=in_newest.thread)
    return in_newest._replace(other=in_named.thread)


async def _placed(
    request: web.Request, sent: Sequence[ClientMessage], thread_id: str | None
) -> Placement:
    if (thread := await own_thread(request, thread_id)) is None:
        return Placement(sent)
    agents = supervisor_of(request).registry.agents
    return await off_loop_if_large(request, [thread], _in_thread, sent, thread, agents)


def _in_thread(sent: Sequence[ClientMessage], thread: Thread, agents: Agents) -> Placement:
    start, end = last_shared(sent, thread, agents)
    if not start:
        return Placement(sent, thread, end)
    # The thread has the results of the agent's own calls, so the client's copies are left out.
    awaited = handed_back_ids(thread.messages[end - 1])
    awaited |= {call.id for message in sent[start:] for call in message.calls}
    new = [m for m in sent[start:] if m.role != "tool" or m.call_id in awaited]
    return Placement(new, thread, end, sent[:start])
