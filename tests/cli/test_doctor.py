"""`appkit doctor`, as a process, against the stand-in workspace and real servers."""

import asyncio
import json
import socket
from itertools import count

import pytest
from aiohttp import web

from appkit import PostgresThreadStore, SqliteThreadStore
from tests.standin.files import Volumes
from tests.standin.lakebase import LakebaseService
from tests.standin.mcp import READ_ONLY, Mcp
from tests.standin.mlflow import CLASSIC, IN_CATALOG, PLACE, Mlflow
from tests.standin.models import CLAUDE, DONE, calls, delta, fragment, says
from tests.standin.sql import WAREHOUSE_ID, Warehouse
from tests.standin.workspace import refuse
from tests.support.processes import cli
from tests.support.projects import write

SPACE, VOLUME, SKILLS = "01f0", "/Volumes/main/shop/uploads", "/Volumes/main/shop/skills"
WITH_A_TOOL = """
    import pathlib
    from appkit import create_agent, tool

    print("a line of the project's own")

    @tool
    def get_weather(city: str) -> None:
        pathlib.Path("the tool ran").touch()

    agent = create_agent(instructions="Hi.", tools=[get_weather])
    """
WITH_EVERYTHING = """
    from appkit import create_agent, mcp_server

    agent = create_agent(
        instructions="Hi.",
        tools=lambda plugins: {
            **plugins.analytics.toolkit(rename={"query": "sql"}),
            **plugins.files.toolkit(),
            "ask": mcp_server("ask", "/api/2.0/mcp/genie/01f0"),
        },
    )
    """


class Spaces:
    def routes(self):
        return [web.get("/api/2.0/genie/spaces/{id}", self.space)]

    async def space(self, request):
        if request.match_info["id"] != SPACE:
            return refuse(404, "NOT_FOUND", "The space does not exist.")
        return web.json_response({"space_id": SPACE, "title": "Sales\x1b[2J\nby region"})


def obeys(body):
    asked = "tools" in body and body["messages"][-1]["role"] == "user"
    return calls(("get_weather", {"city": "Paris"})) if asked else says("It is ", "sunny.")


def bundle(scopes):
    return {"databricks.yml": f"resources: {{apps: {{app: {{user_api_scopes: {scopes}}}}}}}"}


def contents(folder):
    paths = (path for path in folder.rglob("*") if "__pycache__" not in path.parts)
    return {path: path.is_file() and path.read_bytes() for path in paths}


@pytest.fixture
async def mcp():
    async with Mcp().offer("search", annotations=READ_ONLY).running() as server:
        yield server


@pytest.fixture
def services(mcp):
    volumes = Volumes()
    volumes.put(VOLUME, {"a.txt": "a"})
    volumes.put(SKILLS, {"notes.txt": "a"})
    return [Warehouse(), volumes, Spaces(), Mlflow(), mcp]


@pytest.fixture
def project(workspace, models, tmp_path, monkeypatch):
    monkeypatch.setenv("DATABRICKS_SERVING_ENDPOINT_NAME", CLAUDE)
    models.otherwise = obeys
    return write(tmp_path, {"server/agents/a/agent.py": WITH_A_TOOL})


@pytest.fixture
def doctor(project):
    """Gives the findings by check; a second one of a kind is `model 2`. Nothing may change."""

    async def run(*args, **env):
        before = contents(project)
        status, out, err = await cli("doctor", "--json", *args, cwd=project, env=env)
        assert "Traceback" not in err and contents(project) == before
        report, findings = json.loads(out), {}
        for finding in report["checks"]:
            keys = (f"{finding['check']} {n}".removesuffix(" 1") for n in count(1))
            findings[next(key for key in keys if key not in findings)] = finding
            assert finding["fix"] or finding["status"] in ("ok", "skipped")
        failed = any(finding["status"] == "failed" for finding in findings.values())
        assert (status, report["ok"]) == (int(failed), not failed)
        return findings

    return run


def says_that(finding, status, text):
    return finding["status"] == status and text in f"{finding['detail']} {finding['fix']}"


def statuses(findings):
    return {name: finding["status"] for name, finding in findings.items()}


