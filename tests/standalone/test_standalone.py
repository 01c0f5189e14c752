"""`run_agent`, with no app."""

import asyncio
import gc
import re
import runpy
import subprocess
import sys
import threading
from contextlib import aclosing
from dataclasses import dataclass
from decimal import Decimal

import pytest
from aiohttp import web

from appkit import (
    ConfigError,
    Documents,
    Finish,
    ModelError,
    Plugin,
    RequestedCall,
    RunFailed,
    Server,
    ToolContext,
    Usage,
    create_agent,
    events,
    run_agent,
    run_agent_sync,
    stream_agent,
    tool,
)
from appkit.runtime.stream import Stream
from appkit.testing import ScriptedModel, call
from tests.standin.models import CLAUDE, delta, says
from tests.support.agents import agent
from tests.support.machine import REPOSITORY
from tests.support.projects import write


class Tally(Plugin):
    name = "tally"

    def __init__(self):
        self.steps = []

    async def setup(self, app):
        self.steps.append("setup")

    async def shutdown(self):
        self.steps.append("shutdown")

    @tool(effect="write")
    def add(self, what: str) -> None:
        self.steps.append(what)


async def test_sub_agents_share_plugins_and_nothing_is_gated():
    def tools(plugins):
        return plugins.tally.toolkit()

    child = agent(call("tally.add", what="child"), ["", Finish(usage=Usage(3, 4))], tools=tools)
    script = call("tally.add", what="parent"), call("agent-c", input="Go"), "Done."
    parent, tally = agent(*script, tools=tools, agents={"c": child}), Tally()
    messages = [{"role": "system", "content": "Also."}, {"role": "user", "content": "Go"}]

    result = await run_agent(parent, messages, plugins=[tally])

    assert tally.steps == ["setup", "parent", "child", "shutdown"]
    assert (result.text, result.status, result.usage.total_tokens) == ("Done.", "completed", 7)
    assert [c.name for c in result.tool_calls] == ["tally.add", "agent-c", "tally.add"]
    assert re.search(r"(?s)\nBe brief\.\n.*\nAlso\.$", parent.model.requests[0].system)


async def test_overlapping_runs_set_a_plugin_up_once():
    go, tally = asyncio.Event(), Tally()
    both = agent([go, "a"], lambda request: go.set() or "b")

    await asyncio.gather(*(run_agent(both, "Go", plugins=[tally]) for _ in range(2)))

    assert tally.steps == ["setup", "shutdown"]


async def test_failures_raise_and_short_answers_say_so():
    with pytest.raises(RunFailed, match="Overloaded") as failure:
        await run_agent(agent(["Half", ModelError("Overloaded.")]), "Go")
    short = await run_agent(agent(["Half", Finish("length")]), "Go")

    assert failure.value.result.text == short.text == "Half"
    assert (short.status, short.reason) == ("incomplete", "max_output_tokens")
    with pytest.raises(ConfigError, match=r"'server' needs an app\. Use create_app instead"):
        await run_agent(agent(), "Go", plugins=[Server()])
    with pytest.raises(ConfigError, match=r"Invalid enum value 'human' - at `\$\[0\]\.role`"):
        await run_agent(agent(), [{"role": "human", "content": "Go"}])


@dataclass
class Price:
    euros: Decimal


async def test_the_output_is_of_the_agents_type_or_else_the_run_raises():
    exact = RequestedCall("final_answer", '{"euros": 0.10000000000000000001}')

    result = await run_agent(agent(["Here it is.", exact], output=Price), "Go")

    assert result.output == Price(Decimal("0.10000000000000000001"))
    assert (await run_agent(agent("Hi"), "Go")).output is None
    with pytest.raises(RunFailed) as failure:
        await run_agent(agent([Finish("content_filter")], output=Price), "Go")
    assert failure.value.result.output is None and failure.value.result.status != "completed"


