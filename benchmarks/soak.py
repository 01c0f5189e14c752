"""Load and soak: many streams at once, memory over many turns, and one user against the rest."""

import argparse
import asyncio
import http.client
import multiprocessing
import re
import resource
import time
from collections.abc import Awaitable
from multiprocessing.sharedctypes import Synchronized

import aiohttp
import uvloop

from benchmarks.driver import CHAT, connect, drive, events, take_turn
from benchmarks.lineup import HOSTS, start_model
from benchmarks.model import Script
from benchmarks.process import BenchmarkError, Server, pin_driver

STREAMS = 5000
TURNS = 100_000
CLIENTS = 16
HEAVY = {"X-Forwarded-User": "heavy"}


async def live_runs(session: aiohttp.ClientSession) -> int:
    async with session.get("/metrics", headers={"X-Forwarded-User": "watcher"}) as response:
        return int(re.findall(r"(?m)^appkit_live_runs (\d+)", await response.text())[0])


async def many_streams(server: Server) -> None:
    await drive(server.url, CHAT, Script(tokens=5), turns=200, clients=CLIENTS)
    before, script = server.resident_bytes(), Script(tokens=12, gap_ms=3000)
    turns = asyncio.create_task(drive(server.url, CHAT, script, turns=STREAMS, clients=STREAMS))
    most_runs = most_bytes = 0
    async with connect(server.url) as session:
        while not turns.done():
            most_runs = max(most_runs, await live_runs(session))
            most_bytes = max(most_bytes, server.resident_bytes())
            await asyncio.sleep(0.5)
    each = (most_bytes - before) / most_runs / 1000
    print(f"{most_runs} streams at once, {len(await turns)} right answers, {each:.0f} KB each")


async def break_off(session: aiohttp.ClientSession, user: str, cancel: bool) -> None:
    """Start a slow turn, then cancel it or hang up."""
    headers, body = {"X-Forwarded-User": user}, {"message": Script(tokens=3, gap_ms=100).message}
    async with session.post(CHAT.path, headers=headers, json=body) as response:
        response.raise_for_status()
        stream_id = (await anext(events(response)))["data"]["streamId"]
        if cancel:
            stop = {"streamId": stream_id}
            async with session.post("/api/agents/cancel", headers=headers, json=stop) as stopped:
                stopped.raise_for_status()
            await response.read()


async def many_turns(server: Server) -> None:
    numbers, stalled, megabytes = iter(range(1, TURNS + 1)), [], []

    async def client() -> None:
        for number in numbers:
            user = f"user-{number % 1000}"
            if number % 5000 == 1:  # a long answer that nobody reads
                body = {"message": Script(tokens=50_000).message}
                stalled.append(await session.post(CHAT.path, headers=HEAVY, json=body))
            elif number % 10 < 2:
                await break_off(session, user, cancel=number % 10 == 0)
            else:
                await take_turn(session, CHAT, Script(tokens=5, calls=number % 2), user)
            if number % (TURNS // 10) == 0:
                megabytes.append(round(server.resident_bytes() / 1e6))

    async with connect(server.url) as session:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        await asyncio.sleep(1)
        print(
            f"MB after each {TURNS // 10} turns: {megabytes}; {await live_runs(session)} runs left"
        )


def probe(url: str, longest: "Synchronized[float]") -> None:
    """In a process of its own, note the longest that the server keeps anyone waiting."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    while True:
        started = time.perf_counter()
        connection.request("GET", "/health")
        connection.getresponse().read()
        longest.value = max(longest.value, time.perf_counter() - started)
        time.sleep(0.002)


async def heavy_requests(server: Server) -> None:
    longest = multiprocessing.Value("d", 0.0)
    prober = multiprocessing.Process(target=probe, args=(server.url, longest), daemon=True)
    question = {"content": Script(tokens=5).message}

    async def respond(items: list[object], after: str | None = None) -> dict[str, str] | None:
        body = {"input": [*items, question], "previous_response_id": after}
        async with session.post("/responses", headers=HEAVY, json=body) as response:
            if response.status not in (200, 413):
                raise BenchmarkError(await response.text())
            return await response.json() if response.ok else None

    async def fill_a_thread(items: list[object]) -> str:
        last = await respond(items)
        while last and (reply := await respond(items, last["id"])):
            last = reply
        assert last
        return last["thread_id"]

    async def fetch(method: str, path: str, json: object = None) -> None:
        async with session.request(method, path, headers=HEAVY, json=json) as response:
            response.raise_for_status()
            async for _ in response.content.iter_any():
                pass

    async def timed(label: str, work: Awaitable[object]) -> object:
        longest.value = 0
        result = await work
        await asyncio.sleep(0.05)
        print(f"{label:<58}others wait up to {longest.value * 1000:.0f} ms")
        return result

    async with connect(server.url) as session:
        await respond([])
        await fetch("POST", "/api/agents/markdown", {"texts": ["warm"]})
        prober.start()
        parts = [{"content": [{"text": "é" * 10}] * 100}] * 99
        await timed("9,900 content parts", respond(parts))
        for label, items in {
            "text": [{"content": "word " * 12_800}] * 16,
            "messages": [{"content": "a"}] * 99,
        }.items():
            thread = await timed(
                f"Each turn up to a thread's limit on {label}", fill_a_thread(items)
            )
            await timed("Reading that thread", fetch("GET", f"/api/agents/threads/{thread}"))
        hostile = {"texts": ["[a](" * 18_000, "*a **b " * 10_000]}
        await timed("Markdown made to be slow", fetch("POST", "/api/agents/markdown", hostile))
    prober.kill()


CHECKS = {"streams": many_streams, "turns": many_turns, "heavy": heavy_requests}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    names = parser.parse_args().only
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    pin_driver()
    with start_model() as model:
        for name in names:
            with HOSTS["ours"].start(model) as server:
                uvloop.run(CHECKS[name](server))


if __name__ == "__main__":
    main()
