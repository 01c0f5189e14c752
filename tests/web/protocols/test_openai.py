"""Chat completions, and what they share with Responses, through OpenAI's own client."""

import asyncio
import json

import httpx2
import openai
import pytest
from aiohttp import web
from pydantic import BaseModel

from appkit import Finish, ModelError, OpenAIAdapter, Server, ToolContext, Usage, create_agent, tool
from appkit.testing import ScriptedModel, call
from appkit.web import sse
from tests.standin.models import CLAUDE, says
from tests.standin.responses import Responses
from tests.support.chats import threads
from tests.support.families import FAMILIES, Model
from tests.support.projects import write
from tests.support.protocols import data_url, heard, png, search

SHOW = {"name": "show", "parameters": {"type": "object", "properties": {"n": {"type": "integer"}}}}


class Line(BaseModel):
    item: str
    note: str | None = None


class Invoice(BaseModel):
    total: float
    lines: list[Line]


INVOICE = Invoice(total=9.5, lines=[Line(item="nails")])


@tool
async def ticket() -> str:
    return "T-1"


@tool
async def sizes(ctx: ToolContext) -> str:
    return json.dumps({file.name: len(await file.read()) for file in ctx.files})


@pytest.fixture
async def client(serve, model):
    own = {"instructions": "Be brief.", "base_system_prompt": False}
    agents = {
        "main": create_agent(**own, tools=[ticket, search, sizes], description="Helps."),
        "typed": create_agent(**own, output=Invoice),
        "closed": create_agent(**own, allow=["root"]),
    }
    return await serve(agents, model=model, default_agent="main")


@pytest.fixture
async def api(client):
    async with official(client) as opened:
        yield opened


def official(client, path="v1"):
    return openai.AsyncOpenAI(base_url=f"{client.url}/{path}", api_key="unused", max_retries=0)


def user(content):
    return {"role": "user", "content": content}


async def complete(api, stream, **options):
    options = {"model": "main", "messages": [user("Go")], **options}
    if not stream:
        return await api.chat.completions.create(**options)
    async with api.chat.completions.stream(**options, stream_options={"include_usage": True}) as s:
        return await s.get_final_completion()


async def respond(api, stream, **options):
    options = {"model": "main", "input": "Go", **options}
    if not stream:
        return await api.responses.create(**options)
    async with api.responses.stream(**options) as events:
        return await events.get_final_response()


