"""What the AI SDK gets when it resumes. `test_clients.py` shows what it makes of that."""

import asyncio

import pytest

from appkit import ModelError, create_agent
from appkit.testing import call
from tests.support.protocols import AiSdk, frames, pick
from tests.web.protocols.test_conversations import answering, question


async def resume(ui, user="ann"):
    url = ui.url / "api/agents/ai-sdk/c/stream"
    return await ui.http.get(url, headers={"X-Forwarded-User": user})


async def replayed(ui):
    return [event async for event in frames(await resume(ui))]


@pytest.fixture
async def ui(serve, http, model):
    return AiSdk(http, (await serve(create_agent(instructions="", model=model))).url)


async def test_the_last_answer_comes_again_and_only_to_its_user(ui, model):
    assert (await resume(ui)).status == 204
    model.replies += "a", "b", ["c", ModelError("Overloaded.")]

    for text in "112":  # the second is in a branch
        reply = await ui.ask(chat="c", messages=question(text))
        assert await replayed(ui) == reply.events

    assert (await resume(ui, "eve")).status == 204


async def test_it_is_made_from_the_thread_once_the_events_have_expired(company, database, http):
    ann = await company(["Paying.", call("refund", order=1, euros=5)], "Paid.", rule=None)
    ui = AiSdk(http, ann.url)
    first = (await ui.ask("Refund it", chat="c")).events
    await ui.ask(chat="c", **answering(ui, first))
    ui = AiSdk(http, (await company(rule=None, after=ann)).url)
    database.sql("DELETE FROM journal")

    events = await replayed(ui)

    assert (events[0]["messageId"], events[-1]["finishReason"]) == (first[0]["messageId"], "stop")
    assert pick(events, "text-delta", "delta") == ["Paying.", "Paid."]


async def test_a_call_to_the_clients_tool_is_not_handed_over_twice(ui, model):
    model.replies += call("show"), ["Sho", free := asyncio.Event(), "wn."]
    asked = {"chat": "c", "tools": {"show": {}}}
    first = (await ui.ask(messages=question("Go"), **asked)).events
    assert (await resume(ui)).status == 204

    [call_id], id = pick(first, "tool-input-available", "toolCallId"), first[0]["messageId"]
    part = {"type": "tool-show", "toolCallId": call_id, "state": "output-available", "output": "7"}
    answer = {"role": "assistant", "id": id, "parts": [part]}
    async with await ui.open(messages=[*question("Go"), answer], **asked):
        response = await resume(ui)
        free.set()
        events = [event async for event in frames(response)]

    assert (events[0]["messageId"], ui.read(events)[0]) == (id, "Shown.")
    assert pick(events, "tool-input-available", "providerExecuted") == [True]
    assert pick(events, "tool-output-available", "output") == ["7"]
