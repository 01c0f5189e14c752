"""Real server processes that are killed, stopped or frozen, and databases that go wrong."""

import asyncio
import resource
import signal
import sqlite3
from contextlib import closing
from itertools import count, cycle, pairwise

import pytest

from appkit.client import ApiError
from appkit.core.history import OUTCOME_UNKNOWN
from tests.support.chats import DELTA, PENDING, kinds, lines, outputs, resumed
from tests.support.postgres import Postgres, eventually
from tests.support.processes import spawn
from tests.support.projects import write

TOKEN = "token-of-ann-" + "0" * 20

# Whatever hangs does so only in a process that was started with HANG.
SERVER = """
    import asyncio, os, pathlib, sys

    from appkit import Agents, Server, create_agent, create_app, tool
    from appkit.stores import sqlite, timing
    from appkit.testing import ScriptedModel, call

    timing.TICK_SECONDS = 0.02
    timing.BEAT_SECONDS = timing.SWEEP_SECONDS = sqlite.LOCK_SECONDS = 0.2
    timing.LEASE_SECONDS = float(os.environ.get("LEASE", 2))
    timing.RETRY_SECONDS = float(os.environ.get("RETRY", 30))
    hangs = [asyncio.Event()] if "HANG" in os.environ else []

    async def act(name: str, ctx) -> str:
        with pathlib.Path("acts").open("a") as acts:
            print(name, *filter(None, [ctx.caller.token]), file=acts)
        print("acting", name, file=sys.stderr, flush=True)
        for event in hangs if name.startswith("slow") else ():
            await event.wait()
        return f"did {name}"

    def reply(request):
        said = request.messages[-1].content
        match said.split():
            case ["talk"]:
                return ["Half ", *hangs, "an answer"]
            case ["ask", *task]:
                return call("agent-child", input=" ".join(task))
            case ["call", *calls]:
                return [call(c.split(":")[0], name=c.split(":")[1]) for c in calls]
        return ["Re: ", said]

    effects = {"pay": "write", "unmarked": None, "look": "read"}
    tools = [tool(act, name=name, effect=effect) for name, effect in effects.items()]
    tools.append(tool(act, name="as_user", effect="read", requires_user_context=True))
    model, below = ScriptedModel(*[reply] * 100_000), {}
    for _ in range(3):
        agent = create_agent(instructions="", model=model, tools=tools, agents=below)
        below = {"child": agent}
    app = create_app([Server(), Agents(agents={"agent": agent})])
"""


@pytest.fixture
def start(spawn_server, tmp_path):
    write(tmp_path, {"server/server.py": SERVER})
    return spawn_server


@pytest.fixture
def acts(tmp_path):
    return lambda: sorted((tmp_path / "acts").read_text().splitlines())


@pytest.fixture
def own_postgres():
    with Postgres() as server:
        yield server


async def status_of(http, server, path):
    async with http.get(server.url + path) as response:
        return response.status


def fates(chat):
    return {call.args.get("name"): call.disposition for call in chat.tool_calls}


async def test_killed_runs_go_on_by_themselves_and_repeat_no_write(start, database, acts):
    old = await start(database.url, HANG="1")
    talking = await old.client.chat("talk")
    half = await talking.until(DELTA)
    side_by_side = await old.client.chat("call unmarked:slow-1 look:slow-2")
    deep = await old.client.chat("ask ask call pay:slow-3 pay:later")
    await deep.decide(await deep.until(PENDING), True)
    two_writes = await old.client.chat("call pay:first pay:second")
    await two_writes.decide(await two_writes.until(PENDING), True)
    second = await two_writes.until(PENDING)
    await old.logged("acting slow", times=3)

    await old.kill()
    new = await start(database.url, after=old)
    await new.logged("run ended", times=2)

    assert (await talking.finish()).text == "Half an answer"
    closed, resumed_event = talking.events[3:5]
    assert (closed["item"]["id"], closed["item"]["status"]) == (half["item_id"], "incomplete")
    assert resumed_event["discarded_item_ids"] == [half["item_id"]]
    assert await lines(new.client, talking.thread_id) == [
        *("user: talk", "assistant: Half an answer (completed)")
    ]
    assert fates(await side_by_side.finish()) == {"slow-1": "unknown", "slow-2": "ok"}
    assert outputs(side_by_side)[0] == OUTCOME_UNKNOWN
    assert fates(await deep.finish()) == {None: "ok", "slow-3": "unknown", "later": "denied"}
    assert await two_writes.decide(second, True)
    assert fates(await two_writes.finish()) == {"first": "ok", "second": "ok"}
    assert acts() == ["first", "second", "slow-1", "slow-2", "slow-2", "slow-3"]


