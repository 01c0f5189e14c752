"""Cases whose cost is in a whole run: its many calls, its history or its answer."""

import asyncio
import json
from typing import Any

from appkit.client import Client
from benchmarks.heavy.user import QUESTION, Heavy, case, expect, expect_output
from benchmarks.model import Script

LINE = '{"code": "A#", "at": "2026-01-31T23:59:59Z"}'


async def _thread_of_results(heavy: Heavy, results: int, output: str) -> dict[str, Any]:
    """A thread into which a client has put earlier calls. Returns its last response."""
    each, reply = min(900_000 // (len(json.dumps(output)) + 200), 1000), {}
    for start in range(0, results, each):
        items: list[Any] = [{"content": "Go on."}]
        for number in range(start, min(start + each, results)):
            call = {"call_id": f"c{number}", "name": "count", "arguments": "{}"}
            items.append({"type": "function_call", **call})
            items.append(
                {"type": "function_call_output", "call_id": f"c{number}", "output": output}
            )
        _, reply = await heavy.respond(items, reply.get("id"))
        expect(reply.get("status", reply), "completed")
    return reply


@case()
async def many_calls(heavy: Heavy, scale: int) -> None:
    """Replies with 1,000 calls, of which a run may make 50."""
    for _ in range(scale):
        chat = await (await heavy.start("count", '{"text": "a"}', calls=1000)).finish()
        expect([call.disposition for call in chat.tool_calls], ["ok"] * 50 + ["not_run"] * 950)


@case()
async def medium_arguments(heavy: Heavy, scale: int) -> None:
    """Five runs of 50 calls, each of which alone could be checked on the event loop."""
    more = {"calls": 50, "filler": f"{LINE}, ", "fillers": 40}
    arguments = f'{{"lines": […{LINE.replace("#", "0")}]}}'
    for _ in range(scale):
        for calls in await asyncio.gather(
            *(heavy.call("total", arguments, **more) for _ in "12345")
        ):
            expect_output(calls, "41")


@case()
async def medium_results(heavy: Heavy, scale: int) -> None:
    """Five runs of up to 20 calls, each of which returns a table."""
    turns = (heavy.call("report", '{"rows": 3000}', calls=2 * scale) for _ in range(5))
    for calls in await asyncio.gather(*turns):
        expect_output(calls, "was cut")


async def _search(heavy: Heavy, tool: str, scale: int) -> None:
    turns = (heavy.call(tool, '{"documents": 100}', calls=5 * scale) for _ in range(5))
    for calls in await asyncio.gather(*turns):
        expect_output(calls, "Page 99")


@case()
async def many_documents(heavy: Heavy, scale: int) -> None:
    await _search(heavy, "search", scale)


@case()
async def sync_documents(heavy: Heavy, scale: int) -> None:
    await _search(heavy, "search_in_thread", scale)


@case()
async def many_citations(heavy: Heavy, scale: int) -> None:
    more = {"ending": " It is so [1-20].", "endings": 2000 * scale}
    chat = await (await heavy.start("search", '{"documents": 20}', **more)).finish()
    expect(len(chat.sources), 20)


@case()
async def old_results(heavy: Heavy, scale: int) -> None:
    """Turns on a thread of large results, which are shortened for the model."""
    thread = (await _thread_of_results(heavy, 200 * scale, "word " * 850))["thread_id"]
    for _ in range(3):
        expect_output(await heavy.call("count", '{"text": "a"}', thread=thread), "1")


@case(WITH_HOOKS="1")
async def screened_history(heavy: Heavy, scale: int) -> None:
    await _thread_of_results(heavy, 400 * scale, "a secret")
    messages = [{"role": role, "content": "a"} for role in ("user", "assistant")] * 490 * scale
    body = {"model": "main", "messages": [*messages, {"role": "user", **QUESTION}]}
    status, reply = await heavy.send("POST", "/chat/completions", json=body)
    expect(status == 200 or reply, True)


@case()
async def many_files(heavy: Heavy, scale: int) -> None:
    """A thread in which each message has the same ten files."""
    client = Client(heavy.url).as_user("heavy")
    files = [await client.upload((f"{n}.txt", b"A line.\n" * 100)) for n in range(10)]
    parts = [{"type": "input_file", "file_id": file.id} for file in files]
    replies = await heavy.long_thread([{"content": parts}] * 10, 4 * scale)
    expect({reply["status"] for reply in replies}, {"completed"})


@case()
async def repairs(heavy: Heavy, scale: int) -> None:
    """The model refuses a long thread in each form."""
    thread = (await _thread_of_results(heavy, 490 * scale, "odd"))["thread_id"]
    chat = await (await heavy.start("count", "{}", thread=thread, refuses="odd")).finish()
    expect("Bad history" in (chat.error or ""), True)


@case(WITH_TRACING="1")
async def large_traces(heavy: Heavy, scale: int) -> None:
    """Traced turns on a thread of 10,000 messages, which then outgrows the window."""
    thread = (await _thread_of_results(heavy, 490 * scale, "odd"))["thread_id"]
    more = {"thread": thread, "filler": "x" * 100, "fillers": 5000}
    for _ in range(scale):
        expect_output(await heavy.call("count", '{"text": "…"}', **more), "500000")
    await asyncio.sleep(2)  # for the last traces to be sent


async def _with_token(heavy: Heavy, tool: str, arguments: str, calls: int) -> list[Any]:
    script = Script(tokens=5, calls=calls, tool=tool, arguments=arguments, may_fail=True)
    return (await Client(heavy.url).as_user("heavy", "token").ask(script.message)).tool_calls


@case(WITH_WORKSPACE="1")
async def genie_rows(heavy: Heavy, scale: int) -> None:
    """Genie's result has no limit of ours. This one has 2.2 MB, or 22 MB."""
    question = f'{{"content": "{30_000 * scale}"}}'
    expect_output(await _with_token(heavy, "genie__sales__sendMessage", question, 2), "was cut")


@case(WITH_WORKSPACE="1")
async def warehouse_rows(heavy: Heavy, scale: int) -> None:
    """Results of 3.5 MB."""
    calls = await _with_token(heavy, "analytics__query", '{"query": "select 500"}', scale)
    expect_output(calls, "was cut")


@case(WITH_SUB_AGENT="1")
async def sub_agents(heavy: Heavy, scale: int) -> None:
    task = json.dumps({"input": Script(tokens=5, calls=1).message})
    turns = (heavy.call("agent-helper", task, calls=2 * scale + 5) for _ in range(5))
    for calls in await asyncio.gather(*turns):
        expect({call.disposition for call in calls}, {"ok"})
