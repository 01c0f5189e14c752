"""Where a request belongs among its user's threads, and which of its messages are new.

Most clients send their whole history each time. It lacks the agent's own steps, which the thread
has. So the turn takes the thread up to the last point that both share, and the request from there
on. If the thread goes on beyond that point, the user has edited or regenerated. The turn then
starts a branch, which is a new thread, so the model never sees what the user has taken back.

Where a client keeps no ids, only texts tell what is shared. An `on_message` hook may have rewritten
the stored ones, so in an app that has such a hook, a different text proves nothing.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from aiohttp import web
from msgspec.structs import replace

from appkit.concurrency.pacing import MANY_MESSAGES, off_loop
from appkit.core import history
from appkit.core.hooks import overriding
from appkit.core.messages import Message, Outcome, Role, Thread, thread_of, without_asides
from appkit.core.notes import Began
from appkit.errors import Conflict, NotFound
from appkit.web.bodies import in_thread_if_large
from appkit.web.context import runs_of, supervisor_of
from appkit.web.identity import get_caller
from appkit.web.protocols import ids
from appkit.web.protocols.client_messages import FILE_GONE, ClientMessage, check_length


class Placement(NamedTuple):
    new: Sequence[ClientMessage]  # the client's messages that the thread does not have
    thread: Thread | None = None
    end: int = 0  # how many of the thread's messages come before those
    is_edited: bool = False  # `thread` has the client's changes to earlier messages

    @property
    def earlier(self) -> list[Message]:
        return self.thread.messages[: self.end] if self.thread else []

    @property
    def is_at_end(self) -> bool:
        if self.thread is None or self.is_edited:
            return False
        return self.end == len(self.thread.messages)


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
    place = await _placed(request, sent, _thread_named_by_calls(sent))
    return place if place.end else Placement(sent)


async def in_conversation(
    request: web.Request, prefix: str, sent: Sequence[ClientMessage]
) -> Placement:
    """Place a request in its conversation's newest thread, unless an older one fits better.

    An older one does when a user switches back to an answer that they had regenerated.
    """
    named = thread_of(last_response(sent) or "") or _thread_named_by_calls(sent)
    named = named if named and named.startswith(prefix) else None
    in_named = await _placed(request, sent, named)
    # A question that has no answer in the history may have been asked again in a branch.
    if in_named.is_at_end and not all(map(_is_question, sent[-2:])):
        return in_named
    newest = await runs_of(request).newest_branch(prefix, get_caller(request).user_id)
    if newest == named:
        return in_named
    in_newest = await _placed(request, sent, newest)
    return in_newest if in_newest.end or not in_named.end else in_named


def after_unseen_writes(place: Placement, interrupts: bool) -> Placement:
    """Move a request to its thread's end, if a branch would hide a write that got no answer.

    The client has retried or dropped a turn that failed. It cannot know what ran meanwhile, and
    neither could the model, which would do it again. `interrupts` is whether the request ends a run
    that is still going.
    """
    rest = place.thread.messages[place.end :] if place.thread else []
    if not (rest and (interrupts or rest[-1].outcome)):
        return place
    if not all(_is_broken_off(m.outcome) for m in rest if m.outcome):
        return place
    if not any(isinstance(m.note, Began) for m in rest):
        return place
    # The failed turn may have brought answers of the client's own, such as a greeting.
    answers = [at for at, m in enumerate(place.new) if m.role == "assistant"]
    if answers and not any(m.content == place.new[answers[-1]].text for m in rest):
        return place
    new = [m for m in place.new[answers[-1] + 1 if answers else 0 :] if m.role != "tool"]
    if not any(map(_is_question, new)):
        return place
    return place._replace(new=new, end=place.end + len(rest))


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


def _is_broken_off(outcome: Outcome) -> bool:
    return outcome.status == "failed" or outcome.reason in ("cancelled", "interrupted")


def _has_same_text(sent: ClientMessage, stored: Message) -> bool:
    return sent.text.strip() == stored.content.removesuffix(FILE_GONE).strip()


async def _placed(
    request: web.Request, sent: Sequence[ClientMessage], thread_id: str | None
) -> Placement:
    if (thread := await own_thread(request, thread_id)) is None:
        return Placement(sent)
    app = supervisor_of(request)
    hooks = [hook for agent in app.registry.agents.values() for hook in agent.definition.hooks]
    is_verbatim = not overriding([*app.services.hooks, *hooks], "on_message")
    if len(thread.messages) > MANY_MESSAGES:  # the request may have only the last of them
        return await off_loop(_in_thread, sent, thread, is_verbatim)
    return await in_thread_if_large(request, _in_thread, sent, thread, is_verbatim)


def _in_thread(sent: Sequence[ClientMessage], thread: Thread, is_verbatim: bool) -> Placement:
    """`is_verbatim` says that the thread has the user's texts as they were sent."""
    start, end = _last_shared(sent, thread, is_verbatim)
    if not start:
        return Placement(sent, thread, end)
    # The thread has the results of the agent's own calls, so the client's copies are left out.
    awaited = _handed_back_ids(thread.messages[end - 1])
    new = [m for m in sent[start:] if m.role != "tool" or m.call_id in awaited]
    if is_verbatim and (edits := _edits(sent[:start], thread.messages[:end])):
        edited = replace(thread, messages=[edits.get(m.id, m) for m in thread.messages])
        return Placement(new, edited, end, is_edited=True)
    return Placement(new, thread, end)