async def test_a_project_that_uses_everything_gets_a_line_for_each(project, workspace, mcp):
    write(project, {"server/agents/b/agent.py": WITH_EVERYTHING, **bundle("[sql, files, genie]")})
    env = {
        "DATABRICKS_WAREHOUSE_ID": WAREHOUSE_ID,
        "DATABRICKS_VOLUME_UPLOADS": VOLUME,
        "DATABRICKS_VOLUME_AGENT_SKILLS": SKILLS,
        "DATABRICKS_GENIE_SPACE_ID": SPACE,
        "MLFLOW_EXPERIMENT_ID": IN_CATALOG,
    }
    before, database = contents(project), project / ".appkit/threads.db"

    status, out, _ = await cli("doctor", cwd=project, env=env)

    assert out.splitlines() == [
        "ok      project   a, b",
        f"ok      login     app at {workspace.url}",
        f"ok      model     {CLAUDE} (a, b): it called a tool, and answered from the result",
        f"ok      store     SQLite at {database}, to be set up at the first start",
        f"ok      warehouse {WAREHOUSE_ID}: it ran SELECT 1",
        f"ok      volume    {VOLUME}: it can be listed",
        f"ok      genie     {SPACE}: its title is 'Sales\\x1b[2J by region'",
        f"ok      volume    {SKILLS}: it can be listed",
        "ok      mcp       ask: it lists 1 tool(s)",
        f"ok      mlflow    {IN_CATALOG}: traces go to {PLACE} in Unity Catalog",
        "ok      scopes    the tools need files, genie, sql",
        "",
        "11 ok",
    ]
    assert (status, mcp.calls, contents(project)) == (0, [], before)
    assert {path for method, path, _ in workspace.requests if method != "GET"} == {
        f"/serving-endpoints/{CLAUDE}/invocations",
        "/api/2.0/sql/statements",
        "/api/2.0/mcp/genie/01f0",
    }


async def test_each_wrong_setting_fails_on_its_own_line(project, doctor, mcp):
    write(project, {"server/agents/b/agent.py": WITH_EVERYTHING, **bundle("[dashboards.genie]")})
    mcp.faults["tools/list"].extend([lambda _: refuse(403, "DENIED", "No access.")] * 100)

    found = await doctor(
        *("--model", "missing"),
        DATABRICKS_WAREHOUSE_ID="wrong",
        DATABRICKS_VOLUME_UPLOADS="/Volumes/main/shop/wrong",
        DATABRICKS_GENIE_SPACE_ID="wrong",
        MLFLOW_EXPERIMENT_ID="9",
        APPKIT_DATABASE_URL="mysql://shop",
    )

    assert says_that(found["login"], "ok", "app at")
    assert says_that(found["model"], "failed", "does not exist")
    assert says_that(found["store"], "failed", "must start with sqlite:///")
    assert says_that(found["warehouse"], "failed", "Warehouse wrong was not found")
    assert says_that(found["volume"], "failed", "not found")
    assert says_that(found["genie"], "failed", "does not exist")
    assert says_that(found["mcp"], "failed", "No access.")
    assert says_that(found["mlflow"], "failed", "Experiment 9 does not exist")
    assert says_that(found["scopes"], "failed", "lacks files, sql")
    assert "user_api_scopes: [files, genie, sql]" in found["scopes"]["fix"]


async def test_a_bad_login_is_one_failure_with_its_fix_beside_it(project):
    env = {"DATABRICKS_TOKEN": "expired", "DATABRICKS_WAREHOUSE_ID": WAREHOUSE_ID}

    status, out, _ = await cli("doctor", cwd=project, env=env)

    _, login, model, _, warehouse, _, _, summary = out.splitlines()
    assert login.startswith("failed  login     Databricks answered 401")
    assert "Fix: Run `databricks auth login" in login
    assert model == f"skipped model     {CLAUDE} (a): it needs the login"
    assert warehouse == f"skipped warehouse {WAREHOUSE_ID}: it needs the login"
    assert (status, summary) == (1, "2 ok, 1 failed, 3 skipped")


async def test_a_project_that_does_not_load_still_has_the_rest_tried(project, doctor):
    write(project, {"server/agents/b/agent.md": "---\ntools: [wether]\n---\nHi."})

    found = await doctor(DATABRICKS_WAREHOUSE_ID=WAREHOUSE_ID)

    assert says_that(found["project"], "failed", "server/agents/b/agent.md:2")
    assert statuses(found) == {"project": "failed", "login": "ok", "store": "ok", "warehouse": "ok"}


async def test_a_server_file_that_does_not_load_is_a_finding(project, doctor):
    write(project, {"server/server.py": "import no_such_package"})

    found = await doctor()

    assert says_that(found["project"], "failed", "server/server.py:1: ModuleNotFoundError")


async def test_the_embedded_model_is_not_downloaded_and_needs_no_login(doctor):
    found = await doctor("--model", "local", DATABRICKS_HOST="")

    assert statuses(found) == {
        "project": "ok",
        "model": "warning",
        "store": "ok",
        "scopes": "skipped",
    }


