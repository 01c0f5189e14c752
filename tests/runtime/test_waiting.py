"""Runs that wait for people, and wake to an app that may have changed meanwhile."""

import asyncio
from dataclasses import replace

import pytest

from appkit import ApprovalPolicy, Limits, ToolContext, WorkspaceError, create_agent, tool
from appkit.client import ApiError
from appkit.runtime import recovery, steps
from appkit.testing import ScriptedModel, call
from tests.support.chats import DELTA, PENDING, kinds, lines, outputs, resumed
from tests.support.restarts import TOKEN, Desk, waiting
from tests.support.writes import DENIED, Writes


def results(thread):
    return [m for m in thread["messages"] if m["role"] == "tool"]


async def test_a_hundred_may_wait_and_take_no_slot_or_task(launch, writes):
    limits = Limits(max_concurrent_streams_per_user=1)
    client = await launch(*[call("close", ticket=1)] * 100, "Hi", "Denied", "Hi", limits=limits)
    chats = [await waiting(client) for _ in range(100)]
    for chat in chats:
        chat.disconnect()

    with pytest.raises(ApiError, match="HTTP 429: You have 100 runs that are waiting"):
        await client.chat("One more")
    assert (await client.as_user("bob").ask("Go")).text == "Hi"
    assert not client.app.agents.supervisor.live.keys() & {chat.stream_id for chat in chats}
    await chats[0].decide(chats[0].pending, False)
    assert (await chats[0].finish()).text == "Denied"
    assert (await client.ask("One more")).text == "Hi"


async def test_only_so_many_wait_in_memory(launch, monkeypatch):
    monkeypatch.setattr("appkit.runtime.waiting.LINGER_SECONDS", 1000)
    monkeypatch.setattr("appkit.runtime.waiting.LINGER_WHILE_READ_SECONDS", 1000)
    monkeypatch.setattr("appkit.runtime.waiting.MAX_LINGERING", 2)
    client = await launch(*[call("close", ticket=1)] * 3, "Done.")
    *first, last = [await waiting(client) for _ in range(3)]

    assert client.app.agents.supervisor.live.keys() == {chat.stream_id for chat in first}
    await last.decide(last.pending, True)
    assert (await last.finish()).text == "Done."


async def test_a_run_that_wakes_queues_for_a_slot_on_any_instance(launch, writes):
    go, limits = asyncio.Event(), Limits(max_concurrent_streams_per_user=1)
    a = await launch(
        call("close", ticket=1), call("close", ticket=2), ["Hm", go], "Ok", limits=limits
    )
    b = await launch("Ok", limits=limits)
    first, second = await waiting(a), await waiting(a)
    busy = await a.chat("Go")
    await busy.until(DELTA)

    assert await first.decide(first.pending, True)
    assert await (await resumed(b, second.stream_id)).decide(second.pending, True)
    await second.until("appkit.approval_resolved")
    assert writes.started == []
    go.set()

    assert [(await chat.finish()).text for chat in (first, second)] == ["Ok", "Ok"]
    assert sorted(writes.finished) == [1, 2]


async def test_an_approval_expires_with_nobody_connected_and_after_a_restart(launch, writes):
    old = await launch(call("close", ticket=1), approval=ApprovalPolicy(timeout_ms=1000))
    chat = await waiting(old)
    chat.disconnect()
    told = asyncio.Event()

    client = await launch(lambda request: told.set() or "Left open.", after=old)
    await told.wait()

    assert not await chat.decide(chat.pending, True)
    assert ((await chat.finish()).text, writes.started) == ("Left open.", [])
    [result] = results(await client.thread(chat.thread_id))
    assert (result["content"], result["disposition"]) == (DENIED, "expired")
    assert result["approval"].keys() == {"decision", "decidedAt"}


