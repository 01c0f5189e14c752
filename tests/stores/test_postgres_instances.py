"""Two healthy instances on one PostgreSQL database: either answers any request."""

import asyncio

import pytest

from appkit import Limits, create_agent, tool
from appkit.client import ApiError
from appkit.runtime.scheduler import Scheduler
from appkit.stores import orders, timing
from appkit.stores.postgres import POOL_SIZE
from appkit.testing import ScriptedModel, call
from tests.support.chats import DELTA, PENDING, lines, outputs, resumed, transcript
from tests.support.postgres import eventually
from tests.support.restarts import shut_down
from tests.support.writes import Writes


@pytest.fixture
def closed():
    return []


@pytest.fixture
async def pair(serve, database_url, model, closed, monkeypatch):
    monkeypatch.setattr(timing, "TICK_SECONDS", 0.02)
    monkeypatch.setattr(timing, "BEAT_SECONDS", 0.1)
    monkeypatch.setattr(timing, "SWEEP_SECONDS", 0.1)

    @tool(effect="destructive")
    async def close(ticket: int) -> str:
        """Close a ticket."""
        closed.append(ticket)
        return "Closed \0"

    agent = create_agent(instructions="Be brief.", tools=[close])
    options = {
        "model": model,
        "settings": {"database_url": database_url},
        "limits": Limits(max_concurrent_streams_per_user=3),
    }
    return await serve(agent, **options), await serve(agent, **options)


@pytest.fixture
def sql(postgres, database_url):
    return lambda query: asyncio.to_thread(postgres.sql, query, database_url.rpartition("/")[2])


async def speaking(client, model, message="Go", **options):
    """A run that has said something, and waits for `chat.go`."""
    go = asyncio.Event()
    model.replies.append(["Half", go, " done"])
    chat = await client.chat(message, **options)
    await chat.until(DELTA)
    chat.go = go
    return chat


async def test_a_reader_elsewhere_gets_the_same_events_from_any_point(pair, model):
    a, b = pair
    words = [f"{n} \0😀" for n in range(1200)]
    model.replies += [["Closing", call("close", ticket=7)], words]
    chat = await a.chat("Close 7")
    pending = await chat.until(PENDING)
    live = await resumed(b, chat.stream_id)
    await live.until(PENDING)

    await chat.decide(pending, True)

    assert (await live.finish()).events == (await chat.finish()).events
    assert chat.messages == ["Closing", "".join(words)]
    for after in (3, 1100, len(chat.events) - 2):
        late = await b.open("GET", f"streams/{chat.stream_id}", params={"after": after})
        same = await a.open("GET", f"streams/{chat.stream_id}", params={"after": after})
        assert await late.read() == await same.read() != b""


async def test_of_many_answers_to_an_approval_exactly_one_counts(pair, model, closed):
    a, b = pair
    model.replies += [call("close", ticket=7), "Done"]
    chat = await a.chat("Close 7")
    pending = await chat.until(PENDING)
    elsewhere = await resumed(b, chat.stream_id)

    assert not await elsewhere.decide(pending | {"approval_id": "unknown"}, True)
    verdicts = await asyncio.gather(*(elsewhere.decide(pending, True) for _ in range(5)))

    assert sorted(verdicts) == [False] * 4 + [True]
    assert (await elsewhere.finish()).status == "completed"
    assert closed == [7]
    assert not await elsewhere.decide(pending, True)


async def test_a_denial_from_elsewhere_keeps_the_call_from_running(pair, model, closed):
    a, b = pair
    model.replies += [call("close", ticket=7), "Left open"]
    chat = await a.chat("Close 7")
    await anext(chat)

    elsewhere = await (await resumed(b, chat.stream_id)).finish(approve=False)

    assert "denied" in outputs(elsewhere)[0]
    assert closed == []


async def test_cancel_from_elsewhere_keeps_the_text_and_frees_the_thread(pair, model):
    a, b = pair
    chat = await speaking(a, model)
    assert (await b.thread(chat.thread_id))["activeStreamId"] == chat.stream_id

    await b.request("POST", "cancel", json={"streamId": chat.stream_id})

    assert (await chat.finish()).reason == "cancelled"
    assert await lines(b, chat.thread_id) == ["user: Go", "assistant: Half (cancelled)"]
    assert (await b.thread(chat.thread_id))["activeStreamId"] is None


async def test_another_user_cannot_reach_the_run_from_elsewhere(pair, model):
    a, b = pair
    chat = await speaking(a, model)
    eve, body = b.as_user("eve"), {"streamId": chat.stream_id}
    attempts = {
        403: [
            resumed(eve, chat.stream_id),
            eve.request("POST", "cancel", json=body),
            eve.request("POST", "approve", json=body | {"approvalId": "x", "decision": "deny"}),
        ],
        404: [
            eve.chat("Mine", thread_id=chat.thread_id),
            eve.request("DELETE", f"threads/{chat.thread_id}"),
        ],
    }

    for status, tries in attempts.items():
        refusals = await asyncio.gather(*tries, return_exceptions=True)
        assert {refusal.status for refusal in refusals} == {status}

    chat.go.set()
    assert (await chat.finish()).status == "completed"


