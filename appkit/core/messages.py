"""Threads and what they hold. These structs are the stored form and the wire form alike."""

import os
import random
import sys
import time
from collections.abc import Iterable
from datetime import datetime
from functools import cached_property, lru_cache
from hashlib import sha256
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from appkit.core.notes import Decision, Note, Reason
from appkit.core.text import to_json

Role = Literal["user", "assistant", "system", "tool"]
Status = Literal["completed", "incomplete", "failed"]
Disposition = Literal["ok", "error", "denied", "expired", "cancelled", "not_run", "unknown"]

MAX_TITLE_CHARS = 200
ARGS_START_CHARS = 2000
_RANDOM, _VERSION_7 = 0x0FFF_0FFF_FFFF_FFFF_FFFF, 0x7000_A000_0000_0000_0000
_ASIDE = "-8a5d-"  # the middle of a UUID of version 8, the version that is left to applications

_random = random.Random()  # our own, out of reach of a tool that calls random.seed
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_random.seed)


def new_id() -> str:
    """Make a UUID of version 7. It starts with the time, so new rows share index pages.

    An id is not a secret: every route checks who owns the thing that it names.
    """
    bits = time.time_ns() // 1_000_000 << 80 | _random.getrandbits(80) & _RANDOM | _VERSION_7
    h = bits.to_bytes(16).hex()
    return f"{h[:8]}-{h[8:12]}-{h[12:16]}-{h[16:20]}-{h[20:]}"


def aside_id() -> str:
    """Make the id of an aside: a sub-agent's message, or one that only carries a note.

    The id itself marks the message, because a user's own store may drop fields that it does not
    know.
    """
    plain = new_id()
    return plain[:13] + _ASIDE + plain[19:]


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def to_ms(timestamp: str) -> int:
    return round(datetime.fromisoformat(timestamp).timestamp() * 1000)


def now() -> str:
    return timestamp(time.time_ns() // 1_000_000)


@lru_cache(maxsize=1)
def timestamp(ms: int) -> str:
    """Format a time as JavaScript does. Such times also sort as text."""
    return f"{_to_the_second(ms // 1000)}.{ms % 1000:03}Z"


@lru_cache(maxsize=1)
def _to_the_second(seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds))


class Record(Struct, frozen=True, rename="camel", omit_defaults=True): ...


class Usage(Record, frozen=True):
    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )


class Reasoning(Record, frozen=True):
    """A block of the model's thinking. Providers want signed and encrypted blocks back."""

    text: str = ""
    signature: str = ""
    encrypted: str = ""
    issuer: str = ""  # the model that signed it; any other would refuse the signature


class ToolCall(Record, frozen=True, dict=True):
    id: str
    name: str
    args: dict[str, Any]
    signature: str = ""
    issuer: str = ""  # as in Reasoning

    # Arguments may take megabytes, and these are needed again and again.

    @cached_property
    def chars(self) -> int:
        return len(to_json(self))

    @cached_property
    def args_start(self) -> str:
        return to_json(self.args)[:ARGS_START_CHARS]

    @cached_property
    def digest(self) -> str:
        """A hash, so that an approval holds only for the name and arguments that were shown."""
        text = msgspec.json.encode([self.name, self.args], order="sorted")
        return sha256(text).hexdigest()[:32]


class FileRef(Record, frozen=True):
    """A file of a user's. Its bytes are kept apart, and never in a message or an event."""

    id: str
    name: str
    media_type: str
    size: int | None = None  # None for a table that is fetched when it is downloaded
    for_model: bool = False  # on a tool's result: the model sees it, and not just its name
    needs_encoding: bool = False  # a text that is neither UTF-8 nor UTF-16


class Source(Record, frozen=True):
    """A document that a tool has found. An answer cites it as `[number]`."""

    number: int
    title: str = ""
    url: str = ""


class ServerDown(Record, frozen=True):
    """An MCP server whose tools a run had to do without."""

    server: str
    reason: str


class Outcome(Record, frozen=True):
    """How a run ended. `id` is its response id."""

    id: str
    agent: str
    status: Status
    usage: Usage = Usage()
    reason: Reason | None = None
    error: str | None = None
    trace_id: str | None = None
    output: Any = None  # the typed answer, as JSON's own types
    model: str | None = None  # which model answered, if the agent has several
    sources: tuple[Source, ...] = ()  # those that the answer cites
    notices: tuple[str, ...] = ()  # what the user was told beside the answer
    trimmed: Literal["cut", "summarised"] | None = None  # if the model saw less than the thread
    resumed: int = 0  # how often the run was cut off and resumed
    unavailable: tuple[ServerDown, ...] = ()
    handed_back: tuple[ToolCall, ...] = ()  # calls to the caller's own tools, for it to run
    output_is_null: bool = False  # there is a typed answer, though `output` is None

    @property
    def has_output(self) -> bool:
        return self.output is not None or self.output_is_null


class Verdict(Record, frozen=True):
    """How a request for approval was settled."""

    decision: Decision
    decided_at: str
    decided_by: str | None = None
    reason: str | None = None
    args: dict[str, Any] | None = None  # those that ran, if the approver changed them


class Message(Record, frozen=True):
    role: Role
    content: str
    id: str = field(default_factory=new_id)
    created_at: str = field(default_factory=now)
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    is_error: bool = False
    reasoning: tuple[Reasoning, ...] = ()
    outcome: Outcome | None = None  # on the last message of each run
    disposition: Disposition | None = None  # on a tool's result: what became of the call
    approval: Verdict | None = None  # on the result of a call that had to be approved
    skill: str | None = None  # on a user's message: the skill that they chose
    usage: Usage | None = None  # on a model's reply, unless it has the outcome
    parent_call_id: str | None = None  # on a sub-agent's message
    note: Note | None = None
    files: tuple[FileRef, ...] = ()  # those that a user sent, or that a tool gave
    sources: tuple[Source, ...] = ()  # on a tool's result: the documents in it

    @property
    def is_aside(self) -> bool:
        return self.id[13:19] == _ASIDE


def without_asides(messages: Iterable[Message]) -> list[Message]:
    return [m for m in messages if _ASIDE not in m.id or not m.is_aside]  # the first test is quick


class ThreadSummary(Record, frozen=True):
    id: str
    user_id: str
    title: str
    created_at: str
    updated_at: str


class Thread(ThreadSummary, frozen=True):
    messages: list[Message]


def as_title(text: str) -> str:
    """The start of `text`, on one line."""
    return " ".join(text[: 2 * MAX_TITLE_CHARS].replace("\0", " ").split())[:MAX_TITLE_CHARS]


def response_id(thread_id: str, stream_id: str) -> str:
    """Make a response id. It contains the thread's id, so no index is needed to find it."""
    return f"resp_{thread_id}_{stream_id[-12:]}"


def thread_of(response_id: str) -> str:
    return response_id.removeprefix("resp_").partition("_")[0]
