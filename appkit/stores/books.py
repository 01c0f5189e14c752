"""The books: the approvals inbox, the audit trail, token usage and users' votes.

A run's writes to them are statements that join the run's own commits. So they cost no extra commit,
and happen exactly once.
"""

from collections.abc import AsyncIterator, Collection, Iterable, Iterator, Sequence
from itertools import starmap
from typing import Any, Literal, NamedTuple

import msgspec

from appkit.concurrency.pacing import LARGE_BYTES, give_way, rest_after
from appkit.core.events import ApprovalPending
from appkit.core.messages import Record, Usage, now, now_ms, timestamp
from appkit.core.principals import GROUP
from appkit.core.store import Position
from appkit.core.text import to_json
from appkit.stores.database import Database, Statement, may
from appkit.stores.lease import LedgerEntry

DAY_MS = 24 * 3600 * 1000
AUDIT_PER_READ, USAGE_PER_READ = 50, 2000  # rows. Others may have to wait for each read
AUDIT_PAGE_BYTES = 4 << 20
SHORT_REQUEST_BYTES = 2000  # so that a whole page of them is quick to read
_AUDIT = "audit LEFT JOIN audit_arguments USING (call_id)"
_OWN = "own:"  # followed by a user id: the decider of a request that its requester decides


class Request(msgspec.Struct):
    """A request for approval, with all that an approver is shown."""

    pending: ApprovalPending
    stream_id: str
    agent: str
    user_id: str
    email: str | None
    at: str


class Listed(NamedTuple):
    """A line of the inbox."""

    run_id: str
    approval_id: str
    request: Request | None  # None if it is long, and must be read by itself


class Audited(NamedTuple):
    """An entry of the audit that has yet to be read."""

    at: str
    id: str
    size: int  # in bytes


class Spent(Record, frozen=True, omit_defaults=False):
    day: str
    user_id: str
    agent: str
    runs: int
    input_tokens: int
    output_tokens: int


class Vote(Record, frozen=True):
    value: Literal["up", "down"] | None
    comment: str = ""


def opening(request: Request) -> list[Statement]:
    insert = """INSERT INTO approvals
        VALUES ($1, $2, $3, $4, CAST($5 AS BIGINT), CAST($6 AS INTEGER), $7)"""
    pending = request.pending
    deciders = {*map(_decider, pending.by)} or {_OWN + request.user_id}
    row = request.user_id, pending.expires_at, *_sized(request)
    return [may(insert, request.stream_id, pending.approval_id, who, *row) for who in deciders]


def closing(run_id: str, approval_id: str) -> Statement:
    return may("DELETE FROM approvals WHERE run_id = $1 AND id = $2", run_id, approval_id)


def closing_all(run_id: str) -> Statement:
    return may("DELETE FROM approvals WHERE run_id = $1", run_id)


def auditing(entry: dict[str, Any]) -> Statement:
    """Write an audit entry. A later entry with the same id replaces it."""
    upsert = """INSERT INTO audit VALUES ($1, $2, $3, CAST($4 AS INTEGER), $5)
        ON CONFLICT (id) DO UPDATE SET bytes = excluded.bytes, entry = excluded.entry"""
    return may(upsert, entry["id"], entry["at"], entry["callId"], *_sized(entry))


def auditing_arguments(call_id: str, fields: dict[str, Any]) -> Statement:
    """Write the fields that each of a call's entries is given when it is read."""
    insert = """INSERT INTO audit_arguments VALUES ($1, CAST($2 AS INTEGER), $3)
        ON CONFLICT DO NOTHING"""
    return may(insert, call_id, *_sized(fields))


def spending(entry: LedgerEntry, usage: Usage, runs: int) -> Statement:
    upsert = """INSERT INTO usage
        VALUES ($1, $2, $3, CAST($4 AS BIGINT), CAST($5 AS BIGINT), CAST($6 AS BIGINT))
        ON CONFLICT (user_id, day, agent) DO UPDATE SET runs = usage.runs + excluded.runs,
            input_tokens = usage.input_tokens + excluded.input_tokens,
            output_tokens = usage.output_tokens + excluded.output_tokens"""
    counts = runs, usage.input_tokens, usage.output_tokens
    return may(upsert, entry.user_id, now()[:10], entry.agent, *counts)