async def test_a_run_that_is_handed_over_goes_on_with_nobody_watching(pair, model):
    old, new = pair
    chat = await speaking(old, model)
    asked_again = asyncio.Event()
    model.replies.append(lambda request: asked_again.set() or "Whole")

    await shut_down(old)
    await asked_again.wait()

    assert (await (await resumed(new, chat.stream_id)).finish()).text == "Whole"
    assert await lines(new, chat.thread_id) == ["user: Go", "assistant: Whole (completed)"]


async def test_an_approval_reaches_a_run_that_is_still_at_work_elsewhere(serve, database):
    writes, go = Writes(), asyncio.Event()
    below = {
        "slow": create_agent(instructions="", model=ScriptedModel([go, "Late"])),
        "quick": create_agent(
            instructions="", model=ScriptedModel(call("close", ticket=1), "Ok"), tools=[writes.tool]
        ),
    }
    model = ScriptedModel([call(f"agent-{key}", input="Go") for key in below], "Done")
    agent = create_agent(instructions="", model=model, agents=below)
    a, b = [await serve(agent, settings={"database_url": database.url}) for _ in "ab"]
    chat = await a.chat("Go")
    pending = await chat.until(PENDING)
    elsewhere = await resumed(b, chat.stream_id)

    verdicts = await asyncio.gather(*(elsewhere.decide(pending, True) for _ in range(3)))
    await writes.running.wait()
    go.set()

    assert (sorted(verdicts), writes.started) == ([False, False, True], [1])
    assert (await elsewhere.finish()).events == (await chat.finish()).events
    thread = await b.request("GET", f"threads/{chat.thread_id}", params={"steps": "all"})
    assert [m["approval"]["decidedBy"] for m in thread["messages"] if "approval" in m] == ["local"]


@pytest.fixture
def unanswered(monkeypatch):
    """Instances take the requests to them, and do nothing. It is set once one is taken."""
    taken = asyncio.Event()

    async def ignore(*request):
        taken.set()

    monkeypatch.setattr(Scheduler, "_carry_out", ignore)
    return taken


async def test_a_cancel_that_a_live_instance_never_answers_is_given_up(
    pair, model, unanswered, monkeypatch
):
    # The sender waits for a lease and two last words. This makes that 0.2 s, and leaves the lease.
    monkeypatch.setattr(orders, "LAST_WORD_SECONDS", (0.2 - timing.LEASE_SECONDS) / 2)
    a, b = pair
    chat = await speaking(a, model)

    with pytest.raises(ApiError, match="HTTP 503: The run's instance did not answer"):
        await b.request("POST", "cancel", json={"streamId": chat.stream_id})

    chat.go.set()
    assert transcript(await chat.finish()) == ["says Half done", "completed"]


async def test_a_cancel_is_carried_out_here_if_its_instance_takes_it_and_goes(
    pair, model, unanswered, monkeypatch
):
    monkeypatch.setattr(orders, "LAST_WORD_SECONDS", 0.1)
    a, b = pair
    chat = await speaking(a, model)
    model.replies.append(asyncio.Event())
    cancel = asyncio.create_task(b.request("POST", "cancel", json={"streamId": chat.stream_id}))
    await unanswered.wait()

    await shut_down(a)

    assert await cancel == {"cancelled": True}
    assert (await (await resumed(b, chat.stream_id)).finish()).reason == "cancelled"


async def test_deleting_a_thread_interrupts_its_run_elsewhere(pair, model):
    a, b = pair
    chat = await speaking(a, model)

    await b.request("DELETE", f"threads/{chat.thread_id}")

    assert (await chat.finish()).reason == "interrupted"
    assert (await a.request("GET", "threads"))["threads"] == []


async def test_messages_to_a_busy_thread_are_stored_in_order_and_the_last_is_answered(
    serve, database_url
):
    started, finish = asyncio.Event(), asyncio.Event()

    @tool(effect="write")
    async def slow() -> str:
        """A write, which no newer message cuts short."""
        started.set()
        await finish.wait()
        return "Written"

    def reply(request):
        return "Answer" if request.messages[-1].content == "4" else asyncio.Event()

    model = ScriptedModel(call("slow"), *[reply] * 5)
    agent, settings = create_agent(instructions="Go.", tools=[slow]), {"database_url": database_url}
    a, b = [await serve(agent, model=model, settings=settings) for _ in "ab"]
    first = await a.chat("First")
    await first.decide(await first.until(PENDING), True)
    await started.wait()

    senders = enumerate([a, b, b, a, b])
    later = [await client.chat(str(n), thread_id=first.thread_id) for n, client in senders]
    finish.set()

    endings = [(await chat.finish()).reason for chat in (first, *later)]
    assert endings == ["interrupted"] * 5 + [None]
    stopped = "assistant:  (interrupted)"
    assert await lines(a, first.thread_id) == [
        *("user: First", "assistant: ", "tool: Written"),
        *(line for n in range(5) for line in (stopped, f"user: {n}")),
        "assistant: Answer (completed)",
    ]


