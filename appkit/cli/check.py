"""`appkit check`"""

from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import click

from appkit.app import App, plugin_of
from appkit.cli.common import describe, model_option, no_agents, root_option, run
from appkit.core.plugin import phase_of, running
from appkit.core.settings import Settings
from appkit.errors import ConfigError
from appkit.plugins.agents import Agents
from appkit.plugins.project import load_app
from appkit.registry.registry import Registry
from appkit.tracing.logs import configure_logs


@click.command()
@root_option
@model_option
def check(root: Path, model: str | None) -> None:
    """Load the project and list its agents, without serving or calling a model."""
    app = project_app(root, model)
    configure_logs(app.settings.production)
    run(_check(app))


async def _check(app: App) -> None:
    async with loaded(app) as registry:
        click.echo(describe(registry, plugin_of(app, Agents).approval.require_for_destructive))
        faults = {
            f"The MCP server '{server}' is required, and {reason}. Its agents would refuse to run."
            for agent in registry.agents.values()
            for server, required, reason in agent.outages()
            if required
        }
    if faults:
        raise ConfigError("\n".join(sorted(faults)))


def project_app(root: Path, model: str | None) -> App:
    """The project's app with its settings, and nothing started. It blocks."""
    app = load_app(root)
    plugin_of(app, Agents)  # which raises if there is none
    app.overrides |= {"model": model} if model else {}
    app.settings = Settings(**app.overrides)
    return app


@asynccontextmanager
async def loaded(app: App) -> AsyncIterator[Registry]:
    """Load the app's agents and their tools, without opening a store or a port."""
    async with AsyncExitStack() as stack:
        for plugin in (p for p in app.plugins if not phase_of(p)):
            await stack.enter_async_context(running(plugin, app))
        loader = plugin_of(app, Agents).loader(app)
        await loader.skills.fetch_volume()
        registry = await loader.build(await loader.scan(), {})
        stack.push_async_callback(registry.close)
        if not registry.agents:
            raise ConfigError(no_agents(app.settings.root))
        yield registry
