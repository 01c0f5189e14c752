"""Finds the last point that a client's history and a thread share. It does no I/O.

The search goes back through the history to an anchor: an answer or a message that the thread is
known to have. From there it goes forward, past each run whose question the history has too, since
a client may have no answer to that question, or one of its own making. With no anchor, it goes
forward from the thread's latest questions if the history has just those, or else from the start.

Shared messages need not be equal. `edits.py` compares them afterwards.
"""

from collections.abc import Sequence
from typing import NamedTuple

from appkit.core import history
from appkit.core.messages import Message, Thread, thread_of, without_asides
from appkit.web.protocols import ids
from appkit.web.protocols.client_messages import ClientMessage, text_of
from appkit.web.protocols.past_runs import Agents, PastRun, endings, runs_in

MAX_ANSWERS_TRIED = 3  # each takes a search of the whole thread
QUESTIONS_COMPARED = 5  # to tell equal answers apart


class Shared(NamedTuple):
    """A point, as how many messages come before it in the history and in the thread."""

    in_sent: int = 0
    in_thread: int = 0


def last_shared(sent: Sequence[ClientMessage], thread: Thread, agents: Agents) -> Shared:
    positions = {message.id: position for position, message in enumerate(thread.messages)}
    answers, is_asked_again = 0, False
    for count in range(len(sent), 0, -1):
        message = sent[count - 1]
        if message.role == "assistant":
            if end := _end_of_run(sent[:count], thread):
                return _forward(Shared(count, end), sent, thread, agents)
            if (answers := answers + 1) == MAX_ANSWERS_TRIED:
                break
        elif message.id and (our_id := ids.message_id(thread.id, message.id)) in positions:
            if len(sent) == 1:  # a client that sends only its last message wants another answer
                return Shared(0, positions[our_id])
            if count == len(sent):
                is_asked_again = True
            elif shared := _past(next(runs_in(thread, positions[our_id])), sent, count):
                return _forward(shared, sent, thread, agents)
    whole = len(thread.messages)
    if not is_asked_again and (start := _start_of_window(sent, thread)):
        shared = _forward(Shared(0, start), sent, thread, agents)
        if shared.in_thread == whole:
            return shared
    shared = _forward(Shared(), sent, thread, agents)
    # With no answer in it and no id that we know, a request is taken for new messages alone.
    return shared if answers or is_asked_again or shared.in_thread == whole else Shared(0, whole)


def handed_back_ids(last: Message) -> set[str]:
    """List both ids of each call that was handed back: ours, and that for OpenAI's clients."""
    if not (outcome := last.outcome):
        return set()
    return {id for c in outcome.handed_back for id in (c.id, ids.handed_back_id(outcome.id, c))}


def _start_of_window(sent: Sequence[ClientMessage], thread: Thread) -> int:
    """Where a history starts in the thread, if its questions are the thread's latest. Or else 0."""
    if not (asked := [message.text.strip() for message in sent[:-1] if message.role == "user"]):
        return 0
    messages = thread.messages
    latest = [n for n, m in enumerate(messages) if m.role == "user" and not m.is_aside][
        -len(asked) :
    ]
    return latest[0] if [text_of(messages[at]) for at in latest] == asked else 0


def _forward(
    shared: Shared, sent: Sequence[ClientMessage], thread: Thread, agents: Agents
) -> Shared:
    """Go on past each run whose questions come next in the history. Its last message is new."""
    waiting = (at for at in range(shared.in_sent, len(sent) - 1) if sent[at].role == "user")
    for run in runs_in(thread, shared.in_thread):
        at = None
        for stored in run.questions:
            if (at := next(waiting, None)) is None:
                return shared
            # A hook may have rewritten the stored text. So where a wrong guess could hide a write,
            # a question that lacks an id is taken for the run's.
            is_at_stake = run.is_unanswered or (
                sent[at + 1].role == "user" and run.may_have_written(agents)
            )
            if not (sent[at].text.strip() == text_of(stored) or (is_at_stake and not sent[at].id)):
                return shared
        if at is None:  # results of the client's own tools started this run
            at = shared.in_sent - 1
            while at + 1 < len(sent) and sent[at + 1].role == "tool":
                at += 1
            if at < shared.in_sent or at + 1 == len(sent):
                continue
        if not (further := _past(run, sent, at + 1)):
            return shared
        shared = further
    return shared


def _past(run: PastRun, sent: Sequence[ClientMessage], count: int) -> Shared | None:
    """The point after a run whose question or result is the last of `count` messages.

    There is none if the history goes on with the answer of another run.
    """
    following = sent[count]
    if following.role != "assistant":
        return Shared(count, run.end)
    if following.calls or ids.response_in(following.id):
        return None
    if run.is_unanswered:  # so this is a new message, such as an error's text
        return Shared(count, run.end)
    is_answer = count + 1 < len(sent) and sent[count + 1].role == "user"
    return Shared(count + 1, run.end) if is_answer else None


def _end_of_run(sent: Sequence[ClientMessage], thread: Thread) -> int | None:
    """Find where in the thread the run ends that gave the last of these messages."""
    answer, messages = sent[-1], thread.messages
    if response_id := ids.response_in(answer.id):
        is_going = thread_of(response_id) == thread.id and not messages[-1].outcome
        return endings(thread).get(response_id, len(messages) if is_going else None)
    asked = [message.text.strip() for message in sent if message.role == "user"]
    may_be_whole = sent[0].role == messages[0].role  # and not just the latest part
    fits, ours = [], list[str]()
    for run in runs_in(thread):
        ours += map(text_of, run.questions)
        if _is_answer_of(answer, run):
            # Equal answers are told apart by the questions before them, and then by their places.
            pairs = zip(reversed(ours[-QUESTIONS_COMPARED:]), reversed(asked), strict=False)
            is_in_place = may_be_whole and len(ours) == len(asked)
            fits.append((sum(a == b for a, b in pairs), is_in_place, run.end))
    return max(fits)[-1] if fits else None


def _is_answer_of(answer: ClientMessage, run: PastRun) -> bool:
    """Match an answer to a run by its calls or its text, for clients that keep no ids."""
    if not (outcome := run.messages[-1].outcome):
        return False
    if answer.calls:
        return answer.calls[-1].id in handed_back_ids(run.messages[-1])
    ours = history.answer_text(without_asides(run.from_question)).strip()
    theirs = answer.text.strip()
    return ours == theirs or (outcome.status != "completed" and ours.startswith(theirs))
