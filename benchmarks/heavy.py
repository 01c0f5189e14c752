"""What one user can do that might hurt the rest. Each case checks the answer that this user gets.

A case takes a scale, by which it multiplies its size or its number.
"""

import asyncio
import gzip
import json
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

from appkit.client import ApiError, Chat, Client, ToolUse
from benchmarks.model import Script
from benchmarks.process import BenchmarkError

HEAVY = {"X-Forwarded-User": "heavy"}
QUESTION = {"content": Script(tokens=5).message}
LONG_TEXTS = [{"content": "word " * 12_500}] * 15  # nearly all that one request may hold
SHORT_TEXTS = [{"content": "a"}] * 99
QUERY = "lakebase__query"


@dataclass
class Heavy:
    url: str
    session: aiohttp.ClientSession

    async def start(
        self, tool: str, arguments: str, user: str = "heavy", thread: str | None = None, **more: Any
    ) -> Chat:
        script = Script(
            tokens=5, tool=tool, arguments=arguments, may_fail=True, **{"calls": 1} | more
        )
        return await Client(self.url).as_user(user).chat(script.message, thread_id=thread)

    async def call(self, tool: str, arguments: str, **more: Any) -> list[ToolUse]:
        chat = await (await self.start(tool, arguments, **more)).finish()
        expect(chat.error or chat.status, "completed")
        return chat.tool_calls

    async def send(self, method: str, path: str, **options: Any) -> tuple[int, bytes]:
        headers = HEAVY | options.pop("headers", {})
        async with self.session.request(method, path, headers=headers, **options) as response:
            return response.status, await response.read()

    async def respond(self, items: list[Any], after: str | None = None) -> tuple[int, Any]:
        body = {"input": [*items, QUESTION], "previous_response_id": after}
        status, reply = await self.send("POST", "/responses", json=body)
        return status, json.loads(reply)

    async def long_thread(self, items: list[Any], turns: int) -> list[dict[str, Any]]:
        """Its responses."""
        replies: list[dict[str, Any]] = []
        for _ in range(turns):
            status, reply = await self.respond(items, replies[-1]["id"] if replies else None)
            expect(status, 200)
            replies.append(reply)
        return replies

    async def raw(self, head: bytes) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_connection("127.0.0.1", URL(self.url).port)
        writer.write(head)
        return reader, writer


Run = Callable[[Heavy, int], Awaitable[None]]


@dataclass
class Case:
    run: Run
    env: dict[str, str]  # for the server


CASES: dict[str, Case] = {}


def case(**env: str) -> Callable[[Run], Case]:
    return lambda run: CASES.setdefault(run.__name__, Case(run, env))


def expect(found: object, *right: object) -> None:
    if found not in right:
        raise BenchmarkError(f"The heavy user got {str(found)[:500]}, and not one of {right}.")


def expect_output(calls: list[ToolUse], part: str) -> None:
    if not calls or any(part not in (call.output or "") for call in calls):
        outputs = {str(call.output)[-200:] for call in calls}
        raise BenchmarkError(f"The heavy user's tools gave {outputs}, and not {part!r}.")


def sql(text: str) -> str:
    return json.dumps({"text": text}, ensure_ascii=False)


@case()
async def nobody(heavy: Heavy, scale: int) -> None:
    """No heavy user at all. A long wait here is the machine's, most likely its disk's."""
    await asyncio.sleep(3 * scale)


# Requests


@case()
async def content_parts(heavy: Heavy, scale: int) -> None:
    status, _ = await heavy.respond([{"content": [{"text": "é" * 10}] * 100}] * 99 * scale)
    expect(status, 200 if scale == 1 else 400)


@case()
async def slow_markdown(heavy: Heavy, scale: int) -> None:
    body = {"texts": ["[a](" * 18_000, "*a **b " * 10_000]}
    sent = (heavy.send("POST", "/api/agents/markdown", json=body) for _ in range(scale))
    expect({status for status, _ in await asyncio.gather(*sent)}, {200})


@case()
async def gzip_body(heavy: Heavy, scale: int) -> None:
    """500 MB, once it is unpacked."""
    body = gzip.compress(b" " * 10_000_000) * 50 * scale
    headers = {"Content-Type": "application/json", "Content-Encoding": "gzip"}
    expect((await heavy.send("POST", "/api/agents/chat", data=body, headers=headers))[0], 413)


