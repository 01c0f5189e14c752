"""The examples of docs/clients.md reach an agent."""

import asyncio
import re
import sys

import pytest

from appkit import create_agent
from appkit.testing import ScriptedModel
from tests.support.machine import CLIENTS, REPOSITORY, need

BLOCKS = re.findall(r"(?ms)^```\w+\n(.*?)^```", (REPOSITORY / "docs/clients.md").read_text())
OWN, THEIRS, NODE = "own", "theirs", "node"


@pytest.mark.parametrize(
    ("where", "mark", "then"),
    [
        (OWN, "def ask", "ask()"),
        (OWN, "def in_background", "in_background()"),
        (OWN, "def with_mcp", "import asyncio; asyncio.run(with_mcp())"),
        pytest.param(THEIRS, "def with_langchain", "with_langchain()", marks=pytest.mark.clients),
        pytest.param(THEIRS, "def with_agents_sdk", "with_agents_sdk()", marks=pytest.mark.clients),
        pytest.param(NODE, "generateText", "", marks=pytest.mark.clients),
        pytest.param(NODE, "HttpAgent", "", marks=pytest.mark.clients),
    ],
)
async def test_an_example_prints_the_answer(serve, where, mark, then):
    app = await serve({"assistant": create_agent(instructions="", model=ScriptedModel("Noon."))})
    [block] = [block for block in BLOCKS if mark in block]
    code = f"{block}\n{then}".replace("http://localhost:8000", str(app.url))
    if where == NODE:
        command = need("node"), "--input-type=module", "-e"
    else:
        command = sys.executable if where == OWN else need("python", CLIENTS / ".venv/bin"), "-c"

    process = await asyncio.create_subprocess_exec(
        *command,
        code,
        cwd=CLIENTS,
        env={"LANGSMITH_TRACING": "false"},
        stdout=asyncio.subprocess.PIPE,
    )

    assert (await process.communicate())[0] == b"Noon.\n"
