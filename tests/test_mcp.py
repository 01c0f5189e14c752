"""Agents that use the tools of real MCP servers."""

import asyncio
import logging
import sys
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from appkit import create_agent, mcp_server, run_agent
from appkit.mcp import session, transport
from appkit.testing import ScriptedModel, call
from tests.standin.mcp import DROP, READ_ONLY, Mcp
from tests.standin.workspace import refuse, token_of
from tests.support import kinds, outputs, write

SECRET = "s3cr3t-t0ken-value"
WRITES = {"readOnlyHint": False}
MANAGED = "/api/2.0/mcp/genie/space"


class Relay:
    """A model that calls the tool that the user names, and then says its result."""

    async def run(self, request):
        last = request.messages[-1]
        reply = call(last.content) if last.role == "user" else last.content or "-"
        async for event in ScriptedModel(reply).run(request):
            yield event


def agent_of(*servers, model=None):
    return create_agent(instructions="Help.", model=model or Relay(), tools=list(servers))


def names(client, agent="agent"):
    return client.app.agents.get(agent).tools.names


async def offered(client, name):
    """A listing has no event that a user could wait on."""
    while name not in names(client):
        await asyncio.sleep(0.01)


def warnings(logs):
    return [entry for entry in logs if entry["log_level"] == "warning"]


def listing(*tools, **more):
    def reply(message):
        result = {"tools": tools, **more}
        return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})

    return reply


@pytest.fixture
async def start():
    async with AsyncExitStack() as stack:
        yield lambda **options: stack.enter_async_context(Mcp(**options).running())


@pytest.fixture(params=["2026", "2025", "2025-json"])
async def server(request, start):
    return await start(legacy=request.param != "2026", json_replies="json" in request.param)


@pytest.fixture
async def legacy(start):
    return await start(legacy=True)


@pytest.fixture(params=["2026", "2025"])
async def managed(request):
    server = Mcp(legacy=request.param == "2025").offer("whoami", lambda who: who, READ_ONLY)
    yield server
    await server.stop()


@pytest.fixture
def services(request):
    return [request.getfixturevalue("managed")] if "managed" in request.fixturenames else []


async def test_a_tool_is_described_checked_and_called(server, serve):
    schema = {"type": "object", "properties": {"ctx": {"type": "integer"}}, "required": ["ctx"]}
    server.offer("double", lambda who, ctx: str(2 * ctx), READ_ONLY, schema)
    model = ScriptedModel([call("mcp.s.double", ctx=21), call("mcp.s.double", ctx="x")], "Done.")
    client = await serve(agent_of(mcp_server("s", server.url), model=model))

    chat = await client.ask("Go")

    assert outputs(chat) == [
        "42",
        "Invalid arguments for mcp.s.double: ctx: 'x' is not of type 'integer'",
    ]
    assert len(server.calls) == 1
    [tool] = model.requests[0].tools
    assert (tool.description, tool.arguments.schema) == ("About double.", schema)


async def test_each_agent_sees_its_own_servers_and_they_share_connections(start, serve):
    one, two = (await start(legacy=True)).offer("a"), (await start()).offer("b")
    first, second = mcp_server("one", one.url), mcp_server("two", two.url)

    client = await serve({"x": agent_of(first), "y": agent_of(first, second), "z": agent_of()})

    assert [names(client, a) for a in "xyz"] == [["mcp.one.a"], ["mcp.one.a", "mcp.two.b"], []]
    assert one.count("initialize") == 1


async def test_every_page_of_the_list_is_read_up_to_the_limit(server, serve, logs, monkeypatch):
    monkeypatch.setattr(session, "MAX_TOOLS", 7)
    server.page_size = 2
    for number in range(20):
        server.offer(f"t{number}", annotations=READ_ONLY)

    client = await serve(agent_of(mcp_server("s", server.url)))

    assert names(client) == [f"mcp.s.t{number}" for number in range(7)]
    assert warnings(logs)[0]["event"] == "only the first 7 MCP tools are used"


