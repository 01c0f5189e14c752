"""Deletes threads, with all that hangs on them: for a user, for an admin, and when they are old."""

from contextlib import suppress

from appkit.core.messages import ThreadSummary, now_ms, timestamp
from appkit.errors import StoreError
from appkit.logs import log
from appkit.runtime.failures import store_call
from appkit.runtime.runs import Runs
from appkit.stores.books import DAY_MS
from appkit.stores.orders import Order
from appkit.stores.quota import weigh

BATCH = 100
RETENTION_PAUSE_SECONDS = 6 * 3600


async def delete_thread(runs: Runs, thread_id: str, user_id: str) -> bool:
    """Its runs are interrupted first. False if there is no such thread."""
    ledger = runs.supervisor.ledger
    on_it = [e for e in await store_call(ledger.of_user(user_id)) if e.thread_id == thread_id]
    size = 0
    with suppress(StoreError):  # a thread that cannot be read can still be deleted
        while on_it:
            await runs.supervisor.tell(on_it[0].id, Order("interrupted"))
            del on_it[0]
        if thread := await runs.thread(thread_id, user_id):
            size = await weigh(thread.messages)
            del thread  # or many long ones would stay in memory while they wait to be deleted
    deleted = await store_call(ledger.delete(user_id, thread_id, size))
    await runs.supervisor.interrupt(on_it)  # those that had to read it in order to stop
    return deleted


async def erase_user(runs: Runs, user_id: str) -> int:
    """Gives the number of threads. Their usage and the audit stay."""
    supervisor, erased = runs.supervisor, 0
    with suppress(StoreError):  # such a run ends with its thread, below
        await supervisor.interrupt(await supervisor.ledger.of_user(user_id))
    while page := await store_call(supervisor.ledger.store.list(user_id, BATCH)):
        if not (deleted := sum([await delete_thread(runs, t.id, user_id) for t in page])):
            raise StoreError  # it lists threads that it will not delete
        erased += deleted
    await store_call(supervisor.ledger.forget_user(user_id))
    return erased


async def delete_idle_threads(runs: Runs, days: float) -> float:
    """One thread a commit, so that nobody waits long behind it."""
    ledger, cutoff, deleted = runs.supervisor.ledger, timestamp(now_ms() - round(days * DAY_MS)), 0
    last_user = ""
    while users := await ledger.users(last_user, BATCH):
        for last_user in users:
            before = cutoff, ""
            while page := await ledger.store.list(last_user, BATCH, before):
                deleted += sum([await _delete_if_idle(runs, summary) for summary in page])
                before = page[-1].updated_at, page[-1].id
    if deleted:
        log.info("deleted idle threads", count=deleted, days=days)
    return RETENTION_PAUSE_SECONDS


async def _delete_if_idle(runs: Runs, seen: ThreadSummary) -> bool:
    with suppress(StoreError):  # it has been logged, and must not shield the others
        thread = await runs.thread(seen.id, seen.user_id)
        if thread and thread.updated_at == seen.updated_at:
            size = await weigh(thread.messages)
            return await store_call(
                runs.supervisor.ledger.delete(seen.user_id, seen.id, size, seen)
            )
    return False
