"""How agents get plugins' tools: by frontmatter, in code, or by inheritance."""

import asyncio

import pytest

from appkit import Analytics, ConfigError, Files, Genie, Plugin, create_agent, tool
from appkit.plugins.project import load_app
from appkit.testing import ScriptedModel, call, serving
from tests.support.chats import outputs
from tests.support.projects import write
from tests.support.toolcalls import offered

READS = ["list", "read", "exists", "metadata"]
GENIE = [f"genie.{s}.{t}" for s in ("sales", "hr") for t in ("sendMessage", "getConversation")]
INHERITABLE = [
    "analytics.query",
    *(f"files.uploads.{name}" for name in READS),
    *("genie.sales.getConversation", "genie.hr.getConversation", "tickets.find"),
]


@tool
def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"Cold in {city}"


class Tickets(Plugin):
    name = "tickets"

    async def setup(self, app):
        self.titles = {7: "Printer on fire"}

    @tool(effect="read", auto_inheritable=True)
    async def find(self, number: int) -> str:
        """A ticket's title."""
        return self.titles[number]

    @tool(effect="update", auto_inheritable=True)  # which a tool that changes things cannot be
    async def close(self, number: int) -> None:
        """Close a ticket."""


class ThirdParty:
    """It has no `toolkit`, and does not derive from `Plugin`."""

    name = "crm"

    def get_agent_tools(self):
        return [
            tool(lambda name=name: name, name=name, effect="read", auto_inheritable=True)
            for name in ("accounts", "leads")
        ]


@pytest.fixture
def plugins():
    return [
        Analytics(warehouse_id="w"),
        Files(volumes={"uploads": "main.shop.uploads"}),
        Genie(spaces={"sales": "s", "hr": "h"}),
        Tickets(),
        ThirdParty(),
    ]


@pytest.fixture
def in_markdown(serve, tmp_path, plugins):
    async def in_markdown(frontmatter, **options):
        write(tmp_path, {"server/agents/helper/agent.md": f"---\n{frontmatter}\n---\nHelp."})
        return list(await offered(serve, plugins=plugins, tools=[get_weather], **options))

    return in_markdown


@pytest.fixture
def in_code(serve, plugins):
    async def in_code(tools=None, agents=(), **options):
        agent = create_agent(instructions="Help.", tools=tools, agents=agents)
        return await offered(serve, agent, plugins=plugins, **options)

    return in_code


@pytest.mark.parametrize(
    ("entries", "names"),
    [
        (["plugin:analytics"], ["analytics.query"]),
        (["plugin: analytics"], ["analytics.query"]),
        (["plugin:genie"], GENIE),
        (
            ["plugin:files: [uploads.read, uploads.list]"],
            ["files.uploads.list", "files.uploads.read"],
        ),
        (["plugin:files: []"], []),
        (["plugin:genie: [getConversation]"], GENIE[1::2]),
        (["plugin:genie: { except: [getConversation] }"], GENIE[::2]),
        (["plugin:genie: { only: [sendMessage], except: [hr.sendMessage] }"], GENIE[:1]),
        (["plugin:analytics: { prefix: sql_ }"], ["sql_query"]),
        (["plugin:analytics: { prefix: '' }"], ["query"]),
        (["plugin:tickets: { prefix: t_, rename: { find: lookup } }"], ["lookup", "t_close"]),
        (["get_weather", "plugin:analytics"], ["get_weather", "analytics.query"]),
        (["plugin:crm"], ["crm.accounts", "crm.leads"]),
        (["plugin:crm: { except: [leads], prefix: c_ }"], ["c_accounts"]),
        (["plugin:crm: { only: [leads], rename: { leads: prospects } }"], ["prospects"]),
    ],
)
async def test_each_frontmatter_form(in_markdown, entries, names):
    assert await in_markdown("tools:" + "".join(f"\n  - {entry}" for entry in entries)) == names


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("plugin:fils", "no plugin 'fils'.*Available: analytics, crm, files, genie, tickets"),
        ("plugin:tickets: [fnd]", r"no tool 'fnd' \(in only\). Available: close, find"),
        ("plugin:tickets: { except: [clse] }", r"'clse' \(in except\). Available: close, find"),
        ("plugin:tickets: { rename: { fnd: x } }", r"'fnd' \(in rename\). Available: close"),
        ("plugin:crm: [lead]", "Available: accounts, leads"),
        ("plugin:genie: { rename: { sendMessage: ask } }", "two tools of 'genie' the name 'ask'"),
        ("plugin:tickets: { exclude: [close] }", "only, except, prefix, rename"),
        ("get_wether", "no tool 'get_wether'.*Available: get_weather"),
    ],
)
async def test_a_faulty_entry_stops_start_up_at_its_line(in_markdown, entry, words):
    with pytest.raises(ConfigError, match=rf"helper/agent.md:4: .*{words}"):
        await in_markdown(f"tools:\n  - plugin:analytics\n  - {entry}")


