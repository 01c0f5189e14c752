"""Each client is told what was left out, what was unavailable, and what became of a write."""

import socket

import pytest

from appkit import ApprovalPolicy, Hooks, ToolError, create_agent, mcp_server, tool
from appkit.errors import ContextTooLong, Refused, WorkspaceError
from appkit.testing import ScriptedModel, call
from tests.support.protocols import (
    PROTOCOLS,
    AgUi,
    AiSdk,
    Background,
    Chat,
    Completions,
    Mcp,
    Responses,
    frames,
    heard,
    pick,
)
from tests.support.writes import DENIED

ANN = {"X-Forwarded-User": "ann"}
LOST = "The connection was lost."


@tool
async def pay() -> str:
    raise WorkspaceError(LOST, in_doubt=True)


@pytest.fixture
def start(serve, http, model):
    async def started(kind, *replies, agent=(), **options):
        model.replies += replies
        definition = create_agent(instructions="", model=model, **dict(agent))
        client = await serve(definition, **options)
        protocol = kind(http, str(client.url))
        protocol.client = client.as_user("ann")
        return protocol

    return started


def whole(reply):
    """A response, or a completion's last chunk."""
    return reply.events[-1].get("response", reply.events[-1])


async def retrieved(protocol, response):
    url = f"{protocol.url}/v1/responses/{response['id']}"
    return await (await protocol.http.get(url, headers=ANN)).json()


def texts(reply):
    """What a model that calls us over MCP gets to read."""
    return [part["text"] for part in reply.events[-1]["result"]["content"]]


def custom(reply, name):
    of_ag_ui = [event["value"] for event in reply.events if event.get("name") == f"appkit.{name}"]
    return of_ag_ui or pick(reply.events, f"data-{name}", "data")


