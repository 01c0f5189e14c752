"""Files in the app's database, in chunks, so that none is ever in memory or in one commit whole.

Invariants:
- A file is its user's alone, and can be read only once it is `whole`.
- A file that no thread holds has an `expires_at`. So whatever a crash leaves behind is swept away.
  One that is to be deleted now is "condemned": its `expires_at` is 0, and nothing can revive it.
- Its `weight` changes in the same transaction as its user's count of stored bytes.
- However many large files are on their way, the database has one of their chunks to write and one
  to read, and rests after each. It has two of the small statements that requests for files make.
  So a turn's statements wait behind no more than that, and find a free connection.
"""

import asyncio
import math
from collections import OrderedDict
from collections.abc import AsyncIterable, AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from time import monotonic

import msgspec
from msgspec.structs import replace

from appkit.concurrency.chores import Chore
from appkit.concurrency.pacing import Lane
from appkit.concurrency.shares import Shares
from appkit.core.files import CHUNK_BYTES, File, FileGone, Recipe
from appkit.core.messages import FileRef, Message, now_ms, timestamp
from appkit.core.store import ThreadStore, all_threads
from appkit.core.text import to_json
from appkit.errors import AppKitError
from appkit.logs import log
from appkit.stores import timing
from appkit.stores.database import Database, Rows, Statement, Unmet, may, must
from appkit.stores.quota import Quota, StorageFull

ROW_BYTES = 256  # what a file weighs beside its content, so that tiny ones are not free
TRANSFERS_PER_USER = 4  # at once, in each direction
SMALL_BYTES = 64 << 10  # no more than a message may have, so it need not wait behind large files
SMALL_AT_ONCE, SMALL_WAIT_SECONDS = 2, 1.0
START_GAP_SECONDS = 0.01
CHUNKS_PER_DELETE = 2
RECLAIM_SECONDS = 10  # after a deletion, so that one pass serves many
CLOCK_SKEW_SECONDS = 3600  # between this machine and a thread store of the user's
FILES_PER_SWEEP = 100
MAX_LENT_BYTES = 256 << 20

_OWNED = "id = $1 AND user_id = $2"
_INSERT = """INSERT INTO files (id, user_id, name, media_type, recipe, expires_at)
    VALUES ($1, $2, $3, $4, $5, CAST($6 AS BIGINT))"""
_GROW = """UPDATE files SET weight = weight + CAST($2 AS BIGINT), size = CAST($3 AS BIGINT),
    whole = CAST($4 AS BOOLEAN) WHERE id = $1 AND expires_at > 0"""
_CHUNK = "INSERT INTO file_chunks VALUES ($1, CAST($2 AS INTEGER), $3)"
_KEEP = f"UPDATE files SET expires_at = NULL WHERE {_OWNED} AND expires_at > 0"
_HOLD = f"""INSERT INTO thread_files SELECT user_id, $3, id FROM files
    WHERE {_OWNED} AND expires_at IS NULL ON CONFLICT DO NOTHING"""
# A thread that has a run may be on its way into the store.
_HOLDERS = """SELECT DISTINCT thread_id FROM thread_files WHERE user_id = $1
    AND thread_id NOT IN (SELECT thread_id FROM ledger WHERE user_id = $1)"""
_FELLOW_HOLDERS = f"""{_HOLDERS} AND thread_id <> $2
    AND file_id IN (SELECT file_id FROM thread_files WHERE user_id = $1 AND thread_id = $2)"""
_CONDEMN = "UPDATE files SET expires_at = 0, whole = false WHERE"
_REFUND = """UPDATE stored_bytes SET bytes = bytes - COALESCE(
    (SELECT weight FROM files WHERE id = $1), 0) WHERE user_id = $2"""


