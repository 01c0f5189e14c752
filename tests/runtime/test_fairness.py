"""One user, or one input, cannot hurt the rest."""

import asyncio
import gzip
import socket
import sqlite3
import threading
import zlib
from contextlib import ExitStack

import pytest

from appkit import Hooks, Limits, MemoryThreadStore, tool
from appkit.client import ApiError
from appkit.concurrency import shares
from appkit.runtime import admission, converting
from appkit.testing import call
from appkit.web import connections, threads
from tests.support.agents import agent

JSON = {"Content-Type": "application/json"}


async def raw(client, data):
    reader, writer = await asyncio.open_connection("127.0.0.1", client.url.port)
    writer.write(data)
    try:
        return await reader.read(1000)
    finally:
        writer.close()


async def test_heavy_work_of_a_request_or_a_run_takes_its_own_users_turn(serve):
    turns = []

    class Watch(Hooks):
        async def on_message(self, ctx, text):
            turns.append(shares.working_for.get())
            return text

    def reply(request):  # an adapter is not told whose request it has
        turns.append(shares.working_for.get())
        return "Hi"

    client = await serve(agent(reply, reply), hooks=[Watch()])
    for user in "ann", "bob":
        await client.as_user(user).ask("Hello")

    assert turns == ["ann", "ann", "bob", "bob"]


@pytest.mark.parametrize("own_store", [False, True])
async def test_a_users_stored_bytes_are_capped_until_they_delete(serve, database, own_store):
    options = {"limits": Limits(max_stored_bytes_per_user=100_000)}
    options |= {"thread_store": MemoryThreadStore()} if own_store else {}
    client = await serve(agent(*["Hi"] * 9), settings={"database_url": database.url}, **options)
    first = await client.request("POST", "responses", json={"input": "x" * 40_000})
    follow = {"input": "More", "previous_response_id": first["id"]}
    for _ in range(2):  # the second is a branch, which copies the thread
        await client.request("POST", "responses", json=follow)

    with pytest.raises(
        ApiError, match=r"HTTP 413: .* limit of 100,000 bytes, files included\. Delete some"
    ):
        await client.request("POST", "responses", json=follow)
    assert (await client.as_user("bob").ask("x" * 40_000)).status == "completed"
    await client.request("DELETE", f"threads/{first['thread_id']}")
    assert (await client.ask("x" * 40_000)).status == "completed"


async def test_the_count_outlives_the_app_and_a_wrong_one_locks_nobody_out(serve, database):
    options = {"limits": Limits(max_stored_bytes_per_user=50_000)}
    options["settings"] = {"database_url": database.url}
    old = await serve(agent("Hi"), **options)
    await old.ask("x" * 40_000)
    await old.app.__aexit__()

    with pytest.raises(ApiError, match="HTTP 413"):
        await (await serve(agent(), **options)).ask("x" * 40_000)
    database.sql("DELETE FROM steps WHERE position = 1")
    assert (await (await serve(agent("Hi"), **options)).ask("x" * 40_000)).text == "Hi"


async def test_a_threads_limit_counts_arguments_and_sub_agents(serve, monkeypatch):
    monkeypatch.setattr(admission, "MAX_THREAD_CHARS", 10_000)
    child = agent(
        call("note", text="x" * 10_000), "Ok", tools=[tool(lambda text: None, name="note")]
    )
    client = await serve(agent(call("agent-child", input="Go"), "Ok", agents={"child": child}))
    chat = await client.ask("Go")

    with pytest.raises(ApiError, match="HTTP 413: This thread has reached its limit"):
        await client.ask("More", thread_id=chat.thread_id)


async def test_readers_that_take_nothing_hold_one_share_and_are_dropped(serve, monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.3)
    monkeypatch.setattr(threads, "MAX_SENDING", 2)
    loads, both_loaded = [], asyncio.Event()

    class Counting(MemoryThreadStore):
        async def get(self, thread_id, user_id):
            loads.append(user_id)
            if loads.count("local") == 2:
                both_loaded.set()
            return await super().get(thread_id, user_id)

    step = ["x" * 4_000_000, call("ping")]
    client = await serve(agent(step, step, "Ok", "Hi"), thread_store=Counting())
    large, small = await client.ask("Go"), await client.as_user("bob").ask("Go")
    loads.clear()
    both_loaded.clear()
    request = f"GET /api/agents/threads/{large.thread_id} HTTP/1.1\r\nHost: localhost\r\n\r\n"

    with ExitStack() as stack:
        for _ in range(5):
            stalled = stack.enter_context(socket.socket())
            stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            stalled.setblocking(False)
            await asyncio.get_running_loop().sock_connect(stalled, ("127.0.0.1", client.url.port))
            stalled.send(request.encode())
        await both_loaded.wait()
        await client.as_user("bob").thread(small.thread_id)
        assert loads == ["local", "local", "bob"]

        whole = await client.thread(large.thread_id)
    assert sum(len(message["content"]) for message in whole["messages"]) > 8_000_000


