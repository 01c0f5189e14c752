"""The heavy user's client, and the checks of what it gets."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import aiohttp
from yarl import URL

from appkit.client import Chat, Client, ToolUse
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


def case(**env: str) -> Callable[[Run], Case]:
    return lambda run: Case(run, env)


def expect(found: object, *right: object) -> None:
    if found not in right:
        raise BenchmarkError(f"The heavy user got {str(found)[:500]}, and not one of {right}.")


def expect_output(calls: list[ToolUse], part: str) -> None:
    if not calls or any(part not in (call.output or "") for call in calls):
        outputs = {str(call.output)[-200:] for call in calls}
        raise BenchmarkError(f"The heavy user's tools gave {outputs}, and not {part!r}.")


def sql(text: str) -> str:
    return json.dumps({"text": text}, ensure_ascii=False)
