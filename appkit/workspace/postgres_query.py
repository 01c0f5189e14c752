"""One statement of a model's on a PostgreSQL connection. Import it after `load_driver`."""

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

import asyncpg

from appkit.concurrency.pacing import give_way
from appkit.core.results.spreadsheet import Batches
from appkit.core.results.tables import distinct
from appkit.core.text import to_json
from appkit.errors import ToolError
from appkit.workspace.postgres import PostgresAddress
from appkit.workspace.postgres_text import MAX_REPLY_BYTES, Prepared, TextConnection, Type
from appkit.workspace.tables import Column, Table, json_cell

ALL_ROWS = 2**31 - 1
BATCH_BYTES = 128 << 10  # of a download
MAX_BATCH_ROWS = 500  # so that long rows after short ones do not overflow a reply
OUT_OF_REACH = (OSError, asyncpg.InterfaceError, asyncpg.PostgresConnectionError)
SETTINGS = {
    "standard_conforming_strings": "on",  # as the read-only check assumes
    "bytea_output": "hex",
    "extra_float_digits": "1",  # every digit that a float needs, and no more
}

Connection = Any  # the pool's proxy for a TextConnection
Cells = list[list[Any]]


class Pool:
    """A connection serves one user only, as no command resets all of a session.

    `DISCARD ALL` leaves the seed of `random()`, for one, and whatever extensions keep.
    """

    def __init__(self, connections: "asyncpg.Pool[Any]") -> None:
        self._connections = connections
        # Callers wait here, so that one who closes a connection is the one to get its place.
        self._places = asyncio.Semaphore(connections.get_max_size())

    @asynccontextmanager
    async def connection_for(self, user_id: str) -> AsyncIterator[Connection]:
        connection: Connection
        async with self._places:
            must_connect = not self._connections.get_idle_size()
            while True:
                if must_connect:  # which takes the driver some milliseconds
                    await give_way()
                async with self._connections.acquire() as connection:
                    if await connection.claim(user_id):
                        yield connection
                        return
                    await connection.close()
                must_connect = True


@asynccontextmanager
async def open_pool(address: PostgresAddress, size: int) -> AsyncIterator[Pool]:
    """It connects when first used."""

    async def reset(connection: Connection) -> None:
        await connection.execute("DISCARD ALL")

    connections = await address.open_pool(
        size,
        connection_class=TextConnection,
        reset=reset,
        statement_cache_size=0,  # DISCARD ALL would empty it behind the driver's back
        server_settings=SETTINGS,
    )
    try:
        yield Pool(connections)
    finally:
        connections.terminate()


