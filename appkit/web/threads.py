"""The thread routes."""

import asyncio
import re
import unicodedata
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from aiohttp import web
from msgspec import Struct

from appkit.concurrency.pacing import give_way, off_loop_if_long
from appkit.concurrency.shares import Shares
from appkit.core import history
from appkit.core.messages import MAX_TITLE_CHARS, Message, Thread, ThreadSummary, as_title
from appkit.core.notes import Delegated, Opened
from appkit.core.store import Position, position_of
from appkit.errors import InvalidField, NotFound
from appkit.runtime import housekeeping
from appkit.runtime.failures import store_call
from appkit.stores.lease import LedgerEntry
from appkit.web.bodies import check_text, read_body
from appkit.web.context import (
    DEFAULT_PAGE,
    MAX_PAGE,
    cursor_to,
    page_of,
    path_id,
    runs_of,
    store_of,
)
from appkit.web.identity import get_caller
from appkit.web.replies import json_reply

routes = web.RouteTableDef()

MAX_SENDING = 4  # of one user
SEND_SECONDS = 600
MAX_SEARCHED = 10_000  # titles, by one request
PIECE_BYTES = 256 << 10
SENDING = web.AppKey("sending", Shares)
LISTING = web.AppKey("listing", Shares)
NOT_FOUND = "Thread not found"

_ACCENTS = re.compile("[\u0300-\u036f]")

Added = dict[str, dict[str, Any]]  # fields that a message gains on the wire, by its id


class _RenameBody(Struct, rename="camel"):
    title: str

    def __post_init__(self) -> None:
        check_text("title", self.title, MAX_TITLE_CHARS)
        self.title = as_title(self.title)
        check_text("title", self.title)


@routes.get("/api/agents/threads", allow_head=False)
async def list_threads(request: web.Request) -> web.StreamResponse:
    user_id = get_caller(request).user_id
    (limit, before), view = page_of(request.query), request.query.get("view", "full")
    if view not in ("summary", "full"):
        raise InvalidField("view", "view must be summary or full")
    if len(query := request.query.get("q", "")) > MAX_TITLE_CHARS:
        raise InvalidField("q", f"q exceeds the {MAX_TITLE_CHARS}-character limit")
    page, end = await _find(request, _folded(query).split(), limit, before)
    active, cursor = await runs_of(request).active(user_id), end and cursor_to(end)
    if view == "summary":
        if len(page) > DEFAULT_PAGE:
            await give_way()
        return json_reply({"threads": [_shown(t, active) for t in page], "nextCursor": cursor})

    # One thread at a time, because a page of whole threads can be of any size.
    async with sending(request):
        response, comma = await _begin_json(request), b""
        await response.write(b'{"nextCursor":%b,"threads":[' % msgspec.json.encode(cursor))
        for summary in page:
            if thread := await runs_of(request).thread(summary.id, user_id):
                votes = await _votes(request, thread)
                await _write_thread(response, comma, _shown(thread, active), votes)
                comma = b","
        await response.write_eof(b"]}")
    return response


@routes.get("/api/agents/threads/{id}")
async def get_thread(request: web.Request) -> web.StreamResponse:
    user_id, runs = get_caller(request).user_id, runs_of(request)
    if (steps := request.query.get("steps")) not in (None, "all"):
        raise InvalidField("steps", "steps must be all, or be left out")
    async with sending(request):
        # In this order, a run that ends in between is either named or already in the messages.
        active = await runs.active(user_id)
        if (thread := await runs.thread(path_id(request), user_id)) is None:
            raise NotFound(NOT_FOUND)
        shown, added = _shown(thread, active, steps == "all"), await _votes(request, thread)
        if steps:
            added |= _openings(thread)
        if start := request.query.get("from"):
            shown["messages"] = _from(start, shown["messages"])
        response = await _begin_json(request)
        if request.method != "HEAD":
            await _write_thread(response, b"", shown, added)
        await response.write_eof()
    return response


@routes.patch("/api/agents/threads/{id}")
async def rename_thread(request: web.Request) -> web.StreamResponse:
    caller, body = get_caller(request), await read_body(request, _RenameBody)
    await store_call(store_of(request).rename(path_id(request), caller.user_id, body.title))
    return await get_thread(request)


