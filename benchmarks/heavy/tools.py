"""Cases whose cost is in one call to a tool."""

import asyncio

from appkit.client import Client
from benchmarks.heavy.user import (
    QUERY,
    Heavy,
    case,
    expect,
    expect_output,
    sql,
)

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


@case(WITH_APPROVALS="1")
async def full_audit(heavy: Heavy, scale: int) -> None:
    """An admin reads all of an audit whose calls have 1.9 million characters each."""
    boss = Client(heavy.url).as_user("boss")
    for _ in range(2 * scale):
        chat = await heavy.start("post", '{"text": "…"}', filler="x" * 1000, fillers=1900)
        pending = await chat.until("appkit.approval_pending")
        await boss.decide(pending, True)
        expect_output((await chat.finish()).tool_calls, "1900000")
    sizes, query = [], {}
    while query is not None:
        page = await boss.request("GET", "audit", params=query)
        sizes += [len(entry["args"]["text"]) for entry in page["entries"]]
        query = page["nextCursor"] and {"cursor": page["nextCursor"]}
    expect(sizes, [1_900_000] * 4 * scale)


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
    expect_output(await heavy.call("report", f'{{"rows": {100_000 * scale}}}'), "was cut")


@case(WITH_PANDAS="1")
async def wide_frame(heavy: Heavy, scale: int) -> None:
    expect_output(await heavy.call("frame", f'{{"columns": {5000 * scale}}}'), "Result truncated")


@case()
async def many_charts(heavy: Heavy, scale: int) -> None:
    """The first one loads matplotlib."""
    expect_output(await heavy.call("chart", '{"points": 1000}', calls=3 * scale), "drawn")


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


@case()
async def mcp_large_text(heavy: Heavy, scale: int) -> None:
    """Three texts of up to 8 MB."""
    calls = await heavy.call("mcp__crm__dump", f'{{"chars": {800_000 * scale}}}', calls=3)
    expect_output(calls, "Result truncated")


@case()
async def mcp_large_file(heavy: Heavy, scale: int) -> None:
    """The same, as files."""
    calls = await heavy.call("mcp__crm__scan", f'{{"chars": {800_000 * scale}}}', calls=3)
    expect_output(calls, "is the file")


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