class Books:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def request(self, run_id: str, approval_id: str) -> Request | None:
        query = "SELECT request FROM approvals WHERE run_id = $1 AND id = $2 LIMIT 1"
        rows = await self._database.read(query, run_id, approval_id)
        if rows and len(rows[0][0]) > LARGE_BYTES:
            await give_way()
        return msgspec.json.decode(rows[0][0], type=Request) if rows else None

    async def is_settled(self, approval_id: str) -> bool:
        return bool(await self._database.read("SELECT 1 FROM audit WHERE id = $1", approval_id))

    async def awaits_others(self, run_id: str) -> bool:
        query = f"SELECT 1 FROM approvals WHERE run_id = $1 AND principal NOT LIKE '{_OWN}%'"
        return bool(await self._database.read(f"{query} AND expires_at > $2", run_id, now_ms()))

    async def deciders(self) -> list[str]:
        """List the users and groups that any open request names."""
        query = """SELECT DISTINCT principal FROM approvals WHERE principal < 'own'
            UNION SELECT DISTINCT principal FROM approvals WHERE principal >= 'user'"""
        return [name.removeprefix("user:") for [name] in await self._database.read(query)]

    async def inbox(
        self, user_id: str, names: Collection[str], after: str, limit: int
    ) -> list[Listed]:
        """List the requests that a user may decide, oldest first.

        A request that names its deciders is never offered to the user who made it.
        """
        page = f"""SELECT min(run_id) AS run_id, id FROM approvals
            WHERE principal IN (SELECT value FROM {self._database.dialect.each})
            AND (principal = $3 OR lower(user_id) <> lower($2)) AND id > $4 AND expires_at > $5
            GROUP BY id ORDER BY id LIMIT $6"""
        if_short = f"""SELECT request FROM approvals WHERE run_id = page.run_id AND id = page.id
            AND bytes <= {SHORT_REQUEST_BYTES} LIMIT 1"""
        query = f"SELECT run_id, id, ({if_short}) FROM ({page}) AS page ORDER BY id"
        deciders = to_json([_OWN + user_id, *map(_decider, names)])
        values = deciders, user_id, _OWN + user_id, after, now_ms(), limit
        return [
            Listed(run_id, approval_id, text and msgspec.json.decode(text, type=Request))
            for run_id, approval_id, text in await self._database.read(query, *values)
        ]

    async def audit_page(
        self, before: Position | None, limit: int
    ) -> tuple[list[Audited], Position | None]:
        """Choose a page of the audit, newest first, and say where it ends if there is more.

        It has at most `AUDIT_PAGE_BYTES`, unless it is a single entry.
        """
        below = "WHERE (at, id) < ($2, $3)" if before else ""
        query = f"""SELECT at, id, audit.bytes + COALESCE(audit_arguments.bytes, 0)
            FROM {_AUDIT} {below} ORDER BY at DESC, id DESC LIMIT $1"""
        rows = await self._database.read(query, limit + 1, *before or ())
        page = next(_groups(starmap(Audited, rows), limit, AUDIT_PAGE_BYTES), [])
        return page, (page[-1].at, page[-1].id) if len(page) < len(rows) else None

    async def audit_entries(self, page: Sequence[Audited]) -> AsyncIterator[list[msgspec.Raw]]:
        """Read a page's entries as the JSON that was stored, a few at a time."""
        query = f"""SELECT entry, arguments FROM {_AUDIT}
            WHERE id IN (SELECT value FROM {self._database.dialect.each})
            ORDER BY at DESC, id DESC"""
        for group in _groups(page, AUDIT_PER_READ, LARGE_BYTES):
            reading = self._database.read(query, to_json([each.id for each in group]))
            rows = await (rest_after(reading) if group[0].size > LARGE_BYTES else reading)
            if len(group) < len(page) or group[0].size > LARGE_BYTES:
                await give_way()
            yield [
                msgspec.Raw(f"{entry[:-1]},{more[1:]}" if more else entry) for entry, more in rows
            ]

    async def spent_today(self, user_id: str) -> int:
        query = """SELECT COALESCE(sum(input_tokens + output_tokens), 0) FROM usage
            WHERE user_id = $1 AND day = $2"""
        [[tokens]] = await self._database.read(query, user_id, now()[:10])
        return int(tokens)

    async def usage(self, user_id: str | None, days: int, limit: int) -> list[Spent]:
        """List the daily usage of one user, or of all."""
        whose = [] if user_id is None else [user_id]
        query = f"""SELECT day, user_id, agent, runs, input_tokens, output_tokens FROM usage
            WHERE day > $1 AND day <= $3 AND (day < $3 OR (user_id, agent) > ($4, $5))
            {"AND user_id = $6" * len(whose)} ORDER BY day DESC, user_id, agent LIMIT $2"""
        since = timestamp(now_ms() - days * DAY_MS)[:10]
        found: list[Spent] = []
        last: Sequence[str] = "9999-12-31", "", ""
        while True:
            wanted = min(limit - len(found), USAGE_PER_READ)
            rows = await self._database.read(query, since, wanted, *last, *whose)
            found += (Spent(*row) for row in rows)
            if len(rows) < wanted or len(found) == limit:
                return found
            last = rows[-1][:3]
            await give_way()

    async def votes(self, user_id: str, thread_id: str) -> dict[str, tuple[Vote, str | None]]:
        """Return a thread's votes by response id, each with the id of its MLflow copy, if any."""
        query = """SELECT response_id, vote, assessment_id FROM feedback
            WHERE user_id = $1 AND thread_id = $2"""
        rows = await self._database.read(query, user_id, thread_id)
        return {i: (msgspec.json.decode(vote, type=Vote), copy) for i, vote, copy in rows}

    async def vote(
        self, user_id: str, thread_id: str, response_id: str, vote: Vote, *more: Statement
    ) -> None:
        upsert = """INSERT INTO feedback VALUES ($1, $2, $3, $4, NULL)
            ON CONFLICT (user_id, thread_id, response_id) DO UPDATE SET vote = $4"""
        await self._database.write(
            may(upsert, user_id, thread_id, response_id, to_json(vote)), *more
        )

    async def copied(self, user_id: str, response_id: str, assessment_id: str | None) -> None:
        update = "UPDATE feedback SET assessment_id = $3 WHERE user_id = $1 AND response_id = $2"
        await self._database.write(may(update, user_id, response_id, assessment_id))


def _sized(value: object) -> tuple[int, str]:
    text = to_json(value)
    return len(text) if text.isascii() else len(text.encode()), text


def _groups(entries: Iterable[Audited], most: int, room: int) -> Iterator[list[Audited]]:
    """Group up to `most` entries of up to `room` bytes in all. A larger entry goes alone."""
    group: list[Audited] = []
    size = 0
    for entry in entries:
        if group and (len(group) == most or size + entry.size > room):
            yield group
            group, size = [], 0
        group.append(entry)
        size += entry.size
    if group:
        yield group


def _decider(principal: str) -> str:
    """Prefix a user's name, so that no name in a rule can be mistaken for an `_OWN` entry."""
    return principal if principal.startswith(GROUP) else f"user:{principal}"