def test_a_type_checker_knows_the_type_of_the_output(tmp_path):
    program = """
        from dataclasses import dataclass
        from typing import Any, assert_type

        from appkit import RunResult, create_agent, run_agent, run_agent_sync, run_batch_sync

        @dataclass
        class Price:
            euros: float

        agent = create_agent(instructions="", output=Price)
        many = create_agent(instructions="", output=list[Price], agents={"one": agent})
        schema = create_agent(instructions="", output={"type": "object"})

        async def main() -> RunResult:
            assert_type(run_agent_sync(many, "").output, list[Price])
            assert_type(run_agent_sync(schema, "").output, Any)
            assert_type(run_batch_sync(agent, ["", {"messages": ""}])[0].output, Price | None)
            result = await run_agent(agent, "", inputs={"a": 1})
            result.output.dollars
            return result
        """
    write(tmp_path, {"program.py": program})
    command = [sys.executable, "-m", "mypy", "--no-error-summary", tmp_path / "program.py"]

    # From the repository, so that it is as strict as `make lint`, and shares its cache.
    report = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True).stdout

    [problem] = report.splitlines()
    assert '"Price" has no attribute "dollars"' in problem


async def test_inputs_and_files_go_in_and_files_and_sources_come_out(tmp_path):
    @tool(effect="read")
    def shout(ctx: ToolContext) -> Documents:
        for file in ctx.files:
            ctx.attach(f"loud-{file.name}", file.read_sync().upper())
        return Documents([{"text": "A", "title": "Unused"}, {"text": "B", "title": "Used"}])

    model = ScriptedModel(call("shout"), "See [2].")
    definition = create_agent(
        instructions=lambda ctx: f"Help {ctx.inputs['team']}.", model=model, tools=[shout]
    )
    files = [write(tmp_path, {"a.txt": "one"}) / "a.txt", ("b.txt", b"two")]

    result = await run_agent(definition, "", inputs={"team": "sales"}, files=files)

    assert "Help sales." in model.requests[0].system
    made = [(file.name, file.read_sync()) for file in result.files]
    assert made == [("loud-a.txt", b"ONE"), ("loud-b.txt", b"TWO")]
    assert [source.title for source in result.sources] == ["Used"]


async def test_leaving_a_stream_cancels_its_run(workspace, models):
    models.will([delta(content="Once"), asyncio.Event()])

    async with aclosing(stream_agent(create_agent(instructions="", model=CLAUDE), "Go")) as stream:
        started, text = await anext(stream), await anext(stream)

    await models.hung_up.wait()
    assert (type(started), text) == (events.Started, events.Text("Once"))


async def test_the_synchronous_form_works_inside_a_running_loop():
    assert run_agent_sync(agent("Hi"), "Go").text == "Hi"


async def test_an_agent_from_a_folder_has_its_skills(tmp_path):
    source = """
        from appkit import create_agent
        from appkit.testing import ScriptedModel
        agent = create_agent(instructions="", model=ScriptedModel("Hi"), skills=["shared"])
        """
    files = {
        f"{at}/SKILL.md": f"---\nname: {at.split('/')[-1]}\ndescription: D\n---"
        for at in ("skills/shared", "a/skills/own")
    }
    folder = write(tmp_path / "project/server/agents", {"a/agent.py": source, **files})
    found = runpy.run_path(str(folder / "a/agent.py"))["agent"]

    await run_agent(found, "Go")

    assert "- **own**: D\n- **shared**: D\n" in found.model.requests[0].system


async def test_a_thousand_runs_use_one_connection_and_leave_nothing(workspace, models, monkeypatch):
    ports, stream = set(), models.stream

    async def noting_port(request: web.Request, chunks):
        ports.add(request.transport.get_extra_info("peername"))
        return await stream(request, chunks)

    monkeypatch.setattr(models, "stream", noting_port)
    models.otherwise = says("Hi")
    definition = create_agent(instructions="", model=CLAUDE)
    await run_agent(definition, "Go")
    gc.collect()

    def alive():
        streams = sum(isinstance(thing, Stream) for thing in gc.get_objects())
        return len(asyncio.all_tasks()), threading.active_count(), streams

    before = alive()
    for _ in range(1000):
        await run_agent(definition, "Go")
    gc.collect()

    assert len(ports) == 1
    assert all(now <= then for now, then in zip(alive(), before, strict=True))