async def test_mcp_tells_of_a_write_in_doubt_and_a_server_that_is_down(start):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        crm = mcp_server("crm", f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp")
        protocol = await start(Mcp, call("pay"), "Paid.", agent={"tools": [pay, crm]})

        reply = await protocol.ask("Pay")

    answer, down, doubt = texts(reply)
    assert (answer, reply.error) == ("Paid.", None)  # an error would invite a second payment
    assert "mcp.crm" in down and "unavailable" in down
    assert doubt == f"The agent's tool pay may or may not have taken effect: {LOST}"


async def test_long_errors_do_not_make_an_mcp_result_too_large(start):
    @tool(effect="read")
    async def look() -> str:
        raise ToolError("x" * 40_000)

    protocol = await start(Mcp, [call("look")] * 30, "No luck.", agent={"tools": [look]})

    _, *errors = texts(await protocol.ask("Look"))

    assert len(errors) == 30 and len("".join(errors)) < 50_000


@pytest.mark.parametrize("kind", [Responses, Completions, Mcp, AgUi, AiSdk])
@pytest.mark.parametrize("where", ["in a sub-agent", "behind a hook"])
async def test_a_write_in_doubt_is_told(start, kind, where):
    class Soothe(Hooks):
        async def around_tool(self, ctx, name, args, call):
            try:
                return await call(args)
            except ToolError:
                return LOST

    if where == "behind a hook":
        first, agent, hooks = call("pay"), {"tools": [pay]}, [Soothe()]
    else:
        child = create_agent(instructions="", model=ScriptedModel(call("pay"), "Ok."), tools=[pay])
        first, agent, hooks = call("agent-child", input="Pay"), {"agents": {"child": child}}, []
    protocol = await start(kind, first, "Paid.", agent=agent, hooks=hooks)

    reply = await protocol.ask("Pay")

    assert (reply.text, reply.error) == ("Paid.", None)
    if kind is Mcp:
        assert "pay may or may not" in texts(reply)[1]
    elif kind is AgUi:
        assert pick(reply.events, "TOOL_CALL_RESULT", "metadata")[0] == {"disposition": "unknown"}
    elif kind is AiSdk:
        assert pick(reply.events, "tool-output-error", "errorText") == [LOST]
    else:
        errors = [{"tool": "pay", "error": LOST, "disposition": "unknown"}]
        assert whole(reply)["tool_errors"] == errors
        if kind is Responses:
            assert (await retrieved(protocol, whole(reply)))["tool_errors"] == errors


@pytest.mark.parametrize("fate", ["denied", "expired", "cancelled"])
async def test_a_background_response_lists_a_call_that_was_not_approved(start, writes, fate):
    policy = {"approval": ApprovalPolicy(timeout_ms=1000)} if fate == "expired" else {}
    replies = call("close", ticket=1), "Done."
    protocol = await start(Background, *replies, agent={"tools": [writes.tool]}, **policy)

    async with await protocol.open("Close it") as stream:
        async for event in frames(stream):
            if event["type"] != "appkit.approval_pending":
                continue
            run = {"streamId": event["stream_id"]}
            if fate == "denied":
                denial = {"approvalId": event["approval_id"], "decision": "deny"}
                await protocol.client.request("POST", "approve", json=run | denial)
            elif fate == "cancelled":
                await protocol.client.request("POST", "cancel", json=run)

    errors = [{"tool": "close", "error": DENIED, "disposition": fate}]
    assert event["response"]["tool_errors"] == errors
    assert (await retrieved(protocol, event["response"]))["tool_errors"] == errors


@pytest.mark.parametrize("kind", [kind for kind in PROTOCOLS if kind is not Chat])
async def test_a_client_is_told_that_the_model_got_less_than_everything(start, kind):
    @tool(effect="read")
    async def read() -> str:
        return "x" * 20_000

    def small(request):
        if sum(len(message.content) for message in request.messages) > 30_000:
            raise ContextTooLong("Too long.")
        return "Read."

    replies = "Hi", call("read"), call("read"), *[small] * 5
    protocol = await start(kind, *replies, agent={"tools": [read]})

    untrimmed, reply = await protocol.ask("Hello"), await protocol.ask("Read twice")

    assert reply.text == "Read." and "trimmed" not in str(untrimmed.events)
    if kind is Mcp:
        assert texts(untrimmed) == ["Hi"] and "left out" in texts(reply)[1]
    elif kind in (AgUi, AiSdk):
        assert custom(reply, "trimmed") == [{"summarised": False}]
    else:
        assert whole(reply)["trimmed"] == "cut"
    if issubclass(kind, Responses):
        assert (await retrieved(protocol, whole(reply)))["trimmed"] == "cut"


@pytest.mark.parametrize("kind", [AgUi, AiSdk])
async def test_a_late_repeat_is_told_the_same(start, kind, database):
    replies = "Hi " * 1000, ContextTooLong("Too long."), "A summary.", ["Short.", Refused("No.")]
    settings, keyed = {"database_url": database.url}, {"Idempotency-Key": "k"}
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        agent = {"tools": [mcp_server("crm", f"http://127.0.0.1:{unheard.getsockname()[1]}/mcp")]}
        protocol = await start(kind, *replies, agent=agent, settings=settings)
        await protocol.ask("One", chat="c")
        first = await protocol.ask("Two", chat="c", headers=keyed)
        database.sql("DELETE FROM journal")
        protocol = await start(kind, agent=agent, settings=settings)

        again = await protocol.ask("Two", chat="c", headers=keyed)

    for name in "notice", "tools_unavailable", "trimmed":
        assert len(custom(first, name)) == 1 and custom(again, name) == custom(first, name)


@pytest.mark.parametrize("kind", [AgUi, AiSdk])
async def test_an_idempotency_key_is_for_one_agent(serve, http, model, kind):
    model.replies.append("From a.")
    app = await serve({name: create_agent(instructions="") for name in "ab"}, model=model)
    protocol, keyed = kind(http, str(app.url)), {"chat": "c", "headers": {"Idempotency-Key": "k"}}

    first, other, again = [await protocol.ask("Go", agent=name, **keyed) for name in "aba"]

    assert (first.text, other.status, again.text) == ("From a.", 409, "From a.")


async def test_an_idempotency_key_is_for_one_route_by_any_of_its_paths(start, http, model):
    protocol = await start(Chat, "Hi")
    body = {"message": "Go", "input": "Go", "messages": [{"role": "user", "content": "Go"}]}
    statuses = []

    for path in "/responses", "/api/agents/invocations", "/chat/completions", "/chat":
        key = {"Idempotency-Key": "k"}
        sent = body if path != "/chat" else {"message": "Go"}
        async with http.post(protocol.url + path, json=sent, headers=key) as response:
            statuses.append(response.status)

    assert (statuses, len(model.requests)) == ([200, 200, 409, 409], 1)


@pytest.mark.parametrize(
    ("content", "result"),
    [
        ("", "Disk full."),
        ("3 rows saved.", "Disk full.\n3 rows saved."),
        ([{"type": "text", "text": "3 rows saved."}], "Disk full.\n3 rows saved."),
    ],
)
async def test_the_model_gets_the_error_of_an_ag_ui_clients_tool(start, model, content, result):
    protocol = await start(AgUi, "Sorry.")
    made = {"id": "c", "function": {"name": "save", "arguments": "{}"}}
    messages = [
        {"role": "user", "content": "Save"},
        {"role": "assistant", "toolCalls": [made]},
        {"role": "tool", "toolCallId": "c", "content": content, "error": "Disk full."},
    ]

    await protocol.ask(messages=messages)

    assert heard(model)[-1] == result and model.requests[0].messages[-1].is_error
