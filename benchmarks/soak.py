"""Load and soak: many streams at once, memory over many turns, and one user against the rest."""

import argparse
import asyncio
import re
import resource

import aiohttp
import uvloop

from benchmarks.bystander import measure
from benchmarks.driver import CHAT, connect, drive, events, take_turn
from benchmarks.heavy import CASES, HEAVY
from benchmarks.lineup import HOSTS, start_model
from benchmarks.model import Script
from benchmarks.process import Server, pin_driver

STREAMS = 5000
TURNS = 100_000
CLIENTS = 16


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


CHECKS = {"streams": many_streams, "turns": many_turns}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.soak", description=__doc__)
    choices = [*CHECKS, "heavy", *CASES]
    parser.add_argument("--only", nargs="+", choices=choices, default=[*CHECKS, "heavy"])
    parser.add_argument("--postgres", action="store_true", help="the heavy cases' store")
    options = parser.parse_args()
    names = options.only
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    pin_driver()
    with start_model() as model:
        for name in CHECKS:
            if name in names:
                with HOSTS["ours"].start(model) as server:
                    uvloop.run(CHECKS[name](server))
        cases = [case for name, case in CASES.items() if name in names or "heavy" in names]
        if cases and (missed := measure(model, cases, options.postgres)):
            raise SystemExit(f"Others waited too long in: {', '.join(missed)}")


if __name__ == "__main__":
    main()
