"""Skills in a project's folders."""

from functools import partial

import pytest

from appkit import ConfigError
from appkit.client import ApiError
from appkit.registry import skill_library
from appkit.testing import call
from tests.support.chats import outputs
from tests.support.projects import write


def skill(name, body="Steps.", extra=""):
    return f"---\nname: {name}\ndescription: About {name}.\n{extra}---\n{body}"


@pytest.fixture
def start(serve, tmp_path, model):
    def run(files, **options):
        write(tmp_path / "server/agents", {"a/agent.md": "Hi.", **files})
        return serve(model=model, base_system_prompt=False, **options)

    return run


async def catalog(client):
    skills = (await client.request("GET", "config"))["plugins"]["agents"]["skills"]
    return {agent: [entry["name"] for entry in entries] for agent, entries in skills.items()}


async def test_a_skill_is_listed_then_loaded_then_read(start, model):
    files = {"a/skills/pdf/SKILL.md": skill("pdf", extra="allowed-tools: Read, Bash(git add:*)\n")}
    client = await start(files | {"a/skills/pdf/docs/ref.md": "Names.", "a/skills/no/x.md": ""})
    read = call("read_skill_file", skill="pdf", path="docs/ref.md")
    model.replies += [call("load_skill", skill="pdf"), read, call("load_skill", skill="x")], "Done."

    chat = await client.ask("Go")

    assert model.requests[0].system.startswith("Hi.\n\n## Available skills\n")
    assert model.requests[0].system.endswith("\n- **pdf**: About pdf.")
    assert outputs(chat) == [
        "# Skill: pdf\n\nSteps.\n\n## Bundled files\n\nRead them with `read_skill_file`.\n"
        "- docs/ref.md\n\n_Suggested tools for this skill: Read, Bash(git add:*)._",
        "Names.",
        "Unknown skill 'x'. Available: pdf.",
    ]


@pytest.mark.parametrize(
    ("inherit", "expected"),
    [
        (False, {"b": ["one"], "c": ["own"]}),
        ({"code": True}, {"b": ["one"], "c": ["one", "own", "two"]}),
        (True, {"a": ["one", "two"], "b": ["one", "two"], "c": ["one", "own", "two"]}),
    ],
)
async def test_who_sees_which_skills(start, logs, inherit, expected):
    files = {f"skills/{name}/SKILL.md": skill(name) for name in ("one", "two")}
    files["b/agent.md"] = "---\nskills: [one, tow]\n---"
    files["c/agent.py"] = "import appkit\nagent = appkit.create_agent(instructions='')"
    files["c/skills/own/SKILL.md"] = skill("own")

    assert await catalog(await start(files, auto_inherit_skills=inherit)) == expected
    assert logs[0]["event"] == "server/agents/b/agent.md:2: no skill 'tow'. Did you mean 'two'?"


async def test_names_that_collide(start, model):
    files = {"skills/x/SKILL.md": skill("pdf", "Shared."), "a/skills/y/SKILL.md": skill("pdf")}
    client = await start(files, auto_inherit_skills=True)
    model.replies += [call("load_skill", skill=name) for name in ("pdf", "bundle:pdf")], "Done."

    assert await catalog(client) == {"a": ["agent:pdf", "bundle:pdf"]}
    assert outputs(await client.ask("Go")) == [
        "Skill 'pdf' is ambiguous; specify one of: agent:pdf, bundle:pdf.",
        "# Skill: pdf\n\nShared.",
    ]
    with pytest.raises(ConfigError, match=r"z/SKILL\.md: the name 'pdf' is taken by .*x/SKILL\.md"):
        await start({"skills/z/SKILL.md": skill("pdf")})


@pytest.mark.parametrize(
    ("message", "field", "heard", "forced"),
    [
        ("Fill it", "pdf", "Fill it", True),
        ("/pdf  Fill it", None, "Fill it", True),
        ("/pdf", None, "Use the pdf skill.", True),
        ("/pdf/a.txt is where?", None, "/pdf/a.txt is where?", False),
        ("/etc is full", None, "/etc is full", False),
    ],
)
async def test_forcing_a_skill_for_one_turn(start, model, message, field, heard, forced):
    client = await start({"a/skills/pdf/SKILL.md": skill("pdf")})
    model.replies += "Done.", "Again."

    chat = await client.ask(message, skill=field)
    await client.ask("More", thread_id=chat.thread_id)

    assert model.requests[0].messages[0].content == heard
    assert [r.system.endswith("# Skill: pdf\n\nSteps.") for r in model.requests] == [forced, False]


async def test_an_unknown_skill_is_refused_with_the_choices(start):
    client = await start({"a/skills/pdf/SKILL.md": skill("pdf")})

    with pytest.raises(ApiError, match=r"HTTP 400: Unknown skill 'doc'\. Available: pdf\."):
        await client.ask("Go", skill="doc")


