"""A table that is fetched as it is downloaded.

Its length is not known in advance. So if it fails after the first byte, the connection is broken
off, and no client takes what it has for the whole file.
"""

import asyncio
import socket
import struct
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from itertools import chain
from weakref import WeakKeyDictionary

from aiohttp import web

from appkit.concurrency.blocking import in_thread
from appkit.core.caller import Caller
from appkit.core.files import Recipe
from appkit.core.hooks import screen_rows
from appkit.core.results import spreadsheet
from appkit.core.results.spreadsheet import Batches, TooManyRows
from appkit.errors import (
    AppKitError,
    Forbidden,
    ToolError,
    TooMany,
    Unavailable,
    WorkspaceError,
)
from appkit.logs import log
from appkit.runtime.admission import check_access
from appkit.web.context import supervisor_of

MAX_PER_USER = 2
MAX_AT_ONCE = 16
MAX_SECONDS = 900
MAX_QUICK_CHARS = 200_000  # of a batch that becomes CSV on the event loop

_under_way: WeakKeyDictionary[object, Counter[str]] = WeakKeyDictionary()  # by app and user


async def send_export(
    request: web.Request, caller: Caller, recipe: Recipe, headers: Mapping[str, str]
) -> web.StreamResponse:
    batches, response = await _source(request, caller, recipe), web.StreamResponse(headers=headers)
    with _place(request, caller.user_id):
        try:
            async with asyncio.timeout(MAX_SECONDS), aclosing(batches):
                await _send(request, response, batches)
        except (AppKitError, OSError) as error:  # a timeout is an `OSError`
            if not response.prepared:
                raise _refusal(error, caller) from None
            log.warning("a download was broken off", why=str(error) or type(error).__name__)
            break_off(request)
    return response


def break_off(request: web.Request) -> None:
    """Reset the connection. To a proxy that speaks HTTP/1.0, an orderly close ends a whole file."""
    if (transport := request.transport) and (connection := transport.get_extra_info("socket")):
        with suppress(OSError):  # the client has left already
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        transport.abort()


async def _source(request: web.Request, caller: Caller, recipe: Recipe) -> Batches:
    """A download runs the tool's query again, so today's rules for that tool must allow it."""
    supervisor = supervisor_of(request)
    if top := supervisor.registry.agents.get(recipe["agent"]):
        principals = await check_access(top, caller, supervisor.services)
        for agent in (a for a in top.family(principals) if a.id == recipe["caller"]):
            tool = agent.tools.get(recipe["tool"])
            hooks = *supervisor.services.hooks, *top.definition.hooks, *agent.definition.hooks
            if tool and tool.export and not (tool.gated or screen_rows(hooks)):
                return tool.export(recipe, caller)
    raise Forbidden(f"The rules for {recipe['tool']} no longer let you download this table.")


@contextmanager
def _place(request: web.Request, user_id: str) -> Iterator[None]:
    counts = _under_way.setdefault(supervisor_of(request), Counter())
    if counts[user_id] >= MAX_PER_USER:
        raise TooMany(f"You have {MAX_PER_USER} tables downloading. Wait for one of them to end.")
    # The last places are for users who have none yet.
    if counts.total() >= (MAX_AT_ONCE // 2 if counts[user_id] else MAX_AT_ONCE):
        raise Unavailable("Too many tables are being downloaded. Try again in a moment.")
    counts[user_id] += 1
    try:
        yield
    finally:
        counts -= Counter([user_id])


async def _send(request: web.Request, response: web.StreamResponse, batches: Batches) -> None:
    [names] = await anext(batches)
    await response.prepare(request)
    await response.write(spreadsheet.heading(names))
    rows = 0
    async for batch in batches:
        rows += len(batch)
        if rows > spreadsheet.MAX_ROWS or request.writer.output_size > spreadsheet.MAX_BYTES:
            raise TooManyRows
        is_quick = sum(map(len, filter(None, chain.from_iterable(batch)))) <= MAX_QUICK_CHARS
        lines = spreadsheet.lines(batch) if is_quick else await in_thread(spreadsheet.lines, batch)
        await response.write(lines)
        await asyncio.sleep(0)  # or a fast source and a fast client would keep the event loop


def _refusal(error: Exception, caller: Caller) -> Exception:
    text = caller.without_token(str(error))
    if isinstance(error, WorkspaceError) and error.status in (401, 403):
        return Forbidden(text)
    if isinstance(error, ToolError):
        return web.HTTPBadGateway(text=f"The table could not be fetched. {text}")
    if isinstance(error, TimeoutError):
        return web.HTTPGatewayTimeout(text=f"The query took more than {MAX_SECONDS} s.")
    return error
