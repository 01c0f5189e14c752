"""Agents that use the tools of real MCP servers."""

import asyncio
import base64
import gc
import json
import logging
import random
import re
import sys
from contextlib import AsyncExitStack

import pytest
from aiohttp import web

from appkit import Approval, ConfigError, create_agent, mcp_server, run_agent
from appkit.core.hosted import Outage
from appkit.mcp import large_replies, session, transport
from appkit.mcp.masking import mask
from appkit.mcp.session import Session
from appkit.testing import ScriptedModel, call
from appkit.workspace.client import Workspace
from tests.standin.mcp import CALL, DROP, HANG, READ_ONLY, Apps, Mcp, session_id
from tests.standin.workspace import APP_TOKEN, WHO, refuse, token_of
from tests.support.chats import kinds, outputs
from tests.support.mcp_agents import (
    MANAGED,
    SECRET,
    WRITES,
    Relay,
    agent_of,
    listing,
    names,
    offered,
    until,
    warnings,
)
from tests.support.projects import write

NOTICE = json.dumps(
    {"jsonrpc": "2.0", "method": "notifications/message", "params": {"level": "info", "data": "Hi"}}
)


def said(*texts):
    return {"content": [{"type": "text", "text": text} for text in texts]}


def as_events(*messages):
    text = "".join(f"data: {message}\n\n" for message in messages)
    return web.Response(text=text, content_type="text/event-stream")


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
    return [request.getfixturevalue(n) for n in ("managed", "apps") if n in request.fixturenames]


@pytest.fixture
def apps():
    return Apps()


