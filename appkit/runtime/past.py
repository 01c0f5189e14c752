"""What a run needs to know of the messages that came before it in its thread.

A thread only grows. So the `Past` of a long thread is kept for a while, and its next run goes
through the new messages alone.
"""

from collections.abc import Sequence

from msgspec import Struct

from appkit.concurrency.pacing import off_loop_if_many
from appkit.core import history
from appkit.core.messages import Message, without_asides
from appkit.core.notes import Summarised
from appkit.core.recent import RecentPerLoop
from appkit.runtime import window

MIN_KEPT_MESSAGES = 20  # fewer are read in about the time that it takes to look them up
MAX_KEPT_CHARS = 24 << 20
KEEP_SECONDS = 900
_MESSAGE_CHARS = 500  # what Python spends on a message beside its content


class Past(Struct, frozen=True):
    """Runs share it, so its lists must not be changed."""

    stored: list[Message] = []
    ids: frozenset[str] = frozenset()
    spoken: list[Message] = []  # without asides
    for_model: list[Message] = []
    size: int = 0  # of `for_model`, as `window.size` counts
    large_result_chars: int = 0  # of the results that `window.aged` may shorten
    results: list[Message] = []  # with those of sub-agents
    instructions: list[str] = []  # from the system messages that a client has sent
    summary: Summarised | None = None
    has_files: bool = False

    def plus(self, more: Sequence[Message]) -> "Past":
        results, instructions = [*self.results], [*self.instructions]
        ids, large = [], self.large_result_chars
        summary, has_files = self.summary, self.has_files
        for message in more:
            ids.append(message.id)
            if message.role == "tool":
                results.append(message)
                if len(message.content) > window.LARGE_CHARS:
                    large += len(message.content)
            elif isinstance(message.note, Summarised):
                summary = message.note
            if message.role == "system" and not message.is_aside:
                instructions.append(message.content)
            has_files = has_files or bool(message.files)
        spoken = without_asides(more)
        for_model = history.for_model(spoken)
        return Past(
            [*self.stored, *more],
            self.ids.union(ids),
            self.spoken + spoken,
            self.for_model + for_model,
            self.size + window.size(for_model),
            large,
            results,
            instructions,
            summary,
            has_files,
        )


NO_PAST = Past()

_pasts = RecentPerLoop[tuple[Past, int]](MAX_KEPT_CHARS, KEEP_SECONDS)  # with `stored_chars`


def past_of(messages: Sequence[Message]) -> Past:
    if len(messages) < MIN_KEPT_MESSAGES:
        return NO_PAST.plus(messages)
    return _kept(*_extended(*_looked_up(messages)))[0]


async def stored_chars(messages: Sequence[Message]) -> int:
    """A run asks this first, so it is here that a long thread is gone through, off the loop."""
    if len(messages) < MIN_KEPT_MESSAGES:
        return history.stored_chars(messages)
    known, chars, more = _looked_up(messages)
    return _kept(*await off_loop_if_many(more, _extended, known, chars, more))[1]


def _looked_up(messages: Sequence[Message]) -> tuple[Past, int, Sequence[Message]]:
    """What is known of the start of these messages, its `stored_chars`, and the rest of them."""
    known, chars = _pasts.get(messages[0].id) or (NO_PAST, 0)
    start, more = messages[: len(known.stored)], messages[len(known.stored) :]
    if start and not (known.stored == start and _stands_alone(more, known)):
        return NO_PAST, 0, messages
    return known, chars, more


def _extended(known: Past, chars: int, more: Sequence[Message]) -> tuple[Past, int]:
    return known.plus(more), chars + history.stored_chars(more)


def _kept(past: Past, chars: int) -> tuple[Past, int]:
    _pasts.keep(past.stored[0].id, (past, chars), chars + _MESSAGE_CHARS * len(past.stored))
    return past, chars


def _stands_alone(more: Sequence[Message], before: Past) -> bool:
    """Whether new messages leave the earlier ones as they are: no repeat, and no late result."""
    calls: set[str | None] = set()
    for message in without_asides(more):
        if message.id in before.ids or (
            message.role == "tool" and message.tool_call_id not in calls
        ):
            return False
        calls.update(call.id for call in message.tool_calls)
    return True
