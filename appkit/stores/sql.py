"""The thread store's SQL, written once for SQLite and PostgreSQL.

Each write adds one row of messages, as JSON, and rows never change. The table is named `steps`,
which has nothing to do with `runtime/steps.py`. Asides go in a table of their own, `asides`.

A row takes one position in its thread, and more if it is large. So a page of positions is never
much work, and a long thread is read and deleted a page at a time.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import cache
from itertools import groupby
from operator import attrgetter
from typing import Any, NamedTuple

import msgspec

from appkit.concurrency.pacing import LARGE_BYTES, give_way, rest_after
from appkit.core.messages import Message, Thread, ThreadSummary, now
from appkit.core.notes import Note
from appkit.core.recent import Recent
from appkit.core.store import Position
from appkit.core.text import to_json
from appkit.errors import Unavailable
from appkit.stores.database import Database, Dialect, Statement, Unmet, may, must

POSITION_CHARS = 2000
PAGE_POSITIONS = 256
MIN_CACHED_CHARS = 20_000  # a shorter thread is decoded in under 0.1 ms
MAX_CACHED_CHARS = 24 << 20
CACHE_SECONDS = 900

_SUMMARY = "id, user_id, title, created_at, updated_at"
_OWNED = "id = $1 AND user_id = $2"
_TOUCH = f"UPDATE threads SET updated_at = $3, steps = steps + CAST($4 AS INTEGER) WHERE {_OWNED}"
_ROW = "SELECT id, steps - CAST($2 AS INTEGER), $3 FROM threads WHERE id = $1"
_INSERT = {False: f"INSERT INTO steps {_ROW}", True: f"INSERT INTO asides {_ROW}"}
_NOBODY = "''"  # the owner of a thread that is being deleted
_DISOWNED = f"id = $1 AND user_id = {_NOBODY}"
_DELETE_SHORT = f"DELETE FROM threads WHERE {_DISOWNED} AND steps <= {PAGE_POSITIONS}"
_PAST_THE_END = f"thread_id = $1 AND position > (SELECT steps FROM threads WHERE {_DISOWNED})"
_DELETE_LAST_PAGE = (
    _DELETE_SHORT,
    f"UPDATE threads SET steps = steps - {PAGE_POSITIONS} WHERE {_DISOWNED}",
    *(f"DELETE FROM {table} WHERE {_PAST_THE_END}" for table in ("steps", "asides")),
)
_is_aside = attrgetter("is_aside")
_rows = msgspec.json.Decoder(list[list[Message]])


class _Read(NamedTuple):
    """The part of a thread that has been read so far."""

    created_at: str
    upto: int  # the last position that was read
    messages: list[Message]
    chars: int


class JoinedWrite(msgspec.Struct):
    """The ledger's statements, which join the next write to a thread in its transaction.

    They travel in a context variable, so that they pass through the methods of a subclass.
    """

    database: Database
    thread_id: str
    statements: Sequence[Statement]
    chars: int = 0  # that they add beside the messages and their events
    landed: bool = False


joining: ContextVar[JoinedWrite | None] = ContextVar("joining", default=None)


class SqlThreadStore:
    def __init__(self, database: Database) -> None:
        self._database = database
        self._large_write = asyncio.Lock()
        self._removing: set[str] = set()
        self._recent = Recent[_Read](MAX_CACHED_CHARS, CACHE_SECONDS)

    async def create(self, thread: Thread) -> None:
        rows, positions, chars = _rows_of(thread.id, thread.messages)
        summary = thread.id, thread.user_id, thread.title, thread.created_at, thread.updated_at
        insert = "INSERT INTO threads VALUES ($1, $2, $3, $4, $5, CAST($6 AS INTEGER))"
        await self._change(thread.id, may(insert, *summary, positions), rows, chars)

    async def get(self, thread_id: str, user_id: str) -> Thread | None:
        """Read a thread, in pages if it is long. Rows that are in the cache are not read again."""
        known = self._recent.get(thread_id) or _Read("", 0, [], 0)
        while True:
            page = thread_id, user_id, known.created_at, known.upto
            if not (rows := await self._database.read(_page(self._database.dialect), *page)):
                return None
            *summary, total, text = rows[0]
            if summary[3] != known.created_at:  # not the thread that had this id before
                known = _Read(summary[3], 0, [], 0)
            chars, upto = len(text or ""), min(known.upto + PAGE_POSITIONS, total)
            if chars > LARGE_BYTES:
                await give_way()
            read = [*known.messages, *_messages(f"[{text}]")] if text else known.messages
            known = _Read(known.created_at, upto, read, known.chars + chars)
            if upto == total:
                if known.chars >= MIN_CACHED_CHARS:
                    self._recent.keep(thread_id, known, known.chars)
                return Thread(*summary, [*read])  # type: ignore[call-arg]

    async def add_messages(self, thread_id: str, user_id: str, messages: Sequence[Message]) -> bool:
        rows, positions, chars = _rows_of(thread_id, messages)
        touch = must(_TOUCH, thread_id, user_id, now(), positions)
        return await self._change(thread_id, touch, rows, chars)

    async def list(
        self, user_id: str, limit: int, before: Position | None = None
    ) -> Sequence[ThreadSummary]:
        below = "AND (updated_at, id) < ($3, $4)" if before else ""
        query = f"""SELECT {_SUMMARY} FROM threads WHERE user_id = $1 {below}
            ORDER BY updated_at DESC, id DESC LIMIT $2"""
        rows = await self._database.read(query, user_id, limit, *(before or ()))
        return [ThreadSummary(*row) for row in rows]

    async def rename(self, thread_id: str, user_id: str, title: str) -> bool:
        update = f"UPDATE threads SET title = $3 WHERE {_OWNED}"
        return await self._change(None, must(update, thread_id, user_id, title))

    async def delete(self, thread_id: str, user_id: str) -> bool:
        """One commit takes the thread from its user, and any further ones remove its rows."""
        self._recent.forget(thread_id)
        disown = must(f"UPDATE threads SET user_id = {_NOBODY} WHERE {_OWNED}", thread_id, user_id)
        if found := await self._change(thread_id, disown, [may(_DELETE_SHORT, thread_id)]):
            await asyncio.shield(self._finish_deleting())
        return found

    async def _finish_deleting(self) -> None:
        """Remove all threads that are nobody's. What an outage or a crash leaves goes next time."""
        query = f"SELECT id FROM threads WHERE user_id = {_NOBODY}"
        with suppress(Unavailable):
            for [thread_id] in await self._database.read(query):
                if thread_id not in self._removing:
                    await self._remove(thread_id)

    async def _remove(self, thread_id: str) -> None:
        page = [may(sql, thread_id) for sql in _DELETE_LAST_PAGE]
        self._removing.add(thread_id)
        try:
            while await self._database.read(f"SELECT 1 FROM threads WHERE {_DISOWNED}", thread_id):
                await self._write_large(POSITION_CHARS * PAGE_POSITIONS, page)
        finally:
            self._removing.remove(thread_id)

    async def _change(
        self,
        thread_id: str | None,
        change: Statement,
        rows: Sequence[Statement] = (),
        chars: int = 0,
    ) -> bool:
        """Run `change` and `rows`, which add `chars` characters. Return whether the thread exists.

        The ledger's statements for `thread_id`, if it has any, join the transaction.
        """
        joined = joining.get()
        if joined and (joined.database, joined.thread_id) == (self._database, thread_id):
            statements = *(() if joined.landed else joined.statements), change, *rows
            chars += joined.chars
        else:
            joined, statements = None, (change, *rows)
        try:
            if chars > LARGE_BYTES:
                await self._write_large(chars, statements)
            else:
                await self._database.write(*statements)
        except Unmet as unmet:
            if unmet.statement is not change:
                raise
            return False
        if joined:
            joined.landed = True
        return True

    async def _write_large(self, chars: int, statements: Sequence[Statement]) -> None:
        async with self._large_write:  # one at a time, so other commits fit in between
            await write_in_turn(self._database, chars, statements)


