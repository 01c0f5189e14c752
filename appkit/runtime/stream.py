"""The actor that owns one run.

Invariants:
- It is either refused, with no event and nothing stored, or it has exactly one ending, last.
- The user's message is stored before the first event, and the answer before the ending.
- Its thread and its slot are free by the time that anyone can read the ending.
- Only the loop's task is ever cancelled, so no write of the stream's own is cut short.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, Protocol

from appkit.core import history
from appkit.core.errors import AppKitError, ThreadNotFound, TooLarge
from appkit.core.events import Ended, Event, Started, Text, Traced
from appkit.core.messages import Outcome, Reason, Usage, new_id, response_id
from appkit.core.store import Lease, LeaseLost, StopReason
from appkit.registry.registry import RegisteredAgent
from appkit.runtime import journal
from appkit.runtime.approvals import Approvals
from appkit.runtime.failures import report, stored, text_of
from appkit.runtime.loop import run_loop
from appkit.runtime.scope import RunState, Scope
from appkit.runtime.transcript import Transcript, open_transcript
from appkit.runtime.turn import Services, Turn

CANCEL_WAIT_SECONDS = 2


class Owner(Protocol):
    def observe(self, stream: "Stream", event: Event) -> None:
        """Sees each event but the streamed text after the first."""

    def release(self, stream: "Stream") -> None: ...


class Stream:
    def __init__(self, turn: Turn, services: Services, owner: Owner | None = None) -> None:
        self.id = new_id()
        self.user_id = turn.caller.user_id
        self.agent_id = turn.agent
        # A run that stores nothing only reads its thread, so it claims one of its own.
        self.thread_id = (turn.keep and turn.thread_id) or new_id()
        self.response_id = response_id(self.thread_id, self.id)
        self.resumable = turn.attended
        self.interrupts = turn.after is None
        self.journal = journal.Journal()
        self.settled = asyncio.Event()
        self.asked_at = time.monotonic()
        self.queued_behind = 0
        self._turn = turn
        self._services = services
        self._owner = owner
        self._decided = asyncio.Event()  # whether it is admitted or refused
        self._refusal: Exception | None = None
        self._state: RunState | None = None
        self._loop_task: asyncio.Task[Reason | None] | None = None
        self._stopped: StopReason | Exception | None = None
        self._spoke = False

    async def admitted(self) -> None:
        """Wait until the run is sure to have events. Raises the reason if it is refused."""
        await self._decided.wait()
        if self._refusal:
            raise self._refusal

    def follow(self) -> AsyncIterator[Sequence[Event]]:
        return self.journal.follow()

    def events_from(self, start: int) -> Sequence[Event]:
        return self.journal.since(start)

    async def is_live(self) -> bool:
        return not self.settled.is_set()

    async def decide(self, approval_id: str, decision: Literal["approve", "deny"]) -> bool:
        state = None if self._stopped else self._state
        return state is not None and state.approvals.settle(approval_id, decision)

    async def cancel(self, reason: StopReason = "cancelled") -> None:
        self.stop(reason)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.settled.wait(), CANCEL_WAIT_SECONDS)

    def stop(self, why: StopReason | Exception) -> None:
        if not self._stopped:
            self._stopped = why
            self._cancel_loop()

    def abandon(self) -> None:
        """Stop, without waiting for a write that is under way."""
        self._stopped = self._stopped or "interrupted"
        self._cancel_loop(abandon=True)

    def _cancel_loop(self, abandon: bool = False) -> None:
        if self._state and self._loop_task:
            self._state.stopped, self._state.abandoned = True, abandon
            self._loop_task.cancel()

    def refuse(self, error: Exception) -> None:
        self._refusal = error
        self._decided.set()
        self.settled.set()

    async def live(self, agent: RegisteredAgent, previous: "Stream | None" = None) -> None:
        """The run's whole life. `previous` is the run that it takes the thread over from."""
        lease: Lease | None = None
        ending: Ended | None = None
        try:
            lease = await self._claim(previous)
            transcript = await open_transcript(self._turn, self.thread_id, lease.store)
            self._decided.set()
            ending = Ended(await self._answer(agent, lease, transcript))
        except Exception as error:
            if self._decided.is_set():
                ending = Ended(self._outcome(error))
            else:
                refusal = error
        if lease:
            with suppress(AppKitError):  # a lease that cannot be given back runs out
                await stored(lease.release(ending))
        if ending:
            self._emit(ending)
            self.settled.set()
        else:
            self.refuse(refusal)
        if self._owner:
            self._owner.release(self)
        self._state = self._loop_task = None  # no cycle is left to keep the token in memory

    async def _claim(self, previous: "Stream | None") -> Lease:
        """The claim comes before the wait, so that no message on another instance overtakes it."""
        slots = self._services.limits.max_concurrent_streams_per_user
        if previous is None:
            return await stored(self._services.ledger.claim(self, slots, self._decided.set))
        previous.stop("interrupted")
        try:
            lease = await self._claim(None)
            self._decided.set()
            return lease
        finally:
            await previous.settled.wait()

    async def _answer(
        self, agent: RegisteredAgent, lease: Lease, transcript: Transcript
    ) -> Outcome:
        turn, services, start = self._turn, self._services, len(transcript.messages)
        thread_id = self.thread_id if turn.keep else turn.thread_id
        self._emit(Started(self.id, self.response_id, agent.id, thread_id))
        self._state = state = RunState(
            turn,
            services,
            lease,
            thread_id or self.thread_id,
            self._emit,
            Approvals(self._emit, services.approval.timeout_ms),
            transcript,
        )
        span = services.tracer.start(
            agent.id, turn.messages, turn.caller, state.thread_id, turn.mlflow_run_id
        )
        outcome = self._outcome(
            self._stopped or await self._loop(Scope(state, agent, transcript, span))
        )
        try:
            await transcript.end(outcome)
        except Exception as error:
            outcome = self._outcome(error)
        text = history.answer_text(transcript.messages[start:])
        span.end({"role": "assistant", "content": text}, outcome.error or outcome.reason)
        if span.trace_id:
            self._emit(Traced(span.trace_id))
        return outcome

    async def _loop(self, scope: Scope) -> Reason | Exception | None:
        self._loop_task = task = asyncio.create_task(run_loop(scope))
        try:
            return await task
        except asyncio.CancelledError:
            return self._stopped or "interrupted"
        except Exception as error:
            return error

    def _outcome(self, cause: Reason | Exception | None) -> Outcome:
        usage = self._state.usage if self._state else Usage()
        outcome = partial(Outcome, self.response_id, self.agent_id, usage=usage)
        if cause is None:
            return outcome("completed")
        # The thread was taken from under the run. Before it began, that loses the user's message.
        if self._state and isinstance(cause, ThreadNotFound | LeaseLost):
            cause = "interrupted"
        if isinstance(cause, str):
            return outcome("incomplete", reason=cause)
        if isinstance(cause, AppKitError):
            return outcome("failed", error=text_of(cause))
        text = report(cause, "a run crashed", self._services.production, stream=self.id)
        return outcome("failed", error=text)

    def _emit(self, event: Event) -> None:
        self.journal.append(event)
        if self.journal.size > journal.MAX_BYTES:
            self.stop(TooLarge(f"The run produced over {journal.MAX_BYTES >> 20} MiB of events."))
        if isinstance(event, Text):
            if self._spoke:
                return
            self._spoke = True
        if self._owner:
            self._owner.observe(self, event)