async def test_an_approval_outlives_any_number_of_stops(start, database, acts):
    server = await start(database.url)
    chat = await server.client.chat("ask call pay:rent")
    pending = await chat.until(PENDING)

    for stop in (signal.SIGTERM, signal.SIGKILL, signal.SIGKILL, signal.SIGKILL):
        server.process.send_signal(stop)
        await server.process.wait()
        server = await start(database.url, after=server)

    assert (await server.client.thread(chat.thread_id))["state"] == "waiting"
    assert await chat.decide(pending, True)
    assert ((await chat.finish()).text, acts()) == ("Re: Re: did rent", ["rent"])
    assert [event["sequence_number"] for event in chat.events] == [*range(len(chat.events))]


async def test_a_recovered_call_waits_for_its_users_token(start, database, acts):
    old = await start(database.url, HANG="1")
    chat = await old.client.as_user("ann", "old-" + TOKEN).chat("call as_user:slow")
    await chat.until("response.output_item.done")
    await old.logged("acting slow")
    await old.kill()
    new = await start(database.url)

    without = await resumed(new.client.as_user("ann"), chat.stream_id)
    assert (await without.until("appkit.waiting"))["reason"] == "sign_in"
    assert acts() == [f"slow old-{TOKEN}"]
    await resumed(new.client.as_user("ann", "new-" + TOKEN), chat.stream_id)

    assert (await without.finish()).text == "Re: did slow"
    assert acts() == [f"slow new-{TOKEN}", f"slow old-{TOKEN}"]
    assert TOKEN not in await asyncio.to_thread(database.dump)


async def test_a_run_that_keeps_dying_is_ended(start, database):
    server = await start(database.url, HANG="1", LEASE="1")
    chat = await server.client.chat("talk")

    for _ in range(3):
        await chat.until(DELTA)
        await server.kill()
        server = await start(database.url, after=server, HANG="1", LEASE="1")

    assert (await chat.finish()).reason == "interrupted"
    assert [e["attempt"] for e in chat.events if e["type"] == "appkit.resumed"] == [1, 2, 3]
    assert (await lines(server.client, chat.thread_id))[-1].endswith("(interrupted)")


async def test_a_run_is_left_to_its_process_for_as_long_as_that_lives(start, database):
    a = await start(database.url, HANG="1")
    chat = await a.client.chat("talk")
    await chat.until(DELTA)
    b = await start(database.url)
    await b.client.ask("A turn of its own")
    await chat.cancel()
    assert "appkit.resumed" not in kinds(await chat.finish())

    await (await a.client.chat("talk")).until(DELTA)
    await a.kill()

    await b.logged("run ended", times=2)
    assert b.log.count("status=completed") == 2


async def test_the_terminal_chat_rides_through_a_kill(start, tmp_path):
    url = f"sqlite:///{tmp_path}/threads.db"
    old = await start(url, HANG="1")
    chat = await spawn("chat", "--url", old.url, cwd=tmp_path, stdin=asyncio.subprocess.PIPE)
    chat.stdin.write(b"call look:slow\n")
    await old.logged("acting slow")

    await old.kill()
    await start(url, after=old)

    answer, _ = await chat.communicate(b"")
    assert (chat.returncode, answer) == (0, b"Re: did slow\n")


async def test_the_terminal_chat_adopts_nothing(start, tmp_path):
    url = f"sqlite:///{tmp_path}/threads.db"
    old = await start(url, HANG="1")
    cut = await old.client.chat("talk")
    await cut.until(DELTA)
    await old.kill()

    env, pipe = {"APPKIT_DATABASE_URL": url}, asyncio.subprocess.PIPE
    answer, _ = await (await spawn("chat", cwd=tmp_path, env=env, stdin=pipe)).communicate(b"Hi\n")
    new = await start(url, after=old)

    assert answer == b"Re: Hi\n"
    await new.logged("run ended")
    assert (await cut.finish()).text == "Half an answer"


