"""Records what a run does: in its log, then in its journal, and then in its thread and the books.

Messages are saved in batches: when something depends on their being stored, or else after
`GATHER_SECONDS`. A quick turn therefore takes two commits, however many read-only tools it calls.
The statements for the books go into the same commits.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from appkit.core import notes
from appkit.core.events import ApprovalPending, ApprovalResolved, Ended, Event, ToolReturned
from appkit.core.messages import Disposition, Message, Outcome, Role, Usage, aside_id, now
from appkit.core.notes import Note
from appkit.core.text import to_json
from appkit.errors import AppKitError
from appkit.runtime.failures import from_store
from appkit.runtime.journal import Journal
from appkit.runtime.log import Call, Log
from appkit.stores import books
from appkit.stores.database import Database, Statement
from appkit.stores.lease import END, Lease, LedgerEntry, Move

GATHER_SECONDS = 0.02
PATIENCE_FOR_RESULTS = 20  # a multiple of RETRY_SECONDS
EDITED = "[The approver changed the arguments to {}.]"
MAX_EDITED_CHARS = 10_000


class Recorder:
    def __init__(
        self,
        log: Log,
        journal: Journal,
        lease: Lease | None,
        keep: bool,
        bookkeeper: "Bookkeeper | None",
        database: Database | None,
        on_event: Callable[[Event], None],
        on_failure: Callable[[], None],
    ) -> None:
        """Without `keep` no message is stored, and without `lease` no event either."""
        self.log, self.bookkeeper, self._database = log, bookkeeper, database
        self.failure: AppKitError | None = None  # once set, no more messages are stored
        self.journal, self._lease, self.keeps = journal, lease, keep
        self._on_event, self._on_failure = on_event, on_failure
        self._unsaved: list[Message] = []
        self._move: Move | None = None
        self._failed_books: tuple[list[Statement], bool] = [], False
        self._saving = asyncio.Lock()
        self._queued: asyncio.Task[None] | None = None  # a save that has yet to begin
        self._doubts_lease = False
        self._timer: asyncio.TimerHandle | None = None

    def emit(self, event: Event, withhold: bool = False) -> None:
        """Send an event to readers. With `withhold`, they get it only after the next save."""
        self.journal.append(event, withhold and self.keeps)
        self._on_event(event)

    def add(self, message: Message) -> None:
        """Add a message to the log now, and to the thread with the next save."""
        self._unsaved.append(message)
        for event in self.log.apply(message):
            self.emit(event, withhold=True)
        if self.bookkeeper and message.role == "tool":
            self.bookkeeper.returned(message, self.log)

    def save_later(self, messages: Sequence[Message]) -> None:
        """Queue messages for the next save that are in the log and the journal already."""
        self._unsaved += messages

    def note(self, note: Note) -> None:
        """Record a note. To save a row, it is attached to the last unsaved message if possible."""
        if self._unsaved and self._unsaved[-1].note is None:
            self._unsaved[-1] = replace(self._unsaved[-1], note=note)
        else:
            self._unsaved.append(Message("system", "", aside_id(), note=note))
        for event in self.log.note(note):
            self.emit(event, withhold=True)
        if self.bookkeeper:
            self.bookkeeper.noted(note, self.log)

    def settle(self, call: Call, output: str, disposition: Disposition) -> None:
        self.add(result_message(call, output, disposition))

    def save_soon(self) -> None:
        unsaved = self._unsaved or self.journal.shown < len(self.journal.events)
        if unsaved and self.keeps and not (self._timer or self._queued or self.failure):
            self._timer = asyncio.get_running_loop().call_later(GATHER_SECONDS, self.start_saving)

    def start_saving(self) -> asyncio.Task[None]:
        self._queued = self._queued or asyncio.create_task(self.save())
        return self._queued

    def check_lease(self) -> None:
        """Find out whether the lease is lost, by a commit, even if there is nothing to store."""
        self._doubts_lease = True
        self.start_saving()

    async def saved(self) -> None:
        """Wait until everything so far is stored, or raise. Cancelling this cuts no write short."""
        if self.keeps or self._database:
            await asyncio.shield(self.start_saving())
        if self.failure:
            raise self.failure

    async def save(self, move: Move | None = None) -> None:
        """Commit the unsaved messages and events, and `move`. On an error, set `failure`."""
        self._move = move or self._move  # a save that is already queued may commit it
        async with self._saving:
            if self._timer:
                self._timer.cancel()
            messages, move, upto = self._unsaved, self._move, len(self.journal.events)
            self._unsaved, self._move, self._queued, self._timer = [], None, None, None
            if move is not END and messages and _is_answer(messages[-1]):
                self._unsaved = [messages.pop()]  # `end` will store it with its outcome
            needed = move or self._doubts_lease or self.journal.shown < upto
            self._doubts_lease = False
            if self.failure:
                return
            statements = self._take_books(move is END)
            try:
                has_rows = statements or (messages and self.keeps)
                if self._lease and self._lease.held and (needed or has_rows):
                    events = self.journal.events[self._lease.copied : upto]
                    kept = messages if self.keeps else ()
                    patience = self._patience(messages) if self.log.calls else 1
                    await self._lease.commit(kept, events, move, statements, patience)
                elif self._database and statements:
                    await self._database.write(*statements)
            except Exception as error:
                self.failure, self._failed_books = from_store(error), (statements, move is END)
                self._on_failure()
            else:
                self.journal.show(upto)

    def _patience(self, messages: Sequence[Message]) -> int:
        """Retry for longer if the commit has the result of a write, which exists nowhere else."""
        calls = (self.log.calls[m.tool_call_id] for m in messages if m.tool_call_id)
        return PATIENCE_FOR_RESULTS if any(call.began for call in calls) else 1

    def _take_books(self, ended: bool) -> list[Statement]:
        """Collect the bookkeeper's statements, with those of a commit that failed.

        The failed ones may have counted the run's ending already, and it must not count twice.
        """
        # A run inside a tool has no database, and leaves this to the outer run.
        if not (self.bookkeeper and self._database):
            return []
        (failed, counted), self._failed_books = self._failed_books, ([], False)
        return failed + self.bookkeeper.take(self.log, ended and not counted)

    async def end(self, outcome: Outcome) -> None:
        """Make the last commit, with `outcome` on a final message from the assistant."""
        last = self._unsaved[-1] if self._unsaved else None
        if last and last.role == "assistant" and not last.is_aside:
            self._unsaved[-1] = replace(last, outcome=outcome, usage=None)
        elif not self.log.outcome:
            self._unsaved.append(Message("assistant", "", outcome=outcome))
        self.journal.append(Ended(outcome), withhold=True)
        await self.save(END)

    async def end_unstored(self, outcome: Outcome) -> bool:
        """After a `failure`, record the ending in the ledger alone. Returns False if it cannot."""
        events = self.journal.events
        events[-1] = Ended(outcome)
        try:
            if self._lease and self._lease.held:
                await self._lease.commit(
                    (), events[self._lease.copied :], END, self._take_books(True), patience=0
                )
                return True
        except Exception as error:
            from_store(error)
        return False


def _is_answer(message: Message) -> bool:
    return message.role == "assistant" and not (message.tool_calls or message.is_aside)


def result_message(
    call: Call,
    output: str,
    disposition: Disposition,
    is_error: bool | None = None,
    usage: Usage | None = None,
) -> Message:
    """Make the message that holds a call's result."""
    answer = call.answered
    if answer and answer.args is not None:
        output = f"{EDITED.format(to_json(answer.args)[:MAX_EDITED_CHARS])}\n{output}"
    if is_error is None:  # a person's refusal is not an error of the call
        is_error = disposition not in ("ok", "denied") and not (
            answer and answer.decision != "approve"
        )
    return message_in(
        call.conversation_id,
        "tool",
        output,
        tool_call_id=call.id,
        is_error=is_error,
        disposition=disposition,
        approval=call.verdict,
        usage=usage,
    )


