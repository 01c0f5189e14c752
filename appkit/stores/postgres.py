"""Threads in PostgreSQL, in a schema of our own. A connection is held for one round trip."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from appkit.core.messages import new_id
from appkit.core.settings import env
from appkit.errors import ConfigError, Unavailable, WorkspaceError
from appkit.logs import log
from appkit.stores import timing
from appkit.stores.database import Dialect, Rows, Statement, Unmet, may
from appkit.stores.schema import CURRENT_VERSION, MAX_VALUES, UNMET, VERSION_TABLE, upgrade
from appkit.stores.sql import SqlThreadStore
from appkit.workspace.postgres import CONNECT_SECONDS, PostgresAddress, load_driver

if TYPE_CHECKING:
    import asyncpg

    Pool: TypeAlias = asyncpg.Pool[asyncpg.Record]
    Connection: TypeAlias = asyncpg.pool.PoolConnectionProxy[asyncpg.Record]

POOL_SIZE, OPENED_AT_START = 8, 3
BULK_POOL_SIZE = 2  # for large writes, so that they take no open connection from a turn
OPERATION_SECONDS = CONNECT_SECONDS + 5
VACUUM_SECONDS = 3600
# SQLSTATE classes that blame the statement (its data, a constraint, its rights), not the service.
_NO_OUTAGE = ("22", "23", "42")
_ADVICE = {  # by the SQLSTATE that stopped start-up
    "28P01": "Check the user and password in {setting}.",
    "3D000": "Create it, or name another in {setting}.",
    "42501": "Check {setting}, and that the role owns the schema {schema} or may create it.",
    "42704": "Take it out of {setting}: the driver, asyncpg, lacks some of libpq's options.",
}


class PostgresThreadStore(SqlThreadStore):
    def __init__(self, url: str | None = None) -> None:
        """Without `url`, it uses the Lakebase database that is attached to the app."""
        self._url = url
        self._postgres = Postgres()
        super().__init__(self._postgres)

    async def __aenter__(self) -> Self:
        address = PostgresAddress(self._url) if self._url else PostgresAddress.lakebase()
        if address is None:
            raise ConfigError(
                "PostgresThreadStore needs a URL, or an attached Lakebase (PGHOST and PGDATABASE)."
            )
        schema = schema_for(self._url)
        try:
            await self._postgres.open(address, schema)
            await self._postgres.migrate(schema)
        except Exception as error:
            await self._postgres.close()
            if isinstance(error, ConfigError):
                raise
            setting = "APPKIT_DATABASE_URL" if self._url else "the attached Lakebase (PGHOST)"
            advice = _advice(error).format(setting=setting, schema=schema)
            raise ConfigError(
                f"Cannot keep threads in PostgreSQL: {describe(error)}. {advice}"
            ) from None
        # Or a first turn that meets our background work would have to connect. Failing is harmless.
        opening = (self._postgres.write(may("SELECT")) for _ in range(OPENED_AT_START))
        await asyncio.gather(*opening, return_exceptions=True)
        await self._finish_deleting()
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._postgres.close()


def schema_for(url: str | None) -> str:
    """On Lakebase a schema is its creator's alone, so apps and developers get one each."""
    app = None if url else env("DATABRICKS_APP_NAME")
    return f"appkit_{re.sub('[^a-z0-9]', '_', app.lower())}" if app else "appkit"


async def check_suits_threads(database: "Connection | Pool") -> None:
    if (encoding := await database.fetchval("SHOW server_encoding")) != "UTF8":
        raise ConfigError(f"The thread database is encoded as {encoding}. Create one in UTF8.")
    if await database.fetchval("SHOW transaction_read_only") == "on":
        raise ConfigError("The thread database is read-only. If it is a replica, name its primary.")