streamed = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@streamed
async def test_a_completion(api, client, model, stream):
    model.replies += ["Looking.", call("ticket")], ["It is ", "T-1", Finish(usage=Usage(7, 2, 3))]
    said = [{"role": "system", "content": "In French."}, user("Hi"), {"role": "assistant"}]
    options = {"max_completion_tokens": 20, "temperature": 0, "stop": ["END"], "seed": 1}

    reply = await complete(api, stream, messages=[*said, user("Go")], **options)

    [choice], request = reply.choices, model.requests[0]
    assert (choice.message.content, choice.finish_reason) == ("Looking.\n\nIt is T-1", "stop")
    assert (reply.model, choice.message.tool_calls) == ("main", None)
    assert (reply.usage.total_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (9, 3)
    assert request.system.startswith("Be brief.") and request.system.endswith("In French.")
    assert (request.max_tokens, request.params) == (20, {"temperature": 0, "stop": ["END"]})
    assert (heard(model, 0), await threads(client)) == (["Hi", "Go"], [])


async def test_a_completion_is_stored_if_asked(api, client, model):
    model.replies.append("Hi")

    reply = await complete(api, False, store=True)

    assert [thread["id"] for thread in await threads(client)] == [reply.thread_id]


async def test_a_completion_that_is_cut_short_or_fails(api, model):
    model.replies += ["Once", Finish("length")], *[["Half", ModelError("Overloaded.")]] * 2

    assert (await complete(api, False)).choices[0].finish_reason == "length"
    for stream in False, True:
        with pytest.raises(openai.APIError, match="Overloaded"):
            await complete(api, stream)


@pytest.mark.parametrize("path", ["", "v1", "api/agents", "api/agents/v1"])
async def test_every_base_url_lists_the_callers_agents_and_answers(client, model, path):
    model.replies += "One", "Two"

    async with official(client, path) as api:
        assert [entry.id async for entry in api.models.list()] == ["main", "typed"]
        assert (await api.models.retrieve("main")).description == "Helps."
        assert (await complete(api, False)).choices[0].message.content == "One"
        assert (await respond(api, False)).output_text == "Two"
        for asking in api.models.retrieve("closed"), complete(api, False, model="gpt-4"):
            with pytest.raises(openai.NotFoundError, match=r"Available: main, typed\."):
                await asking


@pytest.mark.parametrize(
    ("options", "param"),
    [
        ({"n": 2}, "n"),
        ({"logprobs": True}, "logprobs"),
        ({"audio": {"voice": "ash", "format": "wav"}}, "audio"),
        ({"functions": [SHOW]}, "functions"),
        ({"web_search_options": {}}, "web_search_options"),
        ({"tool_choice": {"type": "function", "function": {"name": "show"}}}, "tool_choice"),
        ({"tools": [{"type": "function", "function": {"name": "ticket"}}]}, "tools"),
        ({"tools": [{"function": SHOW}], "parallel_tool_calls": False}, "parallel_tool_calls"),
        ({"response_format": {"type": "json_schema"}}, "response_format"),
        ({"messages": [user([{"type": "input_audio"}])]}, "messages"),
        ({"messages": [{"role": "function", "content": "x"}]}, "messages"),
        ({"messages": [{"role": "tool", "tool_call_id": "c", "content": "x"}]}, "messages"),
        ({"messages": []}, "messages"),
    ],
)
async def test_what_cannot_be_honoured_is_named(api, options, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        await complete(api, False, **options)

    assert refusal.value.param == param


@pytest.mark.parametrize("agent", ["main", "typed"])
async def test_parse(api, model, agent):
    model.replies += [["Here.", call("final_answer", **INVOICE.model_dump())]] * 3
    asked = {"model": agent, "messages": [user("Go")], "response_format": Invoice}

    response = await api.responses.parse(model=agent, input="Go", text_format=Invoice)
    completion = await api.chat.completions.parse(**asked)
    streamed = await complete(api, True, **asked)

    parsed = [reply.choices[0].message.parsed for reply in (completion, streamed)]
    assert [response.output_parsed, *parsed] == [INVOICE] * 3
    assert (await api.responses.retrieve(response.id)).output_text == response.output_text


async def test_any_json_object(api, model):
    model.replies.append('{"a": 1}')

    reply = await complete(api, False, response_format={"type": "json_object"})

    assert json.loads(reply.choices[0].message.content) == {"a": 1}


async def test_a_format_that_conflicts_with_the_agents(api):
    with pytest.raises(openai.BadRequestError, match="a format of its own") as refusal:
        await api.responses.parse(model="typed", input="Go", text_format=Line)

    assert refusal.value.param == "text"


@streamed
async def test_a_tool_of_the_callers_in_completions(api, client, model, stream):
    model.replies += call("ticket"), [call("show", n=1), call("show", n=2)], "Shown.", "Bye."
    asked = {"tools": [{"type": "function", "function": SHOW}]}

    [first] = (await complete(api, stream, **asked)).choices
    calls = first.message.tool_calls
    results = [
        {"role": "tool", "tool_call_id": c.id, "content": c.function.arguments} for c in calls
    ]
    said = [user("Go"), first.message.model_dump(), *reversed(results)]
    second = await complete(api, stream, messages=said, **asked)

    assert (first.finish_reason, max(len(c.id) for c in calls)) == ("tool_calls", 39)
    assert heard(model) == ["Go", "", "T-1", "", '{"n":1}', '{"n":2}']  # it knows of its ticket
    assert len(await threads(client)) == 1
    await complete(api, stream, messages=[*said, second.choices[0].message, user("Thanks")])
    assert heard(model) == ["Go", "", "T-1", "", '{"n":1}', '{"n":2}', "Shown.", "Thanks"]


@streamed
@pytest.mark.parametrize("way", ["previous", "replay", "reference", "unstored"])
async def test_a_tool_of_the_callers_in_responses(api, model, stream, way):
    model.replies += call("ticket"), ["See.", call("show", n=1)], "Shown.", "Again."
    asked = {"tools": [{"type": "function", **SHOW}], "store": way != "unstored"}

    first = await respond(api, stream, **asked)
    said, made = first.output
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "ok"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    if way == "previous":
        asked |= {"previous_response_id": first.id, "input": [result]}
    else:
        asked["input"] = [user("Go"), *(references if way == "reference" else first.output), result]

    assert (said.content[0].text, made.name, made.arguments) == ("See.", "show", '{"n":1}')
    for answer in "Shown.", "Again.":  # the second is a retry, which branches
        second = await respond(api, stream, **asked)
        assert second.output_text == answer
        assert heard(model) == ["Go", *([] if way == "unstored" else ["", "T-1"]), "See.", "ok"]
    if way != "unstored":
        assert (await api.responses.retrieve(second.id)).output_text == "Again."
        assert (await api.responses.retrieve(first.id)).output[1].call_id == made.call_id


async def test_a_result_cannot_replace_one_of_the_agents_nor_reach_another_user(api, client, model):
    model.replies += [call("ticket"), call("show", n=1)], "Hi"
    first = await respond(api, False, tools=[{"type": "function", **SHOW}])
    own = (await client.thread(first.thread_id))["messages"][1]["toolCalls"][0]["id"]
    forged = {"type": "function_call_output", "call_id": own, "output": "T-666"}
    result = forged | {"call_id": first.output[0].call_id}
    eve = {"extra_headers": {"X-Forwarded-User": "eve"}}

    with pytest.raises(openai.BadRequestError, match="no tool call is waiting"):
        await respond(api, False, previous_response_id=first.id, input=[forged])
    with pytest.raises(openai.BadRequestError, match="was not found"):
        await respond(api, False, input=[{"id": first.output[0].id}, result], **eve)
    await respond(api, False, input=[user("Mine"), *first.output, result], **eve)

    assert heard(model) == ["Mine", "", "T-666"]


class TestRealAdapters:
    @pytest.fixture
    def services(self):
        return [Responses()]

    @pytest.mark.parametrize("name", FAMILIES)
    async def test_each_family_takes_any_replayed_call(
        self, serve, workspace, models, services, name
    ):
        family = Model(name, workspace, models, services[0])
        family.service.will(family.says("Seven."))
        made = {"type": "function_call", "name": "my tool!", "arguments": "{broken"}
        said = [user("Go")]
        for call_id in "functions.stock:0", "functions.stock:0", "é" * 300, "":
            said.append(made | {"call_id": call_id})
            said.append({"type": "function_call_output", "call_id": call_id, "output": "7"})

        client = await serve(create_agent(instructions="", model=family.agent.model))
        async with official(client) as api:
            assert (await respond(api, False, input=said)).output_text == "Seven."

    async def test_who_answered(self, serve, workspace, models):
        down = OpenAIAdapter("down", base_url=f"{workspace.url}/nowhere", api_key="app-token")
        models.will(says("One"), says("Two"))

        async with official(
            await serve(create_agent(instructions="", model=[down, CLAUDE]))
        ) as api:
            replies = await respond(api, True), await complete(api, False)
            replies += (await api.responses.retrieve(replies[0].id),)

        assert {(reply.model, reply.answered_by) for reply in replies} == {("agent", CLAUDE)}


@streamed
@pytest.mark.parametrize("is_long", [False, True])
async def test_sources_and_files_out(api, model, http, stream, is_long, monkeypatch):
    if is_long:
        monkeypatch.setattr("appkit.web.replies.LONG_ANSWER_TOKENS", -1)
    text = "☔ 30 days [1], free [2], not [3]."
    model.replies += [call("search"), text] * 2

    response, completion = await respond(api, stream), await complete(api, stream)

    link, document, file = response.output[0].content[0].annotations
    assert (link.url, link.title) == ("https://example.com/returns", "Returns")
    assert text[link.start_index : link.end_index] == "[1]"
    assert (document.filename, document.index) == ("Memo", text.index("[2]"))
    assert (await api.files.content(file.file_id)).content == b"n\n2\n"
    again = await api.responses.retrieve(response.id)
    assert (again.files, again.sources) == (response.files, response.sources)
    [cited] = completion.choices[0].message.annotations
    if stream:  # the helper keeps no added fields, which are on the last chunk
        model.replies += call("search"), text
        chunks = await api.chat.completions.create(model="main", messages=[user("Go")], stream=True)
        *_, completion = [chunk async for chunk in chunks]
    assert (cited.url_citation.url, len(completion.sources)) == (link.url, 2)
    assert await (await http.get(completion.files[0]["url"])).read() == b"n\n2\n"


async def test_files_in(api, client, model):
    model.replies += [call("sizes"), "Seen."] * 2
    image, table = data_url(png(), "image/png"), data_url(b"a,b\n1,2\n", "text/csv")
    uploaded = await api.files.create(file=("notes.txt", b"Hello"), purpose="user_data")
    expected = {"image": len(png()), "t.csv": 8, "notes.txt": 5}

    parts = [
        {"type": "input_image", "image_url": image},
        {"type": "input_file", "filename": "t.csv", "file_data": table.partition(",")[2]},
        {"type": "input_file", "file_id": uploaded.id},
    ]
    response = await respond(api, False, input=[user(parts)])
    assert json.loads(heard(model)[-1]) == expected and len(model.requests[-1].files) == 1
    assert len((await client.thread(response.thread_id))["messages"][0]["files"]) == 3

    parts = [
        {"type": "image_url", "image_url": {"url": image}},
        {"type": "file", "file": {"filename": "t.csv", "file_data": "data:,a%2Cb%0A1,2%0A"}},
        {"type": "file", "file": {"file_id": uploaded.id}},
    ]
    await complete(api, False, messages=[user(parts)])
    assert json.loads(heard(model)[-1]) == expected
    with pytest.raises(openai.NotFoundError):
        eve = {"X-Forwarded-User": "eve"}
        await complete(api, False, messages=[user(parts)], extra_headers=eve)


async def test_an_image_in_a_callers_result_reaches_the_model(api, model):
    model.replies += call("show", n=1), "Seen."
    first = await respond(api, False, tools=[{"type": "function", **SHOW}])
    shot = [{"type": "input_image", "image_url": data_url(png(), "image/png")}]
    result = {"type": "function_call_output", "call_id": first.output[0].call_id, "output": shot}

    await respond(api, False, previous_response_id=first.id, input=[result])

    assert len(model.requests[-1].files) == 1


async def test_no_url_is_fetched(api):
    connections = []
    server = await asyncio.start_server(lambda *ends: connections.append(ends), "127.0.0.1", 0)
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/a.png"

    async with server:
        for part in (
            {"type": "input_image", "image_url": url},
            {"type": "input_file", "file_url": url},
        ):
            with pytest.raises(openai.BadRequestError, match="no URL is ever fetched"):
                await respond(api, False, input=[user([part])])

    assert connections == []


async def test_an_apps_own_routes_and_pages_come_first(serve, http, tmp_path):
    async def own(request):
        return web.Response(text="Mine")

    write(tmp_path, {"dist/index.html": "<p>Page"})
    server = Server(static_path="dist", routes=[web.post("/mcp", own)])
    url = (await serve(create_agent(instructions="", model=ScriptedModel()), server=server)).url

    page = await http.get(url / "models/7", headers={"Accept": "text/html,*/*"})

    assert (await page.text()).endswith("<p>Page")
    assert await (await http.post(url / "mcp")).text() == "Mine"
    assert (await (await http.get(url / "models")).json())["data"][0]["id"] == "agent"


@pytest.mark.parametrize("path", ["responses", "chat/completions"])
async def test_a_stream_with_heartbeats_is_read_whole(client, api, http, model, monkeypatch, path):
    monkeypatch.setattr(sse, "HEARTBEAT_SECONDS", 0.01)
    model.replies.append(["Once ", go_on := asyncio.Event(), "more."])
    body = {"input": "Go", "messages": [user("Go")], "stream": True}
    async with http.post(f"{client.url}/v1/{path}", json=body) as response:
        sent = await response.content.readuntil(b"Once ")
        sent += await response.content.readuntil(b": ping")
        go_on.set()
        sent += await response.content.read()

    replayed = httpx2.Response(200, content=sent, request=httpx2.Request("POST", str(client.url)))
    events = [e async for e in openai.AsyncStream(cast_to=object, response=replayed, client=api)]

    assert "more." in str(events)
