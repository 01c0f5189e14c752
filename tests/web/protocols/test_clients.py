"""Other people's clients, as published, against our server (`make test-clients`)."""

import asyncio
import json
import os

import pytest
from aiohttp import web
from pydantic import BaseModel

from appkit import Finish, ModelError, ToolContext, Usage, create_agent, tool
from appkit.core.events import Thinking
from appkit.errors import ContextTooLong
from appkit.testing import ScriptedModel, call
from appkit.web import sse
from tests.standin.mlflow import CLASSIC, Mlflow
from tests.support.machine import CLIENTS, need
from tests.support.protocols import heard, search
from tests.support.restarts import shut_down
from tests.web.protocols.test_told import LOST, pay

pytestmark = pytest.mark.clients

# None of them may report to its maker.
QUIET = {
    "LANGSMITH_TRACING": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "1",
}
OSLO = {"name": "Oslo", "people": None}


@tool(effect="read")
async def look(ctx: ToolContext) -> str:
    return ctx.inputs.get("region", "Rain")


async def run(program, script, client, scenario, **env):
    env = {"PATH": os.environ["PATH"], "HOME": os.getcwd(), **QUIET, **env}  # noqa: PTH109
    process = await asyncio.create_subprocess_exec(
        program,
        CLIENTS / script,
        str(client.url),
        scenario,
        stdout=asyncio.subprocess.PIPE,
        env=env,
    )
    try:
        out, _ = await asyncio.wait_for(process.communicate(), 100)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 0
    return json.loads(out)


def python(*args, **env):
    return run(need("python", CLIENTS / ".venv/bin"), "drive.py", *args, **env)


def node(*args):
    return run(need("node"), "drive.js", *args)


@pytest.fixture(autouse=True)
def heartbeats(monkeypatch):
    """So that each client meets them in a short run too."""
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.001)


@pytest.fixture
def start(serve, model, tmp_path):
    def started(*replies, tools=(look, search), **options):
        model.replies += replies
        agent = create_agent(instructions="", model=model, tools=tools, **options)
        return serve(agent, settings={"database_url": f"sqlite:///{tmp_path}/threads.db"})

    return started


async def thread_count(client):
    return len((await client.request("GET", "threads"))["threads"])


async def test_langchain(start, model):
    streamed = ["It ", "rains.", Finish(usage=Usage(7, 2))]
    replies = streamed, call("look"), call("show", n=1), "Shown.", call("final_answer", **OSLO)

    seen = await python(await start(*replies * 2), "langchain")

    assert seen == dict.fromkeys(["completions", "responses"], ["It rains.", 9, "Shown.", OSLO])  # noqa: RUF024
    assert heard(model, 3) == heard(model, 8) == ["Two", "", "Rain", "", "shown 1"]


async def test_the_agents_sdk(start, model):
    replies = call("look"), call("show", n=1), "Shown.", call("final_answer", **OSLO)

    seen = await python(await start(*replies * 2), "agents_sdk")

    assert seen == [["Shown.", OSLO]] * 2
    assert heard(model, 2) == heard(model, 6) == ["One", "", "Rain", "", "shown 1"]
    assert heard(model, 3) == heard(model, 7) == ["One", "", "Rain", "", "shown 1", "Shown.", "Two"]
    assert all("In French." in request.system for request in model.requests)


class Apps:
    url = None

    def routes(self):
        async def get(request):
            return web.json_response({"name": "agent-shop", "url": self.url})

        return [web.get("/api/2.0/apps/agent-shop", get)]


class TestDatabricks:
    @pytest.fixture
    def services(self):
        return [Apps(), Mlflow()]

    async def test_its_client(self, workspace, services, start, model, logs, monkeypatch):
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", CLASSIC)
        client = await start(call("look"), "North.", ["Still ", "north."])
        services[0].url = str(client.url)
        while not any(entry["event"] == "tracing to MLflow" for entry in logs):
            await asyncio.sleep(0.01)

        first, second, *trace_ids = await python(client, "databricks", STANDIN_URL=workspace.url)

        assert (first, second, len({*trace_ids})) == ("North.", "Still north.", 2)
        assert heard(model) == ["One", "", "north", "North.", "Two"]
        for trace_id in trace_ids:
            assert await services[1].whole(trace_id)


