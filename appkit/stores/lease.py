"""A run's row in the ledger, and the writes that depend on holding it.

Invariants:
- Each commit, and each change of holder, replaces the row's `mark`. A commit needs the mark that
  its holder last wrote, so it lands at most once, and never after another has taken the run.
- In our own stores, messages, events and the row change in one transaction.
- With a store of the user's, or huge events, the messages go first. Whoever takes the run after a
  commit therefore finds its messages, and a commit that lost the race fails before any tool starts.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, partial
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from appkit.concurrency.pacing import HUGE_BYTES, LARGE_BYTES, give_way
from appkit.core.events import Ended, Event
from appkit.core.messages import Message, Outcome, Thread, ThreadSummary, new_id, now_ms
from appkit.core.store import ThreadStore
from appkit.errors import (
    Conflict,
    ThreadMoved,
    ThreadNotFound,
    TooManyRuns,
    TooManyWaiting,
    Unavailable,
)
from appkit.logs import log
from appkit.stores import timing
from appkit.stores.branches import in_pieces
from appkit.stores.database import Database, Dialect, Statement, Unmet, chars_in, may, must
from appkit.stores.files import linking, sharing
from appkit.stores.quota import STORED, Quota, StorageFull, weigh
from appkit.stores.sql import JoinedWrite, joining, write_in_turn

MAX_WAITING_PER_USER = 100
_NO_LIMIT = 1 << 62
KEY_MS = 24 * 3600 * 1000

Write = Callable[[], Awaitable[None]]
State = Literal["queued", "running", "waiting"]


class LedgerEntry(Struct):
    """What the ledger knows of a run that has not ended."""

    id: str
    user_id: str
    thread_id: str
    response_id: str
    agent: str
    resumable: bool = False  # whether its events are stored
    durable: bool = False  # whether it goes on after its process has gone
    slots: int = 1  # how many runs its user may have at work
    state: State = "running"
    instance: str = ""  # the instance that holds its lease, if any
    alive: bool = False  # whether that holder may still be running
    # A token that changes with each commit and each new holder.
    mark: str = ""
    deaths: int = 0  # how many of its holders have died


class Key(NamedTuple):
    """The hashes of a request's `Idempotency-Key` and of its body."""

    key_hash: str
    body_hash: str


class Claim(Struct, frozen=True):
    """What a new run asks of the ledger: its key, room in the user's quota, and its messages."""

    key: Key | None
    max_stored_bytes: int | None  # None if it stores nothing
    messages: Sequence[Message]


class Move(Struct, frozen=True):
    """The state in which a commit leaves the run."""

    state: State | Literal["ended"]
    wake_at: int = 0
    keeps_lease: bool = False  # which a durable run would otherwise give up


END = Move("ended")


class LeaseLost(Unavailable):
    def __init__(self) -> None:
        super().__init__("This instance was out of touch for too long, and has lost the run.")


class KeyTaken(Conflict):
    def __init__(self) -> None:
        super().__init__("Another request with this Idempotency-Key has just started a run.")


