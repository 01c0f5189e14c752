"""How a stored run is taken up: after a wait, a hand-over or the death of its process.

`recover` takes the lease and reads the run back: its log from the thread, and its events from the
ledger. Either may be ahead of the other, so it works out what each lacks. `catch_up` adds that.
"""

from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import NamedTuple

from appkit.core import notes
from appkit.core.events import (
    ApprovalPending,
    ApprovalResolved,
    Ended,
    Event,
    Notice,
    Resumed,
    Started,
    Text,
    ToolCalled,
    ToolReturned,
    ToolsUnavailable,
)
from appkit.core.history import OUTCOME_UNKNOWN
from appkit.core.messages import Message, Thread
from appkit.registry.registry import RegisteredAgent, Registry
from appkit.runtime.journal import Journal
from appkit.runtime.log import Log, Replayed
from appkit.runtime.recorder import message_in
from appkit.runtime.steps import NOT_RUN
from appkit.runtime.work import Work
from appkit.stores.lease import Lease, LedgerEntry
from appkit.stores.ledger import Ledger

MAX_DEATHS = 3
MAX_QUEUED_MS = 3600 * 1000
NOT_STORED = "The server stopped before it had stored this message. Send it again."


class Recovered(NamedTuple):
    log: Log
    keep: bool  # False if the thread is gone, or has nothing of the run
    newer: list[Event]  # stored events that the stream does not have yet
    missed: list[Event]  # events that were never stored, rebuilt from the thread
    unsaved: list[Message]  # messages that the log has and the thread lacks
    stop: notes.Stopped | None  # why the run cannot go on, if it cannot
    last_words: str  # the text that it was streaming, to keep if it stops


async def recover(ledger: Ledger, lease: Lease, journal: Journal) -> Recovered | None:
    """Take a run's lease and read the run back. Returns None if another instance was quicker.

    `journal` has the run's first events, if the stream has had the run before.
    """
    entry, known = lease.entry, journal.events
    # Read first. `take` fails if the run has committed since, so what we read here is current.
    is_first = not await ledger.ahead_of(entry)
    thread = await ledger.store.get(entry.thread_id, entry.user_id)
    found = _find(entry, thread.messages, is_first) if thread else None
    died = bool(entry.instance)  # a holder that lets go clears its name
    was_cut = died or entry.state != "waiting"
    if not await lease.take():
        return None
    newer: list[Event] = []
    while more := await ledger.events(entry.id, len(known) + len(newer)):
        newer += more
    lease.copied = len(events := [*known, *newer])

    log, replayed = found or (Log(notes.Opened(entry.id, entry.agent), []), [])
    missed: list[Event] = [] if events else [_started(entry)]
    # Each cut gets one `Resumed`. A run that is deferred again and again gets no more.
    if was_cut and (died or not events or not isinstance(events[-1], Resumed)):
        missed.append(Resumed(1 + sum(isinstance(event, Resumed) for event in events)))
    missed += _missing_events(log, replayed, events)

    stop: notes.Stopped | None = notes.Stopped("interrupted")
    unsaved: list[Message] = []
    if thread is None:  # it has been deleted
        pass
    elif found is None:  # the process died before the run's first message was stored
        await lease.withdraw()
        stop = notes.Stopped(error=NOT_STORED)
    elif not log.opened.stream_id:  # it was stored without notes, so only its events say more
        unsaved, closing = _salvage(log, [*events, *missed])
        missed += closing
    elif _may_go_on(entry, log, log.idle_ms if was_cut else 0):
        stop = None
    words = _last_words(events) if stop and not (log.top.open or log.top.has_answered) else ""
    return Recovered(log, found is not None, newer, missed, unsaved, stop, words)


def agent_for(
    registry: Registry, entry: LedgerEntry, opened: notes.Opened
) -> RegisteredAgent | None:
    """Find a run's agent. One whose MCP servers are not back yet counts as missing."""
    agent = registry.agents.get(entry.agent)
    return agent if agent and (opened.lacked_tools or not agent.awaits_tools()) else None


async def catch_up(run: Recovered, work: Work) -> None:
    """Give readers, the thread and the books what they lack. Stop the run if it cannot go on."""
    recorder, agent = work.context.recorder, work.context.agent
    for event in run.newer:
        recorder.journal.append(event)
    for event in run.missed:
        recorder.journal.append(event, withhold=True)
    recorder.save_later(run.unsaved)
    if recorder.bookkeeper:
        recorder.bookkeeper.catch_up(run.missed, run.log)
    if run.missed:  # readers see no new event until these are stored
        await recorder.save()
    if run.last_words:
        recorder.emit(Text(run.last_words))
        recorder.add(message_in("", "assistant", run.last_words))
    if run.stop:
        work.stop(run.stop)
    elif agent and not agent.allows(run.log.opened.principals):
        work.stop(notes.Stopped(error=f"The agent '{agent.id}' no longer allows you."))


async def is_kept_whole(ledger: Ledger, entry: LedgerEntry, log: Log) -> bool:
    """Whether a user's own store gives the run back unchanged, with all its notes."""

    def facts(log: Log) -> object:
        said = [[m.content for m in c.messages] for c in log.conversations.values()]
        return said, [(c.record, c.asked, c.answered, c.began) for c in log.calls.values()]

    with suppress(Exception):
        thread = await ledger.store.get(entry.thread_id, entry.user_id)
        found = thread and Log.read(thread.messages, entry.id)
        return bool(found and facts(found[0]) == facts(log))
    return False


