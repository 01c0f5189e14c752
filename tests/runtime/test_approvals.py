"""The gate, and the rules for calls that change something."""

import asyncio

import pytest

from appkit import ApprovalPolicy, ConfigError, Limits, MemoryThreadStore, create_agent, tool
from appkit.client import ApiError
from appkit.testing import ScriptedModel, call
from tests.support.chats import PENDING, items, outputs, transcript
from tests.support.writes import DENIED, TIMED_OUT, UNKNOWN


@pytest.fixture
def start(serve, writes):
    async def run(*replies, **options):
        model = ScriptedModel(*replies or (call("close", ticket=1), "Done."))
        client = await serve(
            create_agent(instructions="", model=model, tools=[writes.tool]), **options
        )
        return client, await client.chat("Go")

    return run


async def test_an_approved_call_runs_once(start, writes):
    _, chat = await start()
    pending = await chat.until(PENDING)

    assert writes.started == []
    assert [item["call_id"] for item in items(chat, "function_call")] == [pending["call_id"]]
    shown = {key: pending[key] for key in ("stream_id", "tool_name", "args", "annotations")}
    assert shown == {
        "stream_id": chat.stream_id,
        "tool_name": "close",
        "args": {"ticket": 1},
        "annotations": {"effect": "destructive"},
    }
    accepted = await asyncio.gather(*(chat.decide(pending, True) for _ in range(5)))
    await chat.finish()

    assert transcript(chat) == [
        "calls close(ticket=1)",
        "asks for close",
        "decision: approve",
        "gets closed 1",
        "says Done.",
        "completed",
    ]
    assert (accepted.count(True), writes.finished) == (1, [1])


@pytest.mark.parametrize(
    ("marks", "gated"),
    [
        ({}, False),
        ({"effect": "read"}, False),
        ({"effect": "write"}, True),
        ({"effect": "update"}, True),
        ({"destructive": True}, True),
    ],
)
async def test_which_tools_are_gated(serve, marks, gated):
    close = tool(lambda: "ran", name="close", **marks)
    model = ScriptedModel(call("close"), "Done.")

    chat = await (await serve(create_agent(instructions="", model=model, tools=[close]))).ask("Go")

    assert outputs(chat) == [DENIED if gated else "ran"]


async def test_no_answer_in_time_denies(start, writes):
    _, chat = await start(approval=ApprovalPolicy(timeout_ms=1000))
    pending = await chat.until(PENDING)

    await chat.finish()

    assert transcript(chat) == [
        "calls close(ticket=1)",
        "asks for close",
        "decision: expired",
        f"gets {DENIED}",
        "says Done.",
        "completed",
    ]
    assert writes.started == []
    assert not await chat.decide(pending, True)


async def test_cancel_denies(start, writes):
    _, chat = await start()
    await chat.until(PENDING)

    await chat.cancel()
    await chat.finish()

    assert transcript(chat) == [
        "calls close(ticket=1)",
        "asks for close",
        "decision: cancelled",
        f"gets {DENIED}",
        "incomplete: cancelled",
    ]
    assert writes.started == []


async def test_only_the_owner_decides_or_cancels(start, writes):
    client, chat = await start()
    pending = await chat.until(PENDING)
    body = {"streamId": chat.stream_id, "approvalId": pending["approval_id"], "decision": "approve"}

    for route in ("approve", "cancel"):
        with pytest.raises(ApiError, match="HTTP 403: Forbidden"):
            await client.as_user("eve").request("POST", route, json=body)
    with pytest.raises(ApiError, match="HTTP 404: Approval not found or already settled"):
        await client.request("POST", "approve", json=body | {"approvalId": "other"})
    assert await client.request("POST", "approve", json=body) == {"decision": "approve"}
    await chat.finish()
    with pytest.raises(ApiError, match="HTTP 404: Stream not found or already completed"):
        await client.request("POST", "approve", json=body)
    assert await client.request("POST", "cancel", json=body) == {"cancelled": True}


async def test_writes_are_asked_for_and_run_one_by_one(start, writes):
    tickets = 1, "two", 3, 4
    _, chat = await start([call("close", ticket=n) for n in tickets], "Done.")

    def decide(pending):
        assert writes.finished == ([] if pending["args"] == {"ticket": 1} else [1])
        return pending["args"] != {"ticket": 3}

    await chat.finish(decide)

    assert transcript(chat) == [
        *(f"calls close(ticket={n!r})" for n in tickets),
        *("asks for close", "decision: approve", "gets closed 1"),
        "gets error: Invalid arguments for close: ticket: Expected `int`, got `str`",
        *("asks for close", "decision: deny", f"gets {DENIED}"),
        *("asks for close", "decision: approve", "gets closed 4"),
        "says Done.",
        "completed",
    ]
    assert writes.finished == [1, 4]


async def test_the_gate_can_be_switched_off(start, writes):
    _, chat = await start(approval=ApprovalPolicy(require_for_destructive=False))

    assert transcript(await chat.finish()) == [
        "calls close(ticket=1)",
        "gets closed 1",
        "says Done.",
        "completed",
    ]
    assert writes.finished == [1]


async def test_a_write_is_stored_first_and_outlasts_cancel(start, writes):
    writes.hold()
    client, chat = await start([call("close", ticket=1), call("close", ticket=2)])
    await chat.decide(await chat.until(PENDING), True)
    await writes.running.wait()
    assert (await client.thread(chat.thread_id))["messages"][-1]["toolCalls"][0]["name"] == "close"

    await chat.cancel()
    writes.release()
    await chat.finish()

    assert (chat.reason, writes.finished) == ("cancelled", [1])
    assert outputs(chat) == ["closed 1", "The tool was not run, because the run ended first."]


async def test_a_write_that_cannot_be_stored_does_not_run(start, writes, impatient):
    class Failing(MemoryThreadStore):
        async def add_messages(self, *arguments):
            raise OSError("password=secret")

    _, chat = await start(thread_store=Failing())

    await chat.finish(approve=True)

    assert (chat.error, writes.started) == ("Thread operation failed", [])


async def test_a_write_that_times_out_has_an_unknown_outcome(start, writes):
    writes.hold()
    _, chat = await start(limits=Limits(tool_call_timeout_ms=50))

    await chat.finish(approve=True)

    assert transcript(chat) == [
        "calls close(ticket=1)",
        "asks for close",
        "decision: approve",
        f"gets error: {TIMED_OUT} {UNKNOWN}",
        "says Done.",
        "completed",
    ]
    assert writes.started == [1]


def test_a_timeout_given_in_seconds_is_refused():
    with pytest.raises(ConfigError, match=r"ApprovalPolicy\.timeout_ms: Expected `int` >= 1000"):
        ApprovalPolicy(timeout_ms=60)