async def test_a_signature_goes_back_with_the_result(doctor, models):
    signed = fragment(0, '{"city":"Paris"}', "get_weather", "a", thoughtSignature="G1")
    models.will([signed, delta("tool_calls"), DONE])

    found = await doctor("--model", "databricks-gemini-3-pro")

    *_, made, result = models.bodies[-1]["messages"]
    assert (found["model"]["status"], models.bodies[-1]["stream"]) == ("ok", True)
    assert made["tool_calls"][0]["thoughtSignature"] == "G1"
    assert result["content"] == "It is sunny in Paris."


async def test_sub_agents_and_settings_of_their_own_are_tried_too(project, doctor, models):
    lead = """
        from appkit import create_agent

        helper = create_agent(instructions="Hi.", generation_params={"temperature": 0.5})
        agent = create_agent(instructions="Hi.", agents={"helper": helper})
        """
    write(project, {"server/agents/a/agent.py": lead})
    refusal = "this endpoint is switched off"
    models.otherwise = lambda b: refuse(403, "OFF", refusal) if "temperature" in b else obeys(b)

    found = await doctor()

    assert (found["model"]["subject"], found["model"]["status"]) == (f"{CLAUDE} (a)", "ok")
    assert found["model 2"]["subject"] == f"{CLAUDE} (helper)"
    assert says_that(found["model 2"], "failed", refusal)


@pytest.mark.parametrize(
    ("replies", "problem"),
    [
        ([says("I cannot.")], "called no tool"),
        ([calls(("get_weather", "Paris"))], "no JSON object"),
        ([obeys, says(finish="length")], "no answer (finish reason: length)"),
    ],
)
async def test_a_model_that_fails_the_round_trip(doctor, models, replies, problem):
    models.will(*replies)

    assert says_that((await doctor())["model"], "failed", problem)


async def test_an_agent_with_no_tools_may_have_a_model_that_calls_none(project, doctor, models):
    plain = 'import appkit\nagent = appkit.create_agent(instructions="Hi.")'
    write(project, {"server/agents/a/agent.py": plain})
    models.otherwise = says("Hello.")

    assert says_that((await doctor())["model"], "warning", "fails with tools")


async def test_a_service_with_tools_of_its_own_is_only_asked_to_answer(project, doctor):
    agent = """
        from appkit import Finish, create_agent, events, supervisor_tools

        class Service:
            hosts_tools = True

            async def run(self, request):
                assert not request.tools and not request.hosted_tools
                yield events.Text("Hello.")
                yield Finish()

        refund = supervisor_tools.uc_function(name="main.shop.refund", description="Refunds.")
        agent = create_agent(instructions="Hi.", model=Service(), tools=[refund])
        """
    write(project, {"server/agents/a/agent.py": agent})

    assert says_that((await doctor())["model"], "ok", "takes no tools of ours")


async def test_no_secret_is_shown(project, doctor, models):
    key, token = "sk-of-the-project", "dapi" + "0a" * 16
    write(project, {".env": f"CRM_API_KEY={key}"})
    models.otherwise = lambda _: refuse(400, "BAD", f"Neither {key} nor {token} is right.")

    found = await doctor(APPKIT_DATABASE_URL="postgresql://ada:hunter2/x@127.0.0.1:1/shop")

    assert says_that(found["model"], "failed", "Neither [redacted] nor [redacted]")
    assert found["store"]["status"] == "failed" and "hunter2" not in json.dumps(found)


async def test_a_service_that_never_answers_runs_out_of_time(doctor):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://ada@127.0.0.1:{silent.getsockname()[1]}/shop"
        found = await doctor("--timeout", "3", APPKIT_DATABASE_URL=url)

    assert says_that(found["store"], "failed", "no answer in 3 s")


async def test_sqlite_is_read_whether_or_not_a_server_has_it_open(project, doctor):
    async with SqliteThreadStore(project / ".appkit/threads.db"):
        _, out, _ = await cli("doctor", cwd=project)
    assert "threads.db, at version" in out

    assert says_that((await doctor())["store"], "ok", "threads.db, at version")


@pytest.mark.parametrize(
    ("path", "problem"), [("notes", "not a database"), ("notes/threads.db", "cannot be written")]
)
async def test_a_sqlite_path_that_will_not_do(project, doctor, path, problem):
    write(project, {"notes": "Some text, and no database. " * 10})

    found = await doctor(APPKIT_DATABASE_URL=f"sqlite:///{path}")

    assert says_that(found["store"], "failed", problem)


async def test_postgresql_is_read_and_not_set_up(doctor, postgres, database_url):
    empty = await doctor(APPKIT_DATABASE_URL=database_url)
    assert says_that(empty["store"], "ok", "to be set up")
    assert "appkit" not in postgres.dump(database_url)

    async with PostgresThreadStore(database_url):
        pass
    assert says_that((await doctor(APPKIT_DATABASE_URL=database_url))["store"], "ok", "at version")


