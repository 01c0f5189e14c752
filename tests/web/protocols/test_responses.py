"""The Responses API, through OpenAI's own client."""

import asyncio

import openai
import pytest

from appkit import ApprovalPolicy, Finish, ModelError, ToolError, Usage, create_agent, tool
from appkit.testing import ScriptedModel, call
from tests.standin.models import CLAUDE, delta
from tests.support.protocols import heard
from tests.support.writes import Writes


@tool
async def nonce(fail: bool = False) -> str:
    if fail:
        raise ToolError("No luck.")
    return "K-42"


@pytest.fixture
async def client(serve, model):
    agents = {
        name: create_agent(instructions=f"Be {name}.", tools=[nonce], base_system_prompt=False)
        for name in ("main", "other")
    }
    return await serve(agents, model=model)


@pytest.fixture
async def api(client):
    async with openai.AsyncOpenAI(base_url=str(client.url), api_key="unused") as official:
        yield official.responses


async def test_a_retrieved_response_has_its_tool_errors(api, model):
    model.replies += call("nonce", fail=True), "Sorry."

    response = await api.create(model="main", input="Go")

    errors = [{"tool": "nonce", "error": heard(model)[-1]}]
    assert response.tool_errors == (await api.retrieve(response.id)).tool_errors == errors


@pytest.mark.parametrize("context", ["The orders page", ["a"], {"conversation_id": 7}])
async def test_a_context_or_an_id_of_the_clients_own_making(api, model, context):
    model.replies.append("Hi")
    question = {"id": 1, "role": "user", "content": "Hello"}

    response = await api.create(model="main", input=[question], extra_body={"context": context})

    assert response.output_text == "Hi"


async def test_a_response_and_its_retrieval(api, model):
    steps = ["Looking.", call("nonce"), call("nonce", fail=True)], ["Hi", Finish(usage=Usage(7, 2))]
    model.replies += steps

    response = await api.create(model="apps/agent-shop", input="Go")

    assert heard(model)[2] == "K-42"
    assert (response.status, response.model) == ("completed", "main")
    assert (response.output_text, response.usage.total_tokens) == ("Looking.\n\nHi", 9)
    assert response.tool_errors == [{"tool": "nonce", "error": "No luck."}]
    assert max(len(response.id), len(response.output[0].id)) <= 64
    again = await api.retrieve(response.id)
    assert (again.id, again.output, again.usage) == (response.id, response.output, response.usage)


async def test_a_retrieved_answer_holds_none_of_the_input(api, model):
    model.replies.append("Second.")
    said = [{"role": "user", "content": "Count"}, {"role": "assistant", "content": "First."}]

    response = await api.create(model="main", input=said)

    assert (await api.retrieve(response.id)).output_text == response.output_text == "Second."


@pytest.mark.parametrize(
    "path", ["invocations", "v1/responses", "api/agents/invocations", "api/agents/responses"]
)
async def test_every_alias(client, model, http, path):
    model.replies.append("Hi")

    body = await (await http.post(client.url / path, json={"input": [{"content": "Go"}]})).json()

    assert body["output"][0]["content"][0]["text"] == "Hi"
    assert len((await client.thread(body["thread_id"]))["messages"]) == 2


async def test_the_stream_helper(api, model):
    model.replies += ["A", call("nonce")], ["B", "C"]

    async with api.stream(model="other", input="Go") as stream:
        events = [event async for event in stream]
        final = await stream.get_final_response()

    assert [event.type.removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *["output_text.delta"] * 3,
        *("output_text.done", "content_part.done", "output_item.done", "completed"),
    ]
    assert [event.sequence_number for event in events] == list(range(11))
    assert (events[6].snapshot, final.output_text, final.model) == ("A\n\nBC", "A\n\nBC", "other")


async def test_options_roles_and_parts_reach_the_model(api, model):
    model.replies += "Hi", "Again"
    parts = [{"type": "input_text", "text": "One"}, {"type": "input_text", "text": "Two"}]
    given = [{"role": "developer", "content": "Be terse."}, {"role": "user", "content": parts}]

    first = await api.create(
        model="main",
        input=given,
        instructions="In French.",
        max_output_tokens=20,
        temperature=0,
        metadata={"harmless": "yes"},
        tools=[],
    )
    request = model.requests[0]
    await api.create(model="main", input=[*given, *first.output, {"role": "user", "content": "?"}])

    assert request.system == "Be main.\n\nBe terse.\n\nIn French."
    assert (request.max_tokens, request.params) == (20, {"temperature": 0})
    assert heard(model) == ["One\nTwo", "Hi", "?"]


