"""Runs an app inside a test."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp

from appkit.app import App
from appkit.client import Client
from appkit.core.definition import AgentDefinition
from appkit.core.model import Adapter
from appkit.core.threads import in_thread
from appkit.plugins.agents import Agents
from appkit.plugins.project import load_app
from appkit.plugins.server import Server
from appkit.testing.scripted import ScriptedModel


@asynccontextmanager
async def serving(
    what: str | Path | App | AgentDefinition = ".",
    *,
    model: Adapter | Mapping[str, Adapter] | None = None,
) -> AsyncIterator[Client]:
    """Serve a project folder, an app or one agent on a free loopback port, with no threads yet.

    `model` replaces every agent's own. As a dict by agent id, it leaves the others with an empty
    script, so that no real model is ever called.
    """
    scratch = Path(await in_thread(mkdtemp))
    if isinstance(what, AgentDefinition):
        app = App([Server(), Agents(agents={"agent": what})], root=scratch)
    else:
        app = what if isinstance(what, App) else await in_thread(load_app, Path(what))
    own = app.overrides
    app.overrides = {
        "host": "127.0.0.1",
        "port": 0,
        "database_url": f"sqlite:///{scratch}/threads.db",
        **own,
    }
    if isinstance(model, Mapping):
        app.overrides["stand_in_model"] = lambda agent: model.get(agent) or ScriptedModel()
    elif model:
        app.overrides["stand_in_model"] = lambda agent: model
    try:
        async with app:
            try:
                yield Client(app.url)
            finally:  # a test that is over, or has failed, need not wait for its runs
                if app.agents_api:
                    await app.agents.supervisor.drain(0)
    finally:
        app.overrides = own
        await in_thread(rmtree, scratch)
