"""`appkit chat`"""

import os
import secrets
import sys
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

import click
import structlog

from appkit.cli.common import header_option, model_option, root_option, run
from appkit.client import Client
from appkit.core.errors import AppKitError, ConfigError, did_you_mean
from appkit.core.threads import in_thread
from appkit.plugins.project import load_app
from appkit.plugins.server import Server


@click.command()
@click.argument("agent", required=False)
@root_option
@model_option
@click.option("--url", help="A running app. [default: the project, run in this process]")
@header_option
@click.option("--profile", help="A profile of the Databricks CLI (DATABRICKS_CONFIG_PROFILE).")
def chat(
    agent: str | None,
    root: Path,
    model: str | None,
    url: str | None,
    headers: dict[str, str],
    profile: str | None,
) -> None:
    """Chat with AGENT, or with the default one. Of piped input, each line is a message."""
    from appkit.cli.screen import harmless
    from appkit.evals.definition import EvalConfig
    from appkit.evals.target import connect

    if url and model:
        raise click.UsageError("--model does not go with --url: that app has its own models.")
    if headers and not url:
        raise click.UsageError("--header needs --url.")
    if profile:
        os.environ["DATABRICKS_CONFIG_PROFILE"] = profile
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    app = connect(root, url, EvalConfig(), headers, click.echo) if url else _project(root, model)
    try:
        answered = run(_chat(app, agent))
    except AppKitError as error:  # it may quote a server
        raise AppKitError(harmless(str(error))) from None
    sys.exit(0 if answered else 1)


async def _chat(app: AbstractAsyncContextManager[Client], agent: str | None) -> bool:
    from appkit.cli.conversation import Conversation

    async with app as client:
        info = await client.request("GET", "info")
        if not info["agents"]:
            raise ConfigError("There are no agents. Add one, or start with `appkit init`.")
        agent = agent or info["defaultAgent"]
        if agent not in info["agents"]:
            raise ConfigError(f"There is no agent '{agent}'. {did_you_mean(agent, info['agents'])}")
        return await Conversation(client, agent).run()


@asynccontextmanager
async def _project(root: Path, model: str | None) -> AsyncIterator[Client]:
    # A log line would land in the middle of an answer, and the chat shows failures itself.
    structlog.configure(processors=[_drop])
    app = await in_thread(load_app, root)
    if not any(isinstance(plugin, Server) for plugin in app.plugins):
        raise ConfigError("The app has no Server() among its plugins.")
    key = secrets.token_urlsafe()  # which production asks for
    app.overrides |= {"host": "127.0.0.1", "port": 0, "api_key": key}
    app.overrides |= {"model": model} if model else {}
    async with app:
        try:
            yield Client(app.url, {"Authorization": f"Bearer {key}"})
        finally:
            await app.agents.supervisor.drain(0)


def _drop(*entry: object) -> str:
    raise structlog.DropEvent
