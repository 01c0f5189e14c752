"""A turn's spans as plain values. Recording them is all that tracing does on the event loop."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from appkit.core.caller import Caller
from appkit.core.messages import Message, Usage
from appkit.core.model import ModelRequest
from appkit.core.spans import Span, SpanKind, Tracer

MAX_HISTORY_CHARS = 100_000  # of one model call; earlier turns have traces of their own
FRAME_CHARS = 100  # of the JSON around a message or a call, however short it is


class Prompt(Struct):
    """What a trace keeps of a model's request."""

    system: str
    messages: Sequence[Message]
    tools: Sequence[str]
    max_tokens: int


@dataclass(eq=False)
class RecordedSpan(Span):
    kind: SpanKind
    name: str
    inputs: object
    children: list["RecordedSpan"] = field(default_factory=list)
    started_ns: int = field(default_factory=time.time_ns)
    ended_ns: int | None = None
    outputs: object = None
    error: str | None = None
    usage: Usage | None = None

    def child(self, kind: SpanKind, name: str, inputs: object) -> Span:
        if isinstance(inputs, ModelRequest):
            recent = _recent(inputs.messages)
            inputs = Prompt(inputs.system, recent, inputs.tools.names, inputs.max_tokens)
        self.children.append(span := RecordedSpan(kind, name, inputs))
        return span

    def end(self, outputs: object, error: str | None = None, usage: Usage | None = None) -> None:
        self.outputs, self.error, self.usage = outputs, error, usage
        self.ended_ns = time.time_ns()


@dataclass(eq=False, kw_only=True)
class RecordedTurn(RecordedSpan):
    """The root span."""

    caller: Caller
    thread_id: str
    source_run: str | None
    deliver: Callable[["RecordedTurn"], str | None]
    digits: str = field(default_factory=lambda: os.urandom(16).hex())

    def end(self, outputs: object, error: str | None = None, usage: Usage | None = None) -> None:
        super().end(outputs, error, usage)
        self.trace_id = self.deliver(self)


class RecordingTracer(Tracer):
    """A tracer that records each turn, and hands it to `deliver` when it ends."""

    def start(
        self,
        agent: str,
        messages: Sequence[Message],
        caller: Caller,
        thread_id: str,
        source_run: str | None,
    ) -> Span:
        return RecordedTurn(
            "AGENT",
            agent,
            {"messages": messages},
            caller=caller,
            thread_id=thread_id,
            source_run=source_run,
            deliver=self.deliver,
        )

    def deliver(self, turn: RecordedTurn) -> str | None:
        """Take a finished turn. Returns its trace's id, if that is known."""
        raise NotImplementedError


def _recent(messages: Sequence[Message]) -> Sequence[Message]:
    """Keep only the latest messages, so that a queued trace does not hold a long thread."""
    chars = 0
    for index in range(len(messages) - 1, 0, -1):
        chars += _chars(messages[index])
        if chars + _chars(messages[index - 1]) > MAX_HISTORY_CHARS:
            note = Message("system", f"[{index} earlier messages are left out of this trace]")
            return [note, *messages[index:]]
    return messages


def _chars(message: Message) -> int:
    return len(message.content) + FRAME_CHARS * (1 + len(message.tool_calls))