@case()
async def odd_expect_header(heavy: Heavy, scale: int) -> None:
    for _ in range(scale):
        head = b"POST /responses HTTP/1.1\r\nHost: app\r\nExpect: %b\r\n\r\n" % (
            b"\xff" * 500 * scale
        )
        reader, writer = await heavy.raw(head)
        expect((await reader.readline()).split()[1], b"417")
        writer.close()


@case()
async def many_inputs(heavy: Heavy, scale: int) -> None:
    """Numbers whose digits must each be compared with those of a float."""
    numbers = ",".join(["0.10000000000000001"] * 15_000)
    body = f'{{"message": {json.dumps(QUESTION["content"])}, "inputs": {{"x": [{numbers}]}}}}'
    options = {"data": body, "headers": {"Content-Type": "application/json"}}
    sent = (heavy.send("POST", "/api/agents/chat", **options) for _ in range(scale))
    expect({status for status, _ in await asyncio.gather(*sent)} - {429}, {200})


@case()
async def many_tools(heavy: Heavy, scale: int) -> None:
    """Requests that each bring 100 tools of their own, with 20 parameters each."""

    def body(number: int) -> dict[str, Any]:
        fields = {f"field_{number}_{n}": {"type": "string", "pattern": "^a+$"} for n in range(20)}
        schema = {"type": "object", "properties": fields}
        tools = [{"type": "function", "name": f"t{n}", "parameters": schema} for n in range(100)]
        return {"input": [QUESTION], "tools": tools}

    sent = (heavy.send("POST", "/responses", json=body(number)) for number in range(5 * scale))
    replies = await asyncio.gather(*sent)
    expect([reply for status, reply in replies if status not in (200, 429)], [])


@case()
async def medium_requests(heavy: Heavy, scale: int) -> None:
    """A burst of bodies that are each small enough to be decoded on the event loop."""
    body = {"messages": [{"role": "user", **text} for text in [*SHORT_TEXTS * 8, QUESTION]]}
    sent = (heavy.send("POST", "/chat/completions", json=body) for _ in range(20 * scale))
    expect({status for status, _ in await asyncio.gather(*sent)} - {429}, {200})


@case()
async def thread_search(heavy: Heavy, scale: int) -> None:
    """Titles that are slow to compare without case and accents."""
    for _ in range(100 * scale):
        expect((await heavy.respond([{"content": "é한ﬁ " * 50}]))[0], 200)
    path = "/api/agents/threads?view=summary&limit=1000&q=fi"
    for query, count in ("x", 0), ("", 100 * scale):
        found = (heavy.send("GET", path + query) for _ in range(20))
        expect(
            {len(json.loads(body)["threads"]) for _, body in await asyncio.gather(*found)}, {count}
        )


# Long threads


@case()
async def many_messages(heavy: Heavy, scale: int) -> None:
    """A thread of 10,000 messages, read by several requests at once."""
    path = f"/api/agents/threads/{(await heavy.long_thread(SHORT_TEXTS, 99))[-1]['thread_id']}"
    for _, body in await asyncio.gather(*(heavy.send("GET", path) for _ in range(scale))):
        expect(body.count(b'"role"'), 99 * 101)


@case()
async def references(heavy: Heavy, scale: int) -> None:
    """Requests that name 99 items of a thread of 9,600 messages by their ids."""
    [answer] = (await heavy.long_thread(SHORT_TEXTS, 95))[-1]["output"]
    for _ in range(scale):
        expect((await heavy.respond([{"type": "item_reference", "id": answer["id"]}] * 99))[0], 200)


@case()
async def resent_history(heavy: Heavy, scale: int) -> None:
    """Each request has all 9,900 messages and a key, and each but the first starts a branch."""
    said = [
        {"id": str(number), "role": role, "parts": [{"type": "text", "text": text}]}
        for number, (role, text) in enumerate(
            [
                *[("user", "word " * 150), ("assistant", "Yes.")] * 4950,
                ("user", QUESTION["content"]),
            ]
        )
    ]
    for number in range(scale):
        options = {
            "json": {"id": "c", "messages": said},
            "headers": {"Idempotency-Key": str(number)},
        }
        _, reply = await heavy.send("POST", "/api/agents/ai-sdk", **options)
        expect(b'"status":"completed"' in reply, True)


@case()
async def branches(heavy: Heavy, scale: int) -> None:
    """Each copies a thread of 9.4 MB, until the user has stored all that they may."""
    old = (await heavy.long_thread(LONG_TEXTS, 10))[-1]["id"]
    statuses = Counter([(await heavy.respond([], old))[0] for _ in range(20 * scale)])
    expect(set(statuses), {200} if scale == 1 else {200, 413})
    expect(statuses[200] * 9_400_000 < 1 << 30, True)