async def write_in_turn(database: Database, chars: int, statements: Sequence[Statement]) -> None:
    """Make a large commit, with room for others before and after it."""
    await give_way()
    await rest_after(database.write_large(chars, *statements))


def database_of(store: object) -> Database | None:
    return store._database if isinstance(store, SqlThreadStore) else None


@cache
def _page(dialect: Dialect) -> str:
    """SQL for a thread and a page of its rows.

    That starts after position $4 if the thread was created at $3, or else at its first row.
    """
    start = "CASE WHEN created_at = $3 THEN CAST($4 AS INTEGER) ELSE 0 END"
    wanted = f"thread_id = $1 AND position > {start} AND position <= {start} + {PAGE_POSITIONS}"
    rows = f"""SELECT position, messages FROM steps WHERE {wanted}
        UNION ALL SELECT position, messages FROM asides WHERE {wanted} ORDER BY position"""
    joined = f"SELECT {dialect.join_steps} FROM ({rows}) AS ordered"
    return f"SELECT {_SUMMARY}, steps, ({joined}) FROM threads WHERE {_OWNED}"


def _rows_of(thread_id: str, messages: Sequence[Message]) -> tuple[list[Statement], int, int]:
    """Make a row for each stretch of asides or of other messages, and give their size."""
    stretches = [(aside, to_json([*group])) for aside, group in groupby(messages, _is_aside)]
    rows, positions, chars = [], 0, 0
    for aside, text in reversed(stretches or [(False, "[]")]):
        positions, chars = positions + 1 + len(text) // POSITION_CHARS, chars + len(text)
        rows.append(may(_INSERT[aside], thread_id, positions - 1, text))  # counted from the end
    return rows, positions, chars


def _messages(text: str) -> list[Message]:
    try:
        return [message for row in _rows.decode(text) for message in row]
    except msgspec.ValidationError:  # a newer version may have written notes that we do not know
        fields = (message for row in msgspec.json.decode(text) for message in row)
        return [msgspec.convert(m | {"note": _known(m.get("note"))}, Message) for m in fields]


def _known(note: Any) -> object:
    try:
        msgspec.convert(note, Note)
    except msgspec.ValidationError:
        return None
    return note
