"""What a run's prompt knows: the caller's inputs, and the date."""

import time

import pytest

from appkit import ToolContext, create_agent, tool
from appkit.client import ApiError
from appkit.testing import ScriptedModel, call
from tests.support.chats import outputs
from tests.support.restarts import shut_down
from tests.support.writes import Writes


def agent(instructions, *script, **options):
    return create_agent(instructions=instructions, model=ScriptedModel(*script), **options)


async def for_region(ctx):
    return f"You help {ctx.user_id} in {ctx.inputs['region']}, as {ctx.agent}."


@tool(effect="read")
def region(ctx: ToolContext) -> str:
    return ctx.inputs["region"]


@pytest.mark.parametrize("instructions", [for_region, lambda ctx: for_region(ctx)])
async def test_instructions_and_tools_get_the_inputs_at_any_depth(serve, instructions):
    child = agent(instructions, call("region"), "Below.", tools=[region])
    parent = agent(instructions, call("agent-child", input="Go"), "Done.", agents={"child": child})
    client = await serve(parent)

    chat = await client.ask("Go", inputs={"region": "EMEA"})

    assert outputs(chat) == ["Below.", "EMEA"]
    assert parent.model.requests[1].system.endswith("You help local in EMEA, as agent.")
    assert child.model.requests[1].system.endswith("You help local in EMEA, as child.")


async def test_instructions_are_made_once_a_run_even_across_a_restart(serve, tmp_path):
    made, stored = [], {"database_url": f"sqlite:///{tmp_path}/threads.db"}
    counting = lambda ctx: made.append(ctx.inputs) or f"Version {len(made)}."  # noqa: E731
    talker = agent(counting, call("close", ticket=1), "Done.", "Next.", tools=[Writes().tool])
    first = await serve(talker, settings=stored)
    chat = await first.chat("Go", inputs={"n": 1})
    pending = await chat.until("appkit.approval_pending")

    second = await serve(talker, settings={**stored, "port": await shut_down(first)})
    await chat.decide(pending, True)
    await chat.finish()
    await second.ask("More", thread_id=chat.thread_id)

    versions = [request.system[-10:] for request in talker.model.requests]
    assert (versions, made) == (["Version 1.", "Version 1.", "Version 2."], [{"n": 1}, {}])
    thread = await second.request("GET", f"threads/{chat.thread_id}", params={"steps": "all"})
    assert "Version" not in str(thread)


@pytest.mark.parametrize(
    ("instructions", "error"),
    [
        (
            lambda ctx: ctx.inputs["region"],
            "The instructions of 'agent' failed: KeyError: 'region'",
        ),
        (lambda ctx: None, "The instructions of 'agent' must return a str, of at most 1,000,000"),
    ],
)
async def test_instructions_that_fail_end_the_run_before_the_model(serve, instructions, error):
    talker = agent(instructions)

    chat = await (await serve(talker)).ask("Go")

    assert chat.error.startswith(error) and talker.model.requests == []


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 1


@pytest.mark.parametrize(
    ("inputs", "error"),
    [({"a": "x" * 64_000}, "64000-character limit"), (nested(100), "nested")],
)
async def test_inputs_past_their_limits_are_refused(serve, inputs, error):
    client = await serve(agent("Hi."))

    with pytest.raises(ApiError, match=f"HTTP 400.*{error}"):
        await client.ask("Go", inputs=inputs)
    assert (await client.request("GET", "threads"))["threads"] == []


async def test_the_date_follows_all_that_never_changes(serve, monkeypatch):
    built_in, own = agent("Rules.", "A", "B"), agent("Rules.", "C", base_system_prompt="Mine.")
    client = await serve({"built_in": built_in, "own": own})
    for name, seconds in ("built_in", 86_399), ("built_in", 86_400), ("own", 0):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: 1_798_761_600 + seconds)
        await client.ask("Go", agent=name)

    assert [request.system.split("\n\n")[1:] for request in built_in.model.requests] == [
        ["Rules.", "Today is Friday, 2027-01-01 (UTC)."],
        ["Rules.", "Today is Saturday, 2027-01-02 (UTC)."],
    ]
    assert own.model.requests[0].system == "Mine.\n\nRules."
