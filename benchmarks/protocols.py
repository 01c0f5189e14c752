"""What a turn costs on each protocol beside chat, and what large requests cost other users."""

import argparse
import asyncio
import base64
import itertools
import random
import statistics
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from typing import Any

import msgspec
import uvloop

from benchmarks.bystander import bystander, peak_megabytes
from benchmarks.compare import LOADS, Load
from benchmarks.driver import CHAT, RESPONSES, Wire, connect, drive
from benchmarks.lineup import start_model
from benchmarks.model import Script
from benchmarks.process import BenchmarkError, Server, pin_driver
from benchmarks.project import project, served

ROUNDS = 5
SENDERS = 50
FILE_BYTES = 25 << 20
SHOWN = {"5 tokens": "short", "500 tokens": "burst", "3 calls": "tools"}

_chats = itertools.count()


def _json(make: Callable[[str], dict[str, Any]]) -> Callable[[str], dict[str, Any]]:
    return lambda message: {"json": make(message)}


def _user(message: str) -> dict[str, Any]:
    return {"id": "1", "role": "user", "content": message}


def _ui_message(role: str, text: str, number: int = 1) -> dict[str, Any]:
    return {"id": str(number), "role": role, "parts": [{"type": "text", "text": text}]}


def _delta_of(kind: str) -> Callable[[dict[str, Any]], str | None]:
    return lambda event: event["delta"] if event["type"] == kind else None


WIRES = {
    "chat": CHAT,
    "Responses": RESPONSES,
    "background": replace(
        RESPONSES, request=_json(lambda m: {"input": m, "stream": True, "background": True})
    ),
    "completions": Wire(
        "/v1/chat/completions",
        _json(lambda m: {"messages": [_user(m)], "stream": True}),
        text=lambda event: event["choices"][0]["delta"].get("content"),
        succeeded=lambda event: event["choices"][0]["finish_reason"] == "stop",
    ),
    "MCP": Wire(
        "/mcp",
        _json(
            lambda m: {
                **{"jsonrpc": "2.0", "id": 1, "method": "tools/call"},
                "params": {"name": "main", "arguments": {"input": m}},
            }
        ),
        text=lambda event: event["result"]["content"][0]["text"],
        succeeded=lambda event: not event["result"]["isError"],
    ),
    "AG-UI": Wire(
        "/api/agents/ag-ui",
        _json(lambda m: {"threadId": str(next(_chats)), "runId": "1", "messages": [_user(m)]}),
        text=_delta_of("TEXT_MESSAGE_CONTENT"),
        succeeded=lambda event: event["type"] == "RUN_FINISHED",
    ),
    "AI SDK": Wire(
        "/api/agents/ai-sdk",
        _json(lambda m: {"id": str(next(_chats)), "messages": [_ui_message("user", m)]}),
        text=_delta_of("text-delta"),
        succeeded=lambda event: event.get("finishReason") == "stop",
    ),
}


async def cpu_ms(server: Server, wire: Wire, load: Load, share: float) -> float:
    turns, before = max(round(load.turns * share), load.clients), server.cpu_seconds()
    await drive(server.url, wire, load.script, turns=turns, clients=load.clients)
    return (server.cpu_seconds() - before) * 1000 / turns


def turns(server: Server, share: float) -> None:
    """The protocols take turns, so that the machine's moods touch them alike."""

    async def one_round(load: Load) -> list[float]:
        return [await cpu_ms(server, wire, load, share) for wire in WIRES.values()]

    print(f"{'CPU for a turn':<14}{'chat, ms':>12}", *(f"{name:>12}" for name in [*WIRES][1:]))
    for label, name in SHOWN.items():
        _, *rounds = [uvloop.run(one_round(LOADS[name])) for _ in range(ROUNDS + 1)]
        chat = statistics.median(figures[0] for figures in rounds)
        ratios = zip(*([ms / figures[0] for ms in figures[1:]] for figures in rounds), strict=True)
        print(f"{label:<14}{chat:12.2f}", *(f"{statistics.median(r):11.2f}x" for r in ratios))


def large(server: Server, share: float) -> None:
    message, senders = Script(tokens=5).message, max(round(SENDERS * share), 1)
    data = base64.b64encode(random.Random(0).randbytes(FILE_BYTES)).decode()
    file = {"type": "input_file", "filename": "a.bin", "file_data": data}
    with_file = {"input": [{"content": [file]}, _user(message)], "store": False}
    said = [_ui_message(("user", "assistant")[n % 2], "A word. " * 500, n) for n in range(1000)]
    long = {"id": "long", "messages": [*said, _ui_message("user", message, len(said))]}
    cases = {
        f"{senders} requests, each with a file of 25 MiB": ("/responses", with_file, senders),
        f"A history of {len(said)} messages, 4 MB": ("/api/agents/ai-sdk", long, 1),
    }
    for label, (path, body, count) in cases.items():
        encoded = msgspec.json.encode(body)
        with bystander(server.url) as waits:
            before = peak_megabytes(server)
            uvloop.run(_send_together(server, path, encoded, count))
        added = peak_megabytes(server) - before
        print(f"{label}: {added:.0f} MB more; others wait {waits.turn:.0f} ms at most")


async def _send_together(server: Server, path: str, body: bytes, count: int) -> None:
    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(body), 1 << 18):
            yield body[start : start + (1 << 18)]

    async def send(user: int) -> None:
        headers = {"X-Forwarded-User": f"heavy-{user}", "Content-Type": "application/json"}
        async with session.post(path, data=pieces(), headers=headers) as response:
            if '"completed"' not in (text := await response.text()):
                raise BenchmarkError(f"{path} got HTTP {response.status}: {text[-500:]}")

    async with connect(server.url) as session:
        await asyncio.gather(*map(send, range(count)))


CHECKS = {"turns": turns, "large": large}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.protocols", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--share", type=float, default=1, help="of the full load, such as 0.1")
    options = parser.parse_args()
    pin_driver()
    with start_model() as model, project() as root:
        for name in options.only:
            url = f"sqlite:///{root}/{name}.db"
            with served(model, root, APPKIT_DATABASE_URL=url) as server:
                CHECKS[name](server, options.share)


if __name__ == "__main__":
    main()
