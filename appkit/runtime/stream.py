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
from appkit.core.errors import AppKitError, ThreadMoved, ThreadNotFound, TooLarge
from appkit.core.events import Ended, Event, Started, Text, Traced
from appkit.core.messages import (
    Message,
    Outcome,
    Reason,
    Thread,
    Usage,
    as_title,
    new_id,
    now,
    response_id,
)
from appkit.core.store import Lease, LeaseLost, StopReason, ThreadStore
from appkit.registry.registry import RegisteredAgent
from appkit.runtime import journal
from appkit.runtime.approvals import Approvals
from appkit.runtime.failures import report, stored
from appkit.runtime.loop import run_loop
from appkit.runtime.scope import RunState, Scope
from appkit.runtime.transcript import Transcript
from appkit.runtime.turn import Services, Turn

CANCEL_WAIT_SECONDS = 2
MAX_THREAD_CHARS = 10_000_000
MAX_THREAD_MESSAGES = 10_000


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
        self._admission: asyncio.Future[Exception | None] = asyncio.Future()
        self._state: RunState | None = None
        self._loop_task: asyncio.Task[Reason | None] | None = None
        self._stopped: StopReason | Exception | None = None
        self._spoke = False

    async def admitted(self) -> None:
        """Wait until the run is sure to have events. Raises the reason if it is refused."""
        if refusal := await asyncio.shield(self._admission):
            raise refusal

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
            if self._loop_task:
                self._loop_task.cancel()

    def abandon(self) -> None:
        """Stop, without waiting for a write that is under way."""
        self._stopped = self._stopped or "interrupted"
        if self._state and self._loop_task:
            self._state.abandoned = True
            self._loop_task.cancel()

    def refuse(self, error: Exception) -> None:
        self._admission.set_result(error)
        self.settled.set()

    async def live(self, agent: RegisteredAgent, previous: "Stream | None" = None) -> None:
        """The run's whole life. `previous` is the run that it takes the thread over from."""
        lease: Lease | None = None
        ending: Ended | None = None
        try:
            lease = await self._claim(previous)
            transcript = await self._open(lease.store)
            self._admit()
            ending = Ended(await self._answer(agent, lease, transcript))
        except Exception as error:
            if self._admission.done():
                ending = Ended(self._outcome(error))
            else:
                refusal = error
        with suppress(AppKitError):  # a lease that cannot be given back runs out
            await stored(lease.release(ending)) if lease else None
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
            return await stored(self._services.ledger.claim(self, slots, self._admit))
        previous.stop("interrupted")
        try:
            lease = await self._claim(None)
            self._admit()
            return lease
        finally:
            await previous.settled.wait()

    def _admit(self) -> None:
        if not self._admission.done():
            self._admission.set_result(None)

    async def _open(self, store: ThreadStore) -> Transcript:
        """Read the thread, and store the new messages in it."""
        turn, write = self._turn, partial(self._write, store) if self._turn.keep else None
        if turn.thread_id is None:
            _check_size(turn.messages)  # which may be a branch of another thread
            if turn.keep:
                title = as_title(next((m.content for m in turn.messages if m.role == "user"), ""))
                thread = Thread(
                    self.thread_id, self.user_id, title, at := now(), at, [*turn.messages]
                )
                await stored(store.create(thread))
            return Transcript(turn.messages, write)

        found = await stored(store.get(turn.thread_id, self.user_id))
        if found is None:
            raise ThreadNotFound(turn.thread_id)
        earlier = found.messages
        if turn.after and not (earlier[-1].outcome and earlier[-1].outcome.id == turn.after):
            raise ThreadMoved
        _check_size(earlier)
        transcript = Transcript(earlier, write)
        transcript.messages += [*history.missing_results(earlier), *turn.messages]
        await transcript.save()
        return transcript

    async def _write(self, store: ThreadStore, messages: Sequence[Message]) -> None:
        if not await stored(store.add_messages(self.thread_id, self.user_id, messages)):
            raise ThreadNotFound(self.thread_id)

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
        if isinstance(cause, ThreadNotFound | LeaseLost):  # the thread was taken from under the run
            cause = "interrupted"
        if isinstance(cause, str):
            return outcome("incomplete", reason=cause)
        if isinstance(cause, AppKitError):
            return outcome("failed", error=str(cause))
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


def _check_size(messages: Sequence[Message]) -> None:
    chars = sum(len(message.content) for message in messages)
    if chars > MAX_THREAD_CHARS or len(messages) > MAX_THREAD_MESSAGES:
        limits = f"{MAX_THREAD_MESSAGES} messages or {MAX_THREAD_CHARS} characters"
        raise TooLarge(f"This thread has reached its limit of {limits}. Start a new one.")
