"""How long a heavy user keeps a bystander waiting, on a server that has one core and 1 GB.

All else shares the other core. So that the wait is the server's doing, the bystander has a model
server of its own, and both go ahead of the heavy user's client, model, database and MCP server.
"""

import asyncio
import multiprocessing
import os
import re
import resource
import sys
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

import uvloop

from benchmarks.driver import CHAT, connect, take_turn
from benchmarks.heavy import Case, Heavy
from benchmarks.install import PROGRAMS
from benchmarks.lineup import start_model
from benchmarks.model import Script
from benchmarks.process import DRIVER_CORE, BenchmarkError, Server, serve
from benchmarks.project import served
from tests.support.postgres import Postgres

MEMORY_BYTES = 1 << 30  # as RLIMIT_DATA counts it, with each thread's whole stack
MAX_WAIT_MS = 50
SCALES = (1, 10)


def measure(model: Server, cases: Sequence[Case]) -> list[str]:
    """Run each case at each scale on a new server. Return those in which others waited too long."""
    missed = []
    command = [sys.executable, "-m", "crm_mcp", "{port}"]
    with (
        Postgres() as postgres,
        serve(command, core=DRIVER_CORE, cwd=PROGRAMS, env={}) as crm,
        start_model() as own_model,
    ):
        put_first(own_model.process.pid)
        env = {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port), "MCP_URL": f"{crm.url}/mcp"}
        env |= {"PGDATABASE": "postgres", "PGUSER": "postgres"}
        env |= {"OPENAI_BASE_URL": f"{own_model.url}/v1"}
        print(f"{'The longest wait, in ms':<26}/health   turn  peak MB")
        for case, scale in ((case, scale) for case in cases for scale in SCALES):
            label = f"{case.run.__name__} x{scale}"
            with served(model, PROGRAMS / "heavy", **env, **case.env) as server:
                server.process.rlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
                with _bystander(server.url, agent="other") as waits:
                    uvloop.run(_run(case, server, scale))
                health, turn = waits
                print(f"{label:<26}{health:7.0f}{turn:7.0f}{_peak_megabytes(server):9.0f}")
            if max(waits) >= MAX_WAIT_MS:
                missed.append(label)
    return missed


def put_first(pid: int) -> None:
    """`nice` would not do: Linux weighs sessions alike, and each PostgreSQL process starts one."""
    try:
        os.sched_setscheduler(pid, os.SCHED_FIFO, os.sched_param(1))
    except PermissionError:
        warnings.warn("Without root, the waits include those for the driver's core.", stacklevel=1)


async def _run(case: Case, server: Server, scale: int) -> None:
    async with connect(server.url) as session:
        await case.run(Heavy(server.url, session), scale)


def _peak_megabytes(server: Server) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6


@contextmanager
def _bystander(url: str, agent: str = "") -> Iterator[list[float]]:
    """Once the block has ended, the list has the longest /health and the longest whole turn.

    They are timed in a process of their own, which the heavy user's client cannot hold up.
    """
    os.sync()  # or the disk may still be busy with the files of the case before
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_watch, args=(url, agent, theirs))
    process.start()
    theirs.close()
    waits: list[float] = []
    try:
        ours.recv()
        yield waits
        ours.send("stop")
        waits += ours.recv()
    except (EOFError, BrokenPipeError):
        raise BenchmarkError("One of the bystander's requests failed.") from None
    finally:
        process.kill()


def _watch(url: str, agent: str, driver: Connection) -> None:
    put_first(os.getpid())
    wire = replace(CHAT, request=lambda message: {"json": {"message": message, "agent": agent}})

    async def longest_ms(request: Callable[[], Awaitable[object]]) -> float:
        longest = 0.0
        while not (longest and driver.poll()):
            started = time.perf_counter()
            await request()
            longest = max(longest, time.perf_counter() - started)
            await asyncio.sleep(0.005)
        return longest * 1000

    async def watch() -> None:
        async def health() -> None:
            async with session.get("/health", raise_for_status=True) as response:
                await response.read()

        async def turn() -> None:
            await take_turn(session, wire, Script(tokens=5, calls=1), "bystander")

        async with connect(url) as session:
            await turn()  # The first one waits for the server to log in.
            driver.send("ready")
            driver.send(await asyncio.gather(longest_ms(health), longest_ms(turn)))

    uvloop.run(watch())
