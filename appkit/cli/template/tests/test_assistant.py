"""Run with `pytest`. No model is called: the script says what the model would.

Tests do not read .env, so that they cannot reach your workspace. If server.py needs a variable,
set it here, as in `monkeypatch.setenv("DATABRICKS_WAREHOUSE_ID", "none")`.
"""

import asyncio
from pathlib import Path

from appkit.testing import ScriptedModel, call, serving

PROJECT = Path(__file__).parent.parent


def test_the_assistant_can_tell_the_time():
    model = ScriptedModel(call("get_time", timezone="Asia/Tokyo"), "It is late.")

    async def ask():
        async with serving(PROJECT, model=model) as client:
            return await client.ask("What time is it in Tokyo?")

    chat = asyncio.run(ask())

    assert "day " in chat.tool_calls[0].output
    assert chat.text == "It is late."
