"""Ends the runs whose leases have run out. Any instance does it, a run at a time, exactly once."""

import structlog

from appkit.core.errors import Unavailable
from appkit.core.events import Event
from appkit.core.messages import Outcome
from appkit.stores.postgres import journal
from appkit.stores.postgres.database import Transaction
from appkit.stores.postgres.remains import closing_events, closing_messages
from appkit.stores.postgres.store import PostgresThreadStore

log = structlog.get_logger()

# A dead run that waits for its thread is left until its turn, as it must not write before then.
_DEAD = "SELECT id FROM runs WHERE NOT alive AND NOT waiting"
_TAKE = """
    DELETE FROM leases WHERE id = (
        SELECT id FROM leases WHERE id = $1 AND expires_at <= now() FOR UPDATE SKIP LOCKED)
    RETURNING user_id, thread_id, response_id, agent, resumable"""
_BATCHES = "SELECT upto, events FROM journal WHERE run_id = $1 ORDER BY upto"
_EPILOGUE = "INSERT INTO journal VALUES ($1, $2, $3, $4, now(), true)"


async def reap(store: PostgresThreadStore, user_id: str | None = None) -> None:
    """End the dead runs of one user, or of all."""
    query = (_DEAD,) if user_id is None else (f"{_DEAD} AND user_id = $1", user_id)
    for [run_id] in await store.pool.fetch(*query):
        try:
            async with store.pool.transaction() as transaction:
                await _end(run_id, store.through(transaction), transaction)
        except Unavailable:
            raise
        except Exception:  # one unreadable run must not strand the others
            log.exception("a run that lost its instance cannot be ended", stream=run_id)


async def _end(run_id: str, store: PostgresThreadStore, transaction: Transaction) -> None:
    taken = await transaction.fetch(_TAKE, run_id)
    if not taken:
        return
    [[user_id, thread_id, response_id, agent, resumable]] = taken
    events: list[Event] = []
    for upto, text in await transaction.fetch(_BATCHES, run_id):
        events += journal.unread(upto, text, len(events))

    thread = await store.get(thread_id, user_id)
    stored = thread.messages[-1].outcome if thread and thread.messages else None
    outcome = Outcome(response_id, agent, "incomplete", reason="interrupted")
    if stored and stored.id == response_id:  # it died between its answer and its ending
        outcome = stored
    closing = closing_events(events, outcome)
    if thread and not stored:
        messages = closing_messages(thread.messages, [*events, *closing], outcome)
        await store.add_messages(thread_id, user_id, messages)
    if resumable:
        upto = len(events) + len(closing)
        await transaction.fetch(_EPILOGUE, run_id, upto, user_id, journal.encode(closing))
    log.warning("ended a run that lost its instance", stream=run_id, agent=agent, user=user_id)