async def test_a_frozen_instance_wakes_to_write_nothing(start, database_url, acts):
    a, b = await asyncio.gather(start(database_url, HANG="1"), start(database_url))
    chat = await a.client.chat("call look:slow unmarked:x pay:y")
    await a.logged("acting x")
    await chat.until("response.output_item.done")

    a.process.send_signal(signal.SIGSTOP)
    elsewhere = await (await resumed(b.client, chat.stream_id)).finish(approve=True)
    a.process.send_signal(signal.SIGCONT)

    assert (await chat.finish()).text == elsewhere.text == "Re: did y"
    assert acts() == ["slow", "slow", "x", "y"]
    assert sum(line.endswith(")") for line in await lines(a.client, chat.thread_id)) == 1


async def test_a_locked_file_delays_an_answer_and_no_read(start, tmp_path):
    server = await start(f"sqlite:///{tmp_path}/threads.db", HANG="1")
    chat = await server.client.chat("talk")
    await chat.until(DELTA)

    with closing(sqlite3.connect(tmp_path / "threads.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        cancelling = asyncio.create_task(chat.cancel())
        await server.logged("will be tried again")
        assert await lines(server.client, chat.thread_id) == ["user: talk"]

    await cancelling
    assert (await chat.finish()).reason == "cancelled"
    assert await lines(server.client, chat.thread_id) == [
        "user: talk",
        "assistant: Half  (cancelled)",
    ]


async def test_a_full_disk_gives_503_until_there_is_room(start, tmp_path, http):
    server = await start(f"sqlite:///{tmp_path}/threads.db")
    first = await server.client.ask("Hi")
    full = (tmp_path / "threads.db-wal").stat().st_size

    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (full, resource.RLIM_INFINITY))
    with pytest.raises(ApiError, match="HTTP 503: The thread store is out of order"):
        await server.client.chat("Hi")
    assert await status_of(http, server, "/ready") == 503
    assert len(await lines(server.client, first.thread_id)) == 2

    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert await status_of(http, server, "/ready") == 200
    assert (await server.client.ask("Hi")).status == "completed"


@pytest.mark.parametrize("retry", ["30", "0"])
async def test_runs_ride_out_an_outage_and_new_ones_are_refused(
    start, own_postgres, http, acts, retry
):
    server = await start(own_postgres.url("postgres"), HANG="1", RETRY=retry)
    talking = await server.client.chat("talk")
    await talking.until(DELTA)
    paying = await server.client.chat("call pay:rent")
    pending = await paying.until(PENDING)

    await asyncio.to_thread(own_postgres.stop)
    asked = asyncio.gather(paying.decide(pending, True), talking.cancel())
    with pytest.raises(ApiError, match="503"):
        await server.client.chat("Hi")
    assert [await status_of(http, server, path) for path in ("/health", "/ready")] == [200, 503]
    assert "acting" not in server.log
    await asyncio.to_thread(own_postgres.start)

    await asked
    assert await status_of(http, server, "/ready") == 200
    assert ((await paying.finish()).text, acts()) == ("Re: did rent", ["rent"])
    assert (await talking.finish()).reason == "cancelled"


async def test_a_restart_under_load_loses_and_doubles_no_answer(start, own_postgres):
    pair = await asyncio.gather(*(start(own_postgres.url("postgres"), LEASE="10") for _ in "ab"))
    answered = {f"user{n}": [] for n in range(8)}
    threads = {u: (await pair[0].client.as_user(u).ask("Hi")).thread_id for u in answered}
    refused, done = set(), asyncio.Event()

    async def converse(user):
        for n, server in zip(count(), cycle(pair)):
            if done.is_set():
                return
            try:
                chat = await server.client.as_user(user).ask(str(n), thread_id=threads[user])
            except ApiError as error:
                refused.add(error.status)
                await asyncio.sleep(0.05)
            else:
                answered[user] += [chat.text] * (chat.status == "completed")

    async def all_go_on():
        before = {user: len(texts) for user, texts in answered.items()}

        async def have():
            return all(len(texts) >= before[user] + 3 for user, texts in answered.items())

        await eventually(have)

    async with asyncio.TaskGroup() as load:
        for user in answered:
            load.create_task(converse(user))
        await all_go_on()
        await asyncio.to_thread(own_postgres.stop)
        await asyncio.to_thread(own_postgres.start)
        await all_go_on()
        done.set()

    assert refused == {503}
    for user, texts in answered.items():
        stored = await lines(pair[1].client.as_user(user), threads[user])
        assert {stored.count(f"assistant: {text} (completed)") for text in texts} == {1}
        assert not any(x.endswith(")") and y.endswith(")") for x, y in pairwise(stored))
