"""Runs at the moments when something else gives way: a store, a slot, a token or an instance."""

import asyncio
from dataclasses import replace

import pytest

from appkit import ApprovalPolicy, Limits, create_agent
from appkit.client import ApiError
from appkit.core.messages import new_id
from appkit.errors import Unavailable
from appkit.runtime import recorder, runs, stream
from appkit.stores import timing
from appkit.stores.lease import Lease
from appkit.testing import ScriptedModel, call
from tests.support.chats import DELTA, lines, outputs, resumed
from tests.support.restarts import TOKEN, Desk, shut_down, waiting

CLOSE = call("close", ticket=1)


def delegating(writes, *replies):
    child = create_agent(instructions="", model=ScriptedModel(CLOSE, "Shut."), tools=[writes.tool])
    model = ScriptedModel(call("agent-child", input="Close it"), *replies)
    return create_agent(instructions="", model=model, agents={"child": child})


async def test_a_cancel_that_cannot_be_stored_is_not_said_to_have_worked(launch, monkeypatch):
    async def slow_to_fail(self):
        await asyncio.sleep(2 * stream.STOP_WAIT_SECONDS)
        raise Unavailable("The database is locked.")

    chat = await waiting(client := await launch(CLOSE))
    with monkeypatch.context() as locked:
        locked.setattr(stream, "STOP_WAIT_SECONDS", 0.01)
        locked.setattr(Lease, "take", slow_to_fail)
        with pytest.raises(ApiError, match="HTTP 503"):
            await client.request("POST", "cancel", json={"streamId": chat.stream_id})

    await chat.cancel()
    assert (await chat.finish()).reason == "cancelled"


async def test_a_run_never_takes_up_the_log_of_the_one_before_it(launch, database):
    old = await launch(["Half", asyncio.Event()])
    await (await old.chat("First")).until(DELTA)
    await shut_down(old)
    # What the next run on the thread finds, if the first ends just after the thread was read.
    database.sql(f"UPDATE ledger SET id = '{(second := new_id())}'")

    client = await launch("Never")

    assert "Send it again" in (await (await resumed(client, second)).finish()).error
    assert client.model.requests == []


async def test_a_write_waits_for_the_next_process_while_this_one_drains(launch, writes):
    go = asyncio.Event()
    tools = [replace(writes.tool, effect=None)]
    old = await launch(["Hm", go, CLOSE], tools=tools)
    await (chat := await old.chat("Go")).until(DELTA)

    draining = asyncio.create_task(old.app.agents.supervisor.drain())
    go.set()
    await draining

    assert writes.started == []
    await launch("Done.", tools=tools, after=old)
    assert (outputs(await chat.finish()), writes.started) == (["closed 1"], [1])


async def test_an_outage_that_outlasts_a_runs_patience_does_not_end_it(
    launch, monkeypatch, impatient
):
    attempt, failures = Lease._write_once, [Unavailable("The database is away.")]

    async def once(self, *given, **more):
        if failures:
            raise failures.pop()
        await attempt(self, *given, **more)

    client = await launch("Lost", "Kept")
    monkeypatch.setattr(Lease, "_write_once", once)

    chat = await client.ask("Go")

    assert (chat.text, await lines(client, chat.thread_id)) == (
        "Kept",
        ["user: Go", "assistant: Kept (completed)"],
    )


async def test_an_answer_is_stored_with_its_outcome_whenever_a_save_falls(launch, monkeypatch):
    add = recorder.Recorder.add

    def add_and_save(self, message):
        add(self, message)
        self.start_saving()

    monkeypatch.setattr(recorder.Recorder, "add", add_and_save)
    chat = await (client := await launch("Whole")).ask("Go")

    assert await lines(client, chat.thread_id) == ["user: Go", "assistant: Whole (completed)"]


@pytest.mark.parametrize("approver", ["with a token", "without"])
async def test_an_old_readers_token_is_not_the_one_that_is_used(launch, monkeypatch, approver):
    def tools(plugins):
        return {"who": replace(plugins.desk.toolkit()["desk.whoami"], effect="write")}

    app = await launch(call("who"), "Done.", tools=tools, plugins=[Desk()])
    tokens = iter(["stale-" + TOKEN])
    ann = type(app)(str(app.url), lambda: as_ann(next(tokens, TOKEN)))
    chat = await waiting(ann)
    if lingering := app.app.agents.supervisor.live.get(chat.stream_id):
        await lingering.done
    if approver == "without":
        monkeypatch.setattr(runs, "FRESH_SECONDS", 0.2)
        await asyncio.sleep(runs.FRESH_SECONDS)

    await (ann if approver == "with a token" else app.as_user("ann")).decide(chat.pending, True)

    assert outputs(await chat.finish()) == ["true"]


async def as_ann(token):
    return {"X-Forwarded-User": "ann", "X-Forwarded-Access-Token": token}


async def test_a_sub_agents_approval_expires_though_its_agent_is_gone(launch, writes):
    policy = ApprovalPolicy(timeout_ms=1000)
    chat = await waiting(old := await launch(agent=delegating(writes), approval=policy))

    await launch(name="other", after=old)

    assert (await chat.until("appkit.approval_resolved"))["decision"] == "expired"


async def test_time_in_the_queue_for_a_slot_does_not_count_against_a_sub_agent(launch, writes):
    limits = Limits(max_concurrent_streams_per_user=1, tool_call_timeout_ms=1000)
    go = asyncio.Event()
    client = await launch(agent=delegating(writes, ["Hm", go], "Done."), limits=limits)
    chat = await waiting(client)
    await (await client.chat("Busy")).until(DELTA)

    await chat.decide(chat.pending, True)
    asyncio.get_running_loop().call_later(1.2, go.set)

    assert outputs(await chat.finish()) == ["Shut.", "closed 1"]


async def test_an_idle_instance_expires_a_run_that_a_reader_asks_for(launch, monkeypatch):
    monkeypatch.setattr(timing, "KEEP_SECONDS", -timing.LEASE_SECONDS)
    monkeypatch.setattr(timing, "SWEEP_SECONDS", 0.1)
    idle = await launch("Left open.")
    await idle.request("GET", "threads")
    chat = await waiting(old := await launch(CLOSE, approval=ApprovalPolicy(timeout_ms=1000)))
    await shut_down(old)

    chat = await resumed(idle, chat.stream_id)

    assert (await chat.until("appkit.approval_resolved"))["decision"] == "expired"


async def test_a_thread_that_cannot_be_read_is_deleted_with_its_waiting_run(launch, database):
    chat = await waiting(client := await launch(CLOSE))
    database.sql("UPDATE steps SET messages = 'broken'")

    assert await client.request("DELETE", f"threads/{chat.thread_id}") == {"deleted": True}

    assert (await client.approvals(), database.sql("SELECT count(*) FROM ledger")) == ([], "0")
