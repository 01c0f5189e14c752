"""`appkit serve`"""

import asyncio
import os
import signal
import sys
import threading
from contextlib import suppress
from pathlib import Path

import click
import structlog

from appkit.app import App, plugin_of
from appkit.cli.common import describe, model_option, no_agents, root_option, run
from appkit.cli.warm_up import warm_up
from appkit.core.settings import Settings
from appkit.plugins.project import load_app
from appkit.plugins.server import Server
from appkit.runtime.supervisor import DRAIN_SECONDS
from appkit.web.identity import ApiKey

log = structlog.get_logger()

EXIT_SECONDS = 14.5  # Databricks Apps kills the process 15 s after SIGTERM


@click.command()
@root_option
@model_option
@click.option("--host", help="The address to listen on. [default: 127.0.0.1; all in Apps]")
@click.option("--port", type=int, help="[default: DATABRICKS_APP_PORT, or 8000]")
@click.option("--trust-proxy", is_flag=True, help="Take the user from X-Forwarded-User.")
@click.option(
    "--reload/--no-reload", default=None, help="Reload on save. [default: in development]"
)
def serve(root: Path, reload: bool | None, **flags: object) -> None:
    """Serve the project's agents and the chat page."""
    app = load_app(root)
    app.overrides |= {name: value for name, value in flags.items() if value is not None}
    app.overrides["reload"] = not Settings().production if reload is None else reload
    _allow_many_connections()
    # The loop waits this long for a busy thread after each system call. The default is 5 ms.
    sys.setswitchinterval(0.0002)
    run(_serve(app))


async def _serve(app: App) -> None:
    server = plugin_of(app, Server)
    async with app:
        structlog.configure(cache_logger_on_first_use=True)  # the app has set it up by now
        stopping = _on_signal()
        _announce(app, server)
        warming = asyncio.create_task(warm_up(app))
        await stopping.wait()
        warming.cancel()
        log.info(f"stopping; live runs have {DRAIN_SECONDS:g} s to finish (Ctrl-C again to leave)")


def _announce(app: App, server: Server) -> None:
    if app.agents_api:
        supervisor = app.agents.supervisor
        gate = supervisor.services.approval.require_for_destructive
        click.echo(describe(supervisor.registry, gate) or no_agents(app.settings.root))
    if isinstance(server.identity, ApiKey) and server.identity.made_up:
        click.echo(f"API key (set APPKIT_API_KEY to choose one): {server.identity.key}")
    click.echo(f"Serving on {app.url}")


def _on_signal() -> asyncio.Event:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def stop(number: int) -> None:
        if not stopping.is_set():
            # A tool that ignores its cancellation must not keep the process alive.
            watchdog = threading.Timer(EXIT_SECONDS, os._exit, [1])
            watchdog.daemon = True
            watchdog.start()
            stopping.set()
        elif number == signal.SIGINT:
            os._exit(130)

    for number in (signal.SIGINT, signal.SIGTERM):
        with suppress(NotImplementedError):  # Windows, where Ctrl-C cancels the main task
            loop.add_signal_handler(number, stop, number)
    return stopping


def _allow_many_connections() -> None:
    """Each stream takes two sockets, and the usual soft limit is 1,024."""
    with suppress(ImportError, ValueError):
        import resource

        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
