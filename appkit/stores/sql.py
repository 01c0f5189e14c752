"""The thread store's SQL, written once for SQLite and PostgreSQL."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any, Protocol, Self

import msgspec

from appkit.core.errors import ConfigError
from appkit.core.messages import Message, Thread, ThreadSummary, now
from appkit.core.store import Position
from appkit.core.text import to_json

Statement = tuple[Any, ...]  # SQL with $1, $2, ..., then the values
Rows = Sequence[Sequence[Any]]

# Entry N takes the schema from version N to N + 1. Never edit one that has been released.
MIGRATIONS = [
    [
        """CREATE TABLE threads (
            id TEXT PRIMARY KEY,
            user_id TEXT NOT NULL,
            title TEXT NOT NULL,
            created_at TEXT NOT NULL,
            updated_at TEXT NOT NULL,
            steps INTEGER NOT NULL)""",
        "CREATE INDEX threads_by_user ON threads (user_id, updated_at, id)",
        # A step is the JSON array of the messages that were written together.
        """CREATE TABLE steps (
            thread_id TEXT NOT NULL REFERENCES threads ON DELETE CASCADE,
            position INTEGER NOT NULL,
            messages TEXT NOT NULL,
            PRIMARY KEY (thread_id, position))""",
    ],
]
VERSION_TABLE = "CREATE TABLE IF NOT EXISTS schema_version (version INTEGER PRIMARY KEY)"
CURRENT_VERSION = "SELECT COALESCE(MAX(version), 0) FROM schema_version"

_SUMMARY = "id, user_id, title, created_at, updated_at"
_OWNED = "id = $1 AND user_id = $2"
_steps = msgspec.json.Decoder(list[list[Message]])


def upgrade(version: int, own: Mapping[int, Sequence[str]] | None = None) -> list[str]:
    """The statements that bring a database from `version` up to date.

    `own` has, by the version that they lead to, statements that only one engine needs.
    """
    own = own or {}
    if version > len(MIGRATIONS):
        raise ConfigError(
            f"The thread database has schema version {version}, and this appkit knows up to "
            f"{len(MIGRATIONS)}. Upgrade appkit, or point APPKIT_DATABASE_URL elsewhere."
        )
    return [
        sql
        for number, migration in enumerate(MIGRATIONS[version:], version + 1)
        for sql in (
            *migration,
            *own.get(number, ()),
            f"INSERT INTO schema_version VALUES ({number})",
        )
    ]


class Database(Protocol):
    join_steps: str  # the engine's aggregate that joins `messages` with commas, in order

    async def transact(self, *statements: Statement) -> list[Rows]:
        """Run them as one transaction, and give the rows of each.

        A write has at most five values, all text, and returns no more than `RETURNING 1`.
        """


class SqlThreadStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    def through(self, database: Database) -> Self:
        """The same store, with whatever a subclass adds, on another way into its database."""
        view = copy(self)
        view._database = database
        return view

    async def create(self, thread: Thread) -> None:
        summary = thread.id, thread.user_id, thread.title, thread.created_at, thread.updated_at
        await self._database.transact(
            ("INSERT INTO threads VALUES ($1, $2, $3, $4, $5, 1)", *summary),
            ("INSERT INTO steps VALUES ($1, 1, $2)", thread.id, to_json(thread.messages)),
        )

    async def get(self, thread_id: str, user_id: str) -> Thread | None:
        steps = "SELECT * FROM steps WHERE thread_id = $1 ORDER BY position"
        joined = f"SELECT {self._database.join_steps} FROM ({steps}) AS ordered"
        query = f"SELECT {_SUMMARY}, ({joined}) FROM threads WHERE {_OWNED}"
        [rows] = await self._database.transact((query, thread_id, user_id))
        if not rows:
            return None
        *summary, text = rows[0]
        messages = [message for step in _steps.decode(f"[{text}]") for message in step]
        return Thread(*summary, messages)  # type: ignore[call-arg]

    async def add_messages(self, thread_id: str, user_id: str, messages: Sequence[Message]) -> bool:
        touch = f"UPDATE threads SET updated_at = $3, steps = steps + 1 WHERE {_OWNED} RETURNING 1"
        insert = f"INSERT INTO steps SELECT id, steps, $3 FROM threads WHERE {_OWNED}"
        touched, _ = await self._database.transact(
            (touch, thread_id, user_id, now()), (insert, thread_id, user_id, to_json(messages))
        )
        return bool(touched)

    async def list(
        self, user_id: str, limit: int, before: Position | None = None
    ) -> Sequence[ThreadSummary]:
        below = "AND (updated_at, id) < ($3, $4)" if before else ""
        query = f"""SELECT {_SUMMARY} FROM threads WHERE user_id = $1 {below}
            ORDER BY updated_at DESC, id DESC LIMIT $2"""
        [rows] = await self._database.transact((query, user_id, limit, *(before or ())))
        return [ThreadSummary(*row) for row in rows]

    async def rename(self, thread_id: str, user_id: str, title: str) -> bool:
        update = f"UPDATE threads SET title = $3 WHERE {_OWNED} RETURNING 1"
        return any(await self._database.transact((update, thread_id, user_id, title)))

    async def delete(self, thread_id: str, user_id: str) -> bool:
        delete = f"DELETE FROM threads WHERE {_OWNED} RETURNING 1"
        return any(await self._database.transact((delete, thread_id, user_id)))
