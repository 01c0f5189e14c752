"""A run's row in `leases`, and the writes that depend on it.

Invariants:
- A lease that has run out is never renewed, and nothing is written under it.
- A write locks the row, so it is either over before a reaper looks, or refused.
- The journal is never behind the thread, nor behind a mutating call that has started.
"""

from collections.abc import Callable, Sequence

from appkit.core.events import Ended, Event
from appkit.core.messages import Thread
from appkit.core.store import Lease, LeaseLost, LocalRun
from appkit.stores.postgres import journal
from appkit.stores.postgres.database import JOIN_STEPS, Pool
from appkit.stores.sql import Database, Rows, SqlThreadStore, Statement

_SHARE = """
    WITH held AS (
        SELECT id, user_id FROM leases WHERE id = ANY($1) AND expires_at > now() FOR KEY SHARE
    ), copied AS (
        INSERT INTO journal SELECT id, upto, user_id, events
        FROM held JOIN unnest($1::text[], $2::int[], $3::text[]) batch (id, upto, events) USING (id)
        WHERE events IS NOT NULL ON CONFLICT DO NOTHING)
    SELECT id FROM held"""
_RELEASE = """
    WITH gone AS (DELETE FROM leases WHERE id = $1 AND expires_at > now() RETURNING id, user_id)
    INSERT INTO journal SELECT id, $2, user_id, $3, now() FROM gone WHERE $3::text IS NOT NULL"""


class PostgresLease(Lease):
    join_steps = JOIN_STEPS

    def __init__(self, run: LocalRun, pool: Pool, forget: Callable[[str, bool], None]) -> None:
        super().__init__(_FencedStore(self, pool))
        self.run = run
        self.shared = 0  # how many of the run's events are known to be in the journal
        self.renewed_at: float | None = None  # None until its row exists
        self._pool = pool
        self._forget = forget

    def unshared(self) -> Sequence[Event]:
        return self.run.events_from(self.shared) if self.run.resumable else ()

    async def transact(self, *statements: Statement) -> list[Rows]:
        batches = Batches([self])
        async with self._pool.transaction() as transaction:
            if not await transaction.fetch(*batches.statement):
                raise LeaseLost
            rows = await transaction.transact(*statements)
        batches.committed()
        return rows

    async def confirm(self) -> None:
        await self.transact()

    async def release(self, ending: Ended | None) -> None:
        last = [*self.unshared(), ending] if ending and self.run.resumable else []
        self._forget(self.run.id, False)
        try:
            upto = self.shared + len(last)
            await self._pool.fetch(_RELEASE, self.run.id, upto, journal.encode(last))
        except BaseException:
            self._forget(self.run.id, True)
            raise


class Batches:
    """The new events of some runs. Its statement gives the ids of those that have their lease."""

    def __init__(self, leases: Sequence[PostgresLease]) -> None:
        events = [lease.unshared() for lease in leases]
        self._leases = leases
        self._ends = [lease.shared + len(new) for lease, new in zip(leases, events, strict=True)]
        ids = [lease.run.id for lease in leases]
        self.statement = _SHARE, ids, self._ends, [journal.encode(new) for new in events]

    def committed(self) -> None:
        for lease, end in zip(self._leases, self._ends, strict=True):
            lease.shared = max(lease.shared, end)


class _FencedStore(SqlThreadStore):
    def __init__(self, fenced: Database, pool: Pool) -> None:
        super().__init__(fenced)
        self._pool = pool

    async def get(self, thread_id: str, user_id: str) -> Thread | None:
        """A read needs no lease, and so no transaction."""
        return await SqlThreadStore(self._pool).get(thread_id, user_id)