async def test_a_broken_tool_leaves_the_others_working(legacy, serve, logs):
    legacy.offer("good").faults["tools/list"].append(
        listing(
            {"name": "no_schema"},
            {"name": "no_object", "inputSchema": {"type": "string"}},
            {"name": "huge", "description": "x" * 200_000, "inputSchema": {"type": "object"}},
            {"name": "good", "inputSchema": {"type": "object"}, "annotations": READ_ONLY},
        )
    )

    client = await serve(agent_of(mcp_server("s", legacy.url)))

    assert names(client) == ["mcp.s.good"]
    assert [entry["tool"] for entry in warnings(logs)] == ["no_schema", "no_object", "huge"]
    assert (await client.ask("mcp.s.good")).text == "good ran"


@pytest.mark.parametrize(
    "field",
    [{"pattern": r"^\p{L}+$"}, {"minimum": 0, "exclusiveMinimum": True}, {"required": True}],
)
async def test_a_schema_that_we_cannot_check_is_left_to_its_server(legacy, serve, field):
    schema = {"type": "object", "properties": {"a": field}}
    legacy.offer("old").faults["tools/list"].append(listing({"name": "old", "inputSchema": schema}))

    client = await serve(agent_of(mcp_server("s", legacy.url)))

    assert (await client.ask("mcp.s.old")).text == "old ran"


@pytest.mark.parametrize(
    ("annotations", "effect", "gated"),
    [
        (READ_ONLY, None, False),
        (WRITES, None, True),
        ({"destructiveHint": False}, None, True),
        ({"title": "Only a title"}, None, True),
        (None, None, False),
        (None, "write", True),
        (READ_ONLY, "destructive", True),
        (WRITES, "read", False),
    ],
)
async def test_annotations_and_effect_decide_approval(
    legacy, serve, logs, annotations, effect, gated
):
    legacy.offer("t", annotations=annotations)
    client = await serve(agent_of(mcp_server("s", legacy.url, effect=effect)))

    chat = await client.ask("mcp.s.t", approve=False)

    assert ("appkit.approval_pending" in kinds(chat)) == gated
    assert len(legacy.calls) == (not gated)
    unmarked = [entry["tools"] for entry in logs if "no annotations" in entry["event"]]
    assert unmarked == ([] if annotations or effect else [["mcp.s.t"]])


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"content": [{"type": "text", "text": t} for t in "ab"]}, "a\nb"),
        ({"content": [], "structuredContent": {"n": 1}}, '{"n":1}'),
        ({"content": [{"type": "resource", "resource": {"uri": "a://b", "text": "c"}}]}, "c"),
        ({"content": [{"type": "resource_link", "uri": "a://b", "name": "c"}]}, "[c](a://b)"),
        (
            {"content": [{"type": "image", "data": "AAAA", "mimeType": "image/png"}]},
            "[The tool also returned image content, which cannot be shown.]",
        ),
        ({"content": [{"type": "text", "text": "No such row."}], "isError": True}, "No such row."),
    ],
)
async def test_results_become_text(legacy, serve, result, text):
    legacy.offer("t", lambda who: result)
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    [used] = (await client.ask("mcp.s.t")).tool_calls

    assert (used.output, used.is_error) == (text, "isError" in result)


async def test_a_reply_over_the_limit_is_an_error_and_the_next_works(server, serve):
    server.offer("big", lambda who: "x" * (transport.MAX_REPLY_BYTES + 1), READ_ONLY).offer("t")
    client = await serve(agent_of(mcp_server("s", server.url)))

    [used] = (await client.ask("mcp.s.big")).tool_calls

    assert used.is_error and len(used.output) < 200
    assert len(server.calls) == 1
    assert (await client.ask("mcp.s.t")).text == "t ran"


