"""Which runs there are, who holds each, when it is to wake, and what its readers were sent.

The ledger only schedules. What a run has done, and so what it does next, is in its thread.
"""

import asyncio
import math
from collections.abc import Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from typing import NamedTuple, Protocol, Self

import msgspec

from appkit.concurrency.chores import Chore
from appkit.concurrency.pacing import LARGE_BYTES, give_way
from appkit.concurrency.shares import UserSemaphores
from appkit.core.events import Event, Unknown
from appkit.core.messages import ThreadSummary, new_id, now_ms, response_id
from appkit.core.store import ThreadStore
from appkit.core.text import to_json
from appkit.errors import Unavailable
from appkit.stores import timing
from appkit.stores.books import Books
from appkit.stores.database import Database, Unmet, may
from appkit.stores.errands import Errands, erasing
from appkit.stores.files import FileStore
from appkit.stores.guarded import guarded
from appkit.stores.lease import Lease, LedgerEntry, is_free, is_unchanged
from appkit.stores.quota import Quota
from appkit.stores.sql import JoinedWrite, database_of, joining

BATCHES_PER_READ = 100
EXPIRED_PER_SWEEP = 5000
WAITING_TICKS = 5  # between looks at runs that wait, for as long as someone reads them
PROBE_BYTES = 64 << 10

# Only PostgreSQL runs these two: on SQLite a lease lasts as long as its process, and the events
# go with each commit.
_RENEW = "UPDATE ledger SET expires_at = %s WHERE id = ANY($1) AND instance = $2 RETURNING id"
_SHARE = """
    WITH held AS (SELECT * FROM ledger WHERE id = ANY($1) AND instance = $4 FOR SHARE SKIP LOCKED),
    copied AS (
        INSERT INTO journal (run_id, upto, user_id, thread_id, events)
        SELECT id, upto, user_id, thread_id, events
        FROM held JOIN unnest($1::text[], $2::int[], $3::text[]) batch (id, upto, events) USING (id)
        ON CONFLICT DO NOTHING)
    SELECT id FROM held"""


class Holder(Protocol):
    """A run on this instance."""

    @property
    def entry(self) -> LedgerEntry: ...

    @property
    def lease(self) -> Lease | None: ...

    def events_from(self, start: int) -> Sequence[Event]:
        """What its readers have been sent, without the first `start`."""

    def doubt_lease(self) -> None:
        """Its lease could not be renewed, so another instance may have taken the run."""


class Survey(NamedTuple):
    due: list[LedgerEntry]  # nobody holds them, and their time has come
    next_wake_at: int | None
    held_elsewhere: bool
    has_errands: bool


