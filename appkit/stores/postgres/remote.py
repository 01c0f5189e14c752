"""A run that another instance holds, or held."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from typing import Literal

from appkit.core.errors import Unavailable
from appkit.core.events import Ended, Event
from appkit.core.store import Epilogue, StopReason
from appkit.stores.postgres import journal, timing
from appkit.stores.postgres.reaper import reap
from appkit.stores.postgres.store import PostgresThreadStore

CANCEL_WAIT_SECONDS = 2
BATCHES_PER_READ = 100

_ALIVE = "SELECT alive FROM runs WHERE id = $1"
# One snapshot, so a run that has no lease has all its events.
_READ = f"""
    SELECT ({_ALIVE}), upto, events, epilogue FROM (SELECT) always
    LEFT JOIN (
        SELECT * FROM journal WHERE run_id = $1 AND upto > $2 ORDER BY upto LIMIT {BATCHES_PER_READ}
    ) batches ON true ORDER BY upto"""
_ASK = """
    INSERT INTO requests (instance, run_id, action, approval_id)
    SELECT instance, id, $2, $3 FROM runs WHERE id = $1 AND alive RETURNING id"""
_ANSWER = f"SELECT verdict, taken, ({_ALIVE}) FROM requests WHERE id = $2"


class RemoteRun:
    def __init__(self, stream_id: str, user_id: str, store: PostgresThreadStore) -> None:
        self.id = stream_id
        self.user_id = user_id
        self._store = store
        self._pool = store.pool

    async def follow(self) -> AsyncIterator[Sequence[Event]]:
        """It waits out an outage. A run that shares no events stops without an ending."""
        read = 0
        while True:
            with suppress(Unavailable):
                rows = await self._pool.fetch(_READ, self.id, read)
                alive, first = rows[0][:2]
                for _, upto, text, is_epilogue in rows if first else ():
                    batch, read = journal.unread(upto, text, read), upto
                    yield Epilogue(batch) if is_epilogue else batch
                    if isinstance(batch[-1], Ended):
                        return
                if len(rows) == BATCHES_PER_READ:
                    continue
                if alive is None:
                    return
                if not alive:
                    await reap(self._store, self.user_id)
            await asyncio.sleep(timing.TICK_SECONDS)

    async def is_live(self) -> bool:
        return any(alive for [alive] in await self._pool.fetch(_ALIVE, self.id))

    async def cancel(self, reason: StopReason = "cancelled") -> None:
        await self._pool.fetch(_ASK, self.id, reason, None)
        deadline = time.monotonic() + CANCEL_WAIT_SECONDS
        while time.monotonic() < deadline and await self.is_live():  # noqa: ASYNC110
            await asyncio.sleep(timing.TICK_SECONDS / 2)

    async def decide(self, approval_id: str, decision: Literal["approve", "deny"]) -> bool:
        asked = await self._pool.fetch(_ASK, self.id, decision, approval_id)
        if not asked:
            return False
        deadline = time.monotonic() + timing.LEASE_SECONDS + timing.BEAT_SECONDS
        while time.monotonic() < deadline:
            await asyncio.sleep(timing.TICK_SECONDS / 2)
            [[verdict, taken, alive]] = await self._pool.fetch(_ANSWER, self.id, asked[0][0])
            # Once the request is taken, the run may obey it and end before its verdict is written.
            if verdict is not None or (alive is None and not taken):
                return bool(verdict)
            if alive is False:
                await reap(self._store, self.user_id)
        raise Unavailable("The run's instance did not answer. Its stream shows what happened.")
