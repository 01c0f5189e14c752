"""Threads in a SQLite file.

One thread of our own writes. It commits whatever has queued up as one transaction, so a busy server
pays for one commit, and one wake-up of the event loop, for many writes. Another thread reads,
and a third copies large writes from the write-ahead log to the database's own file.
"""

import asyncio
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Self

from appkit.concurrency.blocking import in_thread
from appkit.core.messages import new_id
from appkit.errors import ConfigError, Unavailable
from appkit.stores.database import Dialect, Rows, Statement, Unmet, may
from appkit.stores.presence import Presence
from appkit.stores.schema import CURRENT_VERSION, VERSION_TABLE, upgrade
from appkit.stores.sql import SqlThreadStore

MAX_QUEUED = 50_000
MAX_BATCH = 256
LOCK_SECONDS = 5.0  # for which another process may keep one try waiting
CHECKPOINT_BYTES = 1 << 20

_CHECKPOINT = "PRAGMA wal_checkpoint(PASSIVE)"

Job = Sequence[Statement]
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
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._sqlite.close()


class Sqlite:
    shared = False

    def __init__(self) -> None:
        self.writable = True
        self._reader, self._writer = _Worker(_read), _Worker(_commit)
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

    async def read(self, sql: str, *values: object) -> Rows:
        rows: Rows = await self._reader.submit([may(sql, *values)])
        return rows

    async def write(self, *statements: Statement) -> None:
        try:
            await self._writer.submit(statements)
        except Unavailable:
            self.writable = False
            raise
        self.writable = True

    async def write_large(self, size: int, *statements: Statement) -> None:
        """Left to itself, SQLite copies its log in the writer, 4 MB at a time, while all wait."""
        self._uncopied += size
        if self._uncopied < CHECKPOINT_BYTES:
            return await self.write(*statements)
        self._uncopied = 0
        try:
            await self.write(may("PRAGMA wal_autocheckpoint = 0"), *statements)
            await self._copier.tidy(_CHECKPOINT)
        finally:
            # The log starts afresh only if what others have added meanwhile is copied too.
            await self._writer.tidy(f"PRAGMA wal_autocheckpoint = 1000; {_CHECKPOINT}")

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
    """A connection, and the thread that performs the jobs that have queued up for it."""

    def __init__(self, perform: Performer) -> None:
        self._perform = perform
        self._connection: sqlite3.Connection | None = None
        self._waiting: list[tuple[Job, asyncio.Future[Any]]] = []
        self._pump: asyncio.Task[None] | None = None

    def start(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        self._thread = ThreadPoolExecutor(1, "sqlite")

    async def stop(self) -> None:
        connection, self._connection = self._connection, None
        if self._pump:
            await self._pump
        if connection:
            await in_thread(self._thread.shutdown)

    async def tidy(self, script: str) -> None:
        """Run SQL between two batches. It is upkeep, so if it fails, it can wait for next time."""
        if connection := self._connection:
            with suppress(sqlite3.OperationalError):
                done = self._thread.submit(connection.executescript, script)
                await asyncio.shield(asyncio.wrap_future(done))

    def submit(self, job: Job) -> asyncio.Future[Any]:
        if self._connection is None or len(self._waiting) >= MAX_QUEUED:
            raise Unavailable("The thread store is closed or overloaded.")
        result: asyncio.Future[Any] = asyncio.Future()
        self._waiting.append((job, result))
        if self._pump is None:
            self._pump = asyncio.create_task(self._perform_waiting(self._connection))
        return result

    async def _perform_waiting(self, connection: sqlite3.Connection) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._waiting:
                await self._let_others_join()
                batch, self._waiting = self._waiting[:MAX_BATCH], self._waiting[MAX_BATCH:]
                jobs = [job for job, _ in batch]
                results = await loop.run_in_executor(self._thread, self._perform, connection, jobs)
                for (_, future), result in zip(batch, results, strict=True):
                    _deliver(future, result)
        finally:
            self._pump = None

    async def _let_others_join(self) -> None:
        """Yield to the loop for as long as each of its rounds brings more work."""
        seen = 0
        while seen < len(self._waiting) < MAX_BATCH:
            seen = len(self._waiting)
            await asyncio.sleep(0)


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
            connection.execute("BEGIN IMMEDIATE")
            for statement in (statement for job in jobs for statement in job):
                cursor = connection.execute(_numbered(statement.sql), statement.values)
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


def _deliver(future: asyncio.Future[Any], result: object) -> None:
    if future.cancelled():
        return
    if isinstance(result, sqlite3.OperationalError):  # the disk, or another process's lock
        future.set_exception(Unavailable(f"The thread store is out of order: {result}."))
    elif isinstance(result, Unmet):  # its traceback leads back to it, and would keep the batch
        future.set_exception(result.with_traceback(None))
    elif isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)
