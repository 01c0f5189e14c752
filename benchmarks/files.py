"""What files cost: fifty 25 MiB ones at once, on both engines, and a turn with one of each kind."""

import argparse
import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import aiohttp
import psutil
import uvloop

from benchmarks.bystander import HEADINGS, MAX_WAIT_MS, bystander, put_first
from benchmarks.driver import CHAT, connect, events
from benchmarks.lineup import start_model
from benchmarks.model import Script
from benchmarks.process import BenchmarkError, Server, pin_driver
from benchmarks.project import project, served
from tests.support import sample_files
from tests.support.postgres import Postgres

PARTS = "singly", "SQLite", "PostgreSQL"
MAX_ADDED_MB = 200
PIECE = 64 << 10
FILES = "/api/agents/files"
ROWS = b"2026-01-31,Oslo,widget,17,4711.00\n"
PAGE = "\n".join(["Revenue in the northern region rose by twelve percent over the year."] * 50)
# The scripted model reads its script from the last message, to which a file's text is added.
SCRIPT_LAST = """
from msgspec.structs import replace

class ScriptLast(Hooks):
    async def around_model(self, ctx, request, call):
        script = Message("user", request.messages[-1].content.splitlines()[0])
        async for event in call(replace(request, messages=[*request.messages, script])):
            yield event
"""


def as_user(user: str) -> dict[str, str]:
    return {"X-Forwarded-User": user}


async def upload(session: aiohttp.ClientSession, user: str, name: str, data: bytes) -> str:
    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(data), PIECE):
            yield data[start : start + PIECE]

    form = aiohttp.FormData()
    form.add_field("file", pieces(), filename=name)
    async with session.post(
        FILES, data=form, headers=as_user(user), raise_for_status=True
    ) as reply:
        return str((await reply.json())["id"])


async def download(session: aiohttp.ClientSession, user: str, file_id: str, size: int) -> None:
    async with session.get(f"{FILES}/{file_id}", headers=as_user(user)) as reply:
        if sum([len(chunk) async for chunk in reply.content.iter_any()]) != size:
            raise BenchmarkError("A download was not whole.")


async def turn(session: aiohttp.ClientSession, user: str, file_id: str) -> None:
    body = {"message": Script(tokens=5).message, "attachments": [file_id]}
    async with session.post(CHAT.path, json=body, headers=as_user(user)) as reply:
        if (last := [event async for event in events(reply)][-1])["type"] != "response.completed":
            raise BenchmarkError(f"A turn ended with {last}.")


def under_load(
    server: Server, label: str, work: Callable[[aiohttp.ClientSession], Awaitable[object]]
) -> bool:
    """Whether it kept to both bounds. The memory includes the processes that open files."""
    before = peak = server.resident_bytes()

    async def run() -> None:
        nonlocal peak
        async with connect(server.url) as session:
            working = asyncio.ensure_future(work(session))
            while not (await asyncio.wait([working], timeout=0.1))[0]:
                with suppress(psutil.NoSuchProcess):
                    peak = max(peak, server.resident_bytes())
            working.result()

    started, cpu = time.perf_counter(), server.cpu_seconds()
    with bystander(server.url) as waits:
        uvloop.run(run())
    seconds, cpu, added = time.perf_counter() - started, server.cpu_seconds() - cpu, peak - before
    print(f"{label:<28}{seconds:6.1f}{cpu:7.1f}{added / 1e6:10.0f}{waits}")
    return added < MAX_ADDED_MB * 1e6 and waits.net < MAX_WAIT_MS


def many(server: Server, engine: str, count: int) -> bool:
    users, image = [f"user-{n}" for n in range(count)], sample_files.noise(2950, 2950)
    blob, ids = bytes(25 << 20), dict[str, str]()

    async def blobs(session: aiohttp.ClientSession) -> None:
        sent = await asyncio.gather(*(upload(session, user, "a.bin", blob) for user in users))
        ids.update(zip(users, sent, strict=True))

    async def downloads(session: aiohttp.ClientSession) -> None:
        await asyncio.gather(*(download(session, user, ids[user], len(blob)) for user in users))

    async def deletions(session: aiohttp.ClientSession) -> None:
        urls = ((f"{FILES}/{ids[user]}", as_user(user)) for user in users)
        await asyncio.gather(
            *(session.delete(u, headers=h, raise_for_status=True) for u, h in urls)
        )

    async def images(session: aiohttp.ClientSession) -> None:
        await asyncio.gather(*(upload(session, user, "a.png", image) for user in users))

    cases = {"uploads": blobs, "downloads": downloads, "deletions": deletions, "images": images}
    kept = [under_load(server, f"{engine}: {count} {name}", work) for name, work in cases.items()]
    return all(kept)


async def singly(server: Server) -> None:
    kinds = {
        "1 KB.csv": ROWS * 30,
        "25 MB.csv": ROWS * 735_000,
        "screenshot.png": sample_files.png("white", (2880, 1800)),
        "12 MP photo.jpg": sample_files.noise(4000, 3000, "JPEG"),
        "3 pages.pdf": sample_files.pdf(*[PAGE] * 3),
        "500 pages.pdf": sample_files.pdf(*[PAGE] * 500),
    }
    print(f"{'In ms':<20}  upload  first turn  sent again")
    async with connect(server.url) as session:
        for name, data in kinds.items():
            for _ in range(2):  # the first time, a library is loaded
                times = [time.perf_counter()]
                file_id = await upload(session, "single", name, data)
                for _ in range(2):
                    times.append(time.perf_counter())
                    await turn(session, "single", file_id)
            a, b, c, d = (1000 * t for t in (*times, time.perf_counter()))
            print(f"{name:<20}{b - a:8.0f}{c - b:12.0f}{d - c:11.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.files", description=__doc__)
    parser.add_argument("--count", type=int, default=50, help="of files at once")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    options = parser.parse_args()
    pin_driver()
    with start_model() as model, project() as root, Postgres() as postgres:
        urls = {"SQLite": f"sqlite:///{root}/threads.db", "PostgreSQL": postgres.url("postgres")}
        if "singly" in options.only:
            hooked = project(options="hooks=[ScriptLast()]", head=SCRIPT_LAST)
            with hooked as other, served(model, other) as server:
                uvloop.run(singly(server))
        put_first(model.process.pid)  # from here on, it serves only the bystander
        print(f"\n{'':<28}     s  CPU s  added MB{HEADINGS} (longest, in ms)")
        kept = []
        for engine in (engine for engine in urls if engine in options.only):
            with served(model, root, APPKIT_DATABASE_URL=urls[engine]) as server:
                kept.append(many(server, engine, options.count))
    if not all(kept):
        raise SystemExit(f"Over {MAX_ADDED_MB} MB were added, or others waited {MAX_WAIT_MS} ms.")


if __name__ == "__main__":
    main()
