"""Pairs a client's earlier messages with the thread's, and lists those that differ. It does no I/O.

A history may have gaps, or lack its start. So the two are paired from their ends, an exchange at a
time. A client may also reformat an answer or leave parts of it out, and neither is a difference.
"""

import html
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

from msgspec import Struct

from appkit.core.history import STEP_BREAK
from appkit.core.messages import Message, Outcome, Thread, without_asides
from appkit.web.protocols import ids
from appkit.web.protocols.client_messages import ClientMessage, text_of
from appkit.web.protocols.past_runs import runs_in

M = TypeVar("M", ClientMessage, Message)

MAX_REFORMATTED_CHARS = 500_000  # a search in more would hold the GIL for too long

# Tags, the targets of links, citations, and the signs that a renderer drops or replaces.
_MARKUP = re.compile(
    r"</?[a-zA-Z][^<>]{0,500}>|\]\([^()\s]{0,2000}\)|\[\d{1,4}\]"
    r"|[][*_#`~|>\\•\"'\u2018\u2019“”]|[-\u2013—](?!\d)"
)
_SENTENCE_END = re.compile(r"(?<=[.!?:])(?!\d)|(?<=[。\uff01\uff1f])")


class Difference(NamedTuple):
    sent: ClientMessage  # a question, or all of an answer as one message
    stored: Sequence[Message]  # that question, or the steps of that answer
    agent: str  # whose hooks the stored form has passed


class Comparison(Struct):
    texts: list[Difference] = []
    files: list[Difference] = []  # questions with files, whose content is yet to be compared
    has_strays: bool = False  # some of the client's messages have no counterpart
    has_insertions: bool = False  # the client has more exchanges than the thread


class _Exchange(Struct, Generic[M]):
    question: M | None  # None if the messages start with an answer
    asked: str = ""
    steps: list[M] = []
    answer: str = ""
    outcome: Outcome | None = None


def compare(sent: Sequence[ClientMessage], thread: Thread, end: int) -> Comparison:
    """`sent` ends at the same point as the thread's first `end` messages."""
    theirs, ours, found = _their_exchanges(sent), _our_exchanges(thread, end), Comparison()
    if len(theirs) > len(ours):
        return Comparison(has_insertions=True)
    for their, our in _pairs(theirs, ours, thread.id):
        if our is None or (their.answer and not our.steps):
            found.has_strays = True
            continue
        assert our.outcome
        if their.question and our.question:
            question = Difference(their.question, [our.question], our.outcome.agent)
            found.texts += [question] if their.asked != our.asked else []
            found.files += [question] if their.question.files else []
        if not _has_answer(their, our):
            answer = ClientMessage("assistant", their.answer)
            found.texts.append(Difference(answer, our.steps, our.outcome.agent))
    return found


def is_part_of(theirs: str, ours: str) -> bool:
    """Whether a client's answer is ours, but for markup, spacing, whole sentences and its end."""
    if ours.startswith(theirs):
        return True
    if max(len(theirs), len(ours)) > MAX_REFORMATTED_CHARS:
        return False
    kept = _sentences(theirs.removesuffix("...").removesuffix("…"))
    in_a_row, starts, in_lines = _searchable(ours)
    if in_a_row.find("".join(kept)) in starts:  # it has no gap, so its lines may break anywhere
        return True
    at = 0
    for number, sentence in enumerate(kept, 1):
        end = "\n" if number < len(kept) else ""  # the last may be cut short
        if (at := in_lines.find(f"\n{sentence}{end}", at)) < 0:
            return False
        at += len(sentence)
    return True


@lru_cache(maxsize=8)  # one answer may be tried for many of the client's
def _searchable(text: str) -> tuple[str, set[int], str]:
    """A text's sentences in a row, where each starts there, and the same with one on each line."""
    sentences = _sentences(text)
    starts = {*accumulate(map(len, sentences), initial=0)}
    return "".join(sentences), starts, "\n".join(["", *sentences, ""])