class Lease:
    """An instance's hold on one run. Every write of the run goes through it."""

    def __init__(
        self,
        entry: LedgerEntry,
        database: Database,
        store: ThreadStore,
        is_built_in: bool,
        quota: Quota,
    ) -> None:
        """A store that `is_built_in` lives in `database`, so the two share transactions."""
        self.entry = entry
        self.is_built_in = is_built_in
        self.held = False
        self.in_doubt = False  # a write failed, and the row may name this instance all the same
        self.has_ended = False  # the commit that ends the run is known to have landed
        self.with_ending: Callable[[Outcome], Statement] | None = None  # joins that commit
        self.copied = 0  # how many of the run's events the ledger has
        self._database, self._store, self._quota = database, store, quota

    async def claim(self, claim: Claim, *, alone: bool = False, new: Thread | None = None) -> None:
        """Add a new run to the ledger, and create the thread `new` if one is given.

        The run queues behind any others on its thread. With `alone`, it raises `ThreadMoved`
        instead.
        """
        guards = self._is_free() if alone else []
        if new and self.is_built_in:
            guards += [must(_IS_NEW, new.id)] if alone else []
            pieces = in_pieces(new.messages)
            first = next(pieces)
            create = partial(self._store.create, replace(new, messages=first))
            await self._insert_row(claim, guards, create, first)
            for piece in pieces:
                await self.commit(piece, ())
            return
        if claim.max_stored_bytes and not self.is_built_in:
            guards += sharing(self.entry.user_id, self.entry.thread_id, claim.messages)
        await self._insert_row(claim, guards, None, ())
        if new:
            await self._store.create(new)
            if files := self._file_links(new.messages):
                await self._database.write(*files)
            self._quota.add(self.entry.user_id, await weigh(new.messages))

    async def claim_and_append(self, claim: Claim, seen: Thread) -> None:
        """Add a new run to the ledger and its messages to the thread, in one commit.

        Raises `ThreadMoved` if the thread is busy, or has changed since it was `seen`.
        """
        guards = [*self._is_free(), is_unchanged(seen)]
        await self._insert_row(claim, guards, partial(self._add, claim.messages), claim.messages)

    async def take(self) -> bool:
        """Take over a run that nobody holds. False if it has changed since `entry` was read."""
        dialect, entry, mark = self._database.dialect, self.entry, new_id()
        deaths = entry.deaths + bool(entry.instance)
        take = f"""
            UPDATE ledger SET instance = $3, mark = $4, deaths = CAST($5 AS INTEGER), wake_at = 0,
                state = 'queued', expires_at = {dialect.lease_end}
            WHERE id = $1 AND mark = $2 AND (instance = $3 OR NOT {dialect.alive})"""
        self.in_doubt = True
        try:
            await self._database.write(
                must(take, entry.id, entry.mark, self._database.instance, mark, deaths)
            )
            self.held, entry.mark, entry.deaths = True, mark, deaths
        except Unmet:
            self.held = False
        self.in_doubt = False
        return self.held

    async def take_slot(self) -> bool:
        """Go from the queue to running, if the user has a slot free on all instances together."""
        entry = self.entry
        in_use = f"SELECT {_running(self._database.dialect)} {_ON_OTHER_THREADS}"
        run = f"""UPDATE ledger SET state = 'running' WHERE id = $3 AND instance = $4
            AND ({in_use}) < CAST($5 AS INTEGER)"""
        values = entry.user_id, entry.thread_id, entry.id, self._database.instance, entry.slots
        try:
            await self._database.write(*self._lock_user(), must(run, *values))
        except (Unmet, Unavailable):
            return False
        return True

    async def commit(
        self,
        messages: Sequence[Message],
        events: Sequence[Event],
        move: Move | None = None,
        books: Sequence[Statement] = (),
        patience: int = 1,
    ) -> None:
        """Store messages, new events, a change of state and the statements for the `books`.

        `events` are those after the first `copied`. A failed write is retried for `patience` times
        `RETRY_SECONDS`. Raises `LeaseLost` if another instance has taken the run.
        """
        if move is END and self.with_ending and events and isinstance(events[-1], Ended):
            books = [*books, self.with_ending(events[-1].outcome)]
        upto = self.copied + len(events)
        journal = self._journal(upto, events) if events and self.entry.resumable else None
        chars = len(str(journal.values[-1])) if journal else 0
        if messages and chars > HUGE_BYTES:  # events repeat their messages, so store them apart
            await give_way()
            await self.commit(messages, (), patience=patience)
            await give_way()
            messages = ()
        mark = messages[-1].id if messages else new_id()
        statements = [self._update_row(mark, move), *books, *self._file_links(messages)]
        if journal:
            statements.append(journal)
        size, in_books = await weigh(messages), chars_in(books)
        give_up_at, failures = time.monotonic() + timing.RETRY_SECONDS * patience, 0
        while True:
            try:
                if chars > HUGE_BYTES:
                    await write_in_turn(self._database, chars + in_books, statements)
                else:
                    await self._write_once(messages, statements, in_books, again=failures > 0)
                break
            except Unmet:
                if failures and await self._has_landed(messages, None if move is END else mark):
                    break
                self.held = False
                raise LeaseLost from None
            except ThreadNotFound:
                raise
            except Exception as error:
                if time.monotonic() >= give_up_at:
                    raise
                if not failures:
                    log.warning("a write to the thread store will be tried again", exc_info=error)
                await asyncio.sleep(min(0.02 * 2**failures, 1))
                failures += 1
        self.entry.mark, self.copied = mark, max(self.copied, upto)
        self.held, self.has_ended = not self._lets_go(move), move is END
        if size:
            self._quota.add(self.entry.user_id, size)

    async def withdraw(self) -> None:
        """Forget the key of a run that never stored its message, so that it can be sent again."""
        forget = "DELETE FROM idempotency_keys WHERE user_id = $1 AND run_id = $2"
        await self._database.write(may(forget, self.entry.user_id, self.entry.id))

    async def _write_once(
        self, messages: Sequence[Message], statements: Sequence[Statement], chars: int, again: bool
    ) -> None:
        if not messages or (again and await self._is_stored(messages[-1])):
            return await self._write_with(statements, None, chars)
        if not self.is_built_in and self._database.shared and await self._mark() != self.entry.mark:
            raise Unmet(statements[0])  # or else an instance that was frozen adds to the thread
        return await self._write_with(statements, partial(self._add, messages), chars)

    async def _write_with(
        self, statements: Sequence[Statement], write: Write | None, chars: int = 0
    ) -> None:
        """Run `statements` in the transaction of the store's `write`, or else after it.

        `chars` is the size of their entries for the books.
        """
        joined = JoinedWrite(self._database, self.entry.thread_id, statements, chars)
        if write:
            token = joining.set(joined)
            try:
                await write()
            finally:
                joining.reset(token)
        if joined.landed:
            return
        if chars > LARGE_BYTES:
            await write_in_turn(self._database, chars, statements)
        else:
            await self._database.write(*statements)

    async def _add(self, messages: Sequence[Message]) -> None:
        if not await self._store.add_messages(self.entry.thread_id, self.entry.user_id, messages):
            raise ThreadNotFound(self.entry.thread_id)

    async def _is_stored(self, message: Message) -> bool:
        thread = await self._store.get(self.entry.thread_id, self.entry.user_id)
        return thread is not None and any(m.id == message.id for m in reversed(thread.messages))

    async def _has_landed(self, messages: Sequence[Message], mark: str | None) -> bool:
        """Whether a try that seemed to fail went through."""
        return await self._mark() == mark and (not messages or await self._is_stored(messages[-1]))

    async def _mark(self) -> str | None:
        rows = await self._database.read("SELECT mark FROM ledger WHERE id = $1", self.entry.id)
        return rows[0][0] if rows else None

    def _lets_go(self, move: Move | None) -> bool:
        """Whether a move gives up the lease. A run that is not durable keeps it even to wait."""
        return move is not None and (move is END or (self.entry.durable and not move.keeps_lease))

    def _update_row(self, mark: str, move: Move | None) -> Statement:
        fence = self.entry.id, self.entry.mark
        if move is None:
            return must("UPDATE ledger SET mark = $3 WHERE id = $1 AND mark = $2", *fence, mark)
        if move is END:
            return must("DELETE FROM ledger WHERE id = $1 AND mark = $2", *fence)
        holder, at = ("", move.wake_at) if self._lets_go(move) else (self._database.instance, 0)
        update = """UPDATE ledger SET mark = $3, state = $4, instance = $5,
            wake_at = CAST($6 AS BIGINT) WHERE id = $1 AND mark = $2"""
        return must(update, *fence, mark, move.state, holder, at)

    def _journal(self, upto: int, events: Sequence[Event]) -> Statement:
        entry, text = self.entry, msgspec.json.encode(events).decode()
        ended_at = self._database.dialect.now if isinstance(events[-1], Ended) else "NULL"
        insert = f"""INSERT INTO journal (run_id, upto, user_id, thread_id, events, ended_at)
            VALUES ($1, CAST($2 AS INTEGER), $3, $4, $5, {ended_at}) ON CONFLICT DO NOTHING"""
        return may(insert, entry.id, upto, entry.user_id, entry.thread_id, text)

    def _file_links(self, messages: Sequence[Message]) -> list[Statement]:
        return linking(self.entry.user_id, self.entry.thread_id, messages)

    def _is_free(self) -> list[Statement]:
        return [is_free(self.entry.user_id, self.entry.thread_id)]

    async def _insert_row(
        self, claim: Claim, guards: list[Statement], write: Write | None, written: Sequence[Message]
    ) -> None:
        """Insert the run's row if the guards and the user's limits allow it.

        `write` stores the messages `written` in the same transaction.
        """
        entry, size = self.entry, await weigh(claim.messages)
        who = entry.user_id, entry.thread_id, entry.id, entry.agent
        if claim.key:
            guards.insert(0, must(_USE_KEY, *who, *claim.key, now_ms()))
        room = (claim.max_stored_bytes or _NO_LIMIT) - size - self._quota.unwritten[entry.user_id]
        row = *who, entry.response_id, self._database.instance, entry.resumable, entry.durable
        enter = must(_entering(self._database.dialect), *row, entry.slots, room)
        self.in_doubt = True
        try:
            files = self._file_links(written)
            await self._write_with([*self._lock_user(), *guards, enter, *files], write)
        except Unmet as unmet:
            self.in_doubt = False
            if unmet.statement is enter:
                raise await self._limit_reached(claim, room) from None
            raise (KeyTaken if unmet.statement.sql is _USE_KEY else ThreadMoved) from None
        self.held, self.in_doubt = True, False
        if written:
            is_all = len(written) == len(claim.messages)
            self._quota.add(entry.user_id, size if is_all else await weigh(written))

    async def _limit_reached(self, claim: Claim, room: int) -> Exception:
        query = f"SELECT {_WAITING}, {STORED} {_ON_OTHER_THREADS}"
        [[waiting, stored]] = await self._database.read(
            query, self.entry.user_id, self.entry.thread_id
        )
        if claim.max_stored_bytes and stored > room:
            return StorageFull(claim.max_stored_bytes)
        if waiting >= MAX_WAITING_PER_USER:
            return TooManyWaiting(MAX_WAITING_PER_USER)
        return TooManyRuns(self.entry.slots)

    def _lock_user(self) -> list[Statement]:
        lock = self._database.dialect.lock_user
        return [may(lock, self.entry.user_id)] if lock else []


