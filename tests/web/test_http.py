"""Requests that are wrong, callers who are unknown, and the routes around chat."""

import asyncio
import json
import re
import tracemalloc

import pytest
from aiohttp import web

from appkit import ConfigError, Message, Server, Thread, create_agent, get_caller
from appkit.client import ApiError, Client
from appkit.stores import sql
from appkit.testing import ScriptedModel

JSON = {"Content-Type": "application/json"}


@pytest.fixture
def start(serve):
    async def whoami(request):
        caller = get_caller(request)
        return web.json_response([caller.user_id, caller.token, caller.may_act_as_app])

    def run(**settings):
        agent = create_agent(instructions="", model=ScriptedModel(*["Hi"] * 9))
        return serve(agent, server=Server(routes=[web.get("/me", whoami)]), settings=settings)

    return run


def invalid(field, message):
    return 400, {"error": "Invalid request", "details": {field: [message]}}


@pytest.mark.parametrize(
    ("route", "body", "expected"),
    [
        ("chat", {}, invalid("message", "message must not be empty")),
        ("chat", [], invalid("body", "Expected `object`, got `array`")),
        ("chat", {"message": ""}, invalid("message", "message must not be empty")),
        ("chat", {"message": 1}, invalid("message", "Expected `str`, got `int`")),
        (
            "chat",
            {"message": "😀" * 64_001},
            invalid("message", "message exceeds the 64000-character limit"),
        ),
        ("chat", {"message": "a", "agent": None}, invalid("agent", "Expected `str`, got `null`")),
        ("chat", {"message": "a", "agent": "x"}, (400, {"error": 'Agent "x" not found'})),
        ("chat", {"message": "a", "threadId": "x"}, (404, {"error": "Thread x not found"})),
        ("chat", {"message": "a", "thread_id": "x"}, invalid("thread_id", "write it as threadId")),
        (
            "chat",
            {"message": "a", "files": ["x"]},
            invalid("files", "upload each file, and list the ids as attachments"),
        ),
        ("cancel", {}, invalid("streamId", "streamId is required")),
        ("approve", {"decision": "ok"}, invalid("decision", "Invalid enum value 'ok'")),
        (
            "approve",
            {"decision": "approve", "arguments": {"euros": 50}},
            invalid("arguments", "Object contains unknown field `arguments`"),
        ),
        ("nowhere", {}, (404, {"error": "404: Not Found"})),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_wrong_request_is_refused_and_stores_nothing(start, http, route, body, expected):
    client = await start()

    reply = await http.post(client.url / "api/agents" / route, json=body)

    assert (reply.status, await reply.json()) == expected
    assert (await client.request("GET", "threads"))["threads"] == []


@pytest.mark.parametrize(
    ("data", "headers", "status"),
    [
        (b'{"message":', JSON, 400),
        (b'{"message":"\\ud800"}', JSON, 400),
        (b'{"message":"\xff"}', JSON, 400),
        (b'{"message":"a","threadId":"\\u0000"}', JSON, 400),
        (b'{"message":"a","x":' + b"[" * 100_000, JSON, 400),
        (b"not gzip", {**JSON, "Content-Encoding": "gzip"}, 400),
        (b'{"message":"a"}', {"Content-Type": "text/plain"}, 415),
        (b" " * (1 << 20) + b'{"message":"a"}', JSON, 413),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("chunked", [None, True])
async def test_a_malformed_body_gets_a_4xx(start, http, data, headers, status, chunked):
    client = await start()

    reply = await http.post(client.url / "chat", data=data, headers=headers, chunked=chunked)

    assert reply.status == status and "error" in await reply.json()


async def test_the_longest_message_is_counted_in_characters(start):
    client = await start()

    assert (await client.ask("😀" * 64_000)).status == "completed"
    with pytest.raises(ApiError, match="HTTP 400: message exceeds the 64000-character limit"):
        await client.ask("😀" * 64_001)


async def test_info_config_and_health(start, http):
    client = await start()

    assert await client.request("GET", "info") == {"agents": ["agent"], "defaultAgent": "agent"}
    config = await client.request("GET", "config")
    assert config["endpoints"]["agents"]["chat"] == "/api/agents/chat"
    assert config["plugins"]["agents"] == {
        "agents": ["agent"],
        "defaultAgent": "agent",
        "skills": {},
        "details": {"agent": {"description": "", "ephemeral": False}},
        "user": {"id": "local", "email": None, "admin": False},
        "memories": False,
    }
    assert await (await http.get(client.url / "health")).json() == {"status": "ok"}


async def test_an_app_with_no_agents_says_so(serve):
    with pytest.raises(ApiError, match="HTTP 400: No agent registered"):
        await (await serve()).ask("Go")


async def test_threads_are_paged_newest_first_and_private(start):
    client = await start()
    ids = [(await client.ask(f"Question\n{n}")).thread_id for n in range(5)]
    await client.ask("Again", thread_id=ids[0])

    seen, cursor = [], ""
    while cursor is not None:
        query = {"limit": 2, "view": "summary", "cursor": cursor}
        page = await client.request("GET", "threads", params=query)
        seen, cursor = seen + page["threads"], page["nextCursor"]

    assert {t["id"] for t in seen} == set(ids)
    assert [t["updatedAt"] for t in seen] == sorted((t["updatedAt"] for t in seen), reverse=True)
    first = next(thread for thread in seen if thread["id"] == ids[0])
    times = {"createdAt", "updatedAt"}
    assert first.keys() == {"id", "userId", "title", *times, "activeStreamId", "state"}
    assert first["title"] == "Question 0" and first["updatedAt"] == seen[0]["updatedAt"]
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", first["createdAt"])
    whole = await client.request("GET", "threads")
    assert sorted(len(t["messages"]) for t in whole["threads"]) == [2, 2, 2, 2, 4]
    eve = client.as_user("eve")
    assert await eve.request("GET", "threads") == {"threads": [], "nextCursor": None}
    for method in ("GET", "PATCH", "DELETE"):
        with pytest.raises(ApiError, match="HTTP 404: Thread not found"):
            await eve.request(method, f"threads/{ids[0]}", json={"title": "Mine"})
    renamed = await client.request("PATCH", f"threads/{ids[0]}", json={"title": " Plans "})
    assert renamed["title"] == (await client.thread(ids[0]))["title"] == "Plans"


async def test_a_title_of_which_nothing_would_be_left_is_refused(start):
    client = await start()
    chat = await client.ask("Go")

    with pytest.raises(ApiError, match="HTTP 400"):
        await client.request("PATCH", f"threads/{chat.thread_id}", json={"title": "\0"})


@pytest.mark.parametrize(
    "header", [b"X-Forwarded-Access-Token: secret\0", b"Content-Encoding: gzip"]
)
async def test_broken_http_is_refused_and_not_quoted_in_the_log(start, caplog, header):
    reader, writer = await asyncio.open_connection("127.0.0.1", (await start()).url.port)
    head = b"POST /chat HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"

    writer.write(head + header + b"\r\nContent-Length: 4\r\n\r\nnull")

    assert (await reader.readline()).split()[1] == b"400"
    assert caplog.text == ""
    writer.close()


@pytest.mark.parametrize("view", ["summary", "full"])
async def test_a_listing_never_holds_all_its_threads_in_memory(start, http, view, monkeypatch):
    monkeypatch.setattr(sql, "MAX_CACHED_CHARS", 2_000_000)
    client = await start()
    store = client.app.agents.supervisor.ledger.store
    for n in range(60):
        await store.create(Thread(str(n), "local", "", "", "", [Message("user", "x" * 1_000_000)]))

    tracemalloc.start()
    reply = await http.get(f"{client.url}/api/agents/threads?view={view}")
    received = sum([len(chunk) async for chunk in reply.content.iter_any()])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert (received > 60_000_000) == (view == "full")
    assert peak < 20_000_000


@pytest.mark.parametrize("query", ["limit=0", "limit=x", "limit=1001", "view=all", "cursor=é"])
async def test_a_wrong_listing_is_refused(start, http, query):
    reply = await http.get(f"{(await start()).url}/api/agents/threads?{query}")

    assert list((await reply.json())["details"]) == [query.partition("=")[0]]


FORWARDED = {"X-Forwarded-User": " ada ", "X-Forwarded-Access-Token": "t"}
PROXY = {"app_name": "my-app", "production": True}
KEY = {"production": True, "api_key": "k"}


@pytest.mark.parametrize(
    ("settings", "headers", "expected"),
    [
        ({}, {}, ["local", None, True]),
        ({}, FORWARDED | {"Origin": "http://localhost:5173"}, ["ada", "t", True]),
        ({}, {"Host": "rebound.example"}, 403),
        ({}, {"Origin": "https://localhost.example"}, 403),
        ({}, {"Origin": "null"}, 403),
        (PROXY, FORWARDED | {"Host": "app.example"}, ["ada", "t", False]),
        (PROXY, {}, 401),
        (PROXY, [("X-Forwarded-User", "eve"), ("X-Forwarded-User", "ada")], 401),
        ({"trust_proxy": True}, {"X-Forwarded-User": " "}, 401),
        (KEY, FORWARDED | {"Authorization": "Bearer k"}, ["api", None, True]),
        (KEY, FORWARDED, 401),
        (KEY, {"Authorization": "Bearer é"}, 401),
    ],
)
async def test_who_is_calling(start, http, settings, headers, expected):
    reply = await http.get((await start(**settings)).url / "me", headers=headers)

    assert (await reply.json() if reply.ok else reply.status) == expected


async def test_only_health_and_info_need_no_identity(start, http):
    client = await start(**KEY)
    body = {"message": "a", "input": "a", "streamId": "a", "approvalId": "a", "decision": "deny"}
    routes = [("POST", name) for name in ("chat", "cancel", "approve", "responses")]
    routes += [("GET", name) for name in ("config", "metrics", "threads", "threads/a", "streams/a")]
    routes += [("GET", "responses/a"), ("DELETE", "threads/a"), ("PATCH", "threads/a")]

    for method, route in routes:
        url, data = client.url / "api/agents" / route, json.dumps(body | {"title": "a"})
        assert (await http.request(method, url, data=data, headers=JSON)).status == 401, route
    for route in ("health", "ready", "api/agents/info"):
        assert (await http.get(client.url / route)).status == 200
    assert (await Client(str(client.url), {"Authorization": "Bearer k"}).ask("Go")).text == "Hi"


async def test_unsafe_settings_stop_the_start(start, monkeypatch):
    with pytest.raises(ConfigError, match=r"set APPKIT_API_KEY .* or pass --trust-proxy"):
        await start(production=True)
    with pytest.raises(ConfigError, match=r"Lakebase.*APPKIT_DATABASE_URL=sqlite"):
        await start(**PROXY, database_url=None)
    with pytest.raises(ConfigError, match="Choose another with --host or --port"):
        await start(port=(await start()).url.port)
    monkeypatch.setenv("APPKIT_ENV", "prod")
    with pytest.raises(ConfigError, match="Set it to production or development"):
        await start()
