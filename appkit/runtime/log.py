"""A run's part of its thread, indexed in memory. It does no I/O.

A live run feeds it each message as it is made, and a recovered run feeds it the stored ones. Both
go through `apply`, so both get the same state and the same events.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from appkit.core import history, notes
from appkit.core.events import (
    ApprovalPending,
    ApprovalResolved,
    Event,
    Origin,
    ToolCalled,
    ToolReturned,
)
from appkit.core.messages import (
    Message,
    Outcome,
    ToolCall,
    Usage,
    Verdict,
    aside_id,
    now_ms,
    to_ms,
)
from appkit.core.notes import Note, Opened
from appkit.core.text import to_json
from appkit.core.tools import Tool, Toolset
from appkit.runtime import extras, window
from appkit.runtime.attachments import READ_TOOL, needs_read_tool
from appkit.runtime.past import NO_PAST, Past, past_of

TRY_AGAIN = (
    "[Not from the user: that answer is not valid ({}). Give the whole answer again, in the form "
    "that you were asked for. Repeat no other action.]"
)

Replayed = list[tuple[Message, list[Event]]]  # each stored message, with its events


class Call(Struct, eq=False):
    """A tool call, with the notes about it."""

    id: str
    record: ToolCall
    number: int  # in the whole run, from 1
    conversation_id: str  # of the agent that made it
    asked: notes.Asked | None = None
    waived: bool = False
    answered: notes.Answered | None = None
    paused: notes.Paused | None = None
    began: notes.Began | None = None
    result: Message | None = None

    @property
    def args(self) -> dict[str, Any]:
        """The arguments to run with: the approver's if they edited them, or else the model's."""
        edited = self.answered.args if self.answered else None
        return self.record.args if edited is None else edited

    @property
    def is_edited(self) -> bool:
        return self.args is not self.record.args

    @property
    def chars(self) -> int:
        return len(to_json(self.args)) if self.is_edited else self.record.chars

    @property
    def shown(self) -> ToolCall:
        """The call as its approver sees it, with the defaults of what the model left out."""
        args = self.asked and self.asked.args
        return replace(self.record, args=args) if args else self.record

    @property
    def pending(self) -> ApprovalPending:
        asked = self.asked
        assert asked
        terms = asked.annotations, asked.expires_at, asked.by, asked.editable
        return ApprovalPending(asked.approval_id, self.shown, *terms)

    @property
    def verdict(self) -> Verdict | None:
        if not (answer := self.answered):
            return None
        return Verdict(answer.decision, answer.at, answer.by, answer.reason, answer.args)

    @property
    def undecided(self) -> bool:
        return self.asked is not None and self.answered is None


class Conversation(Struct, eq=False):
    """One agent's work: the run's own agent, or a sub-agent."""

    id: str  # the id of the call that started it, or "" for the run's own agent
    lineage: tuple[str, ...]  # the ids from the run's own conversation down to this one
    origin: Origin | None
    messages: list[Message]
    past: Past = NO_PAST  # of the first of those, which came before the run
    open: dict[str, Call] = {}  # its calls that have no result
    replies: list[Message] = []
    consulting: bool = False  # a service that runs tools itself may be at work
    stopped: notes.Stopped | None = None
    timed_from: int = 0  # its start, or the latest decision that it had to wait for
    instructions: str | None = None  # if they come from a function
    summary: notes.Summarised | None = None
    rejections: list[notes.Rejected] = []
    extra_tools: tuple[Tool, ...] = ()  # offered in addition to its agent's tools
    # These go into the outcome. It is stored with the answer, so they need no note.
    output: Any = None
    value: Any = None  # `output`, in the user's type
    model: str | None = None

    def tools(self, own: Toolset, output: Tool | None) -> Toolset:
        if not (output or self.extra_tools):
            return own
        return _joined(own, (output, *self.extra_tools) if output else self.extra_tools)

    def for_model(self) -> tuple[list[Message], int | None]:
        """Return the messages as a model reads them, and their size unless some are to be cut."""
        past, size = self.past, self.past.size
        if own := self.messages[len(past.spoken) :]:
            own = history.for_model(own)
            size += window.size(own)
        is_whole = not self.summary and past.large_result_chars <= window.FRESH_RESULT_CHARS
        return past.for_model + own, size if is_whole else None

    @property
    def has_answered(self) -> bool:
        return bool(self.replies) and not self.replies[-1].tool_calls


@lru_cache(maxsize=128)  # adapters cache their encoding of each Toolset
def _joined(own: Toolset, extra: tuple[Tool, ...]) -> Toolset:
    """Join two sets of tools. Of two with the same name, the first wins."""
    by_name: dict[str, Tool] = {}
    for tool in (*own, *extra):
        by_name.setdefault(tool.name, tool)
    return Toolset(by_name.values())


class Log:
    def __init__(self, opened: Opened, earlier: Sequence[Message]) -> None:
        """`earlier` is the thread up to the run's opening. Nothing in it is ever run."""
        self.opened = opened
        past = past_of(earlier)
        self.top = Conversation("", ("",), None, [*past.spoken], past, summary=past.summary)
        self.top.extra_tools = extras.tools_of(opened)
        if past.has_files and needs_read_tool(past.spoken):
            self.top.extra_tools = READ_TOOL, *self.top.extra_tools
        self.results = [*past.results]  # of the whole thread, sub-agents included
        self.conversations = {"": self.top}
        self.question = earlier[-1:]
        self._newest = earlier[-1] if earlier else None
        self.calls: dict[str, Call] = {}
        self.usage = Usage()
        self.outcome: Outcome | None = None
        # The log of the run in whose tool this one runs. Documents are numbered there, so that a
        # citation which is passed on cannot name another document.
        self.outer: Log | None = None
        self.last_source = 0  # the highest number that this process has given a document
        self.overtaken = False  # another run has written to the thread since

    @classmethod
    def read(cls, thread: Sequence[Message], stream_id: str) -> "tuple[Log, Replayed] | None":
        """Rebuild a stored run's log, and the events of each of its messages.

        Returns None if the thread has no `Opened` note for the run.
        """
        for end in range(len(thread), 0, -1):
            if isinstance(note := thread[end - 1].note, Opened) and note.stream_id == stream_id:
                return cls(note, thread[:end])._replay(thread[end:])
        return None

    @classmethod
    def read_unfinished(
        cls, thread: Sequence[Message], agent: str
    ) -> "tuple[Log, Replayed] | None":
        """Rebuild the thread's last run, if it has no outcome.

        This also reads a run without notes, as version 0.1 or a user's own store may leave one.
        """
        spoken = history.spoken(thread)
        for message in reversed(thread):  # a run may also open with a caller's tool result
            if message.outcome or (message.role == "user" and not message.is_aside):
                break
            if isinstance(message.note, Opened):
                return cls.read(thread, message.note.stream_id)
        question_at = max((i for i, m in enumerate(spoken) if m.role == "user"), default=None)
        if question_at is None or spoken[-1].outcome:
            return None
        note = next(m.note for m in reversed(thread) if m.id == spoken[question_at].id)
        if isinstance(note, Opened):
            return cls.read(thread, note.stream_id)
        log, replayed = cls(Opened("", agent), spoken[: question_at + 1])._replay(
            spoken[question_at + 1 :]
        )
        log.note(notes.Began(tuple(log.top.open)))  # without notes, assume that they began
        return log, replayed

    @property
    def idle_ms(self) -> int:
        """The age of the run's newest message."""
        return now_ms() - to_ms(self._newest.created_at) if self._newest else 0

    def awaiting(self, approval_id: str | None, now: int) -> Call | None:
        """Return the call that waits for this approval, if it can still be decided."""
        for call in self.calls.values():
            if call.asked and call.asked.approval_id == approval_id and not call.answered:
                lineage = self.conversations[call.conversation_id].lineage
                stopped = any(self.conversations[above].stopped for above in lineage)
                return None if stopped or call.asked.expires_at <= now else call
        return None

    def below(self, conversation: Conversation) -> list[Call]:
        """Return the calls of a conversation and of its sub-agents, at any depth."""
        inside = {c.id for c in self.conversations.values() if conversation.id in c.lineage}
        return [call for call in self.calls.values() if call.conversation_id in inside]

    def apply(self, message: Message) -> list[Event]:
        """Add one of the run's messages, and return the events that announce it."""
        conversation = self.conversations.get(message.parent_call_id or "")
        events: list[Event] = []
        self._newest = message
        if message.usage:
            self.usage += message.usage
        if conversation and message.role == "tool":
            events = self._returned(conversation, message)
        elif conversation and message.role == "assistant":
            events = self._replied(conversation, message)
        elif isinstance(message.note, notes.Delegated):
            self._delegated(message.note, message)
        return events + self.note(message.note) if message.note else events

    def note(self, note: Note) -> list[Event]:
        """Add a note, and return the events that announce it."""
        match note:
            case notes.Asked(call_id):
                self.calls[call_id].asked = note
                return [self.calls[call_id].pending]
            case notes.Waived(call_id):
                self.calls[call_id].waived = True
            case notes.Answered(call_id, decision, at):
                call = self.calls[call_id]
                if call.asked and not call.answered:
                    call.answered = note
                    for above in self.conversations[call.conversation_id].lineage:
                        self.conversations[above].timed_from = to_ms(at)
                    return [ApprovalResolved(call.asked.approval_id, decision, call.verdict)]
            case notes.Paused(call_id):
                self.calls[call_id].paused = note
            case notes.Began(call_ids):
                for call_id in call_ids:
                    self.calls[call_id].began = note
            case notes.Consulted(call_id):
                self.conversations[call_id].consulting = True
            case notes.Instructed(text, call_id):
                self.conversations[call_id].instructions = text
            case notes.Rejected(said, problem, call_id):
                conversation = self.conversations[call_id]
                conversation.rejections.append(note)
                conversation.consulting = False
                again = Message("user", TRY_AGAIN.format(problem.rstrip(".")), aside_id())
                conversation.messages += Message("assistant", said), again
            case notes.Summarised():
                self.top.summary = note
            case notes.Stopped(call_id=call_id):
                conversation = self.conversations[call_id]
                conversation.stopped = conversation.stopped or note
        return []

    def _replied(self, conversation: Conversation, reply: Message) -> list[Event]:
        conversation.messages.append(reply)
        conversation.replies.append(reply)
        conversation.consulting = False
        self.outcome = reply.outcome
        for record in reply.tool_calls:
            call = Call(record.id, record, len(self.calls) + 1, conversation.id)
            self.calls[record.id] = conversation.open[record.id] = call
        return [ToolCalled(record, conversation.origin) for record in reply.tool_calls]

    def _returned(self, conversation: Conversation, result: Message) -> list[Event]:
        if not (call := conversation.open.pop(result.tool_call_id or "", None)):
            return []
        call.result = result
        self.results.append(result)
        conversation.messages.append(result)
        details = conversation.origin, result.disposition, result.files
        return [ToolReturned(call.id, result.content, result.is_error, *details)]

    def _delegated(self, note: notes.Delegated, task: Message) -> None:
        parent = self.conversations[self.calls[note.call_id].conversation_id]
        self.conversations[note.call_id] = Conversation(
            note.call_id,
            (*parent.lineage, note.call_id),
            Origin(note.agent, note.call_id),
            [task],
            timed_from=to_ms(task.created_at),
        )

    def _replay(self, later: Sequence[Message]) -> "tuple[Log, Replayed]":
        replayed: Replayed = []
        for message in {m.id: m for m in later}.values():
            if self.outcome or isinstance(message.note, Opened):
                self.overtaken = self.overtaken or not self.outcome
                break
            if self._is_own(message):
                replayed.append((message, self.apply(message)))
        return self, replayed

    def _is_own(self, message: Message) -> bool:
        """Whether a stored message belongs to this run.

        While nobody held the run, an older version that knows no notes may have written to the
        thread.
        """
        if message.role == "tool":  # such a process guesses at the results of open calls
            return message.disposition is not None or message.content != history.OUTCOME_UNKNOWN
        if message.role == "user" and not message.is_aside:
            self.overtaken = True
        if message.outcome and self.overtaken:
            return message.outcome.id.endswith(self.opened.stream_id[-12:])
        return not self.overtaken or message.is_aside or message.usage is not None