def replay(entry: LedgerEntry, thread: Thread) -> list[Event] | None:
    """Rebuild the events of a finished run from its thread alone."""
    log, replayed = Log.read(thread.messages, entry.id) or (None, [])
    if not (log and (outcome := log.outcome)):
        return None
    down = (ToolsUnavailable(each.server, each.reason) for each in outcome.unavailable)
    told: list[Event] = [*down, *map(Notice, outcome.notices)]
    return [_started(entry), *told, *_missing_events(log, replayed, ()), Ended(outcome)]


def _may_go_on(entry: LedgerEntry, log: Log, cut_ms: int) -> bool:
    """A durable run goes on, unless it is overtaken, stale, or keeps killing its process."""
    is_stale = cut_ms > MAX_QUEUED_MS and not any(call.undecided for call in log.calls.values())
    is_hopeless = (is_stale or entry.deaths >= MAX_DEATHS) and not log.outcome
    return entry.durable and not (log.overtaken or is_hopeless)


# Finding the run in its thread.


def _find(
    entry: LedgerEntry, thread: Sequence[Message], is_first: bool
) -> tuple[Log, Replayed] | None:
    """Find the run in its thread.

    A run with no `Opened` note was either still queued behind another, or stored without notes.
    Only the first run on the thread can be of the second kind.
    """
    if (found := Log.read(thread, entry.id)) or not is_first:
        return found
    found = Log.read_unfinished(thread, entry.agent)
    if found and not found[0].opened.stream_id:  # one with an opening is another run
        return found
    return _ended(entry, thread)


def _ended(entry: LedgerEntry, thread: Sequence[Message]) -> tuple[Log, Replayed] | None:
    """Find a run without notes that died between storing its answer and leaving the ledger."""
    for end, message in enumerate(thread, 1):
        if message.outcome and message.outcome.id == entry.response_id:
            log = Log(notes.Opened(entry.id, entry.agent), thread[:end])
            log.outcome = message.outcome
            return log, []
    return None


# From messages to events, where the thread is ahead.


def _started(entry: LedgerEntry) -> Started:
    return Started(entry.id, entry.response_id, entry.agent, entry.thread_id)


def _missing_events(log: Log, replayed: Replayed, events: Sequence[Event]) -> list[Event]:
    """Rebuild the events of the messages that were stored after the last of `events`."""
    known = set(map(_identity, events)) - {None}
    missing: list[Event] = []
    for message, its_events in replayed:
        if message.role == "assistant" and message.content:
            origin = log.conversations[message.parent_call_id or ""].origin
            missing.append(Text(message.content, origin))
        for event in its_events:
            missing.append(event)
            if _identity(event) in known:
                missing.clear()
    return missing


def _identity(event: Event) -> tuple[type, str] | None:
    match event:
        case ToolCalled(call):
            return ToolCalled, call.id
        case ToolReturned(name) | ApprovalPending(name) | ApprovalResolved(name):
            return type(event), name
    return None


# From events to messages, where the events are ahead.


def _salvage(log: Log, events: Sequence[Event]) -> tuple[list[Message], list[Event]]:
    """Bring `log` up to date with `events`, for a run whose thread has no notes.

    Returns the messages that the thread lacks, and the events that close any open approvals and
    calls of sub-agents, which the log does not know of.
    """
    called = [event for event in events if isinstance(event, ToolCalled)]
    returned = {event.call_id: event for event in events if isinstance(event, ToolReturned)}
    asked = {e.approval_id: e.call.id for e in events if isinstance(e, ApprovalPending)}
    verdicts = {e.approval_id: e.decision for e in events if isinstance(e, ApprovalResolved)}
    never_ran = {call for approval, call in asked.items() if verdicts.get(approval) != "approve"}

    messages = []
    if unstored := [e for e in called if not e.origin and e.call.id not in log.calls]:
        said = _last_words(events[: events.index(unstored[0])])
        messages.append(Message("assistant", said, tool_calls=tuple(e.call for e in unstored)))
        log.apply(messages[0])
    for call in [*log.top.open.values()]:
        call.began = None if call.id in never_ran else notes.Began((call.id,))
        if end := returned.get(call.id):
            messages.append(
                Message("tool", end.output, tool_call_id=call.id, is_error=end.is_error)
            )
            log.apply(messages[-1])

    closing: list[Event] = [ApprovalResolved(a, "cancelled") for a in asked if a not in verdicts]
    for event in reversed(called):
        if event.origin and (call_id := event.call.id) not in returned:
            if call_id in never_ran:
                closing.append(ToolReturned(call_id, NOT_RUN, True, event.origin, "not_run"))
            else:
                closing.append(
                    ToolReturned(call_id, OUTCOME_UNKNOWN, True, event.origin, "unknown")
                )
    return messages, closing


def _last_words(events: Sequence[Event]) -> str:
    """Return the text of the reply that was being streamed."""
    latest = takewhile(lambda e: not isinstance(e, Resumed | ToolReturned), reversed(events))
    return "".join(reversed([e.text for e in latest if isinstance(e, Text) and not e.origin]))
