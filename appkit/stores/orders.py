"""Carries orders between instances, as rows in the `requests` table that the holder polls."""

import asyncio
import time
from typing import Literal, NamedTuple

from appkit.core.messages import new_id
from appkit.errors import InvalidField
from appkit.stores import timing
from appkit.stores.database import Database, Unmet, may, must
from appkit.stores.lease import LedgerEntry

Action = Literal["approve", "deny", "cancelled", "interrupted"]
# What became of an order. If it is `undelivered`, the run was not where it was sent.
Receipt = Literal["carried_out", "too_late", "undelivered"]

LAST_WORD_SECONDS = 3.0

_NUMBERED = "id = CAST($1 AS BIGINT)"


class Order(NamedTuple):
    """A command to a run from outside: a decision on an approval, or a stop."""

    action: Action
    approval_id: str | None = None
    sender: str | None = None
    reason: str | None = None
    args: str | None = None  # as JSON


async def send(database: Database, entry: LedgerEntry, order: Order, until: float) -> Receipt:
    """Send an order to the run's holder.

    It is undelivered if there is no answer by `until`, or the holder lets go of the run first.
    """
    ticket, dialect = new_id(), database.dialect
    insert = f"""INSERT INTO requests
        (ticket, instance, run_id, action, approval_id, sender, reason, args, asked_at)
        VALUES ($1, $2, $3, $4, $5, $6, $7, $8, {dialect.now})"""
    holder = f"SELECT 1 FROM ledger WHERE id = $2 AND instance = $3 AND {dialect.alive}"
    answer = f"SELECT verdict, refusal, taken, EXISTS ({holder}) FROM requests WHERE ticket = $1"
    await database.write(may(insert, ticket, entry.instance, entry.id, *order))
    while time.monotonic() < until:
        await asyncio.sleep(timing.TICK_SECONDS / 2)
        [[verdict, refusal, taken, held]] = await database.read(
            answer, ticket, entry.id, entry.instance
        )
        if refusal:
            raise InvalidField("args", refusal)
        if verdict is not None:
            return "carried_out" if verdict else "too_late"
        if not held and not taken and await _withdraw(database, ticket):
            break
        if not held:  # it may have obeyed, ended the run, and be about to write its verdict
            until = min(until, time.monotonic() + LAST_WORD_SECONDS)
    return "undelivered"


async def take(database: Database) -> list[tuple[int, str, Order]]:
    """Claim the new orders to this instance. Returns each one's number, run id and order."""
    query = """SELECT id, run_id, action, approval_id, sender, reason, args FROM requests
        WHERE instance = $1 AND verdict IS NULL AND NOT taken ORDER BY id"""
    taken = []
    for number, run_id, *order in await database.read(query, database.instance):
        try:
            await database.write(
                must(f"UPDATE requests SET taken = true WHERE {_NUMBERED}", number)
            )
        except Unmet:  # it was withdrawn
            continue
        taken.append((number, run_id, Order(*order)))
    return taken


async def answer(database: Database, number: int, receipt: Receipt, refusal: str | None) -> None:
    update = f"""UPDATE requests SET verdict = CAST($2 AS BOOLEAN), refusal = $3,
        reason = NULL, args = NULL WHERE {_NUMBERED}"""
    await database.write(may(update, number, receipt == "carried_out", refusal))


async def _withdraw(database: Database, ticket: str) -> bool:
    try:
        await database.write(must("DELETE FROM requests WHERE ticket = $1 AND NOT taken", ticket))
    except Unmet:
        return False
    return True
