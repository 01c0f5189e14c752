"""`Idempotency-Key`: a request that is sent again starts nothing."""

import asyncio

import pytest

from appkit import Limits, create_agent, tool
from appkit.client import ApiError
from appkit.stores import lease
from appkit.testing import ScriptedModel, call
from tests.support.chats import outputs

KEY = {"Idempotency-Key": "k"}


@pytest.fixture
def start(serve, database, model):
    def run(ephemeral=False):
        tools = [tool(lambda: "pong", name="ping")]
        agent = create_agent(instructions="", model=model, tools=tools, ephemeral=ephemeral)
        limits = Limits(max_concurrent_streams_per_user=1)
        return serve(agent, settings={"database_url": database.url}, limits=limits)

    return run


async def test_repeats_on_any_instance_join_the_one_run(start, model):
    go = asyncio.Event()
    model.replies += ["One", [go, "Two"]]
    a, b = await start(), await start()
    thread_id = (await a.ask("First")).thread_id

    sends = (c.chat("Go", thread_id=thread_id, idempotency_key="k") for c in [a, b] * 4)
    chats = await asyncio.gather(*sends)
    go.set()

    first, *others = [(await chat.finish()).events for chat in chats]
    assert others == [first] * 7 and (chats[0].text, len(model.requests)) == ("Two", 2)


async def test_a_late_repeat_gets_the_answer_from_the_thread(start, model, database):
    model.replies += [["Looking.", call("ping")], "Found."]
    first = await (await start()).ask("Go", idempotency_key="k")
    database.sql("DELETE FROM journal")

    again = await (await start()).ask("Go", idempotency_key="k")

    assert (again.metadata, again.text, outputs(again)) == (first.metadata, first.text, ["pong"])
    assert again.events[-1]["response"] == first.events[-1]["response"]


async def test_a_key_is_one_users_for_one_body_and_one_day(start, model, database):
    model.replies += ["One", "Two", "Three"]
    client = await start()
    await client.ask("Go", idempotency_key="k")

    with pytest.raises(
        ApiError, match=r"HTTP 409: This Idempotency-Key was used for another request"
    ):
        await client.ask("Stop", idempotency_key="k")
    assert (await client.as_user("bob").ask("Go", idempotency_key="k")).text == "Two"
    database.sql(f"UPDATE idempotency_keys SET expires_at = expires_at - {lease.KEY_MS}")
    assert (await client.ask("Stop", idempotency_key="k")).text == "Three"


async def test_a_request_that_was_refused_has_not_used_its_key(start, model):
    model.replies += [[go := asyncio.Event(), "One"], "Two"]
    a, b = await start(), await start()
    busy = await a.chat("Busy")
    with pytest.raises(ApiError, match="429"):
        await b.chat("Go", idempotency_key="k")
    go.set()
    await busy.finish()

    assert (await a.ask("Go", idempotency_key="k")).text == "Two"


async def test_a_response_is_made_once_even_if_its_first_client_leaves(start, model):
    model.replies.append([go := asyncio.Event(), "Hi"])
    client, body = await start(), {"input": "Go", "stream": True}
    (await client.open("POST", "responses", json=body, headers=KEY)).close()

    again = await client.open("POST", "responses", json=body, headers=KEY)
    go.set()

    assert b"response.completed" in await again.read() and len(model.requests) == 1


async def test_of_an_ephemeral_run_only_hashes_are_kept(start, model, database):
    model.replies.append("Whisper")
    a, b = await start(ephemeral=True), await start(ephemeral=True)
    await a.ask("Whisper", idempotency_key="Whisper")

    assert (await a.ask("Whisper", idempotency_key="Whisper")).text == "Whisper"
    with pytest.raises(ApiError, match=r"HTTP 409: .* whose answer is not stored"):
        await b.ask("Whisper", idempotency_key="Whisper")
    assert "Whisper" not in database.dump()


async def test_a_key_has_a_limit(serve):
    client = await serve(create_agent(instructions="", model=ScriptedModel()))

    with pytest.raises(ApiError, match="HTTP 400: Idempotency-Key must be 1 to 255"):
        await client.chat("Go", idempotency_key="k" * 256)
