"""An agent from its folder, with no app."""

import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest

from appkit import ConfigError, load_agent, run_agent_sync, tool
from appkit.testing import ScriptedModel, call
from tests.support.projects import write

LEAD = """
    from dataclasses import dataclass

    from appkit import create_agent, tool
    from appkit.testing import ScriptedModel, call

    from .words import WORD

    @dataclass
    class Verdict:
        word: str

    @tool
    def rate() -> str:
        from server.shared.rates import RATE
        return RATE

    script = call("rate"), call("agent-writer", input="Go"), call("final_answer", word=WORD)
    agent = create_agent(
        instructions="Lead.",
        model=ScriptedModel(*script),
        tools=[rate],
        agents=["writer"],
        output=Verdict,
    )
    """
FILES = {
    "agents/lead/agent.py": LEAD,
    "agents/lead/words.py": "WORD = 'yes'",
    "agents/lead/.env": "KEY=secret-1",
    "agents/lead/evals/a.eval.py": "'secret-2'",
    "agents/writer/agent.md": "---\nskills: [tone]\n---\nWrite.",
    "agents/writer/skills/notes/SKILL.md": "---\nname: notes\ndescription: Own\n---",
    "agents/skills/tone/SKILL.md": "---\nname: tone\ndescription: Shared\n---",
    "agents/broken/agent.py": "raise ValueError('secret-3')",
    "shared/rates.py": "from ..base import BASE\nRATE = BASE + '%'",
    "base.py": "BASE = '7'",
    "server.py": "raise ValueError('secret-4')",
}


@pytest.fixture
def agents(tmp_path):
    return write(tmp_path / "project/server", FILES) / "agents"


def test_it_has_its_tools_its_output_and_its_sub_agents_with_their_skills(agents):
    writer = ScriptedModel("Written.")

    result = run_agent_sync(load_agent("project/server/agents/lead", default_model=writer), "Go")

    assert [made.output for made in result.tool_calls] == ["7%", "Written."]
    assert result.output.word == "yes"
    assert "- **notes**: Own\n- **tone**: Shared" in writer.requests[0].system


def test_a_markdown_agent_may_be_anywhere_and_is_given_the_tools_that_it_names(tmp_path):
    write(tmp_path, {"clock/agent.md": "---\ntools: [now]\n---\nTell the time."})
    now, model = tool(lambda: "noon", name="now"), ScriptedModel(call("now"), "Noon.")

    result = run_agent_sync(load_agent("clock/agent.md", tools=[now], default_model=model), "Go")

    assert result.tool_calls[0].output == "noon"
    with pytest.raises(ConfigError, match=r"clock/agent\.md:2: no tool 'now'"):
        run_agent_sync(load_agent("clock", default_model=model), "Go")


def test_its_classes_stay_the_same_until_a_file_is_edited(agents):
    first, again = load_agent(agents / "lead"), load_agent(agents / "lead")
    write(agents, {"lead/words.py": "WORD = 'no!'"})

    edited = load_agent(agents / "lead", default_model=ScriptedModel("Written."))

    assert first.output is again.output
    assert run_agent_sync(edited, "Go").output.word == "no!"


def test_mistakes_are_named(agents):
    write(agents, {f"{a}/agent.md": f"---\nagents: [{b}]\n---\nHi." for a, b in ("ab", "ba", "cx")})
    problems = {
        "led": "led has no agent.*Available: a, b, broken, c, lead, writer",
        "broken": "broken/agent.py:1: ValueError",
        "a": "cannot delegate to itself: a -> b -> a",
        "c": "x has no agent",
    }
    for name, problem in problems.items():
        with pytest.raises(ConfigError, match=problem):
            load_agent(agents / name)


def test_its_pickle_runs_where_the_project_is_not_and_holds_only_its_own_files(agents, tmp_path):
    loaded = load_agent(agents / "lead", default_model=ScriptedModel("Written."))
    pickled = pickle.dumps(replace(loaded, instructions="Changed."))
    shutil.rmtree(tmp_path / "project")
    worker = """if True:
        import pickle, sys, appkit
        agent = pickle.load(sys.stdin.buffer)
        result = appkit.run_agent_sync(agent, "Go")
        print(result.output, result.tool_calls[0].output, agent.instructions)
        print(agent.sub_agents["writer"].model.requests[0].system)
        """
    scratch = write(tmp_path, {"scratch/.keep": ""}) / "scratch"
    env = os.environ | {"TMPDIR": str(scratch)}

    said = subprocess.check_output([sys.executable, "-c", worker], input=pickled, env=env).decode()

    assert said.startswith("Verdict(word='yes') 7% Changed.")
    assert "- **notes**: Own\n- **tone**: Shared" in said
    assert b"secret" not in pickled and [*scratch.iterdir()] == [scratch / ".keep"]


def test_where_the_project_is_its_pickle_uses_it(agents):
    loaded = load_agent(agents / "lead")

    assert pickle.loads(pickle.dumps(loaded)).output is loaded.output


def test_a_folder_with_too_much_data_is_not_pickled(agents, monkeypatch):
    monkeypatch.setattr("appkit.registry.folder.MAX_PARCEL_BYTES", 10_000)
    write(agents, {"writer/data.csv": "x" * 10_000})

    with pytest.raises(ConfigError, match=r"Move data such as .*data\.csv to a volume"):
        pickle.dumps(load_agent(agents / "lead"))


async def test_an_agent_in_a_module_that_is_not_loaded_is_pointed_out(serve, tmp_path, logs):
    made = "from appkit import create_agent\nagent = create_agent(instructions='Hi.')"
    files = {"sales.py": made, "support/support.py": made, "helpers.py": "RATE = 1"}
    write(tmp_path / "server/agents", files)

    await serve()

    assert [entry["event"] for entry in logs if "not served" in entry["event"]] == [
        f"server/agents/{path} is not served. To serve its agent, move it to "
        f"server/agents/{name}/agent.py."
        for path, name in [("sales.py", "sales"), ("support/support.py", "support")]
    ]
