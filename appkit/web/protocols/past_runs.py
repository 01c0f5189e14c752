"""A stored thread as a row of runs, and the runs in it that no branch may hide from the model.

A run may write and then fail. Its client gets no answer, so it cannot know what ran, and its next
request may leave the run out. The model would then write again. So a branch takes along each run
that may have written and gave no answer, wherever in its thread that run is.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from appkit.core.messages import Message, Outcome, Thread, new_id, response_id, without_asides
from appkit.core.notes import Began, Consulted, Opened
from appkit.registry.registry import RegisteredAgent

Agents = Mapping[str, RegisteredAgent]

_NEVER_RAN = "denied", "expired", "cancelled", "not_run"


class PastRun(NamedTuple):
    thread_id: str
    messages: Sequence[Message]
    end: int  # how many messages the thread had when the run was over

    @property
    def outcome(self) -> Outcome:
        """For a run that has not ended, it is the one that an interruption would give."""
        if outcome := self.messages[-1].outcome:
            return outcome
        notes = (m.note for m in reversed(self.messages) if isinstance(m.note, Opened))
        opened = next(notes, None) or Opened(new_id(), "")
        response = response_id(self.thread_id, opened.stream_id)
        return Outcome(response, opened.agent, "incomplete", reason="interrupted")

    @property
    def questions(self) -> list[Message]:
        return [m for m in self.messages if m.role == "user" and not m.is_aside]

    @property
    def from_question(self) -> Sequence[Message]:
        """Its messages, without any history that its request brought."""
        asked = self.questions
        return self.messages[self.messages.index(asked[-1]) :] if asked else self.messages

    @property
    def is_unanswered(self) -> bool:
        """A run that reached a limit has answered if its last step said something."""
        outcome = self.outcome
        if outcome.status == "failed" or outcome.reason in ("cancelled", "interrupted"):
            return True
        return outcome.status == "incomplete" and not self.messages[-1].content

    def may_have_written(self, agents: Agents) -> bool:
        notes = [m.note for m in self.messages if m.note]
        if notes:
            return any(isinstance(note, Began | Consulted) for note in notes)
        # A branch's copy has no notes, and a user's own store may drop them. Then the tools tell.
        agent, own = agents.get(self.outcome.agent), without_asides(self.from_question)
        spared = {m.tool_call_id for m in own if m.disposition in _NEVER_RAN}
        names = {call.name for m in own for call in m.tool_calls if call.id not in spared}
        tools = (agent.tools.get(name) if agent else None for name in names)
        return any(not tool or tool.effect != "read" or tool.delegates for tool in tools)


def runs_in(thread: Thread, start: int = 0) -> Iterator[PastRun]:
    messages = thread.messages
    for end in range(start + 1, len(messages) + 1):
        if messages[end - 1].outcome or end == len(messages):
            yield PastRun(thread.id, messages[start:end], end)
            start = end


def endings(thread: Thread) -> dict[str, int]:
    """Map each response's id to how many messages the thread had when that run was over."""
    return {m.outcome.id: end for end, m in enumerate(thread.messages, 1) if m.outcome}


def unseen_writes(
    threads: Sequence[Thread], kept: Sequence[Message], agents: Agents
) -> list[Message]:
    """Collect the runs that may have written and gave no answer, unless `kept` has them."""
    known, found = {m.outcome.id for m in kept if m.outcome}, list[Message]()
    for run in (run for thread in threads for run in runs_in(thread)):
        if run.outcome.id not in known and run.is_unanswered and run.may_have_written(agents):
            known.add(run.outcome.id)
            found += _closed(run)
    return found


def _closed(run: PastRun) -> list[Message]:
    """End a run with no text. If only a tool's result follows, a model would go on with that."""
    *steps, last = run.from_question
    if not last.outcome:
        return [*steps, last, Message("assistant", "", outcome=run.outcome)]
    return [*steps, last if last.tool_calls else replace(last, content="", reasoning=())]