async def test_each_call_says_what_became_of_it(launch):
    def fail():
        raise WorkspaceError("Refused.")

    def lose():
        raise WorkspaceError("No answer.", in_doubt=True)

    stuck, close = asyncio.Event(), Writes().tool
    hang = {"read": "read", "unmarked": None}
    tools = [
        close,
        tool(fail),
        tool(lose),
        *(tool(stuck.wait, name=n, effect=e) for n, e in hang.items()),
    ]
    first = [call("close", ticket=1), call("close", ticket=2), call("fail"), call("lose")]
    second = [call("read"), call("unmarked"), call("close", ticket=3)]
    client = (await launch(first, second, [call("close", ticket=4)] * 2, tools=tools)).as_user(
        "ann"
    )
    chat = await client.chat("Go")
    for approve in (True, False):
        await chat.decide(await chat.until(PENDING), approve)
    while len(chat.tool_calls) < 7:
        await anext(chat)
    await chat.cancel()
    asked = await client.chat("Again", thread_id=chat.thread_id)
    await asked.until(PENDING)
    await asked.cancel()

    stored = results(await client.thread(chat.thread_id))
    told = [use.disposition for c in (chat, asked) for use in (await c.finish()).tool_calls]
    assert (
        told
        == [m["disposition"] for m in stored]
        == [
            *("ok", "denied", "error", "unknown"),
            *("cancelled", "unknown", "not_run"),
            *("cancelled", "not_run"),
        ]
    )
    verdicts = [
        (m["approval"]["decision"], m["approval"].get("decidedBy"))
        for m in stored
        if "approval" in m
    ]
    assert verdicts == [("approve", "ann"), ("deny", "ann"), ("cancelled", None)]


async def test_a_sub_agents_write_is_on_record_before_it_starts_and_runs_alone(launch, writes):
    reading, read = asyncio.Event(), asyncio.Event()
    writes.hold()

    @tool(effect="read")
    async def look() -> str:
        reading.set()
        await read.wait()
        return "seen"

    child = ScriptedModel([reading, call("close", ticket=1)], "Closed.")
    below = {"child": create_agent(instructions="", model=child, tools=[writes.tool])}
    model = ScriptedModel([call("agent-child", input="Close it"), call("look")], "Done.")
    client = await launch(
        agent=create_agent(instructions="", model=model, tools=[look], agents=below)
    )
    chat = await waiting(client)

    async def said(**query):
        thread = await client.request("GET", f"threads/{chat.thread_id}", params=query)
        return [(m["role"], m["content"], "parentCallId" in m) for m in thread["messages"]]

    await chat.decide(chat.pending, True)
    await chat.until("appkit.approval_resolved")
    assert writes.started == []
    read.set()
    await writes.running.wait()
    assert await said(steps="all") == [
        *(("user", "Go", False), ("assistant", "", False)),
        *(("user", "Close it", True), ("assistant", "", True), ("tool", "seen", False)),
    ]
    writes.release()
    await chat.finish()
    assert [text for _, text, _ in await said()] == ["Go", "", "Closed.", "seen", "Done."]


@tool(effect="destructive", name="close")
def close_by_name(ticket: str) -> str:
    raise AssertionError


@pytest.mark.parametrize(
    ("tools", "why"),
    [([], "the agent has lost it"), ([close_by_name], "it has changed since it was approved")],
)
async def test_an_approved_call_that_no_longer_fits_is_not_run(launch, tools, why):
    chat = await waiting(old := await launch(call("close", ticket=1)))
    await launch("Sorry.", tools=tools, after=old)

    await chat.decide(chat.pending, True)

    [use] = (await chat.finish()).tool_calls
    assert use.disposition == "not_run" and why in use.output


async def test_a_decision_binds_to_the_arguments_that_were_shown(launch, database, writes):
    chat = await waiting(await launch(call("close", ticket=1), "Sorry."))
    database.sql("""UPDATE steps SET messages = replace(messages, '"ticket":1', '"ticket":2')""")

    await chat.decide(chat.pending, True)

    assert "its arguments have changed" in outputs(await chat.finish())[0]
    assert writes.started == []


async def test_a_tool_that_is_no_longer_gated_still_waits_for_its_answer(launch, writes):
    chat = await waiting(old := await launch(call("close", ticket=1)))
    await launch("Fine.", tools=[replace(writes.tool, effect="read")], after=old)

    await chat.decide(chat.pending, False)

    assert (outputs(await chat.finish()), writes.started) == ([DENIED], [])


async def test_a_run_stays_queued_until_its_agent_is_there(launch, writes):
    chat = await waiting(old := await launch(call("close", ticket=1)))
    client = await launch(name="other", after=old)

    assert await chat.decide(chat.pending, True)
    await chat.until("appkit.approval_resolved")
    assert (writes.started, (await client.thread(chat.thread_id))["state"]) == ([], "running")
    agent = create_agent(instructions="", model=ScriptedModel("Done."), tools=[writes.tool])
    await client.app.agents.register("agent", agent)

    assert ((await chat.finish()).text, writes.finished) == ("Done.", [1])


async def test_a_run_that_is_queued_too_long_is_ended(launch, monkeypatch):
    old = await launch(["Half", asyncio.Event()])
    await (chat := await old.chat("Go")).until(DELTA)
    monkeypatch.setattr(recovery, "MAX_QUEUED_MS", 0)

    client = await launch(after=old)

    assert ((await chat.finish()).reason, chat.text) == ("interrupted", "Half")
    assert await lines(client, chat.thread_id) == ["user: Go", "assistant: Half (interrupted)"]


