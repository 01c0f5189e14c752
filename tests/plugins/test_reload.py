"""Changing the agents of a running app."""

import asyncio
import os
import py_compile

import pytest

import appkit
from appkit import Agents, ConfigError, Server, create_agent, create_app, tool
from appkit.testing import ScriptedModel, call, serving
from tests.standin.models import CLAUDE, says, text_of
from tests.support.agents import Watched
from tests.support.chats import outputs
from tests.support.processes import server_process
from tests.support.projects import write

AGENT = """
    from appkit import create_agent, tool
    from .words import WORD
    agent = create_agent(instructions=WORD, tools=[tool(lambda: WORD, name="word")])
    """


async def test_a_live_run_keeps_the_agents_that_it_began_with(serve, tmp_path):
    folder = write(tmp_path / "server/agents/a", {"agent.py": AGENT, "words.py": "WORD = 'old'"})
    saved_at = (folder / "words.py").stat().st_mtime
    py_compile.compile(folder / "words.py")
    go = asyncio.Event()
    client = await serve(model=ScriptedModel(["Hm", go, call("word")], call("word"), "", ""))
    live = await client.chat("Go")
    await live.until("response.output_text.delta")

    write(folder, {"words.py": "WORD = 'new'"})
    os.utime(folder / "words.py", (saved_at, saved_at))  # so that the bytecode looks current
    await client.app.agents.reload()
    later = await client.ask("Go")
    go.set()

    assert (outputs(await live.finish()), outputs(later)) == (["old"], ["new"])


async def test_registered_agents_outlast_reloads_and_faults_change_nothing(serve, tmp_path):
    calls = []
    extra = create_agent(instructions="", tools=lambda plugins: calls.append(1) or [])
    client = await serve(model=ScriptedModel("Hi"))
    agents = client.app.agents

    await agents.register("extra", extra)
    write(tmp_path, {"server/agents/a/agent.md": "---\nagents: [extra]\n---"})
    await agents.reload()
    with pytest.raises(ConfigError, match="no agent 'nobody'"):
        await agents.register("extra", create_agent(instructions="", agents=["nobody"]))
    with pytest.raises(ConfigError, match=r"a/agent\.md:2: no agent 'extra'"):
        await agents.unregister("extra")
    write(tmp_path, {"server/agents/a/agent.md": "---"})
    with pytest.raises(ConfigError, match="no closing"):
        await agents.reload()

    assert (agents.list(), agents.get("extra").definition, calls) == (["a", "extra"], extra, [1])
    assert (await client.ask("Go", agent="extra")).text == "Hi"
    write(tmp_path, {"server/agents/a/agent.md": "Alone."})
    await agents.reload()
    await agents.unregister("extra")
    assert (agents.list(), agents.get("extra")) == (["a"], None)


async def test_the_life_cycle_and_the_api_from_within():
    steps = []

    @tool
    def look() -> list:
        return [appkit.agents.list(), appkit.agents.get_default()]

    @tool
    async def threads() -> list:
        return [thread.title for thread in await appkit.agents.get_threads("local")]

    async def ready(app):
        steps.append("ready")
        await appkit.agents.register("late", create_agent(instructions="", tools=[look, threads]))

    app = create_app(plugins=[Server(), Agents(), Watched(steps)], on_ready=ready)
    async with serving(app, model=ScriptedModel([call("look"), call("threads")], "")) as client:
        assert outputs(await client.ask("Go")) == ['[["late"],"late"]', '["Go"]']

    assert steps == ["setup", "ready", "shutdown"]
    with pytest.raises(ConfigError, match="not running"):
        appkit.agents.list()


async def test_saving_a_file_reloads_and_a_broken_one_does_not(workspace, models, tmp_path):
    folder = write(tmp_path / "server/agents/a", {"agent.py": AGENT, "words.py": "WORD = 'one'"})
    models.otherwise = says("Hi")

    async with server_process(tmp_path, "--model", CLAUDE) as server:

        async def prompt_after(files, logged):
            seen = server.log.count(logged)
            write(folder, files)
            await server.logged(logged, seen + 1)
            await server.client.ask("Go")
            return text_of(models.bodies[-1]["messages"][0]).partition("\n\nToday is ")[0]

        assert (await prompt_after({"words.py": "WORD = 'two'"}, "reloaded")).endswith("two")
        broken = "a/words.py:1: NameError"
        assert (await prompt_after({"words.py": "WORD = three"}, broken)).endswith("two")
        assert (await prompt_after({"words.py": "WORD = 'four'"}, "reloaded")).endswith("four")
        skill = {"skills/s/SKILL.md": "---\nname: s\ndescription: New.\n---"}
        assert (await prompt_after(skill, "reloaded")).endswith("- **s**: New.")
        write(tmp_path, {"server/db.py": ""})
        await server.logged("server/db.py has changed. Restart the server")
