"""Cases whose cost is in a request, or in a thread that it reads."""

import asyncio
import gzip
import json
from collections import Counter
from contextlib import suppress
from typing import Any

from appkit.client import ApiError
from benchmarks.heavy.user import (
    LONG_TEXTS,
    QUESTION,
    SHORT_TEXTS,
    Heavy,
    case,
    expect,
    expect_output,
)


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


async def _use_chat(heavy: Heavy, said: list[tuple[str, str]], **options: Any) -> bytes:
    messages = [
        {"id": str(number), "role": role, "parts": [{"type": "text", "text": text}]}
        for number, (role, text) in enumerate([*said, ("user", QUESTION["content"])])
    ]
    body = {"id": "c", "messages": messages}
    _, reply = await heavy.send("POST", "/api/agents/ai-sdk", json=body, **options)
    expect(b'"status":"completed"' in reply or reply, True)
    return reply


@case()
async def resent_history(heavy: Heavy, scale: int) -> None:
    """Each request has all 9,900 messages and a key, and each but the first starts a branch."""
    said = [("user", "word " * 150), ("assistant", "Yes.")] * 4950
    for number in range(scale):
        await _use_chat(heavy, said, headers={"Idempotency-Key": str(number)})


@case(WITH_HOOKS="1")
async def edited_history(heavy: Heavy, scale: int) -> None:
    """Each request edits the first of 9,900 messages, half of which a hook rewrites."""
    for number in range(1 + scale):
        said = [("user", f"Edit {number}."), ("assistant", "Yes.")]
        for turn in range(4950):
            said += ("user", f"secret {turn} " + "word " * 100), ("assistant", f"It is {turn}.")
        await _use_chat(heavy, said)
        expect(b'"finish"' in (await heavy.send("GET", "/api/agents/ai-sdk/c/stream"))[1], True)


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