class Ledger:
    def __init__(self, store: ThreadStore, database: Database) -> None:
        self.store = guarded(store)
        self.database = database
        self.keeps_notes = self.store is store  # for certain: no code of the user's is in the way
        self.books, self.errands = Books(database), Errands(database)
        self.quota = Quota(self.store, database, self._tidy)
        self._is_built_in = database_of(store) is database
        self.files = FileStore(database, self.quota, None if self._is_built_in else self.store)
        self._entry = f"""SELECT id, user_id, thread_id, response_id, agent, resumable, durable,
            slots, state, instance, {database.dialect.alive}, mark, deaths FROM ledger"""
        self._holders: set[Holder] = set()
        self._watchers: dict[str, dict[asyncio.Future[None], int]] = {}  # by run
        self._renewing, self._sharing = Chore(self._renew), Chore(self._share)
        self._watching = Chore(self._look)
        self._replaying = UserSemaphores(1)  # by run

    async def __aenter__(self) -> Self:
        self._chores = AsyncExitStack()
        chores = self._renewing, self._sharing, self._watching, self.quota.writing
        for chore in *chores, self.files.sweeping, self.files.reclaiming, self.files.lent.sweeping:
            await self._chores.enter_async_context(chore)
        await self._chores.enter_async_context(self.errands)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._chores.aclose()
        with suppress(Unavailable, TimeoutError):
            await asyncio.wait_for(self.quota.write(), timing.TICK_SECONDS * 5)

    def lease(self, entry: LedgerEntry) -> Lease:
        """It is not held until it is claimed or taken."""
        return Lease(entry, self.database, self.store, self._is_built_in, self.quota)

    def attend(self, holder: Holder) -> None:
        """Keep its lease alive and copy its events, until `dismiss`."""
        self._notify(holder.entry.id, math.inf)
        if self.database.shared:
            self._holders.add(holder)
            self._renewing.within(timing.BEAT_SECONDS)
            self._sharing.within(timing.TICK_SECONDS)

    def dismiss(self, holder: Holder) -> None:
        self._holders.discard(holder)

    def is_elsewhere(self, entry: LedgerEntry) -> bool:
        return entry.alive and entry.instance != self.database.instance

    async def entry(self, run_id: str) -> LedgerEntry | None:
        return next(iter(await self._entries("WHERE id = $1", run_id)), None)

    async def of_user(self, user_id: str) -> list[LedgerEntry]:
        return await self._entries("WHERE user_id = $1 ORDER BY place", user_id)

    async def ahead_of(self, entry: LedgerEntry) -> list[LedgerEntry]:
        """The runs that came to its thread before it."""
        ahead = (
            "user_id = $1 AND thread_id = $2 AND place < (SELECT place FROM ledger WHERE id = $3)"
        )
        return await self._entries(f"WHERE {ahead}", entry.user_id, entry.thread_id, entry.id)

    async def survey(self, limit: int) -> Survey:
        """Find the runs that are due: their `wake_at` has come, and no live instance holds them.

        A run that is held has a `wake_at` of 0, so it is due as soon as its holder dies.
        """
        alive, now, me = self.database.dialect.alive, now_ms(), self.database.instance
        outlook = f"""SELECT (SELECT min(wake_at) FROM ledger WHERE wake_at > $1),
            EXISTS (SELECT 1 FROM ledger WHERE wake_at = 0 AND instance <> $2 AND {alive}),
            EXISTS (SELECT 1 FROM errands)"""
        [[next_wake_at, *flags]] = await self.database.read(outlook, now, me)
        due = f"WHERE wake_at <= $1 AND NOT {alive} ORDER BY wake_at LIMIT $2"
        return Survey(await self._entries(due, now, limit), next_wake_at, *map(bool, flags))

    async def postpone(self, entry: LedgerEntry, wake_at: int) -> None:
        later = """UPDATE ledger SET wake_at = CAST($3 AS BIGINT),
            instance = CASE WHEN instance = $4 THEN '' ELSE instance END
            WHERE id = $1 AND mark = $2"""
        await self.database.write(may(later, entry.id, entry.mark, wake_at, self.database.instance))

    async def keyed(self, user_id: str, key_hash: str) -> tuple[LedgerEntry, str] | None:
        """The run that a key has started, and the hash of that request's body."""
        query = """SELECT run_id, thread_id, agent, body_hash FROM idempotency_keys
            WHERE user_id = $1 AND key_hash = $2 AND expires_at > $3"""
        for run, thread, agent, body in await self.database.read(
            query, user_id, key_hash, now_ms()
        ):
            return LedgerEntry(run, user_id, thread, response_id(thread, run), agent), body
        return None

    async def owner(self, run_id: str) -> str | None:
        """The user of a run whose events are stored, or are about to be."""
        query = """SELECT user_id FROM ledger WHERE id = $1 AND resumable
            UNION ALL SELECT user_id FROM journal WHERE run_id = $1 LIMIT 1"""
        return next((user for [user] in await self.database.read(query, run_id)), None)

    async def events(self, run_id: str, start: int) -> list[Event]:
        """Some of the run's events after the first `start`, or none if there are no more yet."""
        query = f"""SELECT upto, events FROM journal WHERE run_id = $1 AND upto > $2
            ORDER BY upto LIMIT {BATCHES_PER_READ}"""
        events: list[Event] = []
        chars = 0
        async with self._replaying.of(run_id):  # its readers take turns, since it may be large
            for upto, text in await self.database.read(query, run_id, start):
                if len(text) > LARGE_BYTES:
                    await give_way()
                for raw in _batch.decode(text)[start + len(events) - upto :]:  # batches may overlap
                    if (chars := chars + len(raw)) > LARGE_BYTES:
                        await give_way()
                        chars = len(raw)
                    events.append(_decode(raw))
        return events

    def watch(self, run_id: str, known: int) -> asyncio.Future[None]:
        """Done when the run has more than `known` events, ends, or comes to this instance."""

        def forget(changed: asyncio.Future[None]) -> None:
            del self._watchers[run_id][changed]
            if not self._watchers[run_id]:
                del self._watchers[run_id]

        changed: asyncio.Future[None] = asyncio.Future()
        self._watchers.setdefault(run_id, {})[changed] = known
        changed.add_done_callback(forget)
        self._watching.within(timing.TICK_SECONDS)
        return changed

    async def delete(
        self, user_id: str, thread_id: str, size: int, idle: ThreadSummary | None = None
    ) -> bool:
        """A thread and what hangs on it. With `idle`, only if it is still so and has no run."""
        guards = [is_free(user_id, thread_id)] if idle else []
        guards += [is_unchanged(idle)] if idle and self._is_built_in else []
        await self.files.release_failed_branches(user_id, thread_id)
        releasing = self.files.releasing(user_id, thread_id)
        token = joining.set(joined := JoinedWrite(self.database, thread_id, [*guards, *releasing]))
        try:
            if guards and not self._is_built_in:
                await self.database.write(*guards)
            if not await self.store.delete(thread_id, user_id):
                return False
        except Unmet:
            return False
        finally:
            joining.reset(token)
        self.quota.add(user_id, -size)
        whose = "user_id = $1 AND thread_id = $2"
        ended = f"SELECT run_id FROM journal WHERE ended_at IS NOT NULL AND {whose}"
        await self.database.write(
            *(() if joined.landed else releasing),
            may(f"DELETE FROM journal WHERE run_id IN ({ended})", user_id, thread_id),
            may(f"DELETE FROM feedback WHERE {whose}", user_id, thread_id),
            erasing(user_id, thread_id),
        )
        await self.files.delete_condemned(user_id)
        return True

    async def forget_user(self, user_id: str) -> None:
        await self.files.forget_user(user_id)
        tables = "idempotency_keys", "feedback", "memories", "stored_bytes"
        await self.database.write(
            *(may(f"DELETE FROM {t} WHERE user_id = $1", user_id) for t in tables)
        )

    async def users(self, after: str, limit: int) -> list[str]:
        """Those who have stored anything, in order. A store of the user's cannot list them."""
        table = "threads" if self._is_built_in else "usage"
        query = f"SELECT DISTINCT user_id FROM {table} WHERE user_id > $1 ORDER BY user_id LIMIT $2"
        return [user_id for [user_id] in await self.database.read(query, after, limit)]

    async def expire(self) -> None:
        """Delete some of the events, requests and keys that have had their time."""
        ago, some = self.database.dialect.ago, f"LIMIT {EXPIRED_PER_SWEEP}"
        ended = f"SELECT run_id FROM journal WHERE ended_at < {ago} {some}"
        used = f"SELECT user_id, key_hash FROM idempotency_keys WHERE expires_at < {now_ms()}"
        await self.database.write(
            may(f"DELETE FROM journal WHERE run_id IN ({ended})", timing.KEEP_SECONDS),
            may(f"DELETE FROM requests WHERE asked_at < {ago}", timing.KEEP_SECONDS),
            may(f"DELETE FROM idempotency_keys WHERE (user_id, key_hash) IN ({used} {some})"),
        )

    async def check(self) -> None:
        """Raise unless the store answers, and the database takes writes."""
        await self.store.list("", 1)
        if not self.database.writable:  # a full disk still answers reads
            probe = f"""INSERT INTO journal (run_id, upto, user_id, events, ended_at)
                VALUES ($1, 0, '', $2, {self.database.dialect.now})"""
            await self.database.write(may(probe, new_id(), " " * PROBE_BYTES))

    async def _tidy(self, user_id: str) -> None:
        await self.files.delete_orphans(self.store, user_id)

    async def _entries(self, where: str, *values: object) -> list[LedgerEntry]:
        return [
            LedgerEntry(*row) for row in await self.database.read(f"{self._entry} {where}", *values)
        ]

    def _notify(self, run_id: str, upto: float) -> None:
        for changed, known in self._watchers.get(run_id, {}).items():
            if upto > known and not changed.done():
                changed.set_result(None)

    def _held(self) -> Iterable[tuple[Holder, Lease]]:
        return ((h, h.lease) for h in self._holders if h.lease and h.lease.held)

    async def _renew(self) -> float | None:
        held = {lease.entry.id: holder for holder, lease in self._held()}
        if held:
            renew = _RENEW % self.database.dialect.lease_end
            for [run_id] in await self.database.read(renew, [*held], self.database.instance):
                del held[run_id]
        for holder in held.values():
            holder.doubt_lease()
        return timing.BEAT_SECONDS if self._holders else None

    async def _share(self) -> float | None:
        behind = {
            lease.entry.id: (lease, lease.copied + len(events), to_json(events))
            for holder, lease in self._held()
            if lease.entry.resumable and (events := holder.events_from(lease.copied))
        }
        if behind:
            _, ends, texts = zip(*behind.values(), strict=True)
            me = self.database.instance
            for [run_id] in await self.database.read(_SHARE, [*behind], ends, texts, me):
                lease, end, _ = behind[run_id]
                lease.copied = max(lease.copied, end)
        return timing.TICK_SECONDS if self._holders else None

    async def _look(self) -> float | None:
        """One query for all who follow runs that are not held here."""
        if not self._watchers:
            return None
        query = f"""SELECT value, (SELECT state FROM ledger WHERE ledger.id = value),
            (SELECT COALESCE(max(upto), 0) FROM journal WHERE run_id = value)
            FROM {self.database.dialect.each}"""
        rows = await self.database.read(query, to_json([*self._watchers]))
        for run_id, state, upto in rows:
            self._notify(run_id, upto if state else math.inf)
        all_wait = all(state == "waiting" for _, state, _ in rows)
        return timing.TICK_SECONDS * (WAITING_TICKS if all_wait else 1)


_batch, _event = msgspec.json.Decoder(list[msgspec.Raw]), msgspec.json.Decoder(Event)


def _decode(raw: msgspec.Raw) -> Event:
    try:
        event: Event = _event.decode(raw)
    except msgspec.ValidationError:
        return Unknown()
    return event
