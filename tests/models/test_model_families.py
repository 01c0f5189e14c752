"""No refusal of our own history ends a thread, on any family of models."""

import asyncio
import json
import re

import pytest

from appkit import Message, RunFailed, create_agent, run_agent
from appkit.core.messages import ToolCall
from appkit.models import dialect, rewrites
from tests.standin import responses as items
from tests.standin.models import CLAUDE, calls, says, text_of
from tests.standin.workspace import refuse
from tests.support.chats import outputs
from tests.support.families import (
    BINDING_CLAUDE,
    FAMILIES,
    stock,
)


@pytest.fixture
def services(responses):
    return [responses]


async def tool_turn(client, model, **options):
    model.service.will(model.calls("nails", "bolts"), model.says("Seven."))
    chat = await client.ask("How many?", **options)
    assert (chat.error, outputs(chat), chat.text) == (None, ["7 nails", "7 bolts"], "Seven.")
    return chat


def repairs(logs):
    return {name for entry in logs for name in entry.get("repairs", ())}


@pytest.mark.parametrize("shown_as", [None, "ours"], ids=["by name", "by refusals"])
@pytest.mark.parametrize("name", FAMILIES)
async def test_a_thread_outlives_all_that_can_happen_to_it(play, serve, logs, name, shown_as):
    model = play(name, shown_as)
    client, service = await serve(model.agent), model.service
    thread = {"thread_id": (await tool_turn(client, model)).thread_id}

    for before in ([], [model.calls("nuts")]):  # at the start of a turn, and after a tool's result
        asked = asyncio.Event()
        service.will(*before, lambda body, asked=asked: asked.set() or [asyncio.Event()])
        chat = await client.chat("Stop me.", **thread)
        await asked.wait()
        await chat.cancel()
        assert (await chat.finish()).reason == "cancelled"
        await tool_turn(client, model, **thread)

        service.will(*before, refuse(403, "PERMISSION_DENIED", "No."))
        assert (await client.ask("Fail.", **thread)).status == "failed"
        await tool_turn(client, model, **thread)

    await tool_turn(client, model, skill="brief", **thread)
    await tool_turn(client, model, **thread)

    service.will(refuse(400, "BAD_REQUEST", "The prompt is too long."), model.says("A summary."))
    whole = len(json.dumps(service.bodies[-1]))
    await tool_turn(client, model, **thread)
    assert len(json.dumps(service.bodies[-2])) < whole

    assert repairs(logs) == ({"unsigned"} if name == BINDING_CLAUDE else set())


async def test_a_thread_can_go_through_every_family_and_back(play, serve, logs):
    played = {f"m{n}": play(name) for n, name in enumerate(FAMILIES)}
    client = await serve({key: model.agent for key, model in played.items()})

    thread_id = None
    for key in [*played, *reversed(played)]:
        thread_id = (await tool_turn(client, played[key], agent=key, thread_id=thread_id)).thread_id

    assert repairs(logs) <= {"unsigned"}


@pytest.mark.parametrize("name", FAMILIES)
async def test_any_history_that_a_client_brings_is_taken(play, name):
    model = play(name)
    made = (ToolCall("functions.stock:0" + "x" * 40, "gone.tool", {}),)
    step = [Message("assistant", "", tool_calls=made), Message("tool", "", tool_call_id=made[0].id)]
    history = [Message("assistant", "Hello."), Message("user", ""), *step, Message("user", "A")]
    history += [Message("assistant", "B"), Message("assistant", "C"), Message("user", "D")]
    model.service.will(model.says("Fine."))
    agent = create_agent(instructions="Hi.", model=model.agent.model, tools=[stock])

    assert (await run_agent(agent, history)).text == "Fine."


def signed(body):
    return sum('"signature"' in json.dumps(message) for message in body["messages"])


async def test_stale_thinking_is_dropped_once_and_for_its_own_thread(play, serve, models):
    model = play(BINDING_CLAUDE)
    client = await serve(model.agent)
    changed, other = [(await tool_turn(client, model)).thread_id for _ in range(2)]

    await tool_turn(client, model, thread_id=changed, skill="brief")
    await tool_turn(client, model, thread_id=changed, skill="brief")
    await tool_turn(client, model, thread_id=other)

    assert [signed(body) for body in models.bodies[4:]] == [0, 1, 2, 3, 2, 3]
    assert len(models.rejections) == 1


async def test_a_step_that_must_start_with_thinking_and_has_none_goes_as_text(workspace, models):
    params = {"thinking": {"type": "enabled", "budget_tokens": 1024}}
    agent = create_agent(instructions="", model=CLAUDE, tools=[stock], generation_params=params)
    models.will(calls(("stock", {"item": "nails"})), says("Seven."))

    assert (await run_agent(agent, "How many?")).text == "Seven."
    told = '[{"tool":"stock","arguments":{"item":"nails"},"result":"7 nails"}]'
    assert text_of(models.bodies[-1]["messages"][-1]).endswith(told)


