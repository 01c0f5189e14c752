"""One statement of a model's on a PostgreSQL connection. Import it after `load_driver`."""

from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Any

import asyncpg
from asyncpg.prepared_stmt import PreparedStatement

from appkit.core.errors import ToolError
from appkit.core.text import to_json
from appkit.workspace.postgres import PostgresAddress
from appkit.workspace.tables import Column, Table, json_cell

POOL_SIZE = 5
BATCH_ROWS = 100
OUT_OF_REACH = (OSError, asyncpg.InterfaceError, asyncpg.PostgresConnectionError)

Connection = Any  # a pool's proxy, whose class cannot be subscripted at run time


@asynccontextmanager
async def open_pool(address: PostgresAddress) -> AsyncIterator["asyncpg.Pool[Any]"]:
    """It connects when first used, and no session state outlives a call."""

    async def init(connection: Connection) -> None:
        options = {"schema": "pg_catalog", "format": "text", "encoder": str, "decoder": str}
        await connection.set_type_codec("interval", **options)  # a timedelta has no months

    async def reset(connection: Connection) -> None:
        await connection.execute("DISCARD ALL")

    pool = await address.open_pool(
        POOL_SIZE,
        init=init,
        reset=reset,
        statement_cache_size=0,  # DISCARD ALL would empty it behind the driver's back
        server_settings={"standard_conforming_strings": "on"},  # as the read-only check assumes
    )
    try:
        yield pool
    finally:
        pool.terminate()


class Query:
    def __init__(self, text: str, values: Sequence[Any], row_limit: int, byte_limit: int) -> None:
        self._text = text
        self._values = values
        self._row_limit = row_limit
        self._byte_limit = byte_limit

    async def run(self, pool: "asyncpg.Pool[Any]", read_only: bool) -> Table | str:
        """The rows, or else the status of a command that has none, such as `UPDATE 3`."""
        doubt = ""
        try:
            async with pool.acquire() as connection:
                if read_only:
                    return await self._read(connection)
                doubt = " The statement may have taken effect. Check before you repeat it."
                outcome = await self._write(connection)
                if connection.is_in_transaction():
                    await connection.execute("ROLLBACK")
                    raise ToolError(
                        "It was rolled back: a BEGIN needs its COMMIT in the same call."
                    )
                return outcome
        except OUT_OF_REACH as error:
            reason = str(error) or type(error).__name__
            raise ToolError(f"The connection to the database failed: {reason}.{doubt}") from None
        except asyncpg.PostgresError as error:
            advice = " (It runs as the app's role.)" if error.sqlstate == "42501" else ""
            raise ToolError(f"PostgreSQL error {error.sqlstate}: {error}{advice}") from None
        except (ValueError, OverflowError) as error:  # such as a date before the year 1
            raise ToolError(f"A value could not be read ({error}). Cast it to text.") from None

    async def _read(self, connection: Connection) -> Table:
        transaction = connection.transaction(readonly=True)
        await transaction.start()
        try:
            statement = await connection.prepare(self._text)
            cursor = await statement.cursor(*await self._arguments(connection, statement))
            return await self._table(statement, cursor)
        finally:
            if not connection.is_closed():
                await transaction.rollback()

    async def _write(self, connection: Connection) -> Table | str:
        try:
            statement = await connection.prepare(self._text)
        except asyncpg.PostgresSyntaxError as error:
            if self._values or error.server_source_function != "exec_parse_message":
                raise
            return str(await connection.execute(self._text))  # several statements, all or none
        arguments = await self._arguments(connection, statement)
        if not statement.get_attributes():  # with no transaction, which VACUUM would refuse
            await statement.fetch(*arguments)
            return str(statement.get_statusmsg())
        async with connection.transaction():
            cursor = await statement.cursor(*arguments)
            table = await self._table(statement, cursor)
            while table.truncated and await cursor.fetch(BATCH_ROWS):
                pass  # a row that is never fetched never has its effects
        return table

    async def _arguments(self, connection: Connection, statement: Any) -> Sequence[Any]:
        """JSON has no dates or decimals, so the server reads each value as the type it expects."""
        kinds = statement.get_parameters()
        if len(kinds) != len(self._values):
            raise ToolError(
                f"The statement has {len(kinds)} placeholders, and values has {len(self._values)}."
            )
        casts, texts = [], []
        for number, (kind, value) in enumerate(zip(kinds, self._values, strict=True), 1):
            is_array = kind.kind == "array" and isinstance(value, list)
            casts.append(f"${number}::{'text[]' if is_array else 'text'}::{_type_name(kind)}")
            texts.append([*map(_text, value)] if is_array else _text(value))
        return [*await connection.fetchrow(f"SELECT {', '.join(casts)}", *texts)] if casts else []

    async def _table(self, statement: "PreparedStatement[Any]", cursor: Any) -> Table:
        columns = [Column(a.name, a.type.name) for a in statement.get_attributes()]
        rows: list[list[Any]] = []
        size = 0
        while batch := await cursor.fetch(BATCH_ROWS):
            for record in batch:
                if len(rows) == self._row_limit or size > self._byte_limit:
                    return Table.of(columns, rows, truncated=True)
                size += sum(len(cell) for cell in record if isinstance(cell, str | bytes | list))
                rows.append([*map(_cell, columns, record)])
        return Table.of(columns, rows, truncated=False)


def _type_name(kind: asyncpg.types.Type) -> str:
    name = kind.name.removesuffix("[]")
    quoted = ".".join('"' + part.replace('"', '""') + '"' for part in (kind.schema, name))
    return quoted + kind.name.removeprefix(name)


def _text(value: object) -> str | None:
    return value if isinstance(value, str | None) else to_json(value)


def _cell(column: Column, value: Any) -> Any:
    return json_cell(value) if column.type in ("json", "jsonb") and value is not None else value
