"""A turn, from the request to the stored thread, on the stand-in's model."""

import pytest

from appkit import create_agent, tool
from tests.standin.models import CLAUDE, DONE, calls, delta, says, text_of
from tests.support.chats import items

HI = '{"id": "1", "role": "user", "content": "Hi"}'
HI_IN_PARTS = '{"id": "1", "role": "user", "parts": [{"type": "text", "text": "Hi"}]}'


@tool
async def get_weather(city: str) -> dict:
    """The weather in a city."""
    return {"city": city, "code": "K-42"}


@pytest.fixture
async def client(workspace, serve):
    return await serve(create_agent(instructions="Be brief.", model=CLAUDE, tools=[get_weather]))


async def test_a_turn_with_a_tool_event_by_event(client, models):
    models.will(
        [delta(content="Checking."), *calls(("get_weather", {"city": "Oslo"}))], says("Cold.")
    )

    chat = await client.ask("Weather?")

    stream, call_id = chat.stream_id, items(chat, "function_call")[0]["call_id"]

    def both(index, kind, prefix, **fields):
        item = {"type": kind, "id": f"{prefix}_{stream[:-6]}{index:06x}", "call_id": call_id}
        return [
            {"type": f"response.output_item.{stage}", "output_index": index, "item": item | fields}
            for stage in ("added", "done")
        ]

    def message(index, text):
        item = {"type": "message", "id": f"msg_{stream[:-6]}{index:06x}", "role": "assistant"}
        content = [{"type": "output_text", "text": text, "annotations": []}]
        at = {"output_index": index}
        return [
            {"type": "response.output_item.added", **at}
            | {"item": item | {"status": "in_progress", "content": []}},
            {"type": "response.output_text.delta", **at}
            | {"item_id": item["id"], "content_index": 0, "delta": text},
            {"type": "response.output_item.done", **at}
            | {"item": item | {"status": "completed", "content": content}},
        ]

    usage = {"input_tokens": 20, "output_tokens": 6, "total_tokens": 26}
    usage["input_tokens_details"] = {"cached_tokens": 0}
    usage["output_tokens_details"] = {"reasoning_tokens": 0}
    response = {
        "id": f"resp_{chat.thread_id}_{stream[-12:]}",
        "status": "completed",
        "usage": usage,
    }
    result = '{"city":"Oslo","code":"K-42"}'
    ids = {"threadId": chat.thread_id, "streamId": stream}
    expected = [
        {"type": "appkit.metadata", "data": ids | {"agent": "agent"}},
        *message(0, "Checking."),
        *both(1, "function_call", "fc", name="get_weather", arguments='{"city":"Oslo"}'),
        *both(
            2, "function_call_output", "fc_output", output=result, is_error=False, disposition="ok"
        ),
        *message(3, "Cold."),
        {"type": "response.completed", "response": response},
    ]
    assert chat.events == [event | {"sequence_number": n} for n, event in enumerate(expected)]


async def test_frames_and_headers(client, models, http):
    models.will(says("Hi"))

    async with http.post(f"{client.url}/chat", json={"message": "Hello"}) as response:
        text = await response.text()

    assert response.headers["Content-Type"] == "text/event-stream; charset=utf-8"
    assert response.headers["Cache-Control"] == "no-cache, no-transform"
    assert response.headers["X-Accel-Buffering"] == "no"
    *frames, rest = text.split("\n\n")
    assert rest == ""
    for number, frame in enumerate(frames):
        event_id, name, data = frame.split("\n")
        assert event_id.startswith("id: ") and event_id.endswith(f":{number}")
        assert data.startswith(f'data: {{"type":"{name.removeprefix("event: ")}"')


async def test_the_next_turn_sees_the_calls_and_results_of_the_last(client, models):
    models.will(calls(("get_weather", {"city": "Oslo"})), says("Cold."), says("Still cold."))

    first = await client.ask("Weather?")
    await client.ask("And now?", thread_id=first.thread_id)

    sent = models.bodies[-1]["messages"][1:]
    assert [(m["role"], text_of(m)) for m in sent] == [
        ("user", "Weather?"),
        ("assistant", ""),
        ("tool", '{"city":"Oslo","code":"K-42"}'),
        ("assistant", "Cold."),
        ("user", "And now?"),
    ]
    assert sent[1]["tool_calls"][0]["function"]["arguments"] == '{"city":"Oslo"}'


@pytest.mark.parametrize("text", ["naïve 😀 \u2028 \x00 </script> \\n", "data: x\n\nid: 1\r\n"])
async def test_any_text_survives_the_trip(client, models, text):
    models.will(says(text))

    chat = await client.ask(text)

    assert chat.text == text
    assert text_of(models.bodies[0]["messages"][-1]) == text
    assert [m["content"] for m in (await client.thread(chat.thread_id))["messages"]] == [text, text]


async def test_half_an_emoji_from_the_model_is_rejoined_or_replaced(client, models):
    halves = [delta(content=text) for text in ("a\ud83d", "\ude00b", "c\ude00d")]
    models.will([*halves, delta("stop"), DONE])

    assert (await client.ask("Smile")).text == "a😀bc\ufffdd"


@pytest.mark.parametrize(
    ("path", "fields", "name"),
    [
        ("/chat", '"message": "Hi"', "inputs"),
        ("/v1/responses", '"input": "Hi"', "custom_inputs"),
        ("/v1/chat/completions", f'"messages": [{HI}]', "custom_inputs"),
        ("/api/agents/ai-sdk", f'"id": "c", "messages": [{HI_IN_PARTS}]', "inputs"),
        ("/api/agents/ag-ui", f'"threadId": "t", "runId": "r", "messages": [{HI}]', "state"),
        (
            "/api/agents/ag-ui",
            f'"threadId": "t", "runId": "r", "messages": [{HI}]',
            "forwardedProps",
        ),
    ],
)
async def test_inputs_are_not_rounded(client, models, http, path, fields, name):
    async def post(numbers):
        body = f'{{{fields}, "{name}": {{"euros": [{numbers}]}}}}'
        headers = {"Content-Type": "application/json"}
        async with http.post(f"{client.url}{path}", data=body, headers=headers) as response:
            return response.status, await response.text()

    models.will(says("Hi"))

    for number in ("12345678901234567.89", "12345678901234567891.0", "1e-999"):
        status, text = await post(number)
        assert status == 400 and name in text and f"{number} cannot be passed on" in text
    assert (await post(f"1.10, 0.0, 6.02e23, 0.10000000000000001, {2**70}"))[0] == 200