def is_free(user_id: str, thread_id: str) -> Statement:
    return must(_IS_FREE, user_id, thread_id)


def is_unchanged(seen: ThreadSummary) -> Statement:
    return must("SELECT 1 FROM threads WHERE id = $1 AND updated_at = $2", seen.id, seen.updated_at)


@cache
def _entering(dialect: Dialect) -> str:
    return f"""
        INSERT INTO ledger (user_id, thread_id, id, agent, response_id, instance, resumable,
            durable, slots, expires_at)
        SELECT $1, $2, $3, $4, $5, $6, CAST($7 AS BOOLEAN), CAST($8 AS BOOLEAN),
            CAST($9 AS INTEGER), {dialect.lease_end}
        WHERE (SELECT {_running(dialect)} < CAST($9 AS INTEGER)
            AND {_WAITING} < {MAX_WAITING_PER_USER} {_ON_OTHER_THREADS})
            AND {STORED} <= CAST($10 AS BIGINT)"""


def _running(dialect: Dialect) -> str:
    """SQL that counts the slots in use. Runs on the same thread share one."""
    return f"count(DISTINCT CASE WHEN state = 'running' AND {dialect.alive} THEN thread_id END)"


_WAITING = "count(CASE WHEN state = 'waiting' THEN 1 END)"
_ON_OTHER_THREADS = "FROM ledger WHERE user_id = $1 AND thread_id <> $2"
_IS_FREE = "SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM ledger WHERE user_id = $1 AND thread_id = $2)"
_IS_NEW = "SELECT 1 WHERE NOT EXISTS (SELECT 1 FROM threads WHERE id = $1)"
_USE_KEY = f"""
    INSERT INTO idempotency_keys
        (user_id, thread_id, run_id, agent, key_hash, body_hash, expires_at)
    VALUES ($1, $2, $3, $4, $5, $6, CAST($7 AS BIGINT) + {KEY_MS})
    ON CONFLICT (user_id, key_hash) DO UPDATE
    SET thread_id = $2, run_id = $3, agent = $4, body_hash = $6, expires_at = excluded.expires_at
    WHERE idempotency_keys.expires_at <= CAST($7 AS BIGINT)"""