async def test_the_ai_sdks_openai_provider(start, model):
    replies = call("look"), ["See.", call("show", n=1)], "Shown.", call("final_answer", name="Oslo")

    seen = await node(await start(*replies), "provider")

    assert seen == ["Shown.", {"name": "Oslo"}, True]
    assert heard(model, 2) == ["One", "", "Rain", "See.", "shown 1"]
    assert heard(model) == ["One", "", "Rain", "See.", "shown 1", "Shown.", "Two"]


async def test_the_ai_sdks_openai_provider_does_not_repeat_a_run_that_failed(start, model):
    client = await start(*[call("look"), ModelError("Overloaded.")] * 4)

    assert await node(client, "provider fails") == ["Overloaded."] * 4
    assert len(model.requests) == 8


@pytest.mark.parametrize(("sdk", "version"), [("mcp 1", "2025-11-25"), ("mcp 2", "2026-07-28")])
async def test_the_typescript_mcp_clients(start, sdk, version):
    class City(BaseModel):
        name: str
        people: int | None = None

    replies = call("look"), call("final_answer", **OSLO)

    seen = await node(await start(*replies, output=City, description="Finds cities."), sdk)

    assert seen == [[["agent", "Finds cities."]], ["Calling look", "Answering"], OSLO, version]


async def test_ag_ui(start, model):
    first = [Thinking("Hm"), "Looking.", call("search")], ["See ", "[1]."]
    client = await start(*first, "Yes.", ["Half", ModelError("Overloaded.")])

    seen = await node(client, "ag-ui")

    assert [outcome["type"] for outcome in seen["outcomes"]] == ["success", "success", "RUN_ERROR"]
    assert [m for m in seen["messages"] if m[0] != "tool"][:6] == [
        *(["user", "One"], ["reasoning", "Hm"], ["assistant", "Looking.", "search"]),
        *(["assistant", "See [1]."], ["user", "Two"], ["assistant", "Yes."]),
    ]
    assert seen["custom"]["appkit.sources"][0]["title"] == "Returns"
    assert seen["custom"]["appkit.files"]["files"][0]["name"] == "hits.csv"
    assert "Page:\nOrders" in model.requests[0].system
    assert (len(heard(model)), await thread_count(client)) == (7, 1)


async def test_ag_ui_approvals(start, model, writes):
    calls = [call("close", ticket=n) for n in (1, 2, 3)]
    client = await start(["Closing.", call("look"), *calls], "Fine.", tools=[look, writes.tool])

    seen = await node(client, "ag-ui approvals")

    assert (seen["outcomes"], writes.started) == (["interrupt"] * 3 + ["success"], [1])
    assert [m[1] for m in seen["messages"] if m[0] == "tool"][:2] == ["Rain", "closed 1"]
    assert heard(model)[4].endswith("Reason: No.") and heard(model)[-1] == "Never mind"
    assert (seen["messages"][-1], await thread_count(client)) == (["assistant", "Fine."], 1)


async def test_ag_ui_tools(start, model):
    client = await start([call("show", n=1), call("look")], "Shown.")

    assert await node(client, "ag-ui tools") == "Shown."
    assert [text for text in heard(model) if text] == ["One", "shown 1", "Rain"]
    assert await thread_count(client) == 1


@pytest.mark.parametrize("name", ["ag-ui", "useChat"])
async def test_a_long_conversation_that_nobody_edits_is_one_thread(start, model, writes, name):
    child = create_agent(instructions="", model=ScriptedModel(call("look"), "Wet."), tools=[look])
    turns = [
        ([Thinking("Hm"), "Looking.", call("search")], ["See ", Thinking("So"), "[1]."]),
        (["Closing.", call("close", ticket=1), call("look")], "OK"),
        (call("close", ticket=2), "OK"),
        (["Showing.", call("show")], call("look"), call("show"), "OK"),
        (call("agent-child", input="Go"), "好。"),
        (call("look"), ["Half", ModelError("Overloaded.")]),
        (call("look"), ["Stop me", asyncio.Event()]),
        (ModelError("Overloaded."),),
        ("",),
        (call("show"), ""),
        (["Cut", Finish(reason="length")],),
        ("OK",),
        ("Bye.",),
    ]
    replies = [reply for turn in turns for reply in turn]
    client = await start(*replies, tools=[look, search, writes.tool], agents={"child": child})

    notices = await node(client, f"{name} at length")

    model.assert_done()
    roles = [message.role for message in model.requests[-1].messages]
    assert (roles.count("user"), roles.count("tool")) == (len(turns), 11)
    assert (notices, await thread_count(client)) == ([], 1)


