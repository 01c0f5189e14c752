"""The actor that drives one run for as long as the run is in this process.

A stream starts with `begin` (a new run) or `resume` (a stored one). Then `_drive` asks for the next
step, does it, and asks again. Decisions, stops and the news that a job has ended arrive in its
mailbox. Streamed text goes from the job straight to the journal.

A stream finishes in one of three ways:
- `_end`: the run is over, and its outcome is stored.
- `Leave`: the run is not over. It stays in the ledger, and another stream will take it up.
- `_fail`: the run could not be opened or read, or this code raised.

Invariants:
- A run is either refused, with no event and nothing stored, or it has exactly one ending, last.
- Its thread and its slot are free by the time that anyone can read the ending.
- The actor's task is not cancelled while the app runs, so no write of its own is cut short.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from appkit.concurrency.pacing import give_way
from appkit.concurrency.shares import working_for
from appkit.core import history, notes
from appkit.core.caller import Caller
from appkit.core.events import Event, Notice, Started, Text, ToolsUnavailable
from appkit.core.messages import Usage, now_ms
from appkit.errors import AppKitError, Conflict, ThreadNotFound, Unavailable
from appkit.registry.registry import RegisteredAgent, Registry
from appkit.runtime import endings, journal, on_end, recovery, steps, waiting
from appkit.runtime.admission import admit, open_log
from appkit.runtime.approvals import decide
from appkit.runtime.failures import report, store_call, text_of
from appkit.runtime.jobs import JobContext
from appkit.runtime.log import Log
from appkit.runtime.recorder import Bookkeeper, Recorder
from appkit.runtime.turn import Services, Turn
from appkit.runtime.waiting import Handled, Leave, Lingering, Mail, Mailbox, Slot
from appkit.runtime.work import Work
from appkit.stores.lease import Lease, LeaseLost, LedgerEntry
from appkit.stores.ledger import Ledger
from appkit.stores.orders import Order, Receipt

STOP_WAIT_SECONDS = 2
STEPS_IN_A_ROW = 100  # about 3 ms. A reply may have 1,000 calls to settle, with no wait between
AWAITS_OTHERS = "This thread's run waits for someone else's decision. Cancel it first."

_NEEDS_SLOT = steps.CallModel, steps.RunCalls


class Owner:
    """What a stream needs from whoever started it.

    In an app, the owner is the `Supervisor`. These defaults serve a run that has no app.
    """

    ledger: Ledger | None = None
    bookkeeper: Bookkeeper | None = None  # the outer run's, if a tool started this one
    log: Log | None = None  # the outer run's too
    lingering: Lingering | None = None
    draining = False

    async def interrupt(self, ahead: Sequence[LedgerEntry]) -> None:
        """Ask these runs to stop, and wait briefly for that."""

    def observe(self, stream: "Stream", event: Event) -> None:
        """Called with each event, except the ending and all streamed text after the first."""

    def release(self, stream: "Stream") -> None:
        """Called once, when the stream has finished."""


class Stream:
    def __init__(self, entry: LedgerEntry, services: Services, slot: Slot, owner: Owner) -> None:
        self.entry = entry  # the run's row in the ledger
        self.slot = slot
        self.mailbox = Mailbox()
        self.journal = journal.Journal()
        self.lease: Lease | None = None  # None if the run needs no row in the ledger
        self._services, self._owner = services, owner

        # How it started.
        self.arrived_at = time.monotonic()
        self.admitted = asyncio.Event()  # set once the run is sure to have events, or is refused
        self.refusal: Exception | None = None  # or, for a resumed run, why it could not be read
        self.is_attended = True  # someone can approve its calls
        self._registry: Registry | None = None  # where a resumed run looks for its agent
        self._token: str | None = None
        self._token_at = 0.0  # when the request that brought the token arrived

        # Where it stands.
        self._work: Work | None = None  # from when the run is open until the stream finishes
        self.resting_since: float | None = None  # set while it waits for a person, with no slot
        self._handing_over = False  # the process is ending, so no new job may start
        self._has_spoken = False  # its first text has been reported to the owner

        # How it finished.
        self.done: asyncio.Future[Any] = asyncio.Future()
        self.is_stranded = False  # the ledger may still name this instance as its holder
        self.error_summary: str | None = None  # the error, in a form that is safe to log
        self.value: Any = None  # a typed answer, in the user's type
        self._promise: on_end.Promise | None = None

    # What others may ask of it.

    @property
    def is_resumed(self) -> bool:
        """Whether the stream started with `resume`."""
        return self._registry is not None

    async def tell(self, order: Order) -> Receipt:
        """Deliver a decision or a stop, and wait until it is stored.

        It is undelivered if the run has left this stream. The caller must then find the run again.
        """
        handled = self.mailbox.post(order)
        if order.approval_id is not None:
            return await self._receipt(handled)
        await asyncio.wait([self.done], timeout=STOP_WAIT_SECONDS)
        # A run that is still opening will find the stop in its mailbox before its first step.
        has_yet_to_start = not (self._work or self.is_resumed or self.done.done())
        if self.journal.ending or has_yet_to_start:
            return "carried_out"
        return await self._receipt(handled)

    def lend(self, caller: Caller, brought_at: float) -> None:
        """Let the run use the token of a request from its user. The latest request wins.

        Tokens are never stored, so this is how a run that was taken up again gets one.
        """
        if caller.token and brought_at > self._token_at and not self.done.done():
            self._token, self._token_at = caller.token, brought_at
            if self._work:
                context = self._work.context
                context.caller = replace(context.caller, token=caller.token)
                self.mailbox.poke()

    def hand_over(self) -> None:
        """Prepare for shutdown: leave a durable run to another process, and stop any other."""
        self._handing_over = True
        self.mailbox.poke()

    def events_from(self, start: int) -> Sequence[Event]:
        return self.journal.events[start : self.journal.shown]

    def doubt_lease(self) -> None:
        """Check that this instance still holds the run, after a lease was not renewed."""
        if self._work:
            self._work.context.recorder.check_lease()

    async def _receipt(self, handled: Handled) -> Receipt:
        await asyncio.wait([handled, self.done], return_when=asyncio.FIRST_COMPLETED)
        if not handled.done():
            if self.refusal and self.is_resumed:  # the run's thread could not be read
                raise self.refusal
            return "undelivered"
        if (recorder := handled.result()) is None:
            return "too_late"
        with suppress(LeaseLost, ThreadNotFound):
            await recorder.saved()
            return "carried_out"
        return "undelivered"

    # The main loop.

    def begin(
        self, turn: Turn, agent: RegisteredAgent, streams_ahead: Sequence["Stream"]
    ) -> Coroutine[None, None, None]:
        """Drive a new run. `streams_ahead` are this process's runs on the same thread."""
        self._token, self._token_at = turn.caller.token, self.arrived_at
        self.is_attended = turn.attended
        return self._run(partial(self._open, turn, agent, streams_ahead))

    def resume(self, registry: Registry) -> Coroutine[None, None, None]:
        """Drive a run that is in the ledger, if nobody else takes it first."""
        self._registry = registry
        self.admitted.set()
        return self._run(self._take_up)

    async def _run(self, start: Callable[[], Awaitable[Work]]) -> None:
        """Start the run, drive it, and clean up however it goes."""
        working_for.set(self.entry.user_id)
        try:
            work = await start()
            await self._drive(work)
            await self._end(work)
        except Leave:
            pass
        except Exception as error:
            await self._fail(error)
        finally:
            context = self._finish()
        if context:
            await on_end.call(context, self.journal.ending, self._promise)

    async def _drive(self, work: Work) -> None:
        """Handle any mail, then take the next step, until that step is to end."""
        in_a_row = 0
        while True:
            if (in_a_row := in_a_row + 1) % STEPS_IN_A_ROW == 0:
                await give_way()
            while not self.mailbox.empty():
                await self._handle(work, self.mailbox.get_nowait())
            step = self._next_step(work)
            if isinstance(step, steps.Wait):
                in_a_row = 0
                if mail := await self._wait(work, step):
                    await self._handle(work, mail)
            elif self._gave_up_lease(work):  # it has waited, and can go on once it has it back
                await self._take_up()
            elif isinstance(step, steps.End):
                return
            elif isinstance(step, steps.Defer):
                await waiting.defer(work.context.recorder, at_once=self._owner.draining)
                self.is_stranded = work.context.recorder.failure is not None
                raise Leave
            elif self.slot.is_ready or not isinstance(step, _NEEDS_SLOT):
                self.resting_since = None
                if check := work.long_check(step):
                    await check  # and then ask again, since the run may have stopped meanwhile
                else:
                    work.do(step)
            else:
                await self._await_slot(work)

    def _next_step(self, work: Work) -> steps.Step:
        """Ask for the next step, and hold back any that must not start during a shutdown."""
        if work.context.recorder.failure or (self._handing_over and not self.entry.durable):
            work.stop(notes.Stopped("interrupted"))
        if self._handing_over:
            work.give_up("handed_over")
        step = work.next_step()
        # A write that started now might be cut short, so it is left to the next process.
        is_late = self._owner.draining and self.entry.durable and steps.may_write(step)
        if is_late or (self._handing_over and isinstance(step, _NEEDS_SLOT)):
            return steps.Wait(None) if work.jobs else steps.Defer()
        return step

    async def _handle(self, work: Work, mail: Mail) -> None:
        if mail is None:
            return
        if self._gave_up_lease(work):
            await self._take_up()
        (order, handled), context = mail, work.context
        try:
            if order.action in ("cancelled", "interrupted"):
                work.stop(notes.Stopped(order.action))
                handled.set_result(context.recorder)
            else:
                handled.set_result(context.recorder if await decide(context, order) else None)
        except AppKitError as refusal:
            handled.set_exception(refusal)

    # Starting.

    async def _open(
        self, turn: Turn, agent: RegisteredAgent, streams_ahead: Sequence["Stream"]
    ) -> Work:
        """Admit a new run, claim its thread and store the user's message."""
        entry, ledger, services = self.entry, self._owner.ledger, self._services
        # A run that stores nothing needs a row only if other instances must count it as the user's.
        if ledger and (turn.keep or turn.key or ledger.database.shared):
            self.lease = ledger.lease(entry)
        turn, opened, outages, stop = await admit(turn, entry, agent, services)
        if streams_ahead:  # so that messages claim the thread in the order in which they came
            await streams_ahead[-1].admitted.wait()
        clear_thread = partial(self._clear_thread, streams_ahead)
        opening = open_log(turn, opened, self.lease, ledger, services.limits, clear_thread)
        log = await store_call(opening)

        recorder, caller = self._recorder_for(log, turn.keep), turn.caller
        if caller.token != self._token:  # a newer one was lent meanwhile
            caller = replace(caller, token=self._token)
        thread_id = entry.thread_id if turn.keep else turn.thread_id
        files = {} if turn.keep else turn.files
        context = JobContext.of(services, recorder, caller, thread_id or entry.thread_id, files)
        context.agent = agent
        self._work = work = Work(context, turn.messages, self.is_attended, self.mailbox.poke)
        recorder.emit(Started(entry.id, entry.response_id, agent.id, thread_id))
        for outage in outages:
            recorder.emit(ToolsUnavailable(outage.server, outage.reason))
        for notice in turn.notices:
            recorder.emit(Notice(notice))
        self.admitted.set()
        if stop:
            work.stop(stop)
        return work

    async def _clear_thread(self, streams_ahead: Sequence["Stream"]) -> None:
        """Interrupt the runs that are ahead on the thread, and wait until they are gone."""
        ledger = self._owner.ledger
        assert ledger
        while ahead := await ledger.ahead_of(self.entry):
            if not self.admitted.is_set() and await ledger.books.awaits_others(ahead[0].id):
                raise Conflict(AWAITS_OTHERS)
            for stream in streams_ahead:
                self.slot.take_over(stream.slot)
            # The client should not wait for the run ahead. From here, a refusal is a failed run.
            self.admitted.set()
            await self._owner.interrupt(ahead)

    async def _take_up(self) -> Work:
        """Take the run's lease, and rebuild its log and its journal from the store.

        This follows a wait, a hand-over or a crash alike.
        """
        ledger = self._owner.ledger
        assert ledger
        entry = await store_call(ledger.entry(self.entry.id))
        if entry is None or ledger.is_elsewhere(entry):
            raise Leave
        self.lease = ledger.lease(entry)
        if not (run := await store_call(recovery.recover(ledger, self.lease, self.journal))):
            raise Leave
        self.entry, self.resting_since, opened = entry, None, run.log.opened
        recorder = self._recorder_for(run.log, run.keep)
        if self._work is None:
            caller = Caller(entry.user_id, opened.email, self._token, opened.may_act_as_app)
            context = JobContext.of(self._services, recorder, caller, entry.thread_id, {})
            question = history.spoken(run.log.question)
            self._work = Work(context, question, self.is_attended, self.mailbox.poke)
        work, context = self._work, self._work.context
        context.recorder, work.awake_since = recorder, now_ms()
        if self._registry and not context.agent:
            context.agent = recovery.agent_for(self._registry, entry, opened)
        await recovery.catch_up(run, work)
        return work

    def _recorder_for(self, log: Log, keep: bool) -> Recorder:
        owner, ledger = self._owner, self._owner.ledger
        log.outer = owner.log
        bookkeeper = Bookkeeper(self.entry, log, keep) if ledger else owner.bookkeeper
        database = ledger.database if ledger else None
        listeners = self._on_event, self.mailbox.poke
        return Recorder(log, self.journal, self.lease, keep, bookkeeper, database, *listeners)

    def _on_event(self, event: Event) -> None:
        if self.journal.size > journal.MAX_BYTES and self._work:
            too_much = f"The run produced over {journal.MAX_BYTES >> 20} MiB of events."
            self._work.stop(notes.Stopped(error=too_much))
        if type(event) is Text:
            if self._has_spoken:
                return
            self._has_spoken = True
        self._owner.observe(self, event)

    # Waiting.

    def _gave_up_lease(self, work: Work) -> bool:
        """Whether the lease was given up on purpose, to wait. `_take_up` gets it back."""
        return bool(self.lease and not self.lease.held and not work.context.recorder.failure)

    async def _wait(self, work: Work, wait: steps.Wait) -> Mail:
        """Wait for a job to end or, if none is running, for a person. Returns any mail."""
        owner, recorder, since = self._owner, work.context.recorder, self.resting_since
        if not work.jobs and since is None:  # the wait begins: store that, and then look again
            self.slot.release()
            self.resting_since = time.monotonic()
            await waiting.store_wait(wait, self.entry, recorder, owner.ledger)
            return None
        if not work.jobs and since and self._gave_up_lease(work):
            if owner.draining or not owner.lingering:
                raise Leave
            run = self.entry.id, self.journal, self.mailbox
            return await owner.lingering.await_mail(*run, since, wait.until)
        # A job is running, or the run is not durable and so keeps its lease while it waits.
        recorder.save_soon()
        return await self.mailbox.next(wait.until)

    async def _await_slot(self, work: Work) -> None:
        self.slot.queue(self.lease, self.mailbox.poke)
        self.resting_since = None
        work.context.recorder.save_soon()
        await self._handle(work, await self.mailbox.next(None))
        work.awake_since = now_ms()  # time in the queue counts against no sub-agent

    # Finishing.

    async def _end(self, work: Work) -> None:
        """Store the outcome and leave the ledger, in one commit."""
        recorder, outcome = work.context.recorder, await endings.conclude(self.entry, work)
        top = recorder.log.top
        self.value, self.error_summary = top.value, top.stopped.summary if top.stopped else None
        # An ephemeral chat's uploads go with it. OpenAI's clients may send theirs again.
        if self.is_attended and not recorder.keeps:
            await work.context.files.discard_uploads()
        self._promise_on_end(work.context)
        await recorder.end(outcome)
        if failure := recorder.failure:
            is_ended = await endings.end_after_failed_save(self.entry, recorder, outcome, failure)
            self.is_stranded = not is_ended

    async def _fail(self, error: Exception) -> None:
        """Handle an error that escaped: the run could not be opened or read, or we have a bug.

        A run that was not yet admitted is refused. A resumed or durable one is left for the
        scheduler to try again. Any other ends as failed.
        """
        lease, work, production = self.lease, self._work, self._services.production
        is_outage = self.is_resumed and isinstance(error, Unavailable)
        self.is_stranded = is_outage or bool(lease and (lease.held or lease.in_doubt))
        known = isinstance(error, AppKitError)
        text = text_of(error) if known else report(error, "a run crashed", production)
        if not self.admitted.is_set() or self.is_resumed:
            self.refusal = error.with_traceback(None) if known else AppKitError(text)
        if self.is_resumed or (work and self.entry.durable):
            return
        usage = work.context.recorder.log.usage if work else Usage()
        failed = endings.outcome_of(self.entry, usage, notes.Stopped(error=text))
        outcome = None if self.refusal else failed
        if work:
            self._promise_on_end(work.context)
        if await endings.end_broken(lease, self.journal, outcome, is_stored=work is not None):
            self.is_stranded = False

    def _promise_on_end(self, context: JobContext) -> None:
        """Have the run's last commit record that its `on_end` hooks are still to be called."""
        lease, ledger = self.lease, self._owner.ledger
        may_store = context.recorder.keeps or self.is_resumed  # an ephemeral run leaves no content
        if lease and ledger and may_store and on_end.is_wanted(context):
            self._promise = self._promise or on_end.Promise(context, lease, ledger.errands)

    def _finish(self) -> JobContext | None:
        """Let go of all that the stream holds, and return the run's context if it was opened."""
        # Drop the user's token now, and not when the garbage collector next runs.
        work, self._work, self._token = self._work, None, None
        if work:
            work.give_up("handed_over")
            work.end_trace(None)
        self.slot.release()
        self.journal.close(self.is_stranded)
        self.admitted.set()
        self.done.set_result(None)
        self._owner.release(self)
        return work.context if work else None