async def test_a_change_that_the_server_announces_reaches_the_next_run(server, serve):
    client = await serve(agent_of(mcp_server("s", server.offer("old").url)))
    if not server.legacy:  # it lists once more when it has subscribed
        await server.seen("tools/list", 2)

    await server.offer("new").announce()
    await offered(client, "mcp.s.new")

    assert (await client.ask("mcp.s.new")).text == "new ran"


async def test_overlapping_users_never_share_a_token(managed, workspace, serve):
    users = ["alice", "bob"] * 4
    everyone = asyncio.Barrier(len(users) * 7)

    async def whoami(who):
        await everyone.wait()
        return who

    def seven_calls(request):
        return [call("mcp.s.whoami")] * 7 if request.messages[-1].role == "user" else "Done."

    managed.offer("whoami", whoami, READ_ONLY)
    model = ScriptedModel(*[seven_calls] * 2 * len(users))
    client = await serve(agent_of(mcp_server("s", MANAGED), model=model))

    chats = await asyncio.gather(*(client.as_user(u, token_of(u)).ask("Who?") for u in users))

    assert [outputs(chat) for chat in chats] == [[user] * 7 for user in users]
    assert {who for method, who in managed.messages if method != "tools/call"} == {"app"}


async def test_behind_a_proxy_a_call_never_falls_back_to_the_app(managed, workspace, start, serve):
    outside = (await start()).offer("t")
    servers = mcp_server("s", workspace.url + MANAGED), mcp_server("outside", outside.url)
    client = await serve(agent_of(*servers), settings={"trust_proxy": True})
    alice = client.as_user("alice")

    assert "Missing user token" in (await alice.ask("mcp.s.whoami")).text
    assert managed.calls == []
    assert (await alice.ask("mcp.outside.t")).text == "t ran"


async def test_credentials_and_cookies_stay_away_from_other_origins(workspace, legacy, serve):
    legacy.offer("t").faults["tools/call"].append(
        web.Response(status=403, headers={"Set-Cookie": "user=alice"})
    )
    url = legacy.url.replace("127.0.0.1", "localhost")
    client = await serve(agent_of(mcp_server("s", url), mcp_server("same_host", legacy.url)))
    alice = client.as_user("alice", token_of("alice"))

    for tool in ("mcp.s.t", "mcp.s.t", "mcp.same_host.t"):
        await alice.ask(tool)

    sent = {name.lower() for request in legacy.requests for name in request.headers}
    assert len(legacy.calls) == 2
    assert not sent & {"authorization", "cookie", "x-databricks-workspace-id"}


async def test_a_refusal_names_the_permission_and_the_scope(managed, workspace, serve):
    managed.faults["tools/call"].append(refuse(403, "PERMISSION_DENIED", "No CAN RUN on space."))
    client = await serve(agent_of(mcp_server("s", MANAGED)))

    chat = await client.as_user("alice", token_of("alice")).ask("mcp.s.whoami")

    assert chat.status == "completed"
    assert "403 PERMISSION_DENIED: No CAN RUN on space." in chat.text
    assert "'genie' in its user_api_scopes" in chat.text
    assert managed.count("tools/call") == 1


async def test_a_server_that_is_down_at_start_up_joins_later(server, serve, logs):
    await server.offer("t", annotations=READ_ONLY).stop()
    client = await serve(agent_of(mcp_server("s", server.url)))
    assert names(client) == []

    await server.start()
    await offered(client, "mcp.s.t")

    assert (await client.ask("mcp.s.t")).text == "t ran"
    [warning] = warnings(logs)
    assert warning["server"] == "s" and "Cannot connect" in warning["why"]


async def test_a_server_that_never_answers_does_not_hold_up_start_up(serve, logs, monkeypatch):
    monkeypatch.setattr("appkit.mcp.connection.FIRST_LISTING_SECONDS", 0.05)
    accepted = []
    async with await asyncio.start_server(lambda _, w: accepted.append(w), "127.0.0.1") as mute:
        url = f"http://127.0.0.1:{mute.sockets[0].getsockname()[1]}"

        client = await serve(agent_of(mcp_server("s", url)))

        for writer in accepted:
            writer.close()
    assert names(client) == []
    assert "has not listed its tools" in warnings(logs)[0]["why"]


