"""How a new run gets its thread, and stores the message that it is to answer."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from appkit.concurrency.pacing import give_way
from appkit.core import notes
from appkit.core.messages import Message, Outcome, Thread, as_title, new_id, now, response_id
from appkit.core.policy import Limits
from appkit.errors import AppKitError, Conflict, ThreadMoved, ThreadNotFound, TooLarge
from appkit.runtime import past
from appkit.runtime.log import Log
from appkit.runtime.recorder import result
from appkit.runtime.steps import closing_results
from appkit.runtime.turn import Turn
from appkit.stores.lease import Claim, Lease
from appkit.stores.ledger import Ledger

MAX_THREAD_CHARS = 10_000_000
MAX_THREAD_MESSAGES = 10_000
STARTED_MEANWHILE = "Another request has just started this conversation. Send yours again."


async def open_log(
    turn: Turn,
    opened: notes.Opened,
    lease: Lease | None,
    ledger: Ledger | None,
    limits: Limits,
    clear_thread: Callable[[], Awaitable[None]],
) -> Log:
    """Claim the thread, store the turn's files and messages, and return the new run's log."""
    user_id, room = turn.caller.user_id, limits.max_stored_bytes_per_user
    messages = [*turn.earlier, *turn.messages[:-1], replace(turn.messages[-1], note=opened)]
    claim = Claim(turn.key, room if turn.keep else None, messages)
    if not turn.keep:
        earlier = _checked(turn, turn.thread or await _read(turn, ledger)) if turn.thread_id else []
        if lease:
            await lease.claim(claim)
        return Log(opened, [*earlier, *messages])

    assert lease and ledger
    new_files = [file for file in turn.files.values() if not file.is_stored]
    try:
        for file in new_files:  # they go first, because the messages refer to them
            await ledger.files.put(user_id, file.ref, file.chunks(), room)
        if turn.thread_id is None:
            await _create(turn, lease, ledger, claim)
            return Log(opened, messages)
        return Log(opened, await _append(turn, lease, ledger, claim, clear_thread))
    except Exception:
        for file in new_files:
            with suppress(AppKitError):  # a file that is left behind expires
                await ledger.files.discard(user_id, file.id)
        raise


async def _append(
    turn: Turn,
    lease: Lease,
    ledger: Ledger,
    claim: Claim,
    clear_thread: Callable[[], Awaitable[None]],
) -> list[Message]:
    """Add the turn's messages to its thread, and return all of the thread's messages.

    That takes one commit, unless the thread is busy or the store is the user's own.
    """
    if lease.is_built_in:
        thread = turn.thread or await _read(turn, ledger)
        if _is_at_rest(_checked(turn, thread)):
            with suppress(ThreadMoved):
                await lease.claim_and_append(claim, thread)
                return [*thread.messages, *claim.messages]
    # The slow way: queue on the thread, wait for it, and only then append.
    await lease.claim(claim, alone=turn.after is not None)
    await clear_thread()
    thread = await _read(turn, ledger)
    added = [*_closing(thread, lease.entry.agent), *claim.messages]
    earlier = _checked(turn, thread)
    await lease.commit(added, ())
    return [*earlier, *added]


async def _create(turn: Turn, lease: Lease, ledger: Ledger, claim: Claim) -> None:
    messages, entry, is_named = [*claim.messages], lease.entry, turn.new_thread_id is not None
    if turn.earlier:  # a branch starts with a copy of another thread
        await give_way()
    _check_size(messages)
    first = next((m for m in messages if m.role == "user"), messages[0])
    title = as_title(first.content) or as_title(", ".join(file.name for file in first.files))
    if (
        is_named
        and not lease.is_built_in
        and await ledger.store.get(entry.thread_id, entry.user_id)
    ):
        raise Conflict(STARTED_MEANWHILE)
    try:
        thread = Thread(entry.thread_id, entry.user_id, title, at := now(), at, messages)
        await lease.claim(claim, alone=is_named, new=thread)
    except ThreadMoved:
        raise Conflict(STARTED_MEANWHILE) from None


async def _read(turn: Turn, ledger: Ledger | None) -> Thread:
    assert ledger and turn.thread_id
    if thread := await ledger.store.get(turn.thread_id, turn.caller.user_id):
        return thread
    raise ThreadNotFound(turn.thread_id)


def _checked(turn: Turn, thread: Thread) -> list[Message]:
    """Return the thread's messages, or raise if it has moved on or is full."""
    earlier = thread.messages
    if turn.after and not (earlier[-1].outcome and earlier[-1].outcome.id == turn.after):
        raise ThreadMoved
    _check_size(earlier)
    return earlier


def _check_size(messages: Sequence[Message]) -> None:
    too_many = len(messages) > MAX_THREAD_MESSAGES and (
        sum(not message.is_aside for message in messages) > MAX_THREAD_MESSAGES
    )
    if too_many or past.stored_chars(messages) > MAX_THREAD_CHARS:
        limits = f"{MAX_THREAD_MESSAGES} messages or {MAX_THREAD_CHARS} characters"
        raise TooLarge(f"This thread has reached its limit of {limits}. Start a new one.")


def _is_at_rest(messages: Sequence[Message]) -> bool:
    return not messages or messages[-1].outcome is not None


def _closing(thread: Thread, agent: str) -> list[Message]:
    """Make the tool results and the outcome that the thread's last run never stored, if any."""
    found = None if _is_at_rest(thread.messages) else Log.read_unfinished(thread.messages, agent)
    if found is None or found[0].top.has_answered:
        return []
    log = found[0]
    run = response_id(thread.id, log.opened.stream_id or new_id())
    outcome = Outcome(run, log.opened.agent, "incomplete", log.usage, "interrupted")
    results = [result(step.call, step.output, step.disposition) for step in closing_results(log)]
    return [*results, Message("assistant", "", outcome=outcome)]