def message_in(conversation_id: str, role: Role, content: str, **fields: Any) -> Message:
    """Make a message. A sub-agent's is an aside, which the main conversation leaves out."""
    if conversation_id:
        return Message(role, content, aside_id(), parent_call_id=conversation_id, **fields)
    return Message(role, content, **fields)


class Bookkeeper:
    """Makes the SQL statements that update the approvals inbox, the audit and usage."""

    def __init__(self, entry: LedgerEntry, log: Log, keep: bool) -> None:
        """Without `keep`, no arguments, results or reasons are recorded."""
        self.statements: list[Statement] = []  # for the run's next commit
        self._run, self._email, self.keeps = entry, log.opened.email, keep
        self._counted = log.usage
        self._quoted: set[str] = set()  # the calls whose arguments the audit has
        # A resumed run whose thread is gone may have left requests in the inbox.
        self._may_have_asked = bool(entry.mark) and not keep

    def noted(self, note: notes.Note, log: Log) -> None:
        if isinstance(note, notes.Asked) and self.keeps:
            run, pending = self._run, log.calls[note.call_id].pending
            request = books.Request(pending, run.id, run.agent, run.user_id, self._email, now())
            self.statements += books.opening(request)
        elif isinstance(note, notes.Answered) and (
            asked := (call := log.calls[note.call_id]).asked
        ):
            self.statements.append(books.closing(self._run.id, asked.approval_id))
            self._audit(asked.approval_id, "decision", call, log, at=note.at)
        elif isinstance(note, notes.Began) and note.alone:
            for call_id in note.call_ids:  # "unknown" stands if the process dies before the result
                self._audit(call_id, "call", log.calls[call_id], log, disposition="unknown")

    def returned(self, result: Message, log: Log) -> None:
        call = log.calls[result.tool_call_id or ""]
        if call.began and call.began.alone:
            output = result.content if self._quotes(call) else None
            self._audit(call.id, "call", call, log, disposition=result.disposition, output=output)

    def catch_up(self, missed: Sequence[Event], log: Log) -> None:
        """Make the entries for events that were never stored, though their messages were.

        A commit is in two parts if it is huge, or if the store is the user's own. The books and
        the events are in the second, so they are lost together.
        """
        asked = {e.approval_id for e in missed if isinstance(e, ApprovalPending | ApprovalResolved)}
        returned = {event.call_id for event in missed if isinstance(event, ToolReturned)}
        for call in log.calls.values():
            if call.asked and call.asked.approval_id in asked:
                self.noted(call.answered or call.asked, log)
            if call.result and call.id in returned:
                self.returned(call.result, log)

    def take(self, log: Log, ended: bool) -> list[Statement]:
        """Hand over the statements so far, and one for the tokens spent since the last call."""
        statements, self.statements = self.statements, []
        if ended and self._may_have_asked:
            statements.append(books.closing_all(self._run.id))
        usage, before = log.usage, self._counted
        if ended or usage.total_tokens > before.total_tokens:
            spent = (
                usage.input_tokens - before.input_tokens,
                usage.output_tokens - before.output_tokens,
            )
            statements.append(books.spending(self._run, Usage(*spent), runs=int(ended)))
            self._counted = usage
        return statements

    def _quotes(self, call: Call) -> bool:
        """Whether the audit has a call's arguments, its result and the reason for its decision."""
        return self.keeps and not any(n and n.is_personal for n in (call.asked, call.began))

    def _audit(self, entry_id: str, kind: str, call: Call, log: Log, **more: object) -> None:
        run, origin, answer = (
            self._run,
            log.conversations[call.conversation_id].origin,
            call.answered,
        )
        entry = {
            "id": entry_id,
            "kind": kind,
            "at": call.began.at if kind == "call" and call.began else now(),
            "userId": run.user_id,
            "email": self._email,
            "agent": origin.agent if origin else log.opened.agent,
            "threadId": run.thread_id if self.keeps else None,
            "streamId": run.id,
            "callId": call.id,
            "tool": call.record.name,
            "decision": answer and answer.decision,
            "decidedBy": answer and answer.by,
            **more,
        }
        if self._quotes(call):
            entry["reason"] = answer and answer.reason
            self._audit_arguments(call)
        self.statements.append(books.auditing({k: v for k, v in entry.items() if v is not None}))

    def _audit_arguments(self, call: Call) -> None:
        if call.id not in self._quoted:
            self._quoted.add(call.id)
            if call.is_edited:
                fields = {"args": call.args, "requestedArgs": call.record.args}
            else:
                fields = {"args": call.shown.args}
            self.statements.append(books.auditing_arguments(call.id, fields))
