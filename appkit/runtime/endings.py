"""How a run ends: its `Outcome`, and the last commit, which takes it out of the ledger."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from appkit.concurrency.pacing import off_loop
from appkit.core import history
from appkit.core.events import Ended, Event, Notice, Resumed, ToolsUnavailable, Traced, Trimmed
from appkit.core.messages import Outcome, ServerDown, Source, Usage
from appkit.core.notes import Stopped
from appkit.core.results import sources
from appkit.errors import AppKitError, ThreadNotFound, Unavailable
from appkit.registry.registry import RegisteredAgent
from appkit.runtime.failures import text_of
from appkit.runtime.journal import Journal
from appkit.runtime.log import Log
from appkit.runtime.recorder import Recorder
from appkit.runtime.work import Work
from appkit.stores.lease import END, Lease, LeaseLost, LedgerEntry

QUICK_ANSWER_CHARS = 30_000  # in which citations are found in a few milliseconds


def outcome_of(entry: LedgerEntry, usage: Usage, stop: Stopped | None) -> Outcome:
    if stop is None:
        return Outcome(entry.response_id, entry.agent, "completed", usage)
    if stop.error:
        return Outcome(entry.response_id, entry.agent, "failed", usage, error=stop.error)
    return Outcome(entry.response_id, entry.agent, "incomplete", usage, stop.reason)


async def conclude(entry: LedgerEntry, work: Work) -> Outcome:
    """End the run's trace, and return its outcome."""
    recorder = work.context.recorder
    log = recorder.log
    outcome = log.outcome or _with_details(
        outcome_of(entry, log.usage, log.top.stopped), log, recorder.journal.events
    )
    if outcome.status == "completed" and _is_null(log, work.context.agent):
        outcome = replace(outcome, output_is_null=True)
    if log.results and not log.outcome and (cited := await _cited(log)):
        outcome = replace(outcome, sources=cited)
    if trace_id := work.end_trace(outcome.error or outcome.reason):
        recorder.emit(Traced(trace_id), withhold=True)
        return replace(outcome, trace_id=trace_id)
    return outcome


async def end_after_failed_save(
    entry: LedgerEntry, recorder: Recorder, outcome: Outcome, failure: AppKitError
) -> bool:
    """Tell readers that the run was not stored. Returns whether it has left the ledger.

    A durable run that has not left it gets no ending, because it will go on from its last commit.
    """
    if isinstance(failure, ThreadNotFound | LeaseLost):
        outcome = outcome_of(entry, recorder.log.usage, Stopped("interrupted"))
    elif recorder.keeps:
        outcome = outcome_of(entry, recorder.log.usage, Stopped(error=text_of(failure)))
    is_outage = entry.durable and isinstance(failure, Unavailable)
    is_ended = not is_outage and await recorder.end_unstored(outcome)
    if is_ended or not entry.durable:
        recorder.journal.show_all()
    return is_ended


async def end_broken(
    lease: Lease | None, journal: Journal, outcome: Outcome | None, is_stored: bool
) -> bool:
    """End a run that broke and that nobody will resume. Returns whether it has left the ledger.

    A refused run has no `outcome`. `is_stored` says whether its message reached the thread.
    """
    ending, is_ended = [Ended(outcome)] if outcome else [], False
    with suppress(Exception):
        if lease and lease.held:
            if not is_stored:
                await lease.withdraw()
            await lease.commit((), [*journal.events[lease.copied :], *ending], END, patience=0)
            is_ended = True
    for event in ending:
        journal.append(event)
    journal.show_all()
    return is_ended


async def _cited(log: Log) -> tuple[Source, ...]:
    if not (documents := sources.sources_in(log.results)):
        return ()
    if len(text := history.answer_text(log.top.replies)) <= QUICK_ANSWER_CHARS:
        return sources.cited(text, documents)
    return await off_loop(sources.cited, text, documents)


def _is_null(log: Log, agent: RegisteredAgent | None) -> bool:
    """Whether the run's answer is a typed one, and is `null`."""
    is_typed = log.opened.output is not None or (agent is not None and agent.output is not None)
    return is_typed and log.top.has_answered and log.top.replies[-1].content == "null"


def _with_details(outcome: Outcome, log: Log, events: Iterable[Event]) -> Outcome:
    """Add the model, typed answer and notices to an outcome."""
    top, found = log.top, _details_in(events)
    if top.model:
        found["model"] = top.model
    if outcome.status == "completed" and top.output is not None:
        found["output"] = top.output
    if outcome.status == "completed" and top.open:
        found["handed_back"] = tuple(call.record for call in top.open.values())
    return replace(outcome, **found) if found else outcome


def _details_in(events: Iterable[Event]) -> dict[str, Any]:
    """Collect what only events have said, because they are deleted soon after a run ends."""
    details: dict[str, Any] = {}
    for event in events:
        if type(event) not in _WITH_DETAILS:
            continue
        match event:
            case Notice(text):
                details["notices"] = *details.get("notices", ()), text
            case ToolsUnavailable(server, reason):
                details["unavailable"] = *details.get("unavailable", ()), ServerDown(server, reason)
            case Resumed(attempt):
                details["resumed"] = attempt
            case Trimmed(origin=None):
                details["trimmed"] = "summarised" if event.summarised else "cut"
    return details


_WITH_DETAILS = {Notice, ToolsUnavailable, Resumed, Trimmed}