async def test_following_a_response_and_branching_from_an_older_one(api, client, model):
    model.replies += "a", "b", "c", "d"
    first = await api.create(model="main", input="1", instructions="Only once.")
    second = await api.create(model="main", input="2", previous_response_id=first.id)

    branch = await api.create(model="main", input="3", previous_response_id=first.id)
    assert heard(model) == ["1", "a", "3"] and "Only once" not in model.requests[-1].system
    await api.create(model="main", input="4", previous_response_id=second.id)

    assert heard(model) == ["1", "a", "2", "b", "4"]
    assert first.thread_id == second.thread_id != branch.thread_id
    with pytest.raises(openai.NotFoundError):
        await api.retrieve(first.id, extra_headers={"X-Forwarded-User": "eve"})


async def test_simultaneous_follow_ups_do_not_interrupt_each_other(api, model):
    both_asked = asyncio.Event()
    model.replies += "a", [both_asked, "b"], lambda request: both_asked.set() or "c"
    first = await api.create(model="main", input="1")

    replies = await asyncio.gather(
        *(api.create(model="main", input=n, previous_response_id=first.id) for n in "23")
    )

    assert {reply.output_text for reply in replies} == {"b", "c"}
    assert [len(request.messages) for request in model.requests] == [1, 3, 3]


async def test_store_false_stores_nothing(api, client, model):
    model.replies += "a", "b"
    first = await api.create(model="main", input="1")

    second = await api.create(model="main", input="2", previous_response_id=first.id, store=False)

    assert heard(model) == ["1", "a", "2"]
    [thread] = (await client.request("GET", "threads"))["threads"]
    assert len(thread["messages"]) == 2
    with pytest.raises(openai.NotFoundError):
        await api.retrieve(second.id)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"tools": [{"type": "web_search"}]}, "tools is not supported"),
        ({"tools": [{"type": "function", "name": "nonce"}]}, "'nonce' is taken"),
        ({"tool_choice": "required"}, "tool_choice is not supported"),
        ({"text": {"format": {"type": "grammar"}}}, "a format is text, json_object"),
        ({"background": True, "store": False}, "background is not supported"),
        ({"prompt": {"id": "p"}}, "prompt is not supported"),
        ({"input": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "input_audio"),
        ({"input": [{"type": "computer_call_output", "output": {}}]}, "computer_call_output"),
        ({"input": [{"type": "function_call_output", "call_id": "c", "output": ""}]}, "id 'c'"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "'msg_1' was not found"),
        ({"input": [{"role": "user", "content": "x"}] * 101}, "exceeds the 100-item limit"),
        ({"input": [{"role": "user", "content": "x" * 64_001}]}, "64000-character limit"),
        ({"input": []}, "must hold a message"),
    ],
)
async def test_what_cannot_be_honoured_is_named(api, options, named):
    with pytest.raises(openai.BadRequestError) as refusal:
        await api.create(**{"model": "main", "input": "Go", **options})

    assert named in str(refusal.value)


async def test_a_failure_is_an_error_that_the_client_does_not_repeat(api, model):
    model.replies += [["Half", ModelError("Overloaded.")]] * 2

    with pytest.raises(openai.InternalServerError, match="Overloaded"):
        await api.create(model="main", input="Go")
    with pytest.raises(openai.APIError, match="Overloaded"):
        async for _ in await api.create(model="main", input="Go", stream=True):
            pass

    assert len(model.requests) == 2


async def test_a_cut_off_response_is_incomplete(api, model):
    model.replies.append(["Once", Finish("length")])

    response = await api.create(model="main", input="Go")

    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )


@pytest.mark.parametrize("stream", [False, True])
async def test_a_run_ends_when_its_client_leaves(workspace, serve, models, http, stream):
    asked = asyncio.Event()
    models.will(lambda body: asked.set() or [delta(content="Once"), asyncio.Event()])
    client = await serve(create_agent(instructions="", model=CLAUDE))

    async def read():
        async with http.post(client.url / "responses", json={"input": "Go", "stream": stream}) as r:
            await r.read()

    reading = asyncio.create_task(read())
    await asked.wait()
    reading.cancel()

    await models.hung_up.wait()
    assert len(models.bodies) == 1


async def test_a_gated_tool_at_any_depth_is_refused(serve, http):
    writes = Writes()
    child = create_agent(instructions="", tools=[writes.tool])
    parent = create_agent(instructions="", agents={"child": child})
    model = ScriptedModel(call("agent-child", input="Go"), call("close", ticket=1), "a", "b")
    gated = await serve(parent, model=model)
    free = await serve(parent, model=model, approval=ApprovalPolicy(require_for_destructive=False))

    refused = await http.post(gated.url / "invocations", json={"input": "Go"})

    assert (refused.status, writes.started) == (400, [])
    assert "1 approval-gated tool(s) (close of sub-agent child)" in await refused.text()
    assert (await http.post(free.url / "invocations", json={"input": "Go"})).status == 200
    assert writes.finished == [1]
