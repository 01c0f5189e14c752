"""Keeps a run's books: the SQL statements that update the approvals inbox, the audit and usage."""

from typing import Any

from appkit.core import notes
from appkit.core.messages import Message, Usage, now
from appkit.core.text import to_json
from appkit.runtime.log import Call, Log
from appkit.stores import books
from appkit.stores.database import Statement
from appkit.stores.lease import LedgerEntry

MAX_AUDITED_CHARS = 10_000  # of a call's arguments, and of its result


class Bookkeeper:
    def __init__(self, entry: LedgerEntry, log: Log, keep: bool) -> None:
        """Without `keep`, no arguments, results or reasons are recorded."""
        self.statements: list[Statement] = []  # for the run's next commit
        self._run, self._email, self.keeps = entry, log.opened.email, keep
        self._counted = log.usage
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
            output = result.content[:MAX_AUDITED_CHARS] if self._quotes(call) else None
            self._audit(call.id, "call", call, log, disposition=result.disposition, output=output)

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
            edited = call.args is not call.record.args
            entry |= {"args": _bounded(call.args), "reason": answer and answer.reason}
            entry |= {"requestedArgs": _bounded(call.record.args)} if edited else {}
        self.statements.append(books.auditing({k: v for k, v in entry.items() if v is not None}))


def _bounded(args: dict[str, Any]) -> object:
    text = to_json(args)
    return args if len(text) <= MAX_AUDITED_CHARS else f"{text[:MAX_AUDITED_CHARS]}…"