class FileStore:
    def __init__(self, database: Database, quota: Quota, outside: ThreadStore | None) -> None:
        """`outside` is the thread store, if it does not commit together with `database`."""
        self.sweeping, self.reclaiming = Chore(self._sweep), Chore(database.reclaim)
        self.uploads = Shares(TRANSFERS_PER_USER, "uploads")
        self.downloads = Shares(TRANSFERS_PER_USER, "downloads")
        self.lent = LentFiles()
        self._database, self._quota, self._outside = database, quota, outside
        self._writing, self._reading = Lane(), Lane()
        self._small = asyncio.Semaphore(SMALL_AT_ONCE)
        self._starting = asyncio.Lock()

    async def wait_to_start(self, size: int | None) -> None:
        """Large transfers start a moment apart, since each first fills its buffers in one go."""
        if size is None or size > CHUNK_BYTES:
            await self._starting.acquire()
            asyncio.get_running_loop().call_later(START_GAP_SECONDS, self._starting.release)

    async def put(
        self,
        user_id: str,
        ref: FileRef,
        data: AsyncIterable[bytes],
        limit: int,
        recipe: Recipe | None = None,
    ) -> FileRef:
        """Store a file, which expires unless a message that names it is stored in time.

        `limit` is that of all the user's bytes. The result has the file's size.
        """
        text = None if recipe is None else to_json(recipe)
        expires_at = now_ms() + round(timing.UNSENT_SECONDS * 1000)
        first = [may(_INSERT, ref.id, user_id, ref.name, ref.media_type, text, expires_at)]
        weight, size, position = ROW_BYTES + len(text or ""), 0, 0
        self.sweeping.within(timing.UNSENT_SECONDS)
        try:
            async for chunk, is_last in _in_chunks(data):
                size, weight = size + len(chunk), weight + len(chunk)
                grow = must(_GROW, ref.id, weight, None if text else size, is_last)
                add = may(_CHUNK, ref.id, position, chunk)
                await self._write_charged(user_id, weight, limit, *first, grow, add)
                first, weight, position = [], 0, position + 1
        except BaseException as error:
            if not first:
                with suppress(AppKitError):  # then it expires
                    await self.discard(user_id, ref.id)
            if isinstance(error, Unmet):  # its user was erased meanwhile
                raise FileGone(ref.name) from None
            raise
        return replace(ref, size=None if text else size)

    async def get(self, user_id: str, file_id: str) -> File | None:
        query = f"""SELECT name, media_type, size, recipe FROM files
            WHERE {_OWNED} AND whole AND (expires_at IS NULL OR expires_at > $3)"""
        for *facts, recipe in await self._select(0, query, file_id, user_id, now_ms()):
            ref = FileRef(file_id, *facts)
            content = partial(self._read, user_id, ref)
            return File(ref, content, recipe and msgspec.json.decode(recipe), is_stored=True)
        return self.lent.get(user_id, file_id)

    def open(self, user_id: str, ref: FileRef) -> File:
        """It asks the database nothing yet. If the file is gone, reading it raises `FileGone`."""
        return File(ref, partial(self._read, user_id, ref), is_stored=True)

    async def discard(self, user_id: str, file_id: str) -> bool:
        """Delete a file. False if a thread holds it, or it is gone already."""
        was_lent = self.lent.discard(user_id, file_id)
        unsent = f"{_CONDEMN} {_OWNED} AND expires_at IS NOT NULL"
        try:
            await self._write(0, must(unsent, file_id, user_id))
        except Unmet:
            return was_lent
        await self._delete(user_id, file_id)
        return True

    def releasing(self, user_id: str, thread_id: str) -> list[Statement]:
        """What condemns a deleted thread's files, except those that another thread holds too."""
        here = "FROM thread_files WHERE user_id = $1 AND thread_id = $2"
        alone = f"""{_CONDEMN} id IN (SELECT file_id {here}) AND NOT EXISTS (
            SELECT 1 FROM thread_files WHERE file_id = files.id AND thread_id <> $2)"""
        changes = (may(sql, user_id, thread_id) for sql in (alone, f"DELETE {here}"))
        return [*self._lock(user_id), *changes]

    async def delete_condemned(self, user_id: str) -> None:
        query = "SELECT id FROM files WHERE user_id = $1 AND expires_at = 0"
        for [file_id] in await self._database.read(query, user_id):
            self.sweeping.within(timing.KEEP_SECONDS)  # in case this is cut short
            await self._delete(user_id, file_id)

    async def delete_orphans(self, store: ThreadStore, user_id: str) -> None:
        """Delete the files of threads that were deleted from the store directly."""
        await self._release_missing(store, _HOLDERS, user_id)
        await self.delete_condemned(user_id)

    async def release_failed_branches(self, user_id: str, thread_id: str) -> None:
        """Take a thread's files from any branch of it that an outside store never created."""
        if self._outside is not None:
            with suppress(Exception):  # a thread that cannot be read keeps what it holds
                await self._release_missing(self._outside, _FELLOW_HOLDERS, user_id, thread_id)

    async def forget_user(self, user_id: str) -> None:
        self.lent.forget(user_id)
        await self._database.write(*self._lock(user_id), may(f"{_CONDEMN} user_id = $1", user_id))
        await self.delete_condemned(user_id)

    async def _release_missing(
        self, store: ThreadStore, holders: str, user_id: str, *values: str
    ) -> None:
        for [thread_id] in await self._database.read(holders, user_id, *values):
            if await store.get(thread_id, user_id) is None:
                await self._database.write(*self.releasing(user_id, thread_id))

    async def _write_charged(
        self, user_id: str, weight: int, limit: int, *statements: Statement
    ) -> None:
        """Write, and count `weight` against the user's `limit` in the same commit."""
        for may_recount in True, False:
            charge = self._quota.charge(user_id, weight, limit)
            try:
                return await self._write(weight, *statements, charge)
            except Unmet as unmet:
                if unmet.statement is not charge:
                    raise
            if not (may_recount and await self._quota.recount(user_id)):
                break
        raise StorageFull(limit)

    async def _write(self, size: int, *statements: Statement) -> None:
        if size <= SMALL_BYTES:
            async with self._among_few():
                await self._database.write(*statements)
        else:
            async with self._writing.turn():
                await self._database.write_large(size, *statements)

    async def _select(self, size: int, query: str, *values: object) -> Rows:
        async with self._among_few() if size <= SMALL_BYTES else self._reading.turn():
            return await self._database.read(query, *values)

    @asynccontextmanager
    async def _among_few(self) -> AsyncIterator[None]:
        """It waits only so long, or in an outage each caller would sit out all earlier timeouts."""
        async with AsyncExitStack() as place:
            with suppress(TimeoutError):
                async with asyncio.timeout(SMALL_WAIT_SECONDS):
                    await place.enter_async_context(self._small)
            yield

    async def _read(self, user_id: str, ref: FileRef) -> AsyncIterator[bytes]:
        query = f"""SELECT data, size FROM files JOIN file_chunks ON file_id = id
            WHERE {_OWNED} AND whole AND position = $3"""
        position, size = 0, 1
        while position * CHUNK_BYTES < size:
            rows = await self._select(ref.size or 0, query, ref.id, user_id, position)
            if not rows:
                raise FileGone(ref.name)
            position, size = position + 1, rows[0][1] or 0
            yield rows[0][0]

    async def _delete(self, user_id: str, file_id: str) -> None:
        """A few chunks a commit, so that nobody waits long behind it."""
        query = "SELECT COALESCE(max(position), 0) FROM file_chunks WHERE file_id = $1"
        [[last]] = await self._select(0, query, file_id)
        tail = "DELETE FROM file_chunks WHERE file_id = $1 AND position >= CAST($2 AS INTEGER)"
        size = CHUNKS_PER_DELETE * CHUNK_BYTES  # SQLite may overwrite what it deletes
        for start in range(last - CHUNKS_PER_DELETE, 0, -CHUNKS_PER_DELETE):
            await self._write(size, may(tail, file_id, start))
        with suppress(Unmet):  # another instance was quicker
            await self._write(
                size if last else 0,
                *self._lock(user_id),
                may(_REFUND, file_id, user_id),
                must("DELETE FROM files WHERE id = $1", file_id),
            )
        self.reclaiming.within(RECLAIM_SECONDS)

    async def _sweep(self) -> float | None:
        """It sleeps until the next file expires, so an idle database is asked nothing."""
        query = f"""SELECT user_id, id, expires_at FROM files WHERE expires_at IS NOT NULL
            ORDER BY expires_at LIMIT {FILES_PER_SWEEP}"""
        rows = await self._database.read(query)
        pause = 0.0 if rows else None
        for user_id, file_id, expires_at in rows:
            if (wait_ms := expires_at - now_ms()) > 0:
                return min(float(wait_ms / 1000), pause or math.inf)
            if expires_at and not await self._hold_what_was_sent(user_id, expires_at):
                pause = timing.KEEP_SECONDS
            else:
                await self.discard(user_id, file_id)
        return pause

    async def _hold_what_was_sent(self, user_id: str, expires_at: int) -> bool:
        """Hold the files that the user's recent threads name. False if those cannot be read.

        An outside store takes a message before we hold its files, and a crash may come in between.
        """
        if self._outside is None:
            return True
        since = timestamp(expires_at - round((timing.UNSENT_SECONDS + CLOCK_SKEW_SECONDS) * 1000))
        try:
            async for thread in all_threads(self._outside, user_id):
                if thread.updated_at < since:
                    break
                if statements := linking(user_id, thread.id, thread.messages):
                    await self._database.write(*statements)
        except Exception as error:
            log.warning("a file is kept until its user's threads can be read", exc_info=error)
            return False
        return True

    def _lock(self, user_id: str) -> list[Statement]:
        lock = self._database.dialect.lock_user
        return [may(lock, user_id)] if lock else []


