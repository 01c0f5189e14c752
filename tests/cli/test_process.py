"""The real command: starting, stopping, and being killed."""

import asyncio
import json
import subprocess
import sys

import pytest

import appkit
from appkit.client import ApiError
from appkit.core.history import OUTCOME_UNKNOWN
from tests.standin.models import CLAUDE, DONE, calls, delta, fragment, says
from tests.support.chats import PENDING, outputs
from tests.support.processes import server_process
from tests.support.projects import write

AGENT = """
    import pathlib, sys, threading
    from appkit import create_agent, tool

    @tool(effect="write")
    def pay(hang: bool) -> str:
        with pathlib.Path("payments").open("a") as ledger:
            ledger.write("1")
        print("paying", file=sys.stderr, flush=True)
        return "paid" if not hang or threading.Event().wait() else ""

    agent = create_agent(instructions="Hi.", tools=[pay])
    """
CLOSES_ITS_LOG = """
    import os
    from appkit import Agents, Server, create_app

    def fill_the_disk(app):
        os.dup2(os.open("/dev/full", os.O_WRONLY), 2)

    app = create_app([Server(), Agents()], on_ready=fill_the_disk)
    """


@pytest.fixture
def project(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("DATABRICKS_SERVING_ENDPOINT_NAME", CLAUDE)
    return write(tmp_path, {"server/agents/a/agent.py": AGENT})


async def test_an_answer_that_was_sent_survives_a_kill_with_its_signatures(project, models):
    signed = fragment(0, '{"hang":false}', "pay", "a", thoughtSignature="G1")
    models.will([signed, delta("tool_calls"), DONE], says("Paid."), says("Yes."))
    gemini = "--model", "databricks-gemini-3-pro"
    async with server_process(project, *gemini) as server:
        chat = await server.client.ask("Pay", approve=True)

    async with server_process(project, *gemini) as server:
        again = await server.client.ask("Sure?", thread_id=chat.thread_id)

    _, _, made, result, answer, _ = models.bodies[-1]["messages"]
    assert (made["tool_calls"][0]["thoughtSignature"], result["content"]) == ("G1", "paid")
    assert (answer["content"], again.text) == ("Paid.", "Yes.")
    assert server.banner.splitlines()[:3] == [
        "a (default)",
        "  model      databricks-gemini-3-pro",
        "  tools      pay (needs approval)",
    ]
    assert f"Threads are kept in {project / '.appkit/threads.db'}\n" in server.banner


async def test_sigterm_lets_runs_finish_then_hands_the_rest_over(project, models, http):
    go = asyncio.Event()
    models.will([go, *says("In time.")], [delta(content="Too"), asyncio.Event()])
    models.will(calls(("pay", {"hang": True})))
    async with server_process(project) as server:
        client = server.client
        quick, slow, stuck = [await client.chat("Go") for _ in range(3)]
        await stuck.decide(await stuck.until(PENDING), True)
        await server.logged("paying")

        server.process.terminate()
        await server.logged("stopping")
        with pytest.raises(ApiError, match="HTTP 503: The server is shutting down"):
            await client.chat("Go")
        assert [(await http.get(f"{server.url}/{p}")).status for p in ("health", "ready")] == [
            200,
            503,
        ]
        go.set()

        assert (await quick.finish()).text == "In time."
        assert await server.process.wait() == 0

    models.otherwise = says("Afresh.")
    async with server_process(project, "--port", str(client.url.port)):
        assert [(await chat.finish()).text for chat in (slow, stuck)] == ["Afresh."] * 2
    assert (outputs(stuck), (project / "payments").read_text()) == ([OUTCOME_UNKNOWN], "1")


async def test_a_closed_log_keeps_no_run_from_ending(project, models):
    models.otherwise = says("Hi")
    write(project, {"server/server.py": CLOSES_ITS_LOG})

    async with server_process(project) as server:
        assert [(await server.client.ask("Go")).text for _ in range(7)] == ["Hi"] * 7


async def test_production_logs_are_json_without_tokens_or_messages(project, models):
    write(project, {".env": b"\xef\xbb\xbfAPPKIT_ENV=production\r\n"})
    models.will(says("Private answer"))

    async with server_process(project, "--trust-proxy") as server:
        await server.client.as_user("ada", "token-of-ada").ask("Private question")
        await server.logged("run ended")

    [entry] = map(json.loads, server.log.splitlines())
    assert (entry["user"], entry["status"]) == ("ada", "completed")
    assert "Private" not in server.log and "token-of" not in server.log


def test_importing_appkit_loads_nothing_heavy():
    code = "import sys, appkit.cli; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )

    heavy = {"databricks.sdk", "mcp", "sqlglot", "mlflow", "asyncpg", "openai", "markdown_it"}
    assert not heavy & set(loaded.stdout.split())


def test_the_public_names():
    assert set(appkit.__all__) == {
        *("create_app", "App", "Server", "Agents", "agents", "Plugin", "get_caller", "Caller"),
        *("Analytics", "Files", "Genie", "Lakebase", "mcp_server", "supervisor_tools"),
        *("create_agent", "AgentDefinition", "PromptContext", "tool", "Tool", "ToolContext"),
        *("Approval", "ApprovalPolicy", "Limits", "McpPolicy", "Hooks", "Refused", "RunContext"),
        *("run_agent", "run_agent_sync", "stream_agent", "RunResult", "RunFailed", "events"),
        *("run_batch", "run_batch_sync", "stream_batch", "stream_batch_sync", "load_agent"),
        *("Adapter", "DatabricksAdapter", "OpenAIAdapter", "ModelRequest", "Finish"),
        *("RequestedCall", "Usage", "Message", "Thread", "ThreadSummary", "ThreadStore"),
        *("File", "FileRef", "Source", "Documents", "Charts", "Memory"),
        *("MemoryThreadStore", "SqliteThreadStore", "PostgresThreadStore"),
        *("AppKitError", "ConfigError", "ContextTooLong", "ModelError", "ToolError"),
        "WorkspaceError",
    }
