"""Facts about a run that are stored with its thread, and that no model or client is shown."""

from typing import Any, Literal

from msgspec import Struct

Reason = Literal["max_output_tokens", "content_filter", "max_steps", "cancelled", "interrupted"]
Decision = Literal["approve", "deny", "expired", "cancelled"]


class CallerTool(Struct, frozen=True):
    """A tool that a request brings along, and that its sender runs."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = {}  # a JSON schema


class _Note(Struct, frozen=True, tag=True, rename="camel", omit_defaults=True): ...


class Opened(_Note, frozen=True):
    """A run starts here. It holds all that recovery needs of the request, but never the token."""

    stream_id: str
    agent: str
    email: str | None = None
    had_token: bool = False
    may_act_as_app: bool = False
    instructions: str = ""  # the caller's, and those of a skill that the caller chose
    max_tokens: int | None = None
    params: dict[str, Any] = {}
    mlflow_run_id: str | None = None
    principals: tuple[str, ...] = ()  # the names in `allow` lists that mean the caller
    lacked_tools: bool = False  # an MCP server was down, so a restart need not wait for it
    inputs: dict[str, Any] = {}
    output: dict[str, Any] | None = None  # the JSON schema that the caller wants the answer in
    tools: tuple[CallerTool, ...] = ()


class Delegated(_Note, frozen=True):
    """A call has started a sub-agent."""

    call_id: str
    agent: str


class Asked(_Note, frozen=True):
    """A call waits for a decision."""

    call_id: str
    approval_id: str
    expires_at: int  # milliseconds since the epoch
    digest: str  # of the name and the arguments that were shown
    annotations: dict[str, Any]
    by: tuple[str, ...] = ()  # who decides, if it is not the requester
    editable: bool = False
    is_personal: bool = False  # as its tool is
    args: dict[str, Any] | None = None  # as they were shown, if the tool's defaults add to them


class Waived(_Note, frozen=True):
    """A tool's rule has spared a call its approval."""

    call_id: str


class Answered(_Note, frozen=True):
    """An approval was decided, has expired or was cancelled."""

    call_id: str
    decision: Decision
    at: str
    by: str | None = None  # None if it expired, or the run was stopped
    reason: str | None = None
    args: dict[str, Any] | None = None  # if the approver changed them


class Paused(_Note, frozen=True):
    """A call needs its user's token, which the run has lost."""

    call_id: str
    expires_at: int


class Began(_Note, frozen=True):
    """Stored before calls that may write start, so that they never start again."""

    call_ids: tuple[str, ...]
    alone: bool = False  # nothing else may run meanwhile
    at: str | None = None  # for the audit, of a call that runs alone
    is_personal: bool = False  # as that call's tool is


class Consulted(_Note, frozen=True):
    """Stored before a call to a service that runs tools itself, so that it is never repeated."""

    call_id: str = ""  # the call that started the sub-agent, or "" for the run's own agent


class Instructed(_Note, frozen=True):
    """What an agent's `instructions` function has returned for this run."""

    text: str
    call_id: str = ""  # as in Consulted


class Rejected(_Note, frozen=True):
    """A typed answer was not valid, and goes back to the model."""

    said: str
    problem: str
    call_id: str = ""  # as in Consulted


class Summarised(_Note, frozen=True):
    """A model gets this in place of the thread's first messages."""

    text: str
    writes: str  # what became of the calls in them that may have written
    next_id: str  # of the first message that it does not cover
    model: str  # whose window it was made for


class Stopped(_Note, frozen=True):
    """An agent is to do nothing more. It has either a reason or an error."""

    reason: Reason | None = None
    error: str | None = None
    call_id: str = ""  # as in Consulted
    summary: str | None = None  # the error as it may be logged, if its text may quote the user


Note = (
    Opened
    | Delegated
    | Asked
    | Waived
    | Answered
    | Paused
    | Began
    | Consulted
    | Instructed
    | Rejected
    | Summarised
    | Stopped
)
