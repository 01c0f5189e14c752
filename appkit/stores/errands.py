"""Work that must be done at least once after a commit, whichever process lives to do it.

An errand is a row that joins the commit which calls for it, and is deleted when it is done. One
instance at a time holds it, under a lease like a run's. The errands are a run's `on_end` hooks and
the copying of a vote to MLflow, so there is at most one for each ended run and each vote.

Invariants:
- `_held` has each errand that this process is at work on. Any other row in its name was left by a
  write that seemed to fail, and is taken again.
- An errand that is asked for again while it is being done gets a new `version`, and is done again.
- Of those that wait in the table, a user has one of each kind under way at a time.
- With no errand due, the database is asked nothing.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple, Self

from appkit.concurrency.chores import Chore
from appkit.concurrency.shares import working_for
from appkit.core.messages import now_ms
from appkit.core.text import to_json
from appkit.errors import Unavailable
from appkit.logs import log
from appkit.stores import timing
from appkit.stores.database import Database, Statement, Unmet, may, must

MAX_AT_ONCE = 8  # of each kind, among those that are taken from the table
MAX_DEATHS = 3
PATIENCE_MS = 7 * 24 * 3600 * 1000
SHORTEST_PAUSE_MS, LONGEST_PAUSE_MS = 1000, 6 * 3600 * 1000
CLOSING_SECONDS = 1.0

_FIRST_VERSION = 0
_OURS = "id = $1 AND instance = $2"
_DELETE = f"DELETE FROM errands WHERE {_OURS} AND version = CAST($3 AS INTEGER)"
_RELEASE = f"""UPDATE errands SET instance = '',
    wake_at = CASE WHEN version = CAST($3 AS INTEGER) THEN CAST($4 AS BIGINT) ELSE wake_at END
    WHERE {_OURS}"""


class Errand(NamedTuple):
    id: str
    kind: str
    user_id: str
    thread_id: str
    details: str  # JSON
    content: str | None  # JSON that quotes the thread, and so is erased with it
    since: int  # when it was last asked for
    version: int
    deaths: int  # how many of its holders have died

    @property
    def age_ms(self) -> int:
        return now_ms() - self.since


Performer = Callable[[Errand], Awaitable[bool]]  # False if it is to be tried again later


class Subject(NamedTuple):
    """Which errand a new one is, and whose."""

    id: str
    kind: str
    user_id: str
    thread_id: str


def erasing(user_id: str, thread_id: str) -> Statement:
    """Take a deleted thread's content out of its errands, which are still to be done."""
    update = "UPDATE errands SET content = NULL WHERE user_id = $1 AND thread_id = $2"
    return may(update, user_id, thread_id)


