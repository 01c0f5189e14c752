"""Which app the evals run against, who starts and stops it, and which credentials it gets."""

import signal
import socket
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as WebServer
from yarl import URL

from appkit import ConfigError, create_agent
from appkit.client.access import headers_for
from tests.standin.workspace import APP_TOKEN
from tests.support.evals import AGENT, GREETS, Puppet, eval_file, evals, run_json
from tests.support.processes import cli, server_process, spawn
from tests.support.projects import write

OUR_APP = "https://chat-1.aws.databricksapps.com"


@pytest.fixture
def port(unused_tcp_port, monkeypatch):
    monkeypatch.setenv("DATABRICKS_APP_PORT", str(unused_tcp_port))
    return unused_tcp_port


@pytest.fixture
def project(port, tmp_path):
    evals(tmp_path, greets=GREETS)
    return write(tmp_path, {"server/agents/agent/agent.py": AGENT})


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def web_server(root, command, **options):
    config = f"config = define_eval_config(web_server={ {'command': command, **options} })"
    write(root, {"evals.config.py": f"from appkit.evals import *\n{config}"})


@pytest.mark.parametrize("store", ["None", "SqliteThreadStore('mine.db')"])
async def test_the_project_is_started_without_the_developers_threads(project, store):
    server = f"from appkit import *\napp = create_app([Server(), Agents(thread_store={store})])"
    write(project, {"server/server.py": server, ".env": "APPKIT_DATABASE_URL=sqlite:///mine.db"})

    code, _, err = await run_json(project)

    assert code == 0, err
    assert "Starting the project's app" in err
    assert not list(project.rglob("*.db"))


async def test_the_app_on_the_default_port_is_used_by_its_own_project_alone(port, tmp_path):
    shop, taxi, link = tmp_path / "shop", tmp_path / "taxi", tmp_path / "link"
    for root in (shop, taxi):
        evals(root, greets=GREETS)
        write(root, {"server/agents/agent/agent.py": AGENT.replace('"Hello."', '*["Hello."] * 2')})
    link.symlink_to(shop)

    async with server_process(shop, "--port", str(port)) as server:

        async def evaluate(root):
            code, _, _ = await cli("agent", "eval", "--root", root, cwd=tmp_path)
            return code, len((await server.client.request("GET", "threads"))["threads"])

        assert await evaluate(taxi) == (0, 0)
        assert await evaluate(link) == (0, 1)
        web_server(shop, "exit 3")
        assert await evaluate(shop) == (0, 2)


@pytest.mark.parametrize("edited", ["server/words.py", "server/agents/agent/agent.py"])
async def test_an_app_that_is_behind_its_files_is_not_evaluated(project, port, edited):
    write(
        project,
        {"server/words.py": "", "server/agents/agent/agent.py": f"{AGENT}    import server.words"},
    )

    async with server_process(project, "--port", str(port)) as server:
        write(project, {edited: "raise ValueError('A bad edit')"})
        found, _, err = await cli("agent", "eval", cwd=project)
        named, _, why = await cli("agent", "eval", "--url", str(server.client.url), cwd=project)

    assert (found, named) == (1, 1)
    assert "A bad edit" in err and "has not loaded the project's latest edits" in why


async def test_an_app_that_has_reloaded_is_used(project, port):
    async with server_process(project, "--port", str(port)) as server:
        write(project, {"server/agents/agent/agent.py": AGENT.replace("Greet.", "Say hello.")})
        await server.logged("reloaded")
        evals(project, greets=GREETS)
        code, _, _ = await cli("agent", "eval", cwd=project)
        threads = (await server.client.request("GET", "threads"))["threads"]

    assert (code, len(threads)) == (0, 1)


async def test_an_unknown_app_is_reused_only_where_the_config_names_it(serve, port, tmp_path):
    project, puppet = tmp_path, Puppet()
    await serve(create_agent(instructions="Obey.", model=puppet), settings={"port": port})
    evals(project, greets=eval_file("await t.send('hi')"))

    web_server(project, "exit 3")
    refused, _, err = await cli("agent", "eval", cwd=project)
    web_server(project, "exit 3", url=f"http://localhost:{port}")
    named, _, _ = await run_json(project)

    assert (refused, named, puppet.heard) == (1, 0, {"hi": 1})
    assert "is not known to be this project's" in err


