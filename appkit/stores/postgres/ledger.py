"""Joins instances through rows alone: each looks, once a tick, for what the others wrote.

The database is asked nothing while this instance has no run, once its last journal has expired.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Self
from weakref import WeakValueDictionary

import structlog

from appkit.core.errors import ThreadMoved, TooManyRuns, Unavailable
from appkit.core.messages import new_id
from appkit.core.store import Lease, LeaseLost, LocalRun, Run, RunLedger
from appkit.stores.guarded import guarded
from appkit.stores.postgres import timing
from appkit.stores.postgres.lease import PostgresLease, share
from appkit.stores.postgres.reaper import reap
from appkit.stores.postgres.remote import RemoteRun
from appkit.stores.postgres.store import PostgresThreadStore

log = structlog.get_logger()

MAX_STRANDED = 10_000  # the leases of any more run out by themselves

_CLAIM = "SELECT claim($1, $2, $3, $4, $5, $6, $7, $8, $9, $10)"
_TURN = """
    SELECT waiting, EXISTS (SELECT FROM runs WHERE user_id = $2 AND NOT alive)
    FROM runs WHERE id = $1 AND alive"""
_OWNER = """
    SELECT user_id FROM leases WHERE id = $1
    UNION ALL SELECT user_id FROM journal WHERE run_id = $1 LIMIT 1"""
_ACTIVE = "SELECT thread_id, id, instance, alive FROM runs WHERE user_id = $1 ORDER BY place"
_RENEW = """
    UPDATE leases SET expires_at = now() + make_interval(secs => $2)
    WHERE id = ANY($1) AND expires_at > now() RETURNING id"""
_GIVE_UP = "UPDATE leases SET expires_at = '-infinity' WHERE id = ANY($1)"
_TAKE_REQUESTS = """
    WITH taken AS (
        UPDATE requests SET taken = true WHERE instance = $1 AND verdict IS NULL RETURNING *)
    SELECT id, run_id, action, approval_id FROM taken ORDER BY id"""
_ANSWER_REQUESTS = """
    UPDATE requests SET verdict = given.verdict
    FROM unnest($1::bigint[], $2::bool[]) given (id, verdict) WHERE requests.id = given.id"""
_EXPIRE = """
    WITH old AS (DELETE FROM requests WHERE asked_at < now() - make_interval(secs => $1))
    DELETE FROM journal WHERE run_id = ANY(ARRAY(
        SELECT run_id FROM journal WHERE ended_at < now() - make_interval(secs => $1)
        LIMIT 20000 FOR UPDATE SKIP LOCKED))"""


class PostgresLedger(RunLedger):
    def __init__(self, store: PostgresThreadStore) -> None:
        super().__init__(guarded(store))
        self._postgres = store
        self._pool = store.pool
        self._instance = new_id()
        self._leases: dict[str, PostgresLease] = {}
        self._stranded: set[str] = set()  # runs that are over, and may still have a row
        self._verdicts: dict[int, bool] = {}  # by request, until they are written
        self._claiming: WeakValueDictionary[tuple[str, str], asyncio.Lock] = WeakValueDictionary()
        self._busy_at = time.monotonic()

    async def __aenter__(self) -> Self:
        self._chores = [
            asyncio.create_task(_every(timing.TICK_SECONDS, self._share_events)),
            asyncio.create_task(_every(timing.TICK_SECONDS, self._serve_requests)),
            asyncio.create_task(_every(timing.BEAT_SECONDS, self._renew)),
            asyncio.create_task(_every(timing.BEAT_SECONDS, self._sweep)),
        ]
        return self

    async def __aexit__(self, *exception: object) -> None:
        for chore in self._chores:
            chore.cancel()
        await asyncio.wait(self._chores)
        self._stranded |= self._leases.keys()
        with suppress(Unavailable, TimeoutError):  # then they run out
            await asyncio.wait_for(self._give_up(), 0.5)

    async def claim(self, run: LocalRun, slots: int, on_wait: Callable[[], None]) -> Lease:
        # It is known before its row exists, so that no request can come too early.
        lease = self._leases[run.id] = PostgresLease(run, self._postgres, self._forget)
        try:
            answer = await self._queue(run, slots)
            lease.renewed_at = time.monotonic()
            if answer == "waiting":
                on_wait()
                await self._wait_for_turn(run)
        except BaseException as error:
            self._forget(run.id, stranded=not isinstance(error, ThreadMoved | TooManyRuns))
            raise
        return lease

    async def find(self, stream_id: str) -> Run | None:
        rows = await self._pool.fetch(_OWNER, stream_id)
        return RemoteRun(stream_id, rows[0][0], self._postgres) if rows else None

    async def active(self, user_id: str) -> dict[str, str]:
        rows = await self._pool.fetch(_ACTIVE, user_id)
        if not all(alive for *_, alive in rows):
            self._busy_at = time.monotonic()
            await reap(self._postgres, user_id)
            rows = await self._pool.fetch(_ACTIVE, user_id)
        return {thread: run for thread, run, instance, _ in rows if instance != self._instance}

    async def _queue(self, run: LocalRun, slots: int) -> str:
        who = run.id, self._instance, run.user_id, run.thread_id, run.response_id, run.agent_id
        terms = run.resumable, run.interrupts, slots, timing.LEASE_SECONDS
        # On two connections, the later claim could arrive first.
        async with self._claiming.setdefault((run.user_id, run.thread_id), asyncio.Lock()):
            [[answer]] = await self._pool.fetch(_CLAIM, *who, *terms)
        if answer == "moved":
            raise ThreadMoved
        if answer == "full":
            raise TooManyRuns(slots)
        return str(answer)

    async def _wait_for_turn(self, run: LocalRun) -> None:
        while rows := await self._pool.fetch(_TURN, run.id, run.user_id):
            [[waiting, some_are_dead]] = rows
            if not waiting:
                return
            if some_are_dead:
                await reap(self._postgres, run.user_id)
            await asyncio.sleep(timing.TICK_SECONDS / 2)
        raise LeaseLost

    def _forget(self, run_id: str, stranded: bool) -> None:
        self._leases.pop(run_id, None)
        self._busy_at = time.monotonic()
        if stranded and len(self._stranded) < MAX_STRANDED:
            self._stranded.add(run_id)

    async def _share_events(self) -> None:
        if behind := [lease for lease in self._leases.values() if lease.unshared()]:
            await share(self._pool, behind)

    async def _serve_requests(self) -> None:
        rows = await self._pool.fetch(_TAKE_REQUESTS, self._instance) if self._leases else ()
        for request, run_id, action, approval_id in rows:
            if request not in self._verdicts:
                self._verdicts[request] = await self._carry_out(run_id, action, approval_id)
        if self._verdicts:
            await self._pool.fetch(_ANSWER_REQUESTS, [*self._verdicts], [*self._verdicts.values()])
            self._verdicts.clear()

    async def _carry_out(self, run_id: str, action: Any, approval_id: str | None) -> bool:
        lease = self._leases.get(run_id)
        if lease and approval_id is not None:
            return await lease.run.decide(approval_id, action)
        if lease:
            lease.run.stop(action)
        return lease is not None

    async def _renew(self) -> None:
        held = {run_id: lease for run_id, lease in self._leases.items() if lease.renewed_at}
        if not held:
            return
        try:
            rows = await self._pool.fetch(_RENEW, [*held], timing.LEASE_SECONDS)
        except Unavailable:
            too_old = time.monotonic() - timing.LEASE_SECONDS
            lost = [lease for lease in held.values() if (lease.renewed_at or 0) < too_old]
        else:
            for [run_id] in rows:
                held.pop(run_id).renewed_at = time.monotonic()
            lost = [*held.values()]
        for lease in lost:
            lease.run.stop("interrupted")

    async def _sweep(self) -> None:
        idle = 0 if self._leases or self._stranded else time.monotonic() - self._busy_at
        if idle < timing.KEEP_SECONDS + timing.LEASE_SECONDS:
            await self._give_up()
            await reap(self._postgres)
            await self._pool.fetch(_EXPIRE, timing.KEEP_SECONDS)

    async def _give_up(self) -> None:
        """Hand the reaper the runs whose leases could not be released."""
        if stranded := [*self._stranded]:
            await self._pool.fetch(_GIVE_UP, stranded)
            self._stranded.difference_update(stranded)


async def _every(seconds: float, chore: Callable[[], Awaitable[None]]) -> None:
    while True:
        try:
            await chore()
        except Unavailable:
            pass  # the pool has logged it, and the next round tries again
        except Exception:
            log.exception("the run ledger failed")
        await asyncio.sleep(seconds)
