"""Responses that run in the background, through OpenAI's own client."""

import asyncio

import openai
import pytest

from appkit import ModelError, ToolContext, create_agent, tool
from appkit.testing import ScriptedModel, call
from tests.support.restarts import shut_down


@pytest.fixture
async def official():
    async with openai.AsyncOpenAI(api_key="unused", max_retries=0) as shared:

        def responses_of(client, **headers):
            headers = {"X-Forwarded-User": "ann", **headers}
            return shared.copy(base_url=str(client.url), default_headers=headers).responses

        yield responses_of


async def until(api, response, is_there):
    while not is_there(response := await api.retrieve(response.id)):
        await asyncio.sleep(0.01)
    return response


async def over(api, response):
    return await until(api, response, lambda polled: polled.status != "in_progress")


async def test_it_waits_for_a_manager_through_a_restart(official, company, refunds):
    ann = await company(call("refund", order=7, euros=500))
    started = await official(ann).create(input="Refund it", background=True)
    waiting = await until(official(ann), started, lambda polled: polled.pending_approvals)

    ann = await company("Paid.", after=ann)
    [pending] = (await official(ann).retrieve(started.id)).pending_approvals
    with pytest.raises(openai.ConflictError, match="not over yet"):
        await official(ann).create(input="Well?", previous_response_id=started.id)
    assert (started.status, waiting.created_at, refunds.paid) == (
        "in_progress",
        started.created_at,
        [],
    )
    decision = {"streamId": pending["stream_id"], "approvalId": pending["approval_id"]}
    await ann.as_user("mia").request("POST", "approve", json=decision | {"decision": "approve"})

    done = await over(official(ann), started)
    assert (done.status, done.output_text, refunds.paid) == ("completed", "Paid.", [(7, 500)])


async def test_only_its_owner_reads_or_cancels_it(official, company):
    asked = asyncio.Event()
    ann = await company(lambda request: asked.set() or ["Half", asyncio.Event()])
    api, eve = official(ann), official(ann, **{"X-Forwarded-User": "eve"})
    started = await api.create(input="Go", background=True)
    await asked.wait()

    for asking in eve.retrieve(started.id), eve.retrieve(started.id, stream=True):
        with pytest.raises(openai.NotFoundError):
            await asking
    with pytest.raises(openai.NotFoundError):
        await eve.cancel(started.id)
    assert (await api.retrieve(started.id)).status == "in_progress"

    for asking in api.cancel(started.id), api.cancel(started.id), api.retrieve(started.id):
        ended = await asking
        assert (ended.status, ended.output_text) == ("cancelled", "Half")


async def test_its_stream_resumes_at_any_point(official, company):
    free = asyncio.Event()
    api = official(await company(["One ", free, "two"]))
    first = []
    async with await api.create(input="Go", background=True, stream=True) as events:
        async for event in events:
            first.append(event)
            if event.type == "response.output_text.delta":
                break
    response_id, cursor = first[0].response.id, first[-1].sequence_number

    rest = await api.retrieve(response_id, stream=True, starting_after=cursor)
    free.set()
    whole = [(event.sequence_number, event.type) for event in [*first, *[e async for e in rest]]]

    assert [number for number, _ in whole] == [*range(10)]
    for after in range(9):
        again = await api.retrieve(response_id, stream=True, starting_after=after)
        assert [(e.sequence_number, e.type) async for e in again] == whole[after + 1 :]
    async with api.stream(response_id=response_id, starting_after=cursor) as helper:
        assert (await helper.get_final_response()).output_text == "One two"


async def test_text_that_a_restart_cut_is_not_in_the_answer(official, company):
    ann = await company(["Hal", asyncio.Event()])
    async for event in await official(ann).create(input="Go", background=True, stream=True):
        if event.type == "response.created":
            response_id = event.response.id
        if event.type == "response.output_text.delta":
            break

    api = official(await company("Whole.", after=ann))
    cursor = event.sequence_number
    rest = [e async for e in await api.retrieve(response_id, stream=True, starting_after=cursor)]

    assert (rest[0].type, rest[0].text) == ("appkit.resumed", "")
    assert rest[-1].response.output_text == "Whole."
    async with api.stream(response_id=response_id) as helper:
        assert (await helper.get_final_response()).output_text == "Whole."


async def test_a_response_without_stored_events_streams_only_from_its_start(official, company):
    api = official(await company("Hi", agent={"tools": []}))
    response = await api.create(input="Go")

    events = [event async for event in await api.retrieve(response.id, stream=True)]

    assert events[-1].response.output_text == "Hi"
    with pytest.raises(openai.NotFoundError, match="leave starting_after out"):
        await api.retrieve(response.id, stream=True, starting_after=2)


async def test_a_failure_is_retrieved(official, company):
    api = official(await company(ModelError("Overloaded.")))

    failed = await over(api, await api.create(input="Go", background=True))

    assert (failed.status, failed.error.message) == ("failed", "Overloaded.")


async def test_an_ephemeral_agent_has_no_background(official, company):
    api = official(await company(agent={"ephemeral": True, "tools": []}))

    with pytest.raises(openai.BadRequestError, match="ephemeral"):
        await api.create(input="Go", background=True)


async def test_polling_lends_a_run_the_token_that_a_restart_lost(
    official, serve, monkeypatch, tmp_path
):
    monkeypatch.setattr("appkit.runtime.waiting.LINGER_SECONDS", 0)
    asked, ran = asyncio.Event(), []

    @tool(effect="read", requires_user_context=True)
    async def mine(ctx: ToolContext) -> str:
        return str(ran.append(ctx.user_id))

    def start(*replies):
        agent = create_agent(instructions="", model=ScriptedModel(*replies), tools=[mine])
        return serve(agent, settings={"database_url": f"sqlite:///{tmp_path}/threads.db"})

    token = {"X-Forwarded-Access-Token": "token-of-ann"}
    client = await start(lambda request: asked.set() or asyncio.Event())
    started = await official(client, **token).create(input="Go", background=True)
    await asked.wait()
    await shut_down(client)
    client = await start(call("mine"), "Done.")
    while (await client.as_user("ann").thread(started.thread_id))["state"] != "waiting":
        await asyncio.sleep(0.01)

    assert ran == []
    assert (await over(official(client, **token), started)).output_text == "Done."
