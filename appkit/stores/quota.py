"""How many bytes each user has stored.

Counts gather in memory and are written once a second, so they add nothing to a turn's commits. A
crash can lose a second of them, and a store can be changed behind our back. A user who seems to be
at the limit is therefore counted afresh. Files are large, so each is counted as it is written.
"""

import time
from collections import Counter, OrderedDict
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from appkit.concurrency.chores import Chore
from appkit.concurrency.pacing import HUGE_BYTES, give_way
from appkit.core.messages import Message
from appkit.core.store import ThreadStore, all_threads
from appkit.errors import TooLarge
from appkit.stores import timing
from appkit.stores.database import Database, Statement, may, must

RECOUNT_SECONDS = 600
MAX_RECOUNTED = 10_000
WEIGHED_AT_ONCE = 2000  # messages

STORED = "COALESCE((SELECT bytes FROM stored_bytes WHERE user_id = $1), 0)"
_SET = """INSERT INTO stored_bytes VALUES ($1, CAST($2 AS BIGINT))
    ON CONFLICT (user_id) DO UPDATE SET bytes = excluded.bytes"""
_ADD = f"{_SET} + CASE WHEN stored_bytes.bytes > 0 THEN stored_bytes.bytes ELSE 0 END"
_CHARGE = """INSERT INTO stored_bytes SELECT $1, CAST($2 AS BIGINT) WHERE CAST($3 AS BIGINT) >= 0
    ON CONFLICT (user_id) DO UPDATE SET bytes = stored_bytes.bytes + excluded.bytes
    WHERE stored_bytes.bytes <= CAST($3 AS BIGINT)"""
_ADD_FILES = """UPDATE stored_bytes SET bytes = bytes + (
    SELECT COALESCE(sum(weight), 0) FROM files WHERE user_id = $1) WHERE user_id = $1"""


class StorageFull(TooLarge):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"Your threads have reached their limit of {limit:,} bytes, files included. "
            "Delete some to go on. An upload that was never sent counts for a day."
        )


async def weigh(messages: Sequence[Message]) -> int:
    """Count the bytes that messages take in a store. A long thread is encoded in several goes."""
    total, pause_at = 0, HUGE_BYTES
    for number, message in enumerate(messages, 1):
        if total > pause_at or number % WEIGHED_AT_ONCE == 0:
            await give_way()
            pause_at = total + HUGE_BYTES
        total += len(msgspec.json.encode(message))
    return total


class Quota:
    def __init__(
        self, store: ThreadStore, database: Database, tidy: Callable[[str], Awaitable[None]]
    ) -> None:
        """`tidy` deletes what a user is counted for, but can no longer reach."""
        self.unwritten: Counter[str] = Counter()  # by user
        self.writing = Chore(self.write)
        self._store, self._database, self._tidy = store, database, tidy
        self._recounted: OrderedDict[str, float] = OrderedDict()

    def add(self, user_id: str, count: int) -> None:
        self.unwritten[user_id] += count
        self.writing.within(timing.SWEEP_SECONDS)

    def charge(self, user_id: str, count: int, limit: int) -> Statement:
        """Counts bytes in the transaction that stores them, and undoes it if they do not fit."""
        return must(_CHARGE, user_id, count, limit - count - self.unwritten[user_id])

    async def write(self) -> None:
        if counts := sorted(self.unwritten.items()):  # so that instances lock rows in one order
            await self._database.write(*(may(_ADD, *count) for count in counts))
            for user_id, count in counts:
                self.unwritten[user_id] -= count
                if not self.unwritten[user_id]:
                    del self.unwritten[user_id]

    async def recount(self, user_id: str) -> bool:
        """False if it has been done lately, for it reads all of the user's threads."""
        if time.monotonic() < self._recounted.get(user_id, 0):
            return False
        self._recounted[user_id] = time.monotonic() + RECOUNT_SECONDS
        if len(self._recounted) > MAX_RECOUNTED:
            self._recounted.popitem(last=False)
        await self._tidy(user_id)
        total = sum([await weigh(t.messages) async for t in all_threads(self._store, user_id)])
        await self._database.write(
            may(_SET, user_id, total - self.unwritten[user_id]), may(_ADD_FILES, user_id)
        )
        return True