def _sentences(text: str) -> list[str]:
    """Each sentence or line, without markup and spaces. Other signs stay, since -5 is not 5."""
    lines = _SENTENCE_END.sub("\n", _MARKUP.sub("", html.unescape(text))).splitlines()
    return [sentence for line in lines if (sentence := "".join(line.split()))]


def _has_answer(their: _Exchange[ClientMessage], our: _Exchange[Message]) -> bool:
    assert our.outcome
    # The client of a run that was cut off may have streamed text that the thread never got.
    was_cut = our.outcome.resumed or our.outcome.reason == "interrupted"
    return bool(was_cut) or is_part_of(their.answer, our.answer)


def _pairs(
    theirs: Sequence[_Exchange[ClientMessage]], ours: Sequence[_Exchange[Message]], thread_id: str
) -> Iterator[tuple[_Exchange[ClientMessage], _Exchange[Message] | None]]:
    """Give each of the client's exchanges the latest of ours that is most like it."""
    places: defaultdict[object, list[int]] = defaultdict(list)
    for at, our in enumerate(ours):
        for key in our.asked, our.answer, bool(our.answer), our.question and our.question.id:
            places[key].append(at)
    end = len(ours)
    for before, their in reversed([*enumerate(theirs)]):
        if their.asked == ours[end - 1].asked and their.answer == ours[end - 1].answer:
            end -= 1
            yield their, ours[end]
            continue
        our_id = ids.message_id(thread_id, their.question.id if their.question else "")
        keys = their.asked, their.answer, bool(their.answer), our_id
        latest = {places[k][n - 1] for k in keys if (n := bisect_left(places[k], end))}
        # The exchanges before this one need theirs too, so it cannot go back further than that.
        candidates = {end - 1} | {at for at in latest if at >= before}
        likeness, _, at = max((*_likeness(their, ours[at], our_id), at) for at in candidates)
        if likeness or end - 1 == before or before == len(theirs) - 1:
            end = at
            yield their, ours[at]
        else:  # it could stand for any of several
            yield their, None


def _likeness(
    their: _Exchange[ClientMessage], our: _Exchange[Message], our_id: str
) -> tuple[int, bool]:
    assert our.outcome
    # A run that did not complete may have said something that its client never got.
    may_be_silent = not our.answer or our.outcome.status != "completed"
    is_as_answered = bool(our.answer) if their.answer else may_be_silent
    has_id = our.question is not None and our.question.id == our_id
    has_answer = is_as_answered and is_part_of(their.answer, our.answer)
    weight = 2 if their.answer else 1  # that both lack an answer says less than an equal text
    return 4 * has_id + 2 * (their.asked == our.asked) + weight * has_answer, is_as_answered


def _their_exchanges(sent: Sequence[ClientMessage]) -> list[_Exchange[ClientMessage]]:
    found: list[_Exchange[ClientMessage]] = []
    for message in sent:
        if message.role == "user":
            found.append(_Exchange(message, message.text.strip()))
        elif message.role == "assistant" and message.text:
            found = found or [_Exchange(None)]
            found[-1].steps.append(message)
    for exchange in found:
        exchange.answer = STEP_BREAK.join(step.text for step in exchange.steps).strip()
    return found


def _our_exchanges(thread: Thread, end: int) -> list[_Exchange[Message]]:
    found: list[_Exchange[Message]] = []
    for run in runs_in(thread):
        if run.end > end:
            break
        outcome = run.outcome
        for message in without_asides(run.messages):
            if message.role == "user":
                found.append(_Exchange(message, text_of(message), outcome=outcome))
            elif message.role == "assistant":
                found = found or [_Exchange(None)]
                found[-1].steps.append(message)
                if message.outcome or not found[-1].outcome:
                    found[-1].outcome = outcome
    for exchange in found:
        exchange.answer = STEP_BREAK.join(m.content for m in exchange.steps if m.content).strip()
    return found
