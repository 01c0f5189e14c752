"""Real server processes that are killed or frozen, and a database that goes away."""

import asyncio
import signal
from contextlib import AsyncExitStack
from itertools import count, cycle, pairwise

import pytest

from appkit import PostgresThreadStore, create_agent, tool
from appkit.client import ApiError
from appkit.core.errors import Unavailable
from appkit.core.history import OUTCOME_UNKNOWN
from appkit.stores.postgres import timing
from appkit.stores.postgres.remains import NEVER_APPROVED
from appkit.testing import ScriptedModel, call
from tests.postgres import Postgres, eventually, lines, resumed
from tests.support import kinds, outputs, server_process, write

DELTA = "response.output_text.delta"
PENDING = "appkit.approval_pending"
INTERRUPTED = "assistant:  (interrupted)"

SERVER = """
    import asyncio, os, sys

    from appkit import Agents, Limits, Server, create_agent, create_app, tool
    from appkit.stores.postgres import timing
    from appkit.testing import ScriptedModel, call

    timing.TICK_SECONDS = 0.02
    timing.BEAT_SECONDS = 0.2
    timing.LEASE_SECONDS = float(os.environ.get("LEASE", 3))

    @tool(effect="write")
    async def pay(hang: bool = False) -> str:
        '''Pay.'''
        print("paying", file=sys.stderr, flush=True)
        await asyncio.sleep(1000 if hang else 0)
        return "Paid"

    def reply(request):
        said = request.messages[-1].content
        return {
            "talk": ["Half ", "an answer", asyncio.Event()],
            "pay": ["Paying", call("pay")],
            "pay slowly": ["Paying", call("pay", hang=True)],
        }.get(said, ["Re: ", said])

    model = ScriptedModel(*[reply] * 100_000)
    agent = create_agent(instructions="Be brief.", model=model, tools=[pay])
    limits = Limits(max_concurrent_streams_per_user=1)
    app = create_app([Server(), Agents(agents={"agent": agent}, limits=limits)])
"""


@pytest.fixture
async def start_pair(tmp_path):
    async def start(url, **env):
        env["APPKIT_DATABASE_URL"] = url
        starting = (stack.enter_async_context(server_process(tmp_path, env=env)) for _ in "ab")
        return await asyncio.gather(*starting)

    write(tmp_path, {"server/server.py": SERVER})
    async with AsyncExitStack() as stack:
        yield start


@pytest.fixture
async def pair(start_pair, database_url):
    return await start_pair(database_url)


@pytest.fixture
def own_postgres():
    with Postgres() as server:
        yield server


async def watched(chat, survivor, kind):
    """The run as the other instance shows it, once an event of this kind has reached it."""
    await chat.until(kind)
    elsewhere = await resumed(survivor.client, chat.stream_id)
    await elsewhere.until(kind)
    return elsewhere


async def status_of(http, server, path):
    async with http.get(server.url + path) as response:
        return response.status


async def test_one_conversation_alternates_between_instances(pair):
    a, b = pair
    chat = await a.client.chat("pay")
    await (elsewhere := await watched(chat, b, PENDING)).decide(elsewhere.events[-1], True)
    assert (await elsewhere.finish()).text == "Paying\n\nRe: Paid"

    for n, server in enumerate([b, a, b, a]):
        assert (await server.client.ask(str(n), thread_id=chat.thread_id)).text == f"Re: {n}"

    assert (await lines(b.client, chat.thread_id))[4:] == [
        line for n in range(4) for line in (f"user: {n}", f"assistant: Re: {n} (completed)")
    ]


async def test_killed_in_mid_answer_the_text_is_kept_and_the_slot_freed(pair):
    a, b = pair
    chat = await a.client.chat("talk")
    elsewhere = await watched(chat, b, DELTA)
    await elsewhere.until(DELTA)

    await a.kill()

    assert (await elsewhere.finish()).reason == "interrupted"
    assert await lines(b.client, chat.thread_id) == [
        "user: talk",
        "assistant: Half an answer (interrupted)",
    ]
    assert (await b.client.ask("New thread")).status == "completed"


async def test_a_reader_who_is_ahead_of_the_journal_gets_each_closing_event_once(pair):
    a, b = pair
    chat = await a.client.chat("talk")
    await watched(chat, b, DELTA)

    await a.kill()

    elsewhere = await (await resumed(b.client, chat.stream_id, after=50)).finish()
    assert elsewhere.reason == "interrupted"
    first, *rest = elsewhere.events
    again = await resumed(b.client, chat.stream_id, after=first["sequence_number"])
    assert [event async for event in again] == rest


async def test_killed_in_mid_tool_the_outcome_is_unknown_and_the_thread_goes_on(pair):
    a, b = pair
    chat = await a.client.chat("pay slowly")
    await chat.decide(await chat.until(PENDING), True)
    await a.logged("paying")

    await a.kill()

    assert (await b.client.ask("Well?", thread_id=chat.thread_id)).text == "Re: Well?"
    assert await lines(b.client, chat.thread_id) == [
        *("user: pay slowly", "assistant: Paying", f"tool: {OUTCOME_UNKNOWN}", INTERRUPTED),
        *("user: Well?", "assistant: Re: Well? (completed)"),
    ]
    elsewhere = await (await resumed(b.client, chat.stream_id)).finish()
    assert [event["decision"] for event in elsewhere.events if "decision" in event] == ["approve"]
    assert outputs(elsewhere) == [OUTCOME_UNKNOWN]
    assert "paying" not in b.log


