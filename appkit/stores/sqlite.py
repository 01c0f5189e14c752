"""Threads in a SQLite file.

One thread of our own writes. It commits whatever has queued up as one transaction, so a busy server
pays for one commit, and one wake-up of the event loop, for many writes. Another thread reads,
and a third copies large writes from the write-ahead log to the database's own file.
"""

import asyncio
import sqlite3
import time
from collections.abc import Awaitable, Callable, Sequence
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from itertools import chain
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from typing import Any, Self

from appkit.concurrency.blocking import in_thread
from appkit.concurrency.pacing import rest_after
from appkit.core.messages import new_id
from appkit.errors import ConfigError, Unavailable
from appkit.stores.database import Dialect, Rows, Statement, Unmet, may
from appkit.stores.presence import Presence
from appkit.stores.schema import CURRENT_VERSION, VERSION_TABLE, upgrade
from appkit.stores.sql import SqlThreadStore

MAX_QUEUED = 50_000
MAX_BATCH = 256
CROWD, CROWDED_SECONDS = 3, 0.1  # jobs in a batch, and how long the next crowd is expected
GATHER_SECONDS = 0.002
EMPTY_ROUND_SECONDS = 0.00005  # a round of the event loop that is quicker has done nothing else
LOCK_SECONDS = 5.0  # for which another process may keep one try waiting
CHECKPOINT_BYTES = 1 << 20

_CHECKPOINT = "PRAGMA wal_checkpoint(PASSIVE)"

Job = Sequence[Statement]
Batch = list[tuple[Job, asyncio.Future[Any]]]
Performer = Callable[[sqlite3.Connection, list[Job]], list[Any]]  # a result or an error for each


class SqliteThreadStore(SqlThreadStore):
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._sqlite = Sqlite()
        super().__init__(self._sqlite)

    async def __aenter__(self) -> Self:
        try:
            await in_thread(self._sqlite.open, self.path)
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(
                f"Cannot keep threads in {self.path}: {error}. "
                "Set APPKIT_DATABASE_URL to sqlite:///PATH or postgresql://..."
            ) from None
        await self._finish_deleting()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._sqlite.close()


