"""The routes of the books (the approvals inbox, usage, the audit and feedback), and of erasure."""

from collections.abc import AsyncIterator, Sequence
from typing import Literal

from aiohttp import web
from msgspec import Struct

from appkit.core.messages import thread_of
from appkit.errors import Forbidden, InvalidField, NotFound
from appkit.runtime.failures import store_call
from appkit.runtime.hooking import screened
from appkit.runtime.housekeeping import erase_user
from appkit.runtime.jobs import run_context
from appkit.stores.books import USAGE_PER_READ, Request, Vote
from appkit.web.bodies import Id, Remark, read_body
from appkit.web.chat_wire import approval_fields
from appkit.web.context import cursor_to, number_in, page_of, path_id, runs_of, supervisor_of
from appkit.web.identity import get_caller
from appkit.web.protocols.responses.stored import up_to_response
from appkit.web.replies import json_reply, list_reply
from appkit.web.threads import sending

routes = web.RouteTableDef()

MAX_INBOX_PAGE = 100  # a request's arguments can be large
MAX_USAGE_DAYS, MAX_USAGE_ROWS = 3660, 50_000


class _FeedbackBody(Struct, rename="camel"):
    response_id: Id
    value: Literal["up", "down"] | None
    comment: Remark | None = None


@routes.get("/api/agents/approvals")
async def inbox(request: web.Request) -> web.StreamResponse:
    caller, supervisor = get_caller(request), supervisor_of(request)
    books, people = supervisor.ledger.books, supervisor.services.people
    assert people
    limit, after = page_of(request.query, MAX_INBOX_PAGE)
    names, trouble = people.names(caller), {}
    try:
        names |= await people.among(caller, await store_call(books.deciders()))
    except Forbidden as error:  # still show the requests that name this user
        trouble = {"incomplete": str(error)}
    found = await store_call(
        books.inbox(caller.user_id, names, after[1] if after else "", limit + 1)
    )
    cursor = cursor_to(("", found[limit - 1].approval_id)) if len(found) > limit else None

    async def one_by_one() -> AsyncIterator[Sequence[object]]:
        for run_id, approval_id, short in found[:limit]:
            if asked := short or await store_call(books.request(run_id, approval_id)):
                yield [_shown(asked)]

    async with sending(request):
        return await list_reply(request, "approvals", one_by_one(), nextCursor=cursor, **trouble)


@routes.get("/api/agents/usage")
async def usage(request: web.Request) -> web.StreamResponse:
    days, user_id = number_in(request.query, "days", 90, MAX_USAGE_DAYS), None
    try:
        await _require_admin(request)
    except Forbidden:
        user_id = get_caller(request).user_id
    books = supervisor_of(request).ledger.books
    async with sending(request):
        rows = await store_call(books.usage(user_id, days, MAX_USAGE_ROWS + 1))
        if len(rows) > MAX_USAGE_ROWS:
            problem = f"these days have over {MAX_USAGE_ROWS} rows. Ask for fewer"
            raise InvalidField("days", problem)
        return await list_reply(request, "usage", _batches(rows, USAGE_PER_READ))


@routes.get("/api/agents/audit")
async def audit(request: web.Request) -> web.StreamResponse:
    await _require_admin(request)
    limit, before = page_of(request.query)
    books = supervisor_of(request).ledger.books
    async with sending(request):
        page, end = await store_call(books.audit_page(before, limit))
        cursor = cursor_to(end) if end else None
        return await list_reply(request, "entries", books.audit_entries(page), nextCursor=cursor)


@routes.delete("/api/agents/users/{id}")
async def erase(request: web.Request) -> web.Response:
    await _require_admin(request)
    user_id, books = path_id(request), supervisor_of(request).ledger.books
    threads = await erase_user(runs_of(request), user_id)
    # Usage outlasts an erasure, so only a mistaken id, such as an e-mail address, has none.
    spent = await store_call(books.usage(user_id, MAX_USAGE_DAYS, 1))
    if not (threads or spent):
        raise NotFound(f"No threads or runs have the user id '{user_id}'. GET usage lists the ids.")
    return json_reply({"deleted": True, "threads": threads})


@routes.post("/api/agents/feedback")
async def feedback(request: web.Request) -> web.Response:
    caller, body = get_caller(request), await read_body(request, _FeedbackBody)
    _, messages = await up_to_response(request, body.response_id)
    outcome, services = messages[-1].outcome, supervisor_of(request).services
    assert outcome
    if comment := (body.value and body.comment) or "":
        agent = supervisor_of(request).registry.agents.get(outcome.agent)
        hooks = [*services.hooks, *(agent.definition.hooks if agent else ())]
        ctx = run_context(services, caller, outcome.agent, thread_of(outcome.id), {})
        comment = await screened(hooks, ctx, comment, services.limits.tool_call_timeout_ms / 1000)
    await store_call(
        runs_of(request).feedback.give(caller.user_id, outcome, Vote(body.value, comment))
    )
    return json_reply({"responseId": outcome.id, "value": body.value})


async def _require_admin(request: web.Request) -> None:
    services = supervisor_of(request).services
    if not (
        services.people and await services.people.is_among(get_caller(request), services.admins)
    ):
        raise Forbidden("This is for the admins that Agents(admins=[...]) names.")


async def _batches(items: Sequence[object], size: int) -> AsyncIterator[Sequence[object]]:
    for start in range(0, len(items), size):
        yield items[start : start + size]


def _shown(request: Request) -> dict[str, object]:
    who = {"requested_by": request.user_id, "requested_by_email": request.email}
    asked = approval_fields(request.pending, request.stream_id)
    return {**asked, "agent": request.agent, **who, "requested_at": request.at}
