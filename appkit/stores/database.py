"""What the thread store and the ledger ask of SQLite and PostgreSQL alike."""

from collections.abc import Awaitable, Sequence
from typing import Any, Protocol

from msgspec import Struct

Rows = Sequence[Sequence[Any]]


class Statement(Struct, frozen=True):
    sql: str  # with $1, $2, ... A value that is not text needs a CAST.
    values: tuple[object, ...]
    required: bool


def may(sql: str, *values: object) -> Statement:
    return Statement(sql, values, False)


def must(sql: str, *values: object) -> Statement:
    """If this statement finds no row, its whole transaction is undone."""
    return Statement(sql, values, True)


def chars_in(statements: Sequence[Statement]) -> int:
    return sum(len(value) for s in statements for value in s.values if isinstance(value, str))


class Unmet(Exception):
    """A `must` found no row, so nothing was written."""

    def __init__(self, statement: Statement) -> None:
        super().__init__()
        self.statement = statement


class Dialect(Struct, frozen=True):
    """The few pieces of SQL that differ between the engines."""

    join_steps: str  # an aggregate that joins `messages` with commas, by position
    each: str  # a table whose column `value` has the items of the JSON array $1
    now: str
    ago: str  # the time $1 seconds ago
    lease_end: str  # the `expires_at` of a lease that is taken now
    alive: str  # whether a ledger row is held by an instance that may still be running
    lock_user: str | None  # makes transactions for the user $1 take turns


class Database(Protocol):
    instance: str  # the name under which this process holds leases
    dialect: Dialect
    shared: bool  # whether instances on other machines may use it

    @property
    def writable(self) -> bool:
        """False from a write that the database could not take until one that it could."""

    def read(self, sql: str, *values: object) -> Awaitable[Rows]:
        """It waits for no writer. Like `write`, it raises `Unavailable` during an outage."""

    def write(self, *statements: Statement) -> Awaitable[None]:
        """Run them as one transaction, which is durable when this returns.

        One of them may have bytes, as its last value.
        """

    async def write_large(self, size: int, *statements: Statement) -> None:
        """Write about `size` bytes, and do the work that would else fall to another's commit."""

    async def reclaim(self) -> None:
        """Make the room that deleted files took free for new ones. It may take long."""
