"""What the commands say to a newcomer's mistakes."""

import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as WebServer

from appkit import ConfigError, create_app
from appkit.testing import ScriptedModel, serving
from tests.standin.models import CLAUDE
from tests.support.evals import AGENT, GREETS, eval_file, evals, run_json
from tests.support.processes import cli
from tests.support.projects import write


@pytest.fixture
def project(tmp_path, unused_tcp_port, monkeypatch):
    monkeypatch.setenv("DATABRICKS_APP_PORT", str(unused_tcp_port))
    return write(tmp_path / "team", {"server/agents/agent/agent.py": AGENT})


@pytest.mark.parametrize(("command", "folder"), [("check", "server"), ("chat", "..")])
async def test_in_the_wrong_folder_the_right_one_is_named(project, command, folder):
    code, _, err = await cli(command, cwd=project / folder)

    assert code == 1 and f"There is a project in {project}:" in err


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b'A=1\n\nTOKEN="hush\nB=2\n', ".env:3: write it as NAME=value"),
        ("TOKEN=hush".encode("utf-16"), ".env: cannot read it as UTF-8"),
    ],
)
async def test_a_broken_env_file_stops_the_command_and_is_not_quoted(project, content, said):
    code, _, err = await cli("check", cwd=write(project, {".env": content}))

    assert code == 1 and said in err
    assert "hush" not in err and "Traceback" not in err


@pytest.mark.parametrize("required", [True, False])
async def test_check_fails_on_an_mcp_server_that_refuses_only_if_it_is_required(project, required):
    async def refuses(request):
        raise web.HTTPUnauthorized

    app = web.Application()
    app.router.add_route("*", "/mcp", refuses)
    async with WebServer(app) as server:
        agent = f"""
            from appkit import create_agent, mcp_server

            crm = mcp_server("crm", "{server.make_url("/mcp")}", required={required})
            agent = create_agent(instructions="Hi.", model="{CLAUDE}", tools=[crm])
            """
        write(project, {"server/agents/agent/agent.py": agent})
        code, out, err = await cli("check", cwd=project)

    assert code == required and "crm (MCP server, unavailable)" in out
    assert ("The MCP server 'crm' is required" in err) == required


async def test_a_misspelt_variable_is_named_and_one_of_the_users_own_is_not(project):
    write(project, {".env": "APPKIT_DATABASE_URI=postgresql://hush\nAPPKIT_THEME=dark"})

    code, _, err = await cli("check", cwd=project)

    said = "Warning: APPKIT_DATABASE_URI has no effect. Did you mean APPKIT_DATABASE_URL?\n"
    assert (code, err) == (0, said)


async def test_fallbacks_without_brackets_are_refused(project):
    write(project, {"server/agents/two/agent.md": "---\nmodel: openai:a, openai:b\n---\nHelp."})

    code, _, err = await cli("check", cwd=project)

    assert code == 1 and "two/agent.md" in err and "write a list" in err


async def test_running_the_server_file_says_how_to_serve(tmp_path):
    await cli("init", ".", cwd=tmp_path)

    ran = subprocess.run([sys.executable, "server/server.py"], capture_output=True, text=True)

    assert ran.returncode == 1 and "`appkit serve`" in ran.stderr


async def test_the_terminal_chat_shows_the_warnings_of_start_up(project):
    write(project, {"server/agents/typo/agent.md": "---\ntool: []\n---\nHi."})

    code, _, err = await cli("chat", "--model", CLAUDE, cwd=project)

    assert code == 0 and "Did you mean 'tools'?" in err


async def test_a_misnamed_eval_and_a_missing_await_are_each_said_once(project):
    evals(project, hasty=eval_file("t.send('hi')"))
    write(project / "server/agents/agent/evals", {"test_hi.py": GREETS, "helpers.py": "X = 1"})

    code, results, err = await run_json(project)

    assert code == 1 and "no `await`" in results["hasty"]["error"]
    assert "evals/test_hi.py is not run" in err
    assert "helpers.py" not in err and "RuntimeWarning" not in err


async def test_a_projects_test_leaves_its_thread_store_alone(project):
    store = f"SqliteThreadStore('{project}/real.db')"
    server = f"from appkit import *\napp = create_app([Server(), Agents(thread_store={store})])"
    write(project, {"server/server.py": server})

    async with serving(project, model=ScriptedModel("Hello.")) as client:
        assert (await client.ask("Hi")).text == "Hello."

    assert not (project / "real.db").exists()


async def test_an_app_with_no_server_cannot_be_served():
    with pytest.raises(ConfigError, match="no Server"):
        async with serving(create_app([])):
            pass