def linking(user_id: str, thread_id: str, messages: Sequence[Message]) -> list[Statement]:
    """What makes a thread hold the files of these messages. It goes in the messages' own commit."""
    statements: list[Statement] = []
    for message in messages:
        for file in message.files:
            statements += may(_KEEP, file.id, user_id), may(_HOLD, file.id, user_id, thread_id)
    return statements


def sharing(user_id: str, thread_id: str, messages: Sequence[Message]) -> list[Statement]:
    """What makes a thread hold those files of these messages that another thread holds.

    It goes before an outside store takes the messages. If it came after, and a crash in between,
    the files would be deleted with the other thread.
    """
    return [may(_HOLD, file.id, user_id, thread_id) for m in messages for file in m.files]


class LentFiles:
    """Files that tools made in runs that store nothing, kept in memory so they can be fetched."""

    def __init__(self) -> None:
        self._files: OrderedDict[tuple[str, str], tuple[File, float]] = OrderedDict()
        self._weights: dict[str, int] = {}  # by user
        self.sweeping = Chore(self._sweep)

    def add(self, user_id: str, file: File) -> None:
        self._files[user_id, file.id] = file, monotonic() + timing.LENT_SECONDS
        self._weights[user_id] = self._weights.get(user_id, 0) + _weight(file)
        self.sweeping.within(timing.LENT_SECONDS)
        while sum(self._weights.values()) > MAX_LENT_BYTES:  # whoever has most gives way
            heaviest = max(self._weights, key=self._weights.__getitem__)
            self._drop(next(key for key in self._files if key[0] == heaviest))

    def get(self, user_id: str, file_id: str) -> File | None:
        return found[0] if (found := self._files.get((user_id, file_id))) else None

    def discard(self, user_id: str, file_id: str) -> bool:
        if is_here := (user_id, file_id) in self._files:
            self._drop((user_id, file_id))
        return is_here

    def forget(self, user_id: str) -> None:
        for key in [key for key in self._files if key[0] == user_id]:
            self._drop(key)

    def _drop(self, key: tuple[str, str]) -> None:
        self._weights[key[0]] -= _weight(self._files.pop(key)[0])
        if not self._weights[key[0]]:
            del self._weights[key[0]]

    async def _sweep(self) -> float | None:
        while self._files:
            key, (_, until) = next(iter(self._files.items()))
            if until > monotonic():
                return until - monotonic()
            self._drop(key)
        return None


def _weight(file: File) -> int:
    return 4 * ROW_BYTES + (file.size or len(to_json(file.recipe)))


async def _in_chunks(data: AsyncIterable[bytes]) -> AsyncIterator[tuple[bytes, bool]]:
    """Pieces of `CHUNK_BYTES`, each with whether it is the last. There is always one."""
    pending = bytearray()
    async for piece in data:
        pending += piece
        while len(pending) > CHUNK_BYTES:
            chunk = bytes(memoryview(pending)[:CHUNK_BYTES])
            del pending[:CHUNK_BYTES]
            yield chunk, False
    yield bytes(pending), True