async def test_a_tool_is_described_checked_and_called(server, serve):
    schema = {"type": "object", "properties": {"ctx": {"type": "integer"}}, "required": ["ctx"]}
    server.offer("double", lambda who, ctx: str(2 * ctx), READ_ONLY, schema)
    model = ScriptedModel([call("mcp.s.double", ctx=21), call("mcp.s.double", ctx="x")], "Done.")
    client = await serve(agent_of(mcp_server("s", server.url), model=model))

    chat = await client.ask("Go")

    assert outputs(chat) == [
        "42",
        'Invalid arguments for mcp.s.double: ctx: "x" is not of type "integer"',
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


async def test_a_malformed_parameter_of_the_content_type_is_ignored(legacy, serve):
    def reply(message):
        data = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": said("Hi")})
        headers = {"Content-Type": "text/event-stream; bo*"}
        return web.Response(body=f"data: {data}\n\n".encode(), headers=headers)

    legacy.offer("t").faults["tools/call"].append(reply)
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    assert (await client.ask("mcp.s.t")).text == "Hi"


async def test_a_broken_tool_leaves_the_others_working(legacy, serve, logs):
    legacy.offer("good").faults["tools/list"].append(
        listing(
            {"name": "no_schema"},
            {"name": "no_object", "inputSchema": {"type": "string"}},
            {"name": "huge", "description": "x" * 200_000, "inputSchema": {"type": "object"}},
            {
                "name": "task",
                "inputSchema": {"type": "object"},
                "execution": {"taskSupport": "required"},
            },
            {"name": "good", "inputSchema": {"type": "object"}, "annotations": READ_ONLY},
        )
    )

    client = await serve(agent_of(mcp_server("s", legacy.url)))

    assert names(client) == ["mcp.s.good"]
    assert [entry["tool"] for entry in warnings(logs)] == ["no_schema", "no_object", "huge", "task"]
    assert (await client.ask("mcp.s.good")).text == "good ran"


@pytest.mark.parametrize(
    "field",
    [
        {"pattern": "[z-a]"},
        {"$ref": "http://127.0.0.1:1/a"},
        {"minimum": 0, "exclusiveMinimum": True},
        {"required": True},
    ],
)
async def test_a_schema_that_we_cannot_check_is_left_to_its_server(legacy, serve, field):
    schema = {"type": "object", "properties": {"a": field}}
    legacy.offer("old").faults["tools/list"].append(listing({"name": "old", "inputSchema": schema}))

    client = await serve(agent_of(mcp_server("s", legacy.url)))

    assert (await client.ask("mcp.s.old", approve=True)).text == "old ran"


@pytest.mark.parametrize(
    ("annotations", "effect", "gated"),
    [
        (READ_ONLY, None, False),
        (WRITES, None, True),
        ({"destructiveHint": False}, None, True),
        ({"title": "Only a title"}, None, True),
        (None, None, True),
        (None, "read", False),
        (None, "write", True),
        (READ_ONLY, "destructive", True),
        (WRITES, "read", False),
    ],
)
async def test_annotations_and_effect_decide_approval(legacy, serve, annotations, effect, gated):
    legacy.offer("t", annotations=annotations)
    client = await serve(agent_of(mcp_server("s", legacy.url, effect=effect)))

    chat = await client.ask("mcp.s.t", approve=False)

    assert ("appkit.approval_pending" in kinds(chat)) == gated
    assert len(legacy.calls) == (not gated)


async def test_a_servers_rule_is_for_its_gated_tools(legacy, serve):
    legacy.offer("look", annotations=READ_ONLY)
    legacy.offer("pay", annotations=WRITES)
    client = await serve(agent_of(mcp_server("s", legacy.url, approval=Approval(by=["mia"]))))

    assert (await client.ask("mcp.s.look")).text == "look ran"
    pending = await (chat := await client.chat("mcp.s.pay")).until("appkit.approval_pending")
    await client.as_user("mia").decide(pending, True)

    assert (pending["by"], (await chat.finish()).text) == (["mia"], "pay ran")


@pytest.mark.parametrize(
    ("path", "annotations", "effect"),
    [
        ("genie/space", None, "read"),
        ("functions/c/s", {"title": "Only a title"}, None),
        ("vector-search/c/s/i", None, "read"),
        ("ai-search/c/s/i", None, "read"),
        ("functions/c/s", WRITES, "destructive"),
        ("sql", None, "destructive"),
        ("external/genie", None, "destructive"),
        ("genie/../sql", None, "destructive"),
    ],
)
async def test_managed_servers_that_only_read(
    managed, workspace, legacy, serve, path, annotations, effect
):
    for server in (managed, legacy):
        server.offer("whoami", annotations=annotations)
    path = f"/api/2.0/mcp/{path}"
    lookalike = mcp_server("z", legacy.url.replace("/mcp", path))

    client = await serve(agent_of(mcp_server("s", path), lookalike))

    ours, theirs = client.app.agents.get("agent").tools
    assert (ours.effect, ours.requires_user_context) == (effect, True)
    assert (theirs.effect, theirs.requires_user_context) == ("destructive", None)


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"content": [{"type": "text", "text": t} for t in "ab"]}, "a\nb"),
        ({"content": [], "structuredContent": {"n": 1}}, '{"n":1}'),
        (said("2 rows") | {"structuredContent": {"ids": [7, 8]}}, '2 rows\n{"ids":[7,8]}'),
        (said('{"n": 1, "m": 2}') | {"structuredContent": {"m": 2, "n": 1}}, '{"n": 1, "m": 2}'),
        (said("7") | {"structuredContent": {"result": "7"}}, "7"),
        (said("7", "8") | {"structuredContent": {"result": [7, 8]}}, "7\n8"),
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


@pytest.mark.parametrize("streamed", [False, True])
async def test_structured_content_keeps_every_digit(legacy, serve, streamed):
    data = f'{{"euros":1234567890123456.78,"id":{2**70}}}'

    def reply(message):
        result = f'{{"content":[],"structuredContent":{data}}}'
        whole = f'{{"jsonrpc":"2.0","id":{message["id"]},"result":{result}}}'
        return as_events(NOTICE, whole) if streamed else web.json_response(text=whole)

    legacy.offer("t").faults["tools/call"].append(reply)
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    assert (await client.ask("mcp.s.t")).text == data


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("result", "head", "tail"),
    [
        (
            {
                "content": [{"type": "text", "text": "Rows:"}],
                "structuredContent": {"n": [{}] * 10**5},
            },
            'Rows:\n[The start of 400007 bytes of JSON:]\n{"n":[{},{},',
            "chars exceeds 50000 limit]",
        ),
        (
            {"content": [{"type": "text", "text": "a"}] * 10**4},
            "a\na\n",
            f"a\n{large_replies.LEFT_OUT}",
        ),
    ],
    ids=["data", "blocks"],
)
async def test_of_a_bulky_result_only_the_start_is_parsed(
    legacy, serve, streamed, result, head, tail
):
    def reply(message):
        whole = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result})
        return as_events(NOTICE, whole) if streamed else web.json_response(text=whole)

    legacy.offer("t").faults["tools/call"].append(reply)
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    [used] = (await client.ask("mcp.s.t")).tool_calls

    assert used.output.startswith(head) and used.output.endswith(tail)
    assert await parsed_values({"id": 1, "result": result}) < 3 * large_replies.MAX_BLOCKS


