"""Where conversations are kept, and what several instances must agree on."""

from collections.abc import AsyncIterator, Callable, Sequence
from typing import Literal, Protocol, runtime_checkable

from appkit.core.errors import Unavailable
from appkit.core.events import Ended, Event
from appkit.core.messages import Message, Thread, ThreadSummary

Position = tuple[str, str]  # a thread's (updated_at, id)
StopReason = Literal["cancelled", "interrupted"]


@runtime_checkable
class ThreadStore(Protocol):
    """Keeps threads. Another user's thread is, to every method, one that does not exist.

    A write must be durable when it returns. A store that is an async context manager is entered
    when the app starts and left when it stops.
    """

    async def create(self, thread: Thread) -> None: ...

    async def get(self, thread_id: str, user_id: str) -> Thread | None: ...

    async def add_messages(self, thread_id: str, user_id: str, messages: Sequence[Message]) -> bool:
        """Append all of them or none, and set `updated_at` to now. False if there is no thread."""

    async def list(
        self, user_id: str, limit: int, before: Position | None = None
    ) -> Sequence[ThreadSummary]:
        """Threads by `(updated_at, id)`, the greatest first, from just below `before`."""

    async def rename(self, thread_id: str, user_id: str, title: str) -> bool: ...

    async def delete(self, thread_id: str, user_id: str) -> bool: ...


class Epilogue(list[Event]):
    """The last batch of a run whose instance died, written in its stead by another.

    The run may have sent more events than it shared, so these are numbered from above any
    that it can have sent.
    """


class Run(Protocol):
    """A run as routes see it, whichever instance holds it."""

    id: str
    user_id: str

    def follow(self) -> AsyncIterator[Sequence[Event]]:
        """All its events, in batches, from the first to `Ended`."""

    async def is_live(self) -> bool: ...

    async def cancel(self, reason: StopReason = "cancelled") -> None:
        """Stop it, and wait briefly for its ending."""

    async def decide(self, approval_id: str, decision: Literal["approve", "deny"]) -> bool:
        """Settle an approval. False if it is unknown or already settled."""


class LocalRun(Run, Protocol):
    """What the ledger knows of a run on this instance."""

    thread_id: str
    response_id: str
    agent_id: str
    resumable: bool  # whether other instances need its events
    interrupts: bool  # whether it takes a busy thread over, or gives up with `ThreadMoved`

    def events_from(self, start: int) -> Sequence[Event]:
        """Its events so far, without the first `start`."""

    def stop(self, why: StopReason) -> None: ...


class LeaseLost(Unavailable):
    def __init__(self) -> None:
        super().__init__("This instance was out of touch for too long, and has lost the run.")


class Lease:
    """A run's hold on its thread and on one of its user's slots."""

    def __init__(self, store: ThreadStore) -> None:
        self.store = store  # refuses writes once the lease is lost

    async def confirm(self) -> None:
        """Called just before a mutating tool starts. Raises unless the run still has its lease."""

    async def release(self, ending: Ended | None) -> None:
        """Called once, after the run's last write and before its readers see `ending`."""


class RunLedger:
    """What instances share about runs.

    This one serves a process that is alone: its supervisor already knows every run, so there is
    nothing more to agree on.
    """

    def __init__(self, store: ThreadStore) -> None:
        self.store = store

    async def claim(self, run: LocalRun, slots: int, on_wait: Callable[[], None]) -> Lease:
        """Take the thread and one of the user's `slots`, or raise `TooManyRuns`.

        If a shared run has the thread: interrupt it, call `on_wait`, and wait. Runs get a thread in
        the order in which they called.
        """
        return Lease(self.store)

    async def find(self, stream_id: str) -> Run | None:
        """A run of another instance."""
        return None

    async def active(self, user_id: str) -> dict[str, str]:
        """The stream id of each thread of the user's that is busy on any other instance."""
        return {}

    async def check(self) -> None:
        """Raise unless the store answers."""
        await self.store.list("", 1)
