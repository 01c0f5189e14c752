"""How long a heavy user keeps a bystander waiting, on a server that has one core and 1 GB.

All else shares the other core. So that the wait is the server's doing, the bystander has a model
server of its own, and both go ahead of the heavy user's client, model, database and MCP server. The
PostgreSQL that keeps the threads, if one does, comes between the two groups.

A virtual machine's host adds waits of its own, and the longest of thousands of turns is sure to
meet one. So each wait is also given net of those, and that figure decides.
"""

import asyncio
import multiprocessing
import operator
import os
import re
import resource
import sys
import time
import warnings
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import psutil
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
HEADINGS = "  /health   turn    net  skipped"


@dataclass
class Waits:
    """The longest of each kind, in milliseconds."""

    health: float = 0
    turn: float = 0
    net: float = 0  # of either, less the time for which the host took a core away
    requests: int = 0
    skipped: int = 0  # those that `net` leaves out, since the host stopped the disk during them

    def __str__(self) -> str:
        return (
            f"{self.health:9.0f}{self.turn:7.0f}{self.net:7.0f}{self.skipped / self.requests:9.1%}"
        )


def measure(model: Server, cases: Sequence[Case], on_postgres: bool) -> list[str]:
    """Run each case at each scale on a new server. Return those in which others waited too long."""
    missed = []
    command = [sys.executable, "-m", "crm_mcp", "{port}"]
    with (
        Postgres() as postgres,
        Postgres() as store,
        serve(command, core=DRIVER_CORE, cwd=PROGRAMS, env={}) as crm,
        start_model() as own_model,
    ):
        put_first(own_model.process.pid)
        put_first(int((store.folder / "data/postmaster.pid").read_text().split()[0]), priority=1)
        env = {"PGHOST": "127.0.0.1", "PGPORT": str(postgres.port), "MCP_URL": f"{crm.url}/mcp"}
        env |= {"PGDATABASE": "postgres", "PGUSER": "postgres"}
        env |= {"OPENAI_BASE_URL": f"{own_model.url}/v1"}
        print(f"{'The longest wait, in ms':<24}{HEADINGS}  peak MB")
        for case, scale in ((case, scale) for case in cases for scale in SCALES):
            label = f"{case.run.__name__} x{scale}"
            if on_postgres:
                env["APPKIT_DATABASE_URL"] = store.url(store.new_database())
            with served(model, PROGRAMS / "heavy", **env, **case.env) as server:
                server.process.rlimit(resource.RLIMIT_DATA, (MEMORY_BYTES, MEMORY_BYTES))
                with bystander(server.url, agent="other") as waits:
                    uvloop.run(_run(case, server, scale))
                print(f"{label:<24}{waits}{peak_megabytes(server):9.0f}")
            if waits.net >= MAX_WAIT_MS:
                missed.append(label)
    return missed


def put_first(pid: int, priority: int = 2) -> None:
    """`nice` would not do: Linux weighs sessions alike, and each PostgreSQL process starts one."""
    try:
        os.sched_setscheduler(pid, os.SCHED_FIFO, os.sched_param(priority))
    except PermissionError:
        warnings.warn("Without root, the waits include those for the driver's core.", stacklevel=1)


async def _run(case: Case, server: Server, scale: int) -> None:
    async with connect(server.url) as session:
        await case.run(Heavy(server.url, session), scale)


def peak_megabytes(server: Server) -> float:
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[0]) * 1024 / 1e6


@contextmanager
def bystander(url: str, agent: str = "") -> Iterator[Waits]:
    """The waits are filled in once the block has ended.

    They are timed in a process of their own, which the heavy user's client cannot hold up.
    """
    os.sync()  # or the disk may still be busy with the files of the case before
    ours, theirs = multiprocessing.Pipe()
    process = multiprocessing.Process(target=_watch, args=(url, agent, theirs))
    process.start()
    theirs.close()
    waits = Waits()
    try:
        ours.recv()
        yield waits
        ours.send("stop")
        vars(waits).update(vars(ours.recv()))
    except (EOFError, BrokenPipeError):
        raise BenchmarkError("One of the bystander's requests failed.") from None
    finally:
        process.kill()


def _watch(url: str, agent: str, driver: Connection) -> None:
    put_first(os.getpid())
    wire = replace(CHAT, request=lambda message: {"json": {"message": message, "agent": agent}})

    waits = Waits()

    async def longest_ms(request: Callable[[], Awaitable[object]]) -> float:
        longest = 0.0
        while not (longest and driver.poll()):
            stolen, returns = _stolen_ms(), _returns_of_memory()
            started = time.perf_counter()
            await request()
            took = (time.perf_counter() - started) * 1000
            longest = max(longest, took)
            waits.requests += 1
            if _returns_of_memory() == returns:
                waits.net = max(waits.net, took - max(map(operator.sub, _stolen_ms(), stolen)))
            else:
                waits.skipped += 1
            await asyncio.sleep(0.005)
        return longest

    async def watch() -> None:
        async def health() -> None:
            async with session.get("/health", raise_for_status=True) as response:
                await response.read()

        async def turn() -> None:
            await take_turn(session, wire, Script(tokens=5, calls=1), "bystander")

        async with connect(url) as session:
            await turn()  # The first one waits for the server to log in.
            driver.send("ready")
            waits.health, waits.turn = await asyncio.gather(longest_ms(health), longest_ms(turn))
            driver.send(waits)

    uvloop.run(watch())


def _stolen_ms() -> list[float]:
    """For how long the host has kept each core from running. Linux counts in steps of 10 ms."""
    return [core.steal * 1000 for core in psutil.cpu_times(percpu=True)]


def _returns_of_memory() -> list[str]:
    """Counters that rise when Linux has handed freed memory back to the host.

    Firecracker serves no disk while it takes the memory, which may be for 200 ms.
    """
    return [
        line for line in Path("/proc/interrupts").read_text().split("\n") if "reporting_vq" in line
    ]