async def test_the_users_limit_is_exact_across_instances(pair, model, sql):
    a, b = pair
    await sql("ALTER TABLE appkit.ledger ADD slow TEXT DEFAULT pg_sleep(0.1)")  # claims overlap
    go = asyncio.Event()
    model.replies += [[go, "Hi"]] * 10

    tries = await asyncio.gather(*(c.chat("Hi") for c in pair * 6), return_exceptions=True)

    chats = [chat for chat in tries if not isinstance(chat, ApiError)]
    assert len(chats) == 3
    assert {refusal.status for refusal in tries if refusal not in chats} == {429}
    chats.append(await b.as_user("bob").chat("Hi"))
    await anext(chats[0])
    for client in pair:  # a takeover needs no new slot, wherever the thread's run is
        chats.append(await client.chat("Again", thread_id=chats[0].thread_id))
    go.set()
    await asyncio.gather(*(chat.finish() for chat in chats))
    assert (await a.ask("Hi")).status == "completed"


async def test_responses_that_race_to_continue_a_thread_interrupt_nothing(serve, database_url):
    both_asked = asyncio.Event()

    def reply(request):
        if len(model.requests) == 3:
            both_asked.set()
        return [both_asked, "+".join(message.content for message in request.messages)]

    model, settings = ScriptedModel("One", reply, reply), {"database_url": database_url}
    agent = create_agent(instructions="Be brief.")
    a, b = [await serve(agent, model=model, settings=settings) for _ in "ab"]
    first = await a.request("POST", "responses", json={"input": "Hi"})
    body = {"previous_response_id": first["id"]}

    replies = await asyncio.gather(
        a.request("POST", "responses", json=body | {"input": "A"}),
        b.request("POST", "responses", json=body | {"input": "B"}),
    )

    assert [r["output"][0]["content"][0]["text"] for r in replies] == ["Hi+One+A", "Hi+One+B"]
    assert len((await a.request("GET", "threads"))["threads"]) == 2


async def test_more_runs_than_connections_wait_for_people_at_once(pair, model, closed):
    users = [pair[0].as_user(f"user{n}") for n in range(3 * POOL_SIZE)]
    model.replies += [call("close", ticket=1)] * len(users) + ["Done"] * len(users)
    chats = await asyncio.gather(*(user.chat("Close") for user in users))
    pending = await asyncio.gather(*(chat.until(PENDING) for chat in chats))

    for chat, approval in zip(chats, pending, strict=True):
        await chat.decide(approval, True)

    assert {(await chat.finish()).status for chat in chats} == {"completed"}
    assert len(closed) == len(users)


async def test_no_token_of_the_users_reaches_the_database(pair, model, postgres, database_url):
    model.replies += [call("close", ticket=7), "All done"]
    chat = await pair[0].as_user("ann", token="secret-token").chat("Close 7")
    pending = await chat.until(PENDING)
    during = await asyncio.to_thread(postgres.dump, database_url)
    await (await resumed(pair[1].as_user("ann", "secret-token"), chat.stream_id)).decide(
        pending, True
    )
    await chat.finish()

    dumps = during + await asyncio.to_thread(postgres.dump, database_url)

    assert "All done" in dumps and pending["approval_id"] in dumps
    assert "secret-token" not in dumps


async def test_journals_expire_and_a_waiting_run_leaves_the_database_alone(
    pair, model, sql, monkeypatch
):
    a, b = pair
    model.replies.append("Hi")
    chat = await a.ask("Hi")
    assert (await (await resumed(b, chat.stream_id)).finish()).text == "Hi"

    monkeypatch.setattr("appkit.runtime.waiting.LINGER_SECONDS", 0)
    model.replies.append(call("close", ticket=1))
    waiting = await a.chat("Close it")
    await waiting.until(PENDING)
    monkeypatch.setattr("appkit.runtime.waiting.LINGER_WHILE_READ_SECONDS", 0)
    waiting.disconnect()
    monkeypatch.setattr(timing, "KEEP_SECONDS", 0)
    await eventually(lambda: sql("SELECT 1 FROM appkit.journal HAVING count(ended_at) = 0"))
    monkeypatch.setattr(timing, "LEASE_SECONDS", 0)

    with pytest.raises(ApiError, match="404"):
        await resumed(b, chat.stream_id)
    quiet = """SELECT 1 FROM pg_stat_activity WHERE datname = current_database()
        AND backend_type = 'client backend' AND pid <> pg_backend_pid()
        HAVING max(query_start) < now() - interval '0.5 s'"""
    await eventually(lambda: sql(quiet))