@case()
async def parallel_branches(heavy: Heavy, scale: int) -> None:
    old = (await heavy.long_thread(LONG_TEXTS, 10))[-1]["id"]
    replies = await asyncio.gather(*(heavy.respond([], old) for _ in range(20 * scale)))
    expect({status for status, _ in replies} - {429, 413}, {200})


@case()
async def deletions(heavy: Heavy, scale: int) -> None:
    """Threads of 9.4 MB, all at once."""
    last = (await heavy.long_thread(LONG_TEXTS, 10))[-1]
    copies = [(await heavy.respond([], last["id"]))[1] for _ in range(2 * scale)]
    sent = (heavy.send("DELETE", f"/api/agents/threads/{copy['thread_id']}") for copy in copies)
    expect({status for status, _ in await asyncio.gather(*sent)}, {200})


@case()
async def parallel_reads(heavy: Heavy, scale: int) -> None:
    last = (await heavy.long_thread(LONG_TEXTS, 10))[-1]["id"]
    reads = (heavy.send("GET", f"/responses/{last}") for _ in range(250 * scale))
    replies = await asyncio.gather(*reads)
    expect({status for status, _ in replies}, {200} if scale == 1 else {200, 429})
    expect({json.loads(body)["id"] for status, body in replies if status == 200}, {last})


@case()
async def stalled_clients(heavy: Heavy, scale: int) -> None:
    """GETs of a long thread that read nothing, and heads that never end. The server hangs up."""
    thread = (await heavy.long_thread(LONG_TEXTS, 10))[-1]["thread_id"]
    head = f"GET /api/agents/threads/{thread} HTTP/1.1\r\nHost: app\r\nX-Forwarded-User: heavy\r\n"
    unread = [await heavy.raw(f"{head}\r\n".encode()) for _ in range(30 * scale)]
    half_sent = [await heavy.raw(head.encode()) for _ in range(scale)]
    async with asyncio.timeout(90):
        for reader, _ in half_sent:
            await reader.read()
        with suppress(ConnectionResetError):
            expect(len(await unread[0][0].read()) < 9_400_000, True)
    for _, writer in unread + half_sent:
        writer.close()


@case()
async def large_arguments(heavy: Heavy, scale: int) -> None:
    """Turns of 1.9 million characters each. A thread is full after six."""
    thread, answered = None, 0
    for _ in range(12 * scale):
        try:
            more = {"thread": thread, "filler": "x" * 1000, "fillers": 1900}
            chat = await (await heavy.start("count", '{"text": "…"}', **more)).finish()
        except ApiError as error:
            expect((error.status, answered), (413, 6))
            thread, answered = None, 0
        else:
            expect_output(chat.tool_calls, "1900000")
            thread, answered = chat.thread_id, answered + 1
    expect(answered <= 6, True)


# Tools


@case(WITH_APPROVALS="1")
async def many_values(heavy: Heavy, scale: int) -> None:
    """6,000 records, each with a pattern, a time and a default. An approver edits one."""
    line = '{"code": "A#", "at": "2026-01-31T23:59:59.9999999Z"}'
    for _ in range(scale):
        arguments = f'{{"lines": […{line.replace("#", "0")}]}}'
        chat = await heavy.start("book", arguments, filler=f"{line}, ", fillers=5999)
        pending = await chat.until("appkit.approval_pending")
        pending["args"]["lines"][0]["count"] = 2
        await Client(heavy.url).as_user("boss").decide(pending, True, args=pending["args"])
        expect_output((await chat.finish()).tool_calls, "6001")


@case(WITH_APPROVALS="1")
async def full_inbox(heavy: Heavy, scale: int) -> None:
    """An approver lists calls of 6,000 records each."""
    line = '{"code": "A0", "at": "2026-01-31T23:59:59Z"}'
    for number in range(3 * scale):
        more = {"user": f"heavy-{number}", "filler": f"{line}, ", "fillers": 5999}
        chat = await heavy.start("book", f'{{"lines": […{line}]}}', **more)
        await chat.until("appkit.approval_pending")
        chat.disconnect()
    inbox = await Client(heavy.url).as_user("boss").approvals()
    expect([len(asked["args"]["lines"]) for asked in inbox], [6000] * 3 * scale)