class Query:
    def __init__(self, text: str, values: Sequence[Any], row_limit: int, char_limit: int) -> None:
        self._text = text
        self._values = values
        self._row_limit = row_limit
        self._char_limit = char_limit
        self._doubt = ""

    async def run(self, pool: Pool, user_id: str, read_only: bool) -> Table | str:
        """The rows, or else the status of a command that has none, such as `UPDATE 3`."""
        async with self._connected(pool, user_id) as connection:
            if read_only:
                return await self._read(connection)
            self._doubt = " The statement may have taken effect. Check before you repeat it."
            outcome = await self._write(connection)
            if connection.is_in_transaction():
                await connection.execute("ROLLBACK")
                raise ToolError("It was rolled back: a BEGIN needs its COMMIT in the same call.")
            return outcome

    async def export(self, pool: Pool, user_id: str) -> Batches:
        """All the rows of a statement that only reads, as PostgreSQL writes them."""
        async with self._connected(pool, user_id) as connection, _reading(connection):
            prepared = await connection.prepare_as_text(self._text)
            cursor = await prepared.statement.cursor(*self._arguments(prepared.parameters))
            truths = [at for at, (_, kind) in enumerate(prepared.columns) if kind.name == "bool"]
            rows = await cursor.fetch(wanted := 1)  # so that most errors come before the first byte
            yield [distinct([name for name, _ in prepared.columns])]
            while True:
                yield [_with_words(row, truths) for row in rows] if truths else rows
                if len(rows) < wanted:
                    return
                fit = wanted * BATCH_BYTES // connection.meter.received + 1
                wanted = min(4 * wanted, fit, MAX_BATCH_ROWS)
                connection.meter.received = 0
                rows = await cursor.fetch(wanted)

    @asynccontextmanager
    async def _connected(self, pool: Pool, user_id: str) -> AsyncIterator[Connection]:
        """Whatever fails inside becomes a `ToolError`."""
        meter = None
        try:
            async with pool.connection_for(user_id) as connection:
                meter = connection.meter
                meter.received = 0
                yield connection
        except OUT_OF_REACH as error:
            if meter and meter.overflowed:
                raise ToolError(
                    f"The database's reply is over {MAX_REPLY_BYTES >> 20} MiB. Select parts of "
                    f"long values, as in left(body, 1000).{self._doubt}"
                ) from None
            reason = f"{str(error) or type(error).__name__}.{self._doubt}"
            raise ToolError(f"The connection to the database failed: {reason}") from None
        except asyncpg.PostgresError as error:
            advice = " (It runs as the app's role.)" if error.sqlstate == "42501" else ""
            raise ToolError(f"PostgreSQL error {error.sqlstate}: {error}{advice}") from None

    async def _read(self, connection: Connection) -> Table:
        async with _reading(connection):
            return await self._table(connection, await connection.prepare_as_text(self._text), 1)

    async def _write(self, connection: Connection) -> Table | str:
        try:
            prepared: Prepared = await connection.prepare_as_text(self._text)
        except asyncpg.PostgresSyntaxError as error:
            if self._values or error.server_source_function != "exec_parse_message":
                raise
            # Several statements, which take effect all or none.
            return str(await connection.execute(connection.hidden(self._text)))
        if not prepared.columns:  # with no transaction, which VACUUM would refuse
            await prepared.statement.fetch(*self._arguments(prepared.parameters))
            return str(prepared.statement.get_statusmsg())
        async with connection.transaction():  # a row that is never reached never has its effects
            return await self._table(connection, prepared, ALL_ROWS)

    def _arguments(self, kinds: list[Type]) -> list[str | None]:
        """JSON has no dates or decimals, so the server reads each value as the type it expects."""
        if len(kinds) != len(self._values):
            raise ToolError(
                f"The statement has {len(kinds)} placeholders, and values has {len(self._values)}."
            )
        return [
            _array_text(value) if kind.category == "A" and isinstance(value, list) else _text(value)
            for kind, value in zip(kinds, self._values, strict=True)
        ]

    async def _table(self, connection: Connection, prepared: Prepared, passing: int) -> Table:
        """The rows that can be shown. The server then runs `passing` more, and sends none."""
        cursor = await prepared.statement.cursor(*self._arguments(prepared.parameters))
        rows: Cells = []
        room, more = self._char_limit, True
        while more and room > 0 and len(rows) < self._row_limit:
            wanted = min(3 * len(rows) + 1, self._row_limit - len(rows))  # as rows may be huge
            batch = await cursor.fetch(wanted)
            more = len(batch) == wanted
            while batch and room > 0:
                # One character more than fits is enough to show that a cell must be shortened.
                rows.append([cell and cell[: self._char_limit + 1] for cell in batch.pop(0)])
                room -= sum(len(cell) for cell in rows[-1] if cell)
        truncated = bool((more and await cursor.forward(passing)) or batch)
        for position, (_, kind) in enumerate(prepared.columns):
            await self._convert(connection, rows, position, kind)
        columns = [Column(name, kind.name) for name, kind in prepared.columns]
        return Table.of(columns, rows, truncated)

    async def _convert(self, connection: Connection, rows: Cells, at: int, kind: Type) -> None:
        """Turn one column's text into JSON's types. What is too long to show is left as text."""
        rows = [row for row in rows if row[at] is not None and len(row[at]) <= self._char_limit]
        texts = [row[at] for row in rows]
        read = _READERS.get(kind.name, str)
        if texts and (kind.category in "AC" or kind.name in ("timestamp", "timestamptz")):
            # The server takes arrays and composites apart, and writes a time as ISO 8601.
            cast = f"SELECT to_json(cell::{kind.sql})::text FROM json_array_elements_text"
            found = await connection.fetch(f"{cast}($1::text::json) cell", to_json(texts))
            texts, read = [text for (text,) in found], json_cell
        for row, text in zip(rows, texts, strict=True):
            row[at] = read(text)


@asynccontextmanager
async def _reading(connection: Connection) -> AsyncIterator[None]:
    transaction = connection.transaction(readonly=True)
    await transaction.start()
    try:
        yield
    finally:
        if not connection.is_closed():
            await transaction.rollback()


def _with_words(row: Sequence[str | None], truths: list[int]) -> list[str | None]:
    """PostgreSQL writes `t` and `f`, which a spreadsheet takes for text."""
    cells = [*row]
    for at in truths:
        cells[at] = cells[at] and ("true" if cells[at] == "t" else "false")
    return cells


def _text(value: object) -> str | None:
    return value if isinstance(value, str | None) else to_json(value)


def _array_text(value: object) -> str:
    if isinstance(value, list):
        return "{" + ",".join(map(_array_text, value)) + "}"
    if (text := _text(value)) is None:
        return "NULL"
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"') + '"'


_READERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("int2", "int4", "int8", "oid"), int),
    **dict.fromkeys(("float4", "float8", "json", "jsonb"), json_cell),  # NaN stays text
    "bool": lambda text: text == "t",
    "bytea": lambda text: bytes.fromhex(text.removeprefix("\\x")),
}