@pytest.mark.parametrize(
    ("making", "problem"),
    [
        (["CREATE DATABASE {} ENCODING LATIN1 LOCALE 'C' TEMPLATE template0"], "as LATIN1"),
        (
            ["CREATE DATABASE {}", "ALTER DATABASE {} SET default_transaction_read_only = on"],
            "is read-only",
        ),
    ],
)
async def test_a_database_that_serve_would_refuse_fails(doctor, postgres, making, problem):
    name = f"unfit_{len(making)}"
    for statement in making:
        postgres.sql(statement.format(name))

    found = await doctor(APPKIT_DATABASE_URL=postgres.url(name))

    assert says_that(found["store"], "failed", problem)


async def test_a_store_of_the_users_is_left_closed(project, doctor):
    server = """
        from appkit import Agents, MemoryThreadStore, create_app

        app = create_app([Agents(thread_store=MemoryThreadStore())])
        """
    write(project, {"server/server.py": server})

    assert says_that((await doctor())["store"], "skipped", "MemoryThreadStore")


class TestLakebase:
    @pytest.fixture
    def lakebase(self, postgres):
        return LakebaseService(postgres)

    @pytest.fixture
    def services(self, lakebase):
        return [lakebase]

    async def test_a_schema_that_another_role_made_is_found_out(self, doctor, lakebase):
        env = lakebase.environment | {"DATABRICKS_APP_NAME": "agent-shop"}
        assert says_that((await doctor(**env))["store"], "ok", "schema appkit_agent_shop")

        await asyncio.to_thread(lakebase.sql, "CREATE SCHEMA appkit_agent_shop")

        assert says_that((await doctor(**env))["store"], "failed", "must own the schema")

    async def test_the_toolkit_connects(self, project, doctor, lakebase):
        server = """
            from appkit import Agents, Lakebase, create_app

            exposure = {"i_understand_runs_as_service_principal": True}
            app = create_app([Lakebase(expose_as_agent_tool=exposure), Agents()])
            """
        write(project, {"server/server.py": server})

        found = await doctor(**lakebase.environment, APPKIT_DATABASE_URL="sqlite:///threads.db")

        assert found["lakebase"]["detail"] == f"connected as {lakebase.role}"
        assert found["lakebase"]["status"] == "ok"


async def test_a_classic_experiment_gets_a_warning(doctor):
    found = await doctor(MLFLOW_EXPERIMENT_ID=CLASSIC)

    assert says_that(found["mlflow"], "warning", "Unity Catalog")


async def test_an_mlflow_server_gets_no_trace_and_its_deleted_experiment_fails(experiment, doctor):
    assert says_that((await doctor())["mlflow"], "ok", "traces go to")
    assert not await asyncio.to_thread(experiment.traces)

    await asyncio.to_thread(experiment.client.delete_experiment, experiment.id)

    assert says_that((await doctor())["mlflow"], "failed", "deleted")


async def test_an_mcp_server_that_is_down_fails_without_showing_its_url(project, doctor, mcp):
    agent = f"""
        from appkit import create_agent, mcp_server

        crm = mcp_server("crm", "{mcp.url}?key=key-of-the-crm")
        agent = create_agent(instructions="Hi.", tools=[crm])
        """
    write(project, {"server/agents/a/agent.py": agent})
    await mcp.stop()

    found = await doctor()

    assert (found["mcp"]["subject"], found["mcp"]["status"]) == ("crm", "failed")
    assert "key-of-the-crm" not in json.dumps(found)


@pytest.mark.parametrize(
    ("files", "status", "text"),
    [
        (bundle("[]"), "ok", "the tools need none"),  # though the warehouse is set
        (bundle("[sql]"), "warning", "no toolkit or MCP server uses sql"),
        (bundle("'${var.scopes}'"), "skipped", "through a variable"),
        ({"databricks.yml": "resources: ["}, "failed", "databricks bundle validate"),
        ({"databricks.yml": "resources: &a {apps: *a}"}, "failed", "or contains itself"),
        (
            {
                "databricks.yml": "include: [resources/*.yml]",
                "resources/app.yml": bundle("[files]")["databricks.yml"],
            },
            "warning",
            "uses files",
        ),
    ],
)
async def test_the_scopes_that_a_bundle_asks_for(project, doctor, files, status, text):
    write(project, files)

    assert says_that((await doctor(DATABRICKS_WAREHOUSE_ID=WAREHOUSE_ID))["scopes"], status, text)


async def test_skills_that_are_read_as_the_user_need_a_scope(project, doctor):
    server = f"""
        from appkit import Agents, create_app

        app = create_app([Agents(skills_volume="{SKILLS}", skill_credential_mode="obo")])
        """
    write(project, {"server/server.py": server, **bundle("[]")})

    assert says_that((await doctor())["scopes"], "failed", "lacks files")
