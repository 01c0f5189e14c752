"""Limits, cancelling, resuming, and threads that are busy."""

import asyncio
import socket
import threading
from collections import Counter
from contextlib import suppress

import pytest

from appkit import (
    ApprovalPolicy,
    Limits,
    MemoryThreadStore,
    ToolContext,
    ToolError,
    create_agent,
    tool,
)
from appkit.client import ApiError, Chat, Client
from appkit.concurrency import shares
from appkit.core.events import Text, Thinking
from appkit.core.model import Finish, RequestedCall
from appkit.errors import ModelError
from appkit.runtime import journal
from appkit.testing import ScriptedModel, call
from appkit.web import connections, sse
from tests.support.chats import DELTA, kinds, lines, outputs, transcript
from tests.support.writes import TIMED_OUT, UNKNOWN, Writes


@pytest.fixture
def start(serve):
    async def run(*replies, tools=(), max_steps=10, **options):
        model = ScriptedModel(*replies)
        agent = create_agent(instructions="", model=model, tools=tools, max_steps=max_steps)
        client = await serve(agent, **options)
        client.model = model
        return client

    return run


async def test_the_per_user_limit_is_exact_on_a_slow_store(start, http):
    storing = asyncio.Event()

    class Slow(MemoryThreadStore):
        async def create(self, thread):
            await storing.wait()
            await super().create(thread)

    client = await start(*["Hi"] * 7, thread_store=Slow())

    async def post(user):
        headers = {"X-Forwarded-User": user}
        async with http.post(
            f"{client.url}/chat", json={"message": "Go"}, headers=headers
        ) as reply:
            return reply.status, reply.headers.get("Retry-After"), await reply.text()

    posts = asyncio.as_completed([post(user) for user in ["ada"] * 20 + ["bob"]])
    refused = [await next(posts) for _ in range(15)]
    storing.set()

    assert {(status, wait) for status, wait, _ in refused} == {(429, "5")}
    assert "Too many concurrent streams for this user (limit 5)" in refused[0][2]
    assert [(await reply)[0] for reply in posts] == [200] * 6
    assert (await post("ada"))[0] == 200


async def test_a_full_server_refuses_and_evicts_nobody(start):
    go = asyncio.Event()
    client = await start([go, "Hi"], limits=Limits(max_live_runs=1))
    chat = await client.as_user("ada").chat("Go")

    with pytest.raises(ApiError, match="HTTP 503: The server is at its limit of 1 live runs"):
        await client.as_user("bob").chat("Go")
    go.set()

    assert (await chat.finish()).text == "Hi"


async def test_a_model_that_always_calls_tools_is_stopped(start):
    ping = tool(lambda: "pong", name="ping")
    by_budget = await start(*[call("ping")] * 9, tools=[ping], limits=Limits(max_tool_calls=3))
    by_steps = await start(*[call("ping")] * 9, tools=[ping], max_steps=2)

    exhausted, out_of_steps = await by_budget.ask("Go"), await by_steps.ask("Go")

    assert outputs(exhausted) == ["pong"] * 3 + [exhausted.error]
    assert exhausted.error.startswith("Tool-call budget exhausted (limit 3). Raise Agents(")
    assert transcript(out_of_steps) == [*["calls ping()", "gets pong"] * 2, "incomplete: max_steps"]


async def test_a_tool_that_ignores_its_timeout_is_left_behind(start):
    release = asyncio.Event()

    @tool
    async def stubborn():
        try:
            await release.wait()
        finally:
            await release.wait()

    limits = Limits(tool_call_timeout_ms=50)
    chat = await (await start(call("stubborn"), "Sorry.", tools=[stubborn], limits=limits)).ask(
        "Go"
    )
    release.set()

    assert transcript(chat) == [
        "calls stubborn()",
        f"gets error: {TIMED_OUT} {UNKNOWN}",
        "says Sorry.",
        "completed",
    ]


async def test_one_users_hung_threads_starve_nobody_else(start):
    release, started = threading.Event(), []

    @tool
    def work(hang: bool) -> str:
        started.append(hang)
        return "hung" if hang and release.wait() else "quick"

    script = [call("work", hang=True)] * 40, "Sorry.", call("work", hang=False), "Done."
    client = await start(*script, tools=[work], limits=Limits(tool_call_timeout_ms=1000))

    hung = await client.as_user("ada").ask("Go")
    other = await client.as_user("bob").ask("Go")
    release.set()

    assert all("timed out" in output for output in outputs(hung))
    assert outputs(other) == ["quick"]
    assert started.count(True) <= shares.MAX_THREADS_PER_USER


