"""Seeded sequences of all that users and models do, and what must hold after any of them."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import suppress

import pytest

from appkit import Limits, create_agent, tool
from appkit.client import ApiError, Chat
from tests.standin.models import CLAUDE, CUT, calls, delta, says
from tests.standin.workspace import refuse

ENDINGS = {"response.completed", "response.incomplete", "response.failed"}


class Session:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.tickets = itertools.count()
        self.executed = Counter()
        self.approved = set()
        self.chats = []
        self.readers = []
        self.progress = asyncio.Event()

    def reply(self, body):
        def close():
            return "close", {"ticket": next(self.tickets)}

        delegate = ("agent-child", {"input": "Go"})
        return self.random.choice(
            [
                lambda: says("a", "b"),
                lambda: says("c", finish="length"),
                lambda: calls(close()),
                lambda: calls(("look", {}), close(), close()),
                lambda: calls(delegate, delegate, ("look", "{")),
                lambda: [delta(content="d"), CUT],
                lambda: [delta(content="e"), asyncio.Event()],
                lambda: refuse(503, "BUSY", "Busy", {"Retry-After": "0"}),
            ]
        )()

    async def close(self, ticket: int) -> None:
        self.executed[ticket] += 1
        await asyncio.sleep(0)

    async def read(self, chat):
        async for _ in chat:
            self.progress.set()
            if self.random.random() < 0.05:
                chat.disconnect()

    async def send(self, client):
        user = client.as_user(self.random.choice(["ada", "bob"]))
        thread_id = self.random.choice([None, *(chat.thread_id for chat, _ in self.chats[-3:])])
        try:
            chat = await user.chat("Go", thread_id=thread_id)
        except ApiError as refusal:
            assert refusal.status in (404, 429)
            return
        await anext(chat)
        self.chats.append((chat, user))
        self.readers.append(asyncio.create_task(self.read(chat)))

    async def decide(self, client):
        asked = [(c, e) for c, _ in self.chats[-4:] for e in c.events if "tool_name" in e]
        for chat, pending in asked[-3:]:
            approve = self.random.random() < 0.8
            if await chat.decide(pending, approve) and approve:
                assert pending["args"]["ticket"] not in self.approved
                self.approved.add(pending["args"]["ticket"])

    async def cancel(self, client):
        if self.chats:
            await self.random.choice(self.chats[-5:])[0].cancel()


@pytest.mark.parametrize("seed", range(12))
async def test_any_mix_leaves_everything_in_order(workspace, serve, models, seed):
    session = Session(seed)
    models.otherwise = session.reply
    tools = [tool(session.close, effect="write"), tool(lambda: "seen", name="look")]
    child = create_agent(instructions="", model=CLAUDE, tools=tools)
    parent = create_agent(instructions="", model=CLAUDE, tools=tools, agents={"child": child})
    client = await serve(parent, limits=Limits(max_concurrent_streams_per_user=3, max_tool_calls=9))
    supervisor = client.app.agents.supervisor
    await supervisor.services.workspace.login()

    for _ in range(120):
        step = session.random.choice([session.send] * 2 + [session.decide] * 4 + [session.cancel])
        await step(client)
        session.progress.clear()
        with suppress(TimeoutError):  # every run may be waiting for us
            await asyncio.wait_for(session.progress.wait(), 0.002)
    for chat, _ in session.chats:
        await chat.cancel()
    await asyncio.gather(*session.readers)

    assert models.rejections == []
    assert set(session.executed.values()) == {1} and session.executed.keys() <= session.approved
    for chat, user in session.chats:
        assert [e for e in chat.events if e["type"] in ENDINGS] == chat.events[-1:]
        assert None not in [call.output for call in chat.tool_calls]
        asked = Counter(e["approval_id"] for e in chat.events if "approval_id" in e)
        assert set(asked.values()) <= {2}
        replay = await Chat(user, await user.open("GET", f"streams/{chat.stream_id}")).finish()
        assert replay.events == chat.events
        thread = await user.thread(chat.thread_id)
        messages = thread["messages"]
        made = [call["id"] for m in messages for call in m.get("toolCalls", ())]
        assert made == [m["toolCallId"] for m in messages if m["role"] == "tool"]
        ending = chat.events[-1]["response"]
        outcomes = [
            m["outcome"] for m in messages if m.get("outcome", {}).get("id") == ending["id"]
        ]
        assert ([o["status"] for o in outcomes], thread["activeStreamId"]) == ([chat.status], None)
    running = [task.get_coro().cr_code.co_filename for task in asyncio.all_tasks()]
    assert [name.rpartition("/")[2] for name in running if "appkit/runtime" in name] == [
        "supervisor.py"
    ]
    assert b"appkit_live_runs 0.0" in await asyncio.to_thread(supervisor.metrics.render)
