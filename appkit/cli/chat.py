"""`appkit chat`"""

import os
import secrets
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

import click
import structlog

from appkit.cli.common import header_option, model_option, no_agents, root_option, run
from appkit.client import Client, parse_url
from appkit.client.access import reach
from appkit.concurrency.blocking import in_thread
from appkit.core.settings import env
from appkit.core.text import printable
from appkit.errors import AppKitError, ConfigError, did_you_mean
from appkit.plugins.project import load_app
from appkit.testing import serving
from appkit.tracing.logs import configure_logs


@click.command()
@click.argument("agent", required=False)
@root_option
@model_option
@click.option("--url", help="A running app. [default: the project, run in this process]")
@header_option
@click.option("--profile", help="A profile of the Databricks CLI (DATABRICKS_CONFIG_PROFILE).")
@click.option(
    "--attach",
    multiple=True,
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file to send with the first message. Repeat it for more.",
)
@click.option(
    "--save-to",
    type=click.Path(file_okay=False, path_type=Path),
    help="A folder in which to save each file that the agent gives.",
)
def chat(
    agent: str | None,
    root: Path,
    model: str | None,
    url: str | None,
    headers: dict[str, str],
    profile: str | None,
    attach: tuple[Path, ...],
    save_to: Path | None,
) -> None:
    """Chat with AGENT, or with the default one.

    At a terminal, /help lists the commands. Of piped input, each line is a message.
    """
    if url and model:
        raise click.UsageError("--model does not go with --url: that app has its own models.")
    if headers and not url:
        raise click.UsageError("--header needs --url.")
    if profile:
        os.environ["DATABRICKS_CONFIG_PROFILE"] = profile
    sys.stdin.reconfigure(errors="replace")  # type: ignore[union-attr]
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    app = _running(url, headers) if url else _project(root, model)
    try:
        answered = run(_chat(app, agent, attach, save_to))
    except AppKitError as error:  # it may quote a server
        raise AppKitError(printable(str(error))) from None
    sys.exit(0 if answered else 1)


async def _chat(
    app: AbstractAsyncContextManager[Client],
    agent: str | None,
    attach: Sequence[Path],
    save_to: Path | None,
) -> bool:
    from appkit.cli.conversation import TerminalChat

    async with app as client:
        info = await client.request("GET", "info")
        if not info["agents"]:
            raise ConfigError(f"{client.url} has no agents.")
        agent = agent or info["defaultAgent"]
        if agent not in info["agents"]:
            raise ConfigError(f"There is no agent '{agent}'. {did_you_mean(agent, info['agents'])}")
        conversation = TerminalChat(client, agent, save_to)
        await conversation.attach(attach)
        return await conversation.run()


@asynccontextmanager
async def _running(url: str, headers: dict[str, str]) -> AsyncIterator[Client]:
    yield await reach(parse_url(url), headers)


@asynccontextmanager
async def _project(root: Path, model: str | None) -> AsyncIterator[Client]:
    configure_logs(production=False, level="warning")
    app = await in_thread(load_app, root)
    key = secrets.token_urlsafe()  # which production asks for
    app.overrides |= {"api_key": key, "database_url": env("APPKIT_DATABASE_URL"), "recovers": False}
    app.overrides |= {"model": model} if model else {}
    async with serving(app) as client:
        if not app.agents.list():
            raise ConfigError(no_agents(root))
        # From here a log line would land in the middle of an answer. The chat shows failures.
        structlog.configure(processors=[_drop])
        yield Client(str(client.url), {"Authorization": f"Bearer {key}"})


def _drop(*entry: object) -> str:
    raise structlog.DropEvent
