"""What a caller asks of an agent, and what the app lends to every run."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from appkit.concurrency.shares import Workers
from appkit.core.caller import Caller
from appkit.core.files import File
from appkit.core.hooks import Hooks
from appkit.core.messages import Message, Thread, new_id, response_id
from appkit.core.notes import CallerTool
from appkit.core.policy import ApprovalPolicy, Limits
from appkit.core.spans import Tracer
from appkit.runtime.window import Windows
from appkit.stores.books import Books
from appkit.stores.files import FileStore
from appkit.stores.lease import Key, LedgerEntry
from appkit.workspace.client import Workspace
from appkit.workspace.people import People


@dataclass(kw_only=True, slots=True)
class Turn:
    """A request for a run. Every route, and `run_agent`, turns its input into one of these."""

    agent: str
    caller: Caller
    messages: Sequence[Message]
    earlier: Sequence[Message] = ()  # the messages to copy, if this starts a branch
    thread_id: str | None = None
    new_thread_id: str | None = None  # the id to give a new thread, if there is no `thread_id`
    thread: Thread | None = None  # the thread of `thread_id`, if the caller has just read it
    # A response id; the turn is refused unless that is the thread's latest.
    after: str | None = None
    keep: bool = True  # whether anything is stored
    attended: bool = False  # whether someone can approve calls and resume the stream
    key: Key | None = None
    skill: str | None = None
    instructions: str = ""
    max_tokens: int | None = None
    params: dict[str, Any] = field(default_factory=dict)
    mlflow_run_id: str | None = None
    inputs: dict[str, Any] = field(default_factory=dict)
    output: dict[str, Any] | None = None  # a JSON schema, for an agent that has no `output`
    tools: Sequence[CallerTool] = ()
    files: dict[str, File] = field(default_factory=dict)  # the files of `messages`, by id
    notices: Sequence[str] = ()  # what the user should know about their request


@dataclass(kw_only=True)
class Services:
    """The settings and resources that all of an app's runs share."""

    limits: Limits
    approval: ApprovalPolicy
    production: bool
    hooks: Sequence[Hooks] = ()
    admins: Sequence[str] = ()
    people: People | None = None  # None where the caller is the app's own code
    books: Books | None = None
    files: FileStore | None = None
    times_sub_agents: bool = True  # off in a batch, where they may wait long for a rate limit
    tracer: Tracer = field(default_factory=Tracer)
    workspace: Workspace = field(default_factory=Workspace)
    workers: Workers = field(default_factory=Workers)
    windows: Windows = field(default_factory=Windows)


def new_entry(turn: Turn, recovers: bool, slots: int) -> LedgerEntry:
    """Make the ledger's row for a new run. `recovers` says whether the app resumes runs."""
    # A run that stores nothing only reads its thread, so it claims one of its own.
    run, thread = new_id(), (turn.keep and (turn.thread_id or turn.new_thread_id)) or new_id()
    resumable = turn.keep and (turn.attended or turn.key is not None)
    durable = turn.keep and turn.attended and recovers
    who = run, turn.caller.user_id, thread, response_id(thread, run), turn.agent
    return LedgerEntry(*who, resumable, durable, slots)