@pytest.mark.parametrize("words", ["Blocked by the input guardrail.", "Invalid argument."])
@pytest.mark.parametrize("blocked", ["Bad words.", "7 nails"])
async def test_what_a_guardrail_blocks_does_not_block_later_turns(
    workspace, serve, models, blocked, words
):
    def guarded(body):
        if blocked in json.dumps(body):
            return refuse(400, "BAD_REQUEST", words)
        asked = text_of(body["messages"][-1])
        return calls(("stock", {"item": "nails"})) if asked == "Bad words." else says("Fine.")

    models.otherwise = guarded
    client = await serve(create_agent(instructions="Hi.", model=CLAUDE, tools=[stock]))
    thread_id = (await client.ask("First.")).thread_id

    refused = await client.ask("Bad words.", thread_id=thread_id)
    later = await client.ask("Sorry.", thread_id=thread_id)
    asked = len(models.bodies)
    await client.ask("More.", thread_id=thread_id)

    assert (refused.error, later.text) == (f"Model '{CLAUDE}' answered 400: {words}", "Fine.")
    assert len(models.bodies) == asked + 1
    sent = json.dumps(models.bodies[-1])
    note = rewrites.LEFT_OUT if blocked == "Bad words." else rewrites.RESULT_LEFT_OUT
    assert all(text in sent for text in ("First.", note, "Sorry."))


async def test_when_no_repair_helps_the_first_refusal_is_reported(workspace, models):
    models.will(refuse(400, "BAD_REQUEST", "The cause."))
    models.otherwise = lambda body: refuse(400, "BAD_REQUEST", "A consequence.")
    history = [Message("user", "One"), Message("user", "Two")]

    with pytest.raises(RunFailed, match="The cause"):
        await run_agent(create_agent(instructions="", model=CLAUDE), history)

    assert len(models.bodies) == 3


@pytest.mark.parametrize(
    ("name", "params", "ignored", "refusals"),
    [
        (BINDING_CLAUDE, {"temperature": 0, "top_p": 0.5}, ["temperature", "top_p"], 0),
        ("databricks-gemini-3-8-flash", {"temperature": 0}, ["temperature"], 0),
        ("databricks-gemini-3-pro", {"top_p": 1, "presence_penalty": 1}, ["presence_penalty"], 0),
        (CLAUDE, {"temperature": 0, "top_p": 0.5}, ["top_p"], 1),
        ("ours", {"temperature": 0}, ["temperature"], 1),
        ("databricks-gpt-6-sol", {"temperature": 0}, ["temperature"], 1),
    ],
)
async def test_a_sampling_parameter_that_a_model_refuses_is_left_out(
    workspace, models, responses, logs, name, params, ignored, refusals
):
    models.behind["ours"] = BINDING_CLAUDE
    models.otherwise, responses.otherwise = says("Hi"), items.answers("Hi")
    agent = create_agent(instructions="", model=name, generation_params=params)

    for _ in range(2):
        await run_agent(agent, "Go")

    [*_, body] = models.bodies + responses.bodies
    assert [param for param in params if param not in body] == ignored
    assert len(models.rejections + responses.rejections) == refusals
    assert [entry["ignored"] for entry in logs if "ignored" in entry] == [ignored]


async def test_one_callers_parameters_do_not_change_anothers(workspace, models):
    async def ask(**params):
        await run_agent(create_agent(instructions="", model=CLAUDE, generation_params=params), "Go")

    models.otherwise = says("Hi")

    with pytest.raises(RunFailed, match=r"range: 0\.\.1"):
        await ask(temperature=2)
    await ask(temperature=0, top_p=0.5)
    await ask(top_p=0.5)

    assert [(b.get("temperature"), b.get("top_p")) for b in models.bodies] == [
        (0, None),
        (None, 0.5),
    ]


@pytest.mark.parametrize("name", [CLAUDE, "gpt-6-sol", "mistral-large-latest"])
async def test_a_long_thread_is_sent_the_same_from_the_cache(play, serve, monkeypatch, name):
    async def requests():
        model = play(name)
        client, thread_id = await serve(model.agent), None
        model.service.bodies.clear()
        for turn in range(8):
            skill = "brief" if turn == 6 else None
            thread_id = (await tool_turn(client, model, thread_id=thread_id, skill=skill)).thread_id
        return re.sub(
            r'call_[0-9a-f]{32}|"signature": "[^"]*"', "", json.dumps(model.service.bodies)
        )

    cached = await requests()
    monkeypatch.setattr(dialect, "MIN_CACHED_MESSAGES", 1000)

    assert cached == await requests()