class Errands:
    def __init__(self, database: Database) -> None:
        self.performers: dict[str, Performer] = {}  # by kind
        self._database = database
        self._tending, self._renewing = Chore(self._tend), Chore(self._renew)
        self._held: set[str] = set()
        self._outcomes: dict[str, list[Statement]] = {}  # of held errands, for the next commit
        self._tasks: dict[asyncio.Task[None], Errand] = {}
        self._is_open = False

    async def __aenter__(self) -> Self:
        self._chores = AsyncExitStack()
        for chore in self._tending, self._renewing:
            await self._chores.enter_async_context(chore)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._chores.aclose()
        with suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self._store_outcomes(), CLOSING_SECONDS)

    def open(self) -> None:
        """Start to take errands from the table."""
        self._is_open = True
        self.look_within(0)

    async def close(self) -> None:
        """Take no more, and leave those that are not soon done to another process."""
        self._is_open = False
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=CLOSING_SECONDS / 2)
        for task in self._tasks:
            task.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=timing.TICK_SECONDS)

    def look_within(self, seconds: float) -> None:
        self._tending.within(seconds)

    def asking(self, subject: Subject, details: object) -> Statement:
        """Ask any instance to do an errand, or to do it again."""
        upsert = """INSERT INTO errands (id, kind, user_id, thread_id, details, since, wake_at)
            VALUES ($1, $2, $3, $4, $5, CAST($6 AS BIGINT), CAST($6 AS BIGINT))
            ON CONFLICT (id) DO UPDATE SET version = errands.version + 1, deaths = 0,
                since = excluded.since, wake_at = excluded.wake_at"""
        return may(upsert, *subject, to_json(details), now_ms())

    def promising(self, subject: Subject, details: object, content: object) -> Statement:
        """Record a new errand that the caller will do itself. It must then call `settle`."""
        database = self._database
        insert = f"""INSERT INTO errands
            (id, kind, user_id, thread_id, details, content, since, instance, expires_at)
            VALUES ($1, $2, $3, $4, $5, $6, CAST($7 AS BIGINT), $8, {database.dialect.lease_end})"""
        self._hold(subject.id)
        texts = to_json(details), to_json(content)
        return may(insert, *subject, *texts, now_ms(), database.instance)

    def settle(
        self, errand_id: str, is_done: bool, version: int = _FIRST_VERSION, wake_at: int = 0
    ) -> None:
        """Delete an errand soon if it `is_done`, or else let any instance take it at `wake_at`."""
        which = errand_id, self._database.instance, version
        release = may(_RELEASE, *which, wake_at)
        self._outcomes[errand_id] = [may(_DELETE, *which), release] if is_done else [release]
        self.look_within(timing.TICK_SECONDS)  # so that many share a commit

    def _hold(self, errand_id: str) -> None:
        self._held.add(errand_id)
        if self._database.shared:
            self._renewing.within(timing.BEAT_SECONDS)

    async def _tend(self) -> float | None:
        """Start the errands that are due. Returns the seconds until the next look."""
        await self._store_outcomes()
        if not self._is_open:
            return None
        query = f"SELECT kind, min(wake_at) FROM errands WHERE {self._is_not_held()} GROUP BY kind"
        pauses = []
        for kind, soonest in await self._database.read(query, to_json([*self._held])):
            if (wait_ms := soonest - now_ms()) > 0:
                pauses.append((wait_ms + 1) / 1000)
            else:
                await self._start_due(kind)
                pauses.append(timing.SWEEP_SECONDS)  # another instance may hold some, and may die
        return min(pauses, default=None)

    async def _start_due(self, kind: str) -> None:
        """Start the oldest errand of each user who has none under way, while there is room."""
        query = f"""SELECT id, user_id FROM (
                SELECT id, user_id, wake_at,
                    row_number() OVER (PARTITION BY user_id ORDER BY wake_at) AS place
                FROM errands WHERE {self._is_not_held()} AND {self._is_free()} AND kind = $4) AS due
            WHERE place = 1 ORDER BY wake_at LIMIT {MAX_AT_ONCE}"""
        values = to_json([*self._held]), self._database.instance, now_ms(), kind
        for errand_id, user_id in await self._database.read(query, *values):
            busy = {errand.user_id for errand in self._tasks.values() if errand.kind == kind}
            has_room = user_id not in busy and len(busy) < MAX_AT_ONCE
            if has_room and errand_id not in self._held and self._is_open:
                await self._take(errand_id)

    def _is_not_held(self) -> str:
        """SQL for whether an errand is missing from the JSON list $1."""
        return f"id NOT IN (SELECT value FROM {self._database.dialect.each})"

    def _is_free(self) -> str:
        """SQL for whether the instance $2 may take an errand at the time $3."""
        alive = self._database.dialect.alive
        return f"(instance = $2 OR NOT {alive}) AND wake_at <= CAST($3 AS BIGINT)"

    async def _take(self, errand_id: str) -> None:
        database = self._database
        take = f"""UPDATE errands SET instance = $2, expires_at = {database.dialect.lease_end},
                deaths = deaths + CASE WHEN instance IN ('', $2) THEN 0 ELSE 1 END
            WHERE id = $1 AND {self._is_free()}"""
        try:
            await database.write(must(take, errand_id, database.instance, now_ms()))
        except Unmet:  # another instance was quicker
            return
        query = f"SELECT {', '.join(Errand._fields)} FROM errands WHERE {_OURS}"
        for row in await database.read(query, errand_id, database.instance):
            if self._is_open:
                self._hold(errand_id)
                task = asyncio.create_task(self._perform(errand := Errand(*row)))
                self._tasks[task] = errand
                task.add_done_callback(self._tasks.pop)

    async def _perform(self, errand: Errand) -> None:
        working_for.set(errand.user_id)
        try:
            is_done = errand.deaths < MAX_DEATHS and await self.performers[errand.kind](errand)
        except asyncio.CancelledError:
            self.settle(errand.id, False, errand.version)
            raise
        except Exception as error:
            is_done = False
            if not isinstance(error, Unavailable):  # the database has logged its outage
                log.error("an errand failed", kind=errand.kind, exc_info=error)
        if not is_done and (errand.deaths >= MAX_DEATHS or errand.age_ms >= PATIENCE_MS):
            log.warning("gave up an errand", kind=errand.kind, id=errand.id, deaths=errand.deaths)
            is_done = True
        pause = 0 if is_done else min(max(errand.age_ms // 4, SHORTEST_PAUSE_MS), LONGEST_PAUSE_MS)
        self.settle(errand.id, is_done, errand.version, now_ms() + pause)

    async def _store_outcomes(self) -> None:
        if outcomes := dict(self._outcomes):
            await self._database.write(*(each for its in outcomes.values() for each in its))
            for errand_id in outcomes:
                del self._outcomes[errand_id]
                self._held.discard(errand_id)

    async def _renew(self) -> float | None:
        if not self._held:
            return None
        dialect = self._database.dialect
        # Only PostgreSQL runs this. To wait for a row could be a deadlock with `_store_outcomes`.
        renew = f"""UPDATE errands SET expires_at = {dialect.lease_end} WHERE id IN (
            SELECT id FROM errands WHERE id IN (SELECT value FROM {dialect.each}) AND instance = $2
            FOR UPDATE SKIP LOCKED)"""
        await self._database.write(may(renew, to_json([*self._held]), self._database.instance))
        return timing.BEAT_SECONDS
