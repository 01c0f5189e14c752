"""A connection for SQL that we did not write. Import it after `load_driver`.

asyncpg turns values into Python's types, which cannot hold them all: `infinity` becomes a date in
9999, and the reverse. It also buffers a row or an error of any size. It has no public way to change
either: `set_type_codec` refuses text for ranges and composites, and SQL can neither wrap every
statement in a cast nor shorten an error. So this module uses its protocol and its transport.
"""

import asyncio
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import asyncpg
from asyncpg.prepared_stmt import PreparedStatement

from appkit.concurrency.pacing import give_way

MAX_REPLY_BYTES = 8 << 20
QUICK_REPLY_BYTES = 256 << 10

_SHOWN_BYTES = "SELECT pg_size_bytes(current_setting('track_activity_query_size'))"
_TYPES = """
    SELECT t.oid::text, coalesce(item.typname || '[]', t.typname::text),
        format_type(t.oid, -1), t.typcategory::text
    FROM pg_type t LEFT JOIN pg_type item ON item.oid = t.typelem AND item.typarray = t.oid
    WHERE t.oid = ANY (string_to_array($1, ',')::oid[])
"""

if TYPE_CHECKING:
    _Connection = asyncpg.Connection[asyncpg.Record]
else:
    _Connection = asyncpg.Connection


class Meter(asyncio.Protocol):
    """Hangs up once more than `MAX_REPLY_BYTES` have arrived since `received` was reset.

    It gives way between the reads of a large reply, for a few of those would fill the event loop.
    """

    def __init__(self, transport: asyncio.Transport, driver: asyncio.Protocol) -> None:
        self.received = 0
        self._transport = transport
        self._driver = driver
        self._held: list[bytes] = []
        transport.set_protocol(self)

    @property
    def overflowed(self) -> bool:
        return self.received > MAX_REPLY_BYTES

    def data_received(self, data: bytes) -> None:
        self.received += len(data)
        if self.overflowed:
            self._transport.abort()
        elif self._held:  # TLS may have had more on hand
            self._held.append(data)
        elif self.received > QUICK_REPLY_BYTES:
            self._held.append(data)
            self._transport.pause_reading()
            self._resuming = asyncio.create_task(self._resume())
        else:
            self._driver.data_received(data)

    async def _resume(self) -> None:
        await give_way()  # since a row's last bytes make the driver decode all of it
        self._pass_on()
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def _pass_on(self) -> None:
        while self._held:
            self._driver.data_received(self._held.pop(0))

    def connection_lost(self, exc: Exception | None) -> None:
        self._pass_on()
        self._driver.connection_lost(exc)

    def pause_writing(self) -> None:
        self._driver.pause_writing()

    def resume_writing(self) -> None:
        self._driver.resume_writing()


class Type(NamedTuple):
    name: str  # such as int4[]
    sql: str  # as a cast spells it
    category: str  # A for an array, C for a composite


class Prepared(NamedTuple):
    statement: "PreparedStatement[asyncpg.Record]"
    parameters: list[Type]
    columns: list[tuple[str, Type]]


class TextConnection(_Connection):
    def __init__(self, protocol: Any, transport: asyncio.Transport, *others: Any) -> None:
        super().__init__(protocol, transport, *others)
        self.meter = Meter(transport, protocol)
        self._driver = protocol
        self._user_id: str | None = None
        self._padding = ""

    async def claim(self, user_id: str) -> bool:
        """Give the connection to the first user who asks. Returns whether it is this user's."""
        if self._user_id is None:
            self._padding = "/* an agent's SQL */".ljust(int(await self.fetchval(_SHOWN_BYTES)))
            self._user_id = user_id
        return self._user_id == user_id

    def hidden(self, sql: str) -> str:
        """Pad `sql`, so that it lies past the part that `pg_stat_activity` shows."""
        return self._padding + sql

    async def prepare_as_text(self, sql: str) -> Prepared:
        """A statement whose parameters and cells are all text, as PostgreSQL reads and writes."""
        draft = await self._driver.prepare("", self.hidden(sql), None, record_class=asyncpg.Record)
        self._use_text_for(draft._init_types())  # which the driver has no codec for
        parameters = [kind.oid for kind in draft._get_parameters()]
        columns = [(column.name, column.type.oid) for column in draft._get_attributes()]
        oids = {*parameters, *(oid for _, oid in columns)}
        self._use_text_for(oids)
        found = await self.fetch(_TYPES, ",".join(map(str, oids)))
        types = {int(oid): Type(*facts) for oid, *facts in found}
        return Prepared(
            await self.prepare(self.hidden(sql)),
            [types[oid] for oid in parameters],
            [(name, types[oid]) for name, oid in columns],
        )

    def _use_text_for(self, oids: Iterable[int]) -> None:
        for oid in oids:
            self._driver.get_settings().add_python_codec(
                oid, "text", "pg_catalog", [], "scalar", str, str, "text"
            )