@routes.delete("/api/agents/threads/{id}")
async def delete_thread(request: web.Request) -> web.Response:
    if not await housekeeping.delete_thread(
        runs_of(request), path_id(request), get_caller(request).user_id
    ):
        raise NotFound(NOT_FOUND)
    return json_reply({"deleted": True})


@asynccontextmanager
async def sending(request: web.Request) -> AsyncIterator[None]:
    """For a reply that keeps a thread in memory until its client has taken it."""
    async with request.app[SENDING].turn(get_caller(request).user_id):
        async with asyncio.timeout(SEND_SECONDS):
            yield


async def _find(
    request: web.Request, words: Sequence[str], limit: int, before: Position | None
) -> tuple[Sequence[ThreadSummary], Position | None]:
    """Threads whose titles have all of `words`, and where to go on from. Any store can do this."""
    found: list[ThreadSummary] = []
    user_id, store = get_caller(request).user_id, store_of(request)
    step = (MAX_PAGE if words else limit) + 1
    for _ in range(0, MAX_SEARCHED, step):
        async with request.app[LISTING].turn(user_id):
            listed = await store_call(store.list(user_id, step, before))
            chars = sum(len(thread.title) for thread in listed) if words else 0
            found += await off_loop_if_long(chars, _matching, listed, words)
        if len(found) > limit:
            return found[:limit], position_of(found[limit - 1])
        if len(listed) < step:
            return found, None
        before = position_of(listed[-1])
        await asyncio.sleep(0)  # a store in memory lets nobody else have a turn
    return found, before


def _matching(threads: Sequence[ThreadSummary], words: Sequence[str]) -> list[ThreadSummary]:
    return [t for t in threads if not words or all(map(_folded(t.title).__contains__, words))]


def _folded(text: str) -> str:
    """Without case and accents."""
    return _ACCENTS.sub("", unicodedata.normalize("NFKD", text.casefold()))


def _from(message_id: str, messages: list[Message]) -> list[Message]:
    """All of them, if none has that id."""
    return messages[next((i for i, m in enumerate(messages) if m.id == message_id), 0) :]


async def _votes(request: web.Request, thread: Thread) -> Added:
    found = await store_call(
        runs_of(request).supervisor.ledger.books.votes(thread.user_id, thread.id)
    )
    votes = {response_id: vote for response_id, (vote, _) in found.items() if vote.value}
    answers = ((m.id, m.outcome.id) for m in thread.messages if m.outcome) if votes else ()
    return {message: {"feedback": votes[run]} for message, run in answers if run in votes}


def _openings(thread: Thread) -> Added:
    """Which agent each question was put to, and which run it started."""
    added: Added = {}
    for message in thread.messages:
        if isinstance(note := message.note, Opened):
            added[message.id] = {"agent": note.agent, "streamId": note.stream_id}
        elif isinstance(note, Delegated):
            added[message.id] = {"agent": note.agent}
    return added


async def _begin_json(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    await response.prepare(request)
    return response


async def _write_thread(
    response: web.StreamResponse, lead: bytes, shown: dict[str, Any], added: Added
) -> None:
    """In pieces, between which other requests have their turn."""
    messages = shown.pop("messages")
    piece = bytearray(b'%b%b,"messages":[' % (lead, msgspec.json.encode(shown)[:-1]))
    for number, message in enumerate(messages):
        if fields := added.get(message.id):
            message = msgspec.to_builtins(message) | fields
        piece += b"," * bool(number) + msgspec.json.encode(message)
        if len(piece) > PIECE_BYTES:
            await response.write(piece)
            await give_way()
            piece = bytearray()
    await response.write(piece + b"]}")


def _shown(
    thread: ThreadSummary, active: Mapping[str, LedgerEntry], all_steps: bool = False
) -> dict[str, Any]:
    shown = dict(zip(thread.__struct_encode_fields__, msgspec.structs.astuple(thread), strict=True))
    if isinstance(thread, Thread):
        shown["messages"] = (history.with_sub_agents if all_steps else history.spoken)(
            thread.messages
        )
        shown["agent"] = history.last_agent(thread.messages)
    if run := active.get(thread.id):
        state = "waiting" if run.state == "waiting" else "running"
        shown |= {"recovered": True} if run.deaths else {}
        return shown | {"activeStreamId": run.id, "state": state, "agent": run.agent}
    return shown | {"activeStreamId": None, "state": "idle"}