async def test_after_a_restart_a_write_runs_once(server, serve):
    client = await serve(agent_of(mcp_server("s", server.offer("t", annotations=WRITES).url)))
    await server.stop()
    await server.start()

    assert (await client.ask("mcp.s.t", approve=True)).text == "t ran"
    assert len(server.calls) == 1


async def test_a_call_while_the_server_is_down_fails_and_the_next_recovers(server, serve):
    client = await serve(agent_of(mcp_server("s", server.offer("t").url)))
    await server.stop()

    down = await client.ask("mcp.s.t")
    await server.start()

    assert down.text.startswith("MCP server 's' failed: Cannot connect")
    assert "Outcome unknown" not in down.text
    assert (await client.ask("mcp.s.t")).text == "t ran"


@pytest.mark.parametrize("annotations", [WRITES, None])
async def test_a_possible_write_that_is_cut_off_is_not_repeated(server, serve, annotations):
    server.offer("t", annotations=annotations).faults["tools/call"].append(DROP)
    client = await serve(agent_of(mcp_server("s", server.url)))

    chat = await client.ask("mcp.s.t", approve=True)

    assert "Outcome unknown" in chat.text
    assert len(server.calls) == 1
    assert (await client.ask("mcp.s.t", approve=True)).text == "t ran"


async def test_a_write_whose_reply_cannot_be_resumed_is_not_repeated(legacy, serve):
    client = await serve(agent_of(mcp_server("s", legacy.offer("t").url)))
    started = web.Response(text="id: 1\nretry: 300\ndata:\n\n", content_type="text/event-stream")
    legacy.faults["tools/call"].append(started)

    chat = await client.chat("mcp.s.t")
    await legacy.seen("tools/call")
    await legacy.stop()

    assert "Outcome unknown" in (await chat.finish()).text


@pytest.mark.parametrize(
    ("annotations", "fault", "repeated"),
    [
        (READ_ONLY, lambda: DROP, True),
        (READ_ONLY, lambda: web.Response(status=503), True),
        (WRITES, lambda: web.Response(status=503), False),
        (WRITES, lambda: web.Response(status=429, headers={"Retry-After": "0"}), True),
        (WRITES, lambda: web.Response(status=429, headers={"Retry-After": "3600"}), False),
        (WRITES, lambda: web.Response(status=400, text="No valid session ID provided"), True),
    ],
)
async def test_a_call_is_repeated_only_if_that_is_safe(legacy, serve, annotations, fault, repeated):
    legacy.offer("t", annotations=annotations).faults["tools/call"].append(fault())
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    chat = await client.ask("mcp.s.t", approve=True)

    assert (chat.text == "t ran", legacy.count("tools/call")) == (repeated, 1 + repeated)


async def test_one_broken_call_does_not_cut_another(server, serve):
    release = asyncio.Event()

    async def slow(who):
        await release.wait()
        return "finished"

    client = await serve(agent_of(mcp_server("s", server.offer("slow", slow).offer("t").url)))
    running = await client.chat("mcp.s.slow")
    await server.seen("tools/call")

    server.faults["tools/call"].append(DROP)
    await client.ask("mcp.s.t")
    assert (await client.ask("mcp.s.t")).text == "t ran"
    release.set()

    assert (await running.finish()).text == "finished"


async def test_cancelling_a_run_cancels_its_call_on_the_server(start, serve):
    started, cancelled = asyncio.Event(), asyncio.Event()

    async def slow(who):
        started.set()
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.set()

    for server in (await start(), await start(legacy=True)):
        started.clear(), cancelled.clear()
        client = await serve(agent_of(mcp_server("s", server.offer("slow", slow).url)))
        chat = await client.chat("mcp.s.slow")
        await started.wait()

        await chat.cancel()

        await cancelled.wait()
        assert (await chat.finish()).reason == "cancelled"