async def test_a_missing_plugin_in_code_stops_start_up(in_code):
    with pytest.raises(
        ConfigError, match=r"no plugin 'lakebase'.*expose_as_agent_tool.*: analytics"
    ):
        await in_code(lambda plugins: plugins.lakebase.toolkit())


async def test_the_tools_function_is_called_once_and_its_tools_run(serve, plugins):
    calls = []

    def tools(plugins):
        calls.append(plugins)
        tickets = plugins.tickets.toolkit(exclude=["close"], rename={"find": "lookup"})
        return {**tickets, **plugins.crm.toolkit(only=["leads"]), "weather": get_weather}

    wanted = [call("lookup", number=7), call("crm.leads"), call("weather", city="Oslo")]
    model = ScriptedModel("Hello.", wanted, "Done.")
    client = await serve(
        create_agent(instructions="Help.", tools=tools), plugins=plugins, model=model
    )
    await client.ask("Hi")
    await client.app.agents.reload()

    chat = await client.ask("Go")

    assert outputs(chat) == ["Printer on fire", "leads", "Cold in Oslo"]
    assert len(calls) == 1


async def test_the_marks_of_the_databricks_tools(in_code):
    tools = await in_code(lambda p: p.analytics.toolkit() | p.files.toolkit() | p.genie.toolkit())

    changing = {"files.uploads.upload", "files.uploads.delete"}
    assert len(tools) == 11
    for name, marked in tools.items():
        effect = "destructive" if name in changing else "read"
        assert marked.annotations == {"effect": effect, "requiresUserContext": True}


@pytest.mark.parametrize(
    ("setting", "by_file", "by_code"),
    [
        ({}, False, False),
        ({"auto_inherit_tools": True}, True, True),
        ({"auto_inherit_tools": {"file": True}}, True, False),
        ({"auto_inherit_tools": {"code": True}}, False, True),
    ],
)
async def test_inheriting_takes_the_setting_and_the_mark(
    in_markdown, in_code, setting, by_file, by_code
):
    assert list(await in_code(**setting)) == (INHERITABLE if by_code else [])
    assert await in_markdown("default: true", **setting) == (INHERITABLE if by_file else [])


async def test_the_log_says_what_was_inherited_and_what_was_not(in_markdown, logs):
    await in_markdown("default: true", auto_inherit_tools=True)

    taken, skipped = (entry for entry in logs if "auto-inherited" in entry["event"])
    assert (taken["agent"], taken["tools"]) == ("helper", INHERITABLE)
    assert skipped["tools"] == [
        *("files.uploads.upload", "files.uploads.delete", *GENIE[::2]),
        *("tickets.close", "crm.accounts", "crm.leads"),
    ]


@pytest.mark.parametrize(
    ("frontmatter", "names"),
    [("tools: []", []), ("tools:", []), ("tools: [get_weather]", ["get_weather"])],
)
async def test_an_agent_that_lists_its_tools_inherits_none(in_markdown, frontmatter, names):
    assert await in_markdown(frontmatter, auto_inherit_tools=True) == names


async def test_nor_does_one_in_code_with_no_tools_or_with_sub_agents(in_code):
    child = create_agent(instructions="Write.")

    assert await in_code([], auto_inherit_tools=True) == {}
    assert list(await in_code(agents={"w": child}, auto_inherit_tools=True)) == ["agent-w"]


@pytest.mark.parametrize(
    ("variables", "names"),
    [
        ({"DATABRICKS_WAREHOUSE_ID": " ", "DATABRICKS_VOLUME_AGENT_SKILLS": "a.b.c"}, []),
        ({"DATABRICKS_WAREHOUSE_ID": "w"}, ["analytics"]),
        ({"DATABRICKS_VOLUME_X": "a.b.c", "DATABRICKS_GENIE_SPACE_ID": "s"}, ["files", "genie"]),
        ({"PGHOST": "127.0.0.1", "PGDATABASE": "d", "LAKEBASE_ENDPOINT": "e"}, ["lakebase"]),
    ],
)
async def test_without_a_server_file_the_variables_choose_the_plugins(
    tmp_path, monkeypatch, variables, names
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    listed = "".join(f"\n  - plugin:{name}" for name in names)
    write(tmp_path, {"server/agents/helper/agent.md": f"---\ntools:{listed}\n---\nHelp."})
    model = ScriptedModel("Hello.")

    async with serving(tmp_path, model=model) as client:
        await client.ask("Hi")

    found = {name.partition(".")[0] for name in model.requests[0].tools.names}
    assert found == set(names) - {"lakebase"}  # whose tool needs the acknowledgement
    app = await asyncio.to_thread(load_app, tmp_path)
    assert [p.name for p in app.plugins] == [*names, "charts", "memory", "agents", "server"]
