"""Apps that follow one another on one database, and the runs that outlive them."""

import pytest

from appkit import Plugin, ToolContext, create_agent, tool
from appkit.stores import timing
from appkit.testing import ScriptedModel
from tests.support.chats import PENDING

TOKEN = "token-" + "0" * 20


async def shut_down(client):
    """As after SIGTERM and the time for draining. Gives the port, for the app that follows."""
    await client.app.agents.supervisor.drain(0)
    await client.app.__aexit__()
    return client.url.port


@pytest.fixture
def forgetful(monkeypatch):
    """A run that waits leaves memory at once."""
    monkeypatch.setattr("appkit.runtime.waiting.LINGER_SECONDS", 0)
    monkeypatch.setattr("appkit.runtime.waiting.LINGER_WHILE_READ_SECONDS", 0)
    monkeypatch.setattr(timing, "TICK_SECONDS", 0.02)


@pytest.fixture
def launch(serve, database, writes, forgetful):
    """Starts an app. With `after`, that app stops and this one takes its port."""

    async def run(*replies, tools=None, after=None, name="agent", agent=None, **options):
        model = ScriptedModel(*replies)
        tools = [writes.tool] if tools is None else tools
        agent = agent or create_agent(instructions="", model=model, tools=tools)
        settings = {"database_url": database.url, "port": await shut_down(after) if after else 0}
        client = await serve({name: agent}, settings=settings, **options)
        client.model = model
        return client

    return run


async def waiting(client):
    chat = await client.chat("Go")
    chat.pending = await chat.until(PENDING)
    return chat


class Desk(Plugin):
    """Its tool tells whether a run has the token `TOKEN`."""

    name = "desk"

    @tool(effect="read")
    async def whoami(self, ctx: ToolContext) -> bool:
        return ctx.caller.token == TOKEN
