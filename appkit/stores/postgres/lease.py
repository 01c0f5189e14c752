"""A run's row in `leases`, and the writes that depend on it.

Invariants:
- A lease that has run out is never renewed, and nothing is written under it.
- A write locks the row, so it is either over before a reaper looks, or refused.
- The journal is never behind the thread, nor behind a mutating call that has started.
"""

from collections.abc import Callable, Sequence
from typing import Any

from appkit.core.events import Ended, Event
from appkit.core.store import Lease, LeaseLost, LocalRun
from appkit.stores.guarded import guarded
from appkit.stores.postgres import journal
from appkit.stores.postgres.database import JOIN_STEPS, Pool
from appkit.stores.postgres.store import PostgresThreadStore
from appkit.stores.sql import Rows, Statement

_STATEMENT_WIDTH = 6  # as `execute_all` reads it
_SHARE = """
    WITH held AS (
        SELECT id, user_id FROM leases WHERE id = ANY($1) AND expires_at > now() FOR KEY SHARE
    ), copied AS (
        INSERT INTO journal SELECT id, upto, user_id, events
        FROM held JOIN unnest($1::text[], $2::int[], $3::text[]) batch (id, upto, events) USING (id)
        WHERE events IS NOT NULL ON CONFLICT DO NOTHING)"""
_RELEASE = """
    WITH gone AS (DELETE FROM leases WHERE id = $1 AND expires_at > now() RETURNING id, user_id)
    INSERT INTO journal SELECT id, $2, user_id, $3, now() FROM gone WHERE $3::text IS NOT NULL"""


class PostgresLease(Lease):
    """Also the `Database` of its own store, whose every transaction first checks the lease."""

    join_steps = JOIN_STEPS

    def __init__(
        self, run: LocalRun, store: PostgresThreadStore, forget: Callable[[str, bool], None]
    ) -> None:
        super().__init__(guarded(store.through(self)))
        self.run = run
        self.shared = 0  # how many of the run's events are known to be in the journal
        self.renewed_at: float | None = None  # None until its row exists
        self._pool = store.pool
        self._forget = forget

    def unshared(self) -> Sequence[Event]:
        return self.run.events_from(self.shared) if self.run.resumable else ()

    async def transact(self, *statements: Statement) -> list[Rows]:
        if all(sql.startswith("SELECT") for sql, *_ in statements):  # a read needs no lease
            return await self._pool.transact(*statements)
        padded = [[*s, *[None] * (_STATEMENT_WIDTH - len(s))] for s in statements]
        counts = await self._while_held("execute_all($4)", padded)
        return [[(1,)] * count for count in counts]

    async def confirm(self) -> None:
        await self._while_held("true")

    async def _while_held(self, expression: str, *values: object) -> Any:
        rows = await share(self._pool, [self], expression, *values)
        if not rows:
            raise LeaseLost
        return rows[0][0]

    async def release(self, ending: Ended | None) -> None:
        last = [*self.unshared(), ending] if ending and self.run.resumable else []
        upto, stranded = self.shared + len(last), True
        try:
            await self._pool.fetch(_RELEASE, self.run.id, upto, journal.encode(last))
            stranded = False
        finally:
            self._forget(self.run.id, stranded)


async def share(
    pool: Pool, leases: Sequence[PostgresLease], expression: str = "true", *values: object
) -> Rows:
    """Copy the runs' new events, and evaluate `expression` for each that still has its lease."""
    events = [lease.unshared() for lease in leases]
    ends = [lease.shared + len(new) for lease, new in zip(leases, events, strict=True)]
    batches = [lease.run.id for lease in leases], ends, [journal.encode(new) for new in events]
    rows = await pool.fetch(f"{_SHARE} SELECT {expression} FROM held", *batches, *values)
    for lease, end in zip(leases, ends, strict=True):
        lease.shared = max(lease.shared, end)
    return rows
