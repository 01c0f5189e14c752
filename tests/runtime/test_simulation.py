"""Generated runs, killed at each of their commits in turn, and what must hold all the same.

A kill is the app's database going dead in the middle of a commit, which lands or does not. Another
app then opens the same file on the same port. SEEDS=200 runs more of them.
"""

import asyncio
import os
import random
from collections import Counter
from itertools import count

import pytest

from appkit import Agents, Finish, Server, SqliteThreadStore, create_agent, create_app, tool
from appkit.client import ApiError, Client, with_retries
from appkit.core.events import Text
from appkit.errors import Unavailable
from appkit.runtime import recorder
from appkit.stores.sql import database_of
from appkit.testing import call, serving

WRITES = "gated", "unmarked"


class World:
    """All that outlives a process: the model, the user, and what the tools have done."""

    def __init__(self, seed):
        self.seed = seed
        self.done, self.approved, self.faults = Counter(), set(), []
        self.read = set()  # tickets of reads, which may run and leave no trace
        self.cancel_at = random.Random(seed).choice([None, None, 9, 16])

        async def act(ticket: str) -> str:
            self.done[ticket] += 1
            await asyncio.sleep(0)
            return f"did {ticket}"

        effects = {"gated": "write", "unmarked": None, "read": "read"}
        tools = [tool(act, name=name, effect=effect) for name, effect in effects.items()]
        self.agent = create_agent(instructions="", model=self, tools=tools)
        for _ in range(2):
            below = {"child": self.agent}
            self.agent = create_agent(instructions="", model=self, tools=tools, agents=below)

    async def run(self, request):
        """The same conversation always gets the same reply."""
        messages = request.messages
        expected = [x for m in messages if m.role != "tool" for x in (None, *m.tool_calls)]
        if [m.tool_call_id for m in messages] != [c and c.id for c in expected]:
            self.faults.append(messages)
        steps = sum(m.role == "assistant" for m in messages)
        place = f"{messages[0].content}/{steps}"
        dice = random.Random(f"{self.seed} {place}")
        yield Text(f"At {place}")
        await asyncio.sleep(0)
        yield Text(".")
        size = dice.randint(2, 3) if place == "Go/0" else dice.randint(0, 2 - steps)
        chosen = enumerate(dice.choices(request.tools.names, k=size))
        fields = {"agent-child": "input"}
        tickets = {f"{place}.{n}": name for n, name in chosen}
        self.read |= {ticket for ticket, name in tickets.items() if name == "read"}
        calls = (call(name, **{fields.get(name, "ticket"): t}) for t, name in tickets.items())
        yield Finish(calls=tuple(calls))

    async def converse(self, client):
        chat = await with_retries(lambda: client.chat("Go", idempotency_key="once"))
        async for event in chat:
            if len(chat.events) == self.cancel_at:
                await chat.cancel()
            if event["type"] == "appkit.approval_pending":
                ticket = event["args"]["ticket"]
                if approve := random.Random(f"{self.seed} {ticket}").random() < 0.7:
                    self.approved.add(ticket)
                await chat.decide(event, approve)
        return chat


class Killer:
    def __init__(self, store, at, lands):
        self.dead = asyncio.Event()
        database, commits = database_of(store), count(1)
        write = database.write

        async def until_killed(*statements):
            is_the_runs = any(" ledger " in statement.sql for statement in statements)
            if not self.dead.is_set() and not (is_the_runs and next(commits) == at):
                return await write(*statements)
            first = not self.dead.is_set()
            self.dead.set()
            if first and lands:
                await write(*statements)
            raise Unavailable("Killed.")

        database.write = until_killed


async def simulate(folder, seed, at, lands):
    """False if the run was over before its commit number `at`."""
    world, path = World(seed), folder / f"{at}-{lands}.db"

    def app(store, port):
        app = create_app(
            [Server(), Agents(agents={"a": world.agent}, thread_store=store)], root=folder
        )
        app.overrides["port"] = port
        return serving(app)

    killer = Killer(store := SqliteThreadStore(path), at, lands)
    async with app(store, 0) as first:
        talking = asyncio.create_task(world.converse(Client(str(first.url))))
        dying = asyncio.create_task(killer.dead.wait())
        await asyncio.wait([talking, dying], return_when=asyncio.FIRST_COMPLETED)
        dying.cancel()
    async with app(SqliteThreadStore(path), first.url.port) as client:
        chat = await talking
        thread = await client.request("GET", f"threads/{chat.thread_id}", params={"steps": "all"})
        with pytest.raises(ApiError, match="409"):
            await client.chat("Other", idempotency_key="once")
    check(world, chat, thread)
    return killer.dead.is_set()


def check(world, chat, thread):
    messages = thread["messages"]
    calls = {c["id"]: c for m in messages for c in m.get("toolCalls", ())}
    results = [m for m in messages if m["role"] == "tool"]
    assert world.faults == []
    assert sorted(m["toolCallId"] for m in results) == sorted(calls)
    for result in results:
        made = calls[result["toolCallId"]]
        name, ticket = made["name"], made["args"].get("ticket")
        if name in WRITES:
            assert world.done[ticket] in {"ok": [1], "unknown": [0, 1]}.get(
                result["disposition"], [0]
            )
        if name == "gated" and world.done[ticket]:
            assert ticket in world.approved and result["approval"]["decidedBy"] == "local"
    assert world.done.keys() <= {c["args"].get("ticket") for c in calls.values()} | world.read

    [outcome] = [m["outcome"] for m in messages if "outcome" in m]
    assert (outcome["status"], thread["state"]) == (chat.status, "idle")
    assert chat.status == "completed" or (world.cancel_at and chat.reason == "cancelled")

    numbers = [event["sequence_number"] for event in chat.events]
    assert numbers == sorted(set(numbers))
    items = [e["item"] for e in chat.events if e["type"] == "response.output_item.added"]
    assert len({item["id"] for item in items}) == len(items)
    told = [(i["call_id"], i["output"], i["disposition"]) for i in items if "output" in i]
    assert told == [(m["toolCallId"], m["content"], m["disposition"]) for m in results]
    said = [m["content"] for m in messages if m["role"] == "assistant" and "parentCallId" not in m]
    assert chat.messages == [*filter(None, said)]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 6))))
async def test_a_run_that_is_killed_at_any_commit_goes_on(tmp_path, monkeypatch, impatient, seed):
    monkeypatch.setattr(recorder, "GATHER_SECONDS", [0, 0.02][seed % 2])

    for at in count(1):
        if not any([await simulate(tmp_path, seed, at, lands) for lands in (False, True)]):
            break

    assert at > 2