class Sqlite:
    shared = False

    def __init__(self) -> None:
        self._reader, self._writer = _Worker(_read), _Worker(_commit, GATHER_SECONDS)
        self._copier = _Worker(_read)
        self._uncopied = 0  # bytes of large writes since the last checkpoint
        self._opened = ExitStack()
        self._rename()

    def open(self, path: Path) -> None:
        """It blocks."""
        path = path.resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        with ExitStack() as stack:
            writer = stack.enter_context(closing(_connect(path)))
            _use_wal(writer)
            writer.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL")
            writer.execute("BEGIN IMMEDIATE")
            writer.execute(VERSION_TABLE)
            for sql in upgrade("sqlite", writer.execute(CURRENT_VERSION).fetchone()[0]):
                writer.execute(sql)
            presence = stack.enter_context(closing(Presence(path, self.instance)))
            writer.commit()
            for worker in self._writer, self._reader, self._copier:
                is_writer = worker is self._writer
                connection = writer if is_writer else stack.enter_context(closing(_connect(path)))
                connection.create_function("is_alive", 1, presence.is_alive)
                worker.start(connection)
            self._opened = stack.pop_all()

    async def close(self) -> None:
        for worker in self._writer, self._reader, self._copier:
            await worker.stop()
        await in_thread(self._opened.close)
        self._rename()

    @property
    def writable(self) -> bool:
        return self._writer.in_order

    def read(self, sql: str, *values: object) -> Awaitable[Rows]:
        return self._reader.submit([may(sql, *values)])

    def write(self, *statements: Statement) -> Awaitable[None]:
        return self._writer.submit(statements)

    async def write_large(self, size: int, *statements: Statement) -> None:
        """Left to itself, SQLite copies its log in the writer, 4 MB at a time, while all wait."""
        self._uncopied += size
        if self._uncopied < CHECKPOINT_BYTES:
            return await self.write(*statements)
        self._uncopied = 0
        try:
            written = self.write(may("PRAGMA wal_autocheckpoint = 0"), *statements)
            # Those who have waited for a long write must not wait for its copying too.
            await (rest_after(written) if size > CHECKPOINT_BYTES // 2 else written)
            await self._copier.tidy(_CHECKPOINT)
        finally:
            # The log starts afresh only if what others have added meanwhile is copied too.
            await self._writer.tidy(f"PRAGMA wal_autocheckpoint = 1000; {_CHECKPOINT}")

    async def reclaim(self) -> None:
        """SQLite frees pages as it deletes."""

    def _rename(self) -> None:
        """Others remember that a name is dead, so each opening has a new one."""
        self.instance = new_id()
        self.dialect = Dialect(
            join_steps="group_concat(messages, ',')",
            each="json_each($1)",
            now="julianday()",
            ago="julianday() - $1 / 86400.0",
            lease_end="NULL",  # a lease lasts as long as its process
            alive=f"(instance = '{self.instance}' OR instance <> '' AND is_alive(instance))",
            lock_user=None,  # there is only one writer at a time
        )


def _connect(path: Path) -> sqlite3.Connection:
    return sqlite3.connect(
        path, timeout=LOCK_SECONDS, isolation_level=None, check_same_thread=False
    )


def _use_wal(connection: sqlite3.Connection) -> None:
    """The one statement for which SQLite does not wait when another process has the lock."""
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(0.01)


class _Worker:
    """A connection, and the thread that performs the jobs that have queued up for it.

    An executor would do, but its futures and locks cost more than a small commit does.
    """

    def __init__(self, perform: Performer, gather_seconds: float = 0) -> None:
        self.in_order = True  # false from a job that the database could not take until one it could
        self._perform, self._gather_seconds = perform, gather_seconds
        self._thread: Thread | None = None
        self._waiting: Batch = []
        self._batches = SimpleQueue[tuple[Performer, Batch] | None]()
        self._is_busy = False  # a batch is being gathered or performed
        self._crowded_at = 0.0  # when a batch was last a crowd. Only then is waiting worth it

    def start(self, connection: sqlite3.Connection) -> None:
        self._thread = Thread(target=self._serve, args=[connection], name="sqlite", daemon=True)
        self._thread.start()

    async def stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread:
            while self._waiting:
                self._send_batch()
            self._batches.put(None)
            await in_thread(thread.join)

    async def tidy(self, script: str) -> None:
        """Run SQL between two batches. It is upkeep, so if it fails, it can wait for next time."""
        if self._thread:
            self._batches.put((_try_script, [([may(script)], done := asyncio.Future[None]())]))
            await done

    def submit(self, job: Job) -> asyncio.Future[Any]:
        if self._thread is None or len(self._waiting) >= MAX_QUEUED:
            self.in_order = False
            raise Unavailable("The thread store is closed or overloaded.")
        result: asyncio.Future[Any] = asyncio.Future()
        self._waiting.append((job, result))
        if not self._is_busy:
            self._is_busy = True
            self._start_gathering(result.get_loop())
        return result

    def _start_gathering(self, loop: asyncio.AbstractEventLoop) -> None:
        now = time.perf_counter()
        wait = self._gather_seconds if now < self._crowded_at + CROWDED_SECONDS else 0
        loop.call_soon(self._gather, loop, now + wait, now)

    def _gather(self, loop: asyncio.AbstractEventLoop, until: float, last_round: float) -> None:
        """Let others join the batch for as long as the loop has work, but at most `until`.

        Waiting for a lull also spares the thread a fight for the GIL after each statement.
        """
        now = time.perf_counter()
        if last_round + EMPTY_ROUND_SECONDS < now < until and len(self._waiting) < MAX_BATCH:
            loop.call_soon(self._gather, loop, until, now)
        elif self._waiting:
            self._send_batch()
        else:
            self._is_busy = False

    def _send_batch(self) -> None:
        batch, self._waiting = self._waiting[:MAX_BATCH], self._waiting[MAX_BATCH:]
        self._batches.put((self._perform, batch))

    def _serve(self, connection: sqlite3.Connection) -> None:
        while work := self._batches.get():
            perform, batch = work
            results = perform(connection, [job for job, _ in batch])
            batch[0][1].get_loop().call_soon_threadsafe(self._deliver, perform, batch, results)
            del work, batch, results  # or they would stay in memory until the next batch

    def _deliver(self, perform: Performer, batch: Batch, results: list[Any]) -> None:
        for (_, future), result in zip(batch, results, strict=True):
            if not future.cancelled():
                _settle(future, result)
        if perform is self._perform:
            self.in_order = not isinstance(results[-1], sqlite3.OperationalError)
            if len(batch) >= CROWD:
                self._crowded_at = time.perf_counter()
            self._is_busy = bool(self._waiting)
            if self._is_busy:
                self._start_gathering(asyncio.get_running_loop())


def _try_script(connection: sqlite3.Connection, jobs: list[Job]) -> list[None]:
    with suppress(sqlite3.Error):
        connection.executescript(jobs[0][0].sql)
    return [None]


def _read(connection: sqlite3.Connection, jobs: list[Job]) -> list[Rows | Exception]:
    def rows(statement: Statement) -> Rows | Exception:
        try:
            return connection.execute(_numbered(statement.sql), statement.values).fetchall()
        except Exception as error:
            return error

    return [rows(statement) for [statement] in jobs]


def _commit(connection: sqlite3.Connection, jobs: list[Job]) -> list[Exception | None]:
    try:
        with connection:
            cursor = connection.execute("BEGIN IMMEDIATE")
            for statement in chain.from_iterable(jobs):
                cursor.execute(_numbered(statement.sql), statement.values)
                if statement.required and cursor.rowcount < 1 and not cursor.fetchall():
                    raise Unmet(statement)
            return [None] * len(jobs)
    except Exception as error:
        if len(jobs) == 1 or getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            return [error] * len(jobs)
    half = len(jobs) // 2  # so that only the guilty job fails
    return _commit(connection, jobs[:half]) + _commit(connection, jobs[half:])


@lru_cache
def _numbered(sql: str) -> str:
    return sql.replace("$", "?")


def _settle(future: asyncio.Future[Any], result: object) -> None:
    if not isinstance(result, Exception):
        future.set_result(result)
    elif isinstance(result, sqlite3.OperationalError):  # the disk, or another process's lock
        future.set_exception(Unavailable(f"The thread store is out of order: {result}."))
    elif isinstance(result, Unmet):  # its traceback leads back to it, and would keep the batch
        future.set_exception(result.with_traceback(None))
    else:
        future.set_exception(result)