def _last_shared(sent: Sequence[ClientMessage], thread: Thread, is_verbatim: bool) -> _Shared:
    """Goes back through the history, to its last answer or to a message that the thread has."""
    positions = {message.id: position for position, message in enumerate(thread.messages)}
    whole, is_asked_again = len(thread.messages), False
    for count in range(len(sent), 0, -1):
        message = sent[count - 1]
        if message.role == "assistant":
            end = _end_of_run(message, sum(map(_is_question, sent[:count])), thread)
            answered = _Shared(count, end) if end else _NOTHING
            return _with_unanswered(answered, sent, thread, is_verbatim)
        position = positions.get(ids.message_id(thread.id, message.id)) if message.id else None
        if position is None:
            continue
        is_edited = is_verbatim and not _has_same_text(message, thread.messages[position])
        if count < len(sent) and not is_edited:  # the client got no answer to it
            return _Shared(
                count, next((e for e in endings(thread).values() if e > position), whole)
            )
        if len(sent) == 1:  # a client that sends only its last message wants another answer to it
            return _Shared(0, position)
        is_asked_again = True
    shared = _with_unanswered(_NOTHING, sent, thread, is_verbatim)
    return shared if is_asked_again or shared.in_thread == whole else _Shared(0, whole)


def _with_unanswered(
    shared: _Shared, sent: Sequence[ClientMessage], thread: Thread, is_verbatim: bool
) -> _Shared:
    """Go on past each run whose questions the history has, though it has no answer to them."""
    waiting = deque(at for at in range(shared.in_sent, len(sent) - 1) if _is_question(sent[at]))
    ours: list[Message] = []
    for end in range(shared.in_thread + 1, len(thread.messages) + 1) if waiting else ():
        last = thread.messages[end - 1]
        if _is_question(last) and not last.is_aside:
            ours.append(last)
        if not (ours and (last.outcome or end == len(thread.messages))):
            continue
        # Where texts prove nothing, a question that lacks an id is taken for the one that failed.
        is_likely = not is_verbatim and (not last.outcome or _is_broken_off(last.outcome))
        for stored in ours:
            if not waiting:
                return shared
            theirs = sent[at := waiting.popleft()]
            if not (_has_same_text(theirs, stored) or (is_likely and not theirs.id)):
                return shared
        if sent[at + 1].role == "assistant":
            break
        shared, ours = _Shared(at + 1, end), []
    return shared


def _edits(sent: Sequence[ClientMessage], stored: Sequence[Message]) -> dict[str, Message]:
    """Find the questions that the client has changed, and return their new form by our ids.

    Its history may have gaps, or lack its start. So the two are paired from their ends, and a
    question counts as changed only if it still has its answer.
    """
    stored = without_asides(stored)
    theirs = _exchanges((m.role, m.text) for m in sent)
    ours = _exchanges((m.role, m.content) for m in stored)
    # Equal answers can hide a gap. Then the text is that of another question.
    others = {stored[at].content.strip() for at, _ in ours} if len(theirs) < len(ours) else set()
    edits = {}
    for (at, answer), (our_at, our_answer) in zip(theirs[::-1], ours[::-1], strict=False):
        question, before = sent[at], stored[our_at]
        if _has_same_text(question, before):
            continue
        if question.text.strip() in others or _squeezed(answer) != _squeezed(our_answer):
            break
        check_length(question)
        edits[before.id] = replace(before, content=question.text)
    return edits


def _exchanges(messages: Iterable[tuple[Role, str]]) -> list[tuple[int, list[str]]]:
    """List the position of each question that has an answer, with the texts of that answer."""
    found: list[tuple[int, list[str]]] = []
    for position, (role, text) in enumerate(messages):
        if role == "user":
            found.append((position, []))
        elif role == "assistant" and text and found:
            found[-1][1].append(text)
    return [exchange for exchange in found if exchange[1]]


def _squeezed(texts: Sequence[str]) -> str:
    """Clients split and join an answer's steps in their own ways, so white space is left out."""
    return "".join("".join(texts).split())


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
