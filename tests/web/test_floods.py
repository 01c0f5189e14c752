"""Many connections at once hold up no answer that is under way."""

import asyncio
import socket
from contextlib import ExitStack

from aiohttp import web

from appkit import Server, create_agent
from appkit.errors import TooMany
from appkit.testing import ScriptedModel

HEAD = b"POST /echo HTTP/1.1\r\nHost: localhost\r\nContent-Length: 4\r\n\r\n"


async def app_with(serve, handler):
    agent = create_agent(instructions="", model=ScriptedModel())
    return await serve(agent, server=Server(routes=[web.post("/echo", handler)]))


async def test_requests_on_new_connections_begin_a_round_apart_and_all_are_answered(serve):
    loop, rounds, begun = asyncio.get_running_loop(), 0, []

    async def echo(request):
        begun.append(rounds)
        return web.Response(body=await request.read())

    client = await app_with(serve, echo)
    with ExitStack() as stack:
        address = "127.0.0.1", client.url.port
        flood = [stack.enter_context(socket.create_connection(address)) for _ in range(30)]
        await client.request("GET", "threads")  # by now the server has accepted them all
        for connection in flood:
            connection.setblocking(False)
            connection.send(HEAD)
        flood.pop().close()
        while len(begun) < len(flood):
            rounds += 1
            await asyncio.sleep(0)
        assert len(set(begun)) == len(begun)

        for number, connection in enumerate(flood):
            connection.send(b"%04d" % number)
            assert (await loop.sock_recv(connection, 1000)).endswith(b"%04d" % number)


async def test_connections_that_close_at_once_are_let_go_a_round_apart(serve):
    rounds, left, begun = 0, [], asyncio.Semaphore(0)

    async def wait(request):
        begun.release()
        try:
            await asyncio.Event().wait()
        finally:
            left.append(rounds)

    address = "127.0.0.1", (await app_with(serve, wait)).url.port
    with ExitStack() as stack:
        for _ in range(30):
            stack.enter_context(socket.create_connection(address)).send(HEAD)
            await begun.acquire()
    while len(left) < 30:
        rounds += 1
        await asyncio.sleep(0)

    assert len(set(left)) == 30


async def test_a_connection_is_closed_once_it_is_told_that_it_asks_too_much(serve):
    async def refuse(request):
        raise TooMany("Send fewer at once.")

    reader, writer = await asyncio.open_connection(
        "127.0.0.1", (await app_with(serve, refuse)).url.port
    )
    writer.write(HEAD + b"more")

    assert (await asyncio.wait_for(reader.read(), 10)).startswith(b"HTTP/1.1 429")
    writer.close()