class Postgres:
    shared = True

    def __init__(self) -> None:
        self.writable = True
        self.instance = new_id()
        self.dialect = Dialect(
            join_steps="string_agg(messages, ',' ORDER BY position)",
            each="json_array_elements_text(CAST($1 AS TEXT)::json)",
            now="now()",
            ago="now() - make_interval(secs => CAST($1 AS FLOAT8))",
            lease_end=f"now() + interval '{timing.LEASE_SECONDS} s'",
            alive="(instance <> '' AND expires_at > now())",
            lock_user="SELECT pg_advisory_xact_lock(hashtextextended($1, 0))",
        )
        self._pool: Pool | None = None
        self._bulk_pool: Pool | None = None
        self._reachable = True

    async def open(self, address: PostgresAddress, schema: str) -> None:
        await load_driver()
        import asyncpg

        async def prepare(connection: Any) -> None:
            # The timeout frees the locks of an instance that froze in the middle of a migration.
            await connection.execute(
                f"SET search_path = {schema};"
                "SET default_transaction_isolation = 'read committed';"
                # Or else large uploads pile up unflushed, and the next checkpoint stalls the disk.
                "SET backend_flush_after = '256kB';"
                "SET vacuum_cost_delay = '2ms';"  # as slowly as autovacuum
                f"SET idle_in_transaction_session_timeout = {timing.LEASE_SECONDS * 1000:.0f}"
            )

        async def keep_settings(connection: Any) -> None:
            """The usual reset would undo them, and cost a round trip."""

        self._refusal = asyncpg.PostgresError
        self._failures = (
            asyncpg.PostgresError,
            asyncpg.InterfaceError,
            asyncpg.InternalClientError,
            OSError,
            WorkspaceError,
        )
        self.instance = new_id()
        self._pool = await address.open_pool(POOL_SIZE, init=prepare, reset=keep_settings)
        self._bulk_pool = await address.open_pool(BULK_POOL_SIZE, init=prepare, reset=keep_settings)

    async def close(self) -> None:
        pools, self._pool, self._bulk_pool = (self._pool, self._bulk_pool), None, None
        for pool in filter(None, pools):
            with suppress(TimeoutError):  # upon which it drops its connections
                await asyncio.wait_for(pool.close(), 1)

    async def migrate(self, schema: str) -> None:
        async with self._connection(self._pool) as connection:
            await check_suits_threads(connection)
            await connection.execute("BEGIN")
            await connection.execute("SELECT pg_advisory_xact_lock(hashtext($1), 0)", schema)
            # IF NOT EXISTS needs the right to create it, even where an administrator already has.
            exists = "SELECT true FROM pg_namespace WHERE nspname = $1"
            if not await connection.fetchval(exists, schema):
                await connection.execute(f"CREATE SCHEMA {schema}")
            await connection.execute(VERSION_TABLE)
            for sql in upgrade("postgres", await connection.fetchval(CURRENT_VERSION)):
                await connection.execute(sql)
            await connection.execute("COMMIT")

    async def read(self, sql: str, *values: object) -> Rows:
        async with self._connection(self._pool) as connection:
            return await connection.fetch(sql, *values)  # type: ignore[return-value]

    def write(self, *statements: Statement) -> Awaitable[None]:
        return self._write(self._pool, statements)

    async def write_large(self, size: int, *statements: Statement) -> None:
        """PostgreSQL makes its checkpoints in a process of its own."""
        await self._write(self._bulk_pool, statements)

    async def reclaim(self) -> None:
        """Autovacuum leaves its writes unflushed and shortens files, and both stall the disk."""
        async with self._connection(self._bulk_pool, VACUUM_SECONDS) as connection:
            await connection.execute("VACUUM (SKIP_LOCKED, TRUNCATE false) file_chunks")

    async def _write(self, pool: "Pool | None", statements: Sequence[Statement]) -> None:
        unmet, data = None, list[bytes | None]()
        rows = [_as_text(statement, data) for statement in statements]
        try:
            async with self._connection(pool) as connection:
                try:
                    await connection.execute("SELECT transact($1, $2)", rows, *data or [None])
                except self._refusal as error:
                    if error.sqlstate != UNMET:
                        raise
                    unmet = Unmet(statements[int(error.args[0])])
        except Unavailable:
            self.writable = False
            raise
        if unmet:
            raise unmet
        self.writable = True

    async def is_at(self, address: PostgresAddress) -> bool:
        """Whether `address` leads to this database, or to a replica or a copy of it."""
        [[mark]] = await self.read("SELECT obj_description('threads'::regclass, 'pg_class')")
        other = Postgres()
        await other.open(address, "pg_catalog")
        try:
            return bool(await other.read("SELECT FROM pg_description WHERE description = $1", mark))
        finally:
            await other.close()

    @asynccontextmanager
    async def _connection(
        self, pool: "Pool | None", seconds: float | None = None
    ) -> AsyncIterator["Connection"]:
        if pool is None:
            raise Unavailable("The thread store is closed.")
        try:
            async with asyncio.timeout(seconds or OPERATION_SECONDS), pool.acquire() as connection:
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


def _as_text(statement: Statement, data: list[bytes | None]) -> list[str | None]:
    """A last value that is bytes goes into `data`, since as text it would be twice the size."""
    sql, given = statement.sql, statement.values
    if given and isinstance(given[-1], bytes):
        data.append(given[-1])
        sql, given = sql.replace(f"${len(given)}", f"${MAX_VALUES + 1}"), given[:-1]
    values = [None if value is None else str(value) for value in given]
    return [sql, str(statement.required), *values, *[None] * (MAX_VALUES - len(values))]


def describe(error: BaseException) -> str:
    cause = _cause_of(error)
    if isinstance(cause, ValueError):  # the driver quotes what it cannot read: maybe the password
        return "the address is not like postgresql://user:password@host:port/database"
    return str(cause) or type(cause).__name__


def _advice(error: BaseException) -> str:
    cause = _cause_of(error)
    if isinstance(cause, ValueError):
        return "Check {setting}, and percent-encode any of @ : / ? # % in its password."
    if isinstance(cause, OSError):
        return "Check the host and port in {setting}, and that the server is running."
    return _ADVICE.get(getattr(cause, "sqlstate", ""), "Check {setting}.")


def _cause_of(error: BaseException) -> BaseException:
    return error.__cause__ if isinstance(error, Unavailable) and error.__cause__ else error
