"""What happens in a run. Every wire form is an encoding of these events."""

from typing import Any, Literal

from msgspec import Struct

from appkit.core.messages import Disposition, FileRef, Outcome, ToolCall, Verdict
from appkit.core.notes import Decision


class Origin(Struct, frozen=True):
    """Marks an event as a sub-agent's."""

    agent: str
    parent_call_id: str


class _Event(Struct, frozen=True, tag=True, omit_defaults=True): ...


class Started(_Event, frozen=True):
    stream_id: str
    response_id: str
    agent: str
    thread_id: str | None  # None when the run keeps no thread


class Text(_Event, frozen=True, gc=False):
    text: str
    origin: Origin | None = None


class Thinking(_Event, frozen=True, gc=False):
    text: str
    origin: Origin | None = None


class Retrying(_Event, frozen=True):
    attempt: int
    wait_ms: int
    status: int = 0  # of the model's refusal
    code: str = ""  # of that refusal, and safe to log


class FellBack(_Event, frozen=True):
    """A model is down, so the next in the agent's list is asked."""

    model: str
    down: str  # the model that was skipped
    origin: Origin | None = None


class Notice(_Event, frozen=True):
    """Something that the user should know, such as that the model cannot see their image."""

    text: str


class Trimmed(_Event, frozen=True):
    """The model is not shown the whole conversation, which does not fit its window."""

    messages_left_out: int
    results_shortened: int
    origin: Origin | None = None
    summarised: bool = False  # whether it has a summary of the messages that are left out


class ToolsUnavailable(_Event, frozen=True):
    """An MCP server is down."""

    server: str
    reason: str


class ToolCalled(_Event, frozen=True):
    call: ToolCall
    origin: Origin | None = None


class ToolReturned(_Event, frozen=True):
    call_id: str
    output: str
    is_error: bool = False
    origin: Origin | None = None
    disposition: Disposition | None = None
    files: tuple[FileRef, ...] = ()


class ApprovalPending(_Event, frozen=True):
    approval_id: str
    call: ToolCall
    annotations: dict[str, Any]
    expires_at: int  # milliseconds since the epoch
    by: tuple[str, ...] = ()
    editable: bool = False


class ApprovalResolved(_Event, frozen=True):
    approval_id: str
    decision: Decision
    verdict: Verdict | None = None


class Waiting(_Event, frozen=True):
    """The run can go no further until its user comes back with a token."""

    reason: Literal["sign_in"]


class Resumed(_Event, frozen=True):
    """The run was cut off, and has been taken up again. Readers drop its unfinished text."""

    attempt: int


class Unknown(_Event, frozen=True):
    """Holds the place of an event that a newer version of appkit stored."""


class Traced(_Event, frozen=True):
    trace_id: str


class Ended(_Event, frozen=True):
    """The last event of every run."""

    outcome: Outcome


Event = (
    Started
    | Text
    | Thinking
    | Retrying
    | FellBack
    | Notice
    | Trimmed
    | ToolsUnavailable
    | ToolCalled
    | ToolReturned
    | ApprovalPending
    | ApprovalResolved
    | Waiting
    | Resumed
    | Unknown
    | Traced
    | Ended
)
