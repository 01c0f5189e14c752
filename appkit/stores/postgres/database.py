"""The one pool. A connection is held for a statement or a short transaction, and no longer."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, TypeAlias

import structlog

from appkit.core.errors import Unavailable, WorkspaceError
from appkit.stores.postgres import timing
from appkit.stores.sql import Rows, Statement
from appkit.workspace.postgres import CONNECT_SECONDS, PostgresAddress, load_driver

if TYPE_CHECKING:
    import asyncpg

    Connection: TypeAlias = asyncpg.pool.PoolConnectionProxy[asyncpg.Record]

log = structlog.get_logger()

POOL_SIZE = 8
OPERATION_SECONDS = CONNECT_SECONDS + 5
JOIN_STEPS = "string_agg(messages, ',' ORDER BY position)"
# SQLSTATE classes that blame the statement (its data, a constraint, its rights), not the service.
_NO_OUTAGE = ("22", "23", "42")


class Pool:
    join_steps = JOIN_STEPS

    def __init__(self) -> None:
        self._pool: asyncpg.Pool[asyncpg.Record] | None = None
        self._reachable = True

    async def open(self, address: PostgresAddress, schema: str) -> None:
        await load_driver()
        import asyncpg

        async def prepare(connection: Any) -> None:
            # The timeout frees the locks of an instance that froze in mid-transaction.
            await connection.execute(
                f"SET search_path = {schema};"
                "SET default_transaction_isolation = 'read committed';"
                f"SET idle_in_transaction_session_timeout = {timing.LEASE_SECONDS * 1000:.0f}"
            )

        async def keep_settings(connection: Any) -> None:
            """The usual reset would undo them, and cost a round trip."""

        self._failures = (
            asyncpg.PostgresError,
            asyncpg.InterfaceError,
            asyncpg.InternalClientError,
            OSError,
            WorkspaceError,
        )
        self._pool = await address.open_pool(POOL_SIZE, init=prepare, reset=keep_settings)

    async def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool:
            with suppress(TimeoutError):  # upon which it drops its connections
                await asyncio.wait_for(pool.close(), 1)

    async def fetch(self, sql: str, *values: object) -> Rows:
        async with self._connection() as connection:
            return await connection.fetch(sql, *values)  # type: ignore[return-value]

    async def transact(self, *statements: Statement) -> list[Rows]:
        if len(statements) == 1:
            return [await self.fetch(*statements[0])]
        async with self.transaction() as transaction:
            return await transaction.transact(*statements)

    @asynccontextmanager
    async def transaction(self) -> AsyncIterator["Transaction"]:
        async with self._connection() as connection:
            await connection.execute("BEGIN")
            yield Transaction(connection)
            await connection.execute("COMMIT")

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator["Connection"]:
        if self._pool is None:
            raise Unavailable("The thread store is closed.")
        try:
            async with asyncio.timeout(OPERATION_SECONDS), self._pool.acquire() as connection:
                try:
                    yield connection
                except BaseException:
                    with suppress(*self._failures):  # it is gone already
                        connection.terminate()  # a rollback that waits for nobody
                    raise
        except self._failures as error:
            if (getattr(error, "sqlstate", None) or "").startswith(_NO_OUTAGE):
                raise
            if self._reachable:
                log.warning("the thread database does not answer", error=describe(error))
            self._reachable = False
            raise Unavailable("The thread database does not answer.") from error
        if not self._reachable:
            log.info("the thread database answers again")
        self._reachable = True


class Transaction:
    """A `Database` whose statements all join one open transaction."""

    join_steps = JOIN_STEPS

    def __init__(self, connection: "Connection") -> None:
        self.connection = connection

    async def fetch(self, sql: str, *values: object) -> Rows:
        return await self.connection.fetch(sql, *values)  # type: ignore[return-value]

    async def transact(self, *statements: Statement) -> list[Rows]:
        return [await self.fetch(*statement) for statement in statements]


def describe(error: BaseException) -> str:
    cause = error.__cause__ if isinstance(error, Unavailable) and error.__cause__ else error
    if isinstance(cause, ValueError):  # the driver quotes what it cannot read: maybe the password
        return "the address is not like postgresql://user:password@host:port/database"
    return str(cause) or type(cause).__name__