async def test_killed_in_mid_approval_it_expires_and_the_call_never_runs(pair):
    a, b = pair
    chat = await a.client.chat("pay")
    elsewhere = await watched(chat, b, PENDING)

    await a.kill()

    assert not await elsewhere.decide(elsewhere.events[-1], True)
    assert (await elsewhere.until("appkit.approval_resolved"))["decision"] == "expired"
    assert (await elsewhere.finish()).reason == "interrupted"
    expected = ["user: pay", "assistant: Paying", f"tool: {NEVER_APPROVED}", INTERRUPTED]
    assert await lines(b.client, chat.thread_id) == expected
    assert "paying" not in a.log + b.log


async def test_a_frozen_instance_wakes_to_write_nothing(pair):
    a, b = pair
    chat = await a.client.chat("talk")
    await (await watched(chat, b, DELTA)).until(DELTA)

    a.process.send_signal(signal.SIGSTOP)
    await b.client.ask("Hello?", thread_id=chat.thread_id)
    a.process.send_signal(signal.SIGCONT)

    assert (await chat.finish()).reason == "interrupted"
    assert await lines(a.client, chat.thread_id) == [
        *("user: talk", "assistant: Half an answer (interrupted)"),
        *("user: Hello?", "assistant: Re: Hello? (completed)"),
    ]
    assert (await a.client.ask("Back", thread_id=chat.thread_id)).status == "completed"


async def test_an_instance_that_has_yet_to_notice_its_loss_starts_no_approved_call(
    serve, postgres, database_url
):
    """The second write of a step, before which there is nothing to save."""
    paid = []

    @tool(effect="write")
    async def pay() -> str:
        """Pay."""
        paid.append(1)
        return "Paid"

    agent, model = create_agent(instructions="Pay.", tools=[pay]), ScriptedModel([call("pay")] * 2)
    client = await serve(agent, model=model, settings={"database_url": database_url})
    chat = await client.chat("Pay twice")
    await chat.decide(await chat.until(PENDING), True)
    second = await chat.until(PENDING)

    postgres.sql("UPDATE appkit.leases SET expires_at = now()", database_url.rpartition("/")[2])
    await chat.decide(second, True)

    assert (await chat.finish()).reason == "interrupted"
    assert paid == [1]
    assert (await lines(client, chat.thread_id))[2::2] == ["tool: Paid", INTERRUPTED]


async def test_a_transaction_that_freezes_gives_up_its_locks(database_url, monkeypatch):
    monkeypatch.setattr(timing, "LEASE_SECONDS", 1)

    async with PostgresThreadStore(database_url) as store:
        with pytest.raises(Unavailable):
            async with store.pool.transaction() as frozen:
                await frozen.fetch("LOCK threads")
                listed = await store.list("ann", 1)

    assert listed == []


async def test_an_answer_that_was_stored_is_not_ended_twice(pair, postgres, database_url):
    a, b = pair
    name = database_url.rpartition("/")[2]
    postgres.sql("ALTER TABLE appkit.journal ADD CONSTRAINT fault CHECK (ended_at IS NULL)", name)
    chat = await a.client.ask("Hi")
    await a.kill()
    postgres.sql("ALTER TABLE appkit.journal DROP CONSTRAINT fault", name)

    elsewhere = await (await resumed(b.client, chat.stream_id)).finish()
    assert kinds(elsewhere) == kinds(chat)
    assert elsewhere.events[-1]["response"] == chat.events[-1]["response"]
    assert await lines(b.client, chat.thread_id) == ["user: Hi", "assistant: Re: Hi (completed)"]


async def test_an_outage_fails_live_runs_refuses_new_ones_and_heals(start_pair, own_postgres, http):
    a, b = await start_pair(own_postgres.url("postgres"))
    talking = await a.client.as_user("ann").chat("talk")
    await talking.until(DELTA)
    paying = await a.client.chat("pay")
    pending = await paying.until(PENDING)

    await asyncio.to_thread(own_postgres.stop)

    await paying.decide(pending, True)
    for chat in (paying, talking):
        assert kinds(await chat.finish())[-2:] == ["error", "response.failed"]
    assert "paying" not in a.log
    with pytest.raises(ApiError, match="503"):
        await b.client.chat("Hi")
    assert [await status_of(http, a, path) for path in ("/health", "/ready")] == [200, 503]

    await asyncio.to_thread(own_postgres.start)

    assert await status_of(http, a, "/ready") == 200
    assert (await a.client.ask("Hi", thread_id=paying.thread_id)).status == "completed"


async def test_a_restart_under_load_loses_and_doubles_no_answer(start_pair, own_postgres):
    pair = await start_pair(own_postgres.url("postgres"), LEASE="10")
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