async def test_use_chat(start, model):
    first = [Thinking("Hm"), "Looking.", call("search")], ["See ", "[1] [2]."]

    seen = await node(await start(*first, "Yes.", "Again.", ModelError("Overloaded.")), "useChat")

    assert seen["messages"] == [
        ["file: text/csv", "text: One"],
        [
            *("reasoning: Hm", "text: Looking.", "tool-search: output-available", "file: text/csv"),
            *("text: See [1] [2].", "source-url: Returns", "source-document: Memo"),
        ],
        ["text: Two"],
        ["text: Again."],
    ]
    assert (seen["download"], seen["error"]) == ("n\n2\n", "Overloaded.")
    assert "a,b" in heard(model)[0] and heard(model)[3:] == [
        "See [1] [2].",
        "Two",
        "Again.",
        "Three",
    ]


async def test_use_chat_approvals_side_by_side_and_in_a_sub_agent(start, writes):
    inner = ScriptedModel(call("close", ticket=3), "Closed.")
    child = create_agent(instructions="", model=inner, tools=[writes.tool])
    calls = [call("close", ticket=1), call("close", ticket=2), call("agent-child", input="Go")]
    client = await start(calls, "Done.", tools=[writes.tool], agents={"child": child})

    _, answer = await node(client, "useChat approvals")

    assert writes.started == [1, 3]
    assert answer == [
        *("tool-agent-child: output-available", "tool-close: output-available"),
        *("tool-close: output-denied", "tool-close: output-available", "text: Done."),
    ]


async def test_use_chat_tools(start, model):
    client = await start([call("show", n=1), call("look")], call("show", n=2), "Shown.", "Bye.")

    _, answer, *_ = await node(client, "useChat tools")

    assert answer == [f"tool-{n}: output-available" for n in ("look", "show", "show")] + [
        "text: Shown."
    ]
    assert [t for t in heard(model) if t] == ["One", "shown 1", "Rain", "shown 2", "Shown.", "Two"]
    assert await thread_count(client) == 1


@pytest.mark.parametrize("scenario", ["ag-ui", "useChat tools"])
async def test_a_sub_agents_write_in_doubt_and_a_trimmed_history(start, scenario):
    inner = ScriptedModel(call("pay"), "x" * 20_000)
    agents = {"child": create_agent(instructions="", model=inner, tools=[pay])}
    first = call("agent-child", input="Pay"), ContextTooLong("Too long."), "Shown."
    client = await start(*first, "Bye.", "Bye.", agents=agents)

    seen = await node(client, scenario)

    if scenario == "ag-ui":
        assert ["tool", LOST] in seen["messages"] and "appkit.trimmed" in seen["custom"]
    else:
        assert "tool-pay: output-error" in seen[1] and "data-trimmed: undefined" in seen[1]
    assert await thread_count(client) == 1


async def test_use_chat_resumes_after_a_restart(start, writes):
    tools = [look, writes.tool]
    client = await start(call("look"), ["Hal", asyncio.Event()], tools=tools)
    await node(client, "useChat leaves")
    await shut_down(client)

    client = await start(["Whole.", call("close", ticket=1)], "Done.", tools=tools)
    _, answer = await node(client, "useChat resumes")

    assert answer == [
        *("tool-look: output-available", "text: Whole."),
        *("tool-close: output-available", "text: Done."),
    ]


@pytest.mark.parametrize("own_calls", [0, 2])
async def test_use_chat_gets_an_answer_once_though_its_run_has_ended(start, model, own_calls):
    steps = [["See.", call("show", n=1)]] * own_calls
    client = await start(call("look"), *steps, ["It ", "rains."])

    seen = await node(client, "useChat resumes late")

    assert seen["pages"] == [seen["first"]] * 3 and len(seen["first"]) == 2
    assert (seen["ran"], len(model.requests)) == (own_calls, own_calls + 2)