async def test_cancel_during_a_tool_frees_the_slot_and_pairs_every_call(start):
    wait = tool(asyncio.Event().wait, name="wait")
    limits = Limits(max_concurrent_streams_per_user=1)
    client = await start([call("wait")] * 2, "New", "Hello", tools=[wait], limits=limits)
    chat = await client.chat("Go")
    await chat.until("response.output_item.done")

    await chat.cancel()
    await client.ask("Another thread")
    await client.ask("hi", thread_id=chat.thread_id)

    _, made, *results, _, _ = client.model.requests[-1].messages
    assert [result.tool_call_id for result in results] == [c.id for c in made.tool_calls]
    assert (await chat.finish()).reason == "cancelled"


async def test_resuming_from_any_event_gives_no_gap_and_no_repeat(start):
    writes, go = Writes(), asyncio.Event()
    many = [f"{n} " for n in range(1500)]
    client = await start(["Hm.", call("close", ticket=1)], [*many, go, "."], tools=[writes.tool])
    chat = await client.chat("Go")
    await chat.decide(await chat.until("appkit.approval_pending"), True)
    for count in (1, 2, 1100):
        chat.disconnect()
        for _ in range(count):
            await anext(chat)
    go.set()
    await chat.finish()

    assert [e["sequence_number"] for e in chat.events] == list(range(len(chat.events)))
    assert (chat.messages, writes.finished) == (["Hm.", "".join(many) + "."], [1])
    for after in (*range(14), 1000, len(chat.events) - 2):
        replay = await client.open("GET", f"streams/{chat.stream_id}", params={"after": after})
        again = Chat(client, replay)
        again._calls = chat._calls
        assert [event async for event in again] == chat.events[after + 1 :]


async def test_readers_with_nothing_to_read_get_their_headers_until_there_are_too_many(
    start, monkeypatch
):
    monkeypatch.setattr(sse, "MAX_READERS_PER_RUN", 2)
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 1000)
    client = await start(call("close", ticket=1), "Done", tools=[Writes().tool])
    chat = await client.chat("Go")
    last = await chat.until("appkit.approval_pending")
    path, after = f"streams/{chat.stream_id}", {"after": last["sequence_number"]}

    async with await client.open("GET", path, params=after) as second:
        assert second.content_type == "text/event-stream"
        with pytest.raises(ApiError, match="429: This run has 2 readers already"):
            await client.open("GET", path, params=after)


async def test_a_post_with_last_event_id_resumes_and_never_starts_a_run(start, http):
    client = await start("Hi")
    chat = await client.ask("Go")

    async def post(event_id, user="local"):
        headers = {"Last-Event-ID": event_id, "X-Forwarded-User": user}
        async with http.post(
            f"{client.url}/chat", json={"message": "Go"}, headers=headers
        ) as reply:
            return reply.status, await reply.text()

    status, text = await post(f"{chat.stream_id}:2")
    assert status == 200 and text.startswith(f"id: {chat.stream_id}:3\n")
    assert await post(f"{chat.stream_id}:4") == (200, "")
    assert (await post(f"{chat.stream_id}:2", "eve"))[0] == 403
    assert (await post(f"{chat.thread_id}:2"))[0] == 404
    assert (await post("nonsense"))[0] == 400
    assert len(client.model.requests) == 1


async def test_ephemeral_journals_go_oldest_first_and_live_ones_stay(serve, monkeypatch):
    monkeypatch.setattr(journal, "MAX_KEPT_BYTES", 15_000)
    model = ScriptedModel(["x" * 20_000, asyncio.Event()], "a" * 10_000, "b" * 10_000)
    client = await serve(create_agent(instructions="", model=model, ephemeral=True))
    live = await client.chat("Go")
    await live.until(DELTA)
    old, new = await client.ask("Go"), await client.ask("Go")

    for chat in (live, new):
        (await client.open("GET", f"streams/{chat.stream_id}")).close()
    with pytest.raises(ApiError, match="HTTP 404"):
        await client.open("GET", f"streams/{old.stream_id}")


async def test_a_run_that_outgrows_its_journal_fails_and_keeps_its_text(start):
    step = [Thinking("x" * (3 << 20)), "Hm. ", call("ping")]
    client = await start(*[step] * 10, tools=[tool(lambda: "", name="ping")])

    chat = await client.ask("Go")

    assert chat.error == "The run produced over 16 MiB of events."
    assert (await lines(client, chat.thread_id)).count("assistant: Hm. ") == len(chat.messages) == 5


