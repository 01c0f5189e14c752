"""The state of a run: what its agents share, and what each has for itself."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from appkit.core.events import Event, Origin
from appkit.core.messages import Usage
from appkit.core.spans import Span
from appkit.core.store import Lease
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.approvals import Approvals
from appkit.runtime.transcript import Transcript
from appkit.runtime.turn import Services, Turn


@dataclass(slots=True)
class RunState:
    """The same at every depth, so that no sub-agent escapes the budget, the gate or the user."""

    turn: Turn
    services: Services
    lease: Lease
    thread_id: str
    emit: Callable[[Event], None]
    approvals: Approvals
    transcript: Transcript  # the one that is stored
    tool_calls: int = 0
    usage: Usage = field(default_factory=Usage)
    write_lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    stopped: bool = False
    abandoned: bool = False  # the process is ending: even a write is no longer waited for


class Allowance:
    """The time that one tool call may take. It stands still while a person is deciding."""

    def __init__(self, seconds: float) -> None:
        self.writes: list[str] = []  # what a sub-agent changed during the call
        self._deadline = time.monotonic() + seconds
        self._pauses = 0
        self._paused_at = 0.0

    @property
    def left(self) -> float:
        if self._pauses:  # positive, and no reason to look again too soon
            return max(self._deadline - self._paused_at, 0.1)
        return self._deadline - time.monotonic()

    def pause(self) -> None:
        if not self._pauses:
            self._paused_at = time.monotonic()
        self._pauses += 1

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses:
            self._deadline += time.monotonic() - self._paused_at


@dataclass(slots=True)
class Scope:
    """One agent at work, at the top of a run or as a sub-agent."""

    run: RunState
    agent: RegisteredAgent
    transcript: Transcript
    span: Span
    origin: Origin | None = None
    callers: tuple[Allowance, ...] = ()  # of the sub-agent calls that led here

    @contextmanager
    def waiting_for_a_person(self) -> Iterator[None]:
        for allowance in self.callers:
            allowance.pause()
        try:
            yield
        finally:
            for allowance in self.callers:
                allowance.resume()
