"""Agents as MCP tools, through the `mcp` package's client."""

import base64
import json
from dataclasses import dataclass

import pytest
from mcp import Client, MCPError

from appkit import Finish, ToolContext, create_agent, mcp_server, tool
from appkit.testing import ScriptedModel, call
from tests.support.protocols import png, search

STATELESS = "2026-07-28"
META = {
    "io.modelcontextprotocol/protocolVersion": STATELESS,
    "io.modelcontextprotocol/clientCapabilities": {},
}


@dataclass
class City:
    name: str


@tool(effect="read")
async def draw(side: int, ctx: ToolContext) -> str:
    ctx.attach("chart.png", png(side))
    return "Drawn."


@pytest.fixture
async def app(serve, model):
    agents = {
        "help": create_agent(instructions="Secret.", description="Helps.", tools=[search, draw]),
        "city": create_agent(instructions="", output=City),
        "cities": create_agent(instructions="", output=list[City]),
        "closed": create_agent(instructions="", allow=["root"]),
    }
    return await serve(agents, model=model)


@pytest.fixture(params=["legacy", "auto"])
def connect(request, app):
    return lambda: Client(f"{app.url}/mcp", mode=request.param)


async def test_the_callers_agents_are_listed(connect, request):
    async with connect() as client:
        tools = {entry.name: entry for entry in (await client.list_tools()).tools}
        is_stateless = client.protocol_version == STATELESS
        with pytest.raises(MCPError, match=r"Unknown tool: closed\. Available: cities, city, help"):
            await client.call_tool("closed", {"input": "Go"})

    assert is_stateless == ("auto" in request.node.name)
    assert sorted(tools) == ["cities", "city", "help"]
    assert (tools["help"].description, tools["help"].output_schema) == ("Helps.", None)
    assert tools["city"].output_schema["required"] == ["name"]


async def test_a_call_with_progress_sources_and_files(connect, app, model, http):
    model.replies += [call("search"), call("draw", side=4), call("draw", side=500)], "See [1]."
    steps = []

    async def note(progress, total, message):
        steps.append((progress, message))

    async with connect() as client:
        result = await client.call_tool("help", {"input": "Go"}, progress_callback=note)

    text, sources, *files = result.content
    assert (text.text, sources.text) == ("See [1].", "[1] Returns https://example.com/returns")
    assert steps == [*enumerate(["Calling search", "Calling draw", "Calling draw", "Answering"], 1)]
    assert [base64.b64decode(f.data) for f in files if f.type == "image"] == [png(4)]
    linked = {await (await http.get(f.uri)).read() for f in files if f.type == "resource_link"}
    assert linked == {b"n\n2\n", png(500)}
    assert (await app.request("GET", "threads"))["threads"] == []


async def test_typed_output_fits_the_listed_schema(connect, model):
    oslo = {"name": "Oslo"}
    model.replies += call("final_answer", **oslo), call("final_answer", value=[oslo])

    async with connect() as client:
        one, many = [await client.call_tool(name, {"input": "Go"}) for name in ("city", "cities")]

    assert (one.structured_content, json.loads(one.content[0].text)) == (oslo, oslo)
    assert many.structured_content == {"value": [oslo]}


async def test_wrong_arguments_and_half_an_answer_are_errors_for_the_model(connect, model):
    model.replies.append(["Once", Finish("length")])

    async with connect() as client:
        wrong, half = [await client.call_tool("help", a) for a in ({"task": "Go"}, {"input": "Go"})]

    assert wrong.is_error and "`input`" in wrong.content[0].text
    assert half.is_error and "max_output_tokens" in half.content[0].text


@pytest.mark.parametrize(
    ("body", "headers", "status", "code"),
    [
        ([], {}, 400, -32600),
        ({"method": "resources/list"}, {}, 200, -32601),
        ({"method": "tools/list"}, {"MCP-Protocol-Version": "2099-01-01"}, 400, -32022),
        ({"method": "tools/list"}, {"MCP-Protocol-Version": STATELESS}, 400, -32602),
        (
            {"method": "tools/call", "params": {"name": "help", "_meta": META}},
            {"MCP-Protocol-Version": STATELESS, "Mcp-Method": "tools/call", "Mcp-Name": "city"},
            400,
            -32020,
        ),
    ],
)
async def test_a_wrong_request_gets_a_json_rpc_error(app, http, body, headers, status, code):
    body = body and {"jsonrpc": "2.0", "id": 1, **body}

    reply = await http.post(app.url / "api/agents/mcp", json=body, headers=headers)

    assert (reply.status, (await reply.json())["error"]["code"]) == (status, code)


async def test_inputs_are_not_rounded(app, http):
    arguments = '{"input": "Hi", "inputs": {"euros": 12345678901234567.89}}'
    call = f'"method": "tools/call", "params": {{"name": "help", "arguments": {arguments}}}'
    body, headers = f'{{"jsonrpc": "2.0", "id": 1, {call}}}', {"Content-Type": "application/json"}

    result = (await (await http.post(app.url / "mcp", data=body, headers=headers)).json())["result"]

    assert result["isError"] and "4567.89 cannot be passed on" in result["content"][0]["text"]


async def test_a_client_that_takes_only_json(app, model, http):
    model.replies.append("Hi")
    params = {"name": "help", "arguments": {"input": "Go"}, "_meta": {"progressToken": 0}}
    body = {"jsonrpc": "2.0", "id": 0, "method": "tools/call", "params": params}
    only = {"Accept": "application/json"}

    reply = await (await http.post(app.url / "mcp", json=body, headers=only)).json()

    assert (reply["id"], reply["result"]["content"]) == (0, [{"type": "text", "text": "Hi"}])
    assert (await http.get(app.url / "mcp")).status == 405


async def test_one_app_uses_the_agent_of_another(app, serve, model):
    model.replies.append("From afar.")
    near = ScriptedModel(call("mcp.far.help", input="Go"), "Done.")
    far = mcp_server("far", f"{app.url}/mcp", effect="read")

    chat = await (await serve(create_agent(instructions="", model=near, tools=[far]))).ask("Go")

    assert [made.output for made in chat.tool_calls] == ["From afar."]
