"""The `Expect` header, on our routes, on an app's own, and where there is no route."""

import asyncio

import pytest
from aiohttp import web

from appkit import Server
from tests.support.agents import agent


@pytest.fixture
async def port(serve, tmp_path):
    async def echo(request):
        return web.Response(body=await request.read())

    async def refuse(request):
        return web.Response(status=403)

    routes = [
        web.post("/echo", echo),
        web.post("/choosy", echo, expect_handler=refuse),
        web.static("/assets", tmp_path),
    ]
    return (await serve(agent(), server=Server(routes=routes))).url.port


@pytest.fixture
async def ask(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)

    def ask(data):
        writer.write(data)
        return reader.readuntil(b"\r\n\r\n")

    yield ask
    writer.close()


def head(line, headers=b""):
    return b"%b HTTP/1.1\r\nHost: localhost\r\n%b\r\n" % (line, headers)


@pytest.mark.parametrize(
    "line", [b"POST /echo", b"GET /assets/a.css", b"GET /health", b"PUT /echo", b"GET /no%0Awhere"]
)
async def test_one_that_is_not_text_gets_417(ask, line):
    assert (await ask(head(line, b"Expect: \xff\r\n"))).startswith(b"HTTP/1.1 417")


async def test_a_client_that_waits_is_told_to_send_its_body(ask):
    waiting = head(b"POST /echo", b"Expect: 100-Continue\r\nContent-Length: 2\r\n")

    assert await ask(waiting) == b"HTTP/1.1 100 Continue\r\n\r\n"
    assert (await ask(b"hi")).startswith(b"HTTP/1.1 200")


async def test_a_route_keeps_its_own_answer(ask):
    reply = await ask(head(b"POST /choosy", b"Expect: 100-continue\r\n"))

    assert reply.startswith(b"HTTP/1.1 403")


async def test_a_request_with_no_route_gets_404_or_the_methods_that_its_path_has(port, http):
    async with http.put(f"http://127.0.0.1:{port}/echo") as reply:
        assert (reply.status, reply.headers["Allow"]) == (405, "POST")
    async with http.put(f"http://127.0.0.1:{port}/nowhere") as reply:
        assert (reply.status, await reply.json()) == (404, {"error": "404: Not Found"})