async def test_an_unreachable_url_is_one_message(project, port):
    evals(project, second=GREETS)

    code, out, err = await cli("agent", "eval", "--url", f"http://127.0.0.1:{port}", cwd=project)

    assert (code, out, err.count("Cannot reach")) == (1, "", 1)


async def test_a_web_server_is_started_and_stopped(project, port):
    web_server(project, f"{sys.executable} -m appkit serve; true")

    code, _, err = await run_json(project)

    assert code == 0, err
    assert not is_listening(port)
    assert not list(project.rglob("*.db"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
async def test_a_signal_stops_the_web_server_too(project, port, number):
    web_server(project, f"{sys.executable} -m appkit serve; true")
    evals(project, greets=eval_file("print('waiting', flush=True); await asyncio.Event().wait()"))
    runner = await spawn("agent", "eval", cwd=project)
    await runner.stdout.readuntil(b"waiting")
    assert is_listening(port)

    runner.send_signal(number)

    _, err = await runner.communicate()
    assert (runner.returncode, is_listening(port)) == (1, False)
    assert b"Traceback" not in err


async def test_a_web_server_that_exits_is_one_message(project):
    web_server(project, "exit 3")

    code, _, err = await cli("agent", "eval", cwd=project)

    assert (code, err) == (1, "web_server's command exited with 3.\n")


async def test_a_stream_with_no_ending_is_not_a_success(tmp_path):
    async def threads(request):
        return web.json_response({"threads": []})

    async def chat(request):
        delta = '{"type":"response.output_text.delta","item_id":"m","delta":"Hello."}'
        return web.Response(text=f"data: {delta}\n\n", content_type="text/event-stream")

    app = web.Application()
    app.add_routes([web.get("/api/agents/threads", threads), web.post("/api/agents/chat", chat)])
    app.add_routes([web.post("/api/agents/cancel", threads)])
    evals(tmp_path, cut=eval_file("await t.send('hi'); t.succeeded()"))
    async with WebServer(app) as server:
        _, results, _ = await run_json(tmp_path, "--url", str(server.make_url("")))

    assert results["cut"]["infraFailure"]
    assert results["cut"]["assertions"][0]["detail"] == "The stream stopped with no ending."


async def test_an_app_that_wants_a_key_gets_it_by_header_or_from_the_environment(serve, tmp_path):
    agent = create_agent(instructions="Obey.", model=Puppet())
    url = str((await serve(agent, settings={"production": True, "api_key": "key"})).url)
    evals(tmp_path, greets=eval_file("await t.send('hi'); t.succeeded()"))
    command = "agent", "eval", "--url", url

    refused, _, err = await cli(*command, cwd=tmp_path)
    by_header, _, _ = await cli(*command, "--header", "Authorization: Bearer key", cwd=tmp_path)
    by_variable, _, _ = await cli(*command, cwd=tmp_path, env={"APPKIT_API_KEY": "key"})

    assert (refused, by_header, by_variable) == (1, 0, 0)
    assert "HTTP 401" in err and "--header" in err


class Apps:
    def routes(self):
        return [web.get("/api/2.0/apps", self.list)]

    async def list(self, request):
        if request.query.get("page_token") == "2":
            return web.json_response({"apps": [{"name": "chat", "url": OUR_APP}]})
        return web.json_response({"apps": [{"name": "not-deployed"}], "next_page_token": "2"})


@pytest.fixture
def services():
    return [Apps()]


# These only decide. Nothing connects to the URLs.
async def test_an_app_of_the_workspace_gets_its_token(workspace):
    headers = await headers_for(URL(f"{OUR_APP}/"), {"X-Team": "qa"})

    assert await headers() == {"X-Team": "qa", "Authorization": f"Bearer {APP_TOKEN}"}


@pytest.mark.parametrize("url", ["https://chat-2.aws.databricksapps.com", f"{OUR_APP}:8443"])
async def test_an_app_of_another_workspace_is_refused(workspace, url):
    with pytest.raises(ConfigError, match="is not an app of the workspace"):
        await headers_for(URL(url), {})


@pytest.mark.parametrize(
    "url",
    [
        OUR_APP.replace("https", "http"),
        f"{OUR_APP}.example.com",
        f"{OUR_APP}@example.com",
        "https://notdatabricksapps.com",
        "http://localhost.example.com",
    ],
)
async def test_no_other_host_gets_a_token_or_the_api_key(workspace, monkeypatch, url):
    monkeypatch.setenv("APPKIT_API_KEY", "key")

    assert await headers_for(URL(url), {}) == {}
    assert workspace.requests == []