async def test_a_token_in_the_url_is_sent_and_never_shown(legacy, serve, logs, caplog):
    caplog.set_level(logging.DEBUG)
    path = f"/mcp/{SECRET}-1?key={SECRET}-2"
    server = mcp_server("s", f"http://me:{SECRET}-3@127.0.0.1:{legacy.port}{path}")
    legacy.offer("t").faults["tools/list"].append(web.Response(status=500, text=f"At {path}"))
    legacy.faults["tools/call"] += [
        web.Response(status=403, text=f"Cannot POST {path}"),
        web.Response(status=307, headers={"Location": path}),
        DROP,
    ]
    client = await serve(agent_of(server))
    await offered(client, "mcp.s.t")

    texts = [(await client.ask("mcp.s.t")).text for _ in range(3)]
    await legacy.stop()
    texts.append((await client.ask("mcp.s.t")).text)

    assert {request.path_qs for request in legacy.requests} == {path}
    assert legacy.requests[0].headers["Authorization"].startswith("Basic ")
    assert all(text.startswith("MCP server 's' failed") for text in texts)
    assert "HTTP Request" in caplog.text and warnings(logs)
    assert SECRET not in f"{texts} {logs} {caplog.text} {server}"


async def test_a_reload_keeps_one_connection_and_closes_another_after_its_last_run(
    start, serve, tmp_path
):
    kept, removed = (await start(legacy=True)).offer("t"), (await start(legacy=True)).offer("t")

    def define(**servers):
        tools = ", ".join(f"mcp_server({name!r}, {s.url!r})" for name, s in servers.items())
        code = f"from appkit import *\nagent = create_agent(instructions='Hi', tools=[{tools}])"
        write(tmp_path, {"server/agents/agent/agent.py": code})

    define(kept=kept, removed=removed)
    reloaded = asyncio.Event()
    model = ScriptedModel([reloaded, call("mcp.removed.t")], "Done.")
    client = await serve(model=model)
    chat = await client.chat("Go")

    define(kept=kept)
    await client.app.agents.reload()
    assert (names(client), removed.count("DELETE")) == (["mcp.kept.t"], 0)
    reloaded.set()

    assert outputs(await chat.finish()) == ["t ran"]
    await removed.seen("DELETE")
    assert (kept.count("initialize"), kept.count("DELETE")) == (1, 0)


async def run_script(source):
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-W", "always::ResourceWarning", "-c", source),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.PIPE,
    )
    out, err = await process.communicate()
    return process.returncode, out.decode(), err.decode()


@pytest.mark.parametrize(
    "main",
    [
        "print(run_agent_sync(agent, 'Go').text)",
        "print(asyncio.run(run_agent(agent, 'Go')).text)",
        "asyncio.run(serve())",
    ],
)
async def test_a_process_with_two_servers_ends_cleanly(start, main):
    old, new = await start(legacy=True), await start()
    for server in (old, new):
        server.offer("t", annotations=READ_ONLY)

    code, out, err = await run_script(f"""
import asyncio
from appkit import *
from appkit.testing import *
model = ScriptedModel([call("mcp.old.t"), call("mcp.new.t")], "Done.")
tools = [mcp_server("old", {old.url!r}), mcp_server("new", {new.url!r})]
agent = create_agent(instructions="Help.", model=model, tools=tools)
async def serve():
    async with serving(agent) as client:
        print((await client.ask("Go")).text)
{main}
""")

    assert (code, out) == (0, "Done.\n")
    assert [line for line in err.splitlines() if "[info" not in line] == []
    assert (len(old.calls), len(new.calls), old.count("DELETE")) == (1, 1, 1)


async def test_many_standalone_runs_connect_once(legacy):
    agent = agent_of(mcp_server("s", legacy.offer("t", annotations=WRITES).url))

    texts = [(await run_agent(agent, "mcp.s.t")).text for _ in range(10)]

    assert texts == ["t ran"] * 10
    assert (legacy.count("initialize"), legacy.count("tools/list")) == (1, 1)