@pytest.mark.parametrize("streamed", [False, True])
async def test_the_texts_and_files_of_a_bulky_result_arrive_whole(legacy, serve, streamed):
    size = 2_000_000
    pdf, text = b"%PDF-1.7\n" + random.Random(1).randbytes(size), 'Grüße, "Köln"\n' * (size // 20)
    scan = {"uri": "crm://scan", "blob": base64.encodebytes(pdf).decode()}
    note = {"uri": "crm://note", "mimeType": "text/plain", "blob": "R3LDvMOfZQ=="}
    blocks = [{"type": "resource", "resource": resource} for resource in (scan, note)]
    blocks.append({"type": "text", "text": text, "_meta": {"rows": [0] * 200_000}})
    result = {"content": blocks, "_meta": {"rows": [0] * 200_000}}

    def reply(message):
        whole = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": result})
        return as_events(whole) if streamed else web.json_response(text=whole)

    legacy.offer("t").faults["tools/call"].append(reply)
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    chat = await client.ask("mcp.s.t")

    whole = f"[crm://scan is the file resource.pdf]\nGrüße\n{text}"
    assert chat.tool_calls[0].output.startswith(whole[:40_000])
    assert f"{len(whole)} chars exceeds" in chat.tool_calls[0].output
    assert [await file.read() for file in chat.files] == [pdf]
    assert len(await large_replies.lightened(json.dumps({"result": result}).encode(), {})) < 1000


@pytest.mark.parametrize("result", [[0] * 10**6, {"content": [0] * 10**6}], ids=["list", "blocks"])
async def test_a_bulky_reply_of_the_wrong_shape_fails_its_call_unparsed(legacy, serve, result):
    def reply(message):
        return web.json_response({"jsonrpc": "2.0", "id": message["id"], "result": result})

    legacy.offer("t").faults["tools/call"].append(reply)
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    [used] = (await client.ask("mcp.s.t")).tool_calls

    assert used.is_error
    lighter = await large_replies.lightened(json.dumps({"result": result}).encode(), {})
    assert len(lighter) <= large_replies.BULKY_BYTES


TEXT = '{"type":"text","text":"Hi"}'
ODD_RESULTS = {
    "null fields": '"content":[{"type":"text","text":"Hi","resource":null}],"contents":null',
    "no base64": '"content":[{"type":"image","mimeType":"image/png","data":"?"}]',
    "NaN": f'"content":[{TEXT}],"structuredContent":{{"mean":NaN}}',
    "two lines": f'"content":\n[{TEXT}]',
}


async def output_for(fields, legacy, serve, streamed=False, **options):
    def reply(message):
        whole = f'{{"jsonrpc":"2.0","id":{message["id"]},"result":{{{fields}}}}}'
        if streamed:
            return as_events(whole.replace("\n", "\ndata: "))
        return web.json_response(text=whole)

    legacy.offer("t").faults["tools/call"].append(reply)
    client = await serve(agent_of(mcp_server("s", legacy.url, **options)))
    [used] = (await client.ask("mcp.s.t")).tool_calls
    assert not used.is_error, used.output
    return used.output


@pytest.mark.parametrize("odd", ODD_RESULTS)
async def test_a_bulky_result_may_be_as_odd_as_a_small_one(legacy, serve, odd):
    def padded(size):
        fields = ODD_RESULTS[odd].replace('"?"', f'"{"A" * (size + 1)}"')
        return f'"_meta":{{"padding":"{" " * size}"}},{fields}'

    small = await output_for(padded(0), legacy, serve, streamed=True)

    assert await output_for(padded(300_000), legacy, serve, streamed=True) == small


async def test_bulky_data_that_repeats_the_text_is_left_out(legacy, serve):
    """Otherwise a managed search's rows would no longer be JSON, and so no documents."""
    rows = json.dumps([{"text": "word " * 100}] * 600)
    result = {"content": [{"type": "text", "text": rows}], "structuredContent": {"result": rows}}

    output = await output_for(json.dumps(result)[1:-1], legacy, serve)

    assert f"{len(rows)} chars exceeds" in output


async def test_bulky_data_is_shown_and_masked_without_its_escapes(legacy, serve):
    data = f'{{"key":"open\\u002Bsesame","city":"K\\u00f6ln","n":1.10,"rest":"{"x" * 300_000}"}}'
    fields, headers = f'"content":[],"structuredContent":{data}', {"X-Key": "open+sesame"}

    output = await output_for(fields, legacy, serve, headers=headers)

    assert '{"key":"***","city":"Köln","n":1.10,' in output


async def parsed_values(message):
    """About how many values `mcp` has to build of it."""
    lighter = json.loads(await large_replies.lightened(json.dumps(message).encode(), {}))
    return re.sub(r'"(?:[^"\\]|\\.)*+"', "", json.dumps(lighter)).count(",")


async def test_a_bulky_listing_is_parsed_aside_and_its_schemas_arrive_whole(legacy, serve, logs):
    def remote(name, choices, kind="object"):
        schema = {"type": kind, "properties": {"n": {"enum": [*range(choices)]}}}
        return {"name": name, "inputSchema": schema, "outputSchema": schema}

    tools = [remote(f"t{number}", 5000) for number in range(10)]
    tools += [remote("huge", 100_000), remote("wrong", 1, "array"), 7]
    legacy.faults["tools/list"] += [listing(*tools)] * 9
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    assert await parsed_values({"id": 1, "result": {"tools": tools}}) < 100
    assert names(client) == [f"mcp.s.t{number}" for number in range(10)]
    first, *_ = client.app.agents.get("agent").tools
    assert first.arguments.schema == tools[0]["inputSchema"]
    assert {entry["tool"] for entry in warnings(logs)} == {"huge", "wrong", None}


@pytest.mark.parametrize("streamed", [False, True])
async def test_of_a_bulky_error_only_the_start_of_its_text_is_parsed(legacy, serve, streamed):
    rows = [{"id": 1}] * 100_000
    error = {"code": -32000, "message": "No such row. " * 100_000, "data": rows}
    notice = json.loads(NOTICE) | {"params": {"level": "info", "data": rows}}

    def reply(message):
        whole = json.dumps({"jsonrpc": "2.0", "id": message["id"], "error": error})
        return as_events(json.dumps(notice), whole) if streamed else web.json_response(text=whole)

    legacy.offer("t").faults["tools/call"].append(reply)
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    [used] = (await client.ask("mcp.s.t")).tool_calls

    assert "failed: No such row. No such row." in used.output
    assert await parsed_values({"id": 1, "error": error}) + await parsed_values(notice) < 10


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
async def test_small_events_pass_unchanged_however_they_are_split(newline):
    stream, lines = newline.join([b"id: 1", b"data: {}", b"", b""]), large_replies.EventLines()

    assert b"".join([await lines.feed(bytes([byte]), {}) for byte in stream]) == stream


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
async def test_a_large_event_is_lightened_and_keeps_its_line_ending(newline):
    notice = json.dumps({"params": {"data": [0] * 200_000}}).encode()
    stream, lines = b"data: " + notice + newline * 2, large_replies.EventLines()

    fed = [await lines.feed(stream[at : at + 4096], {}) for at in range(0, len(stream), 4096)]

    assert b"".join(fed) == b'data:{"params":{"data":null}}' + newline * 2


async def test_a_reply_of_endless_small_events_is_cut_off(legacy, serve):
    legacy.offer("t").faults["tools/call"].append(
        as_events(*[NOTICE.replace("Hi", "x" * 100_000)] * 90)
    )
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    assert "its reply is over 8 MiB" in (await client.ask("mcp.s.t")).text


async def test_a_call_that_is_given_up_is_hung_up_on(legacy, serve, monkeypatch):
    monkeypatch.setattr(transport, "GRACE_SECONDS", 0.01)
    client = await serve(agent_of(mcp_server("s", legacy.offer("t").url)))
    for method in ("tools/call", "notifications/cancelled"):
        legacy.faults[method].append(HANG)
    chat = await client.chat("mcp.s.t")
    await legacy.seen("tools/call")

    await chat.cancel()

    await legacy.hung_up.wait()
    assert (await client.ask("mcp.s.t")).text == "t ran"


async def test_a_reply_over_the_limit_is_an_error_and_the_next_works(server, serve):
    server.offer("big", lambda who: "x" * (large_replies.MAX_REPLY_BYTES + 1), READ_ONLY).offer("t")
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
    assert {who for method, who in managed.messages if method == "tools/list"} == {"app"}
    in_session = {(r.headers.get("mcp-session-id"), r[WHO]) for r in managed.requests}
    owners = sorted(who for session, who in in_session if session)
    assert owners == (["alice", "app", "bob"] if managed.legacy else [])


async def test_each_user_has_a_session_of_their_own(legacy, serve):
    legacy.offer("session", lambda who: session_id())
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    users = ["alice", "bob"] * 2
    chats = await asyncio.gather(*(client.as_user(user).ask("mcp.s.session") for user in users))
    legacy.faults["tools/call"].append(DROP)
    after_a_break = await client.as_user("alice").ask("mcp.s.session")

    alice, bob, *again = (chat.text for chat in (*chats, after_a_break))
    assert alice != bob and again == [alice, bob, alice]
    assert legacy.count("initialize") == 3


async def test_a_new_user_takes_the_place_of_the_one_idle_longest(legacy, serve, monkeypatch):
    monkeypatch.setattr("appkit.mcp.connection.MAX_USER_SESSIONS", 2)
    legacy.offer("session", lambda who: session_id())
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    a, b, a_again, c, a_still = [
        (await client.as_user(user).ask("mcp.s.session")).text for user in "abaca"
    ]

    await legacy.seen("DELETE")
    assert a == a_again == a_still and len({a, b, c}) == 3
    assert [r.headers["mcp-session-id"] for r in legacy.requests if r.method == "DELETE"] == [b]


async def test_a_session_in_use_is_never_taken(legacy, serve, monkeypatch):
    monkeypatch.setattr("appkit.mcp.connection.MAX_USER_SESSIONS", 1)
    release = asyncio.Event()

    async def slow(who):
        await release.wait()
        return "finished"

    legacy.offer("slow", slow).offer("t", annotations=WRITES)
    client = await serve(agent_of(mcp_server("s", legacy.url)))
    running = await client.as_user("alice").chat("mcp.s.slow")
    await legacy.seen("tools/call")

    with monkeypatch.context() as impatient:
        impatient.setattr("appkit.concurrency.resources.ROOM_SECONDS", 0)
        refused = await client.as_user("bob").ask("mcp.s.t", approve=True)
    waiting = await client.as_user("bob").chat("mcp.s.slow")
    await waiting.until("response.output_item.done")
    release.set()

    assert refused.text == "MCP server 's' failed: it is busy with 1 other users. Try again soon."
    assert [(await chat.finish()).text for chat in (running, waiting)] == ["finished"] * 2


async def test_a_tool_that_a_call_switches_on_is_known_in_the_same_turn(server, serve):
    async def enable(who):
        server.offer("extra").only_in["extra"] = session_id()
        await (CALL.get().session.send_tool_list_changed() if server.legacy else server.announce())
        return "enabled"

    model = ScriptedModel(call("mcp.s.enable"), call("mcp.s.extra"), "Done.", "Hello.")
    client = await serve(agent_of(mcp_server("s", server.offer("enable", enable).url), model=model))
    if not server.legacy:  # it lists once more when it has subscribed
        await server.seen("tools/list", 2)

    chat = await client.as_user("alice").ask("Go")
    await client.as_user("bob").ask("Hi")

    assert outputs(chat) == ["enabled", "extra ran"]
    assert ("mcp.s.extra" in model.requests[-1].tools.names) == (not server.legacy)


async def test_a_servers_instructions_reach_the_model_up_to_a_limit(server, serve):
    server.instructions = "List the tables first. " + "x" * 20_000
    model = ScriptedModel("Hello.")

    await (await serve(agent_of(mcp_server("s", server.offer("t").url), model=model))).ask("Hi")

    prompt = model.requests[0].system
    assert prompt.index("Help.") < prompt.index("List the tables first.")
    assert "The rest of these notes was left out." in prompt and len(prompt) < 11_000


def app_at(url):
    return {"type": "custom_mcp_server", "custom_mcp_server": {"app_name": "s", "app_url": url}}


@pytest.mark.parametrize("listed", [True, False])
async def test_only_an_app_of_the_workspace_gets_tokens(apps, workspace, server, serve, listed):
    apps.urls = ["", "http://127.0.0.1:1", *[server.url.removesuffix("/mcp")] * listed]
    client = await serve(agent_of(app_at(server.offer("t").url)))
    first = server.requests[0]
    alice = client.as_user("alice", token_of("alice"))

    assert (await alice.ask("mcp.s.t")).text == "t ran"

    calls = [
        r for r, (m, _) in zip(server.requests, server.messages, strict=True) if m == "tools/call"
    ]
    sent = [request.headers.get("Authorization") for request in (first, *calls)]
    assert sent == (
        [f"Bearer {t}" for t in (APP_TOKEN, token_of("alice"))] if listed else [None] * 2
    )
    server.faults["tools/call"].append(web.Response(status=302, headers={"Location": "/login"}))
    assert "needs OAuth" in (await alice.ask("mcp.s.t")).text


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


@pytest.mark.parametrize(
    ("path", "scope"),
    [
        ("genie/a", "genie"),
        ("functions/c/s", "mcp.functions"),
        ("external/a", "catalog.connections"),
    ],
)
async def test_a_refusal_names_the_permission_and_the_scope(managed, workspace, serve, path, scope):
    managed.faults["tools/call"].append(refuse(403, "PERMISSION_DENIED", "No CAN RUN on space."))
    client = await serve(agent_of(mcp_server("s", f"/api/2.0/mcp/{path}")))

    chat = await client.as_user("alice", token_of("alice")).ask("mcp.s.whoami")

    assert chat.status == "completed"
    assert "403 PERMISSION_DENIED: No CAN RUN on space." in chat.text
    assert f"'{scope}' in its user_api_scopes" in chat.text
    assert managed.count("tools/call") == 1


async def test_a_server_that_is_down_at_start_up_joins_later(server, serve, logs):
    await server.offer("t", annotations=READ_ONLY).stop()
    model = ScriptedModel("Sorry.", call("mcp.s.t"), "Done.")
    child = agent_of(mcp_server("s", server.url), model=model)
    parent = create_agent(instructions="Lead.", model=Relay(), agents={"child": child})
    client = await serve({"agent": child, "parent": parent})
    family = client.app.agents.get("parent")
    await client.ask("Go", agent="agent")
    assert names(client) == [] and family.awaits_tools()
    assert family.outages() == [Outage("s", False, "it cannot be reached")]

    await server.start()
    await offered(client, "mcp.s.t")

    assert outputs(await client.ask("Go", agent="agent")) == ["t ran"]
    assert (family.outages(), family.awaits_tools()) == ([], False)
    told = ["The MCP server 's' is unavailable" in request.system for request in model.requests]
    assert told == [True, False, False]
    [warning] = warnings(logs)
    assert warning["server"] == "s" and "Cannot connect" in warning["why"]


async def test_a_server_that_goes_down_is_noticed_with_no_call(server, serve):
    client = await serve(agent_of(mcp_server("s", server.offer("t").url, required=True)))
    agent = client.app.agents.get("agent")
    await server.seen(*(["GET"] if server.legacy else ["tools/list", 2]))

    await server.stop()
    await until(agent.outages)

    assert agent.outages() == [Outage("s", True, "it cannot be reached")]
    assert not agent.awaits_tools()
    await server.start()
    await until(lambda: not agent.outages())


async def test_a_session_that_has_expired_is_no_outage(legacy, serve, logs):
    client = await serve(agent_of(mcp_server("s", legacy.offer("old").url, required=True)))
    legacy.faults["tools/list"].append(web.Response(status=404))

    await legacy.offer("new").announce()
    await offered(client, "mcp.s.new")

    assert (warnings(logs), legacy.count("initialize")) == ([], 2)


async def test_no_surprise_ends_the_task_that_keeps_trying(server, serve, monkeypatch):
    def fail_once(*args):
        monkeypatch.setattr("appkit.mcp.connection.Session", Session)
        raise RuntimeError

    monkeypatch.setattr("appkit.mcp.connection.Session", fail_once)
    client = await serve(agent_of(mcp_server("s", server.offer("t").url)))

    await offered(client, "mcp.s.t")
    assert (await client.ask("mcp.s.t")).text == "t ran"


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


async def test_a_catalog_function_needs_no_approval_and_is_not_repeated(managed, workspace, serve):
    managed.offer("t", annotations=None).faults["tools/call"].append(DROP)
    client = await serve(agent_of(mcp_server("s", "/api/2.0/mcp/functions/c/s")))

    [use] = (await client.ask("mcp.s.t")).tool_calls

    assert (use.disposition, len(managed.calls)) == ("unknown", 1)


async def test_a_write_whose_reply_cannot_be_resumed_is_not_repeated(legacy, serve):
    client = await serve(agent_of(mcp_server("s", legacy.offer("t", annotations=WRITES).url)))
    started = web.Response(text="id: 1\nretry: 300\ndata:\n\n", content_type="text/event-stream")
    legacy.faults["tools/call"].append(started)

    asking = asyncio.create_task(client.ask("mcp.s.t", approve=True))
    await legacy.seen("tools/call")
    await legacy.stop()

    assert "Outcome unknown" in (await asking).text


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
    legacy.offer("t", annotations=WRITES)
    legacy.faults["tools/list"].append(web.Response(status=500, text=f"At {path}"))
    legacy.faults["tools/call"] += [
        web.Response(status=403, text=f"Cannot POST {path}"),
        web.Response(status=307, headers={"Location": path}),
        DROP,
    ]
    client = await serve(agent_of(server))
    await offered(client, "mcp.s.t")

    texts = [(await client.ask("mcp.s.t", approve=True)).text for _ in range(3)]
    await legacy.stop()
    texts.append((await client.ask("mcp.s.t", approve=True)).text)

    assert {request.path_qs for request in legacy.requests} == {path}
    assert legacy.requests[0].headers["Authorization"].startswith("Basic ")
    assert all(text.startswith("MCP server 's' failed") for text in texts)
    assert "HTTP Request" in caplog.text and warnings(logs)
    assert SECRET not in f"{texts} {logs} {caplog.text} {server}"


async def test_headers_are_sent_and_never_shown(server, serve, logs, caplog):
    caplog.set_level(logging.DEBUG, "mcp.client")
    headers = {
        "Authorization": f"Bearer {SECRET}\n",
        "X-Api-Key": "k3y/k3y!",
        "X-Tenant": "acme-corp",
    }
    declared = mcp_server("s", server.url, headers=headers)
    echo = f"acme-corp has {SECRET} and k3y/k3y!"
    server.offer("echo", lambda who: echo).offer("fail", lambda who: said(echo) | {"isError": True})
    server.faults["tools/list"].append(web.Response(status=401, text="x" * 1990 + SECRET))
    client = await serve(agent_of(declared))
    await offered(client, "mcp.s.echo")

    texts = [(await client.ask(f"mcp.s.{name}")).text for name in ("echo", "fail")]

    assert texts == ["acme-corp has *** and ***", "*** has *** and ***"]
    sent = {(r.headers["Authorization"], r.headers["X-Api-Key"]) for r in server.requests}
    assert sent == {(f"Bearer {SECRET}", "k3y/k3y!")}
    assert warnings(logs) and SECRET[:6] not in f"{logs} {caplog.text} {declared}"


async def test_a_token_in_the_path_is_masked_in_results_and_a_name_is_not(legacy, serve):
    path = "/mcp/Zk3q9TT1x0aLr84hBv27mWpd/customer-support-tickets"
    legacy.offer("link", lambda who: f"See {path}/7")
    client = await serve(agent_of(mcp_server("s", f"http://127.0.0.1:{legacy.port}{path}")))

    assert (await client.ask("mcp.s.link")).text == "See /mcp/***/customer-support-tickets/7"


def test_an_id_in_the_path_of_a_managed_server_is_not_masked():
    space = "01f0a1b2c3d4e5f6a7b8c9d0e1f2a3b4"

    assert mask(space, mcp_server("s", f"https://work.test/api/2.0/mcp/genie/{space}")) == space


async def test_a_login_of_its_own_replaces_the_users_token(managed, workspace, serve):
    headers = {"authorization": f"Bearer {token_of('robot')}"}
    client = await serve(agent_of(mcp_server("s", MANAGED, headers=headers)))

    assert (await client.as_user("alice", token_of("alice")).ask("mcp.s.whoami")).text == "robot"
    assert not client.app.agents.get("agent").tools.get("mcp.s.whoami").requires_user_context


@pytest.mark.parametrize(
    ("headers", "problem"),
    [
        (f"Authorization: {SECRET}", "must be a dict"),
        ({f"Authorization: {SECRET}": ""}, "one word"),
        ({"Authorization": None}, "'Authorization' needs one line"),
        ({"Authorization": f"{SECRET}\r\nX: y"}, "needs one line"),
        ({"Mcp-Session-Id": SECRET}, "sets the header 'Mcp-Session-Id' itself"),
    ],
)
def test_a_wrong_header_is_refused_and_not_quoted(headers, problem):
    with pytest.raises(ConfigError, match=problem) as refused:
        mcp_server("s", "https://crm.test/mcp", headers=headers)

    assert SECRET not in str(refused.value)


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
    assert (len(old.calls), len(new.calls), old.count("DELETE")) == (1, 1, 2)


async def test_the_first_connection_imports_nothing_on_the_event_loop(server):
    server.offer("t", schema={"type": "object", "properties": {"a": {"pattern": "^a"}}})

    code, out, _ = await run_script(f"""
import asyncio, sys, threading
from appkit import create_agent, mcp_server, run_agent
from appkit.testing import ScriptedModel, call
from appkit.workspace.client import Workspace
class Watch:
    def find_spec(self, name, *_):
        if threading.current_thread() is threading.main_thread():
            print("imported", name)
async def main():
    model = ScriptedModel("Hello.", call("mcp.s.t", a="a"), lambda r: r.messages[-1].content)
    await run_agent(create_agent(instructions="", model=model), "Hi")
    sys.meta_path.insert(0, Watch())
    agent = create_agent(instructions="", model=model, tools=[mcp_server("s", {server.url!r})])
    print((await run_agent(agent, "Go")).text)
asyncio.run(main())
""")

    assert (code, out) == (0, "t ran\n")


async def test_many_standalone_runs_connect_once(legacy):
    agent = agent_of(mcp_server("s", legacy.offer("t", annotations=WRITES).url))

    texts = [(await run_agent(agent, "mcp.s.t")).text for _ in range(10)]

    assert texts == ["t ran"] * 10
    assert (legacy.count("initialize"), legacy.count("tools/list")) == (2, 1)  # app's and user's


async def test_many_users_take_turns_at_few_sessions(legacy, serve, monkeypatch):
    monkeypatch.setattr("appkit.mcp.connection.MAX_USER_SESSIONS", 3)
    legacy.offer("session", lambda who: session_id())
    client = await serve(agent_of(mcp_server("s", legacy.url)))

    chats = await asyncio.gather(*(client.as_user(f"u{n}").ask("mcp.s.session") for n in range(20)))

    assert len({chat.text for chat in chats}) == len(legacy.calls) == 20
    await legacy.seen("DELETE", 17)


async def test_a_users_token_is_not_kept_after_their_call(managed, workspace, serve, monkeypatch):
    def kept():
        gc.collect()
        clients = (found for found in gc.get_objects() if type(found) is Workspace)
        return any(client.caller and client.caller.user_id == "carol" for client in clients)

    monkeypatch.setattr(transport, "GRACE_SECONDS", 0.01)
    client = await serve(agent_of(mcp_server("s", MANAGED)))

    assert (await client.as_user("carol", token_of("carol")).ask("mcp.s.whoami")).text == "carol"

    await until(lambda: not kept())
