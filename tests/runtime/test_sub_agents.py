"""Agents that delegate."""

import asyncio

import pytest

from appkit import (
    ApprovalPolicy,
    Finish,
    Limits,
    ModelError,
    ToolContext,
    Usage,
    tool,
)
from appkit.client import Chat
from appkit.testing import ScriptedModel, call
from tests.support.agents import agent
from tests.support.chats import PENDING, items, outputs, transcript
from tests.support.projects import write
from tests.support.writes import DENIED, TIMED_OUT, Writes


def parent_of(child, *, times=1):
    return agent([call("agent-child", input="Do it")] * times, "Done.", agents={"child": child})


async def test_a_child_works_apart_as_the_same_user(serve):
    @tool
    async def whoami(ctx: ToolContext) -> str:
        return f"{ctx.user_id} via {ctx.agent}"

    child = agent(call("whoami"), ["Found.", Finish(usage=Usage(5, 2))], tools=[whoami])
    parent = parent_of(child)
    client = (await serve(parent)).as_user("ada")

    chat = await client.ask("Secret question")

    assert transcript(chat) == [
        "calls agent-child(input='Do it')",
        "[child] calls whoami()",
        "[child] gets ada via child",
        "[child] says Found.",
        "gets Found.",
        "says Done.",
        "completed",
    ]

    assert [m.content for m in child.model.requests[0].messages] == ["Do it"]
    assert parent.model.requests[0].tools.get("agent-child").description == "Be brief."
    delegation, inner_call = items(chat, "function_call")
    origin = {"agent": "child", "parent_call_id": delegation["call_id"]}
    [said] = [e for e in chat.events if e["type"] == "appkit.subagent.delta"]
    assert said["delta"] == "Found." and origin.items() <= said.items()
    assert origin.items() <= inner_call.items()
    assert chat.usage["total_tokens"] == 7
    assert len((await client.thread(chat.thread_id))["messages"]) == 4


async def test_markdown_and_code_delegate_to_each_other(serve, tmp_path):
    code = "from appkit import create_agent\nagent = create_agent(instructions='', agents=['c'])"
    files = {"a/agent.md": "---\nagents: [b, b]\n---\n", "b/agent.py": code, "c/agent.md": "Hi"}
    write(tmp_path / "server/agents", files)
    model = ScriptedModel(call("agent-b", input="1"), call("agent-c", input="2"), "c", "b", "a")

    chat = await (await serve(model=model)).ask("Go")

    assert transcript(chat) == [
        "calls agent-b(input='1')",
        "[b] calls agent-c(input='2')",
        "[c] says c",
        "[b] gets c",
        "[b] says b",
        "gets b",
        "says a",
        "completed",
    ]


async def test_a_grandchilds_write_needs_approval(serve):
    writes = Writes()
    grandchild = agent(call("close", ticket=1), "Closed.", tools=[writes.tool])
    delegation = call("agent-grandchild", input="Close it")
    child = agent(delegation, "It is closed.", agents={"grandchild": grandchild})
    chat = await (await serve(parent_of(child))).chat("Go")

    pending = await chat.until(PENDING)
    assert writes.started == []
    await chat.decide(pending, True)

    assert transcript(await chat.finish()) == [
        "calls agent-child(input='Do it')",
        "[child] calls agent-grandchild(input='Close it')",
        "[grandchild] calls close(ticket=1)",
        "asks for close",
        "decision: approve",
        "[grandchild] gets closed 1",
        "[grandchild] says Closed.",
        "[child] gets Closed.",
        "[child] says It is closed.",
        "gets It is closed.",
        "says Done.",
        "completed",
    ]
    assert writes.finished == [1]


async def test_one_of_two_approvals_is_still_open_after_a_refresh(serve):
    writes = Writes()
    child = agent(call("close", ticket=1), call("close", ticket=2), "A", "B", tools=[writes.tool])
    client = await serve(parent_of(child, times=2))
    chat = await client.chat("Go")
    first, second = await chat.until(PENDING), await chat.until(PENDING)
    await chat.decide(first, False)
    chat.disconnect()

    again = Chat(client, await client.open("GET", f"streams/{chat.stream_id}"))
    resolved = await again.until("appkit.approval_resolved")

    assert second in again.events and resolved["approval_id"] == first["approval_id"]
    assert await again.decide(second, True)
    assert ((await again.finish()).status, writes.finished) == ("completed", [2])


async def test_depth_is_limited(serve):
    deepest = agent()
    client = await serve(parent_of(parent_of(deepest)), limits=Limits(max_sub_agent_depth=1))

    chat = await client.ask("Go")

    assert outputs(chat)[1].startswith("Sub-agent depth exceeded (limit 1). Raise Agents(limits=")
    assert (deepest.model.requests, chat.status) == ([], "completed")


async def test_the_budget_is_shared(serve):
    ran = []
    ping = tool(lambda: ran.append(1), name="ping")
    child = agent(*[call("ping")] * 9, tools=[ping])

    chat = await (await serve(parent_of(child), limits=Limits(max_tool_calls=3))).ask("Go")

    assert chat.error.startswith("Tool-call budget exhausted (limit 3).")
    assert len(ran) == 2 and None not in outputs(chat)


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (ModelError("Overloaded."), "Sub-agent 'child' failed: Overloaded."),
        (["Half", Finish("length")], "stopped short (max_output_tokens). It had said: Half"),
    ],
)
async def test_the_parent_is_told_when_a_child_falls_short(serve, reply, told):
    chat = await (await serve(parent_of(agent(reply)))).ask("Go")

    assert chat.tool_calls[0].is_error and told in outputs(chat)[0]
    assert chat.status == "completed"


async def test_cancel_reaches_a_child_but_waits_for_its_write(serve):
    writes = Writes()
    writes.hold()
    child = agent(call("close", ticket=1), tools=[writes.tool])
    chat = await (await serve(parent_of(child))).chat("Go")
    await chat.decide(await chat.until(PENDING), True)
    await writes.running.wait()

    await chat.cancel()
    writes.release()
    await chat.finish()

    assert transcript(chat) == [
        "calls agent-child(input='Do it')",
        "[child] calls close(ticket=1)",
        "asks for close",
        "decision: approve",
        "[child] gets closed 1",
        "gets error: The tool was cancelled before it finished.\n"
        'Before that, the sub-agent ran: close({"ticket":1}) -> closed 1',
        "incomplete: cancelled",
    ]
    assert (writes.finished, len(child.model.requests)) == ([1], 1)


async def test_a_childs_timeout_leaves_out_the_wait_for_approval(serve):
    child = agent(call("close", ticket=1), "Denied.", tools=[Writes().tool])
    policy = {
        "limits": Limits(tool_call_timeout_ms=700),
        "approval": ApprovalPolicy(timeout_ms=1000),
    }
    chat = await (await serve(parent_of(child), **policy)).chat("Go")
    await chat.until(PENDING)

    assert transcript(await chat.finish()) == [
        "calls agent-child(input='Do it')",
        "[child] calls close(ticket=1)",
        "asks for close",
        "decision: expired",
        f"[child] gets {DENIED}",
        "[child] says Denied.",
        "gets Denied.",
        "says Done.",
        "completed",
    ]


async def test_a_child_that_hangs_times_out(serve):
    client = await serve(parent_of(agent(asyncio.Event())), limits=Limits(tool_call_timeout_ms=50))

    chat = await client.ask("Go")

    assert transcript(chat) == [
        "calls agent-child(input='Do it')",
        f"gets error: Sub-agent 'child' failed: {TIMED_OUT}",
        "says Done.",
        "completed",
    ]
