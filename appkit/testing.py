"""For tests of your own agents: a model that follows a script, and the app in your process."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp

from msgspec.structs import replace

from appkit.app import App, plugin_of
from appkit.client import Client
from appkit.concurrency.blocking import in_thread
from appkit.core.definition import AgentDefinition
from appkit.core.events import Text, Thinking
from appkit.core.model import Adapter, Finish, ModelEvent, ModelRequest, RequestedCall
from appkit.core.text import to_json
from appkit.core.tools import Tool
from appkit.errors import ConfigError, ModelError, available
from appkit.plugins.agents import Agents
from appkit.plugins.project import load_app
from appkit.plugins.server import Server

__all__ = ["ScriptedModel", "call", "serving"]

Part = str | RequestedCall | Thinking | Finish | Exception | asyncio.Event
Reply = Part | list[Part]


def call(tool: str | Tool, /, **arguments: object) -> RequestedCall:
    """A tool call, for a script."""
    return RequestedCall(tool if isinstance(tool, str) else tool.name, to_json(arguments))


class ScriptedModel:
    """Gives one reply for each model call, in order, and fails a call that it did not expect.

    A reply is text, a `call(...)`, an exception to raise, an `asyncio.Event` to wait for, a list
    of those, or a function that makes one from the `ModelRequest`.
    """

    name = "scripted"
    takes_files = True

    def __init__(self, *replies: Reply | Callable[[ModelRequest], Reply]) -> None:
        self.replies = deque(replies)
        self.requests: list[ModelRequest] = []

    def assert_done(self) -> None:
        assert not self.replies, f"the model was never asked for {list(self.replies)}"

    async def run(self, request: ModelRequest) -> AsyncGenerator[ModelEvent, None]:
        self.requests.append(request)
        if not self.replies:
            raise ModelError(f"The script has no reply for model call {len(self.requests)}.")
        reply = self.replies.popleft()
        reply = reply(request) if callable(reply) else reply
        finish, calls = Finish(), []
        for part in reply if isinstance(reply, list) else [reply]:
            match part:
                case str():
                    yield Text(part)
                case Thinking():
                    yield part
                case RequestedCall():
                    calls.append(part)
                case Finish():
                    finish = part
                case asyncio.Event():
                    await part.wait()
                case BaseException():
                    raise part
                case _:
                    raise ModelError(
                        f"A script's reply is text, a call(...) or an exception, not {part!r:.60}. "
                        'For typed output, write call("final_answer", ...).'
                    )
        yield replace(finish, calls=(*calls, *finish.calls))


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
    for one in model.values() if isinstance(model, Mapping) else filter(None, [model]):
        if isinstance(one, type) or not isinstance(one, Adapter):
            raise ConfigError(f"model must be an adapter, such as ScriptedModel(...), not {one!r}")
    async with _scratch() as scratch:
        app = await in_thread(_app_of, what, scratch)
        own = app.overrides
        store = f"sqlite:///{scratch}/threads.db"
        app.overrides = {"host": "127.0.0.1", "port": 0, "database_url": store, **own}
        if isinstance(model, Mapping):
            app.overrides["stand_in_model"] = partial(_model_for, model)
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


def _app_of(what: str | Path | App | AgentDefinition, scratch: Path) -> App:
    if isinstance(what, AgentDefinition):
        return App([Server(), Agents(agents={"agent": what})], root=scratch)
    app = what if isinstance(what, App) else _project(Path(what))
    plugin_of(app, Server)  # raises if there is nothing to listen with
    return app


def _model_for(models: Mapping[str, Adapter], agent: str) -> Adapter:
    missing = ModelError(f"The script has no reply for '{agent}'. {available(models)}")
    return models.get(agent) or ScriptedModel(missing)


def _project(root: Path) -> App:
    if not root.is_dir():
        raise ConfigError(f"There is no folder {root.resolve()}.")
    app = load_app(root)
    for plugin in app.plugins:
        if isinstance(plugin, Agents):
            plugin.thread_store = None  # it holds real users' threads
    return app


@asynccontextmanager
async def _scratch() -> AsyncIterator[Path]:
    folder = Path(await in_thread(mkdtemp))
    try:
        yield folder
    finally:
        await in_thread(rmtree, folder)