async def test_reads_past_a_users_queue_are_refused_at_once(serve, monkeypatch):
    monkeypatch.setattr(shares, "MAX_WAITING", 2)
    go = asyncio.Event()

    class Slow(MemoryThreadStore):
        async def get(self, thread_id, user_id):
            await go.wait()

    client = await serve(agent(), thread_store=Slow())
    reads = asyncio.as_completed([client.request("GET", "responses/resp_1") for _ in range(4)])

    with pytest.raises(ApiError, match="HTTP 429: You have over 2 reads of threads waiting"):
        await next(reads)
    go.set()
    assert {e.status for e in await asyncio.gather(*reads, return_exceptions=True)} == {404}


async def test_a_request_whose_head_never_ends_is_dropped(serve, monkeypatch):
    monkeypatch.setattr(connections, "IDLE_SECONDS", 0.1)

    assert await raw(await serve(agent()), b"GET /health HTTP/1.1\r\nHost: loc") == b""


@pytest.mark.parametrize("path", ["/chat", "/nowhere"])
async def test_an_expect_header_that_is_not_text_gets_417(serve, path):
    head = b"POST %b HTTP/1.1\r\nHost: localhost\r\nExpect: \xff\r\n\r\n" % path.encode()

    assert (await raw(await serve(agent()), head)).startswith(b"HTTP/1.1 417")


@pytest.mark.parametrize(
    ("encoding", "body", "status"),
    [
        ("gzip", gzip.compress(b'{"message":"Go"}'), 200),
        ("deflate", zlib.compress(b'{"message":"Go"}'), 200),
        ("gzip", gzip.compress(b" " * 5_000_000), 413),
        ("br", b"\x0b\x02\x80", 400),
    ],
    ids=["gzip", "deflate", "bomb", "other"],
)
async def test_a_compressed_body_is_unpacked_up_to_the_limit(serve, http, encoding, body, status):
    client = await serve(agent("Hi"))

    headers = JSON | {"Content-Encoding": encoding}
    async with http.post(f"{client.url}/chat", data=body, headers=headers) as reply:
        assert reply.status == status


async def test_a_write_that_never_got_a_thread_is_said_not_to_have_run(serve):
    release, paid = threading.Event(), []
    tools = [
        tool(release.wait, name="hang", effect="read"),
        tool(lambda: paid.append(1), name="pay"),
    ]
    stuck = [call("hang")] * shares.MAX_THREADS_PER_USER
    client = await serve(
        agent(stuck, call("pay"), "Sorry.", tools=tools), limits=Limits(tool_call_timeout_ms=500)
    )

    chat = await client.ask("Go")
    release.set()

    assert (chat.tool_calls[-1].disposition, paid) == ("not_run", [])
    assert "earlier calls still hold all of their threads" in chat.tool_calls[-1].output


async def test_a_result_that_is_stuck_while_it_is_read_holds_up_no_other(serve, monkeypatch):
    monkeypatch.setattr(converting, "PATIENCE_SECONDS", 0.01)
    is_stuck, is_read = threading.Event(), threading.Event()

    @tool(effect="read")
    def stuck() -> object:
        def lines():
            is_stuck.set()
            yield is_read.wait(30)

        return {"lines": lines()}

    @tool(effect="read")
    def rows() -> object:
        def lines(database):  # which only the thread that opened it can use
            yield from database.execute("SELECT 7")
            database.close()
            is_read.set()

        is_stuck.wait(30)
        return {"lines": lines(sqlite3.connect(":memory:"))}

    client = await serve(agent([call("stuck"), call("rows")], "Done.", tools=[stuck, rows]))

    outputs = [made.output for made in (await client.ask("Go")).tool_calls]

    assert outputs == ['{"lines":[true]}', '{"lines":[[7]]}']
