"""Threads in a SQLite file.

One thread of our own holds the connection. It commits whatever has queued up as one transaction,
so a busy server pays for one commit, and one wake-up of the event loop, for many writes.
"""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, Self

from appkit.core.errors import ConfigError, Unavailable
from appkit.core.threads import in_thread
from appkit.stores.sql import (
    CURRENT_VERSION,
    VERSION_TABLE,
    Rows,
    SqlThreadStore,
    Statement,
    upgrade,
)

MAX_QUEUED = 50_000
MAX_BATCH = 256
LOCK_SECONDS = 5.0  # for which another process may keep us waiting


class SqliteThreadStore(SqlThreadStore):
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self._sqlite = _Sqlite()
        super().__init__(self._sqlite)

    async def __aenter__(self) -> Self:
        try:
            await self._sqlite.open(self.path)
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(
                f"Cannot keep threads in {self.path}: {error}. "
                "Set APPKIT_DATABASE_URL to sqlite:///PATH or postgresql://..."
            ) from None
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._sqlite.close()


def _connect(path: Path) -> sqlite3.Connection:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    connection = sqlite3.connect(path, LOCK_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        _use_wal(connection)
        connection.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = FULL")
        connection.execute("BEGIN IMMEDIATE")
        connection.execute(VERSION_TABLE)
        for sql in upgrade(connection.execute(CURRENT_VERSION).fetchone()[0]):
            connection.execute(sql)
        connection.commit()
    except BaseException:
        connection.close()
        raise
    return connection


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


class _Job(NamedTuple):
    statements: tuple[Statement, ...]
    result: asyncio.Future[list[Rows]]


class _Sqlite:
    join_steps = "group_concat(messages, ',')"

    def __init__(self) -> None:
        self._connection: sqlite3.Connection | None = None
        self._waiting: list[_Job] = []
        self._pump: asyncio.Task[None] | None = None

    async def open(self, path: Path) -> None:
        self._connection = await in_thread(_connect, path)
        self._thread = ThreadPoolExecutor(1, "sqlite")

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if self._pump:
            await self._pump
        if connection:
            await in_thread(connection.close)
            self._thread.shutdown(wait=False)

    async def transact(self, *statements: Statement) -> list[Rows]:
        if self._connection is None or len(self._waiting) >= MAX_QUEUED:
            raise Unavailable("The thread store is closed or overloaded.")
        self._waiting.append(job := _Job(statements, asyncio.Future()))
        if self._pump is None:
            self._pump = asyncio.create_task(self._commit_waiting(self._connection))
        return await job.result

    async def _commit_waiting(self, connection: sqlite3.Connection) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self._waiting:
                await self._let_others_join()
                batch, self._waiting = self._waiting[:MAX_BATCH], self._waiting[MAX_BATCH:]
                results = await loop.run_in_executor(self._thread, _commit, connection, batch)
                _deliver(batch, results)
        finally:
            self._pump = None

    async def _let_others_join(self) -> None:
        """Yield to the loop for as long as each of its rounds brings more work."""
        seen = 0
        while seen < len(self._waiting) < MAX_BATCH:
            seen = len(self._waiting)
            await asyncio.sleep(0)


def _commit(connection: sqlite3.Connection, batch: list[_Job]) -> list[list[Rows] | Exception]:
    try:
        with connection:
            connection.execute("BEGIN IMMEDIATE")
            return [[_run(connection, *s) for s in job.statements] for job in batch]
    except Exception as error:
        if len(batch) <= 1 or isinstance(error, sqlite3.OperationalError):  # disk, or lock
            return [error] * len(batch)
    return [_commit(connection, [job])[0] for job in batch]  # so only the guilty job fails


def _run(connection: sqlite3.Connection, sql: str, *values: object) -> Rows:
    return connection.execute(sql.replace("$", "?"), values).fetchall()


def _deliver(batch: list[_Job], results: list[list[Rows] | Exception]) -> None:
    for job, result in zip(batch, results, strict=True):
        if job.result.cancelled():
            continue
        if isinstance(result, Exception):
            job.result.set_exception(result)
        else:
            job.result.set_result(result)