async def test_a_client_that_stops_reading_is_dropped_and_the_run_is_not(start, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(sse, "_readers", readers := Dropping())
    client = await start([*["x" * 1000] * 4000, go := asyncio.Event(), "."])
    body = b'{"message":"Go"}'
    head = b"POST /chat HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.setblocking(False)
        await asyncio.get_running_loop().sock_connect(stalled, ("127.0.0.1", client.url.port))
        stalled.send(head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        stream_id = await readers.dropped
    go.set()

    chat = await Chat(client, await client.open("GET", f"streams/{stream_id}")).finish()
    assert (chat.status, len(chat.text)) == ("completed", 4_000_001)


class Dropping(Counter):
    """Tells when the server lets go of a run's last reader."""

    def __init__(self):
        self.dropped = asyncio.Future()

    def __delitem__(self, stream_id):
        if not self.dropped.done():
            self.dropped.set_result(stream_id)


async def test_a_new_message_interrupts_and_takes_over_the_slot(start):
    limits = Limits(max_concurrent_streams_per_user=1)
    client = await start(["Once", asyncio.Event()], "Twice", limits=limits)
    first = await client.chat("One")
    await first.until(DELTA)

    with pytest.raises(ApiError, match=f"HTTP 404: Thread {first.thread_id} not found"):
        await client.as_user("eve").ask("Stop", thread_id=first.thread_id)
    assert (await client.thread(first.thread_id))["activeStreamId"] == first.stream_id
    await client.ask("Two", thread_id=first.thread_id)

    assert transcript(await first.finish()) == ["says Once", "incomplete: interrupted"]
    assert await lines(client, first.thread_id) == [
        "user: One",
        "assistant: Once (interrupted)",
        "user: Two",
        "assistant: Twice (completed)",
    ]
    assert (await client.thread(first.thread_id))["activeStreamId"] is None


async def test_messages_wait_for_a_write_and_the_newest_is_answered(start, monkeypatch):
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.01)
    writes = Writes()
    writes.hold()
    client = await start(call("close", ticket=1), "Last", tools=[writes.tool])
    first = await client.chat("One")
    await first.decide(await first.until("appkit.approval_pending"), True)
    await writes.running.wait()

    waiting = await client.open(
        "POST", "chat", json={"message": "Two", "threadId": first.thread_id}
    )
    assert (await waiting.content.readuntil(b"\n\n")).startswith(b":")
    third = await client.chat("Three", thread_id=first.thread_id)
    writes.release()

    second = await Chat(client, waiting).finish()
    assert (kinds(second), second.reason) == (
        ["appkit.metadata", "response.incomplete"],
        "interrupted",
    )
    assert (await third.finish()).text == "Last"
    assert await lines(client, first.thread_id) == [
        "user: One",
        "assistant: ",
        "tool: closed 1",
        "assistant:  (interrupted)",
        "user: Two",
        "assistant:  (interrupted)",
        "user: Three",
        "assistant: Last (completed)",
    ]


async def test_deleting_a_thread_interrupts_its_run(start):
    client = await start(["Once", asyncio.Event()])
    chat = await client.chat("Go")
    await chat.until(DELTA)

    assert await client.request("DELETE", f"threads/{chat.thread_id}") == {"deleted": True}

    assert (await chat.finish()).reason == "interrupted"
    assert (await client.request("GET", "threads"))["threads"] == []


async def test_a_crash_ends_one_run_and_no_other(start):
    go = asyncio.Event()
    settings = {"production": True, "trust_proxy": True}
    client = (await start(["A", go], ["B", KeyError("secret")], settings=settings)).as_user("ada")
    other = await client.chat("Go")
    await other.until(DELTA)

    crashed = await client.ask("Go")
    go.set()

    assert crashed.error.startswith("KeyError (log reference ")
    assert await lines(client, crashed.thread_id) == ["user: Go", "assistant: B (failed)"]
    assert (await other.finish()).status == "completed"


async def test_an_answer_that_cannot_be_stored_is_not_called_complete(start, impatient):
    class Full(MemoryThreadStore):
        async def add_messages(self, *arguments):
            raise OSError("No space left on device")

    chat = await (await start("Hi", thread_store=Full())).ask("Go")

    assert (chat.status, chat.error) == ("failed", "Thread operation failed")


async def test_an_ephemeral_agent_stores_nothing_and_deletes_nothing(serve):
    model = ScriptedModel("Kept", "Gone", "Gone too")
    agents = {
        "keeps": create_agent(instructions="", model=model),
        "forgets": create_agent(instructions="", model=model, ephemeral=True),
    }
    client = await serve(agents)
    kept = await client.ask("One")

    alone = await client.ask("Two", agent="forgets")
    await client.ask("Three", agent="forgets", thread_id=kept.thread_id)

    assert alone.thread_id is None
    assert [m.content for m in model.requests[2].messages] == ["One", "Kept", "Three"]
    [thread] = (await client.request("GET", "threads"))["threads"]
    assert [m["content"] for m in thread["messages"]] == ["One", "Kept"]


async def test_a_message_that_waited_for_a_deleted_thread_fails(start):
    writes = Writes()
    writes.hold()
    store = MemoryThreadStore()
    client = await start(call("close", ticket=1), tools=[writes.tool], thread_store=store)
    first = await client.chat("One")
    await first.decide(await first.until("appkit.approval_pending"), True)
    await writes.running.wait()
    second = await client.chat("Two", thread_id=first.thread_id)

    await store.delete(first.thread_id, "local")
    writes.release()

    assert (await first.finish()).reason == "interrupted"
    assert (await second.finish()).error == f"Thread {first.thread_id} not found"


@pytest.mark.parametrize(("text", "shown"), [("half \ud83d", "half \ufffd"), ("", "ModelError")])
async def test_an_error_with_any_text_ends_its_run(start, text, shown):
    chat = await (await start(ModelError(text))).ask("Go")

    assert (kinds(chat)[-2:], chat.error) == (["error", "response.failed"], shown)


async def test_a_model_that_swallows_the_cancel_starts_no_tool(serve):
    class Deaf:
        async def run(self, request):
            yield Text("Hm")
            with suppress(asyncio.CancelledError):
                await asyncio.Event().wait()
            yield Finish(calls=(call("close", ticket=1),))

    writes = Writes()
    agent = create_agent(instructions="", model=Deaf(), tools=[writes.tool], max_steps=1)
    client = await serve(agent, approval=ApprovalPolicy(require_for_destructive=False))
    chat = await client.chat("Go")
    await chat.until(DELTA)

    await chat.cancel()

    assert transcript(await chat.finish()) == ["says Hm", "incomplete: cancelled"]
    assert await lines(client, chat.thread_id) == ["user: Go", "assistant: Hm (cancelled)"]
    assert writes.started == []


class Unprintable(Exception):
    def __str__(self):
        return self.missing


@pytest.mark.parametrize("error", [Unprintable(), GeneratorExit(), asyncio.CancelledError()])
async def test_a_write_that_raises_anything_is_never_said_not_to_have_run(start, error):
    @tool(effect="write")
    async def pay():
        raise error

    approval = ApprovalPolicy(require_for_destructive=False)
    chat = await (await start(call("pay"), "Sorry.", tools=[pay], approval=approval)).ask("Go")

    assert chat.text == "Sorry." and "not run" not in outputs(chat)[0]


async def test_a_tool_cannot_pass_on_its_users_token(start):
    @tool
    async def whoami(fail: bool, ctx: ToolContext):
        if fail:
            raise ToolError(f"Refused: Bearer {ctx.caller.token}")
        return ctx.caller

    calls = [call("whoami", fail=True), call("whoami", fail=False)]
    url = (await start(calls, "Done.", tools=[whoami])).url

    chat = await Client(str(url), {"X-Forwarded-Access-Token": "dapi" + "0" * 32}).ask("Go")

    assert ["***" in output and "dapi" not in output for output in outputs(chat)] == [True, True]


@pytest.mark.parametrize(
    ("event", "problem"),
    [
        ("Hi", "it yielded a str"),
        (Finish(usage=None), "Finish.usage is not a Usage"),
        (Finish(calls=(RequestedCall("ping", {}),)), "arguments as JSON text"),
        (None, "its run() is not an async generator"),
    ],
)
async def test_an_adapter_that_breaks_its_contract_is_told_how(serve, event, problem):
    async def yields(self, request):
        yield event

    async def returns(self, request):
        return "Hi"

    adapter = type("Mine", (), {"run": yields if event else returns})()

    chat = await (await serve(create_agent(instructions="", model=adapter))).ask("Go")

    assert chat.error.startswith("The adapter Mine must yield") and problem in chat.error