async def test_a_new_message_interrupts_a_run_that_waits(launch, writes):
    client = await launch(call("close", ticket=1), "Fine.")
    chat = await waiting(client)

    assert (await client.ask("Never mind", thread_id=chat.thread_id)).text == "Fine."

    assert not await chat.decide(chat.pending, True)
    assert ((await chat.finish()).reason, writes.started) == ("interrupted", [])


async def test_deleting_a_thread_leaves_nothing_of_its_waiting_run(launch, database):
    client = await launch(call("close", ticket=31337))
    chat = await waiting(client)

    await client.request("DELETE", f"threads/{chat.thread_id}")

    database.sql("DELETE FROM audit")
    database.sql("DELETE FROM audit_arguments")
    assert ":31337" not in database.dump()
    assert database.sql("SELECT count(*) FROM ledger") == "0"


@tool(effect="read")
async def ask_workspace(ctx: ToolContext):
    return await ctx.workspace.request("GET", "/api/2.0/preview/scim/v2/Me")


async def cut_off_from_its_token(launch, reply):
    """A run of Ann's, on an app that has never seen her token."""
    options = {"tools": lambda p: {**p.desk.toolkit(), "ask": ask_workspace}, "plugins": [Desk()]}
    old = await launch(["Hm", asyncio.Event()], **options)
    await (chat := await old.as_user("ann", TOKEN).chat("Go")).until(DELTA)
    chat.disconnect()
    client = (await launch(reply, "Done.", after=old, **options)).as_user("ann")
    return client, await resumed(client, chat.stream_id)


async def test_a_plugins_tool_waits_for_the_owner_and_nobody_else(launch):
    client, chat = await cut_off_from_its_token(launch, call("desk.whoami"))
    await chat.until("appkit.waiting")

    with pytest.raises(ApiError, match="403"):
        await resumed(client.as_user("eve", "token-of-eve"), chat.stream_id)
    await resumed(client.as_user("ann", TOKEN), chat.stream_id)

    assert outputs(await chat.finish()) == ["true"]


async def test_a_call_whose_user_never_comes_back_is_not_run(launch, monkeypatch):
    monkeypatch.setattr(steps, "SIGN_IN_MS", 100)
    _, chat = await cut_off_from_its_token(launch, call("desk.whoami"))

    [use] = (await chat.finish()).tool_calls

    assert (use.output, use.disposition) == (steps.NO_TOKEN, "not_run")


async def test_any_other_tool_runs_and_cannot_act_as_the_app(launch):
    _, chat = await cut_off_from_its_token(launch, call("ask"))

    assert outputs(await chat.finish())[0].startswith("Missing user token")
    assert "appkit.waiting" not in kinds(chat)


async def test_a_service_that_runs_tools_itself_is_not_called_again(launch):
    class Hosting(ScriptedModel):
        hosts_tools = True

    agent = create_agent(instructions="", model=Hosting(["Hm", asyncio.Event()], "Again"))
    await (chat := await (old := await launch(agent=agent)).chat("Go")).until(DELTA)

    await launch(agent=agent, after=old)

    assert ((await chat.finish()).reason, len(agent.model.requests)) == ("interrupted", 1)


async def test_an_ephemeral_run_waits_in_memory_and_leaves_no_content(launch, database, writes):
    model = ScriptedModel(["Whisper", call("close", ticket=31337)], "Other", "Whisper")
    agent = create_agent(instructions="", model=model, tools=[writes.tool], ephemeral=True)
    client = await launch(agent=agent, limits=Limits(max_concurrent_streams_per_user=1))
    chat = await client.chat("Whisper")
    pending = await chat.until(PENDING)
    dumps = database.dump()

    assert (await client.ask("It takes no slot")).text == "Other"
    await chat.decide(pending, True)

    assert ((await chat.finish()).status, writes.finished) == ("completed", [31337])
    assert "Whisper" not in (dumps := dumps + database.dump()) and ":31337" not in dumps


async def test_a_reader_passes_over_events_of_a_later_version(launch, database):
    chat = await waiting(old := await launch(["Hm", call("close", ticket=1)]))
    database.sql("""UPDATE journal SET events = replace(events, '"Text"', '"Song","key":"C"')""")
    client = await launch("Done.", after=old)

    again = await (await resumed(client, chat.stream_id)).finish(approve=True)

    assert (again.text, outputs(again)) == ("Done.", ["closed 1"])
