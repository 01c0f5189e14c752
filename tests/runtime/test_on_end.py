"""`on_end` in real processes: at least once if they are killed, and once if they are not."""

import asyncio
import json
from contextlib import AsyncExitStack

import asyncpg
import pytest

from tests.support.chats import DELTA
from tests.support.postgres import eventually
from tests.support.projects import write

TOKEN = "token-of-ann-" + "0" * 20

SERVER = """
    import asyncio, json, os, sys

    from appkit import Agents, Hooks, Limits, Server, create_agent, create_app
    from appkit.stores import timing
    from appkit.testing import ScriptedModel

    timing.TICK_SECONDS = 0.02
    timing.BEAT_SECONDS = timing.SWEEP_SECONDS = 0.2
    timing.LEASE_SECONDS = 2
    hangs = os.environ.get("HANG")

    class Report(Hooks):
        async def on_end(self, ctx, outcome):
            seen = [outcome.id, outcome.status, ctx.user_id, ctx.agent, ctx.thread_id, ctx.inputs]
            print("on_end", json.dumps(seen), file=sys.stderr, flush=True)
            if hangs == "hook":
                await asyncio.Event().wait()
            if hangs == "cancel":
                raise asyncio.CancelledError

    reply = ["An ", *[asyncio.Event()] * (hangs == "model"), "answer"]
    agent = create_agent(instructions="", model=ScriptedModel(*[reply] * 9), hooks=[Report()])
    limits = Limits(max_concurrent_streams_per_user=1)
    app = create_app([Server(), Agents(agents={"agent": agent}, limits=limits, admins=["root"])])
"""


@pytest.fixture
def start(spawn_server, tmp_path, database):
    write(tmp_path, {"server/server.py": SERVER})
    return lambda **env: spawn_server(database.url, **env)


def calls(server):
    lines = server.log.splitlines()
    return [json.loads(line.removeprefix("on_end")) for line in lines if line.startswith("on_end")]


async def until(database, query, expected):
    async def is_so():
        return await asyncio.to_thread(database.sql, query) == expected

    await eventually(is_so)


async def all_done(database):
    await until(database, "SELECT count(*) FROM errands", "0")


async def test_a_hook_that_was_cut_short_is_called_again_after_the_restart(start, database):
    old = await start(HANG="hook")
    chat = await old.client.as_user("ann", TOKEN).ask("Go", inputs={"shop": 7})
    await old.logged("on_end [")
    assert TOKEN not in await asyncio.to_thread(database.dump)
    await old.kill()

    new = await start()

    await new.logged("on_end [")
    await all_done(database)
    expected = [chat.response_id, "completed", "ann", "agent", chat.thread_id, {"shop": 7}]
    assert calls(old) == calls(new) == [expected]


async def test_so_is_that_of_a_run_that_was_itself_recovered(start, database):
    first = await start(HANG="model")
    await (chat := await first.client.chat("Go")).until(DELTA)
    await first.kill()
    second = await start(HANG="hook")
    await second.logged("on_end [")
    await second.kill()

    third = await start()

    await third.logged("on_end [")
    assert calls(second) == calls(third)
    assert [(seen[1], seen[4]) for seen in calls(third)] == [("completed", chat.thread_id)]


async def test_a_slow_hook_holds_nothing_up_and_is_left_to_its_process(start, database):
    slow, other = await start(HANG="hook"), await start()
    chat = await slow.client.ask("Go")
    await slow.logged("on_end [")

    later = await other.client.ask("Again", thread_id=chat.thread_id)
    await other.logged("on_end [")
    if "postgres" in database.url:  # until its first lease would have run out
        age = "extract(epoch FROM now()) - since / 1000.0"
        await until(database, f"SELECT count(*) FROM errands WHERE {age} > 3", "1")
    assert [seen[0] for seen in calls(other)] == [later.response_id]
    await slow.kill()

    await other.logged("on_end [", times=2)
    await all_done(database)
    assert [seen[0] for seen in calls(other)] == [later.response_id, chat.response_id]


@pytest.mark.parametrize("hangs", ["never", "cancel"])
async def test_a_hook_is_called_once_if_nothing_crashes(start, database, hangs):
    server = await start(HANG=hangs)
    chat = await server.client.ask("Go")
    await server.logged("on_end [")

    server.process.terminate()
    await server.process.wait()

    assert [seen[0] for seen in calls(server)] == [chat.response_id]
    assert database.sql("SELECT count(*) FROM errands") == "0"


async def test_a_hook_in_which_processes_keep_dying_is_given_up(start, database):
    server = await start(HANG="hook")
    await server.client.ask("Go")

    for _ in range(3):
        await server.logged("on_end [")
        await server.kill()
        server = await start(HANG="hook")

    await server.logged("gave up an errand")
    await all_done(database)
    assert calls(server) == []


async def test_an_app_without_the_hook_writes_nothing_for_it(company, database):
    ann = await company("One", "Two")
    database.sql("ALTER TABLE errands RENAME COLUMN details TO out_of_reach")

    assert [(await ann.ask("Go")).status for _ in range(2)] == ["completed"] * 2


@pytest.mark.parametrize("erases", ["thread", "user"])
async def test_what_is_erased_is_not_kept_for_a_hook_that_is_still_due(start, database, erases):
    old = await start(HANG="hook")
    ann = old.client.as_user("ann")
    chat = await ann.ask("Go", inputs={"diagnosis": "gout"})
    await old.logged("on_end [")

    if erases == "thread":
        await ann.request("DELETE", f"threads/{chat.thread_id}")
    else:
        await old.client.as_user("root").request("DELETE", "users/ann")

    assert "gout" not in await asyncio.to_thread(database.dump)
    await old.kill()
    await (new := await start()).logged("on_end [")
    assert calls(new) == [[chat.response_id, "completed", "ann", "agent", chat.thread_id, {}]]


async def test_a_lease_is_renewed_without_waiting_for_a_locked_row(start, database):
    """Waiting could be a deadlock with a commit that deletes several errands."""
    if "postgres" not in database.url:
        pytest.skip("SQLite has no leases to renew")
    server = await start(HANG="hook")
    for _ in range(2):
        await server.client.ask("Go")
    await server.logged("on_end [", times=2)

    async with AsyncExitStack() as stack:
        stack.push_async_callback((other := await asyncpg.connect(database.url)).close)
        await other.execute("BEGIN; SELECT 1 FROM appkit.errands LIMIT 1 FOR UPDATE")

        await until(database, "SELECT count(*) FROM errands WHERE expires_at < now()", "1")
        assert database.sql("SELECT count(*) FROM errands WHERE expires_at > now()") == "1"