async def test_only_the_skills_own_text_files_are_served(start, model, tmp_path):
    folder = tmp_path / "server/agents/a/skills/s"
    files = {"SKILL.md": skill("s"), ".env": "KEY=1", "logo.png": b"\x89PNG\0"}
    write(folder, files | {"big.txt": "x" * 1_000_001})
    (folder / "link.md").symlink_to(folder.parent.parent / "agent.md")
    (folder / "out").symlink_to(folder.parent.parent)
    outside = ["../../agent.md", str(folder / "logo.png"), "link.md", "out/agent.md", ".env", "a\0"]
    paths = [*outside, "logo.png", "big.txt"]
    model.replies += [call("read_skill_file", skill="s", path=path) for path in paths], "Done."

    *refused, binary, big = outputs(await (await start({})).ask("Go"))

    listing = "Available: big.txt, logo.png."
    assert refused == [f"Skill 's' has no bundled file '{p}'. {listing}" for p in outside]
    assert "is a binary file" in binary and "over the limit of 1000000 bytes" in big


async def test_a_file_in_another_encoding_is_an_error_until_it_is_named(start, model):
    files = {"a/skills/s/SKILL.md": skill("s"), "a/skills/s/n.csv": "Müller".encode("cp1252")}
    client = await start(files)
    read = partial(call, "read_skill_file", skill="s", path="n.csv")
    model.replies += [read(), read(encoding="windows-1252")], "Done."

    refusal, text = outputs(await client.ask("Go"))

    assert "set encoding" in refusal and text == "Müller"


async def test_a_nul_in_the_body_is_kept(start, model):
    client = await start({"a/skills/s/SKILL.md": skill("s", "Split at \0.")})
    model.replies += call("load_skill", skill="s"), "Done."

    assert outputs(await client.ask("Go")) == ["# Skill: s\n\nSplit at \0."]


async def test_a_link_to_a_skill_is_that_skill(start, tmp_path):
    agents = write(tmp_path / "server/agents", {"skills/pdf/SKILL.md": skill("pdf")})
    (agents / "a/skills").mkdir(parents=True)
    for link in ("skills/alias", "a/skills/pdf"):
        (agents / link).symlink_to(agents / "skills/pdf")

    assert await catalog(await start({}, auto_inherit_skills=True)) == {"a": ["pdf"]}


async def test_a_collections_unknown_keys_make_one_warning(start, logs):
    extras = ["version: 1\n", "risk: low\nversion: 1\n", "", "version: 2\n"]

    await start({f"skills/s{n}/SKILL.md": skill(f"s{n}", extra=x) for n, x in enumerate(extras)})

    assert [entry["event"] for entry in logs if entry["log_level"] == "warning"] == [
        "server/agents/skills/s0/SKILL.md and 2 more: ignoring version, risk"
    ]


async def test_a_long_file_is_read_in_parts(start, model):
    text = "".join(f"{n:09}\n" for n in range(7000))
    client = await start({"a/skills/s/SKILL.md": skill("s"), "a/skills/s/long.txt": text})
    parts = [call("read_skill_file", skill="s", path="long.txt", offset=n) for n in (0, 48_000)]
    model.replies += parts, "Done."

    first, rest = outputs(await client.ask("Go"))

    notice = "\n\n[22000 characters remain. Go on with offset=48000.]"
    assert first.endswith(notice) and first.removesuffix(notice) + rest == text


@pytest.mark.parametrize(
    ("header", "name", "description"),
    [
        ("name: other\ndescription: Use when: a form\nargument-hint: [a] [b]", "other", None),
        ("name: PDF Forms\ndescription: >\n  Use when:\n  a form", "folder", None),
        ("name: a\ndescription: |\n  Use when:\n  a form\nallowed-tools: [Read]", "a", None),
        ("name: 3\ndescription: `pdf`: é\nmetadata: {on: 2027-01-02, a: {b: 1}}", "3", "`pdf`: é"),
        (f"name: a\ndescription: {'x' * 5000}\ncompatibility: [a]\nversion: 1", "a", "x" * 5000),
    ],
    ids=range(5),
)
async def test_skills_written_for_other_tools(start, header, name, description):
    client = await start({"a/skills/folder/SKILL.md": f"---\n{header}\n---\nOne\n---\nTwo"})

    [(listed, loaded)] = client.app.agents.get("a").catalog.skills.items()

    assert (listed, loaded.description) == (name, description or "Use when: a form")
    assert loaded.body == "One\n---\nTwo"


async def test_yaml_beyond_repair_names_its_line(start):
    with pytest.raises(ConfigError, match=r"skills/s/SKILL\.md:4: invalid YAML"):
        await start({"skills/s/SKILL.md": skill("s", extra="metadata: {a: [}\n")})


async def test_a_reload_parses_only_what_changed(start, tmp_path, monkeypatch):
    client = await start({f"a/skills/s{n}/SKILL.md": skill(f"s{n}") for n in range(3)})
    parsed, parse = [], skill_library._parse_skill
    monkeypatch.setattr(skill_library, "_parse_skill", lambda *a: parsed.append(a[1]) or parse(*a))

    write(tmp_path, {"server/agents/a/skills/s1/SKILL.md": skill("s9")})
    await client.app.agents.reload()

    assert [source.parent.name for source in parsed] == ["s1"]
    assert await catalog(client) == {"a": ["s0", "s2", "s9"]}