@case()
async def many_readers(heavy: Heavy, scale: int) -> None:
    """They all replay a run from the ledger. Its calls have 40,000 records."""
    more = {"calls": 10, "filler": '{"code": "A#", "at": "2026-01-31T23:59:59Z"},', "fillers": 4000}
    chat = await (await heavy.start("count", '{"text": "a", "lines": […1]}', **more)).finish()
    reads = (heavy.send("GET", f"/api/agents/streams/{chat.stream_id}") for _ in range(2 * scale))
    expect({b"response.completed" in body for _, body in await asyncio.gather(*reads)}, {True})


@case()
async def generators(heavy: Heavy, scale: int) -> None:
    for tool in ("endless", "endless_async"):
        expect_output(await heavy.call(tool, f'{{"chars": {10_000 * scale}}}'), "Result truncated")


@case()
async def large_model(heavy: Heavy, scale: int) -> None:
    expect_output(await heavy.call("report", f'{{"rows": {100_000 * scale}}}'), "Result truncated")


@case(WITH_PANDAS="1")
async def wide_frame(heavy: Heavy, scale: int) -> None:
    expect_output(await heavy.call("frame", f'{{"columns": {5000 * scale}}}'), "Result truncated")


@case(TOOL_TIMEOUT_MS="500")
async def stuck_threads(heavy: Heavy, scale: int) -> None:
    for _ in range(scale):
        expect_output(await heavy.call("stuck", "{}", calls=32), "timed out")
    [payment] = await heavy.call("pay", "{}")
    expect(payment.disposition, "not_run")


# MCP


@case()
async def mcp_pattern(heavy: Heavy, scale: int) -> None:
    name = "International Business Machines Corporation " * scale + "SA."
    expect_output(await heavy.call("mcp__crm__find", f'{{"name": "{name}"}}'), "matching regex")


@case()
async def mcp_unique_items(heavy: Heavy, scale: int) -> None:
    items = {"filler": '{"id": #}, ', "fillers": 1500 * scale}
    calls = await heavy.call("mcp__crm__count", '{"items": […{}]}', **items)
    expect_output(calls, "1501" if scale == 1 else "more than 25000 values")


@case()
async def mcp_large_reply(heavy: Heavy, scale: int) -> None:
    """7.6 MB of small objects."""
    calls = await heavy.call("mcp__crm__export", f'{{"rows": {400_000 * scale}}}')
    expect_output(calls, "Result truncated" if scale == 1 else "over 8 MiB")


@case()
async def mcp_large_error(heavy: Heavy, scale: int) -> None:
    """The same, as the data of an error."""
    calls = await heavy.call("mcp__crm__refuse", f'{{"rows": {400_000 * scale}}}')
    expect_output(calls, "Bad rows" if scale == 1 else "over 8 MiB")


# SQL


@case()
async def nested_arrays(heavy: Heavy, scale: int) -> None:
    text = "select " + "array[" * 25 * scale + ",".join("1" * 51 * scale) + "]" * 25 * scale
    expect_output(await heavy.call(QUERY, sql(text)), "number of array dimensions")


@case()
async def long_statements(heavy: Heavy, scale: int) -> None:
    """Twenty checks at once, each of nearly 100,000 characters."""
    more = {"calls": 20, "filler": ",1" * 100, "fillers": 490}
    for _ in range(scale):
        expect_output(
            await heavy.call(QUERY, sql("select 7 as n where 1 in (1…)"), **more), '"n":7'
        )


@case()
async def sleeping_queries(heavy: Heavy, scale: int) -> None:
    chat = await heavy.start(QUERY, sql("select pg_sleep(15)"), calls=5 * scale)
    await asyncio.sleep(1)
    async with asyncio.timeout(3):
        expect_output(await heavy.call(QUERY, sql("select 7 as n"), user="other"), '"n":7')
    await chat.cancel()
    expect({call.disposition for call in (await chat.finish()).tool_calls}, {"cancelled"})


async def _fetch_rows(heavy: Heavy, chars: int, users: int, part: str) -> None:
    query = sql(f"select repeat('x', {chars}) from generate_series(1, 200)")
    turns = (heavy.call(QUERY, query, user=f"heavy-{n}", calls=2) for n in range(users))
    for calls in await asyncio.gather(*turns):
        expect_output(calls, part)


@case()
async def huge_rows(heavy: Heavy, scale: int) -> None:
    await _fetch_rows(heavy, 25_000_000 * scale, users=4, part="over 8 MiB")


@case()
async def large_rows(heavy: Heavy, scale: int) -> None:
    """Just small enough to be fetched."""
    await _fetch_rows(heavy, 7_500_000, users=5 * scale, part="Values that end in … were cut")
