"""`appkit check`"""

from contextlib import AsyncExitStack
from pathlib import Path

import click

from appkit.app import App, plugin_of
from appkit.cli.common import describe, model_option, no_agents, root_option, run
from appkit.core.errors import ConfigError
from appkit.core.plugin import phase_of, running
from appkit.core.settings import Settings
from appkit.plugins.agents import Agents
from appkit.plugins.project import load_app
from appkit.tracing.logs import configure_logs


@click.command()
@root_option
@model_option
def check(root: Path, model: str | None) -> None:
    """Load the project and list its agents, without serving or calling a model."""
    app = load_app(root)
    app.overrides |= {"model": model} if model else {}
    app.settings = Settings(**app.overrides)
    configure_logs(app.settings.production)
    run(_check(app))


async def _check(app: App) -> None:
    agents = plugin_of(app, Agents)
    async with AsyncExitStack() as stack:
        for plugin in (p for p in app.plugins if not phase_of(p)):
            await stack.enter_async_context(running(plugin, app))
        loader = agents.loader(app)
        await loader.skills.fetch_volume()
        registry = await loader.build(await loader.scan(), {})
        stack.push_async_callback(registry.release)
        summary = describe(registry, agents.approval.require_for_destructive)
    if not registry.agents:
        raise ConfigError(no_agents(app.settings.root))
    click.echo(summary)
